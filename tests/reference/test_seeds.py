"""Seeded programs end the same with trimtab as with `.to()` written by hand.

TRIMTAB_TEST_SEEDS=1000 tries that many seeds of each kind. A test's id is its seed.
"""

import os
import pprint
import types

import pytest
from cards import cards
from reference import plans, state
from reference.programs import Reading, Training
from reference.runners import ByHand, Plain, WithTrimtab

pytestmark = [
    pytest.mark.gpu,
    # A scheduler in the body may come before the optimiser's step in the caller's lines.
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]


def seeds(usually):
    return pytest.mark.parametrize("seed", range(int(os.getenv("TRIMTAB_TEST_SEEDS", usually))))


@seeds(27)
def test_reading(seed):
    check(Reading, plans.reading(seed, cards.count()))


@seeds(36)
def test_training(seed):
    check(Training, plans.training(seed, cards.count()))


@pytest.mark.emulator
@seeds(18)
def test_training_that_runs_out_of_memory(seed):
    check(Training, plans.training(seed, cards.count(), faults=True))


def check(kind, plan):
    print(pprint.pformat(plan, compact=True, width=100))  # pytest shows it for any failure.
    plain, by_hand = run(kind, plan, Plain()), run(kind, plan, ByHand())
    state.assert_none(
        state.differences(by_hand.state, plain.state),
        f"Seed {plan.seed} is at fault, not trimtab: by hand, it differs from the plain program",
    )

    ours, seed = run(kind, plan, WithTrimtab()), f"Seed {plan.seed}"
    state.assert_none(state.differences(ours.state, by_hand.state), f"{seed} differs")
    state.assert_none(ours.on_cards, f"{seed} left tensors on a card")
    # A program replaces some of its own tensors, such as gradients. The rest must stay put.
    state.assert_none(sorted(ours.changed - plain.changed), f"{seed} replaced objects or memory")
    state.assert_none(misplaced(ours.program), f"{seed} had its model in the wrong place")
    assert not ours.program.faults.pending()


def misplaced(program):
    for step, (on, device) in enumerate(zip(program.plan.places, program.devices, strict=True)):
        if on not in ("any", device):
            yield f"on {device} in step {step}, which asked for {on}"
    for step, device in enumerate(program.devices_after):
        is_handle = "model" in program.plan.handles
        if is_handle and not program.updates:
            continue  # It may have been read through a replica, or in place.
        if device != (program.devices[step] if is_handle else "cpu"):
            yield f"on {device} after step {step}, which ran on {program.devices[step]}"


def run(kind, plan, runner):
    program = kind(plan, runner)
    places = state.Places(**program.objects())
    program.run()
    everything = {"results": program.results, "logged": program.logged, **program.objects()}
    return types.SimpleNamespace(
        program=program,
        state=state.snapshot(**everything),
        on_cards=state.on_cards(**everything),
        changed=places.changed(),
    )
