# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: train test test-interop lint bench

train: .venv/.base
	$(BIN)/python recipes/language_model/train.py hparams/language_model.yaml $(ARGS)

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --quiet $(ARGS)

test-interop:
	tooling/peers_env.sh .venv-interop
	.venv-interop/bin/pytest --quiet tests/interop $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy recipes/language_model
	$(BIN)/mypy recipes/speech recipes/spoken_digits
	$(BIN)/mypy recipes/speech recipes/ctc_asr

bench:
	tooling/peers_env.sh .venv-bench --requirement benchmarks/requirements.txt
	.venv-bench/bin/python -m benchmarks.speed
	.venv-bench/bin/python -m benchmarks.faults

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) ".[dev]"
	touch $@
