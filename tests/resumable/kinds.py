"""Kinds of state and of iterables, for programs that are compared with their plain selves.

A kind of state builds its objects afresh, and gives what to list in `state`, a step, and a way to
look at them. It looks through its own variables, so that a copy put in `state` does not pass.
"""

import copy
import dataclasses
import datetime
import enum
import functools
import itertools
import pathlib
import random
import types
from collections import deque

import datasets
import numpy as np
import torch
import torchmetrics
from accelerate import PartialState
from accelerate.data_loader import prepare_data_loader
from torch import nn
from torch.utils import data
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler
from torchmetrics import classification, wrappers

STATES, ITERABLES = {}, {}


def among(table):
    return lambda function: table.setdefault(function.__name__, function)


def plain(value):
    """As lists and numbers, for comparing."""
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | deque):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def accumulate(parameters, loss):
    """In place of `backward`, which a child cannot use once its parent has, if there are cards."""
    for each in parameters:
        each.grad = (each * loss).detach() + (0 if each.grad is None else each.grad)


def guesses(n):
    return (torch.arange(6) * (n + 2) % 7) / 7, (torch.arange(6) + n) % 3 % 2


@among(STATES)
def global_generators():
    drawn = []
    draw = lambda n: drawn.append([random.random(), np.random.rand(), torch.rand(1).item()])  # noqa: E731
    return drawn, draw, lambda: drawn


@among(STATES)
def training():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Dropout(0.2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def step(n):
        accumulate(model.parameters(), model(torch.randn(4, 2)).mean())
        model[2].p = 0.1 + n % 5 / 10
        if n % 2:
            optimizer.step(), schedule.step(), optimizer.zero_grad()

    return [schedule, model, optimizer], step, lambda: (model.state_dict(), model[2].p)


@among(STATES)
def metric():
    accuracy = classification.BinaryAccuracy()

    def step(n):
        accuracy(*guesses(n))
        if n % 5 == 4:
            accuracy.reset()

    return accuracy, step, lambda: (accuracy.metric_state, accuracy.update_count)


@among(STATES)
def metrics_in_a_module():
    model = nn.Linear(1, 1)
    model.scores = torchmetrics.MetricCollection(
        [classification.BinaryPrecision(), classification.BinaryRecall()]
    )
    model.others = {
        "all": torchmetrics.CatMetric(),
        "top": wrappers.MinMaxMetric(torchmetrics.MeanMetric()),
    }

    def step(n):
        model.scores.update(*guesses(n))
        for each in model.others.values():
            each.update(n * 5 % 7)
            each.compute()

    return (
        model,
        step,
        lambda: (model.scores.compute(), [m.compute() for m in model.others.values()]),
    )


@among(STATES)
def metric_tracker():
    tracker = wrappers.MetricTracker(torchmetrics.SumMetric(), maximize=True)

    def step(n):
        if n % 3 == 0:
            tracker.increment()
        tracker.update(n)

    return tracker, step, tracker.compute_all


@among(STATES)
def replaced_metric():
    held = {"mean": torchmetrics.MeanMetric()}

    def step(n):
        if n % 4 == 2:
            held["mean"] = torchmetrics.MeanMetric()
        held["mean"].update(n)

    return held, step, lambda: held["mean"].compute()


class Phase(enum.Enum):
    WARM, COLD = 1, 2


@dataclasses.dataclass(slots=True)
class Meter:
    total: float = 0.0


class Forgetful(nn.Module):
    """Its `state_dict` has next to nothing."""

    def __init__(self, outside):
        super().__init__()
        self.register_buffer("average", torch.zeros(2), persistent=False)
        self.register_buffer("first", None)
        self.calls, self.phase, self.hidden, self.scratch = 0, Phase.WARM, None, 1
        self.recent, self.outside, self.meter = deque(maxlen=3), outside, Meter()
        self.options = types.SimpleNamespace(rate=1.0, rng=np.random.default_rng(3))
        self.counts, self.unlisted = np.zeros(3), [nn.Linear(1, 1)]

    def forward(self, n):
        self.calls += 1
        self.average.lerp_(torch.rand(2), 0.5)
        self.first = torch.tensor([n]) if self.first is None else self.first
        self.hidden = torch.ones(1) if self.hidden is None else self.hidden * 2 + n
        self.recent.append((n, self.hidden))
        self.outside.append(self.options.rng.random())
        self.options.rate /= 2
        self.counts[n % 3] += 1
        self.meter = Meter() if n % 4 == 1 else self.meter
        self.meter.total += n
        self.unlisted[0].bias.data += 1
        self.phase = Phase.COLD if n % 3 else Phase.WARM
        vars(self).pop("scratch", None)


@among(STATES)
def attributes():
    model = Forgetful(outside := [])

    def look():
        names = "calls", "phase", "average", "first", "hidden", "recent", "counts", "meter"
        others = outside, model.options.rate, model.unlisted[0].bias, hasattr(model, "scratch")
        return [getattr(model, name) for name in names], others

    return model, model, look


class Ring(list):
    position = 0

    def add(self, value):
        self[self.position], self.position = value, (self.position + 1) % len(self)


@among(STATES)
def attributes_of_containers_and_parameters():
    ring, model = Ring([0] * 3), nn.Linear(1, 1)
    model.ring = Ring([0] * 4)

    def step(n):
        ring.add(n), model.ring.add(n)
        model.bias.visits = getattr(model.bias, "visits", 0) + 1

    return [ring, model], step, lambda: (ring, model.ring, model.bias.visits)


class Stopper:
    def __init__(self):
        self.best, self.waited, self.history = 0, 0, []

    def state_dict(self):
        return {"best": self.best, "history": self.history}

    def load_state_dict(self, state):
        self.best, self.waited = state["best"], 0
        self.history[:] = state["history"]

    def step(self, n):
        self.best, self.waited = max(self.best, n * 3 % 7), self.waited + 1
        self.history.append(n)


@among(STATES)
def partial_state_dict():
    stopper = Stopper()
    return stopper, stopper.step, lambda: vars(stopper)


class Copying:
    """Loading gives it other lists and arrays, and some with less in them."""

    def __init__(self, shared):
        self.front, self.back, self.shared = [], [], shared
        self.groups, self.history, self.total = {"kept": []}, [], np.zeros(1)

    def state_dict(self):
        whole = self.front, self.back, self.shared, self.groups["kept"]
        return {"whole": whole, "history": self.history[-1:], "total": self.total.astype("f2")}

    def load_state_dict(self, state):
        self.front, self.back, self.shared, self.groups["kept"] = state["whole"]
        self.history, self.total = state["history"], state["total"].astype(float)

    def step(self, n):
        for each in (self.front, self.shared, self.groups["kept"], self.history):
            each.append(n)
        self.front, self.back = self.back, self.front
        self.groups["last"] = n
        self.total += 0.1


@among(STATES)
def loaded_as_copies():
    listed, between = [], []
    owners = Copying(listed), Copying(between), Copying(between)

    def look():
        return listed, between, [vars(each) for each in owners]

    return [listed, *owners], lambda n: [each.step(n) for each in owners], look


class Wrapping(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups = inner, inner.param_groups


@among(STATES)
def wrapped_optimiser():
    model = nn.Linear(2, 1)
    optimizer = Wrapping(torch.optim.SGD(model.parameters(), 0.1, momentum=0.5))

    def step(n):
        accumulate(model.parameters(), 1)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.inner.step()

    return [model, optimizer], step, model.state_dict


@among(STATES)
def scaler_in_a_module():
    model = nn.Linear(1, 1)
    model.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(n):
        accumulate(model.parameters(), model.scaler.scale(torch.ones(())))
        model.scaler.step(optimizer), model.scaler.update(), optimizer.zero_grad()

    return model, step, lambda: (model.scaler.state_dict(), model.weight)


class Jitter:
    def __init__(self):
        self.rng = random.Random(1)

    def collate(self, rows):
        return [row + self.rng.random() for row in rows]


@among(STATES)
def generators_in_functions():
    model, rng, drawn = nn.Linear(1, 1), np.random.default_rng(1), []
    model.functions = [
        lambda: rng.random(),
        np.random.default_rng(2).random,
        random.Random(3).random,
        functools.partial(torch.rand, 1, generator=torch.Generator().manual_seed(4)),
        functools.partial(Jitter().collate, [0]),
    ]
    return [model, drawn], lambda n: drawn.extend(f() for f in model.functions), lambda: drawn


@among(STATES)
def paths_and_times():
    model = nn.Linear(1, 1)
    model.best = [None] * 5

    def step(n):
        day, span = datetime.date(2020, 1, 1), datetime.timedelta(n, 1, 2)
        time = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC if n % 2 else None) + span
        model.best = [*model.best, pathlib.Path(f"best/{n}"), range(1, n, 2), day, span, time]

    return model, step, lambda: model.best


@among(STATES)
def spawning():
    parent, seeds = np.random.default_rng(5), np.random.SeedSequence(6)
    held = {"parent": parent, "current": parent, "seeds": seeds, "children": [], "drawn": []}

    def step(n):
        held["children"].append(parent.spawn(1)[0] if n % 2 else random.Random(n))
        held["children"].append(np.random.default_rng(seeds.spawn(1)[0]))
        held["current"] = held["current"].spawn(1)[0] if n % 3 else held["current"]
        held["drawn"] += [
            each.random() for each in (parent, held["current"], *held["children"][-3:])
        ]

    return held, step, lambda: held["drawn"]


def _views(zeros):
    grid, outside = zeros((4, 4)), zeros(99)
    held = {"grid": grid, "window": outside[:2], "views": []}

    def step(n):
        if n % 3 == 0:
            held["own"] = zeros(6) + n
            held["halves"] = held["own"][:4], held["own"][2:]
            base = zeros(5)
            held["overlap"] = base[:3], base[1:]
        held["views"] = [*held["views"][-2:], [grid[n % 4], grid.T[1:, ::2], grid[:, 1]][n % 3]]
        for view in (*held["views"], *held["halves"], *held["overlap"], held["window"]):
            view += n + 1
        held["window"] = outside[n + 1 : n + 3]

    def look():
        return held, np.shares_memory(np.asarray(held["window"]), np.asarray(outside))

    return held, step, look


@among(STATES)
def array_views():
    return _views(np.zeros)


@among(STATES)
def tensor_views():
    return _views(torch.zeros)


@among(STATES)
def views_of_a_module():
    model, array = nn.Linear(3, 2), np.arange(4.0)
    held = {"model": model, "array": array}

    def step(n):
        held.setdefault("row", model.weight.detach()[1]).add_(n)
        held.setdefault("bias", model.bias.detach().numpy())[0] += 1
        held.setdefault("tensor", torch.from_numpy(array)[1:]).mul_(2)
        held.setdefault("backwards", array[::-1])[0] += n
        held.setdefault("wide", np.broadcast_to(array, (2, 4)))
        held.setdefault("live", model.state_dict())

    return held, step, lambda: (model.weight, model.bias, array, held["wide"], held["live"])


@among(STATES)
def grown_tensors():
    weight, log, moved = nn.Parameter(torch.zeros(1)), torch.zeros(0), torch.zeros(2)
    optimizer = torch.optim.SGD([weight], 0.1)
    held = {"optimizer": optimizer, "weight": weight, "log": log, "moved": moved, "was": moved[:]}

    def step(n):
        weight.data, weight.grad = torch.cat([weight.data, torch.ones(n % 2)]), None
        accumulate([weight], weight.sum())
        optimizer.step()
        log.resize_(len(log) + 1)[-1] = n
        moved.data = moved + 1

    return held, step, lambda: (weight, weight.grad, log, moved, held["was"])


@among(STATES)
def grown_module():
    model = nn.Sequential(nn.Embedding(1, 2), nn.Linear(2, 2))
    model.register_buffer("seen", torch.zeros(0))
    table = model[0].weight

    def step(n):
        table.data = torch.cat([table.data, torch.rand(1, 2)])
        model.seen = torch.cat([model.seen, torch.tensor([n])])
        model.register_buffer(f"mark{n % 3}", torch.tensor(n), persistent=bool(n % 3))
        model[1].bias = nn.Parameter(model[1].bias + 1)
        if n % 4 == 1:
            model.add_module(f"copy{n}", copy.deepcopy(model[1]))

    return model, step, lambda: (table, model.state_dict(), dict(model.named_buffers()))


# An iterable gives what to loop over, what may be listed in `state`, and what each epoch begins by.

ROWS = 5


def _nothing(epoch):
    pass


class Noisy(data.Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return index + torch.rand(1).item() + random.random()


@among(ITERABLES)
def numbers(workers):
    return range(3), None, _nothing


@among(ITERABLES)
def shuffled(workers):
    loader = data.DataLoader(Noisy(), 2, shuffle=True, num_workers=workers)
    return loader, loader, _nothing


@among(ITERABLES)
def own_generator(workers):
    generator = torch.Generator().manual_seed(1)
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = data.DataLoader(range(ROWS), 2, True, generator=generator, **options)
    return loader, generator, _nothing


@among(ITERABLES)
def reseeded_generator(workers):
    generator = torch.Generator()
    loader = data.DataLoader(range(ROWS), 2, True, generator=generator, num_workers=workers)
    return loader, loader, lambda epoch: generator.manual_seed(epoch // 2)


@among(ITERABLES)
def drawing_collate(workers):
    loader = data.DataLoader(range(ROWS), 2, collate_fn=Jitter().collate, num_workers=workers)
    return loader, loader, _nothing


@among(ITERABLES)
def persistent(workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = data.DataLoader(range(ROWS), 2, True, **options)
    return loader, loader, _nothing


@among(ITERABLES)
def stateful(workers):
    loader = StatefulDataLoader(Noisy(), 2, shuffle=True, num_workers=workers)
    return loader, loader, _nothing


@among(ITERABLES)
def stateful_persistent(workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers)}
    loader = StatefulDataLoader(range(ROWS), 2, shuffle=True, **options)
    return loader, loader, _nothing


@among(ITERABLES)
def stateful_sampler(workers):
    sampler = StatefulDistributedSampler(range(ROWS), 1, 0)
    loader = StatefulDataLoader(range(ROWS), 2, sampler=sampler, num_workers=workers)
    return loader, [sampler, loader], sampler.set_epoch


@among(ITERABLES)
def graph_of_nodes(workers):
    sampler = nodes.SamplerWrapper(data.DistributedSampler(range(ROWS), 1, 0))
    loader = nodes.Loader(nodes.Batcher(sampler, 2, drop_last=False))
    return loader, loader, _nothing


def _accelerated(source, workers, shuffle=True, **options):
    loader = data.DataLoader(source, 2, shuffle, num_workers=workers)
    loader = prepare_data_loader(loader, torch.device("cpu"), 1, 0, **options)
    return loader, loader, _nothing


@among(ITERABLES)
def accelerated(workers):
    return _accelerated(range(ROWS), workers, use_seedable_sampler=True)


@among(ITERABLES)
def accelerated_by_hand(workers):
    loader, listed, _ = accelerated(workers)
    return loader, listed, lambda epoch: loader.set_epoch(10 * (epoch // 2))


@among(ITERABLES)
def accelerated_stateful(workers):
    return _accelerated(
        range(ROWS), workers, use_seedable_sampler=True, use_stateful_dataloader=True
    )


@among(ITERABLES)
def accelerated_stream(workers):
    PartialState().device = torch.device("cpu")  # It ignores the loader's, and a fork has no CUDA.
    return _accelerated(_stream(), workers, False, dispatch_batches=True, put_on_device=True)


_TABLE = datasets.Dataset.from_dict({"x": list(range(4))})


def _stream():
    return _TABLE.to_iterable_dataset(num_shards=2).shuffle(seed=1, buffer_size=2)


@among(ITERABLES)
def stream(workers):
    source = _stream()
    return source, source, source.set_epoch


@among(ITERABLES)
def stream_with_no_epochs(workers):
    source = _stream()
    return source, source, _nothing


@among(ITERABLES)
def stream_in_a_loader(workers):
    source = _stream()
    loader = StatefulDataLoader(source, 1, num_workers=workers)
    return loader, loader, source.set_epoch


@among(ITERABLES)
def stream_through_a_pair(workers):
    source = _stream()
    return source, (source.state_dict, source.load_state_dict), _nothing


class Reshuffling:
    def __init__(self):
        self.order, self.rng, self.epoch = list(range(4)), random.Random(2), 0

    def __iter__(self):
        self.epoch += 1
        self.rng.shuffle(self.order)
        return iter([(self.epoch, each) for each in self.order])


class Positioned:
    """Written as torchdata's samplers are: loading sets where the next pass begins."""

    def __init__(self):
        self.epoch, self.done, self.begin = 0, 0, 0

    def __iter__(self):
        self.done, self.begin = self.begin, 0
        while self.done < 4:
            self.done += 1
            yield self.epoch, self.done
        self.epoch += 1

    def state_dict(self):
        return {"epoch": self.epoch, "done": self.done}

    def load_state_dict(self, state):
        self.epoch, self.begin = state["epoch"], state["done"]


@among(ITERABLES)
def reshuffling(workers):
    return Reshuffling(), None, _nothing


@among(ITERABLES)
def positioned(workers):
    source = Positioned()
    return source, source, _nothing


class Endless:
    """Each pass takes some more from one iterator, which `load_state_dict` makes again."""

    def __init__(self):
        self.numbers, self.begin, self.done = None, 0, 0

    def __iter__(self):
        self.numbers = self.numbers or itertools.count(self.begin)
        for _ in range(3):
            self.done += 1
            yield next(self.numbers)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.numbers, self.begin, self.done = None, state["done"], state["done"]


@among(ITERABLES)
def endless(workers):
    source = Endless()
    return source, source, _nothing


@among(ITERABLES)
def state_in_a_closure(workers):
    hidden = {"epoch": 0}

    class Source:
        state_dict, load_state_dict = hidden.copy, hidden.update

        def __iter__(self):
            hidden["epoch"] += 1
            yield from [hidden["epoch"]] * 3

    return (source := Source()), source, _nothing


@among(ITERABLES)
def record(workers):
    @dataclasses.dataclass
    class Source:
        epoch: int = 0

        def __iter__(self):
            self.epoch += 1
            return iter([self.epoch] * 3)

    return (source := Source()), source, _nothing


def _twice(source):
    for _ in range(2):
        yield from source


def _jumbled(source):
    for item in source:
        yield item, random.random(), np.random.rand()


#: What may stand between an iterable and its loop.
WRAPPERS = {
    "bare": lambda source: source,
    "enumerate": enumerate,
    "zip": lambda source: zip(source, itertools.count(), strict=False),
    "islice": lambda source: itertools.islice(source, 2),
    "chained epochs": _twice,
    "drawing": _jumbled,
}
