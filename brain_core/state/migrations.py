"""Reading a ``brain.ckpt`` that an earlier release or SpeechBrain wrote."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from brain_core.distributed.mesh import Mesh
from brain_core.rng import capture_rng
from brain_core.stage import Stage


def migrated(saved: Mapping[str, Any], mesh: Mesh) -> Mapping[str, Any]:
    """The state in the present form."""
    saved = saved if "ranks" in saved else _from_speechbrain(saved, mesh)
    return saved if "fits" in saved else _with_fits(saved)


def _with_fits(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Fits were told apart only if each had a registered epoch counter, and the position listed those."""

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
    step, updates, rng = saved["step"], saved["optimizer_step"], capture_rng()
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
