"""The micro-batches of one accumulation window, and the losses that they gave."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.shards import is_sharded
from brain_core.records import Step, Update
from brain_core.update.precision import LossScaling


@dataclasses.dataclass(slots=True)
class Loss:
    """A loss on its way to the next update.

    ``turn`` counts the losses of a micro-batch: a GAN's discriminator may have turn 0 and its generator turn 1.
    ``is_scaled`` is false if its backward pass bypassed the GradScaler.
    """

    value: Tensor
    weight: float
    turn: int
    is_scaled: bool = True


@dataclasses.dataclass(slots=True)
class ManualStep:
    """What is known of a window only under a hand-written step.

    Attributes:
        has_backward: Whether the user's code has run a backward pass.
        is_absent: Whether the user's code has made no update on this rank, so that only the losses are read.
        owes_skip: Whether the window's gradients are added to those of a skipped window.
        guarded: False if the user's code has changed the weights without an optimizer.
    """

    has_backward: bool = False
    is_absent: bool = False
    owes_skip: bool = False
    guarded: bool = True


class Diversion(Protocol):
    """Takes a window's backward passes and updates, as a ``DryRun`` does."""

    scaling: LossScaling

    def backward(self, loss: Tensor) -> None: ...
    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool: ...


class Window:
    """The micro-batches whose gradients add up to one update, and what has become of them so far.

    Args:
        size: The most micro-batches that it takes.
        divisor: A micro-batch's loss is multiplied by its weight over this; ``None`` leaves it untouched.
        dry_run: Replaces the updater, for a window that is only inspected.
    """

    def __init__(self, size: int, divisor: float | None = None, dry_run: Diversion | None = None) -> None:
        self.size = size
        self.divisor = divisor
        self.dry_run = dry_run
        self.is_rerun = False  #: Whether Salvage has undone it, and run it again.
        self.has_inner_fit = False  #: Whether a hook has called ``fit`` inside it, which cannot be undone.

        self.batches: list[Any] = []  #: As they were loaded, for naming and replaying a bad one.
        self.weights: list[float] = []  #: Their ``batch_weight``.
        self.returned: list[Tensor | float] = []  #: What ``fit_batch`` returned for each.
        self.examples = 0.0  #: Their number of examples, on this rank.
        self.dropped = 0  #: How many examples were removed from the batches after loading.

        self.share = 1.0  #: How much of the latest batch is in the pass that is running.
        self.turns = 0  #: How many losses the latest batch has given.
        self.weighted = False  #: Whether ``backward`` has weighted gradients, which the update must then correct.
        self.judged: Sequence[Loss] = ()  #: The losses of the latest update.
        self.checked: Sequence[Tensor] = ()  #: The other values that must be finite for that update.

        self.updates: list[Update] = []
        self.applied = self.skipped = False
        self.is_torn = False  #: Whether the optimizers are in the middle of their step.
        self.manual = ManualStep()

    def add(self, batch: Any, weight: float, examples: float) -> None:
        """Begin a micro-batch."""
        self.batches.append(batch)
        self.weights.append(weight)
        self.examples += examples
        self.share = 1.0
        self.turns = 0

    def clear(self) -> None:
        """Forget the micro-batches, in order to run them again."""
        vars(self).update(vars(Window(self.size, self.divisor)), is_rerun=True)

    def result(self, ranks: int, *, alarmed: bool = False) -> Step:
        """What has become of the window, once it has ended."""
        losses: list[tuple[Any, float]]
        if self.skipped:
            losses = []
        elif self.updates and self._returned_what_was_judged():  # The update has already read these losses.
            stats = self.updates[-1].stats
            losses = [(stats.loss, sum(stats.weights) / ranks)]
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
    """The loss as a detached tensor without dimensions, or an error that names its ``source``.

    It is a copy, since it is read later: a CUDA graph writes each pass's result into the same memory.
    """
    if type(loss) is Tensor and not loss.ndim and loss.is_floating_point():
        return loss.data.clone()  # This is quicker than detach.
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
    return scalar.clone() if scalar.is_floating_point() else scalar.float()  # type: ignore[no-any-return]


def as_number(loss: object, source: str) -> Tensor | float:
    """Like :func:`as_scalar`, for a loss that is only to be averaged, and so may be a plain number."""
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
