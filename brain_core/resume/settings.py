"""Settings come from the command, and state from the checkpoint: for optimizers and their schedulers.

A checkpoint keeps what its command first built. What this command builds differently is a changed setting, and
what differs between the first command's and the saved state was moved by a scheduler or a hook.

A scheduler that is built after the checkpoint was loaded applies its new settings only from the rate that the run had
reached. A checkpoint with no record of its settings, such as SpeechBrain's, keeps its own values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.nesting import flat_state, load_flat_state
from brain_core.checkpoints.optimizers import is_standard, load_optimizer, missing_state, own_state, rearranged
from brain_core.logs import logger
from brain_core.optim import is_optimizer, is_schedule
from brain_core.resume import schedules
from brain_core.resume.optimizer_config import (
    Change,
    Groups,
    OptimizerConfig,
    changes_between,
    differs,
    groups_of,
    lost_its_scheduler,
    matching_groups,
    matching_places,
    record_of,
    title,
)
from brain_core.trees import Address, mapped

# What torch's schedulers move, beside the rate.
_MOVING = ("T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter")
_CYCLED = ("betas", "momentum")
# Where a ratio makes sense. A momentum, say, must stay below 1.
_SCALING = ("lr", "initial_lr", "base_lrs", "weight_decay")
# Marks a run that continues with a checkpoint's values, which neither its command nor a hook has set.
_INHERITED = "inherited"
_Values = Mapping[Address, Any]


class Settings:
    """Remembers what the command has built, and carries its changes into any state that is loaded.

    Args:
        parts: Returns the run's parts by name.

    Attributes:
        shared: The schedulers with their first records, for a later Brain that is given them already stepped.
    """

    def __init__(self, parts: Callable[[], Mapping[str, Any]], modules: nn.Module) -> None:
        self._parts = parts
        self._modules = modules
        self.built: OptimizerConfig = {}
        self.shared: dict[str, tuple[Any, dict[str, Any]]] = {}
        # For each schedule that can be replayed: its optimizer, its initial state, and the initial groups.
        self._starts: dict[str, tuple[Any, Any, Groups]] = {}
        self._has_loaded = False
        self._last_loaded: OptimizerConfig = {}

    def note(self) -> None:
        """Record the parts that are new. Called before any state is loaded into them."""
        for name, part in self._parts().items():
            schedules_rates = name.startswith("scheduler ") or is_schedule(part)
            # A scheduler that is built on a loaded optimizer may take its state for settings, unless it is torch's.
            is_sound = schedules_rates and (isinstance(part, LRScheduler) or not self._has_loaded)
            if name not in self.built and name in self.shared and self.shared[name][0] is part:
                self.built[name] = self.shared[name][1]
            if name not in self.built and (is_optimizer(part) or is_sound):
                self.built[name] = record_of(part, self._modules)
                if is_sound:
                    self.shared[name] = part, self.built[name]
                if is_sound and not self._has_loaded and (optimizer := schedules.replayed_on(part)) is not None:
                    self._starts[name] = optimizer, _copied(flat_state(part)), groups_of(optimizer)

    def discrepancies(self) -> list[Change]:
        """For a checkpoint without a record: the loaded settings unlike the command's, less those schedulers move."""
        parts = {name: part for name, part in self._parts().items() if name in self.built}
        known = {name: part for name, part in parts.items() if is_optimizer(part) or isinstance(part, LRScheduler)}
        cycles = any("base_momentum" in group for built in self.built.values() for group in built.get("groups", ()))
        changes = changes_between({name: record_of(part, self._modules) for name, part in known.items()}, self.built)
        return [each for each in changes if each.setting.rpartition(".")[2] not in _MOVING + _CYCLED * cycles]

    def has_same_order(self, then: OptimizerConfig) -> bool:
        """Whether each optimizer has its parameters in the order that it had then, or is :meth:`regrouped`."""
        others = {name: now for name, now in self.built.items() if name not in self.regrouped(then)}
        return all(now.get("members") == then.get(name, now).get("members") for name, now in others.items())

    def regrouped(self, then: OptimizerConfig) -> dict[str, list[list[str]]]:
        """The optimizers that had the same parameters in another number of groups, each with those groups."""
        pairs = {name: (then.get(name, {}).get("members"), now.get("members")) for name, now in self.built.items()}
        return {
            name: old
            for name, (old, new) in pairs.items()
            if old and new and len(old) != len(new) and sorted(chain(*old)) == sorted(chain(*new))
        }

    def fitted(self, snapshot: Mapping[str, Any], then: OptimizerConfig) -> dict[str, Any]:
        """A snapshot of a run whose command had built ``then``, with each optimizer's state in its present groups."""
        parts = self._parts()
        fitted = dict(snapshot)
        for name, groups in self.regrouped(then).items():
            earlier = {member: place for place, member in enumerate(chain(*groups))}
            places = [earlier[member] for member in chain(*self.built[name]["members"])]
            fitted[name] = rearranged(snapshot[name], parts[name], places)
        return fitted

    def fit_rates(self, rates: dict[str, list[float]], then: OptimizerConfig | None = None) -> None:
        """Give each of the present groups its rate, in lists from ``then`` or else from the state last loaded."""
        then = self._last_loaded if then is None else then
        for name, groups in self.regrouped(then).items():
            if len(old := rates.get(own := name.removeprefix("optimizer "), [])) == len(groups):
                rates[own] = [old[min(at, len(old) - 1)] for at in matching_places(then[name], self.built[name])]

    def apply(self, then: OptimizerConfig | None) -> None:
        """Called when the parts have loaded the state of a run whose command had built ``then``."""
        self._has_loaded = True
        self._last_loaded = then or {}
        for name, part in self._parts().items() if not then else ():
            if name in self.built and not is_optimizer(part) and is_optimizer(own := self._optimizer_of(name, part)):
                schedules.regroup(part, None, len(own.param_groups))
        if any(_INHERITED in entry for entry in then.values()) if then else self.discrepancies():
            self.built = {name: {**entry, _INHERITED: True} for name, entry in self.built.items()}
        if not then:
            return
        parts = {name: part for name, part in self._parts().items() if name in self.built and name in then}
        left = {name: part for name, part in parts.items() if not is_optimizer(part)}
        own = {
            name: [key for key in left if self._optimizer_of(key, left[key]) is part]
            for name, part in parts.items()
            if name not in left
        }
        for name, keys in own.items():
            _check_order(name, parts[name], then[name], self.built[name])
            places = matching_places(then[name], self.built[name])
            for key in keys if places != list(range(len(then[name]["groups"]))) else ():
                schedules.regroup(left[key], places, len(places))
                then = {**then, key: {**then[key], "values": schedules.in_order(then[key]["values"], places)}}
        if not changes_between(then, self.built):
            return
        for name, keys in own.items():
            if self._apply_to_optimizer(name, then, keys[0] if len(keys) == 1 and keys[0] in self._starts else None):
                del left[keys[0]]
        for name, schedule in left.items():
            was = then[name]
            now = self.built[name]
            _merge_schedule(schedule, was["values"], now["values"], schedules.settings_of(schedule), _INHERITED in was)
            is_late = name not in self._starts and schedules.replayed_on(schedule) is not None
            if is_late and changes_between({name: was}, {name: now}):
                logger.warning(
                    f"The new settings of {title(name)} act only from the rate that the run had reached, even if that "
                    "is 0, since it was built after the checkpoint was loaded. Build it in init_optimizers."
                )

    def _optimizer_of(self, name: str, schedule: Any) -> Any:
        return self._starts[name][0] if name in self._starts else getattr(schedule, "optimizer", None)

    def _apply_to_optimizer(self, name: str, then: OptimizerConfig, schedule: str | None) -> bool:
        """Apply the command's changes to an optimizer. Return whether its schedule was replayed, and so is done."""
        parts = self._parts()
        was = then[name]
        now = self.built[name]
        optimizer = parts[name]
        old = matching_groups(was, now)
        new = now["groups"]
        loaded = groups_of(optimizer)
        replayed = None
        if schedule is not None and (old != new or then[schedule] != self.built[schedule]):
            replayed = self._replay(schedule, parts[schedule], then[schedule], old)
        for group, before, after, saved in zip(optimizer.param_groups, *(replayed or (old, new)), loaded, strict=False):
            _set(group, _merged_group(before, after, saved, _INHERITED in was))
            if lost_its_scheduler(name, then, self.built):
                _set(group, {"lr": after["lr"]})
        if any(each.setting != "lr" for each in changes_between({name: was}, {name: now})):
            _check_state(name, optimizer, was["class"])
        return replayed is not None

    def _replay(self, name: str, schedule: Any, was: Mapping[str, Any], old: Groups) -> tuple[Groups, Groups] | None:
        """Replay the new schedule to this step. Return the groups that the old and the new schedule alone give."""
        optimizer, start, new = self._starts[name]
        now = self.built[name]
        saved = _copied(flat_state(schedule))
        loaded = groups_of(optimizer)
        shared = {at: value for at, value in now["values"].items() if not differs(was["values"], now["values"], at)}
        count = schedules.counts_of(schedule, shared)
        same_class = was["class"] == now["class"]
        counts = count()
        moved = schedules.settings_of(schedule)

        def rewind(state: Any, groups: Groups, values: _Values) -> None:
            schedules.assign(schedule, now["values"])  # Its state dict may leave some out.
            load_flat_state(schedule, _copied(state))
            schedules.assign(schedule, values)
            for group, settings in zip(optimizer.param_groups, groups, strict=False):
                _set(group, settings)

        # If the old one cannot be built again, a hook's change to the rate cannot be told from the schedule's.
        can_rebuild = same_class and schedules.is_alike(was["values"], now["values"]) and "initial_lr" in old[0]
        try:
            rewind(start, *((old, was["values"]) if can_rebuild else (new, {})))
            most = sum(counts) + len(counts)
            steps = schedules.replay(schedule, most, lambda: count() == counts) if same_class else max(counts)
            if steps is None:  # It was given the epoch at each step.
                rewind(saved, loaded, {})
                return None
            before = groups_of(optimizer)
            course = schedules.settings_of(schedule)
            rewind(start, new, {})
            schedules.replay(schedule, steps)
        except (ValueError, ZeroDivisionError) as error:
            raise CheckpointError(
                f"With its new settings {title(name)} does not reach as far as the run has come: {error}. "
                "Lengthen the schedule, or give the new settings an output folder of their own."
            ) from error
        after = groups_of(optimizer)
        if can_rebuild:
            _merge_schedule(schedule, course, schedules.settings_of(schedule), moved, _INHERITED in was)
            return before, after
        scheduled = ("lr", *_CYCLED) if "base_momentum" in loaded[0] | after[0] else ("lr",)
        pairs = zip(old, loaded, strict=False)
        return [group | {key: last[key] for key in scheduled if key in last} for group, last in pairs], after


def _merged(old: Any, new: Any, saved: Any, scales: bool) -> Any:
    """The value to go on with. If it ``scales``, a number that the run has moved keeps its ratio to the setting."""
    if old == new:
        return saved
    if scales and all(type(each) is list and len(each) == len(new) for each in (new, old, saved)):
        return [_merged(*values, scales) for values in zip(old, new, saved, strict=True)]
    are_numbers = type(saved) is float and type(old) in (int, float) and type(new) in (int, float)
    if scales and are_numbers and old and saved != new and not math.isclose(saved, old, rel_tol=1e-6):
        return saved * new / old
    return new


def _merged_group(
    old: Mapping[str, Any], new: Mapping[str, Any], saved: Mapping[str, Any], inherited: bool
) -> dict[str, Any]:
    values = {
        key: _merged(old.get(key, value), value, saved.get(key, value), key in _SCALING and not inherited)
        for key, value in new.items()
    }
    if "initial_lr" in saved and "initial_lr" not in new:  # A scheduler came after the optimizer was recorded.
        values["initial_lr"] = _merged(old["lr"], new["lr"], saved["initial_lr"], not inherited)
    return values


def _merge_schedule(schedule: Any, old: _Values, new: _Values, saved: _Values, inherited: bool) -> None:
    """The meaning of a non-torch scheduler's settings is unknown, so each is scaled as if it were a rate."""
    is_foreign = not isinstance(schedule, LRScheduler) and schedules.replayed_on(schedule) is None
    values = {
        at: _merged(old[at], new[at], saved[at], (is_foreign or at[-1] in _SCALING) and not inherited)
        for at in new.keys() & old.keys() & saved.keys()
    }
    present = schedules.settings_of(schedule)
    schedules.assign(schedule, {at: value for at, value in values.items() if differs(present, values, at)})


def _set(group: dict[str, Any], values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(group.get(key), Tensor):
            group[key].fill_(value)  # A compiled step may hold it.
        else:
            group[key] = value


def _copied(state: Any) -> Any:
    return mapped(state, lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf)


def _check_order(name: str, optimizer: Any, was: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    before, after = ([member for group in entry["members"] for member in group] for entry in (was, now))
    if before != after and sorted(before) == sorted(after) and not is_standard(own_state(optimizer)):
        raise CheckpointError(
            f"The parameters of {title(name)} are in another order than when it was saved, and the state of a "
            f"{type(optimizer).__name__} cannot be rearranged. Declare them in the earlier order."
        )


def _check_state(name: str, optimizer: Any, earlier_class: str) -> None:
    missing = missing_state(optimizer)
    if missing or (missing is None and type(optimizer).__name__ != earlier_class):
        raise CheckpointError(
            f"{type(optimizer).__name__}, as the command now builds it for {title(name)}, needs "
            f"{', '.join(missing or ['a state of its own'])}, which the checkpoint's {earlier_class} did not keep. "
            "Build it as it was, or give the new settings an output folder of their own."
        )
    if any(group.get("fused") or group.get("capturable") for group in optimizer.param_groups):
        load_optimizer(optimizer, own_state(optimizer), same_dtypes=True)  # This puts the count of steps on the device.
