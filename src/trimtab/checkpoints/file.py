"""One checkpoint as bytes: a prefix, a JSON header, the arrays' data, and a checksum.

The magic, the version and the checksum keep their places in every format. That is how a newer
file is told from a damaged one.
"""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Final, NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from trimtab.errors import TrimtabError

VERSION: Final = 2
#: The data, and each array in it, starts at a multiple of this.
ALIGNMENT: Final = 64
CHUNK: Final = 16 << 20

_MAGIC = b"trimtab\n"
#: The magic, the version, and the header's length.
_PREFIX = struct.Struct("<8sIQ")
_CHECKSUM = struct.Struct("<I")

Bytes: TypeAlias = NDArray[np.uint8]
#: A value as the header holds it: a JSON scalar, or a dict with a "type".
Node: TypeAlias = Any


class Checkpoint(NamedTuple):
    header: dict[str, Any]
    data: Bytes


class _Header(msgspec.Struct):
    """What a header must have. Its nodes are checked as they are restored."""

    position: Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
    length: int | None
    finished: bool
    within: list[tuple[int, int]]
    outline: Node
    state: Node
    origin: Node
    random: Node
    sample: int | None = None
    run: str | None = None
    # Since format 2.
    changes: dict[str, list[dict[str, Any]]] = {}
    memory: list[dict[str, Any]] = []
    unsaved: list[str] = []
    draws: Node = None
    first: int | None = None


class Damaged(Exception):
    """The file is not what was written."""


def chunks(checkpoint: Checkpoint) -> Iterator[bytes | memoryview]:
    """The file's contents, at most `CHUNK` bytes at a time."""
    header = json.dumps(checkpoint.header, separators=(",", ":")).encode()
    header += b" " * (-(_PREFIX.size + len(header)) % ALIGNMENT)
    checksum = 0
    for part in (_PREFIX.pack(_MAGIC, VERSION, len(header)), header, checkpoint.data.data):
        for start in range(0, len(part), CHUNK):
            chunk = part[start : start + CHUNK]
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
    yield _CHECKSUM.pack(checksum)


def read(path: Path) -> Checkpoint:
    """Its data is mapped, so restoring takes no memory for a second copy."""
    end = path.stat().st_size - _CHECKSUM.size
    if end < _PREFIX.size:
        raise Damaged("it is cut short")
    with path.open("rb") as stream:
        magic, version, length = _PREFIX.unpack(stream.read(_PREFIX.size))
        if magic != _MAGIC:
            raise Damaged("it is not a checkpoint")
        stream.seek(0)
        checksum = 0
        for start in range(0, end, CHUNK):
            checksum = zlib.crc32(stream.read(min(CHUNK, end - start)), checksum)
        if stream.read() != _CHECKSUM.pack(checksum):
            raise Damaged("its checksum is wrong")
        if version > VERSION:
            raise TrimtabError(
                f"{path} has format {version}, and this trimtab reads formats up to {VERSION};"
                " upgrade trimtab to resume from it"
            )
        stream.seek(_PREFIX.size)
        try:
            msgspec.convert(header := json.loads(stream.read(min(length, end))), _Header)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise Damaged(f"its header makes no sense: {error}") from None
        whole = np.asarray(np.memmap(stream, np.uint8, mode="c"))
    return Checkpoint(header, whole[_PREFIX.size + length : end])
