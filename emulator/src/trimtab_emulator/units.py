"""Sizes and rates as people type them."""

import re

_LIMIT = 2**60  # keeps sums of sizes within the native code's 64-bit integers
_SIZE = re.compile(
    r"\d{1,20}\s*(b|bytes?)?"  # whole bytes
    r"|(\d{1,20}\.?|\d{0,20}\.\d{1,20})\s*((?P<bare>[kmgt])|[kmgt]i?b)",
    re.IGNORECASE | re.ASCII,
)


def parse_size(size: float | str) -> int:
    """Return bytes, given a number or text: `160MiB` and `6g` are binary, `6GB` is decimal."""
    value = _read(size) if isinstance(size, str) else size
    if value is None or not 0 <= value < _LIMIT:
        raise ValueError(f"{size!r} is not a size; write it like 160MiB, 6g, 6GB or 1048576")
    return int(value)


def parse_rate(rate: float | str) -> int:
    """Return bytes per second, given a size with an optional `/s`."""
    value = _read(rate.strip().removesuffix("/s")) if isinstance(rate, str) else rate
    if value is None or not 1 <= value < _LIMIT:
        raise ValueError(f"{rate!r} is not a positive rate; write it like 12GB/s or 500MiB/s")
    return int(value)


def _read(text: str) -> int | None:
    # Imported late, since every Python process under the launcher imports this package.
    import humanfriendly

    # humanfriendly goes by a unit's first letter alone, so it would take "6 giraffes".
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        return None
    return int(humanfriendly.parse_size("0" + match[0], binary=bool(match["bare"])))
