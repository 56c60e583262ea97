"""An error from the user's code or data saves the finished steps, where the state is whole."""

import pytest
import torch

from brain_core import Checkpointer, Stage
from tests.recovery.toy import BATCH, Data, Toy, fit, model, saved_errors, toy
from tests.tasks import assert_same


def unreadable(at):
    def spoil(index, inputs, target):
        if index == at:
            raise OSError("unreadable")

    return Data(spoil)


@pytest.mark.parametrize(
    ("settings", "workers", "saved"), [({}, 0, 62), ({}, 2, 62), ({"grad_accumulation_factor": 4}, 0, 15)]
)
def test_a_data_set_that_raises(settings, workers, saved, tmp_path, caplog):
    with pytest.raises(OSError, match="unreadable"):
        fit(toy(tmp_path, net=model(norm=True), **settings), data=unreadable(62 * BATCH + 3), num_workers=workers)
    assert list(saved_errors(tmp_path, norm=True)) == [saved]
    assert f"saved as it was after step {saved}" in caplog.text
    resumed = fit(toy(tmp_path, net=model(norm=True), **settings), epochs=2, num_workers=workers)
    assert_same(resumed.modules, fit(toy(net=model(norm=True), **settings), epochs=2).modules)


class Failing(Toy):
    def _fail(self, place):
        if place == self.hparams.place and self.global_step >= self.hparams.at:
            raise KeyError(place)

    def on_stage_start(self, stage, epoch):
        self._fail(f"{stage.name} start")

    def on_fit_batch_start(self, batch, should_step):
        self._fail("batch start")

    def compute_objectives(self, predictions, batch, stage):
        self._fail(f"{stage.name} loss")
        return super().compute_objectives(predictions, batch, stage)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self._fail("batch end")

    def on_stage_end(self, stage, stage_loss, epoch):
        self._fail(f"{stage.name} end")


def failing(folder, place=None, at=150, **settings):
    return fit(toy(folder, net=model(norm=True), cls=Failing, place=place, at=at, **settings), valid=Data())


@pytest.fixture(scope="module")
def whole():
    return failing(None).modules


@pytest.mark.parametrize(
    ("place", "saved"),
    [
        ("batch start", 149),
        ("TRAIN loss", 149),
        ("batch end", 150),
        ("TRAIN end", 200),
        ("VALID start", 200),
        ("VALID loss", 200),
        ("VALID end", 200),
        ("TRAIN start", 200),
    ],
)
def test_a_hook_that_raises(place, saved, whole, tmp_path):
    with pytest.raises(KeyError, match=place):
        failing(tmp_path, place)
    assert max(saved_errors(tmp_path, norm=True)) == saved
    assert_same(failing(tmp_path).modules, whole)


class Plateau:
    def __init__(self):
        self.count = 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("stage", [Stage.TRAIN, Stage.VALID])
@pytest.mark.parametrize("moved", ["rate", "recoverable"])
def test_what_a_hook_did_before_its_error_is_not_done_twice(stage, moved, tmp_path):
    class Annealing(Toy):
        def on_stage_end(self, ended, stage_loss, epoch):
            if ended is stage:
                self.optimizer.param_groups[0]["lr"] /= 2 if moved == "rate" else 1
                self.checkpointer.recoverables["plateau"].count += moved == "recoverable"
                if epoch == self.hparams.fails_in:
                    raise OSError("full")

    def run(fails_in):
        checkpointer = Checkpointer(tmp_path, {"plateau": Plateau()})
        brain = fit(toy(cls=Annealing, checkpointer=checkpointer, fails_in=fails_in), valid=Data())
        return brain.optimizer.param_groups[0]["lr"], checkpointer.recoverables["plateau"].count

    with pytest.raises(OSError, match="full"):
        run(fails_in=2)
    assert run(fails_in=None) == ((0.01 / 8, 0) if moved == "rate" else (0.01, 3))


def test_requires_grad_that_follows_the_loaded_state_is_no_changed_setting(tmp_path):
    class Thawing(Toy):
        def on_fit_start(self):
            super().on_fit_start()
            self.modules.model[0].requires_grad_(self.optimizer_step >= 20)

    def thaw(brain, batch):
        brain.modules.model[0].requires_grad_(brain.optimizer_step >= 20)

    first, again = (fit(toy(tmp_path, thaw, cls=Thawing), epochs=1) for _ in range(2))
    assert_same(again.modules, first.modules)


class FailsHalfWay(torch.optim.SGD):
    steps = 0

    def step(self, closure=None):
        self.steps += 1
        if self.steps == 150:
            self.param_groups[0]["params"][0].data.add_(1.0)
            raise MemoryError
        super().step(closure)


def test_half_an_update_is_not_saved(tmp_path, caplog):
    with pytest.raises(MemoryError):
        fit(toy(tmp_path, optimizer=lambda parameters: FailsHalfWay(parameters, lr=0.01)))
    assert list(saved_errors(tmp_path)) == [100]
    assert "half changed" in caplog.text


def test_weights_that_a_hook_has_swapped_in_are_not_saved(tmp_path):
    class Averaging(Failing):
        def on_stage_start(self, stage, epoch):
            if stage is Stage.VALID and epoch == 2:
                self.modules.model[0].weight.data.mul_(0.5)

    with pytest.raises(KeyError):
        fit(toy(tmp_path, cls=Averaging, place="VALID loss", at=150), valid=Data())
    assert list(saved_errors(tmp_path)) == [100]


def test_a_save_that_fails_too_does_not_hide_the_error(tmp_path, caplog):
    def before(brain, batch):
        if brain.global_step == 150:
            brain.modules.model[0].bias.data[0] = float("nan")
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        fit(toy(tmp_path, before))
    assert list(saved_errors(tmp_path)) == [100]
    assert "could not be saved" in caplog.text
