"""Checkpoints on the disk: kills, damage, full disks, locks and formats."""

import errno
import itertools
import json
import os
import signal
import stat
from pathlib import Path

import numpy as np
import pytest
from resumable.helpers import checkpoints, contents, finish, program, run_until

import trimtab as tt
from trimtab.checkpoints import file


def counted(folder, stop):
    """Run `stop` more iterations of a loop whose state is its position."""
    state = {"array": np.zeros(1000)}
    run_until(stop, folder, state, lambda _: np.add(state["array"], 1, out=state["array"]))
    assert len(set(state["array"])) == 1
    return int(state["array"][0])


KILLED_AT_EACH_STEP = """
    import itertools, shutil
    from trimtab.checkpoints.folder import Folder

    tt.resumable, np.random  # Imported once, rather than in each fork.

    def run(path, steps_left):
        def step(frame, event, function):
            nonlocal steps_left
            # Before and after each call that could change what is on the disk.
            names = "open", "write", "flush", "fsync", "close", "__exit__", "replace", "unlink"
            if event in ("c_call", "c_return") and function.__name__ in names:
                if not steps_left:
                    os.kill(os.getpid(), signal.SIGKILL)
                steps_left -= 1

        def watched_save(*arguments, save=Folder.save):
            sys.setprofile(step)
            save(*arguments)
            sys.setprofile(None)

        Folder.save = watched_save
        state = {"array": np.zeros(1000)}
        for n in tt.resumable(range(10), path, every=0, state=state):
            if n == 3:
                break
            state["array"] += 1

    for steps in itertools.count():
        shutil.copytree(folder, f"{folder}-{steps}")
        if not (pid := os.fork()):
            run(f"{folder}-{steps}", steps)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        print(status)
        if status != -signal.SIGKILL:
            break
"""


@pytest.mark.posix
def test_a_kill_at_every_step_of_a_save(folder, caplog):
    counted(folder, 2)
    done = finish(folder, KILLED_AT_EACH_STEP)
    *kills, last = map(int, done.stdout.split())
    assert (set(kills), last) == ({-signal.SIGKILL}, 0), done.stderr
    positions = []
    for steps in range(len(kills)):
        left = Path(f"{folder}-{steps}")
        positions.append(counted(left, 0))
        assert counted(left, 1) == positions[-1] + 1 == counted(left, 0)
        assert len(checkpoints(left)) == 2 and len(contents(left)) == 3
    assert len(kills) >= 20 and positions == sorted(positions) and set(positions) == {2, 3}
    assert not caplog.records


@pytest.mark.posix
def test_each_step_is_durable_before_the_next(tmp_path, monkeypatch):
    steps = []

    def record(name, describe):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *a: (steps.append(describe(*a)), real(*a))[1])

    def synced(descriptor):
        status = os.fstat(descriptor)
        return "sync folder" if stat.S_ISDIR(status.st_mode) else f"sync {status.st_size} bytes"

    record("fsync", synced)
    counted(tmp_path / "new" / "deep", 2)
    assert steps[:2] == ["sync folder", "sync folder"]
    record("replace", lambda *_: "rename")
    record("unlink", lambda path: f"delete {path.name}")
    steps.clear()
    counted(tmp_path / "new" / "deep", 1)
    size = checkpoints(tmp_path / "new" / "deep")[-1].stat().st_size
    expected = [f"sync {size} bytes", "rename", "sync folder", "delete checkpoint-000001.trimtab"]
    assert steps[-4:] == expected


def test_a_file_of_many_chunks(folder, monkeypatch):
    monkeypatch.setattr(file, "CHUNK", 7001)
    assert counted(folder, 1) == 1 == counted(folder, 0)


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 2]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: bytes(len(data)),
        *(lambda data, at=at: flip(data, at) for at in (0, 8, 12, 40, -9000, -1)),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_last_good_one(folder, caplog, damage):
    counted(folder, 3)
    good, newest = checkpoints(folder)
    newest.write_bytes(damage(newest.read_bytes()))
    assert counted(folder, 1) == 3
    assert f"{newest} is damaged" in caplog.text and f"back to {good.name}" in caplog.text
    assert checkpoints(folder)[0] == good and newest.with_suffix(".damaged").exists()


def test_with_every_checkpoint_damaged_it_does_not_start_again_unasked(folder):
    counted(folder, 3)
    for path in checkpoints(folder):
        path.write_bytes(path.read_bytes()[:-5])
    files = contents(folder)
    with pytest.raises(tt.TrimtabError, match="delete the folder to start again"):
        counted(folder, 1)
    assert contents(folder) == files


def test_a_newer_format_is_refused(folder, monkeypatch):
    counted(folder, 1)
    with monkeypatch.context() as patch:
        patch.setattr(file, "VERSION", 3)
        counted(folder, 1)
    files = contents(folder)
    with pytest.raises(tt.TrimtabError, match=r"has format 3.*upgrade trimtab"):
        counted(folder, 1)
    assert contents(folder) == files


@pytest.mark.parametrize(
    "node",
    [
        {"type": "os.getpid"},
        {"type": "defaultdict", "factory": "eval", "keys": [], "items": []},
        {"type": "array", "dtype": "|O", "shape": [1], "order": [0], "offset": 0},
        {"type": "scalar", "dtype": "[__import__('os').getpid()]", "hex": ""},
    ],
)
def test_a_file_can_name_no_code(folder, node):
    run_until(1, folder, {"x": 0})
    (path,) = checkpoints(folder)
    header, data = file.read(path)
    header["state"]["items"][0], data = node, data.copy()
    path.write_bytes(b"".join(file.chunks(file.Checkpoint(header, data))))
    state = {"x": 0}
    with pytest.raises(tt.TrimtabError, match="loading it raised"):
        run_until(0, folder, state)
    assert state == {"x": 0}


def test_the_header_is_where_the_manual_says(folder):
    counted(folder, 1)
    data = checkpoints(folder)[0].read_bytes()
    length = int.from_bytes(data[12:20], "little")
    assert data[:12] == b"trimtab\n\2\0\0\0" and json.loads(data[20 : 20 + length])["position"] == 1


@pytest.mark.posix
def test_a_write_that_runs_out_of_room_loses_nothing(folder):
    counted(folder, 2)
    files = contents(folder)
    source = """
        import resource
        state = {"array": np.zeros(1000)}
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        print(*tt.resumable(range(10), folder, every=0, state=state))
    """
    done = finish(folder, source)
    assert (done.returncode, done.stdout) == (0, "2 3 4 5 6 7 8 9\n")
    assert done.stderr.count("could not save a checkpoint") == 1
    assert contents(folder) == files


def test_saving_goes_on_once_the_disk_has_room(folder, monkeypatch, caplog):
    counted(folder, 1)
    calls, fsync = itertools.count(), os.fsync

    def full_at_first(descriptor):
        if next(calls) < 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full_at_first)
    assert counted(folder, 3) == 4 == counted(folder, 0)
    assert "No space left" in caplog.text


@pytest.mark.posix
def test_one_process_at_a_time_and_a_forked_child_does_not_keep_the_lock(folder):
    source = """
        for step in tt.resumable(range(10), folder, every=0):
            if not os.fork():
                print("forked")
            sys.stdin.read()
    """
    with program(folder, source) as holder:
        assert holder.stdout.readline() == "forked\n"
        with pytest.raises(tt.TrimtabError, match="in use by another resumable loop"):
            run_until(1, folder)
        holder.kill()
        holder.wait()
        os.killpg(holder.pid, 0)  # Its child lives on.
        assert run_until(1, folder) == [0]


def test_one_loop_at_a_time(folder):
    with pytest.raises(tt.TrimtabError, match="give each loop a folder of its own"):
        run_until(1, folder, body=lambda _: run_until(1, folder))


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file")
    with pytest.raises(tt.TrimtabError, match="cannot keep checkpoints in"):
        run_until(1, folder)


def test_other_files_in_the_folder_are_left_alone(folder):
    folder.mkdir()
    (folder / "checkpoint-1.pt").write_text("mine")
    counted(folder, 4)
    assert (folder / "checkpoint-1.pt").read_text() == "mine"
