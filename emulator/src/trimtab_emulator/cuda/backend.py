"""Calls into the native back end; see `native/backend/bindings.cpp`."""

import ctypes
import functools
import os
import sys
from ctypes import POINTER, c_bool, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from typing import Any

from ..layout import BACKEND_LIBRARY, LIBRARIES_VARIABLE

# `torch._C`, which the half-imported `torch` does not have as an attribute yet.
extension: Any = sys.modules["torch._C"]

_PATH = os.path.join(os.environ[LIBRARIES_VARIABLE], BACKEND_LIBRARY)
_KEEPS_GIL = ctypes.PyDLL(_PATH)
_RELEASES_GIL = ctypes.CDLL(_PATH)


def _bind(library: ctypes.CDLL, name: str, result: Any, *arguments: Any) -> Any:
    function = library[f"backend_{name}"]
    function.restype, function.argtypes = result, arguments
    # torch._dynamo hashes everything in `torch._C`, and a ctypes function has no hash.
    return functools.partial(function)


def _raise_on_error(status: int) -> None:
    if status > 0:
        error = extension.AcceleratorError(_last_error().decode())
        error.error_code = status
        raise error
    if status < 0:
        kind = extension.OutOfMemoryError if status == -2 else RuntimeError
        raise kind(_last_error().decode())


_last_error = _bind(_KEEPS_GIL, "last_error", c_char_p)
describe = _bind(_KEEPS_GIL, "describe", c_char_p, c_int)
init = _bind(_KEEPS_GIL, "init", None)
device_count = _bind(_KEEPS_GIL, "device_count", c_int)
in_bad_fork = _bind(_KEEPS_GIL, "in_bad_fork", c_bool)
has_context = _bind(_KEEPS_GIL, "has_context", c_bool, c_int)
name = _bind(_KEEPS_GIL, "name", c_char_p)
uuid = _bind(_KEEPS_GIL, "uuid", c_char_p, c_int)
total_memory = _bind(_KEEPS_GIL, "total_memory", c_int64, c_int)
get_device = _bind(_KEEPS_GIL, "get_device", c_int)
set_default_generator = _bind(_KEEPS_GIL, "set_default_generator", None, c_int, c_void_p)
stop_checking_frees = _bind(_KEEPS_GIL, "stop_checking_frees", None)
set_expandable_segments = _bind(_KEEPS_GIL, "set_expandable_segments", None, c_bool)
empty_pinned_cache = _bind(_RELEASES_GIL, "empty_pinned_cache", None)
clear_workspaces = _bind(_RELEASES_GIL, "clear_workspaces", None)
host_register = _bind(_RELEASES_GIL, "host_register", c_int, c_void_p, c_size_t)
host_unregister = _bind(_RELEASES_GIL, "host_unregister", c_int, c_void_p)

# ctypes passes the C int that these return to the function given as their result type.
set_device = _bind(_KEEPS_GIL, "set_device", _raise_on_error, c_int, c_bool)
sleep = _bind(_KEEPS_GIL, "sleep", _raise_on_error, c_int64)
set_memory_fraction = _bind(_KEEPS_GIL, "set_memory_fraction", _raise_on_error, c_double, c_int)
get_memory_fraction = _bind(
    _KEEPS_GIL, "get_memory_fraction", _raise_on_error, c_int, POINTER(c_double)
)
elapsed_time = _bind(
    _KEEPS_GIL, "elapsed_time", _raise_on_error, c_void_p, c_void_p, POINTER(c_double)
)
use_cublas = _bind(_RELEASES_GIL, "use_cublas", _raise_on_error, POINTER(c_int))
empty_cache = _bind(_RELEASES_GIL, "empty_cache", _raise_on_error)
synchronize_device = _bind(_RELEASES_GIL, "synchronize_device", _raise_on_error)
synchronize_stream = _bind(_RELEASES_GIL, "synchronize_stream", _raise_on_error, c_int, c_int)
synchronize_event = _bind(_RELEASES_GIL, "synchronize_event", _raise_on_error, c_void_p, c_bool)
