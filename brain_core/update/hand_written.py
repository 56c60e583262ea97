"""Driving the update from a user's own ``fit_batch`` or ``optimizers_step``, which may go past it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from brain_core.interception import intercepting, is_users
from brain_core.logs import logger
from brain_core.protocols import Task
from brain_core.update.driver import Driver
from brain_core.update.updater import Updater
from brain_core.update.window import Window


def is_hand_written(task: Task) -> bool:
    """Whether the task needs a :class:`HandDriver`."""
    return is_users(task, "fit_batch") or is_users(task, "optimizers_step")


class HandDriver(Driver):
    """Also follows what the user's code does by itself: scaling a loss, stepping an optimizer, calling a hook."""

    def __init__(self, updater: Updater) -> None:
        super().__init__(updater)
        self._stepped_by_user = False  # In this window.
        self._is_unguarded = False  # In any window so far.
        self._steps_before = 0

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        self._stepped_by_user = False
        with (
            super().fitting(),
            self.scaling.watching(self.note),
            intercepting(self.updater.task, "on_fit_batch_end", self._tell_of_skip),
        ):
            yield

    def weighted(self, loss: Tensor, window: Window) -> Tensor:
        if self._is_unguarded and not self.updater.has_updated:  # No update of ours will correct any weights.
            return loss / window.size
        return super().weighted(loss, window)

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        applied = super().step(optimizers, partial=partial)
        # The next forward pass may come before the next window opens.
        if applied and partial and self.window is not None:
            self.updater.buffers.keep(optimizers.values())
        elif applied and self.window is not None:
            self.updater.buffers.save()
        return applied

    def close(self, window: Window) -> None:
        updater = self.updater
        if self._stepped_by_user or not (updater.optimizers.named or updater.has_updated):
            if not self._is_unguarded:
                logger.warning(
                    "fit_batch steps an optimizer by itself, so its updates are unguarded: a NaN gradient will "
                    "reach the weights. Call self.backward(loss) and self.optimizers_step() instead."
                )
            self._stepped_by_user, self._is_unguarded = False, True
            window.applied |= updater.counters.optimizer_step != self._steps_before  # It may count by itself too.
            updater.count_applied(window)
        super().close(window)

    def is_between_updates(self) -> bool:
        return (self.window is None or not self._stepped_by_user) and super().is_between_updates()

    def _admit(self, listed: Mapping[str, Optimizer], new: Mapping[str, Optimizer]) -> None:
        for name in new:
            self.updater.optimizers.watch(name, self._note_users_step)

    def _open(self, size: int, first_weight: float) -> Window:
        self._steps_before = self.updater.counters.optimizer_step
        return super()._open(size, first_weight)

    def _expects_updates(self) -> bool:
        return not (self._is_unguarded or self._stepped_by_user) and super()._expects_updates()

    def _note_users_step(self) -> None:
        self._stepped_by_user = True

    def _tell_of_skip(self, on_fit_batch_end: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A ``fit_batch`` written for SpeechBrain tells that hook of every update, even a skipped one."""
        if self.window is not None and self.window.skipped and not self.window.applied:
            if "should_step" in kwargs:
                kwargs["should_step"] = False
            elif len(args) == 4:
                args = (*args[:3], False)
        return on_fit_batch_end(*args, **kwargs)
