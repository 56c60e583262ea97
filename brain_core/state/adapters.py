"""One way to get and set the state of each kind of object, for a snapshot.

Plain attributes are handled in ``attributes.py``.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from brain_core.checkpoints.hooks import find_load_hook, find_save_hook
from brain_core.checkpoints.nesting import flat_state, load_flat_state
from brain_core.checkpoints.optimizers import is_standard, load_optimizer, own_state, release_state
from brain_core.optim import is_optimizer
from brain_core.torch_private import BufferSlot, buffer_slots


class Adapter:
    """For a scheduler, a callback, or anything else with ``state_dict`` and ``load_state_dict``."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def state_dict(self) -> Any:
        """This rank's state, which may share its tensors with the object."""
        return flat_state(self._part)

    def make_room(self, state: Any) -> None:
        """Called before the state's tensors are put on their devices."""

    def load_state_dict(self, state: Any) -> None:
        load_flat_state(self._part, state)


class ModuleAdapter(Adapter):
    """Forward passes may add, fill, empty or resize buffers, which a module's own loading refuses to undo."""

    def state_dict(self) -> Any:
        state = self._part.state_dict()
        for slot in self._buffer_slots():
            if slot.tensor is None:  # A state dict omits a buffer that is None.
                state.setdefault(slot.key, None)
        return state

    def load_state_dict(self, state: Any) -> None:
        module = self._part
        present = module.state_dict().keys()
        device = next((weight.device for weight in module.parameters()), None)
        for slot in self._buffer_slots():
            now = slot.tensor
            then = state.get(slot.key)
            if slot.key not in state:
                if slot.key in present:
                    delattr(slot.owner, slot.name)
            elif then is None:
                slot.table[slot.name] = state.pop(slot.key)
            elif now is None or not (nn.parameter.is_lazy(now) or now.shape == then.shape):
                slot.table[slot.name] = torch.empty_like(then, device=device if now is None else now.device)
        module.load_state_dict(state)

    def _buffer_slots(self) -> list[BufferSlot]:
        slots = buffer_slots(self._part, remove_duplicate=False)
        return [slot for slot in slots if not isinstance(slot.owner, torch.jit.ScriptModule) and slot.is_persistent]


class OptimizerAdapter(Adapter):
    """Frees the old state first, so that the device needs no room for both."""

    def state_dict(self) -> Any:
        return own_state(self._part)

    def make_room(self, state: Any) -> None:
        if is_standard(state):
            release_state(self._part)

    def load_state_dict(self, state: Any) -> None:
        load_optimizer(self._part, state, same_dtypes=True)


class HookAdapter(Adapter):
    """For an object that saves itself to a file, as SpeechBrain's do. Its state is that file's bytes."""

    def state_dict(self) -> Any:
        save = find_save_hook(self._part)
        assert save is not None
        with tempfile.TemporaryDirectory() as folder:
            save(self._part, path := Path(folder, "state"))
            return path.read_bytes()

    def load_state_dict(self, state: Any) -> None:
        load = find_load_hook(self._part)
        assert load is not None
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "state")).write_bytes(state)
            load(self._part, path, False)


def adapter_for(part: Any) -> Adapter:
    """The adapter for this kind of object."""
    if find_save_hook(part) is not None:
        return HookAdapter(part)
    if isinstance(part, nn.Module):
        return ModuleAdapter(part)
    return OptimizerAdapter(part) if is_optimizer(part) else Adapter(part)
