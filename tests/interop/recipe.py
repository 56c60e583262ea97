"""A small classifier of utterances, written in SpeechBrain's style, for either base class."""

import contextlib
import functools
import inspect

import speechbrain as sb
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.nnet.schedulers import NewBobScheduler, NoamScheduler
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.checkpoints import Checkpointer as TheirCheckpointer
from speechbrain.utils.epoch_loop import EpochCounter

import brain_core

BASES = {"ours": brain_core.Brain, "theirs": sb.Brain}
CHECKPOINTERS = {"ours": brain_core.Checkpointer, "theirs": TheirCheckpointer}


class Killed(Exception):
    """Stands for the end of the process."""


def utterances(count=24, damaged=(), noisy=False):
    """Features of 5 to 11 frames, whose mean tells the class. The damaged ones are NaN."""

    @sb.utils.data_pipeline.takes("number", "duration")
    @sb.utils.data_pipeline.provides("sig", "label")
    def pipeline(number, duration):
        sig = torch.randn(duration, 4, generator=torch.Generator().manual_seed(number)) + 3 + number % 2
        sig = sig + 0.1 * torch.randn(duration, 4) if noisy else sig
        yield sig * torch.nan if number in damaged else sig
        yield torch.tensor([number % 2])

    data = {f"utt{number}": {"number": number, "duration": 5 + number % 7} for number in range(count)}
    return DynamicItemDataset(data, [pipeline], ["id", "sig", "label"])


class Classifier:
    def compute_forward(self, batch, stage):
        batch = batch.to(self.device)
        feats, lens = batch.sig
        if stage == sb.Stage.TRAIN:
            if len(self.hparams._seen) == self.hparams.kill_after:
                raise Killed
            self.hparams._seen.append(list(batch.id))
        feats = self.hparams.normalize(feats, lens, epoch=self.hparams.epoch_counter.current)
        return self.modules.head(self.modules.encoder(feats).mean(1)).log_softmax(-1)

    def compute_objectives(self, predictions, batch, stage):
        if stage != sb.Stage.TRAIN:
            self.hparams.evaluated += batch.id
        return sb.nnet.losses.nll_loss(predictions, batch.label.data.squeeze(1))

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if should_step:
            self.hparams.noam(self.optimizer)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == sb.Stage.VALID:
            _, self.hparams.noam.lr_initial = self.hparams.newbob(stage_loss)
            if self.checkpointer is not None:
                self.save(meta={"loss": stage_loss, "epoch": epoch})

    def on_stage_start(self, stage, epoch=None):
        self.hparams.noam.lr_initial = self.hparams.newbob.hyperparam_value

    def save(self, meta):
        self.checkpointer.save_and_keep_only(meta=meta, min_keys=["loss"], num_to_keep=2)


class TwoOptimizers(Classifier):
    def init_optimizers(self):
        self.optimizer = torch.optim.Adam(self.modules.head.parameters(), lr=0.01)
        self.encoder_optimizer = torch.optim.SGD(self.modules.encoder.parameters(), lr=0.1, momentum=0.9)
        self.optimizers_dict = {"head": self.optimizer, "encoder": self.encoder_optimizer}
        if self.checkpointer is not None:
            self.checkpointer.add_recoverable("head_opt", self.optimizer)
            self.checkpointer.add_recoverable("encoder_opt", self.encoder_optimizer)

    def freeze_optimizers(self, optimizers):
        return {"head": optimizers["head"]} if self.optimizer_step >= 15 else optimizers


class HandWritten(Classifier):
    def fit_batch(self, batch):
        should_step = self.step % self.grad_accumulation_factor == 0
        with self.no_sync(not should_step):
            with self.training_ctx:
                outputs = self.compute_forward(batch, sb.Stage.TRAIN)
                loss = self.compute_objectives(outputs, batch, sb.Stage.TRAIN)
            self.check_loss_isfinite(loss)
            self.scaler.scale(loss / self.grad_accumulation_factor).backward()
        if should_step:
            self.optimizers_step()
        self.on_fit_batch_end(batch, outputs, loss, should_step)
        return loss.detach().cpu()


class RawBackward(Classifier):
    def fit_batch(self, batch):
        outputs = self.compute_forward(batch, sb.Stage.TRAIN)
        loss = self.compute_objectives(outputs, batch, sb.Stage.TRAIN)
        loss.backward()
        self.optimizers_step()
        self.on_fit_batch_end(batch, outputs, loss, should_step=True)
        return loss.detach().cpu()


class StepsByItself(Classifier):
    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch, sb.Stage.TRAIN), batch, sb.Stage.TRAIN)
        loss.backward()
        self.check_gradients()
        self.optimizer.step()
        self.zero_grad(set_to_none=True)
        self.optimizer_step += 1
        return loss.detach().cpu()


class StartsByItself(TwoOptimizers):
    def on_fit_start(self):
        self._compile()
        self._wrap_distributed()
        self.init_optimizers()
        if self.checkpointer is not None:
            self.checkpointer.recover_if_possible()


def build(base="ours", task=Classifier, folder=None, checkpointer="theirs", run_opts=None, held="modules", **extra):
    """A Brain as a recipe's YAML would set it up. ``held`` says where the normalizer is, besides in hparams."""
    # SpeechBrain appends to a default argument at each save, which would make each test slower than the last.
    inspect.signature(TheirCheckpointer.save_and_keep_only).parameters["importance_keys"].default.clear()
    opt_class = extra.pop("opt_class", functools.partial(torch.optim.Adam, lr=0.01))
    torch.manual_seed(1)
    normalize = InputNormalization(update_until_epoch=3)
    modules = {
        "encoder": torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh()),
        "head": torch.nn.Linear(8, 2),
    }
    model = torch.nn.ModuleList(modules.values())
    if held != "hparams":
        modules["normalize"] = normalize if held == "modules" else torch.nn.ModuleList([normalize])
    hparams = {
        "model": model,
        "normalize": normalize,
        "epoch_counter": EpochCounter(3),
        "noam": NoamScheduler(0.05, 4),
        "newbob": NewBobScheduler(0.05, improvement_threshold=0.9),
        "_seen": [],
        "evaluated": [],
        "kill_after": None,
        "noprogressbar": True,
        **extra,
    }
    saver = None
    if folder is not None:
        names = ["model", "noam", "newbob", "epoch_counter", *(["normalize"] if held == "modules" else [])]
        saver = CHECKPOINTERS[checkpointer](folder, {name: hparams[name] for name in names})
    if run_opts is None:
        run_opts = {"device": "cpu", "distributed_backend": "gloo"}
    brain_class = type(task.__name__, (task, BASES[base]), {})
    return brain_class(modules, opt_class, hparams, run_opts, saver)


def fit(brain, train=None, **loader_kwargs):
    """Train on 6 shuffled batches an epoch unless told otherwise, until the end or the kill."""
    if train is None or isinstance(train, torch.utils.data.Dataset):
        loader_kwargs = loader_kwargs or {"batch_size": 4, "shuffle": True}
    train = utterances() if train is None else train
    with contextlib.suppress(Killed):
        brain.fit(brain.hparams.epoch_counter, train, utterances(8), None, loader_kwargs, {"batch_size": 4})
    return brain


def learnt(brain):
    """All that the run has learnt, as tensors and numbers."""
    hparams = brain.hparams
    return {
        **hparams.model.state_dict(),
        "mean": hparams.normalize.glob_mean,
        "std": hparams.normalize.glob_std,
        "frames": hparams.normalize.count,
        "noam": hparams.noam.n_steps,
        "newbob": hparams.newbob.hyperparam_value,
        "updates": brain.optimizer_step,
    }


def assert_same(actual, expected, but=None):
    torch.testing.assert_close(learnt(actual) | {but: 0}, learnt(expected) | {but: 0}, rtol=0, atol=0)
