"""SIGUSR1 and SIGUSR2 in a resumable loop. They need no batch system."""

import signal

import pytest
from resumable.helpers import checkpoints, finish, run_until


def loop(setup="", at_three="pass", after="pass"):
    return f"""
        import faulthandler
        from signal import SIGTERM, SIGUSR1, SIGUSR2, raise_signal as send
        from trimtab.checkpoints import signals
        {setup}
        for step in tt.resumable(range(6), folder, every="1h"):
            if step == 3:
                {at_three}
            print(step, end="")
        {after}
    """


@pytest.mark.parametrize(
    ("at_three", "number"),
    [
        ("send(SIGUSR1)", signal.SIGUSR1),
        ("send(SIGUSR2)", signal.SIGUSR2),
        ("send(SIGUSR1); time.sleep(0.2); send(SIGUSR1)", signal.SIGUSR1),
        ("send(SIGUSR1); time.sleep(0.2); send(SIGTERM)", signal.SIGUSR1),
        ("send(SIGTERM); time.sleep(0.2); send(SIGUSR1)", signal.SIGTERM),
        (
            "signals.TERMINATE_WAIT_S = signals._QUIET_S = 0.01; send(SIGUSR1); time.sleep(0.3)",
            signal.SIGUSR1,
        ),
    ],
    ids=["USR1", "USR2", "twice", "then the limit", "after SIGTERM", "a long iteration"],
)
def test_it_saves_and_then_dies(tmp_path, at_three, number):
    done = finish(tmp_path, loop(at_three=at_three))
    assert (done.returncode, done.stdout) == (-number, "0123")
    assert run_until(1, tmp_path, items=range(6)) == [4]


def test_a_launchers_late_copy_of_slurms_sigterm_is_the_same_request(tmp_path, variables):
    variables()
    done = finish(tmp_path, loop(at_three="send(SIGTERM); time.sleep(0.2); send(SIGTERM)"))
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "0123")


def test_sigterm_after_the_warning_still_ends_a_stuck_loop(tmp_path):
    hasty = "signals.TERMINATE_WAIT_S = signals._QUIET_S = 0.2"
    done = finish(tmp_path, loop(hasty, "send(SIGUSR1); send(SIGTERM); time.sleep(600)"))
    assert (done.returncode, checkpoints(tmp_path)) == (-signal.SIGTERM, [])


@pytest.mark.parametrize(
    ("setup", "at_three", "printed"),
    [
        ("signal.signal(SIGUSR1, lambda *_: print('!', end=''))", "", "012!345!"),
        ("signal.signal(SIGUSR1, signal.SIG_IGN)", "", "012345"),
        ("faulthandler.register(SIGUSR1)", "", "012345"),
        ("", "faulthandler.register(SIGUSR1); ", "012345"),
    ],
    ids=["a handler", "ignored", "a handler in C", "one that the body sets"],
)
def test_a_program_that_handles_it_is_left_alone(tmp_path, setup, at_three, printed):
    done = finish(tmp_path, loop(setup, f"{at_three}send(SIGUSR1)", "send(SIGUSR1)"))
    assert (done.returncode, done.stdout) == (0, printed)


def test_the_default_is_back_after_the_loop(tmp_path):
    done = finish(tmp_path, loop(after="print(signal.getsignal(SIGUSR1).name)"))
    assert done.stdout == "012345SIG_DFL\n"


def test_it_saves_though_the_warning_kills_a_loaders_workers(tmp_path):
    """Slurm sends it to every process of a step."""
    source = """
        from torch.utils.data import DataLoader
        for batch in tt.resumable(DataLoader(range(6), num_workers=1), folder, every="1h"):
            if batch == 3:
                os.killpg(0, signal.SIGUSR1)
                time.sleep(0.2)
            print(int(batch), end="")
    """
    first, second = finish(tmp_path, source), finish(tmp_path, source)
    assert (first.returncode, first.stdout) == (-signal.SIGUSR1, "0123")
    assert (second.returncode, second.stdout) == (0, "45")


def test_under_slurm_forked_workers_live_to_end_the_iteration(tmp_path, variables):
    variables()
    source = """
        from torch.utils.data import DataLoader
        for epoch in tt.resumable(range(3), folder, every="1h"):
            for batch in DataLoader(range(6), num_workers=1, multiprocessing_context="fork"):
                if (epoch, batch) == (1, 0):
                    os.killpg(0, signal.SIGUSR1)
            print(epoch, end="")
    """
    first = finish(tmp_path, source)
    assert (first.returncode, first.stdout) == (-signal.SIGUSR1, "01")
    assert finish(tmp_path, source).stdout == "2"
