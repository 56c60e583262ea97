"""How many updates a fit is going to make."""

from __future__ import annotations

import math
from collections.abc import Sized
from typing import Any, NamedTuple

from brain_core.options import RunOptions


class Plan(NamedTuple):
    """A fit's epoch counter, and this rank's number of batches in an epoch if its loader says."""

    epochs: Any
    batches: int | None
    options: RunOptions

    def total_steps(self) -> int:
        """The updates of the whole run, or an error that says what is not known."""
        options = self.options
        epochs = getattr(self.epochs, "limit", None)
        if not isinstance(epochs, int):
            epochs = len(self.epochs) if isinstance(self.epochs, Sized) else None
        if most := options.most_epochs:
            epochs = min(epochs or most, most)
        by_data = None if epochs is None or self._steps(0) is None else epochs * (self._steps(0) or 0)
        if totals := [total for total in (by_data, options.optimizer_step_limit) if total is not None]:
            return min(totals)
        if self.epochs is None:
            missing = "no fit has begun"
        elif epochs is None:
            missing = "the epoch counter has no length. Use a range or an EpochCounter"
        else:
            missing = "the training loader has no length. Give its data set a __len__, or set looped_nominal_epoch"
        raise ValueError(f"TotalSteps cannot count the run's updates, since {missing}. Or set optimizer_step_limit.")

    def steps_left(self, epoch: Any, batches_done: int, updates_done: int) -> int | None:
        """The updates that are still to come, after so many of that epoch's batches, if they are known."""
        limit = self.options.optimizer_step_limit
        later = self.epochs_after(epoch)
        whole = self._steps(0)
        rest = self._steps(batches_done)
        by_data = None if later is None or whole is None or rest is None else later * whole + rest
        by_limit = None if limit is None else limit - updates_done
        return min((steps for steps in (by_data, by_limit) if steps is not None), default=None)

    def epochs_after(self, epoch: Any) -> int | None:
        """How many epochs follow this one, if that is known."""
        counter = self.epochs
        if isinstance(getattr(counter, "limit", None), int) and isinstance(epoch, int):
            return max(int(counter.limit) - epoch, 0)
        if isinstance(counter, range | list | tuple) and epoch in counter:
            return len(counter) - counter.index(epoch) - 1
        return None

    def _steps(self, done: int) -> int | None:
        """The windows of an epoch, after so many of its batches."""
        batches = self.batches
        options = self.options
        if most := options.most_batches:
            batches = min(batches or most, most)
        return None if batches is None else math.ceil(max(batches - done, 0) / options.grad_accumulation_factor)
