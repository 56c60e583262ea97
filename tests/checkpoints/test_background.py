"""Saves that are written while training goes on. A gate holds the writing thread where a slow disk would."""

import contextlib
import errno
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from brain_core import (
    Callback,
    Checkpointer,
    CheckpointError,
    FullyShard,
    KeepBest,
    Rollback,
    Stage,
    TrainingDiverged,
    run_on_main,
)
from brain_core.checkpoints import lock, saving, staging
from brain_core.checkpoints.writer import wait_for_thread
from brain_core.state.snapshot import Snapshot
from tests import tasks
from tests.checkpoints import test_ranks
from tests.checkpoints.parts import Box, assert_same, flip_byte, snapshot, training
from tests.checkpoints.test_buckets import bucket
from tests.ranks import run_ranks
from tests.tasks import NAN, AlarmAt, Regressor, loader, make_batches, make_brain, train

BATCHES = make_batches(12)


class Gate:
    """Lets the writing thread sync a file only while it is open, or while the main thread waits for that one."""

    def __init__(self):
        self.is_open, self.reached, self.error, self.waits = threading.Event(), threading.Event(), None, 0

    @contextlib.contextmanager
    def installed(self):
        fsync, acquire = os.fsync, threading.Condition.wait

        def held_fsync(descriptor):
            if threading.current_thread().name.startswith("checkpoint"):
                self.reached.set()
                assert self.is_open.wait(60), "Nothing has waited for the save."
                if self.error is not None:
                    raise self.error
            fsync(descriptor)

        def watched_wait(condition, timeout=None):
            frame = sys._getframe()
            while frame and not frame.f_code.co_filename.endswith("writer.py"):
                frame = frame.f_back
            is_for_save = frame and frame.f_code.co_name in ("wait_for_thread", "outcome")
            if not is_for_save or threading.current_thread() is not threading.main_thread() or self.is_open.is_set():
                return acquire(condition, timeout)
            self.waits += 1
            self.is_open.set()
            try:
                return acquire(condition, timeout)
            finally:
                self.is_open.clear()

        with mock.patch("os.fsync", held_fsync), mock.patch.object(threading.Condition, "wait", watched_wait):
            try:
                yield self
            finally:
                self.is_open.set()
                wait_for_thread()


@pytest.fixture
def gate():
    with Gate().installed() as gate:
        yield gate


def on_disk(folder):
    return sorted(path.name for path in folder.glob("CKPT+*"))


def spoil(parts):
    with torch.no_grad():
        for tensor in [*parts["model"].state_dict().values(), *parts["optimizer"].state_dict()["state"][0].values()]:
            tensor.add_(1)
    parts["schedule"].step()


class AtStep(Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, run, step):
        if run.global_step == self.step:
            self.action()


# Without a Brain


def test_the_checkpoint_holds_the_state_as_it_was_at_the_call(tmp_path, gate):
    parts, others = training(0), training(1)
    parts["box"], others["box"] = Box({"list": [1], "array": np.ones(2), "sparse": torch.eye(2).to_sparse()}), Box()
    expected, meta = snapshot({name: parts[name] for name in ("model", "optimizer", "schedule")}), {"rates": [1]}

    def write_state(state, path, write=saving.write_state):
        gate.is_open.wait(60)
        write(state, path)

    with mock.patch.object(saving, "write_state", write_state):
        saved = Checkpointer(tmp_path, parts, background=True).save_checkpoint(meta)
        spoil(parts)
        parts["box"].value["list"].append(2)
        parts["box"].value["array"] += 1
        parts["box"].value["sparse"].mul_(2)
        saved.meta["rates"].append(2)
        assert not on_disk(tmp_path)
        found = Checkpointer(tmp_path, others).recover_if_possible()
    box = others.pop("box").value
    assert_same(snapshot(others), expected)
    assert (box["list"], box["array"].sum(), box["sparse"].sum(), found.meta["rates"]) == ([1], 2, 2, [1])


def test_the_files_are_those_of_a_foreground_save(tmp_path):
    model = nn.Sequential(nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last), nn.Linear(3, 3), nn.Linear(3, 3))
    model[2].weight = model[1].weight
    model[0].bias.requires_grad_(False)
    marked = torch.ones(2)
    marked.note = "mine"
    parts = {"model": model, "box": Box([model[1].bias, marked, torch.Size([2]), 1j, torch.ones(2, dtype=torch.bool)])}
    hooks = {"custom_save_hooks": {"hooked": lambda box, path: path.write_text(box.value)}, "skip_frozen": True}
    hooks["custom_load_hooks"] = {"hooked": print}
    first, second = (
        Checkpointer(tmp_path / str(flag), parts | {"hooked": Box("text")}, background=flag, **hooks).save_checkpoint()
        for flag in (False, True)
    )
    for name in ("model", "box", "hooked"):
        assert second.paramfiles[name].read_bytes() == first.paramfiles[name].read_bytes()


@pytest.mark.parametrize(
    "read",
    [
        lambda checkpointer, saved: saved.path,
        lambda checkpointer, saved: saved.paramfiles,
        lambda checkpointer, saved: pickle.dumps(saved),
        lambda checkpointer, saved: checkpointer.list_checkpoints(),
        lambda checkpointer, saved: checkpointer.find_checkpoint(),
        lambda checkpointer, saved: checkpointer.load_checkpoint(saved),
        lambda checkpointer, saved: checkpointer.recover_if_possible(),
        lambda checkpointer, saved: checkpointer.average_checkpoints("model"),
        lambda checkpointer, saved: checkpointer.delete_checkpoints(),
        lambda checkpointer, saved: checkpointer.save_checkpoint(),
        lambda checkpointer, saved: Checkpointer(checkpointer.checkpoints_dir).list_checkpoints(),
    ],
)
def test_whatever_reads_or_writes_checkpoints_waits(tmp_path, gate, read):
    checkpointer = Checkpointer(tmp_path, training(0), background=True)
    saved = checkpointer.save_checkpoint(name="first")
    assert (gate.waits, on_disk(tmp_path), saved.meta["end-of-epoch"]) == (0, [], True)
    read(checkpointer, saved)
    assert on_disk(tmp_path) == ["CKPT+first"]
    assert saved in checkpointer.list_checkpoints()


def test_the_folder_stays_locked_and_nothing_is_deleted_until_the_new_one_is_whole(tmp_path, gate):
    checkpointer = Checkpointer(tmp_path, training(0), background=True)
    old = checkpointer.save_checkpoint(name="old").path
    gate.reached.clear()
    checkpointer.save_and_keep_only(name="new")
    assert gate.reached.wait(60) and on_disk(tmp_path) == [old.name] and lock.is_held(tmp_path / ".lock")
    checkpointer.list_checkpoints()
    assert on_disk(tmp_path) == ["CKPT+new"] and not lock.is_held(tmp_path / ".lock")


@pytest.mark.parametrize("storage", [contextlib.nullcontext, bucket])
def test_retention_and_names_end_as_in_the_foreground(tmp_path, storage):
    def kept(background):
        checkpointer = Checkpointer(tmp_path / str(background), {"box": Box()}, background=background)
        for epoch, loss in enumerate([3, 1, 4, NAN, 2, 5, 0.5, 6]):
            # The predicate must see this turn's epoch, and not a later one.
            rule = {"min_keys": ["loss"], "ckpt_predicate": lambda each: each.meta["epoch"] > epoch - 3}  # noqa: B023
            checkpointer.save_and_keep_only({"loss": loss, "epoch": epoch}, name=epoch % 5, keep_recent=False, **rule)
        epoch = 100
        return [(each.path.name, each.meta["epoch"]) for each in checkpointer.list_checkpoints()]

    with storage():
        assert kept(True) == kept(False)
    assert sorted(os.listdir(tmp_path / "True")) == sorted(os.listdir(tmp_path / "False"))


def test_a_rule_may_read_the_files_of_the_new_checkpoint(tmp_path, gate):
    box = Box()
    checkpointer = Checkpointer(tmp_path, {"box": box}, background=True)
    for box.value in (2, 3, 1):
        keys = [lambda each: torch.load(each.paramfiles["box"])["value"]]
        checkpointer.save_and_keep_only(name=box.value, keep_recent=False, importance_keys=keys)
    assert [each.path.name for each in checkpointer.list_checkpoints()] == ["CKPT+3"]


def test_a_damaged_checkpoint_pushes_out_no_good_one(tmp_path):
    parts = training(0)
    flip_byte(Checkpointer(tmp_path, parts).save_checkpoint({"loss": 0}, name="bad").paramfiles["model"])
    checkpointer = Checkpointer(tmp_path, parts, background=True)
    for loss in (1, 2):
        checkpointer.save_and_keep_only({"loss": loss}, name=loss, keep_recent=False, min_keys=["loss"])
    checkpointer.list_checkpoints()
    assert on_disk(tmp_path) == ["CKPT+1", "CKPT+bad"]


def test_a_failure_is_logged_and_raised_by_the_next_call_and_loses_nothing(tmp_path, gate, caplog):
    checkpointer = Checkpointer(tmp_path, training(0), background=True)
    old = checkpointer.save_checkpoint().path
    gate.error = OSError(errno.ENOSPC, "No space left on device")
    checkpointer.save_and_keep_only()
    with pytest.raises(CheckpointError, match=r"No space left.*room for one more"):
        checkpointer.find_checkpoint()
    assert sorted(os.listdir(tmp_path)) == [".lock", old.name]
    assert ["No space left" in each.message for each in caplog.records if each.levelno == logging.ERROR] == [True]
    gate.error = None
    assert checkpointer.save_checkpoint().path.exists()


def test_an_error_that_the_checkpoint_has_raised_does_not_hold_up_the_next_save(tmp_path, gate):
    checkpointer = Checkpointer(tmp_path, {"model": nn.Linear(2, 2)}, background=True)
    gate.error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(CheckpointError, match="No space"):
        _ = checkpointer.save_checkpoint().path
    gate.error = None
    assert checkpointer.save_checkpoint().path.is_dir()


def test_evaluate_raises_the_failure_of_the_save_that_it_would_have_chosen(tmp_path, gate):
    brain = train(BATCHES, checkpointer=Checkpointer(tmp_path, background=True))
    assert brain.checkpointer.save_checkpoint({"error": 5.0}).path.is_dir()
    gate.error = OSError(errno.ENOSPC, "No space left on device")
    brain.checkpointer.save_checkpoint({"error": 1.0})
    with pytest.raises(CheckpointError, match="No space"):
        brain.evaluate(loader(BATCHES), min_key="error")


def test_a_change_of_directory_in_mid_write_loses_nothing(tmp_path, gate, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = Checkpointer("saves", {"model": nn.Linear(2, 2)}, background=True).save_checkpoint()
    monkeypatch.chdir(tmp_path.parent)
    assert [saved.path] == [each.path for each in Checkpointer(tmp_path / "saves").list_checkpoints()]


def test_a_save_works_after_the_main_thread_has_ended(tmp_path):
    program = """
import atexit, sys, threading, torch, brain_core
def save(background):
    threading.main_thread().join() if threading.current_thread().name == "late" else None
    brain_core.Checkpointer(sys.argv[1], {"model": torch.nn.Linear(2, 2)}, background=background).save_checkpoint()
threading.Thread(target=save, args=[True], name="late").start()
atexit.register(save, False)
atexit.register(save, True)
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, timeout=120)
    assert len(Checkpointer(tmp_path).list_checkpoints()) == 3


def test_non_finite_state_is_refused_at_once(tmp_path):
    checkpointer = Checkpointer(tmp_path, parts := training(0), background=True)
    parts["model"][0].weight.data[0] = NAN
    with pytest.raises(CheckpointError, match="has come to hold NaN"):
        checkpointer.save_checkpoint()
    assert os.listdir(tmp_path) == [".lock"]


def test_the_buffers_are_allocated_once_in_any_mode(tmp_path):
    checkpointer = Checkpointer(tmp_path, parts := training(0), background=True)
    with torch.inference_mode():
        first = checkpointer.save_checkpoint()
    before = snapshot(parts)
    spoil(parts)
    with mock.patch.object(staging, "_allocate", side_effect=AssertionError):
        second = checkpointer.save_checkpoint()
    for saved, expected in ((first, before), (second, snapshot(parts))):
        assert_same(torch.load(saved.paramfiles["model"]), expected["model"])


def test_python_finishes_the_save_before_it_exits(tmp_path):
    script = f"""
import os, threading, time, torch, brain_core
def late(descriptor, fsync=os.fsync):
    while not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    fsync(descriptor)
checkpointer = brain_core.Checkpointer({str(tmp_path)!r}, {{"model": torch.nn.Linear(2, 2)}}, background=True)
checkpointer.save_checkpoint(name="old").path
os.fsync = late
checkpointer.save_and_keep_only(name="new")
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stderr, on_disk(tmp_path)) == (0, "", ["CKPT+new"])
    assert Checkpointer(tmp_path, {"model": nn.Linear(2, 2)}).recover_if_possible()


ENDS_WITH_A_FAILED_SAVE = """
import atexit, contextlib, errno, os, sys, torch
from unittest import mock
atexit.register(print, "handlers ran", flush=True)
import brain_core
notes = open("notes.txt", "w")
notes.write("never closed")
checkpointer = brain_core.Checkpointer("saves", {"model": torch.nn.Linear(2, 2)}, background=True)
checkpointer.save_checkpoint(name="old").path
os.fsync = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
saved = checkpointer.save_checkpoint(name="new")
with contextlib.suppress(brain_core.CheckpointError):
    exec(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("last_line", "status"),
    [("pass", 120), ("del checkpointer, saved", 120), ("saved.path", 0), ("checkpointer.list_checkpoints()", 0)],
)
def test_a_failure_that_no_call_has_raised_is_the_programs(tmp_path, last_line, status):
    command = [sys.executable, "-c", ENDS_WITH_A_FAILED_SAVE, last_line]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (result.returncode, result.stdout, on_disk(tmp_path / "saves")) == (status, "handlers ran\n", ["CKPT+old"])
    assert "No space left" in result.stderr
    assert (tmp_path / "notes.txt").read_text() == "never closed"


class Listing(torch.utils.data.Dataset):
    def __init__(self, checkpointer):
        self.checkpointer = checkpointer

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return len(self.checkpointer.list_checkpoints())


def test_a_worker_that_is_forked_in_mid_write_neither_hangs_nor_harms_the_file(tmp_path):
    is_writing, may_go_on = threading.Event(), threading.Event()

    def slow_save(state, file, save=torch.save):
        class Slow:
            flush = file.flush

            def write(self, data):
                count = file.write(data)  # Not yet flushed.
                is_writing.set()
                may_go_on.wait(60)
                return count

        save(state, Slow())

    checkpointer = Checkpointer(tmp_path, parts := training(0), background=True)
    with mock.patch("torch.save", slow_save):
        checkpointer.save_checkpoint()
        assert is_writing.wait(60)
        counts = list(
            DataLoader(Listing(checkpointer), None, num_workers=1, multiprocessing_context="fork", timeout=60)
        )
        may_go_on.set()
        Checkpointer(tmp_path, others := training(1)).recover_if_possible()
    assert counts == [0, 0]
    assert_same(snapshot(others), snapshot(parts))


def test_a_thread_of_the_users_may_save(tmp_path):
    checkpointer = Checkpointer(tmp_path, training(0), background=True)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(checkpointer.save_checkpoint).result() == checkpointer.recover_if_possible()


# In a fit


class Saving(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage is Stage.VALID:
            self.checkpointer.save_and_keep_only({"loss": stage_loss, "epoch": epoch}, min_keys=["loss"])


def contents(checkpointer):
    return [
        ({**each.meta, "unixtime": 0}, each.paramfiles["model"].read_bytes(), each.paramfiles["optimizer"].read_bytes())
        for each in checkpointer.list_checkpoints()
    ]


@pytest.mark.parametrize("setup", ["automatic", "hook", "best"])
def test_a_fit_waits_only_for_its_next_save_and_leaves_the_same_checkpoints(tmp_path, gate, setup):
    def fit(background):
        checkpointer = Checkpointer(tmp_path / str(background), background=background)
        waits = []
        callbacks = [AtStep(step, lambda: waits.append(gate.waits)) for step in (4, 5, 9)]
        callbacks += [KeepBest()] if setup == "best" else []
        cls = Saving if setup == "hook" else Regressor
        make_brain(cls=cls, checkpointer=checkpointer, callbacks=callbacks).fit(
            range(3), loader(BATCHES[:4]), loader(BATCHES[4:6])
        )
        assert not list(checkpointer.checkpoints_dir.glob(".incomplete*"))
        return waits, contents(checkpointer)

    (_, expected), (waits, found) = fit(False), fit(True)
    assert waits == [0, 0, 1]
    assert found == expected


def test_a_failure_ends_the_fit_at_the_next_step(tmp_path, gate):
    gate.error = OSError(errno.EIO, "Input/output error")
    checkpointer = Checkpointer(tmp_path, background=True)
    brain = make_brain(checkpointer=checkpointer, ckpt_interval_steps=5, callbacks=[AtStep(7, wait_for_thread)])
    with pytest.raises(CheckpointError, match="Input/output error"):
        brain.fit(range(1), loader(BATCHES))
    assert brain.global_step == 7


def test_a_failure_of_the_last_save_is_the_fits(tmp_path, gate):
    gate.error = OSError(errno.EIO, "Input/output error")
    with pytest.raises(CheckpointError, match="Input/output error"):
        train(BATCHES, checkpointer=Checkpointer(tmp_path, background=True))


@pytest.mark.parametrize("step", [5, 6])
@pytest.mark.parametrize("cause", ["signal", "error"])
def test_a_run_that_is_stopped_has_its_last_step_on_disk(tmp_path, gate, cause, step):
    class Stopping(Regressor):
        def fit_batch(self, batch):
            if self.global_step == step + 1 and cause == "error":
                raise KeyError("mine")
            if self.global_step == step and cause == "signal":
                signal.raise_signal(signal.SIGTERM)
            return super().fit_batch(batch)

    with pytest.raises(SystemExit if cause == "signal" else KeyError):
        train(BATCHES, cls=Stopping, checkpointer=Checkpointer(tmp_path, background=True), ckpt_interval_steps=5)
    assert len(on_disk(tmp_path)) == step - 4 and not list(tmp_path.glob(".incomplete*"))
    assert Checkpointer(tmp_path).find_checkpoint().meta["step"] == step
    tasks.assert_same(train(BATCHES, checkpointer=Checkpointer(tmp_path)).modules, train(BATCHES).modules)


def test_an_alarm_sets_aside_a_bad_checkpoint_that_was_still_being_written(tmp_path, gate):
    checkpointer = Checkpointer(tmp_path, background=True)
    with pytest.raises(TrainingDiverged, match="of step 4"):
        train(BATCHES, checkpointer=checkpointer, ckpt_interval_steps=4, guards=[AlarmAt(9, since=6)])
    assert [each.meta["step"] for each in checkpointer.list_checkpoints()] == [4]
    assert len(on_disk(tmp_path / "set_aside")) == 1


def with_rollback(folder, background, **hparams):
    hparams = {"guards": [AlarmAt(11, since=10)], "ckpt_interval_steps": 4, "output_folder": folder, **hparams}
    checkpointer = Checkpointer(folder / "save", background=background)
    return make_brain(checkpointer=checkpointer, recovery=Rollback(interval=2, keep=3), **hparams)


def test_a_rollback_does_not_wait_and_a_resume_has_the_snapshots(tmp_path, gate):
    (expected := with_rollback(tmp_path / "foreground", False)).fit(range(1), loader(BATCHES))
    waits, threads = [], set()

    def write_snapshot(*args, write=Snapshot.write):
        threads.add(threading.current_thread().name)
        write(*args)

    with mock.patch.object(Snapshot, "write", write_snapshot):
        callbacks = [AtStep(step, lambda: waits.append(gate.waits)) for step in (9, 12)]
        (whole := with_rollback(tmp_path / "whole", True, callbacks=callbacks)).fit(range(1), loader(BATCHES))
    assert waits == [1, 1] and threads == {"checkpoint_0"}
    with pytest.raises(SystemExit):
        stop = AtStep(10, lambda: signal.raise_signal(signal.SIGTERM))
        with_rollback(tmp_path / "stopped", True, callbacks=[stop]).fit(range(1), loader(BATCHES))
    (resumed := with_rollback(tmp_path / "stopped", True)).fit(range(1), loader(BATCHES))
    assert expected.optimizer_step < 11
    tasks.assert_same(whole.modules, expected.modules)
    tasks.assert_same(resumed.modules, expected.modules)


# Several ranks


def save_beside_training(rank, folder):
    states = {}
    with Gate().installed() as gate:
        for layout in ("ddp", "fsdp", "tp"):
            parts = test_ranks.build(layout, seed=0, steps=1)
            checkpointer = Checkpointer(folder / layout, parts, background=True)
            checkpointer.save_checkpoint()
            test_ranks.train(parts, 1)
            checkpointer.save_and_keep_only()
            states[layout] = [test_ranks.whole(parts)]
            test_ranks.train(parts, 1)  # Its collectives run beside those of the save.
            states[layout].append(test_ranks.whole(parts))
            assert len(checkpointer.list_checkpoints()) == len(on_disk(folder / layout)) == 1

        gate.error = OSError(errno.ENOSPC, "No space left on device") if rank == 1 else None
        checkpointer.save_and_keep_only()
        with pytest.raises(CheckpointError, match="No space left"):
            checkpointer.recover_if_possible()
        assert len(os.listdir(folder / "tp")) == 2
        gate.error = None

        alone = Checkpointer(folder / "alone", {"box": Box()}, background=True)
        run_on_main(alone.save_and_keep_only)
        assert len(on_disk(folder / "alone")) == 1
    return states


def test_sharded_state_is_written_beside_training_and_loads_in_one_process(tmp_path):
    test_ranks.load_in(0, tmp_path, ["plain"], run_ranks(save_beside_training, 2, tmp_path)[0])


def fit_on_ranks(rank, folder):
    def fit(name, background, **hparams):
        brain = with_rollback(folder / name, background, parallel=FullyShard(), **hparams)
        brain.fit(range(1), loader(make_batches(12, seed=rank)))
        return run_on_main(lambda: brain.checkpointer.average_checkpoints("model"))

    assert_same(fit("background", True), fit("foreground", False))
    with Gate().installed() as gate:
        gate.error = OSError(errno.EIO, "Input/output error") if rank == 1 else None
        steps = []
        callbacks = [AtStep(5, wait_for_thread), *(AtStep(at, lambda at=at: steps.append(at)) for at in (6, 7))]
        with pytest.raises(CheckpointError, match="Input/output error"):
            fit("failing", True, callbacks=callbacks)
    dist.barrier()
    return steps


def test_ranks_save_the_same_in_a_fit_and_fail_at_the_same_step(tmp_path):
    assert run_ranks(fit_on_ranks, 2, tmp_path, timeout=240) == [[6], [6]]
