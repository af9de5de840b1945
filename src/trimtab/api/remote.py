"""What the public names need of a runtime whose workers are other processes."""

from concurrent.futures import Future
from typing import Any

from trimtab.calls.definition import Definition, Function
from trimtab.runtime.estimate import Estimate


class Remote:
    """Takes the place of a `Submitter`. It is no ABC, since every call asks `isinstance`."""

    #: Ctrl-C was the last that it heard of the program, which then wants to exit.
    interrupted = False

    def submit(
        self,
        definition: Definition,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Future[Any]:
        raise NotImplementedError

    def call(self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a task, wait, and return its result."""
        raise NotImplementedError

    def estimate(
        self, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Estimate:
        raise NotImplementedError

    def share(
        self, definition: Definition, values: list[Any], keywords: tuple[str, ...]
    ) -> list[Any]:
        """What to pass for the arguments that many calls have in common, to send them once."""
        raise NotImplementedError

    def window(self) -> int:
        """How many unfinished calls keep its workers busy."""
        raise NotImplementedError

    def close(self, *, wait: bool, cancel: bool, interrupted: bool = False) -> None:
        raise NotImplementedError

    def wait_closed(self, timeout: float | None) -> bool:
        raise NotImplementedError

    def forked(self, error: BaseException) -> None:
        """This is a copy in a child process, with no threads. Raise `error` from now on."""
        raise NotImplementedError
