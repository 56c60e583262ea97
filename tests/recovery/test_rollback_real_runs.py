"""Quick cases from ``python -m benchmarks.recovery``, with both guards and Rollback at their defaults."""

import dataclasses

import pytest

from benchmarks.recovery import tasks
from benchmarks.recovery.runs import Setting, run

SEED = 7


def shortened(task, epochs):
    return dataclasses.replace(task, epochs=epochs)


@pytest.fixture(scope="module")
def clean_loss():
    return run(shortened(tasks.smooth_regression(SEED), 5), Setting.OFF).final_loss


@pytest.mark.parametrize("name", ["burst, regression", "weight of 1e4, regression"])
def test_a_fault_that_ruins_a_run_is_repaired(name, clean_loss):
    task, _, most = tasks.FAILING[name]
    guarded, unguarded = (run(shortened(task(SEED), 5), guarded) for guarded in (Setting.NEW_PROJECT, Setting.OFF))
    assert len(guarded.rollbacks) == 1 and not guarded.stopped
    assert guarded.final_loss <= most * clean_loss < unguarded.final_loss


@pytest.mark.parametrize(
    ("name", "epochs"),
    [
        ("regression, restarts", 6),
        ("regression, negative loss", 5),
        ("classification, loss near zero", 8),
        ("length-sorted, summed loss", 3),
        ("GAN", 2),
    ],
)
def test_a_healthy_run_is_left_alone(name, epochs):
    result = run(shortened(tasks.HEALTHY[name](SEED), epochs))
    assert not result.rollbacks and not result.stopped and result.skipped <= 0.005 * len(result.records)
