"""What both the command and a hook may set, beside the optimizers: run options, ``requires_grad`` and modes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from brain_core.checkpoints.wrappers import plain_names
from brain_core.logs import some_of
from brain_core.options import MUTABLE_OPTIONS, RunOptions
from brain_core.resume.optimizer_config import Change
from brain_core.state.eval_mode import eval_choices, set_choice

# The command's changes to these are reported. Other options do not change what is learnt, or are reported elsewhere.
_COMPARED = ("max_grad_norm", "grad_accumulation_factor", "valid_interval_steps", "valid_interval_epochs")
_TRAINS = "trains "
_STAYS_IN_EVAL = "stays in eval "


class MutableOptions:
    """Restores each option to its checkpointed value, unless the command now gives it another initial value.

    A loaded state waits for the fit's start, since ``on_fit_start`` is part of what the command builds.
    """

    def __init__(self, options: RunOptions, modules: nn.ModuleDict) -> None:
        self._options = options
        self._modules = modules
        self._first: dict[str, Any] | None = None
        self._waiting: Mapping[str, Any] | None = None

    def start(self) -> list[Change]:
        """Begin a fit, and return what the command has changed."""
        first = self._first = self._first or self.read()
        saved = self._waiting
        self._waiting = None
        if saved is None:
            return []
        then = saved["first"]
        now = saved["now"]
        # An on_fit_start may have set a value from the loaded state, and then it is what the run had.
        changed = [key for key in first if key in then and then[key] != first[key] != now.get(key)]
        self.write({key: value for key, value in now.items() if key not in changed})
        changes = [Change("the run", key, then[key], first[key]) for key in changed if key in _COMPARED]
        for prefix, setting in ((_TRAINS, "requires_grad"), (_STAYS_IN_EVAL, "eval mode")):
            for value in (True, False):
                keys = [key for key in changed if key.startswith(prefix) and first[key] == value]
                if names := [key.removeprefix(prefix) for key in keys]:
                    changes.append(Change(some_of(names, 1), setting, not value, value))
        return changes

    def read(self) -> dict[str, Any]:
        """The current run options, ``requires_grad`` flags and modes."""
        flags = {_TRAINS + name: weight.requires_grad for weight, name in plain_names(self._modules).items()}
        modes = {_STAYS_IN_EVAL + name: is_chosen for name, (_, is_chosen) in eval_choices(self._modules).items()}
        return {name: getattr(self._options, name) for name in MUTABLE_OPTIONS} | flags | modes

    def write(self, values: Mapping[str, Any]) -> None:
        """Set the options, flags and modes that ``values`` has."""
        for name in MUTABLE_OPTIONS:
            setattr(self._options, name, values.get(name, getattr(self._options, name)))
        for weight, name in plain_names(self._modules).items():
            weight.requires_grad = values.get(_TRAINS + name, weight.requires_grad)
        for name, (module, is_chosen) in eval_choices(self._modules).items():
            if values.get(_STAYS_IN_EVAL + name, is_chosen) != is_chosen:
                set_choice(module, stays_in_eval=not is_chosen)

    def state_dict(self) -> Mapping[str, Any]:
        return self._waiting or {"first": self._first or self.read(), "now": self.read()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state
