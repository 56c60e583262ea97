"""The rare settings: objects that a run finds in hparams, checked before anything is trained."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from brain_core.distributed.plans import Plan


@dataclasses.dataclass(frozen=True)
class Parts:
    """One field for each hparams key that ``Brain`` reads besides the run options."""

    scaler_factory: Callable[..., Any] | None
    scheduler_factory: Callable[..., Any] | None
    guards: list[Any]
    recovery: Any
    loggers: list[Any]
    monitors: list[Any]
    parallel: Plan | None

    @classmethod
    def from_hparams(cls, hparams: Mapping[str, Any]) -> Parts:
        """Read the keys, or raise a ``TypeError`` that names the one at fault."""
        return cls(
            scaler_factory=_factory(hparams, "scaler_factory", "torch.amp.GradScaler"),
            scheduler_factory=_factory(hparams, "scheduler_factory", "torch.optim.lr_scheduler.StepLR"),
            guards=_many(hparams, "guards", ("check", "state_dict", "load_state_dict"), "SpikeGuard"),
            recovery=_one(hparams.get("recovery"), "recovery", ("_recover",), "Rollback"),
            loggers=_many(hparams, "loggers", ("log_metrics",), "TensorBoardLogger"),
            monitors=_many(hparams, "monitors", ("_watch",), "TimerMonitor"),
            parallel=_one(hparams.get("parallel"), "parallel", ("_spread",), "FullyShard"),
        )


def _factory(hparams: Mapping[str, Any], key: str, example: str) -> Any:
    value = hparams.get(key)
    if value is not None and not callable(value):
        raise TypeError(
            f"{key} must be something to call, but is {value!r}. Use functools.partial({example}, ...), "
            f"which is !name:{example} in YAML."
        )
    return value


def _one(value: Any, key: str, methods: tuple[str, ...], example: str) -> Any:
    unbuilt = isinstance(value, type | functools.partial)
    if value is not None and (unbuilt or not all(hasattr(value, method) for method in methods)):
        public = [method for method in methods if not method.startswith("_")]
        needs = f" with {', '.join(public)}" if public else ""
        raise TypeError(
            f"{key} takes objects{needs}, such as {example}(), which is !new:brain_core.{example} in YAML. "
            f"It holds {value!r}."
        )
    return value


def _many(hparams: Mapping[str, Any], key: str, methods: tuple[str, ...], example: str) -> list[Any]:
    value = hparams.get(key)
    values = value if isinstance(value, list | tuple) else [value]
    return [_one(item, key, methods, example) for item in values if item is not None]
