"""Whether the pager acts on a GPU run, and what it did meanwhile."""

from contextlib import AbstractContextManager, nullcontext

from trimtab.backends import registry
from trimtab.backends.base import Card, Paged
from trimtab.core.memory import Gpu
from trimtab.core.model import ON_HOST, Run
from trimtab.devices.errors import requested_bytes

_AS_IT_IS = nullcontext()


class Paging:
    """For one card. `books` are the core's, to read."""

    def __init__(self, card: Card, books: Gpu) -> None:
        self._card, self._books, self._pager = card, books, registry.gpu().pager

    def around(self, run: Run) -> AbstractContextManager[None]:
        """For each part of a run, on the thread that does it."""
        if self.covers(run):
            starts_out = run.plan.paged and self._is_overfull(run.plan.upload_bytes)
            return self._pager.on_thread(gpu_only=_is_gpu_only(run), starts_out=starts_out)
        # It is to be cut or moved instead, which it can only be if it fails.
        return self._pager.never() if self._pager.has_started() else _AS_IT_IS

    def around_upload(self, *, paged: bool) -> AbstractContextManager[None]:
        """For a handle's objects, which may be on their way to a `paged` run."""
        if not paged:
            return _AS_IT_IS
        return self._pager.on_thread(gpu_only=True, starts_out=self._is_overfull(0))

    def covers(self, run: Run) -> bool:
        work = run.task.work
        return run.plan.guarded or (self._pager.pages_process() and work.pages and work.rows == 1)

    def is_sure_to_end(self, run: Run) -> bool:
        """Whether a run like earlier ones will get to its end, whatever room the card has."""
        plan = run.plan
        if not plan.guarded or _is_gpu_only(run) or not plan.familiar:
            return False
        held = plan.upload_bytes + sum(use.datum.size for use in plan.resident)
        return self._pager.host_room() >= 2 * (held + plan.working_bytes)

    def is_too_big(self, error: BaseException) -> bool:
        """Whether the pager has refused an operator."""
        return self._pager.is_too_big(error)

    def is_oversize(self, error: BaseException) -> bool:
        """Whether `error`, for lack of memory, is one that paging cannot cure."""
        return self.is_too_big(error) or requested_bytes(error) > self._books.paged_room

    def watch(self) -> "Watch | None":
        return Watch(self._card) if self._pager.has_started() else None

    def _is_overfull(self, more: int) -> bool:
        """Uploading would then only push out what had just arrived."""
        return self._books.stored + more > self._books.budget


class Watch:
    """Make it before the body. The pager's figures are the process's, so other runs' count too."""

    def __init__(self, card: Card) -> None:
        self._card, self._pager = card, registry.gpu().pager
        self._before, self._failures = self._pager.totals(), card.usage().failures

    def paged(self) -> Paged | None:
        """What the pager has done since, if anything."""
        before, now = self._before, self._pager.totals()
        since = now._replace(
            uploaded=now.uploaded - before.uploaded,
            downloaded=now.downloaded - before.downloaded,
            seconds_lost=now.seconds_lost - before.seconds_lost,
            on_cpu=tuple(name for name in now.on_cpu if name not in before.on_cpu),
        )
        has_acted = since.uploaded or since.downloaded or since.on_cpu or now.out > before.out
        return since if has_acted else None

    def ran_out(self) -> bool:
        """Whether this card has been short of memory since."""
        return self._card.usage().failures > self._failures


def _is_gpu_only(run: Run) -> bool:
    """An operator that is too big then fails. With several rows, that has the call cut."""
    return run.rows > 1 or not run.task.work.devices & ON_HOST
