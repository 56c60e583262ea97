"""What is trained: a model, its data and its optimizer, built the same in every process."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from recipes.language_model import corpus
from recipes.language_model.model import ByteTransformer

Batch = tuple[Tensor, Tensor]
HPARAMS = Path(__file__).parents[2] / "hparams" / "language_model.yaml"
DISTINCT_BATCHES = 256


@dataclasses.dataclass
class Task:
    model: nn.Module
    batches: list[Batch]
    loss: Callable[[Tensor, Tensor], Tensor] = nn.functional.mse_loss
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    max_grad_norm: float = 5.0


@dataclasses.dataclass(frozen=True)
class Workload:
    """A task and how it is timed.

    Attributes:
        turn: Steps that a contender takes before the next one has the machine.
        turns: Turns in a round. A round spans 20 steps or more, so that it includes work done every few steps.
        rounds: Rounds in one set of processes.
    """

    title: str
    build: Callable[[], Task]
    turn: int
    turns: int
    rounds: int
    ranks: int = 1

    def task(self, device: str = "cpu") -> Task:
        """For an accelerator the batches are pinned, so that the host need not wait for their transfer."""
        torch.manual_seed(0)
        task = self.build()
        if device != "cpu":
            task.batches = [(inputs.pin_memory(), targets.pin_memory()) for inputs, targets in task.batches]
        return task


def regression(width: int, *layers: nn.Module) -> Task:
    batches = [(torch.randn(32, width), torch.randn(32, 1)) for _ in range(DISTINCT_BATCHES)]
    return Task(nn.Sequential(*layers, nn.Linear(width, 1)), batches)


def mlp(width: int, depth: int) -> Task:
    return regression(width, *(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def fused(build: Callable[[], Task]) -> Task:
    task = build()
    return dataclasses.replace(task, optimizer=functools.partial(task.optimizer, fused=True))


class NormBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.BatchNorm1d(width)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.1 * torch.tanh(self.norm(self.linear(x)))


def batchnorm_blocks() -> Task:
    return regression(64, *(NormBlock(64) for _ in range(24)))


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def language_model(**overrides: float) -> Task:
    """The recipe's model, batch and text, at a constant learning rate: its schedule's value a quarter into warm-up."""
    # Only the file's plain numbers are needed, and a machine with a GPU may have no YAML parser.
    hparams = dict(re.findall(r"^ *(\w+): ([\d.]+)$", HPARAMS.read_text(), re.MULTILINE)) | overrides
    context = int(hparams["context"])
    size = int(hparams["batch_size"])
    model = ByteTransformer(context, *(int(hparams[name]) for name in ("width", "layers", "heads")))
    text = torch.frombuffer(bytearray(corpus.read_text(None)), dtype=torch.uint8).unfold(0, context + 1, 1)
    windows = [text[torch.randint(len(text), (size,))].long() for _ in range(DISTINCT_BATCHES)]
    batches = [(window[:, :-1].contiguous(), window[:, 1:].contiguous()) for window in windows]
    optimizer = functools.partial(torch.optim.AdamW, lr=float(hparams["lr"]) / 4)
    return Task(model, batches, next_byte_loss, optimizer, float(hparams["max_grad_norm"]))


def image_classifier(nan_share: float = 0.0, clean_steps: int = 0) -> Task:
    """Two hidden layers with BatchNorm, on batches of 256 random images of 28 by 28 pixels.

    After ``clean_steps`` batches, each example has a NaN pixel with the chance ``nan_share``.
    """
    hidden = [(nn.Linear(size, 512), nn.BatchNorm1d(512), nn.ReLU()) for size in (784, 512)]
    model = nn.Sequential(nn.Flatten(), *hidden[0], *hidden[1], nn.Linear(512, 10))
    images, labels = torch.rand(100, 256, 28, 28), torch.randint(10, (100, 256))
    clean = list(zip(images[:clean_steps].clone(), labels[:clean_steps], strict=True))
    images[:, :, 14, 14].masked_fill_(torch.rand(labels.shape) < nan_share, torch.nan)
    # Long enough for a timed run, which would otherwise come round to the clean ones again.
    return Task(model, clean + 10 * list(zip(images, labels, strict=True)), nn.functional.cross_entropy)


def with_tensors(count: int) -> Workload:
    """A deep and narrow model of ``count`` parameter tensors."""
    return Workload(f"{count} tensors", functools.partial(mlp, 8, count // 2 - 1), max(1000 // count, 1), 20, 1)


tiny_mlp, wide_mlp = functools.partial(mlp, 32, 1), functools.partial(mlp, 1024, 4)
WORKLOADS = {
    "tiny": Workload("tiny MLP", tiny_mlp, turn=50, turns=4, rounds=4),
    "batchnorm": Workload("24 BatchNorm blocks", batchnorm_blocks, turn=4, turns=5, rounds=3),
    "wide": Workload("wide MLP", wide_mlp, turn=2, turns=10, rounds=2),
    "fused": Workload("wide MLP, fused AdamW", functools.partial(fused, wide_mlp), turn=2, turns=10, rounds=2),
    "language": Workload("language model", language_model, turn=2, turns=10, rounds=2),
    "ddp": Workload("language model, two DDP ranks", language_model, turn=2, turns=10, rounds=2, ranks=2),
}
# The recipe's model leaves a GPU mostly idle. A wait costs most where the host and the device are about equally busy.
larger_model = functools.partial(language_model, context=256, width=512, layers=6, heads=8, lr=0.001)
LARGER = Workload("language model of 19M weights, fused AdamW", functools.partial(fused, larger_model), 2, 10, 2)
IMAGES = Workload("image MLP at batch size 256", image_classifier, turn=2, turns=150, rounds=1)


def workloads_for(device: str) -> dict[str, Workload]:
    """A turn ends with a wait for the device. So turns on an accelerator are long, or every contender would wait."""
    if device == "cpu":
        return WORKLOADS
    alone = {name: each for name, each in WORKLOADS.items() if each.ranks == 1} | {"larger": LARGER}
    return {name: dataclasses.replace(each, turn=25, turns=1, rounds=7) for name, each in alone.items()}
