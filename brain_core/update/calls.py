"""Intercepting a hand-written step's calls to torch: backward passes, GradScaler methods and optimizer steps."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from brain_core.interception import intercepting, patching
from brain_core.optim import model_parameters_of, parameters_of
from brain_core.state.backup import Backup
from brain_core.trees import tensors
from brain_core.update.gradients import clear_gradients
from brain_core.update.precision import LossScaling
from brain_core.update.updater import Refused, Updater

T = TypeVar("T")

# A dry run, or another Brain's fit, may begin inside an intercepted step. Only the innermost Calls then intercepts.
_innermost: ContextVar[Calls | None] = ContextVar("innermost", default=None)


class Listener(Protocol):
    """A driver that handles the intercepted calls."""

    updater: Updater
    scaling: LossScaling

    def note(self, loss: Tensor, *, is_scaled: bool = True) -> object:
        """A backward pass is about to begin at this loss."""

    def scale(self, scaling: LossScaling, outputs: Any) -> Any:
        """Answer ``scaler.scale``."""

    def judge_step(self, name: str, optimizer: Optimizer) -> bool:
        """Judge the optimizer's gradients, and return whether it may step."""

    def apply_step(self, name: str, optimizer: Optimizer, step: Callable[[], object]) -> None:
        """Call ``step``, with the cap on the rate and the schedule."""

    def update_scale(self, scaling: LossScaling, update: Callable[[], object]) -> None:
        """Answer ``scaler.update``."""

    def end_batch(self, returned: object) -> None:
        """The user's ``fit_batch`` has returned."""


class Calls:
    """Passes the calls on to a driver, but only while the user's ``fit_batch`` or ``optimizers_step`` runs.

    Attributes:
        scaling: The loss scaling of the latest backward pass, or ``None`` if no GradScaler has scaled it.
        scalings: One for each GradScaler that the user's code has used, other than the Brain's.
        objectives: The differentiable tensors that ``compute_objectives`` has returned for this batch.
        has_backward: Whether this batch has had a backward pass.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener: Listener = weakref.proxy(listener)  # The listener holds this object.
        self._updater = listener.updater
        self.scaling: LossScaling | None = listener.scaling
        self.scalings: dict[GradScaler, LossScaling] = {}
        self.objectives: list[Tensor] = []
        self.has_backward = False
        self._is_listening = self._batch_is_scaled = False
        self._strays: weakref.WeakKeyDictionary[Optimizer, str | None] = weakref.WeakKeyDictionary()
        self._undo: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Intercept the calls inside the block. The user's scaler may be anywhere, so GradScaler itself is patched."""
        task = self._updater.brain()
        outer = self._undo
        kinds: list[type] = [GradScaler, *GradScaler.__subclasses__()]
        answers: dict[str, Any] = {"scale": self._on_scale, "step": self._on_scaler_step, "update": self._on_update}
        with contextlib.ExitStack() as undo:
            self._undo = undo
            enter = undo.enter_context
            undo.callback(setattr, self, "_undo", outer)
            undo.callback(_innermost.reset, _innermost.set(self))
            enter(intercepting(task, "fit_batch", self._run_batch))
            enter(intercepting(task, "optimizers_step", functools.partial(self._run, True)))
            enter(intercepting(task, "compute_objectives", self._keep_objectives))
            enter(patching(torch.autograd, "backward", self._heard(self._on_backward)))
            for kind in kinds:
                for name in answers.keys() & vars(kind).keys():
                    enter(patching(kind, name, self._heard(answers[name])))
            enter(register_optimizer_step_pre_hook(self._before_any_step))
            self.add(self._updater.optimizers.named.values())
            yield

    def add(self, optimizers: Iterable[Optimizer]) -> None:
        """Intercept these optimizers' steps too, if inside :meth:`following`."""
        if self._undo is not None:
            for optimizer in optimizers:
                answer = self._heard(functools.partial(self._on_step, optimizer))
                self._undo.enter_context(intercepting(optimizer, "step", answer))

    def backward(self, ours: Callable[[Tensor], None], loss: Tensor) -> None:
        """Run the driver's own backward pass."""
        self.has_backward = True
        self.scaling = self._listener.scaling
        self._run(False, ours, loss)

    def unheard(self, ours: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Run driver code that the user's code has called, without intercepting its calls."""
        return self._run(False, ours, *args, **kwargs)

    def objective(self) -> Tensor:
        """The sum of the ``objectives``."""
        return torch.stack([each.sum().real.float() for each in self.objectives]).sum()

    def release_scalers(self) -> None:
        """Have the user's scalers forget a step that was cut short."""
        for scaling in self.scalings.values():
            scaling.settle() if scaling.unsettled else scaling.hold()

    # The user's methods

    def _run(self, listening: bool, method: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        before = self._is_listening
        self._is_listening = listening and _innermost.get() is self
        try:
            return method(*args, **kwargs)
        finally:
            self._is_listening = before

    def _run_batch(self, fit_batch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_listening or _innermost.get() is not self:
            return fit_batch(*args, **kwargs)
        self.has_backward = self._batch_is_scaled = False
        try:
            returned = self._run(True, fit_batch, *args, **kwargs)
            self._listener.end_batch(returned)
        finally:
            self.objectives = []
        return returned

    def _keep_objectives(self, compute_objectives: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = compute_objectives(*args, **kwargs)
        if self._is_listening and not self.has_backward:
            # A view keeps the values even if the user's code frees the loss with ``loss.data = ...``.
            found = [result] if isinstance(result, Tensor) else [each for _, each in tensors(result)]
            self.objectives += [each[...] for each in found if each.requires_grad and not each.is_sparse]
        return result

    # Torch's functions

    def _heard(self, answer: Callable[..., Any]) -> Callable[..., Any]:
        def around(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._is_listening and _innermost.get() is self:
                return self._run(False, answer, method, *args, **kwargs)
            return method(*args, **kwargs)

        return around

    def _on_backward(self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any) -> None:
        self.has_backward = True
        if not self._batch_is_scaled:  # Otherwise _on_scale has already noted the unscaled loss.
            self.scaling = None
            if (args[0] if args else kwargs.get("grad_tensors")) is None:
                self._note(tensors, is_scaled=False)
        backward(tensors, *args, **kwargs)

    def _on_scale(self, scale: Callable[..., Any], scaler: GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled():
            return scale(scaler, outputs)
        self._batch_is_scaled = True
        self.scaling = self._scaling_of(scaler)
        self._note(outputs, is_scaled=True)  # Without the loss, a NaN batch would pass for an overflow.
        return self._listener.scale(self.scaling, outputs)

    def _on_update(self, update: Callable[..., None], scaler: GradScaler, new_scale: Any = None) -> None:
        if not scaler.is_enabled():
            update(scaler, new_scale)
        elif new_scale is None:
            self._listener.update_scale(self._scaling_of(scaler), functools.partial(update, scaler))
        else:
            self._scaling_of(scaler).unsettled.clear()
            update(scaler, new_scale)

    def _on_scaler_step(
        self, step: Callable[..., Any], scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if scaler.is_enabled():
            self.scaling = self._scaling_of(scaler)
        return self._on_step(optimizer, functools.partial(step, scaler, optimizer), *args, **kwargs)

    def _on_step(self, optimizer: Optimizer, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (name := self._name_of(optimizer)) is None:
            return step(*args, **kwargs)
        if (closure := closure_in(args, kwargs)) is not None:
            return self._step_with_closure(name, optimizer, closure, step, args, kwargs)
        results = []
        if self._listener.judge_step(name, optimizer):
            self._listener.apply_step(name, optimizer, lambda: results.append(step(*args, **kwargs)))
        return results[0] if results else None

    def _step_with_closure(
        self, name: str, optimizer: Optimizer, closure: Any, step: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """Judge the gradients after the closure's first call. If they are refused, abort the step with ``Refused``."""
        results: list[Any] = []

        def judged() -> Any:
            if results:
                return closure()
            results.append(self._run(True, closure))
            if not self.has_backward:
                self._note(results[0], is_scaled=False)
            try:
                if self._listener.judge_step(name, optimizer):
                    return results[0]
            except BaseException:
                _restore(backups)
                raise
            raise Refused

        # torch's optimizers call the closure first. Another may move the weights before that, as SAM does.
        is_torchs = type(optimizer).__module__.startswith("torch.optim.")
        state = [] if is_torchs else [*parameters_of(optimizer), getattr(optimizer, "state", None)]
        backups = [Backup(each, depth=2) for each in state]
        args, kwargs = with_closure(args, kwargs, closure, judged)
        try:
            self._listener.apply_step(name, optimizer, lambda: results.append(step(*args, **kwargs)))
        except Refused:
            _restore(backups)
        return results[-1]

    def _before_any_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Guard an optimizer unknown to the Brain. A pre-hook cannot cancel the step, but can clear the gradients."""
        if not (self._is_listening and _innermost.get() is self) or (name := self._name_of(optimizer)) is None:
            return None
        verdicts: list[bool] = []

        def judge() -> None:
            if not verdicts:
                verdicts.append(self.unheard(self._listener.judge_step, name, optimizer))
                if verdicts[0]:
                    self.unheard(self._listener.apply_step, name, optimizer, lambda: None)
            if not verdicts[0]:
                clear_gradients(group["params"] for group in optimizer.param_groups)

        if (closure := closure_in(args[1:], kwargs)) is None:
            judge()
            return None

        def judged() -> Any:
            loss = self.unheard(closure) if verdicts else closure()
            judge()
            return loss

        return with_closure(args, kwargs, closure, judged)

    # Details

    def _note(self, outputs: Any, *, is_scaled: bool) -> None:
        for output in outputs if isinstance(outputs, list | tuple) else [outputs]:
            if isinstance(output, Tensor) and output.numel() == 1:
                self._listener.note(output, is_scaled=is_scaled)

    def _scaling_of(self, scaler: GradScaler) -> LossScaling:
        if scaler is self._listener.scaling.scaler:
            return self._listener.scaling
        if scaler not in self.scalings:
            self.scalings[scaler] = LossScaling(scaler, self._updater.layout.mesh.device)
        return self.scalings[scaler]

    def _name_of(self, optimizer: Optimizer) -> str | None:
        """The optimizer's name, or ``None`` if it trains none of the modules, as when it optimizes an input."""
        for name, known in self._updater.optimizers.named.items():
            if known is optimizer:
                return name
        if optimizer not in self._strays:
            trained = set(model_parameters_of(optimizer))
            modules = self._updater.layout.modules
            names = [name for name, module in modules.items() if not trained.isdisjoint(module.parameters())]
            self._strays[optimizer] = f"{type(optimizer).__name__}({', '.join(names)})" if names else None
        return self._strays[optimizer]


def closure_in(args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
    """The closure among the arguments of an optimizer's step, or ``None``."""
    return next(filter(callable, (*args, *kwargs.values())), None)


def with_closure(
    args: Iterable[Any], kwargs: Mapping[str, Any], old: object, new: object
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same arguments with another closure."""
    return (
        tuple(new if each is old else each for each in args),
        {name: new if each is old else each for name, each in kwargs.items()},
    )


def _restore(backups: Iterable[Backup]) -> None:
    for backup in backups:
        backup.restore()
