"""The fine-tuning example, with a real process that takes its card and gives it back."""

import re
import runpy
import sys

import pytest
import torch
from support import ROOT, emulate, run

EXAMPLE = ROOT / "examples" / "finetune.py"
STEPS = 6


@pytest.fixture(scope="module")
def undisturbed():
    """The losses and the final accuracy in plain PyTorch."""
    names = runpy.run_path(str(EXAMPLE))
    training, held_out = names["load_text"]()
    model, optimizer = names["load_model"]()
    batches = names["batches"](training, STEPS)
    losses = [names["learn"](model, optimizer, batch) for batch in batches]
    with torch.no_grad():
        return losses, (model(held_out).argmax(1) == held_out["topic"]).float().mean().item()


def finetune(undisturbed, *options):
    """Run it, check what it learned, and return what happened, in order."""
    command = [*emulate("768MiB"), sys.executable, str(EXAMPLE), "--steps", str(STEPS), *options]
    output = run(command).stdout
    losses, accuracy = undisturbed
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert printed == pytest.approx(losses, abs=1e-3)
    before, after = (int(percent) / 100 for percent in re.findall(r"accuracy (\d+)%", output))
    assert before < after == pytest.approx(accuracy, abs=0.006)
    return re.findall(r"(?:(?<=  on )\S+|took|waiting|ended)", output)


def test_steps_move_to_the_cpu_while_the_card_is_taken(undisturbed):
    events = [event for event in finetune(undisturbed, "--neighbour", "60") if event != "waiting"]
    assert events[0] == "cuda:0"
    # An emulated card is no faster than the CPU, so the other steps may rightly run on either.
    assert events[2:6] == ["took", "cpu", "cpu", "ended"]


def test_steps_that_need_the_card_resume_when_it_is_given_back(undisturbed):
    events = finetune(undisturbed, "--neighbour", "2", "--on", "gpu")
    two_steps = ["cuda:0", "cuda:0"]
    assert events == [*two_steps, "took", "waiting", *two_steps, "ended", *two_steps]
