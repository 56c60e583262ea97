"""Small models of different kinds, each with a task whose loss cannot reach zero, so that a ratio means something."""

import functools
from functools import partial

import torch
from torch import nn

from benchmarks.recovery.tasks import cross_entropy, mlp, squared_error
from recipes.language_model import corpus
from recipes.language_model.model import ByteTransformer

OPTIMIZERS = {"SGD": partial(torch.optim.SGD, momentum=0.9), "Adam": torch.optim.Adam}


def regression(count):
    inputs, weights = torch.randn(count, 32, 8), torch.randn(8, 4) / 2
    targets = (inputs @ weights).tanh().sum(-1, keepdim=True) + 0.3 * torch.randn(count, 32, 1)
    return mlp(8, 1), inputs, targets, squared_error


def classifier(count):
    """Each of 8 classes is two clusters, which overlap with others."""
    clusters = torch.randint(16, (count, 32))
    return mlp(10, 8), torch.randn(16, 10)[clusters] + torch.randn(count, 32, 10), clusters % 8, cross_entropy


def convolutional(count):
    """Noisy 8 x 8 images of one of 6 textures."""
    labels = torch.randint(6, (count, 16))
    textures = torch.randn(6, 1, 3, 3).repeat(1, 1, 3, 3)[..., :8, :8]
    layers = [(nn.Conv2d(inputs, 8, 3), nn.BatchNorm2d(8), nn.ReLU()) for inputs in (1, 8)]
    model = nn.Sequential(*layers[0], *layers[1], nn.Flatten(), nn.Linear(128, 6))
    return model, textures[labels] + 3 * torch.randn(count, 16, 1, 8, 8), labels, cross_entropy


def autoencoder(count):
    """16 noisy values that come from 4."""
    inputs = (torch.randn(count, 32, 4) @ torch.randn(4, 16)).tanh() + 0.2 * torch.randn(count, 32, 16)
    layers = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4), nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 16)
    return nn.Sequential(*layers), inputs, inputs, squared_error


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.bytes, self.head = nn.Embedding(256, 16), nn.Linear(32, 256)
        self.lstm = nn.LSTM(16, 32, batch_first=True)

    def forward(self, tokens):
        return self.head(self.lstm(self.bytes(tokens))[0])


@functools.cache
def text():
    return torch.frombuffer(bytearray(corpus.read_text(None)), dtype=torch.uint8).long()


def next_byte(model, count):
    windows = text()[torch.randint(len(text()) - 16, (count, 8, 1)) + torch.arange(17)]
    return model(), windows[..., :-1], windows[..., 1:], cross_entropy


transformer = partial(ByteTransformer, context=16, width=32, layers=2, heads=2)

KINDS = {
    "MLP regression": regression,
    "MLP classifier": classifier,
    "conv net with BatchNorm": convolutional,
    "autoencoder": autoencoder,
    "LSTM": partial(next_byte, Recurrent),
    "pre-norm transformer": partial(next_byte, transformer),
    "post-norm transformer": partial(next_byte, partial(transformer, norm_first=False)),
}

# The best constant rates on a grid of 1 and 3 times each power of ten. ``--sweep`` measures them again.
TUNED = {
    "MLP regression": {"SGD": 0.03, "Adam": 0.01},
    "MLP classifier": {"SGD": 0.01, "Adam": 0.003},
    "conv net with BatchNorm": {"SGD": 0.01, "Adam": 0.01},
    "autoencoder": {"SGD": 0.3, "Adam": 0.01},
    "LSTM": {"SGD": 1.0, "Adam": 0.03},
    "pre-norm transformer": {"SGD": 0.03, "Adam": 0.003},
    "post-norm transformer": {"SGD": 0.1, "Adam": 0.003},
}
