"""When a loop saves, where it goes on, and how loops nest."""

import collections.abc
import itertools
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from resumable.helpers import checkpoints, contents, finish, run_until
from support import eventually
from tqdm import tqdm

import trimtab as tt
from trimtab import reporting
from trimtab.checkpoints import file, loop


@pytest.mark.parametrize(
    "make",
    [
        lambda: range(20, 0, -3),
        lambda: list("abcdefg"),
        lambda: "abcdefg",
        lambda: np.arange(7),
        lambda: dict.fromkeys("abcdefg"),
        lambda: (n * n for n in range(7)),
    ],
)
def test_each_item_runs_once(folder, make):
    runs = [run_until(stop, folder, items=make()) for stop in (2, 0, 3, None, None)]
    assert list(map(len, runs)) == [2, 0, 3, 2, 0]
    assert list(itertools.chain(*runs)) == list(make())


def test_a_sequence_is_skipped_without_reading_it(folder):
    read = []

    class Files(collections.abc.Sequence):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            read.append(index)
            return range(6)[index]

    run_until(4, folder, items=Files())
    read.clear()
    assert run_until(None, folder, items=Files()) == read == [4, 5]


def test_endless_iterables(folder):
    assert run_until(2, folder, items=range(1 << 80)) == [0, 1]
    assert run_until(2, folder, items=itertools.count()) == [2, 3]


def test_a_finished_loop_restores_its_final_state_and_says_so(folder, caplog):
    def run():
        state, ran = {"total": 0}, 0
        for n in tt.resumable(range(5), folder, state=state):
            state["total"] += n + random.random()
            ran += 1
        return ran, (state["total"], random.random())

    (first, result), files = run(), contents(folder)
    assert not caplog.records
    assert (first, run()) == (5, (0, result))
    assert "already finished" in caplog.text and contents(folder) == files


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (range(12), "has 12 items, but 10 in the checkpoint"),
        (iter(range(3)), "has 3 items, but the checkpoint is after 5"),
    ],
)
def test_another_length_is_refused(folder, items, message):
    run_until(5, folder, {"best": 1})
    state, files = {"best": 2}, contents(folder)
    with pytest.raises(tt.TrimtabError, match=message):
        run_until(1, folder, state, items=items)
    assert state == {"best": 2} and contents(folder) == files


@pytest.mark.parametrize(
    "make",
    [
        list,
        np.array,
        torch.tensor,
        enumerate,
        lambda order: range(order[0], order[0] + 5),
        lambda order: tqdm([(Path(str(n)), "label") for n in order], disable=True),
    ],
)
def test_another_order_is_refused(folder, make):
    run_until(2, folder, items=make([0, 1, 2, 3, 4]))
    with pytest.raises(tt.TrimtabError, match="another order"):
        run_until(1, folder, items=make([4, 1, 2, 3, 0]))
    assert len(run_until(None, folder, items=make([0, 1, 2, 3, 4]))) == 3


def test_an_order_that_is_in_the_state_is_restored(folder):
    first, second = [0, 1, 2], [2, 1, 0]
    run_until(1, folder, {"order": first}, items=first)
    assert run_until(None, folder, {"order": second}, items=second) == [1, 2]


def test_an_exception_saves_nothing_of_its_iteration_and_frees_the_folder(folder):
    state, handler = {"steps": []}, signal.getsignal(signal.SIGINT)
    steps = tt.resumable(range(5), folder, every=0, state=state)
    with pytest.raises(ZeroDivisionError):
        for step in steps:
            state["steps"].append(step)
            _ = 1 / (3 - step)
    assert signal.getsignal(signal.SIGINT) is handler
    assert list(steps) == [3, 4] and state["steps"] == [0, 1, 2]


def test_it_saves_on_the_timer(folder, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    for step in tt.resumable(range(100), folder, every="1min"):
        clock[0] += 25
        eventually(lambda: not any(t.name == "trimtab-checkpoint" for t in threading.enumerate()))
        assert len(checkpoints(folder)) == step // 3
        if step == 8:
            break
    assert run_until(1, folder, items=range(100)) == [6]


def test_the_loop_goes_on_while_a_copy_is_written(folder, monkeypatch):
    # A save is due at each step, which Windows' clock is too coarse to say.
    monkeypatch.setattr(loop, "time", type("Clock", (), {"monotonic": itertools.count().__next__}))
    go, chunks = threading.Event(), file.chunks
    monkeypatch.setattr(file, "chunks", lambda checkpoint: go.wait(20) and chunks(checkpoint))
    state = {"array": np.zeros(3), "list": []}
    for step in tt.resumable(range(10), folder, every=1e-9, state=state):
        state["array"] += 1
        state["list"].append(step)
        if step == 5:
            assert checkpoints(folder) == []
            go.set()
            break
    assert run_until(0, folder, state) == []
    assert state["array"].tolist() == [1, 1, 1] and state["list"] == [0]


def test_an_iterable_that_shuffles_gives_the_same_order(folder):
    def run(stop):
        state = {"own": np.random.default_rng()}

        def shuffled():
            order = random.sample(range(20), 20)
            yield from np.random.permutation(state["own"].permutation(order))

        def body(_):
            return random.random(), np.random.rand(), state["own"].random()

        random.seed()
        np.random.seed()
        return run_until(stop, folder, state, body, shuffled())

    assert sorted(run(5) + run(7) + run(None)) == list(range(20))


@pytest.mark.parametrize("inner", ["batches", "epoch-{}"])
def test_nested_loops_cut_off_anywhere_repeat_nothing(tmp_path, inner):
    def run(folder, stop):
        random.seed(0)
        state, ran = {"seen": []}, 0
        for epoch in tt.resumable(range(3), folder, state=state):
            order = random.sample(range(3), 3)
            for batch in tt.resumable(order, folder / inner.format(epoch), every=0, state=state):
                if ran == stop:
                    return ran, None
                state["seen"].append((epoch, batch, random.random()))
                ran += 1
            state["seen"].append(random.random())
        return ran, state["seen"]

    _, expected = run(tmp_path / "whole", None)
    for stop in range(9):
        run(tmp_path / str(stop), stop)
        assert run(tmp_path / str(stop), None) == (9 - stop, expected)


def test_nested_loops_with_no_seed_resume_in_the_first_outer_iteration(folder):
    def run(stop):
        random.seed()
        state = {"seen": [], "weight": random.random()}
        names = (name for _ in [0] for name in random.sample(range(50), 50))
        for name in tt.resumable(names, folder, state=state):
            lines = ((name, line, state["weight"]) for line in range(2))
            for line in tt.resumable(lines, folder / "lines", 0, {"seen": state["seen"]}):
                if stop and state["seen"]:
                    return None
                state["seen"].append(line)
            break
        return state["seen"]

    run(stop=True)
    (name, _, weight), second = run(stop=False)
    assert second == (name, 1, weight)


def test_an_inner_loop_with_another_order_starts_again(folder, caplog):
    def run(stop, order):
        state = {"seen": []}
        for _ in tt.resumable(range(1), folder, state=state):
            run_until(stop, folder / "inner", state, state["seen"].append, order)
            return state["seen"]

    run(2, [0, 1, 2])
    assert run(None, [2, 0, 1]) == [2, 0, 1] and "starts again" in caplog.text


def test_deleting_the_outer_folder_starts_the_inner_loops_again(tmp_path):
    def run():
        epochs = tt.resumable(range(2), tmp_path / "epochs")
        return [run_until(None, tmp_path / f"batches-{n}", items="ab") for n in epochs]

    run()
    shutil.rmtree(tmp_path / "epochs")
    assert run() == [["a", "b"]] * 2


def test_an_inner_folder_may_be_used_twice_in_an_iteration(folder):
    seen = []
    for _ in tt.resumable(range(2), folder):
        for _ in range(2):
            seen += tt.resumable("ab", folder / "inner", every=0)
    assert seen == list("ab" * 4)


def test_an_inner_loops_folder_is_not_for_a_loop_by_itself(folder):
    for _ in tt.resumable(range(1), folder):
        run_until(2, folder / "inner")
    with pytest.raises(tt.TrimtabError, match="inside 0 resumable loops, but was inside 1"):
        run_until(1, folder / "inner")


def test_loops_side_by_side_are_refused(folder):
    with pytest.raises(tt.TrimtabError, match="zip"):
        for _ in zip(*(tt.resumable(range(3), folder / name) for name in "ab"), strict=True):
            pass


def test_the_outermost_loop_reports_and_starts_from_where_it_was(folder, monkeypatch):
    def body(_):
        run_until(None, folder / "inner")

    run_until(3, folder, body=body, items=range(5))
    reports = []
    monkeypatch.setattr(reporting, "report", lambda *report: reports.append(report))
    run_until(0, folder, items=range(5))
    assert reports == [("loop", 3, 5)]
    run_until(None, folder, body=body, items=iter(range(5)))
    assert reports[1:] == [("loop", 3, None), ("loop", 4, None), ("loop", 5, None), ("loop", 5, 5)]


def test_it_works_off_the_main_thread(folder):
    handlers = []

    def body(_):
        handlers.append(signal.getsignal(signal.SIGTERM))

    thread = threading.Thread(target=run_until, args=(2, folder, None, body))
    thread.start()
    thread.join()
    assert handlers == [signal.getsignal(signal.SIGTERM)] * 2
    assert run_until(1, folder) == [2]


def test_the_body_may_change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "elsewhere").mkdir()
    run_until(1, "a/b", body=lambda _: os.chdir("elsewhere"))
    assert run_until(1, tmp_path / "a" / "b") == [1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"iterable": 100}, "range"),
        ({"iterable": {"a", "b"}}, "sorted"),
        ({"folder": None}, "must be a path"),
        ({"folder": ""}, "must be a path"),
        ({"every": "often"}, "not a duration"),
        ({"every": -1}, "not a duration"),
        ({"state": [1]}, "must be a dict"),
    ],
)
def test_bad_arguments(folder, arguments, message):
    with pytest.raises(tt.TrimtabError, match=message):
        tt.resumable(**{"iterable": range(3), "folder": folder, **arguments})


def test_it_loads_no_torch_and_an_unfinished_loop_lets_the_program_exit(folder):
    source = """
        state = {"array": np.zeros(1 << 20), "rng": np.random.default_rng()}
        list(tt.resumable(range(2), folder, state=state))
        list(tt.resumable(range(2), folder, state=state))
        held = iter(tt.resumable(range(9), folder + "-held", every=0, state=state))
        print(next(held), next(held), "torch" in sys.modules)
    """
    done = finish(folder, source)
    assert (done.returncode, done.stdout) == (0, "0 1 False\n")
    assert "Exception" not in done.stderr
