"""Writes what a worker has made of some objects back into the caller's own.

`parts` lists everything in them that has an identity worth keeping. That list travels with them
from version to version, so its last copy says which new object stands for which original.
"""

import array
import copy
from collections import ChainMap, deque
from typing import Any

import numpy as np

from trimtab.cluster.parcels import pack
from trimtab.errors import TrimtabError
from trimtab.values import tree
from trimtab.values.contents import Contents
from trimtab.values.tree import ARRAY, CALLABLE, DATACLASS, SCALAR, STATEFUL, TENSOR, TUPLE

_SEQUENCES = (list, deque, bytearray, array.array)


def parts(roots: list[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    stack = list(roots)
    while stack:
        node = stack.pop()
        kind = tree.kind_of(node)
        if kind not in (SCALAR, tree.HANDLE, tree.FUTURE) and id(node) not in found:
            found[id(node)] = node
            try:
                inner = _inner(node, kind)
            except Exception:
                continue  # It refuses to be pickled. `pack` says so, and names the argument.
            if not tree.only_scalars(inner):
                stack += inner
    return [node for node in found.values() if tree.kind_of(node) is not TUPLE]


def without_handles(value: Any) -> list[Any]:
    """What an argument holds plainly. A body gets a new container in place of one with handles."""
    kind = tree.kind_of(value)
    if kind not in tree.CONTAINERS or not Contents(value).handles:
        return [value]
    return [found for child in tree.children(value, kind) for found in without_handles(child)]


def arrays(parts: list[Any]) -> list[Any]:
    return [part for part in parts if tree.kind_of(part) in (TENSOR, ARRAY)]


def home_of(contents: Contents) -> Any:
    """The card of the first tensor, a module's counting only if there is no other; else None."""
    tensors = [leaf for leaf in contents.loose if tree.kind_of(leaf) is TENSOR] or contents.tensors
    return tensors[0].device if tensors and tensors[0].is_cuda else None


def write_back(roots: list[Any], olds: list[Any], news: list[Any], result: Any = None) -> Any:
    """Make `olds`, the parts of `roots`, like `news`. Returns `result` in terms of `olds`."""
    try:
        return _write_back(roots, olds, news, result)
    except (TrimtabError, MemoryError):
        raise
    except Exception as error:
        names = " and ".join(dict.fromkeys(type(root).__name__ for root in roots))
        raise TrimtabError(
            f"the {names} that a worker updated cannot be written back in full: {error}"
        ) from error


def _write_back(roots: list[Any], olds: list[Any], news: list[Any], result: Any) -> Any:
    pairs = list(zip(olds, news, strict=True))
    home = home_of(Contents(roots))
    # What a worker has added is taken over as it is.
    made = {id(leaf): leaf for leaf in Contents([news, result]).leaves}
    memo = made | {id(new): old for old, new in pairs}
    for old, new in pairs:
        if _is_other(old) and not _same(_reduced(old)[:2], _reduced(new)[:2], memo):
            # Its value is in what it was constructed from, so only its holder can change.
            if any(old is root for root in _outermost(roots)):
                raise TrimtabError(
                    f"a {type(old).__name__} was updated on a worker, but pickle offers no way to"
                    " change the original in place; put it in a list, and update that"
                )
            memo[id(new)] = new
    # Modules go last: one can be parametrised only once its dictionary has lost the plain tensor.
    for old, new in sorted(pairs, key=lambda pair: tree.kind_of(pair[0]) is STATEFUL):
        if memo[id(new)] is old and old is not new:
            _overwrite(old, new, memo)
    if home is not None:
        from trimtab.cluster import tensors

        tensors.move_new([*roots, result], set(made), home)
    return copy.deepcopy(result, memo) if pairs else result


def _inner(node: Any, kind: str) -> list[Any]:
    if kind is TENSOR:
        return [node.grad] if node.is_leaf else []
    if kind is ARRAY or kind is CALLABLE or isinstance(node, bytearray | array.array):
        return []
    if isinstance(node, dict):
        return [*node, *node.values(), *getattr(node, "__dict__", {}).values()]
    if isinstance(node, tuple | list | deque | set):
        return [*node, *getattr(node, "__dict__", {}).values()]
    if isinstance(node, np.random.Generator):
        return [node.bit_generator]
    # An object's state may leave out attributes, and hold values that were made for the occasion.
    state = _attributes(node, kind)
    return [value for name, value in state.items() if _holds(node, name, value)]


def _holds(node: Any, name: Any, value: Any) -> bool:
    attributes = getattr(node, "__dict__", {})
    if name in attributes:
        return attributes[name] is value
    return isinstance(name, str) and getattr(node, name, None) is value


def _attributes(node: Any, kind: str) -> dict[Any, Any]:
    """Those that are pickled with it."""
    if kind is DATACLASS and not hasattr(node, "__dict__"):
        return dict(zip(tree.keys(node, kind), tree.children(node, kind), strict=True))
    if "torch.optim.optimizer.Optimizer" in tree.base_names(node):
        return {name: value for name, value in vars(node).items() if name != "step"}
    if kind is STATEFUL:
        from trimtab.cluster import tensors

        state = tensors.state_of(node)
    else:
        state = _reduced(node)[2]
    if isinstance(state, tuple) and len(state) == 2 and not hasattr(node, "__setstate__"):
        return {**(state[0] or {}), **state[1]}  # It has slots.
    return state if isinstance(state, dict) else {}


def _reduced(node: Any) -> tuple[Any, ...]:
    """How it is constructed, from what, and the state that it is then given."""
    try:
        reduced = node.__reduce_ex__(4)
    except TypeError:  # Only cloudpickle can, or nothing. Then `pack` says so.
        return None, None, None
    return (reduced, None, None) if isinstance(reduced, str) else (*reduced, None)[:3]


def _is_other(node: Any) -> bool:
    is_known = tree.kind_of(node) in (TENSOR, ARRAY, CALLABLE, STATEFUL)
    return not (is_known or isinstance(node, (*_SEQUENCES, dict, set)))


def _same(old: Any, new: Any, memo: dict[int, Any]) -> bool:
    translated = copy.deepcopy(new, ChainMap({}, memo))  # type: ignore[arg-type]
    return pack(old, "an updated object") == pack(translated, "an updated object")


def _outermost(roots: Any) -> list[Any]:
    return [x for root in roots for x in (_outermost(root) if isinstance(root, tuple) else [root])]


def _overwrite(old: Any, new: Any, memo: dict[int, Any]) -> None:
    kind = tree.kind_of(old)
    if kind is TENSOR:
        from trimtab.backends.torch.arrays import gradient
        from trimtab.cluster import tensors

        tensors.overwrite(old, new, copy.deepcopy(gradient(new), memo))
    elif kind is ARRAY:
        if old.flags.writeable:
            old[...] = new
    elif isinstance(old, (*_SEQUENCES, dict, set)):
        _refill(old, new, memo)
    elif kind is not CALLABLE:
        _set_state(old, new, kind, memo)


def _refill(old: Any, new: Any, memo: dict[int, Any]) -> None:
    if isinstance(old, bytearray | array.array):
        old[:] = new
    elif isinstance(old, dict):
        names, values = copy.deepcopy((list(new), list(new.values())), memo)
        tree.refill(old, tree.DICT, names, values)
    else:
        items = copy.deepcopy(list(new), memo)
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(items)
    if attributes := getattr(new, "__dict__", None):
        vars(old).update(copy.deepcopy(attributes, memo))


def _set_state(old: Any, new: Any, kind: str, memo: dict[int, Any]) -> None:
    names = tree.base_names(old)
    if hasattr(old, "__setstate__") and kind is not STATEFUL:
        state = _reduced(new)[2]
        if state is not None and not _same(_reduced(old)[2], state, memo):
            old.__setstate__(copy.deepcopy(state, memo))
        return
    if "torch.jit._script.ScriptModule" in names:
        old.load_state_dict(new.state_dict())
        return
    if kind is not STATEFUL and type(old) is not type(new):
        old.__class__ = type(new)
    attributes = copy.deepcopy(_attributes(new, kind), memo)
    for name in _attributes(old, kind).keys() - attributes.keys():
        object.__delattr__(old, name)
    for name, value in attributes.items():
        if kind is STATEFUL:
            vars(old)[name] = value
        else:
            object.__setattr__(old, name, value)  # It may be frozen.
    if kind is STATEFUL:
        from trimtab.cluster import tensors

        tensors.set_class(old, new)  # A module changes class if it is lazy, or is parametrised.
