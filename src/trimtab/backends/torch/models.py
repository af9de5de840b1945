"""PyTorch's modules, optimisers, learning-rate schedulers and gradient scalers."""

import functools
import weakref
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from trimtab.backends.torch.arrays import is_dense
from trimtab.values import tree
from trimtab.values.models import ModelInfo

#: They refer to their module, but play no part in running it. A replica shares them.
_NOT_FOR_RUNNING = ("_load_state_dict_pre_hooks", "_flat_weight_refs")
#: A move puts a hook here, which is no change to the object.
_STATE_DICT_HOOKS = "_state_dict_pre_hooks"
_OPTIMIZER_STATE_DICT_HOOKS = "_optimizer_state_dict_pre_hooks"
#: Their `to` only checks that a model may move.
_STATELESS_TO = ("transformers.modeling_utils", "diffusers.models.modeling_utils")
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"


class Models:
    def info(self, node: Any) -> ModelInfo:
        cls: Any = type(node)
        state, skipped = vars(node), tied_to_instance(cls)
        if not isinstance(node, nn.Module):
            skipped += (_OPTIMIZER_STATE_DICT_HOOKS,)
            parts = [value for name, value in state.items() if name not in skipped]
            return ModelInfo(False, parts, step_counters(node))
        if isinstance(node, torch.jit.ScriptModule):
            return ModelInfo(
                True, [*node.parameters(), *node.buffers()], (), "a TorchScript module"
            )
        skipped += (_STATE_DICT_HOOKS,)
        if state.get(_NOT_FOR_RUNNING[0]) or isinstance(node, nn.RNNBase):
            skipped += _NOT_FOR_RUNNING
        parts = [value for name, value in state.items() if name not in skipped]
        return ModelInfo(True, parts, (), None, _moves_itself(cls), _manager(state))

    def signature(self, node: Any, tensors: list[Any]) -> str:
        if not tensors:
            return ""
        weights = list(node.parameters()) or tensors
        count = sum(weight.numel() for weight in weights if is_dense(weight))
        frozen = sum(not weight.requires_grad for weight in weights)
        return f"{weights[0].dtype}*{count}/{frozen}{' training' * node.training} "

    def uses_batch_statistics(self, node: Any) -> bool:
        return isinstance(node, _BatchNorm) and (node.training or node.running_mean is None)

    def batch_norm_in(self, node: Any) -> str | None:
        layers = node.modules() if isinstance(node, nn.Module) else ()
        return next(
            (type(each).__name__ for each in layers if self.uses_batch_statistics(each)), None
        )

    def tables(self, node: Any) -> list[Any]:
        own = [node.state, *node.param_groups] if self.is_optimizer(node) else []
        return [vars(node), *own]

    def weights(self, node: Any) -> dict[str, Any]:
        return dict(node.named_parameters())

    def is_optimizer(self, node: Any) -> bool:
        return isinstance(node, torch.optim.Optimizer)

    def has_host_weights(self, node: Any) -> bool:
        return isinstance(node, nn.Module) and any(w.is_cpu for w in islice(node.parameters(), 1))


def step_counters(node: Any) -> list[Any]:
    """Optimisers keep these on the host, unless they are fused or capturable."""
    if not isinstance(node, torch.optim.Optimizer):
        return []
    groups = (g for g in node.param_groups if not (g.get("fused") or g.get("capturable")))
    states = (node.state.get(weight, {}) for group in groups for weight in group["params"])
    # NAdam's product is read on the host at each step too.
    found = (state[name] for state in states for name in ("step", "mu_product") if name in state)
    return [counter for counter in found if getattr(counter, "is_cpu", False)]


def state_dict_hooks(node: Any) -> dict[object, Any]:
    """Those that run before a module or an optimiser makes its `state_dict`."""
    state = vars(node)
    hooks: dict[object, Any] = state.get(
        _STATE_DICT_HOOKS, state.get(_OPTIMIZER_STATE_DICT_HOOKS, {})
    )
    return hooks


@functools.lru_cache(maxsize=1024)
def has_own_apply(cls: Any) -> bool:
    return issubclass(cls, nn.Module) and cls._apply is not nn.Module._apply


@functools.lru_cache(maxsize=1024)
def has_own_to(cls: Any) -> bool:
    if not issubclass(cls, nn.Module):
        return False
    homes = (
        base.__module__ for base in cls.__mro__ if "to" in vars(base) and base is not nn.Module
    )
    return any(home not in _STATELESS_TO for home in homes)


@functools.lru_cache(maxsize=1024)
def _moves_itself(cls: Any) -> str | None:
    """Such code may move what no walk can find, and change what a replica shares."""
    if has_own_to(cls) or (has_own_apply(cls) and cls._apply is not nn.RNNBase._apply):
        return f"a {cls.__name__}, which has its own way of moving"
    return None


def _manager(state: dict[str, Any]) -> str | None:
    hook = state.get("_hf_hook")
    hooks = getattr(hook, "hooks", [hook])
    if hook is not None and any(getattr(h, "execution_device", None) is not None for h in hooks):
        return "a model that accelerate has offloaded or dispatched"
    return None


@functools.lru_cache(maxsize=1024)
def tied_to_instance(cls: Any) -> tuple[str, ...]:
    """Attributes that are closures over this very object. On a twin they would use the original."""
    if issubclass(cls, torch.optim.Optimizer):
        return ("step",)
    if any(f"{base.__module__}.{base.__name__}" == _COMPILED for base in cls.__mro__):
        return ("forward", "__call__")
    return ("_compiled_call_impl",)


def tie(twin: Any, original: Any) -> None:
    """Give a new twin its own versions of those attributes."""
    if _COMPILED in tree.base_names(original):
        twin.__setstate__(vars(twin))
    elif isinstance(twin, torch.optim.Optimizer) and "step" in vars(original):
        # A learning-rate scheduler wraps `step`, and warns unless it finds these marks.
        owner = weakref.ref(twin)

        def step(*args: Any, **kwargs: Any) -> Any:
            optimizer: Any = owner()
            optimizer._opt_called = True
            return type(optimizer).step(optimizer, *args, **kwargs)

        vars(step)["_wrapped_by_lr_sched"] = True
        vars(twin)["step"] = step
