"""Updates that do nothing, or the wrong thing."""

from __future__ import annotations

import itertools
from collections.abc import Sized
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR

from brain_core.checkpoints.wrappers import plain_key
from brain_core.checks.check import Check, Seen
from brain_core.context import RunContext
from brain_core.distributed.shards import local_part
from brain_core.host import to_host
from brain_core.optim import model_weight
from brain_core.records import Update
from brain_core.update.gradients import HALVES, tensor_norms

_FEWEST_UPDATES = 3
_SAMPLED_WEIGHTS = 8
_SAMPLED_VALUES = 256
_VANISHED = 1e-3


class RoundedUpdates(Check):
    """In a warm-up little moves yet. There the test is whether Adam's step at the full rate would."""

    name = "rounded_updates"
    cost = "The updates are smaller than the weights' precision, so most of the model does not train."
    fix = "Keep the weights in fp32 and set precision, or wrap the optimizer in MasterWeights."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._optimizer = ""
        self._updates = 0
        self._first_rate = 0.0
        self._before: dict[Tensor, tuple[Tensor, Tensor]] = {}  # Some values, and which of them had a gradient.

    def on_update(self, update: Update) -> Seen:
        if not self._optimizer:
            self._optimizer, parameters = next(iter(update.parameters.items()))
            optimizer = self.context.optimizers.named.get(self._optimizer)
            # Another library's optimizer may round at random, or carry the error.
            if type(optimizer).__module__.startswith("torch.optim."):
                halves = [each for each in parameters if each.dtype in HALVES and _has_dense_gradient(each)]
                for weight in halves[:: len(halves) // _SAMPLED_WEIGHTS + 1]:
                    self._before[weight] = _some_values(weight).clone(), _some_values(weight.grad) != 0
                self._first_rate = _highest_rate(self.context) or 0.0
        self._updates += self._optimizer in update.parameters
        return None

    def after_first_steps(self) -> Seen:
        if not self._before or self._updates < _FEWEST_UPDATES or not (rate := _highest_rate(self.context)):
            return None
        optimizer = self.context.optimizers.named[self._optimizer]
        peak = max(float(each.get("max_lr", each.get("initial_lr", 0.0))) for each in optimizer.param_groups)
        is_warming_up = rate > self._first_rate or peak > self._first_rate
        if is_warming_up and not (peak >= rate and "Adam" in type(optimizer).__name__):
            return None
        counts = []
        for weight, (values, has_gradient) in self._before.items():
            is_stuck = has_gradient & (_some_values(weight) == values)
            if is_warming_up:
                is_stuck &= values.abs() * torch.finfo(values.dtype).eps / 4 > peak
            counts += [is_stuck.sum(), has_gradient.sum()]
        numbers = to_host(counts)
        share = sum(numbers[::2]) / max(sum(numbers[1::2]), 1)
        if share <= 0.5:
            return None
        weight = next(iter(self._before))
        return (
            f"After {self._updates} updates, {share:.0%} of a sample of the {str(weight.dtype).removeprefix('torch.')} "
            f"weights, such as {_name_of(weight, self.context)}, are exactly as they were."
        )


class ZeroFactors(Check):
    """One factor of zeros is usual, and leaves zero with the first update."""

    name = "zero_factors"
    cost = "The gradient of each is a multiple of the other, so both stay zero for ever."
    fix = "Initialise the first at random, and only the second with zeros."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._optimizer = ""
        self._matrices: list[Tensor] = []
        self._updates = 0

    def on_update(self, update: Update) -> Seen:
        if not self._optimizer:
            self._optimizer, parameters = next(iter(update.parameters.items()))
            self._matrices = [each for each in parameters if _has_dense_gradient(each)]
        if self._updates < _FEWEST_UPDATES and self._optimizer in update.parameters:
            self._updates += all(each.get("lr") for each in self._groups())
        return None

    def after_first_steps(self) -> Seen:
        pairs = [(a, b) for a, b in itertools.pairwise(self._matrices) if _can_be_multiplied(a, b)]
        if self._updates < _FEWEST_UPDATES or not pairs:
            return None
        norms = to_host(tensor_norms([local_part(each) for each in self._matrices]))
        zeros = {
            each for each, norm in zip(self._matrices, norms, strict=True) if not norm and local_part(each).numel()
        }
        for pair in pairs:
            if zeros.issuperset(pair):
                first, second = (_name_of(each, self.context) for each in pair)
                return f"{first} and {second} are both still all zeros, after several updates."
        return None

    def _groups(self) -> list[dict[str, object]]:
        optimizer = self.context.optimizers.named.get(self._optimizer)
        return optimizer.param_groups if optimizer else [{}]


class VanishedRate(Check):
    """A warm-up begins near zero and a cycle passes through it, but neither stays there."""

    name = "vanished_rate"
    cost = "Much of the run's time goes to updates that change nothing."
    fix = "A scheduler from scheduler_factory steps with each update, not each epoch: count its lengths in updates."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._peak = self._last = 0.0
        self._first_epoch = context.counters.epochs
        self._first_step = context.counters.optimizer_step
        self._low_since: int | None = None

    def on_start(self) -> Seen:
        plan = self.context.loop.run.plan
        epochs = len(plan.epochs) if isinstance(plan.epochs, Sized) else getattr(plan.epochs, "limit", None)
        has_more_updates = (plan.batches or 0) > self.context.options.grad_accumulation_factor
        for scheduler in self.context.optimizers.schedulers.values():
            is_per_epoch = isinstance(scheduler, CosineAnnealingLR) and scheduler.T_max == epochs
            if is_per_epoch and has_more_updates and epochs != plan.total_steps():
                return (
                    f"CosineAnnealingLR has a T_max of {epochs}, which is the number of epochs, so the rate is 0 "
                    f"after {epochs} updates, and then swings up and down."
                )
        return None

    def on_progress(self, batches: int) -> Seen:
        context = self.context
        rate = _highest_rate(context)
        if rate is None:
            return None
        step = context.counters.optimizer_step
        is_low = rate <= _VANISHED * self._peak and rate <= self._last
        self._peak = max(self._peak, min(rate, _planned_rate(context) or rate))  # A burst is no peak to fall from.
        self._last = rate
        left = context.loop.steps_left(context.loop.frame.epoch) if is_low else None
        if not is_low:
            self._low_since = None
        elif not self._peak:
            is_late = context.counters.epochs > self._first_epoch or left == 0  # A warm-up may count epochs.
            if is_late and batches and step - self._first_step >= 10:
                return f"The learning rate is still 0 after {step} updates."
        elif self._low_since is None:
            self._low_since = step if left is not None and left >= step else None
        elif step >= max(1.25 * self._low_since, 8):
            return (
                f"The learning rate has fallen from {self._peak:.3g} to {rate:.3g} by update {self._low_since}, "
                "with most of the run still to come."
            )
        return None


def _highest_rate(context: RunContext) -> float | None:
    """The highest learning rate of any group, unless some group has none."""
    rates: list[Any] = [group.get("lr") for each in context.optimizers.named.values() for group in each.param_groups]
    return None if not rates or any(rate is None for rate in rates) else max(map(float, rates))


def _planned_rate(context: RunContext) -> float:
    """The highest rate that an optimizer or its schedule was built with."""
    rates = [0.0]
    for optimizer in context.optimizers.named.values():
        rates += [getattr(optimizer, "defaults", {}).get("lr") or 0.0]
        rates += [group.get(key, 0.0) for group in optimizer.param_groups for key in ("initial_lr", "max_lr")]
    return max(map(float, rates))


def _has_dense_gradient(weight: Tensor) -> bool:
    """Only matrices are asked after: a vector of ones rounds more coarsely than the rest of a model."""
    return weight.grad is not None and not weight.grad.is_sparse and weight.ndim > 1


def _some_values(tensor: Tensor | None) -> Tensor:
    values = local_part(tensor).flatten()
    return values[:: len(values) // _SAMPLED_VALUES | 1]


def _can_be_multiplied(first: Tensor, second: Tensor) -> bool:
    return first.shape[0] == second.shape[1] or first.shape[1] == second.shape[0]


def _name_of(parameter: Tensor, context: RunContext) -> str:
    keys = (key for key, each in context.modules.named_parameters() if each is model_weight(parameter))
    return next((plain_key(context.modules, key) for key in keys), f"a weight of shape {list(parameter.shape)}")
