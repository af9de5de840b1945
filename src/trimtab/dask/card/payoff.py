"""Keeps on the host those stages whose work cannot repay the copies to a card and back.

Learned costs would place them there too, but only after each had paid for the question, which
takes longer than a few additions on a chunk do.
"""

from trimtab.dask.card.stages import Slot, Stage, Stages

#: A chunk's trip over the bus, in passes over it by the cores. Staging it is already one.
_CROSSING = 3


def settle(stages: Stages) -> None:
    """Sizes are not known yet, so all chunks count alike, and what is reduced from one as free."""
    leaders: dict[Stage, Stage] = {}
    wanted_on_host = set(stages.wanted.values())

    def leader(stage: Stage) -> Stage:
        while leaders[stage] is not stage:
            leaders[stage] = leaders[leaders[stage]]
            stage = leaders[stage]
        return stage

    # Stages that share a chunk could leave it on a card, so they are judged together.
    first_users: dict[Slot, Stage] = {}
    for stage in stages:
        if not stage.may_move:
            wanted_on_host.update(stage.inputs)
            continue
        leaders[stage] = stage
        for slot in (*stage.inputs, stage.output):
            leaders[leader(first_users.setdefault(slot, stage))] = leader(stage)

    gains = dict.fromkeys(leaders, 0)
    for stage in leaders:
        # Adding up partial sums is no work. A product may be, if only a short axis was reduced.
        least = 2 if stage.takes_reduced else 1
        gains[leader(stage)] += sum(s.passes for s in stage.steps if s.passes >= least)
    for slot, stage in first_users.items():
        if not slot.is_reduced and (not slot.is_from_card or slot in wanted_on_host):
            gains[leader(stage)] -= _CROSSING
    for stage in leaders:
        if gains[leader(stage)] <= 0:
            stage.keep_on_host()
