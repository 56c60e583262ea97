"""Running a program, and collecting what the checks say of it."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from brain_core import Brain

Program = Callable[[dict[str, Any]], Brain]


class Outcome(NamedTuple):
    """What has come of one run.

    Attributes:
        findings: The message of each, by name.
        failures: The error of each check that has failed in itself.
        state: The last weights and buffers, the random state, and every validation loss.
    """

    findings: dict[str, str]
    failures: dict[str, BaseException]
    state: list[torch.Tensor]

    def has_the_bits_of(self, other: Outcome) -> bool:
        return len(self.state) == len(other.state) and all(map(torch.equal, self.state, other.state))


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.findings: dict[str, str] = {}
        self.failures: dict[str, BaseException] = {}

    def emit(self, record: Any) -> None:
        if hasattr(record, "finding"):
            self.findings[record.finding] = record.getMessage()
        elif hasattr(record, "failed_check"):
            self.failures[record.failed_check] = record.exc_info[1]


class _Scores:
    def __init__(self) -> None:
        self.losses: list[torch.Tensor] = []

    def log_metrics(self, metrics: dict[str, float], step: int) -> None:
        if "valid/loss" in metrics:
            self.losses.append(torch.tensor(metrics["valid/loss"], dtype=torch.float64))


@contextlib.contextmanager
def collecting() -> Iterator[_Collector]:
    """Collect the findings of the block's fits."""
    logger = logging.getLogger("brain_core")
    collector = _Collector()
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(logger.removeHandler, collector)
        logger.setLevel(logging.DEBUG)
        logger.addHandler(collector)
        yield collector


def run(program: Program, **settings: Any) -> Outcome:
    scores = _Scores()
    with collecting() as collector, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        brain = program({"noprogressbar": True, "loggers": [scores], **settings})
    state = [*brain.modules.parameters(), *brain.modules.buffers(), torch.get_rng_state(), *scores.losses]
    return Outcome(collector.findings, collector.failures, state)
