"""What a seed stands for: one combination of model, ways into it, calls and devices."""

import random
from dataclasses import dataclass

from reference import reaches
from reference.families import FAMILIES
from reference.faults import POINTS, Fault
from reference.metrics import METRICS
from reference.programs import OPTIMIZERS

#: What the caller does between blocking calls. Each is a method of the program.
READING_LINES = ("switch_mode", "read_state_dict", "get")
TRAINING_LINES = (*READING_LINES, "log_gradient_norm", "evaluate")


@dataclass(frozen=True)
class Plan:
    seed: int
    family: str
    #: "blocking", "submit" or "map".
    calls: str
    #: The names of the arguments that are passed as handles.
    handles: tuple
    #: The `on=` of each step.
    places: tuple
    forward: tuple
    #: Pairs of a line, and the number of steps from one use of it to the next.
    lines: tuple


@dataclass(frozen=True)
class TrainingPlan(Plan):
    optimizer: str
    #: Who steps it: the body, as an "argument", "captured", or in a "wrapper"; or the "caller".
    stepped: str
    #: Who steps the scheduler: the "body", the "caller", or None.
    scheduled: str | None
    callbacks: tuple
    metric: str | None
    averaged_model: bool
    #: The option with which accelerate prepares the model and the optimiser, or None.
    accelerate: tuple | None
    keeps_gradients: bool
    #: Whether a plain step comes first, so that there are gradients and state to start from.
    trained_before: bool
    faults: tuple


def reading(seed, gpus):
    draw = random.Random(f"reading {seed}")
    calls = draw.choice(["blocking", "blocking", "map", "submit"])
    handles = draw.choice([(), ("model",)])
    # Submitted readers have no order, so state that they keep has no one right value.
    forward = [n for n in reaches.FORWARD if calls != "submit" or n not in reaches.KEEPING_STATE]
    return Plan(
        seed=seed,
        family=_family(seed),
        calls=calls,
        handles=handles,
        places=_places(draw, gpus, long=calls == "blocking" and bool(handles)),
        forward=_some(draw, forward, 0, 3),
        lines=_lines(draw, READING_LINES, calls),
    )


def training(seed, gpus, *, faults=False):
    draw = random.Random(f"training {seed} {faults}")
    calls = draw.choice(["blocking"] * 4 + ["submit", "map"])
    is_blocking = calls == "blocking"
    everything = ("model", "optimizer", "observers")
    handles = draw.choice([(), everything, everything[:2]]) if is_blocking else everything
    places = _places(draw, gpus, long=is_blocking and bool(handles))
    parametrisation = _some(draw, reaches.PARAMETRISATIONS, 1, 1) if draw.random() < 0.3 else ()
    by_caller = ["caller"] * is_blocking
    return TrainingPlan(
        seed=seed,
        family=_family(seed),
        calls=calls,
        handles=handles,
        places=places,
        forward=_some(draw, reaches.FORWARD, 0, 2),
        lines=_lines(draw, TRAINING_LINES, calls),
        optimizer=draw.choice(list(OPTIMIZERS)),
        stepped=draw.choice(["argument", "argument", "captured", "wrapper", *by_caller]),
        scheduled=draw.choice([None, "body", *by_caller, *by_caller]),
        callbacks=_some(draw, reaches.CALLBACKS, 0, 3) + parametrisation,
        metric=draw.choice([None, *METRICS]),
        # It pairs parameters by their order, which a parametrisation changes.
        averaged_model=not parametrisation and draw.random() < 0.3,
        accelerate=draw.choice([None] * 6 + [("cpu", True), ("device_placement", False)]),
        keeps_gradients=draw.random() < 0.3,
        trained_before=draw.random() < 0.5,
        faults=_faults(draw, places) if faults else (),
    )


def _family(seed):
    """In turn, so that a few seeds meet them all."""
    return list(FAMILIES)[seed % len(FAMILIES)]


def _some(draw, names, least, most):
    return tuple(draw.sample(list(names), draw.randint(least, most)))


def _places(draw, gpus, long):
    """A long stay on one card lets like calls on resident handles take their faster path."""
    cards = [f"cuda:{gpu}" for gpu in range(gpus)]
    stays = [[draw.choice(cards)] * (10 if long else 2)]
    stays += [[draw.choice(["cpu", "cpu", "any", *cards, *cards])] for _ in range(3)]
    draw.shuffle(stays)
    return tuple(place for stay in stays for place in stay)


def _lines(draw, names, calls):
    if calls != "blocking":
        return ()
    # These two may end a run of like calls, so they are sometimes rare.
    periods = {"get": [4, 9], "evaluate": [2, 7]}
    chosen = _some(draw, names, 0, len(names))
    return tuple((name, draw.choice(periods.get(name, [1, 1, 3]))) for name in chosen)


def _faults(draw, places):
    steps = [step for step, place in enumerate(places) if place.startswith("cuda")]
    return tuple(
        Fault(step, int(places[step][-1]), draw.choice(POINTS), draw.randrange(12))
        for step in sorted(draw.sample(steps, 2))
    )
