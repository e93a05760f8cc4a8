PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -c constraints.txt
# A process for each core is faster on tiny models than threads are.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo setup test test-slow test-gpu test-consumers test-oldest test-wheel test-systems lint

demo: .venv/runs
	$(BIN)/saliq quantize $(DEMO_MODEL) demo-output --samples 16
	$(BIN)/saliq generate demo-output --prompt "What is the capital of France?"

setup: .venv/develops

test: .venv/develops
	$(PYTEST) -m 'not slow and not consumers' $(ARGS)

test-slow: .venv/develops
	$(PYTEST) -m 'slow and not consumers' $(ARGS)

# The tests that run on any device take the GPU too, so these are all but the other engines'.
test-gpu: .venv/develops
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "PyTorch sees no GPU."'
	$(PYTEST) $(ARGS)

test-consumers: .venv/develops
	PYTHON=$(BIN)/python tests/consumers/run $(ARGS)

# Tests that use each dependency, with all but torch at the floor that pyproject.toml states.
test-oldest: .venv/oldest/installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 \
		.venv/oldest/bin/python -m pytest -p no:cacheprovider @.ci/oldest-tests.txt $(ARGS)

test-wheel: .venv/develops
	OMP_NUM_THREADS=1 .ci/wheel

# Finds every dependency's wheel for macOS and for Windows.
test-systems: .venv/develops
	$(BIN)/python .ci/other_systems.py

lint: .venv/develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/oldest/installed: .ci/oldest.py .venv/develops
	$(BIN)/python .ci/oldest.py $(@D)
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runs: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/develops: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[dev]'
	touch $@ .venv/runs
