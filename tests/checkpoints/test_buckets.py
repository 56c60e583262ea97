"""Storage that renames nothing, or only empty folders, as mounted buckets do."""

import contextlib
import errno
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, CheckpointError, DivergenceGuard, TrainingDiverged
from brain_core.checkpoints.preflight import try_output_folder
from tests.checkpoints.parts import Box
from tests.ranks import run_ranks
from tests.recovery import toy
from tests.tasks import Regressor, assert_same, make_batches, train, warnings_in

BATCHES = make_batches(4)


@contextlib.contextmanager
def bucket(kind="no renames"):
    rename = os.rename

    def renamed(source, target):
        if kind == "no renames":
            raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
        if os.path.isdir(source) and os.listdir(source):  # gcsfuse's answer.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)
        return Path(target)

    with mock.patch("os.rename", renamed), mock.patch.object(Path, "rename", renamed):
        yield


@contextlib.contextmanager
def mountpoint(root):
    """Mountpoint for S3 below ``root``, with deletes allowed. Use it inside ``bucket``, since it renames nothing.

    A folder is only a prefix of its files' keys: it vanishes with the last of them, and ``rmdir`` then fails. A file
    cannot be touched once it exists, nor deleted while it is empty, since it is then uploaded after its close.
    """
    unlink, rmdir, touch = os.unlink, os.rmdir, Path.touch
    refusal = PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    def located(path, dir_fd):
        return Path(path) if dir_fd is None else Path(os.readlink(f"/proc/self/fd/{dir_fd}"), path)

    def unlinked(path, *, dir_fd=None):
        path = located(path, dir_fd)
        if path.is_relative_to(root) and not path.stat().st_size:
            raise refusal
        unlink(path)
        while (path := path.parent) != root and path.is_relative_to(root) and not os.listdir(path):
            rmdir(path)

    def removed(path, *, dir_fd=None):
        if not located(path, dir_fd).exists():
            raise refusal
        rmdir(path, dir_fd=dir_fd)

    def touched(path):
        if path.is_relative_to(root) and path.exists():
            raise refusal
        touch(path)

    if not os.path.isdir("/proc/self/fd"):
        pytest.skip("needs Linux, as Mountpoint does")
    with mock.patch("os.unlink", unlinked), mock.patch("os.rmdir", removed), mock.patch.object(Path, "touch", touched):
        yield


@pytest.fixture(autouse=True, params=["no renames"])
def mount(request):
    with bucket(request.param):
        yield


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("mount", ["no renames", "empty folders only"], indirect=True)
def test_a_run_saves_prunes_and_resumes_without_a_copy(tmp_path, caplog):
    with mock.patch("shutil.copyfile", wraps=shutil.copyfile) as copy:
        train(BATCHES, checkpointer=Checkpointer(tmp_path), epochs=2, ckpt_interval_steps=1)
        resumed = train(BATCHES, checkpointer=Checkpointer(tmp_path), epochs=3)
    assert not [call for call in copy.call_args_list if call.args[0].suffix == ".ckpt"]
    assert_same(resumed.modules, train(BATCHES, epochs=3).modules)
    kept = resumed.checkpointer.list_checkpoints()
    assert [each.meta["step"] for each in kept] == [8, 12] and "damaged" not in caplog.text
    assert names_in(tmp_path) == sorted([".lock", *(each.path.name for each in kept)])


def test_a_run_on_mountpoint_resumes_and_keeps_its_best_and_a_fallback(tmp_path):
    class KeepsOne(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.checkpointer.save_and_keep_only(name="best" if epoch > 2 else None)

    with mountpoint(tmp_path):
        train(BATCHES, cls=KeepsOne, checkpointer=Checkpointer(tmp_path), epochs=3)
        resumed = train(BATCHES, cls=KeepsOne, checkpointer=Checkpointer(tmp_path), epochs=5)
    assert_same(resumed.modules, train(BATCHES, epochs=5).modules)
    assert (tmp_path / "CKPT+best").is_dir() and not list(tmp_path.glob("**/.incomplete-*"))
    assert len(names_in(tmp_path / "fallback")) == 1


def test_an_output_folder_on_mountpoint_passes_its_trial(tmp_path):
    with mountpoint(tmp_path):
        try_output_folder(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_name_used_again_keeps_its_path(tmp_path):
    for value in range(3):
        assert Checkpointer(tmp_path, {"box": Box(value)}).save_checkpoint(name="best").path == tmp_path / "CKPT+best"
        assert Checkpointer(tmp_path, {"box": (box := Box())}).recover_if_possible() and box.value == value
    assert names_in(tmp_path) == [".lock", "CKPT+best"]


@pytest.mark.parametrize("name", [None, "latest"])
@pytest.mark.parametrize("is_first", [True, False])
def test_a_kill_at_any_point_leaves_a_whole_checkpoint_for_either_reader(tmp_path, caplog, name, is_first):
    """A copy of the folder before each change to it is what a kill would have left, or a reader would have seen."""
    live, moments, copying = tmp_path / "live", [], []

    def watched(function):
        def call(*arguments, **keywords):
            if not copying:
                copying.append(True)
                moments.append(shutil.copytree(live, tmp_path / str(len(moments))))
                copying.clear()
            return function(*arguments, **keywords)

        return call

    Checkpointer(tmp_path / "first" if is_first else live, {"a": Box(1), "b": Box(1)}).save_checkpoint(name=name)
    if is_first:  # The process has yet to learn that the folder cannot rename.
        shutil.copytree(tmp_path / "first", live)
    with contextlib.ExitStack() as stack:
        for owner, function in [(os, "fsync"), (os, "unlink"), (os, "rmdir"), (torch, "save"), (Path, "write_bytes")]:
            stack.enter_context(mock.patch.object(owner, function, watched(getattr(owner, function))))
        Checkpointer(live, {"a": Box(2), "b": Box(2)}).save_and_keep_only(name=name)

    generations = []
    for folder in [*moments, live]:
        for meta in folder.glob("CKPT*/CKPT.yaml"):
            assert {"a.ckpt", "b.ckpt", "manifest.json"} < set(names_in(meta.parent))
        checkpointer = Checkpointer(folder, {"a": (a := Box()), "b": (b := Box())})
        assert checkpointer.recover_if_possible() and a.value == b.value
        generations.append(a.value)
        checkpointer.save_and_keep_only(name=name)
        assert len(names_in(folder)) == 2
    assert generations == sorted(generations) and generations.count(1) > 3 and generations.count(2) > 3
    assert not warnings_in(caplog)


def test_a_reader_finds_the_successor_of_a_checkpoint_that_is_being_deleted(tmp_path):
    writer, scandir = Checkpointer(tmp_path, {"box": (box := Box(1))}), os.scandir
    writer.save_checkpoint()

    def list_and_then_save(folder):
        with scandir(folder) as entries, mock.patch("os.scandir", scandir), mock.patch("shutil.rmtree"):
            listed = list(entries)
            if box.value == 1:
                box.value = 2
                writer.save_and_keep_only()
        return contextlib.nullcontext(listed)

    with mock.patch("os.scandir", list_and_then_save):
        found = Checkpointer(tmp_path).list_checkpoints()
    assert len(found) == 1 and found == writer.list_checkpoints()


def test_only_a_marked_checkpoint_without_a_manifest_is_a_leftover(tmp_path, caplog):
    checkpointer = Checkpointer(tmp_path, {"box": Box()})
    damaged, torn, whole = (checkpointer.save_checkpoint(name=name) for name in ("damaged", "torn", "whole"))
    (damaged.path / "manifest.json").unlink()
    (torn.path / "manifest.json").write_text('{"format"')
    for checkpoint in (torn, whole):  # As a backup may have them, if it copied the folder while a run saved.
        (tmp_path / f".incomplete-{checkpoint.path.name}").touch()
    assert checkpointer.list_checkpoints() == [whole]
    checkpointer.delete_checkpoints()
    assert names_in(tmp_path) == [".lock", "CKPT+damaged", "CKPT+whole"]
    assert len(warnings_in(caplog)) == 1 and "CKPT+damaged is damaged" in caplog.text


def test_a_failed_save_leaves_nothing_and_a_failed_copy_loses_nothing(tmp_path):
    full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    checkpointer = Checkpointer(tmp_path, {"box": (box := Box(1))})
    checkpointer.save_checkpoint(name="best")
    box.value = 2
    for failing, folder, value in [("torch.save", "CKPT+best", 1), ("shutil.copyfile", "CKPT+best+00", 2)]:
        with mock.patch(failing, side_effect=full), pytest.raises(CheckpointError, match="No space"):
            checkpointer.save_checkpoint(name="best")
        assert names_in(tmp_path) == [".lock", folder]
        assert Checkpointer(tmp_path, {"box": (loaded := Box())}).recover_if_possible() and loaded.value == value


def test_a_bucket_that_cannot_delete_is_refused_before_the_first_step(tmp_path):
    refusal = PermissionError(errno.EPERM, os.strerror(errno.EPERM))
    brain = toy.toy(tmp_path)
    with mock.patch("os.unlink", side_effect=refusal), pytest.raises(CheckpointError, match="not permitted"):
        toy.fit(brain)
    assert brain.global_step == 0


def test_an_alarm_sets_checkpoints_aside_and_keeps_its_incident(tmp_path):
    settings = {"output_folder": tmp_path, "ckpt_interval_steps": 13, "guards": [DivergenceGuard()]}
    with pytest.raises(TrainingDiverged, match=r"(?s)(?=.*are now in)(?=.*The incident is saved)"):
        toy.fit(toy.toy(tmp_path / "save", toy.rate_from(205), **settings))
    assert list(toy.saved_errors(tmp_path / "save")) == [200]
    assert min(toy.saved_errors(tmp_path / "save" / "set_aside")) > 200
    (bundle,) = (tmp_path / "incidents").iterdir()
    assert "diagnosis.txt" in names_in(bundle)


def save_shards_and_rank_files(rank, folder):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    checkpointer = Checkpointer(folder, {"model": fully_shard(nn.Linear(4, 4))})
    checkpointer.add_recoverable("notes", Box(), None, lambda _, path: path.with_name(f"note{rank}").write_text("x"))
    with bucket(), mountpoint(folder):
        for _ in range(2):
            checkpointer.save_and_keep_only()


def test_ranks_save_shards_and_files_of_their_own(tmp_path):
    run_ranks(save_shards_and_rank_files, 2, tmp_path)
    torch.manual_seed(0)
    expected, loaded = nn.Linear(4, 4), nn.Linear(4, 4)
    found = Checkpointer(tmp_path, {"model": loaded}).recover_if_possible()
    assert_same(loaded, expected)
    assert {"note0", "note1"} < set(names_in(found.path)) and names_in(tmp_path) == [".lock", found.path.name]
