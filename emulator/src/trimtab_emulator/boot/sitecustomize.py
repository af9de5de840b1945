"""Installs the import hook, then runs the `sitecustomize` that this one hides, if there is one.

The launcher puts this folder on PYTHONPATH, to reach Pythons in which the emulator is not
installed. `trimtab_emulator.pth` reaches those that ignore or replace PYTHONPATH.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, folders: list[str]) -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _later_folders() -> list[str]:
    # An earlier `sitecustomize` has run already, and may be what is running this one.
    folders = [os.path.abspath(entry) for entry in sys.path]
    start = folders.index(_HERE) if _HERE in folders else 0
    return [folder for folder in folders[start:] if folder != _HERE]


if sys.version_info >= (3, 11):  # noqa: UP036 - a command may start any Python
    if "trimtab_emulator" not in sys.modules:
        _load("trimtab_emulator", [os.path.dirname(os.path.dirname(_HERE))])
    importlib.import_module("trimtab_emulator.hook").install()
_load("sitecustomize", _later_folders())
