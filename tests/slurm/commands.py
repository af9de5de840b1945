"""Slurm's commands, for the cluster of node.sh."""

import os
import re
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from slurm.programs import until
from support import ROOT, run

SCRIPT = ROOT / "examples" / "requeue.sbatch"

on_the_node = [
    pytest.mark.skipif("TRIMTAB_TEST_SLURM" not in os.environ, reason="run `make test-slurm`"),
    pytest.mark.usefixtures("node"),
    pytest.mark.timeout(600),
]


def say(*command):
    return run([str(word) for word in command], timeout=300).stdout.strip()


def sbatch(*arguments):
    return say("sbatch", "--parsable", *arguments)


def field(job, name):
    return re.search(rf"\b{name}=(\S*)", say("scontrol", "show", "job", job))[1]


def await_end(job, seconds=90):
    """Its final state. Slurm's two minutes before a requeued job may start are cut short."""

    def has_ended():
        state, start = field(job, "JobState"), field(job, "EligibleTime")
        later = datetime.now() + timedelta(seconds=30)
        if state == "PENDING" and start[:1].isdigit() and datetime.fromisoformat(start) > later:
            # In the second in which its last run ended, the node would refuse it.
            say("scontrol", "update", f"JobId={job}", "StartTime=now+2")
        return state not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")

    until(has_ended, seconds)
    return field(job, "JobState")


def batch(options, script):
    """What a batch script prints, once it has succeeded."""
    job = sbatch(*options.split(), "--wrap", script)
    assert await_end(job) == "COMPLETED"
    return Path(f"slurm-{job}.out").read_text()
