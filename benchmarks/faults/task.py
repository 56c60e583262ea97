"""A small regression task that carries its own faults, so that every trainer meets them at the same place."""

import dataclasses
import os
import resource
import signal
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCHES, BATCH_SIZE, WIDTH = 40, 16, 128
LEARNING_RATE = 3e-3
BURST_STEPS, BURST_FACTOR = 20, 1000
HALF_THE_WEIGHTS = WIDTH * WIDTH * 4 // 2  # In bytes. Only files of tensors are larger.

Batch = tuple[Tensor, Tensor, Tensor]  # Inputs, targets, and the batch's number.


@dataclasses.dataclass(frozen=True)
class Scenario:
    """A run, and what goes wrong in it. Steps count from 1, and batches and examples from 0.

    Attributes:
        random: Shuffle the batches, and use dropout.
        left_out: Batches that the data lacks.
        nan_examples: Examples with a NaN input.
        nan_gradients: Batches with a finite loss and a NaN gradient.
        nan_from: The step from which every training loss is NaN.
        nan_validation: The step after which the validation is NaN throughout.
        burst_at: The step at which a burst of a far too high learning rate begins.
        signal_at: A step, and the signal that arrives during it.
        die_saving_after: The step after which the process dies halfway through writing a file of tensors.
    """

    epochs: int = 4
    ranks: int = 1
    batchnorm: bool = False
    random: bool = False
    left_out: tuple[int, ...] = ()
    nan_examples: tuple[int, ...] = ()
    nan_gradients: tuple[int, ...] = ()
    nan_from: int | None = None
    nan_validation: int | None = None
    burst_at: int | None = None
    signal_at: tuple[int, signal.Signals] | None = None
    die_saving_after: int | None = None

    @property
    def steps(self) -> int:
        return self.epochs * (BATCHES - len(self.left_out)) // self.ranks

    def healthy(self) -> "Scenario":
        """The run without its faults, and without the steps that hold a bad batch."""
        bad = {*self.nan_gradients, *(example // BATCH_SIZE for example in self.nan_examples)}
        bad_steps = {batch // self.ranks for batch in bad}
        left_out = tuple(batch for batch in range(BATCHES) if batch // self.ranks in bad_steps)
        return Scenario(self.epochs, self.ranks, self.batchnorm, self.random, left_out)


class Step(NamedTuple):
    batch: int
    weights: int  # A checksum of the model that the step began with.


class Model(NamedTuple):
    weights: int
    loss: float  # On held-out data.


class Task:
    """The model, data and loss that a trainer is given. ``report`` hears of each training step."""

    def __init__(self, scenario: Scenario, report: Callable[[Step], None]) -> None:
        self.scenario, self.report, self.step = scenario, report, 0
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(8, WIDTH),
            nn.BatchNorm1d(WIDTH) if scenario.batchnorm else nn.Identity(),
            nn.Tanh(),
            nn.Dropout(0.1) if scenario.random else nn.Identity(),
            nn.Linear(WIDTH, WIDTH),
            nn.Tanh(),
            nn.Linear(WIDTH, 1),
        )
        inputs = torch.randn(BATCHES + 4, BATCH_SIZE, 8)
        targets = inputs @ torch.randn(8, 1) / 2 + 0.2 * torch.randn(len(inputs), BATCH_SIZE, 1)
        inputs.view(-1, 8)[list(scenario.nan_examples), 0] = torch.nan
        batches = list(zip(inputs, targets, torch.arange(len(inputs)), strict=True))
        self.train = [batch for batch in batches[:BATCHES] if int(batch[2]) not in scenario.left_out]
        self.valid = batches[BATCHES:]

    def make_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE)
        return self.optimizer

    def loader_arguments(self, training: bool) -> dict[str, Any]:
        return {"batch_size": 1, "collate_fn": lambda batches: batches[0], "shuffle": training and self.scenario.random}

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        loss, scenario = nn.functional.mse_loss(predictions, batch[1]), self.scenario
        if not self.model.training:
            return loss * torch.nan if self.step == scenario.nan_validation else loss
        self.step += 1
        self.report(Step(int(batch[2]), self._checksum()))
        self._disturb()
        if int(batch[2]) in scenario.nan_gradients:
            return loss + (0 * loss).sqrt()  # The root of zero has no derivative.
        return loss * torch.nan if scenario.nan_from and self.step >= scenario.nan_from else loss

    def examine(self) -> Model:
        self.model.eval()
        with torch.no_grad():
            losses = [nn.functional.mse_loss(self.model(inputs), targets) for inputs, targets, _ in self.valid]
        return Model(self._checksum(), float(torch.stack(losses).mean()))

    def _checksum(self) -> int:
        return zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in self.model.state_dict().values()))

    def _disturb(self) -> None:
        scenario = self.scenario
        if scenario.burst_at and 0 <= (since := self.step - scenario.burst_at) <= BURST_STEPS:
            self.optimizer.param_groups[0]["lr"] = LEARNING_RATE * (BURST_FACTOR if since < BURST_STEPS else 1)
        if scenario.signal_at and self.step == scenario.signal_at[0]:
            os.kill(os.getpid(), scenario.signal_at[1])
        if self.step == scenario.die_saving_after:
            # The kernel ends a process that writes past this limit, whichever library does the writing.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (HALF_THE_WEIGHTS, HALF_THE_WEIGHTS))
