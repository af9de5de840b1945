#!/usr/bin/env bash
# Installs what these tests lack. Usage: install.sh PYTHON FOLDER, where FOLDER gets cuda-bindings.
set -euo pipefail

if ! command -v gfortran >/dev/null || [[ $(/sbin/ldconfig -p) != *libgomp-plugin-nvptx* ]]; then
    if ! command -v apt-get >/dev/null; then
        echo "Install gfortran and libgomp's plugin for NVIDIA's cards, and run this again." >&2
        exit 1
    fi
    apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    ((EUID == 0)) || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install -y --no-install-recommends gfortran libgomp-plugin-nvptx1 >/dev/null
fi

# Not into the environment, where PyTorch would import them in every other test.
if [[ ! -d $2/cuda/bindings ]]; then
    "$1" -m pip install -q --no-deps --upgrade --target "$2" 'cuda-bindings>=13,<14' cuda-pathfinder
fi
