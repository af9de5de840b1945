# Each target installs what it needs into a virtual environment in this folder.

PYTHON ?= python3
BIN := .venv/bin
CUDA_BIN := .venv-cuda/bin

# The emulator needs a CPU-only build. Where pip's usual sources lack it, PyTorch's index has it.
CPU_TORCH := torch==2.13.0+cpu
CPU_TORCH_INDEX := https://download.pytorch.org/whl/cpu

# `make demo TEXT=file` embeds a file's paragraphs. The shell gets the name as data, not as code.
override DEMO_TEXT := $(value TEXT)
unexport TEXT
export DEMO_TEXT
DEMO := examples/embed.py $${DEMO_TEXT:+-- "$$DEMO_TEXT"}
# Given the folder of a Python and a `trimtab run` on a small card, it runs one script twice.
DEMO_PAGING = echo 'GPT-2 on a card that is too small for it:'; \
	$(2) --no-page -- $(1)/python examples/generate.py 2>&1 | grep -o '^torch.OutOfMemoryError.\{50\}'; \
	echo 'The same script, with --page:'; \
	$(2) --page -- $(1)/python examples/generate.py && echo

EMULATED := $(BIN)/trimtab-emulate --gpus 2 --memory 64MiB --
# These folders' tests mostly wait for other processes, so they run beside the rest.
PROCESS_TESTS := tests/sharing tests/resuming tests/resumable tests/cluster tests/ranks \
	tests/languages/test_library.py tests/languages/test_python.py
# Tests marked `quiet` judge time or CPU use, so they run alone, after everything else.
NOT_QUIET := -m 'not quiet'

# For real cards: the given Python, the source where it lies, and what `make gpu-packages` brought.
ON_GPU = PYTHONPATH="$(CURDIR)/src:$(CURDIR)/.gpu-packages$${PYTHONPATH:+:$$PYTHONPATH}" \
	PYTHONUNBUFFERED=1 $(PYTHON)
GPU_TESTS ?= tests/reference tests/gpu tests/test_random_programs.py tests/resumable/test_devices.py \
	tests/python/test_functions.py tests/paging tests/answers tests/graphs \
	tests/languages/test_real_cards.py
# No test starts after this many seconds.
GPU_SECONDS ?= 380
CARD_PROFILE ?= card.json
# An emulated stand-in for real hardware, which the tests reach only as they would a real card.
CARDS ?= 1
REHEARSED := $(BIN)/trimtab-emulate --realistic --gpus $(CARDS) --memory 16013MiB \
	--context-memory 600MiB --

# Windows' Python under Wine, and the tests outside tests/windows that run there.
WINE := PYTHON=$(PYTHON) tests/windows/wine.sh
WINE_PYTEST := $(WINE) python -m pytest -q -p no:cacheprovider --timeout 400
PORTABLE_TESTS := tests/core tests/cpu tests/formats tests/simulator \
	$(addprefix tests/inputs/test_,any_file.py ledger_entries.py) \
	$(addprefix tests/python/test_,futures.py pickling.py) \
	$(addprefix tests/resumable/test_,files.py loop.py state.py)

.PHONY: soak test-gpu bench-gpu gpu-packages rehearse-gpu test-languages test-languages-short
.PHONY: test-windows test-windows-short test-slurm test-slurm-short slurm-packages
.PHONY: test test-emulator test-library test-processes test-quiet test-install test-dask lint demo demo-emulated demo-real bench setup

test: setup
	@$(MAKE) --no-print-directory --jobs 2 --output-sync lint test-emulator test-install
	@$(MAKE) --no-print-directory --jobs 2 --output-sync --keep-going test-library test-processes
	@$(MAKE) --no-print-directory test-quiet

test-emulator: setup
	$(BIN)/pytest -q $(NOT_QUIET) emulator/tests

test-library: setup
	$(EMULATED) $(BIN)/pytest -q $(NOT_QUIET) $(addprefix --ignore ,$(PROCESS_TESTS) tests/installed tests/languages)

test-processes: setup
	$(EMULATED) $(BIN)/pytest -q $(NOT_QUIET) $(PROCESS_TESTS)

test-quiet: setup
	$(BIN)/pytest -q -m quiet emulator/tests
	$(EMULATED) $(BIN)/pytest -q -m quiet

# Installs into clean environments, for which pip needs its index.
test-install: setup
	$(BIN)/pytest -q tests/installed

# The tests that Dask ships, with trimtab as their scheduler.
test-dask: setup
	$(BIN)/python tests/dask_suite/run.py
	$(BIN)/trimtab-emulate -- $(BIN)/python tests/dask_suite/run.py --card array/tests

# On a Slurm cluster of one node, which needs root. See docs/guides/slurm.md.
test-slurm test-slurm-short: setup slurm-packages
	tests/slurm/node.sh $(EMULATED) $(BIN)/pytest -q tests/slurm/test_node.py \
		$(if $(filter test-slurm,$@),tests/slurm/test_node_at_length.py)

slurm-packages:
	tests/slurm/install.sh

# `--intercept` on C, Fortran and NVIDIA's bindings. CI runs the short part, after `make test`.
test-languages-short: LEFT_OUT := $(NOT_QUIET) -k 'test_c.py or test_clients.py'
test-languages test-languages-short: setup
	tests/languages/install.sh $(BIN)/python build/languages
	TRIMTAB_TEST_LANGUAGES=1 PYTHONPATH="$(CURDIR)/build/languages$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(EMULATED) $(BIN)/pytest -q $(LEFT_OUT) tests/languages

test-windows-short: .venv-wine/ready
	$(WINE_PYTEST) --confcutdir tests/windows tests/windows -m short

test-windows: .venv-wine/ready-with-torch
	$(WINE_PYTEST) --confcutdir tests/windows tests/windows
	$(WINE_PYTEST) $(NOT_QUIET) $(PORTABLE_TESTS)

.venv-wine/ready: pyproject.toml tests/windows/wine.sh
	$(WINE) install
	touch $@

.venv-wine/ready-with-torch: .venv-wine/ready
	$(WINE) install torch
	touch $@

test-gpu:
	@$(ON_GPU) tests/gpu_machine.py check
	TRIMTAB_TEST_CARDS=real PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(ON_GPU) -m pytest -p pytest_timeout \
		-q -rfEs --tb=short --timeout 90 --session-timeout $(GPU_SECONDS) -m gpu $(GPU_TESTS)

bench-gpu:
	@$(ON_GPU) tests/gpu_machine.py check
	@$(ON_GPU) benchmarks/hardware.py
	@$(ON_GPU) benchmarks/card_profile.py '$(CARD_PROFILE)'
	@$(ON_GPU) benchmarks/pace.py
	@$(ON_GPU) benchmarks/waiting.py
	@$(ON_GPU) benchmarks/resident_calls.py
	@$(ON_GPU) benchmarks/paging.py
	@$(ON_GPU) benchmarks/reuse.py
	@$(ON_GPU) benchmarks/yielding.py
	@$(ON_GPU) benchmarks/stencils.py
	@$(ON_GPU) benchmarks/intercept.py

# Run it where there is a network. FOR_PYTHON is the version on the machine with the card.
gpu-packages:
	$(PYTHON) tests/gpu_machine.py fetch $(FOR_PYTHON)

rehearse-gpu: setup
	$(REHEARSED) $(MAKE) --no-print-directory test-gpu PYTHON=$(BIN)/python GPU_SECONDS=3600

# Faults at length: in the core, in the source, and among real processes. See docs/testing.md.
soak: setup
	$(BIN)/python tests/core/campaign.py --seeds 100000
	$(BIN)/python tests/soak/mutations.py
	$(EMULATED) $(BIN)/python tests/soak/differential.py --seeds 10000
	$(BIN)/trimtab-emulate --memory 256MiB -- $(BIN)/python tests/paging/operator_samples.py 8
	$(BIN)/python tests/soak/processes.py --seconds 600

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU'),demo-real,demo-emulated)

demo-emulated: setup
	@$(call DEMO_PAGING,$(BIN),$(BIN)/trimtab-emulate --gpus 1 --memory 320MiB -- $(BIN)/trimtab run)
	@$(BIN)/trimtab-emulate --gpus 1 --memory 160MiB -- $(BIN)/python $(DEMO)
	@echo
	@$(BIN)/trimtab-emulate --gpus 1 --memory 768MiB -- $(BIN)/python examples/train.py

demo-real: .venv-cuda/ready
	@$(call DEMO_PAGING,$(CUDA_BIN),$(CUDA_BIN)/trimtab run --gpu-memory 900MiB)
	@$(CUDA_BIN)/python $(DEMO)
	@echo
	@$(CUDA_BIN)/python examples/train.py

# With the core compiled, as an installed package has it.
bench: export PYTHONPATH := $(CURDIR)/build/compiled
bench: setup
	@$(BIN)/python hatch_build.py build/compiled
	@$(BIN)/python benchmarks/overhead.py
	@echo "With the core in Python:" && PYTHONPATH= $(BIN)/python benchmarks/overhead.py
	@$(BIN)/python benchmarks/granularity.py
	@$(BIN)/python benchmarks/many_handles.py
	@$(BIN)/python benchmarks/cholesky.py
	@$(BIN)/python benchmarks/scheduling.py
	@$(BIN)/python benchmarks/plots.py
	@$(EMULATED) $(BIN)/python benchmarks/live_graphs.py
	@$(EMULATED) $(BIN)/python benchmarks/reuse.py
	@$(EMULATED) $(BIN)/python benchmarks/dataflow.py
	@$(EMULATED) $(BIN)/python benchmarks/stencils.py
	@$(BIN)/trimtab-emulate --gpus 1 --memory 64MiB -- $(BIN)/python benchmarks/waiting.py
	@$(EMULATED) $(BIN)/python benchmarks/intercept.py
	@$(BIN)/trimtab-emulate --gpus 1 --memory 64MiB -- $(BIN)/python benchmarks/resident_calls.py
	@$(BIN)/trimtab-emulate --gpus 4 --memory 16MiB -- $(BIN)/python benchmarks/streaming.py
	@$(BIN)/trimtab-emulate --realistic --memory 2GiB --bandwidth 1GB/s -- $(BIN)/python benchmarks/pace.py
	@echo "On a bus of 12 GB/s:" && $(BIN)/trimtab-emulate --realistic --memory 2GiB --bandwidth 12GB/s -- $(BIN)/python benchmarks/pace.py
	@$(BIN)/python benchmarks/oom.py
	@$(BIN)/trimtab-emulate --gpus 1 --memory 4GiB -- $(BIN)/python benchmarks/paging.py
	@$(EMULATED) $(BIN)/python benchmarks/launching.py
	@$(EMULATED) $(BIN)/python benchmarks/sharing.py
	@$(BIN)/python benchmarks/sweeps.py
	@$(BIN)/trimtab-emulate --gpus 1 --memory 1GiB -- $(BIN)/python benchmarks/yielding.py
	@$(EMULATED) $(BIN)/python benchmarks/eta.py
	@$(BIN)/python benchmarks/checkpoints.py
	@$(BIN)/python benchmarks/doctor.py
	@$(BIN)/python benchmarks/tracing.py
	@$(BIN)/python benchmarks/report.py
	@$(BIN)/python benchmarks/dask_graphs.py
	@$(EMULATED) $(BIN)/python benchmarks/dask_arrays.py
	@$(EMULATED) $(BIN)/python benchmarks/cluster.py

setup: .venv/ready

.venv/ready: pyproject.toml emulator/pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "trimtab needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q '$(CPU_TORCH)' 2>/dev/null \
		|| $(BIN)/pip install -q '$(CPU_TORCH)' --index-url $(CPU_TORCH_INDEX)
	$(BIN)/pip install -q -e '.[dev]' -e './emulator[test]'
	$(BIN)/python -m compileall -q src emulator/src
	touch $@

.venv-cuda/ready: pyproject.toml Makefile
	$(PYTHON) -m venv .venv-cuda
	$(CUDA_BIN)/pip install -q -e '.[torch]' torchmetrics transformers
	touch $@
