"""Adds to `torch._C` what a CUDA build has there and `torch.cuda` relies on."""

import atexit
import ctypes
import dataclasses
import sys
import types
import uuid
from typing import Any

from . import backend, streams
from .backend import extension

CUDA_VERSION = "13.0"


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """Stands in for `torch._C._CudaDeviceProperties`. The fixed values are those of an A100."""

    name: str
    total_memory: int
    uuid: uuid.UUID
    major: int = 8
    minor: int = 0
    multi_processor_count: int = 108
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    warp_size: int = 32
    L2_cache_size: int = 40 << 20
    is_integrated: int = 0
    is_multi_gpu_board: int = 0

    @property
    def gcnArchName(self) -> str:
        return self.name


def install() -> None:
    """Fill in `torch._C`. This must run before `torch.cuda` is imported."""
    functions = {
        "init": _init,
        "isInBadFork": backend.in_bad_fork,
        "getDeviceCount": backend.device_count,
        "getArchFlags": lambda: "sm_80",
        "getCompiledVersion": lambda: 13000,
        "hasPrimaryContext": backend.has_context,
        "canDeviceAccessPeer": lambda device, peer: device != peer,
        "getDevice": backend.get_device,
        "setDevice": _set_device,
        "exchangeDevice": lambda device: _exchange_device(device, make_context=True),
        "maybeExchangeDevice": lambda device: _exchange_device(device, make_context=False),
        "getCurrentStream": _current_stream,
        "getCurrentRawStream": lambda device: streams.raw_stream(
            device, _current_stream(device)[0]
        ),
        "getDefaultStream": lambda device: (0, *_current_stream(device)[1:]),
        "setStream": lambda **stream: extension._accelerator_setStream(extension.Stream(**stream)),
        "isCurrentStreamCapturing": lambda: False,
        "sleep": backend.sleep,
        "synchronize": backend.synchronize_device,
        "emptyCache": backend.empty_cache,
        "getAllocatorBackend": lambda: "native",
        "memoryStats": extension._accelerator_getDeviceStats,
        "resetPeakMemoryStats": extension._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": extension._accelerator_resetAccumulatedStats,
        "setMemoryFraction": backend.set_memory_fraction,
        "getMemoryFraction": _memory_fraction,
        "getCurrentBlasHandle": _blas_handle,
        "clearCublasWorkspaces": backend.clear_workspaces,
        "ipc_collect": lambda: None,  # There are no shared tensors to free.
    }
    for name, function in functions.items():
        setattr(extension, f"_cuda_{name}", function)
    extension._accelerator_setAllocatorSettings = _set_allocator_settings
    extension._has_cuda = True
    extension._host_emptyCache = backend.empty_pinned_cache
    extension._CudaStreamBase = streams.StreamBase
    extension._CudaEventBase = streams.EventBase
    for name in ("_CUDAGraph", "_graph_pool_handle"):  # torch.cuda.graphs imports these
        setattr(extension, name, _Graphs)
    extension._CudaDeviceProperties = DeviceProperties
    extension._cudart = types.SimpleNamespace(
        cudaError=_CudaError,
        cudaGetErrorString=lambda error: backend.describe(error).decode(),
        cudaMemGetInfo=extension._accelerator_getMemoryInfo,
        cudaHostRegister=lambda address, size, flags: backend.host_register(address, size),
        cudaHostUnregister=backend.host_unregister,
    )
    extension._set_cudnn_enabled(False)  # or recurrent layers warn that it is missing
    vars(sys.modules["torch.version"])["cuda"] = CUDA_VERSION
    atexit.register(backend.stop_checking_frees)


class _Graphs:
    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("emulated CUDA devices have no CUDA graphs")


class _CudaError(int):
    success = 0


def _init() -> None:
    from . import operators  # needs all of torch, which is imported by now

    count = backend.device_count()
    if count == 0:
        raise RuntimeError("No CUDA GPUs are available")
    backend.init()
    generators = tuple(extension.Generator(f"cuda:{device}") for device in range(count))
    for device, generator in enumerate(generators):
        backend.set_default_generator(device, generator._cdata)
    cuda: Any = sys.modules["torch.cuda"]
    cuda.default_generators = generators
    cuda._get_device_properties = _device_properties
    operators.register()


def _device_properties(device: int) -> DeviceProperties:
    return DeviceProperties(
        name=backend.name().decode(),
        total_memory=backend.total_memory(device),
        uuid=uuid.UUID(backend.uuid(device).decode().removeprefix("GPU-")),
    )


def _set_device(device: int) -> None:
    sys.modules["torch.cuda"]._lazy_init()
    backend.set_device(device, True)


def _exchange_device(device: int, *, make_context: bool) -> int:
    if device < 0:
        return -1
    sys.modules["torch.cuda"]._lazy_init()
    before: int = backend.get_device()
    if device != before:
        backend.set_device(device, make_context)
    return before


def _current_stream(device: int) -> tuple[int, int, int]:
    stream = extension._accelerator_getStream(device)
    return stream.stream_id, stream.device_index, stream.device_type


def _set_allocator_settings(settings: str) -> None:
    """As in PyTorch, segments that exist stay as they are."""
    for setting in settings.replace(" ", "").split(","):
        name, _, value = setting.partition(":")
        if name == "expandable_segments":
            backend.set_expandable_segments(value == "True")


def _blas_handle() -> int:
    handle = ctypes.c_int()
    backend.use_cublas(handle)
    return handle.value


def _memory_fraction(device: int) -> float:
    fraction = ctypes.c_double()
    backend.get_memory_fraction(device, fraction)
    return fraction.value
