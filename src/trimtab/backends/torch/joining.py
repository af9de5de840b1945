"""Sends small tensors over the bus in one copy, since each copy has a fixed cost."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

#: (on the card, on the host)
Pairs = Sequence[tuple[torch.Tensor, Any]]

_SMALL_BYTES = 64 << 10
#: Joining takes a few calls, and a kernel to take the block apart.
LEAST_TENSORS = 8
#: A block takes as much of the card for a moment. PyTorch's small segments hold one of this size.
_MOST_BYTES = 1 << 20
#: The types that every version can concatenate and copy in a batch.
_PLAIN = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
)
_flatten: Callable[[list[torch.Tensor]], torch.Tensor] = _flatten_dense_tensors
_unflatten: Callable[[torch.Tensor, list[torch.Tensor]], Any] = _unflatten_dense_tensors


def upload(pairs: Pairs, send: Callable[[torch.Tensor, torch.Tensor], None]) -> Pairs:
    """Returns those that it has not copied."""

    def join(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        block = targets[0].new_empty(sum(target.numel() for target in targets))
        send(block, _flatten(sources))
        scatter(targets, block)

    return _in_blocks(pairs, join)


def download(pairs: Pairs, receive: Callable[[torch.Tensor, list[torch.Tensor]], None]) -> Pairs:
    """`receive` gets a block, and the tensors that `scatter` is to fill from it."""
    return _in_blocks(pairs, lambda sources, targets: receive(_flatten(sources), targets))


def scatter(targets: list[torch.Tensor], block: torch.Tensor) -> None:
    torch._foreach_copy_(targets, _unflatten(block, targets))


def _in_blocks(pairs: Pairs, join: Callable[[list[Any], list[Any]], None]) -> Pairs:
    if len(pairs) < LEAST_TENSORS:
        return pairs
    rest: list[tuple[torch.Tensor, Any]] = []
    blocks: dict[object, list[tuple[torch.Tensor, Any]]] = defaultdict(list)
    totals: dict[torch.dtype, int] = defaultdict(int)
    for pair in pairs:
        if _is_small(*pair):
            totals[dtype := pair[0].dtype] += pair[0].nbytes
            blocks[dtype, totals[dtype] // (_MOST_BYTES - _SMALL_BYTES)].append(pair)
        else:
            rest.append(pair)
    for block in blocks.values():
        try:
            if len(block) >= LEAST_TENSORS:
                join(*map(list, zip(*block, strict=True)))
                continue
        except torch.OutOfMemoryError:  # One by one, they need no room.
            pass
        rest += block
    return rest


def _is_small(on_device: torch.Tensor, on_host: Any) -> bool:
    return (
        isinstance(on_host, torch.Tensor)
        and 0 < on_device.nbytes <= _SMALL_BYTES
        and (on_device.dtype, on_device.shape) == (on_host.dtype, on_host.shape)
        and on_device.dtype in _PLAIN
        and not (on_device.is_neg() or on_host.is_neg())
    )
