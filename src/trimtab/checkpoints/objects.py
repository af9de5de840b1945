"""How to read and set the objects that a checkpoint cannot build, but only fill."""

import inspect
import types
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from trimtab.calls.definition import PLAIN
from trimtab.calls.grids import Window
from trimtab.calls.handles import Handle
from trimtab.checkpoints import generators, libraries, loaders
from trimtab.errors import UsageError
from trimtab.runtime.submission import Submitter
from trimtab.values import tree

#: An optimiser's options that say how it runs on this device, not what it has learned.
_DEVICE_OPTIONS = ("capturable", "foreach", "fused")
_STATEFUL = "an object with state_dict"


@dataclass(frozen=True, slots=True)
class Access:
    #: What it is. Saved, compared and shown in messages, so a change here is one of format.
    kind: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    #: What is set only when every object is loaded, and each tensor has its shape.
    extras: Callable[[], Any] | None = None
    set_extras: Callable[[Any], object] | None = None
    #: The names and shapes in its value must match the checkpoint's.
    checked: bool = False
    #: Other facts that must match.
    signature: dict[str, str] = field(default_factory=dict)
    #: Its value's parts are the object's own, to be restored in place.
    is_container: bool = False
    #: The random generator that it is.
    generator: Any = None
    #: It moves tensors to its devices itself.
    takes_host: bool = False
    #: The object whose attributes are saved too.
    owner: Any = None


def access(obj: Any) -> Access | None:
    if type(obj) is tuple:
        is_pair = len(obj) == 2 and all(callable(f) and not has_state_dict(f) for f in obj)
        return Access("a get/set pair", *obj) if is_pair else None
    if loaders.is_known(obj):
        return Access(_STATEFUL, lambda: None, partial(_load_loader, obj), owner=obj)
    if has_state_dict(obj):
        return replace(_stateful(obj), owner=obj)
    if generator := generators.of(obj):
        return Access(*generator, generator=obj)
    return _container(obj)


def peek(handle: Handle[Any]) -> Any:
    """A handle's object, up to date and at home, for reading. Unlike `get`, it keeps GPU copies."""
    store = handle._store
    if type(handle._object) is Window:
        raise UsageError(
            f"a checkpoint cannot hold {handle._object}, which is only a copy; put the array itself"
            " in the state"
        )
    if not isinstance(store.owner, Submitter) or store.owner.closing or store.whole.native:
        return handle.get()
    store.owner.submit(PLAIN, _read, (handle,), {}, blocking=True).result()
    return handle._object


def _read(_: Any) -> None:
    """As a task on the CPU, this follows the handle's writers and brings their work home."""


def is_iterable(obj: Any) -> bool:
    """A source of items, as far as its class tells. A module or a plain container is not one."""
    cls = type(obj)
    if libraries.is_a(obj, libraries.MODULE):
        return False
    if libraries.is_a(obj, *libraries.DATA):
        return True
    if issubclass(cls, Mapping):
        return False
    if (kind := tree.kind_of(obj)) is not tree.OPAQUE:
        has_own = inspect.isfunction(getattr(cls, "__iter__", None))
        return has_own and kind in (tree.DATACLASS, tree.LIST)
    return hasattr(cls, "__iter__") or hasattr(cls, "__next__") or hasattr(cls, "__getitem__")


def attribute_dict(container: Any) -> dict[str, Any] | None:
    """The attributes of a subclass of list, dict or the like, such as a ring buffer's position."""
    own = None if libraries.is_standard(container) else getattr(container, "__dict__", None)
    return None if own is container else own


def has_passes(obj: Any) -> bool:
    """Whether each pass over it is a generator, so that one under way can be found."""
    return inspect.isgeneratorfunction(getattr(type(obj), "__iter__", None))


def has_state_dict(obj: Any) -> bool:
    methods = (getattr(obj, name, None) for name in ("state_dict", "load_state_dict"))
    try:
        return not isinstance(obj, type) and all(map(callable, methods))
    except Exception:  # A proxy may raise at any look.
        return False


def _stateful(obj: Any) -> Access:
    bases = tree.base_names(obj)
    if "torch.nn.modules.module.Module" in bases:
        extras = partial(_module_extras, obj), partial(_set_module_extras, obj)
        get, load = obj.state_dict, obj.load_state_dict
        return Access("a module", get, load, *extras, checked=True, takes_host=True)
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
            lambda: [parameter.grad for parameter in parameters(obj)],
            partial(_set_gradients, obj),
            signature=signature,
            takes_host=True,
        )
    if libraries.SCALER in bases:
        # With no GPU it is disabled and its state is empty, which an enabled one would refuse.
        return Access("a gradient scaler", obj.state_dict, lambda s: s and obj.load_state_dict(s))
    return Access(_STATEFUL, obj.state_dict, obj.load_state_dict, checked=True)


def _load_loader(loader: Any, state: dict[str, Any] | None) -> None:
    """Only format 1 has a state here. Since then, a position is saved with the attributes."""
    if state is not None:
        loaders.seek(loader, {"state": state}, [loader])


def _module_extras(module: Any) -> dict[str, Any]:
    """What `state_dict` leaves out. Gradients may be accumulating over several iterations."""
    return {
        "gradients": {name: parameter.grad for name, parameter in module.named_parameters()},
        "training": {name: part.training for name, part in module.named_modules()},
        "learning": {name: each.requires_grad for name, each in module.named_parameters()},
    }


def _set_module_extras(module: Any, extras: dict[str, Any]) -> None:
    from trimtab.checkpoints import tensors

    for name, parameter in module.named_parameters():
        tensors.set_grad(parameter, extras["gradients"].get(name))
        tensors.set_learning(parameter, extras.get("learning", {}).get(name))
    for name, part in module.named_modules():
        part.training = extras["training"].get(name, part.training)


def parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _load_optimizer(optimizer: Any, state: dict[str, Any]) -> None:
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False):
        saved.update({name: group[name] for name in _DEVICE_OPTIONS if name in group})
    optimizer.load_state_dict(state)
    # That casts each tensor to its parameter's dtype, such as float32 moments to bfloat16.
    numbers = [number for group in state.get("param_groups", ()) for number in group["params"]]
    for number, parameter in zip(numbers, parameters(optimizer), strict=False):
        loaded = optimizer.state.get(parameter, {})
        for name, value in state.get("state", {}).get(number, {}).items():
            are_tensors = tree.kind_of(value) is tree.kind_of(loaded.get(name)) is tree.TENSOR
            if are_tensors and value.dtype != loaded[name].dtype:
                loaded[name] = value.to(loaded[name].device)


def _set_gradients(optimizer: Any, gradients: list[Any]) -> None:
    from trimtab.checkpoints import tensors

    for parameter, gradient in zip(parameters(optimizer), gradients, strict=True):
        tensors.set_grad(parameter, gradient)


def _container(obj: Any) -> Access | None:
    """One of the program's own class, which the file could name but must not import."""
    kind = tree.kind_of(obj)
    if isinstance(obj, types.SimpleNamespace) or "argparse.Namespace" in tree.base_names(obj):
        kind = tree.DATACLASS
    if kind not in (tree.LIST, tree.DICT, tree.DATACLASS):
        return None

    def get() -> dict[Any, Any]:
        values = list.copy(obj) if kind is tree.LIST else tree.children(obj, kind)
        return dict(zip(tree.keys(obj, kind), values, strict=True))

    def put(parts: dict[Any, Any]) -> None:
        tree.refill(obj, kind, list(parts), list(parts.values()))

    is_record = kind is tree.DATACLASS
    name, owner = f"a {type(obj).__name__}", None if is_record else attribute_dict(obj)
    return Access(name, get, put, checked=is_record, is_container=True, owner=owner)
