"""Paged jobs give memory back, on an emulated card of 64 MiB."""

import pytest
import trimtab_emulator as emulator
from launch import finish, job_named, output, python, status
from support import MiB, eventually, run

pytestmark = [pytest.mark.gpu, pytest.mark.emulator, pytest.mark.usefixtures("one_card")]

#: Updates its tensors for each line of input, or without a break until one comes.
UPDATES = """
    import select, sys, torch
    parts = [torch.full((1 << 18,), i, device="cuda") for i in range({mebibytes} // 2)]
    print("begun", flush=True)
    rounds = 0
    while not select.select([sys.stdin], [], [], {rest})[0]:
        for part in parts:
            part.add_(1)
        rounds += 1
    for i, part in enumerate(parts):
        assert bool((part == i + rounds).all())
"""
TAKES = "import sys, torch; x = torch.ones({} << 18, device='cuda'); print(1, flush=True); input()"


def updates(mebibytes, *, is_busy=True):
    return python(UPDATES.format(mebibytes=mebibytes, rest=0.01 if is_busy else None))


def reserved(name):
    return job_named(name)["gpus"][0]["reserved_bytes"] / MiB


def end(job):
    print(file=job.stdin, flush=True)
    return finish(job)


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_short_job_does_not_wait_for_a_long_one_which_grows_again(start, is_busy):
    long = start.running("--name long --page", updates(56, is_busy=is_busy))
    short = start.running("--name short --gpu-memory 40MiB", python(TAKES.format(39)))
    assert reserved("long") == 24 and status()["cards"][0]["used_bytes"] <= 64 * MiB
    end(short)
    eventually(lambda: reserved("long") == 64, 30)
    assert "paged" in end(long)


def test_two_jobs_that_each_want_most_of_the_card_share_it(start):
    flags = "--page --gpu-memory 45MiB --name"
    jobs = [start.running(f"{flags} {name}", updates(42)) for name in "ab"]
    eventually(lambda: reserved("a") == reserved("b") == 32, 30)
    end(jobs[0])
    eventually(lambda: reserved("b") == 45, 30)
    end(jobs[1])


def test_a_lease_gets_its_memory_too(start):
    long = start.running("--name long --page", updates(56))
    program = """
        import torch, trimtab as tt
        with tt.reserve("30MiB", wait="60s") as lease:
            torch.ones(30 << 18, device=lease.device)
        print(float(tt.task(lambda x: (x + 1).sum(), on="gpu", wait="60s")(torch.ones(3 << 20))))
    """
    assert run(python(program)).stdout == f"{6.0 * MiB}\n"
    end(long)


def test_nothing_is_given_up_for_one_who_could_not_start(start):
    long = start.running("--name long --page", updates(56))
    start.queued("--gpu-memory 60MiB")
    start.queued("--name long --max-concurrent 1 --gpu-memory 8MiB")
    assert reserved("long") == 64 and "paged" not in end(long)


def test_a_program_that_cannot_page_keeps_its_reservation(start):
    start.running("--name long --page")
    assert "holds 64 MiB" in start.queued("--gpu-memory 8MiB").reason


def test_a_big_operator_waits_for_its_memory_rather_than_use_the_cpu(start):
    program = """
        import torch
        x = torch.ones(5 << 20, device="cuda")
        print("begun", flush=True)
        input()
        print(float((x.exp() > 2).sum()), flush=True)
    """
    long = start.running("--name long --page", python(program))
    short = start.running("--gpu-memory 46MiB")
    print(file=long.stdin, flush=True)
    eventually(lambda: job_named("long")["state"] == "queued", 30)
    finish(short)
    assert long.stdout.readline() == f"{5.0 * MiB}\n" and "on the CPU" not in finish(long)


def test_two_that_each_need_most_of_the_card_for_one_operator_take_turns(start):
    program = """
        import torch
        x = torch.ones(5 << 20, device="cuda")
        print("begun", flush=True)
        input()
        assert float((x.exp() > 2).sum()) == 5 << 20
    """
    jobs = [start.running("--page", python(program)) for _ in range(2)]
    for job in jobs:
        print(file=job.stdin, flush=True)
    assert not any("on the CPU" in finish(job) for job in jobs)


def test_a_paused_job_lends_the_whole_card(start):
    long = start.running("--name long --page", updates(56))
    output("pause", "long")
    assert status()["cards"][0]["used_bytes"] <= 2 * MiB
    other = start.running("--gpu-memory 62MiB", python(TAKES.format(60)))
    output("resume", "long")
    assert job_named("long")["state"] == "queued"
    end(other)
    eventually(lambda: reserved("long") == 64, 30)
    end(long)
    assert not emulator.violations()


def test_a_paused_job_has_its_card_again_to_save_when_cancelled(start):
    program = """
        import signal, sys, time, torch
        x = torch.ones(5 << 20, device="cuda")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print(int((x + 1).sum()))))
        print("begun", flush=True)
        while True:
            time.sleep(0.05)
    """
    long = start.running("--name long --page", python(program))
    output("pause", "long")
    output("cancel", "long")
    printed, said = long.stdout.read(), long.stderr.read()
    assert printed == f"{10 * MiB}\n" and "on the CPU" not in said, said


def test_training_gives_the_same_bits_while_neighbours_come_and_go(start):
    program = """
        import hashlib, sys, torch
        torch.manual_seed(0)
        layers = [torch.nn.Linear(512, 512) for _ in range(10)]
        model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1)).cuda()
        optimiser = torch.optim.AdamW(model.parameters(), foreach=False)
        for _ in sys.stdin:
            for _ in range(3):
                model(torch.randn(8, 512, device="cuda")).square().mean().backward()
                optimiser.step()
                optimiser.zero_grad()
            weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
            print(hashlib.sha256(weights).hexdigest(), flush=True)
    """
    expected = start(python(program)).communicate("\n" * 4)[0].split()
    job, got = start.job("--name long --page", python(program)), []
    for flags in ("--gpus 0", "--gpu-memory 44MiB", "--gpus 0", "--gpu-memory 30MiB"):
        print(file=job.stdin, flush=True)
        neighbour = start.running(flags)
        got.append(job.stdout.readline().strip())
        finish(neighbour)
    assert got == expected and len(set(got)) == 4
    assert "paged" in finish(job)
