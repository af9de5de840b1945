"""The modes of the caller's thread that a task inherits. This module does not import torch."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple


class Modes(NamedTuple):
    grad: bool
    inference: bool
    #: The dtype to autocast to, on the CPU and on a GPU.
    autocast: tuple[Any, Any] | None

    @contextmanager
    def applied(self) -> Iterator[None]:
        torch = sys.modules["torch"]
        with ExitStack() as stack:
            # Entering it, even to leave it off, resets autograd's choice of thread.
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            if self.autocast is not None:
                stack.enter_context(torch.autocast("cpu", self.autocast[0]))
                if torch.cuda.is_initialized():
                    stack.enter_context(torch.autocast("cuda", self.autocast[1]))
            yield


def capture_modes() -> Modes | None:
    """This thread's modes, or None if they are the defaults."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "autocast"):  # Another thread may be importing it.
        return None
    grad = torch.is_grad_enabled()
    cpu, gpu = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    inference = torch.is_inference_mode_enabled()
    if grad and not (cpu or gpu or inference):
        return None
    autocast = None
    if cpu or gpu:
        # The caller cannot know where the task will run, so one device's setting serves both.
        autocast = (
            torch.get_autocast_dtype("cpu" if cpu else "cuda"),
            torch.get_autocast_dtype("cuda" if gpu else "cpu"),
        )
    return Modes(grad, inference, autocast)


def reset_grad_mode(enabled: bool) -> None:
    """A body that switches it must not do so for what comes next on its thread."""
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "autocast") and torch.is_grad_enabled() != enabled:
        torch.set_grad_enabled(enabled)


def cuda_has_started() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "is_initialized", bool)())
