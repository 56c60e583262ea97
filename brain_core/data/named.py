"""Validation and test sets that have names."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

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


def has_names(data: Any) -> bool:
    """Whether it is a dict of data sets. One with other keys may be a data set itself."""
    return isinstance(data, Mapping) and all(isinstance(key, str) for key in data)


def named_sets(valid_set: Any) -> dict[str | None, Any]:
    """Each set that ``fit`` was given, by name. A set that came alone has the name ``None``."""
    if valid_set is None:
        return {}
    if isinstance(valid_set, list | tuple) and valid_set and isinstance(valid_set[0], DataLoader):
        raise TypeError('Give several validation sets a name each, as in valid_set={"clean": ..., "noisy": ...}.')
    if has_names(valid_set):
        if not valid_set:
            raise ValueError("valid_set is an empty dict. Give it a data set under each name, or pass None.")
        return {checked_name(name): data for name, data in valid_set.items()}
    return {None: valid_set}
