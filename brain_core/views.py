"""Attributes of the Brain whose values are kept by its run options and its counters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from brain_core.options import OPTION_FIELDS


class _Default:
    """Shows a run option until a subclass assigns an attribute of that name."""

    def __init__(self, options: str, counters: str) -> None:
        self._options, self._counters = options, counters

    def __set_name__(self, owner: type, name: str) -> None:
        self._holder = self._options if name in OPTION_FIELDS else self._counters
        self._name = "shown_step" if name == "step" else name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else getattr(getattr(instance, self._holder), self._name)


class _Shown(_Default):
    """Shows a run option or a count, and sets it too."""

    def __set__(self, instance: object, value: Any) -> None:
        setattr(getattr(instance, self._holder), self._name, value)


def views(*, options: str, counters: str) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Makers of both kinds, given the holders' names. As with ``dataclasses.field``, an annotation gives the type."""
    return functools.partial(_Shown, options, counters), functools.partial(_Default, options, counters)
