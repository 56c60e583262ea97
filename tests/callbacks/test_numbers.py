"""Logged values, metric objects and the counts of batches are right."""

import json
import logging
import signal

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, default_collate

from brain_core import Brain, Checkpointer, DataParallel, Salvage, Stage
from brain_core.config.console import set_up_logging
from tests.ranks import run_ranks
from tests.tasks import (
    ADAM,
    NAN,
    Regressor,
    assert_same,
    joined,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    warnings_in,
)

BATCHES = make_batches(6)
INPUTS, TARGETS = joined(BATCHES)
DATA = TensorDataset(INPUTS, TARGETS)


def column(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


class Logging(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        self.log("target", batch[1].mean())
        self.log("positive", batch[1][batch[1] > 0].mean(), weight=(batch[1] > 0).sum())
        return super().compute_objectives(predictions, batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.log("rank", self.rank)


def logged_run(rank, folder, ranks, sharded):
    brain = make_brain(
        cls=Logging, output_folder=folder, parallel=DataParallel(shard_evaluation=sharded), log_interval=2
    )
    brain.fit(range(1), DATA, DATA, None, {"batch_size": 6 // ranks}, {"batch_size": 17})


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
def test_logged_values_are_weighted_in_evaluation_and_cover_all_ranks(tmp_path, ranks, sharded):
    logged_run(0, tmp_path, 1, False) if ranks == 1 else run_ranks(logged_run, 2, tmp_path, 2, sharded)
    assert column(tmp_path, "valid/target") == pytest.approx([TARGETS.mean().item()], abs=1e-6)
    assert column(tmp_path, "valid/positive") == pytest.approx([TARGETS[TARGETS > 0].mean().item()])
    assert column(tmp_path, "train/target") == pytest.approx(TARGETS.view(3, -1).mean(1).tolist(), abs=1e-6)
    assert column(tmp_path, "valid/rank") == [(ranks - 1) / 2]


class Measuring(Regressor):
    """One collection serves all stages. The other metric is never logged."""

    def __init__(self, *args, **kwargs):
        from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, SpearmanCorrCoef, SumMetric

        super().__init__(*args, **kwargs)
        both = {"mse": MeanSquaredError(), "rmse": MeanSquaredError(squared=False), "rank": SpearmanCorrCoef()}
        self.errors, self.hparams.total, self.own = MetricCollection(both), SumMetric(), MeanAbsoluteError()

    def compute_objectives(self, predictions, batch, stage):
        self.errors(batch[0][:, 0], batch[1][:, 0])
        self.hparams.total.update(len(predictions))
        self.log("errors", self.errors)
        self.log("total", self.hparams.total)
        if stage == Stage.TRAIN:
            self.own.update(batch[0][:, 0], batch[1][:, 0])
        if (stage, self.global_step) == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        return super().compute_objectives(predictions, batch, stage)


def measured_run(rank, folder, ranks, sharded, stops):
    def command(stop=None):
        settings = {"output_folder": folder, "stop": stop, "valid_interval_steps": 4}
        settings["parallel"] = DataParallel(shard_evaluation=sharded)
        brain = make_brain(mlp(norm=False), ADAM, Measuring, Checkpointer(folder / "save"), **settings)
        brain.fit(range(2), dirty, TensorDataset(INPUTS[:5], TARGETS[:5]), None, {"batch_size": 6 // ranks})
        return brain.own.compute().item()

    dirty = TensorDataset(INPUTS.clone(), TARGETS)
    dirty.tensors[0][[0, 20], 0] = NAN
    for stop in stops:
        with pytest.raises(SystemExit):
            command(stop)
    return command()


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (2, False), (2, True)])
def test_metric_objects_through_bad_examples_validations_inside_the_epoch_and_resumes(tmp_path, ranks, sharded):
    arguments = (tmp_path, ranks, sharded, [(Stage.TRAIN, 2), (Stage.VALID, 4), (Stage.TRAIN, 12)])
    own = [measured_run(0, *arguments)] if ranks == 1 else run_ranks(measured_run, 2, *arguments)
    kept = [row for row in range(36) if row not in (0, 20)]
    for stage, rows, count in [("train", kept, 2), ("valid", list(range(5)), 4)]:
        x, y = INPUTS[rows, 0], TARGETS[rows, 0]
        places = torch.stack([x.argsort().argsort(), y.argsort().argsort()]).float()
        expected = {
            "mse": (x - y).square().mean(),
            "rmse": (x - y).square().mean().sqrt(),
            "rank": places.corrcoef()[0, 1],
        }
        for name, value in expected.items():
            assert column(tmp_path, f"{stage}/errors/{name}") == pytest.approx([value.item()] * count, abs=1e-5)
        assert column(tmp_path, f"{stage}/total") == [len(rows)] * count
    assert own == pytest.approx([(INPUTS[kept, 0] - TARGETS[kept, 0]).abs().mean().item()] * ranks)


def weights_of(data, arguments=None, **hparams):
    class Weighing(Brain):
        def evaluate_batch(self, batch, stage):
            weights.append(self.batch_weight(batch))
            return 0.0

    weights = []
    make_brain(cls=Weighing, **hparams).evaluate(data, test_loader_kwargs=arguments)
    return weights


CLIPS = [torch.zeros(length) for length in (16000, 8000, 12000, 9000, 16000)]


@pytest.mark.parametrize("collate", [list, lambda clips: {"clips": clips}, lambda clips: {"clips": clips, "rate": 8}])
@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"batch_sampler": [[0, 1], [2, 3], [4]]}])
@pytest.mark.parametrize("ready", [False, True])
def test_a_last_batch_of_one_clip_weighs_one(caplog, collate, batching, ready):
    arguments = {"collate_fn": collate, **batching}
    assert (weights_of(DataLoader(CLIPS, **arguments)) if ready else weights_of(CLIPS, arguments)) == [2, 2, 1]
    assert warnings_in(caplog) == []


class Own:
    def __init__(self, examples):
        self.inputs, self.targets = default_collate(examples)


class Opaque:
    __slots__ = ("examples",)

    def __init__(self, examples):
        self.examples = examples


def test_a_batch_of_the_users_class_is_counted_or_there_is_one_warning(caplog):
    assert weights_of(DATA, {"batch_size": 16, "collate_fn": Own}) == [16, 16, 4] and warnings_in(caplog) == []
    assert weights_of(DATA, {"batch_size": 16, "collate_fn": Opaque}) == [1, 1, 1]
    [warning] = warnings_in(caplog)
    assert "of type Opaque cannot be counted" in warning and "batch_weight" in warning


def test_time_first_batches_get_a_warning(caplog):
    weights_of(DATA, {"batch_size": 3, "collate_fn": lambda examples: default_collate(examples)[0].T})
    assert ["batch_weight" in line for line in warnings_in(caplog)] == [True]


def readable(examples):
    kept = [each for each in examples if not each[0].isnan().any()]
    return default_collate(kept) if kept else None


class Passing(Regressor):
    def fit_batch(self, batch):
        return None if batch[0].isnan().any() else super().fit_batch(batch)


def passing_run(rank, how, bad, ranks, accumulation):
    data = TensorDataset(INPUTS.clone(), TARGETS)
    data.tensors[0][bad] = NAN
    settings = {
        "grad_accumulation_factor": accumulation,
        "max_grad_norm": None,
        "salvage": how == "salvage" and Salvage(),
    }
    brain = make_brain(mlp(norm=False), cls=Passing if how == "fit_batch" else Regressor, **settings)
    arguments = {"batch_size": 6 // ranks, "collate_fn": None if how == "fit_batch" else readable}
    brain.fit(range(1), data, train_loader_kwargs=arguments)
    loss = brain.evaluate(data, test_loader_kwargs={"batch_size": 1, "collate_fn": readable})
    return [each.detach() for each in brain.modules.parameters()], loss


def passing_runs(rank, cases):
    return [passing_run(rank, *case) for case in cases]


@pytest.mark.parametrize("ranks", [1, 2])
def test_batches_that_are_none_are_passed_over_and_counted(caplog, ranks):
    def rows(*numbers):  # Under ranks, only the second rank's.
        return [row for number in numbers for row in range(6 * number + ranks - 1, 6 * number + 6, ranks)]

    cases = [
        (how, rows(1, 5) if how == "fit_batch" else rows(0, 3, 5), ranks, accumulation)
        for how in ("collator", "fit_batch", "salvage")
        for accumulation in (1, 2)
    ]
    results = passing_runs(0, cases) if ranks == 1 else run_ranks(passing_runs, 2, cases)[1]
    for (_, bad, _, accumulation), result in zip(cases, results, strict=True):
        size, good = 6 * accumulation, [row for row in range(36) if row not in bad]
        windows = [[row for row in good if start <= row < start + size] for start in range(0, 36, size)]
        model = plain_loop([DATA[window] for window in windows if window], mlp(norm=False))[0]
        loss = nn.functional.mse_loss(model(INPUTS[good]), TARGETS[good]).item()
        assert_same(result, ([each.detach() for each in model.parameters()], loss), tolerance=1e-5)
    assert ranks > 1 or "0 skipped so far, 3 batch(es) passed over" in warnings_in(caplog)[0]


def test_an_epoch_of_nothing_but_gaps_is_an_error():
    with pytest.raises(ValueError, match="Every training batch was passed over"):
        make_brain().fit(range(1), DataLoader(DATA, 6, collate_fn=lambda _: None))


def test_data_that_is_all_none_still_drives_a_step_that_makes_its_own():
    class Generating(Regressor):
        def fit_batch(self, batch):
            return super().fit_batch(BATCHES[self.step - 1])

    (brain := make_brain(cls=Generating, max_grad_norm=None)).fit(
        range(1), [None] * 6, None, None, {"batch_size": None}
    )
    assert_same(brain.modules.model, plain_loop(BATCHES)[0])


def test_the_log_has_no_info_lines_of_other_libraries(monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.WARNING)
    set_up_logging()
    for name, path, level, text in [
        ("library", torch.__file__, logging.INFO, "chatter"),
        ("library", torch.__file__, logging.WARNING, "trouble"),
        ("brain_core", torch.__file__, logging.INFO, "ours"),
        ("__main__", __file__, logging.INFO, "the user's"),
    ]:
        logging.root.handle(logging.LogRecord(name, level, path, 1, text, (), None))
    assert [line[9:] for line in capsys.readouterr().err.splitlines()] == ["WARNING: trouble", "ours", "the user's"]
