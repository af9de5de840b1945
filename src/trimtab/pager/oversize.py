"""Runs an operator that is too big for the card on the CPU, over its pages' host memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from trimtab.pager.call import Call
from trimtab.pager.pages import as_bytes
from trimtab.pager.policy import LEAST_BYTES

#: The host bytes of a storage that is out, or None if it is on the card.
HostBytes = Callable[[torch.UntypedStorage], torch.Tensor | None]
#: Makes a storage of so many bytes that starts out evicted. Returns it and its host bytes.
EmptyOut = Callable[[int, torch.device], tuple[torch.UntypedStorage, torch.Tensor]]


def has_cpu_kernel(call: Call) -> bool:
    """One that draws has none that would do: the CPU's numbers are not the card's."""
    computed = torch._C._dispatch_has_computed_kernel_for_dispatch_key
    is_dense = call.keys.highestPriorityTypeId() in (
        torch._C.DispatchKey.CUDA,
        torch._C.DispatchKey.CPU,
    )
    return is_dense and not call.operator.draws and computed(call.operator.overload.name(), "CPU")  # type: ignore[arg-type, unused-ignore]


class CpuRun:
    """The card must have finished with the operands."""

    def __init__(self, call: Call, host_bytes: HostBytes, empty_out: EmptyOut) -> None:
        self._call, self._host_bytes, self._empty_out = call, host_bytes, empty_out
        self._device = call.result_device()
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._copied: set[int] = set()
        #: Each operand, after its stand-in on the CPU.
        self._operands: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def run(self, launch: Callable[[Call], Any]) -> Any:
        call, operator = self._call, self._call.operator
        args, kwargs = tree_map(self._to_cpu, (call.args, call.kwargs))
        on_cpu = Call(operator, call.keys, args, kwargs).with_cpu_kernel()
        result = launch(on_cpu)
        for place, is_written in operator.operands:
            if is_written:
                tree_map(self._write_back, on_cpu.argument(place))
        return tree_map(self._to_card, result)

    def _to_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return value
        storage = value.untyped_storage()
        if storage._cdata not in self._storages:
            host = self._host_bytes(storage)
            if host is None or self._call.operator.may_grow(value):
                self._copied.add(storage._cdata)
                self._storages[storage._cdata] = as_bytes(storage).cpu().untyped_storage()
            else:
                self._storages[storage._cdata] = _part_of_storage(host)
        stand_in = _over(self._storages[storage._cdata], value)
        self._operands[id(stand_in)] = stand_in, value
        return stand_in

    def _write_back(self, stand_in: Any) -> None:
        if id(stand_in) not in self._operands:
            return
        operand = self._operands[id(stand_in)][1]
        storage, written = operand.untyped_storage(), stand_in.untyped_storage()
        if written.nbytes() != storage.nbytes():
            storage = self._copy(written)
        elif storage._cdata in self._copied:
            as_bytes(storage).copy_(as_bytes(written))
        if storage is not operand.untyped_storage() or stand_in.shape != operand.shape:
            operand.set_(storage, stand_in.storage_offset(), stand_in.shape, stand_in.stride())

    def _to_card(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or self._device.type != "cuda":
            return value
        if id(value) in self._operands:
            return self._operands[id(value)][1]
        return _over(self._copy(value.untyped_storage()), value)

    def _copy(self, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if storage.nbytes() < LEAST_BYTES:
            return as_bytes(storage).to(self._device).untyped_storage()
        made, host = self._empty_out(storage.nbytes(), self._device)
        if "empty" not in self._call.operator.name:
            host.copy_(as_bytes(storage))
        return made


def _part_of_storage(host: torch.Tensor) -> torch.UntypedStorage:
    start = int(host.storage_offset())
    return host.untyped_storage()[start : start + host.numel()]  # type: ignore[no-any-return]


def _over(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    torch._C._set_conj(tensor, like.is_conj())
    torch._C._set_neg(tensor, like.is_neg())
    return tensor
