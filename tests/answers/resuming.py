"""Seeded programs that are cut off at random points and resumed, against the plain program."""

import dataclasses
import gc
import logging
import os
import pathlib
import random
import signal
import traceback
import warnings
from contextlib import contextmanager, suppress

import numpy as np
import torch
from resumable import kinds

import trimtab as tt

#: How the loops nest, and how often each way is drawn.
SHAPES = {"flat": 4, "nested": 8, "three deep": 1, "plain inner loop": 3, "plain outer loop": 2}


class Cut(BaseException):
    pass


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    states: tuple[str, ...]
    iterable: str
    wrapper: str = "bare"
    shape: str = "nested"
    #: Whether the iterable is in `state`.
    listed: bool = False
    workers: int = 0
    every: float = 0
    epochs: int = 3

    def run(self, folder=None, tick=lambda: None):
        """Its answer. With no folder it runs without trimtab. `tick` is where it may be cut off."""
        random.seed(self.seed), np.random.seed(self.seed), torch.manual_seed(self.seed)
        made = {name: kinds.STATES[name]() for name in self.states}
        source, listed, begin_epoch = kinds.ITERABLES[self.iterable](self.workers)
        seen = []
        state = {"seen": seen, **{name: each[0] for name, each in made.items()}}
        if self.listed:
            state["source"] = listed
        wrap = kinds.WRAPPERS[self.wrapper]

        def loop(items, name, resumable=True):
            if folder is None or not resumable:
                return items
            return tt.resumable(items, folder / name, self.every, state)

        def epochs(count, name):
            is_plain = self.shape == "plain outer loop"
            for epoch in loop(range(count), name, not is_plain):
                tick()
                begin_epoch(epoch)
                inner = f"{name}-{epoch if is_plain else 'inner'}"
                for item in loop(wrap(source), inner, self.shape != "plain inner loop"):
                    body(item)
                tick()

        def body(item):
            tick()
            for _, step, _ in made.values():
                step(len(seen))
            seen.append(kinds.plain(item))
            tick()

        if self.shape == "flat":
            for item in loop(wrap(source), "flat"):
                body(item)
        elif self.shape == "three deep":
            for _ in loop(range(2), "folds"):
                epochs(2, "epochs")
        else:
            epochs(self.epochs, "epochs")
        answer = {name: kinds.plain(look()) for name, (_, _, look) in made.items()}
        return answer | {
            "items": seen,
            "next": [random.random(), np.random.rand(), torch.rand(1).item()],
        }


def draw(seed: int) -> Program:
    rng = random.Random(seed)
    iterable, shape = (
        rng.choice(list(kinds.ITERABLES)),
        rng.choices(list(SHAPES), list(SHAPES.values()))[0],
    )
    # A loader that no resumable loop is given must be listed, like any other state.
    must_list = shape == "plain inner loop"
    if must_list and iterable in ("reshuffling", "stream_through_a_pair"):
        shape = "nested"
    wrapper = rng.choice(["bare"] * 4 + list(kinds.WRAPPERS))
    return Program(
        seed=seed,
        states=tuple(rng.sample(list(kinds.STATES), rng.choice([1, 1, 1, 2]))),
        iterable=iterable,
        wrapper=wrapper,
        shape=shape,
        listed=must_list or rng.random() < 0.5,
        workers=rng.choice([1, 2]) if rng.random() < 0.015 else 0,
        every=rng.choice([0, 3600]),
        epochs=rng.choice([2, 2, 2, 3]),
    )


def check(seed: int, folder: pathlib.Path) -> None:
    program, rng = draw(seed), random.Random(f"cuts {seed}")
    with _quiet():
        ticks = []
        expected = program.run(tick=lambda: ticks.append(None))
        # Each run counts from where it resumes, so later cuts must come sooner.
        cuts = [rng.randrange(len(ticks) // n + 1) for n in range(1, rng.choice([2, 2, 3]))]
        compare(program, expected, [(cut, rng.random() < 0.05) for cut in cuts], folder)


def compare(program, expected, cuts, folder):
    """`cuts` has, for each run but the last, the tick that ends it and whether it is killed."""
    with _complaints() as said:
        try:
            for cut, is_killed in cuts:
                (_kill_at if is_killed else _raise_at)(cut, program, folder)
            got = program.run(folder)
        except Exception as error:
            raise AssertionError(f"{program}, cut at {cuts}, raised {error!r}") from error
    for name in expected:
        assert got[name] == expected[name], (
            f"{program}, cut at {cuts}: {name} is {got[name]}, not {expected[name]}"
        )
    assert not said, f"{program}, cut at {cuts}: {said}"


def _after(count, action):
    left = iter(range(count))
    return lambda: next(left, None) is None and action()


def _raise_at(cut, program, folder):
    def stop():
        raise Cut

    with suppress(Cut):
        program.run(folder, _after(cut, stop))


def _kill_at(cut, program, folder):
    if not (child := os.fork()):
        try:
            os.setpgid(0, 0)  # Its loader's workers die with it.
            gc.freeze()  # Or collecting an earlier run's loader would stop the parent's workers.
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            torch.set_num_threads(1)  # The pool of threads does not survive a fork.
            program.run(folder, _after(cut, lambda: os.killpg(0, signal.SIGKILL)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os.killpg(0, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status == -signal.SIGKILL, f"the child ended with status {status}"


@contextmanager
def _complaints():
    """trimtab's warnings. All that these programs have can be saved, so there should be none."""
    said, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda r: "already finished" in r.msg or said.append(r.getMessage())
    logger = logging.getLogger("trimtab")
    logger.addHandler(handler)
    try:
        yield said
    finally:
        logger.removeHandler(handler)


@contextmanager
def _quiet():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.set_num_threads(threads)
