"""The one definition of training state, shared by checkpoints, rollback and replay."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from brain_core.attributes import HookAttributes
from brain_core.data.epochs import EpochCounter
from brain_core.data.feed import Feed, length_of
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank
from brain_core.interop import speechbrain
from brain_core.logs import logger
from brain_core.progress import Position
from brain_core.rng import capture_rng, restore_rng
from brain_core.snapshots import restore_snapshot, take_snapshot
from brain_core.telemetry.metrics import Metrics
from brain_core.update.updater import Updater


class TrainingState:
    """Everything that a run's future depends on, in two parts.

    *What was learnt* (modules, optimizers, schedulers, the scaler, guard statistics, ``optimizer_step`` and
    the user's recoverables) is what a rollback rewinds: see :meth:`learnt`. *Where the run is* (counters,
    epoch, data position, random state and running means) only ever moves on. This object is the checkpoint's
    ``brain`` recoverable, which holds all of that but the objects that have files of their own.

    Attributes:
        feed: The training data, while ``fit`` runs.
        recovery: The ``recovery`` object from hparams, whose own state is checkpointed here.
        hooked: The modules whose state only their save hooks reach, such as SpeechBrain's normalizers.
        is_current: Whether memory holds the end of this Brain's last ``fit``, so that there is nothing to load.
        was_loaded: Whether a checkpoint has been loaded since the last ``fit`` ended.
        validation_rng: The random state that the validation in progress began with, to run it again from.
        hook_rng: Likewise for the stage's ``on_stage_start``.
        saved_at: The step and position of the last save.
    """

    def __init__(self, updater: Updater, metrics: Metrics, recovery: Any, attributes: HookAttributes) -> None:
        self.attributes = attributes
        self.updater = updater
        self.counters = updater.counters
        self.layout = updater.layout
        self.metrics = metrics
        self.recovery = recovery
        self.recoverables: Mapping[str, Any] = {}
        self.hooked: Mapping[str, nn.Module] = {}
        self.position = Position()
        self.feed: Feed | None = None
        self.is_current = False
        self.was_loaded = False
        self.saved_at: tuple[Any, ...] | None = None
        self._place: dict[str, Any] | None = None
        self._cut: dict[str, Any] | None = None
        self._epoch_counter: EpochCounter | None = None
        self.validation_rng: dict[str, Any] | None = None
        self.hook_rng: dict[str, Any] | None = None

    # What was learnt

    def learnt(self) -> dict[str, Any]:
        """The objects that a rollback rewinds, each with ``state_dict`` or save hooks."""
        optimizers = self.updater.optimizers
        parts: dict[str, Any] = {"modules": self.layout.modules, "updater": self.updater}
        parts |= {f"optimizer {name}": optimizer for name, optimizer in optimizers.named.items()}
        parts |= {f"scheduler {name}": scheduler for name, scheduler in optimizers.schedulers.items()}
        parts |= {f"hooked {name}": module for name, module in self.hooked.items()}
        known = {id(part) for part in (self, *parts.values())}
        inside = {id(tensor) for tensor in (*self.layout.modules.parameters(), *self.layout.modules.buffers())}
        for name, part in self.recoverables.items():
            tensors = [*part.parameters(), *part.buffers()] if isinstance(part, nn.Module) else []
            covered = id(part) in known or (tensors and all(id(tensor) in inside for tensor in tensors))
            if not covered and not _tracks_position(part):
                parts[f"recoverable {name}"] = part
        return parts

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """For a hook that had run before the checkpoint: give it the same draws, and undo what it does to the state."""
        parts = self.learnt()
        snapshot, rng = take_snapshot(parts), capture_rng(self.layout.mesh.device)
        restore_rng(self.hook_rng or rng, self.layout.mesh.device)
        yield
        restore_snapshot(parts, snapshot)
        restore_rng(rng, self.layout.mesh.device)

    # Where the run is

    @property
    def moment(self) -> tuple[Any, ...]:
        """Changes whenever the run moves on."""
        return self.counters.global_step, self.position.finished, self.position.remaining

    def epochs_left(self, epoch_counter: Iterable[Any]) -> Iterator[Any]:
        """The counter's values that are not finished. A limit that a hook had lowered is lowered again."""
        self._epoch_counter = epoch_counter if isinstance(epoch_counter, EpochCounter) else None
        if self._epoch_counter is not None and (saved := (self._place or {}).get("epoch_counter")):
            self._epoch_counter.load_state_dict(saved)
        return self.position.epochs_left(epoch_counter)

    def begin_fit(self, feed: Feed, *, resume: bool, limit_reached: bool) -> None:
        """Go to where the loaded checkpoint was, or else to the start of the epoch counter."""
        self.feed = feed
        if not resume:
            self.position, self._place, self._cut = Position(), None, None
        elif self._cut is not None and not limit_reached:
            self._load_place(self._cut)
            self._cut = None
        self.attributes.start_fit((self._place or {}).get("attributes", {}))
        if self._place is None:
            self.layout.mesh.reseed()
            return
        self.hook_rng = self._place.get("hook_rng")
        restore_rng(self._place["rng"], self.layout.mesh.device)
        if self._place["reseed"]:
            self.layout.mesh.reseed()
            self._rescale(self._place["feed"], length_of(feed.loader))
        self.metrics.load_state_dict(self._place["metrics"])
        for name, buffer in self.layout.own_buffers().items():
            if name in self._place["buffers"]:
                buffer.data = self._place["buffers"][name].to(buffer.device, copy=True)
        if self._place["feed"] is not None and self._place["feed"]["epoch_start"] is None:
            feed.restore_between_epochs(self._place["feed"])

    def take_saved_feed(self) -> Mapping[str, Any] | None:
        """The data position from the checkpoint. Only the first epoch after a resume gets one."""
        place, self._place = self._place, None
        return place and place["feed"]

    def mark_cut(self) -> None:
        """Note where ``optimizer_step_limit`` has cut an epoch short, so that a higher limit goes on from there."""
        self._cut = self._place_of_all_ranks()

    def end_fit(self, *, finished: bool) -> None:
        """Let go of the data, and with it any workers."""
        self.feed, self.is_current, self.was_loaded = None, finished, False

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        window = self.updater.window
        if window is not None and not window.updates:
            logger.warning(
                "A checkpoint inside an accumulation window lacks that window's gradients, so a resume from it "
                "is not exact. Save when should_step is true, or use ckpt_interval_steps."
            )
        self.saved_at = self.moment
        return {
            **self._place_of_all_ranks(),
            "updater": self.updater.state_dict(),
            "skips": self.updater.skips.state_dict(),
            "recovery": self.recovery and self.recovery._state_dict(),
            "cut": self._cut,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.counters.optimizer_step = state.get("counters", state)["optimizer_step"]
        if "updater" in state:
            self.updater.load_state_dict(state["updater"])
        if self.feed is not None:  # A hook has gone back to earlier weights. The run itself goes on.
            self.saved_at = None
            return
        self.is_current, self.was_loaded = False, True
        if "ranks" not in state:  # SpeechBrain's Brain wrote this, and its epoch counter restores itself.
            self.counters.global_step = self.counters.optimizer_step
            self.position, self._place, self._cut = Position(), None, None
            if state["step"]:
                self.counters.step, self.position.remaining = state["step"], "train"
                self._place = speechbrain.unfinished_epoch(state, self.metrics)
            return
        self._load_place(state)
        self._cut = state["cut"]
        self.updater.skips.load_state_dict(state["skips"])
        if self.recovery is not None and state["recovery"] is not None:
            self.recovery._load_state_dict(state["recovery"])
        self.saved_at = self.moment

    def _place_of_all_ranks(self) -> dict[str, Any]:
        redo = self.validation_rng if self.position.remaining == "valid" else None
        own = self._place or {
            "rng": redo or capture_rng(self.layout.mesh.device),
            "feed": self.feed and self.feed.state_dict(),
            "metrics": self.metrics.state_dict(),
            "buffers": {name: buffer.cpu() for name, buffer in self.layout.own_buffers().items()},
            "epoch_counter": self._epoch_counter and self._epoch_counter.state_dict(),
            "hook_rng": self.hook_rng,
            "attributes": self.attributes.state_dict() if self.position.remaining == "valid" else {},
            "reseed": False,
        }
        return {
            "counters": dataclasses.asdict(self.counters),
            "position": dataclasses.asdict(self.position),
            "data_ranks": self.layout.mesh.data_ranks,
            "ranks": gather_from_ranks(own),
        }

    def _load_place(self, state: Mapping[str, Any]) -> None:
        for name, value in state["counters"].items():
            setattr(self.counters, name, value)
        self.position = Position(**state["position"])
        ranks, then, now = state["ranks"], state["data_ranks"], self.layout.mesh.data_ranks
        if len(ranks) == self.layout.mesh.ranks and then == now:
            self._place = ranks[rank()]
            return
        logger.warning(
            f"The checkpoint was saved by {len(ranks)} process(es) with {then} batch(es) a step, and this run "
            f"has {self.layout.mesh.ranks} with {now}. It goes on from about the same place, but is no longer bit-exact."
        )
        feed = ranks[0]["feed"]
        if feed is not None:
            self.counters.step = feed["taken"] * then // now
            share = feed["taken"] / feed["length"] if feed.get("length") else None
            feed = {**feed, "taken": self.counters.step, "share": share, "fingerprint": None, "loader": None}
        self._place = {**ranks[0], "feed": feed, "buffers": {}, "reseed": True}

    def _rescale(self, feed: dict[str, Any] | None, length: int | None) -> None:
        """The batch size may have changed with the number of ranks, so go by the share of the epoch if it is known."""
        if feed is not None and feed.get("share") and length:
            self.counters.step = feed["taken"] = int(feed["share"] * length + 1e-9)


def _tracks_position(part: object) -> bool:
    """Whether a recoverable is an epoch counter, a loader or a sampler, which a rollback leaves alone."""
    return isinstance(part, DataLoader) or (hasattr(part, "__iter__") and not isinstance(part, nn.Module))
