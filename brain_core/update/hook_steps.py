"""Guarding an optimizer that a batch's hook steps by itself, beside the Brain's own update."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from brain_core.guards.guard import Alarm
from brain_core.host import to_host
from brain_core.interception import intercepting, is_users
from brain_core.optim import parameters_of
from brain_core.records import Action, StepRecord
from brain_core.update.calls import closure_in, with_closure
from brain_core.update.driver import Driver
from brain_core.update.gradients import clear_gradients, gradient_norms

_HOOKS = ("on_fit_batch_start", "on_fit_batch_end")


class HookSteps:
    """Clears non-finite gradients just before a hook's optimizer step. torch's optimizers then change nothing.

    The check needs no other rank, since a hook may step on one rank alone.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._updater = driver.updater
        self._is_in_hook = False

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """Guard the hooks' steps during a fit. With a user's ``fit_batch``, the driver intercepts them instead."""
        brain = self._updater.brain()
        hooks = [] if is_users(brain, "fit_batch") else [name for name in _HOOKS if is_users(brain, name)]
        with contextlib.ExitStack() as stack:
            for name in hooks:
                stack.enter_context(intercepting(brain, name, self._run_hook))
            if hooks:
                stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            yield

    def _run_hook(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = self._is_in_hook
        self._is_in_hook = True
        try:
            return hook(*args, **kwargs)
        finally:
            self._is_in_hook = before

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        window = self._driver.window
        # A fused optimizer that a GradScaler steps has been told of an overflow, and skips by itself.
        if not self._is_in_hook or window is None or window.is_torn or hasattr(optimizer, "found_inf"):
            return None
        if (closure := closure_in(args[1:], kwargs)) is None:
            self._check(optimizer)
            return None

        def checked() -> Any:
            loss = closure()
            self._check(optimizer)
            return loss

        return with_closure(args, kwargs, closure, checked)

    def _check(self, optimizer: Optimizer) -> None:
        updater = self._updater
        window = self._driver.window
        parameters = parameters_of(optimizer)
        if window is not None and window.dry_run is not None:
            clear_gradients([parameters])
            return
        whole, shards = gradient_norms(parameters, updater.layout.mesh)
        if not (whole or shards):
            return
        name = f"the {type(optimizer).__name__} that a hook steps"
        norm = math.hypot(*to_host(whole + shards))
        record = StepRecord(step=updater.counters.global_step, loss=None, grad_norm=norm, optimizers=(name,))
        verdict = updater.guards.finite.check(record)
        if verdict.action is Action.APPLY:
            return
        clear_gradients([parameters])
        if verdict.action is Action.ALARM and updater.layout.mesh.ranks == 1:
            raise Alarm(f"Training diverged at step {record.step}, in {name}: {verdict.reason}", since=verdict.since)
        updater.skips.report_hook_step(record.step, name, verdict.reason)
