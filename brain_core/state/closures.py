"""State that a rerun would change and no transaction knows of: hidden random generators, and iterators."""

from __future__ import annotations

import contextlib
import functools
import io
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

from brain_core.rng import GENERATORS
from brain_core.state.loop import is_counter

_LIBRARIES = ("torch", "numpy", "brain_core", "builtins")
_DEPTH = 7


def hidden_generators(owners: Iterable[object]) -> list[Any]:
    """The generators that the objects' code reaches through attributes, closures and globals."""
    found = list(owners)
    seen: dict[int, Any] = {}
    for _ in range(_DEPTH):
        new = {id(value): value for value in found if id(value) not in seen}
        seen |= new
        found = [each for value in new.values() for each in _named_by(value)]
    return [each for each in seen.values() if isinstance(each, GENERATORS) and type(each) is not random.SystemRandom]


def holds_iterator(*owners: object) -> bool:
    """Whether one has an iterator as an attribute, as over a second loader. What a pass takes from it is gone."""
    values = (value for owner in owners for value in vars(owner).values())
    return any(isinstance(each, Iterator) and not (is_counter(each) or isinstance(each, io.IOBase)) for each in values)


def _members(owner: object) -> Iterator[object]:
    yield from getattr(owner, "__dict__", {}).values()
    for kind in type(owner).__mro__:
        yield from vars(kind).values() if _is_users(kind) else ()


def _named_by(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return [value.__func__]
    if not isinstance(value, types.FunctionType):
        is_open = _is_users(value if isinstance(value, type) else type(value)) and not isinstance(
            value, types.ModuleType
        )
        return list(_members(value)) if is_open else []
    found = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values(), getattr(value, "__wrapped__", None)]
    if not _is_users(value):
        return found
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found.append(cell.cell_contents)
    return found + [value.__globals__.get(name) for name in _names_in(value.__code__)]


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, types.CodeType) else ()


def _is_users(value: object) -> bool:
    return str(getattr(value, "__module__", "")).partition(".")[0] not in _LIBRARIES
