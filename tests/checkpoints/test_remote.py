"""``Checkpointer(remote=)``: with s3fs against a real server, and with a folder for what any storage does alike."""

import copy
import json
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from torch import nn
from torch.distributed.tensor import DTensor

from brain_core import (
    Callback,
    Checkpointer,
    CheckpointError,
    FullyShard,
    KeepBest,
    Rollback,
    TrainingDiverged,
    seed_everything,
)
from brain_core.checkpoints.remote import uploader
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.remote.upload import Upload
from brain_core.resume.good import set_aside
from tests.checkpoints import s3
from tests.checkpoints.parts import flip_byte
from tests.ranks import CONTEXT, run_ranks
from tests.scripts import run_script
from tests.tasks import AlarmAt, Regressor, assert_same, make_batches, make_brain, mlp, warnings_in

EXAMPLES = list(zip(*make_batches([24])[0], strict=True))  # Six steps an epoch.
BATCHES = {"batch_size": 4}


class Noisy(Regressor):
    """It draws from Python's generator, which a storage driver might draw from too."""

    def compute_forward(self, batch, stage):
        return super().compute_forward(batch, stage) + (random.random() / 10 if self.modules.training else 0)


class At(Callback):
    def __init__(self, actions):
        self._actions = actions

    def on_step_end(self, run, step):
        self._actions.get(run.global_step, bool)()


def build(disk, remote=None, at=None, **hparams):
    seed_everything(0)
    checkpointer = Checkpointer(disk / "save", remote=remote)
    hparams = {"output_folder": str(disk), "ckpt_interval_steps": 4, "log_interval": 1, "checks": False, **hparams}
    callbacks = [KeepBest(min_key="loss"), At(at or {})]
    model = mlp(norm=False, dropout=0.2)
    return make_brain(model, cls=Noisy, checkpointer=checkpointer, callbacks=callbacks, **hparams)


def train(brain):
    brain.fit(range(2), EXAMPLES, EXAMPLES, None, {**BATCHES, "shuffle": True}, BATCHES)
    return brain


def fit(*args, **kwargs):
    return train(build(*args, **kwargs))


def outcome(brain):
    """The weights, and the curves in the run's file of metrics."""
    state = brain.modules.state_dict()
    weights = {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in state.items()}
    rows = map(json.loads, Path(brain.output_folder, "metrics.jsonl").read_text().splitlines())
    keys = ("train/loss", "valid/loss")
    return weights, {(row["step"], key): row[key] for row in rows for key in keys if key in row}


def steps_on(remote, disk):
    """The steps of the automatic checkpoints that an empty disk gets."""
    found = Checkpointer(disk, remote=remote).list_checkpoints()
    return [each.meta["step"] for each in found if "brain_intra_epoch_ckpt" in each.meta]


def settle(checkpointer):
    checkpointer.list_checkpoints()
    checkpointer.mirror.uploader.wait()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def files_in(*folders):
    return {path: path.read_bytes() for folder in folders for path in folder.rglob("*") if path.is_file()}


def crash():
    raise CheckpointError("made up")  # Of all errors, this one saves nothing.


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    result = outcome(fit(tmp_path_factory.mktemp("uninterrupted")))
    assert len(result[1]) == 14
    return result


@pytest.fixture(scope="module")
def _server():
    with s3.serving() as server:
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.before = None


@pytest.fixture
def bucket(server, tmp_path):
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def folder(tmp_path):
    return (tmp_path / "remote").as_uri()


# Against the server


def fit_in_a_process(variables, disk, remote):
    s3.confine(variables)
    brain = build(disk, remote, {5: lambda: settle(brain.checkpointer)})
    train(brain)


def test_a_run_that_is_killed_in_an_upload_resumes_on_an_empty_disk(server, bucket, tmp_path, uninterrupted):
    process = CONTEXT.Process(target=fit_in_a_process, args=(s3.environment(server.port), tmp_path / "first", bucket))
    optimizers = []

    def kill_in_the_second_checkpoint(method, path):
        if method == "PUT" and path.endswith("optimizer.ckpt") and (optimizers.append(path) or len(optimizers) == 2):
            process.kill()

    server.before = kill_in_the_second_checkpoint
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL, process.kill()
    server.before = None
    assert len(server.client.glob(f"{bucket}/CKPT*/brain.ckpt")) == 2
    assert len(server.client.glob(f"{bucket}/CKPT*/manifest.json")) == 1

    seen = []
    brain = fit(tmp_path / "second", bucket, {step: lambda step=step: seen.append(step) for step in range(13)})
    assert seen == list(range(5, 13))
    assert_same(outcome(brain), uninterrupted)
    # Retention has followed, and the half of a checkpoint has gone.
    kept = [(each.path / "manifest.json").read_bytes() for each in brain.checkpointer.list_checkpoints()]
    folders = server.client.glob(f"{bucket}/CKPT*")
    assert sorted(server.client.cat(f"{each}/manifest.json") for each in folders) == sorted(kept)


def test_a_signal_uploads_its_checkpoint_before_the_run_exits(server, bucket, tmp_path, uninterrupted):
    with pytest.raises(SystemExit, match="143"):
        fit(tmp_path / "first", bucket, {3: lambda: signal.raise_signal(signal.SIGTERM)})
    assert len(server.client.glob(f"{bucket}/CKPT*/manifest.json")) == 1
    assert steps_on(bucket, tmp_path / "look") == [3]
    assert_same(outcome(fit(tmp_path / "second", bucket)), uninterrupted)


def test_an_outage_stops_nothing_deletes_nothing_and_is_made_up_for(server, bucket, tmp_path, uninterrupted, caplog):
    def go_down():
        settle(brain.checkpointer)
        server.stop()

    def come_back():
        until(lambda: any("keep trying" in each for each in warnings_in(caplog)))
        server.before = lambda method, path: method == "PUT" and "403 Forbidden"
        server.start()
        assert steps_on(bucket, tmp_path / "meanwhile") == [2, 4]
        assert min(each.meta["step"] for each in brain.checkpointer.list_checkpoints()) > 4
        server.before = None

    brain = build(tmp_path / "first", bucket, {5: go_down, 11: come_back}, ckpt_interval_steps=2)
    assert_same(outcome(train(brain)), uninterrupted)
    assert not any(s3.SECRET in each for each in warnings_in(caplog))
    assert_same(outcome(fit(tmp_path / "second", bucket, {12: crash})), uninterrupted)


def test_a_run_whose_last_checkpoint_is_not_uploaded_fails(server, bucket, tmp_path, uninterrupted, monkeypatch):
    def refuse():
        server.before = lambda method, path: "403 Forbidden"

    monkeypatch.setattr(uploader, "PATIENCE", 0)
    brain = build(tmp_path / "first", bucket, {1: refuse})
    with pytest.raises(CheckpointError, match="saved on this disk, but cannot be uploaded") as error:
        train(brain)
    assert brain.global_step == 12 and s3.SECRET not in str(error.value)
    upload = brain.checkpointer.mirror._upload  # Its thread would end with the process, and must deliver nothing.
    with upload.lock:
        upload.folder = upload.output_folder = tmp_path / "ended"
    server.before = None
    settle(brain.checkpointer)
    assert steps_on(bucket, tmp_path / "look") == []
    fit(tmp_path / "first", bucket, {12: crash})  # As the error advises.
    assert_same(outcome(fit(tmp_path / "second", bucket, {12: crash})), uninterrupted)


@pytest.mark.parametrize("refused", ["no bucket", "GET", "PUT", "DELETE"])
def test_a_wrong_bucket_or_key_is_an_error_before_the_first_step(server, bucket, tmp_path, refused):
    server.before = lambda method, path: method == refused and "403 Forbidden"
    with pytest.raises(CheckpointError, match=r"the remote s3://.*Check the URL, the credentials") as error:
        fit(tmp_path, "s3://mistyped/run" if refused == "no bucket" else bucket, {1: crash})
    assert s3.SECRET not in str(error.value) and error.value.__cause__ is None
    server.before = None
    assert server.client.ls("") == ["bucket"]


def test_a_listing_that_is_not_found_is_no_empty_remote(server, bucket, tmp_path):
    def not_found(request, respond, real=server._moto):
        if "list-type" not in request["QUERY_STRING"]:
            return real(request, respond)
        respond("404 Not Found", [("Content-Type", "text/plain")])
        return [b"404 page not found"]

    with pytest.MonkeyPatch.context() as patch, pytest.raises(CheckpointError, match="Cannot download"):
        patch.setattr(server, "_moto", not_found)
        Checkpointer(tmp_path, remote=bucket).recover_if_possible()
    with pytest.raises(CheckpointError, match="Cannot download from the remote s3://mistyped"):
        Checkpointer(tmp_path, remote="s3://mistyped/run").recover_if_possible()


def test_double_slashes_in_a_url_hide_nothing(server, tmp_path):
    checkpointer, save = numbered(tmp_path / "disk", "s3://bucket//double//slashes")
    save(1)
    settle(checkpointer)
    assert numbers_on("s3://bucket//double//slashes", tmp_path / "look") == [1]


def test_a_debug_run_never_touches_the_remote(server, bucket, tmp_path):
    requests = []
    server.before = lambda method, path: requests.append(path)
    fit(tmp_path, bucket, debug=True).evaluate(EXAMPLES, test_loader_kwargs=BATCHES)
    assert requests == []


def on_two_ranks(rank, variables, root, remote):
    s3.confine(variables)
    results = {}
    for plan in ("ddp", "fsdp"):

        def run(disk, *args, plan=plan):
            parallel = FullyShard() if plan == "fsdp" else None
            return fit(root / plan / disk, *args, parallel=parallel, ckpt_interval_steps=None)

        expected = outcome(run("uninterrupted"))
        with pytest.raises(SystemExit, match="143"):
            run("first", f"{remote}/{plan}", {3: lambda: rank and signal.raise_signal(signal.SIGTERM)})
        # A launcher kills rank 0 once rank 1 has left, so the upload must be over by now.
        manifests = [name for name in Remote(f"{remote}/{plan}").sizes() if name.endswith("manifest.json")]
        resumed = run("second", f"{remote}/{plan}", {1: crash})
        results[plan] = len(manifests), outcome(resumed), expected

    def fail():  # The first rank to fail saves for all.
        if not rank:
            until(lambda: any((root / "failed/save").glob("CKPT*")))
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        fit(root / "failed", f"{remote}/failed", {2: fail})
    assert steps_on(f"{remote}/failed", root / f"look{rank}") == [2]
    return results


def test_two_ranks_resume_on_an_empty_disk(server, bucket, tmp_path):
    results = run_ranks(on_two_ranks, 2, s3.environment(server.port), tmp_path, bucket)
    for manifests, *_ in (*results[0].values(), *results[1].values()):
        assert manifests == 1
    for _, resumed, expected in results[0].values():
        assert_same(resumed, expected)
    assert server.client.glob(f"{bucket}/fsdp/CKPT*/*/__1_0.distcp")


# Against a folder


def test_an_empty_disk_tests_the_best_checkpoint_and_writes_nothing(folder, tmp_path):
    loss = fit(tmp_path / "first", folder).evaluate(EXAMPLES, min_key="loss", test_loader_kwargs=BATCHES)
    before = files_in(tmp_path / "remote")
    assert json.loads(before[tmp_path / "remote/run/metrics.jsonl"].splitlines()[-1])["test/loss"] == loss
    tester = fit(tmp_path / "second", folder, test_only=True)
    assert tester.evaluate(EXAMPLES, min_key="loss", test_loader_kwargs=BATCHES) == loss
    assert files_in(tmp_path / "remote") == before


@pytest.mark.parametrize("looks_early", [False, True])
def test_a_disk_that_is_behind_catches_up(folder, tmp_path, uninterrupted, looks_early):
    for disk, step in (("first", 5), ("second", 9)):
        with pytest.raises(CheckpointError, match="made up"):
            fit(tmp_path / disk, folder, {step: crash})
    if looks_early:  # Only a Brain knows where the metrics go.
        Checkpointer(tmp_path / "first/save", remote=folder).list_checkpoints()
    assert_same(outcome(fit(tmp_path / "first", folder, {8: crash})), uninterrupted)


def test_a_rollback_after_the_resume_finds_its_snapshot(folder, tmp_path):
    def run(disk, *args):
        return fit(tmp_path / disk, *args, recovery=Rollback(interval=2), guards=[AlarmAt(10, since=5)])

    with pytest.raises(CheckpointError, match="made up"):
        run("first", folder, {9: crash})
    assert_same(outcome(run("second", folder, {8: crash})), outcome(run("uninterrupted")))
    names = [sorted(path.name for path in (tmp_path / each).glob("snapshots/*")) for each in ("second", "remote/run")]
    assert names[0] == names[1]


def test_what_an_alarm_sets_aside_stays_on_the_remote_and_is_not_resumed_from(folder, tmp_path):
    uploading = dict.fromkeys(range(12), lambda: settle(brain.checkpointer))
    brain = build(tmp_path / "first", folder, uploading, guards=[AlarmAt(11, since=5)])
    with pytest.raises(TrainingDiverged, match="set_aside"):
        train(brain)
    aside = list((tmp_path / "first/save/set_aside").iterdir())
    assert len(aside) == len(list((tmp_path / "remote").glob("CKPT*/.set_aside"))) > 0
    assert steps_on(folder, tmp_path / "look") == [4]


def numbered(disk, remote):
    """A checkpointer, and a function that saves a number with it."""
    model = nn.Linear(1, 1)
    checkpointer = Checkpointer(disk, {"model": model}, remote=remote)

    def save(number, **options):
        nn.init.constant_(model.weight, number)
        checkpointer.save_and_keep_only({"number": number}, **options)
        checkpointer.list_checkpoints()

    return checkpointer, save


def numbers_on(remote, disk):
    checkpointer, _ = numbered(disk, remote)
    found = []
    for checkpoint in checkpointer.list_checkpoints():
        checkpointer.load_checkpoint(checkpoint)
        found.append(checkpointer.recoverables["model"].weight.item())
    return found


@pytest.mark.parametrize("name", [None, "latest"])
def test_the_remote_has_a_whole_checkpoint_after_every_operation(folder, tmp_path, monkeypatch, name):
    """Each upload is overtaken by two more saves, so its checkpoint is deleted from the disk on the way."""
    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(0, name=name)
    settle(checkpointer)
    moments = []
    uploading = threading.Semaphore(0)
    go_on = threading.Semaphore(0)

    def watched(method):
        def call(remote, *args):
            if method.__name__ == "upload":
                uploading.release()
                assert go_on.acquire(timeout=60)
            for each in ([[one]] for one in args[0]) if method.__name__ == "delete" else [args]:
                method(remote, *each)
                moments.append(shutil.copytree(tmp_path / "remote", tmp_path / f"moment{len(moments)}"))

        return call

    for method in (Remote.upload, Remote.write, Remote.delete):
        monkeypatch.setattr(Remote, method.__name__, watched(method))
    save(1, name=name)
    for number in (2, 4):
        assert uploading.acquire(timeout=60)
        save(number, name=name)
        save(number + 1, name=name)
        go_on.release()
    go_on.release()
    settle(checkpointer)
    latest = [numbers_on(moment.as_uri(), tmp_path / f"from_{moment.name}")[-1] for moment in moments]
    assert latest == sorted(latest) and set(latest) == {0, 1, 3, 5}
    assert len(list((tmp_path / "remote").glob("CKPT*"))) == 1


def test_only_retention_deletes_from_the_remote(folder, tmp_path):
    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(1, num_to_keep=2)
    settle(checkpointer)
    shutil.rmtree(tmp_path / "disk")
    save(2, num_to_keep=2)
    settle(checkpointer)
    checkpointer.delete_checkpoints(num_to_keep=0)
    settle(checkpointer)
    assert numbers_on(folder, tmp_path / "look") == [1, 2]


def test_a_damaged_copy_is_passed_over_for_the_fallback_and_never_for_a_fresh_start(folder, tmp_path):
    class Saving(Callback):
        def on_step_end(self, run, step):
            checkpointer.save_and_keep_only({"step": run.global_step})
            settle(checkpointer)

    checkpointer = Checkpointer(tmp_path / "disk", remote=folder)
    brain = make_brain(checkpointer=checkpointer, callbacks=[Saving(), At({3: crash})], checks=False)
    with pytest.raises(CheckpointError, match="made up"):
        brain.fit(range(1), EXAMPLES, train_loader_kwargs=BATCHES)

    def recover(disk):
        return Checkpointer(tmp_path / disk, {"model": mlp()}, remote=folder).recover_if_possible().meta["step"]

    assert [each.meta["step"] for each in Checkpointer(tmp_path / "look", remote=folder).list_checkpoints()] == [3]
    latest, fallback = sorted((tmp_path / "remote").glob("CKPT*"), key=lambda path: (path / ".fallback").exists())
    flip_byte(latest / "model.ckpt")
    assert recover("second") == 2
    flip_byte(fallback / "manifest.json")
    with pytest.raises(CheckpointError, match="No usable checkpoint"):
        recover("third")


@pytest.mark.parametrize("error", [OSError, FileNotFoundError])
def test_a_subfolder_that_cannot_be_listed_is_an_error(folder, tmp_path, monkeypatch, error):
    def ls(fs, path, real=LocalFileSystem.ls, **options):
        if "CKPT" in path:
            raise error("made up")
        return real(fs, path, **options)

    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(1)
    settle(checkpointer)
    monkeypatch.setattr(LocalFileSystem, "ls", ls)
    with pytest.raises(CheckpointError, match=r"Cannot download.*made up"):
        numbers_on(folder, tmp_path / "look")


def test_a_remote_that_could_not_be_resumed_from_is_an_error_before_the_first_step(folder, tmp_path, monkeypatch):
    def deny(*_):
        raise PermissionError("Access Denied")

    monkeypatch.setattr(LocalFileSystem, "cat_file", deny)
    with pytest.raises(CheckpointError, match="Access Denied"):
        fit(tmp_path / "disk", folder, {1: crash})


def test_a_remote_that_lists_nothing_is_an_error_before_the_first_step(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(Remote, "sizes", lambda remote: {})
    with pytest.raises(CheckpointError, match="listing lacks a file"):
        fit(tmp_path / "disk", folder, {1: crash})


def test_a_start_that_has_missed_the_run_does_not_supersede_it(folder, tmp_path, monkeypatch):
    checkpointer, save = numbered(tmp_path / "first", folder)
    save(1)
    settle(checkpointer)
    before = files_in(tmp_path / "remote")
    listings = [{}]
    monkeypatch.setattr(Remote, "sizes", lambda remote, real=Remote.sizes: listings.pop() if listings else real(remote))
    with pytest.raises(CheckpointError, match="holds another run"):
        fit(tmp_path / "second", folder, {1: crash})
    assert files_in(tmp_path / "remote") == before


@pytest.mark.parametrize("has_had_a_remote", [False, True])
def test_two_runs_never_merge(folder, tmp_path, has_had_a_remote):
    numbered(tmp_path / "mine", f"{folder}_mine" if has_had_a_remote else None)[1](1, name="best")
    theirs, save = numbered(tmp_path / "theirs", folder)
    save(2, name="best")
    settle(theirs)
    until(lambda: not has_had_a_remote or any(tmp_path.glob("remote_mine/*/manifest.json")))
    before = files_in(tmp_path / "mine", tmp_path / "remote")
    mine = Checkpointer(tmp_path / "mine", remote=folder)
    for use in (mine.list_checkpoints, mine.recover_if_possible, mine.save_checkpoint):
        with pytest.raises(CheckpointError, match="holds another run"):
            use()
    assert files_in(tmp_path / "mine", tmp_path / "remote") == before


def test_messages_say_what_the_remote_holds(folder, tmp_path, caplog):
    caplog.set_level("INFO", "brain_core")
    with pytest.raises(CheckpointError, match=rf"no checkpoint in .*{re.escape(folder)}"):
        build(tmp_path / "tester", folder, test_only=True).evaluate(EXAMPLES, test_loader_kwargs=BATCHES)
    fit(tmp_path / "first", folder, width=1)
    assert f"No run was found on the remote {folder}, so this one starts afresh" in caplog.text
    with pytest.raises(CheckpointError, match=rf"{re.escape(folder)}\) has finished.*folder and a remote"):
        fit(tmp_path / "second", folder, width=2)
    assert f"The run comes from the remote {folder}" in caplog.text


def test_a_disk_that_is_not_mounted_is_an_error_and_costs_no_save(tmp_path, caplog):
    remote = (tmp_path / "my mount/run").as_uri()
    checkpointer, save = numbered(tmp_path / "disk", remote)
    with pytest.raises(CheckpointError, match=r"no folder .*mount; mount it"):
        checkpointer.recover_if_possible()
    save(1)
    until(lambda: any("keep trying" in each for each in warnings_in(caplog)))
    assert numbers_on(None, tmp_path / "disk") == [1] and not (tmp_path / "my mount").exists()
    (tmp_path / "my mount").mkdir()
    settle(checkpointer)
    assert numbers_on(remote, tmp_path / "look") == [1]


def test_a_crash_in_an_outage_saves_before_it_waits(folder, tmp_path, monkeypatch, caplog):
    def fail(*args):
        raise ZeroDivisionError

    def wait(self, real=uploader.Uploader.wait):
        if brain.global_step:
            saved_at_waits.append(steps_on(None, tmp_path / "disk/save"))
        real(self)

    saved_at_waits = []
    brain = build(tmp_path / "disk", folder, {3: fail})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(uploader, "PATIENCE", 0)
        patch.setattr(uploader.Uploader, "wait", wait)
        patch.setattr(Remote, "upload", fail)
        train(brain)
    assert saved_at_waits[0] == [3] and "The run is saved as it was after step 3" in caplog.text
    assert caplog.text.count("cannot be uploaded") == 1 and "could not be saved" not in caplog.text
    until(lambda: any(tmp_path.glob("remote/*/manifest.json")))


def test_a_disk_that_is_behind_learns_what_was_set_aside(folder, tmp_path):
    checkpointer, save = numbered(tmp_path / "first", folder)
    for number in (1, 2):
        save(number, name=number, num_to_keep=2)
    settle(checkpointer)
    shutil.copytree(tmp_path / "first", tmp_path / "stale")
    set_aside([checkpointer.find_checkpoint()], tmp_path / "first")
    checkpointer.mirror.uploader.request()
    settle(checkpointer)
    checkpointer, save = numbered(tmp_path / "stale", folder)
    assert checkpointer.recover_if_possible().meta["number"] == 1
    save(3, num_to_keep=3)
    settle(checkpointer)
    assert numbers_on(folder, tmp_path / "look") == [1, 3]


def test_a_newer_checkpoint_takes_turns_with_those_that_wait(folder, tmp_path, monkeypatch):
    def write(remote, name, content, real=Remote.write):
        real(remote, name, content)
        if name.endswith("manifest.json"):
            order.append(json.loads(content)["meta"]["number"])
            arrived.release()
            assert go_on.acquire(timeout=60)

    order = []
    arrived = threading.Semaphore(0)
    go_on = threading.Semaphore(0)
    for number in (1, 2):
        numbered(tmp_path / "disk", None)[1](number, num_to_keep=9)
    monkeypatch.setattr(Remote, "write", write)
    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(3, num_to_keep=9)
    for number in (4, 5):
        assert arrived.acquire(timeout=60)
        save(number, num_to_keep=9)
        go_on.release()
    go_on.release(3)
    settle(checkpointer)
    assert order == [3, 4, 2, 5, 1]


@pytest.mark.parametrize("damage", [flip_byte, Path.unlink, lambda path: path.write_bytes(b"0")])
def test_a_checkpoint_that_is_damaged_on_the_disk_is_downloaded_again(folder, tmp_path, damage):
    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(1)
    settle(checkpointer)
    damage(checkpointer.find_checkpoint().paramfiles["model"])
    checkpointer, _ = numbered(tmp_path / "disk", folder)
    checkpointer.recover_if_possible()
    assert checkpointer.recoverables["model"].weight.item() == 1


def test_a_snapshot_that_vanishes_is_no_outage(folder, tmp_path, monkeypatch, caplog):
    def find(upload, prefix, *patterns, real=Upload._find):
        gone = {"run/snapshots/step-1.pt": tmp_path / "gone"} if "snapshots" in patterns[0] else {}
        return real(upload, prefix, *patterns) | gone

    monkeypatch.setattr(Upload, "_find", find)
    monkeypatch.setattr(uploader, "PATIENCE", 0)
    checkpointer, save = numbered(tmp_path / "disk", folder)
    save(1)
    settle(checkpointer)
    assert "Cannot upload" not in caplog.text


def test_only_the_runs_own_files_are_downloaded(folder, tmp_path):
    checkpointer, save = numbered(tmp_path / "first", folder)
    save(1)
    settle(checkpointer)
    (tmp_path / "remote/run/metrics").mkdir(parents=True)
    for name in ("train.py", "metrics/other.jsonl", "metrics.jsonl"):
        (tmp_path / "remote/run" / name).touch()
    build(tmp_path / "second", folder).checkpointer.list_checkpoints()
    assert {path.name for path in (tmp_path / "second").iterdir()} == {"metrics.jsonl", "save"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_of_a_checkpointer_uploads_too(folder, tmp_path, duplicate):
    original, save = numbered(tmp_path / "disk", folder)
    save(1)
    settle(original)
    checkpointer = duplicate(original)
    checkpointer.save_checkpoint()
    settle(checkpointer)
    assert numbers_on(folder, tmp_path / "look") == [1, 1]


SCRIPT = """
import torch
from brain_core import start_experiment
from tests.tasks import loader, make_batches, make_brain

hparams = start_experiment()
brain = make_brain(checkpointer=hparams["checkpointer"], output_folder=hparams["output_folder"], checks=False)
brain.fit(range(1), loader(make_batches(2)))
"""
HPARAMS = """
output_folder: results
remote: null
checkpointer: !new:brain_core.Checkpointer
    checkpoints_dir: !ref <output_folder>/save
    remote: !ref <remote>
"""


def test_each_start_has_its_record_on_the_remote_without_credentials(tmp_path):
    url = f"file://{tmp_path}/remote?token={s3.SECRET}"
    for machine in (tmp_path / "first", tmp_path / "second"):
        machine.mkdir()
        (machine / "train.py").write_text(SCRIPT)
        (machine / "hparams.yaml").write_text(HPARAMS)
        printed = run_script(machine / "train.py", "hparams.yaml", "--remote", url, cwd=machine)
    assert "Downloading" in printed and s3.SECRET not in printed
    records = list(tmp_path.glob("remote*/records/*"))
    expected = {"hyperparams.yaml", "command.txt", "environment.txt", "log.txt"}
    assert [{path.name for path in record.iterdir()} for record in records] == [expected] * 2
    assert [path for path in tmp_path.rglob("*") if path.is_file() and s3.SECRET.encode() in path.read_bytes()] == []


OWN_LOOP = """
import torch
from brain_core import Checkpointer
from brain_core.checkpoints.remote import uploader

uploader.PATIENCE = 0
checkpointers = [Checkpointer(name, {"model": torch.nn.Linear(1, 1)}, remote=f"file://{name}_remote") for name in "ab"]
checkpointers[1].recover_if_possible()
open("b_remote", "w").close()
for checkpointer in checkpointers:
    checkpointer.save_checkpoint()
"""


def test_a_loop_of_ones_own_waits_for_its_uploads_at_exit_and_fails_with_them(tmp_path):
    done = subprocess.run([sys.executable, "-c", OWN_LOOP], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 120 and "cannot be uploaded to file://b_remote" in done.stderr, done.stderr
    assert len(list(tmp_path.glob("a_remote/CKPT*/manifest.json"))) == 1


def test_a_remote_that_is_no_url_or_has_no_driver_is_refused(tmp_path, monkeypatch):
    with pytest.raises(CheckpointError, match="text of a URL"):
        Checkpointer(tmp_path, remote=Path("s3://bucket/run"))
    with pytest.raises(CheckpointError, match="checkpoint folder itself"):
        Checkpointer(tmp_path, remote=f"{tmp_path.as_uri()}/")
    with pytest.raises(CheckpointError, match="Protocol not known: mistyped"):
        Checkpointer(tmp_path, remote="mistyped://bucket/run").recover_if_possible()
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(ImportError, match=r"s3fs is not installed.*\[s3\]"):
        Checkpointer(tmp_path, remote="s3://bucket/run")


def test_the_program_in_the_docs_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs" / "remote.md").read_text("utf-8")
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace('"s3://', f'"memory://{tmp_path.name}')
    assert "memory://" in program and "s3:" not in program
    exec(program, names := {})
    settle(names["checkpointer"])
    shutil.rmtree("results")
    assert len(Checkpointer("results", remote=str(names["checkpointer"].mirror.remote)).list_checkpoints()) == 1
