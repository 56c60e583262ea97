"""Evaluating, reporting and replaying leave a live run's files whole, and are not upset by its retention."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, Rollback, Salvage, TensorBoardLogger, cli
from brain_core.checkpoints import loading
from brain_core.checkpoints.manifest import Manifest
from tests.ranks import run_ranks
from tests.tasks import AlarmAt, Regressor, loader, make_batches, make_brain, mlp, train, warnings_in, with_fault

BATCHES = make_batches(4)

SCRIPT = """
import sys
from pathlib import Path

from brain_core import Checkpointer, start_experiment
from tests.tasks import ADAM, Regressor, loader, make_batches, mlp, with_fault


class Task(Regressor):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == 11:
            Path("run/log.txt").read_text()
            print("Waiting", flush=True)
            sys.stdin.readline()


hparams = start_experiment()
batches = make_batches(16)
batches[6] = with_fault(batches[6], "nan gradient")
brain = Task({"model": mlp()}, ADAM, hparams, checkpointer=Checkpointer("run/save"))
brain.fit(range(1), loader(batches))
print("Tested", brain.evaluate(loader(make_batches(2))), "at step", brain.global_step)
"""
HPARAMS = """
device: cpu
output_folder: run
noprogressbar: true
log_interval: 1
ckpt_interval_steps: 2
nonfinite_patience: 0
recovery: !new:brain_core.Rollback {interval: 2, on_disk: true}
"""


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def rows_in(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in Path(folder, name).read_text().splitlines()]


@contextlib.contextmanager
def adding_only(prefix):
    before = files_in("run")
    yield
    assert {name: data for name, data in files_in("run").items() if not name.startswith(prefix)} == before


def test_other_commands_leave_a_live_runs_files_as_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("task.yaml").write_text(HPARAMS)
    command = [sys.executable, "train.py", "task.yaml"]
    with subprocess.Popen(command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as live:
        assert live.stdout.readline() == "Waiting\n"
        kinds = {name.split("/")[0] for name in files_in("run")}
        assert kinds >= {"metrics.jsonl", "log.txt", "hyperparams.yaml", "save", "snapshots", "incidents"}

        with adding_only("history/1/"):
            subprocess.run([*command, "--test_only"], check=True, timeout=120)
        log = Path("run/history/1/log.txt").read_text()
        assert "Another run is live" in log and "not recorded" in log and "at step 10" in log
        assert "test_only: true" in Path("run/history/1/hyperparams.yaml").read_text()

        with adding_only(()):
            assert cli.main(["replay", str(next(Path("run/incidents").glob("0*")))]) == 0
        with adding_only("report.html"):
            assert cli.main(["report", "run"]) == 0
        live.communicate("\n", timeout=120)

    rows = rows_in("run")
    assert live.returncode == 0 and [row["step"] for row in rows] == list(range(1, 17))
    assert [row["step"] for row in rows if "test/loss" in row] == [16]
    assert "--test_only" not in Path("run/log.txt").read_text()


class Watched(Regressor):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == 3:
            self.hparams.visit()


class Recorder:
    def __init__(self):
        self.rows = []

    def log_metrics(self, values, step):
        self.rows.append(values)


@pytest.mark.parametrize("has_checkpointer", [True, False])
def test_evaluate_beside_a_fit_returns_its_result_and_writes_nothing(tmp_path, has_checkpointer, caplog):
    def visit():
        before, recorder = files_in(tmp_path), Recorder()
        checkpointer = Checkpointer(tmp_path / "save") if has_checkpointer else None
        brain = make_brain(checkpointer=checkpointer, output_folder=tmp_path, loggers=[recorder])
        losses.append(brain.evaluate(loader(BATCHES)))
        assert files_in(tmp_path) == before and not recorder.rows

    losses, settings = [], {"output_folder": tmp_path, "log_interval": 1, "ckpt_interval_steps": 2}
    train(BATCHES, cls=Watched, checkpointer=Checkpointer(tmp_path / "save"), visit=visit, **settings)
    assert losses == [(train(BATCHES[:2]) if has_checkpointer else make_brain()).evaluate(loader(BATCHES))]
    assert [row["step"] for row in rows_in(tmp_path)] == [1, 2, 3, 4]
    assert any("not recorded" in warning and "a run is training there" in warning for warning in warnings_in(caplog))


def test_a_fit_that_starts_during_an_evaluation_keeps_all_its_rows(tmp_path):
    def fit(epochs):
        train(BATCHES, checkpointer=Checkpointer(tmp_path / "save"), epochs=epochs, **settings)

    class Slow(Regressor):
        def on_stage_start(self, stage, epoch=None):
            fit(2)

    settings = {"output_folder": tmp_path, "log_interval": 1}
    fit(1)
    make_brain(cls=Slow, checkpointer=Checkpointer(tmp_path / "save"), **settings).evaluate(loader(BATCHES))
    assert [row["step"] for row in rows_in(tmp_path) if "train/loss" in row] == list(range(1, 9))


def test_two_fits_in_one_output_folder_never_share_a_file(tmp_path, caplog):
    def visit():
        train(BATCHES[:1], checkpointer=Checkpointer(tmp_path / "other"), epochs=2, **settings)

    settings = {"output_folder": tmp_path, "log_interval": 1}
    train(BATCHES[:1], checkpointer=Checkpointer(tmp_path / "other"))
    train(BATCHES, cls=Watched, visit=visit, **settings)
    assert [row["step"] for row in rows_in(tmp_path)] == [1, 2, 3, 4]
    assert [row["step"] for row in rows_in(tmp_path / "concurrent/1")] == [1, 2]
    assert any("its own output_folder" in warning for warning in warnings_in(caplog))


def troubled_run(folder, visit):
    """Four steps that leave a bad example, an incident, snapshots and a logger's id. ``visit`` comes in the last."""
    parts = {
        "recovery": Rollback(interval=1, on_disk=True),
        "guards": [AlarmAt(2, since=2)],
        "salvage": Salvage(),
        "loggers": [TensorBoardLogger()],
    }
    batches = [with_fault(BATCHES[0], "nan example")[:2], *BATCHES[1:]]
    return train(batches, mlp(norm=False), cls=Watched, visit=visit, output_folder=folder, log_interval=1, **parts)


def test_a_second_fit_leaves_every_file_of_the_live_run_alone_and_keeps_its_own(tmp_path):
    def kept():  # TensorBoard's writer has a thread of its own.
        return {name: data for name, data in files_in(tmp_path).items() if not re.search("^concurrent|tfevents", name)}

    def visit():
        before = kept()
        assert {name.split("/")[0] for name in before} == kinds
        second.append(troubled_run(tmp_path, lambda: seen.update(os.listdir(tmp_path / "concurrent/1"))))
        assert kept() == before

    kinds = {".metrics.lock", "metrics.jsonl", "bad_examples.jsonl", "incidents", "snapshots", "tensorboard"}
    second, seen = [], set()
    troubled_run(tmp_path, visit)
    assert seen == kinds
    loss = second[0].evaluate(loader(BATCHES))
    assert rows_in(tmp_path / "concurrent/1")[-1]["test/loss"] == loss and "test/loss" not in rows_in(tmp_path)[-1]


def second_fit_on_rank(rank, folder):
    def snapshots():
        torch.distributed.barrier()
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("step-0-*.pt"))
        torch.distributed.barrier()
        seen.append([re.sub(r"step-0-\w+\.", "", name) for name in names])

    def fit(visit):
        train(BATCHES, cls=Watched, visit=visit, output_folder=folder, recovery=Rollback(on_disk=True))

    seen = []
    fit(lambda: fit(snapshots))
    return seen[0]


def test_every_rank_of_a_second_fit_writes_to_its_folder(tmp_path):
    names = [f"{folder}snapshots/rank-{rank}.pt" for folder in ("concurrent/1/", "") for rank in (0, 1)]
    assert run_ranks(second_fit_on_rank, 2, tmp_path) == [names, names]


# A reader while the live run deletes and replaces checkpoints


def parts():
    return {name: nn.Linear(1, 1, bias=False) for name in ("first", "second")}


def race(folder, monkeypatch, moment, name):
    """Save weights of 1, and have a reader find them replaced by 2 just after ``moment`` first comes."""

    def save(value):
        for part in writer.recoverables.values():
            nn.init.constant_(part.weight, value)
        writer.save_and_keep_only(name=name)

    def then_save(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if attribute == "scandir":
            with result:
                result = contextlib.nullcontext(list(result))
        monkeypatch.setattr(owner, attribute, original)
        save(2)
        return result

    writer, (owner, attribute) = Checkpointer(folder, parts()), MOMENTS[moment]
    save(1)
    original = getattr(owner, attribute)
    monkeypatch.setattr(owner, attribute, then_save)


MOMENTS = {
    "listed": (os, "scandir"),
    "manifest read": (json, "loads"),
    "chosen": (Checkpointer, "list_checkpoints"),
    "verified": (Manifest, "verify"),
    "first file read": (loading, "read_state"),
}


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_load_moves_on_to_the_checkpoint_that_has_replaced_its_own(tmp_path, monkeypatch, moment, name, caplog):
    reader = Checkpointer(tmp_path, parts())
    race(tmp_path, monkeypatch, moment, name)
    assert reader.recover_if_possible() == Checkpointer(tmp_path).find_checkpoint()
    assert [part.weight.item() for part in reader.recoverables.values()] == [2, 2]
    assert not warnings_in(caplog)


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize("moment", list(MOMENTS)[:-1])
def test_so_does_an_average(tmp_path, monkeypatch, moment, name, caplog):
    race(tmp_path, monkeypatch, moment, name)
    assert Checkpointer(tmp_path).average_checkpoints("first") == {"weight": torch.tensor([[2.0]])}
    assert not warnings_in(caplog)
