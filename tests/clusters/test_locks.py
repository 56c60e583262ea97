"""A node dies and the file server keeps its locks, as under NFSv3. A stopped process stands in for that node."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest

from brain_core import Checkpointer, CheckpointError, start_experiment
from brain_core.checkpoints import lock, lock_holder
from tests.clusters.job import finish, start
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, train

BATCHES = make_batches(6)
FIRST = {"SLURM_JOB_ID": 77, "SLURM_CLUSTER_NAME": "north"}
REQUEUED = FIRST | {"SLURM_RESTART_COUNT": 1}


class Pausing(Regressor):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == self.hparams._pause:
            Path("paused").touch()
            while not Path("go").exists():
                time.sleep(0.01)


def fit(pause=None):
    lock_holder.NOTICE = 0.05
    Path("hparams.yaml").write_text("output_folder: run\nckpt_interval_steps: 2\nlog_interval: 1\n")
    checkpointer = Checkpointer("run/save", remote=Path("remote").absolute().as_uri(), background=False)
    brain = make_brain(cls=Pausing, checkpointer=checkpointer, _pause=pause, **start_experiment(["hparams.yaml"]))
    brain.fit(range(1), loader(BATCHES))


@contextlib.contextmanager
def paused_run(folder, **variables):
    """A run that has saved step 2, and waits inside step 3 for a file named go."""
    process = start(fit, 3, folder=folder, name="first", **variables)
    try:
        while not (folder / "paused").exists():
            assert process.is_alive(), (folder / "first").read_text()
            time.sleep(0.01)
        yield process
    finally:
        process.kill()


def saved_weights(folder):
    model = make_brain().modules.model
    assert Checkpointer(folder / "run/save", {"model": model}).recover_if_possible()
    return model


def test_a_requeued_job_goes_on_in_the_folders_that_its_dead_node_has_locked(tmp_path):
    with paused_run(tmp_path, **FIRST) as first:
        os.kill(first.pid, signal.SIGSTOP)
        assert finish([start(fit, folder=tmp_path, **REQUEUED)]) == [0], (tmp_path / "output").read_text()
    assert_same(saved_weights(tmp_path), train(BATCHES).modules.model)
    assert "Resuming after step 2" in (tmp_path / "run/log.txt").read_text()
    rows = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    assert [row["step"] for row in rows if row["step"]] == [1, 2, 3, 4, 5, 6]


def test_an_attempt_that_slurm_has_wrongly_given_up_on_ends_itself(tmp_path):
    with paused_run(tmp_path, **FIRST) as first:
        assert finish([start(fit, folder=tmp_path, **REQUEUED), first], 60) == [0, 1]
    assert "attempt 2 of job 77 on north has taken over" in (tmp_path / "first").read_text()


def save():
    with pytest.raises(CheckpointError, match=r"Another run .* is using .* delete .*\.lock"):
        Checkpointer("run/save").save_checkpoint()


def test_a_silent_run_keeps_its_folder_from_every_other_job(tmp_path):
    others = [
        {},
        FIRST,
        REQUEUED,
        REQUEUED | {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 2},
        REQUEUED | {"SLURM_CLUSTER_NAME": "nor", "SLURM_RESTART_COUNT": 2},
    ]
    with paused_run(tmp_path, **REQUEUED) as first:
        os.kill(first.pid, signal.SIGSTOP)
        assert finish([start(save, folder=tmp_path, **other) for other in others]) == [0] * len(others)


def find_held():
    assert lock.is_held(Path(lock.METRICS_LOCK))
    with lock.exclusively(Path(lock.METRICS_LOCK)) as is_ours:
        assert not is_ours


def test_a_lock_that_has_passed_from_a_job_to_another_run_stays_with_that_run(tmp_path):
    (tmp_path / lock.METRICS_LOCK).write_text("process 1 on node1, attempt 1 of job 77 on north\n")
    with lock.exclusively(tmp_path / lock.METRICS_LOCK):
        assert finish([start(find_held, folder=tmp_path, **REQUEUED)]) == [0]


def test_a_live_run_whose_lock_was_deleted_leaves_the_folder_to_the_next(tmp_path):
    with paused_run(tmp_path) as first:
        (tmp_path / "run/save/.lock").unlink()
        with (second := Checkpointer(tmp_path / "run/save")).claimed():
            (tmp_path / "go").touch()
            assert finish([first]) == [1]
    assert [each.meta["step"] for each in second.list_checkpoints()] == [2]
    assert f"Another run (process {os.getpid()} " in (tmp_path / "first").read_text()
