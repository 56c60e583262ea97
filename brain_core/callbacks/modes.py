"""Switching modules, and optimizers that have modes, between training and evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from brain_core.callbacks.backward_in_eval import needing_training_flag, without_dropout
from brain_core.checkpoints.modes import set_modes
from brain_core.optim import masters_of
from brain_core.spans import NOTHING, Context, Spans, all_of
from brain_core.state.eval_mode import chosen_for_eval, end_pause, resume_training, with_training_flag
from brain_core.update.optimizers import Optimizers


class Modes:
    """A schedule-free optimizer has the model hold other weights in training than those that are to be used.

    So it is in training mode only among the training batches, and not during a save. Each switch rounds the weights.
    """

    def __init__(self, modules: nn.ModuleDict, optimizers: Optimizers, spans: Spans) -> None:
        self._modules = modules
        self._optimizers = optimizers
        self._spans = spans
        self._is_training = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """For an epoch's batches. The modules stay in training mode after it, unless the user has chosen otherwise."""
        resume_training(self._modules, self._modules)
        layers = [layer for each in chosen_for_eval(self._modules).values() for layer in needing_training_flag(each)]
        with all_of(map(without_dropout, layers)), all_of(map(with_training_flag, layers)), self._optimizing():
            yield

    @contextlib.contextmanager
    def _optimizing(self) -> Iterator[None]:
        if not self._with_modes():
            yield
            return
        self._spans.listeners.append(self._during)
        try:
            self._switch(training=True)
            yield
        finally:
            self._spans.listeners.remove(self._during)
            self._switch(training=False)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For an evaluation in the midst of other work, whose modes are put back after it."""
        modes = [(module, module.training) for module in self._modules.modules()]
        with self._switched(training=False):
            yield
        set_modes(modes)
        end_pause(self._modules)

    def _during(self, span: str) -> Context:
        if span == "checkpoint":
            return self._switched(training=False)
        return self._switched(training=self._is_training) if span == "alarm" else NOTHING  # A snapshot has a mode.

    @contextlib.contextmanager
    def _switched(self, *, training: bool) -> Iterator[None]:
        before = self._is_training
        self._switch(training=training)
        try:
            yield
        finally:
            self._switch(training=before)

    def _switch(self, *, training: bool) -> None:
        was_training = self._is_training
        self._is_training = training
        for optimizer in self._with_modes() if training or was_training else ():
            with masters.moving() if (masters := masters_of(optimizer)) else NOTHING:
                (optimizer.train if training else optimizer.eval)()

    def _with_modes(self) -> list[Any]:
        optimizers = self._optimizers.named.values()
        return [each for each in optimizers if all(callable(getattr(each, mode, None)) for mode in ("train", "eval"))]
