"""Why a saved state does not fit a module or an optimizer, found without touching either."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import nn

from brain_core.optim import parameters_of


def module_mismatches(saved: Mapping[str, Any], current: Mapping[str, Any], vacant: Container[str]) -> list[str]:
    """The keys that only one side has, or that differ in shape. The module may lack the ``vacant`` ones."""
    found = [
        f"{key!r} has shape {tuple(saved[key].shape)} in the checkpoint, {tuple(value.shape)} in the module"
        for key, value in current.items()
        if _has_shape(value) and _has_shape(saved.get(key)) and saved[key].shape != value.shape
    ]
    found += [f"{key!r} is missing from the checkpoint" for key in current if key not in saved]
    return found + [f"{key!r} is missing from the module" for key in saved if key not in current and key not in vacant]


def optimizer_mismatches(
    saved: Mapping[str, Any], shapes: list[list[int]] | None, optimizer: torch.optim.Optimizer
) -> list[str]:
    """How the optimizer differs from the saved one, whose parameters had the given shapes."""
    groups = optimizer.param_groups
    sizes, saved_sizes = ([len(group["params"]) for group in side] for side in (groups, saved["param_groups"]))
    if sizes != saved_sizes:
        advice = " (add every group in init_optimizers, and thaw its parameters later)" * (
            len(sizes) < len(saved_sizes)
        )
        return [f"its groups have {saved_sizes} parameters in the checkpoint and {sizes} in the optimizer{advice}"]
    # Versions of torch add settings, but only another algorithm both adds and lacks some.
    settings = set(getattr(optimizer, "defaults", ()))
    saved_settings = set(saved["param_groups"][0])
    if (lacking := settings - saved_settings) and (foreign := saved_settings - set(groups[0]) - _INCIDENTAL):
        return [f"it was saved by another class of optimizer, with {sorted(foreign)} and without {sorted(lacking)}"]
    return [
        f"parameter {index} has shape {tuple(shape)} in the checkpoint, {tuple(now.shape)} in the optimizer"
        for index, (shape, now) in enumerate(zip(shapes or [], parameters_of(optimizer), strict=False))
        if _has_shape(now) and tuple(shape) != now.shape
    ]


# What schedulers and named parameters add to a group.
_INCIDENTAL = {"initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr", "param_names"}


def _has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
