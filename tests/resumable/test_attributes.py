"""What `state_dict` leaves out is saved, or else warned of at the save that lacks it."""

import itertools
import logging
import re
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torchmetrics
from accelerate import Accelerator
from answers import resuming
from resumable import kinds
from resumable.helpers import checkpoints, contents, run_until
from torch import nn

import trimtab as tt
from trimtab.checkpoints import changes

pytestmark = pytest.mark.filterwarnings("ignore")


def holding(**attributes):
    model = nn.Linear(1, 1)
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize("kind", kinds.STATES)
@pytest.mark.parametrize("cuts", [[3], [10, 5]], ids=str)
def test_each_kind_of_state(folder, kind, cuts):
    program = resuming.Program(0, (kind,), "numbers")
    resuming.compare(program, program.run(), [(cut, False) for cut in cuts], folder)


def test_what_the_loop_left_alone_is_as_the_new_run_has_it(folder, caplog):
    saved = holding(calls=0, where="cuda:1", table=torch.zeros(2), noise=torch.rand(3), old=1)
    run_until(2, folder, {"model": saved}, lambda _: setattr(saved, "calls", saved.calls + 1))
    fresh = holding(calls=0, where="cpu", table=torch.ones(4), noise=torch.rand(3), new=2)
    run_until(0, folder, {"model": fresh})
    assert (fresh.calls, fresh.where, fresh.table.tolist(), fresh.new) == (2, "cpu", [1] * 4, 2)
    assert torch.equal(fresh.noise, saved.noise) and not caplog.records


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_large_array_is_saved_only_once_it_has_changed(folder, zeros, caplog):
    def body(step):
        if step == 1:
            np.asarray(saved.table)[1234] = 1  # No version counter sees this.

    saved = holding(table=zeros(1 << 19))
    run_until(2, folder, {"model": saved}, body)
    before, after = (path.stat().st_size for path in checkpoints(folder))
    assert before < 1 << 16 and after > saved.table.nbytes
    run_until(0, folder, {"model": holding(table=(table := zeros(1 << 19)))})
    assert table[1234] == table.sum() == 1 and not caplog.records


def test_a_large_array_that_differs_in_the_new_run_is_warned_of(folder, caplog):
    run_until(1, folder, {"model": holding(table=torch.rand(1 << 19))})
    run_until(0, folder, {"model": holding(table=torch.rand(1 << 19))})
    assert "state['model'].table is not what it was" in caplog.text


def counter():
    count = 0

    def bump():
        nonlocal count
        count += 1

    return bump


class Stranger:
    pass


@pytest.mark.parametrize(
    ("make", "change", "name"),
    [
        (itertools.count, lambda m: next(m.it), ".it"),
        (lambda: iter([1, 2, 3]), lambda m: next(m.it), ".it"),
        (lambda: (n for n in range(9)), lambda m: next(m.it), ".it"),
        (counter, lambda m: m.it(), ".it"),
        (lambda: torch.relu, lambda m: setattr(m, "it", torch.tanh), ".it"),
        (lambda: None, lambda m: setattr(m, "it", Stranger()), ".it"),
        (lambda: None, lambda m: setattr(m, "it", re.IGNORECASE | re.DOTALL), ".it"),
        (list, lambda m: m.it.append(object()), ".it"),
        (lambda: np.array([0, "a"], object), lambda m: m.it.fill(1), ".it"),
        (lambda: None, lambda m: m.add_module("extra", nn.Conv1d(1, 1, 1)), ".extra"),
        (lambda: None, lambda m: m.register_forward_hook(print), ""),
    ],
)
def test_a_change_that_cannot_be_saved_is_warned_of_once_at_that_save(
    folder, caplog, make, change, name
):
    model, warnings = holding(it=make(), calls=0), []

    def body(step):
        warnings.append(len(caplog.records))
        model.calls += 1
        if step == 2:
            change(model)

    run_until(5, folder, {"model": model}, body)
    assert warnings == [0, 0, 0, 1, 1] and f"state['model']{name}, which" in caplog.text
    if name != ".extra":
        run_until(0, folder, {"model": (fresh := holding(it=make(), calls=0))})
        assert fresh.calls == 5 and f"lacks {'' if name else 'the hooks of '}state" in caplog.text


def test_what_is_no_state_is_passed_over(folder, tmp_path, caplog):
    def run(stop):
        with open(tmp_path / "log", "a") as file:
            model = holding(file=file, lock=threading.Lock(), log=logging.getLogger("x"), f=print)
            model.me, model.device = [model], torch.device("cpu")
            run_until(
                stop, folder, {"model": model}, lambda n: (print(n, file=file), model.log.debug(n))
            )

    run(2), run(2)
    assert not caplog.records


def test_a_flag_is_not_restored_without_what_it_stands_for(folder, caplog):
    def run():
        model = holding(ready=False, helper=None)

        def body(_):
            if not model.ready:
                model.helper, model.ready = Stranger(), True
            assert model.helper is not None

        return run_until(2, folder, {"model": model}, body)

    assert (run(), run()) == ([0, 1], [2, 3]) and "state['model'].ready" in caplog.text


def test_a_refusal_takes_back_the_growth(folder):
    def refuse(_):
        raise KeyError("no")

    def make(setter):
        return {"model": nn.Linear(1, 1), "x": torch.zeros(1), "picky": (list, setter)}

    def grow(_):
        saved["model"].register_buffer("extra", torch.ones(1))
        saved["model"].bias.data = saved["x"].data = torch.ones(3)

    run_until(1, folder, saved := make(print), grow)
    state, files = make(refuse), contents(folder)
    before = kinds.plain([state["model"].state_dict(), state["x"]])
    with pytest.raises(tt.TrimtabError, match="loading it raised"):
        run_until(0, folder, state)
    assert kinds.plain([state["model"].state_dict(), state["x"]]) == before
    assert contents(folder) == files


def test_a_new_model_and_optimiser_are_restored_into_the_old(tmp_path):
    def make():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        return {"model": model, "opt": torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)}

    def run(folder, stop):
        def body(step):
            if step in (1, 2):
                state.update(make())
            state["model"](torch.ones(1)).sum().backward()
            state["opt"].step()

        torch.manual_seed(0)
        run_until(stop, tmp_path / folder, state := make(), body)
        return kinds.plain(state["model"].state_dict())

    run("cut", 4)
    assert run("cut", 2) == run("whole", 6)


def test_a_metric_in_a_handle(folder):
    @tt.task(updates="metric")
    def add(metric, n):
        metric.update(n)

    for _ in range(2):
        state = {"metric": tt.data(torchmetrics.SumMetric())}
        run_until(3, folder, state, lambda n, state=state: add.submit(state["metric"], n))
    assert state["metric"].get().compute() == 15


@pytest.mark.gpu
@pytest.mark.two_gpus
@pytest.mark.parametrize("second", ["cuda:0", "cpu"])
def test_attributes_and_views_go_on_on_another_device(folder, second, caplog):
    with tt.paging():  # From now on, a tensor's address is not that of its memory.
        torch.ones(1, device="cuda")

    def run(device):
        metric, grid = torchmetrics.CatMetric().to(device), torch.zeros(3, device=device)
        model = holding(table=torch.ones(1 << 19, device=device))
        state = {"metric": metric, "grid": grid, "model": model}

        def body(n):
            metric.update(torch.tensor([n], device=device))
            state.setdefault("part", grid[1:]).add_(1)
            own = state.setdefault("own", torch.zeros(2, device=device))
            state.setdefault("half", own[1:]).add_(1)

        run_until(2, folder, state, body)
        return kinds.plain([metric.compute(), grid, state["own"]])

    run("cuda:1")
    assert run(second) == [[0, 1, 2, 3], [0, 4, 4], [0, 4]] and not caplog.records


def test_a_tensor_over_a_read_only_file_is_not_written_to(folder, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(4.0))
    for expected in ([0], [1]):
        model = holding(table=torch.from_numpy(np.load(tmp_path / "table.npy", mmap_mode="r")))
        assert run_until(1, folder, {"model": model}) == expected


def test_a_listed_buffer_that_can_be_indexed_is_read_in_full(folder, caplog, monkeypatch):
    class Buffer(kinds.Stopper):
        def __getitem__(self, index):
            return self.priorities[index]

    monkeypatch.setattr(changes, "_MOST_DATA", 1 << 10)
    for _ in range(2):
        (buffer := Buffer()).priorities = np.zeros(1 << 19)
        run_until(2, folder, {"buffer": buffer}, lambda n, b=buffer: b.priorities.put(n + 1, 1))
    assert buffer.priorities.sum() == 4 and not caplog.records


def test_an_accelerator_goes_on_accumulating(folder, caplog):
    def run(stop):
        accelerator, seen = Accelerator(cpu=True, gradient_accumulation_steps=3), []
        for step in tt.resumable(range(6), folder, 0, {"seen": seen}):
            if step == stop:
                break
            with accelerator.accumulate():
                seen.append(accelerator.sync_gradients)
        return seen

    run(2)
    assert run(None) == [False, False, True] * 2 and not caplog.records


class Touchy:
    __slots__ = ()

    def __getattr__(self, name):
        raise KeyError(name)


def chained():
    link = None
    for _ in range(1200):
        link = types.SimpleNamespace(next=link)
    return link


ODD = {
    "proxy that raises": Touchy,
    "dead proxy": lambda: weakref.proxy(Stranger()),
    "lazy module": lambda: nn.LazyLinear(1),
    "records with objects": lambda: np.zeros(2, "i4,O"),
    "expanded tensor": lambda: torch.ones(1).expand(1 << 25, 1 << 25),
    "broadcast array": lambda: np.broadcast_to(1.0, (1 << 25, 1 << 25)),
    "long key": lambda: {1 << 20_000: []},
    "chunks": lambda: torch.ones(2, requires_grad=True).chunk(2),
}


@pytest.mark.parametrize("make", ODD.values(), ids=ODD)
def test_an_attribute_that_is_hard_to_read_does_not_stop_the_loop(folder, make):
    def run():
        (dataset := kinds.Noisy()).odd, model = make(), holding(odd=make())
        loader = torch.utils.data.DataLoader(dataset, collate_fn=lambda _: [make()])
        return run_until(2, folder, {"model": model, "loader": loader}, items=loader)

    assert len(run() + run()) == 4


def test_a_long_chain_of_objects(folder):
    def run():
        end = model = holding(next=chained())
        while end.next:
            end = end.next
        run_until(2, folder, {"model": model}, lambda n: setattr(end, f"step{n}", n))
        return len(vars(end))

    assert (run(), run()) == (3, 5)


def test_chunks_of_a_parameter_that_has_changed_since(folder):
    def body(_):
        model.halves = model.bias.chunk(1)
        with torch.no_grad():
            model.bias += 1

    model = holding()
    assert run_until(2, folder, {"model": model}, body) == [0, 1]
