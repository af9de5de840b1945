"""What paging has cost. Its fields are the keys that `status` and `explain` give in JSON."""

from typing import Annotated, Final

from msgspec import Meta, Struct

from trimtab.units import MOST_BYTES, MOST_SECONDS, format_duration, format_size

#: An entry of the ledger has little room.
MOST_OPERATORS: Final = 20
LONGEST_OPERATOR: Final = 100

_Bytes = Annotated[int, Meta(ge=0, le=MOST_BYTES)]
_Operator = Annotated[str, Meta(max_length=LONGEST_OPERATOR)]


class Paging(Struct, frozen=True):
    uploaded_bytes: _Bytes = 0
    downloaded_bytes: _Bytes = 0
    #: The most that was off the cards at once.
    out_bytes: _Bytes = 0
    #: How long kernels waited for pages.
    lost_s: Annotated[float, Meta(ge=0, le=MOST_SECONDS)] = 0.0
    #: The GPU memory on each card that would end it, contexts included.
    needed_bytes: _Bytes = 0
    #: Those whose own operands did not fit on the card.
    cpu_operators: Annotated[tuple[_Operator, ...], Meta(max_length=MOST_OPERATORS)] = ()

    def in_words(self) -> str:
        words = (
            f"paged {format_size(self.downloaded_bytes)} out and"
            f" {format_size(self.uploaded_bytes)} in, which lost {format_duration(self.lost_s)}"
        )
        if self.cpu_operators:
            words += f"; ran {', '.join(self.cpu_operators)} on the CPU"
        if self.needed_bytes:
            words += f"; {format_size(self.needed_bytes)} of GPU memory would end it"
        return words
