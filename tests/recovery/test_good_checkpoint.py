"""A checkpoint from before the trouble survives, is named, and is where the run goes on."""

import pytest
import torch

from brain_core import Checkpointer, CheckpointError, DivergenceGuard, Rollback, Stage, TrainingDiverged
from tests.recovery.toy import Data, Toy, error_of, fit, rate_from, saved_errors, toy
from tests.tasks import NAN, assert_same, warnings_in

GOOD = 0.1


@pytest.mark.parametrize("interval", [13, 70, 0])
def test_without_guards_the_last_good_one_is_kept_and_named(interval, tmp_path, caplog):
    fit(toy(tmp_path, rate_from(205), ckpt_interval_steps=interval), epochs=5)
    (step, good), *later = saved_errors(tmp_path).items()
    assert good < GOOD and 200 <= step <= 205
    assert len(later) == 2 and all(error > 1 for _, error in later)
    last_words = warnings_in(caplog)[-1]
    assert "ends far worse than its best" in last_words and "lower learning rate" in last_words
    assert str(Checkpointer(tmp_path).list_checkpoints()[0].path) in last_words


def test_an_alarm_names_it_and_the_same_command_goes_on_from_it(tmp_path, caplog):
    settings = {"ckpt_interval_steps": 13}
    with pytest.raises(TrainingDiverged) as alarm:
        fit(toy(tmp_path, rate_from(205), guards=[DivergenceGuard()], **settings), epochs=5)
    ((step, error),) = saved_errors(tmp_path).items()
    assert error < GOOD and 200 <= step <= 205
    assert f"checkpoint is {next(tmp_path.glob('CKPT*'))}, of step {step}" in str(alarm.value)
    assert len(saved_errors(tmp_path / "set_aside")) == 2

    resumed = fit(toy(tmp_path, guards=[DivergenceGuard()], **settings), epochs=5)
    assert_same(resumed.modules, fit(toy(), epochs=5).modules)
    assert len(saved_errors(tmp_path)) == len(saved_errors(tmp_path / "set_aside")) == 2


@pytest.mark.parametrize(("interval", "patience"), [(1, 30), (10, 50), (3, 0)])
def test_skips_do_not_push_it_out_at_any_patience(interval, patience, tmp_path):
    def before(brain, batch):  # Finite weights, whose loss is not.
        if brain.global_step == 152:
            brain.modules.model[3].weight.data.mul_(1e25)

    with pytest.raises(TrainingDiverged, match="last good checkpoint"):
        fit(toy(tmp_path, before, ckpt_interval_steps=interval, nonfinite_patience=patience))
    step, error = saved_errors(tmp_path).popitem()
    assert 150 <= step <= 152 and error < GOOD


def test_a_loss_that_creeps_up_does_not_push_it_out(tmp_path):
    def before(brain, batch):
        if brain.global_step > 400:
            brain.optimizer.param_groups[0]["lr"] = 0.0
            brain.modules.model[3].bias.data.add_(0.002)

    fit(toy(tmp_path, before, ckpt_interval_steps=10), epochs=9)
    best, *later = saved_errors(tmp_path).values()
    assert best < GOOD and min(later) > 0.5


def test_it_survives_a_resume_in_the_midst_of_the_trouble(tmp_path):
    for epochs in (3, 4, 5):
        fit(toy(tmp_path, rate_from(205), ckpt_interval_steps=70), epochs)
    assert list(saved_errors(tmp_path)) == [200, 300, 400, 490, 500]  # Each shorter command's end stays too.


@pytest.mark.parametrize("step", [2, 10])
def test_trouble_in_the_first_steps_of_a_second_fit_does_not_push_it_out(step, tmp_path, caplog):
    brain = fit(toy(tmp_path, rate_from(200 + step), ckpt_interval_steps=70), epochs=2)
    fit(brain, epochs=5)
    assert saved_errors(tmp_path)[200] < GOOD
    assert "far worse than its best" in warnings_in(caplog)[-1] and "of step 200" in warnings_in(caplog)[-1]


def test_a_run_that_explodes_from_its_first_update_says_so(caplog):
    fit(toy(lr=30.0))
    assert "far worse than its best" in warnings_in(caplog)[-1]


def test_moderate_damage_that_lasts_does_not_push_it_out(tmp_path):
    fit(toy(tmp_path, rate_from(205, 0.3), ckpt_interval_steps=70), epochs=12)
    assert min(saved_errors(tmp_path).values()) < 2 * error_of(fit(toy(), epochs=2).modules.model)


class NewTerm(Toy):
    def compute_objectives(self, predictions, batch, stage):
        return super().compute_objectives(predictions, batch, stage) + 0.5 * (self.global_step > 200)


def test_an_intended_rise_costs_no_training(tmp_path):
    def bad_data(brain, batch):
        if brain.global_step > 410:
            batch[0][0] = NAN

    fit(toy(tmp_path, cls=NewTerm), epochs=3)
    with pytest.raises(CheckpointError, match="has finished"):
        fit(toy(tmp_path, cls=NewTerm, lr=0.001), epochs=3)
    with pytest.raises(TrainingDiverged, match="of step 400"):
        fit(toy(tmp_path, bad_data, cls=NewTerm, lr=0.001), epochs=5)
    assert not (tmp_path / "set_aside").exists()


def test_hard_data_at_each_epochs_end_is_no_bad_ending(caplog):
    fit(toy(), data=Data(lambda index, inputs, target: index >= 1500 and target.add_(2.0 * (-1) ** index)))
    assert "far worse" not in caplog.text


def test_testing_a_diverged_run_names_it(tmp_path, caplog):
    fit(toy(tmp_path, rate_from(205)))
    toy(tmp_path).evaluate(Data(), test_loader_kwargs={"batch_size": 800})
    assert "from after the run had diverged" in warnings_in(caplog)[-1] and "of step 200" in warnings_in(caplog)[-1]


def test_a_lower_rate_is_tried_on_it(tmp_path):
    def warm_up(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < 205 else 1e3)

    fit(toy(tmp_path, scheduler_factory=warm_up, ckpt_interval_steps=70))
    brain = fit(toy(tmp_path, scheduler_factory=warm_up, ckpt_interval_steps=70, lr=1e-5))
    assert error_of(brain.modules.model) < GOOD
    assert list(saved_errors(tmp_path / "set_aside")) == [280, 300]


class KeepsTheLatest(Toy):
    def on_stage_end(self, stage, stage_loss, epoch):
        if stage is Stage.TRAIN:
            self.checkpointer.save_and_keep_only()


def test_a_hook_that_keeps_only_the_latest_does_not_delete_it(tmp_path):
    fit(toy(tmp_path, rate_from(205), cls=KeepsTheLatest), epochs=5)
    errors = saved_errors(tmp_path)
    assert list(errors) == [200, 500] and errors[200] < GOOD


def test_if_none_is_good_the_alarm_says_so_and_none_is_deleted(tmp_path):
    def before(brain, batch):
        if brain.global_step == 15:
            brain.modules.model[3].weight.data.mul_(1e25)

    with pytest.raises(TrainingDiverged, match="No checkpoint is from before the trouble"):
        fit(toy(tmp_path, before, ckpt_interval_steps=20, nonfinite_patience=30))
    assert not saved_errors(tmp_path) and list(saved_errors(tmp_path / "set_aside")) == [20, 40]


def one_bad_batch(brain, batch):
    if brain.global_step % 70 == 30:
        batch[0][0] = NAN


@pytest.mark.parametrize(
    "settings",
    [{}, {"precision": "fp16"}, {"lr": 0.03}, {"lr": 0.0}, {"before": one_bad_batch}, {"grad_accumulation_factor": 3}],
    ids=lambda settings: "-".join(settings),
)
@pytest.mark.parametrize("batch_size", [1, 16])
def test_a_healthy_run_keeps_two_and_has_no_last_words(settings, batch_size, tmp_path, caplog):
    brain = toy(tmp_path, ckpt_interval_steps=50, optimizer_step_limit=590, **settings)
    fit(brain, epochs=9, batch_size=batch_size, shuffle=True)
    assert len(saved_errors(tmp_path)) == 2
    assert "far worse" not in caplog.text and "gradient of norm" not in caplog.text


def test_once_a_rollback_has_repaired_the_run_it_keeps_two_again(tmp_path, caplog):
    def burst(brain, batch):
        brain.optimizer.param_groups[0]["lr"] = 100.0 if 205 <= brain.global_step < 210 else 0.01

    brain = toy(tmp_path, burst, guards=[DivergenceGuard()], recovery=Rollback(), ckpt_interval_steps=13)
    assert error_of(fit(brain, epochs=6).modules.model) < GOOD
    assert "Rolled back" in caplog.text and "far worse" not in caplog.text
    assert list(saved_errors(tmp_path)) == [598, 600]
