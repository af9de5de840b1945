"""Iterables that keep their own position or epoch give a resumed loop the items of a plain one."""

import gc
import io
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from answers import resuming
from resumable import kinds
from resumable.helpers import run_until
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, Sampler
from torchdata.stateful_dataloader import StatefulDataLoader

import trimtab as tt
from trimtab.checkpoints import draws

pytestmark = pytest.mark.filterwarnings("ignore")
GLOBAL = torch.default_generator
LOADERS = ["shuffled", "own_generator", "stateful_persistent", "accelerated", "stream_in_a_loader"]


def cut_at(program, share, folder, is_killed=False):
    ticks = []
    expected = program.run(tick=lambda: ticks.append(None))
    resuming.compare(program, expected, [(int(len(ticks) * share), is_killed)], folder)


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("iterable", kinds.ITERABLES)
@pytest.mark.parametrize("share", [1 / 3, 1 / 2], ids=["between epochs", "in an epoch"])
def test_each_iterable_in_a_loop_of_epochs(folder, iterable, listed, share):
    cut_at(resuming.Program(0, ("global_generators",), iterable, listed=listed), share, folder)


@pytest.mark.parametrize("iterable", LOADERS)
def test_a_loader_with_workers_is_killed(folder, iterable):
    program = resuming.Program(0, ("global_generators",), iterable, listed=True, workers=2)
    cut_at(program, 1 / 2, folder, is_killed=True)


@pytest.mark.parametrize(
    "iterable", ["shuffled", "stateful", "accelerated", "stream", "reshuffling"]
)
def test_a_loader_with_no_seed_keeps_its_order(tmp_path, iterable, caplog):
    def run(folder, seed, stop):
        torch.manual_seed(seed)
        loader, _, begin = kinds.ITERABLES[iterable](0)
        state = {"seen": []}
        for epoch in tt.resumable(range(3), folder, state=state):
            begin(epoch)
            for batch in tt.resumable(loader, folder / "inner", 0, state):
                if len(state["seen"]) == stop:
                    return None
                state["seen"].append(kinds.plain(batch))
        return state["seen"]

    random.seed(0)
    expected = run(tmp_path / "whole", 0, None)
    for seed, stop in enumerate([1, len(expected) // 3, len(expected) - 1]):
        random.seed(seed)
        run(tmp_path / "cut", seed, stop)
    assert run(tmp_path / "cut", 9, None) == expected and not caplog.records


def forever(loader):
    while True:
        yield from loader


def sorted_stream():
    return kinds._TABLE.to_iterable_dataset(num_shards=2)


@pytest.mark.parametrize("take", [forever, iter])
@pytest.mark.parametrize(
    "make",
    [
        lambda: StatefulDataLoader(range(9), 2, shuffle=True),
        lambda: StatefulDataLoader(range(9), 2, shuffle=True, num_workers=1),
        lambda: StatefulDataLoader(sorted_stream(), 1),
        lambda: kinds.graph_of_nodes(0)[0],
        sorted_stream,
        kinds.Positioned,
    ],
)
def test_a_listed_loader_that_the_body_takes_items_from(folder, make, take, caplog):
    def run(loop, stop=None):
        torch.manual_seed(0)
        state = {"loader": make(), "seen": []}
        batches = take(state["loader"])
        for step in loop(range(11 if take is forever else 3), state):
            if step == stop:
                return None
            state["seen"].append((kinds.plain(next(batches)), torch.rand(1).item()))
        return state["seen"]

    def resumable(steps, state):
        return tt.resumable(steps, folder, 0, state)

    for stop in (2, 7) if take is forever else (1, 2):
        run(resumable, stop)
    assert run(resumable) == run(lambda steps, _: steps) and not caplog.records


@pytest.mark.parametrize("iterable", ["shuffled", "accelerated", "stream"])
def test_a_position_that_cannot_be_loaded_is_warned_of(folder, iterable, caplog):
    loader = kinds.ITERABLES[iterable](0)[0]
    batches = forever(loader)
    run_until(1, folder, {"loader": loader}, lambda _: next(batches))
    assert "cannot hold the place of state['loader']" in caplog.text


def test_an_iterator_that_lasts_from_epoch_to_epoch_is_warned_of(folder, caplog):
    numbers = itertools.count()
    for _ in tt.resumable(range(1), folder):
        list(tt.resumable(itertools.islice(numbers, 2), folder / "inner"))
    assert "cannot hold the place of the iterator numbers" in caplog.text


def test_a_loader_that_no_variable_leads_to_is_warned_of(folder, caplog):
    far = [[[[kinds.Reshuffling()]]]]
    for _ in tt.resumable(range(2), folder):
        list(tt.resumable(kinds.Reshuffling(), folder / "fresh"))
    assert not caplog.records
    for _ in tt.resumable(range(2), folder / "far"):
        list(tt.resumable(far[0][0][0][0], folder / "inner"))
    assert "cannot hold the Reshuffling of an inner loop" in caplog.text


def test_persistent_workers_that_may_draw_are_warned_of(folder, caplog):
    loader = DataLoader(kinds.Noisy(), 5, num_workers=1, persistent_workers=True)
    run_until(1, folder, {"loader": loader}, lambda _: list(loader))
    assert "the workers of state['loader']" in caplog.text


@pytest.mark.parametrize("may_draw", [False, True])
def test_workers_in_the_middle_of_the_bodys_pass_are_warned_of(folder, caplog, may_draw):
    dataset = kinds.Noisy() if may_draw else kinds._TABLE
    batches = iter(loader := StatefulDataLoader(dataset, num_workers=1))
    run_until(1, folder, {"loader": loader}, lambda _: next(batches))
    assert ("the workers of state['loader']" in caplog.text) == may_draw


def test_a_replay_that_begins_otherwise_is_warned_of(folder, caplog):
    def batches(order):
        return DataLoader(np.array(order, float), 2)

    run_until(1, folder, items=batches([0, 1, 2, 3]))
    run_until(0, folder, items=batches([0, 1, 2, 3]))
    assert not caplog.records
    run_until(0, folder, items=batches([3, 2, 1, 0]))
    assert "first item" in caplog.text


def test_too_many_draws_between_the_bodys_are_warned_of(folder, caplog, monkeypatch):
    monkeypatch.setattr(draws, "MOST_NOTES", 3)
    run_until(6, folder / "alone", items=(random.random() for _ in range(9)))
    assert not caplog.records
    run_until(6, folder, None, lambda _: random.random(), (random.random() for _ in range(9)))
    assert "random numbers that the iterable draws" in caplog.text


def test_a_datasets_data_is_not_saved(folder):
    loader = DataLoader(torch.utils.data.TensorDataset(torch.zeros(1 << 16)), 1 << 14)
    for _ in tt.resumable(range(1), folder, state={"loader": loader}):
        list(tt.resumable(loader, folder / "inner", 0))
    assert all(path.stat().st_size < 1 << 16 for path in folder.rglob("*.trimtab"))


@pytest.mark.parametrize("resumed", [False, True])
def test_what_the_program_lets_go_of_is_freed(folder, resumed):
    def run(stop):
        loader, model = StatefulDataLoader(range(3)), torch.nn.Sequential(torch.nn.Linear(1, 1))
        model.cache, state = [torch.zeros(1)], {"model": model}
        gone = [weakref.ref(each) for each in (loader, model[0], model[0].weight, model.cache[0])]
        for step in tt.resumable(range(3), folder, 0, state):
            list(tt.resumable(loader, folder / "inner", 0, state))
            if step == stop:
                loader = model.cache = None
                del model[0]
                return [reference() for reference in gone]

    gc.disable()
    try:
        assert all(run(stop) == [None] * 4 for stop in (1, 2)[: 1 + resumed])
    finally:
        gc.enable()


class Drawing(Sampler):
    """It picks each index only when it is asked for."""

    def __len__(self):
        return kinds.ROWS

    def __iter__(self):
        left = list(range(kinds.ROWS))
        while left:
            yield left.pop(random.randrange(len(left)))


class Augmented(kinds.Noisy):
    def __len__(self):
        return 12


def accelerated(loader):
    return prepare_data_loader(loader, torch.device("cpu"), 1, 0)


def with_drawing_body(make, steps, folder=None, stops=()):
    """What a loop sees in its first steps, if its body draws from the global generators too."""
    for stop in (*stops, steps):
        random.seed(0), torch.manual_seed(0)
        items, seen = make(), []
        for item in tt.resumable(items, folder, 0, {"seen": seen}) if folder else items:
            if len(seen) == stop:
                break
            seen.append((kinds.plain(item), random.random(), torch.rand(1).item()))
    return seen


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(range(9), batch_sampler=BatchSampler(Drawing(), 1, False)),
        lambda: DataLoader(range(9), 20, sampler=RandomSampler(range(9), True, 99, GLOBAL)),
        lambda: accelerated(DataLoader(range(9), sampler=Drawing())),
        lambda: accelerated(DataLoader(kinds.Noisy())),
    ],
    ids=["inner sampler", "shared generator", "sampler read ahead", "dataset read ahead"],
)
def test_a_loader_that_draws_ahead_of_the_body(folder, make, caplog):
    assert with_drawing_body(make, 5, folder, [2, 3]) == with_drawing_body(make, 5)
    assert not caplog.records


@pytest.mark.parametrize(
    "wrap",
    [
        enumerate,
        forever,
        lambda loader: forever(accelerated(loader)),
        lambda loader: zip(forever(loader), forever(loader), strict=True),
        lambda loader: forever(StatefulDataLoader(loader.dataset, shuffle=True)),
    ],
    ids=["enumerate", "forever", "accelerated", "zip", "stateful"],
)
def test_a_datasets_draws_do_not_use_up_the_notes(folder, wrap, caplog, monkeypatch):
    monkeypatch.setattr(draws, "MOST_NOTES", 20)
    monkeypatch.setattr(draws, "_MOST_AHEAD", 2)

    def make():
        return wrap(DataLoader(Augmented(), shuffle=True))

    stops = [11] if wrap is enumerate else [11, 29]
    assert with_drawing_body(make, 35, folder, stops) == with_drawing_body(make, 35)
    assert not caplog.records


def test_batches_that_are_kept_for_later_passes_are_made_as_they_were(folder, monkeypatch):
    monkeypatch.setattr(draws, "_MOST_AHEAD", 2)

    def make():
        return itertools.cycle(DataLoader(Augmented()))

    assert with_drawing_body(make, 24, folder, [13]) == with_drawing_body(make, 24)


@pytest.mark.parametrize("module", [random, np.random])
def test_the_spare_of_a_pair_of_normal_values_is_replayed(folder, module):
    normal = random.gauss if module is random else np.random.normal

    def walk(total=0):
        while True:
            yield (total := total + normal(0, 1))

    def run(loop, stop):
        module.seed(0)
        for item in loop(walk(), {"seen": (seen := [])}):
            if len(seen) == stop:
                return seen
            seen.append((item, normal(0, 1)))

    for stop in (3, 6):
        got = run(lambda items, state: tt.resumable(items, folder, 0, state), stop)
    assert got == run(lambda items, _: items, 6)


def test_iterators_that_cannot_draw_are_not_followed(folder, monkeypatch):
    monkeypatch.delattr(draws.Draws, "follow")
    assert len(run_until(9, folder, items=enumerate(zip(range(3), [4, 5, 6], strict=True)))) == 3


@pytest.mark.parametrize("is_open", [False, True])
def test_a_file_that_a_dataset_reads_by_index_is_no_state(folder, caplog, is_open):
    class Letters(kinds.Noisy):
        file = None

        def __getitem__(self, index):
            self.file = self.file or io.BytesIO(b"abcde")
            self.file.seek(index)
            return self.file.read(1)

    def run():
        loader = DataLoader(Letters(), None)
        if is_open:
            loader.dataset[0]
        return run_until(2, folder, {"loader": loader}, lambda _: list(loader))

    assert run() + run() == [0, 1, 2, 3] and not caplog.records
