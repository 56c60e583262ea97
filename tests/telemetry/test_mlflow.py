"""MLflowLogger, through the real client and a local database, and how loggers learn of a run's end."""

import json
import math
import os
import shutil
import signal
import sys
from unittest import mock

import optuna
import pytest

from brain_core import Callback, Checkpointer, MLflowLogger, TimeLimit, TrainingDiverged
from brain_core.telemetry import mlflow_logger
from tests.tasks import AlarmAt, loader, make_batches, make_brain


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """The folder of a database, which the logger makes by itself. That takes seconds, so the tests share it."""
    folder = tmp_path_factory.mktemp("mlflow")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    with mock.patch.dict(os.environ, environment, clear=True, MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1"):
        logger = MLflowLogger(folder=folder)
        logger.open(0, None, {})
        logger.close()
        yield folder


@pytest.fixture
def tracker(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Tracker(f"sqlite:///{store / 'mlflow.db'}", tmp_path.name)


class Tracker:
    """One test's experiment."""

    def __init__(self, uri, name):
        import mlflow

        self.uri = uri
        self.name = name
        self.client = mlflow.MlflowClient(uri)

    def logger(self, **settings):
        return MLflowLogger(self.name, tracking_uri=self.uri, **settings)

    def runs(self):
        return self.client.search_runs([self.client.get_experiment_by_name(self.name).experiment_id])

    def curve(self, run, name):
        return sorted((each.step, each.value) for each in self.client.get_metric_history(run.info.run_id, name))


class At(Callback):
    def __init__(self, step, action):
        self.step = step
        self.action = action

    def on_step_end(self, brain, step):
        if brain.global_step == self.step:
            self.action()


def raising(error):
    return {"callbacks": [At(3, mock.Mock(side_effect=error))]}


def brain_with(logger, **hparams):
    checkpointer = Checkpointer("run/checkpoints")
    return make_brain(checkpointer=checkpointer, loggers=[logger], output_folder="run", log_interval=1, **hparams)


def fit(logger, **hparams):
    brain = brain_with(logger, **hparams)
    brain.fit(range(1), loader(make_batches(5)), loader(make_batches(1)))
    return brain


def rows():
    with open("run/metrics.jsonl") as file:
        return [json.loads(line) for line in file]


@pytest.mark.parametrize("is_disk_lost", [False, True])
def test_a_resume_continues_the_run_with_what_metrics_jsonl_holds(tracker, is_disk_lost):
    with pytest.raises(SystemExit):
        fit(tracker.logger(name=7, tags={"seed": 7}), callbacks=[TimeLimit(minutes=0.01)], beam=4, note="a")
    if is_disk_lost:
        shutil.rmtree("run/mlflow")
    statuses = []
    watch = At(3, lambda: statuses.extend(run.info.status for run in tracker.runs()))
    fit(tracker.logger(), callbacks=[watch], beam=8, note="a").evaluate(loader(make_batches(1)))
    (run,) = tracker.runs()
    assert [*statuses, run.info.status] == ["RUNNING", "FINISHED"]
    for name, count in (("train/loss", 5), ("valid/loss", 1), ("test/loss", 1)):
        assert tracker.curve(run, name) == [(row["step"], row[name]) for row in rows() if name in row]
        assert len(tracker.curve(run, name)) == count
    assert (run.data.params["beam"], run.data.params["note"]) == ("4", "a")
    assert run.data.tags == {"mlflow.runName": "7", "seed": "7", "hparams.beam": "8"}
    assert os.listdir() == ["run"]


def test_a_run_that_mlflow_has_lost_goes_on_in_a_new_one(tracker, tmp_path, caplog):
    with pytest.raises(ValueError, match="made up"):
        fit(tracker.logger(), **raising(ValueError("made up")))
    (tmp_path / "run/mlflow/run_id").write_text("0" * 32)
    fit(tracker.logger())
    assert sorted(run.info.status for run in tracker.runs()) == ["FAILED", "FINISHED"]
    assert "MLflow no longer has the run" in caplog.text


@pytest.mark.parametrize(
    ("hparams", "error", "status"),
    [
        (raising(ValueError()), ValueError, "FAILED"),
        ({"guards": [AlarmAt(3, since=2)]}, TrainingDiverged, "FAILED"),
        ({"callbacks": [At(3, lambda: os.kill(os.getpid(), signal.SIGTERM))]}, SystemExit, "KILLED"),
        ({"callbacks": [TimeLimit(minutes=0.01)]}, SystemExit, "KILLED"),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, "KILLED"),
        (raising(optuna.TrialPruned()), optuna.TrialPruned, "FINISHED"),
    ],
)
def test_the_status_says_how_training_ended_even_after_a_test(tracker, hparams, error, status):
    with pytest.raises(error):
        fit(tracker.logger(), ckpt_interval_steps=1, **hparams)
    assert [run.info.status for run in tracker.runs()] == [status]
    brain_with(tracker.logger()).evaluate(loader(make_batches(1)))
    (run,) = tracker.runs()
    assert run.info.status == status
    assert "test/loss" in run.data.metrics


def test_names_and_values_that_mlflow_refuses_are_kept_and_stay_apart(tracker):
    names = ["acc@1", "acc%1", "acc_1", "a//b", "a/../b", "/a", "a/", "..a", ".", "", "größe", "a" * 300, "a" * 301]
    logger = tracker.logger()
    logger.open(0, None, dict.fromkeys(names, "long" * 2000))
    logger.log_metrics({name: number for number, name in enumerate(names)}, 1)
    logger.log_metrics({"nan": math.nan, "inf": math.inf, "flag": True}, 2)
    logger.close()
    (run,) = tracker.runs()
    metrics = run.data.metrics
    assert math.isnan(metrics.pop("nan"))
    assert metrics.pop("inf") > 1e308
    assert metrics.pop("flag") == 1
    assert sorted(metrics.values()) == list(range(len(names)))
    assert metrics.keys() & set(names) == {"acc_1", "größe"}
    assert run.data.params.keys() == metrics.keys()


def test_an_outage_costs_one_wait_and_no_rows(tracker, monkeypatch):
    def time_out(*arguments, **keywords):
        clock.monotonic.return_value += 240
        raise TimeoutError

    clock = mock.Mock(time=lambda: 1.0, **{"monotonic.return_value": 0.0})
    monkeypatch.setattr(mlflow_logger, "time", clock)
    logger = tracker.logger()
    logger.open(0, None, {})
    with mock.patch.object(type(tracker.client), "log_batch", time_out):
        with pytest.raises(TimeoutError):
            logger.log_metrics({"loss": 1.0}, 1)
        logger.log_metrics({"loss": 2.0}, 2)
    clock.monotonic.return_value += 7200
    logger.log_metrics({"loss": 3.0}, 3)
    assert tracker.curve(*tracker.runs(), "loss") == [(1, 1), (2, 2), (3, 3)]


def test_a_missing_package_is_named_when_the_logger_is_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ImportError, match=r'pip install ".\[mlflow\]"'):
        MLflowLogger()


def test_tags_without_values_are_refused():
    with pytest.raises(TypeError, match="tags have names and values"):
        MLflowLogger(tags=["fp16"])


@pytest.mark.parametrize("error", [ValueError("made up"), optuna.TrialPruned()])
def test_a_crash_is_saved_and_told_to_a_users_logger_but_a_pruned_trial_is_not(tmp_path, monkeypatch, caplog, error):
    monkeypatch.chdir(tmp_path)
    logger = mock.Mock(["log_metrics", "note_error", "close"])
    with pytest.raises(type(error)):
        fit(logger, **raising(error))
    is_crash = isinstance(error, ValueError)
    calls = [call for call in logger.mock_calls if call[0] != "log_metrics"]
    assert calls == [mock.call.note_error(error)] * is_crash + [mock.call.close()]
    assert len(Checkpointer("run/checkpoints").list_checkpoints()) == is_crash
    assert ("again to resume" in caplog.text) == is_crash
