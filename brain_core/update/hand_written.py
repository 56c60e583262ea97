"""Driving the update from a user's own ``fit_batch`` or ``optimizers_step``, whose steps are judged like ours."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.interception import intercepting, is_users, methods_naming
from brain_core.logs import logger
from brain_core.protocols import Run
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


def is_hand_written(brain: Run) -> bool:
    """Whether the Brain needs a :class:`HandDriver`."""
    return is_users(brain, "fit_batch") or is_users(brain, "optimizers_step")


class HandDriver(Driver):
    """Lets the user's code say when to update. Its own steps are measured and judged, but not clipped or weighted.

    The logged norm is therefore the one after the user's clipping.
    """

    def __init__(self, updater: Updater) -> None:
        super().__init__(updater)
        self._calls = Calls(self)
        self._stepless = Stepless(updater)
        # What the user's code has been seen to call: Brain.backward, optimizers_step, an optimizer's step.
        self._calls_backward = self._calls_optimizers_step = self._steps_itself = False
        # Guessed from the user's code, since these two may matter in the very first window of a run or a resume.
        self._mentions_optimizers_step = bool(methods_naming(updater.brain(), ["optimizers_step"]))
        self._backpropagates = bool(methods_naming(updater.brain(), ["backward"]))
        self._optimizers = updater.optimizers.named
        self._has_warned = False
        self._turns: list[Mapping[str, Optimizer]] = []  # The optimizers of each of this window's updates.
        self._steps_before = self._streak_before = self._losses_before = 0

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        with (
            super().fitting(),
            self._calls.following(),
            intercepting(self.updater.brain(), "on_fit_batch_end", self._tell_of_skip),
        ):
            try:
                yield
            except AttributeError as error:
                if error.obj is None and error.name in ("step", "zero_grad") and not self._optimizers:
                    raise ValueError(NO_OPTIMIZER) from error
                raise

    # What the user's code asks of the Brain

    def backward(self, loss: Tensor) -> None:
        if self.window is not None and self.window.dry_run is not None:
            super().backward(loss)
            return
        self._calls_backward = True
        self._calls.backward(super().backward, loss)

    def weighted(self, loss: Tensor, window: Window) -> Tensor:
        if self._steps_itself and not self._calls_optimizers_step:  # No update of ours will correct any weights.
            return loss / window.size
        return super().weighted(loss, window)

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        if self.window is not None and self.window.dry_run is not None:
            return super().step(optimizers, partial=partial)
        self._calls_optimizers_step |= bool(optimizers)
        self._turns.append(optimizers)
        applied = self._calls.unheard(super().step, optimizers, partial=partial)
        if applied:
            self._commit(optimizers, partial=partial)
        return applied

    # What the user's code asks of torch

    def scale(self, scaling: LossScaling, outputs: Any) -> Any:
        return scaling.scale(outputs)

    def judge_step(self, name: str, optimizer: Optimizer) -> bool:
        updater = self.updater
        optimizers = {name: optimizer}
        scaling = self._scaling()
        others = [each for each in updater.optimizers.named.values() if each is not optimizer]
        window = self.claim_losses(partial=bool(others))
        parameters = updater.optimizers.gather(optimizers)
        self._steps_itself = True
        window.manual.is_absent = False
        self._turns.append(optimizers)
        is_unscaled = scaling is None or has_unscaled(scaling.scaler, optimizer)
        if scaling is not None and is_unscaled:  # The scaler would refuse this step, however it was clipped since.
            for found in overflows_found(scaling.scaler, optimizer):
                spoil_gradients(parameters[name], found.bool())

        stats = updater.read(window, optimizers, parameters, scaling)
        factors = {} if is_unscaled else {name: 1 / (stats.scale or math.nan)}
        update = updater.judge(window, stats, parameters, factors, scaling)
        if update.verdict.action is not Action.APPLY:
            updater.discard(window, update, others)
            return False
        updater.callbacks.on_update(update._replace(by_user=True, factor=factors.get(name, 1.0)))
        return True

    def apply_step(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> None:
        window = self.window or self._lone_window()
        self.updater.apply(window, {name: optimizer}, step)
        window.applied = True  # It is counted at the close, since the user's code may count it too.
        self._commit({name: optimizer}, partial=any(each is not optimizer for each in self._optimizers.values()))

    def update_scale(self, scaling: LossScaling, update: Callable[[], object]) -> None:
        if self.window is not None and not self.window.updates:  # The user's code has chosen not to step.
            self.window.manual.has_backward |= self._calls.has_backward
            self._judge_losses(self.window)
        if scaling.unsettled:
            scaling.settle()
        else:
            update()

    def end_batch(self, returned: object) -> None:
        calls = self._calls
        window = self.window
        if window is None:
            return
        if calls.has_backward:
            self._backpropagates = window.manual.has_backward = True
        elif calls.objectives and not window.updates and returned is not None:
            self.check(loss := calls.objective())
            if self._has_peers and (self._backpropagates or not loss.isfinite()):
                self._join_backward(loss)

    # A window

    def close(self, window: Window) -> None:
        stepless = self._stepless
        if self._turns:
            stepless.usual = self._turns
            stepless.owes_skip = False
        elif not (window.manual.has_backward and self._expects_updates()):
            if not (self._optimizers or stepless.usual):
                window.applied = True
                window.manual.guarded = False
                if window.manual.has_backward:
                    self._warn("The Brain has no opt_class, and fit_batch has stepped no optimizer")
            self._judge_losses(window)
        # The losses of gradients that are being accumulated wait for their step.
        waits = bool(self._losses) and window.manual.guarded and not window.skipped
        is_expected = self._expects_updates() and not self._turns
        self._end(window, keep_losses=waits and (is_expected or self._has_gradients()))
        for scaling in self._calls.scalings.values():
            if scaling.unsettled:
                scaling.settle()
        if window.skipped and window.manual.guarded and self._steps_itself and not stepless.owes_skip:
            self._clear_gradients()  # A generator's backward pass leaves its NaN in the discriminator too.
        self._count(window)

    def is_between_updates(self) -> bool:
        return (self.window is None or self.window.manual.guarded) and super().is_between_updates()

    def drop(self) -> None:
        self._turns = []
        self._losses_before = 0
        self._stepless.owes_skip = False
        self._calls.release_scalers()
        super().drop()

    # Details

    def _admit(self, listed: Mapping[str, Optimizer], new: Mapping[str, Optimizer]) -> None:
        self._calls.add(new.values())

    def _open(self, size: int, first_weight: float) -> Window:
        updater = self.updater
        self._steps_before = updater.counters.optimizer_step
        self._streak_before = updater.guards.finite.streak
        self._turns = []
        self._losses_before = len(self._losses)
        window = super()._open(size, first_weight)
        window.manual.owes_skip = self._stepless.owes_skip
        return window

    def _expects_updates(self) -> bool:
        return not self._steps_itself and (self._calls_optimizers_step or self._calls_backward)

    def _may_owe_update(self) -> bool:
        return self._expects_updates() or (
            self._mentions_optimizers_step and not self._steps_itself and bool(self._losses)
        )

    def _scaling(self) -> LossScaling | None:
        scaling = self._calls.scaling
        return scaling if scaling is not None and scaling.scaler.is_enabled() else None

    def _commit(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> None:
        """The next forward pass may come before the next window opens."""
        if self.window is not None and partial:
            self.updater.transaction.commit(optimizers.values())
        elif self.window is not None:
            self.updater.transaction.renew()

    def _has_gradients(self) -> bool:
        return any(map(has_gradients, self._optimizers.values()))

    def _join_backward(self, loss: Tensor) -> None:
        """The other ranks may be waiting inside the backward pass that this one has left out."""
        had_gradients = self._has_gradients()
        loss.backward(torch.zeros_like(loss))
        if not had_gradients:
            self._clear_gradients()

    def _judge_losses(self, window: Window) -> None:
        if window.manual.is_absent:
            return
        window.judged = self._losses[self._losses_before :]
        window.checked = self._checked
        self._checked = []
        if not (window.judged or self._expects_updates()):
            device = self.updater.layout.mesh.device
            pairs = zip(window.returned, window.weights, strict=False)
            window.judged = [Loss(torch.as_tensor(value, device=device), weight, 0) for value, weight in pairs]
        finite = self.updater.guards.finite
        if finite.streak > self._streak_before:  # The user's code has counted the batch that is about to be judged.
            finite.streak = self._streak_before
        self._stepless.judge(window, self._scaling())

    def _count(self, window: Window) -> None:
        """Count an applied window in ``optimizer_step``, unless the user's code has. Undo its count of a skip."""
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
        """Pass ``should_step=False`` after a skip, which a ``fit_batch`` for SpeechBrain reports as an update."""
        if self.window is not None and self.window.skipped and not self.window.applied:
            if "should_step" in kwargs:
                kwargs["should_step"] = False
            elif len(args) == 4:
                args = (*args[:3], False)
        return on_fit_batch_end(*args, **kwargs)
