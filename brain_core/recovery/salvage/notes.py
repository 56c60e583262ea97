"""Undoing what a pass has done to the user's own objects: counters, lists of results, metrics and schedules."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.interception import is_users
from brain_core.optim import is_optimizer, is_schedule
from brain_core.protocols import Run
from brain_core.trees import is_container, leaves

#: Mutable values, each with a copy of its content, or with its length if it is a long list.
Saved = list[tuple[Any, Any]]

# All this is copied for each window. Anything larger is data, or a list that is only ever appended to.
_MOST_ITEMS, _MOST_ELEMENTS = 1000, 16_384
# A subclass of these may copy and update in ways of its own.
_MAPPINGS = frozenset({dict, collections.OrderedDict, collections.defaultdict, collections.Counter})
_MUTABLE = _MAPPINGS | {list, set, collections.deque, Tensor, np.ndarray}


class Notes:
    """Remembers the attributes of the Brain, of its modules and of its tallies, and the containers and arrays in them.

    A model has many modules, and few that a pass writes to. So all are kept until :meth:`narrow` has seen which.
    """

    def __init__(self, run: Run, logged: list[Any]) -> None:
        self._run, self._logged = run, logged
        self._deep: list[dict[str, Any]] = []
        self._flat: list[dict[str, Any]] = []
        self._modules: list[dict[str, Any]] = []
        self._metrics: set[int] = set()

    def survey(self, others: Iterable[Any]) -> None:
        """Find the objects that keep a tally, which hooks make anew for each stage. ``others`` are kept as well."""
        run = self._run
        found: dict[int, Any] = {}
        for _, value in leaves([vars(run), vars(run.hparams), run.modules, *others], _is_small_container, depth=3):
            for each in value.modules() if isinstance(value, nn.Module) else [value]:
                found[id(each)] = each
        self._deep, self._flat, self._modules = [vars(run)], [vars(run.hparams)], [vars(run.hparams)]
        self._metrics = {id(vars(each)) for each in found.values() if isinstance(each, nn.Module) and _is_tally(each)}
        for each in found.values():
            if is_optimizer(each):
                self._flat += each.param_groups
            elif not (hasattr(each, "__dict__") and is_users(each, "__init__")):
                continue
            elif isinstance(each, nn.Module):
                self._modules.append(vars(each))
            elif _is_tally(each) or is_schedule(each):
                self._deep.append(vars(each))

    def narrow(self, saved: Saved) -> None:
        """From now on keep only the modules whose attributes have changed since then, and the metrics."""
        changed = {id(value) for value, content in saved if type(value) is not Tensor and _has_changed(value, content)}
        changed |= self._metrics
        self._modules = [each for each in self._modules if not changed.isdisjoint(map(id, [each, *each.values()]))]

    def take(self) -> Saved:
        """What there is now, for :func:`put_back`."""
        saved: Saved = [(self._logged, len(self._logged))]
        for holder in self._deep:
            _save(holder, saved, depth=3)
        for holder in (*self._flat, *self._modules):
            saved.append((holder, holder.copy()))
        for holder in self._modules:  # A module's private tables are many, and hold its weights, buffers and hooks.
            for name, value in holder.items():
                if type(value) in _MUTABLE and not str(name).startswith("_"):
                    _save(value, saved, depth=1)
        return saved


def put_back(saved: Saved) -> None:
    """Undo every change since :meth:`Notes.take`. What was saved stays good for another use."""
    for value, content in saved:
        if not _has_changed(value, content):
            continue
        if isinstance(value, Tensor):
            value.data = content.clone()
        elif isinstance(value, np.ndarray):
            value[...] = content
        elif isinstance(content, int):
            del value[content:]
        else:
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(content)


def sparing(saved: Saved, since: Saved) -> Saved:
    """``saved``, less what has changed ``since``. That was the loader's doing, which is not to be undone."""
    changed = {id(value): content for value, content in since if _has_changed(value, content)}
    kept = [entry for entry in saved if id(entry[0]) not in changed]
    for value, content in saved:
        if id(value) in changed and isinstance(value, dict):
            then = changed[id(value)]
            staying = {key: item for key, item in content.items() if key in value or key not in then}
            kept.append((value, staying | {key: item for key, item in value.items() if then.get(key) is not item}))
    return kept


def _save(value: Any, saved: Saved, depth: int) -> None:
    if type(value) is Tensor:
        is_plain = value.layout == torch.strided and not (value.requires_grad or value.is_nested or value.is_meta)
        if is_plain and value.numel() <= _MOST_ELEMENTS and not value.is_inference():
            saved.append((value, value.clone()))
    elif type(value) is np.ndarray:
        if value.size <= _MOST_ELEMENTS and value.flags.writeable:
            saved.append((value, value.copy()))
    elif len(value) <= _MOST_ITEMS:
        saved.append((value, value.copy()))
        if depth and type(value) in _MAPPINGS:
            for item in value.values():
                if type(item) in _MUTABLE:
                    _save(item, saved, depth - 1)
    elif type(value) is list:
        saved.append((value, len(value)))


def _has_changed(value: Any, content: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        is_same = value.shape == content.shape and ((value == content) | (value != value) & (content != content)).all()
        return not is_same
    if isinstance(content, int):
        return len(value) != content
    if isinstance(value, dict):
        return value.keys() != content.keys() or any(map(operator.is_not, value.values(), content.values()))
    return len(value) != len(content) or any(map(operator.is_not, value, content))


def _is_small_container(value: Any) -> bool:
    return is_container(value) and len(value) <= _MOST_ITEMS


def _is_tally(value: object) -> bool:
    """A metric, a meter, or SpeechBrain's statistics."""
    names = ("compute",) if isinstance(value, nn.Module) else ("update", "append")
    return any(callable(getattr(type(value), name, None)) for name in names)
