"""Spoilt entries whose holders live, and so cannot be swept away."""

import random
import time
import zlib
from contextlib import contextmanager

import msgspec
import spoiling
from launch import python, trimtab
from spoiling import SAMPLES, seeded, strict_json

from trimtab.cli import display
from trimtab.devices import locks, nvml
from trimtab.ledger import entries, files
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Grant, Request

SAMPLE = (SAMPLES / "ledger-1.entry").read_bytes()
ENTRY = SAMPLE.partition(b"\n")[0].partition(b" ")[2]


@contextmanager
def held(data):
    files.location().mkdir(exist_ok=True)
    with (files.location() / files.new_name()).open("wb", buffering=0) as file:
        locks.hold(file.fileno())
        file.write(data)
        yield


def with_checksum(data):
    return b"%08x %s\n" % (zlib.crc32(data), data)


@seeded(50)
def test_damage_to_one_copy_loses_nothing(seed):
    rng, whole = random.Random(seed), entries.decode(ENTRY)
    start, size = rng.choice([0, 24 << 10]), len(with_checksum(ENTRY))
    copy = spoiling.damaged(rng, SAMPLE[start : start + size]).ljust(size, b"\0")
    with held(SAMPLE[:start] + copy + SAMPLE[start + len(copy) :]):
        [entry] = files.read_all(files.location())
    assert msgspec.structs.replace(entry, file=whole.file, uid=whole.uid) == whole


@seeded(80)
def test_a_spoilt_entry_stops_neither_a_request_nor_status(seed, capsys):
    # It holds part of the first card and waits for more, so all of it is looked at.
    first, *others = [*nvml.cards()] or ["none"]
    data = ENTRY.replace(b"GPU-0", first.encode()).replace(b"GPU-1", first.encode())
    data = data.replace(b"%d" % (6 << 30), b"1000").replace(b"161.0", b"%f" % time.monotonic())
    claim = Claim("job", "next")
    request = Request(
        cpus=1, cores=(9,), gpus=len(others), cards=tuple(nvml.cards()), gpu_memory=1000
    )
    with held(with_checksum(spoiling.spoilt_json(random.Random(seed), data))):
        display.show(watch=False, as_json=True)
        assert len(strict_json(capsys.readouterr().out)["cards"]) == len(nvml.cards())
        display.show(watch=False, as_json=False)
        assert isinstance(claim.wait(request, 0, print), Grant)
    claim.release()


def test_a_newer_entry_is_reported_once_and_left_alone():
    with held(with_checksum(b'{"format": 2, "all": "different"}')):
        done = trimtab("run", *python("print('ok')"))
        assert len(list(files.location().iterdir())) == 1
    assert (done.returncode, done.stdout) == (0, "ok\n")
    assert done.stderr.count("is not counted, since it has format 2, from a newer trimtab") == 1
