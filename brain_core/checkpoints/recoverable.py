"""One object that a checkpoint holds, and the way to its state."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.hooks import LoadHook, SaveHook
from brain_core.checkpoints.manifest import BRAIN, REFERENCE
from brain_core.checkpoints.nesting import flat_state, load_flat_state
from brain_core.checkpoints.optimizers import load_optimizer, own_state, whole_state
from brain_core.checkpoints.wrappers import load_plain_state, plain_state
from brain_core.optim import is_optimizer


@dataclasses.dataclass
class Recoverable:
    """An object without its outer wrappers, and the hooks, if any, that stand in for its state dict.

    Attributes:
        names: Those of the parameters of all the checkpoint's modules.
    """

    name: str
    obj: Any
    save_hook: SaveHook | None
    load_hook: LoadHook | None
    baseline: Baseline
    names: Mapping[torch.Tensor, str]

    @property
    def is_module(self) -> bool:
        return isinstance(self.obj, torch.nn.Module)

    @property
    def is_optimizer(self) -> bool:
        return is_optimizer(self.obj)

    @property
    def is_loader(self) -> bool:
        """Asking a data loader for its state may start its workers and draw random numbers."""
        return isinstance(self.obj, torch.utils.data.DataLoader)

    @property
    def is_checked(self) -> bool:
        """Whether NaN in it refuses a save. The Brain's own entries are copies, in which a mask has lost its excuse."""
        return self.name not in (BRAIN, REFERENCE)

    def state(self) -> Any:
        """This rank's state. Of an object with a save hook, it is a guess at the tensors that will be saved."""
        if self.is_optimizer:
            return own_state(self.obj)
        if self.save_hook is None:
            return plain_state(self.obj) if self.is_module else flat_state(self.obj)
        attributes = getattr(self.obj, "__dict__", {})
        state = {key: value for key, value in attributes.items() if isinstance(value, torch.Tensor)}
        return state | plain_state(self.obj) if self.is_module else state

    def state_to_save(self) -> Any:
        """The same with what the other ranks hold. Every rank must call this."""
        return whole_state(self.obj, self.names) if self.is_optimizer and self.save_hook is None else self.state()

    def load(self, state: Any) -> None:
        """Hand a state over to the object."""
        load = load_plain_state if self.is_module else load_optimizer if self.is_optimizer else load_flat_state
        load(self.obj, state)
