"""Judging a window in which a hand-written step has made no update."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.optim import model_parameters_of
from brain_core.records import Action
from brain_core.update.gradients import spoil_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.updater import Updater
from brain_core.update.window import Window


class Stepless:
    """The user's code may be accumulating, or may have passed over a bad batch by itself, and on this rank alone.

    So the window's losses are read in the place of its first update. Where other ranks do step, this one meets
    them in each of the usual updates, and all skip.

    Attributes:
        usual: The optimizers of each update, in the last window that had any.
        owes_skip: Whether a skip that has been counted has left gradients for the user's next step.
    """

    def __init__(self, updater: Updater) -> None:
        self._updater = updater
        self.usual: list[Mapping[str, Optimizer]] = []
        self.owes_skip = False

    def judge(self, window: Window, scaling: LossScaling | None) -> None:
        """Every rank that has made no update must call this."""
        updater, named = self._updater, self._updater.optimizers.named
        # Where no step has been judged, the losses are all that is known of the run, the finite ones too.
        knows_steps = window.guarded and bool(self.usual or (named and updater.counters.optimizer_step))
        window.is_absent = True
        for optimizers in self.usual or [{name: named[name]} for name in named] or [{}]:
            parameters: dict[str, list[Tensor]] = {name: [] for name in optimizers}
            reading = updater.read(window, optimizers, parameters, scaling)
            is_sound = not reading.absent and math.isfinite(reading.loss or 0.0)
            if not reading.absent and not knows_steps:
                parameters, reading = {}, reading._replace(norms={})
            elif is_sound:
                return
            tells_scaler = window.guarded and not is_sound  # It would count a clean step that was never made.
            update = updater.judge(window, reading, parameters, {}, scaling if tells_scaler else None)
            if update.verdict.action is not Action.APPLY:
                updater.discard(window, update)
            if not reading.absent:
                self._carry_skip(window)
                return

    def _carry_skip(self, window: Window) -> None:
        """The batches that are accumulated with a bad one are skipped with it, as those of a window are."""
        if window.skipped and window.guarded:
            optimizers = self._updater.optimizers.named.values()
            groups = [[each for each in model_parameters_of(own) if each.grad is not None] for own in optimizers]
            self.owes_skip |= any(gather_from_ranks(window.has_backward and any(groups)))
            for group in groups if self.owes_skip else ():
                spoil_gradients(group, torch.tensor(True))
