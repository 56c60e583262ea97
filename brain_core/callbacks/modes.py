"""Switching modules, and optimizers that have modes, between training and evaluation."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import nn

from brain_core.callback import Batches, Callback
from brain_core.checkpoints.wrappers import plain_key
from brain_core.logs import logger
from brain_core.optim import masters_of
from brain_core.protocols import Run
from brain_core.spans import NOTHING, Context, Spans
from brain_core.stage import Stage
from brain_core.torch_private import NormLayer
from brain_core.update.optimizers import Optimizers


class Modes:
    """A schedule-free optimizer has the model hold other weights in training than those that are to be used.

    So it is in training mode only among the training batches, and not while a checkpoint is written.
    """

    def __init__(self, modules: nn.Module, optimizers: Optimizers, spans: Spans) -> None:
        self._modules, self._optimizers, self._spans = modules, optimizers, spans
        self._is_training = False

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """For an epoch's batches. The modules stay in training mode after it."""
        self._modules.train()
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
        for module, training in modes:
            module.training = training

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
        was_training, self._is_training = self._is_training, training
        for optimizer in self._with_modes() if training or was_training else ():
            with masters.moving() if (masters := masters_of(optimizer)) else NOTHING:
                (optimizer.train if training else optimizer.eval)()

    def _with_modes(self) -> list[Any]:
        optimizers = self._optimizers.named.values()
        return [each for each in optimizers if all(callable(getattr(each, mode, None)) for mode in ("train", "eval"))]


class ModeWarning(Callback):
    """Says once if a normalisation layer that the user has put in eval mode is training its statistics all the same."""

    def __init__(self) -> None:
        self._suspects: dict[str, nn.Module] | None = {}

    def look(self, modules: nn.ModuleDict) -> None:
        """Called just before the modules go into training mode. A model that comes in eval mode means nothing by it."""
        if self._suspects is None:
            return
        for key, root in modules.items():
            is_chosen = any(module.training for module in root.modules() if not any(module.children()))
            for name, layer in root.named_modules(prefix=key):
                if isinstance(layer, NormLayer) and layer.track_running_stats and not layer.training:
                    is_frozen = layer.affine and not any(weight.requires_grad for weight in layer.parameters())
                    if is_frozen or is_chosen:
                        self._suspects[name] = layer

    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        return contextlib.nullcontext(self._checked(run, batches) if self._suspects else batches)

    def _checked(self, run: Run, batches: Batches) -> Batches:
        """A hook of each batch may put them back, so look again after the first."""
        suspects, self._suspects = self._suspects or {}, {}
        yield from itertools.islice(batches, 1)
        names = [name for name, layer in suspects.items() if layer.training]
        if names:
            self._suspects = None
            others = f", like {len(names) - 1} more," if names[1:] else ""
            logger.warning(
                f"{plain_key(run.modules, names[0])}{others} was in eval mode, but each epoch puts all modules in "
                "training mode, so its running statistics are changing. To keep them, add Freeze to callbacks."
            )
        yield from batches
