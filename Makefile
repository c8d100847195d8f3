PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: install quickstart test test-slurm lint format

install: .venv/installed

quickstart: .venv/installed
	$(BIN)/python train.py task=digits attention=rpc

# Two processes of one thread each finish sooner than one process of two.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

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
