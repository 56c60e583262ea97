"""On an accelerator, the speed table compares the step with a loop that never waits."""

import itertools

import pytest

from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.workloads import workloads_for
from tests.accelerator.test_step import waits_for


@pytest.mark.parametrize(("contender", "expected"), [("plain", 0), ("one_read", 1), ("brain_core", 1)])
def test_how_often_each_contender_waits_in_a_step_of_the_language_model(contender, expected, device):
    task = workloads_for(device)["language"].task(device)
    assert all(each.is_pinned() for each in task.batches[0])
    marks = []
    with waits_for(device) as waits:
        batches = MarkedBatches(task.batches, 6, 1, lambda _: marks.append(len(waits())))
        CONTENDERS[contender](task, batches, device)
    marks = marks[-3:]  # The first steps look the model over.
    assert [end - start for start, end in itertools.pairwise(marks)] == [expected] * 2, waits()[marks[0] :]
