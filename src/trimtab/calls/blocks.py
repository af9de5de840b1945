"""The rows of a call whose pieces cannot work on views: a stencil, or a call on a file.

A piece updates a copy, its *block*, and hands back its own rows. Those are held until no unfinished
piece reads the old ones, and until they fill the file's chunks. So any piece can run at any time,
or again, and finds its window as it was before the call.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Any

from trimtab.backends import registry
from trimtab.backends.base import Home
from trimtab.calls.definition import Role
from trimtab.core.model import HOST
from trimtab.errors import DoesNotFit, TrimtabError
from trimtab.logs import log
from trimtab.values import arrays, files, halos, split, tree
from trimtab.values.files import FileArray, FileError
from trimtab.values.halos import Halo
from trimtab.values.ranges import Ranges
from trimtab.values.reading import Reader

#: An attribute of a call's error, if no device had room for it and its arrays are as they were.
REFUSED = "_trimtab_refused"


class _Target:
    """An array that the call updates."""

    def __init__(self, name: str, array: Any, axis: int) -> None:
        self.name, self.array, self.axis = name, array, axis % array.ndim
        #: New rows that wait to be written, by the first and the end.
        self.held: dict[tuple[int, int], Any] = {}
        #: The rows whose writing has begun, and those where it has ended.
        self.begun, self.written = Ranges(), Ranges()

    def take_held(self, start: int, stop: int) -> list[tuple[slice, Any]]:
        """Those rows, which it must hold, as they are to be written."""
        self.begun.add(start, stop)
        parts = []
        for (a, b), block in sorted(self.held.items()):
            if (first := max(a, start)) < (end := min(b, stop)):
                part = split.cut(block, self.axis, slice(first - a, end - a))
                parts.append((slice(first, end), part))
        self.held = {rows: b for rows, b in self.held.items() if not self.begun.covers(*rows)}
        return parts

    def state(self, rows: int) -> str:
        unsure = Ranges()
        for each in self.begun:
            for gap in self.written.gaps(*each):
                unsure.add(*gap)
        text = f"No row of `{self.name}` was written"
        if self.written:
            text = f"Rows {self.written} of `{self.name}` were written"
        if unsure:
            text += f"{',' if self.written else ' in full,'} and {unsure} may be partly written"
        is_mixed = self.begun and not self.begun.covers(0, rows)
        return f"{text}; the others are as they were." if is_mixed else f"{text}."


class Blocks:
    #: A run of all the rows on the CPU gets the files themselves, and no blocks.
    is_direct = False

    def __init__(self, name: str, halo: Halo, roles: Sequence[Role], values: Sequence[Any]) -> None:
        """`values` have the caller's objects in place of handles."""
        self.halo, self._name, self._roles = halo, name, roles
        cut = [(r, v) for r, v in zip(roles, values, strict=True) if r.axis is not None]
        #: Even a run of all the rows works on blocks.
        self.always = halo.periodic or any(isinstance(value, FileArray) for _, value in cut)
        self._readers = {
            (id(value), axis): Reader(value, axis)
            for role, value in cut
            if isinstance(value, FileArray) and value.memory is None
            for axis in [(role.axis or 0) % value.ndim]
        }
        self._targets = {
            id(value): _Target(role.name, value, role.axis or 0)
            for role, value in cut
            if role.updates and _has_rows(value)
        }
        #: The places among the arguments of the arrays that it updates, each once.
        self.updated = [list(map(id, values)).index(key) for key in self._targets]
        self._mapped = [(v, r.axis or 0) for r, v in cut if _has_rows(v) and _is_mapped(v)]
        self._finished = Ranges()
        self._lock = threading.Lock()
        self._is_used = self._has_given_up = False

    def give_up(self) -> bool:
        """Stop writing pieces, so that the call can start again whole. False if it is too late."""
        with self._lock:
            self._has_given_up |= not any(target.begun for target in self._targets.values())
            return self._has_given_up

    def originals(self, values: Sequence[Any]) -> list[Any]:
        """The arguments of a run that works in place, after which any row may have changed."""
        self._is_used = True
        for target in self._targets.values():
            target.begun.add(0, self.halo.rows)
        found = {id(v): v.for_body(v.node) for v in values if isinstance(v, FileArray)}
        return [found.get(id(value), value) for value in values]

    def flush(self) -> None:
        """After such a run."""
        for target in self._targets.values():
            if isinstance(file := target.array, FileArray):
                try:
                    file.flush()
                except Exception as error:
                    rows = slice(0, self.halo.rows)
                    raise self._error("write", rows, target.name, file, error) from error
            target.written.add(0, self.halo.rows)

    def take(self, values: Sequence[Any], own: slice, *, uploaded: Sequence[str] = ()) -> list[Any]:
        """A piece's arguments. Arrays of the `uploaded` kinds are about to be copied anyway."""
        self._is_used = True
        if own.stop - own.start == self.halo.rows:  # It may be starting again, whole.
            self._finished = Ranges()
            for target in self._targets.values():
                target.held = {}
        segments = self.halo.segments(own)
        views: list[dict[tuple[int, int], Any]] = [{} for _ in segments]
        known: dict[int, Any] = {}
        blocks: dict[tuple[int, int], Any] = {}

        def take(value: Any, role: Role) -> Any:
            if (axis := role.axis) is None or value is None:
                return value
            if _has_rows(value):
                if (key := (id(value), axis % value.ndim)) not in blocks:
                    is_written = id(value) in self._targets
                    blocks[key] = self._block(value, key[1], own, role, is_written, uploaded)
                return blocks[key]
            if segments == [own] == [slice(0, self.halo.rows)] and not _is_container(value):
                return value  # A column's rows may be a copy.
            if len(segments) == 1:
                return split.cut(value, axis, segments[0], blocks)
            parts = [split.cut(value, axis, *pair) for pair in zip(segments, views, strict=True)]
            return halos.wrap(_on_host(parts), axis, known)

        # Bare arrays first, so that a container which holds one again gets the same block.
        pairs = list(zip(values, self._roles, strict=True))
        for value, role in pairs:
            if role.axis is not None and _has_rows(value):
                block = take(value, role)
                for each in views:
                    each[id(value), role.axis % value.ndim] = known[id(block)] = block
        return [take(value, role) for value, role in pairs]

    def own_rows(self, blocks: Sequence[Any], own: slice) -> list[Any]:
        """On the host, from the blocks at `updated` as a body has left them, wherever they are."""
        window, found = self.halo.window(own), []
        for target, block in zip(self._targets.values(), blocks, strict=True):
            shape = list(target.array.shape)
            shape[target.axis] = window.stop - window.start
            if list(block.shape) != shape:
                raise TrimtabError(
                    f"{self._name}() changed the shape of a piece of `{target.name}` from"
                    f" {tuple(shape)} to {tuple(block.shape)}; return the new array instead"
                )
            rows = split.cut(block, target.axis, self.halo.inner(own))
            found += _on_host([rows], numpy=tree.kind_of(target.array) is tree.ARRAY)
        return found

    def finish(self, own: slice, rows: Sequence[Any]) -> None:
        """Take a piece's `own_rows`, and write all that may be written now."""
        writes = []
        with self._lock:
            if self._has_given_up and own.stop - own.start < self.halo.rows:
                return
            self._finished.add(own.start, own.stop)
            unneeded = self.halo.unneeded(self._finished)
            for target, block in zip(self._targets.values(), rows, strict=True):
                target.held[own.start, own.stop] = block
                reader = self._readers.get((id(target.array), target.axis))
                for start, stop in unneeded:
                    step = 1 if reader is None else reader.step
                    aligned = start + -start % step, stop - stop % step * (stop < self.halo.rows)
                    for gap in target.begun.gaps(*aligned):
                        writes.append((target, reader, target.take_held(*gap)))
        for reader in self._readers.values():
            for start, stop in unneeded:
                reader.release(start, stop)
        for target, reader, parts in writes:
            self._write(target, reader, parts)
        for segment in self.halo.segments(own) if self._mapped else ():
            split.forget_pages([_view(value, axis, segment) for value, axis in self._mapped])

    def close(self, error: BaseException | None) -> None:
        """The call has ended. Its error is told which rows have changed."""
        for reader in self._readers.values():
            reader.close()
        # One that has been raised comes from a run, which may have written in place.
        is_refusal = isinstance(error, DoesNotFit) and error.__traceback__ is None
        if is_refusal and not any(target.begun for target in self._targets.values()):
            vars(error)[REFUSED] = True
        ran_in_place = self._has_given_up and not self.always
        if error is not None and self._is_used and self._targets and not ran_in_place:
            state = " ".join(target.state(self.halo.rows) for target in self._targets.values())
            if isinstance(error, FileError):
                error.args = (f"{error} {state}",)
            elif not isinstance(error, CancelledError):
                error.add_note(state)
            elif any(target.begun for target in self._targets.values()):
                # After Ctrl-C the program has another exception, and has had it already.
                log.warning("%s() was cancelled. %s", self._name, state)
        for target in self._targets.values():
            target.held = {}

    def _block(
        self,
        array: Any,
        axis: int,
        own: slice,
        role: Role,
        is_written: bool,
        uploaded: Sequence[str],
    ) -> Any:
        segments, reader = self.halo.segments(own), self._readers.get((id(array), axis))
        if reader is None:
            parts = [_view(array, axis, segment) for segment in segments]
        else:
            try:
                if segments == [slice(0, self.halo.rows)] and own == segments[0]:
                    return array.read(axis, own)
                parts = [part for segment in segments for part in reader.read(segment)]
            except MemoryError:
                raise
            except Exception as error:
                raise self._error("read", own, role.name, array, error) from error
        first = parts[0]
        if len(parts) == 1 and not is_written:
            return first
        if arrays.of(first).info(first).device != HOST:
            parts = _on_host(parts)
        elif len(parts) == 1 and tree.kind_of(first) in uploaded:
            return first
        return halos.concatenate(parts, axis)

    def _write(
        self, target: _Target, reader: Reader | None, parts: list[tuple[slice, Any]]
    ) -> None:
        array, axis = target.array, target.axis
        rows = slice(parts[0][0].start, parts[-1][0].stop)
        if reader is not None:
            blocks = [block for _, block in parts]
            block = blocks[0] if len(blocks) == 1 else halos.concatenate(blocks, axis)
            try:
                with reader.turn:
                    array.write(axis, rows, block)
            except Exception as error:
                raise self._error("write", rows, target.name, array, error) from error
        elif tree.kind_of(array) is tree.TENSOR:
            registry.gpu().copy_all([(_view(array, axis, each), block) for each, block in parts])
        else:
            for each, block in parts:
                _memory(array)[files.index(axis, each)] = block  # A view may not share a mask.
            if _is_mapped(array):
                split.forget_pages([_view(array, axis, rows)])
        with self._lock:
            target.written.add(rows.start, rows.stop)

    def _error(self, verb: str, rows: slice, name: str, file: Any, cause: Exception) -> FileError:
        return FileError(
            f"{self._name}() could not {verb} rows {rows.start}:{rows.stop} of `{name}`:"
            f" {files.why_failed(file.node, cause)}."
        )


def _has_rows(value: Any) -> bool:
    return arrays.is_array(tree.kind_of(value)) and bool(value.ndim)


def _is_container(value: Any) -> bool:
    return tree.kind_of(value) in tree.CONTAINERS


def _memory(array: Any) -> Any:
    return array.memory if isinstance(array, FileArray) else array


def _is_mapped(array: Any) -> bool:
    return bool(split.mapped(_memory(array)))


def _view(array: Any, axis: int, rows: slice) -> Any:
    return split.cut(_memory(array), axis, rows)


def _on_host(values: list[Any], *, numpy: bool = False) -> list[Any]:
    """With copies of the tensors that are on a card."""

    def fetched(leaf: Any, kind: str) -> Any:
        if kind is not tree.TENSOR or arrays.of(leaf).info(leaf).device == HOST:
            return leaf
        return registry.gpu().fetch(leaf, Home(HOST, numpy), "wait", alias=False, known={})

    return tree.substitute(values, fetched)  # type: ignore[no-any-return]
