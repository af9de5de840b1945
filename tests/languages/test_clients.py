"""`--intercept` on Fortran and on NVIDIA's bindings for Python, with emulated cards of 64 MiB."""

import ctypes.util
import importlib.util
import shutil

import pytest
from launch import output, python, trimtab
from support import Counters

pytestmark = [pytest.mark.gpu, pytest.mark.emulator]

HELD = ["--intercept", "--gpu-memory=32MiB"]


@pytest.fixture(scope="module")
def fortran(build, needs):
    has_plugin = ctypes.util.find_library("gomp-plugin-nvptx")
    needs(shutil.which("gfortran") and has_plugin, "gfortran and libgomp's plugin for NVIDIA")
    return build("gfortran", "openacc.f90", "-fopenacc", "-foffload=disable")


def test_openacc_sleeps_and_sees_its_share(fortran):
    counters = Counters()
    assert output("run", *HELD, fortran, 8) == "8 on the GPU, with 23 MiB free"
    assert counters.spin_waits == 0
    assert output("run", HELD[1], fortran, 8) == "8 on the GPU, with 55 MiB free"
    assert counters.spin_waits > 0


def test_openacc_is_retried_with_more_and_then_on_the_cpu(fortran):
    done = trimtab("run", *HELD, "--retries=1", fortran, 40)
    assert done.stdout == "40 on the GPU, with 23 MiB free\n"
    assert "it ran out of its 32 MiB" in done.stderr
    assert output("run", *HELD, "--retries=2", "--fallback=cpu", fortran, 70) == "70 on the CPU"


def test_cuda_bindings(needs):
    has_package = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
    needs(has_package, "cuda-bindings")
    program = python("""
        from cuda.bindings import driver as cu

        def get(result):
            if result[0]:
                raise RuntimeError(f"failed with {int(result[0])}")
            return result[1] if len(result) == 2 else result[1:]

        MiB = 1 << 20
        get(cu.cuInit(0))
        get(cu.cuCtxSetCurrent(get(cu.cuDevicePrimaryCtxRetain(0))))
        stream, where = get(cu.cuStreamCreate(0)), cu.CUmemAllocationProp()
        where.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        where.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        address = get(cu.cuMemAlloc(8 * MiB))
        get(cu.cuMemAllocPitch(1000, 8192, 4))
        get(cu.cuMemAllocAsync(8 * MiB, stream))
        get(cu.cuMemCreate(4 * MiB, where, 0))
        get(cu.cuMemcpyHtoDAsync(address, b"there", 5, stream))
        get(cu.cuStreamSynchronize(stream))
        get(cu.cuMemcpyDtoH(back := bytearray(5), address, 5))
        print(back.decode(), *(n // MiB for n in get(cu.cuMemGetInfo())), flush=True)
        get(cu.cuMemAllocAsync(8 * MiB, stream))
    """)
    counters = Counters()
    done = trimtab("run", *HELD, "--retries=1", *program)
    assert (done.returncode, done.stdout) == (0, "there 4 32\nthere 36 64\n"), done.stderr
    assert "failed with 2" in done.stderr and counters.spin_waits == 0
