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
    """Judges a window without an update: the user's code may be accumulating, or have dropped a batch on this rank.

    The window's losses are read in place of its first update. If other ranks do step, this rank joins the
    all-reduce of each ``usual`` update, and all ranks skip. That needs a loss from ``compute_objectives``, and a step
    with one backward pass.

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
        updater = self._updater
        named = self._updater.optimizers.named
        # Until a step has been judged, the guards have only the losses to go by, so they get the finite ones too.
        knows_steps = window.manual.guarded and bool(self.usual or (named and updater.counters.optimizer_step))
        window.manual.is_absent = True
        for optimizers in self.usual or [{name: named[name]} for name in named] or [{}]:
            parameters: dict[str, list[Tensor]] = {name: [] for name in optimizers}
            stats = updater.read(window, optimizers, parameters, scaling)
            is_sound = not stats.absent and math.isfinite(stats.loss or 0.0)
            if not stats.absent and not knows_steps:
                parameters = {}
                stats = stats._replace(norms={})
            elif is_sound:
                return
            tells_scaler = window.manual.guarded and not is_sound  # The scaler must not count a step never made.
            update = updater.judge(window, stats, parameters, {}, scaling if tells_scaler else None)
            if update.verdict.action is not Action.APPLY:
                updater.discard(window, update)
            if not stats.absent:
                self._carry_skip(window)
                return

    def _carry_skip(self, window: Window) -> None:
        """Make the user's next step skip too, if its accumulated gradients include this skipped window's."""
        if window.skipped and window.manual.guarded:
            optimizers = self._updater.optimizers.named.values()
            groups = [[each for each in model_parameters_of(own) if each.grad is not None] for own in optimizers]
            self.owes_skip |= any(gather_from_ranks(window.manual.has_backward and any(groups)))
            for group in groups if self.owes_skip else ():
                spoil_gradients(group, torch.tensor(True))
