"""The base classes of `torch.cuda.Stream` and `torch.cuda.Event`.

PyTorch's generic classes do most of the work. These add CUDA's attributes, and waits that release
the GIL and know about `blocking`.
"""

import ctypes
from typing import Any

from . import backend
from .backend import extension

_POOL_SIZE = 32  # kPoolSize in streams.h; the ids above it have high priority


def raw_stream(device: int, stream_id: int) -> int:
    """Return what stands for a `cudaStream_t`: null for a default stream, else unique."""
    return (device + 1) << 8 | stream_id if stream_id else 0


class StreamBase(extension.Stream):  # type: ignore[misc]
    """Stands in for `torch._C._CudaStreamBase`."""

    def __new__(cls, priority: int = 0, **identity: int) -> Any:
        if "stream_ptr" in identity:
            raise NotImplementedError("emulated CUDA devices have no external streams")
        if identity:
            return super().__new__(cls, **identity)
        return super().__new__(cls, "cuda", priority=priority)

    @property
    def cuda_stream(self) -> int:
        return raw_stream(self.device_index, self.stream_id)

    @property
    def priority(self) -> int:
        return -1 if self.stream_id > _POOL_SIZE else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1

    def synchronize(self) -> None:
        backend.synchronize_stream(self.device_index, self.stream_id)


class EventBase(extension.Event):  # type: ignore[misc]
    """Stands in for `torch._C._CudaEventBase`."""

    _blocking: bool
    _timed: bool

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._blocking, event._timed = blocking, enable_timing
        return event

    @property
    def cuda_event(self) -> int:
        return int(self.event_id)

    def synchronize(self) -> None:
        if self.event_id:  # an event that was never recorded is complete
            backend.synchronize_event(self.event_id, self._blocking)

    def elapsed_time(self, end: "EventBase") -> float:
        if not (self._timed and end._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.event_id and end.event_id):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        milliseconds = ctypes.c_double()
        backend.elapsed_time(self.event_id, end.event_id, milliseconds)
        return milliseconds.value
