import gc

import pytest
import torch
from cards import REAL

import trimtab as tt
from trimtab import pager


@pytest.fixture(autouse=True)
def repeatable(clean_cards):
    """A real card's fastest kernels add in any order. Afterwards the pager has let go."""
    torch.use_deterministic_algorithms(REAL, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    gc.collect()
    with tt.paging():
        assert pager.figures().out == 0


@pytest.fixture
def same_when_paged():
    """Runs a program with room, and then in a share of its peak."""

    def check(program, share=1 / 3):
        def run():
            gc.collect()
            torch.cuda.empty_cache()
            torch.manual_seed(0)
            return program()

        torch.cuda.reset_peak_memory_stats()
        expected = run()
        peak = torch.cuda.max_memory_allocated()
        before = pager.figures()
        with tt.paging(gpu_memory=int(peak * share)):
            torch.cuda.reset_peak_memory_stats()
            got = run()
            assert torch.cuda.max_memory_reserved() <= peak * share
        after = pager.figures()
        assert after.uploaded > before.uploaded and after.on_cpu == before.on_cpu
        same(got, expected)

    return check


def same(got, expected):
    if isinstance(expected, torch.Tensor):
        assert got.dtype == expected.dtype and torch.equal(got, expected)
    elif isinstance(expected, dict):
        same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            same(*pair)
    else:
        assert got == expected
