"""Runs inside a job's Python processes: loads the pager, or says why this Python cannot have it."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: Set if the job is paged.
PAGE_VARIABLE = "TRIMTAB_PAGE"
#: The launcher's folders that hold trimtab and psutil, for a Python that lacks them.
PACKAGES_VARIABLE = "TRIMTAB_PACKAGES"
#: In the job's folder: why a process runs unpaged. The launcher says it, once for them all.
UNPAGED_FILE = "gpu-unpaged"
PAGER = "trimtab.pager"

_reporter: Any = None
_is_started = False


def obstacle() -> str:
    """Why this process, which has imported torch, cannot be paged. Empty if it can."""
    version = str(sys.modules["torch"].__version__)
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())
    if not sys.platform.startswith("linux"):
        return "paging needs Linux"
    if sys.version_info < (3, 11):  # noqa: UP036 - a job may start any Python
        return f"paging needs Python 3.11 or later, and its Python is {sys.version.split()[0]}"
    if release < (2, 11):
        return f"paging needs torch 2.11 or later, and its torch is {version}"
    return ""


def start(folder: str) -> Any:
    """Page this process if the job is paged, and return the pager. Call it once the cap is set."""
    global _is_started
    if not os.environ.get(PAGE_VARIABLE):
        return None
    why = obstacle()
    if not why:
        try:
            _load_pager().start(__name__, host_room=_reporter.host_room, report=_reporter.report)
            _is_started = True
            return sys.modules[PAGER]
        except Exception as error:  # The program may well fit, so it goes on.
            why = str(error) or type(error).__name__
    path = os.path.join(folder, UNPAGED_FILE)
    try:
        with open(draft := f"{path}-{os.getpid()}", "w", encoding="utf-8") as file:
            file.write(why)
        os.replace(draft, path)
    except OSError:
        print(f"trimtab: running unpaged: {why}", file=sys.stderr)
    return None


def watched_spec(path: Any, folder: str, contexts: dict[int, int]) -> Any:
    """The pager's, made to report to the job as soon as it is loaded, whoever imports it."""
    from importlib.machinery import PathFinder

    spec: Any = PathFinder.find_spec(PAGER, path)
    if spec is None or spec.loader is None:
        return None
    execute: Callable[[Any], None] = spec.loader.exec_module

    def exec_module(module: Any) -> None:
        global _reporter
        execute(module)
        if module.__name__ == PAGER:  # A zip file's modules share one loader.
            from importlib import import_module

            _reporter = import_module("trimtab.jobs.reporter").Reporter(folder, contexts)
            module.watch(host_room=_reporter.host_room, report=_reporter.report)
            _finish_at_exit()

    spec.loader.exec_module = exec_module
    return spec


def finish() -> bool:
    """Report the last figures. True if the pager may have recovered from failed allocations."""
    if _reporter is None:
        return False
    _reporter.report(sys.modules[PAGER].figures())
    return _is_started or bool(_reporter.has_paged)


def _finish_at_exit() -> None:
    import atexit

    atexit.register(finish)
    # A process that multiprocessing has forked runs these, and no `atexit` handlers.
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.Finalize(None, finish, exitpriority=0)


def _load_pager() -> Any:
    from importlib import import_module
    from importlib.machinery import PathFinder
    from importlib.util import find_spec, module_from_spec

    # Not by `sys.path`, which would let in all the launcher's packages, its torch among them.
    folders = os.environ.get(PACKAGES_VARIABLE, "").split(os.pathsep)
    for name in ("psutil", "trimtab"):
        found = None if name in sys.modules else find_spec(name)
        # A clone of trimtab in the current folder passes for a package, but has no file.
        if name not in sys.modules and (found is None or found.origin is None):
            spec = PathFinder.find_spec(name, folders)
            if spec is not None and spec.loader is not None:
                module = sys.modules[name] = module_from_spec(spec)
                try:
                    spec.loader.exec_module(module)
                except BaseException:
                    del sys.modules[name]
                    raise
    if PAGER not in sys.modules and find_spec(PAGER) is None:
        where = os.path.dirname(sys.modules["trimtab"].__file__ or "")
        raise ImportError(f"the trimtab in {where!r} is too old to page; upgrade or remove it")
    return import_module(PAGER)
