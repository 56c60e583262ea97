"""What SpikeGuard and DivergenceGuard have in common."""

import copy
import math

import pytest

from brain_core import Checkpointer, DivergenceGuard, SpikeGuard
from tests.guards.streams import APPLY, in_turns, learning, ramp, stream

EVENTFUL = learning(150) + [30.0, math.nan] + ramp(2, 3, 100) + [40.0] * 8 + [(1e4, 50.0)] * 100


def answers(guard, records):
    """Each verdict, with the step from which the guard suspects the weights."""
    suspects = getattr(guard, "sound_until", lambda: math.inf)
    return [(verdict, verdict.reason, suspects()) for verdict in map(guard.check, records)]


@pytest.mark.parametrize("kind", [SpikeGuard, DivergenceGuard])
@pytest.mark.parametrize(
    "records", [stream(EVENTFUL, epoch_length=70), in_turns(a=EVENTFUL, b=[1.0] * len(EVENTFUL))], ids=["one", "two"]
)
def test_a_guard_that_is_saved_and_loaded_answers_as_one_that_was_not(kind, records, tmp_path):
    expected = answers(kind(), records)
    assert any(verdict != APPLY or since < math.inf for verdict, _, since in expected)
    guard, actual = kind(), []
    for start in range(0, len(records), 51):
        actual += answers(guard, records[start : start + 51])
        Checkpointer(tmp_path / str(start), {"guard": guard}).save_checkpoint()
        guard = kind()
        Checkpointer(tmp_path / str(start), {"guard": guard}).recover_if_possible()
    assert actual == expected


@pytest.mark.parametrize("kind", [SpikeGuard, DivergenceGuard])
def test_a_state_is_shared_with_no_guard(kind):
    records, guard = stream(EVENTFUL, epoch_length=70), kind()
    answers(guard, records[:155])
    state = guard.state_dict()
    before, expected = copy.deepcopy(state), answers(guard, records[155:])
    guard.load_state_dict(state)
    assert answers(guard, records[155:]) == expected
    assert state == before


@pytest.mark.parametrize("kind", [SpikeGuard, DivergenceGuard])
def test_the_state_does_not_grow_with_the_run(kind):
    records, guard = stream(learning(300) + [2.1] * 20_000, epoch_length=100), kind()
    answers(guard, records[:2000])
    early = len(repr(guard.state_dict()))
    answers(guard, records[2000:])
    assert len(repr(guard.state_dict())) < 2 * early


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((SpikeGuard, name) for name in ("threshold", "window", "patience")),
        *((DivergenceGuard, name) for name in ("tolerance", "window", "patience")),
    ],
)
@pytest.mark.parametrize("value", [0, -1, math.nan, -math.inf, True, "3", None])
def test_a_bad_setting_is_refused_by_name(kind, name, value):
    with pytest.raises(ValueError, match=f"{kind.__name__}'s {name} must be .*, not {value!r}"):
        kind(**{name: value})


@pytest.mark.parametrize(("kind", "window"), [(SpikeGuard, 19), (DivergenceGuard, 2), (DivergenceGuard, 20.5)])
def test_a_window_must_be_whole_and_long_enough(kind, window):
    with pytest.raises(ValueError, match="window must be a whole number of at least"):
        kind(window=window)
