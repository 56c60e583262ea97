"""Driving the update from a user's own ``fit_batch`` or ``optimizers_step``, whose steps are judged like ours."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.interception import intercepting, is_users, mentions
from brain_core.logs import logger
from brain_core.protocols import Task
from brain_core.records import Action
from brain_core.torch_private import has_unscaled, overflows_found
from brain_core.update.calls import Calls
from brain_core.update.driver import Driver
from brain_core.update.gradients import spoil_gradients
from brain_core.update.optimizers import NO_OPTIMIZER, has_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.stepless import Stepless
from brain_core.update.updater import Updater
from brain_core.update.window import Loss, Window


def is_hand_written(task: Task) -> bool:
    """Whether the task needs a :class:`HandDriver`."""
    return is_users(task, "fit_batch") or is_users(task, "optimizers_step")


class HandDriver(Driver):
    """Lets the user's code say when to update. Its own steps are measured and judged, but not clipped or weighted."""

    def __init__(self, updater: Updater) -> None:
        super().__init__(updater)
        self._calls, self._stepless = Calls(self), Stepless(updater)
        # What that code has been seen to call: Brain.backward, optimizers_step, an optimizer's step.
        self._weights = self._asks = self._steps_itself = False
        # These two may matter in the very first window of a run or a resume.
        self._may_ask = mentions(updater.task, "optimizers_step")
        self._backpropagates = mentions(updater.task, "backward")
        self._has_warned = False
        self._turns: list[Mapping[str, Optimizer]] = []  # The optimizers of each of this window's updates.
        self._steps_before = self._streak_before = self._losses_before = 0

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        with (
            super().fitting(),
            self._calls.following(),
            intercepting(self.updater.task, "on_fit_batch_end", self._tell_of_skip),
        ):
            try:
                yield
            except AttributeError as error:
                if error.obj is None and error.name in ("step", "zero_grad") and not self.updater.optimizers.named:
                    raise ValueError(NO_OPTIMIZER) from error
                raise

    # What the user's code asks of the Brain

    def backward(self, loss: Tensor) -> None:
        self._weights = True
        self._calls.backward(super().backward, loss)

    def weighted(self, loss: Tensor, window: Window) -> Tensor:
        if self._steps_itself and not self._asks:  # No update of ours will correct any weights.
            return loss / window.size
        return super().weighted(loss, window)

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        self._asks |= bool(optimizers)
        self._turns.append(optimizers)
        applied = self._calls.unheard(super().step, optimizers, partial=partial)
        if applied:
            self._keep_buffers(optimizers, partial=partial)
        return applied

    # What it asks of torch

    def scale(self, scaling: LossScaling, outputs: Any) -> Any:
        return scaling.scale(outputs)

    def take_step(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> bool:
        updater, optimizers, scaling = self.updater, {name: optimizer}, self._scaling()
        others = [each for each in updater.optimizers.named.values() if each is not optimizer]
        window, parameters = self._claim(partial=bool(others)), updater.optimizers.gather(optimizers)
        self._steps_itself, window.is_absent = True, False
        self._turns.append(optimizers)
        is_unscaled = scaling is None or has_unscaled(scaling.scaler, optimizer)
        if scaling is not None and is_unscaled:  # The scaler would refuse this step, however it was clipped since.
            for found in overflows_found(scaling.scaler, optimizer):
                spoil_gradients(parameters[name], found.bool())

        reading = updater.read(window, optimizers, parameters, scaling)
        factors = {} if is_unscaled else {name: 1 / (reading.scale or math.nan)}
        update = updater.judge(window, reading, parameters, factors, scaling)
        if update.verdict.action is not Action.APPLY:
            updater.discard(window, update, others)
            return False
        updater.callbacks.on_update(update._replace(by_user=True, factor=factors.get(name, 1.0)))
        updater.apply(window, optimizers, step)
        window.applied = True  # It is counted at the close, since the user's code may count it too.
        self._keep_buffers(optimizers, partial=bool(others))
        return True

    def take_closure(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> None:
        self._warn(f"The optimizer {name!r} is stepped with a closure")
        window = self.window or self._lone_window()
        self._steps_itself = self._calls.has_backward = True
        self.updater.apply(window, {name: optimizer}, step)
        window.applied, window.guarded = True, False

    def update_scale(self, scaling: LossScaling, update: Callable[[], object]) -> None:
        if self.window is not None and not self.window.updates:  # The user's code has chosen not to step.
            self.window.has_backward |= self._calls.has_backward
            self._judge_losses(self.window)
        if scaling.unsettled:
            scaling.settle()
        else:
            update()

    def end_batch(self, returned: object) -> None:
        calls, window = self._calls, self.window
        if window is None:
            return
        if calls.has_backward:
            self._backpropagates = window.has_backward = True
        elif calls.objectives and not window.updates and returned is not None:
            self.check(loss := calls.objective())
            if self._has_peers and (self._backpropagates or not loss.isfinite()):
                self._join_backward(loss)

    # A window

    def close(self, window: Window) -> None:
        stepless = self._stepless
        if self._turns:
            stepless.usual, stepless.owes_skip = self._turns, False
        elif not (window.has_backward and self._expects_updates()):
            if not (self.updater.optimizers.named or stepless.usual):
                window.applied, window.guarded = True, False
                if window.has_backward:
                    self._warn("The Brain has no opt_class, and fit_batch has stepped no optimizer")
            self._judge_losses(window)
        # The losses of gradients that are being accumulated wait for their step.
        waits = bool(self._losses) and window.guarded and not window.skipped
        is_expected = self._expects_updates() and not self._turns
        self._end(window, keep_losses=waits and (is_expected or self._has_gradients()))
        for scaling in self._calls.scalings.values():
            if scaling.unsettled:
                scaling.settle()
        if window.skipped and window.guarded and self._steps_itself and not stepless.owes_skip:
            self._clear_gradients()  # A generator's backward pass leaves its NaN in the discriminator too.
        self._count(window)

    def is_between_updates(self) -> bool:
        return (self.window is None or self.window.guarded) and super().is_between_updates()

    def drop(self) -> None:
        self._turns, self._losses_before, self._stepless.owes_skip = [], 0, False
        self._calls.release_scalers()
        super().drop()

    # Details

    def _admit(self, listed: Mapping[str, Optimizer], new: Mapping[str, Optimizer]) -> None:
        self._calls.add(new.values())

    def _open(self, size: int, first_weight: float) -> Window:
        updater = self.updater
        self._steps_before, self._streak_before = updater.counters.optimizer_step, updater.guards.finite.streak
        self._turns, self._losses_before = [], len(self._losses)
        window = super()._open(size, first_weight)
        window.owes_skip = self._stepless.owes_skip
        return window

    def _expects_updates(self) -> bool:
        return not self._steps_itself and (self._asks or self._weights)

    def _may_owe_update(self) -> bool:
        return self._expects_updates() or (self._may_ask and not self._steps_itself and bool(self._losses))

    def _scaling(self) -> LossScaling | None:
        scaling = self._calls.scaling
        return scaling if scaling is not None and scaling.scaler.is_enabled() else None

    def _keep_buffers(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> None:
        """The next forward pass may come before the next window opens."""
        if self.window is not None and partial:
            self.updater.buffers.keep(optimizers.values())
        elif self.window is not None:
            self.updater.buffers.save()

    def _has_gradients(self) -> bool:
        return any(map(has_gradients, self.updater.optimizers.named.values()))

    def _join_backward(self, loss: Tensor) -> None:
        """The other ranks may be waiting inside the backward pass that this one has left out."""
        had_gradients = self._has_gradients()
        loss.backward(torch.zeros_like(loss))
        if not had_gradients:
            self._clear_gradients()

    def _judge_losses(self, window: Window) -> None:
        if window.is_absent:
            return
        window.judged, window.checked, self._checked = self._losses[self._losses_before :], self._checked, []
        if not (window.judged or self._expects_updates()):
            device, pairs = self.updater.layout.mesh.device, zip(window.returned, window.weights, strict=False)
            window.judged = [Loss(torch.as_tensor(value, device=device), weight, 0) for value, weight in pairs]
        finite = self.updater.guards.finite
        if finite.streak > self._streak_before:  # The user's code has counted the batch that is about to be judged.
            finite.streak = self._streak_before
        self._stepless.judge(window, self._scaling())

    def _count(self, window: Window) -> None:
        """Count the window as applied, unless the user's code has. What that has counted for a skip is undone."""
        counters = self.updater.counters
        if counters.optimizer_step == self._steps_before:
            counters.optimizer_step += window.applied
        elif window.skipped and not window.applied:
            counters.optimizer_step = self._steps_before
        else:
            window.applied = True

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"{cause}, so its updates are unguarded: a NaN gradient will reach the weights.")

    def _tell_of_skip(self, on_fit_batch_end: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A ``fit_batch`` written for SpeechBrain tells that hook of every update, even a skipped one."""
        if self.window is not None and self.window.skipped and not self.window.applied:
            if "should_step" in kwargs:
                kwargs["should_step"] = False
            elif len(args) == 4:
                args = (*args[:3], False)
        return on_fit_batch_end(*args, **kwargs)
