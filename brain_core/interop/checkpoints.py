"""Saving through SpeechBrain's Checkpointer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from brain_core.checkpoints.checkpointer import Client
from brain_core.checkpoints.devices import devices_in, placed
from brain_core.checkpoints.encoding import decode, encode, read_state, write_state
from brain_core.checkpoints.errors import refuse_url
from brain_core.checkpoints.hooks import find_load_hook, find_save_hook
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.nesting import flat_state, load_flat_state
from brain_core.checkpoints.optimizers import load_optimizer, names_in, rearranged, saved_places, whole_state
from brain_core.checkpoints.speechbrain import OWN_SUFFIX, own_file, read_text_state, write_text_state
from brain_core.checkpoints.wrappers import unwrap
from brain_core.distributed.collectives import run_on_main
from brain_core.distributed.group import is_main
from brain_core.extras import imported
from brain_core.interception import intercept
from brain_core.optim import is_optimizer
from brain_core.signals import uninterrupted
from brain_core.trees import replaced, tensors


class Adapter:
    """Gives SpeechBrain's Checkpointer what a run needs of ours."""

    def __init__(self, checkpointer: Any) -> None:
        refuse_url(checkpointer.checkpoints_dir)
        self._checkpointer = checkpointer

    def add_recoverable(self, name: str, obj: Any, *, optional_load: bool) -> None:
        """Register an object, and teach the checkpointer to save optimizers and any plain ``state_dict`` our way."""
        checkpointer = self._checkpointer
        checkpointer.add_recoverable(name, unwrap(obj), optional_load=True)
        known = tuple(imported("speechbrain.utils.checkpoints", "DEFAULT_SAVE_HOOKS") or ())
        for key, held in checkpointer.recoverables.items():
            if key in checkpointer.custom_save_hooks or not hasattr(held, "state_dict"):
                continue
            has_hooks = key in checkpointer.custom_load_hooks or find_save_hook(held) or find_load_hook(held)
            if not isinstance(held, known) or (isinstance(held, Optimizer | LRScheduler) and not has_hooks):
                checkpointer.custom_save_hooks[key] = self._save
                checkpointer.custom_load_hooks.setdefault(key, self._load)

    def serve(self, client: Client) -> None:
        """As ``Checkpointer.serve``. It takes the place of any earlier client."""
        checkpointer = self._checkpointer
        for undo in vars(checkpointer).pop("_undo_service", ()):
            undo()
        vars(checkpointer)["client"] = client
        vars(checkpointer)["_undo_service"] = [
            intercept(checkpointer, name, functools.partial(around, client))
            for name, around in (
                ("save_checkpoint", _saving),
                ("save_and_keep_only", _keeping),
                ("load_checkpoint", _loading),
            )
        ] + [intercept(checkpointer, "delete_checkpoints", functools.partial(self._deleting, client))]

    def _deleting(self, client: Client, delete: Callable[..., None], **arguments: Any) -> None:
        spared = run_on_main(lambda: client.spared(self._checkpointer.list_checkpoints()))
        predicate = arguments.pop("ckpt_predicate", None) or (lambda checkpoint: True)
        goes_by_scores = arguments.get("max_keys") or arguments.get("min_keys")

        def may_go(checkpoint: Any) -> bool:
            is_compared = client.is_rival(checkpoint) or not goes_by_scores
            return is_compared and checkpoint.path not in spared and predicate(checkpoint)

        delete(**arguments, ckpt_predicate=may_go)

    def _save(self, part: Any, path: Path) -> None:
        # Every rank takes part, since the Brain's state and a partitioned optimizer's are gathered.
        state = whole_state(part, names_in(self._checkpointer.recoverables)) if is_optimizer(part) else flat_state(part)
        state = encode(state, (path.stem,))
        if not is_main():
            return
        if not write_text_state(part, state, path):
            write_state(state, path)
        elif path.stem == BRAIN:  # What the text lacks of an epoch counter is in here too.
            write_state(state, path.with_suffix(OWN_SUFFIX))

    def _load(self, part: Any, path: Path, end_of_epoch: bool) -> None:
        path = own_file(path)
        state = read_text_state(part, path, end_of_epoch)
        if state is None:
            # A function in the state, as in a LambdaLR, is taken from the object. Asking the Brain is a collective.
            asked = path.stem != BRAIN and not is_optimizer(part)
            current = flat_state(part) if asked else None
            state = decode(read_state(path), current)
            state = replaced(state, {address: tensor.clone() for address, tensor in tensors(state)})
            state = placed(state, devices_in(part, current))
        if is_optimizer(part):
            places = saved_places(state, part, names_in(self._checkpointer.recoverables))
            load_optimizer(part, rearranged(state, part, places))
        else:
            load_flat_state(part, state)


def _saving(client: Client, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with uninterrupted():
        client.before_save()
        return save(*args, **kwargs)


def _keeping(client: Client, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    client.note_keys(kwargs.get("max_keys") or (), kwargs.get("min_keys") or ())
    return save(*args, **kwargs)


def _loading(client: Client, load: Callable[..., Any], checkpoint: Any, /, *args: Any, **kwargs: Any) -> Any:
    client.before_load(checkpoint)
    with client.loading(checkpoint.path):
        return load(checkpoint, *args, **kwargs)
