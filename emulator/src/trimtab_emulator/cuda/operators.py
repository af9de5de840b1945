"""Operators that PyTorch picks for CUDA tensors and that have no usable CPU kernel."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

# Answering no keeps PyTorch off paths that need cuDNN, MIOpen or nested tensors.
_FAST_PATH_CHECKS = (
    "_nested_tensor_from_mask_left_aligned",
    "_use_cudnn_ctc_loss",
    "_use_cudnn_ctc_loss.Tensor",
    "_use_miopen_ctc_loss",
    "_use_miopen_ctc_loss.Tensor",
)


@functools.cache  # also keeps the library alive, and with it the registrations
def register() -> torch.library.Library:
    """Give the operators below to the dispatcher."""
    library = torch.library.Library("aten", "IMPL", "CUDA")
    for name, function in {
        "native_dropout": _dropout,
        # The CPU's has no data, which a device tensor cannot say.
        "_efficientzerotensor": torch.zeros,
        "_softmax": functools.partial(_softmax, torch._softmax),
        "_log_softmax": functools.partial(_softmax, torch._log_softmax),
        "_softmax_backward_data": functools.partial(
            _softmax_backward, torch._softmax_backward_data, "grad_input"
        ),
        "_log_softmax_backward_data": functools.partial(
            _softmax_backward, torch._log_softmax_backward_data, "out"
        ),
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    }.items():
        library.impl(name, function)
    for name in _FAST_PATH_CHECKS:
        library.impl(name, lambda *arguments: False)
    return library


def _dropout(values: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    # The CPU's kernel takes no generator, so it would draw from the host's.
    if train is False:
        return values.clone(), torch.ones_like(values, dtype=torch.bool)
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(1 - p)
    return (values * mask).mul_(1 / (1 - p) if p < 1 else 0), mask


def _softmax(
    kernel: Callable[..., Tensor], values: Tensor, dim: int, half_to_float: bool
) -> Tensor:
    # The CPU's kernels cannot change the dtype on the way, which autocast asks of CUDA's.
    values = values.float() if half_to_float else values
    return kernel(values, dim, False, out=values.new_empty(values.shape))


def _softmax_backward(
    kernel: Callable[..., Tensor],
    out_name: str,
    grad: Tensor,
    output: Tensor,
    dim: int,
    input_dtype: torch.dtype,
) -> Tensor:
    result = kernel(grad, output, dim, grad.dtype, **{out_name: grad.new_empty(grad.shape)})
    return result.to(input_dtype)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    new_cell = forget.sigmoid_() * cell + admit.sigmoid_() * candidate.tanh_()
    # The gates, now activated in place, are the workspace of the backward pass.
    return emit.sigmoid_() * new_cell.tanh(), new_cell, gates


def _lstm_cell_backward(
    hidden_grad: Tensor | None,
    cell_grad: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    admit, forget, candidate, emit = gates.chunk(4, dim=1)
    squashed = new_cell.tanh()
    if hidden_grad is None:
        hidden_grad = torch.zeros_like(cell)
    total = hidden_grad * emit * (1 - squashed * squashed)
    if cell_grad is not None:
        total += cell_grad
    parts = [
        total * candidate * admit * (1 - admit),
        total * cell * forget * (1 - forget),
        total * admit * (1 - candidate * candidate),
        hidden_grad * squashed * emit * (1 - emit),
    ]
    gates_grad = torch.cat(parts, dim=1)
    return gates_grad, total * forget, gates_grad.sum(0) if has_bias else None


def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_keep, input_new = _biased(input_gates, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_keep, hidden_new = _biased(hidden_gates, hidden_bias).chunk(3, dim=1)
    reset = (input_reset + hidden_reset).sigmoid_()
    keep = (input_keep + hidden_keep).sigmoid_()
    new = (input_new + reset * hidden_new).tanh_()
    workspace = torch.cat([reset, keep, new, hidden, hidden_new], dim=1)
    return new + keep * (hidden - new), workspace


def _gru_cell_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    reset, keep, new, hidden, hidden_new = workspace.chunk(5, dim=1)
    new_grad = grad * (1 - keep) * (1 - new * new)
    keep_grad = grad * (hidden - new) * keep * (1 - keep)
    reset_grad = new_grad * hidden_new * reset * (1 - reset)
    input_grad = torch.cat([reset_grad, keep_grad, new_grad], dim=1)
    hidden_grad = torch.cat([reset_grad, keep_grad, new_grad * reset], dim=1)
    if not has_bias:
        return input_grad, hidden_grad, grad * keep, None, None
    return input_grad, hidden_grad, grad * keep, input_grad.sum(0), hidden_grad.sum(0)
