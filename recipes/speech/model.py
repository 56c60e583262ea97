"""A small network of dilated convolutions, and its learning-rate schedule."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from speech.features import frame_mask


class DilatedConvNet(nn.Module):
    """Gives logits for every second frame. In evaluation, padding has no effect on them."""

    def __init__(self, bands: int, width: int, dilations: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.front = _layer(bands, width, stride=2)
        self.layers = nn.ModuleList(_layer(width, width, dilation=dilation) for dilation in dilations)
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits as (batch, frames, outputs), 0 in the padding, and their lengths."""
        x, lengths = self.front(features), (lengths + 1) // 2
        mask = frame_mask(lengths, x.shape[2])
        for layer in self.layers:
            x = x + layer(x * mask)
        return self.head(x.mT) * mask.mT, lengths


def _layer(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv1d(inputs, outputs, 5, stride, 2 * dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU())


def warmup_cosine(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """Fall along a cosine to nothing at update ``steps``, after a rise over the first tenth."""

    def factor(step: int) -> float:
        return min(10 * (step + 1) / steps, 1) * (1 + math.cos(math.pi * min(step / steps, 1))) / 2

    return torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
