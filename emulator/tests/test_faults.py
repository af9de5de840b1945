"""Injected faults."""

import time

import pytest
import torch
import trimtab_emulator as emulator


def allocation_fails(device=0):
    try:
        torch.empty(1, device=device)
    except torch.OutOfMemoryError:
        return True
    return False


def test_chosen_allocations_fail(counted):
    emulator.fail_allocations(0, 2, after=1)
    assert not allocation_fails(1)
    assert [allocation_fails() for _ in range(4)] == [False, True, True, False]
    assert counted("ooms") == 2


@pytest.mark.parametrize(
    ("error", "text"), [("cublas", "CUBLAS_STATUS_ALLOC_FAILED"), ("cudnn", "ALLOCATION_FAILED")]
)
def test_a_library_failure_writes_nothing_and_passes(error, text, counted):
    values = torch.zeros(1, device="cuda")
    emulator.fail_kernels(0, error, after=1)
    values.add_(1)
    with pytest.raises(RuntimeError, match=text) as caught:
        values.add_(1)
    assert caught.type is RuntimeError
    assert counted("kernels") == 2
    assert values.item() == 1


def test_faults_can_be_cleared():
    emulator.fail_allocations(0, 5)
    emulator.fail_kernels(0, "illegal_address")
    emulator.clear_faults(0)
    assert torch.ones(1, device="cuda").item() == 1


def test_an_illegal_address_poisons_one_device_of_one_process(python):
    code = """
        import torch, trimtab_emulator as emulator
        staging = torch.ones(4, pin_memory=True)
        values = staging.to("cuda:0", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        emulator.fail_kernels(0, "illegal_address")
        for action in (values.zero_, values.cpu, values.clone, event.query, event.synchronize):
            try:
                action()
            except torch.AcceleratorError as error:
                print(error.error_code, "illegal memory access" in str(error))
        del values
        staging.copy_(torch.full((4,), 2.0, device="cuda:1"))  # the dead copy is no hazard
        print(staging.sum().item())
    """
    assert python(code).splitlines() == ["700 True"] * 5 + ["8.0"]
    assert torch.ones(1, device="cuda:0").item() == 1


@pytest.mark.quiet
def test_slow_allocations_spare_the_cache():
    emulator.set_allocation_latency(0, 0.2)
    began = time.perf_counter()
    for _ in range(20):
        torch.empty(1, device="cuda")
    assert 0.2 <= time.perf_counter() - began < 2


@pytest.mark.quiet
def test_slow_pinning_spares_the_cache():
    torch._C._host_emptyCache()
    emulator.set_pinning_latency(0.2)
    began = time.perf_counter()
    for _ in range(20):
        torch.empty(1, pin_memory=True)
    assert 0.2 <= time.perf_counter() - began < 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: emulator.stats(2), "no GPU 2"),
        (lambda: emulator.occupy(-1, 0), "no GPU -1"),
        (lambda: emulator.occupy(0, "1g"), "cannot occupy"),
        (lambda: emulator.occupy(0, -1), "not a size"),
        (lambda: emulator.set_bandwidth(0, 0), "not a positive rate"),
        (lambda: emulator.set_allocation_latency(0, float("nan")), "latency"),
        (lambda: emulator.fail_allocations(0, -1), "count"),
        (lambda: emulator.fail_kernels(0, "fire"), "one of cublas"),
        (lambda: emulator.set_pinning_latency(-1), "latency"),
        (lambda: emulator.set_throttle(0, "tired"), "one of idle"),
        (lambda: emulator.set_throttle(0, power_share=0), "power_share"),
        (lambda: emulator.set_link(0, width=3), "no PCIe link"),
        (lambda: emulator.set_link(0, generation=5), "better than"),
        (lambda: emulator.set_link(0, replays_per_s=-1), "replays_per_s"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_grid_that_is_too_large_leaves_the_card_usable():
    x = torch.ones(4, device="cuda")
    emulator.fail_kernels(0, "configuration")
    with pytest.raises(torch.AcceleratorError, match="invalid configuration argument") as caught:
        x + 1
    assert caught.value.error_code == 9 and (x + 1).sum().item() == 8


def test_a_driver_that_spills_fails_only_at_a_cap():
    emulator.set_spilling(0)
    total = torch.cuda.mem_get_info(0)[1]
    held = torch.empty(2 * total, dtype=torch.uint8, device="cuda")
    assert torch.cuda.mem_get_info(0)[0] == 0
    del held
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.9)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(total, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
