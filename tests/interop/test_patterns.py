"""Small versions of what SpeechBrain's recipes do with a Brain's inside, each trained under both base classes."""

import functools

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.sampler import ReproducibleWeightedRandomSampler
from speechbrain.utils.epoch_loop import EpochCounter
from torch import nn

import brain_core
from tests.interop.recipe import BASES, CHECKPOINTERS, Classifier, Killed, assert_same, build, fit, utterances
from tests.tasks import warnings_in

TRAIN, VALID = sb.Stage.TRAIN, sb.Stage.VALID
SGD = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
both_checkpointers = pytest.mark.parametrize("checkpointer", list(CHECKPOINTERS))


def under_both(task, **settings):
    return [fit(build(base, task, **settings)) for base in BASES]


def resumed(task, folder, checkpointer, kill_after, **settings):
    """The second process of a run that was killed after so many training batches."""
    first = fit(build("ours", task, folder, checkpointer, kill_after=kill_after, **settings))
    assert len(first.hparams._seen) == kill_after
    return fit(build("ours", task, folder, checkpointer, **settings))


class CriticFirst(Classifier):
    """Before each epoch of the encoder, fits the head to the same examples, and then to those of earlier epochs."""

    side = "encoder"

    def on_fit_start(self):
        if self.side == "encoder":
            super().on_fit_start()

    def init_optimizers(self):
        self.for_encoder, self.for_head = (torch.optim.Adam(each.parameters(), 0.01) for each in self.hparams.model)
        if self.checkpointer is not None:
            self.checkpointer.add_recoverables({"for_encoder": self.for_encoder, "for_head": self.for_head})

    def zero_grad(self, set_to_none=False):
        self.modules.zero_grad(set_to_none)

    def make_dataloader(self, dataset, stage, ckpt_prefix="dataloader-", **arguments):
        if stage == TRAIN:
            epoch, weights = self.hparams.epoch_counter.current, torch.ones(len(dataset))
            sampler = ReproducibleWeightedRandomSampler(weights, min(8, len(dataset)), False, epoch=epoch)
            arguments = {"batch_size": 4, "sampler": sampler}
        loader = super().make_dataloader(dataset, stage, ckpt_prefix, **arguments)
        if stage == TRAIN and self.side == "encoder":
            self.train_sampler = sampler
        return loader

    def on_stage_start(self, stage, epoch=None):
        if stage == TRAIN and self.side == "encoder":
            self.side = "head"
            for data in (utterances(), utterances(4 * epoch)):
                self.fit(range(1), data)
            self.side = "encoder"

    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch, TRAIN), batch, TRAIN)
        optimizer = self.for_head if self.side == "head" else self.for_encoder
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if self.side == "encoder":
            self.reports = [*getattr(self, "reports", ()), (epoch, self.step if stage == TRAIN else 0, stage_loss)]
            super().on_stage_end(stage, stage_loss, epoch)


def test_a_hook_that_fits_a_critic_has_speechbrains_batches_and_numbers(tmp_path):
    ours, theirs = (fit(build(base, CriticFirst, tmp_path / base)) for base in BASES)
    assert len(ours.hparams._seen) == 17 and ours.hparams._seen == theirs.hparams._seen
    assert_same(ours, theirs, but="updates")
    torch.testing.assert_close(ours.reports, theirs.reports, rtol=1e-6, atol=0)


@both_checkpointers
@pytest.mark.parametrize("kill_after", [8, 10])  # In the second of an epoch's inner fits, and in the outer one.
def test_a_run_with_a_critic_resumes_exactly(tmp_path, checkpointer, kill_after):
    assert_same(resumed(CriticFirst, tmp_path, checkpointer, kill_after), fit(build("ours", CriticFirst)))


class UnpacksFactories(Classifier):
    def init_optimizers(self):
        *makers, schedule = self.opt_class
        self.first, self.second = (make(it.parameters()) for make, it in zip(makers, self.hparams.model, strict=True))
        self.schedule = schedule(self.second)
        if self.checkpointer is not None:
            self.checkpointer.add_recoverable("schedule", self.schedule)

    def zero_grad(self, set_to_none=False):
        self.modules.zero_grad(set_to_none)

    def fit_batch(self, batch):
        for optimizer in (self.second, self.first):
            loss = self.compute_objectives(self.compute_forward(batch, TRAIN), batch, TRAIN)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.detach()

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == VALID:
            self.schedule.step()


def test_opt_class_may_be_a_list_that_init_optimizers_unpacks(tmp_path):
    factories = [SGD, torch.optim.Adam, functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)]
    ours, theirs = under_both(UnpacksFactories, opt_class=factories)
    assert_same(ours, theirs, but="updates")
    assert_same(resumed(UnpacksFactories, tmp_path, "ours", 16, opt_class=factories), ours)


def test_a_list_that_nothing_unpacks_is_refused():
    with pytest.raises(TypeError, match=r"is a list.*override init_optimizers"):
        fit(build(opt_class=[SGD, SGD]))


class KMeans(Classifier):
    """Gathers frames until there are enough for one step, counts that itself, and makes up a loss for the loop."""

    def __init__(self, modules, *others):
        self.quantizer = nn.Module()
        self.quantizer.register_buffer("centres", torch.tensor([[3.0] * 4, [4.0] * 4]))
        super().__init__({"quantizer": self.quantizer}, *others)

    def on_stage_start(self, stage, epoch=None):
        self.waiting = []

    def compute_forward(self, batch, stage):
        if stage == TRAIN:
            if len(self.hparams._seen) == self.hparams.kill_after:
                raise Killed
            self.hparams._seen.append(list(batch.id))
        return batch.sig.data[:, :5].flatten(0, 1)

    def compute_objectives(self, frames, batch, stage):
        centres = self.quantizer.centres
        if stage != TRAIN:
            return torch.cdist(frames, centres).amin(1).mean()
        self.waiting.append(frames)
        if len(self.waiting) < self.hparams.gathers:
            return torch.tensor(self.avg_train_loss).requires_grad_()
        frames, self.waiting = torch.cat(self.waiting), []
        shares = nn.functional.one_hot(torch.cdist(frames, centres).argmin(1), 2).float()
        move = 0.01 * (shares.T @ frames - shares.sum(0)[:, None] * centres)
        centres += move
        self.optimizer_step += 1
        return move.norm().requires_grad_()

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams.evaluated.append(should_step)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.reports = [*getattr(self, "reports", ()), stage_loss]


def test_hooks_may_fit_k_means_with_no_optimizer(caplog):
    ours, theirs = under_both(
        KMeans, opt_class=None, gathers=2, checks=brain_core.Checks(ignore=["validation_overlap"])
    )
    assert ours.quantizer.centres.equal(theirs.quantizer.centres) and ours.optimizer_step == theirs.optimizer_step == 9
    assert ours.hparams.evaluated == theirs.hparams.evaluated and ours.reports == pytest.approx(theirs.reports)
    assert [each for each in caplog.records if each.name == "brain_core" and each.levelname == "WARNING"] == []


def test_k_means_resumes_and_a_nan_batch_leaves_no_trace_in_it(tmp_path):
    settings = {"opt_class": None, "gathers": 1}
    whole = fit(build("theirs", KMeans, **settings))
    assert resumed(KMeans, tmp_path, "ours", 8, **settings).quantizer.centres.equal(whole.quantizer.centres)
    batches = [[0, 1], [2, 3], [4, 5]]
    damaged = fit(build("ours", KMeans, **settings), utterances(damaged={2}), batch_sampler=batches)
    clean = fit(build("theirs", KMeans, **settings), batch_sampler=batches[::2])
    assert damaged.quantizer.centres.equal(clean.quantizer.centres) and damaged.skipped_steps == 3


def test_a_loss_needs_no_gradient_where_there_is_no_optimizer():
    class Detached(KMeans):
        def compute_objectives(self, frames, batch, stage):
            return super().compute_objectives(frames, batch, stage).detach()

    assert fit(build("ours", Detached, opt_class=None, gathers=1)).optimizer_step == 18


def test_a_forgotten_optimizer_is_an_error_at_the_first_step_that_leaves_no_checkpoint(tmp_path, caplog):
    brain = build(folder=tmp_path, checkpointer="ours", opt_class=None)
    with pytest.raises(ValueError, match=r"There is no optimizer\. Give the Brain an opt_class"):
        fit(brain)
    assert len(brain.hparams._seen) == 1 and brain.checkpointer.list_checkpoints() == []
    assert any("no optimizer" in warning for warning in warnings_in(caplog))


class MovesModules(Classifier):
    def compute_forward(self, batch, stage):
        self.modules = self.modules.to(self.device)
        return super().compute_forward(batch, stage)


class AssignsModules(Classifier):
    def __init__(self, modules, *others):
        super().__init__({}, *others)
        self.modules = nn.ModuleDict(modules)


class AddsAModule(Classifier):
    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if epoch != 1:
            self.modules.lookup = nn.Embedding.from_pretrained(torch.ones(2, 2))


class CountsOn(Classifier):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        super().on_fit_batch_end(batch, outputs, loss, should_step)
        self.step = self.optimizer_step


class KeepsStatsByStage(Classifier):
    def on_fit_start(self):
        self.stats = {}
        super().on_fit_start()

    def compute_objectives(self, predictions, batch, stage):
        loss = super().compute_objectives(predictions, batch, stage)
        self.stats[stage] = {"loss": loss.item()}
        return loss

    def on_stage_end(self, stage, stage_loss, epoch=None):
        super().on_stage_end(stage, self.stats[TRAIN]["loss"] if stage == VALID else stage_loss, epoch)


@pytest.mark.parametrize("task", [MovesModules, AssignsModules, AddsAModule, CountsOn, KeepsStatsByStage])
def test_what_recipes_assign_works_as_in_speechbrain_and_on_a_resume(task, tmp_path):
    ours, theirs = under_both(task)
    assert_same(ours, theirs)
    again = resumed(task, tmp_path, "ours", 9)
    assert_same(again, ours)
    again.evaluate(utterances(4), min_key="loss")


def test_stats_by_stage_outlast_a_checkpoint_after_an_epochs_last_batch(tmp_path):
    class Crashes(KeepsStatsByStage):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            raise Killed

    fit(build("ours", Crashes, tmp_path, ckpt_interval_steps=6))
    assert_same(fit(build("ours", KeepsStatsByStage, tmp_path)), fit(build("theirs", KeepsStatsByStage)))


def test_modules_that_were_assigned_are_guarded():
    batches = [[0, 1], [2, 3], [4, 5]]
    damaged = fit(build("ours", AssignsModules), utterances(damaged={2, 3}), batch_sampler=batches)
    assert_same(damaged, fit(build("theirs"), batch_sampler=batches[::2]))


def test_modules_cannot_become_something_else_than_a_dict():
    with pytest.raises(TypeError, match="must map names to modules"):
        build().modules = nn.Linear(1, 1)


class Switches(Classifier):
    """Goes from Adam to SGD after the first epoch, and sees on a resume whether it has."""

    def on_fit_batch_start(self, batch, should_step):
        if self.hparams.epoch_counter.current > 1 and not isinstance(self.optimizer, torch.optim.SGD):
            self.switch()

    def on_fit_start(self):
        super().on_fit_start()
        loaded = self.optimizer
        if self.hparams.epoch_counter.current > 1:
            del self.optimizer
            assert not hasattr(self, "optimizer")
            self.switch()
            if "momentum" in loaded.param_groups[0]:
                self.checkpointer.recover_if_possible()

    def switch(self):
        self.optimizer = SGD(self.modules.parameters())
        if self.checkpointer is not None:
            self.checkpointer.add_recoverable("optimizer", self.optimizer)


class SwitchesAndSteps(Switches):
    def fit_batch(self, batch):
        self.on_fit_batch_start(batch, True)
        self.compute_objectives(self.compute_forward(batch, TRAIN), batch, TRAIN).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.optimizer_step += 1
        return torch.zeros(())


class SwitchesOnce(Classifier):
    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if stage == TRAIN and epoch == 2:
            self.optimizer = SGD(self.modules.head.parameters())
            self.optimizers_dict = {"opt_class": self.optimizer}


def test_an_assigned_optimizer_is_stepped_where_speechbrains_default_step_keeps_to_the_first():
    class SaysSo(Switches):
        def switch(self):
            super().switch()
            self.optimizers_dict["opt_class"] = self.optimizer

    ours, theirs = under_both(Switches)
    assert ours.optimizer.state and not theirs.optimizer.state
    assert_same(ours, fit(build("theirs", SaysSo)))


@both_checkpointers
@pytest.mark.parametrize("task", [Switches, SwitchesAndSteps, SwitchesOnce])
def test_a_run_that_has_switched_its_optimizer_resumes_exactly(tmp_path, checkpointer, task):
    whole = fit(build("ours" if task is Switches else "theirs", task))
    for kill_after in (6, 8, 14):
        assert_same(resumed(task, tmp_path / str(kill_after), checkpointer, kill_after), whole)


def curriculum(base, folder, checkpointer, kill_after=None):
    """A Brain for each course, each with its own epoch counter, and all on one checkpointer."""
    first = build(base, Classifier, folder, checkpointer, kill_after=kill_after)
    later = EpochCounter(2)
    first.checkpointer.add_recoverable("later_counter", later)
    if fit(first).hparams.epoch_counter.current < 3:
        return first
    hparams = {**vars(first.hparams), "epoch_counter": later}
    second = type(first)(first.modules, first.opt_class, hparams, {"device": "cpu"}, first.checkpointer)
    return fit(second)


@both_checkpointers
def test_each_course_of_a_curriculum_counts_its_own_epochs(tmp_path, checkpointer, caplog):
    ours, theirs = curriculum("ours", tmp_path / "a", checkpointer), curriculum("theirs", tmp_path / "b", "theirs")
    assert len(ours.hparams._seen) == 30
    assert_same(ours, theirs)
    curriculum("ours", tmp_path / "c", checkpointer, kill_after=26)
    again = curriculum("ours", tmp_path / "c", checkpointer)
    assert len(again.hparams._seen) == 4
    assert_same(again, theirs)
    assert "command's changes: kill_after from 26 to None." in caplog.text  # And nothing of the counters.


def test_rollback_takes_k_means_back_to_its_latest_snapshot():
    def centres(batches, **settings):
        brain = build("ours", KMeans, opt_class=None, gathers=1, epoch_counter=EpochCounter(1), **settings)
        return fit(brain, utterances(damaged={23}), batch_sampler=batches).quantizer.centres

    good = [[number % 23] for number in range(30)]
    assert centres([*good, *[[23]] * 4], recovery=brain_core.Rollback()).equal(centres(good[:20]))
