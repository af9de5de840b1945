"""Traced peaks against true ones, and a trace's lack of effects."""

import copy
import cProfile
import ctypes
import functools
import logging
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import shuffle

import numpy as np
import pytest
import torch
import torch.utils.cpp_extension
from cards import TRACED_AT_LEAST, UNIT, cards
from numpy.random import rand
from support import CARD, Counters, MiB, busy, floats
from torch import nn
from torch.utils.dlpack import to_dlpack

from trimtab.backends.torch.buffers import Buffers
from trimtab.backends.torch.peak import working_bytes
from trimtab.backends.torch.replica import Replica

gpu = pytest.mark.gpu
CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
on_both = pytest.mark.parametrize("device", [CPU, pytest.param(GPU, marks=gpu)], ids=str)


def trace(function, *values, device=CPU, arrays_move=False):
    return working_bytes(
        lambda twins: function(*twins), list(values), device=device, arrays_move=arrays_move
    )


def mlp():
    layers = nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10)
    return nn.Sequential(*layers), {"input": torch.randn(512, 256)}


def conv():
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*first, *second), {"input": torch.randn(32, 3, 32, 32)}


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    return nn.TransformerEncoder(layer, 2), {"src": torch.randn(16, 48, 64)}


def tokens():
    mask = (torch.arange(48) < torch.arange(32, 48)[:, None]).long()
    return {"input_ids": torch.randint(500, (16, 48)), "attention_mask": mask}


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=500, num_hidden_layers=2, **sizes)
    return transformers.BertModel(config), tokens()


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=500, n_embd=64, n_layer=2, n_head=4, n_positions=64)
    return transformers.GPT2LMHeadModel(config), tokens()


def forward(model, batch):
    output = model(**batch)
    return output if isinstance(output, torch.Tensor) else output[0]


def step(model, batch, optimizer, scheduler=None):
    optimizer.zero_grad()
    loss = forward(model, batch).square().mean()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if scheduler:
        scheduler.step()
    return loss.item()


def assert_close_to_the_true_peak(function, *values):
    before = torch.cuda.memory_allocated()
    twins = Replica(list(values), Buffers(GPU, "wait"), {}).twins
    arguments = torch.cuda.memory_allocated() - before
    torch.cuda.reset_peak_memory_stats()
    function(*twins)
    torch.cuda.synchronize()
    true = torch.cuda.max_memory_allocated() - before
    ratio = (arguments + trace(function, *values, device=GPU)) / true
    print(f"traced/true {ratio:.3f}")
    assert TRACED_AT_LEAST <= ratio <= 1.30


@gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [mlp, conv, encoder, bert, gpt2])
def test_inference(make, mode, monkeypatch):
    # A trace never takes the fused path of nn.Transformer, whose scratch the emulator leaves out.
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    model, batch = make()
    with mode():
        assert_close_to_the_true_peak(forward, model.eval(), batch)


@gpu
@pytest.mark.parametrize("make", [mlp, conv, encoder, bert, gpt2])
def test_training(make):
    model, batch = make()
    assert_close_to_the_true_peak(step, model, batch, torch.optim.AdamW(model.parameters()))


@gpu
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_steps_in_which_the_optimiser_needs_the_most(kind, options, steps_before):
    model, batch = mlp()[0], {"input": torch.randn(2, 256)}
    optimizer = kind(model.parameters(), **options)
    for _ in range(steps_before):
        step(model, batch, optimizer)
    assert_close_to_the_true_peak(step, model, batch, optimizer)


@gpu
def test_autocast_is_honoured():
    model, batch = mlp()
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        assert_close_to_the_true_peak(forward, model, batch)


@on_both
def test_what_counts(device):
    x = floats(1)
    assert trace(lambda x: x.view(-1, 2).add_(1), x, device=device) == 0
    assert trace(lambda x: x + 1 + 1 + 1, x, device=device) == 2 * UNIT
    assert trace(lambda x: x.sum(), x, device=device) == 512
    assert trace(lambda x: x.new_empty(1 << 40), x, device=device) == 4 << 40
    assert trace(lambda x: torch.ones(128), x, device=device) == (512 if device == CPU else 0)

    def replace_gradient(x):
        x.grad = None
        x.grad = x * 2

    x.grad = floats(1)
    assert trace(replace_gradient, x, device=device) == 0


@on_both
def test_a_huge_file_is_not_read(tmp_path, device):
    field = np.memmap(tmp_path / "field", np.float32, "w+", shape=(1 << 17, 1 << 17), order="F")
    assert trace(lambda a: a.T.contiguous() * 2, field, device=device, arrays_move=True) == 1 << 36
    assert trace(lambda a: torch.ones(len(a), device=device), field, device=device) == 1 << 19


@on_both
def test_training_state_is_untouched(device):
    model, batch = conv()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step(model, batch, optimizer, scheduler)

    def state():
        gradients = [weight.grad for weight in model.parameters()]
        rate, epoch = optimizer.param_groups[0]["lr"], scheduler.last_epoch
        return [model.state_dict(), optimizer.state_dict()["state"], gradients, rate, epoch]

    before = copy.deepcopy(state())
    assert trace(step, model, batch, optimizer, scheduler, device=device) > MiB
    count = torch.zeros(())
    for captured in (
        lambda: step(model, batch, optimizer),
        optimizer.step,
        lambda: model.zero_grad(),
        lambda: model.eval(),
        lambda: count.add_(1),
    ):
        assert trace(captured, device=device) is None
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert model.training and count == 0


def test_other_arguments_are_untouched():
    class Meter:
        def __init__(self):
            self.seen, self.total = set(), torch.zeros(())

    def body(meter, log, append, generator, x):
        meter.seen.add(generator.random())
        meter.total += x.sum()
        log["losses"].append(1)
        append(2)

    meter, log, generator = Meter(), {"losses": []}, np.random.default_rng(1)
    assert trace(body, meter, log, log["losses"].append, generator, floats(1)) == 512
    assert (meter.seen, meter.total, log) == (set(), 0, {"losses": []})
    assert generator.random() == np.random.default_rng(1).random()

    array, lock = np.zeros(3), threading.Lock()
    assert trace(lambda a: a.fill(1), array) is None
    assert trace(lambda a: a.fill_(1), array, arrays_move=True) == 0
    assert trace(lambda lock: lock.acquire(), lock) is None
    assert not array.any() and not lock.locked()


def test_no_fake_tensor_stays_in_a_cache():
    @functools.lru_cache(4)
    def tables(size):
        return torch.arange(size), torch.ones(size)

    def body(x):
        nonlocal offset
        offset = torch.ones(4) if offset is None else offset
        results.append(x + sum(tables(4)) * scales.setdefault(4, torch.full((4,), 2)) + offset)

    offset, scales, results = None, {}, ["earlier"]
    assert trace(body, torch.zeros(4)) > 0
    body(torch.zeros(4))
    assert [results[0], results[1].tolist()] == ["earlier", [3, 5, 7, 9]]


@on_both
def test_wrapped_models_are_traced_like_plain_ones(device):
    model, batch = mlp()
    plain = trace(forward, model, batch, device=device)
    assert trace(forward, torch.compile(model, backend="eager"), batch, device=device) == plain
    assert trace(lambda m, b: forward(m.to(device), b), model, batch, device=device) == plain


@on_both
def test_only_other_threads_use_up_random_numbers(device):
    def draw():
        numbers = list(range(9))
        shuffle(numbers)
        tensors = torch.rand(()), torch.rand((), device=device)
        return numbers, random.random(), np.random.rand(), [t.item() for t in tensors]

    def seed(value):
        random.seed(value), np.random.seed(value), torch.manual_seed(value)

    def body():
        draw()
        drawn.append(pool.submit(draw).result())
        seed(2)

    seed(1)
    expected, drawn = [draw(), draw()], []
    seed(1)
    with ThreadPoolExecutor(1) as pool:
        assert trace(body, device=device) is not None
    assert [*drawn, draw()] == expected


def caught(x):
    try:
        return x[x > 0]
    except Exception:
        return None


def converge(x):
    while not float(x.sum()) < 1:
        x = x / 2


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x[x > 0],
        lambda x: x + 1 if x.any() else x,
        lambda x: x + 1 if x.sum().item() / 2 > 0 else x,
        lambda x: torch.zeros(x.count_nonzero().item()),
        lambda x: x.numpy(),
        lambda x: x @ x[:2],
        lambda x: sys.exit(),
        caught,
        converge,
    ],
)
def test_what_cannot_be_traced(body, capfd):
    assert trace(body, torch.ones(4)) is None
    assert capfd.readouterr() == ("", "")


def test_only_other_threads_are_heard(capsys, caplog, recwarn):
    def speak(text):
        print(text)
        logging.getLogger("program").warning(text)
        warnings.warn(text, stacklevel=1)

    def body(x):
        speak(f"{x.sum():.2f} {x.sum().item() / 2:.2f} {x[:2].tolist()}")
        pool.submit(speak, "real").result()

    with ThreadPoolExecutor(1) as pool:
        assert trace(body, floats(1)) == 512
    assert capsys.readouterr().out == "real\n"
    assert caplog.messages == [str(warning.message) for warning in recwarn] == ["real"]


@gpu
def test_a_full_card_is_not_used():
    def body(*values):
        busy(5)
        torch.tensor([2.0], device=GPU) * torch.tensor(2.0, device=GPU)
        step(*values)

    model, batch = mlp()
    cards.occupy(0, CARD)
    counters = Counters()
    assert trace(body, model, batch, torch.optim.Adam(model.parameters()), device=GPU) > MiB
    assert (counters.kernels, counters.allocations, counters.ooms, counters.h2d_bytes) == (0,) * 4


@on_both
def test_traces_run_beside_each_other_and_real_steps(device):
    def job(model, batch):
        optimizer = torch.optim.Adam(model.parameters())
        traced = trace(step, model, batch, optimizer, device=device)
        return traced, step(model.to(device), {"input": batch["input"].to(device)}, optimizer)

    model, batch = mlp()
    functions = random.random, torch.manual_seed, nn.Module.__setattr__
    expected = job(copy.deepcopy(model), batch)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: job(copy.deepcopy(model), batch), range(6)))
    assert results == [pytest.approx(expected)] * 6
    assert (random.random, torch.manual_seed, nn.Module.__setattr__) == functions
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


@contextmanager
def another_thread():
    """One that is in the middle of the program's code."""
    started, done = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (started.set(), done.wait()), daemon=True)
    thread.start()
    started.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def process_state():
    generators = random, random._inst, sys.modules["numpy.random"], torch.random
    owners = (*generators, torch.cuda, nn.Module, logging.Logger)
    owners += (sys.stdout, sys.stderr, torch._subclasses.fake_tensor)
    functions = [{k: v for k, v in vars(owner).items() if callable(v)} for owner in owners]
    lists = warnings.filters, torch.utils._foreach_utils._foreach_supported_types
    return functions, torch.manual_seed, list(map(list, lists))


class TestBesideOtherThreads:
    @on_both
    def test_nothing_is_patched_and_the_peak_is_the_same(self, device, caplog):
        def body(model, batch, optimizer):
            seen.append(process_state())
            logging.getLogger("program").warning("traced")
            step(model.to(device), batch, optimizer)

        model, batch, seen = mlp()[0], {"input": torch.randn(2, 256)}, []
        values = model, batch, torch.optim.Adam(model.parameters())
        alone = trace(body, *values, device=device)
        before = process_state()
        with another_thread():
            assert trace(body, *values, device=device) == alone > MiB
        assert seen[0] != before == seen[1] and not caplog.messages

    @pytest.mark.parametrize(
        "draw",
        [
            lambda: random.random(),
            lambda: random.seed(1),
            lambda: shuffle([1, 2, 3]),
            lambda: np.random.rand(),
            lambda: np.random.seed(1),
            lambda: rand(),
            lambda: (lambda generator: generator.rand())(np.random),
            lambda: torch.manual_seed(1),
            lambda: torch.default_generator.manual_seed(1),
        ],
    )
    def test_a_body_that_uses_a_global_generator_is_not_traced(self, draw):
        def states():
            return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

        def body():
            for _ in range(2):
                with suppress(Exception):
                    draw()

        before = states()
        with another_thread():
            assert trace(body) is None
        assert states() == before

    def test_generators_of_its_own_and_dropout_are_traced(self):
        def body(x):
            scale = np.random.default_rng(0).random() + random.Random(0).random()
            return nn.functional.dropout(x) * scale

        with another_thread():
            assert trace(body, floats(1)) >= 2 * UNIT

    def test_a_compiled_function_is_traced(self):
        double = torch.compile(lambda x: x * 2, backend="eager")
        with another_thread():
            assert trace(lambda x: double(x), floats(1)) == UNIT
        assert double(torch.ones(1)) == 2


def test_a_refusal_that_is_caught_protects_what_follows():
    def body():
        for _ in range(2):
            with suppress(Exception):
                model.eval()

    model, tracer = nn.Dropout(), sys.gettrace()
    assert trace(body) is None
    assert model.training and sys.gettrace() is tracer and sys.getprofile() is None


def test_a_profiler_goes_on_afterwards():
    with cProfile.Profile() as profile:
        assert trace(lambda x: x + 1, torch.ones(1)) == 512
        tokens()
    assert tokens.__code__ in [entry.code for entry in profile.getstats()]


def test_a_model_may_be_copied():
    model = nn.Linear(256, 256, bias=False)
    assert trace(lambda model: copy.deepcopy(model).requires_grad_(False), model) == 256 << 10


@on_both
@pytest.mark.parametrize("when", ["forward", "backward", "operator"])
@pytest.mark.parametrize(
    "address",
    [
        lambda x: x.data_ptr(),
        lambda x: x.const_data_ptr(),
        lambda x: x.untyped_storage().data_ptr(),
        lambda x: ctypes.c_void_p(x[1:].data_ptr()),
        to_dlpack,
        lambda x: x.__dlpack__(),
    ],
)
def test_no_address_is_handed_out(address, when, device):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, grad):
            return launch(grad)

    def launch(x):
        given.append(address(x.detach()))
        return x.clone()

    given = []
    with torch.library._scoped_library("fakes_test", "FRAGMENT") as library:
        library.define("launch(Tensor x) -> Tensor")
        library.impl("launch", launch, "CompositeExplicitAutograd")
        body = {
            "forward": launch,
            "backward": lambda x: Kernel.apply(x).sum().backward(),
            "operator": lambda x: torch.ops.fakes_test.launch(x),
        }[when]
        assert trace(body, torch.ones(4, requires_grad=True), device=device) is None
    assert given == []


def test_a_custom_operator_that_needs_no_data_is_traced():
    with torch.library._scoped_library("fakes_test", "FRAGMENT") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
        library.define("kernel(Tensor x) -> Tensor")
        library.impl("kernel", lambda x: x + x.data_ptr(), "CompositeExplicitAutograd")
        torch.library.register_fake("fakes_test::kernel", torch.empty_like, lib=library)
        assert trace(lambda x: torch.ops.fakes_test.twice(x), floats(1)) == UNIT
        assert trace(lambda x: torch.ops.fakes_test.kernel(x), floats(1)) == UNIT


EXTENSION = """
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

static int nulls = 0;
static at::Tensor use(const at::Tensor& x, const void* address) {
  nulls += address == nullptr;
  return x.clone();
}
#ifdef ADDRESSES
static at::Tensor read_only(const at::Tensor& x) { return use(x, x.const_data_ptr()); }
TORCH_LIBRARY(fakes_extension, library) {
  library.def("read_only(Tensor x) -> Tensor");
  library.impl("read_only", c10::DispatchKey::CompositeExplicitAutograd, read_only);
}
#endif
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  module.def("nulls", [] { return nulls; });
  module.def("typed", [](at::Tensor x) { return use(x, x.const_data_ptr<float>()); });
  module.def("copy", [](at::Tensor x) { return x.clone(); });
#ifdef ADDRESSES
  module.def("untyped", [](at::Tensor x) { return use(x, x.data_ptr()); });
  module.def_submodule("inner").def("read_only", read_only);
#endif
}
"""


def test_an_extension_gets_no_null_pointer(tmp_path):
    def build(name, *flags):
        (tmp_path / name).mkdir()
        options = {"extra_cflags": ["-O0", *flags], "build_directory": str(tmp_path / name)}
        load = torch.utils.cpp_extension.load_inline
        return load(name, EXTENSION, no_implicit_headers=True, **options)

    raw, plain = build("fakes_raw", "-DADDRESSES"), build("fakes_plain")
    operator = torch.ops.fakes_extension.read_only
    for function in (raw.typed, raw.untyped, raw.inner.read_only, operator, plain.typed):
        assert trace(lambda x, call=function: call(x), floats(1)) is None
    assert (raw.nulls(), plain.nulls()) == (0, 0)
    assert trace(lambda x: plain.copy(x), floats(1)) == UNIT
