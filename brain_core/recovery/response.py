"""What happens when a guard raises the alarm."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from brain_core.callback import Batches, BuiltIn, Priority
from brain_core.checkpoints.errors import NonFiniteState
from brain_core.checkpoints.finiteness import Baseline
from brain_core.checkpoints.wrappers import plain_state
from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.guards.guard import Alarm, TrainingDiverged
from brain_core.host import to_host
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.recovery.diagnosis import (
    FailedStep,
    Failure,
    attempt,
    diagnose_state,
    diagnose_step,
    nonfinite_optimizer_state,
)
from brain_core.recovery.divergence import BadStart, Damaged, Trials
from brain_core.recovery.futility import FUTILE, holds_bad_data
from brain_core.recovery.incidents import Incidents
from brain_core.recovery.replay import replaying, take_over
from brain_core.recovery.rerun import SavedWindow
from brain_core.recovery.rollback import Rewinder, SearchOver
from brain_core.resume.fits import Fits
from brain_core.resume.saves import Saves
from brain_core.rng import capture_rng, preserved_rng
from brain_core.signals import uninterrupted
from brain_core.stage import Stage
from brain_core.update.window import Window

#: A guard's alarm, and a save that has found state which is not finite, whoever asked for it.
ALARMS = (Alarm, NonFiniteState)
_ARMED_STEPS = 100
# A short run may skip all its updates and be sound, as while fp16 looks for its loss scale.
_MOST_OPENING_SKIPS = 30
_UNREPAIRED = "Training has failed: the weights were damaged, and no rollback has led to better ones."


class AlarmResponse(BuiltIn):
    """Explains an alarm, recovers from it if there is a ``rewinder``, and otherwise stops the run."""

    priority = Priority.ALARMS

    def __init__(
        self, context: RunContext, trials: Trials, rewinder: Rewinder | None, saves: Saves, fits: Fits
    ) -> None:
        self._context = context
        self._trials = trials
        self._concluded_at: int | None = None
        self._event = context.event
        self._rewinder = rewinder
        self._saves = saves
        self._fits = fits
        self._incidents = Incidents(context)
        self._baseline = Baseline(context.modules)
        # For an exact rerun of the window in progress: the random state before each batch, and a copy of each.
        self._rng: list[dict[str, Any]] = []
        self._copies: list[Any] = []
        self._skips = 0
        self._armed_steps = 0  # For how many more steps the random state is kept.

    @property
    def is_searching(self) -> bool:
        """Whether a search for a learning rate is under way."""
        return self._rewinder is not None and self._rewinder.is_searching

    def before_fit(self, start_fit: Callable[[], None]) -> None:
        """Called first in ``fit``, before anything is loaded or written. A replay may not return from it."""
        fit = self._incidents.count_fit()
        if replaying():
            take_over(self._context, fit, start_fit)

    def on_fit_start(self, run: Run) -> None:
        self._baseline.accept(plain_state(run.modules))
        self._concluded_at = None

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        yield self._keeping_evidence(batches) if stage is Stage.TRAIN else batches
        if stage is Stage.TRAIN:
            self._inspect_modules()
            if self._context.loop.is_last_epoch:  # A repair then comes before the last validation and save.
                self._conclude()

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        """A fit that returns has weights that are finite, and not known to be grossly damaged."""
        if error is not None:
            return
        self._inspect_modules()
        self._refuse_idle_fit()
        has_other_weights = self._conclude()
        if self._rewinder is not None and (loss := self._rewinder.fatal_loss()):
            self._context.damage.blame(0, 0)
            self._event("alarm", loss)
            self._stop(loss)
        if has_other_weights and self._saves.checkpointer is not None:
            self._saves.save()

    @contextlib.contextmanager
    def answering(self) -> Iterator[None]:
        """Answer an alarm from the block. An alarm in a test is left to the enclosing fit, if there is one."""
        try:
            yield
        except ALARMS as alarm:
            if self._context.loop.frame.stage is Stage.TEST:
                raise
            self.answer(alarm)

    def answer(self, cause: Alarm | NonFiniteState, window: Window | None = None) -> None:
        """Return if training can go on. Raise :class:`TrainingDiverged` if not."""
        now = self._context.counters.global_step
        alarm = cause if isinstance(cause, Alarm) else Alarm(f"Training diverged by step {now}: {cause}")
        with self._context.spans.span("alarm"), uninterrupted():
            window = window if alarm.record is not None else None
            self._context.driver.abort()
            with preserved_rng(self._context.mesh.device):
                explained = attempt(lambda: self._explain(alarm, window))
            if isinstance(explained, Failure):
                explained = f"{alarm}\nThere is no diagnosis ({explained.text}).", ""
            message, incident = explained
            self._event("alarm", message + incident)
            was_finite = alarm.record is None or alarm.record.is_finite
            data_is_bad = alarm.blames_data or (
                window is not None and not was_finite and holds_bad_data(window.batches)
            )
            if not data_is_bad:
                self._blame(alarm)
            if self._rewinder is not None:
                outcome = self._rewinder.recover(alarm, bad_data=data_is_bad)
                message += f"\n{outcome.message}"
                if outcome.to_step is not None:
                    self._trials.forget_reference()
                    self._event("rollback", outcome.message, to_step=outcome.to_step)
                    if was_finite or not self._rewinder.futility.is_futile():
                        logger.warning(message + incident)
                        return
                    message += f"\n{FUTILE}"
            self._stop(str(alarm), message.removeprefix(str(alarm)) + incident)

    def _conclude(self) -> bool:
        """Judge the last weights, once, and return whether others have been put in their place."""
        counters = self._context.counters
        if self._concluded_at == counters.global_step:
            return False
        self._concluded_at = counters.global_step
        try:
            self._trials.judge_ending()
            is_replaced = False
        except Damaged as alarm:
            self.answer(alarm)
            is_replaced = True
        if self._rewinder is not None and self._rewinder.prove_repair():
            self._trials.forget_reference()
            is_replaced = True
            if self._context.guards.divergence.shows_damage:
                self._event("alarm", _UNREPAIRED)
                self._stop(_UNREPAIRED)
        return is_replaced

    def _blame(self, alarm: Alarm) -> None:
        """Note which steps' checkpoints the alarm speaks against. For non-finite values, that takes a trial."""
        context = self._context
        now = context.counters.global_step
        since = now if alarm.since is None else alarm.since
        is_nonfinite = alarm.record is not None and not alarm.record.is_finite
        if isinstance(alarm, Damaged) or (is_nonfinite and self._trials.blames_weights()):
            suspicion = context.guards.divergence.suspect(since)
            context.damage.blame(suspicion.onset, suspicion.noticed)
            alarm.since = min(since, suspicion.onset) if suspicion.rises else alarm.since
        elif isinstance(alarm, BadStart):  # Only the very first loss came from sound weights.
            context.damage.blame(since + 1, since + 1)
        elif not is_nonfinite:
            context.damage.blame(since + 1, now + 1)

    def _stop(self, cause: str, details: str = "") -> NoReturn:
        raise TrainingDiverged("\n".join(filter(None, [cause, self._saves.retreat()])) + details) from None

    def _refuse_idle_fit(self) -> None:
        """A guard of the user's may skip without limit, but a fit in which it lets no update through has failed."""
        steps = self._fits.idle_steps(self._context.counters)
        if steps > max(_MOST_OPENING_SKIPS, self._context.options.nonfinite_patience):
            raise TrainingDiverged(
                f"Training has failed: the guards have skipped all {steps} updates, so this fit has learnt nothing. "
                "Mend the cause that their warnings name, or loosen the guard. Then give the run more epochs, or a "
                "new output folder."
            )

    def _inspect_modules(self) -> None:
        """Finite losses and gradients can still leave a weight or a buffer that is not."""
        faults = gather_from_ranks(self._baseline.fault(plain_state(self._context.modules)))
        if fault := next(filter(None, faults), None):
            step = self._context.counters.global_step
            self.answer(
                Alarm(
                    f"Training diverged by step {step}: {fault[0]!r} has come to hold {fault[1]}, though no loss or "
                    "gradient showed it. Look for huge values in the data, such as fill values, and for an "
                    "optimizer's eps of 0."
                )
            )

    def _keeping_evidence(self, batches: Batches) -> Iterator[Any]:
        """Keep what it takes to rerun a window exactly.

        Unless patience is 0, an alarm for non-finite values follows a skip, so a healthy run keeps nothing.
        """
        counters = self._context.counters
        driver = self._context.driver
        follows_skip = False
        for batch in batches:
            if driver.window is None and (self._rng or counters.skipped_steps != self._skips):
                follows_skip = counters.skipped_steps != self._skips
                self._skips = counters.skipped_steps
                self._armed_steps = _ARMED_STEPS if follows_skip else self._armed_steps - 1
                self._rng = []
                self._copies = []
            if follows_skip:  # On the CPU the transfer makes no copy, and the step may write to its batch.
                self._copies.append(BatchView(batch.stand_in if type(batch) is Gap else batch).copy())
            if self._armed_steps > 0 or not self._context.options.nonfinite_patience:
                self._rng.append(capture_rng(self._context.mesh.device))
            yield batch

    def _explain(self, alarm: Alarm, window: Window | None) -> tuple[str, str]:
        """The alarm with its diagnosis, and the lines on its bundle. Both are the same on every rank."""
        if isinstance(alarm, SearchOver):  # It was planned, so there is nothing to explain.
            return str(alarm), ""
        context = self._context
        step = None
        if window is None or alarm.record is None:
            modules = context.modules
            diagnosis = diagnose_state(modules, lambda: nonfinite_optimizer_state(modules, context.optimizers.named))
        else:
            saved = SavedWindow(
                batches=self._copies or window.batches,
                weights=window.weights,
                last_batch=context.loop.frame.step,
                rng=self._rng if len(self._rng) == len(window.batches) else None,
                size=window.size,
                divisor=window.divisor,
                updates=sum(bool(update.record.optimizers) for update in window.updates),
            )
            step = FailedStep(alarm.record, saved, bool(self._copies), to_host([loss.value for loss in window.judged]))
            diagnosis = diagnose_step(context, step, window.updates[-1].stats.bad_ranks)
        message = f"{alarm}\n{diagnosis.text}"
        return message, self._incidents.write(step, diagnosis, message)
