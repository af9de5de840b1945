"""What moves to a GPU, and what comes back."""

import collections
import copy
import dataclasses
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from cards import cards
from support import Counters, MiB, busy, floats
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu

on_gpu = tt.task(on="cuda:0")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    item: object


@pytest.mark.two_gpus
def test_unmeasured_work_with_a_tensor_goes_to_a_gpu():
    where = tt.task(lambda x: (tt.device(), str(getattr(x, "device", None))))
    assert where(torch.ones(1)) in [("cuda:0", "cuda:0"), ("cuda:1", "cuda:1")]
    assert where(np.ones(1))[0] == where(3)[0] == "cpu"
    assert where.options(on="cuda:1")(torch.ones(1)) == ("cuda:1", "cuda:1")
    assert where.options(on="cpu")(torch.ones(1)) == ("cpu", "cpu")
    assert where.options(on="gpu")(np.ones(1))[1] == "cpu"  # NumPy moves only for a variant.


@pytest.mark.two_gpus
def test_a_runtime_uses_only_its_gpus():
    where = tt.task(lambda x: tt.device())
    with tt.Runtime(gpus=[1]):
        assert where(torch.ones(1)) == "cuda:1"
        with pytest.raises(tt.DoesNotFit, match="only cuda:1"):
            where.options(on="cuda:0")(torch.ones(1))
    with tt.Runtime(gpus=0):
        assert where(torch.ones(1)) == "cpu"


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda t: [1, (t,)], lambda c: c[1][0]),
        (lambda t: Pair("a", t), lambda c: c.right),
        (lambda t: Frozen({"k": t}), lambda c: c.item["k"]),
        (lambda t: collections.UserDict(k=t), lambda c: c["k"]),
        (lambda t: collections.defaultdict(list, k=[t]), lambda c: c["k"][0]),
        (lambda t: types.MappingProxyType({"k": t}), lambda c: c["k"]),
    ],
)
def test_tensors_move_both_ways_inside_containers(wrap, unwrap):
    @on_gpu
    def double(container):
        assert unwrap(container).is_cuda
        return wrap(unwrap(container) * 2)

    tensor = torch.ones(3)
    given = wrap(tensor)
    result = double(given)
    assert type(result) is type(given)
    assert unwrap(given) is tensor
    assert torch.equal(unwrap(result), tensor * 2)


def test_tensors_in_a_result_of_an_unknown_class_come_back():
    result = on_gpu(lambda x: types.SimpleNamespace(inner=types.SimpleNamespace(y=[x + 1])))(
        torch.ones(1)
    )
    assert result.inner.y[0].is_cpu


def big(dtype=torch.float32):
    return torch.arange(3 * MiB).reshape(3, 1024, 1024).to(dtype)


@pytest.mark.parametrize(
    "make",
    [
        big,
        lambda: big().permute(2, 0, 1),
        lambda: big()[:, ::2, 1:],
        lambda: big().reshape(2, -1),
        lambda: big(torch.bfloat16),
        lambda: torch.ones(3, 1).expand(3, 5),
        lambda: torch.tensor(2.5),
        lambda: torch.zeros(0, 3),
        lambda: torch.tensor([True, False]),
        lambda: torch.tensor([1 + 2j]).conj(),
    ],
)
def test_every_layout_survives_the_round_trip(make):
    tensor = make()
    assert torch.equal(on_gpu(lambda x: x.clone())(tensor), tensor)


@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(np.arange(24.0).reshape(2, 3, 4)),
        np.arange(24.0).reshape(4, 6)[::-1, ::2],
        np.arange(4, dtype=">i4"),
        np.broadcast_to(np.arange(3.0), (2, 3)),
        np.array(3.0),
    ],
)
def test_a_variant_gets_tensors_and_returns_numpy(array):
    @on_gpu
    def double(x):
        raise AssertionError

    @double.variant("cuda")
    def _(x):
        assert x.is_cuda
        return x * 2, x.sum()

    doubled, total = double(array)
    assert isinstance(doubled, np.ndarray | np.generic) and isinstance(total, np.generic)
    assert np.array_equal(doubled, array * 2) and total == array.sum()


def test_a_variant_updates_a_view_in_place():
    add = tt.task(lambda x: None, updates="x", on="gpu")
    add.variant("cuda")(lambda x: x.add_(1))
    matrix = np.zeros((4, 4))
    view = matrix[1:3, 1:3]
    assert add(view) is view
    assert matrix.sum() == view.sum() == 4


def test_the_callers_model_is_untouched():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    weights, x = [(p, p.data_ptr()) for p in model.parameters()], torch.randn(2, 4)

    @on_gpu
    @torch.no_grad()
    def forward(twin, x):
        assert twin[0].weight.is_cuda and twin[2].weight is twin[0].weight
        assert model[0].weight.is_cpu
        return twin(x)

    torch.testing.assert_close(forward(model, x), model(x).detach())
    assert [(p, p.data_ptr()) for p in model.parameters()] == weights


class Odd(nn.Module):
    """Holds a method of its own, a plain tensor, and something that cannot be copied."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.offset = torch.ones(4)
        self.step = self.project
        self.source = (n for n in range(3))

    def project(self, x):
        return self.linear(x)

    def forward(self, x):
        return self.step(x) + self.offset


@pytest.mark.parametrize(
    "make",
    [
        Odd,
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: nn.GRU(4, 4),
        lambda: nn.TransformerEncoderLayer(4, 2, 8).eval(),
        lambda: torch.compile(nn.Linear(4, 4), backend="eager"),
    ],
)
def test_unusual_modules_move(make):
    model, x = make(), torch.randn(3, 4)
    with torch.no_grad():
        torch.testing.assert_close(on_gpu(lambda m, x: m(x))(model, x), model(x))


def test_what_cannot_move_stays_on_the_cpu():
    where = tt.task(lambda x: tt.device())
    assert where(torch.eye(2).to_sparse()) == "cpu"
    with pytest.raises(tt.TrimtabError, match="`x` holds a sparse"):
        where.options(on="gpu")(torch.eye(2).to_sparse())


@pytest.mark.two_gpus
def test_results_go_where_the_first_tensor_lives():
    x = torch.ones(1000, device="cuda:1")
    add = tt.task(lambda a, b: (a + b, tt.device()))
    for on in ("cpu", "cuda:0", "cuda:1"):
        result, where = add.options(on=on)(x, torch.ones(1000))
        assert (str(result.device), where, result.sum().item()) == ("cuda:1", on, 2000)
        assert add.options(on=on)(torch.ones(1000), x)[0].is_cpu


def test_a_tensor_already_on_the_card_is_not_copied():
    x = floats(1).cuda()
    counters = Counters()
    on_gpu(lambda x: x * 2)(x)
    assert counters.h2d_bytes == counters.d2h_bytes == 0


@pytest.mark.parametrize(
    "on", ["cpu", "cuda:0", pytest.param("cuda:1", marks=pytest.mark.two_gpus)]
)
@pytest.mark.parametrize("wrap", [lambda x: x, tt.data])
def test_the_callers_stream_is_respected(on, wrap):
    with torch.cuda.stream(torch.cuda.Stream(0)):
        busy(0.02)
        x = torch.ones(8, device="cuda:0") * 2
        given = wrap(x)
        result = tt.task(lambda x: x.add_(1) * 2, updates="x", on=on)(given)
        if given is not x:
            given.get()
        assert (x.sum().item(), (result + 0).sum().item()) == (24, 48)
        del result


def test_autocast_reaches_either_device():
    product = tt.task(lambda x: (x @ x).dtype)
    with torch.autocast("cuda", torch.bfloat16):
        for on in ("cpu", "gpu"):
            assert product.options(on=on)(torch.ones(2, 2)) == torch.bfloat16


def test_inference_tensors_can_be_updated():
    with torch.inference_mode():
        x = torch.ones(2)
        tt.task(lambda x: x.add_(1), updates="x", on="gpu")(x)
    assert x.tolist() == [2, 2]


def test_changes_to_an_updated_container_come_back():
    @tt.task(updates="state", on="gpu")
    def step(state):
        state["sum"] = state.pop("x") + 1
        state["log"].append(len(state["log"]))
        state["counts"] += 1

    log, counts = [], np.zeros(1)
    state = {"x": torch.ones(1), "log": log, "counts": counts}
    step(state)
    assert list(state) == ["log", "counts", "sum"] and state["sum"].tolist() == [2]
    assert state["log"] is log and log == [0] and counts[0] == 1 and state["sum"].is_cpu


@tt.task(updates=("model", "optimizer", "schedule"), on="gpu")
def train(model, optimizer, schedule, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss.detach()


@pytest.mark.parametrize("handles", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_training_matches_plain_pytorch(handles, fused):
    def state(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, fused=fused)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    model = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1))
    ours, plain = state(model), state(copy.deepcopy(model))
    given, last = list(map(tt.data, ours)) if handles else ours, f"cuda:{cards.count() - 1}"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(4):
            x = torch.randn(16, 4)
            loss = train.options(on=("cuda:0", "cuda:0", "cpu", last)[step])(*given, x)
            torch.testing.assert_close(loss, train.__wrapped__(*plain, x))
    if handles:
        assert given[0].get() is model
    torch.testing.assert_close(model.state_dict(), plain[0].state_dict())
    torch.testing.assert_close(ours[1].state_dict()["state"], plain[1].state_dict()["state"])
    torch.testing.assert_close(model[0].weight.grad, plain[0][0].weight.grad)
    assert ours[1].param_groups[0]["params"][0] is model[0].weight
    assert ours[2].get_last_lr() == plain[2].get_last_lr()


class TestMisuse:
    def test_a_model_captured_by_a_closure(self, caplog):
        encoder = nn.Linear(2, 2)

        @tt.task
        @torch.no_grad()
        def embed(x):
            return encoder(x)

        with pytest.raises(tt.TrimtabError, match=r"on cuda:\d, .* on the CPU.*Pass `encoder` as"):
            embed.options(on="gpu")(torch.ones(1, 2))
        assert torch.equal(embed(torch.ones(1, 2)), encoder(torch.ones(1, 2)))
        assert "runs on the CPU" in caplog.text and "Pass `encoder` as an argument" in caplog.text

    def test_an_optimiser_left_out_of_the_handles(self):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with pytest.raises(tt.TrimtabError, match="or neither"):
            tt.task(lambda m, o: None, updates=("m", "o"))(tt.data(model), optimizer)

    def test_another_mix_of_devices_keeps_its_type(self):
        with pytest.raises(RuntimeError, match="same device") as caught:
            on_gpu(lambda x: x + torch.ones(2))(torch.ones(2))
        assert type(caught.value) is RuntimeError
        assert "trimtab.device()" in caught.value.__notes__[0]

    def test_a_result_that_requires_grad(self):
        with pytest.raises(tt.TrimtabError, match="no_grad"):
            on_gpu(lambda m, x: m(x))(nn.Linear(2, 2), torch.ones(2))

    def test_an_undeclared_write_does_not_reach_later_tasks(self):
        handle = tt.data(torch.ones(2))
        with pytest.raises(tt.TrimtabError, match="updates='x'"):
            on_gpu(lambda x: x.add_(1).sum())(handle)
        assert on_gpu(lambda x: x.sum())(handle) == handle.get().sum() == 2

    def test_updated_views_that_overlap_stay_on_the_cpu(self):
        @tt.task(updates="head")
        def write_then_read(head, whole):
            head += 1
            return whole.sum(), tt.device()

        x = torch.zeros(4)
        assert write_then_read(x[:2], x) == (2, "cpu")
        assert write_then_read(tt.data(x[:2]), tt.data(x)) == (4, "cpu")


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda:1", marks=pytest.mark.two_gpus)])
def test_a_result_does_not_land_where_the_callers_kernels_still_work(on):
    gate = threading.Event()
    later = tt.task(lambda x: gate.wait() and x + 1, on=on).submit(floats(1).cuda())
    busy(0.3)
    total = torch.full((len(floats(1)),), 7, device="cuda").float().sum()
    gate.set()
    assert later.result().unique().tolist() == [2] and total == 7 * len(floats(1))


@pytest.mark.two_gpus
def test_a_result_that_the_body_made_on_another_card():
    def hop(x):
        there = x.to("cuda:1")
        with torch.cuda.device(1):
            busy(0.1)
        return there * 2

    assert on_gpu(hop)(torch.ones(1000)).tolist() == [2] * 1000
