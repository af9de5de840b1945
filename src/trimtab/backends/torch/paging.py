"""The pager, as tasks use it. `base.Pager` says what each function is for."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from trimtab import pager
from trimtab.backends.base import Paged
from trimtab.backends.torch import copies
from trimtab.backends.torch.host_copies import Array, copy_alone
from trimtab.devices.errors import causes

_META = torch.device("meta")


class _Thread(threading.local):
    #: What this thread copies to a card starts out evicted.
    starts_out = False


_thread = _Thread()

has_started, pages_process = pager.has_started, pager.pages_process
never, host_room = pager.never, pager.host_room


@functools.cache
def is_supported() -> bool:
    return pager.unsupported() is None


@contextmanager
def on_thread(*, gpu_only: bool, starts_out: bool) -> Iterator[None]:
    before, _thread.starts_out = _thread.starts_out, starts_out
    try:
        with pager.on_thread(gpu_only=gpu_only):
            yield
    finally:
        _thread.starts_out = before


def settle() -> None:
    if has_started():
        with suppress(RuntimeError):  # Some card may be broken.
            pager.figures()


def release() -> None:
    if has_started():
        # Leaving a block has the pager notice the pages that have died since its last operator.
        with suppress(RuntimeError), pager.on_thread():
            pass


def is_too_big(error: BaseException) -> bool:
    return any(isinstance(each, pager.TooBig) for each in causes(error))


def totals() -> Paged:
    found = pager.figures()
    moved = found.uploaded, found.downloaded, found.seconds_lost
    return Paged(*moved, found.out, found.peak_out, found.needed, tuple(found.on_cpu))


def evicted_copy(source: Array, device: torch.device) -> torch.Tensor | None:
    """A copy on `device` that takes none of its memory yet, if this thread is to make such."""
    is_upload = device.type == "cuda" and not getattr(source, "is_cuda", False)
    if not (_thread.starts_out and is_upload and source.nbytes >= pager.LEAST_BYTES):
        return None
    like = copies.empty_tensor(source, _META)
    storage, memory = pager.empty_out(like.nbytes, device)
    with torch.inference_mode():
        copy_alone(memory.view(like.dtype).as_strided(like.shape, like.stride()), source)
    # Its `data` has a version counter of its own, which `set_` has not advanced.
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    return tensor.set_(storage, 0, like.shape, like.stride()).data
