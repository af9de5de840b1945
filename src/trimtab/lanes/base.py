"""Raised within a run, to have its task placed again. The program never sees them."""


class MustRunWhole(Exception):
    """A piece did more to an updated argument than add to its gradients."""


class MustRunOn(Exception):
    """The body needs something that is on one device, and does not move."""

    def __init__(self, device: int, reason: str) -> None:
        super().__init__(
            f"runs on {f'cuda:{device - 1}' if device else 'the CPU'}, because {reason}."
        )
        self.device = device
