"""The updater's replacement in a window that is rerun only to inspect its losses and gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core.host import to_host
from brain_core.optim import model_parameters_of
from brain_core.update.calls import Calls
from brain_core.update.driver import Driver
from brain_core.update.gradients import clear_gradients
from brain_core.update.precision import LossScaling


class Reached(BaseException):
    """Ends a dry run at its last update. No ``except Exception`` in a ``fit_batch`` catches it."""


class DryRun:
    """Has losses weighted and scaled as in a real window, but applies nothing, and has a scaler of its own.

    Args:
        updates: The number of the update at which it ends.
        scale: The loss scale, or ``None`` for no scaling.
        ends_at_bad_loss: Whether to end at a non-finite loss, before its backward pass.

    Attributes:
        stepping: The parameters of the last update, once it has been reached.
        losses: Those of all its updates.
    """

    def __init__(self, driver: Driver, updates: int, scale: float | None, *, ends_at_bad_loss: bool) -> None:
        self._driver = driver
        self.updater = driver.updater
        device = self.updater.layout.mesh.device
        scaler = GradScaler(device.type, init_scale=1.0 if scale is None else scale, enabled=scale is not None)
        self.scaling = LossScaling(scaler, device)
        self._updates_left = updates
        self._ends_at_bad_loss = ends_at_bad_loss
        self.stepping: list[Tensor] = []
        self.losses: list[Tensor] = []
        self.calls = Calls(self)

    # What the user's code asks of the Brain

    def backward(self, loss: Tensor) -> None:
        if self._ends_at_bad_loss and not math.isfinite(sum(to_host([loss.detach().sum()]))):
            self._driver.check(loss)
            raise Reached
        self.calls.backward(lambda each: self._driver.run_backward(each, self.scaling), loss)

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        claimed = self._driver.claim_losses(partial).judged
        self.losses += [each.value for each in claimed if not any(each.value is known for known in self.losses)]
        parameters = [parameter for each in optimizers.values() for parameter in model_parameters_of(each)]
        self._updates_left -= bool(optimizers)
        if optimizers and not self._updates_left:
            self.stepping = parameters
            raise Reached
        # An earlier update of the window, such as a discriminator's, is in the weights already.
        clear_gradients([parameters])
        return bool(optimizers)

    # What the user's code asks of torch

    def note(self, loss: Tensor, *, is_scaled: bool = True) -> object:
        return self._driver.note(loss, is_scaled=is_scaled)

    def scale(self, scaling: LossScaling, outputs: Any) -> Any:
        scaling.current()  # A scaler refuses to unscale until it has scaled something.
        return self.scaling.scale(outputs)

    def judge_step(self, name: str, optimizer: Optimizer) -> bool:
        self.step({name: optimizer}, partial=len(self.updater.optimizers.named) > 1)
        return False

    def apply_step(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> None:
        step()  # Only a step with a closure comes here. It is disarmed, and calls that closure and no more.

    def update_scale(self, scaling: LossScaling, update: Callable[[], object]) -> None:
        scaling.hold()

    def end_batch(self, returned: object) -> None:
        if self.calls.objectives and not self.calls.has_backward:
            self._driver.check(self.calls.objective())
