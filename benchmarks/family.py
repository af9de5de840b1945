"""A seeded family of made-up machines, each with a graph to run on it."""

import math
import random
from typing import NamedTuple

import graphs
from msgspec.structs import replace

from trimtab.simulator.files import CPU, Machine, Route, Workload

#: The policy's constants were chosen on seeds below this one, and figures are given from it on.
FIRST_UNSEEN = 1000
#: Each graph, and the range of its size. They have from about 50 to 1,500 tasks.
GRAPHS = {
    "Cholesky": (graphs.cholesky, 6, 20),
    "LU": (graphs.lu, 5, 16),
    "QR": (graphs.qr, 5, 14),
    "stencil": (graphs.stencil, 3, 8),
    "sparse tree": (graphs.sparse_tree, 40, 200),
    "batch": (graphs.batch, 100, 800),
}
#: No kernel on a card is shorter than this.
LAUNCH_S = 2e-5


class Case(NamedTuple):
    workload: Workload
    machine: Machine
    graph: str
    about: str


def case(seed: int) -> Case:
    rng = random.Random(seed)
    graph = list(GRAPHS)[seed % len(GRAPHS)]
    build, least, most = GRAPHS[graph]
    cards = [f"cuda:{index}" for index in range(rng.randint(1, 8))]
    cores, gain, rate = round(_spread(rng, 4, 64)), _spread(rng, 5, 300), _spread(rng, 6e9, 50e9)
    per_bus = rng.choice([1, 2, len(cards)])
    built = machine(cores, cards, rate, per_bus, rng.uniform(1, 2))
    # One machine in four has cards of two generations.
    older = rng.uniform(1.5, 4) if rng.random() < 0.25 else 1.0
    slowness = {card: older if index % 2 else 1.0 for index, card in enumerate(cards)}
    workload = _timed(build(rng.randint(least, most)), gain, slowness, rng)
    about = f"{cores} cores, {len(cards)} cards of {gain:.0f}x, {per_bus} a bus"
    return Case(workload, built, graph, f"{about}, {rate / 1e9:.0f} GB/s")


def _spread(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def machine(cores: int, cards: list[str], rate: float, per_bus: int, width: float) -> Machine:
    """A bus carries both directions of `per_bus` cards, at `width` times one link's rate."""
    buses = {card: f"bus {index // per_bus}" for index, card in enumerate(cards)}
    routes = [
        Route(*ends, rate, 1e-5, (buses[card],))
        for card in cards
        for ends in ((CPU, card), (card, CPU))
    ]
    memory = dict.fromkeys(cards, 32 << 30)
    return Machine(cores, memory, dict.fromkeys(buses.values(), width * rate), routes)


def _timed(
    workload: Workload, gain: float, slowness: dict[str, float], rng: random.Random
) -> Workload:
    """The aptest kernel gains `gain`. The others lag as in `workload`, but more so or less."""
    gains = {kind: times[CPU] / times["cuda"] for kind, times in workload.seconds.items()}
    powers: dict[str, float] = {}
    seconds: dict[str, dict[str, float | None]] = {}
    for kind, times in workload.seconds.items():
        power = powers.setdefault(kind.split()[0], rng.uniform(0.5, 1.5))
        on_card = LAUNCH_S + times[CPU] / gain * (max(gains.values()) / gains[kind]) ** power
        seconds[kind] = {CPU: times[CPU]} | {c: on_card * s for c, s in slowness.items()}
    return replace(workload, seconds=seconds)
