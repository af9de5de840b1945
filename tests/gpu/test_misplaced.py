"""Objects that do not move with a task, or that point back at the originals."""

import collections
import copy
import gc
import inspect
import pickle
import types

import numpy as np
import pytest
import torch
from cards import cards
from support import eventually, floats, scratch
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu


def trainable():
    model = nn.Linear(2, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


@pytest.mark.parametrize("on", ["cpu", "gpu"])
def test_an_optimiser_left_out_of_updates_is_an_error(on):
    @tt.task(updates="model", on=on)
    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()

    with pytest.raises(tt.TrimtabError, match="updates='optimizer'"):
        step(*trainable(), torch.ones(2))


def test_a_hook_that_closes_over_its_module_sees_the_real_one():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.seen = nn.Linear(2, 2), {}
            self.net.register_forward_hook(lambda m, i, out: self.seen.update(net=out))

        def forward(self, x):
            self.net(x)
            return self.seen["net"]

    model, forward = Features(), tt.task(lambda m, x: m(x), on="gpu")
    with torch.no_grad():
        for x in torch.randn(2, 2):
            expected = nn.functional.linear(x, *model.parameters())
            torch.testing.assert_close([forward(model, x), model.seen["net"]], [expected] * 2)


def test_state_of_unknown_classes_in_a_model_is_rolled_back():
    model = nn.Linear(2, 2)
    model.meter, model.recent = (
        types.SimpleNamespace(count=0, bins=torch.zeros(1)),
        collections.deque(maxlen=5),
    )

    @tt.task(updates="model")
    def step(model):
        model.meter.count += 1
        model.recent.append(1)
        model.meter.bins += 1
        scratch(100, tt.device())

    step(model)
    assert (model.meter.count, model.meter.bins, list(model.recent)) == (1, 1, [1])


@pytest.mark.two_gpus
def test_overlapping_views_on_a_card_are_updated_in_place():
    @tt.task(updates=("a", "b"))
    def both(a, b):
        a += 1
        b += 1

    x = torch.zeros(3, device="cuda:1")
    both(x[:2], x[1:])
    assert x.tolist() == [1, 2, 1]
    with pytest.raises(tt.TrimtabError, match="only where they live"):
        both.options(on="cpu")(x[:2], x[1:])


@pytest.mark.parametrize(
    ("body", "stray"),
    [
        (lambda x, s: x + s.offset, types.SimpleNamespace(offset=torch.ones(2))),
        (lambda x, forward: forward(x), nn.Linear(2, 2).forward),
        (lambda x, g: x + torch.rand(2, generator=g, device=x.device), torch.Generator()),
    ],
)
def test_an_argument_that_cannot_move_takes_the_task_to_the_cpu(body, stray, caplog):
    with torch.no_grad():
        expected = body(torch.ones(2), copy.deepcopy(stray))
        assert torch.equal(tt.task(body)(torch.ones(2), stray), expected)
    assert "runs on the CPU" in caplog.text


@pytest.mark.two_gpus
def test_a_model_captured_on_one_card_keeps_the_task_there():
    model = nn.Linear(2, 2).to("cuda:1")
    where = tt.task(lambda x: (model(x).detach(), tt.device()))
    assert {place for _, place in where.map([torch.ones(2)] * 30)} == {"cuda:1"}


def test_packed_sequences_and_lazy_modules():
    packed, rnn = nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.ones(1, 2)]), nn.GRU(2, 2)
    with torch.no_grad():
        hidden = tt.task(lambda m, x: m(x)[1], on="gpu")(rnn, packed)
        torch.testing.assert_close(hidden, rnn(packed)[1])
        assert tt.task(lambda m, x: m(x), updates="m")(nn.LazyLinear(3), torch.ones(2)).shape == (
            3,
        )


def test_results_in_a_deque_or_in_slots_come_back():
    class Slotted:
        __slots__ = ("value",)

    def wrap(x):
        slotted = Slotted()
        slotted.value = x + 1
        return slotted, collections.deque([x + 2])

    slotted, queue = tt.task(wrap, on="gpu")(torch.ones(1))
    assert slotted.value.is_cpu and queue[0].is_cpu


def test_a_failed_handle_does_not_keep_its_object():
    handle = tt.data(floats(1).cuda())
    tt.task(lambda x: 1 / 0, updates="x").submit(handle)
    with pytest.raises(ZeroDivisionError):
        handle.get()
    del handle
    eventually(lambda: gc.collect() >= 0 and cards.allocated(0) == 0)


def test_a_gpu_task_that_waits_for_one_that_cannot_fit_beside_it():
    later = []

    @tt.task(on="gpu")
    def waiter(x):
        eventually(lambda: later)
        return later[0].result()

    with tt.Runtime(gpus=1):
        first = waiter.submit(floats(40))
        later.append(tt.task(lambda x: tt.device()).submit(floats(40)))
    assert first.result() == "cpu"


def test_a_module_or_its_method_moves_when_it_is_the_task():
    class Net(nn.Linear):
        def where(self, x):
            return self.weight.device.type, x.device.type

    net, x = Net(2, 2), torch.ones(3, 2)
    net.register_forward_hook(lambda module, inputs, y: y + y.is_cuda)
    assert tt.task(net.where, on="gpu")(x) == ("cuda", "cuda")
    with torch.no_grad():
        task = tt.task(net, split="input", on="gpu")
        torch.testing.assert_close([task(x), *task.map([x])], [net(x) + 1] * 2)
    assert (task.__name__, list(inspect.signature(task).parameters)) == ("Net", ["input"])
    assert net.weight.is_cpu


def test_a_module_that_is_a_task_is_updated_as_self_and_can_be_pickled():
    norm, x = nn.BatchNorm1d(2), torch.randn(8, 2)
    with torch.no_grad():
        with pytest.raises(tt.TrimtabError, match="updates='self'"):
            tt.task(norm, on="gpu")(x)
        task = tt.task(norm, updates="self", on="gpu")
        torch.testing.assert_close(pickle.loads(pickle.dumps(task))(x), task(x))
    assert norm.num_batches_tracked == 1


@pytest.mark.parametrize(
    ("home", "on", "warnings"), [("cpu", "any", 1), ("cpu", "cpu", 0), ("cuda", "any", 0)]
)
def test_a_model_that_stays_behind_in_a_wrapper_is_reported_once(home, on, warnings, caplog):
    pipeline = types.SimpleNamespace(model=nn.Linear(2, 2).to(home))
    task = tt.task(lambda pipeline, text: pipeline.model.weight.device.type, on=on)
    assert [task(pipeline, "a"), task(pipeline, "b")] == [home] * 2
    assert caplog.text.count("inside the SimpleNamespace in `pipeline`") == warnings


@pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
def test_an_update_that_the_original_cannot_take_is_not_lost_in_a_copy(wrap):
    increment = tt.task(lambda x: x.__iadd__(1), updates="x")
    increment.variant("cuda")(lambda x: x.add_(1))
    with pytest.raises(ValueError, match="read-only"):
        increment(wrap(np.frombuffer(bytes(64))))
    with pytest.raises(tt.TrimtabError, match="holds a read-only array"):
        increment.options(on="gpu")(wrap(np.frombuffer(bytes(64))))
    with pytest.raises(RuntimeError, match="single memory location"):
        increment(wrap(torch.zeros(1).expand(8)))


def test_errors_that_only_a_gpu_or_a_piece_gives_say_so():
    with pytest.raises(TypeError, match=r"ran <lambda>\(\) on a GPU. Call .cpu"):
        tt.task(lambda x: x.numpy(), on="gpu")(torch.ones(2))

    @tt.task(split="x", on="gpu")
    def forgetful(x, y):
        scratch(len(x), x.device)
        return x + y

    with pytest.raises(RuntimeError, match=r"of the 200 rows of x\. Name in split="):
        forgetful(torch.ones(200), torch.ones(200))
