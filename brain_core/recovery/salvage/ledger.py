"""The list of bad examples, and the alarm when they are too many to be dirt."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.bad_examples import FILE, BadExample, append_bad_examples, read_bad_examples
from brain_core.distributed.group import is_main
from brain_core.diversion import own_folder
from brain_core.guards.guard import Alarm
from brain_core.logs import logger, some_of
from brain_core.protocols import EventSink
from brain_core.recovery.salvage.search import Fault

# The share is taken over so many steps. It says nothing before the least number of steps and of dropped examples.
_RECENT, _LEAST_STEPS, _LEAST_DROPPED = 100, 10, 32
_WARNINGS, _NAMES_SHOWN = 20, 8


def shows_in_data(example: BadExample) -> bool:
    """Whether the fault is in the example for all to see, whatever the state of the model."""
    return example.cause not in {fault.value for fault in Fault}


class Ledger:
    """Writes each bad example down once. Every rank gives it the same, and rank 0 writes."""

    def __init__(self, folder: Path | None, max_share: float, event: EventSink) -> None:
        self._folder = folder
        self._max_share = max_share
        self._event = event
        self._unwritten: list[BadExample] = []
        self._known: set[object] | None = None
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)
        self._dropped = self._warnings = 0

    @property
    def _path(self) -> Path | None:
        folder = own_folder(self._folder)
        return folder and folder / FILE

    def start_afresh(self) -> None:
        """A new run's list must not name examples that have since been mended."""
        self._known, self._dropped = set(), 0
        self._recent.clear()
        if self._path is not None and is_main() and self._path.exists():
            names = (self._path.with_suffix(f".{number}.jsonl") for number in itertools.count(1))
            self._path.rename(next(name for name in names if not name.exists()))

    def write(self, examples: Sequence[BadExample]) -> None:
        """Add those that are new to the file, and tell of them."""
        if not examples:
            return
        if self._known is None:
            self._known = {each.key for each in read_bad_examples(self._path)} if self._path else set()
        new = list({each.key: each for each in examples if each.key not in self._known}.values())
        if not new:
            return
        self._known.update(each.key for each in new)
        shown = some_of([f"{each.name} ({each.cause})" for each in new], _NAMES_SHOWN, "; ")
        self._event("salvage", message := f"Left out of step {new[0].step}: {shown}.")
        self._warnings += 1
        if self._warnings <= _WARNINGS:
            logger.warning(message + " Later ones are not logged." * (self._warnings == _WARNINGS))
        self._append(new)

    def count(self, step: int, dropped: Sequence[BadExample], kept: float) -> None:
        """Take in a step's examples, and raise the alarm if too many have been dropped of late."""
        self._recent.append((len(dropped), len(dropped) + kept))
        if not dropped:
            return
        self._dropped += len(dropped)
        counts, sizes = zip(*self._recent, strict=True)
        lost, seen = sum(counts), sum(sizes)
        if len(counts) >= _LEAST_STEPS and lost >= _LEAST_DROPPED and lost > self._max_share * seen:
            self._recent.clear()
            raise Alarm(
                f"Training diverged by step {step}: Salvage has dropped {lost} of the last {seen:.0f} examples, which "
                f"is too many to be dirt. Mend the data, or if that is sound, lower the learning rate.{self._where()} "
                f"If such a share is expected, raise Salvage's max_share from {self._max_share:g}.",
                since=step + 1 - len(list(itertools.dropwhile(operator.not_, counts))),
                blames_data=any(map(shows_in_data, dropped)),
            )

    def sum_up(self) -> None:
        """Say how much the run has lost, if anything."""
        self._append([])
        if self._dropped:
            logger.warning(f"This run dropped a bad example from a batch {self._dropped} time(s).{self._where()}")

    def _where(self) -> str:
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
        return {"dropped": self._dropped, "recent": list(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dropped, self._known = state["dropped"], None
        self._recent = collections.deque(map(tuple, state["recent"]), maxlen=_RECENT)
