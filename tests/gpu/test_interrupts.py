"""A program that catches Ctrl-C can go on, wherever in a submit or a `get` that landed."""

import contextlib
import sys
import threading
import time

import pytest
import torch
from support import eventually

import trimtab as tt
from trimtab.api import current
from trimtab.calls import handles
from trimtab.ledger import claim, files
from trimtab.runtime import engine, ownership, submission

pytestmark = pytest.mark.gpu

FILES = {module.__file__ for module in (engine, handles, ownership, submission)}


@tt.task(updates="x", on="cuda:0")
def fill(x, value):
    x.fill_(value)


def program(left, right):
    fill.submit(left, 1)
    fill.submit(right, 2)
    return left.get().tolist()


def interrupt_somewhere_new(tried, files=FILES):
    """Python handles a signal as a function begins, or as a call into C returns."""

    def profile(frame, event, _):
        site = (frame.f_code, frame.f_lasti, frame.f_back.f_lasti)
        is_ours = frame.f_code.co_filename in files
        if event in ("call", "c_return") and is_ours and site not in tried:
            tried.add(site)
            raise KeyboardInterrupt

    sys.setprofile(profile)


def test_calls_after_ctrl_c_are_counted_and_ordered():
    tried, kept = set(), []
    with tt.Runtime(gpus=1) as runtime:
        while len(kept) <= len(tried):
            memory = torch.zeros(3)
            kept.append((tt.data(memory[:2]), tt.data(memory[1:])))
            interrupt_somewhere_new(tried)
            with contextlib.suppress(KeyboardInterrupt):
                program(*kept[-1])
            sys.setprofile(None)
            fill.submit(kept[-1][1], 3)
            assert kept[-1][0].get()[1] == 3
            assert program(*kept[-1]) == [1, 2]
            assert runtime._submitter._count == runtime._submitter.engine.accepted
    assert len(tried) > 40


def test_a_block_that_ctrl_c_has_left_is_no_longer_current():
    tried, rounds = set(), 0
    while (rounds := rounds + 1) <= len(tried) + 1:
        runtime = tt.Runtime(gpus=0)
        interrupt_somewhere_new(tried, {current.__file__})
        with contextlib.suppress(KeyboardInterrupt), runtime:
            pass
        sys.setprofile(None)
        assert current.target() is not runtime._submitter
    assert len(tried) > 4


def test_a_reservation_ends_wherever_ctrl_c_lands():
    tried, rounds = set(), 0
    modules = {sys.modules[tt.reserve.__module__].__file__, claim.__file__, files.__file__}
    while (rounds := rounds + 1) <= len(tried) + 1:
        interrupt_somewhere_new(tried, modules)
        with contextlib.suppress(KeyboardInterrupt), tt.reserve("8MiB"):
            pass
        sys.setprofile(None)
        assert not files.read_all(files.location())
    assert len(tried) > 40


@pytest.mark.parametrize("started", [1, 2, 3, 4])
def test_a_runtime_that_ctrl_c_cuts_short_leaves_no_thread(started, tmp_path, monkeypatch):
    threads, start = [], threading.Thread.start

    def start_and_wait(thread):
        start(thread)  # Which waits for the thread, so that is where Ctrl-C lands.
        threads.append(thread)
        if len(threads) == started:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_wait)
    with pytest.raises(KeyboardInterrupt):
        tt.Runtime(trace=tmp_path / "run.trace")
    eventually(lambda: not any(thread.is_alive() for thread in threads))


@pytest.mark.quiet
def test_the_cap_of_an_interrupted_runtime_is_lifted_as_its_block_is_left():
    before, started = torch.cuda.get_per_process_memory_fraction(0), threading.Event()

    @tt.task(on="cuda:0")
    def brief(x):
        started.set()
        time.sleep(0.02)

    with contextlib.suppress(KeyboardInterrupt), tt.Runtime(gpu_memory="4MiB"):
        brief.submit(torch.ones(4))
        assert started.wait(10)
        raise KeyboardInterrupt
    assert torch.cuda.get_per_process_memory_fraction(0) == before
