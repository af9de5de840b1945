"""Unmodified programs that do not fit, as jobs on an emulated card of 64 MiB."""

import json
import os
import re
import signal
import sys
import textwrap
import venv
from pathlib import Path

import pytest
import torch
import trimtab_emulator as emulator
from launch import TRIMTAB, finish, job_named, output, python, refusal, status, trimtab
from support import MiB, emulate, eventually, run

from trimtab.history import History, Usage
from trimtab.jobs import paging_reports, planning, records, reporter
from trimtab.jobs.limits import Limits
from trimtab.ledger.claim import Claim

pytestmark = [pytest.mark.gpu, pytest.mark.emulator, pytest.mark.usefixtures("one_card")]

WORK = """
import sys, torch

def work(mebibytes):
    parts = [torch.full((1 << 18,), i, device="cuda") for i in range(mebibytes // 2)]
    for _ in range(2):
        for before, part in zip(parts, parts[1:]):
            part.mul_(3).add_(before)
    print(sum(int(part[0] + part[-1]) for part in parts), flush=True)
"""
TRAINING = """
    import hashlib, torch
    torch.manual_seed(0)
    layers = [torch.nn.Linear(512, 512) for _ in range(10)]
    model = torch.nn.Sequential(*layers, torch.nn.Dropout(0.1)).cuda()
    optimiser = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        model(torch.randn(8, 512, device="cuda")).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    print(hashlib.sha256(weights).hexdigest())
"""
IS_PAGED = ["sh", "-c", 'echo "[$TRIMTAB_PAGE]"']


def works(then):
    return python(WORK + textwrap.dedent(then))


def answer(mebibytes):
    parts = list(range(mebibytes // 2))
    for _ in range(2):
        for i in range(1, len(parts)):
            parts[i] = 3 * parts[i] + parts[i - 1]
    return f"{2 * sum(parts)}\n"


def last_paging():
    return status()["ended"][0]["paging"]


def test_training_gives_the_same_weights_and_says_what_would_end_paging(tmp_path):
    machine, trace = [*emulate("128MiB")[:-1], "--context-memory=16MiB", "--"], tmp_path / "t"
    job = [*machine, TRIMTAB, "run", "--page"]
    plain = run([*machine, *python(TRAINING)]).stdout
    paged = run([*job, "--gpu-memory=40MiB", f"--trace={trace}", *python(TRAINING)])
    assert paged.stdout == plain

    paging = last_paging()
    assert min(paging["uploaded_bytes"], paging["downloaded_bytes"], paging["out_bytes"]) > 16 * MiB
    [told] = re.findall(r"paged .* out and .* in, which lost .* would end it", paged.stderr)
    assert told in output("status")
    assert told in " ".join(output("explain", trace).split())
    explained = json.loads(output("explain", trace, "--json"))["traces"][0]["paging"]
    assert explained == paging | {"lost_s": pytest.approx(paging["lost_s"], abs=1e-4)}

    assert 56 * MiB < paging["needed_bytes"] < 100 * MiB  # 40 MiB of tensors, and the context.
    roomy = run([*job, f"--gpu-memory={paging['needed_bytes']}", *python(TRAINING)])
    assert roomy.stdout == plain and last_paging() is None


def test_a_job_that_ran_out_of_the_card_is_paged_on_its_retry_and_its_next_run():
    first = trimtab("run", "--retries=3", *works("work(80)"))
    assert (first.returncode, first.stdout) == (0, answer(80))
    assert "ran out of its 64 MiB of GPU memory; it is paged next time" in first.stderr
    assert first.stderr.count("trying again") == 1
    second = trimtab("run", *works("work(80)"))
    assert (second.returncode, second.stdout) == (0, answer(80))
    assert "it is paged, since it has needed" in second.stderr
    refused = trimtab("run", "--no-page", "--retries=1", *works("work(80)"))
    assert refused.returncode == 1
    assert refused.stderr.endswith("it ran out of its 64 MiB of GPU memory\n")


def test_a_job_that_ran_out_of_what_it_asked_for_is_paged_next_time():
    job = ["run", "--gpu-memory=24MiB", *works("work(40)")]
    assert "paged next time, unless you raise --gpu-memory" in trimtab(*job).stderr
    assert output(*job) + "\n" == answer(40)


def test_no_paging_is_promised_after_a_task_that_it_could_not_help():
    source = """
        import torch, trimtab as tt
        tt.task(lambda x: torch.ones(25 << 20, device=x.device).sum(), on="gpu")(torch.ones(1))
    """
    told = trimtab("run", *python(source)).stderr
    assert "Paging does not help" in told and "paged next time" not in told


def test_another_librarys_lack_of_memory_is_promised_no_paging():
    program = works("work(4); raise RuntimeError('cudaErrorMemoryAllocation')")
    done = trimtab("run", "--retries=1", *program)
    assert done.stderr.endswith("it ran out of its 64 MiB of GPU memory\n")
    assert done.stdout == answer(4)


def test_children_and_ranks_are_paged(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (program := tmp_path / "program.py").write_text(
        WORK
        + textwrap.dedent("""
            import multiprocessing, os
            rank = int(os.environ["LOCAL_RANK"])

            def on_own_card():
                torch.cuda.set_device(rank)
                work(40)

            if __name__ == "__main__":
                context = multiprocessing.get_context(["spawn", "fork"][rank])
                (child := context.Process(target=on_own_card)).start()
                child.join()
                sys.exit(child.exitcode)
        """)
    )
    ranks = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    done = trimtab("run", "--page", "--gpus=2", "--gpu-memory=24MiB", "--", *ranks, program)
    assert (done.returncode, done.stdout.split()) == (0, answer(40).split() * 2), done.stderr
    [record] = records.readable()
    assert len(list(record.folder.glob(f"{reporter.REPORT_PREFIX}*"))) == 2
    assert 40 * MiB <= record.paging.needed_bytes < 64 * MiB


def test_memory_bounds_the_whole_job():
    """The parent's ballast leaves its child's pager too little."""
    program = f"""
        import subprocess, sys
        ballast = b"x" * (300 << 20)
        sys.exit(subprocess.call({works("work(400)")!r}))
    """
    done = trimtab("run", "--page", "--memory=640MiB", *python(program))
    assert done.returncode == 1 and "CUDA out of memory, and no more can be paged" in done.stderr
    assert "would end it" not in done.stderr
    summary = done.stderr.splitlines()[-1]
    assert "no more could be paged" in summary and "the job's --memory of 640 MiB" in summary
    [record] = records.readable()
    assert 400 * MiB < History().load_runs(record.key, 1)[0].memory < 650 * MiB


def test_a_python_with_neither_trimtab_nor_psutil_is_paged(tmp_path):
    venv.create(other := tmp_path / "other", symlinks=True)
    [packages] = other.glob("lib/*/site-packages")
    for name in ("torch", "torchgen", "functorch", "typing_extensions.py", "sympy", "mpmath"):
        (packages / name).symlink_to(Path(torch.__file__).parents[1] / name)
    lacks = "import importlib.util as u; assert not any(map(u.find_spec, ['trimtab', 'psutil']))"
    program = works(f"{lacks}; work(40); assert not u.find_spec('msgspec')")
    done = trimtab("run", "--page", "--gpu-memory=24MiB", other / "bin/python", *program[1:])
    assert (done.returncode, done.stdout) == (0, answer(40)), done.stderr
    assert "would end it" in done.stderr


def test_an_old_torch_is_named_once_and_runs_unpaged():
    program = works("torch.__version__ = '2.10.0'; work(4); work(40)")
    done = trimtab("run", "--page", "--gpu-memory=24MiB", "--retries=1", *program)
    assert (done.returncode, done.stdout) == (0, 2 * answer(4) + answer(40))
    assert done.stderr.count("running unpaged: paging needs torch 2.11 or later") == 1


def test_a_program_out_of_the_hooks_reach_is_told_of():
    program = works("work(4); import time; time.sleep(0.6); work(80)")
    done = trimtab("run", "--page", sys.executable, "-I", *program[1:])
    assert done.returncode == 1 and "nothing was paged" in done.stderr


def test_the_pager_watches_cudnn_though_it_starts_under_pytorchs_lock():
    program = """
        import faulthandler
        faulthandler.dump_traceback_later(20, exit=True)
        torch.backends.cudnn.is_available = lambda: True
        torch._C._cuda_attach_out_of_memory_observer = lambda _: print("called")
        work(4)
    """
    assert output("run", "--page", *works(program)) + "\n" == "called\n" + answer(4)


def test_status_shows_a_program_that_pages_by_itself(start):
    program = """
        import select, trimtab as tt
        with tt.paging(gpu_memory="24MiB"):
            while not select.select([0], [], [], 0.1)[0]:
                work(40)
            print(int(torch.ones(1).cuda().expand(32 << 20).contiguous().sum() > 0))
    """
    job = start.running("--name own", works(program))
    assert job.first_line + "\n" == answer(40)
    eventually(lambda: job_named("own")["paging"], 30)
    assert "would end it" in output("status")
    assert "on the CPU" in finish(job).splitlines()[-1]
    assert last_paging()["cpu_operators"]
    assert output("run", "--name=own", *IS_PAGED) == "[]"


def test_failures_that_the_pager_overcame_are_not_taken_for_the_jobs():
    done = trimtab("run", "--page", "--gpu-memory=24m", "--retries=1", *works("work(40); exit(1)"))
    assert (done.returncode, done.stdout) == (1, answer(40))
    assert "ran out" not in done.stderr


def test_the_setting_and_the_flags(tmp_path):
    (settings := tmp_path / "trimtab.toml").write_text("[jobs.sh]\npage = true")
    assert output("run", *IS_PAGED, cwd=tmp_path) == "[1]"
    assert output("run", "--no-page", *IS_PAGED, cwd=tmp_path) == "[]"
    assert output("run", "--gpus=0", *IS_PAGED, cwd=tmp_path) == "[]"
    assert output("run", "--page", TRIMTAB, "run", *IS_PAGED) == "[1]"
    assert output("run", "--page", TRIMTAB, "run", "--no-page", *IS_PAGED) == "[]"
    settings.write_text('[jobs.sh]\npage = "no"')
    assert "true or false" in refusal("run", *IS_PAGED, cwd=tmp_path)


def test_resume_keeps_paging(start):
    job = start.running("--page", ["sh", "-c", 'echo "[$TRIMTAB_PAGE]"; cat'])
    job.send_signal(signal.SIGHUP)
    job.wait()
    log = Path(json.loads(output("resume", "--json"))["resumed"][0]["log"])
    eventually(lambda: "[1]" in log.read_text())


def test_a_paged_job_starts_whatever_it_asks_for_and_outsiders_hold():
    emulator.occupy(0, 40 * MiB)
    for size in ([], ["--gpu-memory=1GiB"]):
        done = trimtab("run", "--page", "--wait=0", *size, "true")
        assert done.returncode == 0 and "(24 MiB reserved)" in done.stderr
    assert "--gpu-memory is lowered to 64 MiB" in done.stderr


def test_reports_of_processes_that_overlap_share_their_loss_and_add_their_needs(tmp_path):
    for pid, (began, written, context) in enumerate([(0, 5, 10), (4, 6, None), (7, 9, 10)]):
        report = {"began": began, "written": written, "context": context, "needed": 100}
        report |= {"uploaded": 1, "downloaded": 2, "seconds_lost": 1 + pid, "peak_out": 30}
        (tmp_path / f"{reporter.REPORT_PREFIX}{pid}").write_text(
            json.dumps(report | {"on_cpu": []})
        )
    (tmp_path / f"{reporter.REPORT_PREFIX}9").write_text('{"began":')
    os.mkfifo(tmp_path / f"{reporter.REPORT_PREFIX}10")
    total = paging_reports.total(tmp_path, 1, 20)
    assert (total.uploaded_bytes, total.downloaded_bytes, total.out_bytes) == (3, 6, 60)
    assert (total.lost_s, total.needed_bytes) == (5, 230)
    assert paging_reports.total(tmp_path, 2, 20).needed_bytes == 120


class TestLearning:
    def start(self, *runs, **limits):
        """What a job gets in MiB, and whether it is paged."""
        plan = planning.plan(Limits(**limits), "", runs, Claim("job", "x"), os.environ)
        return self.granted(plan)

    def retry(self, failed, **limits):
        plan = planning.plan(Limits(**limits), "", [], Claim("job", "x"), os.environ)
        plan = planning.after_running_out(plan, failed, Limits(**limits), 3)
        return plan and self.granted(plan)

    def granted(self, plan):
        grant = (claim := Claim("job", "x")).wait(plan.request, 0, print)
        claim.release()
        return grant and (sum(grant.cards.values()) // MiB, plan.pages(grant))

    def ran(self, mebibytes, needed=0):
        return Usage(1, 1, 0, 1, mebibytes * MiB, True, needed_gpu_memory=needed * MiB)

    def ran_out(self, mebibytes, pageable=True):
        return Usage(1, 1, 0, 1, 0, False, ran_out_at=mebibytes * MiB, pageable=pageable)

    def test_more_memory_comes_before_paging(self):
        assert self.start(self.ran_out(20)) == self.retry(self.ran_out(20)) == (40, False)
        assert self.start(self.ran_out(60)) == self.retry(self.ran_out(60)) == (64, False)
        assert self.start(self.ran_out(64)) == self.retry(self.ran_out(64)) == (64, True)
        assert self.start(self.ran_out(20), gpu_memory=20 * MiB, retries=1) == (20, False)
        assert self.start(self.ran_out(20), gpu_memory=21 * MiB) == (21, False)

    def test_what_outsiders_leave_is_all_that_it_can_have(self):
        emulator.occupy(0, 10 * MiB)
        assert self.start(self.ran_out(54)) == self.retry(self.ran_out(54)) == (54, True)
        assert self.start(self.ran(64, needed=200)) == (54, True)
        emulator.occupy(0, 56 * MiB)
        assert self.start(self.ran(64, needed=200)) is None

    def test_the_cpu_keeps_its_place(self):
        assert self.retry(self.ran_out(64), fallback="cpu") == (0, False)
        assert self.retry(self.ran_out(64), fallback="cpu", page=True) == (0, False)
        assert self.start(self.ran_out(64), fallback="cpu") == (0, False)
        assert self.start(self.ran_out(20), fallback="cpu") == (40, False)

    def test_paging_is_not_tried_twice_or_where_it_cannot_help(self):
        assert self.retry(self.ran_out(64), page=True) is None
        assert self.retry(self.ran_out(20), page=True) == (40, True)
        assert self.retry(self.ran_out(64, pageable=False)) is None
        assert self.start(self.ran_out(64, pageable=False)) == (64, False)

    def test_paging_ends_with_enough_memory_or_five_runs_that_fit(self):
        assert self.start(self.ran(20, needed=40)) == (48, False)
        assert self.start(self.ran(20, needed=40), gpu_memory=20 * MiB) == (20, True)
        assert self.start(*[self.ran(10)] * 4, self.ran(64, needed=200)) == (64, True)
        assert self.start(*[self.ran(10)] * 5, self.ran(64, needed=200)) == (12, False)
        assert self.start(self.ran(10), self.ran_out(64)) == (12, False)
