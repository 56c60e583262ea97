"""A small regression that a test can damage in chosen steps."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import Dataset

from brain_core import Checkpointer, EpochCounter, seed_everything
from tests.tasks import Regressor, make_brain

STEPS_PER_EPOCH, BATCH = 100, 16


def _examples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 4, generator=generator)
    return inputs, inputs.sum(1, keepdim=True).sin() + 0.1 * torch.randn(count, 1, generator=generator)


class Data(Dataset):
    """``spoil(index, inputs, target)`` may change an example in place, or raise."""

    def __init__(self, spoil=None):
        self.spoil, (self.inputs, self.targets) = spoil, _examples(STEPS_PER_EPOCH * BATCH, seed=0)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        example = self.inputs[index].clone(), self.targets[index].clone()
        if self.spoil is not None:
            self.spoil(index, *example)
        return example


def model(norm=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.BatchNorm1d(32) if norm else nn.Identity(), nn.Tanh(), nn.Linear(32, 1))


def error_of(net):
    """Its mean squared error on fresh examples. A constant prediction gets 0.5."""
    inputs, targets = _examples(512, seed=1)
    with torch.no_grad():
        return nn.functional.mse_loss(net.eval()(inputs), targets).item()


class Toy(Regressor):
    """Calls ``hparams.before(brain, batch)`` ahead of each step."""

    def on_fit_batch_start(self, batch, should_step):
        self.hparams.before(self, batch)


def rate_from(step, rate=100.0):
    def before(brain, batch):
        if brain.global_step >= step:
            brain.optimizer.param_groups[0]["lr"] = rate

    return before


def toy(folder=None, before=lambda brain, batch: None, *, net=None, cls=Toy, lr=0.01, **hparams):
    seed_everything(0)
    optimizer = hparams.pop("optimizer", partial(torch.optim.AdamW, lr=lr))
    checkpointer = hparams.pop("checkpointer", folder and Checkpointer(folder))
    return make_brain(model() if net is None else net, optimizer, cls, checkpointer, before=before, **hparams)


def fit(brain, epochs=3, data=None, valid=None, **loader_kwargs):
    arguments = {"batch_size": BATCH, **loader_kwargs}
    brain.fit(EpochCounter(epochs), data or Data(), valid, None, arguments, {"batch_size": 800})
    return brain


def saved_errors(folder, norm=False):
    """By step, the error of each checkpoint's model, read with torch alone."""
    errors = {}
    for path in folder.glob("CKPT*"):
        net = model(norm)
        net.load_state_dict(torch.load(path / "model.ckpt", weights_only=True))
        errors[torch.load(path / "brain.ckpt", weights_only=True)["counters"]["global_step"]] = error_of(net)
    return dict(sorted(errors.items()))
