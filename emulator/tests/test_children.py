"""How the devices reach other Python processes."""

import multiprocessing
import os
import subprocess
import sys
import time
import venv
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
import trimtab_emulator as emulator

IS_HOOKED = "import sys; print('_TorchFinder' in repr(sys.meta_path))"


def sum_on_device():
    return torch.ones(3, device="cuda").sum().item()


def test_the_api_works_without_torch(python):
    code = """
        import sys, trimtab_emulator as emulator
        emulator.occupy(1, "1MiB")
        print(*emulator.stats(1), len(emulator.violations()), "torch" in sys.modules)
    """
    counters = "kernels h2d_bytes d2h_bytes peak_bytes ooms spin_waits allocations copies"
    assert python(code) == f"{counters} {len(emulator.violations())} False"
    assert torch.cuda.mem_get_info(1)[0] == 63 << 20


@pytest.mark.parametrize(
    ("machine", "message"), [("", "no emulator is"), (os.devnull, "has ended")]
)
def test_the_api_says_when_there_is_no_machine(python, machine, message):
    code = """
        import trimtab_emulator as emulator
        try:
            emulator.violations()
        except emulator.EmulatorError as error:
            print(error)
    """
    assert message in python(code, TRIMTAB_EMULATOR=machine)


def test_a_spawned_child_has_devices():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(sum_on_device).result() == 3


def test_a_child_forked_after_cuda_started_has_none():
    held = torch.ones(1, device="cuda")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        error = pool.submit(sum_on_device).exception()
    assert "Cannot re-initialize CUDA in forked subprocess" in str(error)
    assert held.item() == 1


def test_a_data_loader_with_workers_pins_its_batches():
    loader = torch.utils.data.DataLoader(range(6), batch_size=3, num_workers=1, pin_memory=True)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    assert [batch.cuda(non_blocking=True).sum().item() for batch in batches] == [3, 12]


def test_an_existing_sitecustomize_still_runs_and_may_import_torch(python, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import torch.nn\nGPUS = torch.cuda.device_count()")
    path = os.environ["PYTHONPATH"] + os.pathsep + str(tmp_path)
    assert python("import sitecustomize; print(sitecustomize.GPUS)", PYTHONPATH=path) == "2"


def test_a_child_that_ignores_pythonpath_is_reached(python):
    assert python(IS_HOOKED, "-I") == "True"


def test_a_python_without_the_package_is_reached(tmp_path):
    venv.create(tmp_path, symlinks=True)
    command = [tmp_path / "bin" / "python", "-c", IS_HOOKED]
    assert subprocess.check_output(command, text=True) == "True\n"


def test_another_torch_is_left_alone_with_a_warning(python, tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").write_text("__version__ = '2.6.0'\nimport torch._C")
    (tmp_path / "torch" / "_C.py").touch()
    (tmp_path / "torch" / "version.py").write_text("cuda = None")
    code = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            import torch
        print(caught[0].message)
    """
    assert python(code, PYTHONPATH=str(tmp_path)).endswith("torch 2.13.0 or 2.14.1, not 2.6.0")


def test_processes_killed_in_the_middle_of_a_call_block_nobody():
    code = """if True:
        import pynvml
        pynvml.nvmlInit()
        card = pynvml.nvmlDeviceGetHandleByIndex(0)
        print(flush=True)
        while True:
            pynvml.nvmlDeviceGetMemoryInfo(card)  # mostly spent holding the machine's lock
    """
    for _ in range(10):
        with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            time.sleep(0.01)
            child.kill()
        assert torch.cuda.mem_get_info(0)[0] == 64 << 20
