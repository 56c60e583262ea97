"""Where each rank stands in a fit, and going back there. This is checkpointed, and never rolled back."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brain_core.checkpoints.encoding import encode
from brain_core.checkpoints.errors import CheckpointError
from brain_core.context import RunContext
from brain_core.counters import EpochCounter
from brain_core.data.feed import Feed, length_of
from brain_core.data.lengths import kept_in_step, no_batches
from brain_core.data.looped import looped_without_states
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.logs import logger
from brain_core.rng import capture_rng, restore_rng
from brain_core.stage import Stage
from brain_core.state.attributes import Changes
from brain_core.state.discovery import Kind


class ResumeState:
    """The loop's bottom frame, with each rank's *place*: its random state, data position, means and attributes.

    A checkpoint is loaded in ``on_fit_start``, or by ``evaluate``. Its place waits until a fit has data to go on in.

    Attributes:
        waiting: This rank's place from the checkpoint, until the stage that it is in goes on.
    """

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._loop = context.loop
        self._mesh = context.mesh
        self._attributes = context.state.attributes
        self.waiting: dict[str, Any] | None = None
        self._first_limit: Any = None  # The epoch counter's initial limit, which a hook may lower.
        # Where optimizer_step_limit or a stop has cut an epoch short, so that other settings can go on from there.
        self._cut: dict[str, Any] | None = None
        # The loop's state before a stage's last hook, while that hook runs.
        self._before_end: dict[str, Any] | None = None
        # The attributes from before a validation or a last hook, with the point of the run that they belong to.
        self._earlier_attributes: tuple[object, Changes] | None = None
        self._is_validation_unfinished = False  # Of a validation inside an epoch.
        # For a rank that saves alone: the random state with which each rank began the epoch's hooks, and its data.
        self._epoch_starts: list[tuple[Any, Any]] = []

    @property
    def is_cut_short(self) -> bool:
        """Whether ``optimizer_step_limit`` has ended the run inside an epoch, where a higher one would go on."""
        return self._cut is not None and self._loop.limit_reached

    @property
    def is_among_batches(self) -> bool:
        """Whether training batches are under way. In any later part of an epoch, hooks may have swapped weights."""
        return self._loop.position.remaining == "train" and not self._is_validation_unfinished

    @property
    def waiting_changes(self) -> Changes:
        """The attribute changes in ``waiting``."""
        return [] if self.waiting is None else list(self.waiting["changes"])

    # The start of a fit

    def start_over(self) -> None:
        """Have the fit begin at the start of its epoch counter."""
        self._loop.load_state_dict({"counters": {}, "position": {}})
        self.waiting = self._cut = None

    def go_on_from(self, loop_state: Mapping[str, Any]) -> None:
        """Go back to this state of the loop after a load. The count of updates stays with the loaded weights."""
        counts = {**loop_state["counters"], "optimizer_step": self._loop.counters.optimizer_step}
        self._loop.load_state_dict({**loop_state, "counters": counts})
        self.waiting = self._cut = None

    def count_on(self) -> None:
        """Have the fit go on after the last fit's epochs. A stop has ended that fit alone."""
        self._loop.position.stopped = self._cut = None

    def lift_stop(self) -> None:
        """Have the fit go on from where it was stopped."""
        self._loop.position.stopped = None
        if self._cut is not None:
            self._cut = {**self._cut, "position": {**self._cut["position"], "stopped": None}}

    @contextlib.contextmanager
    def fitting(self, feed: Feed) -> Iterator[None]:
        """Go to where the loaded checkpoint was, if the fit has one to go on from."""
        loop = self._loop
        if self._cut is not None and not loop.has_ended:
            self.load_state_dict(self._cut)
        self._first_limit = getattr(loop.run.plan.epochs, "limit", None)
        self._before_end = self._earlier_attributes = loop.bottom.resume_rng = None
        self._is_validation_unfinished = False
        if self.waiting is None:
            self._mesh.reseed()
        else:
            self._go_to(self.waiting, feed)
        loop.run.feed = feed
        try:
            loop.agree_on_stop()
            yield
            if loop.position.remaining is None:  # No epoch was left, and the next fit has data of its own.
                self.waiting = None
        finally:
            loop.run.feed = self._earlier_attributes = None  # Dropping the feed ends its workers.

    # Stages

    @contextlib.contextmanager
    def validating_inside_epoch(self) -> Iterator[None]:
        """Push a frame for a validation, and keep its random draws from affecting training."""
        position = self._loop.position
        device = self._mesh.device
        validated_at = position.validated_at
        validations = len(self._loop.run.validations)
        rng = capture_rng(device)
        self._is_validation_unfinished = True
        try:
            with self._loop.interrupting(Stage.VALID) as frame:
                frame.resume_rng = rng
                yield
            self._is_validation_unfinished = False
        finally:
            restore_rng(rng, device)
            if self._is_validation_unfinished:  # A save after the error resumes with that validation.
                position.validated_at = validated_at
                del self._loop.run.validations[validations:]

    def start_stage(self, stage: Stage, epoch: Any, loader: Any, name: str | None = None) -> None:
        """Begin a stage. Only training that is resumed has a use for the checkpoint's position in the data."""
        loop = self._loop
        frame = self._loop.frame
        loop.start_stage(stage, epoch, loader, name)
        if loop.is_nested:
            return
        if stage is Stage.VALID and frame.hook_rng is None:  # The checkpoint is from before its first hook.
            frame.resumed = False
        if stage is Stage.VALID or (stage is Stage.TRAIN and not frame.resumed):
            self.waiting = None
        if stage is Stage.VALID:  # A resume makes the whole validation again.
            self._keep_attributes()

    @contextlib.contextmanager
    def training_batches(self, feed: Feed) -> Iterator[Iterator[Any]]:
        """The epoch's batches, from where a checkpoint left them. An epoch without any is refused."""
        loop = self._loop
        frame = self._loop.frame
        position = self._loop.position
        saved = None
        if not loop.is_nested and self.waiting is not None:
            saved = self.waiting["feed"]
            self.waiting = None
        with self._context.spans.span("data"):
            batches = feed.start(position.finished if position.epoch is None else position.epoch, saved)
            batches = kept_in_step(batches, feed.loader, Stage.TRAIN, self._mesh)
        if self._mesh.ranks > 1 and not loop.is_nested:
            self._epoch_starts = gather_from_ranks((frame.hook_rng, feed.state_dict()["epoch_start"]))
        yield loop.measured(batches, feed.loader)
        if loop.has_ended:
            if frame.step != frame.length and not loop.is_nested:
                self._cut = self._places()
        elif not all(gather_from_ranks(feed.taken)):
            raise no_batches(Stage.TRAIN)
        elif all(gather_from_ranks(0 < frame.passed_over == frame.step)):
            raise ValueError("Every training batch was passed over, since the collator or fit_batch returned None.")

    @contextlib.contextmanager
    def evaluation_batches(self, loader: Any) -> Iterator[Iterator[Any]]:
        """The batches of a validation or a test. A checkpoint from inside a validation resumes at its start."""
        frame = self._loop.frame
        if self._loop.is_in_turn:
            frame.resume_rng = capture_rng(self._mesh.device)
        yield self._loop.evaluation_batches(loader)
        if not any(gather_from_ranks(frame.step)):
            raise no_batches(frame.stage)

    def finish_stage(self) -> None:
        """Move past the stage, before its last hook."""
        loop = self._loop
        frame = self._loop.frame
        if loop.is_in_turn:
            self._before_end = {**loop.state_dict(), "hook_rng": frame.hook_rng}
            frame.hook_rng = None
            if frame.fit.feed is not None and frame.stage is Stage.TRAIN:
                frame.fit.feed.finish()
                self._keep_attributes()
        loop.finish_stage()

    def leave_stage(self) -> None:
        """End the stage, after its last hook."""
        if self._loop.is_in_turn:
            self._before_end = self._earlier_attributes = self._loop.frame.resume_rng = None
        self._loop.leave_stage()

    def step_back(self, batches: int) -> None:
        """Go back before what an error has cut short: so many training batches, or a stage's last hook."""
        loop = self._loop
        feed = self._loop.run.feed
        if loop.is_nested:  # No checkpoint holds an inner fit's place.
            return
        if self._before_end is not None:
            loop.load_state_dict(self._before_end)
            loop.bottom.hook_rng = self._before_end["hook_rng"]
            if feed is not None and self.is_among_batches:
                feed.reopen(is_exhausted=not loop.has_ended)
        elif feed is not None and self.is_among_batches:
            feed.taken = loop.bottom.step = loop.bottom.step - batches

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {**self._places(), "cut": self._cut}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loop.load_state_dict(state)
        self._cut = state.get("cut")
        mesh = self._mesh
        places = state["ranks"]
        then = state["data_ranks"]
        if len(places) == mesh.ranks and then == mesh.data_ranks:
            self.waiting = places[mesh.rank]
            if self.waiting is not None and self.waiting.get("is_estimate"):
                logger.warning("One rank has saved the checkpoint alone, so the run is no longer bit-exact.")
        else:
            logger.warning(
                f"The checkpoint was saved by {len(places)} process(es) with {then} batch(es) a step, and this run "
                f"has {mesh.ranks} with {mesh.data_ranks}. It goes on from about the same place, but is no longer "
                "bit-exact."
            )
            if (feed := places[0]["feed"]) is not None:
                share = feed["taken"] / feed["length"] if feed.get("length") else None
                feed = {**feed, "share": share, "fingerprint": None, "loader": None, "datasets": None}
                feed["taken"] = self._loop.bottom.step = feed["taken"] * then // mesh.data_ranks
            self.waiting = {**places[0], "feed": feed, "buffers": {}, "reseed": True}
        self.load_learnt_attributes(state)

    def load_learnt_attributes(self, state: Mapping[str, Any]) -> None:
        """Load the attributes that belong with a checkpoint's weights, even if the weights are only to be tested."""
        places = state["ranks"]
        if (place := places[self._mesh.rank if len(places) == self._mesh.ranks else 0]) is not None:
            self._attributes.load_with_weights(place["changes"])

    def _places(self) -> dict[str, Any]:
        self._loop.agree_on_stop()
        own = self.waiting or self._own_place()
        places = gather_from_ranks(own)
        if len(places) < len(self._epoch_starts) and own["feed"] is not None:
            places = [_estimated(own, *start) for start in self._epoch_starts]
        return {**self._loop.state_dict(), "data_ranks": self._mesh.data_ranks, "ranks": places}

    def _own_place(self) -> dict[str, Any]:
        context = self._context
        loop = self._loop
        bottom = self._loop.bottom
        frames = loop.frames if loop.run.position.remaining == "valid" else loop.frames[1:]
        rng = next((frame.resume_rng for frame in frames if frame.resume_rng), None)
        point, changes = self._earlier_attributes or (None, [])
        if point != self._point():
            changes = self._attributes.changes_inside_hook() if loop.is_nested else self._attributes.changes(*Kind)
        return {
            "rng": rng or bottom.rng_before_stand_in or capture_rng(self._mesh.device),
            "feed": loop.run.feed and _savable(loop.run.feed.state_dict()),
            "metrics": {**loop.run.metrics.state_dict(), **context.optimizers.state_dict()},
            "buffers": {name: buffer.cpu() for name, buffer in context.layout.own_buffers().items()},
            "epoch_counter": self._epoch_counter_state(),
            "hook_rng": bottom.hook_rng,
            "inner_fits": [{"rng": each} for each in bottom.inner_fit_rngs],
            "changes": changes,
            "reseed": False,
        }

    def _go_to(self, place: Mapping[str, Any], feed: Feed) -> None:
        loop = self._loop
        saved = place["feed"]
        epochs = self._loop.run.plan.epochs
        loop.bottom.hook_rng = place["hook_rng"]
        loop.bottom.inner_fit_rngs = [each["rng"] for each in place["inner_fits"]]
        restore_rng(place["rng"], self._mesh.device)
        if place["reseed"]:
            self._mesh.reseed()
        length = length_of(feed.loader)
        if saved is not None and length and saved.get("length") and (saved.get("share") or length != saved["length"]):
            # The batch size or the number of ranks has changed, so go by the share of the epoch.
            share = saved.get("share") or saved["taken"] / saved["length"]
            saved["taken"] = loop.bottom.step = int(share * length + 1e-9)
        loop.run.metrics.load_state_dict(place["metrics"])
        self._context.optimizers.load_state_dict(place["metrics"])
        self._context.layout.load_own_buffers(place["buffers"])
        if saved is not None:
            feed.check_workers(saved)
        if counted := place["epoch_counter"]:  # A hook may have lowered its limit.
            if isinstance(epochs, EpochCounter):
                epochs.load_state_dict({"current": epochs.current, **counted})
            elif self._first_limit is not None and counted.get("first_limit") == self._first_limit:
                epochs.limit = counted["limit"]
        if saved is not None and saved["epoch_start"] is None:
            feed.restore_between_epochs(saved)

    def _keep_attributes(self) -> None:
        """Record the attributes now, since the next hook or stage changes them, and a resume would run it again."""
        if self._context.state.discovery.checkpointer is not None:
            self._earlier_attributes = self._point(), self._attributes.changes(*Kind)

    def _point(self) -> object:
        return self._loop.counters.global_step, dataclasses.replace(self._loop.run.position, stopped=None)

    def _epoch_counter_state(self) -> dict[str, Any] | None:
        """The epoch counter's state. For another library's counter, only a limit that a hook has changed."""
        epochs: Iterable[Any] = self._loop.run.plan.epochs
        if isinstance(epochs, EpochCounter):
            return epochs.state_dict()
        limit = getattr(epochs, "limit", self._first_limit)
        return None if limit == self._first_limit else {"limit": limit, "first_limit": self._first_limit}


def stepped_back(state: Mapping[str, Any], batches: int) -> dict[str, Any]:
    """A state from inside a window, changed so that a resume trains on that window's batches again."""

    def back(place: Mapping[str, Any]) -> dict[str, Any]:
        feed = {**place["feed"], "taken": place["feed"]["taken"] - batches, "fingerprint": None, "exhausted": False}
        return {**place, "feed": feed}

    counts = state["counters"]
    counts = {**counts, "step": counts["step"] - batches, "global_step": counts["global_step"] - 1}
    return {**state, "counters": counts, "ranks": [back(place) for place in state["ranks"]]}


def _estimated(own: Mapping[str, Any], hook_rng: Any, epoch_start: Any) -> dict[str, Any]:
    """A rank's place, from that of the rank that saves alone. All have taken equally many batches."""
    feed = own["feed"]
    is_in_epoch = feed["epoch_start"] is not None
    feed = {**feed, "epoch_start": epoch_start if is_in_epoch else None, "fingerprint": None, "datasets": None}
    hook_rng = hook_rng if is_in_epoch else own["hook_rng"]
    return {
        **own,
        "feed": {**feed, "loader": looped_without_states(feed["loader"])},
        "hook_rng": hook_rng,
        "buffers": {},
        "reseed": True,
        "is_estimate": True,
    }


def _savable(feed: dict[str, Any]) -> dict[str, Any]:
    """Drop the data sets' state if it cannot be encoded. A resume then rereads them, as if they had no state."""
    try:
        encode(feed["datasets"], ())
    except CheckpointError:
        return {**feed, "datasets": None}
    return feed
