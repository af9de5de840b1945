"""Drives the core through seeded random programs, machines and faults. See docs/testing.md."""

import argparse
import gc
import os
import signal
import sys
import time
import traceback
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor

from machine import Machine

from trimtab.core.costs import Family, Link
from trimtab.core.model import HOST, Datum, Run, Task
from trimtab.devices import system

#: Of CPU time. A seed that takes this long is in a loop within the core.
_LONGEST_S = 20
_BATCH = 250


def play(seed, log=None):
    """Raises if the core gets anything wrong. Returns how often each thing happened."""
    machine = Machine(seed, log)
    machine.play()
    _check_nothing_is_left(machine)
    machine.seen.update(seeds=1, events=machine.events, tasks=len(machine.program.calls))
    return machine.seen


def failure(seed, log=None):
    """As `play`, but returns a report too, which is empty if all was well."""

    def stop(*_):
        raise AssertionError("the core is in a loop")

    def set_timer(seconds):
        if hasattr(signal, "setitimer"):  # Windows has none.
            signal.signal(signal.SIGVTALRM, stop)
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)

    set_timer(_LONGEST_S)
    try:
        return play(seed, log), ""
    except Exception as error:
        replay = f"{os.path.relpath(sys.executable)} {os.path.relpath(__file__)} --replay {seed}"
        report = f"Seed {seed}: {error!r}\n{traceback.format_exc()}To see it: {replay}"
        return Counter(seeds=1), report
    finally:
        set_timer(0)


def play_all(seeds, most_failures=_BATCH):
    seen, reports = Counter(), []
    for seed in seeds:
        counts, report = failure(seed)
        seen.update(counts)
        reports += [report] if report else []
        if len(reports) >= most_failures:
            break
    return seen, reports


def _check_nothing_is_left(machine):
    core = machine.core
    for array in machine.program.arrays:
        assert list(array.copies) == [HOST], f"a replica of {array} has leaked"
    assert not any(card.uploads for card in machine.cards.values()), "an upload has leaked"
    assert not any(gpu.stored or gpu.asking for gpu in core.gpus.values()), "memory is still booked"
    assert core.cores.free == core.cores.total, "cores are still held"
    assert not core.replicas.in_flight, "copies are still counted"
    # A task that the core kept would keep its exception, and so that one's frames and arrays.
    found, todo = {id(core)}, [(core, "core")]
    while todo:
        holder, path = todo.pop()
        for held in gc.get_referents(holder):
            assert not isinstance(held, Task | Run | Datum), f"{path} still holds {held}"
            is_state = type(held).__module__.startswith("trimtab") and type(held) not in _COSTS
            if (is_state or isinstance(held, _CONTAINERS)) and held and id(held) not in found:
                found.add(id(held))
                todo.append((held, f"{path}: {type(held).__name__}"))


_COSTS = (Family, Link)
_CONTAINERS = (list, tuple, set, dict, deque)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100_000, help="how many to play")
    parser.add_argument("--first", type=int, default=0, help="the first of them")
    parser.add_argument("--processes", type=int, default=len(system.cores()))
    parser.add_argument("--replay", type=int, metavar="SEED", help="play one, and show its events")
    options = parser.parse_args()
    if options.replay is not None:
        report = failure(options.replay, print)[1]
        print(report or "It passed.")
        return 1 if report else 0
    seeds, began = range(options.first, options.first + options.seeds), time.monotonic()
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    seen, failed = Counter(), 0
    with ProcessPoolExecutor(options.processes) as pool:
        for counts, reports in pool.map(play_all, batches):
            seen.update(counts)
            failed += len(reports)
            for report in reports:
                print(report, flush=True)
    for name, count in sorted(seen.items()):
        print(f"{count:>12,} {name}")
    cpu = os.times().children_user + os.times().children_system
    print(
        f"{failed} of {len(seeds):,} seeds failed, in {time.monotonic() - began:.0f} s"
        f" and {1000 * cpu / len(seeds):.1f} ms of CPU a seed"
    )
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
