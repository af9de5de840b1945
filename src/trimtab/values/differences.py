"""Whether what a call gave whole and what it gave in pieces differ by more than rounding."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from trimtab.values import arrays, models, tree
from trimtab.values.contents import Contents

#: A gradient that is zero but for rounding is judged against this share of the largest one.
_NEGLIGIBLE = 0.01
#: An updated element may be off by this many roundings, however little it has changed.
_ROUNDINGS = 16


def in_values(whole: Any, pieces: Any, name: str, epsilon: float) -> str | None:
    """Words for the first difference. `epsilon` is that of the coarsest float that was used."""
    ours, theirs = dict(_leaves(whole, name)), dict(_leaves(pieces, name))
    if ours.keys() != theirs.keys():
        return f"{min(ours.keys() ^ theirs.keys())} is in only one of them"
    found = (_difference(leaf, theirs[place], place, epsilon, 0) for place, leaf in ours.items())
    return next(filter(None, found), None)


def in_update(before: Any, whole: Any, pieces: Any, name: str, epsilon: float) -> str | None:
    """The same for an array that a stencil updates. A short step changes it by less than that."""
    old, a, b = map(_numbers, (before, whole, pieces))
    if a.dtype.kind not in "fc" or old.shape != a.shape:
        return in_values(whole, pieces, name, epsilon)
    epsilon = max(epsilon, float(np.finfo(a.dtype).eps))
    with np.errstate(all="ignore"):
        change = _largest(a - old)
    scale = max(change, _ROUNDINGS * epsilon * _largest(a) / _tolerance(epsilon))
    return _difference(a, b, name, epsilon, 0, ceiling=scale)


def in_gradients(whole: dict[str, Any], pieces: dict[str, Any], epsilon: float) -> str | None:
    """The same for gradients, by their weights' names. One that is missing is zero."""
    floor = _NEGLIGIBLE * max((_largest(_numbers(each)) for each in whole.values()), default=0)
    for name in {**whole, **pieces}:
        a, b = np.broadcast_arrays(_numbers(whole.get(name, 0)), _numbers(pieces.get(name, 0)))
        if _difference(a, b, name, epsilon, floor):
            off = _largest(a - b) / max(_largest(a), floor, 1e-300)
            by = f"by {100 * off:.2g}%" if off < 1 else "wholly"
            return f"the gradient of {name} differs {by}"
    return None


def weight_names(name: str, value: Any) -> dict[int, str]:
    """For messages: of the tensors in the argument `name`, by their ids."""
    contents = Contents(value)
    names = {id(tensor): f"tensor {i} of `{name}`" for i, tensor in enumerate(contents.tensors)}
    if models.is_module(value):
        names |= {id(w): f"`{name}.{key}`" for key, w in models.of(value).weights(value).items()}
    return names | {id(value): f"`{name}`"}


def are_finite(gradients: dict[str, Any]) -> bool:
    return all(np.isfinite(_numbers(each)).all() for each in gradients.values())


def are_zero(gradients: dict[str, Any]) -> bool:
    return bool(gradients) and not any(_numbers(each).any() for each in gradients.values())


def _tolerance(epsilon: float) -> float:
    """Of the largest element. Errors grow through a deep model, but half types add in float32."""
    return max(0.02, 8 * epsilon) if epsilon > 1e-4 else max(1e-9, 2500 * epsilon)


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    kind = tree.kind_of(value)
    if kind in tree.CONTAINERS:
        for key, child in zip(tree.keys(value, kind), tree.children(value, kind), strict=True):
            yield from _leaves(child, f"{name}[{key!r}]")
    else:
        yield name, value


def _difference(
    whole: Any, pieces: Any, place: str, epsilon: float, floor: float, ceiling: float = math.inf
) -> str | None:
    """Floats are judged against the largest element, taken to be within `floor` and `ceiling`."""
    a, b = _numbers(whole), _numbers(pieces)
    if a.shape != b.shape:
        return f"{place} has shape {a.shape} whole, and {b.shape} in pieces"
    if {a.dtype.kind, b.dtype.kind} <= set("iufc") and {a.dtype.kind, b.dtype.kind} & set("fc"):
        own = np.finfo(a.dtype if a.dtype.kind in "fc" else b.dtype).eps
        allowed = _tolerance(max(epsilon, float(own))) * min(max(_largest(a), floor), ceiling)
        differs = ~np.isclose(a, b, rtol=0, atol=allowed, equal_nan=True)
    elif a.dtype.kind == "O" and not a.ndim and _lacks_equality(type(whole)):
        return None  # Such objects say nothing of their values.
    else:
        differs = np.asarray((a != b) & ((a == a) | (b == b)))  # NaN is not itself.
    if not differs.any():
        return None
    index = tuple(map(int, np.argwhere(differs)[0]))
    where = f"{place}{list(index)}" if index else place
    return f"{where} is {_brief(a[index])} whole, and {_brief(b[index])} in pieces"


def _lacks_equality(cls: Any) -> bool:
    return cls.__eq__ is object.__eq__ and cls is not type(None)


def _numbers(leaf: Any) -> np.ndarray[Any, Any]:
    if tree.kind_of(leaf) is tree.TENSOR:
        return arrays.of(leaf).to_numpy(leaf)  # type: ignore[no-any-return]
    return np.asarray(leaf)


def _largest(array: np.ndarray[Any, Any]) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def _brief(value: Any) -> str:
    if isinstance(value, np.floating):
        return f"{value:.6g}"
    return repr(value.item() if isinstance(value, np.generic) else value)[:60]
