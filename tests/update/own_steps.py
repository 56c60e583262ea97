"""Steps that call their optimizers by themselves. Each runs unchanged under a Brain and in a plain loop."""

import types
from functools import partial

import torch
from torch import nn

from brain_core import Brain
from tests.tasks import ADAM, faulty_loss, loader, mlp, state_of

SCALER = partial(torch.amp.GradScaler, init_scale=256.0, growth_interval=2)


class Simple:
    precision_used = "fp32"

    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return faulty_loss(predictions, batch)

    def loss_of(self, batch):
        with torch.autocast("cpu", torch.float16, enabled=self.precision_used == "fp16"):
            return self.compute_objectives(self.compute_forward(batch, None), batch, None)

    def init_optimizers(self):
        self.optimizer = self.opt_class(self.modules.parameters())

    def all_optimizers(self):
        return [self.optimizer]

    def zero_grad(self, set_to_none=False):
        for optimizer in self.all_optimizers():
            optimizer.zero_grad(set_to_none)

    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


class Separating(Simple):
    """It keeps the hard examples, clips, and passes over a batch whose loss is beyond a limit."""

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[1]).square().flatten() + faulty_loss(predictions, batch)

    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        loss = loss[loss > 0.01].mean()
        if loss < 1000:
            loss.backward()
            nn.utils.clip_grad_norm_(self.modules.parameters(), 0.5)
            self.optimizer.step()
        else:
            self.nonfinite_count += 1
            loss.data = torch.tensor(0.0)
        self.optimizer.zero_grad()
        return loss.detach()


class Adversarial(Simple):
    def init_optimizers(self):
        self.optimizer_g, self.optimizer_d = (self.opt_class(each.parameters()) for each in self.modules.values())

    def all_optimizers(self):
        return [self.optimizer_g, self.optimizer_d]

    def fit_batch(self, batch):
        fake, critic = self.modules.model(batch[0]), self.modules.critic
        scores = critic(torch.cat([fake.detach(), batch[1]]))
        self.optimizer_d.zero_grad()
        faulty_loss(scores, (None, (torch.arange(len(scores)) >= len(fake)).float()[:, None], *batch[2:])).backward()
        self.optimizer_d.step()

        loss = faulty_loss(critic(fake), (None, torch.ones_like(fake), *batch[2:])) + faulty_loss(fake, batch)
        self.optimizer_g.zero_grad()
        loss.backward()
        self.optimizer_g.step()
        return loss.detach()


class Scaling(Simple):
    precision_used = "fp16"

    def own_scaler(self):
        return self.scaler

    def fit_batch(self, batch):
        loss, scaler = self.loss_of(batch), self.own_scaler()
        scaler.scale(loss).backward()
        self.take_step(scaler, loss)
        scaler.update()
        self.optimizer.zero_grad()
        self.optimizer_step += 1
        return loss.detach()

    def take_step(self, scaler, loss):
        scaler.step(self.optimizer)


class Clipping(Scaling):
    def take_step(self, scaler, loss):
        scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_value_(self.modules.parameters(), 0.1)
        scaler.step(self.optimizer)


class Declining(Scaling):
    def take_step(self, scaler, loss):
        scaler.unscale_(self.optimizer)
        if loss.isfinite():
            scaler.step(self.optimizer)


class SecondScaler(Scaling):
    def own_scaler(self):
        return vars(self.hparams).setdefault("second", SCALER("cpu"))


class Shared(Scaling):
    """Two optimizers, and one backward pass."""

    def init_optimizers(self):
        weights = list(self.modules.parameters())
        self.optimizer, self.head = self.opt_class(weights[:4]), self.opt_class(weights[4:])

    def all_optimizers(self):
        return [self.optimizer, self.head]

    def take_step(self, scaler, loss):
        scaler.step(self.optimizer)
        scaler.step(self.head)
        self.head.zero_grad()


class Hidden(Simple):
    """Its optimizer is where the Brain does not look."""

    def init_optimizers(self):
        self.kept = types.SimpleNamespace(optimizer=self.opt_class(self.modules.parameters()))

    def all_optimizers(self):
        return [self.kept.optimizer]

    def fit_batch(self, batch):
        self.kept.optimizer.zero_grad()
        torch.autograd.backward(loss := self.loss_of(batch))
        self.kept.optimizer.step()
        return loss.detach()


class Accumulating(Simple):
    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        (loss / 2).backward()
        if self.step % 2 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()


def modules_for(style):
    modules = {"model": mlp()}
    if issubclass(style, Adversarial):
        modules["critic"] = nn.Sequential(nn.utils.spectral_norm(nn.Linear(1, 4)), nn.Tanh(), nn.Linear(4, 1))
    return modules


def brain_with(style, opt_class=ADAM, checkpointer=None, **hparams):
    precision = "fp32" if style is SecondScaler else style.precision_used
    hparams = {"device": "cpu", "noprogressbar": True, "precision": precision, "scaler_factory": SCALER, **hparams}
    return type(style.__name__, (style, Brain), {})(modules_for(style), opt_class, hparams, checkpointer=checkpointer)


def fit(style, batches, *args, **hparams):
    brain = brain_with(style, *args, **hparams)
    brain.fit(range(1), loader(batches))
    return brain


def without_a_brain(style, batches, opt_class=ADAM, wrap=lambda module: module):
    run = style()
    run.modules = nn.ModuleDict({name: wrap(module) for name, module in modules_for(style).items()})
    run.opt_class, run.hparams, run.scaler = opt_class, types.SimpleNamespace(), SCALER("cpu")
    run.nonfinite_count = run.optimizer_step = 0
    run.init_optimizers()
    for run.step, batch in enumerate(batches, 1):
        run.fit_batch(batch)
    return run


def learnt(run):
    scale = run.own_scaler().state_dict() if isinstance(run, Scaling) else {}
    return [*state_of(run.modules).values(), *map(state_of, run.all_optimizers()), scale]
