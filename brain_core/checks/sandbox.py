"""The extra passes of a debug run: forward and loss on batches that a probe makes up, leaving no trace."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.checkpoints.modes import set_modes
from brain_core.checks.graph import LossGraph
from brain_core.context import RunContext
from brain_core.data.view import BatchView
from brain_core.distributed.shards import joined, local_part
from brain_core.recovery.rerun import holding, traceless
from brain_core.spans import NOTHING, Context
from brain_core.stage import Stage
from brain_core.update.gradients import HALVES

_VALUES_OF_A_GRADIENT = 4096
_NUDGE = 0.3


class Inconclusive(Exception):
    """The probe cannot tell anything about this program, in this stage."""


class Pass(NamedTuple):
    """What ``compute_forward`` and ``compute_objectives`` have returned, with their graph."""

    predictions: Any
    loss: Tensor


class Sandbox:
    """Runs the user's two methods on one of the run's training batches, or on parts of it.

    A pass has no autocast if the weights are in fp32, and the same random draws as any other unless it ``redraws``.
    Outside ``training``, dropout is off and BatchNorm uses its running statistics.

    Attributes:
        batch: The batch, as it was loaded.
        size: Its number of examples, or 0 if they cannot be told apart.
    """

    def __init__(
        self, context: RunContext, batch: Any, size: int, stage: Stage, training_modes: list[tuple[nn.Module, bool]]
    ) -> None:
        self._context = context
        self._stage = stage
        self._has_halves = any(each.dtype in HALVES for each in context.modules.parameters())
        self._training_modes = training_modes
        self.batch = batch
        self.size = size

    def select(self, rows: Iterable[int]) -> Any:
        """A batch of these examples, which may repeat."""
        if not self.size:
            raise Inconclusive
        return self._context.brain.select_examples(self.batch, list(rows))

    @contextlib.contextmanager
    def running(
        self, batch: Any, *, training: bool = False, redraws: bool = False, around: Context = NOTHING
    ) -> Iterator[Pass]:
        """Make a pass, with ``around`` entered for the user's code. Its graph can be used inside the block."""
        context = self._context
        brain = context.brain
        with traceless(context), _quiet_and_exact():
            set_modes(self._training_modes if training else [(each, False) for each in context.modules.modules()])
            moved = brain.transfer_batch_to_device(BatchView(batch).copy())
            if redraws:
                _move_generators_on(context.mesh.device)
            with around, brain.training_ctx if self._has_halves else NOTHING:
                predictions = brain.compute_forward(moved, self._stage)
                loss = brain.compute_objectives(predictions, moved, self._stage)
            yield Pass(predictions, loss)

    def loss(self, batch: Any, *, training: bool = False) -> float:
        with self.running(batch, training=training) as result:
            return float(result.loss.detach())

    def gradients(self, *batches: Any) -> list[Tensor]:
        """A sample of the gradient for each batch, as vectors of one length.

        Raises:
            Inconclusive: The gradient depends on chance, or on earlier passes.
        """
        found = [*map(self._gradient, batches), self._gradient(batches[0], redraws=True)]
        known = {weight: values for each in found for weight, values in each.items()}
        *vectors, again = (torch.cat([each.get(key, 0 * values) for key, values in known.items()]) for each in found)
        if not distance(vectors[0], again) < 1e-3:
            raise Inconclusive
        return vectors

    def nudging(self, weights: Iterable[Tensor]) -> Context:
        """Move these weights at random inside the block."""
        generator = torch.Generator().manual_seed(0)
        nudged: Mapping[Tensor, Tensor] = {weight: _nudged(local_part(weight), generator) for weight in weights}
        return holding(nudged)

    def _gradient(self, batch: Any, *, redraws: bool = False) -> dict[Tensor, Tensor]:
        with self.running(batch, redraws=redraws) as result:
            weights = [each for each in LossGraph(result.loss).weights() if isinstance(each, nn.Parameter)]
            gradients = torch.autograd.grad(result.loss, weights)
            flat = (joined(each).to_dense().flatten() for each in gradients)
            samples = (each[:: len(each) // _VALUES_OF_A_GRADIENT + 1].cpu().real.double() for each in flat)
            return dict(zip(weights, samples, strict=True))


def distance(first: Tensor, second: Tensor) -> float:
    """How far two vectors are apart, as a share of the longer one. It is NaN if both are zero."""
    return float((first - second).norm() / torch.maximum(first.norm(), second.norm()))


def _nudged(values: Tensor, generator: torch.Generator) -> Tensor:
    values = values.cpu()
    size = float(values.abs().mean()) or 1.0
    return values + _NUDGE * size * torch.randn(values.shape, generator=generator)


def _move_generators_on(device: torch.device) -> None:
    random.random()
    np.random.random()
    for each in {device, torch.device("cpu")}:
        torch.rand(1, device=each)


@contextlib.contextmanager
def _quiet_and_exact() -> Iterator[None]:
    """cuDNN's RNNs have no backward pass in eval mode, and its convolutions round to TF32."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield
