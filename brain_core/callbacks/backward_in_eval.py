"""What a frozen module loses in eval mode, and still needs if gradients pass through it.

Models checkpoint their activations only in training mode, and cuDNN has no backward pass for an RNN outside it. So
those layers alone get the training flag, and their dropout stays off.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from brain_core.interception import intercepting
from brain_core.spans import NOTHING, Context

# Hugging Face's layers call this with their forward pass, and checkpoint that.
_CHECKPOINTER = "_gradient_checkpointing_func"


def needing_training_flag(root: nn.Module) -> list[nn.Module]:
    """The RNNs in the module, and the innermost of its parts that checkpoint their activations.

    A user's layer that both checkpoints and applies functional dropout in one forward stays in eval mode, and so stops
    checkpointing.
    """
    found = [each for child in root.children() for each in needing_training_flag(child)]
    has_inner = any(not isinstance(each, nn.RNNBase) for each in found)
    return [*found, root] if isinstance(root, nn.RNNBase) or (not has_inner and _checkpoints(root)) else found


def without_dropout(layer: nn.Module) -> Context:
    """A context in which such a layer drops nothing, though it has the training flag."""
    if isinstance(layer, nn.RNNBase):
        return _setting(layer, "dropout", 0.0)
    if _CHECKPOINTER not in vars(layer):
        return NOTHING

    def checkpoint_in_eval(checkpoint: Callable[..., Any], forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(_in_eval, layer, forward), *args, **kwargs)

    return intercepting(layer, _CHECKPOINTER, checkpoint_in_eval)


def _checkpoints(module: nn.Module) -> bool:
    if _CHECKPOINTER in vars(module):
        return bool(getattr(module, "gradient_checkpointing", False))
    forward = inspect.unwrap(inspect.getattr_static(type(module), "forward"))
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    drops_by_flag = any("drop" in name and not isinstance(getattr(module, name, None), nn.Module) for name in names)
    return "training" in names and any("checkpoint" in name for name in names) and not drops_by_flag


def _in_eval(layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _setting(layer, "training", False):
        return forward(*args, **kwargs)


@contextlib.contextmanager
def _setting(layer: nn.Module, name: str, value: Any) -> Iterator[None]:
    before = getattr(layer, name)
    setattr(layer, name, value)
    try:
        yield
    finally:
        setattr(layer, name, before)
