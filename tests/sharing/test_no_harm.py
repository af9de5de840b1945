"""What works by itself works as a job, on emulated cards of 64 MiB."""

import os
import sys

import pynvml
import pytest
import torch
import trimtab_emulator as emulator
from launch import finish, job_named, output, python, trimtab
from support import MiB, eventually

import trimtab as tt
from trimtab.devices import nvml
from trimtab.history import History, Usage
from trimtab.jobs import asking, planning, records
from trimtab.jobs.boot._trimtab_cards import within
from trimtab.jobs.limits import Limits
from trimtab.ledger.claim import Claim

pytestmark = [pytest.mark.gpu, pytest.mark.emulator]

GROWS = python("""
    import sys, torch
    held = []
    for line in sys.stdin:
        try:
            held.append(torch.empty(int(line) << 20, dtype=torch.uint8, device="cuda"))
            print("got", flush=True)
        except torch.OutOfMemoryError:
            print("refused", flush=True)
""")


@pytest.fixture
def container(monkeypatch):
    """NVML lists no process but this one."""
    listed = pynvml.nvmlDeviceGetComputeRunningProcesses
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetComputeRunningProcesses",
        lambda card: [process for process in listed(card) if process.pid == os.getpid()],
    )


def ask(job, mebibytes):
    print(mebibytes, file=job.stdin, flush=True)
    return job.stdout.readline().strip()


def granted(*runs, seconds=0, **limits):
    claim = Claim("job", "x")
    plan = planning.plan(Limits(**limits), "", runs, claim, os.environ)
    adapt = asking.Asking(plan.request, print, makes_do=plan.is_guess)
    grant = claim.wait(plan.request, seconds, print, adapt=adapt)
    claim.release()
    return grant and sum(grant.cards.values()) / MiB


def ran(mebibytes, **fields):
    return Usage(1, 1, 0, 1, mebibytes * MiB, **{"succeeded": True} | fields)


def test_a_learned_size_grows_into_what_is_free_but_not_into_a_neighbour(start, one_card):
    output("run", "--name=grows", "true")
    History().save_run(next(records.readable()).key, ran(10))
    neighbour = start.running("--gpu-memory 20MiB")
    job = start.job("--name grows", GROWS)
    assert [ask(job, 30), ask(job, 20)] == ["got", "refused"]
    eventually(lambda: job_named("grows")["gpus"][0]["reserved_bytes"] == 36 * MiB)
    finish(neighbour)
    eventually(lambda: ask(job, 20) == "got")


def test_a_lease_inside_it_grows_too(one_card):
    output("run", "--name=grows", "true")
    History().save_run(next(records.readable()).key, ran(10))
    program = "import trimtab as tt\nwith tt.reserve('40MiB', wait='20s') as it: print(it.device)"
    assert output("run", "--name=grows", *python(program)) == "cuda:0"


class TestOutsiders:
    @pytest.fixture(autouse=True)
    def little_patience(self, monkeypatch, one_card):
        monkeypatch.setattr(asking, "OUTSIDERS_S", 0.3)

    def test_a_desktop_holds_up_nothing(self):
        emulator.occupy(0, 20 * MiB)
        assert granted() == 44

    def test_an_unknown_need_makes_do_after_a_while(self):
        emulator.occupy(0, 50 * MiB)
        assert (granted(), granted(seconds=30)) == (None, 14)

    def test_a_learned_need_does_so_only_beside_a_desktop(self):
        emulator.occupy(0, 20 * MiB)
        assert (granted(ran(50)), granted(ran(50), seconds=30)) == (None, 44)
        assert granted(seconds=1, gpu_memory=50 * MiB) is None
        emulator.occupy(0, 40 * MiB)
        assert granted(ran(50), seconds=1) is None

    def test_a_job_waits_for_memory_that_is_put_down_to_nobody(self, container):
        emulator.occupy(0, 40 * MiB)
        assert granted(ran(50)) is None

    def test_a_task_does_too(self, container, monkeypatch):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        for card in range(2):
            emulator.occupy(card, 60 * MiB)
        future = tt.task(lambda x: (x + 1).sum(), on="gpu", page=False).submit(torch.zeros(4 << 20))
        with pytest.raises(TimeoutError):
            future.result(0.5)
        emulator.occupy(0, 0)
        assert future.result(30) == 4 << 20


def test_a_card_with_no_memory_figures_has_the_hosts(monkeypatch):
    def unsupported(*arguments):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    monkeypatch.setattr(nvml, "cards", nvml.cards.__wrapped__)
    assert len(nvml.cards()) == 2 and granted(gpu_memory=100 * MiB) == 100


def test_the_cpu_follows_from_the_history_alone(one_card):
    whole, part = (ran(0, succeeded=False, ran_out_at=n * MiB) for n in (64, 40))
    on_cpu = Usage(1, 1, 0, 0, 0, succeeded=True)
    for retries in (None, 2):
        assert granted(on_cpu, whole, fallback="cpu", retries=retries) == 0
    assert granted(*[on_cpu] * 5, whole, fallback="cpu") == 64
    assert granted(part, fallback="cpu", gpu_memory=40 * MiB) == 0
    assert granted(part, fallback="cpu") == 64
    emulator.occupy(0, 24 * MiB)
    assert granted(part, fallback="cpu") is None


class TestScriptsThatPickCards:
    PRINTS = "import torch; print('GPU-' + str(torch.cuda.get_device_properties(0).uuid))"

    @pytest.mark.parametrize("in_shell", [False, True])
    def test_they_get_the_jobs_own(self, start, in_shell):
        start.running("--gpu-memory 8MiB")
        command = python(f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'; {self.PRINTS}")
        if in_shell:
            command = ["env", "CUDA_VISIBLE_DEVICES=0", *python(self.PRINTS)]
        done = trimtab("run", *command)
        assert done.stdout.split() == list(nvml.cards())[1:]
        assert "sets CUDA_VISIBLE_DEVICES to '0', but keeps to the job's GPU 1" in done.stderr

    @pytest.mark.parametrize(
        ("setting", "chosen"),
        [
            ("1", "GPU-b"),
            ("1, 0", "GPU-b,GPU-a"),
            ("5", "GPU-a,GPU-b"),
            ("GPU-b", "GPU-b"),
            ("", ""),
        ],
    )
    def test_numbers_count_among_them(self, setting, chosen):
        assert within(setting, ["GPU-a", "GPU-b"])[1] == chosen

    def test_they_can_read_their_numbers_back(self):
        program = """
            import os, torch
            for setting in ("0", "3"):
                os.environ["CUDA_VISIBLE_DEVICES"] = setting
                print(int(os.environ["CUDA_VISIBLE_DEVICES"]))
            print(torch.cuda.device_count())
        """
        done = trimtab("run", *python(program))
        assert done.stdout.split() == ["0", "0", "1"] and "but keeps" not in done.stderr

    def test_one_that_cannot_be_held_is_named(self, start):
        command = ["env", "CUDA_VISIBLE_DEVICES=1", sys.executable, "-I", *GROWS[1:]]
        job = start.job("", command)
        assert ask(job, 1) == "got"
        assert "uses GPU 1, which it has not reserved" in job.stderr.readline()

    def test_a_failure_for_lack_of_cards_names_the_flag(self):
        command = python("import torch; torch.ones(1, device='cuda:1')")
        assert "it had 1 of the 2 cards; for more, give --gpus N" in trimtab("run", *command).stderr
        assert "--gpus" not in trimtab("run", "--cpus=1", "false").stderr


def test_a_sweep_on_the_card_learns_to_share_it(one_card):
    program = python("import torch; print(int(torch.ones({} << 18, device='cuda').sum()) >> 18)")
    said = output("run", "--each=8,8,8,20", "--", *program)
    assert sorted(said.split()) == ["20", "8", "8", "8"]
