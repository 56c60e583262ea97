"""SpikeGuard, on made-up records."""

import math
import random

import pytest

from brain_core import SpikeGuard, StepRecord
from tests.guards.streams import APPLY, SKIP, in_turns, learning, ramp, steps_with, stream


def skipped(levels, **settings):
    return steps_with(SKIP, SpikeGuard(**settings), stream(levels))


def planted(levels, spikes):
    return [spikes.get(step, level) for step, level in enumerate(levels, 1)]


@pytest.mark.parametrize(("spike", "name"), [((20.0, 1.0), "loss"), ((2.0, 100.0), "gradient norm")])
def test_an_outlier_is_skipped_and_named(spike, name):
    guard = SpikeGuard()
    verdicts = {record.step: guard.check(record) for record in stream(planted(learning(400), {300: spike}))}
    assert [step for step, verdict in verdicts.items() if verdict != APPLY] == [300]
    assert verdicts[300] == SKIP and verdicts[300].reason.startswith(f"the {name} is ")


@pytest.mark.parametrize("level", [1e-8, 1.0, 1e8, -1.0])
def test_the_loss_may_have_any_size_or_sign(level):
    assert skipped(planted([level] * 200, {150: level + 5 * abs(level), 170: level - 5 * abs(level)})) == [150]


@pytest.mark.parametrize("earlier", [math.nan, math.inf, (2.0, math.nan), (2.0, math.inf), 1e30, (2.0, 1e30)])
@pytest.mark.parametrize("steps", [[3], [90], [60, 61, 62, 80, 99]], ids=["before any limit", "once", "often"])
def test_an_earlier_nan_or_spike_does_not_blind_it(earlier, steps):
    levels = planted([2.0] * 120, {**dict.fromkeys(steps, earlier), 100: 10.0, 110: (2.0, 50.0)})
    assert skipped(levels)[-2:] == [100, 110]


@pytest.mark.parametrize("earlier", [(2.0, 1e30), 1e30])
def test_a_spike_that_came_before_any_limit_does_not_hide_the_first_ones_after(earlier):
    assert skipped(planted([2.0] * 40, {19: earlier, 21: 10.0, 22: (2.0, 50.0)})) == [21, 22]


def test_non_finite_records_are_left_to_the_finite_check():
    assert skipped(planted([2.0] * 100, {50: math.nan, 60: (2.0, math.inf)})) == []


@pytest.mark.parametrize("patience", [1, 5, 30, 150])
@pytest.mark.parametrize("new", [(50.0, 1.0), (2.0, 100.0), (50.0, 100.0)])
def test_a_lasting_change_is_accepted_and_then_guarded(new, patience):
    levels = planted([2.0] * 200 + [new] * 300, {480: (new[0] * 10, new[1])})
    assert skipped(levels, patience=patience) == [*range(201, 201 + patience), 480]


def test_it_warns_once_of_the_level_that_it_accepts():
    guard = SpikeGuard()
    verdicts = map(guard.check, stream([2.0] * 100 + [50.0] * 100))
    (warning,) = [verdict.reason for verdict in verdicts if verdict == APPLY and verdict.reason]
    assert "takes this level as normal" in warning


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_outliers_that_are_a_part_of_the_data_are_accepted(period):
    levels = [2.0] * 100 + ([50.0] + [2.0] * (period - 1)) * (1000 // period)
    assert len(skipped(levels)) < 20


def test_it_cannot_skip_for_ever_even_if_the_loss_keeps_growing():
    steps = set(skipped([2.0] * 100 + [10.0**power for power in range(1, 200)]))
    assert steps and not any(set(range(step, step + 6)) <= steps for step in steps)


@pytest.mark.parametrize(
    "levels",
    [
        learning(1000),
        ramp(1, 20, 250) * 4,
        learning(1000, start=1.0, end=-1.0),
        planted(learning(1000, end=0.0), {900: 0.01}),
        [(0.0, 0.0)] * 100 + [1.0] * 100,
        [None] * 100,
    ],
    ids=["plain", "length-sorted", "through zero", "towards zero", "from exactly zero", "no loss"],
)
def test_healthy_runs_lose_no_update(levels):
    assert skipped(levels) == []


def test_heavy_tails_lose_few_updates():
    draw = random.Random(0).lognormvariate
    records = [StepRecord(step=step, loss=draw(0, 0.7), grad_norm=draw(0, 0.7)) for step in range(1, 5001)]
    assert len(steps_with(SKIP, SpikeGuard(), records)) <= 0.005 * len(records)


def test_each_optimizer_has_its_own_statistics():
    records = in_turns(critic=planted([0.1] * 200, {150: 30.0}), generator=[30.0] * 200)
    guard = SpikeGuard()
    assert [(each.step, each.optimizers) for each in records if guard.check(each) == SKIP] == [(150, ("critic",))]


def test_a_lower_threshold_skips_smaller_spikes():
    levels = planted([2.0] * 200, {150: 2.7})
    assert (skipped(levels), skipped(levels, threshold=4)) == ([], [150])


@pytest.mark.parametrize("period", [8, 16, 100])
def test_a_periodic_term_of_the_loss_is_let_through_but_other_spikes_are_not(period):
    beats = range(period * (1 + 20 // period), 800, period)
    levels = planted([2.0] * 800, {**dict.fromkeys(beats, (20.0, 30.0)), 501: (20.0, 30.0), beats[-2]: (20.0, 1e4)})
    assert skipped(levels) == sorted([*beats[:3], 501, beats[-2]])


def test_a_bad_batch_at_the_same_place_in_every_epoch_is_always_skipped():
    bad = range(30, 500, 50)
    records = stream(planted([2.0] * 500, dict.fromkeys(bad, 20.0)), epoch_length=50)
    assert steps_with(SKIP, SpikeGuard(), records) == list(bad)
