"""The job: a language model on Python's own source, with faults that every trainer meets at the same batches."""

import copy
import dataclasses
import math
import os
import random
import signal
import sysconfig
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from recipes.language_model.model import ByteTransformer

FAULTS = {
    "dirty": "1% of dirty examples",
    "memory": "one batch in 50 out of memory",
    "kills": "five kills",
    "hang": "a hang",
    "burst": "a burst of too high a rate",
}
CONTEXT, BATCH_SIZE, HELD_OUT = 64, 16, 256
LEARNING_RATE, WARM_UP, MAX_GRAD_NORM = 0.004, 100, 1.0
BURST_BATCHES, BURST_FACTOR = 20, 100
LIMIT = 2  # A run that needs more than this many times the job's batches has failed.

Batch = tuple[Tensor, Tensor, Tensor]  # Each example's bytes, its weight in the loss, and its index.


@dataclasses.dataclass(frozen=True)
class Job:
    """What is to be reached, and what goes wrong on the way.

    Attributes:
        target: The held-out loss at which the model counts as trained.
        batches: About how many a healthy run needs. The faults are spread over them.
        timeout: The seconds without progress after which a run counts as hung.
    """

    faults: tuple[str, ...] = ()
    target: float = 1.5
    batches: int = 2000
    timeout: float = 5.0
    seed: int = 0
    width: int = 96

    def places(self, fault: str, count: int, among: range) -> list[int]:
        """Where the fault strikes. That does not depend on which others are on."""
        return random.Random(f"{self.seed} {fault}").sample(among, count) if fault in self.faults else []


class News(NamedTuple):
    """What the supervisor hears at the start of each batch.

    Attributes:
        loss: The held-out loss, if it was measured.
        pace: The seconds that a fixed piece of work has taken, if it was done. It shows the machine's speed just now.
        measuring: The seconds spent on those two.
    """

    number: int
    loss: float | None
    pace: float | None
    measuring: float


class Examples(Dataset[Batch]):
    """Random windows of the text, in the order in which they are trained on. A dirty one has a weight of NaN."""

    def __init__(self, text: Tensor, count: int, dirty: Iterable[int] = ()) -> None:
        self.windows = text.unfold(0, CONTEXT + 1, 1)
        self.starts, self.weights = torch.randint(len(self.windows), (count,)), torch.ones(count)
        self.weights[list(dirty)] = torch.nan

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Batch:
        return self.windows[self.starts[index]].long(), self.weights[index], torch.tensor(index)


def read_source() -> tuple[Tensor, Tensor]:
    """The modules at the top of the standard library: nine in ten to train on, and the rest held out."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parts = [each for each in files if each not in files[::10]], files[::10]
    train, held_out = (bytearray().join(path.read_bytes() for path in part) for part in parts)
    return torch.frombuffer(train, dtype=torch.uint8), torch.frombuffer(held_out, dtype=torch.uint8)


class Task:
    """The model, data and loss that a trainer is given.

    Args:
        furthest: The last batch that an earlier process came to. A kill or a hang strikes only the first time.
    """

    def __init__(self, job: Job, furthest: int, report: Callable[[News], None]) -> None:
        self.job, self._furthest, self._report = job, furthest, report
        self._number, self._next_look = -1, 0
        batches, examples = range(LIMIT * job.batches), range(LIMIT * job.batches * BATCH_SIZE)
        middle = range(job.batches // 10, job.batches * 8 // 10)
        self._long = set(job.places("memory", len(batches) // 50, batches))
        self._kills, self._hangs = job.places("kills", 5, middle), job.places("hang", 1, middle)
        self._burst = {start + each for start in job.places("burst", 1, middle) for each in range(BURST_BATCHES)}

        torch.manual_seed(job.seed)
        train, held_out = read_source()
        self.model = ByteTransformer(CONTEXT, width=job.width, layers=3, heads=4)
        self._yardstick = copy.deepcopy(self.model)
        self.train = Examples(train, len(examples), job.places("dirty", len(examples) // 100, examples))
        self._held_out = torch.utils.data.default_collate(list(Examples(held_out, HELD_OUT)))

    def make_optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        self._optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0.1)
        return self._optimizer

    def loss(self, batch: Batch) -> Tensor:
        """The forward pass and the loss, of a batch or of any part of one."""
        number = int(batch[2][0]) // BATCH_SIZE
        if number != self._number:
            self._begin(number)
        rate = LEARNING_RATE * min((number + 1) / WARM_UP, math.sqrt(WARM_UP / (number + 1)))
        self._optimizer.param_groups[0]["lr"] = rate * (BURST_FACTOR if number in self._burst else 1)
        loss = self._loss(batch)
        if number in self._long and len(batch[0]) > BATCH_SIZE // 2:  # Memory peaks at the forward pass's end.
            raise torch.OutOfMemoryError("Out of memory: only half of this batch fits.")
        return loss

    def _loss(self, batch: Batch) -> Tensor:
        tokens, weights, _ = batch
        losses = nn.functional.cross_entropy(
            self.model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
        )
        return (losses.view(len(tokens), -1).mean(1) * weights).mean()

    def _begin(self, number: int) -> None:
        self._number, start, held_out, pace = number, time.monotonic(), None, None
        if number % 5 == 4:  # Nothing is measured just after a save, which would go on for free.
            with torch.no_grad():
                self._yardstick(self._held_out[0][:BATCH_SIZE, :-1])
            pace = time.monotonic() - start
        if number % 10 == 9 and number >= self._next_look:
            with torch.no_grad():
                held_out = float(self._loss(self._held_out))
            # The nearer the target, the sooner the next look. Within the loss's noise of it, none is left out.
            self._next_look = number + int(min(self.job.batches // 10, 3000 * (held_out - self.job.target - 0.02)))
        self._report(News(number, held_out, pace, time.monotonic() - start))
        if number > self._furthest and number in self._kills:
            os.kill(os.getpid(), signal.SIGKILL)
        if number > self._furthest and number in self._hangs:
            threading.Event().wait()
