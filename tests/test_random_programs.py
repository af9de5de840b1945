"""Random programs give exactly what running them in order gives.

All arithmetic is on integers, so there is no rounding to allow for.
"""

import random

import numpy as np
import pytest
import torch
from cards import cards
from support import busy

import trimtab as tt

pytestmark = pytest.mark.usefixtures("many_cores")

LENGTH = 16_384  # 128 KiB
PRIME = 1_000_003


@tt.task(updates="x")
def mix(x, other, factor):
    x *= factor
    x += other + 1  # Allocates, after a write that must not happen twice.
    x %= PRIME


@tt.task(updates=("x", "y"))
def swap(x, y):
    x += y
    y[...] = x - y
    x -= y * 1


@tt.task(split="x")
def derive(x, table, factor):
    return (x * factor + table.sum()) % PRIME


@tt.task(split="x", updates="x")
def shift(x, amount):
    x += amount
    x[...] = x % PRIME


@tt.task(split="x", combine="sum")
def checksum(x):
    return (x * x % PRIME).sum()


for each in (mix, swap, derive, shift, checksum):
    each.variant("cuda")(each.__wrapped__)


def play(seed, places, disturb=None, home=None):
    """Returns all that the program can observe. With no places, it runs without trimtab."""
    rng, chooser = random.Random(seed), random.Random(-seed)
    memory = np.random.default_rng(seed).integers(PRIME, size=(8, LENGTH))
    if seed % 2 or home:
        memory = torch.from_numpy(memory).to(home or "cpu")
    # The last one overlaps the first two.
    arrays = [*memory, memory.reshape(-1)[LENGTH // 2 : LENGTH // 2 + LENGTH]]
    data = [tt.data(array) for array in arrays] if places else arrays
    derived, seen = [memory[0] * 1], []

    def call(task, *args):
        if not places:
            return task.__wrapped__(*args)
        task = task.options(on=chooser.choice(places))
        return task(*args) if chooser.random() < 0.1 else task.submit(*args)

    for _ in range(50):
        first, second = rng.sample(range(len(data)), 2)
        apart = {first, second} not in ({0, 8}, {1, 8})
        x, y, number = data[first], data[second], rng.randrange(2, 100)
        match rng.randrange(8):
            case 0 | 1:
                call(mix, x, y if apart else rng.choice(derived), number)
            case 2:
                call(mix, x, rng.choice(derived), number)
            case 3 if apart:
                call(swap, x, y)
            case 4:
                derived.append(call(derive, rng.choice([x, *derived[-1:]]), y, number))
            case 5:
                call(shift, x, number)
            case 6:
                seen.append(call(checksum, x))
            case 7:
                seen.append(int((x.get() if places else x).sum()))
        if disturb:
            disturb(chooser)
    results = [r.result() if hasattr(r, "result") else r for r in (*seen, *derived)]
    return [*results, *(handle.get() for handle in data)] if places else [*results, *arrays]


def check(seed, places, disturb=None, home=None):
    observed = play(seed, places, disturb, home)
    for got, expected in zip(observed, play(seed, None, None, home), strict=True):
        assert type(got) is type(expected)
        assert (torch.equal if torch.is_tensor(got) else np.array_equal)(got, expected)


@pytest.mark.parametrize("seed", range(1, 21))
def test_on_the_cpu(seed):
    with tt.Runtime(cpus=seed % 4 + 1, gpus=0):
        check(seed, ["any"])


@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(1, 21))
def test_on_cards_that_hold_a_few_arrays(seed):
    with tt.Runtime(cpus=2, gpu_memory="900KiB"):
        check(seed, ["any", "cpu", "gpu", "gpu", "cuda:0", "cuda:1"])
    assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated(1) == 0


@pytest.mark.gpu
@pytest.mark.emulator
@pytest.mark.parametrize("seed", range(1, 21))
def test_on_cards_that_are_too_small_and_fail_at_random(seed):
    import trimtab_emulator as emulator

    def disturb(rng):
        if rng.random() < 0.3:
            emulator.fail_allocations(rng.randrange(2), rng.randint(1, 3), after=rng.randrange(9))

    with tt.Runtime(cpus=2, gpu_memory=("300KiB", "600KiB")[seed // 2 % 2]):
        check(seed, ["any"], disturb)
    assert torch.cuda.memory_allocated(0) == torch.cuda.memory_allocated(1) == 0


@pytest.mark.gpu
@pytest.mark.emulator
def test_on_cards_that_hold_only_one_operators_arrays(caplog):
    for seed in range(1, 7):
        with tt.Runtime(cpus=2, gpu_memory="450KiB"):
            check(seed, ["gpu", "cuda:0", "cuda:1", "cpu"])
    assert "is paged" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("home", [None, "cuda:0"])
@pytest.mark.parametrize("seed", range(1, 9))
def test_beside_the_programs_own_kernels(seed, home):
    def disturb(rng):
        if rng.random() < 0.5:
            busy(0.002)
            torch.full((LENGTH,), 7, device="cuda:0").sum()

    with tt.Runtime(cpus=2):
        check(seed, ["any", "cpu", *(f"cuda:{i}" for i in range(cards.count()))], disturb, home)
