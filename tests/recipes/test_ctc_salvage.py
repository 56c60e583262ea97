"""The CTC recipe on transcripts that cannot be aligned, against a plain loop over the batches without them."""

import functools
import math
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from brain_core import PaddedBatch, load_hparams
from tests.ranks import run_ranks
from tests.recipes.tones import tone
from tests.recovery.salvage.text import listed
from tests.tasks import assert_same, state_of

ROOT = Path(__file__).resolve().parents[2]
COUNT, EPOCHS, BATCH_SECONDS, SCALE = 64, 2, 2.5, 64.0
# The first is the longest utterance, so its batch loses padding too.
IMPOSSIBLE = (0, 9, 10, 37, 58)
SETTINGS = {
    "fp32": {},
    "accumulation": {"grad_accumulation_factor": 2},
    "fp16": {"precision": "fp16", "scaler_factory": functools.partial(torch.amp.GradScaler, init_scale=SCALE)},
}
settings = pytest.mark.parametrize("setting", SETTINGS)


@functools.cache
def recipe():
    return runpy.run_path(str(ROOT / "recipes/ctc_asr/train.py"))


def corpus():
    """Three tones each. At its slowest tempo the model has 58 frames a second, and a bad one has 100 words."""
    speech_set, words = recipe()["SpeechSet"], recipe()["fsdd"].WORDS
    draws, utterances = random.Random(0), []
    for index in range(COUNT):
        digits = draws.sample(range(10), 3)
        samples = np.concatenate([tone(digit, seconds=draws.uniform(0.07, 0.11) if index else 0.2) for digit in digits])
        seconds, text = len(samples) / 8000, [words[digit] for digit in digits]
        text *= math.ceil(100 * seconds / 3) if index in IMPOSSIBLE else 1
        audio = (torch.from_numpy(samples).float(),)
        utterances.append(recipe()["fsdd"].Utterance(f"utt{index}", " ".join(text), seconds, audio))
    return speech_set(utterances, 8000, recipe()["Vocabulary"](words, "words").encode)


def build(folder):
    """The recipe's own hparams, with a narrower model."""
    recipe()
    torch.manual_seed(0)
    overrides = {"output_folder": folder, "steps": 20, "model_class": {"width": 16, "dilations": [1, 2]}}
    # With its usual eps, Adam makes a whole step of a gradient that is only rounding error.
    overrides |= {"opt_class": {"eps": 0.01}, "number_of_epochs": EPOCHS}
    hparams = load_hparams(ROOT / "hparams/ctc_asr.yaml", overrides)
    return hparams, {**hparams["modules"], "model": hparams["model_class"](outputs=11)}


def run_recipe(folder, setting, **options):
    class Seeded(recipe()["Recogniser"]):
        def on_stage_start(self, stage, epoch=None):
            super().on_stage_start(stage, epoch)
            if not self.global_step:  # fit gives each rank a seed, which the plain loop could not know.
                torch.manual_seed(1 + (dist.get_rank() if dist.is_initialized() else 0))

    hparams, modules = build(folder)
    hparams |= {"device": "cpu", "noprogressbar": True, **SETTINGS[setting], **options}
    brain = Seeded(modules, hparams["opt_class"], hparams, checkpointer=hparams["checkpointer"])
    data = corpus()
    brain.fit(hparams["epoch_counter"], data, train_loader_kwargs=data.loader_kwargs(BATCH_SECONDS, 0))
    return state_of(modules["model"]), brain.optimizer_step, brain.skipped_steps


def plain_loop(folder, setting, rank=0, ranks=1):
    hparams, modules = build(folder)
    data, fp16, accumulation = corpus(), setting == "fp16", 1 + (setting == "accumulation")
    batches = list(data.loader_kwargs(BATCH_SECONDS, 0)["batch_sampler"])
    batches += batches[: -len(batches) % ranks]
    batches = [[index for index in batch if index not in IMPOSSIBLE] for batch in batches]
    model = nn.parallel.DistributedDataParallel(modules["model"]) if ranks > 1 else modules["model"]
    optimizer, scaler = hparams["opt_class"](model.parameters()), torch.amp.GradScaler("cpu", SCALE, enabled=fp16)
    scheduler = hparams["scheduler_factory"](optimizer)
    torch.manual_seed(1 + rank)
    for _ in range(EPOCHS):
        iter(DataLoader(data))  # A loader draws its workers' seed.
        for start in range(0, len(batches), accumulation * ranks):
            window = batches[start : start + accumulation * ranks]
            for rows in window[rank::ranks]:
                batch = PaddedBatch([data[index] for index in rows])
                with torch.autocast("cpu", torch.float16, enabled=fp16):
                    features = modules["features"](batch.sig.data, batch.sig.abs_lengths)
                    logits, frames = model(*modules["augment"](*features))
                log_probs = logits.float().log_softmax(2).transpose(0, 1)
                loss = nn.functional.ctc_loss(log_probs, batch.target.data, frames, batch.target.abs_lengths)
                scaler.scale(loss * (ranks * len(rows) / sum(map(len, window)))).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 5.0, error_if_nonfinite=True)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
    return state_of(modules["model"]), scheduler.last_epoch


def assert_equals_the_plain_loop(folder, setting, result, expected):
    (state, updates, skips), (expected_state, expected_updates) = result, expected
    assert (updates, skips) == (expected_updates, 0)
    # In fp16, rounding moves the plain loop by 2e-3 at another loss scale. One example fewer moves it by 1.5e-2.
    assert_same(state, expected_state, tolerance=5e-3 if setting == "fp16" else 1e-5)
    found = sorted((row["index"], row["id"], row["cause"]) for row in listed(folder))
    assert found == [(index, f"utt{index}", "its loss is not finite") for index in IMPOSSIBLE]


@settings
def test_impossible_transcripts_cost_no_update_and_a_resume_changes_nothing(tmp_path, setting):
    whole = run_recipe(tmp_path / "whole", setting)
    assert_equals_the_plain_loop(tmp_path / "whole", setting, whole, plain_loop(tmp_path / "plain", setting))

    for stop in (1, whole[1] - 2):  # Inside each epoch.
        assert run_recipe(tmp_path / "parts", setting, optimizer_step_limit=stop)[1] == stop
    assert_same(run_recipe(tmp_path / "parts", setting), whole)
    assert listed(tmp_path / "parts") == listed(tmp_path / "whole")


def on_two_ranks(rank, folder):
    results = {
        each: (run_recipe(folder / each, each), plain_loop(folder / "plain", each, rank, 2)) for each in SETTINGS
    }
    run_recipe(folder / "parts", "fp16", optimizer_step_limit=1)
    assert_same(run_recipe(folder / "parts", "fp16"), results["fp16"][0])
    return results


def test_two_ranks_equal_a_plain_ddp_loop_and_resume(tmp_path):
    first, second = run_ranks(on_two_ranks, 2, tmp_path)
    for setting, (whole, expected) in first.items():
        assert_equals_the_plain_loop(tmp_path / setting, setting, whole, expected)
        weights = [name for name in whole[0] if name.endswith(("weight", "bias"))]
        assert_same([second[setting][0][0][name] for name in weights], [whole[0][name] for name in weights])
