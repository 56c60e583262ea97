"""Loading weights in the mode that they were saved in.

A layer's own ``train()`` may rewrite its weights, as one of LoRA's does when it merges its adapter for evaluation.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from brain_core.checkpoints.wrappers import plain_key

#: Whether the calls of ``train()`` that are being made are those of :func:`set_modes`, and not the user's.
is_setting_modes = contextvars.ContextVar("is_setting_modes", default=False)


def modes_of(module: object) -> dict[str, bool]:
    """Whether each submodule with a ``train()`` of its own is in training mode, by plain key."""
    return {key: each.training for key, each in with_own_train(module).items()}


@contextlib.contextmanager
def in_modes(module: object, modes: Mapping[str, bool]) -> Iterator[None]:
    """Have the module in the modes that :func:`modes_of` gave, for the length of the block."""
    wanted = [(each, modes[key]) for key, each in with_own_train(module).items() if key in modes] if modes else []
    if not isinstance(module, nn.Module) or all(each.training == training for each, training in wanted):
        yield
        return
    before = [(each, each.training) for each in module.modules()]
    set_modes(wanted)
    try:
        yield
    finally:
        set_modes(before)


def set_modes(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Switch each module through its ``train()``. Parents must come before their children."""
    token = is_setting_modes.set(True)
    try:
        for module, training in modes:
            if module.training != training:
                module.train(training)
    finally:
        is_setting_modes.reset(token)


def with_own_train(module: object) -> dict[str, nn.Module]:
    """The submodules whose class has a ``train()`` of its own, by plain key."""
    if not isinstance(module, nn.Module):
        return {}
    return {plain_key(module, key): each for key, each in module.named_modules() if has_own_train(each)}


def has_own_train(value: object) -> bool:
    """Whether the value is a module whose class overrides ``train()``."""
    return isinstance(value, nn.Module) and type(value).train is not nn.Module.train
