"""Every version must resume the run folders in tests/fixtures/run_format_1_optional_keys. Never regenerate them."""

import json
import shutil

import pytest
import torch

from brain_core import Checkpointer
from tests.released.feature_runs import BAD_EXAMPLES, CASES, FIXTURES, build, run, valid_set
from tests.released.runs import rows_of

# Another CPU or torch rounds differently from the one that computed the first part.
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


def copy_of(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name)


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_resumes_to_the_end_of_an_uninterrupted_one(name, tmp_path):
    resumed, straight = run(name, copy_of(name, tmp_path)), run(name, tmp_path / "straight")
    assert resumed.pop("steps") == [step for step in straight.pop("steps") if step > CASES[name].stop]
    torch.testing.assert_close(resumed, straight, **TOLERANCE)


@pytest.mark.parametrize("name", CASES)
def test_the_same_command_trains_nothing_once_a_released_run_has_finished(name, tmp_path):
    folder = copy_of(name, tmp_path)
    first, again = run(name, folder), run(name, folder)
    assert again["steps"] == []
    torch.testing.assert_close(again["weights"], first["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["ema_keep_best", "ema_best_is_latest"])
def test_the_best_checkpoint_of_averaged_weights_earns_its_score_again(name, tmp_path):
    folder = copy_of(name, tmp_path)
    best = Checkpointer(folder / "save").find_checkpoint(min_key="loss")
    assert build(name, folder).evaluate(valid_set(), min_key="loss") == pytest.approx(best.meta["loss"], rel=1e-4)


def test_a_resumed_run_adds_to_the_released_list_of_bad_examples_and_repeats_none(tmp_path):
    folder = copy_of("salvage", tmp_path)
    run("salvage", folder)
    listed = [json.loads(line)["index"] for line in (folder / "bad_examples.jsonl").read_text().splitlines()]
    assert sorted(listed) == list(BAD_EXAMPLES)


def test_a_resumed_run_rolls_back_to_a_released_snapshot(tmp_path):
    folder = copy_of("rollback", tmp_path)
    run("rollback", folder)
    events = [(row["step"], event) for row in rows_of(folder) for event in row.get("events", ())]
    (_, first), (step, second) = [(step, event["to_step"]) for step, event in events if event["kind"] == "rollback"]
    assert (first, step) == (15, 30)
    assert list((FIXTURES / "rollback" / "snapshots").glob(f"step-{second}-*"))


def test_a_released_incident_is_replayed(tmp_path, monkeypatch, capsys):
    folder = copy_of("rollback", tmp_path)
    monkeypatch.setenv("BRAIN_CORE_REPLAY", str(folder / "incidents" / "001-step-23"))
    with pytest.raises(SystemExit) as stop:
        run("rollback", folder)
    assert stop.value.code == 0
    assert "non-finite values first appear in the loss" in capsys.readouterr().out
