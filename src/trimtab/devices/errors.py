"""Recognises what CUDA's errors mean, whichever library worded them."""

import re
import sys
import traceback

from trimtab.errors import TrimtabError

_NO_MEMORY = re.compile(
    r"CUDA out of memory|CUDA (driver )?error: out of memory"
    r"|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_\w*ALLOC(ATION)?_FAILED"
)
_MIXED_DEVICES = re.compile(
    r"Expected all tensors to be on the same device|different from other tensors on"
    r"|Expected a '\w+' device type for generator"
    r"|Input type \(.*\) and (weight|bias) type \(.*\) should be the same"
)
_REQUEST = re.compile(r"Tried to allocate ([\d.]+) (bytes|KiB|MiB|GiB)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def is_gpu_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, TrimtabError):
        return False  # It may quote such an error.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None


def is_host_out_of_memory(error: BaseException) -> bool:
    in_torch = type(error) is RuntimeError and "DefaultCPUAllocator" in str(error)
    return in_torch or isinstance(error, MemoryError)


def is_mixed_devices(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _MIXED_DEVICES.search(str(error)) is not None


def requested_bytes(error: BaseException) -> int:
    """The size of the allocation that failed, or 0 if the message does not give it."""
    match = _REQUEST.search(str(error))
    # The message rounds to two decimals, and the result must not be too high.
    return max(0, int((float(match[1]) - 0.005) * _UNITS[match[2]])) if match else 0


def clear_frames(error: BaseException) -> None:
    """Drop the local variables, and so most tensors, that a traceback holds. Its lines stay."""
    for each in _related(error):
        traceback.clear_frames(each.__traceback__)


def drop_frames(error: BaseException) -> None:
    """Turn a traceback into text. Even a cleared frame holds its function's closure."""
    for each in _related(error):
        if each.__traceback__ is not None:
            each.add_note("Raised at:\n" + "".join(traceback.format_tb(each.__traceback__)))
            each.__traceback__ = None


def _related(error: BaseException) -> list[BaseException]:
    errors = [error]
    for each in errors:  # It grows on the way.
        related = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
        errors += [e for e in related if isinstance(e, BaseException) and e not in errors]
    return errors
