"""Pickles tensors, optimisers and modules in full.

PyTorch's own way drops gradients, hooks and an optimiser's own attributes, sends the whole storage
of a slice, and puts a tensor on the card of the same number. It refuses parametrised modules.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from trimtab.backends.torch import models
from trimtab.backends.torch.arrays import gradient, is_dense
from trimtab.backends.torch.copies import HOST, empty_tensor
from trimtab.values import overlap
from trimtab.values.contents import Contents


def reduce(obj: Any) -> Any:
    if isinstance(obj, torch.optim.Optimizer):
        # A scheduler's wrapper of `step` is tied to this very object.
        state = {name: None if name == "step" else value for name, value in vars(obj).items()}
        return object.__new__, (type(obj),), state, None, None, _fill_optimizer
    if (names := _parametrised(obj)) is not None:
        return _new_parametrised, (_plain_class(obj), names), state_of(obj)
    if type(obj) not in (torch.Tensor, torch.nn.Parameter) or not _has_plain_data(obj):
        return NotImplemented
    with torch.inference_mode(False):
        dense = obj.detach()
        strides = empty_tensor(dense, torch.device("meta")).stride()
        if not dense.is_cpu or dense.stride() != strides or dense.is_conj() or dense.is_neg():
            dense = empty_tensor(dense, HOST).copy_(dense)
        data = _bytes_of(dense).numpy()
    layout = (tuple(obj.shape), strides, obj.dtype)
    hooks = (obj._backward_hooks, obj._post_accumulate_grad_hooks)
    extras = (gradient(obj), vars(obj), *(list((found or {}).values()) for found in hooks))
    flags = (type(obj), obj.requires_grad, obj.is_inference())
    return build, (data, *layout, *flags), extras, None, None, _fill_tensor


def build(
    data: np.ndarray[Any, Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
    cls: type,
    requires_grad: bool,
    inference: bool,
    *,
    home: torch.device | None,
) -> torch.Tensor:
    with torch.inference_mode(inference):
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=HOST)
        _bytes_of(tensor).numpy()[...] = data
        tensor = tensor.to(home or HOST)
        if cls is torch.nn.Parameter:
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)


def state_of(obj: Any) -> Any:
    """`__getstate__`, as it would be without parametrisations."""
    if _parametrised(obj) is None:
        return obj.__getstate__()
    get_state = _plain_class(obj).__getstate__
    if get_state is not torch.nn.RNNBase.__getstate__:
        return get_state(obj)
    # Its own would compute the weights, which for `spectral_norm` changes buffers.
    state = torch.nn.Module.__getstate__(obj)
    del state["_flat_weight_refs"]
    return state


def set_class(old: Any, new: Any) -> None:
    """Give `old` the class of `new`. Its parameters must be those of `new` already."""
    cls, names = _plain_class(new), _parametrised(new)
    if (_plain_class(old), _parametrised(old)) != (cls, names):
        old.__class__ = cls
        if names is not None:
            _add_properties(old, names)


def overwrite(old: torch.Tensor, new: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Make `old` like `new`, on its own device."""
    if is_lazy(old):
        if is_lazy(new):
            return
        old.materialize(new.shape, dtype=new.dtype)
    if not _has_plain_data(old) or (old.shape, old.dtype) != (new.shape, new.dtype):
        with torch.no_grad():
            if old.is_sparse:
                old.copy_(new)
            else:
                old.grad, old.data = None, new.data.to(old.device)
    elif not overlap.is_broadcast(old):
        with torch.inference_mode():  # It allows writing to every kind of tensor.
            old.copy_(new)
    if old.is_leaf:
        if old.requires_grad != new.requires_grad:
            old.requires_grad_(new.requires_grad)
        old.grad = None if grad is None else grad.to(old.device)


def move_new(roots: list[Any], new: set[int], home: torch.device) -> None:
    """Put the tensors that a worker has added where the others live."""
    contents = Contents(roots)
    counters = contents.host_bound
    for tensor in contents.tensors:
        if id(tensor) in new and id(tensor) not in counters:
            grad, tensor.grad = gradient(tensor), None
            tensor.data = tensor.data.to(home)
            tensor.grad = None if grad is None else grad.to(home)


def _parametrised(obj: Any) -> list[str] | None:
    """The names of a module's parametrised tensors; None if it has an ordinary class.

    PyTorch gives such a module a subclass of its own, with a property for each. The properties
    refer to that very module, so a copy gets a new subclass.
    """
    members = vars(type(obj))
    if getattr(members.get("__getstate__"), "__module__", None) != parametrize.__name__:
        return None
    return [name for name, member in members.items() if isinstance(member, property)]


def _plain_class(obj: Any) -> Any:
    return type(obj) if _parametrised(obj) is None else type(obj).__bases__[0]


def _new_parametrised(cls: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    module = object.__new__(cls)
    _add_properties(module, names)
    return module


def _add_properties(module: torch.nn.Module, names: list[str]) -> None:
    # `register_parametrization` would also replace the tensors with their right inverses.
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


def _has_plain_data(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_quantized and (tensor.is_cpu or tensor.is_cuda)


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _fill_tensor(tensor: torch.Tensor, extras: Any) -> None:
    grad, attributes, before, after = extras
    tensor.grad = grad
    vars(tensor).update(attributes)
    for hook in before if tensor.requires_grad else ():
        tensor.register_hook(hook)
    for hook in after if tensor.requires_grad else ():
        tensor.register_post_accumulate_grad_hook(hook)


def _fill_optimizer(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    vars(optimizer).update(state)
    optimizer._patch_step_function()  # As its constructor does, so that `step` runs hooks.
    models.tie(optimizer, optimizer)
