"""Settings come from the command: what a resume does when the command is not the one that saved."""

import shutil
from functools import partial

import pytest
import torch
from torch import optim
from torch.optim import lr_scheduler as lrs

from brain_core import Checkpointer, CheckpointError, EpochCounter, Stage
from tests.released import runs
from tests.resume.commands import BATCHES, STOP, Stoppable, changes_in, command, plain_run, stopped
from tests.tasks import ADAM, DECAY, SGD, assert_same, faulty_loss, loader, make_brain, mlp, warnings_in

SLOWER = partial(ADAM, lr=0.002)
LOWERED = "lr of the optimizer from 0.01 to 0.002"


def files_in(folder):
    return {path: path.read_bytes() for path in folder.glob("*/*")}


def epochs_of(folder, epochs, opt_class=ADAM, **hparams):
    brain = make_brain(mlp(norm=False), opt_class, checkpointer=Checkpointer(folder), max_grad_norm=None, **hparams)
    brain.fit(epochs, loader(BATCHES))
    return brain


ENDS = {
    "range": (lambda: range(2), {}),
    "counter": (lambda: EpochCounter(2), {}),
    "names": (lambda: ["warm", "main"], {}),
    "limit at an epoch's end": (lambda: range(9), {"optimizer_step_limit": 8}),
    "limit inside an epoch": (lambda: range(9), {"optimizer_step_limit": 6}),
}


@pytest.mark.parametrize("name", ENDS)
def test_a_finished_run_refuses_another_rate_and_keeps_its_files(name, tmp_path):
    epochs, limit = ENDS[name]
    first, files = epochs_of(tmp_path, epochs(), **limit), files_in(tmp_path)
    with pytest.raises(CheckpointError) as error:
        epochs_of(tmp_path, epochs(), SLOWER, **limit)
    assert f"The run in {tmp_path} has finished, at step {first.global_step}" in str(error.value)
    assert LOWERED in str(error.value)
    assert files_in(tmp_path) == files
    assert_same(epochs_of(tmp_path, epochs(), **limit).modules, first.modules)


@pytest.mark.parametrize("epochs", [range(1), iter(range(2))], ids=["past the end", "no known end"])
def test_another_rate_is_refused_wherever_no_epoch_is_left(epochs, tmp_path):
    epochs_of(tmp_path, range(2))
    with pytest.raises(CheckpointError, match=LOWERED):
        epochs_of(tmp_path, epochs, SLOWER)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"schedule": partial(DECAY, gamma=0.5)}, "gamma of the scheduler from 0.95 to 0.5"),
        ({"max_grad_norm": 0.1}, "max_grad_norm of the run from None to 0.1"),
        ({"grad_accumulation_factor": 2}, "grad_accumulation_factor of the run from 1 to 2"),
    ],
)
def test_a_finished_run_names_any_changed_setting(change, words, tmp_path):
    command(tmp_path, schedule=DECAY)
    with pytest.raises(CheckpointError, match=words):
        command(tmp_path, **{"schedule": DECAY, **change})


def test_a_finished_run_is_tested_whatever_the_rate(tmp_path):
    expected = faulty_loss(command(tmp_path).modules.model(BATCHES[0][0]), BATCHES[0]).item()
    assert command(tmp_path, SLOWER, test_only=True).evaluate(loader(BATCHES[:1])) == pytest.approx(expected)


@pytest.mark.parametrize("kind", [lrs.CosineAnnealingLR, lrs.PolynomialLR])
def test_a_finished_run_trains_on_under_a_longer_schedule(kind, tmp_path, caplog):
    short, long = (lambda optimizer: kind(optimizer, 8)), (lambda optimizer: kind(optimizer, 16))
    assert command(tmp_path, ADAM, short, epochs=2).optimizer.param_groups[0]["lr"] == pytest.approx(0)
    resumed = command(tmp_path, ADAM, long, epochs=4)
    assert_same(resumed.modules.model, plain_run((ADAM, short), (ADAM, long), at=8, steps=16), 1e-6)
    (line,) = changes_in(caplog)
    assert line.endswith("of the scheduler from 8 to 16")


def test_a_change_is_applied_and_logged_once(tmp_path, caplog):
    stopped(tmp_path, ADAM, DECAY)
    stopped(tmp_path, SLOWER, DECAY, stop=9)
    assert_same(command(tmp_path, SLOWER, DECAY).modules.model, plain_run((ADAM, DECAY), (SLOWER, DECAY)), 1e-6)
    assert changes_in(caplog) == [LOWERED]


def test_a_schedule_that_ends_before_the_run_has_come_is_refused(tmp_path):
    stopped(tmp_path, ADAM, partial(lrs.OneCycleLR, max_lr=0.01, total_steps=20))
    with pytest.raises(CheckpointError, match="does not reach as far as the run has come"):
        command(tmp_path, ADAM, partial(lrs.OneCycleLR, max_lr=0.01, total_steps=4))


COSINE = partial(lrs.CosineAnnealingLR, T_max=20)
SWAPS = {
    "Adam to AdamW": ((ADAM, None), (partial(optim.AdamW, lr=0.01, weight_decay=0.3), None), "from Adam to AdamW"),
    "AdamW to Adam": ((partial(optim.AdamW, lr=0.01), None), (ADAM, None), "from AdamW to Adam"),
    "momentum added": ((partial(SGD, momentum=0), None), (SGD, None), "momentum of the optimizer from 0 to 0.9"),
    "betas": ((ADAM, None), (partial(ADAM, betas=(0.5, 0.9)), None), "from (0.9, 0.999) to (0.5, 0.9)"),
    "from a rate of 0": ((partial(ADAM, lr=0.0), DECAY), (ADAM, DECAY), "from 0.0 to 0.01"),
    "another scheduler": ((ADAM, DECAY), (ADAM, COSINE), "from ExponentialLR to CosineAnnealingLR"),
    "no scheduler": ((ADAM, DECAY), (ADAM, None), "from ExponentialLR to None"),
}


@pytest.mark.parametrize("name", SWAPS)
def test_another_algorithm_that_can_use_the_state_takes_over(name, tmp_path, caplog):
    first, second, words = SWAPS[name]
    stopped(tmp_path, *first)
    assert_same(command(tmp_path, *second).modules.model, plain_run(first, second), 1e-6)
    assert words in changes_in(caplog)[0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (ADAM, SGD),
        (SGD, ADAM),
        (ADAM, optim.Adamax),
        (ADAM, optim.NAdam),
        (optim.Adagrad, optim.RMSprop),
        (ADAM, partial(ADAM, amsgrad=True)),
        (optim.RMSprop, partial(optim.RMSprop, momentum=0.9)),
    ],
)
def test_an_optimizer_that_cannot_use_the_state_is_refused(first, second, tmp_path):
    stopped(tmp_path, first)
    with pytest.raises(CheckpointError, match="Build it as it was"):
        command(tmp_path, second)
    assert_same(command(tmp_path, first).modules.model, plain_run((first, None)))


class Halving(Stoppable):
    def on_fit_batch_end(self, *args):
        if self.global_step == 3:
            self.optimizer.param_groups[0]["lr"] /= 2
            self.optimizer.param_groups[0]["weight_decay"] = 0.25
            self.max_grad_norm = 1e6
        super().on_fit_batch_end(*args)


@pytest.mark.parametrize("schedule", [None, DECAY], ids=["constant", "scheduled"])
def test_what_a_hook_has_moved_is_restored_and_is_no_change(schedule, tmp_path, caplog):
    whole = command(tmp_path / "whole", ADAM, schedule, cls=Halving)
    stopped(tmp_path / "stopped", ADAM, schedule, cls=Halving)
    for _ in range(2):  # The second time the run has finished.
        resumed = command(tmp_path / "stopped", ADAM, schedule, cls=Halving)
        assert_same(resumed.modules, whole.modules)
        assert resumed.max_grad_norm == 1e6
    assert not changes_in(caplog)


@pytest.mark.parametrize(("schedule", "decay"), [(None, 1), (DECAY, 0.95**12)], ids=["constant", "scheduled"])
def test_a_new_rate_keeps_a_hooks_cut(schedule, decay, tmp_path, caplog):
    stopped(tmp_path, ADAM, schedule, cls=Halving)
    (group,) = command(tmp_path, SLOWER, schedule, cls=Halving).optimizer.param_groups
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.001 * decay), 0.25)
    assert changes_in(caplog) == [LOWERED]


def test_what_a_hook_has_set_outlasts_a_new_function_for_the_rate(tmp_path):
    def linear(length):
        return partial(lrs.LambdaLR, lr_lambda=lambda step: 1 - step / length)

    stopped(tmp_path, ADAM, linear(12), cls=Halving)
    (group,) = command(tmp_path, ADAM, linear(24), cls=Halving).optimizer.param_groups
    assert (group["lr"], group["weight_decay"]) == (pytest.approx(0.005), 0.25)


class Retuning(Stoppable):
    def on_fit_batch_end(self, *args):
        if self.global_step == 3:
            self.optimizer.param_groups[0]["momentum"] = 0.95
            self.checkpointer.recoverables["scheduler"].gamma = 0.5
        super().on_fit_batch_end(*args)


def test_a_new_momentum_is_taken_as_given_and_a_hooks_change_to_the_scheduler_lasts(tmp_path):
    stopped(tmp_path, partial(SGD, momentum=0.5), DECAY, cls=Retuning)
    (group,) = command(tmp_path, partial(SGD, momentum=0.8), DECAY, cls=Retuning).optimizer.param_groups
    assert (group["momentum"], group["lr"]) == (0.8, pytest.approx(0.05 * 0.95**3 * 0.5**9))


class ByEpoch(Stoppable):
    def init_optimizers(self):
        super().init_optimizers()
        self.annealing = lrs.CosineAnnealingLR(self.optimizer, self.hparams.length)
        self.checkpointer.add_recoverable("annealing", self.annealing)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.TRAIN:
            self.annealing.step()


class BuiltLate(ByEpoch):
    """Its scheduler comes after the default hook has resumed."""

    init_optimizers = Stoppable.init_optimizers

    def on_fit_start(self):
        super().on_fit_start()
        self.annealing = lrs.CosineAnnealingLR(self.optimizer, self.hparams.length)
        self.checkpointer.add_recoverable("annealing", self.annealing)
        self.checkpointer.recover_if_possible()


@pytest.mark.parametrize(("opt_class", "lr"), [(ADAM, 0.01), (SLOWER, 0.002)], ids=["same rate", "lower rate"])
def test_a_scheduler_that_a_hook_steps_gets_its_new_length(opt_class, lr, tmp_path, caplog):
    command(tmp_path, cls=ByEpoch, length=2, epochs=2)
    resumed = command(tmp_path, opt_class, cls=ByEpoch, length=6, epochs=3)
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(lr / 2)  # It is halfway down.
    assert "T_max of annealing from 2 to 6" in changes_in(caplog)[0]


def test_a_scheduler_that_is_built_after_the_load_says_that_it_cannot_go_back(tmp_path, caplog):
    command(tmp_path, cls=BuiltLate, length=2, epochs=2)
    assert command(tmp_path, cls=BuiltLate, length=6).annealing.T_max == 6
    assert "The new settings of annealing act only from the rate that the run had reached" in caplog.text


@pytest.mark.parametrize("cls", [ByEpoch, BuiltLate])
def test_a_scheduler_that_a_hook_steps_is_no_change(cls, tmp_path, caplog):
    stopped(tmp_path / "stopped", cls=cls, length=4)
    assert_same(*(command(tmp_path / name, cls=cls, length=4).modules for name in ("stopped", "whole")))
    assert not changes_in(caplog)


class LoadingByHand(Halving):
    """As many of SpeechBrain's recipes do."""

    def on_fit_start(self):
        self.init_optimizers()
        self.checkpointer.add_recoverables({"model": self.modules.model, "optimizer": self.optimizer})
        self.checkpointer.recover_if_possible()


ONE_CYCLE = partial(lrs.OneCycleLR, max_lr=0.01, total_steps=20)


@pytest.mark.parametrize("schedule", [None, COSINE, ONE_CYCLE], ids=["constant", "cosine", "one cycle"])
def test_a_hook_that_loads_by_itself_sees_no_change_in_the_same_command(schedule, tmp_path, caplog):
    stopped(tmp_path / "stopped", ADAM, schedule, cls=LoadingByHand)
    resumed, whole = (command(tmp_path / name, ADAM, schedule, cls=LoadingByHand) for name in ("stopped", "whole"))
    assert_same(resumed.modules, whole.modules)
    assert not changes_in(caplog)


@pytest.mark.parametrize(("schedule", "decay"), [(None, 1), (DECAY, 0.95**12)], ids=["constant", "scheduled"])
def test_a_hook_that_loads_by_itself_gets_the_new_rate(schedule, decay, tmp_path, caplog):
    stopped(tmp_path, ADAM, schedule, cls=LoadingByHand)
    resumed = command(tmp_path, SLOWER, schedule, cls=LoadingByHand)
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.001 * decay)
    assert changes_in(caplog) == [LOWERED]


def test_a_rate_that_was_left_to_the_optimizer_can_be_set(tmp_path, caplog):
    class Relative(optim.Optimizer):
        def __init__(self, parameters, lr=None):
            super().__init__(parameters, {"lr": lr})

        def step(self):
            pass

    stopped(tmp_path, Relative)
    assert command(tmp_path, partial(Relative, lr=0.1)).optimizer.param_groups[0]["lr"] == 0.1
    assert changes_in(caplog) == ["lr of the optimizer from None to 0.1"]


class Noam:
    """A schedule that owes nothing to torch's."""

    def __init__(self, optimizer, peak):
        self.optimizer, self.peak, self.count = optimizer, peak, 0

    def step(self):
        self.count += 1
        self.optimizer.param_groups[0]["lr"] = self.peak / self.count**0.5

    def state_dict(self):
        return {"peak": self.peak, "count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_schedule_of_ones_own_keeps_its_count_and_takes_its_new_setting(tmp_path, caplog):
    stopped(tmp_path, ADAM, partial(Noam, peak=0.02))
    resumed = command(tmp_path, ADAM, partial(Noam, peak=0.004))
    assert resumed.optimizer.param_groups[0]["lr"] == pytest.approx(0.004 / 12**0.5)
    assert changes_in(caplog) == ["peak of the scheduler from 0.02 to 0.004"]


def test_a_new_clipping_level_takes_effect(tmp_path, caplog):
    stopped(tmp_path, partial(SGD, momentum=0))
    before = torch.nn.utils.parameters_to_vector(plain_run((partial(SGD, momentum=0), None), steps=STOP).parameters())
    resumed = command(tmp_path, partial(SGD, momentum=0), max_grad_norm=0.01, optimizer_step_limit=STOP + 1)
    moved = torch.nn.utils.parameters_to_vector(resumed.modules.parameters()) - before
    assert moved.norm().item() == pytest.approx(0.05 * 0.01, rel=1e-3)
    assert changes_in(caplog) == ["max_grad_norm of the run from None to 0.01"]


def released(folder):
    return shutil.copytree(runs.FIXTURES / "inside_epoch", folder)


def test_a_released_checkpoint_resumes_without_a_word_under_its_own_command(tmp_path, caplog):
    assert runs.run("inside_epoch", released(tmp_path / "run"))["steps"][0] == 10
    assert not warnings_in(caplog)


def test_a_released_checkpoints_settings_win_with_a_warning(tmp_path, caplog, monkeypatch):
    same = runs.run("inside_epoch", released(tmp_path / "same"))
    monkeypatch.setattr(torch.optim, "Adam", lambda parameters, lr: SLOWER(parameters, weight_decay=0.5))
    steeper = partial(lrs.StepLR, step_size=5, gamma=0.5)
    changed = runs.run("inside_epoch", released(tmp_path / "changed"), scheduler_factory=steeper)
    assert_same(changed["weights"], same["weights"])
    (warning,) = warnings_in(caplog)
    assert "lr of the optimizer is 0.01, not 0.002" in warning
    assert "weight_decay of the optimizer is 0, not 0.5" in warning
    assert "gamma of the scheduler is 0.97, not 0.5" in warning


def test_after_a_released_checkpoint_a_setting_takes_its_new_value(tmp_path):
    folder, flat = released(tmp_path / "run"), partial(lrs.StepLR, step_size=5, gamma=1.0)
    runs.run("inside_epoch", folder, scheduler_factory=partial(flat, gamma=0.5), optimizer_step_limit=12)
    assert runs.run("inside_epoch", folder, scheduler_factory=flat)["lr"] == pytest.approx(0.01)
