"""The one rule for what is a secret, and so is kept out of every record of a run."""

from __future__ import annotations

import re

_SECRET = re.compile(r"(^|_)(token|secret|password|api_?key|access_?key)$", re.IGNORECASE)


def is_secret(name: str, value: object) -> bool:
    """Whether a setting's value must not be recorded."""
    return isinstance(value, str) and bool(_SECRET.search(name))
