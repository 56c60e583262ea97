"""Cheap values that tell whether the user's code has changed a model or the other checkpointed objects."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from brain_core.checkpoints.modes import with_own_train
from brain_core.checkpoints.wrappers import plain_key, plain_names
from brain_core.distributed.shards import local_part
from brain_core.host import to_host
from brain_core.optim import is_optimizer
from brain_core.resume.optimizer_config import groups_of
from brain_core.state.discovery import is_data
from brain_core.state.run import RunState
from brain_core.torch_private import NormLayer, version_of
from brain_core.trees import leaves
from brain_core.update.gradients import tensor_norms


def weight_marks(modules: nn.Module) -> dict[str, object]:
    """For each weight by plain key, a value that changes when it is written to or replaced."""
    return _marks({name: weight for weight, name in plain_names(modules).items()}, modules)


def statistics_marks(modules: nn.Module) -> dict[str, object]:
    """For each normalisation layer's buffer by plain key, a value that changes when it is written to or replaced."""
    layers = ((key, each) for key, each in modules.named_modules() if isinstance(each, NormLayer))
    buffers = {plain_key(modules, name): each for key, layer in layers for name, each in layer.named_buffers(key)}
    return _marks(buffers, modules)


def state_marks(state: RunState) -> list[Any]:
    """Values that change when a hook changes a weight, a rate, a scheduler or another checkpointed object."""
    parts = [*state.learnt().values(), *state.discovery.recoverables.values()]
    return [mark for part in dict(zip(map(id, parts), parts, strict=True)).values() for mark in _marks_of(part)]


def _marks_of(part: Any) -> list[Any]:
    if isinstance(part, nn.Module):
        held: Any = list(part.parameters())
    else:
        held = groups_of(part) if is_optimizer(part) else None if is_data(part) else getattr(part, "__dict__", None)
    return [
        version_of(leaf) if isinstance(leaf, Tensor) else repr(leaf)
        for _, leaf in leaves(held)
        if isinstance(leaf, int | float | str) or (isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf))
    ]


def _marks(tensors: dict[str, Tensor], modules: nn.Module) -> dict[str, object]:
    """Only the norm shows a write through ``.data``. Layers that merge weights that way in ``train()`` get no norm."""
    layers = with_own_train(modules).values()
    merging = {id(weight) for layer in layers for weight in layer.parameters(recurse=False)}
    real = {name: each for name, each in tensors.items() if not (nn.parameter.is_lazy(each) or each.is_meta)}
    measured = [name for name, each in real.items() if each.is_floating_point() and id(each) not in merging]
    norms = to_host(tensor_norms([local_part(real[name].detach()) for name in measured]))
    by_name = dict(zip(measured, map(repr, norms), strict=True))
    return {name: (id(each), version_of(each), by_name.get(name)) for name, each in real.items()}
