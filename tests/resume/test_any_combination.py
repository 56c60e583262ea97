"""Whatever its features and faults, a run that is stopped or killed, and resumed, equals the uninterrupted one.

Each seed draws a combination. ``BRAIN_CORE_SEEDS=500`` runs the first 500 seeds, and ``-k 137`` then picks one.
"""

import os
import re
import shutil
import signal
from collections import Counter

import pytest
import torch

from tests.resume.combinations import Interruption, Killed, Process, Task, aim, draw, read_lines, script

# These seeds draw rare meetings of features: Freeze and a second fit (201), a teacher and a rollback (209, 224), a
# closing warning (237), Salvage and a loader's NumPy draws (407), and two stops at a stream's end (430).
RARE = (201, 209, 224, 237, 407, 430)
SEEDS = sorted({*range(int(os.environ.get("BRAIN_CORE_SEEDS", "8"))), *RARE})
# The endings of their names. The peak of memory is that of the whole test process.
TIMES_AND_SPEEDS = ("time", "_per_second", "peak_memory_mb")
EVENTS_OF_A_STOP = {"preempted", "resume", "tracker"}  # The last has an id that is drawn afresh.


@pytest.fixture(autouse=True)
def _survive_an_unheard_signal():
    def fail(number, frame):
        pytest.fail("SIGTERM came during fit, and the Brain had no handler for it.")

    earlier = signal.signal(signal.SIGTERM, fail)
    yield
    signal.signal(signal.SIGTERM, earlier)


@pytest.fixture(autouse=True)
def _without_telemetry(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "1")


@pytest.fixture(autouse=True)
def _without_syncing(monkeypatch):
    """A copied folder has all that was written, synced or not, and syncing is slow."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def outcome(state, processes):
    """All that a run must have in common with its uninterrupted twin."""
    folder = processes[-1].folder
    rows = {}
    events = []
    lines = read_lines(folder / "metrics.jsonl")
    steps = [line["step"] for line in lines]
    assert steps == sorted(set(steps))
    for line in lines:
        for event in line.pop("events", []):
            if event["kind"] not in EVENTS_OF_A_STOP:
                events.append({**event, "step": line["step"], "message": portable(event["message"], folder)})
        row = {name: value for name, value in line.items() if not name.endswith(TIMES_AND_SPEEDS)}
        if row.keys() - {"step", "epoch"}:
            rows[line["step"]] = row
    # A hook may be called again after a resume, and must then be given the same again.
    given = {}
    for process in processes:
        for call, value in process.given:
            values = given.setdefault(call, [])
            if all(differences(value, earlier) for earlier in values):
                values.append(value)
    bad_examples = read_lines(folder / "bad_examples.jsonl")
    return {**state, "given": given, "rows": rows, "events": events, "bad examples": bad_examples}


def portable(message, folder):
    """Without the run's folder, which each kill moves, or the last good checkpoint, which may be that of a stop."""
    message = re.sub(re.escape(str(folder.parent)) + r"/run\+*", "<folder>", message)
    return re.sub(r" The last good checkpoint is \S+, of step \d+\.", "", message)


def judges_its_ending_on_fewer_batches(outcomes, stops):
    """Whether a stop came within three steps of a trial of a fit's last weights that has found something."""
    events = (event for each in outcomes for event in each["events"])
    steps = [each["step"] for each in events if re.search("has not helped|has ended with|ends worse", each["message"])]
    return any(0 <= step - moment.global_step < 3 for step in steps for _, moment in stops)


def differences(got, right, where=""):
    """A line for each value that is not the same, bit for bit. NaN equals NaN."""
    if isinstance(got, list | tuple) and isinstance(right, list | tuple):
        return differences(dict(enumerate(got)), dict(enumerate(right)), where)
    if isinstance(got, dict) and isinstance(right, dict):
        pairs = {key: (got.get(key, "<absent>"), right.get(key, "<absent>")) for key in right | got}
        return [line for key, pair in pairs.items() for line in differences(*pair, f"{where}[{key!r}]")]
    got, right = (repr((each.dtype, each.tolist()) if torch.is_tensor(each) else each) for each in (got, right))
    if got == right:
        return []
    shared = next((index for index, (a, b) in enumerate(zip(got, right, strict=False)) if a != b), 0)
    start = max(0, shared - 60)
    return [f"{where}: got {got[start : start + 200]}, right {right[start : start + 200]}"]


def run_uninterrupted(choices, folder):
    process = Process(folder / "run")
    return outcome(script(choices, process), [process]), process.moments


def run_interrupted(choices, interruptions, moments, folder):
    """Returns the outcome, and how and where each process was interrupted."""
    folder = folder / "run"
    processes = []
    state = None
    for interruption in interruptions:
        target = aim(interruption, moments, passed={moment for each in processes for moment in each.moments})
        if target is None or state is not None:
            break
        process = Process(folder, interruption.how, target)
        processes.append(process)
        try:
            state = script(choices, process)
            # Only an alarm in the same step may end a run that a signal has told to stop.
            assert state["diverged"] or interruption.how == "time limit"
        except SystemExit as stop:
            assert stop.code == (142 if interruption.how == "time limit" else 128 + signal.SIGTERM)
            if "remote" in choices:  # The machine is taken away, and its disk with it.
                shutil.rmtree(folder / "checkpoints")
                shutil.rmtree(folder / "snapshots", ignore_errors=True)
                (folder / "metrics.jsonl").unlink()
        except Killed:
            folder = process.next_folder
        assert process.fired_at
    stops = [(each.how, each.fired_at) for each in processes]
    assert stops
    if state is None:
        processes.append(Process(folder))
        state = script(choices, processes[-1])
    return outcome(state, processes), stops


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resumed_run_equals_the_uninterrupted_one(seed, tmp_path):
    choices, interruptions = draw(seed)
    print(choices, interruptions)
    right, moments = run_uninterrupted(choices, tmp_path / "uninterrupted")
    assert right["rows"] and right["events"] and right["given"]
    if not right["diverged"]:
        assert any("train/lr" in row for row in right["rows"].values())
        assert any("valid/loss" in row for row in right["rows"].values())
        assert max(each["step"] for history in right["histories"] for each in history) == right["steps"][0]
        if "test" in choices and ("keep_best" in choices or "hook_saves" not in choices):
            [tested] = next(values for call, values in right["given"].items() if call[0] == "on_stage_end TEST")
            assert not differences({f"model.{key}": each for key, each in right["exported"].items()}, tested["weights"])
        assert bool(right["best by loss"]) == ("keep_best" in choices)
    got, stops = run_interrupted(choices, interruptions, moments, tmp_path / "interrupted")
    if judges_its_ending_on_fewer_batches([got, right], stops):
        pytest.skip("No checkpoint holds a batch, so the last trial is not the same.")
    lines = differences(got, right)
    assert not lines, "\n".join(map(str, [choices, *stops, f"{len(lines)} differences:", *lines[:20]]))


def test_state_that_a_resume_cannot_restore_is_noticed(tmp_path, monkeypatch):
    """The comparison can fail: state in a closure is lost with its process."""

    def with_a_hidden_count(self, batch, outputs, loss, should_step):
        counts[self] += 1
        self.beta = 1 / counts[self]

    counts = Counter()
    monkeypatch.setattr(Task, "on_fit_batch_end", with_a_hidden_count)
    choices = {"keep_best": 1}
    right, moments = run_uninterrupted(choices, tmp_path / "uninterrupted")
    got, _ = run_interrupted(choices, [Interruption("SIGTERM", "in a step", 0.2)], moments, tmp_path / "interrupted")
    for part in ("weights", "given", "rows", "best by loss"):
        assert differences(got[part], right[part])
