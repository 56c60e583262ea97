"""Modules that keep state in plain attributes, where ``state_dict``, ``to`` and the guards would miss it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from brain_core.checkpoints.hooks import find_save_hook
from brain_core.interop import is_from_speechbrain
from brain_core.trees import modules_in


def hooked_modules(modules: nn.Module, hparams: Mapping[str, Any]) -> dict[str, nn.Module]:
    """The modules without parameters that save through hooks, at any depth, by their paths."""
    found = _named_modules(modules, hparams)
    return {name: m for m, name in found.items() if find_save_hook(m) and next(m.parameters(), None) is None}


def place_statistics(modules: nn.Module, device: torch.device) -> None:
    """``InputNormalization`` learns its device from its own ``to``, which a parent's ``to`` does not call."""
    for module in modules.modules():
        if is_from_speechbrain(module, "InputNormalization"):
            module.to(device)


def _named_modules(modules: nn.Module, hparams: Mapping[str, Any]) -> dict[nn.Module, str]:
    held = [(".".join(map(str, at)), leaf) for at, leaf in modules_in(hparams)]
    found: dict[nn.Module, str] = {}
    for prefix, holder in [("", modules), *held]:
        for name, module in holder.named_modules(prefix=prefix):
            found.setdefault(module, name)
    return found
