"""The parts of a run that the layers built on ``update/`` share."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from torch import nn

from brain_core.callback import Callbacks
from brain_core.counters import Counters
from brain_core.data.targets import TargetTokens
from brain_core.distributed.layout import Layout
from brain_core.distributed.mesh import Mesh
from brain_core.guards.damage import DamageLog
from brain_core.guards.panel import GuardPanel
from brain_core.options import RunOptions
from brain_core.protocols import BrainRef, EventSink, Run
from brain_core.spans import Spans
from brain_core.state.loop import LoopState
from brain_core.state.run import RunState
from brain_core.update.driver import Driver
from brain_core.update.optimizers import Optimizers


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class RunContext:
    """The run's parts, each built once. None holds the Brain strongly, or holds a part that holds this context.

    So a Brain that is dropped frees its model at once, without waiting for the garbage collector.

    Attributes:
        folder: The output folder, if the run writes any files.
        event: Records an event in the metrics.
    """

    brain_ref: BrainRef
    options: RunOptions
    modules: nn.ModuleDict
    layout: Layout
    mesh: Mesh
    counters: Counters
    loop: LoopState
    state: RunState
    optimizers: Optimizers
    guards: GuardPanel
    damage: DamageLog
    driver: Driver
    callbacks: Callbacks
    spans: Spans
    target_tokens: TargetTokens
    folder: Path | None
    event: EventSink

    @property
    def brain(self) -> Run:
        """The Brain, which is alive whenever one of its methods is running."""
        return self.brain_ref()
