"""The hooks at a stage's start, which a resume inside that stage must run again without their counting twice."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from brain_core.callback import Callback
from brain_core.context import RunContext
from brain_core.interception import intercepting, is_users
from brain_core.optim import model_parameters_of
from brain_core.resume.loads import Loads
from brain_core.resume.mutable_options import MutableOptions
from brain_core.resume.position import ResumeState
from brain_core.rng import capture_rng, preserved_rng, restore_rng
from brain_core.spans import NOTHING, all_of
from brain_core.stage import Stage
from brain_core.state.discovery import Kind
from brain_core.state.snapshot import Snapshot


class StartHooks:
    """On a resume, reruns the start hooks with their first random state, and undoes their writes to saved state.

    Args:
        callbacks: Those that the user has given.
    """

    def __init__(
        self,
        context: RunContext,
        resume: ResumeState,
        options: MutableOptions,
        loads: Loads,
        callbacks: Sequence[Callback],
    ) -> None:
        self._context = context
        self._attributes = context.state.attributes
        self._resume = resume
        self._options = options
        self._loads = loads
        self._callbacks = callbacks
        self._recording: list[dict[str, Any]] | None = None
        self._to_repeat: Iterator[dict[str, Any]] | None = None

    def restore_attributes(self, *kinds: Kind) -> None:
        """At a fit's start, give the program's objects what the checkpoint has for them."""
        if self._resume.waiting is not None:
            self._attributes.load(self._resume.waiting_changes, *kinds)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For the block that calls the hooks."""
        context = self._context
        frame = self._context.loop.frame
        has_hooks = is_users(context.brain, "on_stage_start") or any(map(_has_start_hook, self._callbacks))
        is_saved = has_hooks and context.state.discovery.checkpointer is not None
        with contextlib.ExitStack() as stack:
            if is_saved and frame.stage is not Stage.TRAIN:
                stack.enter_context(self._attributes.making_scratch())
            if is_saved:
                stack.enter_context(self._attributes.counting_builds())
            if has_hooks and context.loop.is_in_turn:
                stack.enter_context(self._repeating() if frame.resumed else self._recording_draws())
            yield
        if frame.stage is Stage.TRAIN and context.loop.is_in_turn:
            self._attributes.warn_of_missing()

    def note_inner_fit(self) -> None:
        """After a fit inside one of these hooks, remember the random state that the rest of the hook finds."""
        if self._recording is not None and not self._context.loop.is_nested:
            self._recording.append(capture_rng(self._context.mesh.device))

    def repeat_inner_fit(self) -> bool:
        """If a resume is rerunning a start hook, restore the random state from after its inner fit, and return true."""
        if self._to_repeat is not None and (rng := next(self._to_repeat, None)):
            restore_rng(rng, self._context.mesh.device)
        return self._to_repeat is not None

    @contextlib.contextmanager
    def _recording_draws(self) -> Iterator[None]:
        frame = self._context.loop.frame
        frame.hook_rng = capture_rng(self._context.mesh.device)
        self._recording = frame.inner_fit_rngs = []
        try:
            yield
        finally:
            self._recording = None

    @contextlib.contextmanager
    def _repeating(self) -> Iterator[None]:
        context = self._context
        frame = self._context.loop.frame
        device = self._context.mesh.device
        state = context.state
        saved = {name: part for name, part in state.learnt().items() if self._loads.has_loaded(name, part)}
        # A hook may write to any weight, so only parts that the checkpoint found untouched are left out.
        before = Snapshot.take(saved, state.origins)
        options = self._options.read()
        names = set(context.modules)
        # A checkpoint from inside a validation has the attributes from before this hook.
        is_training = frame.stage is Stage.TRAIN
        self._to_repeat = iter(frame.inner_fit_rngs)
        try:
            with (
                self._attributes.undoing_hook(self._resume.waiting_changes) if is_training else NOTHING,
                preserved_rng(device),
                all_of(
                    intercepting(each, "add_param_group", _once(each)) for each in context.optimizers.named.values()
                ),
            ):
                restore_rng(frame.hook_rng or capture_rng(device), device)
                yield
                # A module that the hook has added stays as the hook has made it.
                added = nn.ModuleDict({name: each for name, each in context.modules.items() if name not in names})
                before.states["modules"].update(Snapshot.take({"modules": added}).states["modules"])
                before.restore(state.learnt(), state.origins)
                if is_training:
                    self._loads.catch_up_after_hook()
                self._options.write(options)
        finally:
            self._to_repeat = None


def _has_start_hook(callback: Callback) -> bool:
    return getattr(callback.on_stage_start, "__func__", None) is not Callback.on_stage_start


def _once(optimizer: Any) -> Callable[..., None]:
    """An ``add_param_group`` for a hook that runs again, and whose group the checkpoint has brought back already."""

    def add_unless_held(add: Callable[[dict[str, Any]], None], param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        members = [given] if isinstance(given, Tensor) else list(given)
        held = set(model_parameters_of(optimizer))
        if not all((each[1] if isinstance(each, tuple) else each) in held for each in members):
            add({**param_group, "params": members})

    return add_unless_held
