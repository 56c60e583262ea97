"""What a user's hooks have noted on the Brain, for a run that resumes without calling them again."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from brain_core.stage import Stage
from brain_core.trees import children


class HookAttributes:
    """Carries plain attributes from an epoch's training stage to its validation.

    ``on_stage_end`` commonly keeps the training loss in an attribute, to report it after the validation. A run
    that resumes at the validation cannot call that hook again, since it may have stepped a schedule or saved.

    Attributes:
        complete: Whether everything that the training stage has set is plain, and so can be carried.
    """

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        self._before_fit: dict[str, Any] = {}
        self._before_stage: dict[str, Any] = {}
        self._settled: dict[str, Any] | None = None
        self.complete = True

    def start_fit(self, saved: Mapping[str, Any]) -> None:
        """Put back what a checkpoint has carried."""
        self._before_fit, self._settled, self.complete = dict(self._attributes), dict(saved), True
        self._attributes.update(saved)

    def start_training(self) -> None:
        """Called before the training stage's first hook."""
        self._before_stage, self._settled, self.complete = dict(self._attributes), None, True

    def end_training(self) -> None:
        """Called after its last, since the validation's own hooks will run again."""
        self._settled = self.state_dict()
        self.complete = all(map(_is_plain, self._set_since(self._before_stage).values()))

    def state_dict(self) -> dict[str, Any]:
        if self._settled is not None:
            return self._settled
        return self._plain_since(self._before_fit)

    def by_stage(self) -> dict[str, dict[str, Any]]:
        """The plain entries of dicts by stage. They are filled batch by batch, and a resume may have no batch left."""
        dicts = {name: value for name, value in self._attributes.items() if type(value) is dict and len(value) <= 3}
        return {
            name: {stage.name: value[stage] for stage in Stage if stage in value and _is_plain(value[stage])}
            for name, value in dicts.items()
            if any(stage in value for stage in Stage)
        }

    def load_by_stage(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Put those into the dicts that ``on_fit_start`` has made."""
        for name, entries in saved.items():
            if type(held := self._attributes.get(name)) is dict:
                held.update({Stage[stage]: value for stage, value in entries.items()})

    @contextlib.contextmanager
    def changes(self) -> Iterator[dict[str, Any]]:
        """Yield a dict that gets copies of the plain attributes that the block sets."""
        before, changes = dict(self._attributes), dict[str, Any]()
        yield changes
        changes.update(copy.deepcopy(self._plain_since(before)))

    def put_back(self, changes: Mapping[str, Any]) -> None:
        """Set them again."""
        self._attributes.update(copy.deepcopy(changes))

    def _plain_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in self._set_since(before).items() if _is_plain(value)}

    def _set_since(self, before: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value for name, value in self._attributes.items() if name not in before or before[name] is not value
        }


def _is_plain(value: object) -> bool:
    if type(value) in (dict, list, tuple):
        return all(_is_plain(key) and _is_plain(child) for key, child in children(value))
    if type(value) is Tensor:
        return not value.ndim and not value.requires_grad
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)
