"""The error for a user's mistake in a hparams file or an override."""

import difflib
from collections.abc import Iterable

from brain_core.redaction import redact


class HparamsError(ValueError):
    """A hparams file or an override cannot be used. The message gives the place and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


def nearest(name: object, known: Iterable[object], cutoff: float = 0.6) -> str | None:
    """The known name that ``name`` is most likely a misspelling of."""
    spellings = {str(candidate).lower(): str(candidate) for candidate in known}
    matches = difflib.get_close_matches(str(name).lower(), spellings, n=1, cutoff=cutoff)
    return spellings[matches[0]] if matches else None


def suggest(name: object, known: Iterable[object], form: str = "{}") -> str:
    """A sentence that offers the nearest name, written into ``form``, or else lists the names."""
    names = [str(candidate) for candidate in known]
    if match := nearest(name, names):
        return f"Did you mean {form.format(match)}?"
    if not names:
        return "Remove it."
    return f"Choose from {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
