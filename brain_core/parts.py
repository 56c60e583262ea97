"""The rare settings: objects that a run finds in hparams, checked before anything is trained."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any


def _factory(key: str, value: Any, example: str) -> Any:
    if value is not None and not callable(value):
        raise TypeError(
            f"{key} must be something to call, but is {value!r}. Use functools.partial({example}, ...), "
            f"which is !name:{example} in YAML."
        )
    return value


def _one(key: str, value: Any, example: str, *methods: str) -> Any:
    unbuilt = isinstance(value, type | functools.partial)
    if value is not None and (unbuilt or not all(hasattr(value, method) for method in methods)):
        public = [method for method in methods if not method.startswith(("build_", "on_"))]
        needs = f" with {', '.join(public)}" if public else ""
        raise TypeError(
            f"{key} takes objects{needs}, such as {example}(), which is !new:brain_core.{example} in YAML. "
            f"It holds {value!r}.{_where_it_goes(value)}"
        )
    return value


def _where_it_goes(value: Any) -> str:
    if isinstance(value, type | functools.partial):
        return ""
    keys = (key for key, (_, _, methods) in _KEYS.items() if methods and all(hasattr(value, each) for each in methods))
    if key := next(keys, None):
        return f" Put that under {key}."
    return " If that is for your own code, give it another key."


def _many(key: str, value: Any, example: str, *methods: str) -> list[Any]:
    items = [*value.values()] if isinstance(value, Mapping) else listed(value)
    return [_one(key, item, example, *methods) for item in listed(items)]


def _switch(key: str, value: Any, example: str, *methods: str) -> Any:
    """True stands for the object with its defaults, and false for none."""
    return value if isinstance(value, bool) else _one(key, value, example, *methods)


def listed(value: Any) -> list[Any]:
    """The objects under a key that takes several, or one alone."""
    return [item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]


# Each key that ``Brain`` reads besides the run options: its reader, an example, and the methods that it needs.
_KEYS: dict[str, tuple[Callable[..., Any], str, tuple[str, ...]]] = {
    "scaler_factory": (_factory, "torch.amp.GradScaler", ()),
    "scheduler_factory": (_factory, "torch.optim.lr_scheduler.StepLR", ()),
    "guards": (_many, "SpikeGuard", ("check", "state_dict", "load_state_dict")),
    "recovery": (_one, "Rollback", ("build_rewinder",)),
    "salvage": (_switch, "Salvage", ("build_runner",)),
    "checks": (_switch, "Checks", ("build_watchers",)),
    "callbacks": (
        _many,
        "EarlyStopping",
        (
            "on_fit_start",
            "on_step_end",
            "on_stage_end",
        ),
    ),
    "loggers": (_many, "TensorBoardLogger", ("log_metrics",)),
    "monitors": (_many, "TimerMonitor", ("build_meter",)),
    "parallel": (_one, "FullyShard", ("build_mesh",)),
}
#: The keys, each with the kind of value that it takes, unless that may be anything.
OBJECT_KEYS: dict[str, type | None] = {
    key: {_many: list, _factory: object, _one: object}.get(read) for key, (read, _, _) in _KEYS.items()
}


def read_parts(hparams: Mapping[str, Any]) -> types.SimpleNamespace:
    """Each key's value as an attribute, or a ``TypeError`` that names the key at fault."""
    parts = {key: read(key, hparams.get(key), example, *methods) for key, (read, example, methods) in _KEYS.items()}
    return types.SimpleNamespace(**parts)
