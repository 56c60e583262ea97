"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from brain_core.callback import Batches, Callback
from brain_core.checkpoints.sharded import shard_like
from brain_core.checkpoints.wrappers import plain_names
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.guards import settings
from brain_core.protocols import Run
from brain_core.records import Step
from brain_core.stage import Stage


class EMA(Callback):
    """Averages the weights that train, and has the modules hold the averages while they validate, test and predict.

    An average starts at its weight's first update, is kept in at least fp32, and moves only with applied updates.
    Buffers, such as BatchNorm's, are those of the trained model.

    Args:
        decay: How much of the average each update keeps.
    """

    def __init__(self, *, decay: float = 0.999) -> None:
        self.decay = settings.positive(self, "decay", decay, most=1.0)
        self._averages: dict[str, Tensor] = {}
        # While the modules hold the averages. A checkpoint from then has these too, so a resume finds its way back.
        self._trained: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._was_averaged: list[bool] = []

    def on_fit_start(self, run: Run) -> None:
        self._was_averaged = []
        self._hold(run, averaged=False)
        if not run.global_step:  # It may have served another run.
            self._averages = {}

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        self._was_averaged.append(bool(self._trained))
        self._hold(run, averaged=stage != Stage.TRAIN)

    @contextlib.contextmanager
    def _around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        """Of a fit that a hook has called, only the batches are seen."""
        was_averaged = bool(self._trained)
        self._hold(run, averaged=stage != Stage.TRAIN)
        yield batches
        self._hold(run, averaged=was_averaged)

    @torch.no_grad()
    def on_step_end(self, run: Run, step: Step) -> None:
        if not step.applied:
            return
        averages, weights = [], []
        for name, weight in self._weights.items():
            if (average := self._averages.get(name)) is not None:
                if average.device != weight.device or type(average) is not type(weight.data):
                    average = self._averages[name] = _placed(average, weight)
                averages.append(local_part(average))
                weights.append(local_part(weight).to(average.dtype))
            elif weight.requires_grad:
                self._averages[name] = weight.detach().to(torch.promote_types(weight.dtype, torch.float32), copy=True)
        if averages:
            get_ema_multi_avg_fn(self.decay)(averages, weights, 1)

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        self._hold(run, averaged=self._was_averaged.pop())

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._hold(run, averaged=False)

    @torch.no_grad()
    def _hold(self, run: Run, *, averaged: bool) -> None:
        weights = self._weights = {name: weight for weight, name in plain_names(run.modules).items()}
        if averaged == bool(self._trained):
            return
        source = {name: each for name, each in (self._trained or self._averages).items() if name in weights}
        self._trained = {name: weights[name].detach().clone() for name in source} if averaged else {}
        for name, values in source.items():
            weights[name].copy_(_placed(values, weights[name]))

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "trained": self._trained}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages, self._trained = dict(state["averages"]), dict(state["trained"])


def _placed(values: Tensor, weight: Tensor) -> Tensor:
    """A checkpoint gives them back whole, and on the CPU."""
    return shard_like(values, weight) if is_sharded(weight) and not is_sharded(values) else values.to(weight.device)
