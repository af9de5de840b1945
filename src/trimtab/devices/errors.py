"""Recognises what CUDA's errors mean, whichever library worded them."""

import re
import sys
import traceback
from collections.abc import Callable

from trimtab.errors import TrimtabError
from trimtab.units import format_size

_NO_MEMORY = re.compile(
    r"CUDA out of memory|(CUDA (driver )?error|Triton Error \[CUDA\]): out of memory"
    r"|CU(BLAS|DNN|SOLVER|SPARSE|FFT)_\w*ALLOC(ATION)?_FAILED"
    r"|Allocation on device \d+ would exceed allowed memory"  # With backend:cudaMallocAsync.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator"  # On a MIG slice.
)
#: What these libraries say on a full card, but also when they are badly installed.
_LIBRARY_FAILURE = re.compile(
    r"CU(BLAS|DNN|SOLVER|SPARSE|FFT)_(STATUS_)?(NOT_INITIALIZED|INTERNAL_ERROR)"
    r"|unable to find an engine|Unable to find a valid cuDNN algorithm"
)
_MIXED_DEVICES = re.compile(
    r"Expected all tensors to be on the same device|different from other tensors on"
    r"|on the same device as the indexed tensor|tensors are not at the same device"
    r"|self and mask to be on the same device|is on CPU, but expected (it|them) to be on GPU"
    r"|Expected a '\w+' device type for generator"
    r"|Input type \(.*\) and (weight|bias) type \(.*\) should be the same"
)
_WANTS_HOST = re.compile(r"device type tensor to numpy|should be a 1D CPU int64 tensor")
_SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
_REQUEST = re.compile(f"Tried to allocate {_SIZE}")
_FREE = re.compile(f"of which {_SIZE} is free")
_UNUSED = re.compile(f"{_SIZE} is reserved by PyTorch but unallocated")
#: The same failure in the words of CuPy, JAX and TensorFlow.
_NO_MEMORY_ELSEWHERE = re.compile(
    r"Out of memory allocating|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED|OOM when allocating"
)
#: Other libraries use those words for other things, as gRPC does for a quota.
_OTHER_ALLOCATORS = frozenset({"cupy", "cupy_backends", "jax", "jaxlib"})
_NO_HOST_MEMORY = re.compile(r"DefaultCPUAllocator|^(\w+\.)*(_Array)?MemoryError\b", re.MULTILINE)
_NO_MORE_PAGES = re.compile(r"no more can be paged: (.+)")
_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}


def is_gpu_out_of_memory(error: BaseException) -> bool:
    return any(map(_lacks_gpu_memory, causes(error)))


def is_library_failure(error: BaseException) -> bool:
    return any(
        isinstance(each, RuntimeError) and _LIBRARY_FAILURE.search(str(each))
        for each in causes(error)
    )


def is_host_out_of_memory(error: BaseException) -> bool:
    return any(
        (isinstance(each, MemoryError) and not _lacks_gpu_memory(each))
        or (type(each) is RuntimeError and "DefaultCPUAllocator" in str(each))
        for each in causes(error)
    )


def allocator_error(error: BaseException) -> BaseException:
    """The error for lack of GPU memory that `error` wraps, whose text has the sizes; or itself."""
    return next(filter(_lacks_gpu_memory, causes(error)), error)


def causes(error: BaseException) -> list[BaseException]:
    """`error`, and all that it was raised from or while handling, nearest first.

    `from None` hides a context from the reader, but it is the cause all the same. The search ends
    at Ctrl-C and `sys.exit`, which must be obeyed, and at trimtab's own errors, which are verdicts.
    """
    return _related(
        error, lambda each: isinstance(each, Exception) and not isinstance(each, TrimtabError)
    )


def is_mixed_devices(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and _MIXED_DEVICES.search(str(error)) is not None


def wants_host_tensor(error: BaseException) -> bool:
    is_torch_type = isinstance(error, TypeError | RuntimeError)
    return is_torch_type and _WANTS_HOST.search(str(error)) is not None


def requested_bytes(error: BaseException) -> int:
    """What the allocator could not get from the driver, or 0 if the message does not give it."""
    return _size(_REQUEST, str(allocator_error(error)))


def free_bytes(error: BaseException) -> int | None:
    """What was free on the card as the allocator failed, if the message gives it."""
    text = str(allocator_error(error))
    return _size(_FREE, text) if _FREE.search(text) else None


def tells_of_gpu_memory(text: str) -> bool:
    """Whether another process's last error, as "Type: message", was a lack of GPU memory."""
    return any(pattern.search(text) for pattern in (_NO_MEMORY, _NO_MEMORY_ELSEWHERE))


def paging_could_cure(text: str) -> bool:
    """The same in PyTorch's words alone, unless a runtime has already found paging of no use."""
    return _NO_MEMORY.search(text) is not None and "Paging does not help" not in text


def paging_limit(text: str) -> str | None:
    """What kept the pager from taking more host memory, if an error's text says so."""
    match = _NO_MORE_PAGES.search(text)
    return match[1] if match else None


def hidden_cause(text: str) -> str | None:
    """Why memory ran out, if an error's text shows that it was not for a full card."""
    if _NO_HOST_MEMORY.search(text):
        return "it ran out of host memory"
    wanted, unused = _size(_REQUEST, text), _size(_UNUSED, text)
    if 0 < wanted <= unused:
        return (
            f"PyTorch's cache is fragmented, with {format_size(unused)} unused but no piece of"
            f" {format_size(wanted)}; try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        )
    return None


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


def never_free(memory: object) -> None:
    """Keep `memory` even at exit.

    PyTorch records an event as it frees pinned memory, or a tensor that had `record_stream`. On a
    broken card that throws inside a destructor, which aborts the process.
    """
    import ctypes  # `trimtab run` loads this module, and has no other use for it.

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))


def _size(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.search(text)
    # The message rounds to two decimals, and the result must not be too high.
    return max(0, int((float(match[1]) - 0.005) * _UNITS[match[2]])) if match else 0


def _lacks_gpu_memory(error: BaseException) -> bool:
    if isinstance(error, TrimtabError):
        return False  # It may quote such an error.
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(error, torch.OutOfMemoryError):
        return True
    is_other = type(error).__module__.partition(".")[0] in _OTHER_ALLOCATORS
    if is_other and _NO_MEMORY_ELSEWHERE.search(str(error)):
        return True
    return isinstance(error, RuntimeError) and _NO_MEMORY.search(str(error)) is not None


def _related(
    error: BaseException, opens: Callable[[BaseException], bool] = lambda _: True
) -> list[BaseException]:
    """`error` and its chain, without what the callers of its catcher were handling already.

    A task that is called in an `except` block has that block's error as the context of its own.
    """
    callers = set()
    frame = error.__traceback__ and error.__traceback__.tb_frame
    while frame and (frame := frame.f_back):
        callers.add(frame)
    errors, seen = [error], {id(error)}
    for each in filter(opens, errors):  # It grows on the way.
        linked = [
            each.__cause__,
            *(each.exceptions if isinstance(each, BaseExceptionGroup) else ()),
        ]
        # One that has lost its frames before this one has was dealt with before this one arose.
        if each.__context__ is not None and (
            each.__context__.__traceback__ or not each.__traceback__
        ):
            linked.append(each.__context__)
        for other in linked:
            if other is None or id(other) in seen:
                continue
            seen.add(id(other))
            if other.__traceback__ is None or other.__traceback__.tb_frame not in callers:
                errors.append(other)
    return errors
