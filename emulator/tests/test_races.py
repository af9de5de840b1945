"""Races are reported whatever the timing, and correct programs never are."""

import collections
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

ROWS = 8


def pipeline(values, device, omit=None):
    """Compute 2x + 1 through a double-buffered pipeline, leaving out one safeguard."""
    result = torch.empty_like(values)
    copy_in, compute, copy_out = (torch.cuda.Stream(device) for _ in range(3))
    inputs, outputs = torch.empty(2, 2, ROWS, values.shape[1], pin_memory=True)
    pending = collections.deque()

    def drain():
        rows, slot, done = pending.popleft()
        if omit != "wait on the host":
            done.synchronize()
        result[rows] = outputs[slot]

    for piece, first in enumerate(range(0, len(values), ROWS)):
        rows, slot = slice(first, first + ROWS), piece % 2
        if omit == "wait before refilling":
            inputs[slot].copy_(values[rows])
        if len(pending) == 2:
            drain()
        inputs[slot].copy_(values[rows])
        with torch.cuda.stream(copy_in):
            argument = inputs[slot].to(device, non_blocking=True)
        if omit != "wait for the upload":
            compute.wait_stream(copy_in)
        if omit != "record the argument":
            argument.record_stream(compute)
        with torch.cuda.stream(compute):
            answer = argument * 2 + 1
        if omit != "wait for the kernel":
            copy_out.wait_stream(compute)
        if omit != "record the answer":
            answer.record_stream(copy_out)
        with torch.cuda.stream(copy_out):
            outputs[slot].copy_(answer, non_blocking=True)
        done = copy_out.record_event(torch.cuda.Event(blocking=omit != "block"))
        pending.append((rows, slot, done))
    while pending:
        drain()
    return result


def test_the_correct_pipeline_is_clean(counted):
    values = torch.randn(64, 16)
    assert torch.equal(pipeline(values, 0), values * 2 + 1)
    assert counted("spin_waits") == 0


@pytest.mark.parametrize(
    ("omit", "report"),
    [
        ("wait for the upload", "that a copy from the host on stream"),
        ("wait for the kernel", "missing wait: a copy to the host"),
        ("record the argument", "premature free"),
        ("record the answer", "premature free"),
        ("wait on the host", "pinned memory overwritten"),
        ("wait before refilling", "pinned memory overwritten"),
    ],
)
def test_each_seeded_bug_is_reported_every_time(omit, report, take_violations):
    for _ in range(20):
        pipeline(torch.randn(64, 16), 1, omit)
        torch.cuda.synchronize(1)
        assert any(report in violation for violation in take_violations())


def test_a_forgotten_blocking_flag_shows_as_spinning(counted):
    pipeline(torch.randn(64, 16), 0, "block")
    assert counted("spin_waits") == 8


def test_pipelines_in_many_threads_on_two_devices_are_clean():
    values = torch.randn(64, 16)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda run: pipeline(values, run % 2), range(60)):
            assert torch.equal(result, values * 2 + 1)


@pytest.mark.parametrize(
    ("first", "second", "races"),
    [
        (lambda m: m[:4], lambda m: m[4:], False),
        (lambda m: m[:, :4], lambda m: m[:, 4:], False),
        (lambda m: m[::2, ::2], lambda m: m[::2, 1::2], False),
        (lambda m: m[:4].view(torch.uint8), lambda m: m.T[:, 4:], False),
        (lambda m: m[:5], lambda m: m[4:], True),
        (lambda m: m[:, 3], lambda m: m[5], True),
        (lambda m: m.diagonal(), lambda m: m[7:, 7:], True),
    ],
)
def test_slices_race_only_if_they_share_bytes(first, second, races, take_violations):
    matrix = torch.empty(8, 8, device="cuda")
    first(matrix).fill_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        second(matrix).fill_(2)
    torch.cuda.synchronize()
    assert len(take_violations()) == races


def test_readers_do_not_race_but_a_writer_after_them_does(take_violations):
    values = torch.ones(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        values.sum()
    values.sum()
    assert take_violations() == []
    values.zero_()
    torch.cuda.synchronize()
    (report,) = take_violations()
    assert "writes memory that aten::sum on stream" in report


def test_a_wait_in_one_thread_orders_work_queued_by_another():
    values = torch.ones(4, device="cuda")
    done = torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(done.synchronize).result()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values.sum().item() == 4


def test_reused_memory_is_not_safe_on_another_stream(take_violations):
    torch.ones(256, device="cuda")
    reused = torch.empty(256, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        reused.zero_()
    torch.cuda.synchronize()
    (report,) = take_violations()
    assert "work on a freed tensor" in report


def test_a_round_trip_on_one_stream_needs_no_wait():
    values = torch.arange(100.0, device="cuda")
    staging = torch.empty(100, pin_memory=True)
    for _ in range(3):
        staging.copy_(values, non_blocking=True)
        values = staging.to("cuda", non_blocking=True) + 1
    assert values.tolist() == list(range(3, 103))


def test_a_round_trip_across_streams_does(take_violations):
    staging = torch.ones(100, device="cuda").to("cpu", non_blocking=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        staging.to("cuda", non_blocking=True)
    (report,) = take_violations()
    assert "missing wait: a copy from the host" in report


def test_a_download_is_garbage_until_it_is_waited_for():
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert host.isnan().all()
    while not torch.cuda.current_stream().query():
        pass
    assert host.tolist() == [1, 1, 1, 1]


def test_writing_over_a_download_is_reported(take_violations):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    host.numpy()[3] = 0
    torch.cuda.synchronize()
    (report,) = take_violations()
    assert "destination of a copy" in report


def test_many_slices_of_one_staging_buffer_can_be_in_flight():
    staging = torch.empty(200, 64, dtype=torch.uint8, pin_memory=True)
    device = torch.empty(100, 64, dtype=torch.uint8, device="cuda")
    streams = [torch.cuda.Stream() for _ in range(3)]
    dtypes = [torch.float32, torch.int64, torch.float16, torch.uint8] * 25
    for i, dtype in enumerate(dtypes):
        staging[i].view(dtype).numpy()[:] = i
        with torch.cuda.stream(streams[i % 3]):
            device[i].view(dtype).copy_(staging[i].view(dtype), non_blocking=True).add_(1)
            staging[100 + i].copy_(device[i], non_blocking=True)
    torch.cuda.synchronize()
    for i, dtype in enumerate(dtypes):
        assert (staging[100 + i].view(dtype) == i + 1).all()


def test_pinned_memory_may_be_freed_during_a_copy():
    uploads = [torch.full((9,), i).pin_memory().to("cuda", non_blocking=True) for i in range(5)]
    assert torch.stack(uploads)[:, 0].tolist() == [0, 1, 2, 3, 4]


def test_registered_memory_counts_as_pinned():
    runtime, host = torch.cuda.cudart(), torch.zeros(1024)
    torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    assert host[5:].is_pinned()
    with pytest.raises(torch.cuda.CudaError, match="already mapped"):
        torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr() + 8, 8, 0))
    torch.cuda.check_error(runtime.cudaHostUnregister(host.data_ptr()))
    assert not host.is_pinned()


def test_backward_on_a_side_stream_is_clean():
    weight = torch.ones(4, device="cuda", requires_grad=True)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        (weight * 3).sum().backward()
        assert weight.grad.tolist() == [3, 3, 3, 3]
