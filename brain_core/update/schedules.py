"""What the schedules of ``scheduler_factory`` may need of the run: its length, and its validation losses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from torch.optim.lr_scheduler import ReduceLROnPlateau

from brain_core.guards import settings
from brain_core.trees import is_container, mapped


class TotalSteps:
    """Stands for the run's number of updates, or a share of it, among the arguments of ``scheduler_factory``.

    That number comes from the epochs, the loader's length on one rank and the accumulation, and is at most
    ``optimizer_step_limit``.
    """

    def __init__(self, share: float = 1.0) -> None:
        self.share = 0.0 if share == 0 else settings.positive(self, "share", share)

    def __repr__(self) -> str:
        return f"TotalSteps(share={self.share})"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "TotalSteps becomes a number only as an argument that scheduler_factory binds, as in "
            "functools.partial(CosineAnnealingLR, T_max=TotalSteps()). For a tenth, use TotalSteps(share=0.1)."
        )

    __index__ = __float__ = __mul__ = __rmul__ = __rtruediv__ = __add__ = __sub__ = __rsub__ = __lt__ = __gt__ = _refuse


def with_total_steps(factory: Callable[[Any], Any] | None, total: Callable[[], int]) -> Callable[[Any], Any] | None:
    """The factory, with each ``TotalSteps`` that it binds worked out when it is called."""

    def resolved(value: Any) -> Any:
        if isinstance(value, TotalSteps):
            found.append(value)
            return max(round(value.share * total()), bool(value.share))
        if isinstance(value, functools.partial):
            before = len(found)
            args, keywords = mapped((value.args, value.keywords), resolved, is_container)
            return functools.partial(value.func, *args, **keywords) if found[before:] else value
        return value

    found: list[TotalSteps] = []
    return factory and (lambda optimizer: resolved(factory)(optimizer))


def follows_validation(scheduler: object) -> bool:
    """Whether the scheduler is stepped after each validation, and not after each update."""
    return isinstance(scheduler, ReduceLROnPlateau)


def check_validation_followers(schedulers: Mapping[str, Any], *, validates: bool) -> None:
    """Refuse a ``ReduceLROnPlateau`` that would never be stepped, or would take a falling loss for a plateau."""
    for scheduler in filter(follows_validation, schedulers.values()):
        if not validates:
            raise ValueError("ReduceLROnPlateau is stepped on the validation loss, but fit has no valid_set.")
        if scheduler.mode != "min":
            raise ValueError(
                "ReduceLROnPlateau is stepped on the validation loss, so its mode must be min. To follow another "
                "metric, build it in init_optimizers, and step it in on_stage_end."
            )


def step_on_validation(schedulers: Mapping[str, Any], loss: float) -> None:
    """Step the schedulers that follow the validation loss."""
    for scheduler in filter(follows_validation, schedulers.values()):
        scheduler.step(loss)
