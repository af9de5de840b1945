"""Which arrays and tensors share memory, so that they share it again when restored.

An array that is still where it was when the loop began is *kept*, and is restored in place. Any
other is *loose*. A loose one becomes a view if it lies in the allocation of a kept one, its *home*,
or if it overlaps another loose one. Each still has its own data in the file.
"""

import importlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from trimtab.checkpoints.file import ALIGNMENT, Node
from trimtab.logs import log
from trimtab.values import tree

HOST = "cpu"


class Span(NamedTuple):
    """Where an array's elements are. Strides are in bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    def bounds(self) -> tuple[int, int]:
        if 0 in self.shape:
            return self.address, self.address
        reach = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low = self.address + sum(each for each in reach if each < 0)
        return low, low + sum(map(abs, reach)) + self.dtype.itemsize


class Origin(NamedTuple):
    """An array as the loop began. It holds no reference, so the program can free the array."""

    name: str
    span: Span
    #: The first address of its allocation, and the one after the last.
    allocation: tuple[int, int]


def span(array: Any) -> Span:
    if isinstance(array, np.ndarray):
        address = array.__array_interface__["data"][0]
        return Span(HOST, address, array.shape, array.strides, array.dtype)
    from trimtab.backends.torch import addresses

    size = array.element_size()
    strides = tuple([step * size for step in array.stride()])
    device = HOST if array.is_cpu else str(array.device)
    return Span(device, addresses.of(array), tuple(array.shape), strides, array.dtype)


def origin(name: str, array: Any) -> Origin:
    return Origin(name, span(array), _allocation(array))


def is_writable(array: Any) -> bool:
    """A broadcast or read-only view can get its values only from the memory that it shares."""
    if isinstance(array, np.ndarray):
        return bool(array.flags.writeable)
    return 0 not in array.stride() or array.numel() < 2


class Windows:
    """The arrays that began as part of something larger, outside the state.

    A window that slides over the program's data leaves no array kept, and yet stays a view.
    """

    def __init__(self, arrays: list[tuple[Origin, Any]]) -> None:
        self._found = {
            each.allocation: (each, weakref.ref(_holder(array)))
            for each, array in arrays
            if array.nbytes and each.allocation != each.span.bounds()
        }

    def home(self, array: Any) -> Origin | None:
        found = self._found.get(_allocation(array)) if self._found else None
        return found[0] if found and found[1]() is _holder(array) else None


def plan(
    loose: list[tuple[Node, Any]], kept: list[Origin], windows: Windows
) -> list[dict[str, Any]]:
    """The blocks of shared memory. The nodes of the views in them are marked."""
    blocks: dict[Any, dict[str, Any]] = {}

    def mark(node: Node, array: Any, at: Span, key: Any, block: dict[str, Any], zero: int) -> None:
        block = blocks.setdefault(key, block | {"index": len(blocks)})
        node["view"] = {"block": block["index"], "start": at.address - zero, "strides": at.strides}
        if isinstance(array, np.ndarray) and not array.flags.writeable:
            node["view"]["frozen"] = True

    spans = [(node, array, span(array)) for node, array in _candidates(loose)]
    if not spans:
        return []
    homes = [(each.span.device, *each.allocation, each) for each in kept]
    members = [(at.device, *at.bounds(), (node, array, at)) for node, array, at in spans]
    for number, group in enumerate(_overlapping([*homes, *members])):
        nearby = [each for *_, each in group if isinstance(each, Origin)]
        homeless = []
        for member in group:
            if isinstance(member[3], Origin):
                continue
            _, low, high, (node, array, at) = member
            home = _home(low, high, nearby) or windows.home(array)
            if home is None or home.span.device != at.device:
                homeless.append(member)
                continue
            first, last = home.span.bounds()
            block: dict[str, Any] = {"home": home.name, "strides": home.span.strides}
            if not first <= low <= high <= last:
                block["around"] = [each - home.span.address for each in home.allocation]
            mark(node, array, at, (home.name, len(block)), block, home.span.address)
        for run in _overlapping(homeless):
            if len(run) > 1:
                zero = run[0][1] - run[0][1] % ALIGNMENT
                has_tensor = any(each[3][0]["type"] == "tensor" for each in run)
                block = {"size": max(each[2] for each in run) - zero, "torch": has_tensor}
                for *_, (node, array, at) in run:
                    mark(node, array, at, (number, run[0][1]), block, zero)
    return list(blocks.values())


class Blocks:
    """Makes the views that `plan` marked. `homes` has the program's arrays by their names."""

    def __init__(self, blocks: list[dict[str, Any]], homes: Mapping[str, Any]) -> None:
        self._blocks = blocks
        #: For each block, its bytes and where in them it starts. Found before tensors are rebound.
        self._bytes: dict[int, tuple[Any, int] | None] = {
            index: _of_home(block, homes.get(block["home"]))
            for index, block in enumerate(blocks)
            if "home" in block
        }

    def view(self, node: Node, stored: Any, device: Any) -> tuple[Any, Callable[[], None]] | None:
        """An array in the node's block, and what gives it the values that `stored` has."""
        from_file = node["view"]
        if (index := from_file["block"]) not in self._bytes:
            self._bytes[index] = _allocate(self._blocks[index], device), 0
        if (found := self._bytes[index]) is None:
            return None
        raw, start, strides = found[0], found[1] + from_file["start"], from_file["strides"]
        # An axis with no stride holds one element, however long it is.
        once = (*(slice(None if step else 1) for step in strides), ...)
        if isinstance(stored, np.ndarray):
            if not isinstance(raw, np.ndarray) and not raw.is_cpu:
                return None
            array = np.ndarray(stored.shape, stored.dtype, np.asarray(raw), start, strides)
            target = array[once]
            if from_file.get("frozen"):
                array.flags.writeable = False
            return (
                array,
                lambda: np.copyto(target, stored[once]) if target.flags.writeable else None,
            )
        from trimtab.checkpoints import tensors

        if (tensor := tensors.over(raw, start, strides, stored)) is None:
            return None
        part = tensor.detach()[once]
        return tensor, lambda: tensors.update(part, stored[once])


def _candidates(loose: list[tuple[Node, Any]]) -> list[tuple[Node, Any]]:
    """Without NumPy's arrays that own their memory and have no view, as in a long history."""
    others = [pair for pair in loose if type(pair[1]) is not np.ndarray or pair[1].base is not None]
    # A tensor over NumPy's memory does not say whose it is, but cannot be resized.
    tensors = (array for node, array in others if node["type"] == "tensor")
    if all(tensor.untyped_storage().resizable() for tensor in tensors):
        viewed = {id(array) for _, array in others} | {id(_owner(array)) for _, array in others}
        loose = [pair for pair in loose if id(pair[1]) in viewed]
    return [pair for pair in loose if _can_share(pair[1])]


def _can_share(array: Any) -> bool:
    is_lazy = not isinstance(array, np.ndarray) and (array.is_conj() or array.is_neg())
    return bool(array.nbytes) and not is_lazy


def _overlapping(ranges: list[Any]) -> Iterator[list[Any]]:
    """Groups of (device, low, high, anything), each of which covers one stretch of memory."""
    group: list[Any] = []
    end = 0
    for each in sorted(ranges, key=lambda each: each[:2]):
        if group and (each[0] != group[0][0] or each[1] >= end):
            yield group
            group, end = [], 0
        group.append(each)
        end = max(end, each[2])
    if group:
        yield group


def _home(low: int, high: int, nearby: list[Origin]) -> Origin | None:
    """One that spans the view is best, since nothing else about its allocation need be the same."""
    found = None
    for each in nearby:
        first, last = each.span.bounds()
        if first <= low and high <= last:
            return each
        if each.allocation[0] <= low and high <= each.allocation[1]:
            found = found or each
    return found


def _owner(array: Any) -> Any:
    """The tensor or array whose memory a view is part of."""
    owner = base = array
    while tree.kind_of(base) is not tree.TENSOR and base is not None:
        base = getattr(base, "base", None)  # `as_strided` puts another object in the chain.
        if isinstance(base, np.ndarray) or tree.kind_of(base) is tree.TENSOR:
            owner = base
    return owner


def _holder(array: Any) -> Any:
    """What lives exactly as long as its allocation."""
    return owner if isinstance(owner := _owner(array), np.ndarray) else owner.untyped_storage()


def _allocation(array: Any) -> tuple[int, int]:
    if isinstance(owner := _owner(array), np.ndarray):
        return span(owner).bounds()
    first = span(owner).address - owner.storage_offset() * owner.element_size()
    return first, first + owner.untyped_storage().nbytes()


def _of_home(block: dict[str, Any], home: Any) -> tuple[Any, int] | None:
    if home is not None:
        at, allocation, owner = span(home), _allocation(home), _owner(home)
        around = [each - at.address for each in allocation]
        if list(at.strides) == list(block["strides"]) and block.get("around", around) == around:
            if not isinstance(owner, np.ndarray):
                from trimtab.checkpoints import tensors

                return tensors.whole(owner), -around[0]
            if (flat := owner.ravel("K")).base is not None:  # Else it had to be copied.
                return np.asarray(flat).view(np.uint8), -around[0]
    log.warning(
        "%s is laid out otherwise than when it was saved, so views of it come back as copies",
        block["home"],
    )
    return None


def _allocate(block: dict[str, Any], device: Any) -> Any:
    if not block["torch"]:
        return np.zeros(block["size"], np.uint8)
    torch = importlib.import_module("torch")
    return torch.zeros(block["size"], dtype=torch.uint8, device=device or HOST)
