"""All reading of older data: what an earlier release or SpeechBrain wrote, brought into the present form."""

from __future__ import annotations

import dataclasses
import math
import pickle
import types
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.encoding import encode
from brain_core.checkpoints.errors import CheckpointError
from brain_core.distributed.mesh import Mesh
from brain_core.rng import capture_rng
from brain_core.stage import Stage

# Incidents of format 1 pickled these two of our classes by their paths. The record has had two.
_PICKLED_RECORDS = [("brain_core.guards.guard", "StepRecord"), ("brain_core.records", "StepRecord")]
_PICKLED_STEP = ("brain_core.recovery.rerun", "FailedStep")


def migrated_brain(saved: Mapping[str, Any], mesh: Mesh) -> Mapping[str, Any]:
    """The state in a ``brain.ckpt``, converted to the current format."""
    saved = saved if "ranks" in saved else _from_speechbrain(saved, mesh)
    saved = saved if "fits" in saved else _with_fits(saved)
    cut = saved.get("cut")
    salvage = saved.get("salvage") and {"unproven": [], "step": saved["counters"]["global_step"], **saved["salvage"]}
    health = saved.get("health") and {"stretches": [_stretch(each) for each in saved["health"]["stretches"]]}
    return {**_with_places(saved), "cut": cut and _with_places(cut), "salvage": salvage, "health": health}


def read_incident_step(path: Path) -> dict[str, Any]:
    """An incident's ``step.pt``, with the step as plain dicts. A batch may be any object, so this unpickles in full."""
    loader = types.SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    saved: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=False, pickle_module=loader)
    if isinstance(step := saved["step"], types.SimpleNamespace):
        saved["step"] = {**vars(step), "record": dataclasses.asdict(step.record)}
    return saved


def ema_aliases(
    averaged: Iterable[str], module: str, recoverables: Container[str], read: Callable[[str], Mapping[str, Any]]
) -> dict[str, str]:
    """One module's ``aliases``, for an ``EMA`` state without them. Tied weights are known by their equal values."""
    trained = {}
    for name in averaged:
        entry, _, key = name.partition(".")
        if entry not in recoverables or key not in read(entry):
            raise CheckpointError(
                f"The checkpoint does not say which of its weights EMA's average {name!r} belongs to. Load it with "
                "the run's own program, through evaluate."
            )
        trained[name] = read(entry)[key]
    others = {f"{module}.{key}": value for key, value in read(module).items() if f"{module}.{key}" not in trained}
    return {
        alias: name
        for alias, value in others.items()
        for name, weight in trained.items()
        if isinstance(value, torch.Tensor) and value.dtype == weight.dtype and torch.equal(value, weight)
    }


@dataclasses.dataclass(frozen=True, slots=True)
class _Format1Record:
    """Format 1's ``StepRecord``. A slotted dataclass pickles by position, so these fields must not change."""

    step: int
    loss: float | None
    grad_norm: float
    loss_scale: float | None
    optimizers: tuple[str, ...]
    epoch: int = 0


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = {**dict.fromkeys(_PICKLED_RECORDS, _Format1Record), _PICKLED_STEP: types.SimpleNamespace}
        return known.get((module, name)) or super().find_class(module, name)


def _stretch(stretch: Mapping[str, Any]) -> Mapping[str, Any]:
    """Format 1 judged by the loss curve alone. Its stretches still keep a checkpoint, but never set one aside."""
    if "by_skips_alone" not in stretch:
        return stretch
    return {"onset": stretch["onset"], "noticed": math.inf, "end": stretch["end"]}


def _with_places(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "ranks": [place and _place(place) for place in state["ranks"]]}


def _place(place: Mapping[str, Any]) -> dict[str, Any]:
    """One rank's place, with every key that was once optional."""
    metrics = {"accumulators": {}, "row": (0, 0.0, 0.0, 0.0, None), **place["metrics"]}
    defaults: dict[str, Any] = {"hook_rng": None, "inner_fits": [], "epoch_counter": None}
    return {**defaults, **place, "metrics": metrics, "changes": place.get("changes") or _changes(place)}


def _changes(place: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Convert the four older keys that held changed attributes, each in its own form, to one list of changes."""
    attributes = {
        name: value for each in place.get("inner_fits", ()) for name, value in each.get("attributes", {}).items()
    }
    attributes |= place.get("attributes", {})
    progress: dict[tuple[Any, ...], Any] = {("self", name): value for name, value in attributes.items()}
    for name, entries in place.get("by_stage", {}).items():
        progress |= {("self", name, Stage[stage]): value for stage, value in entries.items()}
    changes = [{"key": encode(key, ()), "kind": "progress", "value": encode(it, ())} for key, it in progress.items()]
    for path, buffer in place.get("caches", {}).items():
        module, _, name = path.rpartition(".")
        entry = {"object": "Tensor", "is_lost": True} if buffer is None else {"value": buffer}
        changes.append({"key": (f"modules.{module} buffers", name), "kind": "learnt", **entry})
    return changes


def _with_fits(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Add ``fits``. Older checkpoints told fits apart only by registered epoch counters, listed in the position."""

    def without_counters(state: Mapping[str, Any]) -> dict[str, Any]:
        position = {key: value for key, value in state["position"].items() if key not in ("counter", "earlier")}
        return {**state, "position": position}

    position = saved["position"]
    reached = {**position.get("earlier", {}), position.get("counter"): None}
    records = [{"epochs": (None, None, counter), "reached": epoch} for counter, epoch in reached.items()]
    cut = saved.get("cut") and without_counters(saved["cut"])
    return {**without_counters(saved), "cut": cut, "fits": {"records": records, "number": len(records) - 1}}


def _from_speechbrain(saved: Mapping[str, Any], mesh: Mesh) -> dict[str, Any]:
    """What SpeechBrain's Brain wrote, in our format. It has no random state, and its epoch counter restores itself."""
    step = saved["step"]
    updates = saved["optimizer_step"]
    rng = capture_rng()
    loss = saved["avg_train_loss"] if step else 0.0  # No batch may be left to give a mean.
    place = {
        "rng": rng,
        "reseed": True,
        "buffers": {},
        "metrics": {"means": {Stage.TRAIN.value: [loss, 1.0]} if loss else {}, "largest_norm": -math.inf, "rates": {}},
        "feed": {
            "taken": step,
            "epoch_start": {"rng": rng, "sources": {}},
            "sources": {"dataset": {}},
            "fingerprint": None,
            "loader": None,
        },
    }
    return {
        "counters": {"step": step, "global_step": updates, "optimizer_step": updates},
        "position": {"remaining": "train" if step else None},
        "data_ranks": mesh.data_ranks,
        "ranks": [place if step else None] * mesh.ranks,
    }
