"""A real card's figures, as `benchmarks/card_profile.py` saves them, for a machine to imitate."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from . import machine
from .errors import EmulatorError
from .layout import ERROR_VARIABLE

FORMAT = 1
_ERRORS = ("out_of_memory", *machine.KERNEL_ERRORS)
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Profile:
    memory: int
    context_memory: int
    bandwidth: float
    registering_rate: float
    copy_latency: float
    kernel_latency: float
    allocation_latency: float
    pinning_latency: float
    name: str = ""
    errors: dict[str, str] = field(default_factory=dict)

    def apply(self, gpus: int) -> None:
        """To a machine that has just been made. The sizes and the bandwidth are its own."""
        machine.set_pinning_latency(self.pinning_latency)
        machine.set_registering_rate(self.registering_rate)
        for gpu in range(gpus):
            machine.set_allocation_latency(gpu, self.allocation_latency)
            machine.set_latencies(gpu, copy=self.copy_latency, kernel=self.kernel_latency)
        os.environ.update({ERROR_VARIABLE + kind: text for kind, text in self.errors.items()})


def read(path: str) -> Profile:
    try:
        if Path(path).stat().st_size > _MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        return _checked(json.loads(Path(path).read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise EmulatorError(f"cannot imitate the card in {path}: {error}") from error


def _checked(found: object) -> Profile:
    if not isinstance(found, dict) or found.pop("format", None) != FORMAT:
        raise ValueError(f"it is no profile of format {FORMAT}")
    profile = Profile(**found)
    for name, value in found.items():
        most = 3600 if name.endswith("latency") else 2**62
        is_figure = type(value) in (int, float) and 0 <= value <= most
        if name not in ("name", "errors") and not is_figure:
            raise ValueError(f"{name} must be a number from 0 to {most}, not {value!r}")
    if min(profile.bandwidth, profile.registering_rate) < 1:
        raise ValueError("a rate must be at least one byte a second")
    if not isinstance(profile.errors, dict) or not all(
        kind in _ERRORS and isinstance(text, str) and "\0" not in text
        for kind, text in profile.errors.items()
    ):
        raise ValueError(f"errors must give texts for some of {', '.join(_ERRORS)}")
    return profile
