"""The product as a user gets it, with none of the packages that developing it brings."""

import json
import sys
import zipfile

import pytest
from support import ROOT

pytestmark = pytest.mark.timeout(600)  # A first run downloads the dependencies.

PROGRAM = """
import numpy as np
import trimtab as tt

@tt.task(split="rows")
def norms(rows):
    return np.linalg.norm(rows, axis=1)

@tt.task(updates="total")
def add(total, part):
    total += part.sum()

total = tt.data(np.zeros(()))
for part in norms.map([np.ones((50, 4))] * 3):
    add.submit(total, part)
print(total.get(), tt.__file__)
"""
WHERE = "from trimtab.core import scheduler; print(scheduler.__file__)"
OF_THE_CORE = [
    # Not the campaign, which subclasses the core's classes.
    *(f"tests/core/test_{name}.py" for name in ("costs", "critical_path", "paging", "reuse")),
    "tests/test_random_programs.py",
    *(f"tests/gpu/test_{name}.py" for name in ("memory", "inline", "paged_tasks", "side_by_side")),
]
WORKLOAD = {
    "data_bytes": {"a": 4e6},
    "seconds": {"scale": {"cpu": 0.04, "cuda": 0.002}},
    "tasks": [{"kind": "scale", "updates": ["a"]}] * 4,
}


def test_the_wheel_has_every_file_of_the_package(wheel):
    source = ROOT / "src"
    files = (p for p in source.glob("trimtab/**/*") if p.is_file() and p.suffix != ".pyc")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    extensions = {name for name in packed if name.endswith(".so")}
    assert packed - extensions == {path.relative_to(source).as_posix() for path in files}
    assert not wheel.name.endswith("-any.whl")


@pytest.mark.parametrize(("way", "suffix"), [("from_wheel", ".so"), ("from_git", ".py")])
def test_the_core_is_compiled_if_there_was_a_compiler(way, suffix, request):
    assert request.getfixturevalue(way).python(WHERE).stdout.strip().endswith(suffix)


def test_the_library_of_intercept_comes_with_the_wheel_or_is_built_later(from_wheel, from_git):
    def auditor(installed, status=0, **variables):
        variables["XDG_CACHE_HOME"] = str(installed.folder / "cache")
        command = ["run", "--intercept", "grep", "-m1", "intercept.so", "/proc/self/maps"]
        return installed.trimtab(*command, status=status, **variables)

    assert "/site-packages/trimtab/" in auditor(from_wheel, CC="false").stdout
    assert "--intercept needs a C compiler" in auditor(from_git, status=2, CC="false").stderr
    assert "/cache/trimtab/" in auditor(from_git).stdout


def test_the_compiled_core_passes_the_tests_that_drive_it_most(on_wheel):
    """Unlike Python, it checks each value's type against its annotation."""
    assert on_wheel(sys.executable, "-c", WHERE).stdout.strip().endswith(".so")
    emulated = [sys.executable, "-m", "trimtab_emulator", "--gpus=2", "--memory=64MiB", "--"]
    on_wheel(*emulated, sys.executable, "-m", "pytest", "-qx", "-m", "not quiet", *OF_THE_CORE)


@pytest.mark.parametrize("way", ["from_wheel", "from_git"])
def test_the_main_job_with_no_extras(way, request):
    installed = request.getfixturevalue(way)
    trimtab, python = installed.trimtab, installed.bin / "python"
    ran = trimtab("run", "--cpus=1", "--name=first", "--trace=run.trace", python, "-c", PROGRAM)
    total, origin = ran.stdout.split(maxsplit=1)
    assert total == "300.0" and origin.startswith(str(installed.folder))
    assert "Its 6 tasks took" in trimtab("explain", "run.trace").stdout

    assert "second" in trimtab("run", "--name=second", installed.bin / "trimtab", "status").stdout

    (installed.folder / "work.json").write_text(json.dumps(WORKLOAD))
    simulated = trimtab("simulate", "work.json", "--machine=laptop", "--json")
    assert 4 * 0.002 <= json.loads(simulated.stdout)["makespan_s"] < 0.04

    assert 'pip install ".[torch]"' in " ".join(trimtab("doctor").stdout.split())


def test_a_missing_extra_is_named(from_wheel):
    def fails(source):
        return from_wheel.python(f"import trimtab as tt; {source}", status=1)

    for extra, done in [
        ("torch", fails("tt.task(abs, on='gpu')(1)")),
        ("dask", fails("tt.dask.get")),
        ("dask", fails("tt.Cluster(None)")),
        ("report", from_wheel.trimtab("explain", "run.trace", "--html", "run.html", status=2)),
    ]:
        assert done.stderr.endswith(f'in a clone of trimtab, run: pip install ".[{extra}]"\n')


def test_the_dask_extra_is_enough(with_extras):
    source = """if True:
        import dask.array, distributed, numpy as np, trimtab as tt
        print(dask.array.ones(100, chunks=10).sum().compute(scheduler=tt.dask.get))
        options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with distributed.Client(n_workers=1, host="127.0.0.1", scheduler_kwargs=options) as client:
            with tt.Cluster(client):
                print(tt.task(np.sum, split="a", combine="sum")(np.ones(7)))
    """
    assert with_extras.python(source).stdout.split() == ["100.0", "7.0"]


def test_the_report_extra_is_enough(with_extras):
    with_extras.trimtab("run", "--trace=run.trace", with_extras.bin / "python", "-c", PROGRAM)
    with_extras.trimtab("explain", "run.trace", "--html", "run.html")
    page = (with_extras.folder / "run.html").read_text()
    assert "plotly.js" in page
    assert (ROOT / "src/trimtab/diagnosis/page/main.js").read_text() in page
