"""The list of bad examples, and the alarm when they are too many to be dirt."""

from __future__ import annotations

import collections
import itertools
import json
import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.bad_examples import FILE, BadExample, read_bad_examples
from brain_core.distributed.group import is_main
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
        self._path, self._max_share, self._event = folder and folder / FILE, max_share, event
        self._known: set[object] | None = None
        self._recent: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT)
        self._dropped = self._warnings = 0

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
        place = f"step {new[0].step}" if new[0].stage == "train" else f"the {new[0].stage} stage"
        self._event("salvage", message := f"Left out of {place}: {shown}.")
        self._warnings += new[0].stage == "train"
        if self._warnings <= _WARNINGS or new[0].stage != "train":
            logger.warning(message + " Later ones are not logged." * (self._warnings == _WARNINGS))
        if self._path is not None and is_main():
            self._append(self._path, new)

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
        if self._dropped:
            logger.warning(f"This run dropped a bad example from a batch {self._dropped} time(s).{self._where()}")

    def _where(self) -> str:
        return f" The examples are listed in {self._path}." if self._path else " Set output_folder to get their list."

    @staticmethod
    def _append(path: Path, examples: Sequence[BadExample]) -> None:
        lines = "".join(json.dumps(vars(each), ensure_ascii=False) + "\n" for each in examples)
        try:
            with path.open("a+b") as file:
                file.seek(max(file.tell() - 1, 0))
                is_torn = file.read() not in (b"", b"\n")
                file.write(b"\n" * is_torn + lines.encode("utf-8", "backslashreplace"))
        except OSError as error:
            logger.warning(f"{', '.join(each.name for each in examples)} could not be added to {path}: {error}.")

    def state_dict(self) -> dict[str, Any]:
        return {"dropped": self._dropped, "recent": list(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._dropped, self._known = state["dropped"], None
        self._recent = collections.deque(map(tuple, state["recent"]), maxlen=_RECENT)
