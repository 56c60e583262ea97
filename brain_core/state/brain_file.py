"""A checkpoint's ``brain.ckpt``. docs/checkpoints.md describes what it holds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from brain_core.distributed.mesh import Mesh
from brain_core.logs import logger
from brain_core.rng import capture_rng
from brain_core.stage import Stage
from brain_core.state.built import Built
from brain_core.state.replacement import described
from brain_core.state.run import RunState
from brain_core.update.driver import Driver

_PARTS = ("updater", "skips", "recovery", "salvage", "health", "switches")


class BrainFile:
    """The recoverable for all of a run's state but the objects that have files of their own.

    Attributes:
        saved_at: The moment of the run that was last saved or loaded, unless the state has changed since.
        built: What the command of the last checkpoint that was loaded had built, if it says.
        was_loaded: Whether a checkpoint has been loaded that no fit has yet gone on from.
    """

    def __init__(self, state: RunState, driver: Driver) -> None:
        self._state, self._driver = state, driver
        self.saved_at: tuple[Any, ...] | None = None
        self.was_loaded = False
        self.built: Built | None = None
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        window = self._driver.window
        if window is not None and not window.updates:
            logger.warning(
                "A checkpoint inside an accumulation window lacks that window's gradients, so a resume from it "
                "is not exact. Save when should_step is true, or use ckpt_interval_steps."
            )
        state = self._state
        if state.bookmark.progress.is_nested and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A hook has saved a checkpoint inside an inner fit. A resume from it goes on with the outer fit, and "
                "lacks whatever that hook had still to train. Save in the outer fit's stages alone."
            )
        self.saved_at, built = state.bookmark.progress.moment, state.settings.built
        captured = state.capture(["bookmark", *_PARTS])
        replacement = described(state.optimizers.named, built, state.layout.modules)
        return {**captured.pop("bookmark"), **captured, "built": built, "replacement": replacement}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = self._state
        if "ranks" not in saved:
            saved = _from_speechbrain(saved, state.layout.mesh)
        self.built = saved.get("built")
        captured = {name: saved[name] for name in _PARTS if saved.get(name) is not None}
        if state.bookmark.feed is None:
            place = {key: saved[key] for key in saved if key not in (*_PARTS, "built", "replacement")}
            state.restore({**captured, "bookmark": place})
            self.saved_at, self.was_loaded = state.bookmark.progress.moment, True
        else:  # A hook has gone back to earlier weights. The run itself goes on.
            learnt = {name: captured[name] for name in captured.keys() & state.learnt()}
            state.restore({**learnt, "counters": {"optimizer_step": saved["counters"]["optimizer_step"]}})
            self.saved_at = None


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
