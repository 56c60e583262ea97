"""Recipes whose fit_batch steps its own optimizers, under both base classes."""

import pytest
import speechbrain as sb

from tests.tasks import ADAM, assert_same, loader, make_batches, with_fault
from tests.update import own_steps
from tests.update.own_steps import SCALER, brain_with, learnt, modules_for

STYLES = ["Simple", "Separating", "Adversarial", "Scaling", "Clipping", "Declining", "SecondScaler", "Shared", "Hidden"]
BATCHES = make_batches(6)


def theirs(style, batches):
    brain = type(style.__name__, (style, sb.Brain), {})(modules_for(style), ADAM, {}, {"device": "cpu"})
    brain.scaler = SCALER("cpu")  # It enables its own on a GPU alone.
    brain.fit(range(2), loader(batches), progressbar=False)
    return brain


def ours(style, batches):
    brain = brain_with(style)
    brain.fit(range(2), loader(batches))
    return brain


@pytest.mark.parametrize("name", [*STYLES, "Accumulating"])
def test_a_healthy_run_has_the_same_bits(name):
    style = getattr(own_steps, name)
    assert_same(learnt(ours(style, BATCHES)), learnt(theirs(style, BATCHES)))


@pytest.mark.parametrize("name", STYLES)
def test_a_nan_batch_leaves_its_trace_under_speechbrain_alone(name):
    style, dirty = getattr(own_steps, name), [*BATCHES[:3], with_fault(BATCHES[0], "nan input"), *BATCHES[3:]]
    assert_same(learnt(ours(style, dirty)), learnt(theirs(style, BATCHES)))
    assert not all(value.isfinite().all() for value in theirs(style, dirty).modules.state_dict().values())
