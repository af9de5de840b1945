"""The manual's code, as a reader runs it.

A guide must print each line of its `text` blocks, apart from figures and job ids. In those blocks,
`...` stands for anything.
"""

import re
import shlex

import pytest
from manual import MANUAL, run_guide, run_program
from support import ROOT

from trimtab.cli import options

#: Python blocks that are not run here: by page, a word that only that block has, and why.
NOT_RUN = {
    "docs/cluster.md": {
        "SLURMCluster": "It needs Slurm.",
        "LocalCluster": "tests/cluster runs it, and checks what it prints.",
    },
}
PROGRAMS = MANUAL.programs(NOT_RUN)

# A guide starts PyTorch several times, and may compile the pager.
pytestmark = pytest.mark.timeout(400)


def without_figures(text):
    job_id, figure = r"\b[0-9a-f]{8}(?:n\d+)?\b", r"\d[\d.]*(?: (?:[KMG]iB|bytes|[muµ]?s)\b)?"
    return re.sub(" +", " ", re.sub(f"{job_id}|{figure}", "#", text))


@pytest.mark.parametrize("page", PROGRAMS)
def test_a_reference_page(page, in_a_new_folder):
    run_program(PROGRAMS[page])


# tests/slurm runs the guide to Slurm.
@pytest.mark.parametrize("page", [page for page in MANUAL.guides if "slurm" not in page])
def test_a_guide(page, in_a_new_folder, start):
    printed = run_guide(MANUAL.guide(page), start)
    for line in without_figures("".join(MANUAL.blocks(page, "text"))).splitlines():
        pattern = ".*".join(re.escape(part) for part in line.strip().split("..."))
        assert re.search(pattern, without_figures(printed)), f"{line}\n{printed}"


def test_every_command_line_is_accepted():
    """Those on reference pages name programs and files that do not exist, so they cannot run."""
    text = "".join(block for page in MANUAL.pages for block in MANUAL.blocks(page, "sh"))
    lines = re.findall(r"^(?:srun )?trimtab (\w[^|&\n]*)", text.replace("\\\n", ""), re.MULTILINE)
    commands = [shlex.split(line.removesuffix("2>"), comments=True) for line in lines]
    assert {options.parse(command).action for command in commands} >= {"run", "wait", "explain"}


@pytest.mark.parametrize("page", MANUAL.pages)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
