"""Seeded calls with `split`, made to run out of memory at random points, against plain ones.

They need two emulated cards. Readers take as many items as the piece has rows, so a column that
comes whole gives a wrong answer, as it would in a real program, and not an error.
"""

import collections
import dataclasses
import operator
import pathlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import trimtab_emulator as emulator
from answers import column_kinds

import trimtab as tt

Pair = collections.namedtuple("Pair", ["left", "right"])
COMBINES = ("concat", "sum", "mean", "function")


@dataclasses.dataclass
class Fields:
    first: Any
    second: Any
    note: str = "whole"


@dataclasses.dataclass
class Program:
    body: Callable[..., Any]
    arguments: list[Any]
    options: dict[str, Any]
    rows: int
    #: Nothing in it should keep it from being cut.
    can_be_cut: bool
    words: str
    #: The rows of each run of the body.
    runs: list[int]


class Builder:
    def __init__(self, seed, folder):
        self.random, self.folder = random.Random(seed), folder
        self.rows = self.random.choice([2, 3, 5, 8, 13, 24])
        self.kinds, self.can_be_cut = [], True

    def numbers(self):
        return np.array([self.random.randrange(1, 200) for _ in range(self.rows)], float)

    def array(self, axis):
        block = column_kinds.wide(self.numbers())
        block = block.T if axis else block
        self.kinds.append("array")
        make = self.random.choice([torch.tensor, np.array])
        return make(block), lambda column: column.sum(0 if axis else 1).tolist()

    def column(self, axis):
        draw = self.random.random()
        if draw < 0.2:
            return self.array(axis)
        table = column_kinds.CUT
        if draw > 0.88:
            table = self.random.choice([column_kinds.WHOLE] * 2 + [column_kinds.NUMBERED])
        name = self.random.choice(list(table))
        self.kinds.append(name)
        column, read = table[name](self.numbers(), self.folder / f"{len(self.kinds)}")
        has_axes = len(getattr(column, "shape", ())) > 1 or name == "xarray Dataset"
        if axis and has_axes:
            self.kinds[-1] = "-"
            return self.array(axis)
        self.can_be_cut &= table is column_kinds.CUT
        return column, read

    def nest(self, axis, depth):
        if not depth or self.random.random() < 0.45:
            return self.column(axis)
        (a, read_a), (b, read_b) = self.nest(axis, depth - 1), self.nest(axis, depth - 1)
        form = self.random.choice(["dict", "UserDict", "dataclass", "namedtuple", "list", "tuple"])
        self.kinds.append(f"in a {form}")
        if form in ("list", "tuple"):
            # The array makes it a structure. With as many rows as items, it could be samples.
            c, read_c = self.array(axis)
            self.can_be_cut &= self.rows != 3 and not all(map(is_array, (a, b)))
            return (list if form == "list" else tuple)([a, b, c]), joined(
                tuple, read_a, read_b, read_c
            )
        if form == "dataclass":
            return Fields(a, b), joined(operator.attrgetter("first", "second"), read_a, read_b)
        if form == "namedtuple":
            return Pair(a, b), joined(tuple, read_a, read_b)
        fields = {"a": a, "rate": 0.5, "b": b, "mask": None}
        mapping = fields if form == "dict" else collections.UserDict(fields)
        return mapping, joined(operator.itemgetter("a", "b"), read_a, read_b)

    def sharing(self, x):
        """Another argument in the memory of `x`, which has a row to spare."""
        how = self.random.choice(["same", "view", "NumPy", "shifted", "apart", "apart", "apart"])
        self.kinds.append(f"y is {how}")
        rows = x[:-1]
        choices = {"same": rows, "view": rows[:], "NumPy": rows.numpy(), "shifted": x[1:]}
        return rows, choices.get(how, torch.tensor(self.numbers())), how != "apart"


def is_array(value):
    return isinstance(value, np.ndarray | torch.Tensor)


def joined(parts, *readers):
    def read(node):
        columns = [reader(part) for reader, part in zip(readers, parts(node), strict=True)]
        return [sum(map(operator.mul, row, (1, 3, 7))) for row in zip(*columns, strict=False)]

    return read


def failing(seed, points, wraps):
    """Gives what a body calls at each point. It fails an allocation at the chosen visits."""
    visits = iter(range(1 << 30))

    def point():
        if next(visits) in points and (device := tt.device()) != "cpu":
            emulator.fail_allocations(torch.device(device).index)
            try:
                torch.empty(1, device=device)
            except torch.OutOfMemoryError as error:
                if wraps:
                    raise ValueError(f"program {seed} failed") from error
                raise

    return point


def combined(values, combine):
    return values if combine == "concat" else values.mean() if combine == "mean" else values.sum()


def in_step(builder, combine, point, runs):
    """Columns at any depth, beside two arrays that may share memory."""
    choose = builder.random
    x, y, shares = builder.sharing(torch.tensor([*builder.numbers(), 0.0]))
    axis, updates = choose.choice([0, 0, 0, 1, -1]), choose.random() < 0.3
    (a, read_a), (b, read_b) = builder.nest(0, 2), builder.nest(axis, 1)
    read = joined(tuple, read_a, read_b)

    def body(x, y, a, b):
        runs.append(len(x))
        point()
        if updates:
            x += 1
        rows = [
            n + 11 * m for n, m, _ in zip(read((a, b)), y.tolist(), range(len(x)), strict=False)
        ]
        point()
        return combined(x * x.new_tensor(rows), combine)

    options = {"split": {"x": 0, "y": 0, "a": 0, "b": axis}, "updates": ("x",) * updates}
    if updates and shares:
        builder.can_be_cut = False
    else:
        options["on"] = choose.choice(["any", "gpu"])
    return body, [x, y, a, b], options


def samples(builder, combine, point, runs):
    """A container with an item for each sample, and nothing beside it to show that."""
    choose, length = builder.random, builder.random.choice([2, 3, 6])
    items = [torch.arange(length) * n for n in builder.numbers().tolist()]
    form = choose.choice(["tuple", "list", "deque", "numbered", "files", "records", "pairs"])
    builder.kinds.append(f"samples: {form}")
    builder.can_be_cut = False
    batch, read = {
        "tuple": (tuple(items), list),
        "list": (items, list),
        "deque": (collections.deque(items), list),
        "numbered": ({f"clip{i}": item for i, item in enumerate(items)}, dict.values),
        "files": ({f"{i}.wav": item for i, item in enumerate(items)}, dict.values),
        "records": ([{"clip": item} for item in items], lambda b: [r["clip"] for r in b]),
        "pairs": ([(item, "name") for item in items], lambda b: [clip for clip, _ in b]),
    }[form]

    def by_name(batch):
        runs.append(len(batch))
        point()
        return combined(torch.stack([clip.max() for clip in batch.values()]), combine)

    if choose.random() < 0.2:
        named = {"k" * (i + 1): item for i, item in enumerate(items)}
        return by_name, [named], {"split": "batch", "on": "gpu"}

    def body(batch):
        runs.append(len(batch))
        point()
        return combined(torch.stack([clip.max() for clip in read(batch)]), combine)

    return body, [batch], {"split": "batch", "on": "gpu"}


def alone(builder, combine, point, runs):
    """The only split argument is a column of any kind."""
    column, read = builder.column(0)
    while builder.kinds[-1] in ("bytes", "longer Series", "longer deque"):  # Not its rows.
        column, read = builder.column(0)

    def body(column):
        point()
        values = torch.tensor(list(read(column)), dtype=torch.float64, device=tt.device())
        runs.append(len(values))
        return combined(values, combine)

    return body, [column], {"split": "column", "on": "gpu"}


def make(seed, folder, *, faults):
    folder.mkdir(parents=True)
    builder, runs = Builder(seed, folder), []
    choose = builder.random
    build = choose.choices([in_step, samples, alone], [8, 1, 1])[0]
    combine = choose.choice(COMBINES[build is samples :])
    points = {
        choose.randrange(2) * (build is in_step),
        *choose.sample(range(2, 12), choose.randrange(2)),
    }
    point = failing(seed, points if faults else (), wraps=choose.random() < 0.3)
    body, arguments, options = build(builder, combine, point, runs)
    options["combine"] = sum if combine == "function" else combine
    body.__qualname__ = f"program{seed}"  # So that no seed learns from another's failures.
    words = f"seed {seed}: {builder.rows} rows of {builder.kinds}, {options}"
    return Program(body, arguments, options, builder.rows, builder.can_be_cut, words, runs)


def check(seed: int, folder: pathlib.Path) -> None:
    plain = make(seed, folder / f"{seed}-plain", faults=False)
    program = make(seed, folder / f"{seed}-task", faults=True)
    expected = plain.body(*plain.arguments)
    choose = random.Random(seed)
    try:
        with tt.Runtime(gpus=2):
            if choose.random() < 0.3:  # In an upload, or in any operator.
                emulator.fail_allocations(choose.randrange(2), after=choose.randrange(12))
            got = tt.task(program.body, **program.options)(*program.arguments)
    except Exception as error:
        raise AssertionError(f"{program.words} raised {error!r}") from error
    finally:
        for gpu in range(2):
            emulator.clear_faults(gpu)
    pairs = [(got, expected)]
    if program.options.get("updates"):
        pairs += zip(program.arguments[:2], plain.arguments[:2], strict=True)
    for ours, theirs in pairs:
        is_same = ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-12, atol=0)
        assert is_same, f"{program.words} gave {ours}, not {theirs}, in runs of {program.runs}"
    if program.can_be_cut and len(program.runs) > 1:
        assert min(program.runs) < program.rows, f"{program.words} was not cut"
