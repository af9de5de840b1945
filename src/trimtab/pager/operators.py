"""Which of PyTorch's operators the pager intercepts, and what it must know of each."""

import enum
import functools
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C
#: Dense tensors first. The kernels of the others reach into dense ones without the dispatcher.
KEYS = ("CUDA", "SparseCUDA", "SparseCsrCUDA", "NestedTensorCUDA")
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
#: These touch no data and make no storage, though their schemas do not say that they are views.
_METADATA = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift", "record_stream"),
    *("is_pinned", "is_same_size", "is_set_to", "_has_same_storage_numel", "_fused_sdp_choice"),
    *("_nnz", "_dimI", "_dimV", "sparse_dim", "dense_dim", "is_coalesced", "_coalesced_"),
}
#: These only make or copy values, so the CPU gives the same bits.
_EXACT = ("empty", "new_", "zero", "ones", "full", "fill_", "copy_", "_to_copy", "clone", "resize_")
#: Arguments that kernels write to, though their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")
_WORKSPACES = ("dropout_state", "reserve")
_SEQUENCES = (list, tuple)
_LISTWISE = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")


class Trait(enum.IntFlag):
    """The values are those of guard.cpp."""

    #: It draws random numbers, so a second try needs the generator put back.
    DRAWS = 1
    #: It is best not run twice, so a failure inside it is handled at the inner operator.
    RESUMES = 2
    #: It goes on using its operands after it has returned, on a stream of its own.
    COLLECTIVE = 4
    #: cuDNN answers a failed allocation with another algorithm, which rounds differently.
    CONVOLUTION = 8


class Operator:
    """One overload, such as `aten::add.Tensor`."""

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        schema = overload._schema
        namespace, _, name = schema.name.partition("::")
        self.name: str = schema.name
        arguments = schema.arguments
        self.names = [argument.name for argument in arguments]
        kinds = [str(argument.type) for argument in arguments]
        #: The places of arguments that may be numbers, which PyTorch had wrapped as tensors.
        self.single = [i for i, kind in enumerate(kinds) if kind in ("Tensor", "Optional[Tensor]")]
        is_forward = "backward" not in name and "no_" not in name
        #: The places of running statistics, such as BatchNorm's, which a second try needs put back.
        self.statistics = [i for i, n in enumerate(self.names) if n in _STATISTICS and is_forward]
        declared = [each.alias_info is not None and each.alias_info.is_write for each in arguments]
        if any(result.alias_info is None for result in schema.returns):
            # It may write first, and only then allocate its results.
            kept = [i for i in self.single if declared[i] and self.names[i] != "noise"]
            self.statistics = sorted({*self.statistics, *kept})
        written = [
            declared[i] or argument.name in _WORKSPACES or i in self.statistics
            for i, argument in enumerate(arguments)
        ]
        self._resizes = "resize" in name
        uses_shape_only = name.startswith("new_") or (name.endswith("_like") and not any(written))
        #: Each argument that holds tensors: its place, and whether it is written.
        self.operands = [(i, written[i]) for i, kind in enumerate(kinds) if "Tensor" in kind][
            1 if uses_shape_only else 0 :
        ]
        self.is_exact = name.startswith(_EXACT)
        self.is_copy = name in ("copy_", "_to_copy")
        self.is_listwise = name.startswith(_LISTWISE) and len(schema.returns) <= 1
        traits = Trait(0)
        if torch.Tag.nondeterministic_seeded in overload.tags:
            traits |= Trait.DRAWS | Trait.RESUMES
        if any(written):
            traits |= Trait.RESUMES
        if namespace == "c10d":
            traits |= Trait.COLLECTIVE
        if "convolution" in name:
            traits |= Trait.CONVOLUTION
        self.traits = int(traits)
        # Testing a flag takes as long as a tiny kernel's launch.
        self.draws, self.resumes = Trait.DRAWS in traits, Trait.RESUMES in traits
        self.is_collective = Trait.COLLECTIVE in traits

    def may_grow(self, written: torch.Tensor) -> bool:
        """An empty `out=` argument takes the size of the result."""
        return self._resizes or not written.numel()


@functools.cache
def intercepted() -> list[tuple[Operator, str]]:
    """Each operator that has a kernel for a card, with that kernel's dispatch key.

    Views are left out, since they touch no data, and so are composites that autograd sees
    through, since the operators that they call are here.
    """
    has = _C._dispatch_has_kernel_for_dispatch_key
    found = []
    for full in _C._dispatch_get_all_op_names():
        namespace, _, rest = full.partition("::")
        name, _, variant = rest.partition(".")
        if namespace not in ("aten", "c10d") or name in _METADATA:
            continue
        keys = [key for key in KEYS if has(full, key)]
        is_whole = any(has(full, key) for key in _EXPLICIT) or (
            not has(full, "CompositeImplicitAutograd")
            and _C._dispatch_has_computed_kernel_for_dispatch_key(full, "CUDA")
        )
        if is_whole and "CUDA" not in keys:
            keys.append("CUDA")
        if keys:
            overload = getattr(getattr(getattr(torch.ops, namespace), name), variant or "default")
            is_reshaping = torch.Tag.inplace_view in overload.tags and "resize" not in name
            if not (overload.is_view or is_reshaping):
                operator = Operator(overload)
                found += [(operator, key) for key in keys]
    return found


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The dense tensors on cards that hold the data of `value`, at any depth of lists."""
    if isinstance(value, torch.Tensor):
        if not value.is_cuda:
            return
        layout = value.layout
        if layout is torch.strided:
            yield value
        elif layout is torch.sparse_coo:
            yield from (value._indices(), value._values())
        elif layout in (torch.sparse_csr, torch.sparse_bsr):
            yield from (value.crow_indices(), value.col_indices(), value.values())
        elif layout in (torch.sparse_csc, torch.sparse_bsc):
            yield from (value.ccol_indices(), value.row_indices(), value.values())
    elif isinstance(value, _SEQUENCES):
        for item in value:
            yield from tensors_in(item)
