"""Mistakes in dropout, normalisation and seeding."""

from __future__ import annotations

import contextlib
import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from brain_core.checkpoints.wrappers import plain_key
from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import LossGraph
from brain_core.checks.sample import Sample
from brain_core.checks.sandbox import Sandbox
from brain_core.checks.source import is_framework, present_place
from brain_core.context import RunContext
from brain_core.interception import methods_naming, patching
from brain_core.spans import NOTHING, Context, all_of
from brain_core.stage import Stage
from brain_core.torch_private import NormLayer

_SEEDERS = ("manual_seed", "seed", "seed_everything", "set_seed")
_KERAS_MOMENTUM = 0.9
_PASSES_IN_EVAL_MODE = 7  # More than a critic's turns.


class _CallsInValidation(Check):
    """Sees the calls of some of ``torch.nn.functional`` in the first validation batch.

    Compiled code would be compiled again for them, so there a probe does it.

    Attributes:
        functions: The names of each function's first arguments.
    """

    functions: Mapping[str, tuple[str, ...]]
    stages = (Stage.VALID,)

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self.seen: Seen = None
        self._is_compiled = context.options.compile
        self._has_validated = False

    def note(self, name: str, arguments: Mapping[str, Any], caller: FrameType) -> None:
        """Set ``seen``, if a call with these explicit arguments shows the mistake."""
        raise NotImplementedError

    def on_graph(self, graph: LossGraph) -> Seen:
        self._is_compiled |= bool(graph.of_kind("CompiledFunction"))
        return None

    def around_validation_batch(self) -> Context:
        self._has_validated = True
        return NOTHING if self._is_compiled else self._listening()

    def on_validation_sample(self, training: Sample, validation: Sample) -> Seen:
        return self.seen

    def probe(self, sandbox: Sandbox) -> Seen:
        if self._is_compiled and self._has_validated:
            with sandbox.running(sandbox.batch, around=self._listening()):
                pass
        return self.seen

    def _listening(self) -> Context:
        return all_of(patching(functional, name, functools.partial(self._call, name)) for name in self.functions)

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            with contextlib.suppress(Exception):  # The call is the user's, and must go through.
                caller: Any = inspect.currentframe()
                self.note(name, dict(zip(self.functions[name], args, strict=False)) | kwargs, caller.f_back.f_back)
        return function(*args, **kwargs)


class ValidationDropout(_CallsInValidation):
    """Monte Carlo dropout asks for it by ``training=True`` or ``train()``, or runs the same input again."""

    name = "validation_dropout"
    cost = "The validation and test scores are noisy, and worse than the model's."
    fix = (
        "Pass training=self.training to F.dropout, and a dropout_p of 0 outside training. Build an nn.Dropout in "
        "__init__, inside modules."
    )
    functions = dict.fromkeys(("dropout", "dropout1d", "dropout2d", "dropout3d"), ("input", "p", "training")) | {
        "scaled_dot_product_attention": ("input", "key", "value", "attn_mask", "dropout_p")
    }

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._first_input: Tensor | None = None

    @contextlib.contextmanager
    def _listening(self) -> Iterator[None]:
        with super()._listening():
            yield
        self._first_input = None

    def note(self, name: str, arguments: Mapping[str, Any], caller: FrameType) -> None:
        is_attention = name == "scaled_dot_product_attention"
        if not (
            arguments.get("dropout_p") if is_attention else arguments.get("training", True) and arguments.get("p", 1)
        ):
            return
        values = arguments.get("input", arguments.get("query"))
        if self._first_input is not None:
            if values.shape == self._first_input.shape and torch.equal(values, self._first_input):
                self.seen = None
            return
        self._first_input = values.clone()
        owner = caller.f_locals.get("self")
        is_asked_for = isinstance(owner, nn.Module) and owner.training and owner in set(self.context.modules.modules())
        if is_framework(caller.f_code.co_filename):
            if isinstance(owner, nn.Module) and not is_asked_for:
                self.seen = f"A {type(owner).__name__} that is not in modules stays on in validation{present_place()}."
        elif not (is_asked_for or "training" in arguments):
            self.seen = f"F.{name} drops values in validation{present_place()}."


class BatchNormMomentum(_CallsInValidation):
    """A momentum of exactly 1 is a way to ask for the last batch's statistics."""

    name = "batch_norm_momentum"
    cost = "In torch it is the weight of the new batch, so validation uses little but the last batch's statistics."
    fix = "Use 1 minus the momentum of Keras or TensorFlow: 0.01 for 0.99."
    functions = {"batch_norm": ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum")}  # noqa: RUF012

    def on_start(self) -> Seen:
        modules = self.context.modules
        for key, module in modules.named_modules():
            momentum = isinstance(module, NormLayer) and module.track_running_stats and module.momentum
            if module.training and _KERAS_MOMENTUM <= (momentum or 0) < 1:
                return f"{plain_key(modules, key)} has a momentum of {momentum}."
        return None

    def note(self, name: str, arguments: Mapping[str, Any], caller: FrameType) -> None:
        momentum = arguments.get("momentum", 0)
        has_statistics = arguments["running_mean"] is not None
        if _KERAS_MOMENTUM <= momentum < 1 and has_statistics and not is_framework(caller.f_code.co_filename):
            self.seen = f"F.batch_norm has a momentum of {momentum}{present_place()}."


class LeftInEvalMode(Check):
    """A module that is in eval mode from the first batch on is meant to be, and one that takes turns comes back."""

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
            if self._passes_in_eval_mode[name] == _PASSES_IN_EVAL_MODE and _trains_and_has_modes(entries[name]):
                return f"{name} was put in eval mode during training, and has stayed there."
        return None


def _trains_and_has_modes(module: nn.Module) -> bool:
    has_modes = any(isinstance(each, NormLayer) or "Dropout" in type(each).__name__ for each in module.modules())
    return has_modes and any(each.requires_grad for each in module.parameters())


class SeedInLoop(Check):
    """A generator never comes back to a state that it has left, unless it is seeded again."""

    name = "seed_in_loop"
    cost = "Dropout, noise, augmentation and the order of the data repeat, and no longer regularise."
    fix = "Seed once, before fit. For fixed draws in validation, use a torch.Generator of its own."

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._states: dict[str, list[int]] = {}

    def on_progress(self, batches: int) -> Seen:
        if batches > 2:
            return None
        for library, state in self._present_states(is_cheap=bool(batches) and len(self._states["torch"]) >= 3).items():
            states = self._states.setdefault(library, [])
            has_returned = state in states and state != states[-1]
            states.append(state)
            # Drawn from in the first step, and then the same after each. A lazy layer alone would look like that too.
            is_stuck = batches == 2 and len(states) == 3 and states[0] != states[1] == state
            if has_returned or is_stuck:
                methods = [each.__qualname__ for each in methods_naming(self.context.brain, _SEEDERS)]
                if has_returned or methods:
                    suspect = f" {methods[0]} sets a seed." if methods else ""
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
