"""A stopwatch for nested sections, which is right on an asynchronous device."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch

OTHER = "other"
_MOST_PENDING = 4096


class Timeline:
    """Gives every moment to the innermost open section, or else to ``OTHER``, so the times add up to the whole.

    On an accelerator the moments are events in its stream, and nothing waits for it until they are read.

    Attributes:
        open: The names of the open sections, outermost first.
        calls: How often each section was entered.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # On MPS the host waits for the device at each mark instead.
        self._stream = None if device.type in ("cpu", "mps") else torch.accelerator.current_stream(device)
        self.open = [OTHER]
        self.calls: collections.Counter[str] = collections.Counter()
        self._seconds: dict[str, float] = collections.defaultdict(float)
        self._marks: list[tuple[Any, str]] = []
        self._mark()

    @contextlib.contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time the block. A section directly inside one of the same name is part of that call."""
        self.calls[name] += name != self.open[-1]
        self.open.append(name)
        self._mark()
        try:
            yield
        finally:
            self.open.pop()
            self._mark()
            if len(self._marks) > _MOST_PENDING:
                self.seconds()

    def seconds(self) -> dict[str, float]:
        """Each section's time up to now. This waits for the device."""
        self._mark()
        marks = self._marks
        self._marks = self._marks[-1:]
        if self._stream is not None:
            marks[-1][0].synchronize()
        for (start, name), (end, _) in itertools.pairwise(marks):
            self._seconds[name] += end - start if self._stream is None else start.elapsed_time(end) / 1000
        return dict(self._seconds)

    def _mark(self) -> None:
        moment: Any
        if self._stream is None:
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            moment = perf_counter()
        else:
            moment = torch.Event(self._device, enable_timing=True)
            moment.record(self._stream)
        self._marks.append((moment, self.open[-1]))
