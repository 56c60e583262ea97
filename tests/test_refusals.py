"""What the Brain is given either acts or is refused."""

from functools import partial

import pytest

from brain_core import EarlyStopping, SpikeGuard, Stage, TimerMonitor
from brain_core.options import OptionError
from tests.tasks import Regressor, loader, make_batches, make_brain, mlp, train

BATCHES = make_batches(6)


@pytest.mark.parametrize(("salvage", "skipped"), [(True, 0), (False, 1)])
def test_salvage_is_switched_by_true_and_false(salvage, skipped):
    (inputs, targets), *others = make_batches(2)
    inputs[0, 0] = float("nan")
    assert train([(inputs, targets), *others], mlp(norm=False), salvage=salvage).skipped_steps == skipped


@pytest.mark.parametrize(
    ("hparams", "advice"),
    [
        ({"callbacks": [SpikeGuard()]}, "Put that under guards"),
        ({"callbacks": [TimerMonitor()]}, "Put that under monitors"),
        ({"guards": [EarlyStopping()]}, "Put that under callbacks"),
        ({"callbacks": [object()]}, "give it another key"),
        ({"callbacks": {"seen": []}}, "give it another key"),
        ({"salvage": "yes"}, "give it another key"),
        ({"callbacks": [partial(EarlyStopping)]}, "!new:brain_core.EarlyStopping"),
    ],
)
def test_an_object_of_the_wrong_kind_is_refused(hparams, advice):
    with pytest.raises(TypeError, match=advice):
        make_brain(**hparams)


def test_a_hook_sets_the_interval_of_validations():
    class Eager(Regressor):
        def on_stage_start(self, stage, epoch=None):
            if stage == Stage.VALID:
                steps.append(self.global_step)
                self.valid_interval_steps = 2

    steps = []
    make_brain(cls=Eager).fit(range(2), loader(BATCHES), loader(BATCHES))
    assert steps == [6, 8, 10, 12]


@pytest.mark.parametrize("name", ["remove_vector_weight_decay", "debug_persistently"])
def test_an_option_that_can_no_longer_act_is_fixed(name):
    with pytest.raises(OptionError, match=f"{name} is fixed"):
        setattr(make_brain(), name, True)


def test_a_subclass_cannot_keep_an_options_name_for_itself():
    with pytest.raises(TypeError, match="redefines the run option valid_interval_steps"):
        make_brain(cls=type("Own", (Regressor,), {"valid_interval_steps": 2}))
