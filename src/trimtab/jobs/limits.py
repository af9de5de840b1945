"""What a user asks for a job: in flags, or by the job's name in `trimtab.toml`."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Final, Literal

import msgspec

from trimtab import documents, units
from trimtab.errors import UsageError
from trimtab.history import home
from trimtab.ledger.entries import MOST_PRIORITY, Priority

FILE_NAME: Final = "trimtab.toml"
FORMAT: Final = 1
_MAX_FILE_BYTES = 1 << 20
#: tomllib takes time and memory by the square of a dotted key's parts.
_MOST_DOTS = 200
_MAX_COUNT = 1 << 20
#: A folder of data may have millions of files.
_MOST_LISTED = 20_000

_Count = Annotated[int, msgspec.Meta(ge=0, le=_MAX_COUNT)]
_Bytes = Annotated[int, msgspec.Meta(ge=0, le=units.MOST_BYTES)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=units.MOST_SECONDS)]


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """None is for what the user left open."""

    cpus: _Count | None = None
    memory: _Bytes | None = None
    gpus: _Count | None = None
    gpu_memory: _Bytes | None = None
    max_concurrent: _Count | None = None
    wait: _Seconds | None = None
    fallback: Literal["cpu"] | None = None
    retries: _Count | None = None
    page: bool | None = None
    intercept: bool | None = None
    priority: Priority | None = None
    time: _Seconds | None = None


def resolve(flags: Mapping[str, object], name: str, folder: Path) -> Limits:
    """Flags win over the file in `folder`, and that over the one in trimtab's home."""
    values: dict[str, Any] = {}
    for path in map(_settings_file, (home(), folder)):
        table = _table(path, name)
        try:
            values |= _parse(table, "")
        except ValueError as error:  # Python's own too, for a number that it will not print.
            raise UsageError(f"in {str(path)!r}, {units.brief(str(error))}") from None
    values |= _parse({key: value for key, value in flags.items() if value is not None}, "--")
    limits = Limits(**values)
    if limits.gpus == 0 and limits.gpu_memory:
        if flags.get("gpu_memory") is not None:
            raise UsageError("--gpu-memory needs a GPU, but gpus is 0")
        return msgspec.structs.replace(limits, gpu_memory=None)
    return limits


def _settings_file(folder: Path) -> Path:
    """In any letter case, which makes no difference where it may have been written."""
    names = []
    with suppress(OSError), os.scandir(folder) as listing:
        names = [e.name for e in islice(listing, _MOST_LISTED) if e.name.lower() == FILE_NAME]
    if FILE_NAME not in names and not names[1:]:
        return folder / (FILE_NAME if os.path.exists(folder / FILE_NAME) or not names else names[0])
    used = FILE_NAME if FILE_NAME in names else min(names)
    for name in sorted(set(names) - {used}):
        from trimtab.logs import log  # Only now, to keep launches quick.

        log.warning("%r is ignored, since %r is there too", str(folder / name), used)
    return folder / used


def _priority(value: Any, name: str) -> int:
    is_digits = isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9]{1,9}\s*", value)
    priority = int(value) if is_digits else value
    if type(priority) is not int or abs(priority) > MOST_PRIORITY:
        raise UsageError(f"{name}={value!r} must be a whole number, within {MOST_PRIORITY:,} of 0")
    return priority


def _time(value: Any, name: str) -> float:
    if not (seconds := units.parse_duration(value, name)):
        raise UsageError(f"{name}={value!r} must be more than 0")
    return seconds


def _count(value: Any, name: str, *, least: int) -> int:
    is_digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value)
    count = units.parse_count(int(value) if is_digits else value, name, least=least)
    if count > _MAX_COUNT:
        raise UsageError(f"{name}={value!r} is more than any machine has")
    return count


def _fallback(value: Any, name: str) -> str:
    if str(value).lower() != "cpu":
        raise UsageError(f"{name}={value!r} must be 'cpu'")
    return "cpu"


def _switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={value!r} must be true or false, with no quotes")
    return value


_PARSERS: dict[str, Callable[[Any, str], object]] = {
    "cpus": partial(_count, least=1),
    "memory": partial(units.parse_size, typed=True),
    "gpus": partial(_count, least=0),
    "gpu_memory": partial(units.parse_size, typed=True),
    "max_concurrent": partial(_count, least=1),
    "wait": units.parse_duration,
    "fallback": _fallback,
    "retries": partial(_count, least=0),
    "page": _switch,
    "intercept": _switch,
    "priority": _priority,
    "time": _time,
}


def _parse(given: Mapping[str, object], prefix: str) -> dict[str, object]:
    values: dict[str, object] = {}
    for key, value in given.items():
        field, label = key.replace("-", "_"), prefix + key.replace("_", "-")
        if field not in _PARSERS:
            known = ", ".join(name.replace("_", "-") for name in _PARSERS)
            raise UsageError(f"{prefix}{key!r} is no setting; there are {known}")
        if field in values:
            raise UsageError(f"{label} is set twice")
        values[field] = _PARSERS[field](value, label)
    return values


def _table(path: Path, name: str) -> Mapping[str, object]:
    try:
        text = documents.contents(path, _MAX_FILE_BYTES).decode("utf-8-sig")
        if any(line.count(".") > _MOST_DOTS for line in text.split("\n")):
            raise documents.Unusable(f"a line has more than {_MOST_DOTS} dots")
        import tomllib  # Only if there is a file, to keep launches quick.

        document = tomllib.loads(text)
        documents.check_format(document.pop("format", FORMAT), FORMAT)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {str(path)!r}: save it as UTF-8") from None
    except RecursionError:
        raise UsageError(f"cannot read {str(path)!r}: it is nested too deeply") from None
    except (OSError, ValueError, documents.Unusable) as error:
        cause = error.strerror if isinstance(error, OSError) else units.brief(str(error))
        raise UsageError(f"cannot read {str(path)!r}: {cause}") from None
    jobs = document.pop("jobs", {})
    if document or not isinstance(jobs, dict) or not all(map(_is_flat_table, jobs.values())):
        raise UsageError(
            f"in {str(path)!r}, settings belong under [jobs.NAME], with a dotted NAME in quotes"
        )
    table: Mapping[str, object] = jobs.get(name, {})
    return table


def _is_flat_table(value: object) -> bool:
    return isinstance(value, dict) and not any(isinstance(item, dict) for item in value.values())
