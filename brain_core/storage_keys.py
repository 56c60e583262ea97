"""The names under which stored data knows an object. They stay as they are when one of our classes is renamed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any


def storage_key(part: object) -> str:
    """The ``storage_key`` that the object's class declares for itself. A user's class goes by its name."""
    key: str = vars(type(part)).get("storage_key", type(part).__name__)
    return key


def by_storage_key(parts: Iterable[Any]) -> dict[str, Any]:
    """Names under which a checkpoint can find the parts again, though others have been added or removed."""
    named: dict[str, Any] = {}
    for part in parts:
        name = storage_key(part)
        while name in named:
            name += "+"
        named[name] = part
    return named
