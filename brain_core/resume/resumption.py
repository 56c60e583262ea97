"""The start of a fit: which of the run's fits it is, where it goes on, and what its command has changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from brain_core.callback import BuiltIn
from brain_core.checkpoints.checkpointer import place_of
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.wrappers import plain_names
from brain_core.context import RunContext
from brain_core.data.feed import Feed
from brain_core.distributed.collectives import broadcast
from brain_core.logs import announce, logger
from brain_core.resume.fits import Epochs, Fits
from brain_core.resume.identity import Difference, Identity, as_text, describe_differences
from brain_core.resume.loads import Loads
from brain_core.resume.mutable_options import MutableOptions
from brain_core.resume.position import ResumeState
from brain_core.resume.saves import Saves
from brain_core.resume.start_hooks import StartHooks
from brain_core.state.discovery import Kind
from brain_core.state.loop import is_counter


class Resumption:
    """Takes a fit through ``prepare``, the Brain's ``on_fit_start``, ``start`` and ``going_on``, in that order.

    Args:
        is_lifted: Given why the run was stopped, whether the command's settings now let it go on.
    """

    def __init__(
        self,
        context: RunContext,
        saves: Saves,
        loads: Loads,
        resume: ResumeState,
        start_hooks: StartHooks,
        options: MutableOptions,
        fits: Fits,
        identity: Identity,
        callbacks: Sequence[BuiltIn],
        is_lifted: Callable[[str], bool],
    ) -> None:
        self._context = context
        self._loop = context.loop
        self._saves = saves
        self._loads = loads
        self._resume = resume
        self._start_hooks = start_hooks
        self._options = options
        self._fits = fits
        self._identity = identity
        self._callbacks = callbacks
        self._is_lifted = is_lifted
        self._shapes: dict[str, Any] | None = None  # Of the weights, when this Brain last finished a fit.
        self._earlier_data: Mapping[str, Any] = {}
        self._counters: list[tuple[Any, int]] = []

    @contextlib.contextmanager
    def prepare(self, train: Any, valid: Mapping[str | None, Any]) -> Iterator[None]:
        """Note what the fit is given, and so which checkpoint ``on_fit_start`` is to load."""
        plan = self._loop.run.plan
        identity = self._identity
        checkpointer = self._saves.checkpointer
        if checkpointer is not None:
            identity.note_settings(vars(self._context.brain.hparams), checkpointer)
            others = (each for each in checkpointer.recoverables.values() if each is not plan.epochs)
            self._counters = [(each, each.current) for each in others if is_counter(each)]
        if checkpointer is not None or self._context.state.callbacks:
            self._earlier_data = identity.note_data(train, valid, self._context.mesh.ranks)
        counter = min(self._saves.names_of(plan.epochs), default=None)
        self._loads.choose_fit(Epochs.of(plan.epochs, counter, plan.options.optimizer_step_limit))
        try:
            yield
        finally:
            identity.release_data()

    def start(self) -> None:
        """Record the fit, and tell the callbacks if it follows another."""
        earlier = self._earlier_data or self._loads.loaded_identity.get("data", {})
        has_other_model = self._shapes not in (None, self._present_shapes())
        keys = [callback.metric_key for callback in self._callbacks]
        has_other_scores = has_other_model or broadcast(self._identity.has_other_validation_data(earlier, keys))
        if has_other_scores and self._fits.is_next:
            self._loop.run.validations = []
        self._fits.start(self._loop.run.plan.epochs, self._loop.position, has_other_scores=has_other_scores)
        for callback in self._callbacks if self._fits.is_next else ():
            callback.on_next_fit(
                self._context.brain, starts_over=self._fits.starts_over, has_other_scores=has_other_scores
            )

    @contextlib.contextmanager
    def going_on(self, feed: Feed) -> Iterator[None]:
        """Go to the run's place, and refuse a command that would get another experiment's results for its own."""
        for counter, current in self._counters:  # A mid-epoch load sets SpeechBrain's epoch counters back by one.
            counter.current = max(counter.current, current)
        fits = self._fits
        resume = self._resume
        epochs = self._loop.run.plan.epochs
        # A Brain that has made the fit before this one has its progress, with whatever the program has set since.
        has_progress = fits.is_next and self._loads.has_finished_a_fit
        with self._loads.fitting() as resumes, self._following_attributes():
            self._loads.changes += self._options.start()
            self._start_hooks.restore_attributes(*([Kind.LEARNT] if has_progress else Kind))
            stopped = self._loop.position.stopped
            if not resumes or fits.starts_over:
                history = self._loop.run.validations if fits.is_next and not fits.starts_over else []
                resume.start_over()
                self._loop.run.validations = history
            elif fits.is_next:
                resume.count_on()
            elif stopped is not None and not fits.is_passed_over and self._is_lifted(stopped):
                announce(f"The run had stopped, since {stopped}. With the command's settings it goes on.")
                resume.lift_stop()
            fits.note_counts(self._context.counters)
            with resume.fitting(feed):
                if fits.is_passed_over:
                    self._pass_over(epochs)
                else:
                    self._check_changes(epochs)
                yield
        self._shapes = self._present_shapes()

    @contextlib.contextmanager
    def _following_attributes(self) -> Iterator[None]:
        """Treat current attribute values as built by the command, and changes inside the block as the run's state."""
        if self._saves.checkpointer is not None:
            self._saves.found.note_first_values()
        with self._context.state.attributes.training():
            yield

    def _present_shapes(self) -> dict[str, Any]:
        weights = plain_names(self._context.modules).items()
        return {name: None if nn.parameter.is_lazy(weight) else weight.shape for weight, name in weights}

    def _pass_over(self, epochs: Any) -> None:
        fits = self._fits
        record = fits.records[fits.number]
        name = f"Fit {fits.number + 1} of the run in {place_of(self._saves.checkpointer)}"
        differences = self._differences()
        if fits.changed_epochs and fits.has_run_finished:
            raise CheckpointError(
                f"{name} had finished, and the run has made later ones, so it cannot change {fits.changed_epochs}. "
                f"Give the command {self._new_place()} of its own."
            )
        differences += [Difference(fits.changed_epochs)] if fits.changed_epochs else []
        # Changed hparams may be meant for a later fit, which checks them itself.
        if fits.has_run_finished and (own := [each for each in differences if each.is_data and each.is_sure]):
            raise self._finished_error(own)
        if differences:
            listed = describe_differences(differences)
            logger.warning(f"{name} had finished, so it is not made again with the changes: {listed}.")
        announce(f"{name} had finished, and is passed over.")
        if not self._saves.is_resuming:
            self._loop.run.validations = fits.history(fits.number)
            logger.warning(
                f"{name} has no checkpoint left, so the code between it and the next fit does not find its weights."
            )
        if is_counter(epochs) and record.reached is not None:
            epochs.current = record.reached
        else:
            self._loop.has_nothing_left(epochs)  # A later fit may go on with the same iterator.

    def _check_changes(self, epochs: Any) -> None:
        """Report the command's changes. They are an error if no step is left for them to affect."""
        differences = self._differences()
        if overshoot := self._fits.overshoot(self._loop.position.epoch, self._context.counters.optimizer_step):
            raise CheckpointError(
                f"The run in {place_of(self._saves.checkpointer)} has gone further than the command asks: "
                f"{describe_differences([overshoot, *differences])}. Give the shorter run {self._new_place()} of its "
                "own. To test the run as it is, set test_only."
            )
        is_finished = bool(differences) and self._loop.has_nothing_left(epochs)
        if is_finished and any(each.is_sure for each in differences):
            raise self._finished_error(differences)
        if is_finished:
            logger.warning(
                f"The run had finished, and this may be another experiment: {describe_differences(differences)}. If "
                f"so, give it {self._new_place()} of its own."
            )
        elif differences:
            logger.warning(f"The run goes on with the command's changes: {describe_differences(differences)}.")
        if self._saves.is_resuming and (kept := self._loads.kept_from_checkpoint):
            values = "; ".join(f"{key} of {owner} is {old}, not {new}" for owner, key, old, new in kept)
            logger.warning(
                f"The checkpoint does not say what its command had built, so its values win: {values}. From the "
                "next checkpoint on, a setting that you change takes effect."
            )

    def _differences(self) -> list[Difference]:
        """The command's changes, as rank 0 finds them. An hparam that only repeats a changed setting is left out."""
        loads = self._loads
        fits = self._fits
        found = [Difference(str(each), (as_text(each.old), as_text(each.new))) for each in loads.changes]
        goes_on_from_other_brain = fits.is_new and not (fits.starts_over or (fits.is_next and self._shapes is not None))
        if loads.loaded_identity and (loads.has_loaded_this_fit or goes_on_from_other_brain):
            others = self._identity.differences(loads.loaded_identity, of_fit=True)
            known = [*(each.values for each in found), *fits.changed_values]
            others = [each._replace(is_sure=False) if each.is_data and fits.has_gap else each for each in others]
            found += [each for each in others if each.values is None or each.values not in known]
        return broadcast(found)

    def _new_place(self) -> str:
        has_remote = getattr(self._saves.checkpointer, "mirror", None) is not None
        return "an output folder and a remote" if has_remote else "an output folder"

    def _finished_error(self, differences: Sequence[Difference]) -> CheckpointError:
        if any(each.is_data and each.values is None for each in differences):
            hint = "If the data is drawn at random, seed it."
        else:
            hint = "A key of hparams that begins with _ is not compared."
        return CheckpointError(
            f"The run in {place_of(self._saves.checkpointer)} has finished, at step "
            f"{self._context.counters.global_step}, so the command's changes would have no effect: "
            f"{describe_differences(differences)}. Give the new settings {self._new_place()} of their own, or raise "
            f"the number of epochs to train on with them. To test the finished run, set test_only. {hint}"
        )
