"""The program's own random generators: their states, and new ones of the same kinds."""

import importlib
import random
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from trimtab.checkpoints import rng
from trimtab.values import tree

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_BASES = frozenset(
    {"numpy.random._generator.Generator", "numpy.random.mtrand.RandomState"}
    | {"numpy.random.bit_generator.BitGenerator", "numpy.random.bit_generator.SeedSequence"}
    | {"random.Random", "torch._C.Generator"}
)
_SEEDS = "seed_sequence"


class Generator(NamedTuple):
    #: Saved and compared, so a change here is one of format.
    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], object]


def of(obj: Any) -> Generator | None:
    if _BASES.isdisjoint(tree.base_names(obj)):  # `isinstance` would wake a proxy.
        return None
    if isinstance(obj, np.random.Generator):
        obj = obj.bit_generator
    if isinstance(obj, np.random.BitGenerator):
        kind = f"a NumPy generator ({type(obj).__name__})"
        return Generator(kind, partial(_get_bits, obj), partial(_put_bits, obj))
    if isinstance(obj, np.random.SeedSequence):
        return Generator("a SeedSequence", partial(_get_seeds, obj), partial(_put_seeds, obj))
    if isinstance(obj, np.random.RandomState):
        get = partial(obj.get_state, legacy=False)
        return Generator("a NumPy RandomState", get, obj.set_state)
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return Generator("a Python generator", obj.getstate, obj.setstate)
    if "torch._C.Generator" in tree.base_names(obj):
        put = partial(rng.put_torch, obj)
        return Generator("a torch generator", partial(rng.get_torch, obj), put)
    return None


def behind(function: Any) -> dict[str, Any]:
    """Those that a function, method or partial names or is given, apart from the global ones."""
    named: dict[str, Any] = {}
    if isinstance(function, partial):
        named = {str(n): each for n, each in enumerate(function.args)} | function.keywords
        named |= behind(function.func)
    elif isinstance(function, types.MethodType | types.BuiltinMethodType):
        owner = function.__self__
        named = {"self": owner} | behind(getattr(function, "__func__", None))
        if not isinstance(owner, types.ModuleType):
            attributes = dict(tree.attributes(owner))  # Another thread may be changing it.
            named |= {f"self.{name}": each for name, each in attributes.items()}
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        named = {name: function.__globals__.get(name) for name in _global_names(code)}
        named |= {str(n): each for n, each in enumerate(function.__defaults__ or ())}
        named |= function.__kwdefaults__ or {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not yet assigned.
                named[name] = cell.cell_contents
    return {name: each for name, each in named.items() if of(each) and not rng.is_global(each)}


def _global_names(code: types.CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [*code.co_names, *(name for each in inner for name in _global_names(each))]


def recipe(obj: Any) -> list[str] | None:
    """What `build` needs to make one like it. None for a class of the program's own."""
    cls = type(obj)
    if cls is random.Random:
        return ["python"]
    if tree.base_names(obj)[0] == "torch._C.Generator":
        return ["torch", obj.device.type]
    if cls is np.random.SeedSequence:
        return ["seeds"]
    if cls in (np.random.Generator, np.random.RandomState):
        inner = recipe(obj._bit_generator)
        return inner and [cls.__name__, *inner]
    is_known = cls.__name__ in _BIT_GENERATORS and cls is getattr(np.random, cls.__name__)
    return [cls.__name__] if is_known else None


def build(steps: list[str], gpu: Any) -> Any:
    match steps:
        case ["python"]:
            return random.Random(0)
        case ["torch", device]:
            torch = importlib.import_module("torch")
            is_there = device == "cuda" and torch.cuda.is_available()
            return torch.Generator((gpu or device) if is_there else "cpu")
        case ["seeds"]:
            return np.random.SeedSequence(0)
        case ["Generator" | "RandomState" as name, bits]:
            return getattr(np.random, name)(build([bits], gpu))
        case [name] if name in _BIT_GENERATORS:
            return getattr(np.random, name)(0)
    raise ValueError(f"it holds a generator of the unknown kind {steps}")


def _get_bits(bits: Any) -> dict[str, Any]:
    """`state` leaves out what `spawn` makes children from, and how many it has made."""
    state: dict[str, Any] = bits.state
    if isinstance(seeds := bits.seed_seq, np.random.SeedSequence):
        return state | {_SEEDS: _get_seeds(seeds)}
    return state


def _put_bits(bits: Any, saved: dict[str, Any]) -> None:
    bits.state = state = {name: value for name, value in saved.items() if name != _SEEDS}
    if _SEEDS not in saved:
        return
    old, new = bits.seed_seq, np.random.SeedSequence(**saved[_SEEDS])
    is_sequence = isinstance(old, np.random.SeedSequence)
    # The old one may be the program's too, so it is edited only if it is the same sequence.
    is_same = is_sequence and np.array_equal(old.pool, new.pool)
    if not is_same and isinstance(bits.__getstate__(), tuple):  # Since NumPy 2.
        bits.__setstate__((state, new))
    elif is_sequence:
        _put_seeds(old, saved[_SEEDS])


def _get_seeds(seeds: Any) -> dict[str, Any]:
    state: dict[str, Any] = seeds.state
    return state | {"entropy": list(seeds.entropy)} if type(seeds.entropy) is range else state


def _put_seeds(seeds: Any, saved: dict[str, Any]) -> None:
    np.random.SeedSequence.__init__(seeds, **saved)  # Its fields are read-only.
