"""Cuts a plan's tasks into stages: runs of steps that may go to a card, and runs that may not.

Dask fuses the reading of a chunk with what is computed from it, so few whole tasks could move.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from dask.typing import Key

from trimtab.dask.card.steps import Group, Step, Steps, Term
from trimtab.dask.plan import Plan


class Slot(Term):
    """A value that passes between stages. It lives as long as a stage that needs it does.

    A plain array travels in its producer's future instead, so the runtime can leave it on a card.
    """

    __slots__ = (
        "card_uses",
        "future",
        "is_from_card",
        "is_reduced",
        "loan",
        "may_change",
        "uses",
        "value",
    )

    def __init__(self, value: Any = None, *, is_from_card: bool = False) -> None:
        self.value = value
        self.is_from_card = is_from_card
        #: It comes of a reduction, and so is taken to be far smaller than a chunk.
        self.is_reduced = False
        #: Its uses by stages not yet submitted; and its producer's future, while it has any.
        self.uses = 0
        self.future: Future[Any] | None = None
        #: How many stages may take it on a card. If several do, a handle lets them share an upload.
        self.card_uses = 0
        self.loan: Any = None
        #: A function outside the table takes it. That may write to it, unseen by a card's copy.
        self.may_change = False


class Stage:
    __slots__ = ("inputs", "may_move", "output", "steps", "terms")

    def __init__(self, steps: list[Step], slots: dict[Term, Slot]) -> None:
        """`slots` has the results of the task's earlier stages."""
        own = set(steps)
        self.steps = steps
        self.terms = list(dict.fromkeys(t for step in steps for t in step.needs if t not in own))
        self.inputs = [term if isinstance(term, Slot) else slots[term] for term in self.terms]
        entries = [step.entry for step in steps if step.entry is not None]
        self.may_move = bool(entries and self.inputs) and (
            any(slot.is_from_card for slot in self.inputs) or any(e.passes for e in entries)
        )
        self.output = Slot(is_from_card=self.may_move)
        self.output.is_reduced = self.takes_reduced or bool(entries and entries[-1].reduces)
        may_write = any(step.may_write for step in steps)
        for slot in self.inputs:
            slot.may_change |= may_write
            slot.uses += 1
            slot.card_uses += self.may_move

    @property
    def takes_reduced(self) -> bool:
        return bool(self.inputs) and all(slot.is_reduced for slot in self.inputs)

    def keep_on_host(self) -> None:
        self.may_move = False
        for slot in self.inputs:
            slot.card_uses -= 1

    def evaluate(self, inputs: Sequence[Any], do: Callable[[Step, dict[Term, Any]], Any]) -> Any:
        """Each value is let go after its last use, as in the task that Dask made."""
        values = dict(zip(self.terms, inputs, strict=True))
        last_uses = {term: step for step in self.steps for term in step.needs}
        for step in self.steps:
            values[step] = do(step, values)
            for term in step.needs:
                if last_uses[term] is step:
                    del values[term]
        return values[self.steps[-1]]

    def signature(self) -> str:
        """What its cost depends on, beside its arrays. It is the same in every process."""
        numbers = {term: n for n, term in enumerate([*self.terms, *self.steps])}

        def words(argument: Any) -> str:
            if type(argument) is Group:
                return f"[{' '.join(map(words, argument.items))}]"
            if isinstance(argument, Term):
                return f"${numbers[argument]}"
            if type(argument) is tuple:
                return f"({' '.join(map(words, argument))})"
            return argument if type(argument) is str else type(argument).__name__

        def settings(step: Step) -> Iterator[str]:
            yield from map(words, step.args)
            for name, value in sorted(step.kwargs.items()):
                yield f"{name}={value if name in ('axis', 'axes') else words(value)}"

        return "; ".join(f"{step.name} {' '.join(settings(step))}" for step in self.steps)


class Stages:
    def __init__(self, plan: Plan) -> None:
        slots: dict[Key, Slot] = {key: Slot(value) for key, value in plan.data.items()}
        #: By id. The graph keeps those alive.
        constants = {id(slot.value): slot for slot in slots.values()}

        def constant(value: Any) -> Slot:
            return constants.setdefault(id(value), Slot(value))

        #: For each of the plan's tasks, its stages in order. One that only renames has none.
        self.of_task: dict[int, list[Stage]] = {}
        for task, (key, node) in enumerate(zip(plan.keys, plan.nodes, strict=True)):
            found = Steps(node, slots, constant)
            self.of_task[task], slots[key] = _cut(found.steps, found.result)
        self.wanted = {key: slots[key] for key in plan.wanted}
        for slot in self.wanted.values():
            slot.uses += 1

    def __iter__(self) -> Iterator[Stage]:
        return (stage for stages in self.of_task.values() for stage in stages)


def _cut(steps: list[Step], result: Term) -> tuple[list[Stage], Slot]:
    """A stage has one result, so a step that two stages need ends a stage of its own."""
    for step in steps:
        # To upload an array and then slice it could move far more than is needed.
        is_slice = step.entry is not None and step.entry.kernel == "getitem"
        if is_slice and not any(map(_may_be_on_card, step.needs)):
            step.entry = None
    #: For each step, the last steps of the stages that take it.
    takers: dict[Term, set[Step]] = {step: set() for step in steps}
    members: dict[Step, list[Step]] = {}
    for step in reversed(steps):
        last = next(iter(takers[step])) if len(takers[step]) == 1 else step
        if step is result or (last.entry is None) != (step.entry is None):
            last = step
        elif not takers[step]:
            continue
        members.setdefault(last, []).append(step)
        for term in step.needs:
            if term in takers:
                takers[term].add(last)
    stages, slots = [], dict[Term, Slot]()
    for last, own in reversed(members.items()):
        stages.append(Stage(own[::-1], slots))
        slots[last] = stages[-1].output
    return stages, result if isinstance(result, Slot) else slots[result]


def _may_be_on_card(term: Term) -> bool:
    if isinstance(term, Step):
        return term.entry is not None
    return isinstance(term, Slot) and term.is_from_card
