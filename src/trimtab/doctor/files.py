"""Reads and writes the doctor's JSON files."""

import json
import os
from pathlib import Path
from typing import TypeVar

import msgspec

from trimtab import documents
from trimtab.devices import system
from trimtab.doctor.model import FORMAT
from trimtab.errors import UsageError

T = TypeVar("T")

_MOST_BYTES = 4 << 20


class NewerFormat(UsageError):
    """The file is from a later version, so it must be left as it is."""


def read(path: Path, kind: str, schema: type[T]) -> T:
    try:
        data = documents.parse(path, _MOST_BYTES)
        if not isinstance(data, dict) or data.get("kind") != kind:
            raise documents.Unusable(f'it lacks "kind": "{kind}"')
        found = documents.convert(data, schema, FORMAT)
        msgspec.json.encode(found)  # JSON can spell halves of characters, which cannot be printed.
    except OSError as error:
        raise UsageError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except documents.NewerFormat as error:
        raise NewerFormat(f"cannot read {str(path)!r}: {error}") from None
    except (documents.Unusable, UnicodeEncodeError) as error:
        raise UsageError(f"{str(path)!r} is not a file of `trimtab doctor`: {error}") from None
    return found


def as_text(content: object) -> str:
    """In ASCII, which any terminal, pipe or editor passes on unchanged."""
    return json.dumps(msgspec.to_builtins(content), indent=2) + "\n"


def write(path: Path, content: object) -> None:
    """An earlier file stays whole until the new one is."""
    if path.exists() and not path.is_file():
        path.write_text(as_text(content))  # A pipe or a device.
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".trimtab-{os.urandom(4).hex()}")
    try:
        draft.write_text(as_text(content))
        system.when_not_in_use(draft.replace, path)
    finally:
        draft.unlink(missing_ok=True)
