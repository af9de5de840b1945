"""Compiles the core with mypyc, and the library of `--intercept`, where a C compiler is present.

Otherwise the wheel is pure Python.

Usage as a script: hatch_build.py FOLDER, for a copy of the package in it with a compiled core.
"""

import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGE = Path(__file__).parent / "src" / "trimtab"
#: Only tests use it, and it is no faster compiled.
_LEFT_OUT = ("__init__.py", "validate.py")
_SETUP = """
import sys, setuptools, mypyc.build
options = {"group_name": "trimtab.core.all", "opt_level": "1", "debug_level": "0"}
modules = mypyc.build.mypycify(sys.argv[1:], **options)
setuptools.setup(ext_modules=modules, packages=[], script_args=["build_ext", "--build-lib=built"])
"""


def compile_core(folder: Path) -> dict[Path, str]:
    """Returns each extension that it has made in `folder`, with its place in a wheel."""
    # By itself, so that mypy needs none of the libraries that the rest imports.
    core = shutil.copytree(PACKAGE / "core", folder / "trimtab" / "core")
    (core.parent / "__init__.py").touch()
    sources = [
        f"trimtab/core/{p.name}" for p in sorted(core.glob("*.py")) if p.name not in _LEFT_OUT
    ]
    command = [sys.executable, "-c", _SETUP, *sources]
    subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
    built = folder / "built"
    return {p: p.relative_to(built).as_posix() for p in built.rglob("*") if p.is_file()}


def compile_interceptor(folder: Path) -> dict[Path, str]:
    """The same for the library of `--intercept`. Raises ValueError, with the cause."""
    source = PACKAGE / "jobs" / "intercept"
    name = runpy.run_path(str(source / "__init__.py"))["LIBRARY_NAME"]
    runpy.run_path(str(source / "compiling.py"))["compile_to"](folder / name)
    return {folder / name: f"trimtab/jobs/intercept/{name}"}


def get_build_hook() -> type:
    from hatchling.builders.hooks.plugin.interface import BuildHookInterface

    class Compile(BuildHookInterface):
        def initialize(self, version: str, build_data: dict) -> None:
            self._folder = tempfile.TemporaryDirectory()
            if version == "editable":
                return  # Extensions would hide later edits.
            folder, built = Path(self._folder.name), {}
            try:
                built |= compile_core(folder)
            except subprocess.CalledProcessError as error:
                self.app.display_warning(f"The core is not compiled:\n{error.stderr[-2000:]}")
            try:
                built |= compile_interceptor(folder) if sys.platform == "linux" else {}
            except ValueError as error:
                self.app.display_warning(f"The library of --intercept is not compiled: {error}")
            if built:
                build_data["force_include"] |= {str(path): place for path, place in built.items()}
                build_data.update(pure_python=False, infer_tag=True)

        def finalize(self, *_: object) -> None:
            self._folder.cleanup()

    return Compile


if __name__ == "__main__":
    target = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        try:
            made = compile_core(Path(scratch))
        except subprocess.CalledProcessError as failure:
            sys.exit(failure.stdout + failure.stderr)
        shutil.rmtree(target / "trimtab", ignore_errors=True)
        shutil.copytree(PACKAGE, target / "trimtab")
        for extension, place in made.items():
            shutil.copy(extension, target / place)
