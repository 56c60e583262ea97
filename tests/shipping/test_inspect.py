"""``brain-core inspect`` tells the truth about a run, and leaves it alone."""

import contextlib
import re
import shutil
import signal
from pathlib import Path

import pytest

from brain_core import Callback, Checkpointer, KeepBest
from tests.shipping.runs import EPOCHS, STEPS, best_of, command, damage, losses, train


class AtStep(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_step_end(self, brain, step):
        if brain.global_step == self.step:
            self.act()


def table(text):
    rows = [re.split(r"\s{2,}", line) for line in text.splitlines() if line.startswith("CKPT+")]
    return {name: cells for name, *cells in rows}


def marks(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_ctime_ns) for path in [folder, *folder.rglob("*")]}


def test_each_checkpoint_has_its_step_size_state_and_metrics(run, capsys):
    checkpoints, best = Checkpointer(run / "save").list_checkpoints(), best_of(run)
    damage(checkpoints[-1].paramfiles["optimizer"])
    text = command(capsys, "inspect", run)
    assert text.startswith(f"{run}: finished at step {EPOCHS * STEPS}.")
    assert len(checkpoints) == 4 and table(text) == {
        path.name: [
            str(meta["step"]),
            f"{sum(file.stat().st_size for file in path.iterdir()) / 1000:.1f} kB",
            "damaged" if path == checkpoints[-1].path else "sound",
            f"loss {losses(run)[meta['step']]:.5g}",
        ]
        for path, meta, _ in checkpoints
    }
    assert "optimizer.ckpt fails its checksum" in text and f"Best: {best.path} (the lowest loss" in text


def test_a_live_run_is_seen_and_not_touched(tmp_path, capsys):
    def look():
        before = marks(tmp_path)
        seen.extend(command(capsys, "inspect", folder) for folder in (tmp_path, tmp_path / "save"))
        assert marks(tmp_path) == before

    seen = []
    train(tmp_path, KeepBest(), AtStep(7, look))
    assert [text.splitlines()[0].split(": ")[1] for text in seen] == ["live, at step 6 or later."] * 2
    assert "finished at" in command(capsys, "inspect", tmp_path / "save")


@pytest.mark.parametrize(
    ("act", "why"), [(lambda: signal.raise_signal(signal.SIGTERM), "SIGTERM"), (lambda: 1 / 0, "ZeroDivisionError")]
)
def test_a_stopped_run_says_why_until_it_has_finished(act, why, tmp_path, capsys):
    with contextlib.suppress(SystemExit, ZeroDivisionError):
        train(tmp_path, AtStep(7, act))
    assert re.match(rf".*: stopped at step 7\.\nLast event: .*{why}", command(capsys, "inspect", tmp_path))
    for _ in range(2):  # The second has nothing left to do.
        train(tmp_path)
        assert f": finished at step {EPOCHS * STEPS}." in command(capsys, "inspect", tmp_path)


def test_a_killed_run_is_stopped(tmp_path, capsys):
    train(tmp_path / "run", AtStep(7, lambda: shutil.copytree(tmp_path / "run", tmp_path / "killed")))
    with (tmp_path / "killed" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "valid/lo')
    assert ": stopped at step 6.\n\n" in command(capsys, "inspect", tmp_path / "killed")
    assert "several runs" in command(capsys, "inspect", tmp_path, status=2)


def test_checkpoints_without_a_brain_are_listed_and_no_ending_is_made_up(tmp_path, capsys):
    Checkpointer(tmp_path).save_checkpoint({"wer": 12.5, "note": "text"}, name="a")
    text = command(capsys, "inspect", tmp_path)
    assert ": not live." in text and table(text)["CKPT+a"][2:] == ["sound", "wer 12.5"]


def test_every_run_folder_of_an_earlier_release_opens(capsys):
    fixtures = Path(__file__).parents[1] / "fixtures"
    before, folders = marks(fixtures), sorted(fixtures.glob("run_*/*/"))
    for folder in filter(Path.is_dir, folders):
        text = command(capsys, "inspect", folder)
        assert (": finished at" if folder.name in ("finished", "step_limit") else ": stopped at") in text
        assert [cells[2] for cells in table(text).values()] == ["sound"] * len([*folder.glob("save/CKPT+*")])
    assert len(folders) >= 18 and marks(fixtures) == before
