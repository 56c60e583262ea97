"""The fine-tuning recipe and its benchmark, on a tiny model that is built from a config."""

import json
import logging
import math
import random
import re
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from benchmarks.finetune import contenders, targets
from benchmarks.finetune.turns import Result
from brain_core import Checkpointer
from brain_core.config import experiment
from tests.recipes.test_language_model import LOOPBACK, torchrun
from tests.scripts import run_script

ROOT = Path(__file__).parents[2]
RECIPE = ROOT / "recipes/finetune"
WHOLE, LORA = "finetune.yaml", "finetune_lora.yaml"
CONTEXT, HELD_OUT = 16, 100  # The last block is padded, and the last batch is short.
SMALL = {"context": CONTEXT, "held_out_tokens": HELD_OUT, "steps": 12, "valid_interval_steps": 4, "lr": 0.02}
TEXT = "".join(random.Random(0).choices(["the ", "café ", "fox ", "jumps\n", "over "], k=400))
blocks = runpy.run_path(str(RECIPE / "blocks.py"))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A model with dropout and a tokenizer of bytes, and a text."""
    folder = tmp_path_factory.mktemp("inputs")
    vocabulary = {token: index for index, token in enumerate([*sorted(ByteLevel.alphabet()), "<|endoftext|>"])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "base")
    sizes = {"vocab_size": 257, "n_positions": 32, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256, initializer_range=0.1)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "base")
    (folder / "a text.txt").write_text(TEXT, "utf-8")
    return {"pretrained": folder / "base", "text_file": folder / "a text.txt"}


@pytest.fixture
def command(inputs):
    def build(folder, hparams=WHOLE, **flags):
        settings = {**SMALL, **inputs, "device": "cpu", "output_folder": folder, **flags}
        options = [f"--{name}={value}" for name, value in settings.items()]
        return [str(RECIPE / "train.py"), str(ROOT / "hparams" / hparams), *options]

    return build


@pytest.fixture
def run(command, monkeypatch, capsys):
    """Runs the script in this process, since importing transformers takes longer than a run."""
    monkeypatch.syspath_prepend(RECIPE)
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))

    def run(*arguments, **flags):
        monkeypatch.setattr(sys, "argv", command(*arguments, **flags))
        try:
            runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            experiment._experiment.close()
        return printed_losses(capsys.readouterr().out)

    return run


def launch(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=LOOPBACK, capture_output=True, text=True, timeout=200)


def printed_losses(output):
    ((before, after),) = re.findall(r"Held-out loss: (\S+) before, (\S+) after", output)
    return float(before), float(after)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def plain_loss(folder, part=slice(-HELD_OUT, None), model=None):
    """The mean over tokens, by transformers alone, with no padding and no batches."""
    model, total, count = model or load(folder), 0.0, 0
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT)[part]
    for block in torch.tensor([tokens]).split(CONTEXT, dim=1):
        total += torch.nn.functional.cross_entropy(model(block).logits[0, :-1], block[0, 1:], reduction="sum").item()
        count += block.shape[1] - 1
    return pytest.approx(total / count, abs=1e-4)


def exported(folder):
    return (folder / "model/model.safetensors").read_bytes()


def logged(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {row["step"]: row[name] for row in rows if name in row}


@pytest.mark.parametrize("hparams", [WHOLE, LORA])
def test_it_learns_and_plain_transformers_agrees_on_both_losses(hparams, run, inputs, tmp_path):
    before, after = run(tmp_path, hparams)
    assert after < before - 0.2
    assert (before, after) == (plain_loss(inputs["pretrained"]), plain_loss(tmp_path / "model"))
    assert list(logged(tmp_path, "valid/loss")) == [4, 8, 12]


@pytest.mark.parametrize("hparams", [WHOLE, LORA])
def test_a_finished_run_trains_no_more_and_exports_the_same(hparams, run, tmp_path):
    first, weights = run(tmp_path, hparams), exported(tmp_path)
    validations = logged(tmp_path, "valid/loss")
    assert (run(tmp_path, hparams), exported(tmp_path)) == (first, weights)
    shutil.rmtree(tmp_path / "model")
    assert (run(tmp_path, hparams, test_only="true"), exported(tmp_path)) == (first, weights)
    assert logged(tmp_path, "valid/loss") == validations


def test_lora_checkpoints_hold_the_adapters_alone_and_peft_loads_the_exported_ones(run, inputs, tmp_path):
    _, after = run(tmp_path, LORA)
    saved = torch.load(Checkpointer(tmp_path / "checkpoints").find_checkpoint().paramfiles["model"])
    assert saved and all("lora_" in name for name in saved)
    model = peft.PeftModel.from_pretrained(load(inputs["pretrained"]), tmp_path / "model/adapter")
    assert after == plain_loss(inputs["pretrained"], model=model)


def test_a_run_that_overfits_stops_for_good_and_exports_its_best_weights(run, tmp_path):
    """The training part is nearly all one letter, and the held-out parts are the usual text."""
    (tmp_path / "text").write_text("e" * 2000 + TEXT.encode()[-2 * HELD_OUT - 20 :].decode(errors="ignore"), "utf-8")
    for _ in range(2):
        run(tmp_path, text_file=tmp_path / "text", steps=60, patience=2, valid_interval_steps=2)
        losses = logged(tmp_path, "valid/loss")
        best = min(losses, key=losses.get)
        assert max(losses) == best + 2 * 2 < 60
        assert losses[best] == plain_loss(tmp_path / "model", slice(-2 * HELD_OUT, -HELD_OUT)) != losses[max(losses)]


def test_a_killed_run_ends_as_one_that_was_never_stopped(run, command, tmp_path):
    script = tmp_path / "killed.py"
    script.write_text(
        f"import os, sys\nsys.path.insert(0, {str(RECIPE)!r})\nfrom train import *\n"
        "FineTuner.on_fit_batch_start = lambda self, *_: self.step == 7 and os.kill(os.getpid(), 9)\nmain()\n"
    )
    run_script(script, *command(tmp_path / "killed", LORA)[1:], status=-signal.SIGKILL)
    assert run(tmp_path / "killed", LORA) == run(tmp_path / "whole", LORA)
    assert "Resuming after step 4" in (tmp_path / "killed/log.txt").read_text()
    assert exported(tmp_path / "killed") == exported(tmp_path / "whole")
    assert logged(tmp_path / "killed", "valid/loss") == logged(tmp_path / "whole", "valid/loss")


def test_two_ranks_print_once_and_export_what_they_tested(command, inputs, tmp_path):
    done = launch(*torchrun("--nproc-per-node", 2), *command(tmp_path, LORA))
    assert done.returncode == 0, done.stderr
    before, after = printed_losses(done.stdout)
    assert after < before - 0.2
    assert (before, after) == (plain_loss(inputs["pretrained"]), plain_loss(tmp_path / "model"))


@pytest.mark.parametrize(
    ("saved_as", "read_as"), [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_the_same_text_however_it_was_saved(saved_as, read_as, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, saved_as, newline=newline)
    assert blocks["read_text"](tmp_path / "text", read_as) == TEXT


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (TEXT.encode("utf-16"), {}, "cannot be read as utf-8.*--encoding utf-16"),
        ("plain".encode("utf-16-le"), {}, "NUL characters.*--encoding utf-16"),
        (TEXT.encode("cp1252"), {}, "cannot be read as utf-8.*--encoding cp1252"),
        (b"\xef\xbb\xbf\r\n", {}, "is empty"),
        (b"a few words", {}, "too short: it has 11 tokens"),
        (TEXT.encode(), {"text_file": "no such file"}, "No such file"),
        (TEXT.encode(), {"context": 33}, "at most 32 tokens.*--context"),
        (TEXT.encode(), {"held_out_tokens": 0}, "--held_out_tokens"),
    ],
    ids=["utf-16", "utf-16-le", "cp1252", "empty", "short", "missing", "context", "held-out"],
)
def test_input_that_cannot_be_used_ends_with_its_cause(content, flags, message, run, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "run", **{"text_file": tmp_path / "text", **flags})


@pytest.mark.parametrize("length", [20, 170, 5000])
def test_the_parts_share_no_token_and_every_block_has_one_to_predict(length):
    parts = blocks["split"](list(range(length)), CONTEXT, HELD_OUT)
    rows = [block["labels"][block["labels"] != -100].tolist() for part in parts for block in part]
    tokens = [token for row in rows for token in row]
    assert all(parts) and min(map(len, rows)) >= 2
    assert len(set(tokens)) == len(tokens) >= length - len(parts)


@pytest.mark.parametrize("hparams", [WHOLE, LORA])
def test_the_recipe_has_the_trainers_losses(hparams, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(RECIPE)
    # No held-out block is padded, since the Trainer weighs its validation batches by examples, not by tokens.
    changes = {"held_out_tokens": 6 * CONTEXT, "weight_decay": 1.0, "warmup_share": 0.25}
    job = contenders.Job(hparams, {**SMALL, **inputs, **changes})
    ours, theirs = [], []
    for train, losses in ((contenders.recipe, ours), (contenders.trainer, theirs)):
        losses.append(train(job, losses.append)[0])
    assert len(ours) == SMALL["steps"] + 1
    assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "missed"),
    [
        ({}, []),
        ({"losses": [3.0, 2.002]}, ["largest gap in a loss"]),
        ({"losses": [3.0, math.nan]}, ["largest gap in a loss"]),
        ({"seconds": [1.01] * 3}, ["time, median step", "time, all steps"]),
        ({"seconds": [0.9, 0.9, 2.0]}, ["time, all steps"]),
        ({"processor_seconds": [1.01] * 3}, ["processor time, median step"]),
        ({"peak_mib": 106.0}, ["peak memory"]),
        ({"checkpoint_mb": 2.1}, ["checkpoint"]),
    ],
)
def test_the_benchmark_marks_each_miss(change, missed):
    theirs = Result([3.0, 2.0], [1.0] * 3, [1.0] * 3, 100.0, 1.0)
    rows = targets.rows(theirs._replace(**change), theirs, is_lora=True)
    assert [what for what, *_, verdict in rows if verdict == "MISSED"] == missed
