"""Checks that the tests can fail: breaks a copy of the source in one way at a time.

It fails if a change no longer applies, if its tests pass all the same, or if they fail without it.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
CAMPAIGN = "tests/core/test_campaign.py::test_no_deadlock_leak_or_lost_or_doubled_update"
PROGRAMS = "tests/test_random_programs.py"
OWNERSHIP = "tests/gpu/test_ownership.py"
RERUNS, SUMS = "tests/answers/test_reruns.py", "tests/answers/test_sums.py"
#: pytest's exit statuses.
PASSED, FAILED = 0, 1


class Mutation(NamedTuple):
    what: str
    file: str
    old: str
    test: str
    new: str = "pass"


MUTATIONS = [
    Mutation(
        "stream wait: kernels for their uploads",
        "lanes/gpu.py",
        "card.follow(flight.upload.ended)",
        PROGRAMS,
    ),
    Mutation(
        "stream wait: a download for its kernels",
        "lanes/gpu.py",
        "self.card.follow(kernels.ended)",
        PROGRAMS,
    ),
    Mutation(
        "stream wait: a result's upload for the caller's kernels",
        "backends/torch/copies.py",
        "if is_elsewhere:",
        PROGRAMS,
        "if False:",
    ),
    Mutation(
        "write-back: of a variant's arrays in a handle",
        "backends/torch/resident.py",
        "self._replicas[device].replica.write_back(self._home, arrays=True)",
        PROGRAMS,
    ),
    Mutation(
        "write-back: into the memory that a tensor left",
        "backends/torch/moving.py",
        "transfer.fill(memory, tensor)",
        PROGRAMS,
    ),
    Mutation(
        "write-back: of a variant's plain arrays",
        "lanes/attempt.py",
        "self.converted.write_back(home, arrays=True)",
        PROGRAMS,
    ),
    Mutation(
        "write-back: holding up the program's writes meanwhile",
        "backends/torch/barrier.py",
        "tensor.__class__ = _waiting(cls)",
        OWNERSHIP,
        "found = find = list",
    ),
    Mutation(
        "write-back: before an eviction",
        "core/replicas.py",
        "is_only = datum.valid == bit",
        CAMPAIGN,
        "is_only = datum.reach_host()",
    ),
    Mutation(
        "write-back: noting that the host's copy is stale",
        "core/decisions.py",
        "use.datum.valid = 1 << run.device",
        CAMPAIGN,
    ),
    Mutation(
        "write-back: of a result whose future is held",
        "lanes/keeping.py",
        "kept.download(attempt.run.device, has_tasks=True)",
        "tests/graphs/test_results.py",
    ),
    Mutation(
        "copying a result whose memory something else has",
        "backends/torch/kept.py",
        "torch._C._storage_Use_Count(storage._cdata) > 2",
        "tests/graphs/test_results.py",
        "False",
    ),
    Mutation(
        "keeping a card's copy while another card reads it",
        "core/replicas.py",
        "(datum.forwarding and datum.valid & bit)",
        "tests/core/test_campaign.py::test_nor_in_graphs_that_forward_and_accumulate",
        "False",
    ),
    Mutation(
        "adding up partial sums",
        "runtime/accumulation.py",
        "total += part",
        "tests/graphs/test_accumulates.py",
    ),
    Mutation(
        "rollback: from a snapshot",
        "lanes/rollback.py",
        "saved.restore()",
        PROGRAMS,
    ),
    Mutation(
        "rollback: of what refers to an updated object",
        "lanes/rollback.py",
        "self._outside.restore()",
        "tests/reference/test_retries.py",
    ),
    Mutation(
        "rollback: of what a call only reads",
        "lanes/effects.py",
        "self._held.restore()",
        f"{RERUNS}::test_seeded_programs",
    ),
    Mutation(
        "not repeating a call that uses something up",
        "calls/describe.py",
        "layout.irreversible = layout.irreversible or layout.holdings.used_up",
        RERUNS,
    ),
    Mutation(
        "vetoing a loss that does not decompose",
        "lanes/sampling.py",
        "raise NotSplittable(veto)",
        f"{SUMS}::test_seeded_programs",
    ),
    Mutation(
        "adding gradients in float32",
        "backends/torch/gradients.py",
        "widen(gradient)",
        SUMS,
        "gradient",
    ),
    Mutation(
        "scaling a piece's backward",
        "backends/torch/gradients.py",
        "2.0 ** math.floor(math.log2(rows / total.scaled_for))",
        SUMS,
        "1.0",
    ),
    Mutation(
        "taking turns with an object that is read in place",
        "core/placement.py",
        "if work.serial and",
        CAMPAIGN,
        "if False and",
    ),
    Mutation(
        "rollback: dropping a half-written replica",
        "core/decisions.py",
        "self.replicas.drop(use.datum, self.gpus[run.device])",
        CAMPAIGN,
    ),
    Mutation(
        "rollback: giving a piece's rows back",
        "core/decisions.py",
        "recovery.return_rows(run)",
        CAMPAIGN,
    ),
    Mutation(
        "freeing the upload of a run that is called off",
        "core/pipeline.py",
        "self._out.append(Unstage(run))",
        CAMPAIGN,
    ),
    Mutation(
        "waiting for a lease",
        "core/pipeline.py",
        "if gpu.leased < gpu.capacity and",
        CAMPAIGN,
        "if False and",
    ),
    Mutation(
        "failing what was only on a lost card",
        "core/replicas.py",
        "datum.cause = datum.cause or gpu.lost",
        CAMPAIGN,
    ),
    Mutation(
        "minding the quota in a hand-over",
        "core/cores.py",
        "if task.work.quota is not quota or (quota is not None and quota.parked):",
        CAMPAIGN,
        "if False:",
    ),
]


def run_tests(source, *tests):
    """pytest's exit status, and its line about the first failure."""
    tools = Path(sys.executable).parent
    command = [tools / "trimtab-emulate", "--gpus", "2", "--memory", "64MiB", "--"]
    command += [tools / "pytest", "-x", "-q", "--tb=no", "-p", "no:cacheprovider", *tests]
    # Bytecode goes by the second and the size, and could outlive a mutation.
    variables = {"PYTHONPATH": str(source), "PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "200"}
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return done.returncode, lines[0] if lines else ""


def verdict(mutation, source):
    """Whether the mutation was caught, and how."""
    path = source / "trimtab" / mutation.file
    original = path.read_text()
    if original.count(mutation.old) != 1:
        return False, f"{mutation.file} does not have `{mutation.old}` exactly once"
    mutant = original.replace(mutation.old, mutation.new)
    compile(mutant, path, "exec")
    path.write_text(mutant)
    status, line = run_tests(source, mutation.test)
    path.write_text(original)
    return status == FAILED and bool(line), line or f"{mutation.test} exits with {status}"


def main():
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "src")
        shutil.copytree(ROOT / "src", source, ignore=shutil.ignore_patterns("__pycache__"))
        status, line = run_tests(source, *sorted({mutation.test for mutation in MUTATIONS}))
        if status != PASSED:
            return f"The tests fail with no mutation, with status {status}: {line}"
        missed = 0
        for mutation in MUTATIONS:
            is_caught, how = verdict(mutation, source)
            missed += not is_caught
            print(f"{'caught' if is_caught else 'MISSED'}: {mutation.what}\n    {how}", flush=True)
    print(f"{len(MUTATIONS) - missed} of {len(MUTATIONS)} mutations were caught")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
