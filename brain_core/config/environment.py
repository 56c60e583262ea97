"""The calls with which a hparams file reads environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Container

from brain_core.config.nodes import Node

#: A run's record lists under this key the variables that the run read, and found set.
VARIABLES_KEY = "__environment"

_READER = re.compile(r"!apply(ref)?:(os\.getenv|os\.environ\.\w+|os\.path\.expandvars)")


def variables_read(call: Node, known: Container[str] = os.environ) -> list[str]:
    """The variables that a call reads. The user's own function is taken to read a known one that it is given."""
    first = call.children.get("key") or next(iter(call.children.values()), None)
    if not call.tag.startswith("!apply") or first is None or not first.is_scalar or not isinstance(first.value, str):
        return []
    if call.tag.endswith(".expandvars"):
        return re.findall(r"\$\{?(\w+)", first.value)
    is_variable = first.value.isupper() and first.value in known
    return [first.value] if is_variable or _READER.fullmatch(call.tag) else []


def refuse_unset_variables(root: Node) -> None:
    """A record would repeat its run with null, or with a default, in place of a variable that is no longer set."""
    listed = root.children.get(VARIABLES_KEY)
    needed = {item.value for item in listed.children.values()} if listed else set()
    for node in root.walk():
        if unset := [name for name in variables_read(node, needed) if name in needed and name not in os.environ]:
            raise node.error(
                f"the recorded run read this from the environment variable {unset[0]}, which is not set. "
                f"Set it, or add --{node.key} VALUE."
            )
