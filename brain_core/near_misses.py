"""Telling a name that is a slip for one of ours."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

#: The keys that the latest hparams file refers to, or has had a warning for. The Brain need not doubt them again.
settled_keys: set[str] = set()


def near_miss(name: str, known: Iterable[str], slack: int = 1) -> str | None:
    """The known name that this one all but equals. Their lengths differ by ``slack`` at most."""
    name = name.lower()
    letters = set(name)
    close = [each for each in known if abs(len(each) - len(name)) <= slack and len(letters ^ set(each)) <= slack + 1]
    return next(iter(difflib.get_close_matches(name, close, n=1, cutoff=0.88)), None) if close else None
