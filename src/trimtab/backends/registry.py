"""Which back end knows which classes. None loads its library before the program has."""

import functools

from trimtab.backends.base import Backend
from trimtab.backends.files import FileArrays
from trimtab.backends.numpy import NumPyArrays
from trimtab.backends.torch.modes import Modes, capture_modes, cuda_has_started, reset_grad_mode
from trimtab.values import arrays, models, tree

__all__ = ["Modes", "capture_modes", "cuda_has_started", "gpu", "reset_grad_mode"]

#: The module that the back end for GPUs needs.
GPU_LIBRARY = "torch"


@functools.cache
def gpu() -> Backend:
    """It imports PyTorch, which takes seconds, so ask only for work that needs it."""
    from trimtab.backends.torch.backend import TorchBackend

    return TorchBackend()


def _tensors() -> arrays.ArrayKind:
    from trimtab.backends.torch.arrays import Tensors

    return Tensors()


def _models() -> models.ModelKind:
    from trimtab.backends.torch.models import Models

    return Models()


arrays.register("numpy.ndarray", tree.ARRAY, NumPyArrays)
arrays.register("trimtab.values.files.FileArray", tree.ARRAY, FileArrays)
arrays.register("torch.Tensor", tree.TENSOR, _tensors)
models.register("torch.nn.modules.module.Module", _models)
models.register("torch.optim.optimizer.Optimizer", _models)
models.register("torch.optim.lr_scheduler.LRScheduler", _models)
models.register("torch.amp.grad_scaler.GradScaler", _models)
arrays.HOST_BOUND_FIELDS["torch.nn.utils.rnn.PackedSequence"] = "batch_sizes"
tree.register("torch.Size", tree.SCALAR)
tree.register("torch.dtype", tree.SCALAR)
tree.register("torch.device", tree.SCALAR)
