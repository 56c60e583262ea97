"""Real processes, killed by real signals, resume to the same bits."""

import functools
import json
import math
import random
import signal

import pytest

from brain_core import DivergenceGuard
from tests.resume.killable import POINTS, run, run_in_process
from tests.tasks import assert_same

SETTINGS = [{"precision": precision, "workers": workers} for precision in ("fp32", "fp16") for workers in (0, 2)]


def curve(folder):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == sorted({row["step"] for row in rows})
    names = ("train/loss", "train/grad_norm_max", "train/lr", "valid/loss")
    return {(row["step"], name): row[name] for row in rows for name in names if name in row}


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    @functools.cache
    def result_and_curve(**settings):
        folder = tmp_path_factory.mktemp("whole")
        return run(folder, **settings), curve(folder)

    return result_and_curve


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("variant", [0, 1])
@pytest.mark.sampled
def test_a_killed_run_resumes_to_the_same_bits(point, number, variant, uninterrupted, tmp_path):
    draw = random.Random(f"{point} {int(number)} {variant}")
    settings = SETTINGS[(list(POINTS).index(point) + variant * 3 + (number == signal.SIGTERM)) % 4]
    status, _ = run_in_process(tmp_path / "killed", point, draw.randint(2, POINTS[point]), number, **settings)
    assert status == (-number if number == signal.SIGKILL else 128 + number)
    whole, whole_curve = uninterrupted(**settings)
    assert_same(run(tmp_path / "killed", **settings), whole)
    assert curve(tmp_path / "killed") == whole_curve


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("occurrence", [2, 12, 25])  # The second is in the probe of the folder.
def test_so_does_one_that_is_killed_in_a_background_save(number, occurrence, uninterrupted, tmp_path):
    status, _ = run_in_process(tmp_path, "save", occurrence, number, background=True, **SETTINGS[1])
    assert status == (-number if number == signal.SIGKILL else 128 + number)
    whole, whole_curve = uninterrupted(**SETTINGS[1])
    assert_same(run(tmp_path, background=True, **SETTINGS[1]), whole)
    assert curve(tmp_path) == whole_curve


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_other_signals_to_the_whole_group_finish_the_window_and_save(number, tmp_path):
    # The passes of a search or a trial would count as batches.
    settings = {"workers": 2, "salvage": False, "guards": [DivergenceGuard(tolerance=math.inf)]}
    status, _ = run_in_process(tmp_path, "batch", 1, number, ckpt_interval_steps=None, **settings)
    assert status == 128 + number
    batches = []
    run(tmp_path, batches.append, **settings)
    assert batches.count("batch") == POINTS["batch"] - 2
