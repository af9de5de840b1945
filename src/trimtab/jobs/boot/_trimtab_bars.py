"""Runs inside a job's Python processes: reports the progress that their bars show."""

from __future__ import annotations

import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

#: As in `reporting.py`, which this Python may not be able to import.
_VARIABLE, _SUFFIX, _LINE_BYTES = "TRIMTAB_PROGRESS", ".bar", 64
_EVERY_S = 0.05


class _Report:
    """The job's one file for bars. The process that has locked it writes, for one bar."""

    def __init__(self) -> None:
        self.owner: object = None
        self._fd = self._pid = -1
        self._due = 0.0

    def write(self, owner: object, done: float, total: float) -> None:
        now = time.monotonic()
        if self.owner is None and now >= self._due:
            self._due = now + _EVERY_S
            self._open(owner)
        elif now < self._due and done < total:
            return
        if self.owner == owner and self._pid == os.getpid():
            self._due = now + _EVERY_S
            os.lseek(self._fd, 0, os.SEEK_SET)
            os.write(self._fd, f"{done} {total}\n".rjust(_LINE_BYTES).encode())

    def close(self, owner: object) -> None:
        if self.owner == owner and self._pid == os.getpid():
            self.owner, self._due = None, 0.0
            try:
                os.ftruncate(self._fd, 0)
            finally:
                os.close(self._fd)

    def _open(self, owner: object) -> None:
        fd = os.open(os.environ[_VARIABLE] + _SUFFIX, os.O_WRONLY | os.O_CREAT, 0o600)
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(fd)
                return
        self.owner, self._fd, self._pid = owner, fd, os.getpid()


_report = _Report()
#: The ids of the open bars that count something, the outermost first, and whether each may report.
_open_bars: dict[int, bool] = {}
#: Where outermost bars have been made, with their totals.
_seen: set[tuple[object, ...]] = set()


def _opened(bar: Any, *_: Any, **__: Any) -> None:
    if bar.disable or bar.unit in ("B", "iB"):  # Downloads say nothing of the work.
        return
    frame: Any = sys._getframe(2)
    while frame.f_back and _package_of(frame) == "tqdm":
        frame = frame.f_back
    if _package_of(frame) in ("lightning", "pytorch_lightning"):
        return
    place = (frame.f_code, frame.f_lineno, bar.total)
    # One that comes again, as for each epoch, says nothing of the whole.
    _open_bars[id(bar)] = place not in _seen
    if len(_open_bars) == 1:
        _seen.add(place)


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _drawn(bar: Any, *_: Any, **__: Any) -> None:
    is_outermost = next(iter(_open_bars.items()), None) == (id(bar), True)
    # Not before it has moved: a resumed run jumps ahead first, which is no speed.
    if is_outermost and bar.total and bar.n > 0:
        _report.write(id(bar), float(bar.n), float(bar.total))


def _closed(bar: Any) -> None:
    _open_bars.pop(id(bar), None)
    _report.close(id(bar))


def _batch_ended(bar: Any, trainer: Any, *_: Any, **__: Any) -> None:
    """Lightning's bar starts anew for each epoch, and may not be tqdm's."""
    shares = [trainer.global_step / trainer.max_steps] if trainer.max_steps > 0 else []
    if (trainer.max_epochs or 0) > 0:
        batches = (trainer.fit_loop.epoch_loop.batch_idx + 1) / trainer.num_training_batches
        shares.append((trainer.current_epoch + batches) / trainer.max_epochs)
    if shares and not _open_bars:
        _report.write("fit", max(shares), 1)


def _after(owner: type, name: str, listener: Callable[..., None]) -> None:
    import functools

    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        try:  # noqa: SIM105 - contextlib is slow to import
            listener(*args, **kwargs)
        except Exception:
            pass  # A report is not worth a running job, whatever a subclass or a version does.
        return result

    setattr(owner, name, wrapper)


_TQDM = {"__init__": _opened, "refresh": _drawn, "close": _closed}
_LIGHTNING = {
    "on_train_batch_end": _batch_ended,
    "on_train_end": lambda *_, **__: _report.close("fit"),
}
#: By module and class, those that have yet to be imported.
_pending: dict[tuple[str, str], dict[str, Any]] = {("tqdm.std", "tqdm"): _TQDM}
for _package in ("lightning.pytorch", "pytorch_lightning"):
    _pending[f"{_package}.callbacks.progress.tqdm_progress", "TQDMProgressBar"] = _LIGHTNING
    _pending[f"{_package}.callbacks.progress.rich_progress", "RichProgressBar"] = _LIGHTNING


def watch_imported() -> None:
    """Call at each import. These packages import more after they have defined their bars."""
    for module, name in list(_pending):
        found = getattr(sys.modules.get(module), name, None)
        if found is not None:
            for method, listener in _pending.pop((module, name), {}).items():
                if hasattr(found, method):
                    _after(found, method, listener)
