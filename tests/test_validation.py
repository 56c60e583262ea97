"""The history that fit returns, validation sets with names, and how often they run."""

import itertools
import json
import logging
import math
import signal
import sys
import types

import pytest
import torch
from torch.nn.functional import mse_loss

from brain_core import (
    EMA,
    Checkpointer,
    EarlyStopping,
    EpochCounter,
    History,
    KeepBest,
    Rollback,
    Stage,
    load_weights,
    run_on_main,
)
from tests.ranks import run_ranks
from tests.tasks import (
    AlarmAt,
    Regressor,
    assert_same,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    warnings_in,
    with_fault,
)
from tests.telemetry.test_report import Page

TRAIN = make_batches(3)
CLEAN = make_batches([6, 4], seed=2)
NOISY = [(inputs, targets + 1) for inputs, targets in make_batches([5, 5, 2], seed=3)]


def sets():
    return {"clean": loader(CLEAN), "noisy": loader(NOISY)}


def loss_on(model, batches):
    inputs, targets = joined(batches)
    return pytest.approx(mse_loss(model.eval()(inputs), targets).item(), rel=1e-5)


def after(epochs):
    return plain_loop(TRAIN, epochs=epochs, clip=5)[0]


def rows_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


class Logging(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        self.log("target", batch[1].mean())
        return super().compute_objectives(predictions, batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.log("twice", 2 * stage_loss)


# The history


def test_the_history_has_each_validation_of_a_plain_loop():
    history = make_brain(cls=Logging).fit(range(1, 3), loader(TRAIN), loader(CLEAN))
    target = pytest.approx(joined(CLEAN)[1].mean().item())
    assert history.validations == [
        {"step": 3 * epoch, "epoch": epoch, "loss": loss, "target": target, "twice": pytest.approx(2 * loss.expected)}
        for epoch in (1, 2)
        for loss in [loss_on(after(epoch), CLEAN)]
    ]


def test_best_takes_the_first_of_equals_passes_over_nan_and_explains_a_wrong_key():
    history = History([{"step": step, "loss": loss} for step, loss in enumerate([math.nan, 2, 1, 1, math.inf])])
    assert (history.best()["step"], history.best(max_key="valid/loss")["step"]) == (2, 1)
    with pytest.raises(ValueError, match=r"No validation has a finite 'wer'\. They have step, loss"):
        history.best("wer")
    with pytest.raises(ValueError, match="min_key or max_key"):
        history.best("loss", "loss")
    with pytest.raises(ValueError, match="Give fit a valid_set"):
        make_brain().fit(range(1), loader(TRAIN)).best()


@pytest.mark.parametrize("logs_first", [True, False])
def test_a_finished_run_returns_its_history_with_what_a_hook_logged_around_its_save(logs_first, tmp_path):
    class Saving(Logging):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            acts = [lambda: self.log("wer", 3.0), self.checkpointer.save_checkpoint]
            for act in acts[:: 1 if logs_first else -1] if stage is Stage.VALID else ():
                act()

    def command(epochs):
        return make_brain(cls=Saving, checkpointer=Checkpointer(tmp_path)).fit(range(epochs), loader(TRAIN), sets())

    first = command(2)
    assert [each["wer"] for each in first.validations] == [3.0, 3.0]
    assert len(Checkpointer(tmp_path).list_checkpoints()) == (2 if logs_first else 4)
    assert command(2) == first
    assert command(3).validations[:2] == first.validations


@pytest.mark.parametrize("sound_ones", [0, 1])
@pytest.mark.parametrize("settings", [{}, {"valid_interval_steps": 2}], ids=["after an epoch", "inside one"])
def test_a_validation_that_is_made_again_after_an_error_is_in_the_history_once(settings, sound_ones, tmp_path, caplog):
    class Failing(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.log("at", self.global_step)
            if stage is Stage.VALID and failures and failures.pop():
                raise KeyError("mine")

    def command(folder):
        brain = make_brain(cls=Failing, checkpointer=Checkpointer(tmp_path / folder), **settings)
        return brain.fit(range(2), loader(TRAIN), loader(CLEAN))

    failures = [True] + [False] * sound_ones
    with pytest.raises(KeyError):
        command("failed")
    assert "could not be saved" not in caplog.text
    assert command("failed") == command("whole")


def test_a_fit_that_starts_over_has_its_own_history_and_one_that_counts_on_has_both():
    brain = make_brain()
    histories = [brain.fit(each, loader(TRAIN), loader(CLEAN)) for each in (range(2), range(2, 3), range(1))]
    assert [[each["step"] for each in history.validations] for history in histories] == [[3, 6], [3, 6, 9], [12]]


def test_a_rollback_takes_nothing_out_of_the_history():
    brain = make_brain(recovery=Rollback(interval=2), guards=[AlarmAt(8, since=5)])
    assert [each["step"] for each in brain.fit(range(5), loader(TRAIN), sets()).validations] == [3, 6, 9, 12, 15]
    assert brain.optimizer_step < 14


@pytest.mark.parametrize("in_notebook", [True, False])
def test_a_notebook_without_logging_is_shown_each_validation(in_notebook, monkeypatch, capsys):
    monkeypatch.setattr(logging.getLogger("brain_core"), "propagate", False)
    monkeypatch.setattr(logging.getLogger("brain_core"), "handlers", [])
    if in_notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    history = make_brain().fit(range(2), loader(TRAIN), sets())
    lines = [
        f"epoch {each['epoch']} valid: noisy/loss {each['noisy/loss']:.4g}, clean/loss {each['loss']:.4g}"
        for each in history.validations
    ]
    assert [line.partition(" (")[0] for line in capsys.readouterr().err.splitlines()] == lines * in_notebook


# Sets with names


def test_each_set_has_its_own_values_and_the_first_the_bare_keys_too(tmp_path):
    brain = make_brain(cls=Logging, output_folder=tmp_path)
    [values] = brain.fit(range(1), loader(TRAIN), sets()).validations
    expected = {
        "clean/loss": loss_on(after(1), CLEAN),
        "noisy/loss": loss_on(after(1), NOISY),
        "clean/target": pytest.approx(joined(CLEAN)[1].mean().item()),
        "noisy/target": pytest.approx(joined(NOISY)[1].mean().item()),
        "clean/twice": 2 * values["loss"],
    }
    expected |= {key: expected[f"clean/{key}"] for key in ("loss", "target", "twice")}
    assert values == {"step": 3, "epoch": 0, **expected}
    row = rows_in(tmp_path)[-1]
    assert {key.removeprefix("valid/"): row[key] for key in row if key.startswith("valid/")} == expected


def test_a_hook_for_one_set_acts_once_on_that_sets_tallies_and_training_keeps_its_bits():
    class ForOneSet(Regressor):
        def on_stage_start(self, stage, epoch=None):
            self.sizes = []

        def compute_objectives(self, predictions, batch, stage):
            self.sizes.append(len(predictions))
            return super().compute_objectives(predictions + 0.01 * torch.randn(1), batch, stage)

        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.hparams.calls.append((stage, stage_loss, self.sizes, self.step))
            self.optimizer.param_groups[0]["lr"] /= 2

    def fit(valid):
        brain = make_brain(mlp(dropout=0.3), cls=ForOneSet, calls=[], callbacks=[EMA(decay=0.5)])
        brain.fit(range(2), loader(TRAIN), valid)
        return brain

    several, single = fit(sets()), fit(loader(CLEAN))
    assert several.hparams.calls == single.hparams.calls
    assert_same(several.modules, single.modules)


def test_a_metric_object_and_a_weighted_value_are_for_each_set_and_a_tally_for_the_first():
    torchmetrics = pytest.importorskip("torchmetrics")

    class Aware(Regressor):
        def on_stage_start(self, stage, epoch=None):
            self.names = []
            self.total = torchmetrics.SumMetric()
            self.log("total", self.total)

        def compute_objectives(self, predictions, batch, stage):
            self.names.append(self.data_name)
            self.total.update(len(predictions))
            self.log("is_noisy", self.data_name == "noisy", weight=1)
            return super().compute_objectives(predictions, batch, stage)

    brain = make_brain(cls=Aware)
    values = brain.fit(range(2), loader(TRAIN), sets()).validations[-1]
    assert [values[name + key] for key in ("total", "is_noisy") for name in ("", "clean/", "noisy/")] == [
        10,
        10,
        12,
        0,
        0,
        1,
    ]
    assert brain.names == ["clean", "clean"]


def test_natural_mistakes_with_several_sets_are_explained():
    class Tallying(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.log("noisy/count", 0)

    with pytest.raises(ValueError, match="valid/noisy/count, but sees the tallies of the first"):
        make_brain(cls=Tallying).fit(range(1), loader(TRAIN), sets())
    with pytest.raises(TypeError, match="a name each"):
        make_brain().fit(range(1), loader(TRAIN), [*sets().values()])
    with pytest.raises(TypeError, match="one test set"):
        make_brain().evaluate(sets())
    brain = make_brain()
    brain.data_name = "my corpus"
    assert "noisy/loss" in brain.fit(range(1), loader(TRAIN), sets()).best() and brain.data_name == "my corpus"


@pytest.mark.parametrize(("key", "steps"), [("loss", [3, 6]), ("noisy/loss", [6])])
def test_a_later_fit_is_compared_with_an_earlier_one_unless_the_set_that_counts_has_changed(key, steps, tmp_path):
    brain = make_brain(checkpointer=Checkpointer(tmp_path), callbacks=[KeepBest(min_key=key)])
    brain.fit(range(1), loader(TRAIN), sets())
    history = brain.fit(range(1, 2), loader(TRAIN), {**sets(), "noisy": loader(NOISY[:1])})
    assert [each["step"] for each in history.validations] == steps


@pytest.mark.parametrize("counts_on", [False, True])
def test_a_fit_whose_checkpoint_is_gone_returns_its_history_all_the_same(counts_on, tmp_path, monkeypatch):
    def program():
        brain = make_brain(checkpointer=Checkpointer(tmp_path))
        return [brain.fit([fit * counts_on], loader(TRAIN), loader(CLEAN)) for fit in range(6)]

    monkeypatch.setattr("brain_core.resume.fits._MOST_KEPT", 2)
    first = program()
    assert len(Checkpointer(tmp_path).list_checkpoints()) < 6
    assert program() == first and [len(each.validations) for each in first] == (
        [*range(1, 7)] if counts_on else [1] * 6
    )


def test_weights_that_are_changed_after_a_fit_are_loaded_without_the_older_averages(tmp_path):
    brain = make_brain(checkpointer=Checkpointer(tmp_path), callbacks=[EMA()])
    brain.fit(range(1), loader(TRAIN))
    with torch.no_grad():
        brain.modules.model[0].weight[0] = 0
    load_weights(model := mlp(seed=1), brain.checkpointer.save_checkpoint().path)
    assert_same(model, brain.modules.model)


def save_on_rank_0(rank, folder):
    class Saving(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage is Stage.VALID:
                self.log("wer", 10 + 20 * rank)
                run_on_main(self.checkpointer.save_checkpoint)

    def command():
        return make_brain(cls=Saving, checkpointer=Checkpointer(folder)).fit(range(1), loader(TRAIN), loader(CLEAN))

    return command().best()["wer"], command().best()["wer"]


def test_a_save_by_rank_0_alone_leaves_the_mean_of_what_the_ranks_have_logged(tmp_path):
    assert run_ranks(save_on_rank_0, 2, tmp_path) == [(20, 20)] * 2


def test_the_callbacks_go_by_a_named_set(tmp_path):
    callbacks = [KeepBest(max_key="noisy/loss"), EarlyStopping(max_key="noisy/loss", patience=2)]
    brain = make_brain(checkpointer=Checkpointer(tmp_path), callbacks=callbacks)
    history = brain.fit(range(1, 30), loader(TRAIN), sets())
    best = history.best(max_key="noisy/loss")
    assert history.validations[-1]["epoch"] == best["epoch"] + 2
    assert brain.evaluate(loader(NOISY), max_key="noisy/loss") == loss_on(after(best["epoch"]), NOISY)


def test_a_bad_example_is_left_out_of_each_set_and_listed_under_its_name(tmp_path):
    dirty = {
        name: loader([with_fault(each[0], "nan example")[:2], *each[1:]]) for name, each in [("a", CLEAN), ("b", NOISY)]
    }
    history = make_brain(output_folder=tmp_path).fit(range(2), loader(TRAIN), {**dirty, "c": loader(CLEAN)})
    for name, ((inputs, targets), *rest) in [("a", CLEAN), ("b", NOISY)]:
        assert history.validations[-1][f"{name}/loss"] == loss_on(after(2), [(inputs[1:], targets[1:]), *rest])
    listed = map(json.loads, (tmp_path / "bad_examples.jsonl").read_text().splitlines())
    assert sorted(each["stage"] for each in listed) == ["valid/a", "valid/b"]


def test_a_further_set_may_be_of_another_scale_without_a_finding(caplog):
    train, clean, far = (
        [(factor * x, y) for x, y in make_batches([32] * 3, seed)] for seed, factor in enumerate([1, 1, 99])
    )
    make_brain().fit(range(1), loader(train), {"clean": loader(clean), "far": loader(far)})
    assert warnings_in(caplog) == []
    make_brain().fit(range(1), loader(train), {"far": loader(far), "clean": loader(clean)})
    assert "validation_scale" in caplog.text


def test_named_tests_and_validations_reach_the_report_as_text(tmp_path):
    brain = make_brain(cls=Logging, output_folder=tmp_path)
    brain.fit(range(2), loader(TRAIN), {"clean": loader(CLEAN), "<b>": loader(NOISY)})
    losses = [brain.evaluate(loader(data), name=name) for name, data in [("<b>", NOISY), (None, CLEAN), ("b", TRAIN)]]
    row = rows_in(tmp_path)[-1]
    tests = {key: row[key] for key in row if key.startswith("test/") and not key.endswith("target")}
    prefixes = ["test/<b>/", "test/", "test/b/"]
    assert tests == {
        at + key: n * loss for at, loss in zip(prefixes, losses, strict=True) for n, key in [(1, "loss"), (2, "twice")]
    }
    page = Page(tmp_path)
    legend = [each.strip() for each in page.charts["Loss"].find("figcaption").itertext() if each.strip()]
    assert legend[1:7] == ["training", "validation <b>", "validation clean", "test", "test <b>", "test b"]
    assert {"target", "twice"} <= page.charts.keys() and not [title for title in page.charts if "/" in title]
    assert "Best validation loss, <b>" in page.text and "Test loss, <b>" in page.text


@pytest.mark.parametrize("name", ["a/b", "", "in_fit", "eval_2"])
def test_a_name_that_metrics_cannot_go_by_is_refused_before_training(name):
    brain = make_brain()
    with pytest.raises(ValueError, match="cannot be named"):
        brain.fit(range(1), loader(TRAIN), {name: loader(CLEAN)})
    with pytest.raises(ValueError, match="cannot be named"):
        brain.evaluate(loader(CLEAN), name=name)
    assert brain.global_step == 0


def on_two_ranks(rank):
    data = {name: torch.utils.data.TensorDataset(*joined(each)) for name, each in [("clean", CLEAN), ("noisy", NOISY)]}
    brain = make_brain(mlp(norm=False), cls=Logging, valid_interval_epochs=2)
    history = brain.fit(
        iter(range(3)), torch.utils.data.TensorDataset(*joined(TRAIN)), data, None, None, {"batch_size": 4}
    )
    return history.validations, brain.modules.model.module


def test_every_rank_returns_the_same_history_of_the_whole_sets():
    (first, model), (second, _) = run_ranks(on_two_ranks, 2)
    assert first == second and [each["epoch"] for each in first] == [1, 2]
    assert (first[-1]["clean/loss"], first[-1]["noisy/loss"]) == (loss_on(model, CLEAN), loss_on(model, NOISY))


# How often


@pytest.mark.parametrize(
    "epochs", [range, EpochCounter, lambda count: iter(range(count))], ids=["range", "counter", "iter"]
)
@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"valid_interval_epochs": 2}, [6, 12, 15]),
        ({"valid_interval_epochs": 0}, [15]),
        ({"valid_interval_epochs": 0, "valid_interval_steps": 4}, [4, 8, 12, 15]),
        ({"valid_interval_epochs": 0, "valid_interval_steps": 5}, [5, 10, 15]),
        ({"valid_interval_epochs": 0, "optimizer_step_limit": 7}, [7]),
        ({"valid_interval_epochs": 0, "debug": True}, [2, 4]),
    ],
)
def test_validations_come_when_they_are_due_and_once_at_the_end(settings, steps, epochs):
    brain = make_brain(**settings)
    assert [each["step"] for each in brain.fit(epochs(5), loader(TRAIN), loader(CLEAN)).validations] == steps


def test_a_hook_that_stops_after_an_epochs_training_gets_a_last_validation():
    class Stopping(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if epoch == 1:
                self.stop_training("enough")

    [only] = (
        make_brain(cls=Stopping, valid_interval_epochs=0)
        .fit(itertools.count(), loader(TRAIN), loader(CLEAN))
        .validations
    )
    assert (only["epoch"], only["loss"]) == (1, loss_on(after(2), CLEAN))


@pytest.mark.parametrize("stage", [Stage.TRAIN, Stage.VALID])
def test_a_signal_before_or_in_the_closing_validation_does_not_lose_it(stage, tmp_path):
    class Signalled(Regressor):
        def compute_forward(self, batch, now):
            if now is stage and self.global_step == 6 and signals:
                signal.raise_signal(signals.pop())
            return super().compute_forward(batch, now)

    def command():
        brain = make_brain(cls=Signalled, checkpointer=Checkpointer(tmp_path), valid_interval_epochs=0)
        return [
            (each["step"], each["noisy/loss"]) for each in brain.fit(iter(range(2)), loader(TRAIN), sets()).validations
        ]

    signals = [signal.SIGTERM]
    with pytest.raises(SystemExit):
        command()
    assert command() == command() == [(6, loss_on(after(2), NOISY))]
