PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install quickstart test pytest test-quick test-long test-gpu test-slurm lint format hooks study-without-training study-rpc-controls

install: .venv/installed

quickstart: .venv/installed
	$(BIN)/python train.py task=digits attention=rpc

# Two processes of one thread each finish sooner than one process of two.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test: lint pytest

pytest: .venv/installed-dev
	$(PYTEST) -m 'not long'

test-quick: .venv/installed-dev
	$(PYTEST) -m 'not slow' tests/ops/test_rpc_reference.py tests/ops/test_elliptical_and_scaled.py tests/models \
		tests/data tests/analysis/test_scores.py tests/training/test_recipe.py tests/cli/test_configs.py

test-long: .venv/installed-dev
	$(PYTEST) -m long

# PARTS is some of: kernels main ratios tasks pipelines robustness doctor graphs ranks.
# REHEARSE=1 runs it at tiny sizes on the CPU.
test-gpu: .venv/installed-dev
	$(BIN)/python -m tests.gpu $(PARTS) $(if $(REHEARSE),--rehearse)

# As root, with SLURM installed: see the script.
test-slurm: .venv/installed-dev
	PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 slurm/test_cluster.sh pytest -m slurm

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint docker/Dockerfile

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

hooks: .venv/installed-dev
	$(BIN)/pre-commit install

# The two studies in docs/results/. DATA_ROOT holds their data. With more threads, training would round differently.
study-without-training: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python eval.py sweep=without_training
	$(BIN)/robust-attention report runs/without_training --table without_training

study-rpc-controls: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/robust-attention tune rpc_controls data.workers=0
	$(BIN)/robust-attention report runs/rpc_controls/final --table rpc_controls

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes."
	$(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	@echo "Installing into .venv, which takes a few minutes."
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/installed
