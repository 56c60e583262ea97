"""A fit that returns is a success."""

import contextlib
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, DivergenceGuard, Guard, Rollback, SpikeGuard, Stage, TrainingDiverged, Verdict
from brain_core.guards.history import LossHistory
from brain_core.guards.start import Start
from brain_core.records import StepRecord
from tests.recovery.test_rollback import AlarmAt
from tests.recovery.toy import BATCH, Data, Toy, error_of, fit, model, saved_errors, toy
from tests.tasks import INF, NAN, Regressor, assert_same, loader, make_batches, make_brain, warnings_in


@pytest.mark.parametrize("value", [-9999.0, 1e20])
@pytest.mark.parametrize("step", [5, 95, 100])
def test_a_fill_value_under_batch_norm_does_no_harm(step, value):
    data = Data(lambda index, inputs, target: index == step * BATCH - 1 and inputs[0].fill_(value))
    errors = [error_of(fit(toy(net=model(norm=True)), data=each).modules.model) for each in (data, Data())]
    assert errors[0] == pytest.approx(errors[1], rel=0.1)


def test_rollbacks_that_leave_nothing_learnt_are_a_failure_again_when_the_command_is_rerun(tmp_path):
    def before(brain, batch):
        if brain.global_step % 100 == 2:
            brain.modules.model.unused.fill_(INF)

    for _ in range(2):
        net = model()
        net.register_buffer("unused", torch.zeros(1))
        with pytest.raises(TrainingDiverged, match=r"3 rollback\(s\) have undone 300 of the run's 300 updates"):
            fit(toy(tmp_path, before, net=net, recovery=Rollback()))


def test_a_run_that_has_lost_most_of_its_updates_says_so(caplog):
    fit(toy(guards=[AlarmAt({250: 90})], recovery=Rollback(keep=20)))
    assert warnings_in(caplog)[-2].startswith("The model may be undertrained: 1 rollback(s) have undone 169 of")


class Autoencoder(Regressor):
    """A VAE, whose exponential makes the loss leap by many orders of magnitude when the rate is too high."""

    def compute_forward(self, batch, stage):
        mean, log_variance = self.modules.model[0](batch[0]).chunk(2, 1)
        decoded = self.modules.model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        return decoded, (mean**2 + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2

    def compute_objectives(self, predictions, batch, stage):
        return 5 * (predictions[0] - batch[0]).square().sum(1).mean() + predictions[1]


def fit_autoencoder(lr, folder=None):
    generator = torch.Generator().manual_seed(1)
    angles = torch.randint(8, (2048,), generator=generator) * torch.pi / 4
    points = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.1 * torch.randn(2048, 2, generator=generator)
    torch.manual_seed(0)
    net = nn.ModuleList(nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, size)) for size in (4, 2))
    schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=320)
    optimizer = partial(torch.optim.Adam, lr=lr)
    brain = make_brain(net, optimizer, Autoencoder, scheduler_factory=schedule, output_folder=folder)
    brain.fit(range(10), loader([(each,) for each in points.split(64)]))
    return brain


def test_a_run_that_only_comes_back_to_chance_after_a_leap_is_a_failure(tmp_path):
    with pytest.raises(TrainingDiverged, match=r"by step 320: .* grown severalfold"):
        fit_autoencoder(1.0, tmp_path)


def test_sound_examples_that_a_blown_up_model_fails_on_are_blamed_on_the_rate(tmp_path, caplog):
    with contextlib.suppress(TrainingDiverged):
        fit_autoencoder(2.0, tmp_path)
    assert "None is listed" in caplog.text and not (tmp_path / "bad_examples.jsonl").exists()


@pytest.mark.parametrize(
    ("last_losses", "is_failure"),
    [([40.0, 110.0] * 9 + [0.0007, 60.0], True), ([0.01] * 18 + [200.0, 300.0], False)],
    ids=["exploded, with one easy example", "sound, with two hard examples"],
)
def test_at_batch_size_1_most_examples_decide_whether_a_run_has_exploded(last_losses, is_failure):
    """The losses are scripted, since where a real run at such a rate ends depends on the CPU's rounding."""
    history = LossHistory(window=20, tolerance=0.5)
    for step, loss in enumerate([0.5] * 20 + last_losses, 1):
        history.add(StepRecord(step=step, loss=loss, grad_norm=1.0))
    assert Start().looks_failed(history) == is_failure
    assert Start().is_untrained(history, present=history.level, blank=0.5) == is_failure


@pytest.mark.parametrize("seed", [4, 6, 7])
def test_a_sound_run_whose_first_losses_leap_and_whose_weights_grow_is_a_success(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(500, 256, 4)
    targets = 0.2 * inputs[..., :1].sign() + 0.98 * torch.randn(500, 256, 1)
    targets[5, 0] = 300
    net = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=500)
    brain = make_brain(net, partial(torch.optim.Adam, lr=0.1), scheduler_factory=schedule)
    brain.fit(range(1), loader(list(zip(inputs, targets, strict=True))))
    assert brain.optimizer_step == 500


@pytest.mark.parametrize("lr", [0.01, 0.3])
def test_the_same_run_is_a_success_if_it_learns(lr):
    assert fit_autoencoder(lr).avg_train_loss < 5  # Predicting the mean gives 20.


@pytest.mark.parametrize("scale", [30.0, 1e4])
def test_a_run_that_can_learn_nothing_and_meets_a_huge_early_target_is_left_alone(scale):
    data = Data(lambda index, inputs, target: target.mul_(scale if index == 5 * BATCH else 1))
    data.targets = torch.randn(data.targets.shape, generator=torch.Generator().manual_seed(3))
    assert fit(toy(), epochs=6, data=data).optimizer_step == 600


class AppliesOnlyAt(Guard):
    def __init__(self, step):
        self.step = step

    def check(self, record):
        return Verdict.apply() if record.step == self.step else Verdict.skip("it is not wanted")


def test_a_run_whose_guard_skips_every_update_is_a_failure_and_again_when_the_command_is_rerun(tmp_path):
    for _ in range(2):
        with pytest.raises(TrainingDiverged, match="the guards have skipped all 300 updates"):
            fit(toy(tmp_path, guards=[AppliesOnlyAt(None)]))


def test_so_is_a_second_fit_whose_guard_skips_every_update(tmp_path):
    for _ in range(2):
        brain = fit(toy(tmp_path, guards=[AppliesOnlyAt(300)]))
        with pytest.raises(TrainingDiverged, match="the guards have skipped all 300 updates, so this fit"):
            fit(brain)


def test_short_fits_that_skip_every_update_add_up():
    brain = make_brain(guards=[AppliesOnlyAt(None)])
    brain.fit([0], loader(make_batches(20)))
    with pytest.raises(TrainingDiverged, match="the guards have skipped all 40 updates"):
        brain.fit([1], loader(make_batches(20)))


def test_a_debug_run_may_end_before_its_guard_lets_an_update_through():
    assert fit(toy(guards=[AppliesOnlyAt(6)], debug=True)).skipped_steps == 4


@pytest.mark.parametrize("step", [1, 300])
def test_a_guard_may_skip_all_but_one_update(step):
    assert fit(toy(guards=[AppliesOnlyAt(step)])).optimizer_step == 1


def with_dead_unit():
    net = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    net[0].bias.data[0] = -1e3
    return net


@pytest.mark.parametrize(
    "ending", [{"optimizer_step_limit": 1}, {"debug": True, "debug_batches": 1, "debug_epochs": 1}]
)
def test_a_last_update_that_makes_a_weight_nan_raises(ending):
    brain = toy(net=with_dead_unit(), optimizer=partial(torch.optim.Adam, eps=0), **ending)
    with pytest.raises(TrainingDiverged, match=r"'model.0.weight' has come to hold NaN.*eps"):
        fit(brain)


def test_a_weight_that_the_last_hook_spoils_raises():
    class Spoiling(Toy):
        def on_stage_end(self, stage, stage_loss, epoch):
            if stage is Stage.VALID:
                self.modules.model[0].bias.data[0] = INF

    with pytest.raises(TrainingDiverged, match=r"'model.0.bias' has come to hold inf"):
        fit(toy(cls=Spoiling), epochs=1, valid=Data())


def test_a_mask_of_minus_infinity_is_no_fault():
    net = model()
    net.register_buffer("mask", torch.tensor([0.0, -INF]))
    assert error_of(fit(toy(net=net)).modules.model) < 0.1


class SavesItself(Toy):
    """Spoils a buffer once, just before the hook that saves."""

    spoilt = False

    def save(self, hook):
        if hook == self.hparams.hook and self.global_step % 100 == 0:
            if self.global_step == 200 and not self.spoilt:
                type(self).spoilt = True
                self.modules.model[1].running_mean.fill_(INF)
            self.checkpointer.save_and_keep_only(meta={"loss": 1.0}, min_keys=["loss"])

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.save("batch")

    def on_stage_end(self, stage, stage_loss, epoch):
        self.save(stage)


@pytest.mark.parametrize("hook", ["batch", Stage.TRAIN, Stage.VALID])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_hook_whose_save_finds_bad_state_raises_the_alarm(hook, rolls_back, tmp_path, caplog):
    recovery = Rollback() if rolls_back else None
    brain = toy(tmp_path, net=model(norm=True), cls=type("Once", (SavesItself,), {}), hook=hook, recovery=recovery)
    if rolls_back:
        assert error_of(fit(brain, epochs=5, valid=Data()).modules.model) < 0.15
        assert "running_mean" in caplog.text and "Rolled back" in caplog.text
    else:
        with pytest.raises(TrainingDiverged, match=r"(?s)running_mean.*last good checkpoint.*Diagnosis"):
            fit(brain, valid=Data())
        assert list(saved_errors(tmp_path, norm=True)) == [100]


def huge_target(step):
    return Data(lambda index, inputs, target: index == step * BATCH - 1 and target.fill_(1e15))


@pytest.mark.parametrize("step", [1, 7, 50])
def test_a_giant_gradient_is_named_at_once_and_at_the_end(step, caplog):
    fit(toy(max_grad_norm=0, guards=[DivergenceGuard(tolerance=INF)]), epochs=1, data=huge_target(step))
    named = [text for text in warnings_in(caplog) if text.startswith(f"Step {step} applied a gradient of norm")]
    assert len(named) == 2 and "max_grad_norm" in named[0]


@pytest.mark.parametrize("cure", [{"max_grad_norm": 5.0}, {"max_grad_norm": 0, "guards": [SpikeGuard()]}])
def test_the_cures_for_a_giant_gradient_work(cure, caplog):
    assert error_of(fit(toy(**cure), data=huge_target(90)).modules.model) < 0.1
    assert "gradient of norm" not in caplog.text


class Student(Toy):
    def compute_objectives(self, predictions, batch, stage):
        with torch.no_grad():
            hint = self.hparams.find(self)(batch[0])
        return super().compute_objectives(predictions, batch, stage) + 0.1 * (predictions - hint).square().mean()


@pytest.mark.parametrize("where", ["hparams", "attribute", "checkpointer"])
def test_a_skip_leaves_no_trace_in_a_teacher(where, tmp_path):
    teacher, reference = model(norm=True), model(norm=True)
    known = {"teacher": teacher} if where == "hparams" else {}
    checkpointer = Checkpointer(tmp_path, {"teacher": teacher} if where != "attribute" else {})
    brain = toy(cls=Student, find=lambda brain: teacher, checkpointer=checkpointer, ckpt_interval_steps=10, **known)
    if where == "attribute":
        brain.teacher = teacher
    fit(brain, epochs=1, data=Data(lambda index, inputs, target: index // BATCH == 20 and inputs.fill_(NAN)))
    for step, inputs in enumerate(Data().inputs.split(BATCH)):
        if step != 20:
            reference(inputs)
    assert_same(teacher, reference)
