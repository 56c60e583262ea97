"""Settle ``!ref``, ``!copy`` and ``!applyref:`` in the order of their dependencies.

HyperPyYAML's own pass pastes references together as text, from the top of the file down. That gives
wrong numbers for a reference to a later line or to a negative value, and reads users' text as syntax.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple

from brain_core.config import limits
from brain_core.config.doubts import doubt_text
from brain_core.config.errors import HparamsError, suggest
from brain_core.config.expressions import REFERENCE, combine
from brain_core.config.nodes import PLACEHOLDER, REFERENCES, Node
from brain_core.config.parsing import parse_value
from brain_core.config.writing import inline
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS
from brain_core.redaction import quoted


def child_named(node: Node, name: str) -> Node | None:
    """The child whose key or index is written as ``name``."""
    index = int(name) if name.isdecimal() and len(name) < 20 else None
    if isinstance(node.value, list):
        return node.value[index] if index is not None and index < len(node.value) else None
    if found := node.children.get(name) or (index is not None and node.children.get(index)):
        return found
    return next((child for key, child in node.children.items() if str(key) == name), None)


class Source(NamedTuple):
    """How a value was computed: by an ``!applyref:`` with resolved arguments, or by a ``!ref`` from its operands."""

    formula: Node
    operands: dict[str, Node]


class Resolver:
    """Makes nodes without references, and leaves the given ones as they are.

    Args:
        root: The top of the main file, in which a run option with a default needs no key.
        apply: Gives the result of an ``!applyref:`` node. Without it nothing is called, and a doubt is an error.

    Attributes:
        sources: How each computed node came about, in the order in which they were computed.
    """

    def __init__(self, root: Node, apply: Callable[[Node], Node] | None = None) -> None:
        self._root = root
        self._apply = apply
        self.sources: dict[Node, Source] = {}
        self._resolved: dict[Node, Node] = {}
        self._extents: dict[Node, tuple[int, int]] = {}
        self._copies: dict[Node | None, dict[Node, Node]] = {}
        self._untagged: dict[Node, Node] = {}
        self._waiting: list[Node] = []
        self._new_values = self._composed = 0

    def resolve(self, node: Node) -> Node:
        if node not in self._resolved:
            with self._waiting_for(node):
                result = self._resolve(node)
            self._resolved[node] = self._resolved[result] = result
        return self._resolved[node]

    def follow(self, node: Node, tags: tuple[str, ...] = REFERENCES) -> Node:
        """The node as written that a chain of aliases and whole references ends at."""
        if node.tag not in tags:
            return node
        with self._waiting_for(node):
            target = self.target(node)
            return node if target is None else self.follow(target, tags)

    def made(self, node: Node) -> bool:
        """Whether the node is a result, such as a part of a copy, and so not in the document as written."""
        return self._resolved.get(node) is node

    def target(self, node: Node) -> Node | None:
        """What a reference points at, unless it computes something or reads an attribute."""
        if isinstance(node.value, Node):
            return node.value
        whole = REFERENCE.fullmatch(node.value)
        return self._look_up(node, whole[1]) if whole and "." not in whole[1] else None

    @contextlib.contextmanager
    def _waiting_for(self, node: Node) -> Iterator[None]:
        if node in self._waiting:
            cycle = [*self._waiting[self._waiting.index(node) :], node]
            keys = " -> ".join(member.key for member in cycle)
            raise node.error(f"the references form a cycle ({keys}). Give one of them a value.")
        if len(self._waiting) > limits.MAX_CHAIN:
            raise node.error(f"a chain of references is over the limit of {limits.MAX_CHAIN}. Shorten it.")
        self._waiting.append(node)
        try:
            yield
        finally:
            self._waiting.pop()

    def _resolve(self, node: Node) -> Node:
        if node.tag == PLACEHOLDER:
            raise node.error(f"this is a !PLACEHOLDER. Set it with --{node.key} VALUE.")
        if node.tag in REFERENCES:
            return self._reference(node)
        if node.children:
            children = {name: self.resolve(child) for name, child in node.children.items()}
            node = node.with_children(children)
            self._measure(node)
        if not (self._apply and node.tag.startswith("!applyref:")):
            return node
        result = self._apply(node)
        self.sources[result] = Source(node, {})
        return result

    def _measure(self, node: Node) -> tuple[int, int]:
        """How many values and levels the node has, were nothing in it shared."""
        if node not in self._extents:
            extents = [self._measure(child) for child in node.children.values()]
            size = 1 + sum(size for size, _ in extents)
            depth = max((depth + 1 for _, depth in extents), default=0)
            if size > limits.MAX_EXPANDED or depth > limits.MAX_DEPTH:
                raise node.error(
                    f"aliases and references expand this over the limit of {limits.MAX_EXPANDED:,} values "
                    f"or {limits.MAX_DEPTH} levels. Build such a structure in Python."
                )
            self._extents[node] = size, depth
        return self._extents[node]

    def _reference(self, node: Node) -> Node:
        attributes: list[str] = []
        if isinstance(node.value, Node):
            target = node.value
        elif whole := REFERENCE.fullmatch(node.value):
            path, *attributes = whole[1].split(".")
            target = self._look_up(node, path)
        else:
            return self._combination(node)
        result = self.resolve(target) if target is node.value else self._referred(target)
        if node.tag == "!copy":
            copies = self._copies.setdefault(node.scope, {}) if target is node.value else {}
            result = self._copy(result, node, copies)
        for name in attributes:
            if result.is_container and child_named(result, name):
                raise node.error(f"a dot reads an attribute of an object. Write <{path}[{name}]> for a key.")
            result = node.holding([result, node.holding(name)], "!apply:getattr")
            self._measure(result)
        return result

    def _referred(self, target: Node) -> Node:
        """What a reference gets. As in HyperPyYAML, it also fills in the keys in a file's unquoted text."""
        found = self.resolve(target)
        if found.scope and REFERENCE.search(found.spelling or "") and found not in self._untagged:
            with self._waiting_for(found), contextlib.suppress(HparamsError):  # It may be mere text, as <unk> is.
                self._untagged[found] = self.resolve(dataclasses.replace(found, tag="!ref"))
        return self._untagged.setdefault(found, found)

    def _look_up(self, node: Node, path: str) -> Node:
        first, *rest = [part.strip("]") for part in path.split("[")]
        found = node.scope or self._root
        if found is self._root and first in OPTION_FIELDS and first not in found.value and not rest:
            if OPTION_FIELDS[first].default is None:
                raise node.error(f"<{first}> is not set. Add it to the file, or pass --{first} VALUE.")
            return node.holding(OPTION_FIELDS[first].default)
        for name in (first, *rest):
            parent = self.follow(found, ("!ref",))
            if parent.tag.startswith((*REFERENCES, "!applyref:")):
                parent = self.resolve(parent)
            child = child_named(parent, name)
            if child is None:
                raise node.error(f"<{path}> names no key {name!r}. {suggest(name, parent.children)}")
            found = child
        return found

    def _copy(self, original: Node, place: Node, copies: dict[Node, Node]) -> Node:
        if original.is_scalar:
            return original
        if original not in copies:
            self._count_new(place, 1 + len(original.children))
            children = {name: self._copy(child, place, copies) for name, child in original.children.items()}
            copy = original.with_children(children)
            copies[original] = self._resolved[copy] = copy
        return copies[original]

    def _count_new(self, place: Node, values: int) -> None:
        self._new_values += values
        if self._new_values > limits.MAX_VALUES:
            raise place.error(
                f"copies and composed tuples are over the limit of {limits.MAX_VALUES:,} values. Share them "
                "with a plain !ref."
            )

    def _combination(self, node: Node) -> Node:
        template = node.value
        names = REFERENCE.findall(node.value)
        if template.startswith("(") and template.endswith(")") and (not names or "," in template):
            return self._tuple(node)
        operands = {name: self._referred(self._look_up(node, name)) for name in set(names)}
        values = {name: _operand(node, name, operand) for name, operand in operands.items()}
        for name in names:
            self._composed += len(str(values[name]))
            if self._composed > limits.MAX_BYTES:
                raise node.error(f"composed text is over the limit of {limits.MAX_BYTES // 1024} KiB. Shorten it.")
        try:
            result = combine(template, values)
        except ValueError as error:
            raise node.error(str(error)) from None
        if isinstance(result, str) and (advice := doubt_text(node, values)):
            if not self._apply:
                raise node.error(advice)
            logger.warning("%s: this gives the text %s. %s", node.where, quoted(node.key, result), advice)
        combined = node.holding(result)
        self.sources[combined] = Source(node.holding(template, "!ref"), operands)
        return combined

    def _tuple(self, node: Node) -> Node:
        """``!ref (<a>, <b>)``, in which each item is a reference of its own."""
        self._count_new(node, 4 * node.value.count("(") + node.value.count(","))
        items = parse_value("!tuple '{}'".format(node.value.replace("'", "''")), node, node.scope)
        for item in items.walk():
            if item.is_scalar and isinstance(item.value, str) and REFERENCE.search(item.value):
                item.tag = "!ref"
                item.spelling = None
        return self.resolve(items)


def _operand(node: Node, name: str, part: Node) -> object:
    """The value of ``<name>`` as part of a longer text or a sum."""
    if part.is_scalar:
        return part.value
    if part.is_container and all(child.is_scalar for child in part.children.values()):
        values = {key: child.value for key, child in part.children.items()}
        return values if isinstance(part.value, dict) else (tuple if part.tag else list)(values.values())
    raise node.error(
        f"<{name}> is {inline(part, 40)}, which has no value until objects are built. Refer to a plain "
        "value, or call the function with !applyref:."
    )
