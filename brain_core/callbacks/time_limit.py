"""Saving and stopping a run before its time is up."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from brain_core.checkpoints.remote.mirror import Mirror
from brain_core.checkpoints.writer import when_idle
from brain_core.distributed.group import is_main
from brain_core.guards import settings
from brain_core.protocols import Run
from brain_core.resume.autosave import Deadline
from brain_core.spans import NOTHING, Context

# Until a save has been timed, it is taken to need this share of the limit, up to so many seconds.
_UNTIMED_SHARE = 0.1
_UNTIMED_SECONDS = 600.0
_SECONDS_TO_EXIT = 10.0
_IMPORTED_AT = time.monotonic()


class TimeLimit(Deadline):
    """Saves and exits with status 142 before the process is ``minutes`` old, so that the same command goes on.

    It keeps in hand twice the longest save, and twice the longest stretch in which the run could not stop. Each fit
    makes at least one step.
    """

    def __init__(self, *, minutes: float) -> None:
        self.minutes = settings.positive(self, "minutes", minutes)
        self._last_chance: float | None = None
        self._longest_stretch = 0.0
        self._longest_save: float | None = None
        self._mirror: Mirror | None = None

    def on_fit_start(self, run: Run) -> None:
        if run.checkpointer is None:
            raise ValueError(
                "TimeLimit saves the run before it stops it, but the Brain has no checkpointer. Give it one, as in "
                "Brain(..., checkpointer=Checkpointer(folder))."
            )
        self._mirror = getattr(run.checkpointer, "mirror", None) if is_main() else None  # Only rank 0 uploads.
        self._last_chance = None  # Loading, compiling and the code between two fits will not come again.

    def around_span(self, run: Run, name: str) -> Context:
        return self._timing_save() if name == "checkpoint" else NOTHING

    def note_chance(self) -> None:
        now = process_age()
        self._longest_stretch = self._stretch(now)
        self._last_chance = now

    def is_near(self) -> bool:
        now = process_age()
        limit = 60 * self.minutes
        timed = (self._longest_save, 0.0 if self._mirror is None else self._mirror.uploader.longest)
        untimed = min(_UNTIMED_SHARE * limit, _UNTIMED_SECONDS)
        save = sum(untimed if seconds is None else seconds for seconds in timed)
        # Ranks vote before their step has ended, and a save may have to wait for one in the background: hence twice.
        return now + 2 * (self._stretch(now) + save) + _SECONDS_TO_EXIT >= limit

    def _stretch(self, now: float) -> float:
        """The longest time between two chances to stop, counting the time since the last one."""
        return max(self._longest_stretch, 0.0 if self._last_chance is None else now - self._last_chance)

    @contextlib.contextmanager
    def _timing_save(self) -> Iterator[None]:
        """A save lasts until its files are written, which may be long after the loop has gone on."""
        start = process_age()
        yield
        when_idle(functools.partial(self._note_save, start))

    def _note_save(self, start: float) -> None:
        self._longest_save = max(self._longest_save or 0.0, process_age() - start)


def process_age() -> float:
    """The seconds since this process began. Only Linux tells; elsewhere, since brain_core was imported."""
    return time.monotonic() - _start_of(os.getpid())


@functools.cache
def _start_of(process_id: int) -> float:
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        since_boot = int(after_name[19]) / os.sysconf("SC_CLK_TCK")  # starttime, the 22nd field in proc(5).
        return time.monotonic() - (time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot)
    except (OSError, AttributeError):
        return _IMPORTED_AT
