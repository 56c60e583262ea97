"""Mistakes in dropout, normalisation and seeding."""

from __future__ import annotations

import ast
import linecache
import random
import re
import traceback
from collections.abc import Callable, Collection, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from brain_core.checkpoints.wrappers import plain_key
from brain_core.checks.check import FIRST_BATCHES, Check, Seen
from brain_core.checks.sample import Sample
from brain_core.checks.sandbox import Sandbox
from brain_core.checks.source import is_framework, present_place, source_of
from brain_core.context import RunContext
from brain_core.interception import methods_naming
from brain_core.optim import model_weight
from brain_core.records import Update
from brain_core.stage import Stage
from brain_core.torch_private import NormLayer

_SEEDERS = ("manual_seed", "seed", "seed_everything", "set_seed")
_GLOBAL_SEEDING = re.compile(r"\b(torch\.(cuda\.)?manual_seed|random\.seed|seed_everything|set_seed)\(")
_OUTSIDE_THE_STEP = ("__init__", "on_fit_start", "on_stage_start", "on_stage_end")
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "scaled_dot_product_attention")
_KERAS_MOMENTUM = 0.9
_PASSES_IN_EVAL_MODE = 7  # More than a critic's turns.

#: A call's arguments, by position or by keyword.
_Arguments = Mapping[int | str, Any]


class _Calls(TorchFunctionMode):
    """Shows each call of a function of torch's to ``note``, with its name and the frame that made it."""

    def __init__(self, names: Collection[str], note: Callable[[str, _Arguments, FrameType], None]) -> None:
        super().__init__()
        self._names = names
        self._note = note

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if (name := getattr(func, "__name__", "")) in self._names:
            self._note(name, dict([*enumerate(args), *(kwargs or {}).items()]), _caller())
        return func(*args, **(kwargs or {}))


def _caller() -> FrameType:
    """The innermost frame that is a module's, or else is neither torch's nor ours."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return next(
        each for each in frames if each.f_code.co_name == "forward" or not is_framework(each.f_code.co_filename)
    )


class ValidationDropout(Check):
    """Monte Carlo dropout asks for it by ``training=True`` or ``train()``, or runs the same input again."""

    name = "validation_dropout"
    cost = "The validation and test scores are noisy, and worse than the model's."
    fix = (
        "Pass training=self.training to F.dropout, and a dropout_p of 0 outside training. Build each layer in "
        "__init__, inside modules."
    )
    stages = (Stage.VALID,)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._has_validated = False
        self._seen: Seen = None
        self._first_input: Tensor | None = None

    def on_validation_sample(self, training: Sample, validation: Sample) -> Seen:
        self._has_validated = True
        return None

    def probe(self, sandbox: Sandbox) -> Seen:
        if not self._has_validated:
            return None
        with sandbox.running(sandbox.batch, around=_Calls(_DROPOUTS, self._note)):
            return self._seen

    def _note(self, name: str, arguments: _Arguments, caller: FrameType) -> None:
        is_attention = name == "scaled_dot_product_attention"
        if not (arguments.get("dropout_p", arguments.get(4)) if is_attention else _drops(arguments)):
            return
        values = arguments.get(0, arguments.get("query"))
        if self._first_input is None:
            self._first_input = values.detach().clone()
            is_asked_for = not (is_attention or _leaves_training_out(caller))
            self._seen = self._blame(name, caller.f_locals.get("self"), is_asked_for=is_asked_for)
        elif values.shape == self._first_input.shape and torch.equal(values, self._first_input):
            self._seen = None

    def _blame(self, function: str, owner: object, *, is_asked_for: bool) -> Seen:
        if isinstance(owner, nn.Module) and owner.training:
            if owner in set(self.context.modules.modules()):
                return None
            return f"A {type(owner).__name__} that is not in modules drops values in validation{present_place()}."
        return None if is_asked_for else f"F.{function} drops values in validation{present_place()}."


def _drops(arguments: _Arguments) -> bool:
    return bool(
        arguments.get("p", arguments.get(1)) and arguments.get("training", arguments.get(2, arguments.get("train")))
    )


def _leaves_training_out(frame: FrameType) -> bool:
    """Whether the frame's call of a dropout has no ``training``. When a mode sees the call, torch has filled it in."""
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    calls = (each for each in ast.walk(tree) if isinstance(each, ast.Call) and each.lineno == frame.f_lineno)
    dropouts = (each for each in calls if ast.unparse(each.func).endswith(_DROPOUTS))
    return any(
        len(each.args) < 3 and {word.arg for word in each.keywords} <= {"input", "p", "inplace"} for each in dropouts
    )


class BatchNormMomentum(Check):
    """A momentum of exactly 1 is a way to ask for the last batch's statistics."""

    name = "batch_norm_momentum"
    cost = "In torch it is the weight of the new batch, so validation uses little but the last batch's statistics."
    fix = "Use 1 minus the momentum of Keras or TensorFlow: 0.01 for 0.99."

    def on_start(self) -> Seen:
        modules = self.context.modules
        for key, module in modules.named_modules():
            momentum = isinstance(module, NormLayer) and module.track_running_stats and module.momentum
            if module.training and _KERAS_MOMENTUM <= (momentum or 0) < 1:
                return f"{plain_key(modules, key)} has a momentum of {momentum}."
        return None

    def probe(self, sandbox: Sandbox) -> Seen:
        seen = []

        def note(name: str, arguments: _Arguments, caller: FrameType) -> None:
            is_updating = arguments.get("training") and arguments.get(1) is not None
            if is_updating and _KERAS_MOMENTUM <= (momentum := arguments.get("momentum", 0)) < 1:
                seen.append(f"F.batch_norm has a momentum of {momentum}{present_place()}.")

        with sandbox.running(sandbox.batch, training=True, around=_Calls(["batch_norm"], note)):
            return next(iter(seen), None)


class LeftInEvalMode(Check):
    """A module that is in eval mode from the first batch on is meant to be, as is one that gets ``train(False)``."""

    name = "left_in_eval_mode"
    cost = "It trains without dropout, and with fixed statistics, until the next epoch."
    fix = "Call train() on it again after the hook's own passes."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._passes_in_eval_mode: dict[str, int] | None = None

    def on_backward(self) -> Seen:
        entries = self.context.modules
        if self._passes_in_eval_mode is None:
            self._passes_in_eval_mode = {name: 0 for name, entry in entries.items() if entry.training}
        for name, passes in self._passes_in_eval_mode.items():
            self._passes_in_eval_mode[name] = 0 if entries[name].training else passes + 1
        return None

    def on_update(self, update: Update) -> Seen:
        for name, passes in (self._passes_in_eval_mode or {}).items():
            if passes >= _PASSES_IN_EVAL_MODE and _has_modes(entry := self.context.modules[name]):
                trained = {
                    model_weight(each)
                    for group in update.parameters.values()
                    for each in group
                    if each.grad is not None
                }
                owners = [self.context.brain, *self.context.callbacks.members]
                if not trained.isdisjoint(entry.parameters()) and any(
                    methods_naming(each, ["eval"]) for each in owners
                ):
                    return f"{name} was put in eval mode during training, and is still being trained in it."
        return None


def _has_modes(module: nn.Module) -> bool:
    return any(isinstance(each, NormLayer) or "Dropout" in type(each).__name__ for each in module.modules())


class SeedInLoop(Check):
    """A generator never comes back to a state that it has left, unless it is seeded again."""

    name = "seed_in_loop"
    cost = "Dropout, noise, augmentation and the order of the data repeat, and no longer regularise."
    fix = "Seed once, before fit. For fixed draws in validation, use a torch.Generator of its own."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._states: dict[str, list[int]] = {}

    def on_progress(self, batches: int) -> Seen:
        if batches >= FIRST_BATCHES:
            return None
        for library, state in self._present_states(is_cheap=bool(batches) and len(self._states["torch"]) >= 3).items():
            states = self._states.setdefault(library, [])
            has_returned = state in states and state != states[-1]
            states.append(state)
            # Drawn from in the first step, and then the same after each. A lazy layer alone would look like that too.
            is_stuck = batches == 2 and len(states) == 3 and states[0] != states[1] == state
            if not (has_returned or is_stuck):
                continue
            methods = methods_naming(self.context.brain, _SEEDERS)
            seeders = [each for each in methods if _GLOBAL_SEEDING.search(source_of(each))]
            in_step = [each for each in seeders if each.__name__ not in _OUTSIDE_THE_STEP]
            if has_returned or in_step:
                suspect = f" {(in_step or seeders)[-1].__qualname__} sets a seed." if seeders else ""
                return f"The random generator of {library} keeps coming back to the same state.{suspect}"
        return None

    def _present_states(self, *, is_cheap: bool) -> dict[str, int]:
        """A hash of each. Those of NumPy and Python take as long to read as a tiny model's step."""
        device = self.context.mesh.device
        states = {"torch": hash(torch.get_rng_state().numpy().tobytes())}
        if device.type != "cpu":
            states[str(device)] = hash(torch.get_device_module(device).get_rng_state(device).numpy().tobytes())
        if not is_cheap:
            numpy_state: Any = np.random.get_state()
            states["NumPy"] = hash((numpy_state[1].tobytes(), numpy_state[2]))
            states["Python"] = hash(random.getstate()[1])
        return states
