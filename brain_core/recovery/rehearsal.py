"""Running ``fit_batch`` for what it shows, with nothing stepped, logged or averaged."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from brain_core.distributed.mesh import Mesh
from brain_core.interception import attribute_restorer, intercept, intercepting
from brain_core.optim import model_parameters_of
from brain_core.protocols import Run
from brain_core.spans import Context
from brain_core.state.run import RunState
from brain_core.update.calls import Calls
from brain_core.update.driver import Driver
from brain_core.update.gradients import clear_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.window import Window


@dataclasses.dataclass(frozen=True)
class Scene:
    """What it takes to run a step again.

    Attributes:
        driven_by: A context in which the Brain's steps go to another driver, and what they log is dropped.
    """

    run: Run
    state: RunState
    driver: Driver
    driven_by: Callable[[Driver], Context]

    @property
    def mesh(self) -> Mesh:
        """That of the run."""
        return self.state.layout.mesh


class Reached(BaseException):
    """Ends a rehearsal at its last update. No ``except Exception`` in a ``fit_batch`` catches it."""


class Rehearsal(Driver):
    """Weights and scales losses as the run's driver does, but applies nothing and has a scaler of its own.

    Args:
        updates: The number of the update at which it ends.

    Attributes:
        stepping: The parameters of that update, once it has been reached.
    """

    def __init__(self, real: Driver, updates: int, scale: float | None) -> None:
        super().__init__(real.updater)
        device = real.updater.layout.mesh.device
        scaler = GradScaler(device.type, init_scale=1.0 if scale is None else scale, enabled=scale is not None)
        self.scaling = LossScaling(scaler, device)
        self._real, self._updates_left = real, updates
        self.stepping: list[Tensor] = []
        self.calls = Calls(self)

    @property
    def checked(self) -> list[Tensor]:
        """What was given to ``check_loss_isfinite`` for the last update."""
        return [*self.window.checked] if self.window and self.stepping else self._checked

    def backward(self, loss: Tensor) -> None:
        self.calls.backward(super().backward, loss)

    def weighted(self, loss: Tensor, window: Window) -> Tensor:
        return self._real.weighted(loss, window)

    def step(self, optimizers: Mapping[str, Optimizer], *, partial: bool) -> bool:
        self._claim(partial)
        parameters = [parameter for each in optimizers.values() for parameter in model_parameters_of(each)]
        self._updates_left -= bool(optimizers)
        if optimizers and not self._updates_left:
            self.stepping = parameters
            raise Reached
        # An earlier update of the window, such as a discriminator's, is in the weights already.
        clear_gradients([parameters])
        return bool(optimizers)

    def scale(self, scaling: LossScaling, outputs: Any) -> Any:
        scaling.current()  # A scaler refuses to unscale until it has scaled something.
        return self.scaling.scale(outputs)

    def take_step(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> bool:
        self.step({name: optimizer}, partial=len(self.updater.optimizers.named) > 1)
        return False

    def take_closure(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> None:
        step()

    def update_scale(self, scaling: LossScaling, update: Callable[[], object]) -> None:
        scaling.hold()

    def end_batch(self, returned: object) -> None:
        if self.calls.objectives and not self.calls.has_backward:
            self.check(self.calls.objective())


@contextlib.contextmanager
def disarmed(scene: Scene, driver: Rehearsal) -> Iterator[None]:
    """Cut off all that would step, log, or average gradients."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(intercepting(scene.run, "log", lambda *args, **kwargs: None))
        for optimizer in scene.state.optimizers.named.values():
            stack.callback(attribute_restorer(optimizer))
            intercept(optimizer, "step", lambda step, closure=None, **_: closure and closure())
        stack.enter_context(scene.state.layout.apart())
        stack.enter_context(scene.driven_by(driver))
        stack.callback(driver.calls.release_scalers)
        stack.enter_context(driver.calls.following())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
