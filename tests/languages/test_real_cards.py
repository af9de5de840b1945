"""`--intercept` on real cards, for `make test-gpu`. CuPy and nvcc's programs refuse any other."""

import importlib.util
import json
import subprocess
import sys

import pytest
import torch
from launch import python

GiB = 1 << 30
HELD = ["--intercept", "--gpu-memory=2GiB"]


def trimtab(*arguments):
    """`make test-gpu` has the source on its path, and no `trimtab` script."""
    command = [sys.executable, "-c", "import sys, trimtab.cli; sys.exit(trimtab.cli.main())"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


def output(*arguments):
    done = trimtab(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def on_a_real_card(test):
    return pytest.mark.gpu(pytest.mark.hardware(test))


@pytest.fixture
def real_driver():
    if "Emulated" in torch.cuda.get_device_name(0):
        pytest.skip("needs NVIDIA's own driver")


@pytest.fixture(scope="module")
def runtime(build):
    return build("nvcc", "runtime.cu")


def test_the_program_for_real_cards_compiles(runtime):
    with open(runtime, "rb") as program:
        assert b"keep_busy" in program.read()


@on_a_real_card
def test_a_program_built_by_nvcc_sleeps_and_is_held(real_driver, runtime):
    found = json.loads(output("run", *HELD, runtime, 512, 1600))
    assert found["totals"] == [2 * GiB] * 2 and 0 < found["free"] < 1.5 * GiB
    assert found["errors"] == [2, 2, 2]
    assert max(found["cpu"]) < 0.1
    plain = json.loads(output("run", HELD[1], runtime, 64, 64))
    assert plain["errors"] == [0, 0, 0] and min(plain["cpu"]) > max(found["cpu"])


@on_a_real_card
def test_a_program_built_by_nvcc_is_retried(real_driver, runtime):
    done = trimtab("run", *HELD, "--retries=2", runtime, 2048)
    assert done.returncode == 0 and "trying again with 4 GiB" in done.stderr, done.stderr


@on_a_real_card
def test_every_way_of_allocating_is_held(client):
    steps = "primary own-pool plain=2048 pitched=2048 ordered=2048 pooled=2048 handle=2048"
    fitting = (
        "handle=512 map=512 release unmap ordered=512 free-ordered wait plain=512 kernel=1 wait"
    )
    for way in ("dlsym", "lookup", "per-thread"):
        printed = output("run", *HELD, *client(f"{steps} flags {fitting}", way)).split()
        assert printed[:7] == ["0", "0", *"22222"] and printed[8:] == ["0"] * 10
        assert int(printed[7]) & 7 == 4


@on_a_real_card
def test_cupy_sleeps_and_is_held(real_driver):
    if not importlib.util.find_spec("cupy"):
        pytest.skip("needs CuPy")
    program = python("""
        import ctypes, cupy
        print(int(cupy.arange(1000).sum()), cupy.cuda.runtime.memGetInfo()[1])
        flags = ctypes.c_uint()
        ctypes.CDLL("libcuda.so.1").cuCtxGetFlags(ctypes.byref(flags))
        print(flags.value & 7, flush=True)
        cupy.cuda.runtime.malloc(2 << 30)  # Past CuPy's pool, which has a limit of its own.
    """)
    done = trimtab("run", *HELD, *program)
    assert done.stdout.split() == ["499500", str(2 * GiB), "4"]
    assert "it ran out of its 2 GiB" in done.stderr


@on_a_real_card
def test_pytorch_pages_within_the_limit():
    program = python("""
        import torch
        parts = [torch.full((1 << 25,), float(i), device="cuda") for i in range(24)]
        print(sum(int(part.add_(1).max()) for part in parts), torch.cuda.mem_get_info()[1])
    """)
    assert output("run", *HELD, "--page", *program) == f"300 {2 * GiB}"
