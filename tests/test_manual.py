"""The manual's code, as a reader runs it. A guide must print its `text` blocks, figures aside."""

import re

import pytest
from manual import MANUAL, run_guide, run_program
from support import ROOT

#: Python blocks that are not run here: by page, a word that only that block has, and why.
NOT_RUN = {
    "docs/cluster.md": {
        "SLURMCluster": "It needs Slurm.",
        "LocalCluster": "tests/cluster runs it, and checks what it prints.",
    },
}
PROGRAMS = MANUAL.programs(NOT_RUN)


def without_figures(text):
    return re.sub(r"\d[\d.]*(?: (?:[KMG]iB|[mµ]?s)\b)?", "#", text)


@pytest.mark.parametrize("page", PROGRAMS)
def test_a_reference_page(page, in_a_new_folder):
    run_program(PROGRAMS[page])


# tests/slurm runs the guide to Slurm.
@pytest.mark.parametrize("page", [page for page in MANUAL.guides if "slurm" not in page])
def test_a_guide(page, in_a_new_folder, start):
    printed = run_guide(MANUAL.guide(page), start)
    for line in without_figures("".join(MANUAL.blocks(page, "text"))).splitlines():
        assert line.removeprefix("...") in without_figures(printed), printed


@pytest.mark.parametrize("page", MANUAL.pages)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
