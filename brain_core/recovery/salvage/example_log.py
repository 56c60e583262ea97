"""The list of bad examples, and the alarm when they are too many to be stray ones."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.bad_examples import FILE, BadExample, append_bad_examples, read_bad_examples
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import is_main
from brain_core.diversion import own_folder
from brain_core.guards.guard import Alarm
from brain_core.logs import logger, some_of
from brain_core.recovery.salvage.filter import NonFiniteFilter
from brain_core.recovery.salvage.search import Fault

# The share is taken over so many steps. It says nothing before the least number of steps and of dropped examples.
_RECENT = 100
_LEAST_STEPS = 10
_LEAST_DROPPED = 32
_WARNINGS = 20
_NAMES_SHOWN = 8


def shows_in_data(example: BadExample) -> bool:
    """Whether the fault is visible in the example's data, whatever the state of the model."""
    return example.cause not in {fault.value for fault in Fault}


class BadExampleLog:
    """Writes each bad example down once. Every rank passes the same examples, and rank 0 writes.

    A new run in a used folder renames the old list to ``bad_examples.1.jsonl``. A named set's stage is written like
    ``valid/noisy``.

    Attributes:
        filter: What the searches so far have shown of non-finite values in the inputs.
        unproven: Examples that have cost a whole window. They are listed once a later update shows the model sound.
    """

    def __init__(self, context: RunContext, max_share: float) -> None:
        self._context = context
        self.max_share = max_share
        self.filter = NonFiniteFilter()
        self.unproven: list[BadExample] = []
        self._unwritten: list[BadExample] = []
        # The keys of the examples that this run has reported, and of those in the file, which has more after a kill.
        self._known: set[Any] | None = None
        self._in_file: set[Any] = set()
        self._resumed_at = math.inf
        self._unproven_at_resume: set[Any] = set()
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)
        self._dropped = self._warnings = 0

    @property
    def _path(self) -> Path | None:
        folder = own_folder(self._context.folder)
        return folder and folder / FILE

    def start_afresh(self) -> None:
        """A new run's list must not name examples that have since been mended."""
        self._known = set()
        self._in_file = set()
        self._dropped = 0
        self._recent.clear()
        if self._path is not None and is_main() and self._path.exists():
            names = (self._path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))

    @property
    def is_blank(self) -> bool:
        """Whether training has met no bad example yet. It is the same on every rank."""
        return not (self._dropped or self.unproven)

    def write(self, examples: Sequence[BadExample], heading: str = "") -> None:
        """Add those that are new to the file, and tell of them. By default the heading says that they were left out."""
        if not examples:
            return
        if self._known is None:
            listed = read_bad_examples(self._path) if self._path else []
            self._in_file = {each.key for each in listed}
            self._known = {each.key for each in listed if each.step <= self._resumed_at} - self._unproven_at_resume
        new = list({each.key: each for each in examples if each.key not in self._known}.values())
        if not new:
            return
        self._known.update(each.key for each in new)
        shown = some_of([f"{each.name} ({each.cause})" for each in new], _NAMES_SHOWN, "; ")
        self._context.event("salvage", message := f"{heading or f'Left out of step {new[0].step}'}: {shown}.")
        self._warnings += 1
        if self._warnings <= _WARNINGS:
            logger.warning(message + " Later ones are not logged." * (self._warnings == _WARNINGS))
        self._append([each for each in new if each.key not in self._in_file])

    def count(self, step: int, dropped: Sequence[BadExample], kept: float) -> None:
        """Take in a step's examples, and raise the alarm if too many have been dropped of late."""
        if dropped and not self._dropped:  # The steps before the first bad example were not counted.
            self._recent.extend([(0, len(dropped) + kept)] * (min(step - 1, _RECENT) - len(self._recent)))
        if dropped or self._dropped:
            self._recent.append((len(dropped), len(dropped) + kept))
        if not dropped:
            return
        self._dropped += len(dropped)
        counts, sizes = zip(*self._recent, strict=True)
        lost = sum(counts)
        seen = sum(sizes)
        if len(counts) >= _LEAST_STEPS and lost >= _LEAST_DROPPED and lost > self.max_share * seen:
            self._recent.clear()
            raise Alarm(
                f"Training diverged by step {step}: Salvage has dropped {lost} of the last {seen:.0f} examples, which "
                f"is too many to be dirt. Mend the data, or if that is sound, lower the learning rate.{self._where()} "
                f"If such a share is expected, raise Salvage's max_share from {self.max_share:g}.",
                since=step + 1 - len(list(itertools.dropwhile(operator.not_, counts))),
                blames_data=any(map(shows_in_data, dropped)),
            )

    def sum_up(self) -> None:
        """Say how much the run has lost, if anything."""
        self._append([])
        if self._dropped:
            logger.warning(f"This run dropped a bad example from a batch {self._dropped} time(s).{self._where()}")

    def _where(self) -> str:
        if not (self._known or self._resumed_at < math.inf or (self._path and self._path.exists())):
            return " None is listed, since they failed while the loss was rising. That points to the learning rate."
        return f" The examples are listed in {self._path}." if self._path else " Set output_folder to get their list."

    def _append(self, new: Sequence[BadExample]) -> None:
        """Write these examples, and any that a full disk has kept out of the file so far."""
        if (path := self._path) is None or not is_main() or not (new or self._unwritten):
            return
        self._unwritten += new
        try:
            append_bad_examples(path, self._unwritten)
            self._unwritten.clear()
        except OSError as error:
            names = ", ".join(each.name for each in new or self._unwritten)
            logger.warning(f"{names} could not be added to {path}: {error}.")

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this."""
        return {
            "dropped": self._dropped,
            "recent": list(self._recent),
            "screens": gather_from_ranks(self.filter.state_dict()),
            "unproven": [dataclasses.asdict(each) for each in self.unproven],
            "step": self._context.counters.global_step,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dropped = state["dropped"]
        self._recent = collections.deque(map(tuple, state["recent"]), maxlen=_RECENT)
        self.filter.load_state_dict(state["screens"][self._context.mesh.rank % len(state["screens"])])
        self.unproven = [BadExample(**fields) for fields in state["unproven"]]
        self._known = None
        self._resumed_at = state["step"]
        self._unproven_at_resume = {each.key for each in self.unproven}
