"""What a check reports."""

from collections.abc import Collection
from dataclasses import dataclass

_MOST_NAMED = 5


@dataclass
class Finding:
    code: str
    #: An estimate of how much sooner the run would end without it. For what only keeps a core or
    #: memory from others, it is the seconds of the whole CPU or card that were wasted.
    lost_s: float
    evidence: str
    advice: str
    #: It is reported if this is a large enough share of the run. By default, `lost_s`.
    lasted_s: float | None = None
    #: Other codes whose signs it would cause too.
    explains: tuple[str, ...] = ()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def listed(functions: Collection[str]) -> str:
    names = [f"{name}()" for name in sorted(functions)[:_MOST_NAMED]]
    return ", ".join(names) + " and more" * (len(functions) > _MOST_NAMED)


def seconds(value: float) -> str:
    for unit, scale in (("µs", 1e6), ("ms", 1e3)):
        if value * scale < 999.5:
            return f"{value * scale:.3g} {unit}"
    return f"{value:.3g} s" if value < 999.5 else f"{value:.0f} s"
