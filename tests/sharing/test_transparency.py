"""A command behaves under `trimtab run` as it does without, and leaves nothing behind."""

import os
import pty
import select
import signal
import subprocess
import time

import psutil
import pytest
from launch import (
    TRIMTAB,
    entries,
    finish,
    is_gone,
    job_named,
    output,
    python,
    refusal,
    trimtab,
)
from support import eventually

COUNTER = """
    import os, signal, sys, time
    got = []
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"):
        signal.signal(getattr(signal, name), lambda number, frame: got.append(number))
    print("ready", flush=True)
    while not got:
        time.sleep(0.01)
    time.sleep(0.4)
    print("got", *got, flush=True)
"""
#: Leaves a daemon that has a session of its own, has lost its parent, and ignores SIGTERM.
WITH_DAEMON = ["sh", "-c", "(setsid sh -c 'trap \"\" TERM; echo $$; exec sleep 60' &); cat"]


def test_arguments_input_output_and_status_pass_through():
    odd = ["a b", "$HOME", "*", "", "--", "--cpus", "é\n", "\udcff"]
    program = python("import sys; print(ascii(sys.argv[1:]), input()); sys.exit(7)")
    done = trimtab("run", "--", *program, *odd, input="typed\n")
    assert (done.returncode, done.stdout) == (7, f"{odd!a} typed\n")
    assert "failed with status 7: queued" in done.stderr


def test_pythons_own_locale_setting_does_not_leak():
    given = {name: os.environ[name] for name in ("PATH", "TRIMTAB_HOME", "TRIMTAB_LEDGER")}
    lines = subprocess.run([TRIMTAB, "run", "env"], env=given, capture_output=True).stdout.split()
    added = {line.decode().partition("=")[0] for line in lines} - set(given)
    assert "TRIMTAB_JOB" in added and "LC_CTYPE" not in added


def test_a_fatal_signal_is_the_launchers_too():
    assert trimtab("run", "sh", "-c", "kill -SEGV $$").returncode == -signal.SIGSEGV


def test_descriptors_and_ignored_signals_are_inherited_and_nothing_else():
    reader, writer = os.pipe()
    look = ["sh", "-c", "ls /proc/$$/fd; grep -E 'Sig(Ign|Blk)' /proc/self/status"]
    plain, ours = (
        subprocess.run(["nohup", *prefix, *look], pass_fds=[writer], capture_output=True).stdout
        for prefix in ([], [TRIMTAB, "run"])
    )
    os.close(reader), os.close(writer)
    assert ours == plain and str(writer).encode() in ours.split()


@pytest.mark.parametrize(
    ("number", "send"),
    [
        (signal.SIGTERM, os.kill),
        (signal.SIGUSR1, os.kill),
        (signal.SIGINT, os.killpg),
        (signal.SIGTERM, os.killpg),
    ],
)
def test_a_signal_arrives_once(number, send, start):
    job = start.running("", python(COUNTER), start_new_session=True)
    eventually(lambda: entries()[0].report.started)
    send(job.pid, number)
    assert job.stdout.readline().split() == ["got", str(int(number))]
    assert job.wait() == 0


class Terminal:
    def __init__(self, command, start):
        self.fd, other = pty.openpty()
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), other)
        self.process = start(["setsid", "--ctty", *command], **ends)
        os.close(other)

    def type(self, keys, expect):
        os.write(self.fd, keys.encode())
        seen = b""
        while expect.encode() not in seen:
            assert select.select([self.fd], [], [], 20)[0], seen
            seen += os.read(self.fd, 4096)
        return seen.decode()


def test_ctrl_c_and_pdb_at_a_terminal(start):
    program = python(
        "import sys; answer = sys.stdin.isatty() * 42; breakpoint()\n" + "exec(sys.argv[1])"
    )
    counter = python(COUNTER)[-1]
    terminal = Terminal([TRIMTAB, "run", "--", *program, counter], start)
    terminal.type("", "(Pdb)")
    terminal.type("p answer\n", "42")
    terminal.type("c\n", "ready")
    assert "got 2\r\n" in terminal.type("\x03", "finished")


def test_ctrl_z_and_fg_in_a_shell(start):
    terminal = Terminal(["bash", "--norc", "-i"], start)
    terminal.type(f"{TRIMTAB} run sh -c 'echo $((6*7)); read x; echo $x$x'\n", "42")
    terminal.type("\x1a", "Stopped")
    shell = psutil.Process(terminal.process.pid)
    (command,) = [child for child in shell.children(recursive=True) if child.name() == "sh"]
    eventually(lambda: command.status() == psutil.STATUS_STOPPED)
    terminal.type("fg\n", "trimtab run")
    assert "abab" in terminal.type("ab\n", "finished")


def test_ctrl_c_while_queued_ends_it(start):
    start.running("--name one")
    waiter = start.queued("--name one --max-concurrent 1")
    waiter.send_signal(signal.SIGINT)
    assert waiter.wait(5) == -signal.SIGINT
    assert len(entries()) == 1 and job_named("one", "ended")["state"] == "cancelled"


@pytest.mark.parametrize("victim", ["launcher", "group", "keeper"])
def test_a_job_does_not_outlive_its_reservation(victim, start):
    job = start.running("--name one", WITH_DAEMON, start_new_session=True)
    daemon = int(job.first_line)
    if victim == "keeper":
        eventually(lambda: psutil.Process(daemon).parent().ppid() == job.pid)
        psutil.Process(daemon).parent().kill()
    else:
        eventually(lambda: entries()[0].report.started)
        (os.kill if victim == "launcher" else os.killpg)(job.pid, signal.SIGKILL)
    eventually(lambda: not entries())
    assert is_gone(daemon)


def test_what_a_command_leaves_running_is_ended(start):
    job = start.running("", WITH_DAEMON)
    assert "ended 1 process that it left running" in finish(job)
    assert is_gone(int(job.first_line))


def test_cancel_ends_the_whole_tree_even_of_a_stopped_job(start):
    job = start.running("--name tree", ["sh", "-c", "(setsid sleep 60 & echo $!); cat"])
    job.send_signal(signal.SIGSTOP)
    assert output("cancel", "tree").startswith("cancelled")
    assert is_gone(int(job.first_line)) and not entries()
    assert job.wait() == -signal.SIGTERM
    assert "has ended already" in refusal("cancel", "tree")


def test_cancel_ends_all_of_a_name(start):
    running = start.running("--name twin")
    waiter = start.queued("--name twin --max-concurrent 1")
    assert output("cancel", "twin").count("cancelled") == 2
    assert running.wait() == waiter.wait() == -signal.SIGTERM


def test_launching_imports_neither_numpy_nor_torch():
    imported = trimtab("run", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "psutil" in imported and not {"numpy", "torch", "rich"}.intersection(imported)


class TestCores:
    SHOW = "import os, sys; print(*os.sched_getaffinity(0), flush=True); sys.stdin.read()"

    @pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
    def test_jobs_get_different_cores_and_wait_for_them(self, start):
        everything = len(os.sched_getaffinity(0))
        first = start.running("--name first --cpus 1", python(self.SHOW))
        rest = start.running(f"--cpus {everything - 1}", python(self.SHOW))
        assert len({*first.first_line.split(), *rest.first_line.split()}) == everything
        assert len(output("run", *python(self.SHOW)).split()) == everything
        third = start.queued("--cpus 1", python(self.SHOW))
        assert "1 core" in third.reason and "(first) holds 1" in third.reason
        finish(first)
        assert third.stdout.readline().strip() == first.first_line

    def test_thread_pools_follow_the_cap(self):
        program = """
            import numpy, threadpoolctl
            print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
        """
        assert output("run", "--cpus=1", *python(program), env={"OMP_NUM_THREADS": "8"}) == "{1}"

    def test_a_process_that_widens_its_affinity_is_put_back(self):
        program = f"""
            import os, time
            os.sched_setaffinity(0, {os.sched_getaffinity(0)})
            while len(os.sched_getaffinity(0)) > 1:
                time.sleep(0.02)
            print("confined")
        """
        assert output("run", "--cpus=1", *python(program)) == "confined"

    @pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
    def test_the_budget_is_lowered_to_the_affinity(self):
        core = max(os.sched_getaffinity(0))
        done = trimtab(
            "run",
            "--cpus=2",
            *python(self.SHOW),
            preexec_fn=lambda: os.sched_setaffinity(0, {core}),
        )
        assert done.stdout == f"{core}\n" and "lowered to 1" in done.stderr

    def test_a_job_inside_a_job_draws_on_it(self):
        inner = [TRIMTAB, "run", "--cpus=1", "--wait=0", "echo", "inside"]
        assert output("run", f"--cpus={len(os.sched_getaffinity(0))}", *inner) == "inside"


def test_max_concurrent_and_wait(start):
    running = [start.running("--name pair --gpus 0 --max-concurrent 2") for _ in range(2)]
    began = time.monotonic()
    done = trimtab("run", "--name=pair", "--max-concurrent=2", "--wait=0.3s", "echo", "ran")
    assert (done.returncode, done.stdout) == (75, "") and time.monotonic() - began > 0.3
    assert "gave up" in done.stderr and "at most 2 at once" in done.stderr
    waiter = start.queued("--name pair --gpus 0 --max-concurrent 2")
    finish(running[0])
    assert waiter.stdout.readline() == "started\n"


def test_host_memory_is_learned_and_reserved(start):
    command = python(
        "import sys; held = b'x' * (200 << 20); print('full', flush=True); sys.stdin.read()"
    )
    output("run", *command)
    start.running("", command)
    assert 200 << 20 < entries()[0].grant.memory < 320 << 20
    everything = psutil.virtual_memory().total
    done = trimtab("run", f"--memory={everything - (100 << 20)}", "--wait=0", "true")
    assert done.returncode in (2, 75) and "memory" in done.stderr


def test_dataloader_workers_run(tmp_path):
    program = """
        import torch
        loader = torch.utils.data.DataLoader(range(10), batch_size=2, num_workers=2)
        print(int(sum(loader).sum()), torch.get_num_threads())
    """
    assert output("run", "--cpus=1", *python(program)) == "45 1"
