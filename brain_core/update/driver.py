"""Driving the update from the loop's own step: a backward pass for each batch, and an update for each window."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger
from brain_core.optim import parameters_of
from brain_core.update.optimizers import NO_OPTIMIZER, has_gradients, refuse_closures
from brain_core.update.precision import refuse_fp16_weights
from brain_core.update.reading import to_host
from brain_core.update.updater import Updater
from brain_core.update.window import Loss, Window, as_number, as_scalar

_LONGEST_WAIT = 256  # Losses. Beyond that no step is taken to be coming, and no save waits for one.


class Driver:
    """Opens and closes windows, and takes their losses to the updater.

    Attributes:
        window: The window in progress, if there is one.
    """

    def __init__(self, updater: Updater) -> None:
        self.updater = updater
        self.scaling = updater.scaling
        self._has_peers = updater.layout.mesh.data_ranks > 1
        self.window: Window | None = None
        # What waits for an update. It outlasts a window that has none.
        self._losses: list[Loss] = []
        self._checked: list[Tensor] = []
        self._noted: tuple[Tensor, Tensor] | None = None  # The latest loss, and its copy.
        self._latest: Any = None  # Under ranks, the last batch that gave a loss.

    # A fit

    def adopt(self, listed: Mapping[str, Optimizer], others: Mapping[str, Optimizer]) -> bool:
        """Take on the optimizers, those that the Brain does not list included. Return whether any is new."""
        new = self.updater.optimizers.adopt({**others, **listed})
        self._admit(listed, new)
        for optimizer in new.values():
            refuse_fp16_weights(parameters_of(optimizer), self.scaling.scaler)
            self.updater.layout.adopt(parameters_of(optimizer))
        return bool(new)

    def stand_by(self) -> None:
        """Called at the end of ``on_fit_start``, which a loop of the user's own may follow."""
        self._remember_buffers()

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Leave nothing pending after the block."""
        try:
            with torch.enable_grad():
                yield
        finally:
            self.drop()

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        """After the block, drop the losses that no update has taken."""
        buffers = self.updater.buffers
        buffers.expect_changes()
        yield
        if not math.isfinite(sum(to_host([loss.value for loss in self._losses]))):
            buffers.restore()
        if self._losses and not self.updater.has_updated:
            logger.warning("fit_batch has called backward for a whole epoch, but never optimizers_step or a step.")
        self._losses, self._checked = [], []

    # A window

    def add(self, batch: Any, weight: float, examples: float, size: int) -> Window:
        """Add a micro-batch to the window in progress, or else to a new one of up to ``size``."""
        if (window := self.window) is None or not window.batches:
            window = self.window = self._open(size, weight)
        window.add(batch, weight, examples)
        return window

    def backward(self, loss: Tensor) -> None:
        """Weight and scale the loss, and run its backward pass. Nothing is read back to the host."""
        window = self.note(loss)
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Look for .detach(), .item(), "
                "torch.no_grad() or torch.tensor(...) on its way, or a model that is wholly frozen."
            )
        window.weighted = True
        loss = self.weighted(loss, window)
        (self.scaling.scale(loss) if self.scaling.scaler.is_enabled() else loss).backward()

    def weighted(self, loss: Tensor, window: Window) -> Tensor:
        """The latest pass's share of the window's loss."""
        if window.share != 1.0:
            loss = loss * window.share
        if window.divisor is None or (weight := window.weights[-1]) == window.divisor:
            return loss
        return loss / (window.divisor / weight) if weight else loss * 0.0

    def note(self, loss: Tensor, *, is_scaled: bool = True) -> Window:
        """Keep the loss for the next update's read."""
        window = self.window or self._lone_window()
        value = as_scalar(loss, "The loss")
        self._noted = (loss.data, value) if type(loss) is Tensor else None
        self._losses.append(Loss(value, window.weights[-1] * window.share, window.turns, is_scaled))
        window.turns += 1
        if self._has_peers and window.batches and window.weights[-1]:
            self._latest = window.batches[-1]
        return window

    def keep(self, returned: object) -> Tensor | float:
        """What ``fit_batch`` has returned, as a copy. If that is its latest loss, the two share one."""
        noted, self._noted = self._noted, None
        if noted and type(returned) is Tensor and returned.numel() == 1 and returned.data_ptr() == noted[0].data_ptr():
            return noted[1]
        return as_number(returned, "What fit_batch returns")

    def check(self, loss: Tensor) -> None:
        """Have the next update skipped if this value is not finite."""
        self._checked.append(as_scalar(loss, "The loss given to check_loss_isfinite"))

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        """Make one update, and return whether it was applied. With ``partial``, those of the others may follow."""
        window, named = self._claim(partial), self.updater.optimizers.named
        others = [] if optimizers == named else [each for each in named.values() if each not in optimizers.values()]
        try:
            applied = self.updater.update(window, optimizers, others if partial and optimizers else ())
        finally:
            if not window.batches:
                self.window = None
            if self.scaling.unsettled and not (partial and window.batches):  # The next may share its backward pass.
                self.scaling.settle()
        if applied and not window.batches:  # The next forward pass comes with no window opened for it.
            self.updater.buffers.save()
        if optimizers and not (applied or partial):
            for optimizer in others:  # A hook may step one of its own.
                optimizer.zero_grad()
        return applied

    def owed(self, window: Window) -> list[str]:
        """The optimizers whose gradients a window without an update has accumulated."""
        if window.size == 1 or not self._may_owe_update():
            return []
        own = [name for name, optimizer in self.updater.optimizers.named.items() if has_gradients(optimizer)]
        return [name for names in gather_from_ranks(own) for name in names]

    def close(self, window: Window) -> None:
        """Finish what the window's updates have left open."""
        self._end(window, keep_losses=not window.updates)

    def pass_over(self) -> bool:
        """Take the weight of the latest batch away if it has had no backward pass and no update. Return whether so."""
        window = self.window
        if window is None or window.turns or window.updates or not self.is_between_updates():
            return False
        window.weights[-1] = 0.0
        return True

    def stand_in(self) -> Any:
        """A batch to run in the place of one that is passed over, if other ranks wait for this one's passes."""
        if self._has_peers and self._latest is None:
            raise RuntimeError(
                "fit_batch has returned None for its first batch, so this rank has none to keep in step with the "
                "others. Have the collator return None instead."
            )
        return self._latest

    def is_between_updates(self) -> bool:
        """Whether the weights are those of whole steps: the window in progress has made all its updates, or none."""
        window = self.window
        if window is None or not (window.applied or window.is_torn):
            return True
        stepped = {name for update in window.updates for name in update.record.optimizers}
        return not window.is_torn and stepped >= self.updater.optimizers.named.keys()

    @property
    def is_accumulating(self) -> bool:
        """Whether windows that have ended have left gradients for a step of the user's, which may yet come."""
        return 0 < len(self._losses) <= _LONGEST_WAIT

    def give_up(self) -> int:
        """End the window in progress. If it has had no update, leave no trace, and return how many batches it had."""
        window, unfinished = self.window, 0
        if window is not None and window.batches and not (window.applied or window.skipped):
            self.updater.buffers.restore()
            self.updater.counters.global_step -= 1
            unfinished = len(window.batches)
        self.drop()
        return unfinished

    def restart(self) -> None:
        """Leave no trace of the passes of the window in progress, which has had no update, but keep it open."""
        window = self.window
        self.drop()
        self.window = window
        self.updater.buffers.restore()
        self.scaling.hold()

    def drop(self) -> None:
        """Forget all that is pending: the window, its losses, and every optimizer's gradients."""
        self.window, self._losses, self._checked = None, [], []
        if self.scaling.unsettled:
            self.scaling.settle()
        self._clear_gradients()

    # Outside a fit

    def open_alone(self) -> None:
        """Begin a window for one call of ``fit_batch`` from a loop of the user's own."""
        self._lone_window()
        self._remember_buffers()

    def _lone_window(self) -> Window:
        """Each update is then a window of its own, with no batches."""
        self.window = Window(1)
        self.window.weights.append(1.0)
        return self.window

    def _remember_buffers(self) -> None:
        if not self.updater.has_updated:
            self.updater.buffers.expect_changes()
        self.updater.buffers.save()

    # Details

    def _admit(self, listed: Mapping[str, Optimizer], new: Mapping[str, Optimizer]) -> None:
        if not listed:
            raise ValueError(NO_OPTIMIZER)
        refuse_closures(new)

    def _open(self, size: int, first_weight: float) -> Window:
        updater = self.updater
        updater.counters.global_step += 1
        if updater.layout.mesh.ranks > 1:
            updater.layout.follow_freezing()
        if not self._losses:  # Else earlier windows are part of this update, and a skip must go back further.
            updater.buffers.save()
        return Window(size, updater.weighting.divisor(size, first_weight))

    def _claim(self, partial: bool) -> Window:
        """Give an update its losses. Those of a later turn wait for the update that follows their turn."""
        window = self.window or self._lone_window()
        losses, self._losses = self._losses, []
        if partial and window.turns:
            self._losses = [loss for loss in losses if loss.turn >= window.turns]
            losses = [loss for loss in losses if loss.turn < window.turns]
        # One backward pass may serve several updates, which then share its losses.
        window.judged = losses or window.judged
        window.checked, self._checked = self._checked, []
        return window

    def _end(self, window: Window, *, keep_losses: bool) -> None:
        self.window = None
        if self.scaling.unsettled:
            self.scaling.settle()
        if window.skipped and self.updater.buffers.has_spared:
            self.updater.buffers.restore()
        if not keep_losses:
            self._losses.clear()

    def _clear_gradients(self) -> None:
        for optimizer in self.updater.optimizers.named.values():
            optimizer.zero_grad()

    def _may_owe_update(self) -> bool:
        """Whether the step is known to leave the stepping to ``optimizers_step``."""
        return self.updater.has_updated or bool(self._losses)
