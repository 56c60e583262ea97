"""What both the command and a hook may set, beside the optimizers: some run options, and ``requires_grad``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from brain_core.checkpoints.wrappers import plain_names
from brain_core.logs import some_of
from brain_core.options import RunOptions
from brain_core.state.built import Change

_OPTIONS = ("max_grad_norm", "grad_accumulation_factor")
_TRAINS = "trains "


class Switches:
    """Each is restored as the run had it, unless the command now starts it otherwise.

    A loaded state waits for the fit's start, since ``on_fit_start`` is part of what the command builds.
    """

    def __init__(self, options: RunOptions, modules: nn.Module) -> None:
        self._options, self._modules = options, modules
        self._first: dict[str, Any] | None = None
        self._waiting: Mapping[str, Any] | None = None

    def start(self) -> list[Change]:
        """Begin a fit, and return what the command has changed."""
        first = self._first = self._first or self.read()
        saved, self._waiting = self._waiting, None
        if saved is None:
            return []
        then, now = saved["first"], saved["now"]
        # An on_fit_start may have set a value from the loaded state, and then it is what the run had.
        changed = [key for key in first if key in then and then[key] != first[key] != now.get(key)]
        self.write({key: value for key, value in now.items() if key not in changed})
        changes = [Change("the run", key, then[key], first[key]) for key in changed if key in _OPTIONS]
        for trains in (True, False):
            if names := [key.removeprefix(_TRAINS) for key in changed if key not in _OPTIONS and first[key] == trains]:
                owner = some_of(names, 1)
                changes.append(Change(owner, "requires_grad", not trains, trains))
        return changes

    def read(self) -> dict[str, Any]:
        """Their present values."""
        flags = {_TRAINS + name: weight.requires_grad for weight, name in plain_names(self._modules).items()}
        return {name: getattr(self._options, name) for name in _OPTIONS} | flags

    def write(self, values: Mapping[str, Any]) -> None:
        """Set those that ``values`` has."""
        for name in _OPTIONS:
            setattr(self._options, name, values.get(name, getattr(self._options, name)))
        for weight, name in plain_names(self._modules).items():
            weight.requires_grad = values.get(_TRAINS + name, weight.requires_grad)

    def state_dict(self) -> Mapping[str, Any]:
        return self._waiting or {"first": self._first or self.read(), "now": self.read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state
