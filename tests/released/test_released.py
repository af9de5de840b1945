"""What was written for the release, or by it, works with today's source. See docs/testing.md."""

import hashlib
import os
import pickle
import re
import shlex
import sys
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from manual import MANUAL, Manual, run_guide, run_program
from support import ROOT, emulate, run, script

import trimtab as tt
from trimtab.cli import options

FROZEN = Path(__file__).parent / "0443869"
DIGEST = "806fbc809a0d347d2b38c1625056522e2d57bf5202d76bc5c1f7a37ba45686ca"
RELEASED = Manual(FROZEN)


class Example(NamedTuple):
    card: str
    arguments: str
    prints: str
    #: The test that runs today's version as a program, if there is one.
    todays_test: str | None


EXAMPLES = {
    "cartpole": Example(
        "64MiB",
        "--iterations 2",
        "finished 2 iterations",
        "resuming/test_cartpole.py::test_it_goes_on_with_another_card_and_then_with_none",
    ),
    "cholesky": Example("64MiB", "--size 300 --tile 100", r"residual \S+e-1\d", None),
    "embed": Example(
        "160MiB", "text.txt", r"the same \(3, 384\)", "test_examples.py::test_the_demo"
    ),
    "finetune": Example(
        "768MiB",
        "--steps 3",
        r"step +3 +loss \d",
        "test_finetune.py::test_steps_move_to_the_cpu_while_the_card_is_taken",
    ),
    "sweep": Example(
        "8MiB",
        "--shape 16 16 16 16 64",
        r"largest error \S+e(-0[6-9]|\+00)",
        "test_examples.py::test_the_sweep",
    ),
}
PROGRAMS = RELEASED.programs({"docs/cluster.md": ["SLURMCluster"]})


def is_run_elsewhere(path):
    """Whether today's version is the same, and its own test runs it."""
    if os.environ.get("RELEASED_ALL") or not (ROOT / path).exists():
        return False
    if path in RELEASED.guides:
        return RELEASED.guide(path) == MANUAL.guide(path)
    if path in PROGRAMS:
        return RELEASED.blocks(path, "python") == MANUAL.blocks(path, "python")
    if (test := EXAMPLES[Path(path).stem].todays_test) is None:
        return False
    file, name = test.split("::")
    has_test = (ROOT / "tests" / file).exists()
    has_test = has_test and f"def {name}(" in (ROOT / "tests" / file).read_text(encoding="utf-8")
    return has_test and (FROZEN / path).read_bytes() == (ROOT / path).read_bytes()


PATHS = [*(f"examples/{path.name}" for path in sorted(FROZEN.glob("examples/*.py"))), *PROGRAMS]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("path", [p for p in PATHS + RELEASED.guides if not is_run_elsewhere(p)])
def test_a_program(path, in_a_new_folder, start):
    if path in RELEASED.guides:
        run_guide(RELEASED.guide(path), start)
    elif path in PROGRAMS:
        run_program(PROGRAMS[path])
    else:
        card, arguments, prints, _ = EXAMPLES[Path(path).stem]
        Path("text.txt").write_text("One paragraph.\n\nAnother.\n\nThe last.")
        command = [*emulate(card), sys.executable, str(FROZEN / path), *arguments.split()]
        assert re.search(prints, run(command, timeout=380).stdout)


def test_every_command_line_is_still_accepted():
    """Those on reference pages name programs and files that do not exist, so they cannot run."""
    text = "".join(block for page in RELEASED.pages for block in RELEASED.blocks(page, "sh"))
    lines = re.findall(r"^(?:srun )?trimtab (.+)", text, re.MULTILINE)
    actions = {options.parse(shlex.split(line, comments=True)).action for line in lines}
    assert actions == {"run", "status", "cancel", "resume", "simulate", "explain", "doctor"}


@pytest.mark.parametrize("name", ["tasks.pickle", "tasks-3.11.cloudpickle"])
def test_pickled_tasks(name, tmp_path):
    if name.endswith("cloudpickle") and sys.version_info[:2] != (3, 11):
        pytest.skip("it holds the bytecode of Python 3.11")
    folder = FROZEN / "pickles"
    source = f"""
        import pickle, sys, cloudpickle, numpy as np, torch
        sys.path += {[str(folder)] if name == "tasks.pickle" else []}
        old = pickle.load(open({str(folder / name)!r}, "rb"))
        for tasks in (old, pickle.loads(cloudpickle.dumps(old))):
            a = np.zeros(1)
            print(tasks["bump"].options(on="gpu")(a), tasks["bump on the CPU"](a), a[0], end=" ")
            too_big = torch.ones(1 << 22)
            print(int(tasks["total"](too_big)), tasks["factorial"](4), tasks["triple"](2))
    """
    printed = run(script(tmp_path, source, card="8MiB")).stdout
    assert printed == 2 * f"variant plain 2.0 {1 << 22} 24 6\n"


def test_a_pickled_estimate():
    old = pickle.loads((FROZEN / "pickles" / "estimate.pickle").read_bytes())
    assert type(old) is type(tt.task(np.sum, on="cpu").estimate(np.ones(4)))
    assert astuple(old) == (1 << 20, False, "cpu", None, "declared")


def test_the_frozen_files_are_unchanged():
    digest = hashlib.sha256()
    for path in sorted(FROZEN.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            digest.update(path.relative_to(FROZEN).as_posix().encode() + path.read_bytes())
    assert digest.hexdigest() == DIGEST, "change the source to suit these files, never the reverse"
