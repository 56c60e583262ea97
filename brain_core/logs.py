"""The package's one logger, which speaks on rank 0 only, and a way to keep its lines short."""

import logging
from collections.abc import Sequence

logger = logging.getLogger("brain_core")


def announce(message: str) -> None:
    """Log news that must be seen even if logging is not set up, as in a notebook. A level above WARNING hides it."""
    if logger.isEnabledFor(logging.WARNING):
        level = logging.INFO if logger.hasHandlers() else logging.WARNING  # Python's last resort drops less than that.
        logger.handle(logger.makeRecord(logger.name, level, __file__, 0, message, (), None))


def some_of(items: Sequence[object], most: int = 5, separator: str = ", ") -> str:
    """The first few as text, and how many are left out."""
    shown = separator.join(map(str, items[:most]))
    joint = " " if separator == ", " else separator
    return f"{shown}{joint}and {len(items) - most} more" if len(items) > most else shown
