"""How to read and set the objects that a checkpoint cannot build, but only fill."""

import random
import types
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from trimtab.calls.definition import PLAIN
from trimtab.calls.handles import Handle
from trimtab.checkpoints import rng
from trimtab.runtime.submission import Submitter
from trimtab.values import tree

#: An optimiser's options that say how it runs on this device, not what it has learned.
_DEVICE_OPTIONS = ("capturable", "foreach", "fused")


@dataclass(frozen=True, slots=True)
class Access:
    #: What it is. Saved, compared and shown in messages, so a change here is one of format.
    kind: str
    get: Callable[[], Any]
    #: Takes what `get` gave, and then what `extras` gave, if there is one.
    set: Callable[..., object]
    extras: Callable[[], Any] | None = None
    #: The names and shapes in its value must match the checkpoint's.
    checked: bool = False
    #: Other facts that must match.
    signature: dict[str, str] = field(default_factory=dict)
    #: Its value's parts are the object's own, to be restored in place.
    is_container: bool = False
    is_random: bool = False
    #: It moves tensors to its devices itself.
    takes_host: bool = False


def access(obj: Any) -> Access | None:
    if type(obj) is tuple:
        is_pair = len(obj) == 2 and all(callable(f) and not _has_state_dict(f) for f in obj)
        return Access("a get/set pair", *obj) if is_pair else None
    if _has_state_dict(obj):
        return _stateful(obj)
    return _generator(obj) or _container(obj)


def peek(handle: Handle[Any]) -> Any:
    """A handle's object, up to date and at home, for reading. Unlike `get`, it keeps GPU copies."""
    store = handle._store
    if not isinstance(store.owner, Submitter) or store.owner.closing or store.whole.native:
        return handle.get()
    store.owner.submit(PLAIN, _read, (handle,), {}, blocking=True).result()
    return handle._object


def _read(_: Any) -> None:
    """As a task on the CPU, this follows the handle's writers and brings their work home."""


def _has_state_dict(obj: Any) -> bool:
    methods = (getattr(obj, name, None) for name in ("state_dict", "load_state_dict"))
    return not isinstance(obj, type) and all(map(callable, methods))


def _stateful(obj: Any) -> Access:
    bases = tree.base_names(obj)
    if "torch.nn.modules.module.Module" in bases:
        load, extras = partial(_load_module, obj), partial(_module_extras, obj)
        return Access("a module", obj.state_dict, load, extras, checked=True, takes_host=True)
    if "torch.optim.optimizer.Optimizer" in bases:
        # Its `state_dict` is empty until the first step, and `load_state_dict` checks no shape.
        signature = {
            f".param_groups[{i}]['params'][{j}]": f"of shape {tuple(parameter.shape)}"
            for i, group in enumerate(obj.param_groups)
            for j, parameter in enumerate(group["params"])
        }
        return Access(
            f"an optimiser ({type(obj).__name__})",
            obj.state_dict,
            partial(_load_optimizer, obj),
            lambda: [parameter.grad for parameter in _parameters(obj)],
            signature=signature,
            takes_host=True,
        )
    if "torch.amp.grad_scaler.GradScaler" in bases:
        # With no GPU it is disabled and its state is empty, which an enabled one would refuse.
        return Access("a gradient scaler", obj.state_dict, lambda s: s and obj.load_state_dict(s))
    return Access("an object with state_dict", obj.state_dict, obj.load_state_dict, checked=True)


def _module_extras(module: Any) -> dict[str, Any]:
    """What `state_dict` leaves out. Gradients may be accumulating over several iterations."""
    return {
        "gradients": {name: parameter.grad for name, parameter in module.named_parameters()},
        "training": {name: part.training for name, part in module.named_modules()},
        "learning": {name: each.requires_grad for name, each in module.named_parameters()},
    }


def _load_module(module: Any, state: OrderedDict[str, Any], extras: dict[str, Any]) -> None:
    from trimtab.checkpoints import tensors

    module.load_state_dict(state)
    for name, parameter in module.named_parameters():
        tensors.set_grad(parameter, extras["gradients"].get(name))
        tensors.set_learning(parameter, extras.get("learning", {}).get(name))
    for name, part in module.named_modules():
        part.training = extras["training"].get(name, part.training)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_optimizer(optimizer: Any, state: dict[str, Any], gradients: list[Any]) -> None:
    from trimtab.checkpoints import tensors

    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({name: group[name] for name in _DEVICE_OPTIONS if name in group})
    optimizer.load_state_dict(state)
    # That casts each tensor to its parameter's dtype, such as float32 moments to bfloat16.
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, _parameters(optimizer), strict=False):
        loaded = optimizer.state.get(parameter, {})
        for name, value in state.get("state", {}).get(number, {}).items():
            are_tensors = tree.kind_of(value) is tree.kind_of(loaded.get(name)) is tree.TENSOR
            if are_tensors and value.dtype != loaded[name].dtype:
                loaded[name] = value.to(loaded[name].device)
    for parameter, gradient in zip(_parameters(optimizer), gradients, strict=True):
        tensors.set_grad(parameter, gradient)


def _generator(obj: Any) -> Access | None:
    if isinstance(obj, np.random.Generator):
        obj = obj.bit_generator
    make = partial(Access, is_random=True)
    if isinstance(obj, np.random.BitGenerator):
        kind = f"a NumPy generator ({type(obj).__name__})"
        return make(kind, lambda: obj.state, partial(setattr, obj, "state"))
    if isinstance(obj, np.random.RandomState):
        return make("a NumPy RandomState", partial(obj.get_state, legacy=False), obj.set_state)
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return make("a Python generator", obj.getstate, obj.setstate)
    if "torch._C.Generator" in tree.base_names(obj):
        return make("a torch generator", partial(rng.get_torch, obj), partial(rng.put_torch, obj))
    return None


def _container(obj: Any) -> Access | None:
    """One of the program's own class, which the file could name but must not import."""
    kind = tree.kind_of(obj)
    if isinstance(obj, types.SimpleNamespace) or "argparse.Namespace" in tree.base_names(obj):
        kind = tree.DATACLASS
    if kind not in (tree.LIST, tree.DICT, tree.DATACLASS):
        return None

    def get() -> dict[Any, Any]:
        return dict(zip(tree.keys(obj, kind), tree.children(obj, kind), strict=True))

    def put(parts: dict[Any, Any]) -> None:
        tree.refill(obj, kind, list(parts), list(parts.values()))

    is_record = kind is tree.DATACLASS
    return Access(f"a {type(obj).__name__}", get, put, checked=is_record, is_container=True)
