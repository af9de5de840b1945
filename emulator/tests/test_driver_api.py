"""libcuda sees the same machine as NVML and PyTorch."""

import textwrap

import trimtab_emulator as emulator

PRELUDE = """
from ctypes import *
import pynvml, trimtab_emulator as emulator
cu, MiB = CDLL("libcuda.so.1"), 1 << 20

def get(name, *arguments, kind=c_void_p):
    result = kind()
    assert (error := cu[name](byref(result), *arguments)) == 0, error
    return result

def used(gpu):
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(gpu)).used // MiB

pynvml.nvmlInit()
assert cu.cuDeviceGetCount(byref(c_int())) == 3 and cu.cuInit(0) == 0
assert cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1)) == 201
context = get("cuCtxCreate_v2", 0, 0)
"""


def program(source):
    return PRELUDE + textwrap.dedent(source)


def test_a_device_is_the_visible_card_of_nvml(python):
    source = program("""
        uuid = bytes(get("cuDeviceGetUuid", 0, kind=c_ubyte * 16)).hex()
        theirs = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(1))
        assert uuid == theirs[4:].replace("-", "")
        get("cuMemAlloc_v2", c_size_t(40 * MiB))
        print(used(0), used(1), cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(25 * MiB)))
        cu.cuCtxDestroy_v2(context)
        print(used(1))
    """)
    assert python(source, CUDA_VISIBLE_DEVICES="1").split() == ["0", "40", "2", "0"]


def test_a_pool_keeps_what_is_freed_until_a_wait(python):
    source = program("""
        cu.cuMemFreeAsync(get("cuMemAllocAsync", c_size_t(5 * MiB), None), None)
        print(used(0))
        pool = get("cuDeviceGetDefaultMemPool", 0)
        cu.cuMemPoolSetAttribute(pool, 4, byref(c_uint64(2 * MiB)))
        print(cu.cuCtxSynchronize(), used(0), cu.cuMemPoolTrimTo(pool, c_size_t(0)), used(0))
    """)
    assert python(source).split() == ["6", "0", "2", "0", "0"]


def test_two_mappings_share_their_bytes_and_keep_them(python):
    source = program("""
        size, zero = c_size_t(2 * MiB), c_size_t(0)
        handle = get("cuMemCreate", size, (c_int * 8)(1, 0, 1, 0), zero)
        first, second = (get("cuMemAddressReserve", size, zero, None, zero) for _ in range(2))
        for address in (first, second):
            assert cu.cuMemMap(address, size, zero, handle, zero) == 0
            assert cu.cuMemSetAccess(address, size, None, zero) == 0
        cu.cuMemRelease(handle)
        cu.cuMemcpyHtoD_v2(first, b"same", c_size_t(4))
        cu.cuMemUnmap(first, size)
        print(get("cuMemcpyDtoH_v2", second, c_size_t(4), kind=c_char * 4).value.decode(), used(0))
        print(cu.cuMemUnmap(second, c_size_t(MiB)), cu.cuMemUnmap(second, size), used(0))
    """)
    assert python(source).split() == ["same", "2", "1", "0", "0"]


def test_a_kernel_occupies_its_stream(python, counted):
    source = program("""
        kernel = get("cuModuleGetFunction", get("cuModuleLoadData", b""), b"keep_busy")
        stream, events = get("cuStreamCreate", 0), [get("cuEventCreate", 1) for _ in range(2)]
        cu.cuEventRecord(events[0], stream)
        arguments = byref(pointer(c_uint64(50_000_000)))
        assert cu.cuLaunchKernel(kernel, *[1] * 6, 0, stream, arguments, None) == 0
        cu.cuEventRecord(events[1], stream)
        cu.cuEventSynchronize(events[1])
        milliseconds = get("cuEventElapsedTime", *events, kind=c_float).value
        print(milliseconds >= 50, cu.cuStreamQuery(stream))
        cu.cuStreamSynchronize(stream)
    """)
    assert python(source) == "True 0"
    assert (counted("kernels"), counted("spin_waits")) == (1, 1)


def test_an_injected_failure_reaches_it(python, counted):
    emulator.fail_allocations(0, after=1)
    source = program("print([cu.cuMemAlloc_v2(byref(c_void_p()), c_size_t(1)) for _ in range(3)])")
    assert python(source) == "[0, 2, 0]"
    assert counted("ooms") == 1


def test_a_name_means_another_symbol_in_each_version(python):
    source = program("""
        def look_up(name, version, flags=0):
            found = c_void_p()
            assert cu.cuGetProcAddress_v2(name, byref(found), version, c_uint64(flags), None) == 0
            return found.value

        for symbol, *asked in [
            ("cuCtxCreate_v2", b"cuCtxCreate", 11030),
            ("cuCtxCreate_v3", b"cuCtxCreate", 12040),
            ("cuCtxCreate_v4", b"cuCtxCreate", 13000),
            ("cuMemAlloc_v2", b"cuMemAlloc", 12000, 2),
            ("cuMemAllocAsync", b"cuMemAllocAsync", 12000),
            ("cuMemAllocAsync_ptsz", b"cuMemAllocAsync", 12000, 2),
        ]:
            assert look_up(*asked) == cast(cu[symbol], c_void_p).value, symbol
        print(look_up(b"cuGraphCreate", 12000), look_up(b"cuMemAlloc", 3000))
    """)
    assert python(source) == "None None"
