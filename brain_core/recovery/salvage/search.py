"""Which examples spoil a batch, and which parts of it fit. Both searches see only rows and the outcome of a trial.

A search takes at most two passes for each example of the window, or three where memory is short.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Collection, Iterable

Rows = list[int]


class Fault(enum.Enum):
    """What can be wrong with a pass, as the cause to give for an example."""

    LOSS = "its loss is not finite"
    GRADIENT = "its gradient is not finite"
    STATISTICS = "it is huge, and would ruin normalisation statistics"
    BATCH = "no part of its batch is finite"
    MEMORY = "it does not fit in memory alone"


Trial = Callable[[Rows], Fault | None]


def halves(rows: Rows) -> list[Rows]:
    """Split the rows in two, the larger half first. A single row gives one part."""
    middle = (len(rows) + 1) // 2
    return [half for half in (rows[:middle], rows[middle:]) if half]


def find_culprits(rows: Rows, suspects: Collection[int], trial: Trial, most: int) -> dict[int, Fault]:
    """The rows at fault, in at most two trials for each row. It ends once it has more than ``most``.

    A row is tried beside sound ones, since much is undefined for one example alone: BatchNorm, a correlation, or the
    mean over its labels if it has none. If nothing passes, no row can be told from the others.
    """
    others = [row for row in rows if row not in suspects]
    parts = collections.deque([others] if others else [])
    singles = [row for row in rows if row in suspects]
    sound: Rows = []
    while parts:
        part = parts.popleft()
        if len(part) == 1:
            singles += part
        elif trial(part) is not None:
            parts += halves(part)
        elif not sound or len(part) < len(sound):
            sound = part
    if singles and len(sound) > 2 and trial(sound[:2]) is None:
        sound = sound[:2]

    culprits: dict[int, Fault] = {}
    has_passed = bool(sound) or len(rows) == 1
    for row in singles:
        fault = trial(sorted([row, *sound]) if sound or len(rows) == 1 else [row, row])
        if fault is Fault.MEMORY:
            fault = trial([row])
        has_passed = has_passed or fault is None
        if fault is not None and fault is not Fault.MEMORY:
            culprits[row] = fault
        if len(culprits) > most:
            break
    return culprits if has_passed else dict.fromkeys(culprits, Fault.BATCH)


def find_parts(parts: Iterable[Rows], trial: Trial) -> tuple[list[Rows], Rows]:
    """Halve the parts until they fit. Return the parts that fit, and the rows that do not fit alone."""
    waiting = collections.deque(parts)
    fitting: list[Rows] = []
    oversized: Rows = []
    while waiting:
        part = waiting.popleft()
        if trial(part) is not Fault.MEMORY:
            fitting.append(part)
        elif len(part) == 1:
            oversized += part
        else:
            waiting.extendleft(reversed(halves(part)))
    return fitting, oversized
