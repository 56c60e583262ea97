"""One object that a checkpoint holds, and the way to its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.hooks import LoadHook, SaveHook
from brain_core.checkpoints.wrappers import plain_state
from brain_core.distributed.collectives import run_on_all

T = TypeVar("T")


@dataclasses.dataclass
class Recoverable:
    """An object without its outer wrappers, and the hooks, if any, that stand in for its state dict."""

    name: str
    obj: Any
    save_hook: SaveHook | None
    load_hook: LoadHook | None
    baseline: Baseline

    @property
    def is_module(self) -> bool:
        return isinstance(self.obj, torch.nn.Module)

    @property
    def is_optimizer(self) -> bool:
        return isinstance(self.obj, torch.optim.Optimizer)

    @property
    def is_loader(self) -> bool:
        """Asking a data loader for its state may start its workers and draw random numbers."""
        return isinstance(self.obj, torch.utils.data.DataLoader)

    def parameters(self) -> list[torch.Tensor]:
        """An optimizer's parameters, in the order in which its state dict numbers them."""
        return [parameter for group in self.obj.param_groups for parameter in group["params"]]

    def state(self) -> Any:
        """The state to save. Of an object with a save hook, it is a guess at the tensors that will be."""
        if self.save_hook is None:
            return plain_state(self.obj) if self.is_module else self.obj.state_dict()
        attributes = getattr(self.obj, "__dict__", {})
        state = {key: value for key, value in attributes.items() if isinstance(value, torch.Tensor)}
        if self.is_module:
            state.update(plain_state(self.obj))
        return self.obj.state_dict() if self.is_optimizer else state


def in_step(func: Callable[..., T], *args: Any) -> T:
    """Return this rank's ``func(*args)``. If it raises on one rank, it raises on all."""
    result: list[T] = []
    run_on_all(lambda: result.append(func(*args)))
    return result[0]
