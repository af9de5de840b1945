"""The stand-ins for arrays in files. A run gets their rows as NumPy's."""

from collections.abc import Callable
from typing import Any

from trimtab.backends.numpy import NumPyArrays, dtype_obstacle
from trimtab.values.arrays import ArrayInfo


class FileArrays(NumPyArrays):
    def info(self, file: Any) -> ArrayInfo:
        return ArrayInfo(file.nbytes, file.dtype.str, 0, file.obstacle or dtype_obstacle(file))

    def addresses(self, file: Any) -> Any:
        return None if file.memory is None else super().addresses(file.memory)

    def weak_memory(self, file: Any) -> Callable[[], object | None]:
        return super().weak_memory(file.memory)
