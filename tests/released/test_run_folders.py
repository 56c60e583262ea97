"""Every version must resume the run folders in tests/fixtures/run_format_1. Never regenerate them."""

import re
import shutil
import sys

import pytest
import torch

from brain_core import Checkpointer
from brain_core.cli import main as brain_core_command
from tests.ranks import run_ranks
from tests.released import feature_runs, runs
from tests.released.runs import CASES, FIXTURES, rows_of, run
from tests.tasks import SGD, Regressor, make_batches, train

ON_RANKS = [name for name, case in CASES.items() if case.ranks > 1]
MEASURED = {"time", "train/step_time", "train/examples_per_second", "train/units_per_second", "train/peak_memory_mb"}


def copy_of(name, folder):
    return shutil.copytree(FIXTURES / name, folder / name)


def tolerance_of(name):
    """Another CPU or torch rounds differently from the one that computed the first part."""
    return {"rtol": 5e-3, "atol": 5e-4} if name == "fp16" else {"rtol": 1e-4, "atol": 1e-5}


def values_in(rows):
    values = {row["step"]: {key: row[key] for key in row.keys() - MEASURED - {"step", "events"}} for row in rows}
    return {step: row for step, row in values.items() if row}


def events_in(rows):
    """Messages lose their computed figures, and an alarm loses the lines on where its incident is."""

    def wording(message):
        return re.sub(r"\d+\.\d+", "#", message.partition("\nThe incident is saved.")[0])

    events = [(row["step"], event) for row in rows for event in row.get("events", ())]
    return [{"step": step, **event, "message": wording(event["message"])} for step, event in events]


def assert_same_end(name, resumed, straight):
    case = CASES[name]
    assert resumed["steps"] == [step for step in straight["steps"] if step > case.stop] != []
    # A rank's own buffers show only until the next validation, which gives it those of rank 0.
    next_step = [each["weights_by_step"][case.stop + 1] for each in (resumed, straight)]
    torch.testing.assert_close(*next_step, **tolerance_of(name))
    for key in ("weights", "optimizer"):
        torch.testing.assert_close(resumed[key], straight[key], **tolerance_of(name))
    assert (resumed["counters"], resumed["scale"]) == (straight["counters"], straight["scale"])
    assert resumed["lr"] == pytest.approx(straight["lr"], rel=1e-12)
    later = dict(list(straight["stage_losses"].items())[-len(resumed["stage_losses"]) :])
    torch.testing.assert_close(resumed["stage_losses"], later, **tolerance_of(name))


def assert_same_metrics(name, resumed_folder, straight_folder):
    case, resumed, straight = CASES[name], rows_of(resumed_folder), rows_of(straight_folder)
    values, events, by_limit = values_in(resumed), events_in(resumed), case.stop_by == "optimizer_step_limit"
    if by_limit:  # The first part ended its stage there, and validated.
        for key in ("train/stage_loss", "valid/loss", "valid/error", "valid/gap"):
            del values[case.stop][key]
    # The release averaged a user's values without weights, and on rank 0 alone. Its rows stay as they are.
    expected, released = values_in(straight), values_in(rows_of(FIXTURES / name))
    for step, row in released.items():
        expected[step] |= {key: row[key] for key in row if key.endswith("/error") and key in expected[step]}
    torch.testing.assert_close(values, expected, **tolerance_of(name))
    at_stop = [event["kind"] for event in events if event["step"] == case.stop]
    assert at_stop == ["end" if by_limit else "preempted", "resume"]
    assert [event for event in events if event["step"] != case.stop] == events_in(straight)


@pytest.mark.parametrize("name", [name for name in CASES if name not in ON_RANKS])
def test_a_released_run_resumes_to_the_end_of_an_uninterrupted_one(name, tmp_path):
    folder = copy_of(name, tmp_path)
    assert_same_end(name, run(name, folder), run(name, tmp_path / "straight"))
    assert_same_metrics(name, folder, tmp_path / "straight")


def test_a_run_stopped_in_validation_validates_again_without_ending_its_training_twice(tmp_path):
    resumed = run("in_validation", copy_of("in_validation", tmp_path))
    assert list(resumed["stage_losses"]) == ["VALID 2", "TRAIN 3", "VALID 3"]


def test_a_resumed_run_keeps_its_cap_and_rolls_back_to_a_released_snapshot(tmp_path):
    folder = copy_of("rollback", tmp_path)
    run("rollback", folder)
    rows = rows_of(folder)
    rollbacks = [(event["step"], event["to_step"]) for event in events_in(rows) if event["kind"] == "rollback"]
    assert rollbacks == [(65, 40), (67, 30), (82, 20)]
    # The scheduler's own rate is never below 0.007.
    assert next(row["train/lr"] for row in rows if row["step"] > CASES["rollback"].stop and "train/lr" in row) < 1e-3
    assert [path.name for path in sorted(folder.glob("incidents/*"))] == ["001-step-65", "002-step-67", "003-step-82"]


def resumed_and_straight(rank, folder):
    return {name: (run(name, folder / name), run(name, folder / f"straight_{name}")) for name in ON_RANKS}


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder that all the runs are in, and each rank's results."""
    folder = tmp_path_factory.mktemp("two_ranks")
    for name in ON_RANKS:
        copy_of(name, folder)
    return folder, run_ranks(resumed_and_straight, 2, folder)


@pytest.mark.parametrize("name", ON_RANKS)
def test_a_released_run_on_two_ranks_resumes_to_the_end_of_an_uninterrupted_one(name, two_ranks):
    folder, results = two_ranks
    for result in results:
        assert_same_end(name, *result[name])
    assert_same_metrics(name, folder / name, folder / f"straight_{name}")


@pytest.mark.parametrize("name", ON_RANKS)
def test_a_released_run_on_two_ranks_goes_on_in_one_process(name, two_ranks, tmp_path, caplog):
    _, straight = two_ranks[1][0][name]
    alone = run(name, copy_of(name, tmp_path), parallel=None)
    at_stop = straight["weights_by_step"][CASES[name].stop]
    at_stop = {key.replace(".module.", "."): value for key, value in at_stop.items()}
    torch.testing.assert_close(alone["first_weights"], at_stop, **tolerance_of(name))
    # Half of the second epoch is left, and an epoch is now 12 steps.
    assert alone["steps"] == list(range(10, 28))
    assert {state["step"].item() for state in alone["optimizer"].values()} == {27}
    assert "no longer bit-exact" in caplog.text


@pytest.mark.parametrize(
    "folder",
    [*(FIXTURES / name for name in CASES), *(feature_runs.FIXTURES / name for name in feature_runs.CASES)],
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
def test_the_report_opens_a_released_run(folder, tmp_path):
    page = tmp_path / "page.html"
    assert brain_core_command(["report", str(shutil.copytree(folder, tmp_path / folder.name)), "-o", str(page)]) == 0
    messages = [event["message"] for row in rows_of(folder) for event in row.get("events", ())]
    assert messages[-1] in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("incident", "finding"),
    [("001-step-65", "The loss is 100."), ("002-step-67", "non-finite values first appear in the loss")],
    ids=["finite", "nan"],
)
def test_a_released_incident_is_replayed(incident, finding, tmp_path, monkeypatch, capsys):
    folder = copy_of("rollback", tmp_path)
    monkeypatch.setenv("BRAIN_CORE_REPLAY", str(folder / "incidents" / incident))
    with pytest.raises(SystemExit) as stop:
        run("rollback", folder)
    assert stop.value.code == 0
    assert finding in capsys.readouterr().out
    assert rows_of(folder) == rows_of(FIXTURES / "rollback")


def keys_of_brain_file(folder):
    state = torch.load(Checkpointer(folder / "save").find_checkpoint().paramfiles["brain"], weights_only=True)
    return [set(state), *map(set, state["ranks"])]


def test_brain_ckpt_has_the_documented_keys(tmp_path):
    page = (FIXTURES.parents[2] / "docs" / "checkpoint_format.md").read_text("utf-8")
    tables = [
        page.partition(f"| {title} |")[2].partition("\n\n")[0] for title in ("`brain.ckpt` key", "key in `ranks`")
    ]
    documented = [set(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) for table in tables]
    run("inside_epoch", tmp_path)
    assert keys_of_brain_file(tmp_path) == documented
    lacking = [now - then for now, then in zip(documented, keys_of_brain_file(FIXTURES / "inside_epoch"), strict=True)]
    optional = {"built", "switches", "health", "salvage", "replacement", "fits", "identity", "ranked_by", "monitors"}
    optional |= {"history"}
    assert lacking == [optional, {"changes", "inner_fits"}]


def test_the_script_refuses_to_write_a_fixture_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["runs.py", str(tmp_path / "work"), "fp16"])
    (tmp_path / "fp16").mkdir()
    with pytest.raises(SystemExit):
        runs.main(CASES, tmp_path, runs.run_first_part)
    assert "never written again" in capsys.readouterr().err
    assert list(tmp_path.rglob("*")) == [tmp_path / "fp16"]


def test_an_optimizer_that_the_dict_leaves_out_keeps_its_name(tmp_path):
    class Apart(Regressor):
        def init_optimizers(self):
            self.optimizers_dict = {"head": SGD(self.modules.model[4].parameters())}
            self.optimizer = SGD(self.modules.model[0].parameters())

    brain = train(make_batches(1), cls=Apart, checkpointer=Checkpointer(tmp_path))
    assert "_sole_optimizer_optimizer" in brain.checkpointer.find_checkpoint().paramfiles
