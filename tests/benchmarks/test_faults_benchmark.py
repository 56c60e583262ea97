"""Each judge of the faults table can go either way, and what ``brain-core new`` writes passes."""

import dataclasses
import os
from unittest import mock

import pytest
import torch

from benchmarks import processes
from benchmarks.faults.runs import Entrant
from benchmarks.faults.task import BATCHES, Scenario, Task
from benchmarks.faults.trainers import DEFAULTS, TRAINERS
from benchmarks.faults.verdicts import FAULTS, MID_EPOCH, Grade


@pytest.fixture(scope="module", autouse=True)
def prepared():
    with mock.patch.dict(os.environ):
        processes.prepare([])
        yield


def judge(trainer, fault, **changes):
    return FAULTS[fault].judge(Entrant(trainer, DEFAULTS), dataclasses.replace(FAULTS[fault].scenario, **changes))


@pytest.mark.parametrize(
    ("fault", "plain", "ours"),
    [
        ("batch", "FAIL: NaN model", "pass: 1.0x the loss"),
        ("gradient", "FAIL: NaN model", "pass: 1.0x the loss"),
        ("rank", "FAIL: NaN model", "pass: 1.0x the loss"),
        ("forever", "FAIL: never stops", "pass: stops at NaN batch 4"),
        ("save", "part: restart raises", f"pass: redoes {BATCHES - 1} steps"),
        ("sigterm", "part: redoes 15 steps", "pass: redoes 0 steps"),
        ("resume", "part: other batches", "pass: same bits"),
        ("changed", "FAIL: old rate", "pass: new rate"),
    ],
)
@pytest.mark.sampled
def test_a_fault_tells_brain_core_from_the_plain_loop(fault, plain, ours):
    assert (str(judge("plain", fault)), str(judge("brain_core", fault))) == (plain, ours)


@pytest.mark.parametrize(
    ("fault", "plain", "changes"),
    [
        ("forever", Grade.FAIL, {}),
        ("large", Grade.FAIL, {"epochs": 1}),
        ("memory", Grade.PART, {"epochs": 1}),
        ("start", Grade.FAIL, {"epochs": 8}),
        ("divergence", Grade.FAIL, {"epochs": 8, "burst": range(150, 170)}),
        ("good", Grade.FAIL, {"burst": range(130, 161)}),
        ("truncated", Grade.PART, {}),
    ],
)
@pytest.mark.sampled
def test_a_new_project_passes_a_fault_that_the_plain_loop_does_not(fault, plain, changes):
    assert judge("plain", fault, **changes).grade is plain
    assert judge("new_project", fault, **changes).grade is Grade.PASS


def test_a_new_project_ends_a_hang_and_the_plain_loop_does_not():
    assert str(judge("plain", "hang", hang_at=(MID_EPOCH, 0.5))) == "part: hangs"
    assert str(judge("new_project", "hang", hang_at=(MID_EPOCH, 120))) == "pass: redoes 15 steps"


def test_keeping_the_latest_fails_when_the_last_validation_is_nan():
    assert str(judge("plain", "validation", nan_validation=Scenario().steps)) == "FAIL: NaN epoch is best"
    assert judge("brain_core", "validation").grade is Grade.PASS


def test_a_bare_brain_stops_a_diverged_run_and_a_healthy_one_is_left_alone():
    assert judge("brain_core", "divergence", epochs=8, burst=range(150, 170)).grade is Grade.PART
    assert judge("new_project", "term", epochs=6, late_term=120).grade is Grade.PASS
    assert str(judge("brain_core", "rare", epochs=1, nan_examples=tuple(range(16)))) == "FAIL: 1 skips or rollbacks"


def test_passes_over_recent_examples_are_no_new_step():
    steps = []
    task = Task(Scenario(), steps.append)
    task.make_optimizer(task.model.parameters())
    for examples in (slice(0, 4), slice(2, 4), slice(3, 6), slice(0, 4)):
        batch = torch.utils.data.default_collate(task.train[examples])
        task.loss(task.model(batch[0]), batch)
    assert [sorted(step.batch) for step in steps] == [[0, 1, 2, 3], [3, 4, 5]]


def test_each_setting_of_a_peer_is_tried_on_faults_that_exist():
    lists = [faults for trainer in TRAINERS.values() for faults in trainer.SETTINGS.values()]
    assert lists and all(faults and set(faults) <= FAULTS.keys() for faults in lists)
