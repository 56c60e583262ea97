"""The settings that a hparams file has computed by a call, and which the same command may compute otherwise."""

from __future__ import annotations

import reprlib

# Values are kept as text of a bounded length, since a call may give a model or a data set.
_TEXT = reprlib.Repr()
_TEXT.maxstring = _TEXT.maxother = _TEXT.maxlong = 1000
_TEXT.maxlist = _TEXT.maxtuple = _TEXT.maxdict = 100

_computed: set[tuple[str, str]] = set()


def note_computed(name: str, value: object) -> None:
    """Record that a file has got the value of this top-level key, or a part of it, from a call."""
    _computed.add((name, _TEXT.repr(value)))


def was_computed(name: str, value: object) -> bool:
    """Whether a file loaded by this process got this value for this top-level key from a call."""
    return any(name == known for known, _ in _computed) and (name, _TEXT.repr(value)) in _computed
