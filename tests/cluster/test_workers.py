"""What each worker does with its cards, and what is left of it when one is killed."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from distributed import Future
from support import ROOT, Counters, MiB, eventually, example, run, script

import trimtab as tt
from trimtab.cluster import node

place = tt.task(lambda _: time.sleep(0.05) or (os.getpid(), tt.device()), on="gpu")


def kill(client, pid):
    """Only ever one of this cluster's own workers. Its nanny starts another."""
    assert pid in client.run(os.getpid).values()
    os.kill(pid, signal.SIGKILL)


def cards_by_worker():
    found = {}
    for pid, device in place.map(range(24)):
        found.setdefault(pid, set()).add(device)
    return found


@pytest.mark.parametrize(
    ("cards", "cores", "expected"),
    [
        (["abc"], [4], [(4, None)]),
        (["abc", "abc"], [5, 5], [(3, (0, 2)), (2, (1,))]),
        (["ab", "ab", "ab"], [2, 2, 2], [(1, (0,)), (1, (1,)), (1, (0,))]),
        (["ab", "ba"], [2, 2], [(1, (0,)), (1, (0,))]),
        (["a", "b", ""], [2, 3, 4], [(2, None), (3, None), (4, None)]),
    ],
)
def test_workers_divide_only_what_they_all_see(cards, cores, expected):
    seats = [
        node.Seat(name=str(n), cards=list(seen), gpu=True, cores=list(range(count)), budget=count)
        for n, (seen, count) in enumerate(zip(cards, cores, strict=True))
    ]
    assert [node.divide(seat, seats[::-1]) for seat in seats] == expected


@pytest.mark.gpu
def test_each_worker_has_a_card_of_its_own(cluster):
    assert sorted(map(sorted, cards_by_worker().values())) == [["cuda:0"], ["cuda:1"]]
    assert {device for _, device in place.options(on="cuda:1").map(range(12))} == {"cuda:1"}


@pytest.mark.gpu
def test_a_read_only_model_is_uploaded_once_to_each_card(cluster, client, request):
    client.amm.stop()  # It would drop one of the two copies, if it ran between two calls.
    request.addfinalizer(client.amm.start)
    model, x = torch.nn.Linear(1024, 1024), torch.randn(4, 1024)
    model.spare, model.bias.grad = torch.nn.LSTM(1, 1), torch.ones(1024)  # Both are rebuilt there.
    forward = tt.task(torch.no_grad()(lambda model, x: model(x)), on="gpu")
    cards = [Counters(0), Counters(1)]
    results = [*forward.map([x] * 12, model=model), *(forward(model, x) for _ in range(4))]
    assert 4 * MiB < sum(card.h2d_bytes for card in cards) < 9 * MiB
    torch.testing.assert_close(results, [model(x).detach()] * 16)
    model.bias.data += 1  # No version counter sees this.
    torch.testing.assert_close(forward(model, x), model(x).detach())
    estimate = forward.estimate(tt.data(model), x)
    assert estimate.fits and 4 * MiB < estimate.peak_bytes < 5 * MiB


@pytest.mark.gpu
def test_variants_autocast_and_the_callers_card(cluster):
    @tt.task(on="gpu", updates="a")
    def square(a):
        raise AssertionError

    @square.variant("cuda")
    def _(a):
        return str((a @ a).dtype), a.mul_(2).sum()

    with torch.autocast("cpu", torch.bfloat16):
        assert square(array := np.eye(2, dtype="f")) == ("torch.bfloat16", 4)
    assert array[0, 0] == 2
    tensor = torch.ones(2, 2, device="cuda:1")
    assert square(tensor)[1].device == tensor.device and tensor.sum() == 8
    assert tt.task(torch.neg).submit(tensor).result().device == tensor.device


def test_a_program_with_compiled_tasks_and_no_with_block(workers, client, tmp_path):
    source = f"""
        import numpy as np, torch, trimtab as tt
        from distributed import Client

        @tt.task(on="cpu")
        @torch.compile(backend="eager")
        def wave(x):
            return x.cos() + 1

        cluster = tt.Cluster(Client({workers.scheduler_address!r}))
        cluster.submit(wave, torch.zeros(1)).add_done_callback(lambda f: print(f.result()))
    """
    assert run(script(tmp_path, source)).stdout == "tensor([2.])\n"


@pytest.mark.gpu
@pytest.mark.parametrize("killed", [False, True])
def test_the_demos_work(client, caplog, tmp_path, killed):
    demo = example("embed")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=100, intermediate_size=64, **sizes)
    )
    batch = {"input_ids": torch.randint(100, (240, 128)), "attention_mask": torch.ones(240, 128)}
    expected = demo["on_the_cpu"](model.eval(), batch)

    def die_once(module, inputs, output):
        if tt.device() != "cpu" and type(output[0]) is torch.Tensor:
            try:
                (tmp_path / "died").touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    if killed:
        model.register_forward_hook(die_once)
    with tt.Cluster(client, gpu_memory="16MiB"):
        vectors = tt.task(demo["embed"], split="batch")(model, batch)
    torch.testing.assert_close(vectors, expected, atol=demo["TOLERANCE"], rtol=0)
    assert "embed() " in caplog.text and "split its 40 rows" in caplog.text
    assert (tmp_path / "died").exists() == killed


@pytest.mark.gpu
@pytest.mark.parametrize("killed", [False, True])
def test_cholesky(cluster, client, workers, killed):
    names = example("cholesky")
    original = names["positive_definite"](640)
    matrix, cards = original.copy(), [Counters(0), Counters(1)]
    pids = client.run(os.getpid)
    scope = names["cholesky"].__globals__
    gemm, calls = scope["gemm"], []

    class Saboteur:
        def submit(self, *tiles):
            calls.append(gemm.options(on="gpu").submit(*tiles))
            if killed and len(calls) == 15:
                calls[10].result()
                fullest = max(workers.scheduler.workers.values(), key=lambda w: len(w.has_what))
                kill(client, pids[fullest.address])

    scope["gemm"] = Saboteur()
    names["cholesky"](matrix, 110)
    np.testing.assert_allclose(np.tril(matrix), np.linalg.cholesky(original), atol=1e-12)
    assert len(calls) == 20 and sum(card.kernels for card in cards) > 0


def test_updates_count_once_though_their_bodies_run_again(cluster, client, tmp_path):
    @tt.task(updates="log")
    def note(log, n):
        with open(tmp_path / "runs", "a") as runs:
            runs.write(".")
        log.append(n)
        return os.getpid()

    handle = tt.data([])
    pid = [note.submit(handle, n) for n in range(5)][-1].result()
    kill(client, pid)  # With the only copy of the latest version.
    note.submit(handle, 5)
    assert handle.get() == [0, 1, 2, 3, 4, 5]
    assert len((tmp_path / "runs").read_text()) > 6


@pytest.mark.gpu
def test_a_restarted_worker_gets_its_card_back(cluster, client):
    pid = place(0)[0]
    kill(client, pid)
    eventually(lambda: len(client.nthreads()) == 1)
    client.wait_for_workers(2, timeout=60)
    eventually(
        lambda: sorted(map(sorted, cards_by_worker().values())) == [["cuda:0"], ["cuda:1"]], 60
    )


def test_a_kept_model_is_sent_again_once_dask_has_dropped_it(cluster, client, workers):
    model, size = torch.nn.Linear(2, 3), tt.task(lambda model: len(model.bias), on="cpu")
    assert size(model) == 3
    kept = [Future(key, client) for key in list(workers.scheduler.tasks) if "data-" in key[0]]
    client.cancel(kept)  # As `client.restart()` does, in far more time.
    assert kept and size(model) == 3


def test_each_worker_writes_a_trace_and_they_are_explained_together(client, tmp_path):
    nap = tt.task(lambda _: time.sleep(0.05) or os.getpid())
    with pytest.raises(tt.TrimtabError, match="cannot write the trace"):
        tt.Cluster(client, trace=tmp_path / "missing" / "run.trace")
    with tt.Cluster(client, trace=tmp_path / "run.trace"):
        pids = set(nap.map(range(16)))
        kill(client, min(pids))
        eventually(lambda: pids.update(nap.map(range(8))) or len(pids) == 3, 60)
    traces = [str(path) for path in tmp_path.glob("run.*.trace")]
    assert {int(re.search(r"-(\d+)\.", Path(trace).name)[1]) for trace in traces} == pids
    report = run([str(Path(sys.executable).with_name("trimtab")), "explain", *traces]).stdout
    assert all(str(pid) in report for pid in pids)


@pytest.mark.gpu
def test_tasks_that_need_a_gpu_avoid_a_worker_that_joins_without_one(workers, cluster, client):
    spec = workers.new_spec
    options = spec["options"] | {"env": spec["options"]["env"] | {"CUDA_VISIBLE_DEVICES": ""}}
    workers.worker_spec["plain"] = spec | {"options": options}
    try:
        workers.scale(3)
        client.wait_for_workers(3, timeout=60)
        nap = tt.task(lambda _: time.sleep(0.05) or os.getpid())
        eventually(lambda: len(set(nap.map(range(24)))) == 3, 60)
        assert len(cards_by_worker()) == 2
    finally:
        workers.sync(workers.scale_down, ["plain"])


def test_ctrl_c_ends_the_program_promptly(workers, client, gate, tmp_path):
    source = f"""
        import pathlib, signal, time, trimtab as tt
        from distributed import Client
        signal.signal(signal.SIGINT, signal.default_int_handler)
        folder = pathlib.Path({str(gate.folder)!r})

        @tt.task
        def work(*_):
            (folder / "arrived-0").touch()
            while not (folder / "open").exists():
                time.sleep(0.05)

        with tt.Cluster(Client({workers.scheduler_address!r})):
            work(work.submit(tt.data([])))
    """
    with subprocess.Popen(script(tmp_path, source), stderr=subprocess.PIPE, text=True) as child:
        try:
            eventually(gate.arrivals, 60)
            child.send_signal(signal.SIGINT)
            errors = child.communicate(timeout=20)[1]
        finally:
            child.kill()
    assert "KeyboardInterrupt" in errors and "trimtab failed" not in errors


def test_the_code_in_the_manual(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)[1]
    assert run(script(tmp_path, code)).stdout == "[168, 303, 430]\n"
