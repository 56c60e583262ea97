"""A checkpoint's ``brain.ckpt``. docs/checkpoints.md describes what it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.logs import logger
from brain_core.state.bookmark import stepped_back
from brain_core.state.built import Built
from brain_core.state.migrations import migrated
from brain_core.state.replacement import described
from brain_core.state.run import RunState
from brain_core.update.driver import Driver

_PARTS = ("updater", "skips", "recovery", "salvage", "health", "switches")
_RECORDS = ("built", "replacement", "fits", "identity", "ranked_by")


class BrainFile:
    """The recoverable for all of a run's state but the objects that have files of their own.

    Attributes:
        saved_at: The moment of the run that was last saved or loaded, unless the state has changed since.
        built: What the command of the last checkpoint that was loaded had built, if it says.
        identity: What it says of its experiment, likewise.
        fit: The number of the fit that it was saved in.
        ranked_by: Each key that retention has gone by, with ``min`` or ``max``.
        was_loaded: Whether a checkpoint has been loaded that no fit has yet gone on from.
    """

    def __init__(self, state: RunState, driver: Driver) -> None:
        self._state, self._driver = state, driver
        self.saved_at: tuple[Any, ...] | None = None
        self.was_loaded = False
        self.built: Built | None = None
        self.identity: Mapping[str, Any] = {}
        self.fit: int | None = None
        self.ranked_by: set[tuple[str, str]] = set()
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        state = self._state
        if state.bookmark.progress.is_nested and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A hook has saved a checkpoint inside an inner fit. A resume from it goes on with the outer fit, and "
                "lacks whatever that hook had still to train. Save in the outer fit's stages alone."
            )
        self.saved_at, built = state.bookmark.progress.moment, state.settings.built
        captured = state.capture(["bookmark", *_PARTS])
        if unfinished := self._unfinished_batches():
            captured["bookmark"] = stepped_back(captured["bookmark"], unfinished)
            self.saved_at = None
        replacement = described(state.optimizers.named, built, state.layout.modules)
        identity = state.identity.state_dict() or self.identity  # A Brain that only tests has no data to describe.
        records = built, replacement, state.fits.state_dict(), identity, sorted(self.ranked_by)
        return {**captured.pop("bookmark"), **captured, **dict(zip(_RECORDS, records, strict=True))}

    def _unfinished_batches(self) -> int:
        """Those whose gradients wait for an update, if a hook saves inside a window. No checkpoint holds gradients."""
        window, state = self._driver.window, self._state
        is_own = state.bookmark.is_in_turn and state.optimizers.named
        return len(window.batches) if window and is_own and not (window.updates or window.applied) else 0

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        state = self._state
        saved = migrated(saved, state.layout.mesh)
        self.identity = saved.get("identity") or {}
        self.fit = (saved["fits"] or {}).get("number")
        self.built = saved.get("built")
        captured = {name: saved[name] for name in _PARTS if saved.get(name) is not None}
        if state.bookmark.feed is None:
            place = {key: saved[key] for key in saved if key not in (*_PARTS, *_RECORDS)}
            state.restore({**captured, "bookmark": place})
            self.saved_at, self.was_loaded = state.bookmark.progress.moment, True
        else:  # A hook has gone back to earlier weights. The run itself goes on.
            learnt = {name: captured[name] for name in captured.keys() & state.learnt()}
            state.restore({**learnt, "counters": {"optimizer_step": saved["counters"]["optimizer_step"]}})
            self.saved_at = None
