"""The global random generators of Python, NumPy and PyTorch, as plain values."""

import random
import sys
import zlib
from typing import Any

import numpy as np

from trimtab import reporting


def get(gpu: Any) -> dict[str, Any]:
    """`gpu` is the device that the state's tensors are on, if any."""
    states: dict[str, Any] = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }
    if (torch := imported_torch()) is not None:
        states["torch"] = get_torch(torch.default_generator)
        if torch.cuda.is_initialized():
            states["cuda"] = [get_torch(each) for each in torch.cuda.default_generators]
            states["card"] = _card(torch, gpu)
            states["leasing"] = reporting.is_leasing
    return states


def put(states: dict[str, Any], gpu: Any) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    if (torch := imported_torch()) is None or "torch" not in states:
        return
    put_torch(torch.default_generator, states["torch"])
    # A child that was forked after CUDA began cannot use it.
    if "cuda" in states and torch.cuda.is_available() and not torch.cuda._is_in_bad_fork():
        if states.get("leasing"):
            # Or its job would take the start of CUDA for plain PyTorch's, and reserve a whole card.
            reporting.leases_for_itself()
        # This makes no context. Left for later, a state would be overwritten by the program's
        # `manual_seed`, since PyTorch applies seeds after all its other deferred calls.
        torch.cuda.init()
        saved = dict(enumerate(states["cuda"]))
        # The numbers follow the work to its new card.
        old, new = states["card"], _card(torch, gpu)
        saved[old], saved[new] = saved.get(new), saved[old]
        for index, generator in enumerate(torch.cuda.default_generators):
            if saved.get(index) is not None:
                put_torch(generator, saved[index])


def is_global(generator: Any) -> bool:
    torch = imported_torch()
    known = random.getstate.__self__, np.random.get_state.__self__  # type: ignore[attr-defined]
    return any(generator is each for each in (*known, torch and torch.default_generator))


def get_torch(generator: Any) -> tuple[str, bytes]:
    return generator.device.type, generator.get_state().numpy().tobytes()


def put_torch(generator: Any, saved: tuple[str, bytes]) -> None:
    torch = sys.modules["torch"]
    device, state = saved
    if device == generator.device.type and len(state) == len(generator.get_state()):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    else:
        # Another algorithm cannot go on with the same numbers, but it need not repeat old ones.
        generator.manual_seed(zlib.crc32(state))


def _card(torch: Any, gpu: Any) -> int:
    is_cuda = gpu is not None and gpu.type == "cuda"
    return int(gpu.index if is_cuda else torch.cuda.current_device())


def imported_torch() -> Any:
    torch = sys.modules.get("torch")
    # Another thread may be importing it.
    return torch if hasattr(torch, "default_generator") and hasattr(torch, "cuda") else None
