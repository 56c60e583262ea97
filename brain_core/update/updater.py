"""The guarded update: scan the gradients, read once, ask the guards, then apply or skip."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards.guard import Action, Guard, StepRecord, Verdict
from brain_core.guards.panel import Alarm, GuardPanel
from brain_core.logs import logger
from brain_core.update.buffers import BufferKeeper
from brain_core.update.gradients import gradient_norms, parameters_of, scale_gradients
from brain_core.update.masters import in_model, model_parameters_of
from brain_core.update.optimizers import Optimizers
from brain_core.update.precision import LossScaling
from brain_core.update.reading import Reading, Votes, read_alone, read_together, to_host
from brain_core.update.window import Loss, Window, as_scalar

if TYPE_CHECKING:
    from brain_core.distributed.layout import Layout
    from brain_core.progress import Counters
    from brain_core.telemetry.skips import SkipLog

Clip = Callable[[list[Tensor], float], None]


class Updater:
    """Turns the losses of a window into applied or skipped updates.

    Attributes:
        hand_written: Whether the Brain has its own ``fit_batch`` or ``optimizers_step``.
        window: The window in progress, if there is one.
        requests: Returns this rank's caught signal, and whether its clock asks for a save.
        observers: Called before an update is applied, with its record and each optimizer's parameters. The
            gradients are then unscaled, corrected and not yet clipped.
    """

    def __init__(
        self,
        layout: Layout,
        counters: Counters,
        scaling: LossScaling,
        optimizers: Optimizers,
        guards: GuardPanel,
        skips: SkipLog,
        *,
        hand_written: bool,
    ) -> None:
        self.hand_written = hand_written
        self.layout = layout
        self.counters = counters
        self.scaling = scaling
        self.optimizers = optimizers
        self.guards = guards
        self.skips = skips
        self.buffers = BufferKeeper(layout.modules)
        self.window: Window | None = None
        self.requests: Callable[[], tuple[int, bool]] = lambda: (0, False)
        self.observers: list[Callable[[StepRecord, dict[str, list[Tensor]], list[float]], None]] = []
        # The largest weight of a micro-batch so far. Dividing by it keeps weighted losses near their own size
        # (raw token counts overflow fp16), and every rank knows it without asking the others.
        self.heaviest = 0.0
        self._losses: list[Loss] = []
        self._checked: list[Tensor] = []
        self._scale_outcomes: list[StepRecord] = []
        self._has_guarded = False
        self._has_unguarded = False
        self._steps_before = 0

    def open_window(self, first_weight: float, size: int) -> Window:
        """Begin a window of up to ``size`` micro-batches."""
        window = self.window = Window(size)
        self._steps_before = self.counters.optimizer_step
        if not self._losses:  # Else hand-written code is accumulating, and a skip must go back further.
            self.buffers.save()
        if self.layout.mesh.ranks > 1:
            window.divisor = size * (self.heaviest or max(gather_from_ranks(first_weight)) or 1.0)
        elif size > 1:
            window.divisor = size * (max(self.heaviest, first_weight) or 1.0)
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
        if self._has_unguarded and not self._has_guarded:  # No update of ours will correct any weights.
            loss = loss / window.size
        elif window.divisor is not None and (weight := window.weights[-1]) != window.divisor:
            loss = loss / (window.divisor / weight) if weight else loss * 0.0
        (self.scaling.scale(loss) if self.scaling.scaler.is_enabled() else loss).backward()

    def note(self, loss: Tensor) -> Window:
        """Keep the loss for the next update's read."""
        window = self.window or self.stand_in_window()
        self._losses.append(Loss(as_scalar(loss, "The loss"), window.weights[-1], window.turns))
        window.turns += 1
        return window

    def check(self, loss: Tensor) -> None:
        """Have the next update skipped if this value is not finite."""
        self._checked.append(as_scalar(loss, "The loss given to check_loss_isfinite"))

    def step(self, optimizers: Mapping[str, Optimizer], clip: Clip, *, partial: bool) -> bool:
        """Make one update, and return whether it was applied. With ``partial``, others may follow it."""
        window = self.window or self.stand_in_window()
        self._claim_losses(window, partial)
        if not optimizers:
            window.frozen = True
            self._judge_losses(window, guarded=True)
            return False
        parameters = self.optimizers.gather(optimizers)
        reading = window.reading = self._read(window, optimizers, parameters)
        norms, factors = reading.norms, None
        if window.divisor is not None or reading.scale is not None:
            factors = self._corrections(window, reading, optimizers)
            norms = list(map(operator.mul, norms, factors))
        record = self._record(reading, math.hypot(*norms), tuple(sorted(optimizers)))
        verdict, guard = self.guards.judge(record, self.skips.warn)

        applied = verdict.action is Action.APPLY
        if applied:
            if factors:
                _correct(parameters, factors)
            for observe in self.observers:
                observe(record, parameters, norms)
            self._apply(window, optimizers, parameters, norms, clip)
            if self.hand_written:  # Its next forward pass may come before the next window opens.
                self._keep_buffers(optimizers if partial and window.batches else None)
        for group in parameters.values():
            for parameter in group:
                parameter.grad = None

        self._has_guarded = True
        window.updates += 1
        if reading.heaviest > self.heaviest and (applied or record.overflowed):
            self.heaviest = reading.heaviest
        if reading.scale is not None:
            self._scale_outcomes.append(record)
            if not partial or not window.batches:
                self._update_scale()
        if not window.batches:
            self.window = None
        if not applied:
            others = [each for each in self.optimizers.named.values() if each not in optimizers.values()]
            for optimizer in () if partial else others:  # A hook may step one of its own.
                optimizer.zero_grad()
            self._refuse(window, record, verdict, guard, spared=others if partial else ())
        return applied

    def owed_update(self, window: Window) -> list[str]:
        """The optimizers whose gradients the window has accumulated for an update that has not come."""
        stepped_by_user = self._has_unguarded or self.optimizers.stepped_by_user
        if window.size == 1 or window.frozen or stepped_by_user or not (self._has_guarded or self._losses):
            return []
        own = [name for name, optimizer in self.optimizers.named.items() if _has_gradients(optimizer)]
        everyone = gather_from_ranks(own)
        return [name for name in self.optimizers.named if any(name in names for names in everyone)]

    def close_window(self, window: Window) -> None:
        """Finish what a hand-written ``fit_batch`` has left open."""
        self.window = None
        if self._scale_outcomes:
            self._update_scale()
        if window.skipped and self.buffers.has_spared:
            self.buffers.restore()
        if self.optimizers.stepped_by_user or not (self.optimizers.named or self._has_guarded):
            if not self._has_unguarded:
                logger.warning(
                    "fit_batch steps an optimizer by itself, so its updates are unguarded: a NaN gradient will "
                    "reach the weights. Call self.backward(loss) and self.optimizers_step() instead."
                )
            self._has_unguarded = True
            self.optimizers.stepped_by_user.clear()
            window.applied |= self.counters.optimizer_step != self._steps_before  # It may count by itself too.
            self._count_applied(window)
        if window.updates or window.frozen:
            self._losses.clear()
        elif self._has_unguarded or not (self._has_guarded or self._losses):
            # Code that steps by itself keeps patience on the only thing that it shows: the loss that it returns.
            self._losses.clear()
            window.judged = [
                Loss(torch.as_tensor(value, device=self.layout.mesh.device), weight, 0)
                for value, weight in zip(window.returned, window.weights, strict=False)
            ]
            self._judge_losses(window, guarded=False)

    def end_epoch(self) -> None:
        """Drop what a hand-written accumulation has left over, and say what the steps could not show."""
        if not math.isfinite(sum(to_host([loss.value for loss in self._losses]))):
            self.buffers.restore()
        if self._losses and not self._has_guarded:
            logger.warning("fit_batch has called backward for a whole epoch, but never optimizers_step.")
        self._losses, self._checked = [], []
        if layers := self.buffers.overflowed_statistics():
            logger.warning(
                f"The running statistics of {', '.join(layers)} are not finite, so evaluation will be wrong. "
                "Look for huge values in the data, such as fill values."
            )

    def drop_gradients(self) -> None:
        """Forget all that is pending: the window, its losses, and every optimizer's gradients."""
        self.window = None
        self._losses, self._checked = [], []
        if self._scale_outcomes:
            self._update_scale()
        for optimizer in self.optimizers.named.values():
            optimizer.zero_grad()

    def stand_in_window(self) -> Window:
        """Outside ``fit``, each update is a window of its own, with no batches."""
        window = self.window = Window(1)
        window.weights.append(1.0)
        return window

    def remember_buffers(self) -> None:
        """Outside ``fit``, take the buffers as they are now for what a skip goes back to."""
        if not self._has_guarded:
            self.buffers.expect_changes()
        self.buffers.save()

    def _claim_losses(self, window: Window, partial: bool) -> None:
        """Give this update its losses. Those of a later turn wait for the update that follows their turn."""
        losses, self._losses = self._losses, []
        if partial and window.turns:
            losses, self._losses = _split_by_turn(losses, window.turns)
        # One backward pass may serve several updates, which then share its losses.
        window.judged = losses or window.judged

    def _read(
        self, window: Window, optimizers: Mapping[str, Optimizer], parameters: dict[str, list[Tensor]]
    ) -> Reading:
        checked, self._checked = self._checked, []
        scale = self.scaling.current()
        if self.layout.mesh.ranks > 1:
            return self._read_with_others(window, optimizers, parameters, checked, scale)
        return read_alone(
            [gradient_norms(group, self.layout.mesh) for group in parameters.values()],
            window.judged,
            checked,
            scale,
            window,
        )

    def _read_with_others(
        self,
        window: Window,
        optimizers: Mapping[str, Optimizer],
        parameters: dict[str, list[Tensor]],
        checked: list[Tensor],
        scale: Tensor | None,
    ) -> Reading:
        def read(unsynced: bool) -> Reading:
            norms = [gradient_norms(group, self.layout.mesh) for group in parameters.values()]
            votes = Votes(*self.requests(), unsynced)
            return read_together(norms, window.judged, checked, scale, window, votes, self.layout.mesh.device)

        # DDP averages only what went through its forward. Anything else would make the ranks drift apart.
        stepped = [parameter for group in parameters.values() for parameter in group]
        own = [parameter for name, group in parameters.items() for parameter in in_model(optimizers[name], group)]
        unsynced = self.layout.take_unsynced(stepped, own)
        reading = read(any(unsynced))
        if reading.unsynced and math.isfinite(sum(reading.norms)):
            self.layout.average_gradients(stepped, unsynced)
            reading = read(False)
        if reading.drifted and math.isfinite(sum(reading.norms)):
            self.layout.average_gradients(stepped, [True] * len(stepped))
            reading = read(False)
        return reading

    def _corrections(self, window: Window, reading: Reading, optimizers: Mapping[str, Optimizer]) -> list[float]:
        """What turns each optimizer's gradients into those of the weighted mean loss, unscaled."""
        factors = []
        for name, optimizer in optimizers.items():
            factor = 1.0
            if window.divisor is not None and window.weighted:
                first = min(window.marks.get(name, 0), len(window.weights) - 1)
                window.marks[name] = len(window.weights)
                if weight := sum(reading.weights[first:]):
                    factor = window.divisor * self.layout.mesh.ranks / weight
            if reading.scale is not None and not self.scaling.unscaled_by_user(optimizer):
                if not window.judged and any(reading.norms):
                    raise RuntimeError(
                        "These gradients were not scaled, so fp16 cannot unscale them. Call self.backward(loss) "
                        "or self.scaler.scale(loss).backward() in place of loss.backward()."
                    )
                factor = factor / reading.scale if reading.scale else math.nan
            factors.append(factor)
        return factors

    def _record(self, reading: Reading, grad_norm: float, names: tuple[str, ...]) -> StepRecord:
        return StepRecord(
            step=self.counters.global_step,
            loss=reading.loss,
            grad_norm=grad_norm,
            loss_scale=reading.scale,
            optimizers=names,
            epoch=self.counters.epochs,
        )

    def _apply(
        self,
        window: Window,
        optimizers: Mapping[str, Optimizer],
        parameters: dict[str, list[Tensor]],
        norms: list[float],
        clip: Clip,
    ) -> None:
        if not self._has_guarded and not any(map(_has_gradients, optimizers.values())):
            logger.warning("No parameter of the optimizer has a gradient. Is the model that is called in modules?")
        for index, group in enumerate(parameters.values()):
            clip(group, norms[index])
        with self.layout.stepping():
            for name, optimizer in optimizers.items():
                self.optimizers.step(name, optimizer)
        self._count_applied(window)

    def _keep_buffers(self, only: Mapping[str, Optimizer] | None) -> None:
        if only is None:
            self.buffers.save()
        else:
            self.buffers.keep(only.values())

    def _count_applied(self, window: Window) -> None:
        if not window.applied:
            window.applied = True
            self.counters.optimizer_step += 1

    def _update_scale(self) -> None:
        """Several updates may share one scaled backward pass, so the scale moves only after the last."""
        records, self._scale_outcomes = self._scale_outcomes, []
        if all(record.loss_is_finite for record in records):
            self.scaling.update(records[-1].loss_scale or 0.0, overflowed=any(each.overflowed for each in records))
        else:
            self.scaling.hold()

    def _judge_losses(self, window: Window, *, guarded: bool) -> None:
        """Keep patience, and protect the buffers, in a window that has losses but no update of ours."""
        reading = window.reading = self._read(window, {}, {})
        record = self._record(reading, 0.0, ())
        verdict, guard = self.guards.judge(record, self.skips.warn, built_in_only=True)
        if verdict.action is not Action.APPLY:
            self._refuse(window, record, verdict, guard, guarded=guarded)

    def _refuse(
        self,
        window: Window,
        record: StepRecord,
        verdict: Verdict,
        guard: Guard | None,
        *,
        guarded: bool = True,
        spared: Collection[Optimizer] = (),
    ) -> None:
        is_alarm = verdict.action is Action.ALARM
        self.buffers.restore(
            () if is_alarm else spared, distrust=self.layout.mesh.ranks > 1 and not record.loss_is_finite
        )
        window.skipped = True
        self.counters.skipped_steps += 1
        self.counters.nonfinite_steps += not record.is_finite and not record.overflowed
        several = len(self.optimizers.named) > 1
        message = self.skips.report(record, verdict, guard, window, name_optimizers=several, guarded=guarded)
        if is_alarm:
            raise Alarm(message, verdict, record, guard)

    def state_dict(self) -> dict[str, Any]:
        return {
            "heaviest": self.heaviest,
            "scaler": self.scaling.state_dict(),
            "guards": self.guards.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.heaviest = state["heaviest"]
        self.scaling.load_state_dict(state["scaler"])
        self.guards.load_state_dict(state["guards"])


def _correct(parameters: dict[str, list[Tensor]], factors: list[float]) -> None:
    for group, factor in zip(parameters.values(), factors, strict=True):
        if factor != 1.0:
            scale_gradients(group, factor)


def _has_gradients(optimizer: Optimizer) -> bool:
    return any(each.grad is not None for each in (*parameters_of(optimizer), *model_parameters_of(optimizer)))


def _split_by_turn(losses: list[Loss], turn: int) -> tuple[list[Loss], list[Loss]]:
    return [loss for loss in losses if loss.turn < turn], [loss for loss in losses if loss.turn >= turn]
