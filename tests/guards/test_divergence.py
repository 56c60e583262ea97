"""DivergenceGuard, on made-up records."""

import math
from dataclasses import replace

import pytest

from brain_core import DivergenceGuard
from tests.guards.streams import first_alarm, in_turns, learning, ramp, stream

# Each follows 300 steps that have taken the loss from 5 to 2.
TROUBLES = {
    "explosion": [(2 * 1.1**step, 1.1**step) for step in range(300)],
    "sudden collapse": [3.3] * 300,
    "slow collapse": ramp(2, 3.3, 200) + [3.3] * 300,
    "collapse with dead gradients": [(3.3, 1e-3)] * 300,
    "blow-up that half heals": [1e4] * 10 + ramp(3, 2.5, 300),
    "collapse among NaNs": [3.3, 3.3, math.nan] * 100,
}


@pytest.mark.parametrize("shift", [0, -2, -4], ids=["positive", "near zero", "negative"])
@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_sustained_regression_is_an_alarm_that_says_when_it_began(trouble, shift):
    records = [replace(record, loss=record.loss + shift) for record in stream(learning(300) + TROUBLES[trouble])]
    step, verdict = first_alarm(DivergenceGuard(), records)
    # In the first epoch a climb may be the data's order, so a slow collapse is told once it has levelled off.
    assert 500 < step <= 700 if trouble == "slow collapse" else 300 < step <= 420
    assert 240 <= verdict.since <= 301
    assert f"since step {verdict.since}" in verdict.reason and "Lower the learning rate" in verdict.reason


@pytest.mark.parametrize(("trouble", "words"), [("explosion", "has exploded"), ("sudden collapse", "not coming back")])
def test_the_reason_tells_an_explosion_from_a_collapse(trouble, words):
    assert words in first_alarm(DivergenceGuard(), stream(learning(300) + TROUBLES[trouble]))[1].reason


def test_a_run_that_explodes_from_its_first_step_is_an_alarm():
    step, verdict = first_alarm(DivergenceGuard(), stream(TROUBLES["explosion"]))
    assert step <= 100 and verdict.since == 1


@pytest.mark.parametrize("epoch_length", [None, 1, 7, 50, 310])
def test_a_loss_that_climbs_without_end_is_an_alarm(epoch_length):
    records = stream(learning(300) + ramp(2, 40, 2000), epoch_length=epoch_length)
    step, verdict = first_alarm(DivergenceGuard(), records)
    assert verdict.since <= 320 < step


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("levels", "settings"),
    [
        (learning(3000), {}),
        (learning(3000), {"noise": 0.5}),
        (learning(1000, start=1.0, end=-1.0), {}),
        (learning(500, end=0.0) + [1e-4] * 500, {}),
        ([2.0] * 1000, {"noise": 0.0}),
        ([0.0] * 200, {}),
        ([None] * 200, {}),
        (learning(300) + [1e6] + [2.0] * 300, {}),
        (learning(300) + [1e3] * 10 + [2.0] * 300, {}),
        (learning(300) + learning(300, start=3.0) * 3, {}),
        (learning(300) + [(loss, loss**2 / 4) for loss in ramp(3.0, 1.9, 300)] * 3, {}),
        (ramp(1, 10, 500) * 4, {"epoch_length": 500}),
        (ramp(1, 10, 250) * 4, {"epoch_length": 250}),
        (ramp(1, 10, 50) * 40, {"epoch_length": 50}),
        (ramp(10, 1, 500) * 4, {"epoch_length": 500}),
    ],
    ids=[
        "plain",
        "noisy",
        "through zero",
        "jitter near zero",
        "constant",
        "zero",
        "no loss",
        "one spike",
        "blow-up that heals",
        "restarts that soon pass",
        "restarts with lively gradients",
        "length-sorted",
        "length-sorted, a median across two epochs",
        "length-sorted, short epochs",
        "longest first",
    ],
)
def test_healthy_runs_raise_no_alarm(levels, settings, seed):
    assert first_alarm(DivergenceGuard(), stream(levels, seed=seed, **settings)) is None


def test_a_collapse_is_seen_through_length_sorted_epochs():
    epoch = ramp(1, 10, 300)
    step, verdict = first_alarm(DivergenceGuard(), stream(epoch * 3 + [3 * x for x in epoch] * 3, epoch_length=300))
    assert verdict.since <= 901 < step <= 1200


def test_the_first_epochs_high_losses_do_not_make_a_collapse_seem_to_begin_later():
    first_epoch = ramp(5, 2, 400)
    _, verdict = first_alarm(DivergenceGuard(), stream(first_epoch + [2.0] * 40 + [3.3] * 400, epoch_length=400))
    assert 400 <= verdict.since <= 441


def test_a_climb_that_has_slowed_is_a_collapse_only_if_the_gradients_fade():
    def run(norm):
        climb = [3.0, 3.3, 3.5]
        return stream(learning(300) + [(level, norm) for level in climb for _ in range(20)], noise=0)

    assert first_alarm(DivergenceGuard(), run(norm=1.0)) is None
    assert first_alarm(DivergenceGuard(), run(norm=0.5)) is not None


def test_rivals_may_trade_losses_but_not_explode():
    critic, generator = learning(300, 1.4, 0.2) + [1.4] * 300, ramp(0.7, 6, 300) + [6.0] * 300
    assert first_alarm(DivergenceGuard(), stream(critic)) is not None
    assert first_alarm(DivergenceGuard(), in_turns(critic=critic, generator=generator)) is None
    step, verdict = first_alarm(DivergenceGuard(), in_turns(critic=critic, generator=generator[:400] + [1e5] * 200))
    assert 380 <= verdict.since <= 401 and step == 460


def test_an_optimizer_that_takes_over_is_judged_on_its_own_losses():
    levels = learning(300, 1.0, 0.1) + learning(300) + [3.3] * 200
    records = stream(levels, optimizers=("first",))[:300] + stream(levels, optimizers=("second",))[300:]
    assert 600 < first_alarm(DivergenceGuard(), records)[0] <= 700


def test_each_setting_moves_the_alarm():
    records = stream(learning(300) + [2.6] * 400)
    assert first_alarm(DivergenceGuard(tolerance=0.5), records) is None
    assert first_alarm(DivergenceGuard(patience=10), records)[0] == 300 + 10 * 20
    assert first_alarm(DivergenceGuard(patience=10, window=10), records)[0] == 300 + 10 * 10


# A bad start. The first loss is 2, and the first gradient norm is 1.

BAD_STARTS = {
    "stays up": [2, 15, 30] + [20] * 200,
    "falls, but from far above": [2, 1e6] + [1e5 * 0.97**step for step in range(200)],
    "back at chance, with faded gradients": [2, 40, 10, 4] + [(2.0, 0.1)] * 200,
    "back at chance, after an absurd leap": [2, 1e8, 1e4, 10] + [2.1] * 200,
}


@pytest.mark.parametrize("start", BAD_STARTS)
def test_a_bad_start_is_an_alarm_that_names_the_cause_and_the_fix(start):
    step, verdict = first_alarm(DivergenceGuard(), stream(BAD_STARTS[start]))
    assert (step, verdict.since) == (60, 1)
    assert "far too high from the first step. Lower it" in verdict.reason and "Rollback" in verdict.reason


@pytest.mark.parametrize(
    ("levels", "settings"),
    [
        ([2, 200, 50, 10, 4] + [2.2] * 200, {}),
        ([2, 200, *learning(200, 100, 2)], {}),
        ([2, 200, 50, *learning(200, 2, 0.5)], {}),
        ([(2.0, 0.98**step) for step in range(200)], {}),
        ([0.001] + [0.002, 3.0, 0.1, 0.02] * 50, {}),
        ([5 + 4 * step**0.5 for step in range(150)] * 2, {"epoch_length": 150}),
    ],
    ids=["pretrained", "a long bump", "a leap, then progress", "plateau", "a lucky first batch", "length-sorted"],
)
def test_a_healthy_start_raises_no_alarm(levels, settings):
    assert first_alarm(DivergenceGuard(), stream(levels, **settings)) is None


def test_the_settings_reach_a_bad_start():
    records = stream(BAD_STARTS["stays up"])
    assert first_alarm(DivergenceGuard(tolerance=1), records) is None
    assert first_alarm(DivergenceGuard(patience=5), records)[0] == 100


def test_rivals_have_no_bad_start():
    assert first_alarm(DivergenceGuard(), in_turns(critic=[1.0] * 203, generator=BAD_STARTS["stays up"])) is None


def test_a_state_without_the_first_losses_loads_and_is_past_its_start():
    guard, records = DivergenceGuard(), stream([2, 15, 30] + [20] * 200)
    first_alarm(guard, records[:30])
    state = guard.state_dict()
    del state["histories"][0][1]["opening"]
    guard.load_state_dict(state)
    assert first_alarm(guard, records[30:]) is None
