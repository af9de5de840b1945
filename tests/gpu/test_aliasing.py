"""A handle's object gains and loses arrays while its tasks run."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import trimtab as tt

pytestmark = pytest.mark.gpu


class TestAliasing:
    @pytest.mark.parametrize("again", ["plain", "handle"])
    def test_memory_that_it_has_let_go_is_no_longer_its_own(self, again):
        memory = np.zeros(4, np.float32)  # Each tensor made from it has the same addresses.
        handle = tt.data({"total": torch.from_numpy(memory)})

        @tt.task(updates="state", on="cuda:0")
        def add(state, x):
            state["total"] = state["total"] + x

        for _ in range(2):
            add(handle, torch.ones(4))
        tt.task(lambda state: None, updates="state", on="cpu")(handle)
        memory[:] = 5
        x = torch.from_numpy(memory)
        add(handle, tt.data(x) if again == "handle" else x)
        assert handle.get()["total"].tolist() == [7] * 4

    @pytest.mark.parametrize("replaced_by", ["a task", "the program"])
    def test_a_new_weight_with_the_id_of_an_old_tensor_is_no_part_of_it(self, replaced_by):
        def renew(state):
            state[:] = [nn.Parameter(torch.zeros(1)) for _ in state]

        state = [nn.Parameter(torch.zeros(1)) for _ in range(50)]
        handle = tt.data(state)
        if replaced_by == "a task":
            tt.task(renew, updates="state", on="cpu")(handle)
        else:
            renew(state)
        gc.collect()
        other = tt.data([nn.Parameter(torch.zeros(1)) for _ in range(500)])
        assert other._store is not handle._store

    @pytest.mark.parametrize("lives", ["cpu", "cuda:0"])
    @pytest.mark.parametrize("on", ["any", "cpu", "cuda:0"])
    def test_an_argument_that_a_body_has_kept_can_be_passed_again(self, on, lives):
        handle, x = tt.data({"total": torch.zeros(4), "kept": []}), torch.ones(4, device=lives)

        @tt.task(updates="state", on=on)
        def keep(state, x):
            state["kept"].append(x)
            state["total"] += x

        for _ in range(8):
            keep(handle, x)
        state = handle.get()
        assert state["total"].tolist() == [8] * 4 and x.device == torch.device(lives)
        assert [kept.tolist() for kept in state["kept"]] == [[1] * 4] * 8
