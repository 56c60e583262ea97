"""The micro-batches of one accumulation window, and the losses that they gave."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from brain_core.distributed.shards import is_sharded
from brain_core.records import Step, Update


@dataclasses.dataclass(slots=True)
class Loss:
    """A loss on its way to the next update.

    ``turn`` counts the losses of a micro-batch: a GAN's discriminator may have turn 0 and its generator turn 1.
    ``is_scaled`` is false if its backward pass has gone past the GradScaler.
    """

    value: Tensor
    weight: float
    turn: int
    is_scaled: bool = True


class Window:
    """What the loop, the driver and the updater know about the window in progress.

    Attributes:
        size: The most micro-batches that it takes.
        divisor: A micro-batch's loss is multiplied by its weight over this; ``None`` leaves it untouched.
        batches: The micro-batches as they were loaded, for naming and replaying a bad one.
        weights: Their ``batch_weight``.
        returned: What ``fit_batch`` returned for each.
        examples: Their number of examples, on this rank.
        dropped: How many more they had when they were loaded.
        share: How much of the latest is in the pass that is running.
        turns: How many losses the latest has given.
        weighted: Whether ``backward`` has made gradients, which the update must then correct.
        marks: For each optimizer, how many micro-batches its earlier updates have used.
        judged: The losses of the latest update.
        checked: The other values that must be finite for it.
        is_torn: Whether the optimizers are in the middle of their step.
        has_backward: Whether a hand-written step has run a backward pass.
        is_absent: Whether it has left out its update on this rank, and is read for its losses alone.
        owes_skip: Whether its gradients are added to those of a skipped window.
        guarded: False if the user's code has had the last word on the weights.
    """

    def __init__(self, size: int, divisor: float | None = None) -> None:
        self.size, self.divisor = size, divisor
        self.batches: list[Any] = []
        self.weights: list[float] = []
        self.returned: list[Tensor | float] = []
        self.examples, self.dropped, self.share, self.turns = 0.0, 0, 1.0, 0
        self.marks: dict[str, int] = {}
        self.judged: Sequence[Loss] = ()
        self.checked: Sequence[Tensor] = ()
        self.updates: list[Update] = []
        self.weighted = self.applied = self.skipped = self.is_torn = self.has_ended = self.is_rerun = False
        self.has_backward = self.is_absent = self.owes_skip = False
        self.guarded = True

    def add(self, batch: Any, weight: float, examples: float) -> None:
        """Begin a micro-batch."""
        self.batches.append(batch)
        self.weights.append(weight)
        self.examples += examples
        self.share, self.turns = 1.0, 0

    def clear(self) -> None:
        """Forget the micro-batches, in order to run them again."""
        vars(self).update(vars(Window(self.size, self.divisor)), is_rerun=True)

    def result(self, ranks: int, *, alarmed: bool = False) -> Step:
        """What has become of the window, once it has ended."""
        losses: list[tuple[Any, float]]
        self.has_ended = True
        if self.skipped:
            losses = []
        elif self.updates and self._returned_what_was_judged():  # The update has read those already.
            reading = self.updates[-1].reading
            losses = [(reading.loss, sum(reading.weights) / ranks)]
        else:
            losses = list(zip(self.returned, self.weights, strict=not alarmed))
        return Step(
            self.batches, self.weights, self.examples, losses, self.updates, self.applied, self.skipped, alarmed
        )

    def _returned_what_was_judged(self) -> bool:
        if len(self.returned) != len(self.judged):
            return self.is_rerun and len(self.returned) < len(self.judged)  # A batch was run in parts.
        for index, returned in enumerate(self.returned):
            if type(returned) is not Tensor or returned.data_ptr() != self.judged[index].value.data_ptr():
                return False
        return True


def as_scalar(loss: object, source: str) -> Tensor:
    """The loss as a detached tensor without dimensions, or an error that names its ``source``."""
    if type(loss) is Tensor and not loss.ndim and loss.is_floating_point():
        return loss.data  # It is only read, and this is quicker than detach.
    if not isinstance(loss, Tensor):
        fix = "Is a return statement missing?" if loss is None else "Return the loss alone, without .item()."
        found = "None" if loss is None else f"a {type(loss).__name__}"
        raise TypeError(f"{source} must be a scalar tensor, but is {found}. {fix}")
    if loss.numel() != 1:
        raise ValueError(f"{source} must be a scalar, but has shape {tuple(loss.shape)}. Reduce it, as with .mean().")
    if loss.is_complex():
        raise ValueError(f"{source} must be real, but is {loss.dtype}. Take its .abs() or .real.")
    scalar: Any = loss.detach()
    scalar = (scalar.full_tensor() if is_sharded(scalar) else scalar).as_subclass(Tensor).reshape(())
    return scalar if scalar.is_floating_point() else scalar.float()  # type: ignore[no-any-return]


def as_number(loss: object, source: str) -> Tensor | float:
    """Like :func:`as_scalar`, for a loss that is only to be averaged, and so may be a plain number."""
    if type(loss) is Tensor and not loss.ndim and not loss.requires_grad and loss.is_floating_point():
        return loss
    return float(loss) if isinstance(loss, numbers.Real) else as_scalar(loss, source)


def checked_amount(amount: Any, source: str, verb: str = "return") -> float:
    """What the user's function ``source`` returned, as a float that is finite and not negative."""
    try:
        number = float(amount)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{source} must {verb} one finite number of at least 0, not {amount!r}.")
    return number
