"""One call of an operator, which can be launched more than once."""

from typing import Any

import torch

from trimtab.pager.operators import Operator, tensors_in

_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Call:
    __slots__ = ("args", "keys", "kwargs", "operator")

    def __init__(
        self, operator: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.operator, self.keys, self.args, self.kwargs = operator, keys, args, kwargs

    def argument(self, place: int) -> Any:
        return (
            self.args[place]
            if place < len(self.args)
            else self.kwargs.get(self.operator.names[place])
        )

    def with_cpu_kernel(self) -> "Call":
        return Call(self.operator, _CPU, self.args, self.kwargs)

    def values(self) -> list[Any]:
        return [*self.args, *self.kwargs.values()]

    def result_device(self) -> torch.device:
        device: torch.device | None = self.kwargs.get("device")
        if device is None:
            device = next((each.device for each in tensors_in(self.values())), torch.device("cuda"))
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device

    def devices(self) -> list[int]:
        """The cards that it may allocate on, that of its results first."""
        found = [self.result_device(), *(each.device for each in tensors_in(self.values()))]
        indexes = dict.fromkeys(device.index for device in found if device.type == "cuda")
        return list(indexes) or [torch.cuda.current_device()]

    def is_download(self) -> bool:
        if not self.operator.is_copy:
            return False
        device = self.args[0].device if len(self.args) > 1 else self.kwargs.get("device")
        return device is not None and device.type == "cpu"
