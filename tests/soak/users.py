"""The soak's users. Each keeps work going, disturbs it, and judges what comes of that."""

import json
import select
import shutil
import signal
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import launch
import loop
import psutil
from stage import below, is_alive, own, press_ctrl_c, send, stopped

from trimtab.errors import TrimtabError
from trimtab.jobs import records

HERE = Path(__file__).parent
#: How much a long-lived process may grow, from the second quarter of its rounds to the last.
MOST_GROWTH = {"memory": 16 << 20, "objects": 2000, "threads": 2, "descriptors": 1}
#: The longest is beyond the ledger's patience with a silent waiter.
_STOPS_S = [0.1, 1, 6]
_CUTTING_OFF = (
    "kill the launcher",
    "kill launcher and keeper",
    "pull the plug",
    "shut down",
    "pause",
)


class JobOwner:
    """Sees one resumable loop after another through to its end, whatever is done to its jobs."""

    def __init__(self, stage, rng, way, flags):
        self._stage, self._random, self._way, self._flags = stage, rng, way, flags
        self._journal = stage.folder / way / "journal"
        self._journal.parent.mkdir()
        self._folder = stage.disk / f"checkpoints-{way}"

    def keep_going(self):
        stage, rng = self._stage, self._random
        while stage.rest(rng.uniform(0, 1 if self._way == "numpy" else 10)):
            first = rng.randrange(1000)
            self._journal.write_text("")
            command = [sys.executable, HERE / "loop.py", self._way]
            command += [self._folder, self._journal, str(first)]
            while not (results := self._noted("gave")):
                self._run_job(command)
            expected = f"gave {loop.expected(first)}"
            assert set(results) == {expected}, f"a wrong result: {results}, not {expected}"
            stage.count("loops with the right result")
            shutil.rmtree(self._folder)

    def _run_job(self, command):
        stage, rng, began = self._stage, self._random, time.monotonic()
        flags = [*rng.choice(self._flags).split(), *rng.choice([[], ["--detach"]])]
        flags += ["--name", self._way, "--max-concurrent", "1"]
        known = set(records.ids())
        launcher = stage.start([launch.TRIMTAB, "run", *flags, "--", *command], self._way)
        if "--detach" in flags:
            stage.wait_for(lambda: launcher.poll() is not None, "--detach")
        stage.wait_for(lambda: self._new_job(known) or launcher.poll() is not None, "a launch")
        job = self._new_job(known)
        if job is None or launcher.returncode == 2:
            assert launcher.returncode == 2 and stage.was_full_since(began), f"{flags} is refused"
            assert job is None or not records.load(job).is_resumable, f"{job} is only half refused"
            stage.count("jobs refused for a full disk")
            time.sleep(1)
            return
        stage.count("jobs")
        self._follow(job, launcher)

    def _follow(self, job, launcher):
        # Each time that it is cut off, it may start once more.
        stage, blows, cuts = self._stage, set(), 0
        while True:
            blow, processes = self._strike(job)
            blows.add(blow)
            cuts += blow in _CUTTING_OFF
            stage.wait_for(lambda: launcher.poll() is not None, f"the launcher of {job}")
            stage.wait_for(lambda: not _entries(job), f"job {job}, after {blows}")
            stage.wait_for(lambda left=processes: not any(map(is_alive, left)), f"orphans of {job}")
            starts = len(self._noted("started", job))
            assert starts <= 1 + cuts, f"job {job} has started {starts} times, after {blows}"
            record = next((r for r in records.readable() if r.id == job), None)
            if record is None or not record.is_resumable:
                break
            assert cuts, f"job {job} would be resumed, though it was never cut off: {blows}"
            self._resume(job)
        if not blows & {"Ctrl-C", "cancel", "kill the program", "kill the keeper"}:
            assert self._noted("gave", job), f"job {job} is lost or has failed, after {blows}"
            assert record is None or record.state == "finished", f"job {job} is {record.state}"

    def _resume(self, job):
        began = time.monotonic()
        done = launch.trimtab("resume", job)
        assert not done.returncode or self._stage.was_full_since(began), done.stderr
        if done.returncode:
            time.sleep(1)
        elif job in done.stdout:
            self._stage.count("jobs resumed")

    def _strike(self, job):
        """Returns what it has done to the job, if anything, and the processes that it had then."""
        stage, rng = self._stage, self._random
        if rng.random() < 0.7:  # Otherwise the blow may find it queued, or starting.
            before = self._saves()
            stage.wait_for(lambda: self._saves() != before or not _entries(job), f"{job} to save")
        is_on = stage.rest(rng.uniform(0, 1.5))
        launcher = next((own(entry.pid) for entry in _entries(job)), None)
        if not is_on or launcher is None or rng.random() < 0.2:
            return None, []
        family = below(launcher)
        blow = rng.choice(list(_BLOWS))
        _BLOWS[blow](launcher, family, job, rng)
        stage.count(f"fault: job, {blow}")
        return blow, family

    def _saves(self):
        return set(self._folder.glob("*.trimtab"))

    def _new_job(self, known):
        fresh = set(records.ids()) - known
        return next((job for job in fresh if _name_of(job) == self._way), None)

    def _noted(self, word, job=None):
        lines = [line.split(" ", 1) for line in self._journal.read_text().splitlines()]
        return [text for who, text in lines if text.startswith(word) and job in (None, who)]


def own_jobs(stage, rng, way, flags):
    JobOwner(stage, rng, way, flags).keep_going()


def _entries(job):
    return [entry for entry in launch.entries() if entry.job == job]


def _name_of(job):
    with suppress(TrimtabError):
        return records.load(job).name


def named(processes, word):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            found += [process] if process.name().startswith(word) else []
    return found


def _pull_the_plug(launcher, family, job, rng):
    send([launcher, *family], signal.SIGSTOP)
    send([*reversed(below(launcher)), launcher], signal.SIGKILL)


def _stop(processes, rng):
    with stopped(processes):
        time.sleep(rng.choice(_STOPS_S))


def _cancel(launcher, family, job, rng):
    done = launch.trimtab("cancel", job)
    assert not done.returncode or "has ended already" in done.stderr, done.stderr


def _pause(launcher, family, job, rng):
    """Half of the time, it is killed while it is paused."""
    launch.trimtab("pause", job)
    time.sleep(rng.choice(_STOPS_S))
    if rng.random() < 0.5:
        send([launcher], signal.SIGKILL)
    launch.trimtab("resume", job)


def _orphan(launcher, family, job, rng):
    send([launcher], signal.SIGSTOP)
    send([*named(below(launcher), "job-keeper"), launcher], signal.SIGKILL)


_BLOWS = {
    "pause": _pause,
    "kill launcher and keeper": _orphan,
    "kill the launcher": lambda launcher, *_: send([launcher], signal.SIGKILL),
    "kill the keeper": lambda _, family, *__: send(named(family, "job-keeper"), signal.SIGKILL),
    "kill the program": lambda _, family, *__: send(named(family, "python"), signal.SIGKILL),
    "pull the plug": _pull_the_plug,
    "shut down": lambda launcher, family, *_: send([launcher, *family], signal.SIGTERM),
    "Ctrl-C": lambda launcher, *_: press_ctrl_c(launcher),
    "cancel": _cancel,
    "stop the launcher": lambda launcher, _, __, rng: _stop([launcher], rng),
    "stop it all": lambda launcher, family, _, rng: _stop([launcher, *family], rng),
}


class Caller:
    """A process that runs `caller.py`."""

    def __init__(self, stage, role):
        self._stage, self._role = stage, role
        command = [sys.executable, HERE / "caller.py", role]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        self.popen = stage.start(command, role, **pipes)
        self.process = own(self.popen.pid)
        self.answer()

    def ask(self, rng):
        self.popen.stdin.write(b"%d\n" % rng.getrandbits(32))

    def answer(self):
        pipe = [self.popen.stdout]
        self._stage.wait_for(lambda: select.select(pipe, [], [], 0)[0], f"the {self._role}'s round")
        line = self.popen.stdout.readline()
        assert line, f"the {self._role} has died, with status {self.popen.wait()}"
        answer = json.loads(line)
        if answer:
            self._stage.count(f"rounds of library calls: {answer['outcome']}")
        return answer

    def end(self):
        """Returns its exit status."""
        self.popen.stdin.close()
        self._stage.wait_for(lambda: self.popen.poll() is not None, f"the {self._role} to exit")
        self.popen.stdout.close()
        return self.popen.returncode


def visit(stage, rng):
    """Programs that use the library for a while, and mostly meet a sudden end."""
    while stage.rest(rng.uniform(0, 10)):
        caller = Caller(stage, "visitor")
        for _ in range(rng.randint(1, 8)):
            caller.ask(rng)
            caller.answer()
            time.sleep(rng.uniform(0, 1))
        ending = rng.choice([0, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGINT])
        caller.ask(rng)
        time.sleep(rng.expovariate(10))
        if ending:
            send([caller.process], ending)
            stage.count(f"fault: library, {ending.name}")
        status = caller.end()
        last_words = (stage.folder / "visitor.log").read_text().splitlines()[-1]
        if (ending, status, last_words) == (signal.SIGINT, 1, "KeyboardInterrupt"):
            continue  # Python forgets the signal if a thread runs `exec` while it exits.
        assert status == -ending, f"the visitor got signal {ending}, and ended with {status}"


def reside(stage, rng):
    """One process for the whole soak. Returns how it has grown."""
    caller, levels = Caller(stage, "resident"), []
    while stage.rest(rng.uniform(0, 0.6)):
        caller.ask(rng)
        time.sleep(rng.expovariate(20))
        if rng.random() < 0.3:
            send([caller.process], signal.SIGINT)
            stage.count("fault: library, SIGINT that is caught")
        elif rng.random() < 0.05:
            _stop([caller.process], rng)
            stage.count("fault: library, SIGSTOP")
        levels.append(caller.answer()["levels"])
    stage.wait_for(
        lambda: all(entry.pid != caller.popen.pid for entry in launch.entries()),
        "the idle resident to give its lease back",
    )
    assert caller.end() == 0, "the resident did not exit cleanly"
    quarter = len(levels) // 4
    assert quarter >= 5, f"{len(levels)} rounds are too few to show growth"
    lines, is_flat = [], True
    for name, most in MOST_GROWTH.items():
        early, late = (
            statistics.median_low(each[name] for each in part)
            for part in (levels[quarter : 2 * quarter], levels[-quarter:])
        )
        lines.append(f"the resident's {name}: {early:,}, then {late:,}")
        is_flat &= late - early <= most
    assert is_flat, "\n".join([f"growth over {len(levels)} rounds", *lines])
    return "\n".join(lines)


def watch(stage, rng):
    """Whatever else happens, `status` works."""
    while stage.rest(rng.uniform(2, 6)):
        assert len(launch.status()["cards"]) == 2
        stage.count("looks at the status")
