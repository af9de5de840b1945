"""Nothing that a terminal would act on passes through the `trimtab` logger."""

import logging
import subprocess
import sys

import pytest
import torch
from launch import TRIMTAB
from support import run, script

import trimtab as tt
from trimtab.logs import log

RAW, SPELT = "\x1b[31m\x9b\r\n\u202eé", r"\x1b[31m\x9b\r\n\u202eé"


def test_messages_and_their_arguments_are_spelt_out(caplog):
    log.warning(f"100% {RAW}")
    log.warning("%s took %d%%", RAW, 5)
    log.warning("%(name)s", {"name": RAW})
    log.warning(ValueError(RAW))
    assert caplog.messages == [f"100% {SPELT}", f"{SPELT} took 5%", SPELT, SPELT]


def test_a_traceback_keeps_its_lines_and_loses_its_escapes(caplog):
    try:
        raise ValueError("\x1b[2J") from OSError("\x1b]0;title\x07")
    except ValueError:
        log.exception("failed")
    lines = logging.Formatter().format(caplog.records[0]).split("\n")
    assert lines[:2] == ["failed", r"OSError: \x1b]0;title\x07"]
    assert lines[-1] == r"ValueError: \x1b[2J" and all(map(str.isprintable, lines))


def test_an_argument_that_cannot_be_printed_does_not_raise(caplog):
    class Mute(Exception):
        def __str__(self):
            raise ZeroDivisionError

    log.warning("after: %s", Mute())
    assert caplog.messages == ["after: %s"]


@pytest.mark.gpu
def test_a_tasks_name(caplog):
    def body(x):
        return x + 1

    body.__name__ = body.__qualname__ = RAW
    with tt.Runtime(gpus=1, gpu_memory="8MiB"):
        tt.task(body, gpu_memory="40MiB", page=False)(torch.ones(8))
    assert [text for text in caplog.messages if text.startswith(f"{SPELT}() runs on the CPU")]


@pytest.mark.posix
def test_a_folders_name_in_a_program_that_sets_up_no_logging(tmp_path):
    (folder := tmp_path / "\x1b[31m").mkdir()
    source = f"""
        import pathlib, trimtab as tt
        for _ in tt.resumable(range(3), {str(folder)!r}, every=0):
            pass
        max(pathlib.Path({str(folder)!r}).glob("*.trimtab")).write_text("damaged")
        list(tt.resumable(range(3), {str(folder)!r}, every=0))
    """
    printed = run(script(tmp_path, source)).stderr
    assert r"\x1b[31m" in printed and "\x1b" not in printed


def test_launching_a_job_does_not_import_it():
    command = [sys.executable, "-X", "importtime", TRIMTAB, "run", "--", sys.executable, "-c", ""]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "trimtab.ledger.files" in imported and "trimtab.logs" not in imported
