"""Building again an optimizer that a hook had put in the place of the first, as in a change from Adam to SGD."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from brain_core.checkpoints.optimizers import names_in
from brain_core.optim import masters_of
from brain_core.state.built import Built, record_of

#: The name of the optimizer that ``opt_class`` builds.
SOLE = "opt_class"


def described(optimizers: Mapping[str, Optimizer], built: Built, modules: nn.Module) -> dict[str, Any] | None:
    """Its class and the names in its groups, if it is one of torch's and unlike what the command has built."""
    optimizer, first = optimizers.get(SOLE), built.get(f"optimizer {SOLE}")
    if first is None or type(optimizer) is not getattr(torch.optim, type(optimizer).__name__, None):
        return None
    outline = _outline(record_of(optimizer, modules))
    return None if masters_of(optimizer) or outline == _outline(first) else outline


def rebuilt(outline: Mapping[str, Any] | None, first: Optimizer, modules: nn.Module) -> Optimizer | None:
    """An optimizer that can load the state of the one described, unless ``first`` can, or the weights are unknown."""
    if outline is None or _outline(outline) == _outline(record_of(first, modules)):
        return None
    weights = {name: weight for weight, name in names_in({"": modules}).items()}
    kind = getattr(torch.optim, outline["class"], None)
    if not isinstance(kind, type) or any(name not in weights for group in outline["members"] for name in group):
        return None
    optimizer: Optimizer = kind([{"params": [weights[name] for name in group]} for group in outline["members"]])
    return optimizer


def _outline(record: Mapping[str, Any]) -> dict[str, Any]:
    return {"class": record["class"], "members": record["members"]}
