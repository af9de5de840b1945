"""The ledger's files, with real locks and real neighbours."""

import fcntl
import json
import os
import random
import shutil
import signal
import tempfile
import time
import zlib
from pathlib import Path

import pytest
from launch import entries, output, python, refusal, status
from support import eventually

from trimtab.ledger import files
from trimtab.ledger.claim import Claim
from trimtab.ledger.entries import Grant, Request

ONE_AT_A_TIME = Request(slot="s", max_concurrent=1)
HOLDER = """
    import os, sys
    from trimtab.ledger.claim import Claim
    from trimtab.ledger.entries import Request
    claim = Claim("job", "holder")
    claim.attempt(Request(slot="s", max_concurrent=1))
    if not os.fork():
        print("held", flush=True)
    sys.stdin.read()
"""
GOOD = {"format": 1, "kind": "job", "name": "x", "job": "x", "pid": 1, "pid_space": 0, "since": 1}


def line(data):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    return b"%08x %s\n" % (zlib.crc32(data), data)


@pytest.fixture
def plant():
    """Puts a locked file in the ledger, as another user might."""
    opened = []

    def plant(content, size=0):
        files.location().mkdir(exist_ok=True)
        opened.append(file := (files.location() / files.new_name()).open("wb", buffering=0))
        file.write(content)
        file.truncate(max(size, len(content)))
        fcntl.flock(file, fcntl.LOCK_EX)

    yield plant
    for file in opened:
        file.close()


def test_a_killed_holder_is_gone_though_its_forked_child_lives(start):
    holder = start(python(HOLDER))
    assert holder.stdout.readline() == "held\n"
    claim = Claim("job", "next")
    assert claim.wait(ONE_AT_A_TIME, 0, print) is None
    holder.kill()
    holder.wait()
    assert claim.wait(ONE_AT_A_TIME, 0, print) == Grant(slot="s")
    claim.release()
    assert os.listdir(files.location()) == []


def test_racing_processes_never_share_a_slot(start, tmp_path):
    racer = f"""
        import os
        from trimtab.ledger.claim import Claim
        from trimtab.ledger.entries import Request
        for _ in range(30):
            claim = Claim("job", "racer")
            while claim.wait(Request(slot="s", max_concurrent=1), 0, print) is None:
                claim.release()  # With no place in line, only the second look keeps them apart.
            os.mkdir({str(tmp_path / "inside")!r})
            os.sched_yield()
            os.rmdir({str(tmp_path / "inside")!r})
            claim.release()
    """
    for process in [start(python(racer)) for _ in range(4)]:
        assert process.wait() == 0, process.stderr.read()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_users_share_a_ledger_whatever_their_umask(monkeypatch):
    def as_user(uid, action):
        if not (pid := os.fork()):
            try:
                os.umask(0o077)
                os.setuid(uid)
                os._exit(action())
            finally:
                os._exit(9)
        return pid

    def hold():
        claim = Claim("job", "first")
        claim.attempt(ONE_AT_A_TIME)
        time.sleep(60)

    def try_it():
        return int(Claim("job", "second").wait(ONE_AT_A_TIME, 0, print) is None)

    shared = Path(tempfile.mkdtemp(dir="/tmp"))
    shared.chmod(0o1777)
    monkeypatch.setenv("TRIMTAB_LEDGER", str(shared / "ledger"))
    first = as_user(60001, hold)
    try:
        eventually(lambda: [entry.uid for entry in entries()] == [60001])
        assert os.waitstatus_to_exitcode(os.waitpid(as_user(60002, try_it), 0)[1]) == 1
    finally:
        os.kill(first, signal.SIGKILL)
        os.waitpid(first, 0)
    assert os.waitstatus_to_exitcode(os.waitpid(as_user(60002, try_it), 0)[1]) == 0
    shutil.rmtree(shared)


def test_bad_entries_are_passed_over(plant, tmp_path):
    for content in (
        b"\0garbage",
        line(b"[" * 20_000),
        line(b'{"x":' + b"[" * 9000 + b"]" * 9000 + b"}"),
        line(b"\xff\xfe"),
        line(GOOD | {"format": 2}),
        line(GOOD | {"grant": {"cards": {"a": -1}}}),
        line(GOOD | {"since": "soon"}),
        line(GOOD | {"job": "../../x"}),
        line(GOOD)[:-9],
    ):
        plant(content)
    plant(b"huge", size=1 << 40)
    plant(line(GOOD | {"uid": 12345, "file": "elsewhere"}))
    os.mkfifo(files.location() / "pipe.entry")
    (files.location() / "folder.entry").mkdir()
    (target := tmp_path / "target").write_bytes(line(GOOD))
    (files.location() / "link.entry").symlink_to(target)
    (only,) = entries()
    assert only.uid == os.geteuid() and (files.location() / only.file).exists()
    assert output("run", "echo", "ok") == "ok"
    assert target.read_bytes() == line(GOOD)


@pytest.mark.parametrize("seed", range(3))
def test_no_value_in_an_entry_breaks_a_reader(seed, plant):
    from trimtab.cli import display
    from trimtab.devices import nvml
    from trimtab.ledger import shares

    rng, uuids = random.Random(seed), [*nvml.cards(), "unknown"]

    def number():
        return rng.choice([0, 0, 1, 2, 1 << 20, 1 << 32])

    for _ in range(25):
        cards = {uuid: number() for uuid in rng.sample(uuids, rng.randint(0, len(uuids)))}
        request = {key: number() for key in ("cpus", "memory", "gpus", "max_concurrent")}
        request |= {"cards": rng.choices(uuids, k=2), "gpu_memory": rng.choice([None, number()])}
        varied = {
            "kind": rng.choice(["job", "reserve", "runtime"]),
            "job": rng.choice(["", "a", "b"]),
            "parent": rng.choice(["", "a", "b"]),
            "pid": number(),
            "grant": {"cards": cards, "cores": [number()], "memory": number()},
            "base": cards,
            "request": rng.choice([None, request]),
            "short": rng.sample(["gpu", "cores", "memory", "slot"], 2),
            "beat": time.monotonic(),
            "report": {"ends": [number(), number(), number()], "lasts": number()}
            | rng.choice([{}, {"started": 1, "processes": [number()]}])
            | rng.choice([{}, {}, {"tally": {"total": number(), "failed": number(), "mean_s": 1}}]),
            "sweep": rng.choice(["", "a", "b"]),
            "priority": rng.choice([0, 1, -1]),
            "ceiling": number(),
            "gpu_range": rng.choice([None, {key: number() for key in ("least", "need", "most")}]),
        }
        plant(line(GOOD | varied))
    assert len(entries()) == 25
    display.show(watch=False, as_json=False)
    claim = Claim("job", "reader")
    claim.attempt(Request(cpus=1, cores=(5,), memory=1, gpus=1, cards=tuple(nvml.cards())))
    assert all(nbytes >= 0 for nbytes in shares.divide(claim.look(nvml.cards())).values())
    claim.release()


def test_an_entry_cannot_get_a_process_signalled_or_write_to_a_terminal(plant, start):
    bystander = start(["cat"])
    name = "\x1b[2J[red]x[/red]\n"
    plant(line(GOOD | {"pid": bystander.pid, "name": name, "grant": {"slot": "s"}}))
    assert "TRIMTAB_HOME" in refusal("cancel", "x")
    assert bystander.poll() is None
    waited = refusal("run", "--name=s", "--max-concurrent=1", "--wait=0", "true", status=75)
    for text in (output("status"), waited):
        assert r"\x1b[2J[red]x[/red]\n" in text and "\x1b" not in text


def test_an_entry_tells_nothing_of_arguments_or_environment(start):
    start.running("", ["sh", "-c", "echo hunter2; cat"], env={"SOMETHING": "hunter2"})
    (path,) = files.location().iterdir()
    assert b'"sh"' in path.read_bytes() and b"hunter2" not in path.read_bytes()


def test_a_half_written_copy_is_not_read():
    claim = Claim("job", "writer")
    claim.attempt(ONE_AT_A_TIME)
    os.pwrite(claim.file.fd, b"torn", 30)
    assert [entry.grant.slot for entry in entries()] == ["s"]
    claim.release()


def test_a_job_whose_entry_is_deleted_enters_it_again(start):
    start.running("--name kept")
    shutil.rmtree(files.location())
    eventually(lambda: [job["state"] for job in status()["jobs"]] == ["running"])


def test_the_default_folder_may_not_be_a_link(tmp_path, monkeypatch):
    monkeypatch.delenv("TRIMTAB_LEDGER")
    monkeypatch.setattr(files.locks, "shared_folder", lambda: tmp_path)
    (tmp_path / "theirs").mkdir()
    (tmp_path / "trimtab").symlink_to(tmp_path / "theirs")
    with pytest.raises(files.LedgerError, match="symbolic link"):
        Claim("job", "x").attempt(Request())
    assert not os.listdir(tmp_path / "theirs")
