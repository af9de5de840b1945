"""PyTorch's own samples of each operator, paged at the worst moments, against unpaged results.

Every storage is a page here, however small. Usage: operator_samples.py [SAMPLES [EVERY]], for so
many samples of every so many operators. It prints what differs.
"""

import itertools
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves

from trimtab.pager import policy

policy.LEAST_BYTES = 1

from torch.testing._internal import common_methods_invocations as samples  # noqa: E402

import trimtab as tt  # noqa: E402
from trimtab import pager  # noqa: E402

IS_EMULATED = "emulated" in torch.cuda.get_device_name(0).lower()
#: Their results are not defined, or are compiled for seconds at each call.
LEFT_OUT = ("empty", "jiterator", "resize_", "as_strided")


def dense(values):
    found = (each for each in tree_leaves(values) if isinstance(each, torch.Tensor))
    return [each for each in found if each.is_cuda and each.layout is torch.strided]


def outcome(info, variant, index, disturb):
    """The results, the operands afterwards, the gradients, and the generator's next draw."""
    torch.manual_seed(0)
    has_grad = info.supports_autograd and variant is info.op
    made = info.sample_inputs("cuda", torch.float32, requires_grad=has_grad)
    sample = next(itertools.islice(made, index, None))
    operands = dense([sample.input, sample.args, sample.kwargs])
    disturb(operands)
    results = variant(sample.input, *sample.args, **sample.kwargs)
    wanted = [each for each in dense(results) if each.requires_grad]
    inputs = [each for each in operands if each.requires_grad]
    gradients = ()
    if wanted and inputs:
        seeds = [torch.ones_like(each) for each in wanted]
        disturb(operands + wanted + seeds)
        gradients = torch.autograd.grad(wanted, inputs, seeds, allow_unused=True)
    everything = [results, operands, gradients, torch.rand(1, device="cuda")]
    # A write that the pager had missed would be lost here.
    disturb(dense(everything), fail=False)
    leaves = tree_leaves(everything)
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in leaves]


def differs(got, expected):
    try:
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return True
    return False


def undisturbed(tensors, fail=True):
    pass


def disturbing(after):
    def disturb(tensors, fail=True):
        if IS_EMULATED:
            import trimtab_emulator

            trimtab_emulator.clear_faults(0)
        pager.evict(each.untyped_storage() for each in tensors)
        if IS_EMULATED and fail:
            trimtab_emulator.fail_allocations(0, after=len(tensors) + after)

    return disturb


def watching(after):
    """Nothing is out, so the failure comes to the compiled guard."""

    def disturb(tensors, fail=True):
        if IS_EMULATED:
            import trimtab_emulator

            trimtab_emulator.clear_faults(0)
            if fail:
                trimtab_emulator.fail_allocations(0, after=after)

    return disturb


def main(count=2, every=1):
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(not IS_EMULATED, warn_only=True)
    foreach = [
        getattr(samples, f"foreach_{kind}_op_db") for kind in ("unary", "binary", "pointwise")
    ]
    compared, wrong = 0, []
    for info in [*samples.op_db, *itertools.chain(*foreach)][::every]:
        if any(name in info.name for name in LEFT_OUT):
            continue
        if not info.supports_dtype(torch.float32, "cuda"):
            continue
        for variant, index in itertools.product([info.op, info.inplace_variant], range(count)):
            try:
                expected = outcome(info, variant, 2 * index, undisturbed)
                if differs(outcome(info, variant, 2 * index, undisturbed), expected):
                    continue
            except Exception:  # There is no such sample, or it does not run on this card.
                continue
            for disturb in (watching(index), disturbing(index)):
                compared += 1
                try:
                    with tt.paging():
                        if differs(outcome(info, variant, 2 * index, disturb), expected):
                            wrong.append(f"{info.full_name}, sample {2 * index}: it differs")
                except Exception as error:
                    wrong.append(f"{info.full_name}, sample {2 * index}: {error!r:.300}")
                    watching(0)([], fail=False)
    print(*wrong, f"{len(wrong)} of {compared} differ", sep="\n")
    return not compared or bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
