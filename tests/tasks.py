"""Small tasks, and the plain PyTorch loop that they are compared with."""

import copy
from functools import partial

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from brain_core import Brain, Guard, Verdict

ADAM = partial(torch.optim.Adam, lr=0.01)
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.95)
NAN, INF = float("nan"), float("inf")


class Regressor(Brain):
    """Batches are (inputs, targets), or (inputs, targets, fault) as :func:`with_fault` makes them."""

    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return faulty_loss(predictions, batch)


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value, factor):
        ctx.factor = factor
        return value.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


FAULTS = ("nan input", "inf input", "inf loss", "nan gradient", "inf gradient", "huge gradient")


def with_fault(batch, fault):
    """The fault is in every example, so that none can be salvaged, unless it is a "nan example"."""
    inputs, targets = batch
    if fault.endswith(("input", "example")):
        inputs = inputs.clone()
        inputs[0 if fault.endswith("example") else slice(None), 0] = float(fault.split()[0])
    return inputs, targets, fault


def faulty_loss(predictions, batch):
    loss = nn.functional.mse_loss(predictions.float(), batch[1])
    fault = batch[2] if len(batch) > 2 else ""
    if fault == "inf loss":
        return loss + INF
    if fault.endswith("gradient"):
        return BadGradient.apply(loss, {"nan": NAN, "inf": INF, "huge": 1e25}[fault.split()[0]])
    return loss


class AlarmAt(Guard):
    def __init__(self, step, since):
        self.step, self.since = step, since

    def check(self, record):
        return Verdict.alarm("made up", since=self.since) if record.step == self.step else Verdict.apply()


def mlp(seed=0, norm=True, dropout=0.0):
    torch.manual_seed(seed)
    middle = nn.BatchNorm1d(8) if norm else nn.Identity()
    return nn.Sequential(nn.Linear(4, 8), middle, nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))


def make_batches(sizes, seed=1):
    """``sizes`` is a list of batch sizes, or a number of batches of 6."""
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(size, 4, generator=generator) for size in ([6] * sizes if isinstance(sizes, int) else sizes)]
    return [(x, x.sum(1, keepdim=True).sin()) for x in inputs]


def joined(batches):
    return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))


def loader(batches):
    """Under ranks, the sampler says that each is meant to read all that it is given."""
    is_indexed = torch.distributed.is_initialized() and not isinstance(batches, IterableDataset)
    return DataLoader(batches, None, sampler=DistributedSampler(batches, 1, 0, shuffle=False) if is_indexed else None)


def make_brain(model=None, opt_class=ADAM, cls=Regressor, checkpointer=None, **hparams):
    hparams = {"device": "cpu", "noprogressbar": True, **hparams}
    return cls({"model": mlp() if model is None else model}, opt_class, hparams, checkpointer=checkpointer)


def train(batches, *args, epochs=1, **kwargs):
    brain = make_brain(*args, **kwargs)
    brain.fit(range(epochs), loader(batches))
    return brain


def plain_loop(batches, model=None, opt_class=ADAM, *, epochs=1, clip=None, schedule=None):
    """Returns the model, the optimizer, and each step's loss and gradient norm."""
    model = mlp() if model is None else model
    optimizer = opt_class(model.parameters())
    scheduler = schedule(optimizer) if schedule else None
    losses, norms = [], []
    for _ in range(epochs):
        for batch in batches:
            loss = faulty_loss(model(batch[0]), batch)
            loss.backward()
            grads = [p.grad.to_dense().flatten() for p in model.parameters() if p.grad is not None]
            norms.append(sum(grad.abs().double().square().sum().item() for grad in grads) ** 0.5)
            losses.append(loss.item())
            if clip is not None:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
    return model, optimizer, losses, norms


def assert_same(actual, expected, tolerance=0.0):
    """Compare modules, optimizers or their state: bit for bit unless a tolerance is given."""
    actual, expected = (state_of(value) for value in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def state_of(value):
    if isinstance(value, torch.optim.Optimizer):
        state = value.state_dict()
        return copy.deepcopy({"state": state["state"], "lr": [group["lr"] for group in state["param_groups"]]})
    return copy.deepcopy(value.state_dict()) if isinstance(value, nn.Module) else value


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


class HostReads(TorchDispatchMode):
    """Counts what would wait for an accelerator: every way of getting a tensor's values into Python."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.count = 0
        for name in ("tolist", "numpy", "cpu"):
            monkeypatch.setattr(torch.Tensor, name, self._counting(getattr(torch.Tensor, name)))

    def _counting(self, method):
        def counted(*args, **kwargs):
            self.count += 1
            return method(*args, **kwargs)

        return counted

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func.overloadpacket.__name__ in ("_local_scalar_dense", "equal", "nonzero", "is_nonzero")
        return func(*args, **(kwargs or {}))
