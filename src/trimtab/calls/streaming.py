"""As a call is described: which of its files are streamed, and whether its pieces get blocks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trimtab.calls import checks, holdings, splittable
from trimtab.calls.blocks import Blocks
from trimtab.calls.call import Argument, Call, Layout
from trimtab.devices import system
from trimtab.errors import UsageError
from trimtab.logs import log
from trimtab.units import format_size
from trimtab.values import columns, files, introspect, reachable
from trimtab.values.files import FileArray, FileError
from trimtab.values.halos import Halo
from trimtab.values.usage import Usage

#: A piece of a file has at most this many bytes. More would not copy or compute any faster.
PIECE_BYTES = 64 << 20
#: A stencil's piece may be as long as this many halos all the same.
_HALOS = 8
#: The host holds about this many pieces at once: read ahead, on their way, and to be written.
HELD_PIECES = 16
#: Names through which a body makes a generator, which would start afresh in each piece.
GENERATORS = frozenset({"default_rng", "RandomState", "Generator", "Random", "PRNGKey"})


def with_stand_ins(call: Call, arguments: Sequence[Argument], layout: Layout) -> list[Argument]:
    """Put a `FileArray` in place of each split file, if the call can then be cut."""
    found: dict[object, FileArray] = {}
    changed = list(arguments)
    for place, argument in enumerate(arguments):
        if argument.role.axis is not None and (file := _streamed(call, argument)) is not None:
            file = found.setdefault(file.identity(), file)
            if argument.role.updates and file.node is not argument.unwrapped():
                file.node = argument.unwrapped()  # The other may have been opened read-only.
            changed[place] = Argument.of(argument.role, file)
    if not found or _is_reached_otherwise(call, changed) or _why_not(call, changed, layout):
        return list(arguments)
    return changed


def blocks_for(call: Call, arguments: Sequence[Argument], layout: Layout) -> Blocks | None:
    """Once it is known whether the call can be cut."""
    options, name = call.definition.options, call.definition.code.name
    has_files = any(isinstance(argument.value, FileArray) for argument in arguments)
    for argument in arguments:
        if argument.role.updates and (why := _why_no_disk(argument.unwrapped())):
            if options.halo or has_files:
                raise _unwritable(call, argument, why)
            # Another body may write to only a few of the pages.
            log.warning("%s() updates `%s`, but %s.", name, argument.role.name, why)
    if not (layout.rows and (options.halo or has_files)):
        return None
    if options.periodic and (reason := _why_not(call, arguments, layout)):
        raise UsageError(
            f"{name}() has periodic=True, so it gets copies of its rows, as a piece does. But it"
            f" cannot be cut, because {reason}"
        )
    if layout.unsplittable and not has_files:
        return None
    values = [argument.unwrapped() for argument in arguments]
    for argument, value in zip(arguments, values, strict=True):
        if argument.role.updates and isinstance(value, np.ndarray) and not value.flags.writeable:
            raise _unwritable(call, argument, "it is a read-only array")
    halo = Halo(options.halo, layout.rows, options.periodic)
    blocks = Blocks(name, halo, [argument.role for argument in arguments], values)
    # On a copy, a stencil's steps are faster, and a body can be held to what its variant does.
    wants_copy = options.halo or call.definition.code.cuda is not None
    blocks.is_direct = not wants_copy or _split_bytes(arguments) > PIECE_BYTES
    return blocks


def most_rows(call: Call, arguments: Sequence[Argument], halo: Halo) -> int:
    """The most that a run may have, for the host's sake; 0 if it may have all."""
    cut = [argument for argument in arguments if argument.role.axis is not None]
    if (size := _split_bytes(arguments)) <= PIECE_BYTES:
        return 0
    if not GENERATORS.isdisjoint(Usage(call.function, call.definition.code.cuda).names):
        return 0
    most = system.memory_headroom() // HELD_PIECES * halo.rows // size
    if any(isinstance(argument.value, FileArray) for argument in cut):
        most = min(most, max(PIECE_BYTES * halo.rows // size, _HALOS * halo.width))
    return max(1, most) if most < halo.rows else 0


def _split_bytes(arguments: Sequence[Argument]) -> int:
    cut = (argument for argument in arguments if argument.role.axis is not None)
    return sum(contents.size for argument in cut for contents in argument.all_contents())


def _streamed(call: Call, argument: Argument) -> FileArray | None:
    value, role, definition = argument.unwrapped(), argument.role, call.definition
    options, variant = definition.options, definition.code.cuda
    if files.is_closed(value):
        state = " No row of it was written." if role.updates else ""
        raise FileError(f"{definition.code.name}() got `{role.name}` from a closed file.{state}")
    if (file := files.of(value)) is None or not file.can_stream:
        return None
    column, usage = columns.kind_of(value), Usage(call.function, variant)
    if column is None or not -file.ndim <= (axis := role.axis or 0) < file.ndim:
        return None
    if column.obstacle(value, axis % file.ndim, usage):
        return None
    if role.updates and splittable.why_not_written(file, usage, options):
        return None
    if role.updates and (why := file.why_read_only()):
        raise _unwritable(call, argument, why)
    if files.is_labelled(file) and options.on == "any" and not options.updates:
        file.obstacle = "a DataArray, whose labels the result would lack"
    is_big_map = isinstance(file.memory, np.memmap) and file.nbytes > PIECE_BYTES
    has_use = options.halo or (variant and not file.obstacle) or is_big_map
    return file if file.memory is None or has_use else None


def _why_no_disk(value: Any) -> str | None:
    """A new memmap has no space on the disk yet, and a write that finds none raises nothing."""
    array = value.memory if isinstance(value, FileArray) else value
    if not (isinstance(array, np.memmap) and array.filename and array.mode in ("r+", "w+")):
        return None
    if not (missing := system.disk_shortfall(array.filename, array.nbytes)):
        return None
    return (
        f"the disk under {array.filename} is {format_size(missing)} short of room for all of it,"
        " and a write to a full disk kills the process with SIGBUS"
    )


def _unwritable(call: Call, argument: Argument, why: str) -> FileError:
    name = argument.role.name
    return FileError(
        f"{call.definition.code.name}() updates `{name}`, but {why}. No row of it was written."
    )


def _is_reached_otherwise(call: Call, arguments: Sequence[Argument]) -> bool:
    """Whether the body could read a file that it updates, and so miss what its block holds."""
    written = [a.value for a in arguments if a.role.updates and isinstance(a.value, FileArray)]
    others: list[Any] = [a.unwrapped() for a in arguments if not isinstance(a.value, FileArray)]
    # Not for stencils, which often capture a `Dataset` only for its grid.
    if any(map(files.is_labelled, written)) and not call.definition.options.halo:
        others += [value for _, value in introspect.captured(call.function)]
    reached = list(reachable.reach(others)) if written else []
    if any(each.is_held_by(node) for each in written for node in reached):
        return True
    found = [file for file in map(files.of, reached) if file is not None]
    found += [a.value for a in arguments if isinstance(a.value, FileArray)]
    return any(file is not each and file.overlaps(each) for file in found for each in written)


def _why_not(call: Call, arguments: Sequence[Argument], layout: Layout) -> str | None:
    splittable.count_rows(call, arguments)
    aliased = bool(call.definition.options.updates) and checks.is_aliased(arguments, layout.stores)
    reason = splittable.why_not(call, arguments, aliased=aliased)
    return reason or holdings.survey(call, arguments).unsplittable
