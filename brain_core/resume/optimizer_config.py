"""A record of the optimizers and schedulers as a command has built them, and the differences between two records.

A hook may put another optimizer in the place of the first, as in a change from Adam to SGD. A resume builds that again
from such a record.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from brain_core.checkpoints.optimizers import names_in, names_of
from brain_core.optim import is_optimizer, masters_of
from brain_core.resume.schedules import FUNCTION, UNKNOWN, plain, settings_of

#: The name of the optimizer that ``opt_class`` builds.
SOLE = "opt_class"
#: By the name of each part: its ``class``, and an optimizer's ``groups`` and their ``members`` or else its ``values``.
OptimizerConfig = dict[str, dict[str, Any]]
Groups = list[dict[str, Any]]


class Change(NamedTuple):
    """One setting that differs, with the name of its ``owner`` for a reader."""

    owner: str
    setting: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.setting} of {self.owner} from {self.old} to {self.new}"


def record_of(part: Any, modules: nn.Module) -> dict[str, Any]:
    """The entry for an optimizer or a scheduler as it is now."""
    if not is_optimizer(part):
        return {"class": type(part).__name__, "values": settings_of(part)}
    names = iter(names_of(part, names_in({"": modules})))
    members = [[next(names) for _ in group["params"]] for group in part.param_groups]
    return {"class": type(part).__name__, "groups": groups_of(part), "members": members}


def groups_of(optimizer: Any) -> Groups:
    """The plain settings of each of its groups."""
    groups = (
        {key: plain(group[key]) for key in group if not key.startswith("param")} for group in optimizer.param_groups
    )
    return [{key: value for key, value in group.items() if value is not UNKNOWN} for group in groups]


def matching_places(then: Mapping[str, Any], now: Mapping[str, Any]) -> list[int]:
    """For each group of ``now``, the index of the ``then`` group that held its first parameter, or else its own."""
    holders = {member: place for place, members in enumerate(then["members"]) for member in members}
    return [holders.get(next(iter(members), ""), place) for place, members in enumerate(now["members"])]


def matching_groups(then: Mapping[str, Any], now: Mapping[str, Any]) -> Groups:
    """The group of ``then`` that matches each group of ``now``. A new group matches itself."""
    groups = [*then["groups"], *now["groups"][len(then["groups"]) :]]
    return [groups[place] for place in matching_places(then, now)]


def changes_between(then: OptimizerConfig, now: OptimizerConfig) -> list[Change]:
    """Each setting that differs, less those that only follow from another."""
    changes = []
    for name in (name for name in now if name in then):
        old = _by_name(then[name], now[name])
        new = _by_name(now[name], now[name])
        changes += [Change(title(name) + key[0], key[1], old[key], new[key]) for key in new if differs(old, new, key)]
        if lost_its_scheduler(name, then, now):
            changes.append(Change(title(name), "scheduler", then[_scheduler_of(name)]["class"], None))
    return changes


def differs(old: Mapping[Any, Any], new: Mapping[Any, Any], key: Any) -> bool:
    """Whether both have the key, with other values. NaN is no change from NaN."""
    return key in old and old[key] != new[key] and repr(old[key]) != repr(new[key])


def lost_its_scheduler(name: str, then: OptimizerConfig, now: OptimizerConfig) -> bool:
    """Whether this is an optimizer for which ``scheduler_factory`` no longer makes one."""
    return name.startswith("optimizer ") and _scheduler_of(name) in then.keys() - now.keys()


def title(name: str) -> str:
    """What the log calls a part."""
    kind, _, own = name.partition(" ")
    return own if kind == "recoverable" else f"the {kind}" if own == "opt_class" else f"the {kind} {own}"


def _scheduler_of(name: str) -> str:
    return name.replace("optimizer", "scheduler", 1)


def _by_name(part: Mapping[str, Any], now: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    settings = {("", "class"): part["class"]}
    for address, value in part.get("values", {}).items():
        if address[-1] != "base_lrs":
            settings["", ".".join(str(key).lstrip("_") for key in address if key != FUNCTION)] = value
    groups = matching_groups(part, now) if "groups" in part else []
    if groups:
        settings["", "the number of groups"] = len(part["groups"])
    for index, group in enumerate(groups):
        where = f"'s group {index}" if len(groups) > 1 else ""
        settings |= {(where, key): group[key] for key in group if key not in ("initial_lr", "max_lr", "min_lr")}
        settings[where, "lr"] = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    return settings


def described(optimizers: Mapping[str, Optimizer], built: OptimizerConfig, modules: nn.Module) -> dict[str, Any] | None:
    """The sole optimizer's class and group members, if it is one of torch's and unlike what the command built."""
    optimizer = optimizers.get(SOLE)
    first = built.get(f"optimizer {SOLE}")
    if first is None or type(optimizer) is not getattr(torch.optim, type(optimizer).__name__, None):
        return None
    outline = _outline(record_of(optimizer, modules))
    return None if masters_of(optimizer) or outline == _outline(first) else outline


def rebuilt(outline: Mapping[str, Any] | None, first: Optimizer, modules: nn.Module) -> Optimizer | None:
    """An optimizer that can load the state of the one described, unless ``first`` can, or the weights are unknown."""
    if outline is None or _outline(outline) == _outline(record_of(first, modules)):
        return None
    weights = {name: weight for weight, name in names_in({"": modules}).items()}
    kind = getattr(torch.optim, outline["class"], None)
    if not isinstance(kind, type) or any(name not in weights for group in outline["members"] for name in group):
        return None
    optimizer: Optimizer = kind([{"params": [weights[name] for name in group]} for group in outline["members"]])
    return optimizer


def _outline(record: Mapping[str, Any]) -> dict[str, Any]:
    return {"class": record["class"], "members": record["members"]}
