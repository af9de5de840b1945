"""Recognises compiled code that would follow the null pointer of a tensor with no data.

In a trace, each way to a fake tensor's address raises but one: the untyped `const_data_ptr()`.
"""

import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path
from typing import Any

import torch

#: That method is inlined, and leaves the name of its error path among a library's symbols.
_TRACE_OF_ACCESS = b"throw_data_ptr_access_error"
_FOR_ALL_DEVICES = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


@functools.cache
def reads_addresses(module: str) -> bool:
    """Whether the compiled functions of a module take tensors, and may ask for their addresses."""
    parts = module.split(".")
    if parts[0] == "torch" or parts[0] in sys.stdlib_module_names:
        return False
    # One from `cpp_extension.load` is not in `sys.modules`, and a submodule has no file.
    stems = [f"/{'/'.join(parts[: count + 1])}." for count in range(len(parts))]
    stems += [f"/{parts[-1]}."] * (module not in sys.modules)
    paths = {path for path in _loaded() if any(stem in path for stem in stems)}
    paths.add(str(getattr(sys.modules.get(module), "__file__", "")))
    return any(_has_access(path) for path in paths if path.endswith(".so"))


def runs_compiled_kernel(operator: Any) -> bool:
    """Whether a custom operator's real kernel would be run, as one for all devices is."""
    if not isinstance(operator, torch._ops.OpOverload) or operator.namespace in ("aten", "prims"):
        return False
    name = operator.name()
    if "Tensor" not in str(operator._schema) or not torch._C._dispatch_has_kernel(name):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    # A kernel in Python is watched as the body is.
    in_python = {f"{name.replace('::', '/')}/{key}" for key in _FOR_ALL_DEVICES}
    return (
        any(map(has, _FOR_ALL_DEVICES))
        and not has("Meta")
        and torch.library._impls.isdisjoint(in_python)
    )


def _loaded() -> set[str]:
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    except OSError:
        return set()
    return {line[line.index("/") :] for line in lines if line.endswith(".so")}


def _has_access(path: str) -> bool:
    try:
        if not hasattr(ctypes.CDLL(path, mode=os.RTLD_NOLOAD), "THPVariableClass"):
            return False
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            return image.find(_TRACE_OF_ACCESS) >= 0
    except OSError:
        return False
