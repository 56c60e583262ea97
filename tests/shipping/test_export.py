"""``brain-core export`` writes the weights that won, for a program without brain_core."""

import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from brain_core import EMA, Checkpointer, FullyShard, KeepBest, load_weights
from brain_core.shipping import files
from tests.ranks import run_ranks
from tests.released.runs import whole
from tests.shipping import plain
from tests.shipping.plain import network, read, score_of
from tests.shipping.runs import best_of, command, damage, losses, train
from tests.tasks import assert_same


def train_sharded(rank, folder):
    """Also return what a sharded model gets from ``load_weights``."""
    train(folder / "fsdp_best", KeepBest(), parallel=FullyShard(), ranks=2)
    brain = train(folder / "fsdp_tied_latest", EMA(decay=0.8), model=network(tied=True), parallel=FullyShard(), ranks=2)
    load_weights(brain.modules.model, folder / "fsdp_tied_latest")
    return whole(dict(brain.modules.model.state_dict()))


def test_an_exported_file_gives_the_recorded_score_without_brain_core(run, tmp_path, capsys):
    run.rename(tmp_path / "plain_best")
    train(tmp_path / "averaged_best", EMA(decay=0.8), KeepBest())
    # Here the model's own file has the trained weights.
    train(tmp_path / "tied_averaged_latest", EMA(decay=0.8), model=network(tied=True))
    train(tmp_path / "tied_best", KeepBest(), model=network(tied=True))
    loaded_into_shards, _ = run_ranks(train_sharded, 2, tmp_path)

    expected = {}
    for folder in list(tmp_path.iterdir()):
        recorded = list(losses(folder).values())
        for file in (f"{folder.name}.safetensors", f"{folder.name}.pt"):
            printed = command(capsys, "export", folder, "-o", tmp_path / file)
            expected[file] = min(recorded) if folder.name.endswith("best") else recorded[-1]
            assert ("averaged weights" in printed) == ("averaged" in file or "fsdp_tied" in file)
    done = subprocess.run([sys.executable, plain.__file__, *expected], cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    assert len(expected) == 12 and json.loads(done.stdout) == pytest.approx(expected, rel=1e-5)
    assert_same(loaded_into_shards, dict(read(tmp_path / "fsdp_tied_latest.pt")))


def test_averages_find_a_module_that_is_saved_under_other_keys(tmp_path, capsys):
    model = network()
    train(tmp_path, EMA(decay=0.8), model=model, saving={"recoverables": {"all": nn.ModuleList([model])}})
    command(capsys, "export", tmp_path, "-o", tmp_path / "all.pt")
    (fresh := nn.ModuleList([network(seed=1)])).load_state_dict(read(tmp_path / "all.pt"))
    assert plain.score(fresh[0]) == pytest.approx([*losses(tmp_path).values()][-1])


def test_a_checkpoint_can_be_named(run, capsys):
    latest = Checkpointer(run / "save").find_checkpoint()
    command(capsys, "export", latest.path, "-o", run / "new" / "model.safetensors")
    assert score_of(run / "new" / "model.safetensors") == pytest.approx([*losses(run).values()][-1])
    (run / "other").touch()
    assert (run / "new" / "model.safetensors").stat().st_mode == (run / "other").stat().st_mode


@pytest.mark.parametrize("suffix", files.SUFFIXES)
def test_it_says_what_skip_frozen_has_left_out(suffix, tmp_path, capsys):
    model = network()
    model[0].requires_grad_(False)
    train(tmp_path, KeepBest(), model=model, saving={"skip_frozen": True})
    printed = command(capsys, "export", tmp_path, "-o", file := tmp_path / f"model{suffix}")
    assert "leaves out 2 frozen weight(s): 0.bias, 0.weight" in printed
    assert network().load_state_dict(read(file), strict=False).missing_keys == ["0.weight", "0.bias"]
    for source in (tmp_path, file):
        load_weights(base := network(), source)
        assert plain.score(base) == pytest.approx(min(losses(tmp_path).values()))
        with pytest.raises(RuntimeError, match=r"'0\.bias' was left out by skip_frozen, and has other values"):
            load_weights(network(seed=1), source)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent -o out.pt", "absent is not a folder"),
        ("empty -o out.pt", "no checkpoints in empty"),
        ("s3://bucket/run -o out.pt", "not a URL"),
        ("run -o s3://bucket/out.pt", "not a URL"),
        ("run -o run/metrics.jsonl/out.pt", "Cannot write"),
        ("run -o out.onnx", "ends in .safetensors or .pt"),
        ("run -o out.pt --name optimizer", "holds the modules ['model']"),
        ("run -o out.pt --min_key wer", "has a score for 'wer'"),
        ("run -o out.pt --max_key loss", "would choose the worst"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, message, run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    error = command(capsys, "export", *arguments.split(), status=2)
    assert message in error and error.count("\n") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "run"]


@pytest.mark.parametrize("harm", [damage, lambda file: file.unlink()])
def test_the_second_best_is_not_passed_off_as_the_best(harm, run, capsys):
    best = best_of(run)
    harm(best.paramfiles["model"])
    assert f"{best.path} is damaged" in command(capsys, "export", run, "-o", run / "out.pt", status=2)
    best.path.rename(run / "away")
    command(capsys, "export", run, "-o", run / "out.pt")
    assert score_of(run / "out.pt") == pytest.approx(sorted(losses(run).values())[1])


def test_the_latest_is_not_passed_off_as_the_best(run, capsys):
    for checkpoint in Checkpointer(run / "save").find_checkpoints(min_key="loss"):
        (checkpoint.path / "manifest.json").write_text("")
    assert "has a score for 'loss'" in command(capsys, "export", run, "-o", run / "out.pt", status=2)


@pytest.mark.skipif(sys.platform != "linux", reason="It limits the size of files.")
@pytest.mark.parametrize("suffix", files.SUFFIXES)
def test_a_failed_write_leaves_the_earlier_file(suffix, run, tmp_path, capsys):
    import resource

    (file := tmp_path / f"model{suffix}").write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        error = command(capsys, "export", run, "-o", file, status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {file}" in error and "too large" in error
    assert file.read_text() == "earlier" and set(tmp_path.iterdir()) == {run, file}


def test_without_safetensors_the_extra_is_named_and_pt_still_works(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "'export' extra" in command(capsys, "export", run, "-o", run / "out.safetensors", status=2)
    command(capsys, "export", run, "-o", run / "out.pt")


def test_extra_state_needs_a_pt_file(tmp_path, capsys):
    class Named(nn.Linear):
        def get_extra_state(self):
            return {"labels": ["yes", "no"]}

    Checkpointer(tmp_path, {"model": Named(2, 2)}).save_checkpoint()
    assert "Export to a .pt" in command(capsys, "export", tmp_path, "-o", tmp_path / "out.safetensors", status=2)
    command(capsys, "export", tmp_path, "-o", tmp_path / "out.pt")
    assert torch.load(tmp_path / "out.pt")["_extra_state"] == {"labels": ["yes", "no"]}
