"""The doctor's files, a machine with no GPU, and the help of every command."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from launch import TRIMTAB, output, refusal, trimtab
from spoiling import SAMPLES

from trimtab.cli import options
from trimtab.devices import system
from trimtab.doctor import baseline, files
from trimtab.doctor.model import Checkup

SAMPLE = SAMPLES / "doctor-1.json"
NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}


def test_a_machine_with_no_driver():
    # Without the variables that lead to any emulated one.
    text = output("doctor", "--compare", SAMPLE, env={"LD_LIBRARY_PATH": "", "PYTHONPATH": ""})
    assert re.search(r"matrix product on one core +[\d.]+ .FLOP/s", text)
    assert "Compared with node1" in text
    assert re.search(r"host: kernel +\S+ +6\.1\.0", text)


def test_an_examination_that_crashes_is_a_finding_and_a_failure(tmp_path):
    crash = "import os, sys\nif 'trimtab.doctor.examination' in sys.orig_argv: os._exit(9)"
    (tmp_path / "sitecustomize.py").write_text(crash)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = trimtab("doctor", env={"PYTHONPATH": path})
    assert "[crashed]" in done.stdout and "nothing found wrong" not in done.stdout
    assert done.returncode == 2 and "crashed (status 9)" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "my nöde.json"
    path.write_text(SAMPLE.read_text(), encoding, newline="\r\n")
    checkup = files.read(path, "doctor", Checkup)
    assert checkup == files.read(SAMPLE, "doctor", Checkup)
    assert checkup.gpus[1].figures["pinned_upload_bytes_per_s"] == pytest.approx(12e9, rel=1e-3)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2, from a newer trimtab"),
        (lambda text: text[:500], "not a file of `trimtab doctor`"),
        (lambda text: "[]", 'lacks "kind"'),
        (lambda text: "[" * 100_000, "not a file of"),
        (lambda text: text + " " * (5 << 20), "bigger than 4 MiB"),
        (lambda text: re.sub(r'(_flops": )[\d.]+', r"\g<1>0", text), "$.host.figures"),
        (lambda text: re.sub(r'(_flops": )[\d.]+', r"\1NaN", text), "$.host.figures"),
        (lambda text: text.replace("node1", r"\ud800"), "surrogate"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, spoil, message):
    (tmp_path / "bad.json").write_text(spoil(SAMPLE.read_text()))
    assert message in refusal("doctor", "--compare", tmp_path / "bad.json")


def test_bad_paths_are_refused_before_measuring(tmp_path):
    assert "No such file" in refusal("doctor", "--compare", tmp_path / "none.json")
    assert "it is a folder" in refusal("doctor", "--save", tmp_path)
    assert "does not exist" in refusal("doctor", "--save", tmp_path / "none" / "a.json")
    for content, why in (
        ('{"trimtab_trace": 1}\n', "it is a trace"),
        ('{"format": 2, "kind": "doctor"}', "newer trimtab"),
    ):
        (kept := tmp_path / "kept").write_text(content)
        assert why in refusal("doctor", "--save", kept) and kept.read_text() == content


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format": 2, "kind": "doctor-history"}', "newer trimtab"), ('{"form', "delete it")],
)
def test_a_history_that_cannot_be_read_is_kept(content, message):
    baseline.path().parent.mkdir()
    baseline.path().write_text(content)
    assert message in output("doctor", env=NO_CARDS)
    assert baseline.path().read_text() == content


def test_reserved_cores_are_left_alone(start):
    if system.cpu_budget() < len(system.cores()):
        pytest.skip("a job cannot reserve every core")
    start.running(f"--name hog --gpus 0 --cpus {len(system.cores())}")
    result = json.loads(output("doctor", "--json", env=NO_CARDS))
    assert result["host"]["figures"] == {}
    assert "(hog) holds" in result["skipped"][-1]["why"]


def test_a_launch_does_not_import_the_doctor():
    command = [sys.executable, "-X", "importtime", TRIMTAB, "run", "--", "true"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "trimtab.jobs.launching" in imported
    assert "trimtab.doctor" not in imported


def test_every_help_has_a_description_and_examples_that_parse():
    commands = re.findall(r"^    (\w+) {2,}", output("--help"), re.MULTILINE)
    assert {"run", "status", "cancel", "resume", "simulate", "doctor"} <= set(commands)
    for command in ([], *([name] for name in commands)):
        text = output(*command, "--help")
        assert text.split("\n\n")[1].endswith(".")
        examples = re.findall(r"^  trimtab (.+)", text.partition("\nexamples:\n")[2], re.MULTILINE)
        actions = {options.parse(shlex.split(example)).action for example in examples}
        assert actions and actions >= set(command)
