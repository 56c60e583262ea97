"""SpeechBrain's own integration examples, read from its source tree and run with our Brain as their base class."""

from __future__ import annotations

import contextlib
import os
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from brain_core import Brain

EPOCHS = 2
EPOCH_KEYS = ("N_epochs", "number_of_epochs")


def examples(source: Path) -> dict[str, Callable[[dict[str, Any]], Brain]]:
    """Find each example in a source tree that trains a Brain from a `main`, by its folder and file.

    That leaves out those with no Brain (augmentation, PLDA) and the test of sampling, whose loss is a constant.
    """
    folder = source.resolve() / "tests" / "integration"
    found: dict[str, Callable[[dict[str, Any]], Brain]] = {}
    for script in sorted(folder.glob("*/example_*.py")):
        code = script.read_text(encoding="utf-8")
        if "(sb.Brain)" in code and "def main(" in code:
            found[f"{script.parent.name}/{script.stem.removeprefix('example_')}"] = partial(run, script)
    if not found:
        raise FileNotFoundError(f"{folder} has no examples. Give a clone of SpeechBrain: its packages have no tests.")
    return found


def run(script: Path, settings: dict[str, Any]) -> Brain:
    """Run an example's `main` from a fixed seed, with the settings among its hparams, and return its Brain.

    It runs in a temporary working directory, so give any folder that you want to keep as an absolute path.
    """
    brains: list[Brain] = []

    def build(brain_class: type[Brain], *args: Any, **kwargs: Any) -> Brain:
        brains.append(brain_class(*args, **kwargs))
        return brains[-1]

    example = load(script)
    example["load_hyperpyyaml"] = partial(load_hparams, settings=settings)
    example["print"] = lambda *_, **__: None
    for name, value in list(example.items()):
        if isinstance(value, type) and issubclass(value, Brain):
            example[name] = partial(build, value)

    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with scratch_directory():
        example["main"]()
    (brain,) = brains
    return brain


def load(script: Path) -> dict[str, Any]:
    """Return the script's globals, with `sb.Brain` swapped for ours and without its assertions about the loss."""
    import speechbrain

    example: dict[str, Any] = {"__name__": script.stem, "__file__": str(script)}
    code = compile(script.read_bytes(), script, "exec", dont_inherit=True, optimize=1)
    with mock.patch.object(speechbrain, "Brain", Brain):
        exec(code, example)
    return example


def load_hparams(stream: IO[str], settings: dict[str, Any]) -> dict[str, Any]:
    from hyperpyyaml import load_hyperpyyaml

    with mock.patch("speechbrain.nnet.losses.transducer_loss", cpu_transducer_loss):
        hparams = load_hyperpyyaml(stream)
    epochs = {key: min(hparams[key], EPOCHS) for key in EPOCH_KEYS if key in hparams}
    return {**hparams, **epochs, **settings}


def cpu_transducer_loss(
    logits: Tensor, targets: Tensor, frame_shares: Tensor, target_shares: Tensor, blank_index: int, **_: Any
) -> Tensor:
    """The transducer loss in plain torch, as a mean over examples. SpeechBrain 1.1.2 has one only for CUDA."""
    losses = []
    for scores, labels, frame_share, target_share in zip(logits, targets, frame_shares, target_shares, strict=True):
        frames, count = round(float(frame_share) * len(scores)), round(float(target_share) * len(labels))
        log_probs = scores[:frames].log_softmax(-1)
        blanks = log_probs[..., blank_index]
        waited = blanks.cumsum(0) - blanks
        reached = waited[:, 0]  # For each frame, the log-probability of being there with the labels so far.
        for position, label in enumerate(labels[:count]):
            emitted = reached + log_probs[:, position, label]
            reached = waited[:, position + 1] + (emitted - waited[:, position + 1]).logcumsumexp(0)
        losses.append(-reached[-1] - blanks[-1, count])
    return torch.stack(losses).mean()


@contextlib.contextmanager
def scratch_directory() -> Iterator[None]:
    """Work in a temporary directory, since some examples name an output folder under the current one."""
    previous = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(previous)
