"""Finds the code in a manual, today's or a release's, and runs it on two emulated cards of 64 MiB.

On a reference page, the Python blocks make one program. In a guide, each Python block is a file
that its first line names, and the `sh` blocks run in order.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from launch import status
from support import ROOT, emulate, eventually, run


class Guide(NamedTuple):
    files: list[str]
    commands: str


class Manual:
    def __init__(self, root):
        self.root = root
        paths = [root / "README.md", *sorted((root / "docs").rglob("*.md"))]
        self.pages = [path.relative_to(root).as_posix() for path in paths]
        self.guides = [page for page in self.pages if page.startswith("docs/guides/")]

    def blocks(self, page, language):
        text = (self.root / page).read_text(encoding="utf-8")
        return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)

    def programs(self, not_run):
        """By reference page. `not_run` has, by page, a word from each block to leave out."""
        found = {page: self.blocks(page, "python") for page in self.pages}
        for page, words in not_run.items():
            for word in words:
                [left_out] = [block for block in found[page] if word in block]
                found[page].remove(left_out)
        return {p: "\n".join(code) for p, code in found.items() if code and p not in self.guides}

    def guide(self, page):
        return Guide(self.blocks(page, "python"), "\n".join(self.blocks(page, "sh")))


MANUAL = Manual(ROOT)


def run_program(program):
    """Like `run_guide`, it needs the fixture `in_a_new_folder`."""
    tests = re.findall(r"^def (test_\w+)\(\)", program, re.MULTILINE)
    Path("program.py").write_text(program + "".join(f"\n{name}()" for name in tests))
    run([*emulate("64MiB", gpus=2), sys.executable, "program.py"])


def run_guide(guide, start):
    """Checks that its commands and jobs succeed, and returns what it printed."""
    for block in guide.files:
        name = re.match(r"# (\w+\.py)\n", block)[1]
        assert f"python {name}" in guide.commands
        Path(name).write_text(block)
    # The cards last as long as the shell, which waits for its input so that detached jobs can end.
    script = f"exec 2>&1\n{guide.commands}\necho END\nread || true"
    shell = start([*emulate("64MiB", gpus=2), "bash", "-ec", script])
    printed = "".join(iter(lambda: shell.stdout.readline() or "END\n", "END\n"))
    eventually(lambda: not status()["jobs"], seconds=60)
    shell.stdin.close()
    assert shell.wait() == 0, printed + shell.stderr.read()
    assert {job["state"] for job in status()["ended"]} <= {"finished"}
    return printed
