"""One model and one data set under every plan. Each function here runs on every rank."""

import logging
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from brain_core import DataParallel, FullyShard, TensorParallel
from tests.tasks import Regressor, make_batches, make_brain

PLANS = [("ddp", 2), ("fsdp", 2), ("tp", 2)]
# foreach kernels are the default on CUDA, and they refuse a mix of plain tensors and DTensors.
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, foreach=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, seed=0, dropout=0.0):
        super().__init__()
        torch.manual_seed(seed)
        self.blocks, self.dropout, self.head = nn.ModuleList([Block(), Block()]), nn.Dropout(dropout), nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(x))

    def predict(self, x):
        return self.forward(x)


class Recording(Regressor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.norms, self.losses = [], []

    def clip_gradients(self, parameters, total_norm):
        self.norms.append(total_norm)
        super().clip_gradients(parameters, total_norm)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.losses.append(stage_loss)


def plan_for(name, **settings):
    if name == "tp":
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

        styles = {"model.blocks.*.up": ColwiseParallel(), "model.blocks.*.down": RowwiseParallel()}
        return TensorParallel(styles, **settings)
    if name == "replicas by shards":
        return FullyShard(shards=2, **settings)
    if name == "shards by slices":
        return FullyShard(tensor_parallel=plan_for("tp", ranks=2), **settings)
    return {"ddp": DataParallel, "fsdp": FullyShard}[name](**settings)


def brain_for(plan, model=None, cls=Recording, opt_class=SGD, **settings):
    parallel = plan_for(plan) if isinstance(plan, str) else plan
    return make_brain(Net() if model is None else model, opt_class, cls, parallel=parallel, **settings)


def listen():
    """The package's warnings from now on."""
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("brain_core").addHandler(handler)
    return lines


def refusal(action):
    with pytest.raises(ValueError) as error:
        action()
    return str(error.value)


def examples(count):
    return TensorDataset(*make_batches([count])[0])


def weights(brain):
    whole = [getattr(parameter, "full_tensor", parameter.clone)() for parameter in brain.modules.parameters()]
    return [parameter.detach() for parameter in whole]
