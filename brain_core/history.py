"""What ``fit`` returns."""

from __future__ import annotations

import dataclasses
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class History:
    """A fit's results.

    A fit whose epochs count on from the last one's continues that history, unless its model or validation data differs.

    Attributes:
        validations: For each, its ``step``, its ``epoch``, its ``loss`` and what was logged in it. Those from before
            a resume are among them.
    """

    validations: list[dict[str, Any]]

    def best(self, min_key: str | None = None, max_key: str | None = None) -> dict[str, Any]:
        """The first validation with the key's lowest or highest finite value. By default, with the lowest loss."""
        if min_key is not None and max_key is not None:
            raise ValueError(f"best takes min_key or max_key, but got both: {min_key!r} and {max_key!r}.")
        key = (min_key or max_key or "loss").removeprefix("valid/")
        scored = [each for each in self.validations if each.get(key) is not None and math.isfinite(each[key])]
        if scored:
            return (min if max_key is None else max)(scored, key=lambda each: each[key])
        if not self.validations:
            raise ValueError("This fit has made no validation. Give fit a valid_set, and do not set test_only.")
        known = ", ".join(dict.fromkeys(name for each in self.validations for name in each))
        raise ValueError(f"No validation has a finite {key!r}. They have {known}.")

    def __repr__(self) -> str:
        """A notebook prints this under the cell that ends with ``fit``, so it is short."""
        last = f", the last of which is {self.validations[-1]}" if self.validations else ""
        return f"<History of {len(self.validations)} validation(s){last}>"
