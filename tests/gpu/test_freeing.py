"""A handle may be freed at any moment, on any thread."""

import gc
import threading
import types

import pytest
import torch
from cards import cards
from support import eventually, run, script
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu

bump = tt.task(lambda x: x.add_(1).dim(), updates="x", on="cuda:0")


def in_a_cycle(handle):
    owner = types.SimpleNamespace(handle=handle)
    owner.itself = owner
    return handle


def test_the_collector_loses_no_update_even_if_only_the_memory_is_still_held():
    matrix = torch.zeros(3, 4)
    bump(in_a_cycle(tt.data(matrix[1])))
    gc.collect()
    eventually(lambda: matrix.sum() == 4 and cards.allocated(0) == 0)


def test_the_next_line_after_dropping_a_handle_finds_its_object_at_home():
    x = torch.zeros(4)
    for count in range(1, 30):
        bump(tt.data(x))
        assert x.numpy()[0] == count


def test_the_collector_may_run_anywhere():
    matrix, before = torch.zeros(4, 25, 8), gc.get_threshold()

    def work(rows):
        for row in rows:
            bump.submit(in_a_cycle(tt.data(row)))

    gc.freeze()  # Or each collection would go through all of PyTorch.
    gc.set_threshold(20, 1, 1)
    try:
        with tt.Runtime():
            threads = [threading.Thread(target=work, args=(rows,)) for rows in matrix]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        gc.set_threshold(*before)
        gc.unfreeze()
    assert (matrix == 1).all()


def test_a_failure_in_coming_home_stops_nothing_else():
    class Stubborn(nn.Linear):
        def _apply(self, fn):
            if getattr(self, "refuses", False):
                raise OSError("it stays")
            return super()._apply(fn)

    refuse = tt.task(lambda m: setattr(m, "refuses", True), updates="m", on="cuda:0")
    kept, other = tt.data(Stubborn(2, 2)), tt.data(torch.zeros(1))
    refuse(kept), refuse(tt.data(Stubborn(2, 2))), bump(other)
    with pytest.raises(OSError, match="it stays"):
        kept.get()
    bump(other)
    assert other.get() == 2


def test_a_forked_child_frees_the_parents_handles_and_makes_its_own(tmp_path):
    source = """
        import gc, os, numpy as np, pytest, torch, trimtab as tt

        total = tt.task(lambda x: float(x.sum()), on="cpu")
        table, x = np.ones(4), torch.zeros(4)
        handles = [tt.data(table), tt.data(x)]
        total(handles[0])
        tt.task(lambda x: x.add_(1).dim(), updates="x", on="gpu")(handles[1])
        if os.fork() == 0:
            own = total(tt.data(table))
            with pytest.raises(tt.TrimtabError, match="stay with the parent"):
                handles[0].get()
            handles.clear()
            gc.collect()
            os._exit(int(own + total(tt.data(table))))
        print(os.waitstatus_to_exitcode(os.wait()[1]), handles[1].get().sum().item())
    """
    assert run(script(tmp_path, source)).stdout == "8 4.0\n"
