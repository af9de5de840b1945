import os
from pathlib import Path

import pytest
from slurm.commands import say
from slurm.programs import LIBRARY, LOOP, until


@pytest.fixture
def node(in_a_new_folder):
    """Leaves the cluster empty, and shows what its jobs wrote if the test fails."""
    Path("loop.py").write_text(LOOP)
    Path("library.py").write_text(LIBRARY)
    yield
    for log in Path().glob("slurm-*.out"):
        print(f"{log}:\n{log.read_text()}")
    say("scancel", "--partition=gpu")
    until(lambda: not say("squeue", "--noheader"))


@pytest.fixture
def variables(in_a_new_folder, monkeypatch):
    """Sets Slurm's variables, named without their prefix, as on a node with no cgroups."""
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)
    for name in ("CUDA_VISIBLE_DEVICES", "ENVIRONMENT"):
        monkeypatch.delenv(name, raising=False)
    Path("slurm.conf").write_text("GresTypes=gpu\n")
    monkeypatch.setenv("SLURM_CONF", os.path.abspath("slurm.conf"))
    # No real cluster may be asked.
    Path("scontrol").write_text("#!/bin/sh\ncat answer\n")
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)

    def set_variables(**given):
        monkeypatch.setenv("SLURMD_NODENAME", "node1")
        for name, value in ({"JOB_ID": 81, "CPUS_ON_NODE": 1} | given).items():
            monkeypatch.setenv(name if name.startswith("CUDA") else f"SLURM_{name}", str(value))

    return set_variables
