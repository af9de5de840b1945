"""One run of a resumable loop: when it saves, how it ends, and how it nests in another."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator, MutableMapping
from pathlib import Path
from typing import Any, Generic, TypeVar

from trimtab import reporting
from trimtab.checkpoints import compare, items, resuming, rng, scope, signals
from trimtab.checkpoints.capture import Snapshot
from trimtab.checkpoints.draws import Draws
from trimtab.checkpoints.file import Checkpoint
from trimtab.checkpoints.folder import Folder
from trimtab.checkpoints.restore import Restorer
from trimtab.checkpoints.signals import GUARD
from trimtab.checkpoints.start import Start
from trimtab.checkpoints.watch import Watch
from trimtab.checkpoints.writer import Writer
from trimtab.errors import UsageError
from trimtab.logs import log

T = TypeVar("T")


#: The process's loops, oldest first. The first speaks for the job's progress.
_open: list["Loop[Any]"] = []


def is_running() -> bool:
    return bool(_open)


class Loop(Generic[T]):
    def __init__(
        self, iterable: Iterable[T], path: Path, every: float, state: MutableMapping[Any, Any]
    ) -> None:
        self._iterable, self._every, self._state = iterable, every, state
        self._length = items.length(iterable)
        self._folder = Folder(path)
        self._writer = Writer(self._folder)
        self._thread = threading.current_thread()
        #: The items whose iterations have ended, and how many had at the latest save.
        self._position = self._saved = 0
        self._finished = self._guarded = self._forked = False
        self._due = 0.0
        #: What it has said that it cannot save.
        self._warned: set[str] = set()
        #: The state as an outermost loop first began, until there is a checkpoint on the disk.
        self._first: Checkpoint | None = None
        #: See `signals.Stoppable`.
        self.at_rest, self.hurried, self.ending = True, False, False
        self._outer = next((o for o in reversed(_open) if o._thread is self._thread), None)
        #: How many loops this iteration has held, for each folder.
        self._inner: Counter[Path] = Counter()
        #: For each enclosing loop, its position and which use of this folder in it this is.
        self._within: list[list[int]] = []
        #: Tells the inner loops' checkpoints from those that an earlier outer loop left behind.
        self._run: str | None = self._outer._run if self._outer else os.urandom(8).hex()
        if (outer := self._outer) is not None:
            self._warned = outer._warned
            self._within = [*outer._within, [outer._position, outer._inner[path]]]
            outer._inner[path] += 1

    def run(self) -> Iterator[T]:
        abandoned = False
        try:
            _open.append(self)
            self._guarded = GUARD.enter(self)
            iterator = self._begin()
            rests = items.comes_from_workers(self._iterable)
            self._due = time.monotonic() + self._every
            self.at_rest = False
            for item in iterator:
                self.at_rest = False
                yield item
                if self._forked:
                    yield from iterator
                    return
                self._advance()
                # The signal that stops the loop may kill the workers, and then no item comes.
                self.at_rest = rests
                if self._guarded and GUARD.held:
                    self.stop()
            self.at_rest = False
            self._finish()
        except GeneratorExit:
            # A `break` or an exception, in the middle of an iteration, so nothing is saved.
            abandoned = True
            if not self._forked:
                self._tell_outer_loops()
            raise
        finally:
            if not self._forked:
                self._close(abandoned)

    def stop(self) -> None:
        """Save, and then let the signal through."""
        self.ending = True
        self._writer.wait()
        if self._position != self._saved or self._writer.failed:
            self._save()
        self._flush()
        self.ending = False
        GUARD.release()

    def _begin(self) -> Iterator[T]:
        # This also finds out now whether the state can be saved.
        now = Snapshot(self._state)
        self._start = Start(now)
        self._watch = Watch(self._iterable, now, scope.variables())
        for outer in self._enclosing():
            outer._watch.adopt(self._watch)
        draws = Draws(resuming.generators_of(now, self._watch))
        self._reader = items.Reader(self._iterable, draws)
        source = items.source(self._iterable)
        self._sample = None if now.holds(source) else items.sample(source)
        saved = self._load()
        if saved is None:
            self._outline = compare.outline(now.state)
            self._origin = resuming.randomness(now, self._watch)
            self._watch.release()
            self._folder.tidy()
            self._report()
            iterator, _ = self._reader.after(0)
            if self._outer is None:
                self._first = self._capture()
                if now.has_files:  # Or a run that is killed early would leave no way back.
                    self._anchor()
            return iterator
        path, header = self._folder.path, saved.header
        resuming.check(saved, now, self._length, self._sample, path)
        self._report(header["position"])  # Before skipping, which may take a while.
        iterator = resuming.resume(saved, now, self._watch, self._reader, self._state, path)
        self._watch.release()
        self._warned.update(header.get("unsaved", ()))
        self._outline, self._run = header["outline"], header.get("run")
        self._origin = Restorer(saved.data).value(header["origin"])
        self._finished = header["finished"]
        self.at_rest = False
        self._position = self._saved = header["position"]
        self._folder.tidy()
        if self._finished and self._outer is None:
            log.warning(
                "the loop in %s has already finished, so its final state is restored and no"
                " iteration runs; delete the folder to start again",
                path,
            )
        else:
            log.info("resuming from %s after %d items", path, self._position)
        return iterator

    def _load(self) -> Checkpoint | None:
        saved = self._folder.load()
        if saved is None:
            return None
        ours, theirs = len(self._within), len(saved.header["within"])
        if ours != theirs:
            difference = f"the loop is inside {ours} resumable loops, but was inside {theirs}"
            raise resuming.refusal(self._folder.path, [difference])
        if self._outer is None:
            return saved
        if (saved.header.get("run"), saved.header["within"]) == (self._run, self._within):
            if not resuming.has_other_items(saved, self._sample):
                return saved
            log.warning(
                "the inner loop in %s has other items, or another order, so it starts again",
                self._folder.path,
            )
        # The outer loop's own checkpoint replaces it.
        del saved
        if self._outer._flush():
            self._folder.tidy()
            self._folder.clear()
        return None

    def _advance(self) -> None:
        if self._outer is not None and self._outer._position != self._within[-1][0]:
            raise UsageError(
                f"the loops in {self._outer._folder.path} and {self._folder.path} advance side by"
                " side, so they could not resume in step; put zip() inside one tt.resumable"
            )
        self._position += 1
        self._report()
        # An inner loop's checkpoint is of use only if this one resumes at the same iteration.
        must_save = bool(self._inner) or self.hurried or not self._every
        if must_save or (time.monotonic() >= self._due and not self._writer.busy):
            self._inner.clear()
            self.hurried = False
            self._save()

    def _enclosing(self) -> Iterator["Loop[Any]"]:
        if self._outer is not None:
            yield self._outer
            yield from self._outer._enclosing()

    def _tell_outer_loops(self) -> None:
        for outer in self._enclosing():
            outer._watch.learn(self._watch)

    def _finish(self) -> None:
        self._tell_outer_loops()
        # A short inner loop is not worth a save of its own, since the outer one is about to save.
        if not self._finished and (self._outer is None or self._saved):
            self._finished, self.ending = True, self._outer is None
            self._save()
        if _open[0] is self:
            reporting.report("loop", self._position, self._position)

    def _save(self) -> None:
        self._first = None
        if self._outer is not None:
            self._outer._anchor()
        self._writer.start(self._capture())
        self._saved = self._position
        self._due = time.monotonic() + self._every

    def _anchor(self) -> None:
        """An inner loop's checkpoint fits only a run that begins with the same random values."""
        if self._outer is not None:
            self._outer._anchor()
        elif self._first is not None:
            first, self._first = self._first, None
            self._writer.start(first)
            self._writer.wait()

    def _capture(self) -> Checkpoint:
        self._writer.wait()
        snapshot = Snapshot(self._state, self._start)
        is_replaying = not (self._finished or items.is_indexed(self._iterable))
        replayed = {key for outer in self._enclosing() for key in outer._watch.graph}
        changes, unsaved = self._watch.changes(snapshot, replayed, is_replaying=is_replaying)
        draws = self._reader.draws
        if is_replaying and draws.overflowed:
            unsaved.append("the random numbers that the iterable draws between those of the body")
        self._warn(unsaved)
        header = {
            "position": self._position,
            "length": self._length,
            "sample": self._sample,
            "finished": self._finished,
            "run": self._run,
            "within": self._within,
            "outline": self._outline,
            "state": snapshot.state,
            "origin": snapshot.add(self._origin),
            "random": snapshot.add(rng.get(snapshot.gpu)),
            "changes": changes,
            "unsaved": unsaved,
            "draws": snapshot.add(draws.notes() if is_replaying else None),
            "first": self._reader.first,
            "memory": snapshot.blocks(),
        }
        return Checkpoint(header, snapshot.fill(self._writer.buffer(snapshot.nbytes)))

    def _warn(self, unsaved: list[str]) -> None:
        if new := [name for name in dict.fromkeys(unsaved) if name not in self._warned]:
            self._warned.update(new)
            log.warning(
                "the checkpoint in %s cannot hold %s, which changed in the loop, so a resumed run"
                " may differ; keep such state in plain values or arrays, or save it through a"
                " (get, set) pair",
                self._folder.path,
                resuming.listing(new),
            )

    def _flush(self) -> bool:
        """Wait for this loop's writes and those of the loops around it. True if all succeeded."""
        self._writer.wait()
        return (self._outer is None or self._outer._flush()) and not self._writer.failed

    def _report(self, position: int | None = None) -> None:
        if _open[0] is self:
            reporting.report("loop", position or self._position, self._length)

    def _close(self, abandoned: bool) -> None:
        if sys.is_finalizing():
            return  # The writer's thread is frozen, and the lock goes with the process.
        self.at_rest = False
        try:
            if not self.hurried:
                self._writer.wait()
        except KeyboardInterrupt:
            if not abandoned:
                raise
            signals.send_soon(signal.SIGINT)
        finally:
            self._writer.close()
            _open.remove(self)
            if self._guarded:
                GUARD.leave(self, can_raise=not abandoned)


def _after_fork() -> None:
    """The loops stay with the parent. A child neither saves nor holds back signals."""
    while _open:
        _open.pop()._forked = True
    GUARD.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
