"""`--intercept` beside the limit that a job's Python has anyway, on emulated cards of 64 MiB."""

import re
import sys

import pytest
import trimtab_emulator as emulator
from launch import finish, output, python, trimtab
from support import MiB

pytestmark = [pytest.mark.gpu, pytest.mark.emulator]

HELD = ["--intercept", "--gpu-memory=32MiB"]
TORCH = """
import subprocess, sys, torch
def take(mebibytes):
    return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
def fits(mebibytes):
    try:
        return take(mebibytes) is not None
    except torch.OutOfMemoryError:
        return False
"""


def test_pytorch_is_counted_once_and_shares_the_limit_with_c(client):
    program = python(f"""{TORCH}
print(fits(32), fits(33), torch.cuda.get_device_properties(0).total_memory >> 20)
torch.cuda.empty_cache()
held = take(12)
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
with subprocess.Popen({client("primary info plain=12 hold")}, **pipes) as other:
    print(*[other.stdout.readline().strip() for _ in range(3)], fits(9), fits(8))
sys.exit(5)
""")
    done = trimtab("run", *HELD, *program)
    assert done.stdout.split() == ["True", "False", "32", "0", "20/32", "0", "False", "True"]
    assert "32 MiB of GPU 0" in done.stderr and "ran out" not in done.stderr


def test_a_python_that_ignores_its_environment_is_held_too():
    done = trimtab("run", *HELD, sys.executable, "-I", "-c", f"{TORCH}\ntake(40)")
    assert done.returncode == 1 and "it ran out of its 32 MiB" in done.stderr


def test_paging_makes_do_with_what_the_jobs_other_processes_leave(client):
    program = python(f"""{TORCH}
pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
with subprocess.Popen({client("primary plain=12 hold")}, **pipes) as other:
    assert "holding\\n" in other.stdout
    parts = [torch.full((1 << 19,), float(i), device="cuda") for i in range(24)]
    print([int(part.add_(1).mean()) for part in parts] == list(range(1, 25)))
""")
    done = trimtab("run", *HELD, "--page", *program)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "paged" in done.stderr and not re.search("went (on|beyond)", done.stderr)
    assert emulator.stats(0)["peak_bytes"] <= 32 * MiB


def test_a_paged_job_gives_memory_back_and_takes_it_again(start):
    program = python(f"""{TORCH}
parts = [torch.full((1 << 19,), float(i), device="cuda") for i in range(24)]
for _ in range(2):
    print(sum(int(part.add_(1).mean()) for part in parts), flush=True)
    input()
print(sum(int(part.add_(1).mean()) for part in parts))
""")
    job = start.running("--intercept --page", program)
    neighbour = start.running("--gpu-memory 40MiB")
    print(file=job.stdin, flush=True)
    assert (job.first_line, job.stdout.readline()) == ("300", "324\n")
    finish(neighbour)
    assert job.communicate("\n")[0] == "348\n"


def test_tasks_lease_for_themselves_in_a_job_with_no_reservation():
    program = python("""
        import torch, trimtab as tt
        print(tt.task(lambda x: (x + 1).sum(), on="gpu")(torch.ones(1 << 20)).item())
    """)
    done = trimtab("run", "--intercept", "--cpus=1", *program)
    assert done.stdout == "2097152.0\n" and "of GPU 0 (none reserved)" in done.stderr


def test_libraries_get_no_second_limit():
    """JAX's is a fraction of the total that it is told."""
    command = ["sh", "-c", "echo $XLA_PYTHON_CLIENT_MEM_FRACTION $JULIA_CUDA_HARD_MEMORY_LIMIT"]
    assert output("run", HELD[1], *command) == f"0.5 {32 * MiB}"
    assert output("run", *HELD, *command) == "1.0"
