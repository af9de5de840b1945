"""What an operator that ran out of memory may have changed already, and how to put it back."""

import torch

from trimtab.pager.call import Call


class SideEffects:
    __slots__ = ("_generator", "_state", "_statistics")

    def __init__(self, call: Call) -> None:
        operator = call.operator
        self._generator: torch.Generator | None = None
        self._statistics: list[tuple[torch.Tensor, torch.Tensor]] = []
        if operator.draws:
            given = (x for x in call.values() if isinstance(x, torch.Generator))
            default = torch.cuda.default_generators[call.devices()[0]]
            self._generator = next(given, default)
            self._state = self._generator.get_state()
        if operator.statistics and (
            "training" not in operator.names or call.argument(operator.names.index("training"))
        ):
            tensors = (call.argument(place) for place in operator.statistics)
            self._statistics = [(each, each.clone()) for each in tensors if each is not None]

    def undo(self) -> None:
        if self._generator is not None:
            self._generator.set_state(self._state)
        for tensor, saved in self._statistics:
            tensor.copy_(saved)
