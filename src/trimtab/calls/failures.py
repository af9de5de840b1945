"""Failures that the program has not asked for. Tasks on handles seldom have their futures kept.

One exception can reach the program by many ways: its own future, a dependent's, or a handle. So
it is the exception that is marked.
"""

import itertools
import traceback
from concurrent.futures import CancelledError, Future
from typing import Any

from trimtab.logs import log
from trimtab.units import brief, printable

MARK = "_trimtab_failure"
_MOST = 1000

_numbers = itertools.count()
#: By mark: the id of its runtime, and its text. The exception would keep the arguments alive.
_unseen: dict[int, tuple[int, str]] = {}


def note(runtime: object, name: str, error: BaseException) -> None:
    """Call before the program can have the error."""
    is_meant = isinstance(error, CancelledError | KeyboardInterrupt)
    if not is_meant and MARK not in vars(error):
        number = vars(error)[MARK] = next(_numbers)
        if len(_unseen) < _MOST:
            _unseen[number] = id(runtime), _in_words(name, error)


def see(error: BaseException) -> None:
    _unseen.pop(vars(error).setdefault(MARK, -1), None)


def dismiss(future: Future[Any]) -> None:
    """The program has said that it wants no more of this call."""
    future.add_done_callback(lambda done: done.cancelled() or done.exception())


class Noticed(Future[Any]):
    """A future that tells when its exception has been asked for."""

    def result(self, timeout: float | None = None) -> Any:
        try:
            self.exception(timeout)
            return super().result()
        finally:
            del self  # A raised exception would otherwise hold the future that holds it.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None:
            see(error)
        return error


def report(runtime: object) -> None:
    """Call as it closes."""
    texts = []
    for number, (owner, text) in list(_unseen.items()):
        if owner == id(runtime):
            _unseen.pop(number, None)
            texts.append(text)
    if texts:
        others = f" So did {len(texts) - 1} more." if len(texts) > 1 else ""
        log.error(
            "A submitted call failed, and nothing has asked for its result.%s What depends on it"
            " has not run, so handles may lack updates. %s",
            others,
            texts[0],
        )


def _in_words(name: str, error: BaseException) -> str:
    text = traceback.format_exception_only(error)[0].strip()
    return f"{name}() raised {printable(brief(text))}"
