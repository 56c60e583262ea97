"""A small regression task that carries its own faults, so that every trainer meets them at the same place."""

import collections
import dataclasses
import os
import resource
import signal
import threading
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BATCHES, BATCH_SIZE, WIDTH = 40, 16, 128
HELD_OUT = 256
LEARNING_RATE = 3e-3
BURST_FACTOR = 1000
HALF_THE_WEIGHTS = WIDTH * WIDTH * 4 // 2  # In bytes. Only files of tensors are larger.

Batch = Sequence[Tensor]  # Inputs, targets, and the examples' numbers.


@dataclasses.dataclass(frozen=True)
class Scenario:
    """A run, and what goes wrong in it. Steps count from 1, and examples from 0.

    Attributes:
        random: Shuffle the examples, and use dropout.
        left_out: Examples that the data lacks.
        rate: The learning rate that the command asks for.
        nan_examples: Examples with a NaN input.
        nan_gradients: Examples that give their batch a finite loss and a NaN gradient.
        long_examples: Examples with which only half a batch fits in memory, as when the others are padded to them.
        nan_from: The step from which every training loss is NaN.
        nan_validation: The step after which the validation is NaN throughout.
        burst: The steps in which the learning rate is far too high.
        signal_at: A step, and the signal that arrives during it.
        hang_at: A step that never ends, and the seconds for which a trainer is then given to end the run.
        die_saving_after: The step after which the process dies halfway through writing a file of tensors.
        late_term: The step from which the loss has another term, some hundred times its size.
        rare_task: Whether one batch in 20 has targets that are 30 times as large.
        new_targets: The step from which the targets have the opposite sign, as with another data set.
    """

    epochs: int = 4
    ranks: int = 1
    batch_size: int = BATCH_SIZE
    batchnorm: bool = False
    random: bool = False
    left_out: tuple[int, ...] = ()
    rate: float = LEARNING_RATE
    nan_examples: tuple[int, ...] = ()
    nan_gradients: tuple[int, ...] = ()
    long_examples: tuple[int, ...] = ()
    nan_from: int | None = None
    nan_validation: int | None = None
    burst: range | None = None
    signal_at: tuple[int, signal.Signals] | None = None
    hang_at: tuple[int, float] | None = None
    die_saving_after: int | None = None
    late_term: int | None = None
    rare_task: bool = False
    new_targets: int | None = None

    @property
    def examples(self) -> int:
        return BATCHES * self.batch_size

    @property
    def steps(self) -> int:
        return self.epochs * (self.examples - len(self.left_out)) // (self.batch_size * self.ranks)

    def healthy(self) -> "Scenario":
        """The run without its faults."""
        return Scenario(self.epochs, self.ranks, self.batch_size, self.batchnorm, self.random)

    def without_bad_steps(self) -> "Scenario":
        """The healthy run, less the steps in which this one has a NaN."""
        size = self.batch_size * self.ranks
        bad = {example // size for example in (*self.nan_examples, *self.nan_gradients)}
        left_out = tuple(example for example in range(self.examples) if example // size in bad)
        return dataclasses.replace(self.healthy(), left_out=left_out)


class Step(NamedTuple):
    batch: frozenset[int]
    weights: int  # A checksum of the model that the step began with.
    rate: float


class Model(NamedTuple):
    weights: int
    loss: float  # On held-out data.


class Task:
    """The model, optimizer, data and loss that a trainer is given. ``report`` hears of each training step."""

    def __init__(self, scenario: Scenario, report: Callable[[Step], None]) -> None:
        self.scenario, self.report, self.step = scenario, report, 0
        self._latest: collections.deque[frozenset[int]] = collections.deque(maxlen=3)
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
        inputs = torch.randn(scenario.examples + HELD_OUT, 8)
        targets = inputs @ torch.randn(8, 1) / 2 + 0.2 * torch.randn(len(inputs), 1)
        if scenario.rare_task:
            targets[: scenario.examples].view(-1, 20, scenario.batch_size)[:, -1] *= 30
        inputs[list(scenario.nan_examples), 0] = torch.nan
        examples, left_out = list(zip(inputs, targets, range(len(inputs)), strict=True)), set(scenario.left_out)
        self.train = [example for example in examples[:-HELD_OUT] if example[2] not in left_out]
        self.valid = examples[-HELD_OUT:]
        self._held_out = inputs[-HELD_OUT:], targets[-HELD_OUT:]

    def make_optimizer(self, parameters: Iterable[Tensor], lr: float | None = None) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.Adam(parameters, lr=lr or self.scenario.rate)
        return self.optimizer

    def loader_arguments(self, training: bool) -> dict[str, Any]:
        if training:
            return {"batch_size": self.scenario.batch_size, "shuffle": self.scenario.random}
        return {"batch_size": HELD_OUT // 4}

    def loss(self, predictions: Tensor, batch: Batch) -> Tensor:
        loss, scenario = nn.functional.mse_loss(predictions, batch[1]), self.scenario
        if not self.model.training:
            return loss * torch.nan if self.step == scenario.nan_validation else loss
        examples = frozenset(batch[2].tolist())
        self._count(examples)
        if scenario.new_targets and self.step >= scenario.new_targets:
            loss = nn.functional.mse_loss(predictions, -batch[1])
        if scenario.late_term and self.step >= scenario.late_term:
            loss = loss + 5 * nn.functional.mse_loss(predictions, batch[1] + 1)
        if len(examples) > scenario.batch_size // 2 and examples.intersection(scenario.long_examples):
            torch.empty(2**60, dtype=torch.uint8)  # The allocator's own error, with no memory taken.
        if examples.intersection(scenario.nan_gradients):
            return loss + (0 * loss).sqrt()  # The root of zero has no derivative.
        return loss * torch.nan if scenario.nan_from and self.step >= scenario.nan_from else loss

    def examine(self) -> Model:
        self.model.eval()
        with torch.no_grad():
            loss = nn.functional.mse_loss(self.model(self._held_out[0]), self._held_out[1])
        return Model(_checksum(self.model.state_dict().values()), float(loss))

    def _count(self, examples: frozenset[int]) -> None:
        """Another pass over a recent step's examples, as in a search, a trial or a diagnosis, is no new step."""
        if any(examples <= batch for batch in self._latest):
            return
        self.step += 1
        self._latest.append(examples)
        self.report(Step(examples, _checksum(self.model.state_dict().values()), self.optimizer.param_groups[0]["lr"]))
        self._disturb()

    def _disturb(self) -> None:
        scenario = self.scenario
        if (burst := scenario.burst) and burst.start <= self.step <= burst.stop:
            self.optimizer.param_groups[0]["lr"] = scenario.rate * (BURST_FACTOR if self.step in burst else 1)
        if scenario.signal_at and self.step == scenario.signal_at[0]:
            os.kill(os.getpid(), scenario.signal_at[1])
        if scenario.hang_at and self.step == scenario.hang_at[0]:
            threading.Event().wait()
        if self.step == scenario.die_saving_after:
            # The kernel ends a process that writes past this limit, whichever library does the writing.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (HALF_THE_WEIGHTS, HALF_THE_WEIGHTS))


def _checksum(tensors: Iterable[Tensor]) -> int:
    return zlib.crc32(b"".join(tensor.detach().numpy().tobytes() for tensor in tensors))
