"""The one place that alters a user's object, and undoes it. Our own methods are never altered: they have spans."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any


def is_users(owner: object, name: str) -> bool:
    """Whether an object's attribute comes from outside this package: from a subclass, or by assignment."""
    source = next((cls for cls in type(owner).__mro__ if name in vars(cls)), object)
    return name in vars(owner) or source.__module__.partition(".")[0] != __package__


def users_methods(owner: object) -> list[FunctionType]:
    """The methods of the object's classes from outside this package."""
    classes = (cls for cls in type(owner).__mro__ if cls.__module__.partition(".")[0] not in (__package__, "builtins"))
    methods = (inspect.unwrap(each) for cls in classes for each in vars(cls).values() if inspect.isfunction(each))
    return [each for each in methods if inspect.isfunction(each)]


def methods_naming(owner: object, names: Iterable[str]) -> list[FunctionType]:
    """The user's methods that have one of these names in their code: a forecast, for before it has run."""
    return [each for each in users_methods(owner) if not set(names).isdisjoint(each.__code__.co_names)]


def intercept(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Turn calls of one object's method into ``around(method, ...)`` unless it is ours, and return the undo."""
    if not is_users(owner, name):
        return lambda: None
    attributes = vars(owner)
    method = getattr(owner, name)
    was_assigned = name in attributes
    stand_in = attributes[name] = functools.update_wrapper(functools.partial(around, method), method)
    # One of torch's schedulers that is built later takes an optimizer's step for a bound method.
    vars(stand_in)["__func__"] = lambda _, /, *args, **kwargs: around(method, *args, **kwargs)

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


@contextlib.contextmanager
def patching(owner: type | ModuleType, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Likewise for a function of a class or a module, where the objects that it will serve cannot be known."""
    function = vars(owner)[name]

    @functools.wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return around(function, *args, **kwargs)

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if vars(owner)[name] is stand_in:
            setattr(owner, name, function)


def attribute_restorer(owner: object) -> Callable[[], None]:
    """A function that has the object's attributes name their present values again."""
    attributes = getattr(owner, "__dict__", {})
    before = dict(attributes)

    def restore() -> None:
        attributes.clear()
        attributes.update(before)

    return restore
