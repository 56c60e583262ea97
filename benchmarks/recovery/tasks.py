"""The healthy tasks and the failing ones. Each is a function of a seed."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, CosineAnnealingWarmRestarts, LambdaLR, OneCycleLR

from benchmarks.recovery.runs import Task
from brain_core import Brain
from recipes.language_model import corpus
from recipes.language_model.model import ByteTransformer

FAULT_STEP = 300


class Fresh(torch.utils.data.Dataset):
    """An epoch of batches, each drawn anew by ``draw(how far through the epoch it is)``."""

    def __init__(self, draw, length):
        self.draw, self.length = draw, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.draw(index / self.length)


def mlp(inputs, outputs, activation=nn.ReLU):
    return nn.Sequential(nn.Linear(inputs, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, outputs))


def warm_up(steps):
    return partial(LambdaLR, lr_lambda=lambda step: min((step + 1) / steps, 1.0))


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def regression(seed, noise=0.2, size=32, opt_class=None, model=None, epochs=10, **hparams):
    torch.manual_seed(seed)
    truth = torch.randn(8, 1) / 2

    def draw(_):
        inputs = torch.randn(size, 8)
        return inputs, inputs @ truth + noise * torch.randn(size, 1)

    modules, opt_class = {"model": model() if model else mlp(8, 1)}, opt_class or partial(Adam, lr=3e-3)
    return Task(modules, opt_class, Fresh(draw, 100), {"loss": squared_error, **hparams}, epochs)


def gaussian_likelihood(model, batch):
    mean, log_deviation = model(batch[0]).chunk(2, dim=1)
    return (log_deviation + 0.5 * ((batch[1] - mean) / log_deviation.exp()).square()).mean()


def classification(seed, spread=1.0, opt_class=None, **hparams):
    """2,048 examples in 8 clusters, shuffled each epoch."""
    torch.manual_seed(seed)
    labels = torch.randint(8, (2048,))
    inputs = torch.randn(8, 10)[labels] + spread * torch.randn(2048, 10)
    order = torch.arange(2048)

    def draw(part):
        if not part:
            order.copy_(torch.randperm(2048))
        chosen = order[round(part * 2048) :][:32]
        return inputs[chosen], labels[chosen]

    opt_class = opt_class or partial(Adam, lr=3e-3)
    return Task({"model": mlp(10, 8)}, opt_class, Fresh(draw, 64), {"loss": cross_entropy, **hparams}, 16)


def length_sorted(seed, summed, batches=250):
    """Each epoch goes from 4 frames to 40. The loss is a sum over frames, or else long sequences are noisier."""
    torch.manual_seed(seed)
    truth = torch.randn(8, 1) / 2

    def draw(part):
        frames = round(4 + 36 * part)
        inputs = torch.randn(8, frames, 8)
        return inputs, inputs @ truth + (0.5 if summed else 0.3 + 0.6 * part) * torch.randn(8, frames, 1)

    def loss(model, batch):
        return squared_error(model, batch) * (batch[0].shape[1] if summed else 1)

    return Task({"model": mlp(8, 1)}, partial(Adam, lr=3e-3), Fresh(draw, batches), {"loss": loss}, 1000 // batches)


class Gan(Brain):
    def init_optimizers(self):
        self.optimizers_dict = {name: self.opt_class(module.parameters()) for name, module in self.modules.items()}

    def fit_batch(self, real):
        critic, penalty = self.modules.critic, self.hparams.penalty
        fake = self.modules.generator(torch.randn(len(real), 4))
        self.backward(penalty(-critic(real)).mean() + penalty(critic(fake.detach())).mean())
        self.optimizers_step("critic")
        loss = self.hparams.generator_penalty(-critic(fake)).mean()
        self.backward(loss)
        self.optimizers_dict["critic"].zero_grad()
        self.optimizers_step("generator")
        return loss.detach()


def gan(seed, hinge=False):
    """Eight Gaussians on a ring."""
    torch.manual_seed(seed)

    def draw(_):
        angle = torch.randint(8, (64,)) * torch.pi / 4
        return 2 * torch.stack([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(64, 2)

    hparams = {
        "penalty": (lambda score: (1 + score).relu()) if hinge else functional.softplus,
        "generator_penalty": (lambda score: score) if hinge else functional.softplus,
    }
    modules = {"generator": mlp(4, 2), "critic": mlp(2, 1)}
    return Task(modules, partial(Adam, lr=1e-3, betas=(0.5, 0.999)), Fresh(draw, 200), hparams, 5, Gan)


def language_model(seed, lr=3e-3, warmup=100, norm_first=True, **hparams):
    """The recipe's transformer at width 64, on 600 batches of 16 x 32 bytes."""
    torch.manual_seed(seed)
    text = torch.frombuffer(bytearray(corpus.read_text(None)), dtype=torch.uint8).long()
    windows = text[torch.randint(len(text) - 32, (600, 16, 1)) + torch.arange(33)]
    model = ByteTransformer(context=32, width=64, layers=3, heads=4, norm_first=norm_first)
    hparams = {"loss": cross_entropy, "max_grad_norm": 1.0, "scheduler_factory": warm_up(warmup), **hparams}
    batches = [(batch[:, :-1], batch[:, 1:]) for batch in windows]
    return Task({"model": model}, partial(AdamW, lr=lr, weight_decay=0.0), batches, hparams)


def burst(brain):
    """20 batches at 1000 times the learning rate."""
    since = brain.global_step - FAULT_STEP
    if 0 <= since <= 20:
        brain.optimizer.param_groups[0]["lr"] = brain.optimizer.defaults["lr"] * (1000 if since < 20 else 1)


def corruption(brain, value=1e4):
    """The largest weight of the last layer becomes ``value``."""
    if brain.global_step == FAULT_STEP:
        weights = list(brain.modules.parameters())[-2].data.view(-1)
        weights[weights.abs().argmax()] = value


collapse = partial(language_model, lr=0.1, warmup=400, norm_first=False)
explosion = partial(language_model, lr=1.0, warmup=300)
# A ReLU network mends a corrupted weight by itself, by killing the unit.
smooth_regression = partial(regression, model=partial(mlp, 8, 1, nn.Tanh))
momentum = partial(SGD, lr=0.05, momentum=0.9)

HEALTHY = {
    "regression": regression,
    "regression, tanh": smooth_regression,
    "regression, batches of 4": partial(regression, size=4),
    "regression, cosine decay": partial(regression, scheduler_factory=partial(CosineAnnealingLR, T_max=1000)),
    "regression, restarts": partial(
        regression,
        noise=0.05,
        opt_class=partial(Adam, lr=0.02),
        scheduler_factory=partial(CosineAnnealingWarmRestarts, T_0=250),
    ),
    "regression, loss near zero": partial(
        regression, noise=0.0, model=partial(nn.Linear, 8, 1), opt_class=partial(Adam, lr=0.05, betas=(0.9, 0.99))
    ),
    "regression, negative loss": partial(regression, noise=0.1, model=partial(mlp, 8, 2), loss=gaussian_likelihood),
    "classification": classification,
    "classification, loss near zero": partial(classification, spread=0.5),
    "classification, one cycle": partial(
        classification, opt_class=momentum, scheduler_factory=partial(OneCycleLR, max_lr=0.2, total_steps=1025)
    ),
    "classification, restarts": partial(
        classification, spread=0.7, opt_class=momentum, scheduler_factory=partial(CosineAnnealingWarmRestarts, T_0=256)
    ),
    "length-sorted, summed loss": partial(length_sorted, summed=True),
    "length-sorted, mean loss": partial(length_sorted, summed=False),
    "length-sorted, long epochs": partial(length_sorted, summed=True, batches=500),
    "length-sorted, short epochs": partial(length_sorted, summed=True, batches=50),
    "GAN": gan,
    "GAN, hinge loss": partial(gan, hinge=True),
    "language model, pre-norm": language_model,
    "language model, post-norm": partial(language_model, norm_first=False),
    "language model, restarts": partial(
        language_model, scheduler_factory=partial(CosineAnnealingWarmRestarts, T_0=200)
    ),
}

# Each with the healthy task that it is measured against, and the most that the ratio of their losses may be.
FAILING = {
    "collapse": (collapse, "language model, post-norm", 1.15),
    "explosion": (explosion, "language model, pre-norm", 1.15),
    "burst, regression": (partial(smooth_regression, fault=burst), "regression, tanh", 1.5),
    "burst, language model": (partial(language_model, fault=burst), "language model, pre-norm", 1.5),
    "weight of 1e4, regression": (partial(smooth_regression, fault=corruption), "regression, tanh", 1.5),
    "weight of 1e4, language model": (partial(language_model, fault=corruption), "language model, pre-norm", 1.5),
    "NaN weight, regression": (
        partial(smooth_regression, fault=partial(corruption, value=torch.nan)),
        "regression, tanh",
        1.5,
    ),
}
