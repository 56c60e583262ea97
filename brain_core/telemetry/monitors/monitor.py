"""What the monitors share: settings that can serve many fits, and a callback that measures one."""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from typing import NamedTuple

from brain_core.callback import Callback
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.spans import NOTHING, Context, Spans
from brain_core.telemetry.outlets import Outlets
from brain_core.update.driver import Driver
from brain_core.update.hand_written import HandDriver


class Probes(NamedTuple):
    """What a monitor may look at, and where it writes."""

    driver: Driver
    spans: Spans
    outlets: Outlets


class Monitor:
    """Holds settings only."""

    def __init__(self, interval: int) -> None:
        if not is_step(interval):
            raise ValueError(
                f"{type(self).__name__}'s interval must be a whole number of steps, at least 1, but is {interval!r}."
            )
        self.interval = int(interval)

    def _meter(self, probes: Probes) -> Meter:
        """The callback for one fit, whose state is loaded. Every rank has one."""
        raise NotImplementedError


class Meter(Callback):
    """Falls due at each multiple of the interval and stays due until served, so a skipped step loses nothing."""

    def __init__(self, monitor: Monitor, probes: Probes) -> None:
        self._name, self._interval = type(monitor).__name__, monitor.interval
        self._driver, self._spans, self._outlets = probes
        updater = probes.driver.updater
        self._mesh, self._counters, self._optimizers = updater.layout.mesh, updater.counters, updater.optimizers.named
        self._start = self._counters.global_step
        self._served: dict[Hashable, int] = {}

    def during(self, span: str) -> Context:
        """The context for a span to run in."""
        return NOTHING

    def on_fit_start(self, run: Run) -> None:
        self._spans.listeners.append(self.during)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._spans.listeners.remove(self.during)
        if error is None and self._counters.global_step != self._start:
            self._explain_silence()

    def _explain_silence(self) -> None:
        """If a fit finishes with no measurement made, say why."""
        nothing, step = f"{self._name} measured nothing", self._counters.global_step
        if not self._served and not self._is_due():
            logger.info(f"{nothing}: the fit ended at step {step}, short of its interval of {self._interval}.")
        elif not self._served and isinstance(self._driver, HandDriver):
            logger.warning(f"{nothing}: it sees only guarded updates.")

    def _is_due(self, key: Hashable = None) -> bool:
        """Whether a measurement is owed. Each key has its own turn."""
        return self._counters.global_step // self._interval > self._served.get(key, self._start) // self._interval

    def _serve(self, key: Hashable = None) -> bool:
        """If a measurement is owed, note that it is made at this step, and return true."""
        if is_due := self._is_due(key):
            self._served[key] = self._counters.global_step
        return is_due


def is_step(value: object) -> bool:
    """Whether the value is a whole number of at least 1."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 1 and value % 1 == 0
