"""What the parts may know of a Brain, which none of them imports. ``Brain`` documents each name."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer

from brain_core.stage import Stage

#: What a rank tells the others in each update: its caught signal or 0, whether it asks for a save, the first step
#: that it has asked not to be made or 0, and whether it has logged a value.
Votes = Callable[[], tuple[int, bool, int, bool]]
#: Records something that has happened at this step, given its kind, a message and any details.
EventSink = Callable[..., None]


class Run(Protocol):
    """The Brain as its parts see it."""

    hparams: Any
    opt_class: Any
    optimizer: Any
    optimizers_dict: dict[str, Optimizer] | None
    train_sampler: Any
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
    def on_fit_start(self) -> None: ...
    def on_evaluate_start(self, max_key: str | None = None, min_key: str | None = None) -> None: ...
    def on_stage_start(self, stage: Stage, epoch: Any = None) -> None: ...
    def make_dataloader(self, dataset: Any, stage: Stage, **loader_kwargs: Any) -> Any: ...
    def transfer_batch_to_device(self, batch: Any) -> Any: ...
    def batch_weight(self, batch: Any) -> float: ...
    def select_examples(self, batch: Any, indices: list[int]) -> Any: ...
    def compute_forward(self, batch: Any, stage: Stage) -> Any: ...
    def compute_objectives(self, predictions: Any, batch: Any, stage: Stage) -> Tensor: ...
    def fit_batch(self, batch: Any) -> Tensor: ...
    def evaluate_batch(self, batch: Any, stage: Stage) -> Tensor: ...
    def predict_batch(self, batch: Any) -> Any: ...
    def optimizers_step(self) -> bool: ...
    def freeze_optimizers(self, optimizers: dict[str, Optimizer]) -> dict[str, Optimizer]: ...
    def clip_gradients(self, parameters: list[Tensor], total_norm: float) -> None: ...


#: A weak reference to the Brain, since the Brain holds its parts.
BrainRef = Callable[[], Run]


class Stateful(Protocol):
    """A part that gives and takes its own state."""

    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Mapping[str, Any], /) -> None: ...
