"""Recognising SpeechBrain's objects without importing it."""

from __future__ import annotations

import sys
from typing import Any


def is_from_speechbrain(value: object, *names: str) -> bool:
    """Whether the value is an instance of a SpeechBrain class with one of these names."""
    return any(cls.__name__ in names and cls.__module__.startswith("speechbrain.") for cls in type(value).__mro__)


def imported(module: str, name: str) -> Any:
    """A name from one of SpeechBrain's modules, or ``None`` unless the user has imported that."""
    return getattr(sys.modules.get(f"speechbrain.{module}"), name, None)


def in_speechbrain_main_only() -> bool:
    """Whether this code runs inside SpeechBrain's ``run_on_main``, where no other rank would join a collective."""
    return bool(imported("utils.distributed", "MAIN_PROC_ONLY"))


def without_defaults(run_opts: Any) -> Any:
    """SpeechBrain's ``RunOptions`` lists every default too: keep what was set. Anything else passes through."""
    if not is_from_speechbrain(run_opts, "RunOptions"):
        return run_opts
    return {name: getattr(run_opts, name) for name in run_opts.overridden_args}
