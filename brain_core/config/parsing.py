"""YAML text to nodes, with aliases, merge keys, tuples and includes. Nothing is imported or built."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ruamel.yaml
from ruamel.yaml import events
from ruamel.yaml.error import YAMLError
from ruamel.yaml.loader import SafeLoader

from brain_core.config import limits
from brain_core.config.errors import HparamsError, nearest, suggest
from brain_core.config.files import read_text
from brain_core.config.nodes import CALLS, PLACEHOLDER, REFERENCES, TUPLE, YAML_TAG, Node
from brain_core.logs import logger
from brain_core.redaction import quoted, remember

_INCLUDE = "!include:"
_PREFIXES = (*CALLS, "!module:", _INCLUDE)
_WORDS = (*REFERENCES, PLACEHOLDER, "!tuple")
TAGS = (*_PREFIXES, *_WORDS)

_SCALAR_TAGS = {YAML_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp")}
_TUPLE_TEXT = re.compile(r"\(.*\)")
_QUOTED_OR_PARENTHESIS = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|[()]""")
# What word processors and web pages put in place of spaces, quotes and minus signs.
_LOOKALIKES = re.compile(
    r"^[\u00a0\u2000-\u200b\u202f\u3000\ufeff]|[\u00a0\u2000-\u200b\u202f\u3000\ufeff]$|(?<=:)\u00a0"
    r"|^[\u2018\u201c\u201e](?=.*[\u2019\u201c\u201d]$)|(?:^|(?<=\d[eE]))[\u2212\u2013](?=[\d.]+(?:[eE].?\d+)?$)"
)
_SCALARS = SafeLoader("")


def parse_file(path: Path) -> Node:
    """The document in a file, with its includes in place."""
    root = Node(None, str(path))
    _parse_file_into(root, path, _Budget(), including=(), depth=0)
    if root.tag or not isinstance(root.value, dict):
        found = "is empty" if root.value is None else "is not a mapping of keys"
        raise HparamsError(f"{path}: the file {found}. Write one `key: value` a line, as in `lr: 0.001`.")
    for name, node in root.children.items():
        if not isinstance(name, str):
            raise node.error("a key at the top of the file must be text. Put it in quotes.")
    return root


def parse_value(text: str, place: Node, scope: Node | None) -> Node:
    """YAML that is in no file, such as a flag's value, with the origin and key of ``place``."""
    return _Parser(text, place.origin, scope, _Budget()).document(place.key, 0)


def read_plain(text: str) -> Any:
    """What YAML makes of a scalar without quotes."""
    tag = str(_SCALARS.resolve(ruamel.yaml.ScalarNode, text, (True, False)))
    try:
        return _read_tagged(tag, text) if tag in _SCALAR_TAGS else text
    except (ValueError, IndexError):  # It only looks like a date or a number, as 2024-13-45 does.
        return text


def _read_tagged(tag: str, text: str) -> Any:
    return _SCALARS.yaml_constructors[tag](_SCALARS, ruamel.yaml.ScalarNode(tag, text, None, None))


@dataclasses.dataclass
class _Budget:
    """What is left of the limits, shared by a file and all that it includes."""

    characters: int = limits.MAX_BYTES
    values: int = limits.MAX_VALUES

    def spend(self, node: Node, *, characters: int = 0, values: int = 0) -> None:
        self.characters -= characters
        self.values -= values
        if self.characters < 0 or self.values < 0:
            limit = f"{limits.MAX_VALUES:,} values" if self.values < 0 else f"{limits.MAX_BYTES // 1024} KiB"
            raise node.error(
                f"the document is over the limit of {limit}. Keep data in a file of its own, and give its path here."
            )


def _parse_file_into(root: Node, path: Path, budget: _Budget, including: tuple[Path, ...], depth: int) -> None:
    text = read_text(path, root.where)
    if path.resolve() in including:
        raise root.error(f"{path} includes itself. Remove one !include: from the cycle.")
    budget.spend(root, characters=len(text), values=10)  # Opening a file is as slow as reading ten values.
    parser = _Parser(text, str(path), root, budget, (*including, path.resolve()))
    root.become(parser.document(root.key, depth))


def _update(included: Node, changes: dict[Any, Node]) -> None:
    """Give an included file the values that are written under its ``!include:``."""
    # A new key is allowed. Each comparison is slow, so only the first few are looked at.
    for name in [name for name in changes if name not in included.value][:5]:
        if meant := nearest(name, included.value, 0.85):
            logger.warning("%s: the included file has no such key. Did you mean %s?", changes[name].where, meant)
    for name, new in changes.items():
        old = included.value.get(name)
        if old is None:
            included.value[name] = new
        elif not new.tag and isinstance(new.value, dict) and isinstance(old.value, dict):
            _update(old, new.value)
        else:
            old.become(new)


@dataclasses.dataclass
class _Parser:
    """Makes nodes from the events of one text. ``files`` lists the including files, and then this one."""

    text: str
    source: str
    scope: Node | None
    budget: _Budget
    files: tuple[Path, ...] = ()
    in_tuple: bool = False

    def __post_init__(self) -> None:
        self._events: Iterator[Any] = ruamel.yaml.YAML(typ="safe", pure=True).parse(self.text)
        self._anchors: dict[str, Node] = {}

    def document(self, key: str, depth: int) -> Node:
        self._next()
        if isinstance(self._next(), events.StreamEndEvent):
            return Node(None, self.source, key)
        root = self._node(self._next(), key, depth)
        self._next()
        while isinstance(event := self._next(), events.DocumentStartEvent):
            if getattr(self._next(), "value", None) != "":
                origin = self._origin(event.start_mark.line)
                raise HparamsError(f"{origin}: a second YAML document starts here. Remove the `---` line.")
            self._next()
        return root

    def _origin(self, line: int) -> str:
        return f"{self.source}, line {line + 1}" if self.files and not self.in_tuple else self.source

    def _next(self) -> Any:
        try:
            return next(self._events)
        except (YAMLError, AssertionError, ValueError) as error:
            raise self._syntax_error(error) from None

    def _syntax_error(self, error: Any) -> HparamsError:
        mark = getattr(error, "problem_mark", None)
        start = getattr(error, "context_mark", None)
        line = mark.line if mark else self.text.count("\n", 0, getattr(error, "position", 0))
        problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
        if start and "block" not in (error.context or "block"):  # An unclosed quote or bracket.
            line = start.line
        written = [*self.text.split("\n"), ""][line]
        if "\t" in written:
            advice = "YAML takes no tabs here. Use spaces."
        elif "\u00a0" in written:
            advice = "this line has a non-breaking space. Retype it with plain spaces."
        elif written.startswith("```"):
            advice = "this is a Markdown code fence. Remove it."
        elif re.search(r"!\w+:[\w.]+[,\]}]", written):
            advice = "a tag runs into the comma or bracket after it. Put a space between them."
        else:
            advice = (
                f"this is not valid YAML ({problem}). Check the indentation, the brackets and the space "
                "after each colon, and put text with special characters in quotes."
            )
        return HparamsError(f"{self._origin(line)}: {advice}")

    def _node(self, event: Any, key: str, depth: int, *, in_flow: bool = False) -> Node:
        node = Node(None, self._origin(event.start_mark.line), key, scope=self.scope)
        self.budget.spend(node, values=1)
        if depth > limits.MAX_DEPTH:
            raise HparamsError(f"{node.origin}: nesting is over the limit of {limits.MAX_DEPTH}. Flatten it.")
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                remember(key, event.anchor)  # A password may begin with * or !.
                raise node.error(
                    f"no complete anchor &{event.anchor} comes before this alias. If it is text, put it in quotes."
                )
            return node.holding(self._anchors[event.anchor], "!ref")
        node.tag = self._tag(event, node)
        if isinstance(event, events.MappingStartEvent):
            node.value = self._mapping(node, depth + 1, bool(event.flow_style))
        elif isinstance(event, events.SequenceStartEvent):
            node.value = []
            while not isinstance(item := self._next(), events.SequenceEndEvent):
                child_key = node.child_key(len(node.value))
                node.value.append(self._node(item, child_key, depth + 1, in_flow=bool(event.flow_style)))
        else:
            self._scalar(node, event, depth, in_flow)
        if node.tag in REFERENCES and not isinstance(node.value, str):
            raise node.error(f"{node.tag} takes text, as in `{node.tag} <key>`. Tag each item by itself.")
        if node.tag.startswith(_INCLUDE):
            self._include(node, depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _tag(self, event: Any, node: Node) -> str:
        tag = str(event.tag or "")
        if tag in ("!", YAML_TAG + "map", YAML_TAG + "seq"):
            return ""
        if tag in _PREFIXES or f"{tag}:" in _PREFIXES:
            raise node.error(f"the name must follow with no space, as in `{tag.rstrip(':')}:NAME`.")
        if tag and tag not in _WORDS and not tag.startswith((*_PREFIXES, YAML_TAG)):
            remember(node.key, tag)
            fix = suggest("".join(tag.partition(":")[:2]), TAGS)
            raise node.error(f"the tag {tag} is unknown. {fix} If it is text, put it in quotes.")
        return TUPLE if tag == "!tuple" else tag

    def _scalar(self, node: Node, event: Any, depth: int, in_flow: bool) -> None:
        node.value = text = event.value
        plain = not event.style and not event.tag
        if not event.style and (odd := _LOOKALIKES.search(text)):
            raise node.error(
                f"{quoted(node.key, text)} has the character U+{ord(odd[0]):04X}, which only looks like a space, "
                "quote or minus sign. Retype it, or put the text in plain quotes."
            )
        if plain and in_flow and len(text) > 1 and text[0] == "(" and text.count("(") > text.count(")"):
            raise node.error("a (tuple) cannot stand inside [ ] or { }. Write it as `!tuple [1, 2]`.")
        if node.tag == TUPLE or (plain and _TUPLE_TEXT.fullmatch(text)):
            node.become(self._tuple(node, depth))
        elif plain:
            node.value = None if self.in_tuple and text == "None" else read_plain(text)
            node.spelling = text
        elif node.tag in _SCALAR_TAGS:
            try:
                node.become(node.holding(_read_tagged(node.tag, text)))
            except (ValueError, LookupError, YAMLError):
                raise node.error(f"{quoted(node.key, text)} does not fit its tag. Change one of the two.") from None

    def _tuple(self, node: Node, depth: int) -> Node:
        if not _TUPLE_TEXT.fullmatch(node.value):
            raise node.error("a tuple is written in parentheses, as in (1, 2).")
        listed = _QUOTED_OR_PARENTHESIS.sub(
            lambda found: found[1] or ("!tuple [" if found[0] == "(" else "]"), node.value
        )
        self.budget.spend(node, values=3)
        parser = dataclasses.replace(self, text=listed, source=node.origin, in_tuple=True)
        return parser.document(node.key, depth)

    def _mapping(self, node: Node, depth: int, in_flow: bool) -> dict[Any, Node]:
        own: dict[Any, Node] = {}
        merged: dict[Any, Node] = {}
        while not isinstance(event := self._next(), events.MappingEndEvent):
            name = self._node(event, node.key, depth)
            if not name.is_scalar:
                raise name.error("a key must be plain text or a number. If it is text, put it in quotes.")
            child = self._node(self._next(), node.child_key(name.value), depth, in_flow=in_flow)
            child.origin = name.origin
            if name.spelling == "<<":
                merged = self._merge(node, child) | merged
            elif name.value in own:
                raise child.error(f"this is a duplicate of the key at {own[name.value].origin}. Remove one.")
            else:
                own[name.value] = child
        return merged | own

    def _merge(self, node: Node, sources: Node) -> dict[Any, Node]:
        merged = {}
        for source in reversed(sources.value if isinstance(sources.value, list) else [sources]):
            mapping = source.value.value if isinstance(source.value, Node) else source.value
            if not isinstance(mapping, dict):
                raise sources.error("a merge key takes aliases of mappings, as in `<<: *defaults`.")
            self.budget.spend(sources, values=len(mapping))
            for name, child in mapping.items():
                merged[name] = Node(child, child.origin, node.child_key(name), "!ref")
        return merged

    def _include(self, node: Node, depth: int) -> None:
        changes = node.value or {}
        folder = self.files[-1].parent if self.files else Path()
        if not isinstance(changes, dict):
            raise node.error("only `key: value` lines may follow !include:. In a file name, write %20 for a space.")
        _parse_file_into(node, folder / node.tag.removeprefix(_INCLUDE), self.budget, self.files, depth)
        if changes and not isinstance(node.value, dict):
            raise node.error("the included file has no keys to set. Remove the lines under its !include:.")
        _update(node, changes)
