"""A rise of the loss starts a trial, and only the trial's result acts on the run."""

import math
import re
import signal
import tempfile
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.recovery import hostile, shifting, surrogates
from benchmarks.recovery.plain import plain_loop
from benchmarks.recovery.runs import Setting, run
from brain_core import Checkpointer, DivergenceGuard, EarlyStopping, Freeze, Rollback, TrainingDiverged
from tests.distributed.tasks import listen, plan_for, weights
from tests.ranks import run_ranks
from tests.recovery.test_good_checkpoint import GOOD, NewTerm, diverge, preempted_at
from tests.recovery.test_rollback import restored_steps
from tests.recovery.toy import BATCH, Data, Toy, error_of, fit, model, rate_from, saved_errors, toy
from tests.tasks import NAN, assert_same, warnings_in

OFF = DivergenceGuard(tolerance=math.inf)
LOOKING_ILL = shifting.HEALTHY | surrogates.HEALTHY | hostile.HEALTHY


def repairing():
    return {"guards": [DivergenceGuard()], "recovery": Rollback()}


def burst(start, steps=20, rate=10.0):
    def before(brain, batch):
        brain.optimizer.param_groups[0]["lr"] = rate if 0 <= brain.global_step - start < steps else 0.01

    return before


def latest_in(folder):
    net = model()
    Checkpointer(folder, {"model": net}).recover_if_possible()
    return net


def rising_to(peak):
    return partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: peak ** min(max(step - 100, 0) / 100, 1))


# Damage, with bare defaults


@pytest.mark.parametrize(
    "settings", [{"before": burst(205)}, {"scheduler_factory": rising_to(100)}], ids=["burst", "warm-up"]
)
def test_a_damaged_run_stops_and_leaves_a_good_checkpoint(settings, tmp_path):
    message = diverge(toy(tmp_path, **settings))
    assert "Lower the learning rate" in message and "Rollback" in message
    assert error_of(fit(toy(), epochs=1).modules.model) >= saved_errors(tmp_path).popitem()[1]


def test_a_run_at_300_times_its_rate_stops():
    diverge(toy(lr=3.0), match="far too high from the first step")


def test_the_trials_losses_are_those_of_the_two_sets_of_weights():
    brain = toy(before=rate_from(295))
    present, old = re.search(r"loss of (\S+), and .* have (\S+)\. ", diverge(brain, 3, "has ended with")).groups()
    data = Data()
    last = nn.functional.mse_loss(brain.modules.model(data.inputs[-3 * BATCH :]), data.targets[-3 * BATCH :])
    assert float(present) == pytest.approx(last.item(), rel=1e-3) and float(old) < 2 * GOOD


@pytest.mark.parametrize("step", [290, 299, 300])
@pytest.mark.parametrize("epochs", [lambda: range(3), lambda: iter(range(3))], ids=["known end", "unknown end"])
@pytest.mark.sampled
def test_damage_in_the_last_steps_is_no_success(step, epochs, tmp_path):
    def attempt(**settings):
        brain = toy(before=rate_from(step, 10.0), **settings)
        brain.fit(epochs(), Data(), Data(), None, {"batch_size": BATCH}, {"batch_size": 800})
        return brain

    with pytest.raises(TrainingDiverged, match=r"(?s)has ended with these weights.*of step 200"):
        attempt(folder=tmp_path / "bare")
    repaired = attempt(folder=tmp_path / "repaired", **repairing())
    assert error_of(repaired.modules.model) == error_of(latest_in(tmp_path / "repaired")) < GOOD


def test_a_run_that_early_stopping_ends_is_judged_too():
    brain = toy(before=rate_from(295, 10.0), callbacks=[EarlyStopping(patience=1)])
    with pytest.raises(TrainingDiverged, match="by step 300"):
        fit(brain, epochs=9, valid=Data())


def test_damage_to_weights_that_were_frozen_when_the_reference_was_taken_is_seen():
    def before(brain, batch):
        brain.modules.model[0].requires_grad_(brain.global_step >= 205)
        brain.optimizer.param_groups[0]["lr"] = 100.0 if brain.global_step >= 205 else 0.01

    net = fit(toy()).modules.model
    groups = [{"params": net[index].parameters()} for index in (0, 3)]
    diverge(
        toy(before=before, net=net, optimizer=lambda _: torch.optim.Adam(groups, 0.01)),
        match="present weights have a loss",
    )


def test_a_run_that_heals_gets_the_time(caplog):
    def before(brain, batch):
        if brain.global_step == 300:
            brain.modules.model[3].bias.data.fill_(4.0)

    settings = {"before": before, "lr": 0.003}
    brain = fit(toy(**settings), epochs=8)
    assert_same(brain.modules, fit(toy(guards=[OFF], **settings), epochs=8).modules)
    assert error_of(brain.modules.model) < 2 * GOOD and not warnings_in(caplog)


def test_smaller_damage_is_a_warning_in_the_last_lines(caplog):
    def before(brain, batch):
        if brain.global_step == 370:
            brain.optimizer.param_groups[0]["lr"] = 0.0
            brain.modules.model[3].bias.data.add_(0.35)

    fit(toy(before=before), epochs=4)
    assert re.match(r"This run ends worse than it has been: .* That is [1-4]\d% of what", warnings_in(caplog)[-1])


def test_turned_off_it_lets_a_wrecked_run_return():
    assert error_of(fit(toy(before=burst(205), guards=[OFF])).modules.model) > 1


class ByHand(Toy):
    def fit_batch(self, batch):
        self.on_fit_batch_start(batch, True)
        loss = self.compute_objectives(self.modules.model(batch[0]), batch, None)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.modules.model[3].weight.mul_(0.999)
        return loss.detach()


class WithClosure(Toy):
    def fit_batch(self, batch):
        def closure():
            self.optimizer.zero_grad()
            (loss := self.compute_objectives(self.modules.model(batch[0]), batch, None)).backward()
            return loss

        self.on_fit_batch_start(batch, True)
        return self.optimizer.step(closure).detach()


STEPS = {
    "by hand": {"cls": ByHand},
    "closure": {"cls": WithClosure},
    "accumulation": {"grad_accumulation_factor": 2},
    "fp16": {"precision": "fp16"},
    "frozen at first": {"callbacks": [Freeze("model.0", until_step=50)]},
}


@pytest.mark.parametrize("name", STEPS)
def test_any_step_is_judged_and_its_trials_leave_no_trace(name, caplog):
    settings = dict(STEPS[name])
    diverge(toy(before=burst(105, rate=3.0), **settings), epochs=3, match="present weights have a loss")
    settings["cls"] = type("Late", (Early, settings.get("cls", Toy)), {})
    judged, unjudged = (fit(toy(net=model(norm=True), guards=each, **settings), 1) for each in ([], [OFF]))
    assert_same(judged.modules, unjudged.modules)


class Early(Toy):
    def compute_objectives(self, predictions, batch, stage):
        return super().compute_objectives(predictions, batch, stage) + 50 * (self.global_step > 22)


def on_a_rank(rank, plan, folder):
    def attempt(name, epochs, **settings):
        return fit(toy(folder / name, parallel=plan_for(plan), output_folder=folder / name, **settings), epochs)

    warnings = listen()
    late = [weights(attempt(f"late {len(each)}", 1, cls=Early, guards=each)) for each in ([], [OFF])]
    assert_same(*late)
    assert not warnings
    with pytest.raises(SystemExit):
        attempt("bare", 4, before=preempted_at(170, rate_from(155)))
    with pytest.raises(TrainingDiverged) as alarm:
        attempt("bare", 4, before=rate_from(155))
    repaired = attempt("repaired", 4, before=burst(155, 5), **repairing())
    return str(alarm.value), repaired.optimizer_step, weights(repaired)


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_ranks_make_their_trials_together_and_across_a_resume(plan, tmp_path):
    first, second = run_ranks(on_a_rank, 2, plan, tmp_path)
    assert first[:2] == second[:2]
    message, updates, repaired = first
    assert "from before step 156 have 0.0" in message and "of step 150" in message
    net = model()
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(repaired), net.parameters())
    assert updates < 180 and error_of(net) < 1.5 * GOOD


# Healthy runs that look ill. The benchmark has all of them, on more seeds.


@pytest.mark.parametrize(
    "name",
    [
        "curriculum",
        "late loss term, 100x",
        "KL annealing",
        "mixed tasks",
        "heavy-tailed targets",
        "REINFORCE, sparse rewards",
        "group-relative policy gradient",
        "Q-learning",
        "constraint with a multiplier",
        "late mixup, own generator",
    ],
)
def test_a_healthy_run_that_looks_ill_has_the_bits_of_a_plain_loop(name):
    result = run(LOOKING_ILL[name](30), Setting.NEW_PROJECT)
    assert not result.warnings and torch.equal(result.weights, plain_loop(LOOKING_ILL[name](30)))


def test_a_carried_state_that_makes_a_rerun_worse_is_no_evidence():
    assert not run(LOOKING_ILL["stateful stream with gaps"](32)).warnings


def test_a_loss_that_rises_since_the_model_makes_its_own_targets_is_no_evidence(caplog):
    class Bootstrapping(Toy):
        """The values grow towards 100, and so does the loss at an episode's end. The old ones agree with themselves."""

        def compute_objectives(self, predictions, batch, stage):
            goes_on = (torch.arange(BATCH) % 8 > 0)[:, None]
            return (predictions - (1 + 1.13 * goes_on * predictions.detach().mean())).square().mean()

    fit(toy(cls=Bootstrapping, lr=0.003, **repairing()), epochs=4)
    assert not warnings_in(caplog)


class Settings:
    generator = np.random.default_rng()


def noise():
    return Settings.generator.normal(0, 0.01)


def test_a_trial_leaves_a_global_generator_as_it_was():
    class Noisy(NewTerm):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0] + noise())

    def attempt(guards):
        Settings.generator = np.random.default_rng(0)
        return fit(toy(cls=Noisy, guards=guards)).modules

    assert_same(attempt([]), attempt([OFF]))


# What it costs


def passes_of(epochs, data=None, **settings):
    passes = []
    fit(toy(before=lambda brain, batch: passes.append(None), **settings), epochs, data)
    return len(passes) - 100 * epochs


def test_a_run_whose_loss_does_not_rise_gets_no_extra_pass_and_no_larger_checkpoint(tmp_path):
    assert passes_of(6, Data(lambda index, inputs, target: target.add_(0.5 * (-1) ** index)), folder=tmp_path) == 0
    assert {"model", "optimizer", "brain"} == Checkpointer(tmp_path).find_checkpoint().paramfiles.keys()


def test_a_loss_that_rises_in_every_epoch_gets_ever_fewer_trials():
    ordered = Data(lambda index, inputs, target: index >= 1000 and target.add_(2.0 * (-1) ** index))
    early, whole = (passes_of(epochs, ordered, **repairing()) for epochs in (6, 14))
    assert 0 < whole - early < early <= 100


# With Rollback


@pytest.mark.parametrize("step", [70, 130])
def test_one_damaged_weight_after_a_sound_start_goes_back_to_the_last_good_snapshot(step, caplog):
    def before(brain, batch):
        if brain.global_step == step:
            brain.modules.model[3].weight.data[0, 0] = 1e4

    error = error_of(fit(toy(before=before, **repairing()), epochs=5).modules.model)
    assert restored_steps(caplog) == [step - 10] and "is left as it is" in caplog.text
    assert error < 1.2 * error_of(fit(toy(), epochs=5).modules.model)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_rollback_that_ends_worse_than_what_it_undid_gives_that_back(on_disk, tmp_path, caplog):
    spoilt = Data(lambda index, inputs, target: 36 <= index // BATCH < 40 and inputs.fill_(NAN))
    settings = {"recovery": Rollback(on_disk=on_disk), "output_folder": tmp_path, "lr": 0.03}

    def attempt(stop=None):
        def before(brain, batch):  # After the rollback nothing more is learnt.
            brain.optimizer.param_groups[0]["lr"] = 0.03 * (brain.global_step <= 40)

        return fit(toy(tmp_path / "saves", preempted_at(stop, before), **settings), 1, spoilt)

    with pytest.raises(SystemExit):
        attempt(stop=60)
    brain = attempt()
    assert restored_steps(caplog) == [20] and "So the run ends with those weights." in caplog.text
    expected = fit(toy(lr=0.03, optimizer_step_limit=36), 1)
    assert_same(brain.modules, expected.modules)
    assert brain.optimizer_step == 36 and error_of(latest_in(tmp_path / "saves")) == error_of(expected.modules.model)


def test_a_rollback_that_has_helped_keeps_its_weights_and_says_no_more(caplog):
    spoilt = Data(lambda index, inputs, target: 36 <= index // BATCH < 40 and inputs.fill_(NAN))
    assert fit(toy(recovery=Rollback()), 1, spoilt).optimizer_step == 80
    assert "has not helped" not in caplog.text


def test_large_snapshots_go_to_disk_unasked_and_need_no_output_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    files = set()

    def before(brain, batch):
        files.update(tmp_path.glob("brain_core_snapshots_*/*"))
        if brain.global_step == 28:
            brain.modules.model[3].bias.data.fill_(NAN)

    nets = [model(), model()]
    nets[0].register_parameter("large", nn.Parameter(torch.zeros(9_000_000)))
    for net in nets:
        fit(toy(before=before, net=net, recovery=Rollback(), optimizer_step_limit=30))
    assert restored_steps(caplog) == [20, 20] and files and not any(each.exists() for each in files)
    assert_same(nets[0][0], nets[1][0])


# Programs that a trial could harm, or that could hide damage from it


def test_a_hook_neither_saves_nor_stops_the_run_under_a_trials_weights(tmp_path):
    def before(brain, batch):
        if 200 < brain.global_step < 206:
            brain.checkpointer.save_checkpoint()
        if brain.modules.model[0].weight.abs().max() < 0.1:
            brain.stop_training("the weights have vanished")

    def damage(brain, batch):  # The old weights win, so there is a blank pass.
        brain.modules.model[3].bias.data.add_(1.0 * (brain.global_step == 201))
        before(brain, batch)

    assert fit(toy(tmp_path, damage)).global_step == 300
    assert sum("step" not in each.meta for each in Checkpointer(tmp_path).list_checkpoints()) == 5


def dead_from(step):
    def before(brain, batch):
        if brain.global_step == step:
            brain.modules.model[0].bias.data.fill_(-50)

    return before


class Huber(Toy):
    def compute_objectives(self, predictions, batch, stage):
        errors = (predictions - batch[1]).abs()
        return torch.where(errors < 1, errors**2 / 2, errors - 0.5).mean()


class Focal(Toy):
    def compute_objectives(self, predictions, batch, stage):
        errors = (predictions - batch[1]).square()
        return (errors * (1 + errors.detach().tanh())).mean()


class Rescaling(Toy):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0].div_(255) * 255)


@pytest.mark.parametrize("cls", [Huber, Focal, Rescaling])
def test_a_collapse_is_seen_through_a_mask_a_detached_weighting_and_a_write_to_the_batch(cls):
    diverge(toy(before=dead_from(250), cls=cls), match="not coming back")


class Killing(Toy):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == 200:
            self.modules.model[0].bias.data.fill_(-50)
            self.hparams.then()


def test_a_collapse_in_the_last_update_before_a_resume_or_the_end_is_seen(tmp_path):
    diverge(toy(cls=Killing, then=bool), epochs=2, match="has ended with")
    with pytest.raises(SystemExit):
        fit(toy(tmp_path, cls=Killing, then=partial(signal.raise_signal, signal.SIGTERM)), 4)
    diverge(toy(tmp_path, cls=Killing, then=bool), epochs=4, match="not coming back")


def test_damage_adds_up_over_short_fits_unless_the_program_has_changed_the_weights_between_them():
    def before(brain, batch):
        if brain.global_step > 300:
            brain.optimizer.param_groups[0]["lr"] = 0.0
            brain.modules.model[3].weight.data.mul_(0.99)

    data = torch.utils.data.Subset(Data(), range(10 * BATCH))
    brain = fit(toy(before=before))
    with pytest.raises(TrainingDiverged):
        for _ in range(30):
            fit(brain, 1, data)
    brain = fit(toy())
    brain.modules.model[3].reset_parameters()
    assert fit(brain, 1, data).global_step == 310


def test_junk_in_the_last_batches_of_a_short_run_is_no_damage(caplog):
    junk = Data(lambda index, inputs, target: index >= 57 * BATCH and target.mul_(-3))
    fit(toy(lr=0.05, optimizer_step_limit=60), 1, junk)
    assert not warnings_in(caplog)


def test_a_second_loaders_iterator_is_not_used_up():
    class Paired(Toy):
        def compute_objectives(self, predictions, batch, stage):
            loss = super().compute_objectives(predictions, batch, stage)
            return loss + 0 * next(self.others) + 0.5 * (self.global_step > 200)

    brain = toy(cls=Paired)
    brain.others = iter(range(300))
    assert fit(brain).global_step == 300
