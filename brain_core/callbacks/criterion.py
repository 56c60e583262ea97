"""Which of a validation's metrics tells a better model from a worse."""

from __future__ import annotations

import math
from collections.abc import Mapping


class Criterion:
    """One metric, to be lowered or raised. With neither key, the loss is to be lowered."""

    def __init__(self, owner: object, min_key: str | None, max_key: str | None) -> None:
        self._owner = type(owner).__name__
        key = min_key if max_key is None else max_key
        if None not in (min_key, max_key) or not isinstance(key, str | None):
            raise ValueError(f"{self._owner} takes one name, as min_key or max_key, but got {min_key!r}, {max_key!r}.")
        self.key = "loss" if key is None else key.removeprefix("valid/")
        self.is_max = max_key is not None

    def read(self, metrics: Mapping[str, float]) -> float:
        """Its value, or an error that names the metrics that there are."""
        if self.key not in metrics:
            raise ValueError(
                f"{self._owner} goes by {self.key!r}, but this validation has only {', '.join(metrics)}. Choose one of "
                f"those, or call self.log({self.key!r}, value) in each validation."
            )
        return metrics[self.key]

    def beats(self, value: float, other: float | None, margin: float = 0.0) -> bool:
        """Whether the value is better by more than the margin. One that is not finite never is."""
        return math.isfinite(value) and (other is None or (value - other if self.is_max else other - value) > margin)
