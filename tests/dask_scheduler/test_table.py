"""Each entry of the table of chunk functions, on a card, against NumPy.

A kernel may refuse. If it does not, NumPy must succeed too, with the same type, dtype and values.
"""

import itertools
import operator
import warnings

import numpy as np
import pytest
import torch
from dask._task_spec import List, Task
from dask.array import chunk, core, einsumfuncs, reductions, routines

from trimtab.dask.card import running
from trimtab.dask.card.stages import Slot, Stage
from trimtab.dask.card.steps import Steps
from trimtab.dask.card.table import DTYPES, OPERATORS, TABLE, UFUNCS, obstacle

pytestmark = pytest.mark.gpu

NUMBERS = [True, 0, 2, -3, 300, 2**40 + 1, 2**70, 0.1, -0.0, 1e300, np.nan, -np.inf, 1.5 - 2j]
NUMBERS += [np.float32(0.1), np.float64(0.1), np.int64(300), np.uint64(3), np.float16(2), None]
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0]
AXES = [None, 0, (1,), (0, 2), (-1, 0, 1), (), (0, 0), (3,)]


def array(rng, dtype, shape=(64,), special=0.5):
    """`special` is the share of its elements that are NaN, infinite, zero or extreme."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        made = np.empty(shape, dtype)
        made.real, made.imag = (array(rng, made.real.dtype, shape, special) for _ in range(2))
        return made
    if dtype.kind == "f":
        usual, unusual = 2 * rng.standard_normal(shape), rng.choice(SPECIAL, shape)
    elif dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    else:
        limits = np.iinfo(dtype)
        usual = rng.integers(max(limits.min, -9), 9, shape)
        unusual = rng.choice([limits.min, limits.max, limits.max - 1, 0], shape)
    return np.where(rng.random(shape) < special, unusual, usual).astype(dtype)


def arrays(rng, shape=(3, 4, 5)):
    for dtype in DTYPES:
        yield from (array(rng, dtype, shape, special) for special in (0, 0.1))
    yield array(rng, "f8", shape[::-1]).T
    yield array(rng, "f8", ())
    yield array(rng, "f8", (0, *shape[1:]))


def singles(rng):
    yield from (((array(rng, dtype),), {}) for dtype in DTYPES)
    yield from (((array(rng, dtype, ()),), {}) for dtype in DTYPES)
    yield (array(rng, "f8", (0,)),), {}
    yield (np.array([1e-310, 1e-40, 88.7, 709.7, 1e22, -1e300]),), {}
    yield (np.array([1e-40, 88.7, 1e22, -3e38], "f4"),), {}


def pairs(rng):
    for a, b in itertools.product(DTYPES, DTYPES):
        yield (array(rng, a, (2, 64)), array(rng, b)), {}
    for dtype, number in itertools.product(DTYPES, NUMBERS):
        x = array(rng, dtype)
        yield ((x, number) if rng.random() < 0.5 else (number, x)), {}
    for dtype in DTYPES:
        yield (array(rng, "f4"), array(rng, dtype, ())), {}
        yield (2, array(rng, dtype, ())), {}
    yield (1j, array(rng, "f8", ())), {}
    yield (array(rng, "f8", (0,)), 1), {}
    yield (array(rng, "f8", (3,)), array(rng, "f8", (4,))), {}


def powers(rng):
    for dtype, exponent in itertools.product(DTYPES, [*NUMBERS, 0.5, -0.5, 1, -1, 2.0, 3]):
        yield (array(rng, dtype), exponent), {}


def choices(rng):
    yield from (((array(rng, rng.choice(DTYPES)), *args), {}) for args, _ in pairs(rng))
    yield from (
        ((array(rng, "?"), a, b), {}) for a, b in itertools.product([True, 1, 0.5], [0, 2j])
    )


def enforced(rng):
    for dtype, function in itertools.product(DTYPES, (operator.sub, np.maximum, np.copysign)):
        options = {"enforce_dtype": np.dtype("f4"), "enforce_dtype_function": function}
        yield (array(rng, "f4"), array(rng, dtype, ())[()]), options


def reducing(rng):
    for x, axis in itertools.product(arrays(rng), AXES):
        yield (x,), {"axis": axis, "keepdims": bool(rng.integers(2))}


def sums(rng):
    yield from reducing(rng)
    for a, b in itertools.product(DTYPES, DTYPES):
        yield (array(rng, a, (4, 5), 0.1),), {"axis": (1,), "dtype": b}
    for x, keepdims in itertools.product(arrays(rng, (9, 1, 1)), (True, False)):
        yield (x,), {"axis": (1, -1), "keepdims": keepdims}


def moments(rng):
    ways = [{}, {"sum": chunk.nansum, "numel": reductions.nannumel}, {"sum": np.prod}]
    for x, way, dtype in itertools.product(arrays(rng), ways, ("f4", "f8", "c16", "i8")):
        if x.dtype.kind != "i" or abs(x.astype(float)).max() < 1000:  # Or rounding is all there is.
            yield (x,), {"axis": AXES[rng.integers(5)], "keepdims": True, "dtype": dtype, **way}


def factors(rng, a, b):
    for one, other in itertools.product(DTYPES, DTYPES):
        yield array(rng, one, a, 0), array(rng, other, b, 0)
    for dtype in DTYPES[-4:]:
        yield array(rng, dtype, a, 0.1), array(rng, dtype, b, 0.1)
    yield array(rng, "f8", (0, *a[1:])), array(rng, "f8", b)
    yield array(rng, "f8", ()), array(rng, "f8", b)


def matmuls(rng):
    for shapes in [((3, 4), (4, 5)), ((2, 3, 4), (1, 4, 5)), ((4,), (4,)), ((3, 1), (4, 5))]:
        yield from ((args, {}) for args in factors(rng, *shapes))


def tensordots(rng):
    for axes in [((1,), (0,)), ((1, 0), (0, 2)), ((), ()), ((2,), (0,))]:
        for args in factors(rng, (3, 4, 1), (4, 5, 3)):
            yield args, {"axes": axes, "is_sparse": False}


def einsums(rng):
    for subscripts, contracted in [("ij,jk->ik", 1), ("iJ,Jk->kJi", 0), ("ii,ik->", 2)]:
        options = {"subscripts": subscripts, "ncontract_inds": contracted, "kernel_dtype": None}
        for args in factors(rng, (4, 4), (4, 5)):
            yield args, {**options, "optimize": bool(rng.integers(2))}
        yield args, {**options, "kernel_dtype": "f4"}
    options["subscripts"] = "ij,jk,kl->i"
    yield tuple(array(rng, "f8", (3, 3), 0) for _ in range(3)), options


def partial_products(rng):
    for x, dtype, keepdims in itertools.product(arrays(rng, (3, 1, 5)), ("f4", "i8"), (True, None)):
        for parts in (x, [x], [x, x.copy(), x.copy()]):
            yield (parts,), {"axis": (1,), "dtype": dtype, "keepdims": keepdims}


def transforms(rng):
    ways = [(None, -1, None), (8, 0, "ortho"), (3, 1, "forward"), (4, 2, None), (0, 0, None)]
    yield from (((x, *way), {}) for x, way in itertools.product(arrays(rng), ways))


def transforms_of_many(rng):
    ways = [(), (None, (0, 1), None), ((4, 7), (2, 0), "ortho"), (None, (1, 1)), ((2, 2), None)]
    yield from (((x, *way), {}) for x, way in itertools.product(arrays(rng), ways))


def casts(rng):
    for a, b in itertools.product(DTYPES, [*DTYPES, "f2", "u4", "U3", ">f8"]):
        yield (array(rng, a),), {"astype_dtype": np.dtype(b)}
    yield (array(rng, "f8"),), {"astype_dtype": "f4", "casting": "safe"}
    yield (array(rng, "f8", ()),), {"astype_dtype": "f4"}


def slices(rng):
    s = np.s_
    ways = [s[1:], s[None, ..., ::2], s[-1, :9], s[::-1], s[0, 0, 0], s[2:1], s[7], [0, 2], True]
    yield from (((x, way), {}) for x, way in itertools.product(arrays(rng), ways))


def transposes(rng):
    for x, axes in itertools.product(arrays(rng), [None, (1, -1, 0), (0, 1)]):
        yield (x,), {"axes": axes}


def joins(rng):
    for a, b in itertools.product(DTYPES, DTYPES):
        shape = rng.integers(1, 3, 2)
        x, y = array(rng, a, shape), array(rng, b, shape)
        yield ([x, y],), {"axes": [1]}
        yield ([[x, y], [y, x]],), {"axes": [0, 1]}


LINEAR = {
    routines._matmul: matmuls,
    routines._tensordot: tensordots,
    einsumfuncs.chunk_einsum: einsums,
    **{
        getattr(np.fft, name + end): transforms_of_many if end else transforms
        for name in ("fft", "ifft", "rfft", "irfft")
        for end in ("", "2", "n")
    },
}
CASES = {
    **LINEAR,
    **{
        f: singles if u.nin == 1 else pairs for f, u in (OPERATORS | {u: u for u in UFUNCS}).items()
    },
    **dict.fromkeys([operator.pow, np.power], powers),
    **dict.fromkeys([np.sum, np.nansum], sums),
    **dict.fromkeys([np.min, np.max, np.any, np.all], reducing),
    **dict.fromkeys([reductions.chunk_min, reductions.chunk_max], reducing),
    **dict.fromkeys([reductions.mean_chunk, reductions.moment_chunk], moments),
    **dict.fromkeys([np.real, np.imag], singles),
    **dict.fromkeys([operator.getitem, chunk.getitem], slices),
    np.where: choices,
    np.transpose: transposes,
    chunk.astype: casts,
    core._concatenate2: joins,
    core._enforce_dtype: enforced,
    routines._chunk_sum: partial_products,
}
SUMMING = (sums, moments, *LINEAR.values())


def on_card(function, args, kwargs):
    """None if it is refused."""

    def node(arg):
        return List(*map(node, arg)) if type(arg) is list else arg

    stage = Stage(Steps(Task("key", function, *map(node, args), **kwargs), {}, Slot).steps, {})
    inputs = [slot.value for slot in stage.inputs]
    if stage.steps[0].entry is None or any(map(obstacle, inputs)):
        return None
    tensors = [torch.from_numpy(x.copy("K")).cuda() for x in inputs]
    result = running.run(stage, tensors, only_finite=False)
    if type(result) is running.Refusal:
        return None
    for tensor, x in zip(tensors, inputs, strict=True):
        assert tensor.cpu().numpy().tobytes() == x.tobytes(), "an argument was written to"
    if type(result) is dict:
        return {name: tensor.cpu().numpy() for name, tensor in result.items()}
    return result.cpu().numpy() if type(result) is torch.Tensor else result


def assert_alike(function, got, expected):
    assert type(got) is type(expected)
    if type(got) is dict:
        assert list(got) == list(expected)
        for name in got:
            assert_alike(function, got[name], expected[name])
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if got.dtype.kind not in "fc":
        return np.testing.assert_array_equal(got, expected)
    rounding = 16 * np.finfo(got.dtype).eps
    # Terms cancel in sums and in complex products, so errors there go by the greatest.
    cancels = CASES[function] in SUMMING or got.dtype.kind == "c"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if cancels else 0
    for ours, theirs in ((got.real, expected.real), (got.imag, expected.imag)):
        slack = rounding * scale + 4 * np.finfo(got.dtype).smallest_subnormal
        np.testing.assert_allclose(ours, theirs, rounding, slack)
    # NumPy's choice between two zeros depends on the processor.
    if not cancels and function not in (np.maximum, np.minimum) and CASES[function] is not reducing:
        zeros = expected == 0
        np.testing.assert_array_equal(np.signbit(got[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("function", TABLE, ids=lambda f: f"{f.__module__}.{f.__name__}")
def test_an_entry_gives_what_numpy_does(function):
    accepted = 0
    for args, kwargs in CASES[function](np.random.default_rng(0)):
        try:
            if (got := on_card(function, args, kwargs)) is not None:
                accepted += 1
                with np.errstate(all="ignore"), warnings.catch_warnings(action="error"):
                    assert_alike(function, got, function(*args, **kwargs))
        except Exception as error:
            error.add_note(f"given {args!r}, {kwargs!r}")
            raise
    assert accepted >= 4
