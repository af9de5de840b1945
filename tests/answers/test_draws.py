"""A task that seeds, saves or restores a global generator draws what it would alone.

TRIMTAB_TEST_SEEDS=1000 tries that many programs.
"""

import concurrent.futures as cf
import copy
import inspect
import os
import pickle
import random
import subprocess
import sys
import textwrap
import threading

import cloudpickle
import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from answers import draws
from cards import UNIT
from support import seed_all
from torch.utils.checkpoint import checkpoint

import trimtab as tt
import trimtab.dask
from trimtab.backends.generators.scopes import PROCESS
from trimtab.devices import system

pytestmark = pytest.mark.usefixtures("many_cores")

WAIT_S = 30


@pytest.fixture(autouse=True)
def nothing_stays_routed():
    yield
    assert not (PROCESS.routed or PROCESS.private or PROCESS.watchers or PROCESS.holder)


def draw_all(device="cpu"):
    gaussians = random.gauss(0, 1), np.random.randn()  # Each leaves a spare one.
    return random.random(), *gaussians, torch.rand((), dtype=torch.float64, device=device).item()


def in_step(body, *, on="cpu"):
    """Two trials and a task that never seeds take turns at every `meet`, against the plain run."""
    barrier = threading.Barrier(3, timeout=WAIT_S)
    meetings, device = [], "cpu" if on == "cpu" else "cuda:0"
    expected = [body(seed, device, lambda: meetings.append(0)) for seed in (1, 2)]

    def bystander():
        found = []
        for _ in range(len(meetings) // 2):
            barrier.wait()
            found += [*draw_all(), *draw_all(device)]
        return found

    trial = tt.task(lambda seed: body(seed, tt.device(), barrier.wait))
    places = ("cpu", "cpu") if on == "cpu" else ("cuda:0", "cuda:1")
    with tt.Runtime(cpus=3) as runtime:
        other = runtime.submit(bystander)
        futures = [trial.options(on=place).submit(n + 1) for n, place in enumerate(places)]
        assert [future.result() for future in futures] == expected
        assert len(set(other.result())) == len(other.result())


def run_program(source):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(int(os.getenv("TRIMTAB_TEST_SEEDS", 30))))
def test_programs(seed, tmp_path):
    draws.check(seed, tmp_path)


PLACES = ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.two_gpus])]


@pytest.mark.parametrize("on", PLACES)
def test_seeded_tasks_run_side_by_side_and_may_wait_for_each_other(on):
    def trial(seed, device, meet):
        meet()
        with torch.inference_mode():  # Leaving it resets the dispatcher's state for the thread.
            seed_all(seed)
        return [(meet(), draw_all(device))[1] for _ in range(5)]

    in_step(trial, on=on)


@pytest.mark.parametrize("on", PLACES)
def test_every_kind_of_operator_follows_the_seed(on):
    def trial(seed, device, meet):
        returned = torch.manual_seed(seed)
        meet()
        x = torch.full((4, 8), 0.5, device=device)
        fills = ("normal_", "uniform_", "exponential_", "cauchy_", "log_normal_", "bernoulli_")
        found = [getattr(x.clone(), name)() for name in fills]
        found += [x.clone().geometric_(0.3), x.clone().random_(9), torch.randint_like(x, 9)]
        found += [torch.bernoulli(x), torch.poisson(x), torch.multinomial(x, 3), torch.normal(x, x)]
        found += [torch.binomial(x + 9.5, x), torch.randperm(9, device=device), torch.rand_like(x)]
        found += [F.dropout(x), F.alpha_dropout(x, 0.5, True), F.rrelu(-x, training=True)]
        found += [F.gumbel_softmax(x), torch.native_dropout(x, 0.5, True)[0]]
        found += [F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)]
        found += [torch.distributions.Beta(x, x).sample(), torch.distributions.Gamma(x, x).sample()]
        found += [torch.vmap(lambda row: row + torch.rand_like(row), randomness="different")(x)]
        found += [torch.nn.Linear(3, 3, device=device).weight.detach()]
        found += [torch.rand(3, generator=each) for each in (returned, torch.default_generator)]
        found += [torch.rand(3, generator=torch.Generator().manual_seed(9))]
        found += list(torch.utils.data.DataLoader(range(9), batch_size=9, shuffle=True))
        meet()
        return [each.tolist() for each in found], torch.initial_seed()

    in_step(trial, on=on)


def test_generators_that_are_used_directly():
    def trial(seed, device, meet):
        torch.default_generator.manual_seed(seed)
        np.random.mtrand._rand.seed(seed)
        meet()
        state = pickle.loads(pickle.dumps(np.random.get_state(legacy=False)))
        first = scipy.stats.norm.rvs(size=3).tolist()
        meet()
        np.random.set_state(state)
        return first, scipy.stats.norm.rvs(size=3).tolist(), torch.rand(3).tolist()

    in_step(trial)


@pytest.mark.parametrize("helper", ["transformers.set_seed", "lightning.seed_everything"])
def test_libraries_that_seed_everything(helper, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning leaves its seed there.
    library, name = helper.split(".")
    set_seed = getattr(pytest.importorskip(library), name)
    in_step(lambda seed, device, meet: (set_seed(seed), meet(), draw_all(), meet())[2])


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputing_on_autograds_own_thread(reentrant):
    """Tasks on the CPU's threads that use one card by themselves."""
    threads = set()

    def trial(seed, device, meet):
        def masked(x):
            threads.add(threading.current_thread().name)
            return F.dropout(x, 0.5)

        seed_all(seed)
        x = torch.ones(64, device="cuda:0", requires_grad=True)
        y = checkpoint(masked, x, use_reentrant=reentrant)
        meet()
        y.sum().backward()
        meet()
        assert torch.equal(x.grad, y)
        return y.tolist(), draw_all("cuda:0")

    in_step(trial)
    assert any(name.startswith("Dummy") for name in threads)


def test_tasks_that_only_save_do_not_share_their_numbers():
    barrier = threading.Barrier(3, timeout=WAIT_S)

    @tt.task
    def saving(_):
        random.getstate(), np.random.get_state(), torch.get_rng_state()
        barrier.wait()
        return draw_all()

    with tt.Runtime(cpus=3):
        found = [value for values in saving.map(range(3)) for value in values]
    assert len({*found, *draw_all()}) == 16


def test_a_task_that_starts_beside_a_blocking_call_leaves_its_numbers_alone():
    seeded, drawn = threading.Event(), threading.Event()

    def trial(wait):
        seed_all(3)
        seeded.set()
        assert wait(WAIT_S)
        return draw_all()

    expected = trial(bool)
    seeded.clear()

    def latecomer(runtime):
        assert seeded.wait(WAIT_S)
        found = runtime.submit(lambda: (draw_all(), seed_all(4))[0]).result()
        drawn.set()
        return found

    with tt.Runtime(cpus=2) as runtime, cf.ThreadPoolExecutor(1) as thread:
        other = thread.submit(latecomer, runtime)
        assert tt.task(lambda: trial(drawn.wait))() == expected
    assert set(other.result()).isdisjoint(expected)


def test_the_callers_later_seed_outlasts_a_task_that_ends_after_it():
    gate = threading.Event()
    with tt.Runtime(cpus=2) as runtime:
        future = runtime.submit(lambda: (seed_all(1), gate.wait(WAIT_S)))
        seed_all(2)
        gate.set()
        future.result()
    assert draw_all() == (seed_all(2), draw_all())[1]


def test_a_task_that_fails_leaves_its_seed_as_a_plain_call_does():
    def trial():
        seed_all(1)
        raise KeyError

    with tt.Runtime(cpus=2) as runtime:
        assert isinstance(runtime.submit(trial).exception(), KeyError)
    assert draw_all() == (seed_all(1), draw_all())[1]


def test_a_runtime_inside_a_task_goes_on_with_its_stream():
    def trial(seed, device, meet):
        seed_all(seed)
        meet()
        if threading.current_thread() is threading.main_thread():
            return draw_all(), draw_all()
        with tt.Runtime(cpus=1) as inner:
            return inner.submit(draw_all).result(), draw_all()

    in_step(trial)


def test_a_thread_that_outlives_its_task_goes_back_to_the_shared_stream():
    with cf.ThreadPoolExecutor(1) as pool, tt.Runtime(cpus=2) as runtime:
        runtime.submit(lambda: (seed_all(1), pool.submit(draw_all).result())).result()
        seed_all(2)
        got = pool.submit(draw_all).result(), pool.submit(tt.task(draw_all)).result()
    assert got == (seed_all(2), draw_all(), draw_all())[1:]


def test_a_dask_graph():
    barrier = threading.Barrier(2, timeout=WAIT_S)

    def trial(seed, meet=barrier.wait):
        return seed_all(seed), meet() and None, draw_all()

    graph = {f"trial-{seed}": (trial, seed) for seed in range(4)}
    with tt.Runtime(cpus=2):
        got = trimtab.dask.get(graph, list(graph))
    assert [each[2] for each in got] == [trial(seed, bool)[2] for seed in range(4)]


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_goes_on_with_the_tasks_stream():
    def trial(seed, device, meet):
        seed_all(seed)
        meet()
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                first = np.random.rand()
                random.seed(5)
                os.write(writer, pickle.dumps((first, random.random())))
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            found = pickle.load(pipe)
        os.waitpid(child, 0)
        return found, draw_all()

    in_step(trial)


@pytest.mark.gpu
def test_a_loop_of_inline_calls():
    threads = []

    def step(model, x):
        threads.append(threading.current_thread())
        y = checkpoint(model, x, use_reentrant=False)
        return y.tolist(), torch.autograd.grad(y.sum(), model[0].bias)[0].tolist()

    def loop(call, model, x):
        torch.manual_seed(1)
        return [(call(model, x), draw_all("cuda:0")[3]) for _ in range(12)]

    model, x = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout()), torch.ones(4)
    expected = loop(step, copy.deepcopy(model).cuda(), x.cuda())
    threads.clear()
    with tt.Runtime():
        assert loop(tt.task(step, on="cuda:0"), tt.data(model), x) == expected
    assert threading.main_thread() in threads


@pytest.mark.gpu
@pytest.mark.two_gpus
def test_trials_that_are_paged():
    def trial(seed, device, meet):
        torch.manual_seed(seed)
        meet()
        blocks = [F.dropout(torch.rand(2 * UNIT, device=device)) for _ in range(10)]
        meet()
        return [torch.bernoulli(block / 2)[:99].tolist() for block in blocks]

    with tt.paging():
        in_step(trial, on="gpu")


@pytest.mark.gpu
def test_threads_that_draw_on_one_card_under_the_pager():
    def trial(seed, device, meet):
        torch.manual_seed(seed)
        x = torch.full((UNIT // 4,), 0.5, device="cuda:0")
        meet()
        return [(torch.rand_like(x)[0].item(), x.normal_()[0].item()) for _ in range(20)]

    with tt.paging():
        blocks = [torch.ones(2 * UNIT, device="cuda:0") for _ in range(10)]
        in_step(trial)
        del blocks


def noisy(x, seed=None):
    if seed is not None:
        torch.manual_seed(seed)
    return x + torch.rand(x.shape, device=x.device)


@pytest.mark.gpu
def test_a_task_that_seeds_is_not_cut():
    x = torch.zeros(64, UNIT // 64)
    expected = noisy(x.cuda(), 1).cpu()
    with tt.Runtime(gpus=[0]):
        task = tt.task(noisy, split="x", on="gpu", gpu_memory=200 * UNIT)
        assert torch.equal(task(x, 1), expected)


@pytest.mark.gpu
def test_a_seed_that_shows_only_in_a_later_piece():
    @tt.task(split="x", on="gpu", gpu_memory=200 * UNIT)
    def late(x):
        return noisy(x, 1 if x[-1, 0] == 1 else None)

    x = torch.zeros(64, 8)
    x[-1] = 1
    with tt.Runtime(gpus=[0]):
        assert torch.equal(late(x), noisy(x.cuda(), 1).cpu())


@pytest.mark.gpu
def test_a_task_that_only_saves_or_draws_nothing_from_its_seed_is_cut():
    rows = []

    @tt.task(split="x", on="gpu", gpu_memory=200 * UNIT)
    def recomputed(x):
        rows.append(len(x))
        with torch.random.fork_rng(devices=[x.device]):
            torch.manual_seed(1)
        state = torch.cuda.get_rng_state(x.device)
        noisy(x)
        torch.cuda.set_rng_state(state, x.device)
        return noisy(x)

    with tt.Runtime(gpus=[0]):
        got = recomputed(torch.zeros(64, 8))
    assert max(rows) < 64
    assert len(got.unique(dim=0)) == 64


def test_pieces_that_seed_and_update_their_rows_in_place_are_refused(monkeypatch):
    @tt.task(split="x", updates="x")
    def jitter(x):
        np.random.seed(0)
        x += np.random.rand(*x.shape)

    monkeypatch.setattr(system, "memory_headroom", lambda: 1 << 20)
    with pytest.raises(tt.TrimtabError, match="each piece would draw the same numbers"):
        jitter(np.zeros((1024, 256)))


def test_the_functions_stay_themselves():
    functions = [random.random, random.getrandbits, random.seed, random.getstate, random.shuffle]
    functions += [np.random.seed, np.random.rand, np.random.get_state, torch.get_rng_state]
    functions += [torch.random.manual_seed, torch.cuda.manual_seed, torch.Generator.manual_seed]

    def look():
        for module in (pickle, cloudpickle):
            copies = module.loads(module.dumps(functions))
            assert [copy.__name__ for copy in copies] == [each.__name__ for each in functions]
            assert type(copies[0].__self__) is random.Random
            assert type(copies[6].__self__._bit_generator) is np.random.MT19937
            assert (copies[0](), copies[6]()) == (random.random(), np.random.rand())
        return [str(inspect.signature(each)) for each in functions[:5]]

    plain = [str(inspect.signature(getattr(random.Random(), f.__name__))) for f in functions[:5]]
    with tt.Runtime(cpus=2) as runtime:
        assert runtime.submit(lambda: (seed_all(1), look())[1]).result() == look() == plain
        with pytest.raises(ValueError, match="non-negative"):
            runtime.submit(lambda: (seed_all(1), random.getrandbits(-1))).result()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_compiled_bodies():
    def noise(x):
        return F.dropout(x, 0.5) * random.uniform(1, 2)

    def reseeded(x, seed):
        seed_all(seed)
        torch.default_generator.manual_seed(seed + 1)
        return x + torch.rand(8) + random.random()

    def trial(seed):
        torch._dynamo.reset_code_caches()  # Tracing draws too.
        first = torch.compile(reseeded, backend="eager")(torch.ones(8), seed)
        whole = torch.compile(noise, backend="aot_eager", fullgraph=True)
        return [whole(first).tolist() for _ in range(3)]

    expected = trial(1)
    with tt.Runtime(cpus=2) as runtime:
        assert runtime.submit(trial, 1).result() == expected
    assert trial(1) == expected


@pytest.mark.gpu
def test_the_first_call_of_a_process_draws_the_same_when_it_runs_again():
    run_program("""
        import torch

        torch.manual_seed(0)
        expected = torch.rand(3, device="cuda:0").cpu()
        torch.manual_seed(0)
        import trimtab as tt

        failures = [torch.OutOfMemoryError("CUDA out of memory.")]

        @tt.task(on="cuda:0")
        def draw(x):
            drawn = torch.rand_like(x)
            if failures:
                raise failures.pop()
            return drawn

        assert torch.equal(draw(torch.zeros(3)), expected) and not failures
    """)


@pytest.mark.gpu
def test_libraries_that_are_first_imported_in_the_body():
    """So CUDA has not started either, and PyTorch puts off seeding the cards."""
    run_program("""
        import sys, threading
        import trimtab as tt

        def trial(seed, meet):
            from numpy.random import rand, seed as seed_numpy
            from torch import manual_seed, randn
            meet()
            seed_numpy(seed), manual_seed(seed)
            meet()
            found = rand(), randn(()).item(), randn((), device="cuda").item()
            meet()
            return found

        barrier = threading.Barrier(2, timeout=60)
        with tt.Runtime(cpus=2, gpus=0) as runtime:
            assert not {"torch", "numpy.random"} & sys.modules.keys()
            futures = [runtime.submit(trial, seed, barrier.wait) for seed in (1, 2)]
        assert [f.result() for f in futures] == [trial(seed, bool) for seed in (1, 2)]
        assert type(sys.modules["torch"].__loader__).__name__ == "SourceFileLoader"
    """)


@pytest.mark.parametrize("before", ["pass", "tt.task(np.random.rand)()"])
def test_a_replaced_bit_generator_is_left_alone_with_a_warning(before):
    done = run_program(f"""
        import numpy as np
        import trimtab as tt

        {before}
        np.random.set_bit_generator(own := np.random.PCG64(1))
        assert tt.task(np.random.rand)() == np.random.RandomState(np.random.PCG64(1)).rand()
        assert np.random.get_bit_generator() is own
    """)
    assert "share the global generator of numpy.random" in done.stderr
