"""Giving the same batches to the present weights and to others."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brain_core.checkpoints.modes import set_modes
from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.shards import local_part
from brain_core.guards.evidence import PROBES, Probe
from brain_core.logs import logger
from brain_core.records import Step
from brain_core.recovery.constants import Constants, are_the_same
from brain_core.recovery.diagnosis import Failure, attempt, first_failure
from brain_core.recovery.hard_steps import HardSteps
from brain_core.recovery.lockstep import in_lockstep
from brain_core.recovery.rerun import SavedWindow, rerun
from brain_core.rng import generator_state, set_generator_state
from brain_core.state.closures import hidden_generators
from brain_core.torch_private import version_of

Weights = Mapping[Tensor, Tensor]

# Blank weights are the old ones times this. With zeros a model may divide 0 by 0, which on a GPU can end the process.
_BLANK = 1e-3
# The blank pass is needed only if the old weights win by this factor, so a healthy run seldom gets it.
_WIN = 1.02
# Something was learnt of a batch if blank weights lose this many times as much on it.
_LEARNT = 1.1


class _Pass(NamedTuple):
    """One rank's loss and gradient norm, and the fingerprint of the constants that they came from."""

    loss: float
    grad_norm: float
    constants: list[float]


class Prober:
    """Reruns recent steps under other weights, and leaves no trace. Every rank must make the same calls.

    Attributes:
        recent: The latest steps, each with the number of its last batch. Their batches are not copied,
            unless the step writes to them. No checkpoint has them.
        copies: Those of the window in progress, in that case.
        hard: Earlier steps whose loss stood out.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.recent: collections.deque[tuple[Step, int]] = collections.deque(maxlen=PROBES)
        self.hard = HardSteps()
        self._modes: list[tuple[torch.nn.Module, bool]] = []
        self._has_warned = False
        self.copies: list[Any] = []

    def watching(self, batches: Iterator[Any]) -> Iterator[Any]:
        """The stage's batches. If the step writes to the first, as it may on the CPU, each later one is copied."""
        self.copies = []
        for first in itertools.islice(batches, 1):
            tensors = [array for _, array in BatchView(first).arrays() if isinstance(array, Tensor)]
            versions = [*map(version_of, tensors)]
            yield first
            is_written_to = versions != [*map(version_of, tensors)]
            del first, tensors
            if not is_written_to:
                yield from batches
            for batch in batches if is_written_to else ():
                self.copies.append(BatchView(batch).copy())
                yield batch

    def with_copies(self, step: Step) -> Step:
        """The step with the ``copies`` for its batches, or with none if examples have been dropped from them."""
        copies = self.copies
        self.copies = []
        is_whole = len(copies) == len(step.batches) and not (step.updates and step.updates[-1].stats.dropped)
        return step._replace(batches=copies if is_whole else [])

    def note_modes(self) -> None:
        """Remember the modules' modes at the end of a training stage, for a probe after its validation."""
        self._modes = [(module, module.training) for module in self._context.modules.modules()]

    def forget_modes(self) -> None:
        self._modes = []

    def probe_latest(self, old: Weights, *, needs_blank: bool = False) -> Probe | None:
        """Compare the present weights with the ``old`` ones on the latest step, if its batches can tell."""
        step, number = self.recent[-1]
        return self._probe(step, number, old, _training_loss(step), needs_blank=needs_blank)

    def probe_recent(self, old: Weights, *, have_jumped: bool = False, needs_blank: bool = False) -> list[Probe]:
        """The probes of all the recent steps. If the weights ``have_jumped``, no loss may have shown that yet."""
        most = math.inf if have_jumped else max((_training_loss(step) for step, _ in self.recent), default=0.0)
        probes = (self._probe(step, number, old, most, needs_blank=needs_blank) for step, number in self.recent)
        return self._allow_for_easy_batches(list(filter(None, probes)), old)

    def _allow_for_easy_batches(self, probes: list[Probe], old: Weights) -> list[Probe]:
        """Correct the blank loss of each batch on which blank weights do as well as the ``old`` ones.

        Blank weights are perfect where all targets are zero, and beside them any sound model looks exploded. What an
        untrained model really loses shows on the hard steps. So such a batch gets the mean blank loss that the trial
        would have had with the hardest among its batches. A junk target, of which nothing was learnt, does not count.
        """
        if not any(each.blank <= each.old for each in probes):
            return probes
        tries = (self._probe(step, number, old, math.inf, needs_blank=True) for step, number in self.hard.steps)
        blanks = [
            each.blank for each in tries if each and _LEARNT * min(each.old, each.present) < each.blank < math.inf
        ]
        least = max([self.hard.unseen_loss, *blanks]) / PROBES
        return [each._replace(blank=max(each.blank, least)) if each.blank <= each.old else each for each in probes]

    def _probe(self, step: Step, number: int, old: Weights, most: float, *, needs_blank: bool = False) -> Probe | None:
        """The present loss counts up to ``most``: a rerun may be worse than training, as with a carried state."""
        context = self._context
        is_whole = step.batches and all(step.weights) and not any(type(batch) is Gap for batch in step.batches)
        if not all(gather_from_ranks(bool(is_whole and old and not context.driver.is_accumulating))):
            return None
        with context.spans.span("recovery"), contextlib.ExitStack() as stack:
            stack.callback(set_modes, [(module, module.training) for module, _ in self._modes])
            set_modes(self._modes)
            before = self._run(step, number, old)
            if before is None or not math.isfinite(sum(each.loss for each in before)):
                return None
            now = self._run(step, number, {weight: local_part(weight) for weight in old})
            if now is None:
                return None
            present = min(loss if math.isfinite(loss := _mean_loss(now)) else math.inf, most)
            needs_blank = needs_blank or present > _WIN * _mean_loss(before)
            blank = self._run(step, number, old, is_blank=True) if needs_blank else None
        return Probe(
            present=present,
            old=_mean_loss(before),
            blank=math.nan if blank is None else _mean_loss(blank),
            has_faded=math.hypot(*(each.grad_norm for each in now)) < math.hypot(*(each.grad_norm for each in before)),
            is_comparable=all(are_the_same(a.constants, b.constants) for a, b in zip(before, now, strict=True)),
        )

    def _run(self, step: Step, number: int, weights: Weights, *, is_blank: bool = False) -> list[_Pass] | None:
        """Each rank's pass, unless one has failed. A model may well refuse blank weights, so that is not reported."""
        context = self._context
        updates = [update.record for update in step.updates if update.record.optimizers]

        def work() -> _Pass:
            batches = [BatchView(batch).copy() for batch in step.batches]
            size = len(batches)
            saved = SavedWindow(batches, [1.0] * size, number, None, size, None, max(len(updates), 1))
            constants = Constants(context.modules.buffers())
            with in_lockstep(context.mesh), contextlib.ExitStack() as stack:
                for each in hidden_generators([context.brain, context.brain.hparams, *context.modules.modules()]):
                    stack.callback(set_generator_state, each, generator_state(each))
                result = rerun(
                    context,
                    saved,
                    loss_scale=step.updates[-1].record.loss_scale,
                    weights=weights,
                    around=_shrunk(weights) if is_blank else constants,
                )
            return _Pass(sum(map(abs, result.losses)) / size, result.grad_norm, constants.fingerprint())

        results = gather_from_ranks(attempt(work))
        if (failure := first_failure(results)) and not is_blank and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"A step cannot be run again to compare the weights with earlier ones ({failure}). Damage to the "
                "weights that leaves the loss finite may go unnoticed."
            )
        return None if failure else [each for each in results if not isinstance(each, Failure)]


@contextlib.contextmanager
def _shrunk(weights: Iterable[Tensor]) -> Iterator[None]:
    """The rerun puts the weights back."""
    for weight in weights:
        local_part(weight).data.mul_(_BLANK)
    yield


def _training_loss(step: Step) -> float:
    total = sum({abs(update.record.loss or 0.0) for update in step.updates})
    return total if math.isfinite(total) else math.inf


def _mean_loss(passes: list[_Pass]) -> float:
    return sum(each.loss for each in passes) / len(passes)
