"""The one owner of a run's state, which checkpoints, rollback and replay all go through."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from brain_core.callback import Callback
from brain_core.checkpoints.hooks import find_save_hook
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.origins import Origins
from brain_core.checkpoints.writer import Writer
from brain_core.guards.health import Health
from brain_core.interception import intercepting
from brain_core.optim import is_optimizer, model_parameters_of
from brain_core.options import RunOptions
from brain_core.parts import by_class
from brain_core.protocols import Stateful
from brain_core.spans import all_of
from brain_core.state.bookmark import Bookmark
from brain_core.state.built import groups_of
from brain_core.state.fits import Fits
from brain_core.state.frozen import frozen_values, note_frozen
from brain_core.state.identity import Identity
from brain_core.state.settings import Settings
from brain_core.state.snapshots import OnCopy, restore_snapshot, take_snapshot
from brain_core.state.switches import Switches
from brain_core.torch_private import version_of
from brain_core.trees import leaves
from brain_core.update.updater import Updater


class RunState:
    """Everything that a run's future depends on, as parts by name. Each part gives and takes its own state.

    What was :meth:`learnt` is what a rollback rewinds. The other parts only ever move on.

    Attributes:
        extras: What has state beside the modules and optimizers: callbacks, and modules that save through hooks.
        origins: Knows the weights that never trained, which no capture copies.
    """

    def __init__(
        self,
        updater: Updater,
        bookmark: Bookmark,
        options: RunOptions,
        hooked: Mapping[str, nn.Module],
        callbacks: Sequence[Callback],
    ) -> None:
        self.updater, self.bookmark = updater, bookmark
        self.layout, self.counters, self.optimizers = updater.layout, updater.counters, updater.optimizers
        self.callbacks = by_class(each for each in callbacks if hasattr(each, "state_dict"))
        self.extras = {**hooked, **{f"callback_{name}": each for name, each in self.callbacks.items()}}
        self.health, self.settings = updater.health, Settings(self.learnt, self.layout.modules)
        self.switches = Switches(options, self.layout.modules)
        self.fits = Fits()
        self.identity = Identity(self.layout.modules, options, self.callbacks)
        self._onward: dict[str, Stateful] = {"bookmark": bookmark, "counters": self.counters, "skips": updater.skips}
        self._onward |= {"health": self.health, "switches": self.switches}
        self._recoverables: Mapping[str, Any] = {}
        self.origins, self.writer = Origins(), Writer()

    def include(self, name: str, part: Stateful) -> None:
        """Add a part that no rollback rewinds."""
        self._onward[name] = part

    def follow(self, recoverables: Mapping[str, Any]) -> None:
        """Count whatever comes to be among a checkpointer's recoverables as learnt."""
        self._recoverables = recoverables

    def capture(self, names: Iterable[str], *, lend: bool = False, on_copy: OnCopy | None = None) -> dict[str, Any]:
        """Copy the state of these parts to main memory. Every rank must call this."""
        parts = self._onward | self.learnt()
        chosen = {name: parts[name] for name in names}
        note_frozen(chosen, self.origins)
        return take_snapshot(chosen, self.origins, lend=lend, on_copy=on_copy)

    def check(self, captured: Mapping[str, Any]) -> None:
        """Raise ``CheckpointError`` if frozen weights that the capture leaves out have been overwritten."""
        for name, part in self.learnt().items():
            frozen_values(part, captured.get(name), self.origins)

    def restore(self, captured: Mapping[str, Any]) -> None:
        """Give each part its state, if that was captured. The capture stays good for another use."""
        restore_snapshot(self.learnt(), captured, self.origins)
        for name, part in self._onward.items():
            if name in captured:
                part.load_state_dict(copy.deepcopy(captured[name]))

    def learnt(self) -> dict[str, Any]:
        """The modules, optimizers, schedulers, scaler, guard statistics, extras and the user's recoverables."""
        modules = self.layout.modules
        # Snapshots on disk go by these names, and by the parts' classes.
        parts: dict[str, Any] = {"modules": modules, "updater": self.updater}
        parts |= {f"optimizer {name}": optimizer for name, optimizer in self.optimizers.named.items()}
        parts |= {f"scheduler {name}": scheduler for name, scheduler in self.optimizers.schedulers.items()}
        parts |= {f"hooked {name}": part for name, part in self.extras.items()}
        known, inside = set(map(id, parts.values())), set(map(id, tensors_of(modules)))
        for name, part in self._recoverables.items():
            tensors = tensors_of(part) if isinstance(part, nn.Module) else []
            covered = id(part) in known or (tensors and inside.issuperset(map(id, tensors)))
            if name != BRAIN and not covered and not _tracks_position(part) and _can_be_copied(part):
                parts[f"recoverable {name}"] = part
        return parts

    def marks(self) -> list[Any]:
        """Cheap to take, and different once a hook has moved a rate, a scheduler or another of the user's objects."""
        parts = [*self.learnt().values(), *(part for name, part in self._recoverables.items() if name != BRAIN)]
        return [mark for part in parts if not _tracks_position(part) for mark in _marks_of(part)]

    @contextlib.contextmanager
    def repeatable(self) -> Iterator[None]:
        """For the hooks at a stage's start. The checkpoint has what they do, so on a resume that is undone."""
        # A hook may write to any weight but those that the checkpoint found untouched, so no more are left out.
        before = (
            (take_snapshot(self.learnt(), self.origins), self.switches.read())
            if self.bookmark.progress.current.resumed
            else None
        )
        names = set(self.layout.modules)
        optimizers = self.optimizers.named.values() if before is not None else ()
        with (
            self.bookmark.same_draws(),
            all_of(intercepting(each, "add_param_group", _once(each)) for each in optimizers),
        ):
            yield
            if before is not None:
                self.restore({**before[0], "modules": self._with_newcomers(before[0]["modules"], names)})
                self.switches.write(before[1])

    @contextlib.contextmanager
    def sparing_health(self) -> Iterator[None]:
        """For updates whose losses say nothing of how the run is doing. The guards still judge them."""
        before, self.updater.health = self.updater.health, Health(lambda: math.inf, lambda warning: None)
        try:
            yield
        finally:
            self.updater.health = before

    def _with_newcomers(self, state: dict[str, Any], names: set[str]) -> dict[str, Any]:
        """A module that the hook has added to these stays as the hook has made it."""
        added = {name: module for name, module in self.layout.modules.items() if name not in names}
        if added:
            state.update(take_snapshot({"modules": nn.ModuleDict(added)})["modules"])
        return state


def _once(optimizer: Any) -> Callable[..., None]:
    """An ``add_param_group`` for a hook that runs again, and whose group the checkpoint has brought back already."""

    def add_unless_held(add: Callable[[dict[str, Any]], None], param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        members = [given] if isinstance(given, Tensor) else list(given)
        held = set(model_parameters_of(optimizer))
        if not all((each[1] if isinstance(each, tuple) else each) in held for each in members):
            add({**param_group, "params": members})

    return add_unless_held


def tensors_of(module: nn.Module) -> list[Any]:
    """The module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]


def _marks_of(part: Any) -> list[Any]:
    if isinstance(part, nn.Module):
        part = [weight for weight in part.parameters() if not nn.parameter.is_lazy(weight)]
    elif is_optimizer(part):
        part = groups_of(part)
    else:
        part = getattr(part, "__dict__", None)
    return [
        version_of(leaf) if isinstance(leaf, Tensor) else repr(leaf)
        for _, leaf in leaves(part)
        if isinstance(leaf, int | float | str) or (isinstance(leaf, Tensor) and not nn.parameter.is_lazy(leaf))
    ]


def _can_be_copied(part: object) -> bool:
    """An object that only the checkpointer's custom hooks can save cannot."""
    return hasattr(part, "state_dict") or find_save_hook(part) is not None


def _tracks_position(part: object) -> bool:
    """Whether a recoverable is an epoch counter, a loader or a sampler, which a rollback leaves alone."""
    return isinstance(part, DataLoader) or (hasattr(part, "__iter__") and not isinstance(part, nn.Module))
