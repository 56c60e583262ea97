"""A hparams document as a tree of nodes, each of which knows where it was written."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from brain_core.config.errors import HparamsError

YAML_TAG = "tag:yaml.org,2002:"
TUPLE = YAML_TAG + "python/tuple"
PLACEHOLDER = "!PLACEHOLDER"
#: The text of a placeholder that stands, in a run's record, for a secret that was text.
SECRET = "secret"
REFERENCES = ("!ref", "!copy")
CALLS = ("!new:", "!name:", "!apply:", "!applyref:")


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value. Nodes compare by identity: a node that appears twice is built once and shared.

    Attributes:
        value: A scalar, a list of nodes or a dict of nodes. A reference holds its text or, if it is a
            YAML alias, the node that it stands for.
        origin: The file and line, or the flag.
        key: The dotted path from the top of the document.
        tag: Empty for plain data.
        spelling: The text of a scalar that had no quotes, which leaves its type open.
        scope: The top of the file in which a reference looks up its keys. Copies of nodes that have one
            scope are parts of one copy.
    """

    value: Any
    origin: str
    key: str = ""
    tag: str = ""
    spelling: str | None = None
    scope: Node | None = None

    @property
    def is_scalar(self) -> bool:
        return not self.tag and not isinstance(self.value, list | dict)

    @property
    def is_container(self) -> bool:
        """Whether this is a list, tuple or mapping, rather than the arguments of an object."""
        return self.tag in ("", TUPLE) and isinstance(self.value, list | dict)

    @property
    def children(self) -> dict[Any, Node]:
        """The nodes directly inside, by key or index."""
        if isinstance(self.value, list):
            return dict(enumerate(self.value))
        return self.value if isinstance(self.value, dict) else {}

    @property
    def where(self) -> str:
        named = not self.key or self.origin in (f"--{self.key}", f"override {self.key}")
        return self.origin if named else f"{self.origin} ({self.key})"

    def error(self, message: str) -> HparamsError:
        return HparamsError(f"{self.where}: {message}")

    def child_key(self, name: object) -> str:
        return f"{self.key}.{name}" if self.key else str(name)

    def holding(self, value: Any, tag: str = "") -> Node:
        """A new node with this one's place."""
        return Node(value, self.origin, self.key, tag)

    def with_children(self, children: dict[Any, Node]) -> Node:
        """A new node like this one, with other nodes inside."""
        if isinstance(self.value, list):
            return self.holding(list(children.values()), self.tag)
        return self.holding(children if isinstance(self.value, dict) else self.value, self.tag)

    def become(self, other: Node) -> None:
        """Change in place, so that the aliases of this node follow."""
        vars(self).update(vars(other))

    def walk(self) -> Iterator[Node]:
        """This node and all inside it, each once, in document order. References are not followed."""
        seen = set()
        pending = [self]
        while pending:
            node = pending.pop()
            if node not in seen:
                seen.add(node)
                yield node
                pending.extend(reversed(node.children.values()))
