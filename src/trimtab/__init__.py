"""Run Python work on whatever CPUs and GPUs are free, in whatever pieces fit."""

import importlib
from typing import TYPE_CHECKING, Any

from trimtab.errors import DoesNotFit, TrimtabError

if TYPE_CHECKING:
    from trimtab.api.helpers import data, device, synchronize
    from trimtab.api.paging import paging
    from trimtab.api.progress import progress
    from trimtab.api.reserve import reserve
    from trimtab.api.resumable import resumable
    from trimtab.api.runtime import Runtime
    from trimtab.api.task import task
    from trimtab.cluster import Cluster

# Not `dask`: a star import would hide the package of that name.
__all__ = [
    "Cluster",
    "DoesNotFit",
    "Runtime",
    "TrimtabError",
    "data",
    "device",
    "paging",
    "progress",
    "reserve",
    "resumable",
    "synchronize",
    "task",
]

# Loaded on first use, so that importing trimtab costs nothing.
_MODULES = {
    "Cluster": "cluster",
    "Runtime": "api.runtime",
    "data": "api.helpers",
    "device": "api.helpers",
    "paging": "api.paging",
    "progress": "api.progress",
    "reserve": "api.reserve",
    "resumable": "api.resumable",
    "synchronize": "api.helpers",
    "task": "api.task",
}


def __getattr__(name: str) -> Any:
    if name == "dask":
        return importlib.import_module("trimtab.dask")
    if name not in _MODULES:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"trimtab.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "dask"]
