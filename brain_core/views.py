"""Attributes of the Brain whose values are kept by its run options and its counters."""

from __future__ import annotations

from typing import Any

from brain_core.options import OPTION_FIELDS


class View:
    """Gets and sets the run option or the count of its name, given the attributes that hold those two objects."""

    def __init__(self, *, options: str, counters: str) -> None:
        self._options = options
        self._counters = counters

    def __set_name__(self, owner: type, name: str) -> None:
        self._holder = self._options if name in OPTION_FIELDS else self._counters
        self._name = "shown_step" if name == "step" else name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else getattr(getattr(instance, self._holder), self._name)

    def __set__(self, instance: object, value: Any) -> None:
        setattr(getattr(instance, self._holder), self._name, value)
