"""Streams, copies and waits take wall-clock time.

Upper bounds are on emulated times wherever possible, and otherwise generous.
"""

import threading
import time

import pytest
import torch
import trimtab_emulator as emulator

pytestmark = pytest.mark.quiet

MB = 10**6
MILLISECOND = 10**6  # in the nanoseconds that _sleep takes


def stamp(stream=None):
    event = torch.cuda.Event(enable_timing=True, blocking=True)
    event.record(stream)
    return event


def hold_back(*streams):
    """Hold the streams until all is queued, so that host delays cannot affect the times."""
    torch.cuda._sleep(200 * MILLISECOND)
    start = stamp()
    for stream in streams:
        stream.wait_event(start)
    return start


def milliseconds_to(start, end):
    end.synchronize()
    return start.elapsed_time(end)


def cpu_share(action):
    wall, cpu = time.perf_counter(), time.thread_time()
    action()
    return (time.thread_time() - cpu) / (time.perf_counter() - wall)


def test_sleep_returns_at_once_and_occupies_its_stream():
    began = time.perf_counter()
    start = stamp()
    torch.cuda._sleep(300 * MILLISECOND)
    end = stamp()
    assert not end.query()
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.Stream().query()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert time.perf_counter() - began >= 0.3
    assert end.query()
    assert start.elapsed_time(end) >= 300


def test_elapsed_time_refuses_unsuitable_events():
    with pytest.raises(ValueError, match="enable_timing"):
        stamp().elapsed_time(torch.cuda.current_stream().record_event())
    with pytest.raises(ValueError, match="must be recorded"):
        stamp().elapsed_time(torch.cuda.Event(enable_timing=True))
    with pytest.raises(torch.AcceleratorError, match="invalid resource handle"):
        stamp().elapsed_time(stamp(torch.cuda.Stream(1)))


def test_streams_overlap_unless_one_waits_for_another():
    first, second, third = streams = [torch.cuda.Stream() for _ in range(3)]
    start = hold_back(*streams)
    for stream in streams:
        if stream is third:
            third.wait_stream(first)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(30 * MILLISECOND)
    ends = [stamp(stream) for stream in (first, second, third)]
    assert [milliseconds_to(start, end) for end in ends] == pytest.approx([30, 30, 60])


def test_copies_share_one_engine_per_direction(counted):
    emulator.set_bandwidth(0, "50MB/s")
    host = torch.zeros(3, MB, dtype=torch.uint8, pin_memory=True)
    device = torch.zeros(3, MB, dtype=torch.uint8, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(3)]
    start = hold_back(*streams)
    copies = [(device[0], host[0]), (device[1], host[1]), (host[2], device[2])]
    for stream, (target, source) in zip(streams, copies, strict=True):
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
    ends = [stamp(stream) for stream in streams]
    assert [milliseconds_to(start, end) for end in ends] == pytest.approx([20, 40, 20], abs=0.01)
    assert (counted("h2d_bytes"), counted("d2h_bytes")) == (2 * MB, MB)


def test_a_copy_that_is_not_ready_does_not_hold_up_the_engine():
    emulator.set_bandwidth(0, "50MB/s")
    host = torch.zeros(MB, dtype=torch.uint8, pin_memory=True)
    late, ready = torch.cuda.Stream(), torch.cuda.Stream()
    start = hold_back(late, ready)
    with torch.cuda.stream(late):
        torch.cuda._sleep(50 * MILLISECOND)
        host.to("cuda", non_blocking=True)
    with torch.cuda.stream(ready):
        host.to("cuda", non_blocking=True)
    assert milliseconds_to(start, stamp(ready)) == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda:1", 0)])
def test_plain_copies_take_size_over_bandwidth(source, target):
    values = torch.ones(MB, dtype=torch.uint8, device=source)
    emulator.set_bandwidth(0, 20 * MB)
    began = time.perf_counter()
    copied = values.to(target)
    torch.cuda.synchronize(0)
    assert time.perf_counter() - began >= 0.05
    assert copied.all()


def test_a_kernel_behind_other_work_still_takes_time():
    matrix = torch.ones(400, 400, device="cuda")
    start = hold_back()
    matrix @ matrix
    assert milliseconds_to(start, stamp()) > 0.1


SPINNING_WAITS = {
    "item": lambda values: values[0].item(),
    "cpu": lambda values: values.cpu(),
    "mask": lambda values: values[values > 0],
    "masked store": lambda values: values.index_put_((values > 0,), values + 1),
    "device": lambda values: torch.cuda.synchronize(),
    "stream": lambda values: torch.cuda.current_stream().synchronize(),
    "event": lambda values: torch.cuda.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("wait", SPINNING_WAITS.values(), ids=SPINNING_WAITS)
def test_waits_spin_without_the_gil(wait, counted):
    values = torch.ones(4, device="cuda")
    torch.cuda._sleep(300 * MILLISECOND)
    end = stamp()
    finished = []
    other = threading.Timer(0.05, lambda: finished.append(end.query()))
    other.start()
    assert cpu_share(lambda: wait(values)) > 0.15
    assert end.query()
    other.join()
    assert finished == [False]
    assert counted("spin_waits") == 1


def test_a_blocking_event_sleeps(counted):
    torch.cuda._sleep(200 * MILLISECOND)
    assert cpu_share(stamp().synchronize) < 0.05
    assert counted("spin_waits") == 0


def test_the_blocking_sync_flag_makes_one_device_sleep(python):
    code = """
        import ctypes, time, torch, trimtab_emulator as emulator
        torch.cuda.set_device(1)
        runtime = ctypes.CDLL("libcudart.so." + torch.version.cuda.split(".")[0])
        assert runtime.cudaSetDeviceFlags(3) == 1  # two schedules at once
        for name in ("libcudart.so.13", "libcudart.so.12", "libcudart.so"):
            assert ctypes.CDLL(name).cudaSetDeviceFlags(4) == 0
        for gpu in (0, 1):
            with torch.cuda.device(gpu):
                value = torch.ones(1, device="cuda")
                spins, cpu = emulator.stats(gpu)["spin_waits"], time.thread_time()
                torch.cuda._sleep(200_000_000)
                value.item()
                print(emulator.stats(gpu)["spin_waits"] - spins, time.thread_time() - cpu > 0.02)
    """
    assert python(code).splitlines() == ["1 True", "0 False"]
