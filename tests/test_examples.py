"""The examples, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, Counters, emulate, example, run

import trimtab as tt


@pytest.mark.parametrize(
    "runtime",
    [
        {"gpus": 0},
        pytest.param({"gpus": 2, "gpu_memory": "2MiB"}, marks=pytest.mark.gpu),
    ],
)
def test_cholesky(runtime):
    names = example("cholesky")
    original = names["positive_definite"](1100)
    matrix, counters = original.copy(), Counters() if runtime["gpus"] else None
    with tt.Runtime(**runtime):
        names["cholesky"](matrix, 150)
    np.testing.assert_allclose(np.tril(matrix), np.linalg.cholesky(original), atol=1e-12)
    assert counters is None or counters.kernels > 0


@pytest.mark.timeout(400)
def test_the_demo(tmp_path):
    text = tmp_path / "my text.txt"
    text.write_text("\n\n".join(example("embed")["paragraphs"](None)[:80]), encoding="utf-8")
    command = [*emulate("160MiB"), sys.executable, str(ROOT / "examples" / "embed.py"), str(text)]
    output = run(command, timeout=380).stdout
    for part in (
        "(emulated), 160 MiB",
        "OutOfMemoryError",
        "split its 80 rows",
        "the same (80, 384)",
    ):
        assert part in output
    assert re.search(r"rows on (cpu and )?cuda:0,", output)


@pytest.mark.timeout(400)
def test_the_demo_pages():
    program = [sys.executable, str(ROOT / "examples" / "generate.py")]
    expected = run([*emulate("1GiB"), *program], timeout=300).stdout
    small = [*emulate("320MiB"), str(Path(sys.executable).with_name("trimtab")), "run"]
    failed = subprocess.run([*small, "--", *program], capture_output=True, text=True)
    assert failed.returncode == 1 and "torch.OutOfMemoryError" in failed.stderr
    paged = run([*small, "--page", "--", *program])
    assert paged.stdout == expected and "of GPU memory would end it" in paged.stderr


@pytest.mark.timeout(400)
def test_the_demo_trains():
    command = [*emulate("768MiB"), sys.executable, str(ROOT / "examples" / "train.py")]
    output = run(command, timeout=380).stdout
    steps = re.findall(r"^ +\d+ +(\S+) +([\d.]+) +([\d.]+) +([\d.]+) +[\d.]+$", output, re.M)
    assert [device for device, *_ in steps] == ["cuda:0"] * 12
    ours, plain, auroc = np.array([figures for _, *figures in steps], dtype=float).T
    np.testing.assert_allclose(ours, plain, atol=1e-3)
    assert ours[-1] < ours[0] and auroc[-1] > 0.6
    assert "the same 12 losses" in output


@pytest.mark.parametrize(
    "content",
    [
        "One é\nline.\n\nTwo.\n".encode(),
        "\ufeff\r\nOne é\r\nline.\r\n \r\n\r\nTwo.".encode(),
        "One é line.\nTwo.\n\n".encode(),
    ],
)
def test_the_demo_reads_text_as_people_save_it(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    assert example("embed")["paragraphs"](tmp_path / "text") == ["One é line.", "Two."]


@pytest.mark.parametrize(
    ("content", "message"),
    [(b" \n", "no text"), (b"caf\xe9", "not UTF-8"), ("a".encode("utf-16-le"), "not UTF-8")],
)
def test_the_demo_refuses_other_files(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example("embed")["paragraphs"](tmp_path / "text")


def test_the_sweep():
    program = [
        sys.executable,
        str(ROOT / "examples" / "sweep.py"),
        "--shape",
        "16",
        "16",
        "16",
        "16",
        "160",
    ]
    done = run([*emulate("8MiB", gpus=2), *program])
    assert "split its 160 rows" in done.stderr
    assert done.stdout.startswith("40 MiB") and float(done.stdout.split()[-1]) < 1e-5
