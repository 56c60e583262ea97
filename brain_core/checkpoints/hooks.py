"""Finds the save and load hooks that an object has under SpeechBrain's conventions, without importing it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from brain_core.checkpoints import speechbrain
from brain_core.checkpoints.manifest import MANIFEST
from brain_core.extras import imported

SaveHook = Callable[[Any, Path], object]
LoadHook = Callable[[Any, Path, bool], object]


def find_save_hook(obj: object) -> SaveHook | None:
    """The object's ``hook(obj, path)``, if its class has one of its own."""
    return _find(obj, "_speechbrain_saver", "DEFAULT_SAVE_HOOKS")


def find_inherited_save_hook(obj: object) -> SaveHook | None:
    """The hook that SpeechBrain would save the object with, if that is another.

    It passes over the hooks of a subclass that is not registered, as its own ``EpochCounterWithStopper`` is not.
    """
    registered = _find(obj, None, "DEFAULT_SAVE_HOOKS")
    return None if registered is find_save_hook(obj) else registered


def find_load_hook(obj: object) -> LoadHook | None:
    """The object's ``hook(obj, path, end_of_epoch)``, if its class has one of its own."""
    marked = _find(obj, "_speechbrain_loader", "DEFAULT_LOAD_HOOKS")
    registered = _find(obj, None, "DEFAULT_LOAD_HOOKS")
    if marked is None or registered is None or registered is marked:
        return marked

    def load(obj: Any, path: Path, end_of_epoch: bool) -> object:
        is_inherited = speechbrain.wrote(path.parent, path.with_name(MANIFEST))
        return (registered if is_inherited else marked)(obj, path, end_of_epoch)

    return load


def _find(obj: object, mark: str | None, registry_name: str) -> Callable[..., object] | None:
    registry = imported("speechbrain.utils.checkpoints", registry_name) or {}
    for cls in type(obj).__mro__:
        hook: Callable[..., object] | None = registry.get(cls) or _marked_in(cls, mark)
        if hook is None:
            continue
        # SpeechBrain's rank-0-only decorator communicates, so it would hang the others if the hook raised.
        while _defined_in(hook, "distributed.py") and hasattr(hook, "__wrapped__"):
            hook = hook.__wrapped__
        # Its stock hooks only call state_dict, which the Checkpointer does with more care.
        return None if _defined_in(hook, "checkpoints.py") or _defined_in(hook, "_workarounds.py") else hook
    return None


def _marked_in(cls: type, mark: str | None) -> Callable[..., object] | None:
    if mark is None or cls.__module__.startswith(("torch.", "builtins")):  # These have hundreds of members to search.
        return None
    return next((item for item in vars(cls).values() if inspect.isfunction(item) and hasattr(item, mark)), None)


def _defined_in(function: object, filename: str) -> bool:
    # __module__ would not do, since functools.wraps overwrites it.
    source = Path(function.__code__.co_filename) if inspect.isfunction(function) else Path()
    return source.parts[-3:] == ("speechbrain", "utils", filename)
