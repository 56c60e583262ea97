"""What is wrong with a checkpoint folder, or with a manifest, is named truly and as early as it can be known."""

import errno
import json
import logging
import os
import shutil
import tempfile
import zlib
from pathlib import Path

import pytest
from torch import nn

from brain_core import Checkpointer, CheckpointError
from tests.ranks import CONTEXT
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, train, warnings_in

BATCHES = make_batches(4)
NOBODY = 65534


class Meddler(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == 3:
            self.hparams.meddle()


def failure(folder, meddle=lambda: None):
    """The message that a fit fails with, and the steps that it has made by then."""
    brain = make_brain(cls=Meddler, checkpointer=Checkpointer(folder), meddle=meddle, ckpt_interval_steps=2)
    with pytest.raises(CheckpointError) as caught:
        brain.fit(range(2), loader(BATCHES))
    return str(caught.value), brain.global_step


# Manifests


@pytest.fixture
def two_checkpoints(tmp_path):
    """A checkpointer, the older checkpoint, and the newer one's manifest."""
    checkpointer = Checkpointer(tmp_path, {"model": nn.Linear(1, 1)})
    older = checkpointer.save_checkpoint({"unixtime": 1})
    return checkpointer, older, checkpointer.save_checkpoint({"unixtime": 2}).path / "manifest.json"


def test_any_flipped_bit_in_a_manifest_is_damage(two_checkpoints):
    checkpointer, older, manifest = two_checkpoints
    intact = manifest.read_bytes()
    with manifest.open("r+b", buffering=0) as file:
        for at, byte in enumerate(intact):
            for value in [*(byte ^ 1 << bit for bit in range(8)), byte]:
                os.pwrite(file.fileno(), bytes([value]), at)
                assert value == byte or checkpointer.list_checkpoints() == [older], (at, value)
    assert len(checkpointer.list_checkpoints()) == 2


def test_a_run_falls_back_from_a_flipped_format_number(tmp_path, caplog):
    train(BATCHES, checkpointer=Checkpointer(tmp_path), epochs=2)
    manifest = Checkpointer(tmp_path).find_checkpoint().path / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"format": 1', '"format": 3'))
    assert_same(train(BATCHES, checkpointer=Checkpointer(tmp_path), epochs=3).modules, train(BATCHES, epochs=3).modules)
    assert "is damaged" in warnings_in(caplog)[0] and "checksum" in warnings_in(caplog)[0] and manifest.exists()


@pytest.mark.parametrize("has_our_checksum", [True, False])
def test_a_format_that_is_truly_newer_is_refused(two_checkpoints, has_our_checksum):
    checkpointer, _, manifest = two_checkpoints
    content = {"format": 2, "anything": "else"}
    checksum = zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    manifest.write_text(json.dumps(content | {"crc32" if has_our_checksum else "sha256": checksum}))
    with pytest.raises(CheckpointError, match=r"has format 2.*Upgrade"):
        checkpointer.recover_if_possible()


@pytest.mark.parametrize("text", ["", "null", "[]", "1", '"text"', "{}", '{"format": "2"}', "\0" * 300])
def test_a_manifest_of_another_shape_is_damage(two_checkpoints, text):
    checkpointer, older, manifest = two_checkpoints
    manifest.write_text(text)
    assert checkpointer.recover_if_possible() == older


def test_a_deleted_checkpoint_is_not_called_damaged(two_checkpoints):
    checkpointer, older, _ = two_checkpoints
    shutil.rmtree(older.path)
    with pytest.raises(CheckpointError, match="deleted or moved"):
        checkpointer.load_checkpoint(older)


# Folders


@pytest.mark.parametrize("folder", ["file", "file/save", "loop"])
def test_a_path_that_is_no_folder_fails_before_the_first_step(tmp_path, folder):
    (tmp_path / "file").write_text("precious")
    (tmp_path / "loop").symlink_to("loop")
    message, steps = failure(tmp_path / folder)
    assert "is not a folder" in message and str(tmp_path / folder) in message and steps == 0
    assert (tmp_path / "file").read_text() == "precious"


def test_evaluate_does_not_take_a_file_for_an_empty_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="Not a directory"):
        make_brain(checkpointer=Checkpointer(tmp_path / "file")).evaluate(loader(BATCHES))


def test_a_mount_that_cannot_sync_fails_before_the_first_step(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "fsync", refuse)
    message, steps = failure(tmp_path)
    assert "can write, sync and delete" in message and steps == 0
    assert os.listdir(tmp_path) == [".lock"]


@pytest.mark.parametrize("folder", ["disk/save", "link"])
@pytest.mark.parametrize("gone", ["disk", "disk/save"])
def test_a_folder_that_vanishes_is_said_to_have(tmp_path, folder, gone):
    (tmp_path / "link").symlink_to("disk/save")
    message, steps = failure(tmp_path / folder, lambda: shutil.rmtree(tmp_path / gone))
    assert "deleted, moved or unmounted" in message and "untouched" not in message and steps == 4


def test_a_folder_that_vanishes_in_the_middle_of_a_save_is_said_to_have(tmp_path):
    checkpointer = Checkpointer(tmp_path / "save")
    checkpointer.add_recoverable("first", nn.Linear(1, 1), None, lambda *_: shutil.rmtree(tmp_path / "save"))
    checkpointer.add_recoverable("second", nn.Linear(1, 1))
    with pytest.raises(CheckpointError, match="deleted, moved or unmounted"):
        checkpointer.save_checkpoint()


def test_a_folder_that_turns_into_a_file_is_said_to_have(tmp_path):
    folder = tmp_path / "save"
    message, steps = failure(folder, lambda: (shutil.rmtree(folder), folder.touch()))
    assert "Not a directory" in message and steps == 4


# Permissions, which do not bind root


def _unprivileged(check):
    with tempfile.TemporaryDirectory() as scratch:  # The interpreter's files may be closed to others: import first.
        train(BATCHES, checkpointer=Checkpointer(scratch), output_folder=scratch).evaluate(loader(BATCHES))
        train(BATCHES, checkpointer=Checkpointer(scratch), epochs=2)
    if os.getuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch))


def a_new_folder_in_a_read_only_one(root):
    root.chmod(0o555)
    message, steps = failure(root / "save")
    assert "not writable" in message and steps == 0


def a_read_only_folder_whose_lock_is_writable(root):
    train(BATCHES, checkpointer=Checkpointer(root))
    root.chmod(0o555)
    message, steps = failure(root)
    assert "not writable" in message and steps == 0


def a_folder_that_turns_read_only(root):
    message, steps = failure(root, lambda: root.chmod(0o555))
    assert "not writable" in message and steps == 4
    assert [checkpoint.meta["step"] for checkpoint in Checkpointer(root).list_checkpoints()] == [2]


def a_folder_that_cannot_be_listed(root):
    root.chmod(0o333)
    message, steps = failure(root)
    assert "Permission denied" in message and steps == 0


def a_checkpoint_that_cannot_be_read_is_not_passed_over(root):
    train(BATCHES, checkpointer=Checkpointer(root), epochs=2)
    latest = Checkpointer(root).find_checkpoint()
    for path in (latest.path, latest.path / "manifest.json", latest.paramfiles["model"]):
        path.chmod(0)
        message, steps = failure(root)
        path.chmod(0o700)
        assert "Change its permissions" in message and steps == 0


def a_folder_that_cannot_be_entered_is_not_taken_for_empty(root):
    train(BATCHES, checkpointer=Checkpointer(root))
    root.chmod(0o444)
    with pytest.raises(CheckpointError, match="Permission denied"):
        make_brain(checkpointer=Checkpointer(root)).evaluate(loader(BATCHES))


def a_read_only_run_can_be_evaluated(root):
    expected = train(BATCHES, checkpointer=Checkpointer(root), output_folder=root).evaluate(loader(BATCHES))
    for path in [root, *root.rglob("*")]:
        path.chmod(0o555)
    logging.disable()
    assert make_brain(checkpointer=Checkpointer(root), output_folder=root).evaluate(loader(BATCHES)) == expected


@pytest.mark.parametrize(
    "check",
    [
        a_new_folder_in_a_read_only_one,
        a_read_only_folder_whose_lock_is_writable,
        a_folder_that_turns_read_only,
        a_folder_that_cannot_be_listed,
        a_checkpoint_that_cannot_be_read_is_not_passed_over,
        a_folder_that_cannot_be_entered_is_not_taken_for_empty,
        a_read_only_run_can_be_evaluated,
    ],
)
def test_permissions(check):
    process = CONTEXT.Process(target=_unprivileged, args=[check])
    process.start()
    process.join(120)
    status = process.exitcode
    process.kill()
    assert status == 0
