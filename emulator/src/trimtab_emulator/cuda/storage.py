"""Lets `torch.UntypedStorage` allocate on a device, for `deepcopy`, `torch.load` and FSDP.

A CPU-only build has those branches of the constructor and of `resize_` compiled out.
"""

from typing import Any

import torch


def allow_cuda(storage_class: Any) -> None:
    """Wrap those two methods of `torch.UntypedStorage`."""
    construct, resize = storage_class.__new__, storage_class.resize_

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return construct(cls, *arguments, **options)
        contents = arguments[0] if arguments else 0  # a size, or a sequence of bytes
        make: Any = torch.empty if isinstance(contents, int) else torch.tensor
        with torch._C._DisableTorchDispatch():  # a storage is real even among fake tensors
            return make(contents, dtype=torch.uint8, device=device).untyped_storage()

    def resize_(self: Any, nbytes: int) -> Any:
        if self.device.type != "cuda":
            return resize(self, nbytes)
        if not self.resizable():
            raise RuntimeError("Trying to resize storage that is not resizable")
        other, kept = new(storage_class, nbytes, device=self.device), min(nbytes, self.nbytes())
        with torch._C._DisableTorchDispatch():
            to, of = (torch.empty(0, dtype=torch.uint8, device=self.device) for _ in range(2))
            to.set_(other)[:kept].copy_(of.set_(self)[:kept])
        self._swap_data_ptr_(new(storage_class, 0, device=self.device))  # Other sizes must match.
        self._swap_data_ptr_(other)
        return self

    storage_class.__new__, storage_class.resize_ = staticmethod(new), resize_
