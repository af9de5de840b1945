"""`tt.reserve` and runtimes share cards with jobs, and with each other."""

import logging
import os
import threading

import pytest
import torch
import trimtab_emulator as emulator
from launch import entries, finish, output, python, status
from support import Counters, MiB, emulate, eventually, floats, run, scratch

import trimtab as tt
from trimtab.devices import nvml
from trimtab.ledger.claim import Claim

pytestmark = pytest.mark.gpu

ON_FIRST = {"CUDA_VISIBLE_DEVICES": "0"}


@tt.task
def where(x, mebibytes=0):
    scratch(mebibytes, x.device)
    return tt.device()


def reserved():
    return sum(sum(entry.grant.cards.values()) for entry in entries() if entry.pid == os.getpid())


class TestReserve:
    def test_it_picks_a_card_with_room_and_gives_its_cache_back(self, start):
        start.running("--gpu-memory 40MiB", env=ON_FIRST)
        with tt.reserve(gpu_memory="40MiB") as lease:
            assert lease.device == "cuda:1" and reserved() == 40 * MiB
            scratch(30, lease.device)
            assert status()["cards"][1]["available_bytes"] == 24 * MiB
        assert reserved() == torch.cuda.memory_reserved(1) == 0

    def test_it_waits_gives_up_or_takes_the_cpu(self, start, caplog):
        holder = start.running("--name both --gpus 2 --gpu-memory 40MiB")
        with (
            pytest.raises(tt.DoesNotFit, match=r"\(both\) holds 40 MiB"),
            tt.reserve("30m", wait=0),
        ):
            pass
        with tt.reserve("30MiB", wait="0.1s", fallback="cpu") as lease:
            assert lease.device == "cpu" and len(entries()) == 1
        assert "falls back to the CPU" in caplog.text
        threading.Timer(0.2, holder.stdin.close).start()
        with tt.reserve("30MiB") as lease:
            assert lease.device == "cuda:0"

    def test_what_can_never_fit_fails_at_once(self):
        with pytest.raises(tt.DoesNotFit, match="biggest card"), tt.reserve("65MiB"):
            pass
        with tt.reserve("40MiB"), tt.reserve("40MiB"), tt.reserve("24MiB"):
            assert reserved() == 104 * MiB
            with pytest.raises(tt.DoesNotFit, match="24 MiB"), tt.reserve("25MiB"):
                pass
        assert not entries()

    def test_an_error_in_the_block_passes_and_releases(self):
        with pytest.raises(tt.DoesNotFit, match="mine"), tt.reserve("1MiB", fallback="cpu"):
            raise tt.DoesNotFit("mine")
        assert not entries()

    def test_a_task_draws_on_the_block_around_it(self):
        with tt.reserve("64MiB") as lease:
            assert where.options(on=lease.device, wait=0)(floats(1), 50) == lease.device

    def test_inside_a_job_it_draws_on_the_job(self, start):
        start.running("--gpu-memory 24MiB", env=ON_FIRST)
        program = """
            import sys, trimtab as tt
            with tt.reserve("40MiB", wait=0) as lease, tt.reserve("1MiB", fallback="cpu") as more:
                print(lease.device, more.device, "torch" in sys.modules)
        """
        printed = output("run", "--gpu-memory=40MiB", *python(program), env=ON_FIRST)
        assert printed == "cuda:0 cpu False"


class TestRuntime:
    @pytest.fixture(autouse=True)
    def one_card(self, start):
        with tt.Runtime(gpus=1):
            yield

    def test_it_stays_out_of_what_a_job_has_yet_to_allocate(self, start, caplog):
        start.running("--name late --gpu-memory 48MiB", env=ON_FIRST)
        x = floats(1)
        assert where(x, 8) == "cuda:0"
        assert where(x, 30) == "cpu"
        assert "(late) holds 48 MiB" in caplog.text
        assert Counters().before["peak_bytes"] <= 16 * MiB

    def test_it_waits_in_line_and_goes_on(self, start):
        holder = start.running("--gpu-memory 60MiB", env=ON_FIRST)
        counters = Counters()
        future = where.options(on="gpu").submit(floats(20))
        eventually(lambda: any(entry.request for entry in entries()))
        assert "20 MiB of GPU memory" in status()["leases"][0]["reason"]
        finish(holder)
        assert future.result() == "cuda:0" and counters.ooms == 0

    def test_a_measured_peak_makes_it_wait_rather_than_fail(self, start):
        task, x = where.options(on="gpu"), floats(1)
        task(x, 40)
        holder = start.running("--gpu-memory 40MiB", env=ON_FIRST)
        counters, future = Counters(), task.submit(x, 40)
        eventually(lambda: any(entry.request for entry in entries()))
        finish(holder)
        assert future.result() == "cuda:0" and counters.ooms == 0

    def test_memory_that_is_freed_between_two_readings_is_not_taken_for_lost(self, monkeypatch):
        emulator.occupy(0, 40 * MiB)
        holders = nvml.other_holders
        monkeypatch.setattr(nvml, "other_holders", lambda *a: emulator.occupy(0, 0) or holders(*a))
        assert where.options(on="gpu", gpu_memory="40MiB")(floats(1)) == "cuda:0"

    def test_a_lease_is_taken_in_chunks_and_not_for_each_task(self, monkeypatch):
        task, x = where.options(on="gpu"), floats(1)
        for _ in range(3):
            task(x)
        eventually(lambda: reserved() <= 8 * MiB)
        task(x)
        taken, take = [], Claim.take_up_to
        monkeypatch.setattr(Claim, "take_up_to", lambda *a: taken.append(a) or take(*a))
        for _ in range(20):
            task(x)
        assert not taken and 0 < reserved() <= 12 * MiB

    def test_its_cache_and_replicas_go_to_a_waiter(self, start, monkeypatch):
        monkeypatch.setattr("trimtab.runtime.timers._TIDY_S", 100)
        monkeypatch.setattr("trimtab.runtime.leasing._UNUSED_S", 0)
        handle = tt.data(floats(20))
        tt.task(lambda x: x.add_(scratch(30, x.device)[0] * 0 + 1)[0].item(), updates="x")(handle)
        assert torch.cuda.memory_reserved(0) >= 50 * MiB
        finish(start.running("--gpu-memory 40MiB", env=ON_FIRST))
        assert torch.cuda.memory_allocated(0) == 20 * MiB
        start.running("--gpu-memory 64MiB", env=ON_FIRST)
        assert (handle.get() == 2).all()

    def test_an_unusable_ledger_costs_one_warning(self, tmp_path, monkeypatch, caplog):
        (tmp_path / "file").touch()
        with monkeypatch.context() as patch, caplog.at_level(logging.WARNING):
            patch.setenv("TRIMTAB_LEDGER", str(tmp_path / "file" / "below"))
            with tt.Runtime(gpus=1):
                assert [where.options(on="gpu")(floats(1)) for _ in "ab"] == ["cuda:0"] * 2
        assert caplog.text.count("without reservations") == 1


def test_inside_a_job_a_runtime_splits_to_fit_the_job(start):
    start.running("--gpu-memory 48MiB", env=ON_FIRST)
    program = """
        import torch, trimtab as tt
        print(int(tt.task(lambda x: x + 1, split="x", on="gpu")(torch.zeros(6 << 20)).sum()))
    """
    assert output("run", "--gpu-memory=16MiB", *python(program), env=ON_FIRST) == str(6 << 20)
    assert Counters().before["peak_bytes"] <= 16 * MiB


def test_processes_take_turns_at_a_card_that_holds_one(start):
    program = """
        import sys, time, torch, trimtab as tt

        @tt.task(on="gpu", gpu_memory="40MiB")
        def phase(x):
            held = torch.empty(40 << 20, dtype=torch.uint8, device=x.device)
            torch.cuda._sleep(30_000_000)
            return x + 1

        print("ready", flush=True)
        sys.stdin.readline()
        x = torch.zeros(1)
        for _ in range(8):
            x = phase(x)
            time.sleep(0.02)
        print(int(x), flush=True)
    """
    counters, workers = Counters(), [start(python(program), env=ON_FIRST) for _ in range(2)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        worker.stdin.close()
    assert [worker.stdout.readline() for worker in workers] == ["8\n"] * 2
    assert counters.ooms == 0


def test_a_lease_is_whole_though_its_rival_leaves_as_it_is_taken(monkeypatch):
    from trimtab.backends.torch import cuda
    from trimtab.ledger.claim import Claim
    from trimtab.runtime.lease import Lease

    card, rival, take = cuda.card(0), Claim("job", "rival"), Claim.take_up_to
    rival.take_up_to(card.uuid, 48 * MiB)
    monkeypatch.setattr(Claim, "take_up_to", lambda *given: (take(*given), rival.release())[0])
    lease = Lease(card, None)
    lease.take(40 * MiB)
    assert [entry.grant.cards[card.uuid] >= 40 * MiB for entry in entries()] == [True]
    lease.leave()


def test_contexts_neither_trespass_nor_deadlock(tmp_path):
    """One process is forked three ways, since importing torch is what takes the time."""
    program = """
        import os, time, torch, trimtab as tt, trimtab_emulator as emulator
        from trimtab.devices import nvml
        from trimtab.ledger.claim import Claim
        from trimtab.ledger.entries import Request

        def forked(function):
            if not (pid := os.fork()):
                os.write(1, f"{function()} ".encode())
                os._exit(0)
            return pid

        def small():
            return tt.task(lambda x: tt.device())(torch.ones(1))

        def small_then_big():
            small()
            while len(nvml.holders(*nvml.cards())) < 2:
                time.sleep(0.01)
            try:
                big = tt.task(lambda x: "ran", on="gpu", gpu_memory="58MiB", page=False)
                return big(torch.ones(1))
            except tt.DoesNotFit:
                return "refused"

        job = Claim("job", "late")
        job.attempt(Request(gpus=1, cards=tuple(nvml.cards()), gpu_memory=62 << 20))
        os.waitpid(forked(small), 0)
        job.release()
        emulator.occupy(0, 62 << 20)
        os.waitpid(forked(small), 0)
        emulator.occupy(0, 0)
        for pid in [forked(small_then_big), forked(small_then_big)]:
            os.waitpid(pid, 0)
    """
    machine = [*emulate("64MiB")[:-1], "--context-memory=4MiB", "--"]
    assert run(machine + python(program), 40).stdout.split() == ["cpu", "cpu", "refused", "ran"]
