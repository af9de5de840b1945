"""What a user asks for a job: in flags, or by the job's name in `trimtab.toml`."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final, Literal

import msgspec

from trimtab import units
from trimtab.errors import UsageError
from trimtab.history import home

FILE_NAME: Final = "trimtab.toml"
_MAX_FILE_BYTES = 1 << 20
_LEAST_BARE_SIZE = 1 << 20
_MAX_COUNT = 1 << 20


class Limits(msgspec.Struct, frozen=True, omit_defaults=True):
    """None is for what the user left open."""

    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None
    gpu_memory: int | None = None
    max_concurrent: int | None = None
    wait: float | None = None
    fallback: Literal["cpu"] | None = None
    retries: int | None = None


def resolve(flags: Mapping[str, object], name: str, folder: Path) -> Limits:
    """Flags win over the file in `folder`, and that over the one in trimtab's home."""
    values: dict[str, Any] = {}
    for path in (home() / FILE_NAME, folder / FILE_NAME):
        values |= _parse(_table(path, name), f"in {str(path)!r}, ")
    values |= _parse({key: value for key, value in flags.items() if value is not None}, "--")
    limits = Limits(**values)
    if limits.gpus == 0 and limits.gpu_memory:
        if flags.get("gpu_memory") is not None:
            raise UsageError("--gpu-memory needs a GPU, but gpus is 0")
        return msgspec.structs.replace(limits, gpu_memory=None)
    return limits


def _count(value: Any, name: str, *, least: int) -> int:
    is_digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", value)
    count = units.parse_count(int(value) if is_digits else value, name, least=least)
    if count > _MAX_COUNT:
        raise UsageError(f"{name}={value!r} is more than any machine has")
    return count


def _size(value: Any, name: str) -> int:
    nbytes = units.parse_size(value, name)
    if 0 < nbytes < _LEAST_BARE_SIZE and not re.search("[a-zA-Z]", str(value)):
        raise UsageError(f"{name}={value!r} would be bytes; add a unit, as in '{value}MiB'")
    return nbytes


def _fallback(value: Any, name: str) -> str:
    if str(value).lower() != "cpu":
        raise UsageError(f"{name}={value!r} must be 'cpu'")
    return "cpu"


_PARSERS: dict[str, Callable[[Any, str], object]] = {
    "cpus": partial(_count, least=1),
    "memory": _size,
    "gpus": partial(_count, least=0),
    "gpu_memory": _size,
    "max_concurrent": partial(_count, least=1),
    "wait": units.parse_duration,
    "fallback": _fallback,
    "retries": partial(_count, least=0),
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
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it is bigger than {units.format_size(_MAX_FILE_BYTES)}")
        import tomllib  # Only if there is a file, to keep launches quick.

        document = tomllib.loads(data.decode("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except UnicodeDecodeError:
        raise UsageError(f"cannot read {str(path)!r}: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {str(path)!r}: {error}") from None
    jobs = document.pop("jobs", {})
    if document or not isinstance(jobs, dict) or not all(map(_is_flat_table, jobs.values())):
        raise UsageError(
            f"in {str(path)!r}, settings belong under [jobs.NAME], with a dotted NAME in quotes"
        )
    table: Mapping[str, object] = jobs.get(name, {})
    return table


def _is_flat_table(value: object) -> bool:
    return isinstance(value, dict) and not any(isinstance(item, dict) for item in value.values())
