import math
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from brain_core import Checkpointer, CheckpointError
from tests.checkpoints.parts import Box, assert_same, flip_byte, snapshot, training


def saved_losses(checkpointer):
    return [checkpoint.meta["loss"] for checkpoint in checkpointer.list_checkpoints()]


def test_recovery_restores_every_recoverable(tmp_path):
    trained, fresh = training(0), training(1, steps=0)
    saved = Checkpointer(tmp_path, trained).save_checkpoint({"epoch": 3}, end_of_epoch=False)
    assert Checkpointer(tmp_path, fresh).recover_if_possible() == saved
    assert_same(snapshot(fresh), snapshot(trained))
    assert saved.meta == {"epoch": 3, "end-of-epoch": False, "unixtime": pytest.approx(time.time(), abs=60)}
    assert_same(torch.load(saved.paramfiles["model"], weights_only=True), trained["model"].state_dict())


def test_only_saving_touches_the_disk_and_the_folder_can_be_changed(tmp_path):
    checkpointer = Checkpointer(tmp_path / "first", training(0))
    assert checkpointer.recover_if_possible(min_key="loss") is None
    assert list(tmp_path.iterdir()) == []
    checkpointer.checkpoints_dir = str(tmp_path / "second")
    assert checkpointer.save_checkpoint().path.parent == tmp_path / "second"


def test_names_neither_escape_nor_collide(tmp_path):
    names = ["../up", "/abs", "a/b", "a_b", "A_b", "..", "", "aux", "é" * 300, "nul\0", "manifest.json", "a."]
    checkpointer = Checkpointer(tmp_path / "save", {name: Box(name) for name in names})
    saved = [checkpointer.save_checkpoint({"name": name}, name=name) for name in names]
    assert [path.name for path in tmp_path.iterdir()] == ["save"]
    assert {checkpoint.path.parent for checkpoint in saved} == {tmp_path / "save"}
    assert len({checkpoint.path.name.lower() for checkpoint in checkpointer.list_checkpoints()}) == len(names)
    assert len({path.name.lower() for path in saved[0].paramfiles.values()}) == len(names)
    boxes = {name: Box() for name in names}
    Checkpointer(tmp_path / "save", boxes).recover_if_possible()
    assert [box.value for box in boxes.values()] == names


def test_a_name_used_again_replaces_its_checkpoint(tmp_path):
    checkpointer = Checkpointer(tmp_path, {"box": Box()})
    checkpointer.save_checkpoint({"loss": 1}, name="best")
    assert checkpointer.save_checkpoint({"loss": 2}, name="best").path == tmp_path / "CKPT+best"
    assert saved_losses(checkpointer) == [2]


def test_meta_becomes_plain_values(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    meta = {
        "a": torch.tensor(0.5),
        "b": np.float32(2),
        "c": {"d": np.arange(2)},
        "e": Path("x"),
        "f": math.nan,
    }
    checkpointer.save_checkpoint(meta)
    found = checkpointer.find_checkpoint().meta
    assert repr([found[key] for key in meta]) == "[0.5, 2.0, {'d': [0, 1]}, 'x', nan]"
    with pytest.raises(CheckpointError, match=r"meta\['odd'\].*object"):
        checkpointer.save_checkpoint({"odd": object()})


def test_the_latest_save_is_the_latest_even_if_the_clock_went_back(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_checkpoint({"loss": 1, "unixtime": time.time() + 3600})
    checkpointer.save_and_keep_only({"loss": 2})
    assert saved_losses(checkpointer) == [2]


@pytest.mark.parametrize("seed", range(5))
def test_retention_keeps_the_best_and_the_latest_and_nan_is_never_best(tmp_path, seed):
    rng = np.random.default_rng(seed)
    losses = [math.nan if rng.random() < 0.3 else rng.random() for _ in range(8)] + [0.9, 0.95, math.nan]
    checkpointer = Checkpointer(tmp_path)
    for epoch, loss in enumerate(losses):
        checkpointer.save_and_keep_only({"loss": loss, "epoch": epoch}, num_to_keep=2, min_keys=["loss"])
    best = list(np.argsort(losses)[:2])
    assert {found.meta["epoch"] for found in checkpointer.list_checkpoints()} == {*best, 9, 10}
    assert checkpointer.find_checkpoint(min_key="loss").meta["epoch"] == best[0]
    assert checkpointer.find_checkpoint(max_key="loss").meta["epoch"] != 10
    assert checkpointer.find_checkpoint(lambda found: -found.meta["loss"]).meta["epoch"] == best[0]


def test_a_run_with_only_nan_metrics_keeps_its_latest_checkpoint(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    for epoch in range(3):
        checkpointer.save_and_keep_only({"loss": math.nan, "epoch": epoch}, keep_recent=False, min_keys=["loss"])
    assert [found.meta["epoch"] for found in checkpointer.list_checkpoints()] == [2]
    assert checkpointer.find_checkpoint(min_key="loss") is None


def test_deletion_spares_what_the_predicate_or_the_keys_do_not_cover(tmp_path):
    checkpointer = Checkpointer(tmp_path)
    for loss in range(5):
        checkpointer.save_checkpoint({"loss": loss} | ({"score": loss} if loss else {}))
    checkpointer.delete_checkpoints(
        max_keys=["score"], importance_keys=[], ckpt_predicate=lambda found: found.meta["loss"] != 2
    )
    assert saved_losses(checkpointer) == [0, 2, 4]
    checkpointer.delete_checkpoints(num_to_keep=0)
    assert [path.name for path in tmp_path.iterdir()] == [".lock"]


def test_a_key_that_no_checkpoint_has_is_never_silent(tmp_path, caplog):
    checkpointer = Checkpointer(tmp_path)
    checkpointer.save_and_keep_only({"loss": 1}, min_keys=["los"])
    assert "'los'" in caplog.text
    with pytest.raises(CheckpointError, match=r"'WER'.*'loss'"):
        checkpointer.recover_if_possible(min_key="WER")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.find_checkpoint(max_key="a", min_key="b"), "only one"),
        (lambda c: c.save_and_keep_only(num_to_keep=-1), "negative"),
        (lambda c: c.save_and_keep_only(min_keys="loss"), r"\['loss'\]"),
        (lambda c: c.add_recoverables([Box()]), "map names"),
        (lambda c: c.add_recoverable("box", Box), "instance"),
        (lambda c: (c.add_recoverable("n", 3), c.save_checkpoint()), "'n'.*state_dict"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_saved(tmp_path, call, message):
    checkpointer = Checkpointer(tmp_path)
    with pytest.raises((ValueError, CheckpointError), match=message):
        call(checkpointer)
    assert checkpointer.list_checkpoints() == []


def test_a_missing_recoverable_is_an_error_unless_allowed(tmp_path):
    Checkpointer(tmp_path, {"old": Box(1)}).save_checkpoint()
    strict = Checkpointer(tmp_path, {"old": Box(), "new": Box()})
    with pytest.raises(CheckpointError, match=r"lacks \['new'\]"):
        strict.recover_if_possible()
    assert strict.recoverables["old"].value is None
    strict.add_recoverable("new", Box(), optional_load=True)
    for checkpointer in (
        strict,
        Checkpointer(tmp_path, {"old": Box(), "new": Box()}, allow_partial_load=True),
    ):
        checkpointer.recover_if_possible()
        assert checkpointer.recoverables["old"].value == 1


def test_averaging_takes_the_best_intact_checkpoints(tmp_path):
    checkpointer, states = Checkpointer(tmp_path), []
    for loss in range(4):
        model = training(loss, steps=loss + 1)["model"]
        checkpointer.add_recoverable("model", model)
        states.append(model.state_dict())
        checkpointer.save_checkpoint({"loss": loss})
    flip_byte(checkpointer.find_checkpoint(min_key="loss").paramfiles["model"])
    mean = checkpointer.average_checkpoints("model", min_key="loss", max_num_checkpoints=2)
    assert_same(mean.pop("1.num_batches_tracked"), torch.tensor(2))
    assert_same(mean, {key: (states[1][key] + states[2][key]) / 2 for key in mean})


def test_averaging_half_precision_does_not_overflow(tmp_path):
    model = nn.Linear(1, 1).half()
    checkpointer = Checkpointer(tmp_path, {"model": model})
    for value in (40960, 49152):
        nn.init.constant_(model.weight, value)
        checkpointer.save_checkpoint()
    assert_same(checkpointer.average_checkpoints("model")["weight"], torch.tensor([[45056.0]]).half())
    checkpointer.add_recoverable("model", nn.Linear(2, 1))
    checkpointer.save_checkpoint()
    with pytest.raises(CheckpointError, match="differ in 'weight'"):
        checkpointer.average_checkpoints("model")
