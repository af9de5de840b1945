"""What the command says beside its output."""

import sys

from trimtab.units import printable


def say(text: str) -> None:
    print(f"trimtab: {printable(text)}", file=sys.stderr)
