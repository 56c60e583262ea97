"""Healthy supervised runs that look ill, as their data or their objective changes. Each is a function of a seed."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional
from torch.optim import Adam
from torch.optim.lr_scheduler import CosineAnnealingLR

from benchmarks.recovery.runs import Task
from benchmarks.recovery.tasks import Fresh, cross_entropy, mlp, squared_error
from brain_core import Brain

STEPS = 700
CHANGE_STEP = 300
adam = partial(Adam, lr=3e-3)


def curriculum(seed):
    """Eight clusters, blurred more at each of five levels. The loss goes up a stair at each."""
    torch.manual_seed(seed)
    centres = torch.randn(8, 10)
    spreads = (0.4, 0.8, 1.1, 1.4, 1.8)

    def draw(part):
        labels = torch.randint(8, (32,))
        return centres[labels] + spreads[int(5 * part)] * torch.randn(32, 10), labels

    return Task({"model": mlp(10, 8)}, adam, Fresh(draw, STEPS), {"loss": cross_entropy})


class LateTerm(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        main, auxiliary = (predictions - batch[1]).square().mean(0)
        if self.global_step < CHANGE_STEP:
            return main
        return main + self.hparams.auxiliary_weight * auxiliary


def late_term(seed, weight):
    """A second, noisier target joins the loss in mid-run. The loss jumps, and never comes back to where it was."""
    torch.manual_seed(seed)
    truth = torch.randn(8, 2) / 2
    noise = torch.tensor([0.2, 0.7])

    def draw(_):
        inputs = torch.randn(32, 8)
        return inputs, inputs @ truth + noise * torch.randn(32, 2)

    return Task({"model": mlp(8, 2)}, adam, Fresh(draw, STEPS), {"auxiliary_weight": weight}, brain_class=LateTerm)


class Vae(Brain):
    def compute_forward(self, batch, stage):
        mean, log_variance = self.modules.encoder(batch).chunk(2, dim=1)
        code = mean + (log_variance / 2).exp() * torch.randn_like(mean)
        return self.modules.decoder(code), mean, log_variance

    def compute_objectives(self, predictions, batch, stage):
        decoded, mean, log_variance = predictions
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        weight = min(max(self.global_step - 200, 0) / 300, 1.0)
        return (decoded - batch).square().sum(1).mean() + weight * divergence


def annealed_vae(seed):
    """The weight of the KL term goes from 0 to 1 between steps 200 and 500, and the loss climbs with it."""
    torch.manual_seed(seed)
    mixing = torch.randn(4, 16)

    def draw(_):
        return (torch.randn(32, 4) @ mixing).tanh() + 0.1 * torch.randn(32, 16)

    modules = {"encoder": mlp(16, 8), "decoder": mlp(4, 16)}
    return Task(modules, adam, Fresh(draw, 600), {}, brain_class=Vae)


def mixed_tasks(seed):
    """One batch in 20 is of a second task, whose targets are in larger units. Each looks like a spike."""
    torch.manual_seed(seed)
    truths = torch.randn(2, 8) / 2
    units = (1.0, 10.0)

    def draw(_):
        task = int(torch.rand(()) < 0.05)
        inputs = torch.randn(32, 8)
        targets = units[task] * (inputs @ truths[task] + 0.2 * torch.randn(32))
        return inputs, targets, torch.full((32, 1), task)

    def loss(model, batch):
        inputs, targets, tasks = batch
        return functional.mse_loss(model(inputs).gather(1, tasks).squeeze(1), targets)

    return Task({"model": mlp(8, 2)}, adam, Fresh(draw, 800), {"loss": loss})


def heavy_tails(seed):
    """The noise on the targets is Student's t with 2 degrees of freedom, so some batches have a huge loss."""
    torch.manual_seed(seed)
    truth = torch.randn(8, 1) / 2
    noise = torch.distributions.StudentT(2.0, scale=0.2)

    def draw(_):
        inputs = torch.randn(32, 8)
        return inputs, inputs @ truth + noise.sample((32, 1))

    return Task({"model": mlp(8, 1)}, adam, Fresh(draw, STEPS), {"loss": squared_error})


def new_data_set(seed, batch_norm=False, scale=1.0):
    """Halfway, a harder data set with other clusters takes over. The loss jumps past its first value, and stays high.

    Inputs of a larger ``scale`` make BatchNorm's statistics jump as well.
    """
    torch.manual_seed(seed)
    first, second = torch.randn(2, 8, 10)

    def draw(part):
        labels = torch.randint(8, (32,))
        noise = torch.randn(32, 10)
        return (first[labels] + 0.7 * noise if part < 0.5 else scale * (second[labels] + 1.3 * noise)), labels

    model = mlp(10, 8)
    if batch_norm:
        model.insert(1, nn.BatchNorm1d(32))
    return Task({"model": model}, adam, Fresh(draw, STEPS), {"loss": cross_entropy})


def growing_lengths(seed):
    """A denoiser's sequences double in length four times. Its loss is a sum over frames, so that doubles too."""
    torch.manual_seed(seed)

    def draw(part):
        frames = torch.arange(8 * 2 ** int(5 * part))
        clean = (0.5 * torch.rand(8, 1, 1) * frames + 2 * torch.pi * torch.rand(8, 1, 1)).sin()
        return clean + 0.5 * torch.randn_like(clean), clean

    def loss(model, batch):
        return (model(batch[0]) - batch[1]).square().sum((1, 2)).mean()

    model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv1d(8, 1, 5, padding=2))
    return Task({"model": model}, adam, Fresh(draw, STEPS), {"loss": loss})


class FineTuner(Brain):
    def on_fit_batch_start(self, batch, should_step):
        self.modules.body.requires_grad_(self.global_step >= CHANGE_STEP)

    def compute_forward(self, batch, stage):
        return self.modules.head(self.modules.body(batch[0]))

    def compute_objectives(self, predictions, batch, stage):
        return functional.mse_loss(predictions, batch[1])


def unfreezing(seed):
    """A new head trains alone, and then the pretrained body joins in. Adam's first steps on it throw the loss up."""
    torch.manual_seed(seed)
    features = torch.randn(8, 4) / 2
    related = features + 0.01 * torch.randn(8, 4)
    mixing = torch.randn(4, 1)
    model = mlp(8, 4, nn.Tanh)
    optimizer = Adam(model.parameters(), lr=0.01)
    for inputs in torch.randn(300, 64, 8):
        squared_error(model, (inputs, (inputs @ features).tanh())).backward()
        optimizer.step()
        optimizer.zero_grad()

    def draw(_):
        inputs = torch.randn(32, 8)
        return inputs, (inputs @ related).tanh() @ mixing + 0.05 * torch.randn(32, 1)

    modules = {"body": model[:-1], "head": nn.Linear(32, 1)}
    hparams = {"scheduler_factory": partial(CosineAnnealingLR, T_max=STEPS)}
    return Task(modules, partial(Adam, lr=0.05), Fresh(draw, STEPS), hparams, brain_class=FineTuner)


HEALTHY = {
    "curriculum": curriculum,
    "late loss term": partial(late_term, weight=0.3),
    "late loss term, 100x": partial(late_term, weight=10.0),
    "KL annealing": annealed_vae,
    "mixed tasks": mixed_tasks,
    "heavy-tailed targets": heavy_tails,
    "new data set": new_data_set,
    "new data set, BatchNorm, new scale": partial(new_data_set, batch_norm=True, scale=50.0),
    "growing lengths": growing_lengths,
    "unfreezing": unfreezing,
}
