"""Cuts a `_foreach` or fused operator, which may name a whole model, into parts that fit."""

from collections.abc import Iterator
from typing import Any

import torch

from trimtab.pager.call import Call
from trimtab.pager.operators import tensors_in


def parts(call: Call, nbytes: int) -> list[Call]:
    """Calls on runs of the lists, each with about `nbytes` of operands, or with one item."""
    lists = [value for value in call.args if isinstance(value, list) and value]
    count = len(lists[0]) if lists else 0
    if any(len(each) != count for each in lists):
        return [call]  # The kernel says what is wrong.
    rows = [list(tensors_in(row)) for row in zip(*lists, strict=True)]
    spans = list(_spans([sum(each.nbytes for each in row) for row in rows], nbytes))
    if len(spans) < 2:
        return [call]
    if "_foreach_" in call.operator.name and "_amp_" not in call.operator.name:
        call = call if _takes_fused_kernel(rows) else call.with_cpu_kernel()

    def cut(value: Any, name: str, span: slice) -> Any:
        return value[span] if isinstance(value, list) or name == "scalars" else value

    named = list(zip(call.args, call.operator.names, strict=False))
    return [
        Call(call.operator, call.keys, tuple(cut(*each, span) for each in named), call.kwargs)
        for span in spans
    ]


def _spans(sizes: list[int], most: int) -> Iterator[slice]:
    start = total = 0
    for index, size in enumerate(sizes):
        if total and total + size > most:
            yield slice(start, index)
            start, total = index, 0
        total += size
    yield slice(start, len(sizes))


def _takes_fused_kernel(rows: list[list[torch.Tensor]]) -> bool:
    """If one item is unlike the rest, CUDA's kernel takes the CPU's loop for all of them.

    The two round differently, so each part must go the way that the whole would.
    """
    kinds = {tuple((each.dtype, each.device) for each in row) for row in rows}
    return len(kinds) == 1 and all(
        torch.ops.aten.is_non_overlapping_and_dense(each) and _geometry(each) == _geometry(row[0])
        for row in rows
        for each in row
    )


def _geometry(tensor: torch.Tensor) -> list[tuple[int, int]]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [(size, stride if size > 1 else 0) for size, stride in pairs]
