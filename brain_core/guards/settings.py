"""Checks for the numbers that guards and recovery are built with."""

from __future__ import annotations

import math
import numbers
from typing import Any


def count(owner: object, name: str, value: Any, least: int) -> int:
    """The value, if it is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{type(owner).__name__}'s {name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def positive(owner: object, name: str, value: Any, most: float = math.inf) -> float:
    """The value, if it is a finite number above 0 and at most ``most``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= min(most, 1e308):
        bound = f" and at most {most:g}" if most < math.inf else ""
        raise ValueError(f"{type(owner).__name__}'s {name} must be a finite number above 0{bound}, not {value!r}.")
    return float(value)
