"""Brings what a run has made to where the caller wants it."""

from collections import deque
from typing import Any

import torch

from trimtab.backends.base import Home, Order
from trimtab.backends.torch import copies
from trimtab.backends.torch.arrays import is_dense
from trimtab.backends.torch.buffers import Transfer
from trimtab.backends.torch.copier import Copier
from trimtab.values import reachable, tree


def fetch(result: Any, home: Home, order: Order, *, alias: bool, known: dict[int, Any]) -> Any:
    fetcher = Fetcher(home, order, known, alias=alias, is_result=True)
    [result] = fetcher.copy_all([result])
    fetcher.transfer.flush()
    return result


def copy_tensors(tensors: list[torch.Tensor], home: Home) -> dict[int, Any]:
    copies.finish_kernels(tensors)
    fetcher = Fetcher(home._replace(handoff=None), "wait", {}, alias=False, is_result=False)
    fetcher.copy_all(tensors)
    fetcher.transfer.flush()
    return {id(original): twin for original, twin, _ in fetcher.pairs}


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """A slice would keep all of its source alive while it waits to be copied out."""
    is_slice = is_dense(tensor) and tensor.nbytes != tensor.untyped_storage().nbytes()
    return tensor.clone() if is_slice and tensor.is_cuda else tensor


def give_own_memory(tensor: torch.Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.data.clone()


class Fetcher(Copier):
    def __init__(
        self, home: Home, order: Order, known: dict[int, Any], *, alias: bool, is_result: bool
    ) -> None:
        """With `alias`, a tensor that is in the right place already is not copied."""
        super().__init__(known)
        self._home, self._device = home, copies.device_of(home.device)
        self._handoff = home.handoff
        self.transfer = Transfer(order, home.handoff)
        self._alias, self._is_result = alias, is_result

    def tensor(self, tensor: torch.Tensor) -> Any:
        if self._home.numpy and not self.inside and is_dense(tensor):
            array = copies.empty_numpy(tensor)
            self.transfer.fill(array, tensor)
            if self._is_result and not array.ndim:
                self.transfer.flush()
                return array[()]  # A NumPy reduction gives a scalar.
            return array
        stays = tensor.is_cpu and (not self._is_result or id(tensor) in self.host_bound)
        return self.place(tensor, copies.HOST if stays else self._device)

    def gradient(self, grad: torch.Tensor, owner: torch.Tensor) -> Any:
        return self.place(grad, owner.device)

    def foreign(self, node: Any) -> Any:
        """Such an object is copied too, if it is a result that holds tensors on a GPU."""
        if not (self._is_result and any(tensor.is_cuda for tensor in reachable.tensors([node]))):
            return node
        if isinstance(node, deque | set):
            return self.collection(node)
        return self.mutable(node, tree.OPAQUE, tree.blank(node, tree.OPAQUE))

    def place(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        if not (self._alias and tensor.device == device):
            return self.transfer.copy(tensor, device)
        if self._handoff is not None:
            self._handoff.give(tensor)
        return tensor.data
