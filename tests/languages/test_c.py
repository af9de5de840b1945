"""`--intercept` on a C program, and on emulated cards of 64 MiB."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import trimtab_emulator as emulator
from launch import TRIMTAB, finish, is_gone, job_named, output, python, status, trimtab
from support import Counters, MiB, emulate, eventually

pytestmark = [pytest.mark.gpu, pytest.mark.emulator]

HELD = "--intercept --gpu-memory 32MiB"
DRIVER = Path(os.getenv("TRIMTAB_EMULATOR_LIBRARIES", ""), "libcuda.so.1")
WAYS = ["dlsym", "lookup", "per-thread"]


@pytest.fixture
def check(client):
    """Runs steps such as `plain=40:2`. Each must print what follows its colon, or else 0."""

    def check(steps, flags=HELD, way="lookup", machine=()):
        pairs = [step.partition(":")[::2] for step in steps.split()]
        command = client(" ".join(step for step, _ in pairs), way)
        done = subprocess.run(
            [*machine, TRIMTAB, "run", *flags.split(), *command], capture_output=True, text=True
        )
        printed = list(zip((step for step, _ in pairs), done.stdout.split(), strict=False))
        assert printed == [(step, expected or "0") for step, expected in pairs], done.stderr
        assert done.returncode == 0
        return done.stderr

    return check


def until_holding(job):
    """What a client prints, up to its step `hold`."""
    lines = []
    while (line := job.stdout.readline()) != "holding\n":
        assert line, job.stderr.read()
        lines.append(line.strip())
    return lines


def go_on(job):
    print(file=job.stdin, flush=True)


@pytest.mark.parametrize("way", WAYS)
def test_waits_sleep_in_primary_and_created_contexts(check, way):
    waits = "kernel=1 wait kernel=1 wait-event"
    steps = f"primary flags:{{0}} {waits} reset primary flags:{{0}} create flags:{{0}} {waits}"
    counters = Counters()
    check(steps.format(4), way=way)
    assert counters.spin_waits == 0
    check(steps.format(0), flags="--gpu-memory 32MiB", way=way)
    assert counters.spin_waits == 4


def test_a_program_that_chooses_how_to_wait_is_obeyed(check):
    counters = Counters()
    check("primary-flags=1 primary flags:1 wait wait-event create=2 flags:2 wait")
    assert counters.spin_waits == 3
    # Other flags are kept, and are no choice of how to wait.
    check("primary-flags=16 primary flags:20 create=16 flags:20 set-flags=0 flags:4")


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_allocating_counts_toward_one_limit(check, way):
    refused = "plain=2:2 pitched=2:2 ordered=2:2 pooled=2:2 handle=2:2"
    summary = check(
        "total:32 primary own-pool info:32/32 plain=8 pitched=8 ordered=4 pooled=4 handle=8"
        f" info:0/32 {refused} release free-ordered free-ordered wait info:16/32 free free"
        " plain=32 plain=1:2 free plain=1",
        way=way,
    )
    assert "32 MiB of GPU 0 (32 MiB reserved)" in summary and "went on without" not in summary


def test_without_the_flag_nothing_is_held(check):
    check("primary total:64 plain=40 info:24/64", flags="--gpu-memory 32MiB")


def test_a_size_that_grows_in_the_driver_is_given_back(check):
    # Rows of 600 bytes take 1,024, and a pool takes 2 MiB for 1 KiB.
    check("primary pitched=33:2 info:32/32 plain=31 ordered-kib=1:2 info:1/32 plain=1")
    assert emulator.stats(0)["peak_bytes"] == 33 * MiB


def test_absurd_sizes_are_refused(check):
    sizes = (1 << 44) - 1  # In MiB, just under 2**64 bytes.
    check(f"primary plain=8 plain={sizes}:2 ordered={sizes}:2 handle={sizes}:2 info:24/32")
    check("primary plain=0:1 info:32/32")


def test_what_a_pool_keeps_counts_until_it_is_needed(check):
    check(
        "primary default-pool threshold=64 pooled=24 free-ordered wait info:8/32"
        " ordered=24 info:8/32 free info:8/32 trim=8 info:24/32 plain=32 info:0/32 free"
        " own-pool threshold=64 pooled=24 free-ordered destroy-pool info:32/32"
        " own-pool pooled=24 destroy-pool plain=16:2 free plain=32"
    )


def test_a_pool_that_is_trimmed_to_make_room_stays_within_the_limit(check):
    check("primary default-pool threshold=64 pooled=24 free-ordered wait pooled=40:2 pooled=32")
    assert emulator.stats(0)["peak_bytes"] == 32 * MiB


def test_a_refused_allocation_leaves_no_address():
    program = python("""
        from ctypes import *
        cu, address, size = CDLL("libcuda.so.1"), c_void_p(), c_size_t
        cu.cuInit(0), cu.cuCtxCreate_v2(byref(c_void_p()), 0, 0)
        pitched = byref(size()), size(600), size(33 << 10), 4
        print(cu.cuMemAllocPitch_v2(byref(address), *pitched), address.value)
        cu.cuMemAlloc_v2(byref(c_void_p()), size(31 << 20))
        print(cu.cuMemAllocAsync(byref(address), size(1), None), address.value)
    """)
    assert output("run", *HELD.split(), *program) == "2 None\n2 None"


def test_counting_pools_does_not_ruin_a_graph_that_is_being_captured():
    program = python("""
        from ctypes import *
        cu, size = CDLL("libcuda.so.1"), c_size_t
        stream, pool, unused = c_void_p(), c_void_p(), byref(c_void_p())
        cu.cuInit(0), cu.cuCtxCreate_v2(unused, 0, 0), cu.cuStreamCreate(byref(stream), 1)
        cu.cuDeviceGetDefaultMemPool(byref(pool), 0), cu.cuMemAllocAsync(unused, size(1), stream)
        for call in (
            lambda: cu.cuMemGetInfo_v2(unused, unused),
            lambda: cu.cuMemCreate(unused, size(40 << 20), (c_int * 8)(1, 0, 1), size(0)),
            lambda: cu.cuMemPoolGetAttribute(pool, 5, unused),  # The program's own fault
        ):
            cu.cuStreamBeginCapture_v2(stream, 0)
            print(call(), cu.cuStreamEndCapture(stream, unused))
    """)
    assert output("run", *HELD.split(), *program) == "0 0\n2 0\n900 901"


def test_mapped_memory_counts_until_its_last_reference_goes(check):
    check(
        "primary handle=8 map=8 release handle=16 map=16 release info:8/32 plain=16:2"
        " retain unmap info:24/32 release info:32/32"
    )


def test_a_context_takes_its_allocations_with_it(check):
    check(
        "primary plain=8 create plain=16 handle=2 destroy info:22/32 reset primary info:30/32"
        " plain=30 release-primary info:0/32 release-primary primary info:30/32"
    )


def test_contexts_count_toward_the_limit(check):
    machine = [*emulate("64MiB")[:-1], "--context-memory=10MiB", "--"]
    summary = check(
        "primary info:22/32 create info:12/32 plain=13:2 plain=12 create:2 free create info:2/32"
        " destroy info:12/32",
        machine=machine,
    )
    assert "went beyond" not in summary


def test_a_context_that_nvml_does_not_show_gets_an_allowance(check, build, monkeypatch):
    """As in a container. Only the job's NVML is replaced, by a library that has none of it."""
    empty = build("cc", "later_driver.c", "-shared", "-fPIC", name="libnvidia-ml.so.1")
    path = f"LD_LIBRARY_PATH={os.path.dirname(empty)}:{os.environ['LD_LIBRARY_PATH']}"
    check("primary info:28/32 create info:24/32 destroy plain=29:2", flags=f"{HELD} env {path}")


def test_each_card_has_the_limit(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    steps = (
        "primary plain=32 device=1 primary info:32/32 ordered=24 handle=16:2 device=0 handle=2:2"
    )
    check(steps, flags=f"{HELD} --gpus 2")


def test_threads_and_forks_leave_the_count_exact(check):
    summary = check("primary plain=4 threads=8 wait scatter=3000 info:28/32")
    assert "went on without" not in summary and "cannot join" not in summary


def test_processes_share_the_limit_and_a_killed_one_gives_its_part_back(client, start):
    first = client("primary plain=20 pid hold")
    second = client("primary info plain=16 hold plain=32 info")
    stays, kept_open = os.pipe()
    script = f"{shlex.join(first)} </dev/fd/{stays} & read line; {shlex.join(second)}; wait"
    job = start.job(HELD, ["sh", "-c", script], pass_fds=[stays])
    pid = int(until_holding(job)[-1])
    go_on(job)
    assert until_holding(job) == ["0", "12/32", "2"]
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: is_gone(pid), 60)
    out, summary = job.communicate("\n")
    os.close(stays), os.close(kept_open)
    assert out.split() == ["0", "0/32"]
    assert "32 MiB of GPU 0" in summary


def test_a_pool_that_shrinks_makes_room_for_other_processes(client):
    first = client("primary ordered=32 free-ordered wait hold")
    program = python(f"""
        import subprocess as s
        with s.Popen({first}, stdin=s.PIPE, stdout=s.PIPE, text=True) as first:
            assert "holding\\n" in first.stdout
            s.run({client("primary plain=32")})
    """)
    assert output("run", *HELD.split(), *program).split() == ["0", "0"]


def test_racing_processes_get_exactly_the_limit(client):
    each = client("primary" + " plain=1" * 12 + " hold")
    program = python(f"""
        import itertools, subprocess as s
        all = [s.Popen({each}, stdin=s.PIPE, stdout=s.PIPE, text=True) for _ in range(6)]
        lines = [list(itertools.islice(one.stdout, 14))[1:13] for one in all]
        print(sum(line == "0\\n" for part in lines for line in part))
        [one.communicate() for one in all]
    """)
    assert output("run", *HELD.split(), *program) == "32"
    assert emulator.stats(0)["peak_bytes"] == 32 * MiB


def test_a_brief_peak_is_learned(client, start):
    command = client("primary hold plain=20 free")
    assert "20 MiB of GPU 0 (64 MiB reserved)" in trimtab("run", "--intercept", *command).stderr
    start.running("--intercept", command)
    assert status()["cards"][0]["reserved_bytes"] == 24 * MiB


def test_a_learned_size_is_no_wall_but_a_neighbour_is(client, check, start):
    output("run", "--intercept", "--name=grows", *client("primary plain=10"))
    start.running("--gpu-memory 24MiB")
    check("primary info:40/64 plain=41:2 plain=40", flags="--intercept --name=grows")


@pytest.mark.parametrize("ending", ["strict", "abort"])
def test_retries_after_any_ending(client, ending):
    flags = ["--intercept", "--gpu-memory=16MiB", "--retries=2"]
    done = trimtab("run", *flags, *client(f"{ending} primary plain=24"))
    assert (done.returncode, done.stdout.split()) == (0, ["0", "2", "0", "0"])
    assert "it ran out of its 16 MiB" in done.stderr and "trying again with 32 MiB" in done.stderr


def test_fallback_after_the_card_itself_is_too_small(client):
    flags = ["--intercept", "--fallback=cpu", "--retries=1"]
    done = trimtab("run", *flags, *client("strict primary plain=65"))
    assert (done.returncode, done.stdout) == (0, "0\n2\nno GPU\n")


def test_the_drivers_own_refusal_counts_too(client):
    emulator.fail_allocations(0)
    done = trimtab("run", *HELD.split(), *client("strict primary plain=1"))
    assert done.returncode == 3 and "it ran out of its 32 MiB" in done.stderr


def test_a_failure_that_was_overcome_is_not_blamed(client):
    command = client("primary plain=20 plain=20 free plain=20 exit=5")
    done = trimtab("run", *HELD.split(), "--retries=1", *command)
    assert (done.returncode, done.stdout.split()) == (5, ["0", "0", "2", "0", "0"])
    assert "ran out" not in done.stderr


def test_a_failure_that_was_ignored_is_pointed_out(check):
    assert "it went on without GPU memory that it had asked for" in check("primary plain=40:2")


def test_a_job_with_no_reservation_waits_for_one_at_its_first_context(client, start):
    holder = start.running("--gpu-memory 60MiB")
    job = start.running("--intercept --cpus 1", client("total primary plain=40"))
    assert "it has begun to use a GPU, and is waiting" in job.stderr.readline()
    assert emulator.stats(0)["peak_bytes"] == 0
    finish(holder)
    assert "40 MiB of GPU 0 (64 MiB reserved)" in finish(job)


def test_ctrl_c_ends_a_python_that_waits_inside_the_driver(start):
    start.running("--gpu-memory 60MiB")
    program = python("""
        import ctypes
        driver = ctypes.CDLL("libcuda.so.1")
        driver.cuInit(0)
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
    """)
    job = start.job("--intercept --cpus 1", program)
    assert "is waiting" in job.stderr.readline()
    job.send_signal(signal.SIGINT)
    assert job.wait(60) != 0


def test_a_job_inside_is_held_to_its_own_reservation(check):
    check("primary info:8/8", flags=f"{HELD} {TRIMTAB} run --gpu-memory 8MiB")
    check("primary info:64/64", flags=f"{HELD} {TRIMTAB} run --no-intercept --gpu-memory 8MiB")


def test_the_setting_comes_from_the_file_and_is_kept_by_sweeps_and_retry(client, tmp_path):
    (tmp_path / "trimtab.toml").write_text('[jobs.c]\nintercept = true\ngpu-memory = "8MiB"\n')
    command = client("total exit={}")
    assert trimtab("run", "--name=c", "--no-intercept", *command, cwd=tmp_path).stdout == "64\n"
    sweep = output("run", "--name=c", "--detach", "--each=0,1", *command, cwd=tmp_path)
    assert trimtab("wait", sweep).returncode == 1
    (tmp_path / "trimtab.toml").unlink()
    output("retry", sweep)
    assert trimtab("wait", sweep).returncode == 1
    printed = [line for line in output("logs", f"{sweep}n2").split("\n") if line.isdecimal()]
    assert printed and set(printed) == {"8"}


def test_resume_keeps_the_flag(client, start):
    job = start.running(f"{HELD} --name c", client("total hold"))
    name = job_named("c")["id"]
    job.send_signal(signal.SIGTERM)
    job.wait(60)
    output("resume")
    output("wait", name)
    assert "32\nholding\n" in output("logs", name)


@pytest.mark.parametrize("kind", ["-pie -fPIE", "-no-pie -fno-PIE", "-shared -fPIC"])
@pytest.mark.parametrize("binding", ["-Wl,-z,lazy", "-Wl,-z,now", "-fno-plt -Wl,-z,relro"])
def test_code_that_is_linked_against_the_driver(build, kind, binding):
    options = [*kind.split(), *binding.split(), f"-L{DRIVER.parent}", "-lcuda"]
    built = build("cc", "linked.c", *options)
    command = (
        python(f"import ctypes; ctypes.CDLL({built!r}).main()") if "shared" in kind else [built]
    )
    assert output("run", *HELD.split(), *command) == "2 2 4"


def test_memory_that_cannot_be_refused_is_counted_and_pointed_out(tmp_path):
    """A copy of the driver under another name stands for arrays, graphs and modules."""
    program = python(f"""
        from ctypes import *
        driver, unseen = CDLL("libcuda.so.1"), CDLL({str(shutil.copy(DRIVER, tmp_path / "x.so"))!r})
        context, block, other = c_void_p(), c_void_p(), c_void_p()
        for each in (driver, unseen):
            each.cuInit(0), each.cuCtxCreate_v2(byref(context), 0, 0)
        print(driver.cuMemAlloc_v2(byref(block), c_size_t(1 << 20)))
        print(unseen.cuMemAlloc_v2(byref(other), c_size_t(40 << 20)))
        print(driver.cuMemAlloc_v2(byref(block), c_size_t(32 << 20)))
        print(driver.cuMemAlloc_v2(byref(block), c_size_t(1 << 20)))
    """)
    done = trimtab("run", *HELD.split(), *program)
    assert done.stdout.split() == ["0", "0", "2", "2"]
    assert "it went beyond its 32 MiB of GPU memory" in done.stderr


@pytest.mark.quiet
def test_the_summary_of_a_spinning_job_names_the_flag(client):
    command = client("primary kernel=2500 wait")
    assert "run it with --intercept" in trimtab("run", *command).stderr
    assert "a core was busy" not in trimtab("run", "--intercept", *command).stderr


def test_a_process_that_cannot_reach_the_account_says_so(client):
    """As on another node, where the account's path leads elsewhere."""
    elsewhere = f"TRIMTAB_INTERCEPT={'0' * 32}:{sys.executable}"
    done = trimtab("run", *HELD.split(), "env", elsewhere, *client("primary flags plain=40"))
    assert done.stdout.split() == ["0", "4", "0"]
    assert done.stderr.count("its GPU memory is not limited") == 1
