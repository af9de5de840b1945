"""Runs operators with no chance in them, so that a row gives the same whatever rows are beside it.

Dropout keeps everything, and other draws give one typical value. No generator is touched.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trimtab.backends.torch.arrays import is_dense

#: Attention and recurrent layers take a probability by these names, forward and backward.
_DROPOUT = ("dropout_p", "dropout")
_NUMBERS = ("p", "from", "to", "mean", "std", "lambd")
_OPTIONS = ("dtype", "layout", "device", "pin_memory")
#: A uniform draw; and a normal one, in deviations. Zero would hide the terms that it multiplies.
_TYPICAL = 0.5
#: TF32 rounds its inputs as float16 does, but alike in any piece, so that most of it cancels.
_TF32_EPSILON = 1e-5

Given = dict[str, Any]


def _options(given: Given, **defaults: Any) -> Given:
    return defaults | {name: given[name] for name in _OPTIONS if given.get(name) is not None}


def _new(given: Given, value: float, dtype: torch.dtype) -> torch.Tensor:
    if given.get("out") is not None:
        return given["out"].resize_(given["size"]).fill_(value)  # type: ignore[no-any-return]
    if "size" in given:
        return torch.full(given["size"], value, **_options(given, dtype=dtype))
    return torch.full_like(given["self"], value, **_options(given))


def _float(given: Given) -> torch.Tensor:
    return _new(given, _TYPICAL, torch.get_default_dtype())


def _integer(given: Given) -> torch.Tensor:
    return _new(given, (given.get("low", 0) + given["high"]) // 2, torch.int64)


def _permutation(given: Given) -> torch.Tensor:
    """Reversed, so that mixing rows with each other still shows."""
    return torch.arange(given["n"] - 1, -1, -1, **_options(given))


def _bernoulli(given: Given) -> torch.Tensor:
    chance = given["p" if "p" in given else "self"]
    return torch.ones_like(given["self"]).mul_(chance > 0)


def _normal(given: Given) -> Any:
    value = given["mean"] + _TYPICAL * given["std"]
    return _new(given, value, torch.get_default_dtype()) if "size" in given else value


_STAND_INS: dict[str, Callable[[Given], Any]] = {
    "native_dropout": lambda g: (g["input"].clone(), torch.ones_like(g["input"], dtype=torch.bool)),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda g: g["self"].copy_(_bernoulli(g)),
    "uniform_": lambda g: g["self"].fill_(g["from"] + _TYPICAL * (g["to"] - g["from"])),
    "normal": _normal,
    "normal_": lambda g: g["self"].fill_(_normal(g)),
    "exponential_": lambda g: g["self"].fill_(1 / g["lambd"]),
    "multinomial": lambda g: g["self"].topk(g["num_samples"]).indices,
    "poisson": lambda g: g["self"].round(),
    "randperm": _permutation,
    **dict.fromkeys(("rand", "rand_like", "randn", "randn_like"), _float),
    **dict.fromkeys(("randint", "randint_like"), _integer),
}


def _may_be_tf32(func: Any, result: torch.Tensor) -> bool:
    if not (result.is_cuda and result.dtype is torch.float32):
        return False
    is_cudnn = "conv" in func._opname or "cudnn" in func._opname
    # Since torch 2.9, the old flag raises if the program has used the new one.
    matmul = torch.backends.cuda.matmul
    precision = getattr(matmul, "fp32_precision", None)
    return is_cudnn or (matmul.allow_tf32 if precision is None else precision == "tf32")


class _Eager:
    """PyTorch's compiler gives up for good on code that it first meets under a dispatch mode.

    Its stance is the whole process's, so the last thread to leave puts it back.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._stance = threading.Lock(), 0, ExitStack()

    def enter(self) -> None:
        with self._lock:
            if not self._users and "torch._dynamo" in sys.modules:
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._stance.close()


_eager = _Eager()


class Neutral(TorchDispatchMode):
    #: The rounding error of the least precise float that an operator has given.
    epsilon = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or its first operator would load PyTorch's compiler, which takes seconds.

    def __enter__(self) -> "Neutral":
        _eager.enter()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _eager.leave()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Given | None = None
    ) -> Any:
        parameters, kwargs = func._schema.arguments, dict(kwargs or {})
        names = [parameter.name for parameter in parameters]
        if func.namespace == "aten" and (stand_in := _STAND_INS.get(func._opname)):
            defaults = {p.name: p.default_value for p in parameters if p.name in _NUMBERS}
            return stand_in(defaults | dict(zip(names, args, strict=False)) | kwargs)
        args = [0.0 if name in _DROPOUT else x for name, x in zip(names, args, strict=False)]
        kwargs |= {name: 0.0 for name in _DROPOUT if name in kwargs}
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and is_dense(first) and first.is_floating_point():
            epsilon = _TF32_EPSILON if _may_be_tf32(func, first) else torch.finfo(first.dtype).eps
            self.epsilon = max(self.epsilon, epsilon)
        return result
