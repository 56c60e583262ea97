"""Resuming a run whose hooks, modules and data keep state in the places where people really keep it."""

import copy
import signal
from operator import attrgetter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from brain_core import Callback, Checkpointer, EpochCounter, KeepBest, Stage, seed_everything
from brain_core.state.snapshot import Snapshot
from tests.resume.killable import Augmented
from tests.tasks import SGD, Regressor, assert_same, loader, make_batches, make_brain, mlp


class Stoppable(Regressor):
    """Signals itself at the hparams' ``stop``: a stage, and a step of the run."""

    def batch_weight(self, batch):
        stage = Stage.TRAIN if self.modules.training else Stage.VALID
        if (stage, self.global_step) == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        return super().batch_weight(batch)


def fit(folder, cls, stop=None, model=lambda: mlp(dropout=0.2), data=lambda: Augmented(24), valid=None):
    seed_everything(0)
    counter = EpochCounter(3)
    brain = make_brain(model(), SGD, cls, Checkpointer(folder), stop=stop, counter=counter)
    valid_set = valid() if valid else loader(make_batches(2))
    brain.fit(counter, data(), valid_set, train_loader_kwargs={"batch_size": 6, "shuffle": True})
    return brain


def resumed_and_whole(tmp_path, cls=Stoppable, stop=(Stage.TRAIN, 5), **settings):
    with pytest.raises(SystemExit):
        fit(tmp_path / "stopped", cls, stop, **settings)
    resumed, whole = (fit(tmp_path / name, cls, **settings) for name in ("stopped", "whole"))
    assert_same(resumed.modules, whole.modules)
    return resumed, whole


@pytest.mark.parametrize("keep", [lambda loss: {"loss": loss}, lambda loss: Box(loss)])
def test_what_the_training_stage_notes_reaches_the_validation(keep, tmp_path):
    class Reporting(Stoppable):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage == Stage.TRAIN:
                self.train_stats = keep(stage_loss)
            else:
                reports.append((epoch, self.train_stats["loss"]))

    reports = []
    resumed_and_whole(tmp_path, Reporting, (Stage.VALID, 8))
    assert reports[:3] == reports[3:]


class Box:
    def __init__(self, loss):
        self.loss = loss

    def __getitem__(self, name):
        return getattr(self, name)


class KeepsOnlyTheFirst(Stoppable):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.checkpointer.save_and_keep_only({"loss": epoch}, min_keys=["loss"], keep_recent=False)


class GoesBack(Stoppable):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID and epoch == 3:
            self.checkpointer.recover_if_possible()
            self.hparams.counter.current = epoch


@pytest.mark.parametrize("cls", [KeepsOnlyTheFirst, GoesBack])
def test_an_epoch_is_saved_when_a_hook_has_left_no_checkpoint_of_it(cls, tmp_path):
    fit(tmp_path, cls)
    assert Checkpointer(tmp_path).find_checkpoint().meta["step"] == 12


class Centring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", None)

    def forward(self, x):
        if self.training:
            self.mean = x.mean(0) if self.mean is None else 0.9 * self.mean + 0.1 * x.mean(0)
        return x - self.mean


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return x * (1 + self.calls / 10)

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


@pytest.mark.parametrize("front", [Centring, Counting])
def test_a_module_that_starts_without_tensors_is_saved(front, tmp_path):
    class WithFront(Stoppable):
        def __init__(self, modules, *args, **kwargs):
            super().__init__({**modules, "front": front()}, *args, **kwargs)

        def compute_forward(self, batch, stage):
            return self.modules.model(self.modules.front(batch[0]))

    resumed_and_whole(tmp_path, WithFront)


def test_a_parameter_outside_the_modules_is_saved(tmp_path):
    class Scaled(Stoppable):
        def init_optimizers(self):
            self.gain = torch.ones((), requires_grad=True)
            self.optimizer = SGD([*self.modules.parameters(), self.gain])

        def compute_forward(self, batch, stage):
            return self.gain * super().compute_forward(batch, stage)

    resumed, whole = resumed_and_whole(tmp_path, Scaled)
    assert resumed.gain == whole.gain != 1


def test_on_stage_start_draws_again_what_it_first_drew(tmp_path):
    class Shifting(Stoppable):
        def on_stage_start(self, stage, epoch=None):
            self.shift = torch.randn(4)

        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0] + self.shift)

    resumed_and_whole(tmp_path, Shifting)


class Noisy(Dataset):
    def __init__(self):
        self.inputs, self.targets = make_batches([12])[0]
        self.noise = torch.Generator().manual_seed(1)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.inputs[index] + torch.randn(4, generator=self.noise), self.targets[index]


def test_a_generator_inside_wrapped_data_sets_is_restored(tmp_path):
    resumed_and_whole(tmp_path, data=lambda: Subset(ConcatDataset([Noisy(), Noisy()]), range(24)))


def test_persistent_validation_workers_do_not_shift_the_random_state(tmp_path):
    resumed_and_whole(tmp_path, valid=lambda: DataLoader(make_batches(2), None, num_workers=1, persistent_workers=True))


def test_a_run_that_has_stopped_early_stays_stopped(tmp_path):
    class Impatient(Stoppable):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if epoch == 1:
                self.hparams.counter.limit = 1

    assert [fit(tmp_path, Impatient).global_step for _ in range(2)] == [4, 4]


def test_a_second_brain_takes_over_a_checkpointer(tmp_path):
    checkpointer, batches = Checkpointer(tmp_path / "shared"), loader(make_batches(3))
    for epochs in (1, 2):
        (brain := make_brain(checkpointer=checkpointer)).fit(range(epochs), batches)
    (whole := make_brain()).fit(range(2), batches)
    assert_same(brain.modules, whole.modules)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_resumes(tmp_path):
    resumed_and_whole(tmp_path, model=lambda: torch.jit.script(nn.Sequential(nn.Linear(4, 1))))


def test_a_recoverable_with_only_custom_hooks_does_not_stop_a_resume_inside_an_epoch(tmp_path):
    class Hooked(Stoppable):
        def on_stage_start(self, stage, epoch=None):
            pass

    def fit(stop):
        checkpointer = Checkpointer(tmp_path)
        checkpointer.add_recoverable("note", object(), lambda *_: None, lambda _, path: path.touch())
        brain = make_brain(cls=Hooked, checkpointer=checkpointer, stop=stop)
        brain.fit(range(1), loader(make_batches(4)))
        return brain

    with pytest.raises(SystemExit):
        fit((Stage.TRAIN, 1))
    assert fit(None).global_step == 4


class Doubling(Callback):
    def on_stage_start(self, brain, stage, epoch):
        brain.modules.model[0].weight.data.mul_(2)


@pytest.mark.parametrize(("callback", "copies"), [(KeepBest, False), (Doubling, True)])
def test_a_resume_copies_the_state_only_for_a_callback_whose_start_hook_it_must_undo(callback, copies, tmp_path):
    def fit(folder, stop=None):
        seed_everything(0)
        brain = make_brain(mlp(dropout=0.2), SGD, Stoppable, Checkpointer(folder), stop=stop, callbacks=[callback()])
        brain.fit(range(2), loader(make_batches(4)), loader(make_batches(2)))
        return brain

    with pytest.raises(SystemExit):
        fit(tmp_path / "stopped", (Stage.TRAIN, 2))
    with mock.patch.object(Snapshot, "take", wraps=Snapshot.take) as take:
        resumed = fit(tmp_path / "stopped")
    assert take.called == copies
    assert_same(resumed.modules, fit(tmp_path / "whole").modules)


class MeanTeacher(Callback):
    """Builds its teacher after the checkpoint has been loaded, as an attribute of ``holder(brain)``."""

    def __init__(self, holder):
        self.holder = holder

    def on_fit_start(self, brain):
        self.holder(brain).teacher = copy.deepcopy(brain.modules.model).requires_grad_(False)

    def on_step_end(self, brain, step):
        for mean, weight in zip(self.holder(brain).teacher.parameters(), brain.modules.model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.1)


@pytest.mark.parametrize("holder", [lambda brain: brain, attrgetter("hparams"), attrgetter("modules")])
@pytest.mark.parametrize("stop", [(Stage.TRAIN, 2), (Stage.TRAIN, 3), (Stage.TRAIN, 10)])
def test_a_module_that_a_callback_builds_at_each_fits_start_resumes(holder, stop, tmp_path):
    def teacher(folder, stop=None):
        seed_everything(0)
        settings = {"stop": stop, "callbacks": [MeanTeacher(holder)]}
        brain = make_brain(mlp(norm=False), SGD, Stoppable, Checkpointer(folder), **settings)
        for _ in range(2):
            brain.fit(range(2), loader(make_batches(4)))
        return holder(brain).teacher

    with pytest.raises(SystemExit):
        teacher(tmp_path / "stopped", stop)
    assert_same(teacher(tmp_path / "stopped"), teacher(tmp_path / "whole"))
