import json
import math
import os
import resource
import signal
import time
import zlib
from pathlib import Path

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, CheckpointError
from brain_core.checkpoints import checksums
from brain_core.checkpoints.errors import NonFiniteState
from tests.checkpoints.parts import Box, assert_same, flip_byte, snapshot, training, truncate
from tests.ranks import CONTEXT

HARMS = pytest.mark.parametrize("harm", [truncate, flip_byte, Path.unlink])


@HARMS
@pytest.mark.parametrize("file", ["optimizer.ckpt", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_and_left_on_disk(tmp_path, caplog, harm, file):
    good = Checkpointer(tmp_path, training(0)).save_checkpoint()
    bad = Checkpointer(tmp_path, training(1)).save_checkpoint()
    harm(bad.path / file)
    fresh = training(2, steps=0)
    checkpointer = Checkpointer(tmp_path, fresh)
    assert checkpointer.recover_if_possible() == good
    assert_same(snapshot(fresh), snapshot(training(0)))
    assert caplog.text.count(f"{bad.path} is damaged: {file}") == 1
    Checkpointer(tmp_path, fresh).save_and_keep_only()
    assert bad.path.exists() and not good.path.exists()


@HARMS
def test_only_damaged_checkpoints_are_an_error_and_not_a_fresh_start(tmp_path, harm):
    checkpointer = Checkpointer(tmp_path, training(0))
    harm(checkpointer.save_checkpoint().paramfiles["model"])
    with pytest.raises(CheckpointError, match=r"(?s)No usable checkpoint.*model\.ckpt"):
        checkpointer.recover_if_possible()


@pytest.mark.parametrize("position", [0, 499, 500, -1])
def test_every_block_of_a_file_is_checked(tmp_path, monkeypatch, position):
    monkeypatch.setattr(checksums, "BLOCK", 500)
    checkpointer = Checkpointer(tmp_path, training(0))
    saved = checkpointer.save_checkpoint()
    flip_byte(saved.paramfiles["model"], position)
    with pytest.raises(CheckpointError, match="fails its checksum"):
        checkpointer.load_checkpoint(saved)


def test_a_damaged_best_does_not_push_out_a_good_one(tmp_path):
    checkpointer = Checkpointer(tmp_path, training(0))
    saved = [checkpointer.save_checkpoint({"loss": loss}) for loss in (1, 2, 3)]
    flip_byte(saved[0].paramfiles["model"])
    checkpointer.save_and_keep_only({"loss": 4}, min_keys=["loss"])
    assert [checkpoint.path.exists() for checkpoint in saved] == [True, True, False]


def test_a_full_disk_loses_nothing(tmp_path):
    box = Box(torch.zeros(10))
    checkpointer = Checkpointer(tmp_path, {"box": box})
    good = checkpointer.save_checkpoint()
    box.value = torch.ones(1 << 24, dtype=torch.uint8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 23, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot save.*File too large.*room"):
            checkpointer.save_and_keep_only()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.iterdir()) == {tmp_path / ".lock", good.path}
    assert checkpointer.recover_if_possible() == good


def test_a_newer_format_is_refused_by_name_rather_than_passed_over(tmp_path):
    checkpointer = Checkpointer(tmp_path, training(0))
    checkpointer.save_checkpoint()
    manifest = checkpointer.save_checkpoint().path / "manifest.json"
    content = {key: value for key, value in json.loads(manifest.read_text()).items() if key != "crc32"} | {"format": 2}
    crc = zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    manifest.write_text(json.dumps(content | {"crc32": crc}))
    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade"):
        checkpointer.recover_if_possible()


class Refuser(Box):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        assert self.value == "mine"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: training(1, width=5), r"'model'.*'0\.weight' has shape \(4, 3\).*\(5, 3\)"),
        (lambda: {"model": nn.Sequential(nn.Linear(3, 4))}, r"'1\.weight' is missing from the module"),
        (lambda: {"optimizer": training(1, width=5)["optimizer"]}, r"'optimizer'.*parameter 0 has shape"),
        (lambda: {"optimizer": torch.optim.AdamW(nn.Linear(3, 4).parameters())}, r"\[6\].*\[2\]"),
        (lambda: {"optimizer": torch.optim.SGD(training(1)["model"].parameters())}, "betas"),
        (lambda: {"box": Refuser("mine")}, "'box'.*AssertionError"),
    ],
)
def test_state_that_does_not_fit_is_named_and_changes_nothing(tmp_path, change, message):
    Checkpointer(tmp_path, training(0) | {"box": Box("other")}).save_checkpoint()
    live = training(1, steps=1) | change()
    before = snapshot(live)
    with pytest.raises(CheckpointError, match=message):
        Checkpointer(tmp_path, live).recover_if_possible()
    assert_same(snapshot(live), before)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(
    ("name", "key", "find"),
    [
        ("model", "0.weight", lambda model: model[0].weight),
        ("model", "1.running_var", lambda model: model[1].running_var),
        ("optimizer", "state/0/exp_avg", lambda optimizer: next(iter(optimizer.state.values()))["exp_avg"]),
        ("box", "value", lambda box: box.value),
    ],
)
def test_state_that_turned_nonfinite_is_not_saved(tmp_path, name, key, find, value):
    live = training(0) | {"box": Box(torch.zeros(2))}
    checkpointer = Checkpointer(tmp_path, live)
    good = checkpointer.save_checkpoint()
    find(live[name]).data.view(-1)[0] = value
    with pytest.raises(NonFiniteState, match=f"'{key}' of '{name}'"):
        checkpointer.save_and_keep_only()
    assert checkpointer.list_checkpoints() == [good]


def test_values_that_were_always_nonfinite_are_saved(tmp_path):
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    model.register_buffer("built_later", None)
    model.register_buffer("overflowing_sum", torch.full((9,), 60000.0).half())
    model.observer = torch.ao.quantization.MinMaxObserver()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(torch.optim.SGD(model.parameters()))
    checkpointer = Checkpointer(tmp_path, {"model": model, "plateau": plateau, "best": Box(torch.tensor(math.inf))})
    model.built_later = model.mask.clone()
    checkpointer.save_checkpoint()

    loaded_later = Checkpointer(tmp_path, {"best": Box(torch.tensor(0.0))})
    loaded_later.recover_if_possible()
    loaded_later.save_checkpoint()

    model.mask[0, 0] = math.nan
    with pytest.raises(NonFiniteState, match=r"'mask'.*NaN"):
        checkpointer.save_checkpoint()


def test_weights_of_several_dtypes_are_checked_inside_autocast(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2).half(), nn.Linear(2, 2))
    checkpointer = Checkpointer(tmp_path, {"model": model})
    with torch.autocast("cpu", torch.bfloat16):
        checkpointer.save_checkpoint()
        model[0].bias.data[0] = math.inf
        with pytest.raises(NonFiniteState, match=r"'0\.bias'"):
            checkpointer.save_checkpoint()


def test_a_parameter_that_was_always_nan_is_not_saved(tmp_path):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, math.nan)
    with pytest.raises(NonFiniteState, match="'bias'"):
        Checkpointer(tmp_path, {"model": model}).save_checkpoint()


def save_until_killed(folder, name, survive):
    """Save generation 2 over generation 1, and be killed instead of one of the calls that change the disk."""

    def fatal(function):
        def call(*args, **kwargs):
            nonlocal survive
            if survive == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            survive -= 1
            return function(*args, **kwargs)

        return call

    os.fsync, os.unlink, torch.save = fatal(os.fsync), fatal(os.unlink), fatal(torch.save)
    Path.rename = fatal(Path.rename)
    Checkpointer(folder, {"a": Box(2), "b": Box(2)}).save_and_keep_only(name=name)


@pytest.mark.parametrize("name", [None, "latest"])
def test_a_kill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path, caplog, name):
    generations = []
    for survive in range(100):
        folder = tmp_path / str(survive)
        a, b = Box(1), Box(1)
        checkpointer = Checkpointer(folder, {"a": a, "b": b})
        checkpointer.save_checkpoint(name=name)
        process = CONTEXT.Process(target=save_until_killed, args=(folder, name, survive))
        process.start()
        process.join(60)
        a.value = b.value = None
        checkpointer.recover_if_possible()
        assert a.value == b.value
        generations.append(a.value)
        checkpointer.save_and_keep_only(name=name)
        assert len(list(folder.iterdir())) == 2  # The lock and one checkpoint: no leftovers.
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
    assert generations == sorted(generations) and generations.count(1) > 3 and generations.count(2) > 3
    assert "damaged" not in caplog.text


def hold_with_a_worker(folder, connection):
    with Checkpointer(folder).claimed():
        Checkpointer(folder).save_checkpoint()
        if os.fork() == 0:
            connection.send(os.getpid())
        time.sleep(60)
        os._exit(0)


def test_a_live_run_keeps_others_out_and_a_dead_one_does_not(tmp_path):
    ours, theirs = CONTEXT.Pipe()
    run = CONTEXT.Process(target=hold_with_a_worker, args=(tmp_path, theirs))
    run.start()
    assert ours.poll(60)
    worker = ours.recv()
    try:
        checkpointer = Checkpointer(tmp_path)
        for change in (checkpointer.save_checkpoint, checkpointer.delete_checkpoints):
            with pytest.raises(CheckpointError, match=f"Another run .process {run.pid} "):
                change()
        assert checkpointer.recover_if_possible() is not None
        run.kill()
        run.join()
        os.kill(worker, 0)  # It has outlived its parent.
        checkpointer.save_checkpoint()
    finally:
        run.kill()
        os.kill(worker, signal.SIGKILL)


def test_a_filesystem_without_locks_gets_one_warning(tmp_path, monkeypatch, caplog):
    def flock(*args):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    checkpointer = Checkpointer(tmp_path)
    assert [checkpointer.save_checkpoint() for _ in range(2)] == checkpointer.list_checkpoints()
    assert caplog.text.count("Cannot lock") == 1
