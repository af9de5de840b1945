"""Seeded stencils on every kind of storage, with faults at random points, against plain loops.

They need two emulated cards. All values are small whole numbers, so answers must be equal.
"""

import contextlib
import dataclasses
import itertools
import random
import re
from typing import Any
from unittest import mock

import h5py
import numpy as np
import torch
import trimtab_emulator as emulator
import xarray as xr
import zarr

import trimtab as tt
from trimtab.api.iteration import slabs
from trimtab.calls import streaming
from trimtab.core import offers
from trimtab.values import reading

STORAGES = ["numpy", "memmap", "hdf5", "zarr", "xarray", "tensor", "tensor on a card"]
FAULTS = ["none", "crowded", "crowded", "allocations", "no kernel", "error"]
PRIME = 251


class Boom(Exception):
    pass


def store(kind, values, path, draw, files):
    order = draw.choice("CF")
    chunks = tuple(draw.randint(1, length) for length in values.shape)
    if kind == "memmap":
        array = np.memmap(path, values.dtype, "w+", shape=values.shape, order=order)
        array[...] = values
        return array
    if kind == "hdf5":
        file = files.enter_context(h5py.File(path, "w"))
        return file.create_dataset("rows", data=values, chunks=draw.choice([None, chunks]))
    if kind == "zarr":
        # Each chunk takes Zarr a millisecond.
        chunks = tuple(max(c, n // 3) for c, n in zip(chunks, values.shape, strict=True))
        return zarr.create_array(draw.choice([{}, str(path)]), data=values, chunks=chunks)
    array = np.array(values, order=order)
    if kind == "xarray":
        return xr.DataArray(
            array, {"dim_0": np.arange(len(array))}, [f"dim_{i}" for i in range(array.ndim)]
        )
    if kind == "numpy":
        return array
    return torch.from_numpy(array).to("cpu" if kind == "tensor" else f"cuda:{draw.randrange(2)}")


def values_of(array):
    return array.numpy(force=True).copy() if torch.is_tensor(array) else np.array(array)


def smoothed(array, axis, halo):
    """It weighs each neighbour differently, and treats the ends as no inner row."""
    rows = (array if torch.is_tensor(array) else np.asarray(array)).swapaxes(0, axis)
    total = rows * 3
    for distance in range(1, min(halo, len(rows) - 1) + 1):
        total[distance:] += rows[:-distance] * (distance + 1)
        total[:-distance] += rows[distance:] * (distance + 4)
    return total.swapaxes(0, axis)


@dataclasses.dataclass
class Case:
    axis: int
    halo: int
    periodic: bool
    #: "result", "update", "both" or "pair".
    form: str
    steps: int | None
    fault: str
    #: The most rows that a body on a card finds room for; and the run that raises.
    room: int
    last_run: int
    runs: Any = dataclasses.field(default_factory=itertools.count)

    def step(self, u, v, gain):
        new = (smoothed(u, self.axis, self.halo) * gain + smoothed(v, self.axis, 0)) % PRIME
        if self.form == "pair":
            v[...] = (smoothed(v, self.axis, self.halo) + smoothed(u, self.axis, 0)) % PRIME
        if self.form != "result":
            u[...] = new
        return {"new": new + 1, "none": None} if self.form in ("result", "both") else None

    def plain(self, u, v, gain):
        if not self.periodic:
            return self.step(u, v, gain)
        rows, halo = u.shape[self.axis], self.halo
        around, own = np.arange(-halo, rows + halo), np.arange(halo, rows + halo)
        wide = [each.take(around, self.axis, mode="wrap") for each in (u, v)]
        result = self.step(*wide, gain)
        u[...], v[...] = (each.take(own, self.axis) for each in wide)
        return result and result | {"new": result["new"].take(own, self.axis)}

    def body(self):
        def body(u, v, gain):
            if self.fault == "error" and next(self.runs) == self.last_run:
                raise Boom
            result = self.step(u, v, gain)
            if tt.device() != "cpu" and u.shape[self.axis] > self.room:
                torch.empty(1 << 30, device=tt.device())  # After it has written.
            return result

        return body


def check(seed, folder):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = [draw.randint(1, 4) for _ in range(draw.randint(1, 3))]
    axis = draw.randrange(-len(shape), len(shape))
    rows = shape[axis] = draw.choice([1, 2, 5, 12, 23, 40, 70])
    halo, fault = draw.choice([0, 1, 1, 2, 3, 7]), draw.choice(FAULTS)
    form = draw.choice(["result", "update", "both", "pair"])
    steps = draw.choice([None, 1, 2, 5]) if form != "result" else None
    is_crowded = fault != "none" and draw.random() < 0.85
    room = draw.randint(1, rows) + 2 * halo if is_crowded else 1000
    periodic = bool(halo) and draw.random() < 0.4
    case = Case(axis, halo, periodic, form, steps, fault, room, draw.randrange(6))
    first = draw.choice(STORAGES)
    second = draw.choice([kind for kind in STORAGES if ("tensor" in kind) == ("tensor" in first)])
    expected = [numbers.integers(PRIME, size=shape).astype(float) for _ in range(2)]
    on = draw.choice(["any", "any", "gpu", "cpu"]) if fault != "no kernel" else "any"
    updates = {"result": (), "pair": ("u", "v")}.get(form, "u")
    task = tt.task(case.body(), split={"u": axis, "v": axis}, updates=updates, halo=halo)
    task = task.options(periodic=periodic, on=on, page=False)
    if "tensor" not in first:
        task.variant("cuda")(case.body())
    words = f"seed {seed}: {first} and {second} of {shape} on {on}; {case}"
    with contextlib.ExitStack() as stack:
        u, v = (
            store(kind, values, folder / name, draw, stack)
            for kind, values, name in zip((first, second), expected, "uv", strict=True)
        )
        if draw.random() < 0.1 and form != "pair":
            v, expected[1] = u, expected[0]
        before = [each.copy() for each in expected]
        for _ in range(steps or 1):
            wanted = case.plain(*expected, 2) if v is not u else alone(case, expected[0])
        for module, name, value in [
            (streaming, "PIECE_BYTES", draw.choice([64, 400, 1 << 26])),
            (streaming, "_HALOS", draw.choice([0, 8])),
            (reading, "BAND_BYTES", draw.choice([8, 200, 1 << 21])),
            (reading, "MOST_BAND_BYTES", draw.choice([64, 1 << 28, 1 << 28])),
            (slabs, "LEAST_BYTES", draw.choice([8, 8, 1 << 20])),
            (offers, "_WORTH_HELP_S", 1e-9),  # So that the CPU takes pieces too.
            (offers, "_WORST_SLOWDOWN", 0),
        ]:
            stack.enter_context(mock.patch.object(module, name, value))
        stack.callback(lambda: [emulator.clear_faults(gpu) for gpu in range(2)])
        # A card that holds the caller's own tensors needs memory for them wherever the body runs.
        if fault == "allocations" and "card" not in first + second:
            emulator.fail_allocations(draw.randrange(2), after=draw.randrange(30))
        if fault == "no kernel" and "card" not in first + second:
            emulator.fail_kernels(draw.randrange(2), "not_implemented", after=draw.randrange(60))
        try:
            result = run(task, case, u, v, as_handles=draw.random() < 0.25 and v is not u)
        except Boom as error:
            if steps is None and form != "result":
                check_notes(error, values_of(u), before[0], expected[0], axis, words)
            return
        assert np.array_equal(values_of(u), expected[0]), words
        assert np.array_equal(values_of(v), expected[1]), words
        if steps is None and wanted is not None:
            assert np.array_equal(values_of(result["new"]), wanted["new"]), words


def alone(case, u):
    """The plain step, for an array that is passed twice."""
    return case.plain(u, u.copy(), 2) if case.periodic else case.step(u, u, 2)


def run(task, case, u, v, *, as_handles):
    with tt.Runtime():
        if as_handles:
            u, v = tt.data(u), tt.data(v)
        if case.steps is not None:
            return task.iterate(case.steps, u, v, gain=2)
        return task.submit(u, v, gain=2).result() if as_handles else task(u, v, gain=2)


def check_notes(error, found, before, after, axis, words):
    """The rows that the error calls written are new, and the others old."""
    notes = " ".join(getattr(error, "__notes__", ()))
    if written := re.search(r"Rows ([\d:, ]+) of `u` were written", notes):
        mixed = before.swapaxes(0, axis)
        for start, stop in (map(int, each.split(":")) for each in written[1].split(", ")):
            mixed[start:stop] = after.swapaxes(0, axis)[start:stop]
    if written or "No row of `u`" in notes:
        assert np.array_equal(found, before), f"{words}: {notes}"
