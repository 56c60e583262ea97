# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable
# Tests often wait for a disk or a process, so there is one worker more than CI has cores.
PYTEST := pytest --numprocesses 3 --dist worksteal --quiet

# Few of the installed modules are ever imported, so each is compiled on its first use, and then kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train finetune finetune-lora test test-quick test-interop test-oldest test-newest test-gpu lint bench bench-finetune

train: .venv/.base
	$(BIN)/python recipes/language_model/train.py hparams/language_model.yaml $(ARGS)

finetune: .venv/.finetune
	$(BIN)/python recipes/finetune/train.py hparams/finetune.yaml $(ARGS)

finetune-lora: .venv/.finetune
	$(BIN)/python recipes/finetune/train.py hparams/finetune_lora.yaml $(ARGS)

test: .venv/.dev
	$(BIN)/$(PYTEST) $(ARGS)

# The quickest files of each layer. They start few processes.
QUICK := $(addprefix tests/, guards update state/test_table.py state/test_buffers.py state/test_steps.py \
	$(patsubst %,test_%.py,brain callback docs prediction redaction refusals structure trees) \
	$(patsubst %,callbacks/test_%.py,callbacks combinations) \
	$(patsubst %,checkpoints/test_%.py,checkpointer contents format hooks page) \
	$(patsubst %,config/test_%.py,loading overrides secrets) \
	$(patsubst %,data/test_%.py,batches buckets padded) \
	$(patsubst %,recovery/%.py,test_diagnosis salvage/test_memory salvage/test_selecting) \
	$(patsubst %,released/test_%.py,feature_folders hook_order metric_names signatures) \
	resume/test_any_combination.py telemetry/test_metrics.py)

test-quick: .venv/.dev
	$(BIN)/$(PYTEST) $(QUICK) $(ARGS)

test-interop:
	tooling/peers_env.sh .venv-interop
	.venv-interop/bin/pytest --quiet tests/interop $(ARGS)

test-oldest: TORCH := torch==2.11.0
test-newest: TORCH := torch
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --no-compile --upgrade $(TORCH) --editable ".[dev]"
	.venv-$*/bin/python -c "import torch; print('torch', torch.__version__)"
	.venv-$*/bin/$(PYTEST) $(ARGS)

# This one installs nothing: it uses the torch that was built for the machine's GPU.
test-gpu:
	$(PYTHON) -m tooling.gpu_check $(ARGS)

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
	.venv-bench/bin/python -m benchmarks.race --jobs 2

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
