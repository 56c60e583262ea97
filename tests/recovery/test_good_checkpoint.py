"""A checkpoint from before the damage survives, is named, and is where the run goes on."""

import contextlib
import signal

import pytest
import torch

from brain_core import CheckpointError, DivergenceGuard, Rollback, Stage, TrainingDiverged
from tests.recovery.toy import Data, Toy, error_of, fit, rate_from, saved_errors, toy
from tests.tasks import NAN, assert_same, warnings_in

GOOD = 0.1


def diverge(brain, epochs=5, match="last good checkpoint"):
    with pytest.raises(TrainingDiverged, match=match) as alarm:
        fit(brain, epochs)
    return str(alarm.value)


def preempted_at(step, before=lambda brain, batch: None):
    def hook(brain, batch):
        before(brain, batch)
        if brain.global_step == step:
            signal.raise_signal(signal.SIGTERM)

    return hook


@pytest.mark.parametrize("interval", [13, 70, 0])
def test_the_alarm_names_it_and_the_same_command_goes_on_from_it(interval, tmp_path):
    message = diverge(toy(tmp_path, rate_from(205), ckpt_interval_steps=interval))
    ((step, error),) = saved_errors(tmp_path).items()
    assert error < GOOD and 200 <= step <= 205
    assert f"checkpoint is {next(tmp_path.glob('CKPT*'))}, of step {step}" in message
    aside = saved_errors(tmp_path / "set_aside")
    assert aside and min(aside.values()) > 1

    resumed = fit(toy(tmp_path, ckpt_interval_steps=interval), epochs=5)
    assert_same(resumed.modules, fit(toy(), epochs=5).modules)
    assert len(saved_errors(tmp_path)) == 2 and saved_errors(tmp_path / "set_aside") == aside


def overflowing_from(step):
    def before(brain, batch):  # Finite weights, whose loss is not.
        if brain.global_step == step:
            brain.modules.model[3].weight.data.fill_(1e25)

    return before


@pytest.mark.parametrize(("interval", "patience"), [(1, 30), (10, 50), (3, 0)])
@pytest.mark.sampled
def test_skips_do_not_push_it_out_at_any_patience(interval, patience, tmp_path):
    diverge(toy(tmp_path, overflowing_from(152), ckpt_interval_steps=interval, nonfinite_patience=patience))
    step, error = saved_errors(tmp_path).popitem()
    assert 150 <= step <= 152 and error < GOOD


def test_skips_that_the_weights_are_not_to_blame_for_set_nothing_aside(tmp_path):
    class Undefined(Toy):
        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(predictions, batch, stage) / (self.global_step < 152)

    diverge(toy(tmp_path, cls=Undefined, ckpt_interval_steps=2, nonfinite_patience=6))
    assert max(saved_errors(tmp_path)) == 156 and not (tmp_path / "set_aside").exists()


def test_a_loss_that_creeps_up_does_not_push_it_out(tmp_path):
    def before(brain, batch):
        if brain.global_step > 400:
            brain.optimizer.param_groups[0]["lr"] = 0.0
            brain.modules.model[3].bias.data.add_(0.002)

    diverge(toy(tmp_path, before, ckpt_interval_steps=10), epochs=9)
    assert max(saved_errors(tmp_path).values()) < 2 * GOOD < min(saved_errors(tmp_path / "set_aside").values())


@pytest.mark.parametrize("stops", [(205,), (206, 215), (230, 250, 270)], ids=str)
@pytest.mark.sampled
def test_it_survives_resumes_in_the_midst_of_the_damage_and_the_alarm_is_the_same(stops, tmp_path):
    expected = diverge(toy(tmp_path / "whole", rate_from(205)))
    for stop in stops:
        with pytest.raises(SystemExit):
            fit(toy(tmp_path / "stopped", preempted_at(stop, rate_from(205))), 5)
    message = diverge(toy(tmp_path / "stopped", rate_from(205)))
    assert message.splitlines()[0] == expected.splitlines()[0]
    assert list(saved_errors(tmp_path / "stopped")) == [200]


@pytest.mark.parametrize("step", [2, 10])
def test_damage_in_the_first_steps_of_a_second_fit_does_not_push_it_out(step, tmp_path):
    brain = fit(toy(tmp_path, rate_from(200 + step), ckpt_interval_steps=70), epochs=2)
    diverge(brain, match="of step 200")
    assert saved_errors(tmp_path)[200] < GOOD


def test_moderate_damage_that_lasts_does_not_push_it_out(tmp_path):
    with contextlib.suppress(TrainingDiverged):
        fit(toy(tmp_path, rate_from(205, 0.2), ckpt_interval_steps=70), epochs=8)
    assert min(saved_errors(tmp_path).values()) < 2 * error_of(fit(toy(), epochs=2).modules.model)


class NewTerm(Toy):
    def compute_objectives(self, predictions, batch, stage):
        return super().compute_objectives(predictions, batch, stage) + 50 * (self.global_step > 200)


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


@pytest.mark.parametrize("stop", [210, 700])
def test_a_lower_rate_after_an_intended_rise_goes_on_from_the_latest(stop, tmp_path, caplog):
    with pytest.raises(SystemExit):
        fit(toy(tmp_path, preempted_at(stop), cls=NewTerm), epochs=8)
    steps = []
    fit(toy(tmp_path, lambda brain, batch: steps.append(brain.global_step), cls=NewTerm, lr=0.001), epochs=8)
    assert steps[0] == stop + 1 and not (tmp_path / "set_aside").exists()


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0 if step < 205 else 1e3)


def test_a_test_of_a_damaged_checkpoint_names_it_and_a_lower_rate_is_tried_on_it(tmp_path, caplog):
    with pytest.raises(SystemExit):
        fit(toy(tmp_path, preempted_at(240), scheduler_factory=warm_up))
    toy(tmp_path).evaluate(Data(), test_loader_kwargs={"batch_size": 800})
    assert "from after the run had diverged" in warnings_in(caplog)[-1] and "of step 200" in warnings_in(caplog)[-1]
    brain = fit(toy(tmp_path, scheduler_factory=warm_up, lr=1e-5))
    assert error_of(brain.modules.model) < GOOD
    assert list(saved_errors(tmp_path / "set_aside")) == [240]


class KeepsTheLatest(Toy):
    def on_stage_end(self, stage, stage_loss, epoch):
        if stage is Stage.TRAIN:
            self.checkpointer.save_and_keep_only()


def test_a_hook_that_keeps_only_the_latest_does_not_delete_it(tmp_path):
    diverge(toy(tmp_path, rate_from(295), cls=KeepsTheLatest))
    errors = saved_errors(tmp_path)
    assert list(errors) == [200] and errors[200] < GOOD and saved_errors(tmp_path / "set_aside")


def test_if_none_is_good_the_alarm_says_so_and_none_is_deleted(tmp_path):
    brain = toy(tmp_path, overflowing_from(15), ckpt_interval_steps=20, nonfinite_patience=30)
    diverge(brain, match="No checkpoint is from before the trouble")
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
@pytest.mark.sampled
def test_a_healthy_run_keeps_two_and_has_no_last_words(settings, batch_size, tmp_path, caplog):
    brain = toy(tmp_path, ckpt_interval_steps=50, optimizer_step_limit=590, **settings)
    fit(brain, epochs=9, batch_size=batch_size, shuffle=True)
    assert len(saved_errors(tmp_path)) == 2
    assert "ends worse" not in caplog.text and "gradient of norm" not in caplog.text


def test_once_a_rollback_has_repaired_the_run_it_keeps_two_again(tmp_path, caplog):
    def burst(brain, batch):
        brain.optimizer.param_groups[0]["lr"] = 100.0 if 205 <= brain.global_step < 210 else 0.01

    brain = toy(tmp_path, burst, guards=[DivergenceGuard()], recovery=Rollback(), ckpt_interval_steps=13)
    assert error_of(fit(brain, epochs=6).modules.model) < GOOD
    assert "Rolled back" in caplog.text and "ends worse" not in caplog.text
    assert list(saved_errors(tmp_path)) == [598, 600]
