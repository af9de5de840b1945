"""A copy of some objects with their tensors on another device, for tasks that only read them.

The originals are not touched, so several devices and the caller can read at once. Each copy of a
part is called its *twin*.
"""

from operator import is_
from typing import Any

import numpy as np
import torch

from trimtab.backends import numpy
from trimtab.backends.base import Home, TiedToReplica
from trimtab.backends.torch import addresses
from trimtab.backends.torch.arrays import is_dense
from trimtab.backends.torch.buffers import Buffers
from trimtab.backends.torch.copier import Copier
from trimtab.backends.torch.results import Fetcher
from trimtab.backends.torch.streams import settle
from trimtab.errors import UsageError
from trimtab.values import tree
from trimtab.values.contents import Contents


class Replica(Copier):
    def __init__(self, roots: list[Any], buffers: Buffers, keep: dict[int, Any]) -> None:
        """What is in `keep`, by id, is shared with the originals."""
        super().__init__(dict(keep))
        self._buffers, self._keep = buffers, keep
        self.gradients = not buffers.piece
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Or writes to the twins would not be counted.
                self.twins = self.copy_all(roots)
        else:
            self.twins = self.copy_all(roots)
        buffers.transfer.flush()
        if self.recurrent and buffers.device.type == "cuda":
            # Left to its first call, cuDNN's packing of the weights would look like a write.
            for module in self.recurrent:
                module._init_flat_weights()
            weights = [weight for module in self.recurrent for weight in module.parameters()]
            settle(weights, None)
            for original, twin, _ in self.pairs:
                if isinstance(twin, torch.nn.Parameter) and buffers.lacks(original):
                    buffers.put(original, twin.data)  # Or the card would hold both.
        self._addresses = self._read_addresses()

    def twin(self, original: Any) -> Any:
        return self.seen.get(id(original), original)

    def originals(self) -> dict[int, Any]:
        """By the ids of their twins."""
        return {id(twin): original for original, twin, _ in self.pairs}

    def tensor(self, tensor: torch.Tensor) -> Any:
        if id(tensor) in self.host_bound:
            return tensor.detach().clone()
        return (self._buffers.of(tensor) if self._buffers.lacks(tensor) else tensor).data

    def array(self, array: Any) -> Any:
        if self._buffers.arrays and not self.inside and numpy.obstacle(array) is None:
            return self._buffers.of(array)
        return array.copy(order="K") if self._buffers.piece else array

    def write_back(self, home: Home, *, arrays: bool) -> None:
        """Give the originals the attributes that a body has set on the modules among the twins.

        With `arrays`, the twins stand for NumPy arrays, which cannot move. Then those and their
        containers are brought up to date too.
        """
        contents = Contents(self.twins)
        if not arrays and (way := contents.back_references.indirect):
            raise TiedToReplica(way)
        fetcher = Fetcher(home, "wait", self._keep | self.originals(), alias=True, is_result=False)
        for original, twin, inside in self.pairs:
            kind, fetcher.inside = tree.kind_of(original), inside
            if not (inside or arrays):
                continue
            if kind is tree.TENSOR:
                self._rebind(original, twin, fetcher)
            elif kind is tree.ARRAY and isinstance(twin, torch.Tensor):
                _check_shape(original, twin)
                if original.flags.writeable:
                    fetcher.transfer.fill(original, twin)
            elif kind is tree.STATEFUL or kind in tree.CONTAINERS:
                if type(twin) is not type(original):
                    original.__class__ = type(twin)
                if not _is_same(original, twin, kind, fetcher.seen):
                    fetcher.fill(original, twin, kind)
        fetcher.transfer.flush()
        self.pairs += [(original, twin, inside) for twin, original, inside in fetcher.pairs]
        self.pairs = [pair for pair in self.pairs if id(pair[1]) in contents.seen]
        self.seen = self._keep | {id(original): twin for original, twin, _ in self.pairs}
        self._addresses = self._read_addresses()

    def _rebind(self, original: torch.Tensor, twin: torch.Tensor, fetcher: Fetcher) -> None:
        """After the likes of `model.half()`, which no version counter sees."""
        if is_dense(twin) and addresses.of(twin) != self._addresses[id(twin)]:
            if (original.shape, original.dtype) == (twin.shape, twin.dtype):
                fetcher.transfer.fill(original.data, twin)
            else:
                original.data = fetcher.transfer.copy(twin, original.device)
        if original.is_leaf and original.requires_grad != twin.requires_grad:
            original.requires_grad_(twin.requires_grad)
        tree.fill(vars(original), vars(twin), tree.DICT, fetcher.copy)

    def _read_addresses(self) -> dict[int, int]:
        twins = (twin for _, twin, _ in self.pairs if isinstance(twin, torch.Tensor))
        return {id(twin): addresses.of(twin) for twin in twins if is_dense(twin)}


def _check_shape(array: np.ndarray[Any, Any], tensor: torch.Tensor) -> None:
    if array.shape != tuple(tensor.shape):
        raise UsageError(
            f"a variant changed an array's shape from {array.shape} to {tuple(tensor.shape)},"
            " which NumPy cannot do in place; return the new array instead"
        )


def _is_same(original: Any, twin: Any, kind: str, originals: dict[int, Any]) -> bool:
    old = [*tree.keys(original, kind), *tree.children(original, kind)]
    new = [originals.get(id(x), x) for x in (*tree.keys(twin, kind), *tree.children(twin, kind))]
    return len(old) == len(new) and all(map(is_, old, new))
