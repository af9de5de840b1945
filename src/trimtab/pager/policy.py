"""What is paged, and what each thread does on running out of memory."""

import enum
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.errors import DoesNotFit

#: Smaller storages stay on the card.
LEAST_BYTES = 16 << 10


class TooBig(DoesNotFit):
    """An operator is too big for the card, and may not run on the CPU."""


def mark_final(error: BaseException) -> None:
    """It comes from within an operator that may have written already, and must not run again."""
    vars(error)["_trimtab_is_final"] = True


def is_final(error: BaseException) -> bool:
    return "_trimtab_is_final" in vars(error)


class Policy(enum.Enum):
    #: It pages if the process does.
    AS_PROCESS = enum.auto()
    PAGE = enum.auto()
    #: It pages, but runs no operator on the CPU.
    PAGE_ON_GPU = enum.auto()
    NEVER = enum.auto()


class _Thread(threading.local):
    policy = Policy.AS_PROCESS
    #: Whether cuDNN may fall back on an algorithm that needs less memory.
    may_degrade = False


thread = _Thread()


@contextmanager
def following(policy: Policy) -> Iterator[None]:
    before, thread.policy = thread.policy, policy
    try:
        yield
    finally:
        thread.policy = before
