"""What the monitors share: settings that can serve many fits, and a callback that measures one."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from brain_core.callback import BuiltIn, Priority
from brain_core.context import RunContext
from brain_core.logs import logger
from brain_core.protocols import Run
from brain_core.spans import NOTHING, Context, Spans
from brain_core.storage_keys import by_storage_key
from brain_core.telemetry.writer import MetricsWriter
from brain_core.update.driver import Driver
from brain_core.update.hand_written import HandDriver


class Probes(NamedTuple):
    """What a monitor may look at, and where it writes."""

    driver: Driver
    spans: Spans
    writer: MetricsWriter


class Monitor:
    """Holds settings only."""

    def __init__(self, interval: int) -> None:
        if not is_step(interval):
            raise ValueError(
                f"{type(self).__name__}'s interval must be a whole number of steps, at least 1, but is {interval!r}."
            )
        self.interval = int(interval)

    def build_meter(self, probes: Probes) -> Meter:
        """The callback for one fit, whose state is loaded. Every rank has one."""
        raise NotImplementedError


class Meter(BuiltIn):
    """Falls due at each multiple of the interval and stays due until served, so a skipped step loses nothing.

    It lasts for one fit, so its averages and totals start afresh on a resume.
    """

    priority = Priority.MONITORS

    def __init__(self, monitor: Monitor, probes: Probes) -> None:
        self._name = type(monitor).__name__
        self._interval = monitor.interval
        self._driver, self._spans, self._writer = probes
        updater = probes.driver.updater
        self._mesh = updater.layout.mesh
        self._counters = updater.counters
        self._optimizers = updater.optimizers.named
        self._start = self._counters.global_step
        self._served: dict[Hashable, int] = {}
        # For each key, the step of its last measurement before this process began, or else of the fit's start.
        self._served_earlier: dict[Hashable, int] = {}
        self._first_step = self._start

    def during(self, span: str) -> Context:
        """The context for a span to run in."""
        return NOTHING

    def around_span(self, run: Run, name: str) -> Context:
        return self.during(name)

    def state_dict(self) -> dict[str, Any]:
        return {"first_step": self._first_step, "served": self._served_earlier | self._served}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._first_step = state["first_step"]
        self._served_earlier = dict(state["served"])

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        if error is None and self._counters.global_step != self._start:
            self._explain_silence()

    def _explain_silence(self) -> None:
        """If a fit finishes with no measurement made, say why."""
        nothing = f"{self._name} measured nothing"
        step = self._counters.global_step
        if not self._served and not self._is_due():
            logger.info(f"{nothing}: the fit ended at step {step}, short of its interval of {self._interval}.")
        elif not self._served and isinstance(self._driver, HandDriver):
            logger.warning(f"{nothing}: it sees only guarded updates.")

    def _is_due(self, key: Hashable = None) -> bool:
        """Whether a measurement is owed. Each key has its own turn."""
        last = self._served.get(key) or self._served_earlier.get(key, self._first_step)
        return self._counters.global_step // self._interval > last // self._interval

    def _serve(self, key: Hashable = None) -> bool:
        """If a measurement is owed, note that it is made at this step, and return true."""
        if is_due := self._is_due(key):
            self._served[key] = self._counters.global_step
        return is_due


class Meters:
    """Builds the meters for each fit, and keeps their turns in checkpoints."""

    def __init__(self, monitors: Sequence[Monitor], context: RunContext, writer: MetricsWriter) -> None:
        self._monitors = by_storage_key(monitors)
        self._context = context
        self._writer = writer
        self._meters: dict[str, Meter] = {}
        self._waiting: Mapping[str, Any] = {}

    @contextlib.contextmanager
    def measuring(self) -> Iterator[list[Meter]]:
        """Yield the meters of a fit, which go on from the checkpoint that it has loaded."""
        probes = Probes(self._context.driver, self._context.spans, self._writer)
        self._meters = {key: monitor.build_meter(probes) for key, monitor in self._monitors.items()}
        for key in self._meters.keys() & self._waiting.keys() if self._context.counters.global_step else ():
            self._meters[key].load_state_dict(self._waiting[key])
        try:
            yield list(self._meters.values())
        finally:
            self._meters = {}
            self._waiting = {}

    def state_dict(self) -> dict[str, Any]:
        return {key: meter.state_dict() for key, meter in self._meters.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state


def is_step(value: object) -> bool:
    """Whether the value is a whole number of at least 1."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 1 and value % 1 == 0
