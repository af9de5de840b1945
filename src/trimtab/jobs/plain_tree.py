"""Runs a command where there is no fork, as on Windows. A killed launcher leaves it running."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.jobs import tree
from trimtab.jobs.signals import Inbox
from trimtab.jobs.tree import Ending, Launch


class PlainTree:
    def __init__(self, cancel_file: Path, inbox: Inbox) -> None:
        self.root = os.getpid()
        self.signals: list[int] = []
        self._cancel_file, self._inbox = cancel_file, inbox
        self._is_ending = False
        #: Nobody adopts orphans here, so processes are remembered while they can be found.
        self._seen: set[psutil.Process] = set()

    def start(self, launch: Launch) -> None:
        self._process = subprocess.Popen(launch.command, env=launch.environment)
        if launch.cores:
            with suppress(psutil.Error):
                psutil.Process(self._process.pid).cpu_affinity(list(launch.cores))

    def wait(self, seconds: float) -> Ending | None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        for number in self._inbox.take():
            self.signals.append(number)
            if number != signal.SIGINT:  # The console has given Ctrl-C to the command already.
                self._process.terminate()
        has_ended = self._process.poll() is not None
        self._remaining()
        if not (has_ended or self._is_ending or self._cancel_file.exists()):
            return None
        count = tree.end(self._remaining, lambda: tree.LEFTOVER_S if has_ended else tree.CANCEL_S)
        return Ending(self._process.wait(), leftovers=count * has_ended)

    def end(self) -> None:
        self._is_ending = True

    def close(self) -> None:
        self._seen.clear()

    def _remaining(self) -> list[psutil.Process]:
        if self._process.poll() is None:
            self._seen.update(tree.descendants(self.root))
        self._seen = set(filter(tree.is_alive, self._seen))
        return list(self._seen)
