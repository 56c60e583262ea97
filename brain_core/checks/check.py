"""What a check is: one kind of mistake, and the events in which it can be seen."""

from __future__ import annotations

from typing import ClassVar

from brain_core.checks.graph import LossGraph
from brain_core.checks.sample import Sample
from brain_core.checks.sandbox import Sandbox
from brain_core.context import RunContext
from brain_core.records import Update
from brain_core.stage import Stage

#: A sentence that says what was seen and where, or ``None`` if nothing was.
Seen = str | None
#: How many batches at the start of each of the first epochs get :meth:`Check.on_progress`.
FIRST_BATCHES = 3


class Check:
    """Looks for one mistake in one fit. It changes nothing in the run, and makes no pass outside :meth:`probe`.

    A subclass's docstring says which sound programs look like its mistake, and how it tells them apart.

    Attributes:
        name: The finding's name, which ``Checks(ignore=...)`` takes.
        cost: What the mistake does to the run.
        fix: What to do about it.
        stages: The stages to probe in. The next is tried if the probe fails in one.
    """

    name: ClassVar[str]
    cost: ClassVar[str]
    fix: ClassVar[str]
    stages: ClassVar[tuple[Stage, ...]] = (Stage.TRAIN,)

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def on_start(self) -> Seen:
        """The first batch has been loaded, and the modules are in training mode."""

    def on_graph(self, graph: LossGraph) -> Seen:
        """A loss of the first batch is about to be backpropagated. What is seen counts if the second shows it too."""

    def on_backward(self) -> Seen:
        """A backward pass of the first steps is about to begin."""

    def on_update(self, update: Update) -> Seen:
        """One of the first updates is about to be applied."""

    def after_first_steps(self) -> Seen:
        """The first updates have been applied, or as many as the fit has had."""

    def on_progress(self, batches: int) -> Seen:
        """One of the first epochs has trained on so many batches. This comes at each one's start, and then seldom."""

    def on_training_sample(self, training: Sample) -> Seen:
        """The first epoch's first batches have been sampled, and once more, all of it."""

    def on_validation_sample(self, training: Sample, validation: Sample) -> Seen:
        """The first validation's first batches have run."""

    def probe(self, sandbox: Sandbox) -> Seen:
        """A debug run has ended. Every rank must make the same passes."""
