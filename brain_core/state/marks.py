"""Telling whether the user has changed a model between two calls of the Brain."""

from __future__ import annotations

from torch import Tensor, nn

from brain_core.checkpoints.modes import with_own_train
from brain_core.checkpoints.wrappers import plain_key, plain_names
from brain_core.distributed.shards import local_part
from brain_core.torch_private import NormLayer, version_of
from brain_core.update.gradients import tensor_norms
from brain_core.update.reading import to_host


def weight_marks(modules: nn.Module) -> dict[str, object]:
    """For each weight by plain key, a value that changes when it is written to or replaced."""
    return _marks({name: weight for weight, name in plain_names(modules).items()}, modules)


def statistics_marks(modules: nn.Module) -> dict[str, object]:
    """The same for the buffers of normalisation layers."""
    layers = ((key, each) for key, each in modules.named_modules() if isinstance(each, NormLayer))
    buffers = {plain_key(modules, name): each for key, layer in layers for name, each in layer.named_buffers(key)}
    return _marks(buffers, modules)


def _marks(tensors: dict[str, Tensor], modules: nn.Module) -> dict[str, object]:
    """A write through ``.data`` shows only in the norm. A layer that merges its weights in ``train()`` makes those."""
    layers = with_own_train(modules).values()
    merging = {id(weight) for layer in layers for weight in layer.parameters(recurse=False)}
    real = {name: each for name, each in tensors.items() if not (nn.parameter.is_lazy(each) or each.is_meta)}
    measured = [name for name, each in real.items() if each.is_floating_point() and id(each) not in merging]
    norms = to_host(tensor_norms([local_part(real[name].detach()) for name in measured]))
    by_name = dict(zip(measured, map(repr, norms), strict=True))
    return {name: (id(each), version_of(each), by_name.get(name)) for name, each in real.items()}
