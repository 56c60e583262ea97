"""Undoing what a pass has done to the user's own objects: counters, lists of results, metrics and schedules."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from brain_core.optim import is_optimizer, is_schedule
from brain_core.protocols import Run
from brain_core.trees import is_container, leaves

#: Mutable values, each with a copy of its content, or with its length if it is a long list.
Saved = list[tuple[Any, Any]]

# All this is copied for each window. Anything larger is data, or a list that is only ever appended to.
_MOST_ITEMS, _MOST_ELEMENTS = 1000, 16_384
_MUTABLE = (list, dict, set, collections.deque, Tensor, np.ndarray)


class Notes:
    """Remembers the Brain's attributes, those of its metrics and schedules, and the containers and arrays in them."""

    def __init__(self, run: Run, logged: list[Any]) -> None:
        self._run, self._logged = run, logged
        self._deep: list[Any] = []
        self._flat: list[dict[str, Any]] = []
        self._metrics: list[dict[str, Any]] = []

    def survey(self, others: Iterable[Any]) -> None:
        """Find the objects that keep a tally, which hooks make anew for each stage. ``others`` are kept as well."""
        run = self._run
        found: dict[int, Any] = {}
        for _, value in leaves([vars(run), vars(run.hparams), run.modules, *others], _is_small_container, depth=3):
            for each in value.modules() if isinstance(value, nn.Module) else [value]:
                found[id(each)] = each
        self._deep, self._flat, self._metrics = [vars(run)], [vars(run.hparams)], []
        for each in found.values():
            if is_optimizer(each):
                self._flat += each.param_groups
            elif isinstance(each, nn.Module):
                if hasattr(type(each), "compute"):
                    self._metrics.append(vars(each))
            elif _keeps_a_tally(each):
                self._deep.append(vars(each))

    def take(self) -> Saved:
        """What there is now, for :func:`put_back`."""
        saved: Saved = [(self._logged, len(self._logged))]
        for holder in self._deep:
            _save(holder, saved, depth=3)
        for holder in (*self._flat, *self._metrics):
            saved.append((holder, holder.copy()))
        for holder in self._metrics:  # They are modules, whose private tables are many, and no part of the tally.
            for name, value in holder.items():
                if name[0] != "_" and isinstance(value, _MUTABLE):
                    _save(value, saved, depth=1)
        return saved


def put_back(saved: Saved) -> None:
    """Undo every change since :meth:`Notes.take`. What was saved stays good for another use."""
    for value, content in saved:
        if isinstance(value, Tensor):
            if value.shape == content.shape and not _same(value, content):
                value.data.copy_(content)
        elif isinstance(value, np.ndarray):
            value[...] = content
        elif isinstance(content, int):
            del value[content:]
        else:
            value.clear()
            (value.update if isinstance(value, dict | set) else value.extend)(content)


def _save(value: Any, saved: Saved, depth: int) -> None:
    if isinstance(value, Tensor):
        if type(value) is Tensor and not (value.requires_grad or value.is_sparse) and value.numel() <= _MOST_ELEMENTS:
            saved.append((value, value.clone()))
    elif isinstance(value, np.ndarray):
        if value.size <= _MOST_ELEMENTS and value.flags.writeable:
            saved.append((value, value.copy()))
    elif len(value) <= _MOST_ITEMS:
        saved.append((value, value.copy()))
        if depth and isinstance(value, dict):
            items = value.values()
            for item in itertools.compress(items, map(isinstance, items, itertools.repeat(_MUTABLE))):
                _save(item, saved, depth - 1)
    elif isinstance(value, list):
        saved.append((value, len(value)))


def _same(tensor: Tensor, copy: Tensor) -> bool:
    """A constant may be expanded, and then cannot be written to."""
    return bool(((tensor == copy) | (tensor != tensor) & (copy != copy)).all())


def _is_small_container(value: Any) -> bool:
    return is_container(value) and len(value) <= _MOST_ITEMS


def _keeps_a_tally(value: object) -> bool:
    is_meter = any(callable(getattr(type(value), name, None)) for name in ("update", "append"))
    return hasattr(value, "__dict__") and (is_meter or is_schedule(value))
