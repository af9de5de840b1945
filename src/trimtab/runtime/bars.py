"""Progress bars on a terminal, for calls that run in pieces and take a while."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from trimtab.calls.call import Call
from trimtab.core.model import Task
from trimtab.units import printable

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

#: A call gets its bar this long after its first piece.
_DELAY_S = 1.0


class Bars:
    def __init__(self) -> None:
        self._display: Progress | None = None
        self._since: dict[Task, float] = {}
        self._bars: dict[Task, TaskID] = {}

    def draw(self, calls: dict[Task, Call]) -> None:
        now = time.monotonic()
        self._since = {task: self._since.get(task, now) for task in calls}
        for task, call in calls.items():
            if task not in self._bars and now - self._since[task] >= _DELAY_S:
                name = printable(call.definition.code.name)
                self._bars[task] = self._open().add_task(name, total=task.work.rows)
        if self._display is not None:
            for task in self._bars.keys() - calls.keys():
                self._display.remove_task(self._bars.pop(task))
            for task, bar in self._bars.items():
                self._display.update(bar, completed=task.track().rows_done)
            self._display.refresh()

    def close(self) -> None:
        if self._since:
            self._since, self._bars = {}, {}
        if self._display is not None:
            self._display.stop()
            self._display = None

    def _open(self) -> Progress:
        if self._display is None:
            from rich import progress
            from rich.console import Console

            self._display = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._display.start()
        return self._display
