"""A scheduler's settings, and where they lead in so many steps."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from brain_core.optim import is_optimizer, is_schedule
from brain_core.trees import Address, children, leaves

# The step counters of torch's schedulers. Their other initial attributes are settings.
_COUNTS = frozenset({"last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"})
_RATES = ("base_lrs", "max_lrs", "min_lrs", "base_momentums", "max_momentums", "_last_lr")
FUNCTION = "function"
UNKNOWN = object()


def plain(value: Any) -> Any:
    """A setting as a value that can be saved and compared, or ``UNKNOWN``."""
    if isinstance(value, Tensor):
        return value.item() if value.numel() == 1 else UNKNOWN
    if type(value) in (list, tuple, dict, Counter):
        items = {key: plain(child) for key, child in children(value)}
        if any(each is UNKNOWN for each in (*items.values(), *map(plain, items))):
            return UNKNOWN
        return type(value)(items if isinstance(value, dict) else items.values())
    if isinstance(value, float):
        return float(value)
    return value if value is None or type(value) in (bool, int, str) else UNKNOWN


def settings_of(schedule: Any) -> dict[Address, Any]:
    """Its plain attributes, those of any schedulers inside it, and the numbers that its functions are built on."""
    found: dict[Address, Any] = {}
    for address, value in _attributes(schedule):
        address = tuple(key if isinstance(key, int) else str(key) for key in address)
        if callable(value) and not is_optimizer(value):
            found |= {(*address, FUNCTION, name): number for name, number in _numbers_in(value)}
        elif address[-1] not in _COUNTS and (setting := plain(value)) is not UNKNOWN:
            found[address] = setting
    return found


def is_alike(old: Mapping[Address, Any], new: Mapping[Address, Any]) -> bool:
    """Whether a scheduler that has the new settings can be given the old: it has the same functions and groups."""

    def outline(settings: Mapping[Address, Any]) -> dict[Address, Any]:
        return {at: value if FUNCTION in at else at[-1] == "base_lrs" and len(value) for at, value in settings.items()}

    return outline(old) == outline(new)


def assign(schedule: Any, settings: Mapping[Address, Any]) -> None:
    """Set some of what :func:`settings_of` returns. A function is always the command's own."""
    for (*path, last), value in settings.items():
        if FUNCTION not in path:
            owner = _reach(schedule, path)
            (owner if isinstance(owner, list) else vars(owner))[last] = plain(value)


def in_order(settings: Mapping[Address, Any], places: list[int]) -> dict[Address, Any]:
    """The settings with their per-group values reordered. ``places`` has each group's old index."""
    moved: dict[Address, Any] = {}
    for at, value in settings.items():
        if FUNCTION in at and at[(index := at.index(FUNCTION) - 1) - 1] == "lr_lambdas":
            moved |= {(*at[:index], new, *at[index + 1 :]): value for new, old in enumerate(places) if old == at[index]}
        elif at[-1] in _RATES and type(value) is list and value:
            moved[at] = [value[min(place, len(value) - 1)] for place in places]
        else:
            moved[at] = value
    return moved


def regroup(schedule: Any, places: list[int] | None, groups: int) -> None:
    """Reorder the schedule's per-group lists. Without ``places``, lists of the wrong length repeat their first item."""
    for at, value in list(_attributes(schedule)):
        if at[-1] in _RATES and type(value) is list and (places is not None or len(value) != groups):
            vars(_reach(schedule, at[:-1]))[at[-1]] = in_order({at: value}, places or [0] * groups)[at]


def counts_of(schedule: Any, first: Mapping[Address, Any]) -> Callable[[], list[int]]:
    """A function that says how far the schedule, and each inside it, has come.

    A wrapper's counters are taken to be its integer attributes that differ from their values in ``first``.
    """
    counters = []
    for address, value in _attributes(schedule):
        owner = _reach(schedule, address[:-1])
        has_moved = type(value) is int and value != first.get(address, value)
        if address[-1] == "last_epoch" or (has_moved and not isinstance(owner, LRScheduler | list)):
            counters.append((owner, address[-1]))
    return lambda: [getattr(owner, name) for owner, name in counters]


def replayed_on(schedule: Any) -> Any:
    """Its optimizer, if it is or wraps one of torch's schedulers and its course follows from its settings alone."""
    inside = [_reach(schedule, address[:-1]) for address, _ in _attributes(schedule) if address[-1] == "last_epoch"]
    torchs = [each for each in inside if isinstance(each, LRScheduler)]
    if not torchs or hasattr(schedule, "zero_grad") or any(isinstance(each, ReduceLROnPlateau) for each in torchs):
        return None
    try:
        inspect.signature(schedule.step).bind()
    except (AttributeError, TypeError):  # Its step is told something, such as a loss.
        return None
    optimizers = {getattr(each, "optimizer", None) for each in torchs}
    return optimizers.pop() if len(optimizers) == 1 else None


def replay(schedule: Any, most: int, has_arrived: Callable[[], bool] = lambda: False) -> int | None:
    """Step the schedule until ``has_arrived``, at most ``most`` times. Return the count, or ``None`` if it fails to."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a scheduler step before any optimizer step.
        for steps in range(most):
            if has_arrived():
                return steps
            schedule.step()
    return most if has_arrived() else None


def _attributes(schedule: Any) -> Iterator[tuple[Address, Any]]:
    return leaves(schedule, lambda each: each is schedule or _holds_code(each), depth=8)


def _reach(schedule: Any, path: Iterable[Any]) -> Any:
    return functools.reduce(lambda held, key: dict(children(held))[key], path, schedule)


def _holds_code(value: Any) -> bool:
    if isinstance(value, list):
        return any(is_schedule(each) or callable(each) for each in value)
    return is_schedule(value)


def _numbers_in(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, functools.partial):
        bound = {**{str(index): value for index, value in enumerate(function.args)}, **function.keywords}
    elif inspect.isfunction(function):
        try:
            variables = inspect.getclosurevars(function)
        except ValueError:  # A variable that it closes over has no value yet.
            return
        defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        bound = {**variables.globals, **variables.nonlocals, **defaults}
    else:
        bound = {} if inspect.ismethod(function) else getattr(function, "__dict__", {})
    yield from ((name, value) for name, value in bound.items() if type(value) in (int, float))
