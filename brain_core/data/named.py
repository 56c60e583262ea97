"""Validation and test sets that have names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# A name is one part of its metrics' names, where these have meanings of their own.
_UNUSABLE = re.compile(r".*/.*|in_fit|user|eval_\d+|train|", re.DOTALL)


def checked_name(name: object) -> str:
    """The name, or an error if metrics cannot go by it."""
    if not isinstance(name, str) or _UNUSABLE.fullmatch(name):
        raise ValueError(
            f"A data set cannot be named {name!r}. Use text without a slash, other than train, user, in_fit and "
            "eval_<number>."
        )
    return name


def named_sets(valid_set: Any) -> dict[str | None, Any]:
    """Each set that ``fit`` was given, by name. A set that came alone has the name ``None``."""
    if valid_set is None:
        return {}
    if isinstance(valid_set, Mapping) and all(isinstance(key, str) for key in valid_set):
        if not valid_set:
            raise ValueError("valid_set is an empty dict. Give it a data set under each name, or pass None.")
        return {checked_name(name): data for name, data in valid_set.items()}
    return {None: valid_set}
