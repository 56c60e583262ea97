"""Where each rank stands in a fit, and going back there. Unlike what was learnt, this only ever moves on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from brain_core.checkpoints.encoding import encode
from brain_core.checkpoints.errors import CheckpointError
from brain_core.counters import EpochCounter
from brain_core.data.feed import Feed, batches_of, length_of
from brain_core.data.lengths import kept_in_step, no_batches
from brain_core.data.looped import looped_without_states
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.layout import Layout
from brain_core.logs import logger
from brain_core.protocols import Stateful
from brain_core.rng import capture_rng, preserved_rng, restore_rng
from brain_core.spans import Spans
from brain_core.stage import Stage
from brain_core.state.attributes import HookAttributes
from brain_core.state.caches import Caches
from brain_core.state.progress import Progress
from brain_core.update.optimizers import Optimizers


class Bookmark:
    """The run's progress, with each rank's *place*: its random state, its position in the data, its running means.

    A checkpoint is loaded in ``on_fit_start``, or by ``evaluate``. Its place waits until a fit has data to go on in.

    Attributes:
        feed: The training data, while ``fit`` runs.
    """

    def __init__(
        self,
        progress: Progress,
        layout: Layout,
        optimizers: Optimizers,
        metrics: Stateful,
        attributes: HookAttributes,
        spans: Spans,
    ) -> None:
        self.progress, self.attributes = progress, attributes
        self._layout, self._mesh, self._optimizers, self._metrics = layout, layout.mesh, optimizers, metrics
        self._spans, self._caches = spans, Caches(layout.modules)
        # Where the run stood before the stage's last hook, while that is running.
        self._before_end: dict[str, Any] | None = None
        self.feed: Feed | None = None
        self._epoch_counter: Any = None
        self._first_limit: Any = None
        self._waiting: dict[str, Any] | None = None
        # Where optimizer_step_limit or a stop has cut an epoch short, so that other settings can go on from there.
        self._cut: dict[str, Any] | None = None
        # What a resume runs again must draw again what it first drew.
        self._hook_rng: dict[str, Any] | None = None
        self._validation_rng: dict[str, Any] | None = None
        self._paused_rng: dict[str, Any] | None = None
        self._is_validation_unfinished = False  # One inside an epoch.
        # What each fit inside the stage's first hook has left, and those that a resume has yet to pass over.
        self._inner_fits: list[dict[str, Any]] = []
        self._to_repeat: Iterator[dict[str, Any]] | None = None
        self._is_in_first_hook = False
        # For a rank that saves alone: the random state with which each rank began the epoch's hooks, and its data.
        self._epoch_starts: list[tuple[Any, Any]] = []

    def start_over(self) -> None:
        """Have the fit begin at the start of its epoch counter."""
        self.progress.load_state_dict({"counters": {}, "position": {}})
        self._waiting = self._cut = None

    def go_on_from(self, progress: Mapping[str, Any]) -> None:
        """Go back to this progress after a load. The count of updates stays with the weights that were loaded."""
        counts = {**progress["counters"], "optimizer_step": self.progress.counters.optimizer_step}
        self.progress.load_state_dict({**progress, "counters": counts})
        self._waiting = self._cut = None

    def count_on(self) -> None:
        """Have it go on after the last fit's epochs. A stop has ended that fit alone."""
        self.progress.position.stopped = self._cut = None

    def lift_stop(self) -> None:
        """Have it go on from where it was stopped."""
        self.progress.position.stopped = None
        if self._cut is not None:
            self._cut = {**self._cut, "position": {**self._cut["position"], "stopped": None}}

    @contextlib.contextmanager
    def fitting(self, feed: Feed, epoch_counter: Iterable[Any]) -> Iterator[None]:
        """Go to where the loaded checkpoint was, if the fit has one to go on from."""
        if self._cut is not None and not self.progress.has_ended:
            self.load_state_dict(self._cut)
        self._epoch_counter, self._first_limit = epoch_counter, getattr(epoch_counter, "limit", None)
        self._caches.start()
        self._before_end, self._validation_rng, self._is_validation_unfinished = None, None, False
        self.attributes.start_fit((self._waiting or {}).get("attributes", {}))
        self.attributes.load_by_stage((self._waiting or {}).get("by_stage", {}))
        if self._waiting is None:
            self._mesh.reseed()
        else:
            self._go_to(self._waiting, feed)
        self.feed, self.progress.is_under_way = feed, True
        self.progress.agree_on_stop()
        try:
            yield
            if self.progress.position.remaining is None:  # No epoch was left, and the next fit has data of its own.
                self._waiting = None
        finally:
            self.feed, self.progress.is_under_way = None, False  # With it go any workers.

    @contextlib.contextmanager
    def interlude(self, stage: Stage) -> Iterator[None]:
        """For a validation inside an epoch, whose random draws the training does not feel."""
        position, device = self.progress.position, self._mesh.device
        self._paused_rng, self._is_validation_unfinished, before = capture_rng(device), True, position.validated_at
        try:
            with self.progress.interlude(stage, inside_fit=True):
                yield
            self._is_validation_unfinished = False
        finally:
            restore_rng(self._paused_rng, device)
            self._paused_rng = None
            if self._is_validation_unfinished:  # A save after the error resumes with it.
                position.validated_at = before

    def start_stage(self, stage: Stage, epoch: Any, loader: Any) -> None:
        """Begin a stage. Only training that is resumed has a use for the checkpoint's position in the data."""
        self.progress.start_stage(stage, epoch, loader)
        if self.progress.is_nested:
            return
        if stage is Stage.VALID and self._hook_rng is None:  # The checkpoint is from before its first hook.
            self.progress.current.resumed = False
        if stage is Stage.VALID or (stage is Stage.TRAIN and not self.progress.current.resumed):
            self._waiting = None
        if stage is Stage.TRAIN:
            self.attributes.start_training()

    def finish_stage(self) -> None:
        """Move past the stage, before its last hook."""
        if self.is_in_turn:
            self._before_end, self._hook_rng = {**self.progress.state_dict(), "hook_rng": self._hook_rng}, None
            if self.feed is not None and self.progress.current.stage is Stage.TRAIN:
                self.feed.finish()
        self.progress.finish_stage()

    def leave_stage(self) -> None:
        """End the stage, after its last hook."""
        if self.is_in_turn:
            if self.progress.current.stage is Stage.TRAIN:
                self.attributes.end_training()
            self._before_end = self._validation_rng = None
        self.progress.leave_stage()

    @property
    def is_cut_short(self) -> bool:
        """Whether ``optimizer_step_limit`` has ended the run inside an epoch, where a higher one would go on."""
        return self._cut is not None and self.progress.limit_reached

    @property
    def is_in_turn(self) -> bool:
        """Whether the stage is an epoch's training, or the validation that follows it."""
        return self.progress.current.stage is not Stage.TEST and not self.progress.is_paused

    @property
    def is_among_batches(self) -> bool:
        """Whether training batches are under way. In any later part of an epoch, hooks may have swapped weights."""
        return self.progress.position.remaining == "train" and not self._is_validation_unfinished

    def step_back(self, batches: int) -> None:
        """Go back before what an error has cut short: so many training batches, or a stage's last hook."""
        if self.progress.is_nested:  # No checkpoint holds an inner fit's place.
            return
        if self._before_end is not None:
            self.progress.load_state_dict(self._before_end)
            self._hook_rng = self._before_end["hook_rng"]
            if self.feed is not None and self.is_among_batches:
                self.feed.reopen(is_exhausted=not self.progress.has_ended)
        elif self.feed is not None and self.is_among_batches:
            self.feed.taken = self.progress.counters.step - batches
            self.progress.counters.load_state_dict({"step": self.feed.taken})

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        """For ``on_stage_start``: when a resume runs it again, it draws what it first drew, unfelt by the rest."""
        device = self._mesh.device
        if not self.progress.current.resumed:
            self._hook_rng, self._inner_fits, self._is_in_first_hook = capture_rng(device), [], True
            try:
                yield
            finally:
                self._is_in_first_hook = False
            return
        self._to_repeat = iter(self._inner_fits)
        try:
            with preserved_rng(device):
                restore_rng(self._hook_rng or capture_rng(device), device)
                yield
        finally:
            self._to_repeat = None

    @contextlib.contextmanager
    def noting_inner_fit(self) -> Iterator[None]:
        """For a fit inside ``on_stage_start``, remember what the rest of that hook can see of it."""
        with self.attributes.changes() as attributes:
            yield
        if self._is_in_first_hook and not self.progress.is_nested:
            self._inner_fits.append({"rng": capture_rng(self._mesh.device), "attributes": attributes})

    def repeat_inner_fit(self) -> bool:
        """If a resume is running that hook again, put this back in the place of the fit, and return true."""
        if self._to_repeat is not None and (left := next(self._to_repeat, None)):
            restore_rng(left["rng"], self._mesh.device)
            self.attributes.put_back(left["attributes"])
        return self._to_repeat is not None

    @contextlib.contextmanager
    def training_batches(self, feed: Feed) -> Iterator[Iterator[Any]]:
        """The epoch's batches, from where a checkpoint left them. An epoch without any is refused."""
        progress, position = self.progress, self.progress.position
        place, self._waiting = self._waiting, None
        with self._spans.span("data"):
            batches = feed.start(
                position.finished if position.epoch is None else position.epoch, place and place["feed"]
            )
            batches = kept_in_step(batches, feed.loader, Stage.TRAIN, self._mesh)
        if self._mesh.ranks > 1 and not progress.is_nested:
            self._epoch_starts = gather_from_ranks((self._hook_rng, feed.state_dict()["epoch_start"]))
        yield progress.measured(batches, feed.loader)
        if progress.has_ended:
            if progress.counters.step != progress.current.length and not progress.is_nested:
                self._cut = self._places()
        elif not all(gather_from_ranks(feed.taken)):
            raise no_batches(Stage.TRAIN)
        elif all(gather_from_ranks(0 < progress.current.passed_over == progress.counters.step)):
            raise ValueError("Every training batch was passed over, since the collator or fit_batch returned None.")

    @contextlib.contextmanager
    def evaluation_batches(self, loader: Any) -> Iterator[Iterator[Any]]:
        """Those of a validation or a test. A checkpoint from inside a validation resumes at its start."""
        progress, stage = self.progress, self.progress.current.stage
        has_validated = progress.position.finished > 0 or progress.position.validated_at > 0
        batches = batches_of(loader, used_before=stage is Stage.VALID and has_validated)
        if self.is_in_turn:
            self._validation_rng = capture_rng(self._mesh.device)
        yield progress.measured(kept_in_step(batches, loader, stage, self._mesh), loader)
        if not any(gather_from_ranks(progress.counters.step)):
            raise no_batches(stage)

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {**self._places(), "cut": self._cut}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.progress.load_state_dict(state)
        self._cut = state.get("cut")
        mesh, places, then = self._mesh, state["ranks"], state["data_ranks"]
        if len(places) == mesh.ranks and then == mesh.data_ranks:
            self._waiting = places[mesh.rank]
            self._caches.put_back((self._waiting or {}).get("caches", {}))
            if (self._waiting or {}).get("is_estimate"):
                logger.warning("One rank has saved the checkpoint alone, so the run is no longer bit-exact.")
            return
        logger.warning(
            f"The checkpoint was saved by {len(places)} process(es) with {then} batch(es) a step, and this run "
            f"has {mesh.ranks} with {mesh.data_ranks}. It goes on from about the same place, but is no longer "
            "bit-exact."
        )
        if (feed := places[0]["feed"]) is not None:
            share = feed["taken"] / feed["length"] if feed.get("length") else None
            feed = {**feed, "share": share, "fingerprint": None, "loader": None, "datasets": None}
            self._move(feed, feed["taken"] * then // mesh.data_ranks)
        self._waiting = {**places[0], "feed": feed, "buffers": {}, "reseed": True}
        self._caches.put_back(places[0].get("caches", {}))

    def _places(self) -> dict[str, Any]:
        self.progress.agree_on_stop()
        validating = self.progress.outer_position.remaining == "valid"
        own = self._waiting or {
            "rng": self._paused_rng or (validating and self._validation_rng) or capture_rng(self._mesh.device),
            "feed": self.feed and _savable(self.feed.state_dict()),
            "caches": self._caches.state_dict(),
            "metrics": {**self._metrics.state_dict(), **self._optimizers.state_dict()},
            "buffers": {name: buffer.cpu() for name, buffer in self._layout.own_buffers().items()},
            "epoch_counter": self._epoch_counter_state(),
            "hook_rng": self._hook_rng,
            "inner_fits": list(self._inner_fits),
            "by_stage": self.attributes.by_stage(),
            "attributes": self.attributes.state_dict() if validating else {},
            "reseed": False,
        }
        places = gather_from_ranks(own)
        if len(places) < len(self._epoch_starts) and own["feed"] is not None:
            places = [_estimated(own, *start) for start in self._epoch_starts]
        return {**self.progress.state_dict(), "data_ranks": self._mesh.data_ranks, "ranks": places}

    def _go_to(self, place: Mapping[str, Any], feed: Feed) -> None:
        saved = place["feed"]
        self._hook_rng, self._inner_fits = place.get("hook_rng"), list(place.get("inner_fits", ()))
        restore_rng(place["rng"], self._mesh.device)
        if place["reseed"]:
            self._mesh.reseed()
        length = length_of(feed.loader)
        if saved is not None and length and saved.get("length") and (saved.get("share") or length != saved["length"]):
            # The batch size or the number of ranks has changed, so go by the share of the epoch.
            self._move(saved, int((saved.get("share") or saved["taken"] / saved["length"]) * length + 1e-9))
        self._metrics.load_state_dict(place["metrics"])
        self._optimizers.load_state_dict(place["metrics"])
        self._layout.load_own_buffers(place["buffers"])
        self._caches.load_state_dict(place.get("caches", {}))
        if saved is not None:
            feed.check_workers(saved)
        if counted := place.get("epoch_counter"):  # A hook may have lowered its limit.
            if isinstance(self._epoch_counter, EpochCounter):
                self._epoch_counter.load_state_dict({"current": self._epoch_counter.current, **counted})
            elif self._first_limit is not None and counted.get("first_limit") == self._first_limit:
                self._epoch_counter.limit = counted["limit"]
        if saved is not None and saved["epoch_start"] is None:
            feed.restore_between_epochs(saved)

    def _epoch_counter_state(self) -> dict[str, Any] | None:
        """Of another library's counter, only a limit that a hook has changed."""
        if isinstance(self._epoch_counter, EpochCounter):
            return self._epoch_counter.state_dict()
        limit = getattr(self._epoch_counter, "limit", None)
        return None if limit == self._first_limit else {"limit": limit, "first_limit": self._first_limit}

    def _move(self, saved_feed: dict[str, Any], taken: int) -> None:
        saved_feed["taken"] = taken
        self.progress.counters.load_state_dict({"step": taken})


def stepped_back(state: Mapping[str, Any], batches: int) -> dict[str, Any]:
    """A bookmark's state from inside a window, changed so that a resume trains on that window's batches again."""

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
    """A data set whose state is no plain data is read again, like one that has none."""
    try:
        encode(feed["datasets"], ())
    except CheckpointError:
        return {**feed, "datasets": None}
    return feed
