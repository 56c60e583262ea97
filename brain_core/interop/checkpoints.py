"""Saving through SpeechBrain's Checkpointer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from brain_core.checkpoints.encoding import decode, encode, read_state, write_state
from brain_core.checkpoints.loading import read_text_state
from brain_core.checkpoints.wrappers import unwrap
from brain_core.distributed.group import is_main
from brain_core.extras import imported
from brain_core.trees import replaced, tensors


def add_recoverable(checkpointer: Any, name: str, part: Any) -> None:
    """Register an object with SpeechBrain's Checkpointer, and teach that to save any plain ``state_dict``."""
    checkpointer.add_recoverable(name, unwrap(part), optional_load=True)
    known = tuple(imported("speechbrain.utils.checkpoints", "DEFAULT_SAVE_HOOKS") or ())
    for key, held in checkpointer.recoverables.items():
        if hasattr(held, "state_dict") and not isinstance(held, known) and key not in checkpointer.custom_save_hooks:
            checkpointer.custom_save_hooks[key] = _save
            checkpointer.custom_load_hooks.setdefault(key, _load)


def _save(part: Any, path: Path) -> None:
    state = encode(part.state_dict(), (path.stem,))  # The Brain's state is gathered from every rank.
    if is_main():
        write_state(state, path)


def _load(part: Any, path: Path, end_of_epoch: bool) -> None:
    state = read_text_state(part, path, end_of_epoch)
    if state is None:
        # A function in the state, as in a LambdaLR, is taken from the object. Asking the Brain is a collective.
        state = decode(read_state(path), None if path.stem == "brain" else part.state_dict())
        state = replaced(state, {address: tensor.clone() for address, tensor in tensors(state)})
    part.load_state_dict(state)
