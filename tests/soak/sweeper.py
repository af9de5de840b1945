"""The soak's owner of sweeps, who sees each through to its end whatever is done to it."""

import json
import shutil
import signal
import time

import launch
from stage import HUNG_S, below, own, send

from trimtab.jobs import records, sweeps

JOBS = 12
#: The lock lasts until the job's last process has gone.
_SCRIPT = """
exec 9> "$0/lock-$1"
flock -n 9 || touch "$0/twice-$1"
echo started >> "$0/job-$1"
sleep 0.3 && echo ended >> "$0/job-$1"
"""


def sweep(stage, rng):
    folder = stage.folder / "sweep"
    while stage.rest(rng.uniform(0, 3)):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        began, flags = time.monotonic(), rng.choice([[], ["--max-concurrent=3"], ["--gpus=0"]])
        command = ["sh", "-c", _SCRIPT, folder, "{}"]
        done = launch.trimtab("run", "--detach", f"--each=1-{JOBS}", *flags, "--", *command)
        assert not done.returncode or stage.was_full_since(began), done.stderr
        if not done.returncode:
            _follow(stage, rng, done.stdout.strip(), folder)
            stage.count("sweeps that ran each job")


def _follow(stage, rng, job, folder):
    def runs(number):
        return (folder / f"job-{number}").read_text().split()

    finished, said, progressed_at = {}, "", time.monotonic()
    while True:
        assert time.monotonic() - progressed_at < HUNG_S, f"sweep {job} is stuck: {said}"
        for index, row in enumerate(sweeps.rows(records.load(job))):
            if row.state == "finished":
                progressed_at = progressed_at if index in finished else time.monotonic()
                assert finished.setdefault(index, runs(index + 1)) == runs(index + 1), job
                assert finished[index][-1] == "ended", f"job {index + 1} of {job} never ended"
        assert not list(folder.glob("twice-*")), f"a job of {job} has run twice at once"
        if len(finished) == JOBS and not _entries(job):
            if records.load(job).state == "finished":
                return
        elif stage.rest(rng.uniform(0, 2)) and rng.random() < 0.7:
            _strike(stage, rng, job)
        stage.wait_for(lambda: all(e.job != job for e in _entries(job)), f"sweep {job}")
        (found,) = json.loads(launch.trimtab("wait", job, "--json").stdout)["jobs"]
        if found["state"] != "finished":
            verb = "resume" if found["state"] == "interrupted" else "retry"
            said = found, launch.trimtab(verb, job).stderr


def _entries(job):
    return [entry for entry in launch.entries() if job in (entry.job, entry.sweep)]


def _strike(stage, rng, job):
    launchers = {entry.job: own(entry.pid) for entry in _entries(job) if not entry.orphaned}
    if (runner := launchers.pop(job, None)) is None:
        return
    blows = {
        "kill the runner": lambda: send([runner], signal.SIGKILL),
        "kill a launcher": lambda: send([p for p in launchers.values() if p][:1], signal.SIGKILL),
        "pull the plug": lambda: send([runner, *below(runner)], signal.SIGKILL),
        "shut down": lambda: send([runner], signal.SIGTERM),
        "cancel": lambda: launch.trimtab("cancel", job),
        "pause": lambda: [launch.trimtab(verb, job) for verb in ("pause", "resume")],
    }
    blow = rng.choice(list(blows))
    blows[blow]()
    stage.count(f"fault: sweep, {blow}")
