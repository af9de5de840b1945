"""What small, exact cards hide: segments, workspaces, contexts and errors that come late.

Each program has a process of its own, on a real card or else on a realistic emulated one.
"""

import pytest
import torch
from cards import CARD, UNIT, cards
from support import full_size, run

import trimtab as tt

pytestmark = pytest.mark.gpu


def test_a_workspace_is_in_no_peak_no_cap_and_no_cached_segment(tmp_path):
    source = """
        square, x = tt.task(lambda x: x @ x, on="gpu"), torch.ones(64, 64)
        with tt.Runtime(gpus=1, gpu_memory="8MiB"):
            assert square(x)[0, 0] == 64
            measured = square.estimate(x)
            assert measured.source == "measured" and measured.peak_bytes < 2 * MiB, measured

        @tt.task(on="gpu", updates="model")
        def train(model, x):
            torch.empty(500 * MiB, dtype=torch.uint8, device=x.device)
            loss = model(x).sum()
            torch.empty(1000 * MiB, dtype=torch.uint8, device=x.device)
            loss.backward()
            threads.add(threading.current_thread())

        threads, before = set(), torch.cuda.memory_reserved()
        with tt.Runtime(gpus=1):
            for mixed in [False, True] * 10:
                with torch.autocast("cuda", enabled=mixed):
                    train(torch.nn.Linear(64, 64), x)
        assert len(threads) == 1
        assert torch.cuda.memory_reserved() <= before + 40 * MiB, torch.cuda.memory_reserved()
    """
    run(full_size(tmp_path, source))


def test_a_cap_is_all_there_beside_the_programs_fragments(tmp_path):
    source = """
        torch.empty(500 * MiB, dtype=torch.uint8, device="cuda")
        kept = torch.empty(2 * MiB, dtype=torch.uint8, device="cuda")  # It pins that segment.

        @tt.task(on="gpu")
        def fill(nbytes):
            return len(torch.empty(nbytes, dtype=torch.uint8, device=tt.device()))

        for cap in range(100 * MiB, 140 * MiB, 2 * MiB):
            with tt.Runtime(gpus=1, gpu_memory=cap):
                assert fill.options(gpu_memory=cap)(cap) == cap
    """
    run(full_size(tmp_path, source))


def test_a_kernel_that_fails_late_sends_its_work_to_the_cpu_and_aborts_nothing(tmp_path):
    source = """
        @tt.task(updates="total")
        def add(total, table, x, sound):
            total += table[: len(x)] * x
            if x.is_cuda and not sound:
                torch._assert_async(x.sum() < 0)
            return tt.device()

        total, table, x = torch.zeros(MiB), tt.data(torch.ones(MiB)), torch.ones(MiB)
        with tt.Runtime(gpus=1):
            result = tt.task(torch.neg)(x.cuda())
            assert add(total, table, x, True) == "cuda:0"
            assert add(total, table, x, False) == add(total, table, x, True) == "cpu"
        assert (total == 3).all()
        del result
    """
    assert "cuda:0 is no longer used" in run(full_size(tmp_path, source)).stderr


def test_nor_does_it_abort_the_calls_that_are_in_flight_beside_it(tmp_path):
    source = """
        @tt.task(on="gpu")
        def double(x, is_bad):
            timed_kernel.busy(0.02)
            if is_bad:
                torch._assert_async(x[0] < 0)
            return x[:1] * 2

        with tt.Runtime(gpus=1):
            calls = [double.submit(torch.full([MiB], n), n == 10) for n in range(20)]
        assert [call.result().item() for call in calls[:5]] == [0, 2, 4, 6, 8]
        assert isinstance(calls[10].exception(), Exception)
    """
    assert "cuda:0 is no longer used" in run(full_size(tmp_path, source)).stderr


def test_work_goes_to_the_cpu_where_cuda_does_not_start(tmp_path):
    source = """
        def refuse(**_):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

        where = tt.task(lambda x: tt.device())
        torch.cuda.init()
        if not os.fork():
            print(where(torch.ones(1)), flush=True)
            os._exit(0)
        os.wait()
        torch.cuda.Stream = refuse  # As on a card in exclusive mode that another process has.
        print(where(torch.ones(1)))
    """
    done = run(full_size(tmp_path, source))
    assert done.stdout.split() == ["cpu", "cpu"]
    assert "forked subprocess" in done.stderr and "busy or unavailable" in done.stderr


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    ],
)
def test_a_library_that_fails_on_a_full_card_has_run_out_of_memory(text):
    @tt.task
    def fussy(x):
        if x.is_cuda:
            raise RuntimeError(text)
        return tt.device()

    with tt.Runtime(gpus=1):
        with pytest.raises(RuntimeError, match=text[:20]):
            fussy(torch.ones(1))
        cards.occupy(0, CARD - 3 * UNIT)
        assert fussy(torch.ones(1)) == "cpu"


@pytest.mark.parametrize("view", [torch.conj, torch._neg_view])
def test_a_result_that_is_only_marked_as_conjugate_or_negative_comes_back_right(view):
    x = torch.tensor([1 + 2j])
    assert torch.equal(
        tt.task(lambda x: (cards.busy(0.02), view(x * 2))[1], on="gpu")(x), view(x * 2)
    )
