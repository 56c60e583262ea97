"""A checkpoint's ``brain.ckpt``. docs/checkpoint_format.md describes what it holds."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.context import RunContext
from brain_core.logs import logger
from brain_core.migrations import migrated_brain
from brain_core.protocols import Stateful
from brain_core.resume.fits import Fits
from brain_core.resume.identity import Identity
from brain_core.resume.optimizer_config import OptimizerConfig, described
from brain_core.resume.position import ResumeState, stepped_back
from brain_core.resume.settings import Settings


class BrainFile:
    """The recoverable for all of a run's state but the objects that have files of their own.

    Args:
        parts: Other objects whose state is in this file, by storage key. A rollback rewinds only the ``updater``.

    Attributes:
        saved_at: The moment of the run that was last saved or loaded, unless the state has changed since.
        built: The optimizer and scheduler settings that the last loaded checkpoint's command built, if recorded.
        identity: That checkpoint's description of its experiment, if recorded.
        fit: The number of the fit in which that checkpoint was saved.
        ranked_by: Each key that retention has gone by, with ``min`` or ``max``.
        was_loaded: Whether a checkpoint has been loaded that no fit has yet gone on from.
    """

    def __init__(
        self,
        context: RunContext,
        resume: ResumeState,
        settings: Settings,
        fits: Fits,
        identity: Identity,
        parts: Mapping[str, Stateful | None],
    ) -> None:
        self._context = context
        self._loop = context.loop
        self._resume = resume
        self._settings = settings
        self._fits = fits
        self._own_identity = identity
        self._parts = parts
        self.saved_at: tuple[Any, ...] | None = None
        self.was_loaded = False
        self.built: OptimizerConfig | None = None
        self.identity: Mapping[str, Any] = {}
        self.fit: int | None = None
        self.ranked_by: set[tuple[str, str]] = set()
        self._has_warned = False

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        if self._loop.is_nested and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A hook has saved a checkpoint inside an inner fit. A resume from it goes on with the outer fit, and "
                "lacks whatever that hook had still to train. Save in the outer fit's stages alone."
            )
        self.saved_at = self._loop.moment
        position = self._resume.state_dict()
        if unfinished := self._unfinished_batches():
            position = stepped_back(position, unfinished)
            self.saved_at = None
        built = self._settings.built
        return {
            **position,
            **{name: part and part.state_dict() for name, part in self._parts.items()},
            "built": built,
            "replacement": described(self._context.optimizers.named, built, self._context.modules),
            "fits": self._fits.state_dict(),
            "identity": self._own_identity.state_dict() or self.identity,  # A Brain that only tests has no data.
            "ranked_by": sorted(self.ranked_by),
        }

    def _unfinished_batches(self) -> int:
        """How many batches await an update, if a hook saves inside a window. No checkpoint holds their gradients."""
        window = self._context.driver.window
        is_own = self._loop.is_in_turn and self._context.optimizers.named
        return len(window.batches) if window and is_own and not (window.updates or window.applied) else 0

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        saved = migrated_brain(saved, self._context.mesh)
        self.identity = saved.get("identity") or {}
        self.fit = (saved["fits"] or {}).get("number")
        self.built = saved.get("built")
        # Inside a fit, a hook has gone back to earlier weights. The run itself goes on.
        for name in ["updater"] if self._loop.is_fitting else self._parts:
            if saved.get(name) is not None and (part := self._parts[name]) is not None:
                part.load_state_dict(saved[name])
        if self._loop.is_fitting:
            self._loop.counters.optimizer_step = saved["counters"]["optimizer_step"]
            self._resume.load_learnt_attributes(saved)
            self.saved_at = None
        else:
            self._resume.load_state_dict(saved)
            self.saved_at = self._loop.moment
            self.was_loaded = True
