"""The library of `--intercept` itself: its build, its loading, and the functions that it knows."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from launch import output, python, refusal, trimtab

from trimtab.jobs.intercept import LIBRARY_NAME, compiling, library

is_from_source = pytest.mark.skipif(
    Path(library.__file__).with_name(LIBRARY_NAME).exists(), reason="the package has the library"
)


@is_from_source
@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-cc", "'no-such-cc' cannot be run: No such file"), ("false", "'false' failed;")],
)
def test_without_a_compiler_only_the_flag_is_refused(tmp_path, compiler, cause):
    variables = {"CC": compiler, "XDG_CACHE_HOME": str(tmp_path)}
    for flags in ([], ["--detach"], ["--each=1-3"]):
        message = refusal("run", "--intercept", *flags, "echo", "{}", env=variables)
        assert "--intercept needs a C compiler" in message and cause in message
    assert output("run", "echo", "ran", env=variables) == "ran"


@is_from_source
def test_it_is_built_once(tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path / "with space")}
    command = ["run", "--intercept", "grep", "-c", LIBRARY_NAME, "/proc/self/maps"]
    assert int(output(*command, env=variables))
    assert int(output(*command, env=variables | {"CC": "false"}))
    assert [path.name for path in tmp_path.glob("with space/*/*/*")] == [LIBRARY_NAME]


@is_from_source
def test_a_cache_that_cannot_be_used_is_named(tmp_path):
    (tmp_path / "file").touch()
    for folder, words in (("file", "set XDG_CACHE_HOME"), ("a:b", "its path has a colon")):
        variables = {"XDG_CACHE_HOME": str(tmp_path / folder)}
        assert words in refusal("run", "--intercept", "true", env=variables)


def test_it_compiles_with_no_warning(tmp_path):
    strict = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", "-fsyntax-only"]
    subprocess.run(["cc", *compiling.FLAGS, *strict, *compiling.SOURCES.glob("*.c")], check=True)


def test_a_bad_setting_is_refused(tmp_path):
    (tmp_path / "trimtab.toml").write_text('[jobs.true]\nintercept = "yes"\n')
    assert "intercept='yes' must be true or false" in refusal("run", "true", cwd=tmp_path)


def test_a_process_without_the_driver_is_left_alone():
    command = ["sh", "-c", "ls /proc/self/fd; grep -c 'memfd\\|nvidia' /proc/$$/maps; exit 7"]
    plain, audited = trimtab("run", *command), trimtab("run", "--intercept", *command)
    assert audited.stdout == plain.stdout and audited.stdout.endswith("\n0\n")
    assert audited.returncode == 7 and audited.stderr.count("\n") == plain.stderr.count("\n")


@pytest.mark.parametrize("model", ["initial-exec", "global-dynamic"])
def test_a_program_whose_libraries_need_static_tls_starts(build, model, tmp_path):
    """As jemalloc does, or a Fortran module with `threadprivate` arrays."""
    options = ["-DLIBRARY", "-shared", "-fPIC", f"-ftls-model={model}"]
    shared = build("cc", "thread_local.c", *options, name="libstorage.so")
    program = build("cc", "thread_local.c", shared, *["-DDIRECT"] * (model == "global-dynamic"))
    (link := tmp_path / "link").symlink_to(program)
    (script := tmp_path / "script").write_text(f"#!{program} -x\n")
    script.chmod(0o700)
    command = ["sh", "-c", f"{link} '' 'a b' ''; echo; {script} c"]
    for tunables in ("", "glibc.rtld.optional_static_tls=0x400:glibc.malloc.perturb=1"):
        printed = output("run", "--intercept", *command, env={"GLIBC_TUNABLES": tunables})
        assert printed == f"link [] [a b] []\nthread_local [-x] [{script}] [c]"


def test_a_program_that_has_begun_is_never_started_again(build):
    options = ["-DLIBRARY", "-shared", "-fPIC", "-ftls-model=initial-exec"]
    shared = build("cc", "thread_local.c", *options, name="libstorage.so")
    program = python(f"import ctypes; print('begun', flush=True); ctypes.CDLL({shared!r})")
    done = trimtab("run", "--intercept", *program)
    assert done.stdout == "begun\n" and "static TLS" in done.stderr


def test_the_users_own_auditor_stays(tmp_path):
    own = str(shutil.copy(library.path(), tmp_path / "own.so"))
    command = ["printenv", "LD_AUDIT"]
    assert (
        output("run", "--intercept", *command, env={"LD_AUDIT": own}) == f"{own}:{library.path()}"
    )
    assert output("run", *command, env={"LD_AUDIT": own}) == own


@pytest.mark.parametrize("table", ["gnu", "sysv"])
def test_a_later_version_of_a_function_passes_through(build, table):
    options = ["-shared", "-fPIC", f"-Wl,--hash-style={table}"]
    driver = build("cc", "later_driver.c", *options, name="libcuda.so.1")
    program = python(f"""
        from ctypes import *
        import _ctypes
        _ctypes.dlclose(CDLL({shutil.copy(driver, driver + ".first")!r})._handle)
        driver = CDLL({driver!r})

        def home(function):
            address = cast(function, c_void_p).value
            for line in open("/proc/self/maps"):
                start, end = (int(part, 16) for part in line.split()[0].split("-"))
                if start <= address < end:
                    return line.rpartition("/")[2].strip()

        def look_up(name, version):
            function = c_void_p()
            assert driver.cuGetProcAddress(name, byref(function), version, c_uint64(0)) == 0
            return function

        later = look_up(b"cuMemAlloc", 99000)
        print(home(driver.cuMemAlloc_v2), home(look_up(b"cuMemAlloc", 98000)))
        print(home(driver.cuMemAlloc_v9), home(later))
        print(CFUNCTYPE(*[c_int] * 4)(later.value)(1, 2, 3), look_up(b"cuInit", 12000).value)
    """)
    expected = [LIBRARY_NAME, LIBRARY_NAME, "libcuda.so.1", "libcuda.so.1", "123", "None"]
    assert output("run", "--intercept", *program).split() == expected


def test_the_hooks_match_nvidias_header():
    nvcc = shutil.which("nvcc") or pytest.skip("needs the CUDA toolkit")
    command = [nvcc, "-E", "-x", "c", "-include", "cudaTypedefs.h", os.devnull]
    header = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    theirs = dict(re.findall(r"\*\s*PFN_(\w+)\)\s*\((.*?)\);", header))
    if "cuCtxSynchronize_v13000" not in theirs:
        pytest.skip("needs the toolkit of CUDA 13")
    source = (compiling.SOURCES / "driver.h").read_text()
    rows = re.findall(r"X\(\w+, (\w+), (\d+), (\w+), \((.*)\)\)", source)
    assert len(rows) > 30

    def pointers(parameters):
        return ["*" in each for each in parameters.split(",")]

    for name, since, stream, parameters in rows:
        # The header has the first versions of the primary context's functions only for NVIDIA.
        since = "11000" if since == "7000" and re.search("Release|Reset|SetFlags", name) else since
        key = f"{name}_v{since}" + "_ptsz" * (stream == "PER_THREAD")
        assert pointers(theirs[key]) == pointers(parameters), key
