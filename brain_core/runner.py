"""Taking a batch, as it was loaded, through the Brain's hooks. Salvage's runner may run it again, or in parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from brain_core.callback import BuiltIn, Priority
from brain_core.context import RunContext
from brain_core.data.gaps import Gap, sparing_statistics, without_gradients
from brain_core.data.ordering import Parts
from brain_core.interception import is_users
from brain_core.resume.registry import OptimizerRegistry
from brain_core.rng import preserved_rng, settle_rng
from brain_core.state.discovery import Kind
from brain_core.update.window import Window, as_number, checked_amount

#: A loss, and its weight in the stage's mean.
Score = tuple[Tensor | float, float]


class Runner(BuiltIn):
    """Runs each batch once."""

    priority = Priority.SALVAGE

    def __init__(self, context: RunContext, registry: OptimizerRegistry) -> None:
        self._context = context
        self._loop = context.loop
        self._driver = context.driver
        self._registry = registry
        self._target_tokens = context.target_tokens
        self._has_own_weights = is_users(context.brain, "batch_weight")

    def default_weight(self, batch: Any) -> float:
        """The batch's target tokens if it is in Hugging Face's form, and else its examples."""
        tokens = self._target_tokens.count(batch)
        frame = self._loop.frame
        return frame.counter.count(batch, frame.step) if tokens is None else tokens

    def weigh(self, batch: Any) -> tuple[float, float]:
        """The batch's weight, and its number of examples."""
        if type(batch) is Gap:
            return 0.0, 0.0
        weight = checked_amount(self._context.brain_ref().batch_weight(batch), "batch_weight")
        if self._has_own_weights or self._target_tokens.has_counted:
            return weight, self._loop.frame.count_examples(batch)
        return weight, weight

    def train(self, window: Window) -> None:
        """Train on the window's latest batch."""
        batch = window.batches[-1]
        if type(batch) is not Gap or batch.stand_in is None:
            window.returned.append(self.train_pass(batch))
            return
        window.batches[-1] = batch.stand_in  # Callbacks and the diagnosis see the batch that ran, with a weight of 0.
        with without_gradients():
            window.returned.append(self.train_pass(batch))

    def finish(self, window: Window) -> None:
        """Apply what a short window, or a ``fit_batch`` that returned early, has accumulated without an update."""
        if not (owed := self._driver.owed(window)):
            return
        listed = list(self._registry.listed())
        if (names := [name for name in listed if name in owed]) == listed:
            self._context.brain.optimizers_step()  # An override written for SpeechBrain takes no names.
        else:
            self._registry.step(names)

    def evaluate(self, batch: Any, loader: Any) -> list[Score]:
        """Score a batch of the loader's."""
        if type(batch) is not Gap or batch.stand_in is None:
            return [self.evaluation_pass(batch)]
        # The stand-in's examples are scored elsewhere, so the user's own tallies must not count them again.
        transaction = self._context.state.new_transaction(*Kind)
        transaction.begin(wide=True)
        score = self.evaluation_pass(batch)
        transaction.undo()
        return [score]

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> Parts:
        """What ``predict`` gives for the batch. Each result comes with its rows, or ``None`` if it is for all."""
        return [(None, predict(batch))]

    def train_pass(self, batch: Any) -> Tensor | float:
        """Move the batch to the device, call ``fit_batch``, and return its loss."""
        context = self._context
        brain = context.brain_ref()
        if type(batch) is Gap:
            return self._pass_over(batch.stand_in, brain.fit_batch)
        settle_rng(context.mesh.device)
        moved = brain.transfer_batch_to_device(batch)
        with context.spans.span("batch"):
            loss: Tensor | None = brain.fit_batch(moved)
        if loss is None and self._driver.pass_over():
            return self._pass_over(self._driver.stand_in(), brain.fit_batch)
        return self._driver.keep(loss)

    def evaluation_pass(self, batch: Any) -> Score:
        """Move the batch to the device, call ``evaluate_batch``, and return its loss and weight."""
        brain = self._context.brain
        frame = self._loop.frame
        weight = frame.weight = self.weigh(batch)[0]
        if type(batch) is Gap:
            return self._pass_over(batch.stand_in, lambda moved: brain.evaluate_batch(moved, frame.stage)), 0.0
        return as_number(brain.evaluate_batch(brain.transfer_batch_to_device(batch), frame.stage), "The loss"), weight

    def _pass_over(self, stand_in: Any, run: Callable[[Any], Any]) -> Tensor | float:
        """Count a batch as passed over, and run any stand-in. Its weight is 0, so the returned loss does not count."""
        context = self._context
        frame = self._loop.frame
        frame.passed_over += 1
        if stand_in is None:
            return 0.0
        # After a resume another batch may stand in, so its random draws must not count either.
        with (
            frame.ignoring_logs(),
            sparing_statistics(context.modules, context.counters),
            preserved_rng(context.mesh.device) as frame.rng_before_stand_in,
        ):
            try:
                return self._driver.keep(run(context.brain.transfer_batch_to_device(stand_in)))
            finally:
                frame.rng_before_stand_in = None
