"""Which ranks on this node have the same cores or cards as this one.

No variable tells. A rank with eight cores may have them to itself, or share that socket with three
others. So this looks at the launcher's other descendants, as `ps` would.
"""

import functools
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeVar

import psutil

from trimtab.devices import nvml, system, visible
from trimtab.ranks.launchers import Rank, identify

T = TypeVar("T")

#: Where Slurm confines each task to its cards, all call theirs 0, 1 and so on. This has the
#: node's own numbers for them.
_SLURM_CARDS = "SLURM_STEP_GPUS"


class _Binding(NamedTuple):
    cores: frozenset[int]
    visible: str | None
    slurm_cards: str | None


class _Survey(NamedTuple):
    launcher: _Binding
    #: By local rank, one for each of its processes, since a wrapper may bind what it starts.
    others: dict[int, list[_Binding]]


def on_same_cores(rank: Rank) -> list[int]:
    """Local ranks in order, this one among them."""
    mine = frozenset(system.cores())
    return list(_alike(rank, mine, lambda other: mine if other.cores == mine else None))


def on_same_cards(rank: Rank) -> dict[int, list[str]]:
    """By local rank in order, this one among them: the UUIDs, as each lists them."""
    mine = _uuids(os.environ.get(visible.VARIABLE))

    def view(other: _Binding) -> list[str] | None:
        theirs = _uuids(other.visible)
        is_same = set(theirs) == set(mine) and other.slurm_cards == os.environ.get(_SLURM_CARDS)
        return theirs if is_same else None

    return _alike(rank, mine, view) if mine else {rank.local: []}


def _alike(rank: Rank, mine: T, view: Callable[[_Binding], T | None]) -> dict[int, T]:
    survey = _survey(rank)
    seen = {
        local: next(filter(None, map(view, bindings)), None)
        for local, bindings in survey.others.items()
    }
    # A rank that has ended, or cannot be seen, counts unless there is a sign of binding.
    is_unbound = all(seen.values()) if seen else view(survey.launcher) is not None
    seen[rank.local] = mine
    views = (seen.get(local, mine if is_unbound else None) for local in range(rank.local_count))
    return {local: found for local, found in enumerate(views) if found is not None}


@functools.cache  # So that a share stays the same when other ranks end.
def _survey(rank: Rank) -> _Survey:
    launcher = _Binding(frozenset(range(psutil.cpu_count() or 1)), None, None)
    others: dict[int, list[_Binding]] = {}
    with suppress(psutil.Error, OSError):
        ancestors = psutil.Process().parents() if rank.local_count > 1 else []
        parent = next((p for p in ancestors if identify(_environment(p)) != rank), None)
        if parent is not None:
            launcher = _binding(parent, _environment(parent))
            for process in parent.children(recursive=True):
                other = identify(environment := _environment(process))
                if other and other.launcher == rank.launcher and other.local != rank.local:
                    with suppress(psutil.Error, OSError):
                        binding = _binding(process, environment)
                        others.setdefault(other.local, []).append(binding)
    return _Survey(launcher, others)


def _binding(process: psutil.Process, environment: Mapping[str, str]) -> _Binding:
    cores = frozenset(system.cores(process.pid))
    return _Binding(cores, environment.get(visible.VARIABLE), environment.get(_SLURM_CARDS))


def _environment(process: psutil.Process) -> Mapping[str, str]:
    """As it was when the process started. Slurm's daemon is root's, and does not show its own."""
    with suppress(psutil.Error, OSError):
        return process.environ()
    return {}


def _uuids(setting: str | None) -> list[str]:
    return [card.uuid for card in visible.parse(setting, nvml.cards().values()).cards]
