"""A document as it may be recorded: with no secret and no value from the environment, yet able to repeat the run."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from brain_core.config.callables import parameters_of
from brain_core.config.environment import VARIABLES_KEY, variables_read
from brain_core.config.expressions import REFERENCE
from brain_core.config.nodes import CALLS, PLACEHOLDER, SECRET, Node
from brain_core.config.references import Source
from brain_core.redaction import remember, remember_environment, secrets_in

_GROUP = re.compile(r"(secrets|credentials)$", re.IGNORECASE)  # All that is in such a mapping goes by its name.


class Place(NamedTuple):
    """One of the places where a node stands.

    Attributes:
        name: The name that tells whether its value is a secret.
        path: The keys that lead to it, or ``None`` if no reference can reach it.
    """

    node: Node
    name: str
    parent: Node
    key: object
    path: tuple[object, ...] | None


def places_in(root: Node, sources: Mapping[Node, Source] | None = None) -> Iterator[Place]:
    """Every place, in document order. With the ``sources`` of a resolved document, those inside its calls too."""
    seen: set[tuple[Node, str]] = set()

    def inside(parent: Node, name: str, path: tuple[object, ...] | None) -> Iterator[Place]:
        if (parent, name) in seen:
            return
        seen.add((parent, name))
        for key, node in parent.children.items():
            own_name = _name_of(parent, key, name, may_import=sources is not None)
            own_path = None if path is None or re.search(r"[.<>\[\]]", str(key)) else (*path, key)
            yield Place(node, own_name, parent, key, own_path)
            yield from inside(node, own_name, own_path)
        if sources and parent in sources:
            yield from inside(sources[parent].formula, name, None)

    return inside(root, "", ())


def _name_of(parent: Node, key: object, parent_name: str, *, may_import: bool) -> str:
    if parent.is_container:
        return parent_name if isinstance(parent.value, list) or _GROUP.search(parent_name) else str(key)
    if variables_read(parent):  # A default stands in for the reading.
        return parent_name if key in (1, "default") else ""
    if isinstance(key, int):
        parameters = parameters_of(parent) if may_import and parent.tag.startswith(CALLS) else {}
        names = [name for name, each in parameters.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        return names[key] if key < len(names) else ""
    return str(key)


def remember_secrets(root: Node) -> None:
    """Learn the secrets of a document as it is written, before any message can quote one."""
    remember_environment()
    for place in places_in(root):
        if place.node.is_scalar:
            remember(place.name, place.node.value)
        for variable in variables_read(place.node):
            remember(place.name, os.environ.get(variable))


def blank_secrets(root: Node, keys: Collection[str] = ()) -> bool:
    """In a document as it is written, make placeholders of the secrets and of these keys. Return if there were any."""
    remember_secrets(root)
    found = [
        place.node
        for place in places_in(root)
        if place.node.is_scalar and (secrets_in(place.name, place.node.value) or place.node.key in keys)
    ]
    found = [node for node in found if node.value not in (None, "")]
    for node in found:
        node.become(_placeholder(node))
    return bool(found)


def _placeholder(node: Node) -> Node:
    return node.holding(SECRET if isinstance(node.value, str) else "", PLACEHOLDER)


class Withholding:
    """Finds the values of a resolved document that must not be recorded, and writes the document without them.

    Attributes:
        withheld: The places of secrets, of readings of the environment, and of all that is computed from either.
    """

    def __init__(self, root: Node, sources: Mapping[Node, Source]) -> None:
        self._root = root
        self._sources = sources
        self._places = list(places_in(root, sources))
        self._secrets = self._find_secrets()
        self._hidden = set(self._secrets)
        for result, source in sources.items():  # Each comes after those that it is computed from.
            parts = [part for node in (result, source.formula, *source.operands.values()) for part in node.walk()]
            if any(part in self._hidden or variables_read(part) for part in parts):
                self._hidden.update(result.walk())
        self.withheld = [place for place in self._places if self._is_withheld(place.node)]
        # A value is recorded where it was written, and its other places refer to that one.
        self._homes: dict[Node, Place] = {}
        for place in self._places:
            is_as_written = place.parent.child_key(place.key) == place.node.key
            if place.path and (is_as_written or place.node not in self._homes):
                self._homes[place.node] = place
        self._recorded: dict[Node, Node] = {}

    def record(self) -> Node:
        """The document with placeholders for secrets, and with the calls and references that gave the other values."""
        children = self._with_recorded_children(self._root).children
        read = {name for node in self._calls() for name in variables_read(node) if name in os.environ}
        children.pop(VARIABLES_KEY, None)
        if read:
            children[VARIABLES_KEY] = Node([Node(name, "") for name in sorted(read)], "", VARIABLES_KEY)
        return self._root.with_children(children)

    def _calls(self) -> list[Node]:
        return [place.node for place in self._places] + [source.formula for source in self._sources.values()]

    def _find_secrets(self) -> dict[Node, list[str]]:
        """The nodes that hold a secret, each with its secret parts."""
        values = [place for place in self._places if place.node.is_scalar]
        for place in values:
            remember(place.name, place.node.value)
        secrets = {place.node: parts for place in values if (parts := secrets_in(place.name, place.node.value))}
        for result, source in reversed(list(self._sources.items())):
            for node in (*source.operands.values(), *source.formula.children.values()):
                if node.is_scalar and str(node.value) in secrets.get(result, ()):  # As in https://me:<pw>@host.
                    secrets[node] = [str(node.value)]
        return secrets

    def _is_withheld(self, node: Node) -> bool:
        if node.tag.startswith(("!apply:", "!new:pathlib.")):
            return any(part in self._hidden or variables_read(part) for part in node.walk())
        return node in self._hidden

    def _with_recorded_children(self, parent: Node) -> Node:
        if parent not in self._recorded:
            children = {key: self._as_recorded(node, parent, key) for key, node in parent.children.items()}
            self._recorded[parent] = parent.with_children(children)
        return self._recorded[parent]

    def _as_recorded(self, node: Node, parent: Node, key: object) -> Node:
        if node not in self._hidden:
            return self._with_recorded_children(node)
        home = self._homes.get(node)
        if home and (home.parent, home.key) != (parent, key):
            return node.holding(self._reference(node), "!ref")
        source = self._sources.get(node)
        if source and source.formula.tag != "!ref":
            return self._with_recorded_children(source.formula)
        if source and self._can_be_composed(node, source):
            operands = source.operands
            template = REFERENCE.sub(lambda found: self._reference(operands[found[1]]), source.formula.value)
            return node.holding(template, "!ref")
        return _placeholder(node)

    def _can_be_composed(self, node: Node, source: Source) -> bool:
        """Whether references bring in all that is secret in the node, so that the template itself holds none."""
        operands = source.operands.values()
        hidden = [str(operand.value) for operand in operands if operand in self._hidden and operand.value != ""]
        reachable = all(each in self._homes or (each.is_scalar and each not in self._hidden) for each in operands)
        parts = self._secrets.get(node, ())
        return reachable and all(any(text in part or part in text for text in hidden) for part in parts)

    def _reference(self, node: Node) -> str:
        if node not in self._homes:  # A run option's default.
            return str(node.value)
        first, *rest = self._homes[node].path or ()
        return f"<{first}{''.join(f'[{key}]' for key in rest)}>"
