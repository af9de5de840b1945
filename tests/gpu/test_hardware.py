"""What only a real card can show. The emulator passes these because it was written to."""

import json
import sys

import numpy as np
import pytest
from cards import cards
from support import MiB, full_size, run

import trimtab as tt
from trimtab.doctor import metrics
from trimtab.trace import reading

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

TRIMTAB = [sys.executable, "-c", "import sys, trimtab.cli; sys.exit(trimtab.cli.main())"]


def test_copies_run_while_kernels_do(tmp_path):
    source = """
        @tt.task(split="x", on="gpu")
        def slow(x):
            timed_kernel.busy(len(x) / (16 * MiB))  # Far longer than its copies.
            return x + 1

        timed_kernel.cycles_per_second()
        with tt.Runtime(gpus=1, gpu_memory="200MiB", trace=sys.argv[1]):
            assert slow(torch.zeros(64 * MiB)).min() == 1
    """
    run([*full_size(tmp_path, source), str(tmp_path / "trace")])
    trace = reading.read(str(tmp_path / "trace"))
    runs = reading.select(trace.runs, trace.runs.device == 1)
    for way in ("source", "target"):
        copies = reading.select(trace.copies, getattr(trace.copies, way) == 1)
        starts = np.maximum(copies.start[:, None], runs.start)
        shared = (np.minimum(copies.end[:, None], runs.end) - starts).clip(0).sum()
        most = min((copies.end - copies.start).sum(), (runs.end - runs.start).sum())
        assert shared > most / 2, f"copies whose {way} is the card"
        # One that only waited behind a kernel would overlap it too, but could not end before it.
        is_whole = (runs.start - 1e-3 < copies.start[:, None]) & (copies.end[:, None] < runs.end)
        assert is_whole.any(1).mean() > 0.5, f"copies whose {way} is the card"


@pytest.mark.parametrize(("order", "axis"), [("C", 1), ("F", 0), ("F", -1)])
def test_a_strided_array_streams_through_in_place(order, axis, caplog):
    double = tt.task(lambda x: None, split={"x": axis}, updates="x", on="gpu")
    double.variant("cuda")(lambda x: x.mul_(2).numel() and None)
    values = np.arange(24 * MiB, dtype=np.int64).reshape((384, 256, 256), order=order)
    field = values.copy(order)
    with tt.Runtime(gpus=1, gpu_memory="128MiB"):
        double(field)
    assert np.array_equal(field, values * 2) and "split its" in caplog.text


WAITING = """
        def wait(x):
            timed_kernel.busy(0.25)
            return (x + 1).item()

        def share_of_a_core(work):
            work()
            wall, cpu = time.perf_counter(), time.process_time()
            for _ in range(4):
                work()
            return (time.process_time() - cpu) / (time.perf_counter() - wall)
"""


def test_waiting_in_a_task_leaves_the_core_free(tmp_path):
    source = 'print(share_of_a_core(lambda: tt.task(wait, on="gpu")(torch.ones(1))))'
    assert float(run(full_size(tmp_path, WAITING + " " * 8 + source)).stdout) < 0.2


def test_a_job_sleeps_and_keeps_to_its_reservation(tmp_path):
    source = """
        assert share_of_a_core(lambda: wait(torch.ones(1, device="cuda"))) < 0.2
        held = []
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                held.append(torch.empty(32 * MiB, dtype=torch.uint8, device="cuda"))
        print(torch.cuda.memory_reserved() // MiB)
    """
    job = [*TRIMTAB, "run", "--gpu-memory=2GiB", "--", *full_size(tmp_path, WAITING + source)]
    assert 1024 - 32 <= int(run(job).stdout) < 2048


def test_the_driver_agrees_with_what_is_assumed_of_a_context(tmp_path):
    source = """
        from trimtab.backends.torch import cuda
        from trimtab.devices import nvml

        card = cuda.card(0)
        total, free = nvml.cards()[card.uuid].total, nvml.free_bytes(card.uuid)
        assert abs(total - card.total) < 64 * MiB, (total, card.total)
        assert not card.has_context() and card.reach() > free - 64 * MiB, "asking made a context"

        @tt.task(on="cuda:0", updates="model")
        def train(model, x):
            model(x).sum().backward()

        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.Linear(30, 8))
        with tt.Runtime():
            train(model, torch.ones(4, 3, 32, 32))
        taken = free - nvml.free_bytes(card.uuid)
        assert 0 < taken <= nvml.context_bytes(total), f"it takes {taken // MiB} MiB"
        assert nvml.holders(card.uuid), "NVML lists no process, so nothing would wait for one"
    """
    run(full_size(tmp_path, source))


def test_a_card_without_room_for_a_context_is_used_once_it_has(tmp_path, start):
    source = """
        where = tt.task(lambda x: (x + 1, tt.device())[1])
        with tt.Runtime(gpus=1):
            print(where(torch.ones(1)), flush=True)
            input()
            print(where.options(on="gpu", wait="20s")(torch.ones(1)))
    """
    cards.leave_free(0, 40 * MiB)
    program = start(full_size(tmp_path, source))
    first = program.stdout.readline()
    cards.release()
    second, errors = program.communicate("\n")
    assert (first, second) == ("cpu\n", "cuda:0\n"), errors


@pytest.mark.parametrize("setting", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_pieces_survive_a_fragmented_cache_with_each_allocator(tmp_path, setting):
    source = """
        @tt.task(split="x", on="gpu")
        def ragged(x):
            kept = []
            for width in range(1, 6):  # Each small tensor can pin the segment of a big one.
                torch.empty(len(x) * width * MiB // 8, dtype=torch.uint8, device=x.device)
                kept.append(torch.empty(2 * MiB, dtype=torch.uint8, device=x.device))
            return x * 2

        x = torch.arange(20_000)
        with tt.Runtime(gpus=1, gpu_memory="1GiB"):
            assert torch.equal(ragged(x), x * 2)
        assert torch.cuda.memory_stats()["num_ooms"] <= 6
        assert torch.cuda.memory_reserved() <= 64 * MiB
    """
    assert "split its" in run(full_size(tmp_path, source), PYTORCH_CUDA_ALLOC_CONF=setting).stderr


def test_the_doctor_measures_every_figure():
    report = json.loads(run([*cards.full_size(), *TRIMTAB, "doctor", "--json"]).stdout)
    for gpu in report["gpus"]:
        assert gpu["figures"].keys() == {metric.name for metric in metrics.OF_GPU}, report
        assert gpu["blocking_waits_spin"] is False
    assert report["gpus"]
