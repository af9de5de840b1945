"""Asking a real process to stop."""

import signal
import time

import pytest
from resumable.helpers import checkpoints, finish, program, run_until

import trimtab as tt


def saved(folder):
    """The iterations that began and ended before the checkpoint."""
    state = {"began": 0, "ended": 0}
    run_until(0, folder, state)
    assert state["began"] == state["ended"]
    return state["ended"]


def loop(setup="", at_three="pass", every="'1h'"):
    return f"""
        from trimtab.checkpoints import file, signals
        {setup}
        state = {{"began": 0, "ended": 0}}
        for step in tt.resumable(range(10), folder, every={every}, state=state):
            state["began"] += 1
            if step == 3:
                {at_three}
            state["ended"] += 1
        print("after")
        time.sleep(float(sys.argv[2]) if sys.argv[2:] else 0)
    """


WAIT = "print('waiting'); sys.stdin.readline()"
TERMINATE = "signal.raise_signal(signal.SIGTERM)"
STUCK_DISK = "file.chunks = lambda _: (print('waiting'), time.sleep(600))"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_it_ends_the_iteration_saves_and_dies_by_the_signal(folder, number):
    with program(folder, loop(at_three=WAIT)) as child:
        child.stdout.readline()
        child.send_signal(number)
        out, errors = child.communicate("\n", timeout=30)
    assert (child.returncode, out, saved(folder)) == (-number, "", 4)
    assert ("KeyboardInterrupt" in errors) == (number == signal.SIGINT)


def test_a_signal_that_arrives_twice_at_once_is_one_request(folder):
    done = finish(folder, loop("signals._ECHO_S = 20", f"{TERMINATE}; {TERMINATE}"))
    assert (done.returncode, saved(folder)) == (-signal.SIGTERM, 4)


@pytest.mark.parametrize(
    ("number", "source"),
    [(signal.SIGTERM, loop(at_three=WAIT)), (signal.SIGINT, loop(STUCK_DISK, every=0))],
    ids=["in the body", "while saving"],
)
def test_a_second_signal_ends_it_at_once(folder, number, source):
    patient = "from trimtab.checkpoints import signals; signals.INTERRUPT_WAIT_S = 600"
    with program(folder, f"\n        {patient}{source}") as child:
        child.stdout.readline()
        child.send_signal(number)
        assert "again stops at once" in child.stderr.readline()
        child.send_signal(number)
        assert child.wait(20) == -number
    assert checkpoints(folder) == []


@pytest.mark.parametrize(
    ("number", "setup", "at_three"),
    [
        (signal.SIGINT, "pass", WAIT),
        (signal.SIGTERM, "pass", WAIT),
        (signal.SIGINT, STUCK_DISK, "pass"),
    ],
    ids=["Ctrl-C in the body", "SIGTERM in the body", "Ctrl-C in the last save"],
)
def test_one_signal_is_enough_when_the_loop_is_stuck(folder, number, setup, at_three):
    hasty = "signals.INTERRUPT_WAIT_S = signals.TERMINATE_WAIT_S = signals._QUIET_S = 0.2"
    with program(folder, loop(f"{hasty}; {setup}", at_three)) as child:
        child.stdout.readline()
        child.send_signal(number)
        assert child.wait(20) == -number
        assert "since the last save is lost" in child.stderr.read()
    assert checkpoints(folder) == []


def test_sigterm_waits_for_a_slow_save(folder):
    hasty = "signals.TERMINATE_WAIT_S = signals._QUIET_S = 0.2"
    slow = "file.chunks = lambda saved, chunks=file.chunks: time.sleep(0.4) or chunks(saved)"
    done = finish(folder, loop(f"{hasty}; {slow}", TERMINATE))
    assert (done.returncode, saved(folder)) == (-signal.SIGTERM, 4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_not_lost_when_the_body_breaks(folder, number):
    done = finish(folder, loop(at_three=f"signal.raise_signal({int(number)}); break"), "20")
    assert done.returncode == -number and "Exception ignored" not in done.stderr
    assert checkpoints(folder) == []


@pytest.fixture
def handle():
    """Sets the handler of SIGTERM in this process, for one test."""
    before = signal.getsignal(signal.SIGTERM)
    yield lambda handler: signal.signal(signal.SIGTERM, handler)
    signal.signal(signal.SIGTERM, before)


def test_the_programs_handler_runs_after_the_save_and_the_loop_may_go_on(folder, handle):
    events = []

    def handler(number, frame):
        events.append(f"handled with {len(checkpoints(folder))} saved")

    handle(handler)
    for step in tt.resumable(range(3), folder):
        if step != 1:
            signal.raise_signal(signal.SIGTERM)
        events.append(step)
    assert events == [0, "handled with 1 saved", 1, 2, "handled with 2 saved"]
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_handler_that_could_not_wait_is_followed_by_a_save(folder, handle):
    calls = []
    handle(lambda *_: calls.append(1))
    for step in tt.resumable(range(10), folder):
        if step == 1:
            break
        signal.raise_signal(signal.SIGTERM)
        time.sleep(0.15)
        signal.raise_signal(signal.SIGTERM)
        assert calls == [1]
    assert run_until(1, folder) == [1]


def test_an_ignored_signal_stays_ignored(folder, handle):
    handle(signal.SIG_IGN)
    seen = []
    run_until(1, folder, body=lambda _: seen.append(signal.getsignal(signal.SIGTERM)))
    assert seen == [signal.SIG_IGN]


def test_a_handler_that_the_body_installs_stays(folder, handle):
    run_until(1, folder, body=lambda _: handle(print))
    assert signal.getsignal(signal.SIGTERM) is print


def test_nested_loops_save_the_inner_position(folder):
    source = """
        for epoch in tt.resumable(range(3), folder):
            for batch in tt.resumable(range(3), folder + "/batches"):
                print(epoch, batch, sep="", end=" ")
                if (epoch, batch) == (1, 1):
                    signal.raise_signal(signal.SIGTERM)
    """
    first, second = finish(folder, source), finish(folder, source)
    assert (first.returncode, first.stdout) == (-signal.SIGTERM, "00 01 02 10 11 ")
    assert (second.returncode, second.stdout) == (0, "12 20 21 22 ")


def test_a_forked_child_neither_holds_signals_nor_saves(folder):
    source = """
        for step in tt.resumable(range(10), folder, every=0):
            if step == 0 and (pid := os.fork()):
                print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                break
            if step == 5:
                print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
                signal.raise_signal(signal.SIGTERM)
                print("survived")
    """
    assert finish(folder, source).stdout.split() == ["True", str(-signal.SIGTERM)]
    assert checkpoints(folder) == []
