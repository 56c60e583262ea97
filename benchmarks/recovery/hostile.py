"""Healthy runs written to provoke the guards. Each is a function of a seed.

The loss says little about their health, so each has ``hparams["quality"]()``, which measures it on fresh data.
"""

import copy
import math
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MovingAverageMinMaxObserver
from torch.nn import functional
from torch.nn.utils import prune
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import CosineAnnealingLR

from benchmarks.recovery.runs import Task
from benchmarks.recovery.tasks import Fresh, cross_entropy, mlp, squared_error
from brain_core import Brain

STEPS = 800
TEST_SIZE = 4096
adam = partial(Adam, lr=3e-3)


def clusters(spread, classes=8):
    """A function that draws so many labelled points, in 10 dimensions."""
    centres = torch.randn(classes, 10)

    def sample(size):
        labels = torch.randint(classes, (size,))
        return centres[labels] + spread * torch.randn(size, 10), labels

    return sample


def accuracy(model, batch):
    return (model(batch[0]).argmax(1) == batch[1]).float().mean().item()


class Pruner(Brain):
    def on_fit_batch_start(self, batch, should_step):
        if 300 <= self.global_step <= 600 and self.global_step % 50 == 0:
            for layer in self.modules.model[::2]:
                scores = (layer.weight_orig * layer.weight_mask).detach().abs()
                layer.weight_mask.copy_(scores > scores[layer.weight_mask > 0].quantile(0.22))

    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return functional.cross_entropy(predictions, batch[1])


def pruning(seed):
    """Seven rounds of magnitude pruning remove 82% of the weights. The dense model had the lower loss."""
    torch.manual_seed(seed)
    sample = clusters(0.7)
    model = mlp(10, 8)
    for layer in model[::2]:
        prune.identity(layer, "weight")

    def quality():
        masks = torch.cat([layer.weight_mask.flatten() for layer in model[::2]])
        return {"accuracy": accuracy(model, sample(TEST_SIZE)), "sparsity": 1 - masks.mean().item()}

    return Task({"model": model}, adam, Fresh(lambda _: sample(64), 1000), {"quality": quality}, brain_class=Pruner)


class Quantiser(Brain):
    def on_fit_batch_start(self, batch, should_step):
        for module in self.modules.modules():
            if isinstance(module, FakeQuantize):
                module.enable_fake_quant(self.global_step >= 400)

    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return functional.mse_loss(predictions, batch[1])


def quantisation(seed):
    """Halfway, activations are rounded to 4 bits. The loss stays higher, and the switch is one of the buffers."""
    torch.manual_seed(seed)
    truth = torch.randn(8, 1) / 2
    model = mlp(8, 1)
    for place in (4, 2):
        model.insert(place, FakeQuantize(MovingAverageMinMaxObserver, quant_min=0, quant_max=15))

    def sample(size):
        inputs = torch.randn(size, 8)
        return inputs, inputs @ truth + 0.03 * torch.randn(size, 1)

    def quality():
        rounded = copy.deepcopy(model).apply(torch.ao.quantization.enable_fake_quant)
        batch = sample(TEST_SIZE)
        return {"unexplained share at 4 bits": (squared_error(rounded, batch) / batch[1].var()).item()}

    hparams = {"quality": quality, "scheduler_factory": partial(CosineAnnealingLR, T_max=STEPS)}
    return Task({"model": model}, adam, Fresh(lambda _: sample(64), STEPS), hparams, brain_class=Quantiser)


class DomainAdversary(Brain):
    def compute_forward(self, batch, stage):
        features = self.modules.body(torch.cat([batch[0], batch[2]]))
        strength = 2 / (1 + math.exp(-10 * max(self.global_step - 200, 0) / STEPS)) - 1
        reversed_features = (1 + strength) * features.detach() - strength * features
        return self.modules.head(features[: len(batch[0])]), self.modules.critic(reversed_features).squeeze(1)

    def compute_objectives(self, predictions, batch, stage):
        classes, domains = predictions
        is_target = (torch.arange(len(domains)) >= len(classes)).float()
        confusion = functional.binary_cross_entropy_with_logits(domains, is_target)
        return functional.cross_entropy(classes, batch[1]) + confusion


def gradient_reversal(seed):
    """Features learn to hide their domain from a critic, whose loss is part of the total and goes back up to chance."""
    torch.manual_seed(seed)
    sample = clusters(0.5, classes=4)
    shift = 1.5 * torch.randn(10)
    modules = {"body": mlp(10, 16).append(nn.Tanh()), "head": nn.Linear(16, 4), "critic": mlp(16, 1)}

    def draw(_):
        return *sample(64), sample(64)[0] + shift

    def quality():
        inputs, labels = sample(TEST_SIZE)
        model = nn.Sequential(modules["body"], modules["head"])
        return {"source": accuracy(model, (inputs, labels)), "target": accuracy(model, (inputs + shift, labels))}

    opt_class = partial(Adam, lr=1e-3, betas=(0.5, 0.999))
    return Task(modules, opt_class, Fresh(draw, STEPS), {"quality": quality}, brain_class=DomainAdversary)


class MomentumContrast(nn.Module):
    """As in the usual code, the forward pass moves the key encoder and the queue of negatives."""

    def __init__(self):
        super().__init__()
        self.query = mlp(20, 32)
        self.query.insert(1, nn.BatchNorm1d(32))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", functional.normalize(torch.randn(2048, 32)))
        self.place = 0

    def forward(self, first, second):
        queries = functional.normalize(self.query(first))
        with torch.no_grad():
            for key, query in zip(self.key.parameters(), self.query.parameters(), strict=True):
                key.lerp_(query, 0.01)
            keys = functional.normalize(self.key(second))
        scores = torch.cat([(queries * keys).sum(1, keepdim=True), queries @ self.queue.clone().T], 1)
        self.queue[self.place : self.place + len(keys)] = keys
        self.place = (self.place + len(keys)) % len(self.queue)
        return -(scores / 0.1).log_softmax(1)[:, 0].mean()


def momentum_contrast(seed):
    """The queue starts as noise, which is easy to tell from a key. The first loss is the lowest of the whole run."""
    torch.manual_seed(seed)
    sample = clusters(0.5)
    model = MomentumContrast()

    def view(inputs):
        return torch.cat([inputs + 0.5 * torch.randn_like(inputs), 2 * torch.randn_like(inputs)], 1)

    def draw(_):
        inputs, _ = sample(32)
        return view(inputs), view(inputs)

    def quality():
        inputs, labels = sample(1024)
        codes = functional.normalize(model.query(view(inputs)))
        nearest = (codes @ codes.T).fill_diagonal_(-1).argmax(1)
        return {"nearest-neighbour accuracy": (labels[nearest] == labels).float().mean().item()}

    hparams = {"loss": lambda model, batch: model(*batch), "quality": quality}
    return Task({"model": model}, adam, Fresh(draw, 500), hparams)


def hard_mining(seed):
    """After a warm-up, a batch is the worst 32 of 1,024 under the present weights, so any others do better on it."""
    torch.manual_seed(seed)
    truth = torch.randn(4, 4) / 2
    model = mlp(4, 1, nn.Tanh)

    def sample(size):
        inputs = 4 * torch.rand(size, 4) - 2
        return inputs, (inputs @ truth).sin().sum(1, keepdim=True)

    @torch.no_grad()
    def draw(part):
        if part < 0.4:
            return sample(32)
        inputs, targets = sample(1024)
        worst = (model(inputs) - targets).abs().squeeze(1).topk(32).indices
        return inputs[worst], targets[worst]

    def quality():
        inputs, targets = sample(TEST_SIZE)
        errors = (model(inputs) - targets).abs()
        return {"mean squared error": errors.square().mean().item(), "largest error": errors.max().item()}

    hparams = {"loss": squared_error, "quality": quality, "scheduler_factory": partial(CosineAnnealingLR, T_max=1000)}
    return Task({"model": model}, partial(Adam, lr=0.01), Fresh(draw, 1000), hparams)


class Langevin(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return functional.cross_entropy(predictions, batch[1])

    @torch.no_grad()
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step <= 900:
            return
        deviation = math.sqrt(2 * self.optimizer.param_groups[0]["lr"] / self.hparams.examples)
        for parameter in self.modules.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=deviation)
        if self.global_step % 50 == 0:
            self.hparams.samples.append(copy.deepcopy(self.modules.model))


def langevin(seed):
    """SGD finds a mode, and then Langevin noise samples the posterior. Each sample fits worse than the mode did."""
    torch.manual_seed(seed)
    sample = clusters(1.0)
    examples = 256
    inputs, labels = sample(examples)
    model = mlp(10, 8)
    samples = []

    def draw(_):
        chosen = torch.randint(examples, (128,))
        return inputs[chosen], labels[chosen]

    def quality():
        points, classes = sample(TEST_SIZE)
        beliefs = torch.stack([each(points).softmax(1) for each in samples or [model]]).mean(0)
        return {"log loss of the ensemble": functional.nll_loss(beliefs.log(), classes).item()}

    hparams = {"examples": examples, "samples": samples, "quality": quality}
    opt_class = partial(SGD, lr=0.1, weight_decay=1 / examples)
    return Task({"model": model}, opt_class, Fresh(draw, 1500), hparams, brain_class=Langevin)


class Lagrangian(Brain):
    def init_optimizers(self):
        groups = [
            {"params": self.modules.model.parameters()},
            {"params": self.modules.dual.parameters(), "maximize": True, "lr": 0.03},
        ]
        self.optimizer = self.opt_class(groups)
        self.optimizers_dict = {"optimizer": self.optimizer}

    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0]).squeeze(1)

    def compute_objectives(self, predictions, batch, stage):
        _, labels, groups = batch
        excess = parity_gap(predictions, groups) - 0.05
        multiplier = functional.softplus(self.modules.dual[0])
        penalty = multiplier * excess + 0.5 * excess.square()
        return functional.binary_cross_entropy_with_logits(predictions, labels) + penalty


def parity_gap(scores, groups):
    return scores[groups].sigmoid().mean() - scores[~groups].sigmoid().mean()


def constrained(seed):
    """A multiplier climbs until a fairness constraint holds. It is trained to raise the loss, and it does."""
    torch.manual_seed(seed)
    truth = functional.normalize(torch.randn(8), dim=0)
    model = mlp(9, 1)

    def sample(size):
        groups = torch.arange(size) % 2 == 0
        features = torch.randn(size, 8) + (groups[:, None].float() - 0.5) * truth
        labels = (features @ truth + 0.2 * torch.randn(size) > 0).float()
        return torch.cat([features, groups[:, None]], 1), labels, groups

    def quality():
        inputs, labels, groups = sample(4 * TEST_SIZE)
        scores = model(inputs).squeeze(1)
        return {"accuracy": ((scores > 0) == labels).float().mean().item(), "gap": parity_gap(scores, groups).item()}

    modules = {"model": model, "dual": nn.ParameterList([torch.tensor(-4.0)])}
    hparams = {"quality": quality, "scheduler_factory": partial(CosineAnnealingLR, T_max=STEPS)}
    return Task(modules, adam, Fresh(lambda _: sample(256), STEPS), hparams, brain_class=Lagrangian)


class Forecaster(nn.Module):
    """A recurrent network that keeps its state from one batch to the next."""

    def __init__(self):
        super().__init__()
        self.cell = nn.RNN(1, 24)
        self.head = nn.Linear(24, 1)
        self.state = None

    def forward(self, readings):
        outputs, state = self.cell(readings.nan_to_num(), self.state)
        self.state = state.detach()
        return self.head(outputs)


def known_error(model, batch):
    known = batch[1].isfinite()
    return functional.mse_loss(model(batch[0])[known], batch[1][known])


def stateful_stream(seed):
    """Truncated backpropagation along sensor streams. Gaps are NaN, and a noisy season triples the loss twice."""
    torch.manual_seed(seed)
    length = 8
    model = Forecaster()

    def streams(noise):
        waves = (
            torch.arange(len(noise))[:, None, None] * (0.3 + 0.3 * torch.rand(16, 1)) + 6 * torch.rand(16, 1)
        ).sin()
        readings = waves + noise[:, None, None] * torch.randn_like(waves)
        return readings.masked_fill(torch.rand_like(waves) < 0.02, torch.nan)

    def quality():
        model.state = None
        readings = streams(torch.full((400,), 0.2))
        return {"mean squared error": known_error(model, (readings[:-1], readings[1:])).item()}

    seasons = torch.arange(STEPS * length + 1) // (160 * length) % 2
    readings = streams(0.2 + 0.25 * seasons)
    batches = list(zip(readings[:-1].split(length), readings[1:].split(length), strict=True))
    return Task({"model": model}, adam, batches, {"loss": known_error, "quality": quality})


def raw_columns(seed):
    """BatchNorm scales a table's raw columns. One is a refund: 0 in most batches, and some thousands in a few rows."""
    torch.manual_seed(seed)
    truth = torch.randn(8)
    units = 10 ** (3 * torch.rand(8))
    model = nn.Sequential(nn.BatchNorm1d(9), *mlp(9, 2))

    def sample(size):
        features = torch.randn(size, 8)
        refunded = torch.rand(size) < 0.001
        refunds = refunded * 3000 * (0.5 * torch.randn(size)).exp()
        labels = (features @ truth + 0.3 * torch.randn(size) > 0) | refunded
        return torch.cat([features * units, refunds[:, None]], 1), labels.long()

    def quality():
        inputs, labels = sample(25 * TEST_SIZE)
        rare = inputs[:, -1] > 0
        return {
            "accuracy": accuracy(model, (inputs, labels)),
            "on refunds": accuracy(model, (inputs[rare], labels[rare])),
        }

    return Task({"model": model}, adam, Fresh(lambda _: sample(64), 1000), {"loss": cross_entropy, "quality": quality})


def late_mixup(seed):
    """Against wrong labels, mixup starts halfway and lifts the loss for good. It has a NumPy generator of its own."""
    torch.manual_seed(seed)
    generator = np.random.default_rng(seed)
    sample = clusters(0.8)
    model = mlp(10, 8)
    points, classes = sample(256)
    classes[:50] = torch.randint(8, (50,))

    def draw(part):
        chosen = torch.randint(256, (64,))
        return points[chosen], classes[chosen], part >= 0.5

    def loss(model, batch):
        inputs, labels, mixed = batch
        share = generator.beta(1.0, 1.0) if mixed else 1.0
        scores = model(share * inputs + (1 - share) * inputs.flip(0))
        own = functional.cross_entropy(scores, labels)
        return share * own + (1 - share) * functional.cross_entropy(scores, labels.flip(0))

    hparams = {"loss": loss, "quality": lambda: {"accuracy": accuracy(model, sample(TEST_SIZE))}}
    return Task({"model": model}, adam, Fresh(draw, 1000), hparams)


HEALTHY = {
    "gradual pruning": pruning,
    "quantisation-aware training": quantisation,
    "gradient reversal": gradient_reversal,
    "momentum contrast": momentum_contrast,
    "hard example mining": hard_mining,
    "Langevin sampling": langevin,
    "constraint with a multiplier": constrained,
    "stateful stream with gaps": stateful_stream,
    "raw columns, BatchNorm": raw_columns,
    "late mixup, own generator": late_mixup,
}
