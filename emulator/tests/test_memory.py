"""Capacity, the caching allocator, and sharing a card between processes."""

import signal
import subprocess
import sys
import textwrap
import traceback
from pathlib import Path

import pytest
import torch
import trimtab_emulator as emulator

MIB = 1 << 20
CARD = 64 * MIB


def allocate(mebibytes, device="cuda:0"):
    return torch.empty(int(mebibytes * MIB), dtype=torch.uint8, device=device)


def test_freed_memory_stays_reserved_until_empty_cache(counted):
    allocate(8)
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 8 * MIB)
    assert torch.cuda.mem_get_info(0) == (CARD - 8 * MIB, CARD)
    assert torch.cuda.mem_get_info(1) == (CARD, CARD)
    allocate(8)
    assert counted("allocations") == 1
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info(0) == (CARD, CARD)


def test_the_whole_card_can_be_used_and_no_more(counted):
    held = allocate(44)
    allocate(20)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        allocate(21)
    assert str(caught.value).startswith(
        "CUDA out of memory. Tried to allocate 21.00 MiB. GPU 0 has a total capacity of 64.00 MiB "
        "of which 20.00 MiB is free."
    )
    assert counted("ooms") == 1
    assert torch.cuda.memory_allocated() == held.nbytes


def test_a_result_too_large_for_the_host_is_the_cards_failure():
    with pytest.raises(torch.OutOfMemoryError, match=r"Tried to allocate 4096\.00 GiB"):
        torch.ones(1, device="cuda").expand(MIB, MIB).relu()


def test_the_cache_is_freed_before_giving_up(counted):
    allocate(40)
    retries = torch.cuda.memory_stats()["num_alloc_retries"]
    allocate(50)
    assert torch.cuda.memory_reserved() == 50 * MIB
    assert torch.cuda.memory_stats()["num_alloc_retries"] == retries + 1
    assert counted("ooms") == 0


def test_blocks_are_split_and_merged_again(counted):
    allocate(30)
    parts = [allocate(10) for _ in range(3)]
    for part in (1, 0, 2):
        parts[part] = None
    allocate(30)
    assert counted("allocations") == 1


def test_a_partly_used_segment_cannot_go_back():
    allocate(40)
    kept = allocate(2)
    assert torch.cuda.memory_stats()["inactive_split_bytes.all.current"] == 38 * MIB
    with pytest.raises(torch.OutOfMemoryError, match=r"38\.00 MiB is reserved by PyTorch but"):
        allocate(39)
    del kept
    allocate(64)


def test_expandable_segments_cure_fragmentation(python):
    code = """
        import torch
        torch.empty(40 << 20, dtype=torch.uint8, device="cuda")
        kept = torch.empty(2 << 20, dtype=torch.uint8, device="cuda")
        large = torch.empty(62 << 20, dtype=torch.uint8, device="cuda")
        print(torch.cuda.memory_reserved() >> 20)
    """
    assert python(code, PYTORCH_ALLOC_CONF="expandable_segments:True") == "64"


def test_segments_become_expandable_from_the_call_on_and_grow_at_their_end(python):
    code = """
        import torch
        def allocate(mebibytes):
            return torch.empty(mebibytes << 20, dtype=torch.uint8, device="cuda")
        allocate(16)
        in_old_segment = allocate(2)
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        [allocate(20), allocate(20)]
        whole = allocate(44)
        print(torch.cuda.memory_stats()["num_alloc_retries"], end=" ")
        torch.cuda.empty_cache()
        print(torch.cuda.memory_reserved() >> 20)
    """
    assert python(code) == "0 60"


def test_a_bare_storage_can_be_resized():
    tensor = torch.arange(4.0, device="cuda")
    tensor.untyped_storage().resize_(MIB)
    assert torch.cuda.memory_allocated() == MIB and tensor.tolist() == [0, 1, 2, 3]
    tensor.untyped_storage().resize_(0)
    assert torch.cuda.memory_allocated() == 0


def test_a_kernel_reaches_pinned_memory_over_the_bus(counted, take_violations):
    host, ones = torch.zeros(MIB // 4, pin_memory=True), torch.ones(MIB // 4, device="cuda")
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), ones.device, MIB)
    mapped, side = ones.new_empty(0).set_(storage), torch.cuda.Stream()
    host.copy_(ones, non_blocking=True)
    assert mapped.sum().item() == MIB // 4 and counted("h2d_bytes") == MIB
    with torch.cuda.stream(side):
        host.copy_(ones, non_blocking=True)
    mapped.sum()
    torch.cuda.synchronize()
    [race] = take_violations()
    assert "missing wait" in race


def test_each_stream_has_its_own_pool():
    allocate(8)
    with torch.cuda.stream(torch.cuda.Stream()):
        allocate(8)
    assert torch.cuda.memory_reserved() == 16 * MIB


def test_record_stream_delays_reuse(counted):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(300_000_000)
    allocate(8).record_stream(side)
    held = allocate(8)
    assert counted("allocations") == 2
    side.synchronize()
    allocate(8)
    assert counted("allocations") == 2
    del held


def test_the_memory_fraction_caps_this_process():
    torch.cuda.set_per_process_memory_fraction(0.25, 1)
    try:
        assert torch.cuda.get_per_process_memory_fraction(1) == 0.25
        assert torch.cuda.get_per_process_memory_fraction(0) == 1.0
        allocate(16, "cuda:1")
        with pytest.raises(torch.OutOfMemoryError, match=r"GPU 1 .* 16\.00 MiB allowed"):
            allocate(17, "cuda:1")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 1)


def test_peaks_follow_operators_and_can_be_reset():
    values = torch.zeros(MIB, device="cuda")
    emulator.reset_peak(0)
    torch.cuda.reset_peak_memory_stats()
    values.relu() + 1
    assert torch.cuda.max_memory_allocated() == 12 * MIB
    assert emulator.stats(0)["peak_bytes"] == 12 * MIB
    assert "12288 KiB" in torch.cuda.memory_summary()
    torch.cuda.empty_cache()
    emulator.reset_peak(0)
    assert emulator.stats(0)["peak_bytes"] == 4 * MIB


def test_an_exception_keeps_tensors_until_its_frames_are_cleared():
    def overflow():
        first = allocate(40)
        return first.abs()

    with pytest.raises(torch.OutOfMemoryError) as caught:
        overflow()
    assert torch.cuda.memory_allocated() == 40 * MIB
    traceback.clear_frames(caught.tb)
    assert torch.cuda.memory_allocated() == 0


def test_a_copy_of_scattered_data_needs_room_for_a_temporary():
    matrix = allocate(48).view(-1, 4)
    with pytest.raises(torch.OutOfMemoryError):
        matrix[:, :2].cpu()


def test_an_outside_program_takes_memory_and_gives_it_back():
    emulator.occupy(0, "60MiB")
    assert torch.cuda.mem_get_info(0)[0] == 4 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        allocate(5)
    emulator.occupy(0, 0)
    allocate(5)


def test_an_outside_program_gets_what_others_let_go():
    held = allocate(8)
    emulator.occupy(0, CARD)
    assert torch.cuda.mem_get_info(0)[0] == 0
    del held
    allocate(8)  # from the cache
    torch.cuda.empty_cache()
    with pytest.raises(torch.OutOfMemoryError):
        allocate(8)


def test_processes_share_a_card_and_a_killed_one_gives_its_share_back():
    code = "import torch; x = torch.empty(10 << 20, device='cuda'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        child.stdout.readline()
        assert torch.cuda.mem_get_info(0)[0] == 24 * MIB
        with pytest.raises(torch.OutOfMemoryError):
            allocate(25)
        child.kill()
    assert allocate(64).nbytes == CARD


def realistically(code):
    launcher = Path(sys.executable).with_name("trimtab-emulate")
    program = [sys.executable, "-c", "import threading, torch\n" + textwrap.dedent(code)]
    return subprocess.run([launcher, "--realistic", "--", *program], capture_output=True, text=True)


def test_realistic_segments_workspaces_and_clock():
    done = realistically("""
        def grow(work):
            before = torch.cuda.memory_reserved()
            kept.append(work())
            print(torch.cuda.memory_reserved() - before >> 20, end=" ")

        kept, square = [], torch.ones(4, 4, device="cuda")
        for size in (1000, 2 << 20, 2 << 20, 21 << 20):
            grow(lambda: torch.empty(size, dtype=torch.uint8, device="cuda"))
        grow(lambda: square @ square)
        grow(lambda: square @ square)
        thread = threading.Thread(target=torch.mm, args=(square, square))
        grow(lambda: (thread.start(), thread.join()))
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        torch.cuda._sleep(10**9), marks[0].record(), torch.cuda._sleep(10**8), marks[1].record()
        torch.cuda.synchronize()
        print(round(marks[0].elapsed_time(marks[1])))
    """)
    assert done.stdout == "0 20 0 22 32 0 32 50\n", done.stderr


@pytest.mark.parametrize(
    "use",
    [
        "y = torch.ones(1, device='cuda'); y.record_stream(torch.cuda.Stream())",
        "y = torch.ones(1, pin_memory=True); y.cuda(non_blocking=True)",
    ],
)
def test_a_realistic_assertion_fails_late_and_makes_some_frees_fatal(use):
    done = realistically(f"""
        {use}
        torch._assert_async(torch.zeros((), device="cuda"))
        try:
            torch.cuda.synchronize()
        except torch.AcceleratorError:
            print("late", flush=True)
        del y
        print("survived")
    """)
    assert (done.stdout, done.returncode) == ("late\n", 128 + signal.SIGABRT)
