"""An attempt that fails on a card after all its work leaves no trace in the one that follows."""

import pytest
import torch
import trimtab_emulator as emulator
from reference import reaches, state
from reference.families import FAMILIES

import trimtab as tt

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("handles", [False, True])]

UPDATES = ("model", "optimizer")


class Trainer:
    """Its step ends with `mishap`, if it is told to, by when everything has been updated."""

    def __init__(self, mishap, handles=False):
        torch.manual_seed(0)
        family = FAMILIES["tied"]
        self.batch, model = family.batch(), family.model()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        warm_up, average = reaches.WarmUp(optimizer), reaches.Average(model, model.head, optimizer)

        def step(model, optimizer, batch, is_unlucky):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"]).backward()
            warm_up.step()
            average.after_step()
            if is_unlucky:
                mishap(batch["x"])
            return str(batch["x"].device)

        self.body, self.objects = step, (model, optimizer, warm_up, average)
        self.handles = [tt.data(model), tt.data(optimizer)] if handles else []

    def train(self, step, steps, *, is_unlucky=False):
        """Where each step ended."""
        passed = self.handles or self.objects[:2]
        return [step(*passed, self.batch, is_unlucky) for _ in range(steps)]

    def assert_trained_for(self, steps):
        for handle in self.handles:
            handle.get()
        plain = Trainer(None)
        plain.train(plain.body, steps)
        state.assert_same(self.objects, plain.objects)
        assert state.on_cards(objects=self.objects) == []


def run_out_of_memory(x):
    if x.is_cuda:
        emulator.fail_allocations(x.device.index)
        x.clone()


def mix_devices(x):
    x + torch.ones(x.shape)


@pytest.mark.emulator
@pytest.mark.parametrize("steps_before", [0, 1, 8])
def test_a_retry_on_the_card(handles, steps_before):
    failures = emulator.stats(0)["ooms"] + 1
    trainer = Trainer(
        lambda x: emulator.stats(0)["ooms"] < failures and run_out_of_memory(x), handles
    )
    step = tt.task(trainer.body, updates=UPDATES, on="cuda:0")
    trainer.train(step, steps_before)
    assert trainer.train(step, 2, is_unlucky=True) == ["cuda:0"] * 2
    assert emulator.stats(0)["ooms"] == failures
    trainer.assert_trained_for(steps_before + 2)


@pytest.mark.parametrize(
    "mishap",
    [mix_devices, pytest.param(run_out_of_memory, marks=pytest.mark.emulator)],
)
def test_a_retry_on_the_cpu(handles, mishap, caplog):
    trainer = Trainer(mishap, handles)
    body = trainer.body

    def warm(model, optimizer, batch, is_unlucky):
        """Another function, so that the step is still unmeasured, and is tried on a card."""
        return body(model, optimizer, batch, is_unlucky)

    trainer.train(tt.task(warm, updates=UPDATES, on="cuda:0"), 2)
    step = tt.task(trainer.body, updates=UPDATES, page=False)
    assert trainer.train(step, 1, is_unlucky=True) == ["cpu"]
    assert any(name == "trimtab" and "CPU" in text for name, _, text in caplog.record_tuples)
    trainer.assert_trained_for(3)
