"""Lets `torch.UntypedStorage` allocate on a device, which `deepcopy` and `torch.load` need.

A CPU-only build has that branch of the constructor compiled out.
"""

from typing import Any

import torch


def allow_cuda(storage_class: Any) -> None:
    """Wrap the constructor of `torch.UntypedStorage`."""
    construct = storage_class.__new__

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return construct(cls, *arguments, **options)
        contents = arguments[0] if arguments else 0  # a size, or a sequence of bytes
        make: Any = torch.empty if isinstance(contents, int) else torch.tensor
        with torch._C._DisableTorchDispatch():  # a storage is real even among fake tensors
            return make(contents, dtype=torch.uint8, device=device).untyped_storage()

    storage_class.__new__ = staticmethod(new)
