"""The real nvidia-ml-py sees the same machine as PyTorch."""

import os
import time

import pynvml
import pytest
import torch
import trimtab_emulator as emulator

MIB = 1 << 20


@pytest.fixture
def cards():
    pynvml.nvmlInit()
    yield [pynvml.nvmlDeviceGetHandleByIndex(i) for i in range(pynvml.nvmlDeviceGetCount())]
    pynvml.nvmlShutdown()


def test_cards_match_pytorchs(cards):
    assert len(cards) == torch.cuda.device_count() == 2
    for index, card in enumerate(cards):
        properties = torch.cuda.get_device_properties(index)
        uuid = pynvml.nvmlDeviceGetUUID(card)
        assert uuid == f"GPU-{properties.uuid}"
        assert pynvml.nvmlDeviceGetName(card) == properties.name
        assert pynvml.nvmlDeviceGetMemoryInfo(card).total == properties.total_memory
        assert pynvml.nvmlDeviceGetIndex(pynvml.nvmlDeviceGetHandleByUUID(uuid)) == index


def test_errors(cards):
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetHandleByIndex(2)
    with pytest.raises(pynvml.NVMLError_NotFound):
        pynvml.nvmlDeviceGetHandleByUUID("GPU-nothing")
    with pytest.raises(pynvml.NVMLError_FunctionNotFound):
        pynvml.nvmlDeviceGetTemperature(cards[0], 0)


def test_memory_and_its_holders(cards):
    torch.empty(MIB, device="cuda:1")
    emulator.occupy(1, 10 * MIB)
    for version in (None, pynvml.nvmlMemory_v2):
        memory = pynvml.nvmlDeviceGetMemoryInfo(cards[1], version)
        assert (memory.used, memory.free) == (14 * MIB, 50 * MIB)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(cards[1])
    held = {process.pid: process.usedGpuMemory for process in processes}
    assert held == {os.getpid(): 4 * MIB, os.getppid(): 10 * MIB}


def test_utilisation_follows_kernels(cards):
    with torch.cuda.device(1):
        torch.cuda._sleep(800_000_000)
    time.sleep(0.25)
    assert [pynvml.nvmlDeviceGetUtilizationRates(card).gpu for card in cards] == [0, 100]


def test_a_process_is_listed_only_where_it_has_a_context(python):
    code = """
        import os, pynvml, torch
        def listed():
            cards = map(pynvml.nvmlDeviceGetHandleByIndex, (0, 1))
            running = map(pynvml.nvmlDeviceGetComputeRunningProcesses, cards)
            print(*(os.getpid() in [process.pid for process in found] for found in running))
        pynvml.nvmlInit()
        assert torch.cuda.is_available() and torch.cuda.device_count() == 2
        assert not torch.cuda.is_initialized()
        torch.cuda.get_device_properties(0)
        listed()
        torch.ones(1, device="cuda:1")
        torch.empty(1, pin_memory=True)
        torch.cuda.empty_cache()
        listed()
        torch.cuda.mem_get_info(0)
        listed()
    """
    assert python(code).splitlines() == ["False False", "False True", "True True"]


def test_cuda_visible_devices_is_read_at_first_use(python):
    code = """
        import os, pynvml, sys, torch
        pynvml.nvmlInit()
        uuids = [pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(i)) for i in (0, 1)]
        for setting in ("1,0", "1", uuids[1][:12], "0,7,1", "", "-1", "0,0", "GPU-", "MIG-x"):
            if os.fork() == 0:  # CUDA has not started, so each child can start it afresh
                os.environ["CUDA_VISIBLE_DEVICES"] = setting
                count = torch.cuda.device_count()
                assert torch.cuda.is_available() == (count > 0)
                found = [torch.cuda.get_device_properties(i).uuid for i in range(count)]
                print([uuids.index(f"GPU-{uuid}") for uuid in found], flush=True)
                os._exit(0)
            assert os.wait()[1] == 0
    """
    assert python(code).splitlines() == ["[1, 0]", "[1]", "[1]", "[0]"] + ["[]"] * 5


def test_counters_are_by_card_whatever_is_visible(python):
    before = [emulator.stats(gpu)["h2d_bytes"] for gpu in (0, 1)]
    python("import torch; torch.ones(25).cuda(0)", CUDA_VISIBLE_DEVICES="1")
    assert [emulator.stats(gpu)["h2d_bytes"] - before[gpu] for gpu in (0, 1)] == [0, 100]
