"""What the monitors share: an interval, and a way into the loop that leaves nothing behind."""

from __future__ import annotations

import contextlib
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from brain_core.logs import logger

if TYPE_CHECKING:
    from brain_core.core import Core

T = TypeVar("T")


class Monitor:
    """Holds settings only. What a fit measures lives in ``_watch``, so one monitor can serve many fits."""

    def __init__(self, interval: int) -> None:
        if not is_step(interval):
            raise ValueError(
                f"{type(self).__name__}'s interval must be a whole number of steps, at least 1, but is {interval!r}."
            )
        self.interval = int(interval)

    def _watch(self, core: Core) -> contextlib.AbstractContextManager[None]:
        """Measure inside the block. Every rank enters it, once the run's state is loaded."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _scheduled(self, core: Core) -> Iterator[Schedule]:
        """Yield the schedule of one fit. If the fit finishes with no measurement made, say why."""
        schedule = Schedule(core, self.interval)
        yield schedule
        nothing, step = f"{type(self).__name__} measured nothing", core.counters.global_step
        if schedule.was_served or step == schedule.start:
            return
        if not schedule.is_due():
            logger.info(f"{nothing}: the fit ended at step {step}, short of its interval of {self.interval}.")
        elif core.hand_written:
            logger.warning(f"{nothing}: it sees only the updates that self.optimizers_step() applies.")


class Schedule:
    """Falls due at each multiple of the interval and stays due until served, so a skipped step loses nothing."""

    def __init__(self, core: Core, interval: int) -> None:
        self._counters, self._interval = core.counters, interval
        self.start = core.counters.global_step
        self._served: dict[Hashable, int] = {}

    @property
    def was_served(self) -> bool:
        """Whether any measurement has been made."""
        return bool(self._served)

    def is_due(self, key: Hashable = None) -> bool:
        """Whether a measurement is owed. Each key has its own turn."""
        return self._counters.global_step // self._interval > self._served.get(key, self.start) // self._interval

    def serve(self, key: Hashable = None) -> None:
        """Note that the measurement was made at this step."""
        self._served[key] = self._counters.global_step


def is_step(value: object) -> bool:
    """Whether the value is a whole number of at least 1."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 1 and value % 1 == 0


@contextlib.contextmanager
def shadowing(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Turn calls of one object's method into ``around(method, ...)`` inside the block."""
    attributes, method = vars(owner), getattr(owner, name)
    was_own = name in attributes
    shadow = attributes[name] = functools.update_wrapper(functools.partial(around, method), method, updated=())
    try:
        yield
    finally:
        if attributes.get(name) is shadow:  # Otherwise a hook has put a method of its own there.
            del attributes[name]
            if was_own:
                attributes[name] = method


def after(owner: object, name: str, callback: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Follow each call of one object's method with ``callback``, which gets the same arguments."""

    def around(method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        result = method(*args, **kwargs)
        callback(*args, **kwargs)
        return result

    return shadowing(owner, name, around)


@contextlib.contextmanager
def listed(members: list[Any], member: object) -> Iterator[None]:
    """Keep the member in the list inside the block."""
    members.append(member)
    try:
        yield
    finally:
        members.remove(member)
