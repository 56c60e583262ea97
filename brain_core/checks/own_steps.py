"""Mistakes of a hand-written step."""

from __future__ import annotations

import math

from torch import Tensor

from brain_core.checks.check import Check, Seen
from brain_core.context import RunContext
from brain_core.distributed.shards import local_part
from brain_core.host import to_host
from brain_core.interception import methods_naming
from brain_core.records import Update
from brain_core.update.gradients import tensor_norms
from brain_core.update.hand_written import is_hand_written
from brain_core.update.optimizers import has_gradients

_TIMES = 3


class StaleGradients(Check):
    """A GAN's discriminator has gradients left too, but they are cleared before its next backward pass."""

    name = "stale_gradients"
    cost = "Each update applies the sum of all the gradients so far."
    fix = "Call the optimizer's zero_grad() after its step()."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        # For each optimizer: a weight, its gradient at the last step, and that one's norm at each backward pass since.
        self._left: dict[str, tuple[Tensor, Tensor, list[Tensor]]] = {}
        self._stale_steps: dict[str, int] = {}

    def on_backward(self) -> Seen:
        for name, (weight, gradient, norms) in list(self._left.items()):
            if weight.grad is gradient:
                norms += tensor_norms([local_part(gradient)])
            else:
                del self._left[name]
        return None

    def on_update(self, update: Update) -> Seen:
        for name, parameters in update.parameters.items() if update.by_user else ():
            weight, gradient, norms = self._left.pop(name, (None, None, []))
            is_stale = weight is not None and weight.grad is gradient and bool(norms) and all(to_host(norms))
            self._stale_steps[name] = self._stale_steps.get(name, 0) + is_stale
            if self._stale_steps[name] == 2:
                which = "The optimizer" if len(self.context.optimizers.named) == 1 else f"The optimizer {name!r}"
                return f"{which} steps in {type(self.context.brain).__name__}, but its gradients are never cleared."
            weight = next((each for each in reversed(parameters) if each.grad is not None), None)
            if weight is not None and weight.grad is not None and not weight.grad.is_sparse:
                self._left[name] = weight, weight.grad, []
        return None


class ClearedGradients(Check):
    """Several optimizers drop each other's gradients on purpose, and code that handles ``grad`` may keep a copy."""

    name = "cleared_gradients"
    cost = "Those batches have no effect on the weights."
    fix = "Call zero_grad() only after step()."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._applies = is_hand_written(context.brain) and not methods_naming(context.brain, ["grad"])
        self._pending_since: tuple[int, int] | None = None
        self._lost = self._updates = 0
        self._skips = context.counters.skipped_steps

    def on_backward(self) -> Seen:
        if self._applies:
            epoch, batch = now = self.context.counters.epochs, self.context.loop.frame.step
            self._lost += self._pending_since == (epoch, batch - 1) and self._is_empty()
            self._pending_since = now
        return None

    def on_update(self, update: Update) -> Seen:
        self._lost += self._pending_since is not None and update.by_user and self._is_empty()
        self._pending_since = None
        self._updates += 1
        return None

    def after_first_steps(self) -> Seen:
        has_skipped = self.context.counters.skipped_steps != self._skips  # Then some were dropped with good reason.
        if has_skipped or not self._updates or self._lost < max(self._updates - 1, 2):
            return None
        return f"{type(self.context.brain).__name__} clears gradients that no step has used yet."

    def _is_empty(self) -> bool:
        optimizers = self.context.optimizers.named.values()
        return len(optimizers) == 1 and not any(map(has_gradients, optimizers))


class ScaledClipping(Check):
    """Gradients that were clipped while they were scaled have the same norm at every step."""

    name = "scaled_clipping"
    cost = "The true gradients end up smaller by the loss scale, so they hardly move the weights."
    fix = "Call scaler.unscale_(optimizer) before clipping."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._norms: dict[str, list[float]] = {}

    def on_update(self, update: Update) -> Seen:
        for name, norm in update.stats.norms.items() if update.by_user and update.factor != 1 else ():
            norms = self._norms.setdefault(name, [])
            norms.append(norm)
            # Whoever clips to a multiple of the scale has thought of it.
            is_tiny = 0 < norm * update.factor < 0.05
            if len(norms) == _TIMES and is_tiny and math.isclose(min(norms), max(norms), rel_tol=1e-4):
                return f"{type(self.context.brain).__name__} clips the gradients to {norm:.3g} while they are scaled."
        return None
