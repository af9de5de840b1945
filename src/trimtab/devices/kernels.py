"""Recognises the errors of work that is sound, but that a card's kernels cannot do.

They leave the card usable. The same work may succeed with fewer rows, or on the CPU.
"""

import re
from typing import Literal

from trimtab.errors import TrimtabError

_OF_BATCH = re.compile(
    r"CUDA error: invalid configuration argument"  # A grid with a dimension above 65,535.
    r"|canUse32BitIndexMath|must fit into 32-bit index math"
    r"|unable to find an engine to execute|Unable to find a valid cuDNN algorithm"
    r"|CUDNN_STATUS_NOT_SUPPORTED"
)
_OF_OPERATOR = re.compile(
    r"\"\w+_cuda\w*\" not implemented for '\w+'"
    r"|Could not run '[\w:.]+' with arguments from the 'CUDA' backend"
)


def kernel_limit(error: BaseException) -> Literal["batch", "operator"] | None:
    """What `error` depends on, if it is one of them."""
    if not isinstance(error, RuntimeError) or isinstance(error, TrimtabError):
        return None  # A nested task's failure may quote one.
    text = str(error)
    if _OF_BATCH.search(text):
        return "batch"
    return "operator" if _OF_OPERATOR.search(text) else None
