#!/usr/bin/env bash
# Windows' own Python under Wine, with this checkout installed in it. See docs/windows.md.
#
#   wine.sh install [torch]     needs `wine` and `micromamba`
#   wine.sh python ARGUMENTS    runs that Python, and then stops whatever it has left running
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
here=${WINE_FOLDER:-$root/.venv-wine}
packages=$here/python/Lib/site-packages
windows_here="Z:${here//\//\\}\\python"

export WINEPREFIX=$here/prefix WINEDEBUG=${WINEDEBUG:--all}
export WINEPATH="$windows_here;$windows_here\\Library\\bin;$windows_here\\Scripts"
# No .NET, browser or menus. No debugger, which would hold on to a program that has crashed.
# Microsoft's C runtime, which comes with Python: NumPy needs functions that Wine's lacks.
export WINEDLLOVERRIDES='mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b'
# Intel's OpenMP, in PyTorch, aborts as it asks Wine about the cores.
export KMP_AFFINITY=disabled
# Each call to the system is slow under Wine, and compiling a module anew takes many.
unset PYTHONDONTWRITEBYTECODE
unset DISPLAY PYTHONPATH TRIMTAB_HOME TRIMTAB_LEDGER

# Python cannot start with a Linux file as its output. The pipe closes as Wine's services stop.
python() {
    (trap stop EXIT; wine python "$@") </dev/null 2>&1 | cat
}

stop() {
    wineserver -k || true  # Only that of WINEPREFIX.
    wineserver -w
}

# pip judges a dependency's markers by the host, so what Windows alone needs is named by callers.
add() {
    "$here/host/bin/pip" install -q --target "$packages" --upgrade --no-warn-conflicts \
        --platform win_amd64 --python-version 3.11 --only-binary :all: "$@"
}

install() {
    rm -rf "$here/python" "$here/prefix"
    "${PYTHON:-python3}" -m venv "$here/host"
    # In Python 3.12 and later, the `platform` module calls WMI, which aborts in Wine 8.
    micromamba create -q -y -r "$here/mamba" -p "$here/python" --platform win-64 \
        --override-channels -c conda-forge python=3.11 >/dev/null
    # Packages for any system have been put where Linux has them, and to Wine `lib` is `Lib`.
    rm -rf "$here/python/lib"
    "$here/host/bin/python" -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
        <"$root/pyproject.toml" >"$here/requirements.txt"
    add -r "$here/requirements.txt" pip hatchling editables pytest pytest-timeout colorama pyreadline3
    wine wineboot --init </dev/null >/dev/null 2>&1
    wine winecfg -v win10 </dev/null >/dev/null 2>&1
    python -m pip --isolated install -q --no-index --no-deps --no-build-isolation -e "Z:$root"
}

install_torch() {
    add --no-deps torch==2.13.0
    add typing-extensions sympy networkx jinja2 fsspec setuptools tqdm cloudpickle requests
    add --no-deps torchdata
}

for program in wine wineserver micromamba; do
    command -v $program >/dev/null || { echo "$0 needs $program: see docs/windows.md" >&2; exit 2; }
done
mkdir -p "$here"
trap stop EXIT
case "$*" in
    install) install ;;
    'install torch') install_torch ;;
    python\ *) "$@" ;;
    *) echo "usage: $0 install [torch] | python ARGUMENTS" >&2; exit 2 ;;
esac
