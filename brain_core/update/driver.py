"""Driving the update from the loop's own step: a backward pass for each batch, and an update for each window."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.host import to_host
from brain_core.logs import logger
from brain_core.optim import parameters_of
from brain_core.update.gradients import clear_gradients
from brain_core.update.optimizers import NO_OPTIMIZER, has_gradients, refuse_closures
from brain_core.update.precision import LossScaling, refuse_fp16_weights
from brain_core.update.updater import Updater
from brain_core.update.window import Loss, Window, as_number, as_scalar

_LONGEST_WAIT = 256  # After this many backward passes without a step, stop deferring checkpoints.


class Driver:
    """Opens and closes windows, and takes their losses to the updater.

    Attributes:
        window: The window in progress, if there is one.
    """

    def __init__(self, updater: Updater) -> None:
        self.updater = updater
        self.scaling = updater.scaling
        self._transaction = updater.transaction
        self._has_peers = updater.layout.mesh.data_ranks > 1
        self.window: Window | None = None
        # The values that the next update will read. They stay pending over a window without an update.
        self._losses: list[Loss] = []
        self._checked: list[Tensor] = []
        self._noted: tuple[Tensor, Tensor] | None = None  # The latest loss, and its copy.
        self._latest: Any = None  # Under ranks, the last batch that gave a loss.

    @property
    def scaler(self) -> GradScaler:
        """The GradScaler of the window in progress."""
        dry_run = self.window and self.window.dry_run
        return (dry_run or self).scaling.scaler

    @property
    def checked(self) -> list[Tensor]:
        """The values given to :meth:`check` that no update has read yet."""
        return self._checked

    # A fit

    def adopt(self, listed: Mapping[str, Optimizer], others: Mapping[str, Optimizer]) -> bool:
        """Register the optimizers, whether the Brain lists them or not. Return whether any is new."""
        new = self.updater.optimizers.adopt({**others, **listed})
        self._admit(listed, new)
        for optimizer in new.values():
            refuse_fp16_weights(parameters_of(optimizer), self.scaling.scaler)
            self.updater.layout.adopt(parameters_of(optimizer))
        return bool(new)

    def stand_by(self) -> None:
        """Called at the end of ``on_fit_start``, which a loop of the user's own may follow."""
        self._begin_transaction()

    @contextlib.contextmanager
    def fitting(self) -> Iterator[None]:
        """Leave nothing pending after the block."""
        self._transaction.guards_progress = True
        try:
            with torch.enable_grad():
                yield
        finally:
            self.drop()
            self._latest = None
            self._transaction.guards_progress = False
            self._transaction.release()

    @contextlib.contextmanager
    def epoch(self) -> Iterator[None]:
        """After the block, drop the losses that no update has taken."""
        self._transaction.expect_changes()
        yield
        if not math.isfinite(sum(to_host([loss.value for loss in self._losses]))):
            self._transaction.undo_modules()
        if self._losses and not self.updater.has_updated:
            logger.warning("fit_batch has called backward for a whole epoch, but never optimizers_step or a step.")
        self._losses = []
        self._checked = []

    # A window

    def add(self, batch: Any, weight: float, examples: float, size: int) -> Window:
        """Add a micro-batch to the window in progress, or else to a new one of up to ``size``."""
        if (window := self.window) is None or not window.batches:
            window = self.window = self._open(size, weight)
        window.add(batch, weight, examples)
        return window

    def backward(self, loss: Tensor) -> None:
        """Weight and scale the loss, and run its backward pass. Nothing is read back to the host."""
        if self.window is not None and self.window.dry_run is not None:
            self.window.dry_run.backward(loss)
        else:
            self.run_backward(loss, self.scaling)

    def run_backward(self, loss: Tensor, scaling: LossScaling) -> None:
        """The work of :meth:`backward`, with this scaler."""
        window = self.note(loss)
        if not loss.requires_grad:
            raise ValueError(
                "The loss does not depend on any trainable parameter. Look for .detach(), .item(), "
                "torch.no_grad() or torch.tensor(...) on its way, or a model that is wholly frozen."
            )
        window.weighted = True
        loss = self.weighted(loss, window)
        (scaling.scale(loss) if scaling.scaler.is_enabled() else loss).backward()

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
        if self.updater.callbacks.hears_losses and not torch.compiler.is_compiling():
            self.updater.callbacks.on_loss(loss)
        self._noted = (loss.data, value) if type(loss) is Tensor else None
        self._losses.append(Loss(value, window.weights[-1] * window.share, window.turns, is_scaled))
        window.turns += 1
        if self._has_peers and window.batches and window.weights[-1] and window.dry_run is None:
            self._latest = window.batches[-1]
        return window

    def keep(self, returned: object) -> Tensor | float:
        """What ``fit_batch`` has returned, as a copy. If that is its latest loss, the two share one."""
        noted = self._noted
        self._noted = None
        if noted and type(returned) is Tensor and returned.numel() == 1 and returned.data_ptr() == noted[0].data_ptr():
            return noted[1]
        return as_number(returned, "What fit_batch returns")

    def check(self, loss: Tensor) -> None:
        """Have the next update skipped if this value is not finite."""
        self._checked.append(as_scalar(loss, "The loss given to check_loss_isfinite"))

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        """Make one update, and return whether it was applied. With ``partial``, other optimizers may step later.

        It also works after a raw ``scaler.scale(loss).backward()`` or, outside fp16, ``loss.backward()``. Weighting the
        batches is then up to the caller.
        """
        if self.window is not None and self.window.dry_run is not None:
            return self.window.dry_run.step(optimizers, partial=partial)
        window = self.claim_losses(partial)
        named = self.updater.optimizers.named
        others = [] if optimizers == named else [each for each in named.values() if each not in optimizers.values()]
        try:
            applied = self.updater.update(window, optimizers, others if partial and optimizers else ())
        finally:
            if not window.batches:
                self.window = None
            if self.scaling.unsettled and not (partial and window.batches):  # The next update may use this scale.
                self.scaling.settle()
        if applied and not window.batches:  # The next forward pass comes with no window opened for it.
            self._transaction.begin()
        if optimizers and not (applied or partial):
            for optimizer in others:  # A hook may step one of its own.
                optimizer.zero_grad()
        return applied

    def claim_losses(self, partial: bool) -> Window:
        """Give an update its losses. With several optimizers, losses from later backward calls stay pending."""
        window = self.window or self._lone_window()
        losses = self._losses
        self._losses = []
        if partial and window.turns:
            self._losses = [loss for loss in losses if loss.turn >= window.turns]
            losses = [loss for loss in losses if loss.turn < window.turns]
        # One backward pass may serve several updates, which then share its losses.
        window.judged = losses or window.judged
        window.checked = self._checked
        self._checked = []
        return window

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
        """Zero the latest batch's weight if it has had no backward pass and no update. Return whether it was zeroed."""
        window = self.window
        if window is None or window.turns or window.updates or not self.is_between_updates():
            return False
        window.weights[-1] = 0.0
        return True

    def stand_in(self) -> Any:
        """A batch to run instead of one that is passed over, if other ranks wait for this rank's passes."""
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
        """Whether finished windows have left gradients that the user's code may still step on."""
        return 0 < len(self._losses) <= _LONGEST_WAIT

    def give_up(self) -> int:
        """End the window in progress. If it has had no update, leave no trace, and return how many batches it had."""
        window = self.window
        unfinished = 0
        if window is not None and window.batches and not (window.applied or window.skipped):
            self._transaction.undo()
            self.updater.counters.global_step -= 1
            unfinished = len(window.batches)
        self.drop()
        return unfinished

    def restart(self) -> None:
        """Leave no trace of the passes of the window in progress, which has had no update, but keep it open."""
        window = self.window
        self.drop()
        self.window = window
        clear_gradients([self._transaction.stepped_parameters()])  # A hook may step an optimizer of its own.
        self._transaction.undo(distrust=self.updater.layout.mesh.ranks > 1)
        self.scaling.hold()

    @contextlib.contextmanager
    def running_dry(self, window: Window) -> Iterator[None]:
        """Send the block's passes to ``window``, which has a dry run. No loss may be pending."""
        outer = self.window
        self.window = window
        try:
            yield
        finally:
            self.window = outer
            self._losses = []
            self._checked = []
            self._noted = None

    def abort(self) -> None:
        """End the window that an alarm has cut short. Its refused update leaves no trace, as after any skip."""
        if self.window is not None and self.window.skipped:
            self._end(self.window, keep_losses=False)
        self.drop()

    def drop(self) -> None:
        """Forget all that is pending: the window, its losses, and every optimizer's gradients."""
        self.window = None
        self._losses = []
        self._checked = []
        if self.scaling.unsettled:
            self.scaling.settle()
        self._clear_gradients()

    # Outside a fit

    def open_alone(self) -> None:
        """Begin a window for one call of ``fit_batch`` from a loop of the user's own."""
        self._lone_window()
        self._begin_transaction()

    def _lone_window(self) -> Window:
        """Open a window without batches, for an update outside the Brain's loop."""
        self.window = Window(1)
        self.window.weights.append(1.0)
        return self.window

    def _begin_transaction(self) -> None:
        if not self.updater.has_updated:
            self._transaction.expect_changes()
        self._transaction.begin()

    # Details

    def _admit(self, listed: Mapping[str, Optimizer], new: Mapping[str, Optimizer]) -> None:
        if not listed:
            raise ValueError(NO_OPTIMIZER)
        refuse_closures({name: each for name, each in new.items() if name in listed})

    def _open(self, size: int, first_weight: float) -> Window:
        updater = self.updater
        updater.counters.global_step += 1
        if updater.layout.mesh.ranks > 1:
            updater.layout.follow_freezing()
        if not self._losses:  # Else earlier windows are part of this update, and a skip must go back further.
            self._transaction.begin()
        return Window(size, updater.weighting.divisor(size, first_weight))

    def _end(self, window: Window, *, keep_losses: bool) -> None:
        self.window = None
        if self.scaling.unsettled:
            self.scaling.settle()
        if window.skipped and window.manual.guarded:
            self._transaction.undo_skipped_step(has_applied=window.applied)
        if not keep_losses:
            self._losses.clear()

    def _clear_gradients(self) -> None:
        for optimizer in self.updater.optimizers.named.values():
            optimizer.zero_grad()

    def _may_owe_update(self) -> bool:
        """Whether ``fit_batch`` is known to leave the stepping to ``optimizers_step``."""
        return self.updater.has_updated or bool(self._losses)
