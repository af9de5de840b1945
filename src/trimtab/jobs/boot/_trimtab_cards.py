"""Runs inside a job's Python processes: keeps `CUDA_VISIBLE_DEVICES` within the job's cards."""

from __future__ import annotations

import os

#: The job's cards, as UUIDs with commas. It is unset if the job may use any.
CARDS_VARIABLE = "TRIMTAB_CARDS"
#: In the job's folder: what the program has asked for. The launcher warns, once for them all.
OVERRIDE_FILE = "gpu-override"
_VISIBLE = "CUDA_VISIBLE_DEVICES"


def within(setting: str, cards: list[str]) -> tuple[str, str]:
    """A setting as the program gets to read it, and as CUDA does.

    Numbers count among the job's cards, as they would in a container.
    """
    items = [item.strip() for item in setting.split(",")]
    if items[0] in ("", "-1", "NoDevFiles"):
        return setting, setting
    names = {str(index): card for index, card in enumerate(cards)}
    numbers = ",".join(names)
    for item in items:
        names.update((item, card) for card in cards if item[:4] == "GPU-" and card.startswith(item))
    if all(item in names for item in items):
        return setting, ",".join(names[item] for item in items)
    return numbers, ",".join(cards)


def install(folder: str) -> None:
    given = os.environ.get(CARDS_VARIABLE)
    if given is None:
        return
    cards = given.split(",") if given else []

    class Environ(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            if name != _VISIBLE or not isinstance(value, str):
                super().__setitem__(name, value)
                return
            shown, real = within(value, cards)
            super().__setitem__(name, shown)
            os.putenv(name, real)
            if real != value:
                _note(os.path.join(folder, OVERRIDE_FILE), value)

    Environ.__name__ = Environ.__qualname__ = type(os.environ).__name__
    os.environ.__class__ = Environ
    os.environ[_VISIBLE] = os.environ.get(_VISIBLE, given)  # A shell script may have changed it.


def _note(path: str, setting: str) -> None:
    from contextlib import suppress

    with suppress(OSError), open(path, "xb") as file:
        file.write(os.fsencode(setting))
