"""Salvage in a run that has not asked for it."""

import math
import random

import pytest
import torch
from torch.utils.data import DataLoader

from brain_core import Checks, EarlyStopping, Stage, TrainingDiverged
from tests.distributed.tasks import listen, plan_for, weights
from tests.inside import private
from tests.ranks import run_ranks
from tests.recovery.salvage.text import (
    Speller,
    examples,
    filtered,
    fit,
    listed,
    loss_of,
    network,
    plain_loop,
    speller,
)
from tests.tasks import NAN, Regressor, assert_same, loader, make_batches, make_brain, warnings_in


def bare(model=None, cls=Speller, **hparams):
    return speller(model, cls, **{"salvage": None, **hparams})


@pytest.mark.parametrize(("size", "accumulation"), [(32, 1), (256, 1), (16, 4)])
def test_only_the_bad_examples_are_lost(size, accumulation, tmp_path):
    data, bad = examples(2048, 0.01)
    brain = fit(bare(grad_accumulation_factor=accumulation, output_folder=tmp_path), data, size, epochs=2)
    expected = plain_loop(data, filtered(data, bad, size), accumulation=accumulation, epochs=2)
    assert_same(brain.modules.model, expected, 0 if accumulation == 1 else 1e-5)
    assert sorted(row["index"] for row in listed(tmp_path)) == sorted(bad) and not brain.skipped_steps


class Tallying(Speller):
    seen = 0

    def compute_forward(self, batch, stage):
        self.seen += len(batch[0])
        return super().compute_forward(batch, stage)


class Writing(Speller):
    def compute_forward(self, batch, stage):
        batch[0].mul_(2)
        return super().compute_forward(batch, stage)


class Drawing(Speller):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0] + random.random())


@pytest.mark.parametrize("cls", [Speller, Tallying, Writing, Drawing])
def test_a_late_first_bad_example_leaves_no_trace_whatever_the_step_touches(cls):
    def attempt(data):
        random.seed(0)
        brain = bare(cls=cls)
        brain.fit(range(1), DataLoader(data, batch_size=None))
        return brain.modules.state_dict(), getattr(brain, "seen", None)

    data, bad = examples(320, [200], kinds=["loss"])
    assert_same(*(attempt([data[rows] for rows in filtered(data, each, 32)]) for each in ({}, bad)))


def test_a_sound_window_is_neither_copied_nor_backed_up(monkeypatch):
    brain = bare()
    window = private(brain, "runtime").runner._window
    kept = []
    monkeypatch.setattr(window, "keep", lambda batch, keep=window.keep: kept.append(None) or keep(batch))
    fit(brain, examples(640)[0], 32, epochs=2)
    assert len(kept) == 2  # Each epoch's first.


def test_an_ordinary_overflow_gets_no_extra_pass():
    class Counting(Speller):
        def compute_forward(self, batch, stage):
            passes.append(None)
            return super().compute_forward(batch, stage)

    passes = []
    scaler = lambda device, **settings: torch.amp.GradScaler(device, **{**settings, "init_scale": 2.0**22})  # noqa: E731
    brain = fit(bare(cls=Counting, precision="fp16", scaler_factory=scaler), examples(640)[0], 32)
    assert brain.skipped_steps and len(passes) == 20


def test_lasting_nan_stops_the_run_after_its_patience():
    data, _ = examples(640, range(320, 640), kinds=["nan"])
    with pytest.raises(TrainingDiverged, match="at step 14"):
        fit(bare(), data, 32)


def test_a_batch_that_cannot_be_cut_is_skipped_with_only_the_usual_warnings(caplog):
    data, _ = examples(96, [40])
    brain = bare()
    brain.fit(range(1), DataLoader([(*data[rows], object()) for rows in filtered(data, {}, 32)], batch_size=None))
    assert brain.skipped_steps == 1 and not any("Salvage" in line for line in warnings_in(caplog))


# Validation


class Scoring(Tallying):
    def on_stage_start(self, stage, epoch=None):
        self.seen = 0

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage is Stage.VALID:
            self.hparams.scores.append((stage_loss, self.seen))


def validate(valid, epochs=5, **hparams):
    hparams["checks"] = Checks(ignore=["validation_overlap"])  # Both sets are the start of one text.
    brain = bare(network(norm=False, dropout=0.0), Scoring, scores=[], callbacks=[EarlyStopping(patience=1)], **hparams)
    brain.fit(range(epochs), examples(640)[0], valid, None, {"batch_size": 32}, {"batch_size": 16})
    return brain


def loss_without(brain, valid, bad):
    rows = [row for row in range(len(valid)) if row not in bad]
    return loss_of(brain.modules.model(valid[rows][0]), valid[rows]).item()


def test_a_nan_in_the_validation_data_is_named_at_once_and_costs_only_its_example(tmp_path, caplog):
    valid, bad = examples(64, [37], kinds=["nan"])
    brain = validate(valid, output_folder=tmp_path)
    assert warnings_in(caplog) == ["Left out of every validation: index 37 (batch[0] holds NaN)."]
    assert [(row["index"], row["stage"], row["step"]) for row in listed(tmp_path)] == [(37, "valid", 20)]
    assert brain.global_step == 100 and brain.hparams.scores[-1] == (pytest.approx(loss_without(brain, valid, bad)), 63)


def test_a_finite_example_without_a_finite_loss_is_named_still_counts_and_stops_no_run(caplog):
    brain = validate(examples(64, [37], kinds=["loss"])[0])
    assert "being finite: index 37 (its loss is not finite)" in warnings_in(caplog)[0]
    assert brain.hparams.scores == [(math.inf, 64)] * 5


def test_no_example_is_blamed_for_a_model_that_fails_on_all(caplog):
    class Broken(Speller):
        def compute_forward(self, batch, stage):
            return super().compute_forward(batch, stage) * (NAN if stage is Stage.VALID else 1)

    bare(cls=Broken).fit(range(1), examples(64)[0], examples(64)[0], None, {"batch_size": 32}, {"batch_size": 16})
    assert "index" not in caplog.text and "loss nan" in caplog.text


def test_a_validation_that_loses_most_of_its_examples_has_no_loss(caplog):
    assert math.isnan(validate(examples(64, range(40), kinds=["nan"])[0], epochs=1).hparams.scores[0][0])
    assert "40 of 64 validation examples are bad" in caplog.text


def test_a_test_leaves_no_example_out_and_names_those_that_hold_nan(tmp_path):
    data = examples(64, [37, 50], kinds=["nan"])[0]
    assert math.isnan(bare(output_folder=tmp_path).evaluate(data, test_loader_kwargs={"batch_size": 16}, name="far"))
    assert [(row["index"], row["stage"]) for row in listed(tmp_path)] == [(37, "test/far"), (50, "test/far")]


def test_a_test_whose_nans_do_no_harm_names_none(caplog):
    class Imputing(Regressor):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0].nan_to_num())

    batches = make_batches(3)
    batches[1][0][2, 0] = NAN
    assert math.isfinite(make_brain(cls=Imputing).evaluate(loader(batches))) and not warnings_in(caplog)


# Ranks


def on_a_rank(rank):
    warnings = listen()
    data, _ = examples(320, [201])
    brain = bare(network(norm=False, dropout=0.0))
    late = []
    brain.modules.model.register_forward_hook(lambda *_: late.append(private(brain, "context").layout.averages_late))
    fit(brain, data, 16)
    valid, bad = examples(64, [37], kinds=["nan"])
    validated = validate(valid, epochs=1)
    assert validated.hparams.scores[0][0] == pytest.approx(loss_without(validated, valid, bad))
    said = len(warnings)
    sharded = fit(bare(network(norm=False), parallel=plan_for("fsdp")), data, 16)
    assert sharded.skipped_steps == 1 and not any("Salvage" in line for line in warnings[said:])
    return weights(brain), any(late), "\n".join(warnings)


def test_ddp_keeps_its_overlap_and_a_sharded_model_skips():
    first, second = run_ranks(on_a_rank, 2)
    data, bad = examples(320, [201])
    expected = plain_loop(data, filtered(data, bad, 32), network(norm=False, dropout=0.0))
    for parameters, has_averaged_late, _ in (first, second):
        assert_same(parameters, [each.detach() for each in expected.parameters()], 1e-5)
        assert not has_averaged_late
    assert "every validation: index 37" in first[2]
