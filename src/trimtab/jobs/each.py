"""The values of `--each`, and how one takes the place of `{}`."""

import os
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Final

from trimtab import documents
from trimtab.errors import UsageError
from trimtab.units import brief, parse_path

MOST_VALUES: Final = 100_000
MARK: Final = "{}"
_MOST_FILE_BYTES = 32 << 20
_RANGE = re.compile(r"([0-9]{1,18})\s*-\s*([0-9]{1,18})")
_LINE = re.compile(r"[^\r\n]+")
_SHELLS = {"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "tcsh", "zsh"}
#: A shell reads these as they are, in quotes or not.
_PLAIN = re.compile(r"[\w@%+=:,./-]+")
#: These take all the rest of the line as code. Text, since every launch would compile them.
_WINDOWS_SHELL = (
    r"(?is)(^|[\s\\/])"
    r"(cmd(\.exe)?\s(.*?\s)?/[ck]|(powershell|pwsh)(\.exe)?\s(?!(.*\s)?-f(ile)?\s))"
)
_PLAIN_ON_WINDOWS = r"[\w+=:./\\-]+"


def parse(text: str) -> list[str]:
    text = text.strip()
    if text.startswith("@"):
        return _counted(_lines(Path(parse_path(text[1:], "--each @"))), repr(text[1:]))
    if match := _RANGE.fullmatch(text):
        return _counted(_numbers(*match.groups()), repr(text))
    values = [value.strip() for value in text.split(",")]
    for value in values:
        if not value:
            raise UsageError(f"--each {brief(text)!r} has an empty value")
        if (match := _RANGE.fullmatch(value)) and int(match[1]) < int(match[2]):
            raise UsageError(
                f"--each cannot tell whether {value!r} is a range or a value; write its numbers"
                " out, or put the values in a file and give @FILE"
            )
    return _counted(values, "the list")


def check(command: Sequence[str], trace: str | None, values: Sequence[str]) -> None:
    if trace is not None and MARK not in trace:
        raise UsageError(
            f"with --each, --trace needs {MARK} in its name, or all jobs would share it"
        )
    script = _script(command)
    odd = next((value for value in values if not _PLAIN.fullmatch(value)), None)
    if MARK in script and odd is not None:
        raise UsageError(
            f"the shell would read the value {brief(odd)!r} as code; pass it as an argument,"
            f""" as in: sh -c 'echo "$1"' sh {MARK}"""
        )
    if os.name == "nt":
        _check_on_windows(" ".join(command), values)


def _check_on_windows(line: str, values: Sequence[str]) -> None:
    shell = re.search(_WINDOWS_SHELL, line)
    for value in values if shell and MARK in line[shell.end() :] else ():
        if not re.fullmatch(_PLAIN_ON_WINDOWS, value):
            raise UsageError(
                f"the shell would read the value {brief(value)!r} as code; put the command in a"
                f" batch file or a script, and give that {MARK} as an argument"
            )


def filled(text: str, value: str) -> str:
    return text.replace(MARK, value)


def _numbers(first: str, last: str) -> list[str]:
    if int(first) > int(last):
        raise UsageError(f"--each {first}-{last} runs backwards; for a single value, use @FILE")
    width = len(first) if first.startswith("0") else 0
    numbers = islice(range(int(first), int(last) + 1), MOST_VALUES + 1)
    return [str(number).zfill(width) for number in numbers]


def _lines(path: Path) -> list[str]:
    try:
        text = documents.contents(path, _MOST_FILE_BYTES).decode("utf-8-sig")
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise UsageError(f"cannot read {str(path)!r}: save it as UTF-8 text") from None
    except (OSError, documents.Unusable) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"cannot read {str(path)!r}: {cause}") from None
    lines = filter(None, (match[0].strip() for match in _LINE.finditer(text)))
    return list(islice(lines, MOST_VALUES + 1))


def _counted(values: list[str], source: str) -> list[str]:
    if len(values) > MOST_VALUES:
        raise UsageError(f"--each takes at most {MOST_VALUES:,} values, and {source} has more")
    if not values:
        raise UsageError(f"--each needs values, and {source} has none")
    return values


def _script(command: Sequence[str]) -> str:
    """The text that the command gives a shell to run, as in `env X=1 bash -ec TEXT`."""
    start = next((i for i, word in enumerate(command) if os.path.basename(word) in _SHELLS), None)
    arguments, has_flag = iter(() if start is None else command[start + 1 :]), False
    for argument in arguments:
        if not argument.startswith(("-", "+")):
            return argument if has_flag else ""
        if not argument.startswith("--"):
            has_flag |= "c" in argument
            if argument.endswith(("o", "O")):
                next(arguments, None)
    return ""
