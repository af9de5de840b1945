"""A result that has stayed on its card. `base.Kept` says what each method is for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from trimtab.backends.base import Order
from trimtab.backends.torch import copies, cuda
from trimtab.backends.torch.buffers import Transfer
from trimtab.backends.torch.copier import Copier
from trimtab.backends.torch.pinning import Pins
from trimtab.devices.errors import is_gpu_out_of_memory
from trimtab.values.tracked import Tracked


class Kept:
    def __init__(self, result: Any, device: int, *, numpy: bool) -> None:
        self.pins, self._device = Pins(), device
        tensors: list[torch.Tensor] = []
        #: The host's arrays. Their memory is not touched until they are filled.
        self._arrays: list[Any] = []
        #: For each card that has the result, a tensor for each of those.
        self._copies = {device: tensors}
        self._is_home = False

        def unfilled(tensor: torch.Tensor) -> Any:
            array = (
                copies.empty_numpy(tensor) if numpy else copies.empty_tensor(tensor, copies.HOST)
            )
            tensors.append(tensor.data)
            self._arrays.append(array)
            return array

        with torch.inference_mode(False):
            self.result = _Mapped(unfilled).copy(result)
        #: Its containers as they are now, since the program may edit those of `result`.
        self._form = _Mapped(lambda array: array).copy(self.result)

    def take_memory(self) -> bool:
        tensors, transfer = self._copies[self._device], Transfer()
        try:
            own = [
                _normal(t) if _is_own(t) else self._copy(t, self._device, transfer) for t in tensors
            ]
        except RuntimeError as error:
            if is_gpu_out_of_memory(error):
                return False
            raise
        transfer.flush()
        self._copies[self._device] = own
        return True

    def upload(self, device: int) -> None:
        held = list(self._copies.values())
        sources, transfer = self._arrays if self._is_home or not held else held[0], Transfer()
        tensors = [self._copy(source, device, transfer) for source in sources]
        transfer.flush()
        self._copies[device] = tensors

    def download(self, device: int, *, has_tasks: bool) -> None:
        copies.copy_all(list(zip(self._arrays, self._copies[device], strict=True)))
        self._is_home = True

    def drop(self, device: int) -> None:
        self._copies.pop(device, None)

    def nbytes(self, device: int) -> int:
        return sum(array.nbytes for array in self._arrays)

    def open(self, device: int, *, in_place: bool, order: Order) -> _Opened:
        """Each run gets containers and tensors of its own, on the one copy of the elements."""
        tensors = dict(zip(map(id, self._arrays), self._copies[device], strict=True))
        return _Opened(_Mapped(lambda array: tensors[id(array)].data).copy(self._form))

    def _copy(self, source: Any, device: int, transfer: Transfer) -> torch.Tensor:
        tensor, card = transfer.copy(source, copies.device_of(device)), cuda.card(device - 1)
        card.record(tensor, card.streams().compute)  # A body may keep it, and a later one free it.
        return tensor


def _is_own(tensor: torch.Tensor) -> bool:
    """Whether nothing else can write to its memory, and it is as an uploaded copy would be."""
    storage = tensor.untyped_storage()
    # One user is the tensor, and one is `storage`. Another library's memory cannot be resized.
    if torch._C._storage_Use_Count(storage._cdata) > 2 or not storage.resizable():
        return False
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    is_packed = storage.nbytes() == tensor.nbytes and tensor.permute(order).is_contiguous()
    return is_packed and not (tensor.is_conj() or tensor.is_neg())


def _normal(tensor: torch.Tensor) -> torch.Tensor:
    """Autograd refuses a tensor that was made in inference mode, but not its memory."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return blank.set_(tensor.untyped_storage(), 0, tensor.shape, tensor.stride()).data


class _Mapped(Copier):
    def __init__(self, convert: Callable[[Any], Any]) -> None:
        super().__init__()
        self._convert = convert

    def tensor(self, tensor: torch.Tensor) -> Any:
        return self._convert(tensor)

    def array(self, array: Any) -> Any:
        return self._convert(array)


class _Opened:
    """Runs only read a result, so there is nothing to write back or undo."""

    move = None
    is_new = False

    def __init__(self, twin: Any) -> None:
        self.tracked = Tracked([twin])

    def twin(self, original: Any) -> Any:
        return self.tracked.roots[0]

    def after_body(self, *, wrote: bool) -> bool:
        return False

    def after_failure(self) -> None:
        pass

    def close(self, *, home: bool) -> None:
        pass

    def undo(self) -> None:
        pass
