"""The one place that alters a user's object, and undoes it. Our own methods are never altered: they have spans."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any


def is_users(owner: object, name: str) -> bool:
    """Whether an object's attribute comes from outside this package: from a subclass, or by assignment."""
    source = next((cls for cls in type(owner).__mro__ if name in vars(cls)), object)
    return name in vars(owner) or source.__module__.partition(".")[0] != __package__


def intercept(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Turn calls of one object's method into ``around(method, ...)`` unless it is ours, and return the undo."""
    if not is_users(owner, name):
        return lambda: None
    attributes, method = vars(owner), getattr(owner, name)
    was_assigned = name in attributes
    stand_in = attributes[name] = functools.update_wrapper(functools.partial(around, method), method)

    def undo() -> None:
        if attributes.get(name) is stand_in:  # Otherwise a hook has put a method of its own there.
            del attributes[name]
            if was_assigned:
                attributes[name] = method

    return undo


@contextlib.contextmanager
def intercepting(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """:func:`intercept`, for the length of the block."""
    undo = intercept(owner, name, around)
    try:
        yield
    finally:
        undo()


def attribute_restorer(owner: object) -> Callable[[], None]:
    """A function that has the object's attributes name their present values again."""
    attributes = getattr(owner, "__dict__", {})
    before = dict(attributes)

    def restore() -> None:
        attributes.clear()
        attributes.update(before)

    return restore
