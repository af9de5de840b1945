"""One run's use of `Blocks`: from taking its window to handing back its own rows."""

import time
from collections.abc import Sequence
from typing import Any

from trimtab.backends.base import NotSplittable
from trimtab.calls.blocks import Blocks
from trimtab.calls.call import Call
from trimtab.core.model import HOST, Run
from trimtab.errors import UsageError
from trimtab.values import files, halos, split, tree
from trimtab.values.files import FileArray


class Visit:
    def __init__(self, call: Call, run: Run, blocks: Blocks, own: slice | None) -> None:
        self._call, self._blocks, self._on_gpu = call, blocks, run.device != HOST
        self._variant = self._on_gpu and call.definition.code.cuda is not None
        self._own = own or slice(0, blocks.halo.rows)
        window = blocks.halo.window(self._own)
        #: How many the body gets.
        self.rows = window.stop - window.start
        #: By their places among the arguments: its files, and the arrays that the body updates.
        self._files: dict[int, FileArray] = {}
        self._updated: dict[int, Any] = {}
        #: The files' pieces that the body may write to, each with its metadata before that.
        self._writable: dict[int, tuple[Any, str]] = {}
        self._moving = self._began = self._ended = 0.0

    def take(self, values: list[Any]) -> list[Any]:
        start = time.perf_counter()
        self._files = {i: value for i, value in enumerate(values) if isinstance(value, FileArray)}
        uploaded = (tree.TENSOR, tree.ARRAY)[: self._on_gpu + self._variant]
        values = self._blocks.take(values, self._own, uploaded=uploaded)
        self._moving = time.perf_counter() - start
        return values

    def for_body(self, values: list[Any]) -> list[Any]:
        """A variant gets a file's rows as a tensor, and the function as what it was passed."""
        self._updated = {place: values[place] for place in self._blocks.updated}
        pieces: dict[int, Any] = {}
        values = list(values)
        for place, file in () if self._variant else self._files.items():
            if id(block := values[place]) not in pieces:
                pieces[id(block)] = self._piece(place, file, block)
            values[place] = pieces[id(block)]
        self._began = time.perf_counter()
        return values

    def after_body(self, result: Any, axis: int) -> Any:
        """Returns the result's own rows."""
        name, has_variant = self._call.definition.code.name, self._call.definition.code.cuda
        for place, (piece, before) in self._writable.items():
            file, parameter = self._files[place], self._call.arguments[place].role.name
            if file.metadata(piece) != before:
                if not self._blocks.halo.width and self.give_up():
                    raise NotSplittable(f"it changes more of `{parameter}` than its elements")
                raise UsageError(
                    f"{name}() changes more of `{parameter}` than its elements, and has only a copy"
                    " of its shape, attributes and labels; change those outside the task"
                )
            elements = file.elements(piece)
            if has_variant and files.has_lost_update(piece, self._updated[place]):
                raise UsageError(
                    f"{name}() changes only a slice of `{parameter}`. In its variant that is a"
                    f" view, but of a file it is a copy; assign to {parameter}[...] instead"
                )
            self._updated[place] = elements
        self._writable = {}
        halo = self._blocks.halo
        return halos.trim(result, axis, halo, self._own) if halo.width else result

    def after_error(self, error: BaseException) -> None:
        """A call that was cut only to spare the host need not fail for that."""
        halo, is_spared = self._blocks.halo, self._call.task.work.most_rows
        is_optional = is_spared and self._files and not (halo.width or self._variant)
        if is_optional and split.is_mismatch(error, halo.rows) and self.give_up():
            raise NotSplittable("an argument that is not in split= has its rows too") from error

    def give_up(self) -> bool:
        """True if the call can start again whole, and then get no copies of its arguments."""
        halo = self._blocks.halo
        is_again = self._call.layout.unsplittable and self._own == slice(0, halo.rows)
        return not (is_again or halo.periodic) and self._blocks.give_up()

    def updated(self) -> Sequence[Any]:
        return list(self._updated.values())

    def fetch(self) -> list[Any]:
        """Once the kernels have ended. If this fails, the run has had no effect."""
        self._ended = time.perf_counter()
        return self._blocks.own_rows(self.updated(), self._own)

    def finish(self, rows: list[Any]) -> None:
        self._updated = {}
        self._blocks.finish(self._own, rows)
        if (meter := self._call.definition.meter) is not None:
            moving = self._moving + time.perf_counter() - self._ended
            meter(self._on_gpu, self.rows, moving, self._ended - self._began)

    def _piece(self, place: int, file: FileArray, block: Any) -> Any:
        axis = (self._call.arguments[place].role.axis or 0) % file.ndim
        rows = self._blocks.halo.positions(self._own)
        writable = any(block is each for each in self._updated.values())
        piece = file.for_body(file.piece(block, axis, rows, writable=writable))
        if writable:
            place = next(place for place, each in self._updated.items() if each is block)
            self._writable[place] = piece, file.metadata(piece)
            if self._call.definition.code.cuda is not None:
                files.watch_slices(piece)
        return piece
