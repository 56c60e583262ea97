"""What the parts may know of a Brain, which none of them imports. ``Brain`` documents each name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from brain_core.stage import Stage

#: Returns this rank's caught signal or 0, and whether its clock asks for a save.
Requests = Callable[[], tuple[int, bool]]
#: Returns those two, one more than the step at which it has asked to stop or 0, and whether it has logged a value.
Votes = Callable[[], tuple[int, bool, int, bool]]
#: Records something that has happened at this step, given its kind, a message and any details.
EventSink = Callable[..., None]


class Task(Protocol):
    """The hooks that a part calls by itself."""

    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None: ...
    def transfer_batch_to_device(self, batch: Any) -> Any: ...
    def select_examples(self, batch: Any, indices: list[int]) -> Any: ...
    def predict_batch(self, batch: Any) -> Any: ...
    def fit_batch(self, batch: Any) -> Tensor: ...
    def clip_gradients(self, parameters: list[Tensor], total_norm: float) -> None: ...


class Run(Task, Protocol):
    """The Brain as a callback sees it."""

    hparams: Any
    precision: str
    output_folder: str | None
    noprogressbar: bool
    nonfinite_patience: int
    step: int
    global_step: int
    optimizer_step: int
    should_step: bool
    training_ctx: contextlib.AbstractContextManager[Any]

    @property
    def modules(self) -> Any: ...
    @property
    def checkpointer(self) -> Any: ...
    def stop_training(self, reason: str) -> None: ...


class Stateful(Protocol):
    """A part that gives and takes its own state."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...
