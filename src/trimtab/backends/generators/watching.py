"""Installs each library's hooks, as soon as the program has imported it."""

import functools
import importlib
import importlib.util
import os
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from trimtab.backends.generators import scopes
from trimtab.backends.generators.base import SOURCES, warn_unhooked

_HOOKS = {
    "random": "trimtab.backends.generators.python",
    "numpy.random": "trimtab.backends.generators.numpy",
    "torch": "trimtab.backends.torch.generators",
}

_lock = threading.RLock()
#: The libraries that have had their turn.
_tried: set[str] = set()


def start() -> None:
    """Call before any body runs. It lasts as long as the process."""
    with _lock:
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)
        _follow_threads()
    for library in _HOOKS:
        if library not in _tried and sys.modules.get(library) is not None:
            importlib.import_module(library)  # Waits if another thread is importing it.
            _install(library)


def check() -> None:
    """Call now and then, once tasks have run."""
    for source in list(SOURCES):
        source.check()


def _install(library: str) -> None:
    with _lock:
        if library in _tried:
            return
        try:
            importlib.import_module(_HOOKS[library]).install()
        except Exception as error:
            warn_unhooked(library, str(error))
        _tried.add(library)


class _Finder(threading.local):
    """Finds no module itself. It has a library's loader install the hooks before it returns."""

    _is_asking = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS or name in _tried or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _install(module.__spec__.name)


_FINDER = _Finder()


@functools.cache
def _follow_threads() -> None:
    """A thread that a body starts has that body's streams."""
    plain = threading.Thread.start

    @functools.wraps(plain)
    def start(self: threading.Thread) -> None:
        if not self.name.startswith("trimtab-") and (scope := scopes.opened()) is not None:
            scopes.STARTED[self] = scope
        plain(self)

    threading.Thread.start = start  # type: ignore[method-assign]


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    scopes.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
