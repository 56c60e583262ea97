"""Measuring how far a window has moved the statistics of normalisation layers, without a host read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brain_core.checkpoints.hooks import find_save_hook
from brain_core.tensors import is_dense
from brain_core.torch_private import flattened

_SPREAD = re.compile(r"(^|_)(var|variance|std)$")


class Statistics(NamedTuple):
    """The names of a layer's running variance or standard deviation, and of its mean (``spread`` again if it has none).

    Attributes:
        table: Holds both under their names.
        saved: Their values when the window opened.
    """

    table: Any
    spread: str
    mean: str
    saved: tuple[Tensor, Tensor]


def statistics_in(table: Any, saved: Mapping[str, Any]) -> list[Statistics]:
    """The running statistics among a module's buffers or attributes, found by their names."""
    found = []
    for name, spread in saved.items():
        has_numbers = type(spread) is Tensor and spread.is_floating_point() and is_dense(spread)
        if has_numbers and spread.numel() and _SPREAD.search(name):
            mean = _SPREAD.sub(r"\1mean", name)
            mean = mean if getattr(saved.get(mean), "shape", None) == spread.shape else name
            found.append(Statistics(table, name, mean, (spread, saved[mean])))
    return found


def is_normalizer(module: object) -> bool:
    """Whether the module keeps running statistics in attributes that it saves through hooks, as SpeechBrain's do."""
    return find_save_hook(module) is not None and any(map(_SPREAD.search, vars(module)))


class Growth:
    """Compares each layer's statistics, summed over its channels, in a few kernels however many layers there are."""

    def __init__(self, layers: list[Statistics]) -> None:
        device = layers[0].saved[0].device  # Of a model that spans devices, the first part sees the input.
        self._layers = layers = [each for each in layers if each.saved[0].device == device]
        self._saved = [each.saved[0] for each in layers] + [each.saved[1] for each in layers]
        self._places = [(each.table, each.spread) for each in layers] + [(each.table, each.mean) for each in layers]
        sizes = torch.tensor([each.saved[0].numel() for each in layers])
        self._owners = torch.repeat_interleave(sizes).to(device).expand(4, -1)
        self._ones = sizes.to(device).float()

    def largest(self, *, is_first: bool) -> Tensor | None:
        """The most that a layer's spread has grown by, plus the squared shift of its mean as a share of its size.

        A layer that still held zeros, or ones in any update but the run's first, counts only if it has overflowed.
        """
        try:
            values = flattened([*self._saved, *(table[name] for table, name in self._places)]).detach().float()
            values = values.view(self._owners.shape)
        except (KeyError, RuntimeError, TypeError):  # A statistic has been deleted, moved or resized.
            return None
        values[3].sub_(values[1])
        values[1::2].square_()
        spread, size, grown, shift = values.new_zeros(4, len(self._layers)).scatter_add_(1, self._owners, values)
        spread.masked_fill_(spread == 0 if is_first else (spread == self._ones).logical_or_(spread == 0), torch.inf)
        return torch.max(grown.div_(spread).addcdiv_(shift, size.add_(spread)))
