# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable

.PHONY: train finetune finetune-lora test test-interop lint bench bench-finetune

train: .venv/.base
	$(BIN)/python recipes/language_model/train.py hparams/language_model.yaml $(ARGS)

finetune: .venv/.finetune
	$(BIN)/python recipes/finetune/train.py hparams/finetune.yaml $(ARGS)

finetune-lora: .venv/.finetune
	$(BIN)/python recipes/finetune/train.py hparams/finetune_lora.yaml $(ARGS)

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
	$(BIN)/mypy recipes/finetune
	$(BIN)/mypy recipes/speech recipes/spoken_digits
	$(BIN)/mypy recipes/speech recipes/ctc_asr

bench:
	tooling/peers_env.sh .venv-bench --requirement benchmarks/requirements.txt
	.venv-bench/bin/python -m benchmarks.speed
	.venv-bench/bin/python -m benchmarks.faults

bench-finetune: .venv/.finetune
	$(BIN)/python -m benchmarks.finetune $(ARGS)

.venv/.base: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.finetune: .venv/.base
	$(INSTALL) ".[finetune]"
	touch $@

.venv/.dev: .venv/.base
	$(INSTALL) ".[dev]"
	touch $@
