"""`paging`: lets a block of PyTorch code use more memory than the card has."""

from types import TracebackType

from trimtab import units
from trimtab.devices import nvml
from trimtab.errors import TrimtabError, missing_extra


class Paging:
    """It is in force from when it is made until the end of its `with` block, if it has one."""

    def __init__(self, gpu_memory: int | None) -> None:
        try:
            from trimtab import pager
            from trimtab.backends.torch import cuda
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise TrimtabError(missing_extra("paging", "PyTorch", "torch")) from None
        self._pager, self._cuda, self._gpu_memory = pager, cuda, gpu_memory
        self._is_on = False
        self._capped: list[cuda.Card] = []
        self.__enter__()

    def __enter__(self) -> None:
        if not self._is_on:
            self._pager.start(self)
            self._is_on = True
            self._cap()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._is_on:
            self._is_on = False
            while self._capped:
                self._capped.pop().set_cap(self, None)
            self._pager.stop(self)

    def _cap(self) -> None:
        """A driver that spills to host memory never fails, so its cards always get a cap."""
        if self._gpu_memory is None and not any(map(nvml.spills, nvml.cards())):
            return
        for card in map(self._cuda.card, range(self._cuda.count())):
            limits = [card.reach()] if nvml.spills(card.uuid) else []
            limits += [] if self._gpu_memory is None else [self._gpu_memory]
            if limits:
                card.set_cap(self, min(limits), in_all=True)
                self._capped.append(card)


def paging(gpu_memory: int | str | None = None) -> Paging:
    """Use host memory when the card is full: in a `with` block, or else from this call on.

    It covers all threads. Leaving the block brings back what fits, and the rest stays usable.

    Args:
        gpu_memory: The most that PyTorch may hold on each card meanwhile. By default, all that
            is free.
    """
    return Paging(None if gpu_memory is None else units.parse_size(gpu_memory, "gpu_memory"))
