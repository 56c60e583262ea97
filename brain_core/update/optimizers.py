"""A run's optimizers, each with its schedule."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from brain_core.optim import masters_of, model_parameters_of, parameters_of
from brain_core.spans import Spans
from brain_core.update.schedules import follows_validation

NO_OPTIMIZER = (
    "There is no optimizer. Give the Brain an opt_class, or fill self.optimizers_dict in init_optimizers, "
    "which on_fit_start calls."
)


class Optimizers:
    """Steps optimizers, and the schedulers that ``scheduler_factory`` made for them.

    Attributes:
        named: Every optimizer that the Brain is known to have.
        schedulers: The scheduler of each, by the same name.
        last_lrs: The learning rate of each group in the optimizer's last step.
    """

    def __init__(self, scheduler_factory: Callable[[Optimizer], Any] | None, spans: Spans) -> None:
        self._scheduler_factory = scheduler_factory
        self._spans = spans
        self.named: dict[str, Optimizer] = {}
        self.schedulers: dict[str, Any] = {}
        self.last_lrs: dict[str, list[Any]] = {}
        self._caps: Mapping[str, list[float]] = {}
        self._overlapping = False

    def adopt(self, optimizers: Mapping[str, Optimizer]) -> dict[str, Optimizer]:
        """Take on the optimizers that are new, and return those."""
        new = {name: optimizer for name, optimizer in optimizers.items() if self.named.get(name) is not optimizer}
        for name, optimizer in new.items():
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(
                    f"The optimizer {name!r} is {optimizer!r}, not a torch optimizer. opt_class must build "
                    "one from parameters, as functools.partial(torch.optim.Adam, lr=1e-3) does."
                )
            self.named[name] = optimizer
            if self._scheduler_factory is not None:
                self.schedulers[name] = _checked(self._scheduler_factory(optimizer))
        if new:
            everything = [parameter for each in self.named.values() for parameter in parameters_of(each)]
            self._overlapping = len(set(everything)) < len(everything)
        return new

    def gather(self, optimizers: Mapping[str, Optimizer]) -> dict[str, list[Tensor]]:
        """The parameters of an update, by optimizer. A parameter that optimizers share is listed only once."""
        parameters = {}
        for name, optimizer in optimizers.items():
            if masters := masters_of(optimizer):
                masters.take_gradients()
            parameters[name] = parameters_of(optimizer)
        if self._overlapping:
            seen: set[Tensor] = set()
            for name, group in parameters.items():
                parameters[name] = [parameter for parameter in dict.fromkeys(group) if parameter not in seen]
                seen.update(group)
        return parameters

    def cap(self, caps: Mapping[str, list[float]]) -> None:
        """Limit each group's learning rate, around ``step`` only, so that no scheduler erases or compounds a cap."""
        self._caps = caps

    def step(self, name: str, optimizer: Optimizer, step: Callable[[], object] | None = None) -> None:
        """Step the optimizer, by the user's call if one is given, and then its schedule."""
        with self._spans.span("optimizer"):
            uncapped = _cap(optimizer, self._caps[name]) if name in self._caps else ()
            if name in self.named:
                self.last_lrs[name] = _rates(optimizer)
            try:
                (step or optimizer.step)()
            finally:
                for group, rate in uncapped:
                    group["lr"] = rate
            if name in self.schedulers and not follows_validation(scheduler := self.schedulers[name]):
                scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """Only the last learning rates: the optimizers and schedulers are saved separately."""
        return {"rates": {name: [rate and float(rate) for rate in rates] for name, rates in self.last_lrs.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.last_lrs = dict(state["rates"])


def has_gradients(optimizer: Optimizer) -> bool:
    """Whether any of its parameters has a gradient, as a master weight or in the model."""
    return any(each.grad is not None for each in (*parameters_of(optimizer), *model_parameters_of(optimizer)))


def choose_optimizers(
    known: dict[str, Optimizer], unfrozen: Mapping[str, Optimizer], names: str | Iterable[str] | None
) -> dict[str, Optimizer]:
    """The named optimizers that are not frozen. The frozen ones among them lose their gradients."""
    if not known:
        raise ValueError(NO_OPTIMIZER)
    if names is None and unfrozen == known:
        return known
    chosen = {}
    for name in known if names is None else [names] if isinstance(names, str) else names:
        if name not in known:
            raise KeyError(f"There is no optimizer called {name!r}. optimizers_dict has {', '.join(known)}.")
        if known[name] in unfrozen.values():
            chosen[name] = known[name]
        else:
            known[name].zero_grad()
    return chosen


def refuse_closures(optimizers: Mapping[str, Optimizer]) -> None:
    """An optimizer that reruns the model by itself has no single gradient to guard."""
    for name, optimizer in optimizers.items():
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise TypeError(
                f"The optimizer {name!r} ({type(optimizer).__name__}) needs a closure, which a guarded update "
                "cannot give. Choose another, or override fit_batch and call optimizer.step(closure) there."
            )


def _rates(optimizer: Optimizer) -> list[Any]:
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        rates.append(rate.clone() if type(rate) is Tensor else rate)  # A scheduler changes a tensor in place.
    return rates


def _cap(optimizer: Optimizer, caps: list[float]) -> list[tuple[dict[str, Any], Any]]:
    """Lower the rates that are above their caps, and return those groups with the rates that they had."""
    lowered = []
    for group, cap in zip(optimizer.param_groups, caps, strict=False):
        if (rate := group.get("lr")) is not None and rate > cap:
            lowered.append((group, rate))
            group["lr"] = rate * 0 + cap  # A tensor stays a tensor.
    return lowered


def _checked(scheduler: Any) -> Any:
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise TypeError(
            "scheduler_factory must return an object with step, state_dict and load_state_dict, "
            f"but returned {scheduler!r}."
        )
    return scheduler
