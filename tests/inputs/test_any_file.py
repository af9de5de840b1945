"""What every file that is read whole must refuse: in one line, at once, and leaving it as it is."""

import json
import os
import re

import pytest
from spoiling import SAMPLES, assert_clear

from trimtab.doctor import baseline
from trimtab.doctor import files as doctor
from trimtab.doctor.model import Checkup
from trimtab.errors import TrimtabError
from trimtab.jobs import limits, records
from trimtab.simulator import files as simulator

#: By kind: where it goes, how it is read, and its greatest size.
READERS = {
    "settings": (
        lambda folder: folder / "trimtab.toml",
        lambda path: limits.resolve({}, "train", path.parent),
        "1 MiB",
    ),
    "machine": (
        lambda folder: folder / "a.json",
        lambda path: simulator.load_machine(str(path)),
        "4 MiB",
    ),
    "workload": (
        lambda folder: folder / "a.json",
        lambda path: simulator.load_workload(str(path), simulator.load_machine("laptop")),
        "512 MiB",
    ),
    "doctor": (
        lambda folder: folder / "a.json",
        lambda path: doctor.read(path, "doctor", Checkup),
        "4 MiB",
    ),
    "doctor-history": (lambda folder: baseline.path(), lambda path: baseline.load(), "4 MiB"),
    "job": (
        lambda folder: records.root() / "0a1b2c3d" / "job.json",
        lambda path: records.load("0a1b2c3d"),
        "32 MiB",
    ),
}


class File:
    def __init__(self, kind, folder):
        place, self._read, self.limit = READERS[kind]
        self.kind, self.path = kind, place(folder)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def refusal(self, text=None):
        if text is not None:
            self.path.write_text(text, "latin-1")
        with pytest.raises(TrimtabError) as caught:
            self._read(self.path)
        assert_clear(caught.value, self.path)
        assert text is None or self.path.read_text("latin-1") == text
        return str(caught.value)

    def with_value(self, key, text):
        """Its sample, with one more value, which is given as the file would spell it."""
        if self.kind == "settings":
            return f"{key} = {text}\n"
        document = json.loads((SAMPLES / f"{self.kind}-1.json").read_bytes())
        return json.dumps(document | {key: "<value>"}).replace('"<value>"', text)


@pytest.fixture(params=READERS)
def file(request, folder):
    return File(request.param, folder)


def test_a_newer_format(file):
    refusal = file.refusal(file.with_value("format", "3"))
    assert "format 3, from a newer trimtab" in refusal and "delete" not in refusal


@pytest.mark.posix  # On Windows, a file that is made longer is filled with zeros.
def test_a_file_past_its_limit(file):
    file.path.touch()
    os.truncate(file.path, 1 << 40)
    assert f"bigger than {file.limit}" in file.refusal()


@pytest.mark.parametrize("file", sorted(READERS.keys() - {"workload"}), indirect=True)
@pytest.mark.posix
def test_a_file_with_no_end(file):
    file.path.symlink_to("/dev/zero")
    assert f"bigger than {file.limit}" in file.refusal()


def test_deep_nesting(file):
    assert "nested too deeply" in file.refusal(file.with_value("x", "[" * 10**5 + "]" * 10**5))


def test_a_number_of_thousands_of_digits(file):
    assert "digits" in file.refusal(file.with_value("x", "9" * 10**5))


def test_an_older_encoding(file):
    assert "UTF-8" in file.refusal(file.with_value("x", '"é"'))


def test_a_folder_in_its_place(file):
    file.path.mkdir()
    cause = "Permission denied" if os.name == "nt" else "Is a directory"
    assert re.search(f"{cause}|neither a file", file.refusal())
