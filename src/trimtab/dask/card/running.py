"""Runs a stage's steps on tensors, or says why the CPU has to."""

import cmath
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from trimtab.dask.card import kernels
from trimtab.dask.card.stages import Stage
from trimtab.dask.card.steps import Step, Term
from trimtab.dask.card.table import Unsupported, UnsupportedType
from trimtab.devices.errors import is_gpu_out_of_memory
from trimtab.devices.kernels import kernel_limit


class Refusal(NamedTuple):
    why: str
    #: It is for the values in these chunks, so like stages may still try the card.
    is_for_values: bool


class _Refused(Exception):
    pass


def run(stage: Stage, inputs: Sequence[Any], *, only_finite: bool) -> Any:
    """Gives tensors, one of NumPy's scalars, or a `Refusal`."""
    try:
        # The caller's autocast is meant for its models. NumPy knows nothing of it.
        with torch.autocast("cuda", enabled=False):
            result = stage.evaluate(inputs, partial(_step, only_finite))
    except _Refused as refused:
        return Refusal(*refused.args)
    if not isinstance(result, torch.Tensor):
        return result
    if not result.ndim:
        return np.array(result.item(), kernels.dtype_of(result))[()]
    # A cast that changes nothing gives its argument, of which NumPy would have made a copy.
    return result.clone() if any(result is each for each in inputs) else result


def foresee(stage: Stage, inputs: Sequence[Any]) -> str | None:
    """Why `run` would refuse arrays of these dtypes. Tiny ones on the CPU show that for nothing."""

    def tiny(array: Any) -> torch.Tensor:
        return torch.from_numpy(np.ones([min(n, 2) for n in array.shape], array.dtype.str))

    def attempt(step: Step, values: dict[Term, Any]) -> Any:
        try:
            return _call(step, values)
        except UnsupportedType as error:
            raise _Refused(f"{step.name}() {error}") from None

    try:
        stage.evaluate([tiny(x) if type(x) is np.ndarray else x for x in inputs], attempt)
    except _Refused as refused:
        return str(refused)
    except Exception:
        pass  # It may be for their shapes.
    return None


def _call(step: Step, values: dict[Term, Any]) -> Any:
    assert step.entry is not None
    return step.call(partial(getattr(kernels, step.entry.kernel), *step.entry.given), values)


def _step(only_finite: bool, step: Step, values: dict[Term, Any]) -> Any:
    assert step.entry is not None
    try:
        result = _call(step, values)
    except Unsupported as error:
        raise _Refused(f"{step.name}() {error}", False) from None
    except Exception as error:
        if is_gpu_out_of_memory(error) or ("CUDA error" in str(error) and not kernel_limit(error)):
            raise  # The runtime makes room, or leaves the card.
        raise _Refused(f"{step.name}() with these arguments", False) from None
    for tensor in result.values() if isinstance(result, dict) else [result]:
        if not tensor.numel():
            raise _Refused(f"{step.name}() on an empty chunk", True)
        is_checked = kernels.dtype_of(tensor).kind in ("fc" if only_finite else step.entry.finite)
        # A sum takes one pass and no memory. If it overflows, the CPU gives the answer.
        if is_checked and not cmath.isfinite(tensor.sum().item()):
            raise _Refused(f"{step.name}() giving NaN or infinity", True)
    return result
