"""A program without brain_core. As a script, it prints the validation loss of each exported file that it is given."""

import json
import sys

import torch
from safetensors.torch import load_file
from torch import nn

INPUTS = torch.randn(48, 4, generator=torch.Generator().manual_seed(1))
TARGETS = INPUTS.sum(1, keepdim=True).sin()
# Training comes nearer to these for a while, and then leaves them.
VALID = INPUTS[:16], 0.3 * TARGETS[:16]


def network(*, tied=False, seed=0, outputs=1):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, outputs))
    if tied:
        model[3].weight = model[0].weight
    return model


def score(model):
    return nn.functional.mse_loss(model.eval()(VALID[0]), VALID[1]).item()


def read(file):
    return load_file(file) if str(file).endswith(".safetensors") else torch.load(file, weights_only=True)


def score_of(file):
    model = network(tied="tied" in str(file), seed=9)
    model.load_state_dict(read(file))
    return score(model)


if __name__ == "__main__":
    print(json.dumps({file: score_of(file) for file in sys.argv[1:]}))
    assert "brain_core" not in sys.modules
