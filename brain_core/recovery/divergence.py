"""Making the trials that ``DivergenceGuard`` asks for, and raising its alarms."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from statistics import fmean

from brain_core.callback import Batches, BuiltIn, Priority
from brain_core.context import RunContext
from brain_core.guards import evidence
from brain_core.guards.evidence import GROSS
from brain_core.guards.guard import Alarm
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.records import Step, Update
from brain_core.recovery.hard_steps import HardSteps
from brain_core.recovery.reference import Reference
from brain_core.recovery.trial import Prober
from brain_core.stage import Stage
from brain_core.state.closures import holds_iterator

# The least growth of the weights that shows a bad start.
_GROWTH = 4.0

_ADVICE = "Lower the learning rate or lengthen its warm-up"
_IF_MEANT = "If this is meant, give DivergenceGuard more patience or tolerance"


class Damaged(Alarm):
    """A trial has shown that the weights are worse than earlier ones."""


class BadStart(Alarm):
    """The first updates have blown the weights up, and a trial has shown that they have learnt little."""


class Trials(BuiltIn):
    """Keeps the reference, and probes the steps that the guard suspects.

    Args:
        can_reach: Whether a rollback could go back to before a step, or ``None`` if the run makes no rollbacks.
    """

    priority = Priority.TRIALS

    def __init__(
        self, context: RunContext, reference: Reference, prober: Prober, can_reach: Callable[[int], bool] | None
    ) -> None:
        self._context = context
        self._guard = context.guards.divergence
        self._reference = reference
        self._prober = prober
        self._can_reach = can_reach
        self._is_on = self._guard.is_on

    def needs_saving(self) -> bool:
        """Whether a resume needs the reference, and cannot take the checkpoint's weights for it. All ranks must ask."""
        # A rollback must come out the same with or without a resume.
        is_exact = self._can_reach is not None and self._context.folder is not None
        reference = self._reference
        return bool(reference.copies) and (is_exact or self._guard.suspicion is not None or reference.have_jumped())

    def on_fit_start(self, run: Run) -> None:
        if not self._guard.history.count:
            self._reference.clear()

    def on_update(self, run: Run, update: Update) -> None:
        """The update's loss vouches for the weights as they are now, before it changes them."""
        guard = self._guard
        reference = self._reference
        if not reference.copies:
            if self._is_on:
                self._renew(update.record.step)
        elif guard.history.count >= guard.schedule.renewal and guard.wants_reference():
            self._renew(update.record.step)
        elif reference.frozen:
            reference.follow_thawing()

    def on_step_end(self, run: Run, step: Step) -> None:
        guard = self._guard
        prober = self._prober
        if prober.copies:
            step = prober.with_copies(step)
        if not (step.updates and self._reference.copies):
            return
        number = self._context.loop.frame.step
        prober.recent.append((step, number))
        prober.hard.note(step, number, guard.history)
        if step.alarmed:
            return
        if guard.start.signs:
            self._try_start()
        elif guard.history.count >= guard.start.due_at:
            self._look_at_start()
        if guard.suspicion is not None:
            self._try_rise()

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._prober.recent.clear()
        self._prober.hard = HardSteps()
        self._prober.forget_modes()
        if error is not None:
            return
        for warning in self._context.guards.giants.warnings:
            logger.warning(warning)
        if (suspicion := self._guard.suspicion) and suspicion.lost > GROSS / 4 and self._guard.is_raised:
            message = f"This run ends worse than it has been: {suspicion.finding}. {_ADVICE}, or train for longer."
            logger.warning(message)
            self._context.event("warning", message)

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        if stage is Stage.TRAIN:
            self._prober.forget_modes()
        yield self._prober.watching(batches) if stage is Stage.TRAIN and self._is_on else batches
        if stage is Stage.TRAIN and not self._context.loop.is_nested:
            self._prober.note_modes()

    def forget_reference(self) -> None:
        """Other weights have been restored. They become the reference at their first update."""
        self._reference.clear()
        self._prober.hard = HardSteps()

    def judge_ending(self) -> None:
        """After the last update, raise the alarm for gross damage."""
        have_jumped = bool(self._reference.copies and self._prober.recent) and self._reference.have_jumped()
        if (have_jumped or self._guard.is_raised) and self._try_recent(have_jumped=have_jumped):
            raise self._alarm("The run has ended with these weights")
        if self._reference.copies and self._can_reach is None:  # Rollback would have started such a run over.
            self._try_relapse()

    def blames_weights(self) -> bool:
        """After an alarm for values that are not finite, whether the weights are shown to be damaged."""
        return self._guard.suspicion is not None and self._try_recent(have_jumped=self._reference.have_jumped())

    def _can_roll_back(self, step: float) -> bool:
        return self._can_reach is not None and step < math.inf and self._can_reach(int(step))

    def _renew(self, step: int) -> None:
        guard = self._guard
        self._reference.take()
        guard.note_reference()
        groups = (group for each in self._context.optimizers.named.values() for group in each.param_groups)
        if any(group.get("maximize") for group in groups):  # Some weights are trained to raise the loss.
            guard.history.take_for_surrogate()
        if not guard.start.first_step:
            guard.start.first_step = step
            guard.start.sizes = self._reference.of_matrices(self._reference.sizes)

    def _try_rise(self) -> None:
        guard = self._guard
        brain = self._context.brain
        if holds_iterator(brain, brain.hparams):  # Each pass may use up an item, so only an explosion is worth it.
            guard.history.take_for_surrogate()
        if guard.wants_probe():
            guard.add_probe(self._prober.probe_latest(self._reference.values()))
        if guard.is_trial_over and guard.end_trial(
            have_jumped=self._reference.have_jumped(), can_roll_back=self._can_roll_back(guard.sound_until())
        ):
            raise self._alarm("It is not coming back")

    def _try_recent(self, *, have_jumped: bool) -> bool:
        guard = self._guard
        old = self._reference.values()
        probes = self._prober.probe_recent(old, have_jumped=have_jumped, needs_blank=guard.shows_damage)
        return guard.judge_at_once(probes, have_jumped=have_jumped)

    def _try_relapse(self) -> None:
        guard = self._guard
        history = guard.history
        if history.count < guard.patience * guard.window or not guard.start.looks_failed(history):
            return
        if not guard.start.has_grown(self._matrix_sizes(), self._growth_bar()):
            return
        probes = self._prober.probe_recent(self._reference.values(), needs_blank=True)
        if not probes or not all(each.is_comparable and math.isfinite(each.blank) for each in probes):
            return
        present = fmean(each.present for each in probes)
        blank = evidence.mean_blank(probes, history.first)
        if guard.start.is_untrained(history, present, blank):
            guard.suspect(history.lowest_at).finding = (
                f"the loss was lowest by step {history.lowest_at}, at {history.lowest:.4g}. On the last batches the "
                f"present weights have {present:.4g}, and untrained ones have {blank:.4g}"
            )
            raise self._alarm("The weights have grown severalfold")

    def _matrix_sizes(self) -> dict[str, float]:
        return self._reference.of_matrices(self._reference.present_sizes())

    def _growth_bar(self) -> float:
        return max(_GROWTH, _GROWTH * self._guard.tolerance / GROSS)

    def _look_at_start(self) -> None:
        guard = self._guard
        start = guard.start
        sizes = self._matrix_sizes()
        bar = self._growth_bar()
        has_risen = start.first_step + guard.window <= guard.sound_until() < math.inf
        start.look(guard.history, sizes, bar, is_eager=self._can_roll_back(start.first_step), has_risen=has_risen)

    def _try_start(self) -> None:
        guard = self._guard
        start = guard.start
        probe = self._prober.probe_latest(self._reference.values(), needs_blank=True)
        if probe is None or not probe.is_comparable:
            start.end()
            return
        can_repair = self._can_roll_back(start.first_step)
        blank = evidence.mean_blank([probe], guard.history.first)
        signs = start.confirm(guard.history, probe.present, blank, is_eager=can_repair)
        if signs and (can_repair or start.windows >= guard.patience):
            cure = "" if can_repair else " Lower it tenfold or more, or let Rollback as recovery find one."
            raise BadStart(
                f"Training diverged by step {self._context.counters.global_step}: {signs}. The learning rate is "
                f"probably far too high from the first step.{cure} {_IF_MEANT}.",
                since=start.first_step,
            )

    def _alarm(self, outlook: str) -> Damaged:
        suspicion = self._guard.suspicion
        assert suspicion is not None
        cure = _ADVICE if self._can_reach else f"{_ADVICE}, or let Rollback as recovery repair such a run"
        return Damaged(
            f"Training diverged by step {self._context.counters.global_step}: {suspicion.finding}. {outlook}. {cure}. "
            f"{_IF_MEANT}.",
            since=suspicion.onset,
        )
