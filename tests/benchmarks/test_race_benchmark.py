"""The benchmark of time to a trained model, on a short job. Nothing here looks at a time."""

import dataclasses
import math
import os
from unittest import mock

import pytest
import torch

from benchmarks import processes
from benchmarks.race.__main__ import cell
from benchmarks.race.results import Entry, Results
from benchmarks.race.supervisor import Result, supervise
from benchmarks.race.task import BATCH_SIZE, BURST_BATCHES, BURST_FACTOR, FAULTS, Job, Task


def batch(task, number, size=BATCH_SIZE):
    return torch.utils.data.default_collate([task.train[number * BATCH_SIZE + row] for row in range(size)])


def task_with(*faults):
    task = Task(Job(faults), furthest=10**9, report=lambda news: None)
    return task, task.make_optimizer(task.model.parameters())


def test_each_fault_strikes_at_the_same_places_alone_as_among_all():
    for fault in FAULTS:
        places = Job((fault,)).places(fault, 5, range(1000))
        assert len(places) == 5 and places == Job(tuple(FAULTS)).places(fault, 5, range(1000))
        assert not Job(tuple(FAULTS.keys() - {fault})).places(fault, 5, range(1000))


def test_a_hundredth_of_the_examples_spoil_the_loss():
    task, _ = task_with("dirty")
    dirty = task.train.weights.isnan().nonzero().flatten().tolist()
    assert len(dirty) * 100 == len(task.train)
    assert task.loss(batch(task, dirty[0] // BATCH_SIZE)).isnan()


def test_a_long_batch_fits_only_in_halves():
    task, _ = task_with("memory")
    assert len(task._long) * 50 * BATCH_SIZE == len(task.train)
    with pytest.raises(torch.OutOfMemoryError):
        task.loss(batch(task, min(task._long)))
    assert task.loss(batch(task, min(task._long), BATCH_SIZE // 2)).isfinite()


def test_the_burst_multiplies_the_rate_and_ends():
    def rate(pair, number):
        pair[0].loss(batch(pair[0], number, 1))
        return pair[1].param_groups[0]["lr"]

    healthy, bursting = task_with(), task_with("burst")
    start = min(bursting[0]._burst)
    ratios = [rate(bursting, each) / rate(healthy, each) for each in (start - 1, start, start + BURST_BATCHES)]
    assert ratios == pytest.approx([1, BURST_FACTOR, 1])


def test_a_slow_spell_of_the_machine_does_not_count():
    assert Result(seconds=30, paces=[1, 1]).duration == Result(seconds=45, paces=[1, 2]).duration == 30


def test_a_cell_compares_each_seed_with_its_own_plain_loop_and_says_how_many_reached_the_target():
    plain = [Result(seconds=seconds, loss=1.5, paces=[1]) for seconds in (10, 20, 30)]
    ours = [Result(seconds=seconds, loss=loss, paces=[1]) for seconds, loss in ((11, 1.5), (26, 1.4), (90, 1.6))]
    assert cell(ours, plain) == "1.20x (1.10-1.30), reached with 2 of 3"
    assert cell(ours[:2], plain[:2]) == "1.20x (1.10-1.30)"
    assert cell(ours[2:], plain[2:]) == "not reached"


def test_a_later_race_finds_the_runs_of_an_earlier_one_unless_they_were_void(tmp_path):
    runs = {Entry("kills", "brain_core", 0): Result(9.5, [0.4], 2, 70, 1.5, [0.1]), Entry("all", "plain", 1): Result()}
    for entry, result in runs.items():
        Results(tmp_path / "race.jsonl").add(entry, result)
    Results(tmp_path / "race.jsonl").add(Entry("hang", "brain_core", 0), Result(seconds=math.nan))
    assert Results(tmp_path / "race.jsonl").known == runs


def test_the_supervisor_restarts_a_job_after_each_kill_and_hang_and_it_learns_what_the_plain_loop_does():
    job = Job(("kills", "hang"), target=0.0, batches=20, timeout=4.0, width=16)
    with mock.patch.dict(os.environ):
        processes.prepare([])
        plain = supervise("plain", dataclasses.replace(job, faults=()), fresh=False)
        early = supervise("plain", dataclasses.replace(job, faults=(), target=5.4), fresh=False)
        ours = supervise("brain_core", job, fresh=False)
    stops = {*job.places("kills", 5, range(2, 16)), *job.places("hang", 1, range(2, 16))}
    assert (plain.starts, ours.starts) == (1, 1 + len(stops))
    assert (len(plain.restarts), len(ours.restarts)) == (0, len(stops))
    assert len(plain.paces) == (plain.furthest + 1) // 5
    assert early.furthest < plain.furthest and plain.loss < early.loss <= 5.4
    assert (ours.furthest, ours.loss) == (plain.furthest, pytest.approx(plain.loss, rel=1e-4))
