"""Nodes back to YAML that reads as the same values, here and in plain HyperPyYAML."""

from __future__ import annotations

import collections
import datetime
import re
from collections.abc import Iterator

from yaml.representer import SafeRepresenter

from brain_core.config.nodes import TUPLE, YAML_TAG, Node
from brain_core.config.parsing import read_plain

_BARE = re.compile(r"(?:[A-Za-z_/]|\.+/)[\w./=+-]*", re.ASCII)
_AMBIGUOUS = {"yes", "no", "on", "off", "none", "inf"}
_BARE_TEMPLATE = re.compile(r"(?!.*(: |:$| #| $))[<(\w./][ -~]*")
_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def dump(root: Node) -> str:
    """A resolved document in block style. A shared node gets an anchor, so it is still shared on loading."""
    uses = collections.Counter(child for node in root.walk() for child in node.children.values())
    anchors: dict[Node, str] = {}

    def lines(parent: Node, indent: str) -> Iterator[str]:
        for name, node in parent.children.items():
            words = [f"{indent}{'-' if isinstance(parent.value, list) else _scalar(name) + ':'}"]
            if node in anchors:
                yield f"{words[0]} *{anchors[node]}"
                continue
            if uses[node] > 1 and not node.is_scalar:
                anchor = re.sub(r"\W", "_", node.key, flags=re.ASCII)
                anchors[node] = anchor if anchor not in ("", *anchors.values()) else f"{anchor}-{len(anchors)}"
                words.append(f"&{anchors[node]}")
            flat = isinstance(node.value, list) and all(child.is_scalar for child in node.value)
            if flat or not node.children:
                yield " ".join([*words, inline(node)])
            else:
                yield " ".join([*words, _tag(node)]).rstrip()
                yield from lines(node, indent + "    ")

    return "".join(f"{line}\n" for line in lines(root, "")) or "{}\n"


def inline(node: Node, width: int | None = None) -> str:
    """A node on one line, cut to ``width``."""
    text = ""
    for piece in _pieces(node):
        text += piece
        if width and len(text) > width:
            return text[: width - 3] + "..."
    return text


def _pieces(node: Node) -> Iterator[str]:
    if isinstance(node.value, Node):
        yield from _pieces(node.value)
    elif node.is_scalar:
        yield _scalar(node.value)
    elif not isinstance(node.value, list | dict):
        is_bare = node.tag in ("!ref", "!copy") and _BARE_TEMPLATE.fullmatch(node.value)
        text = node.value if is_bare else node.value and _scalar(node.value)
        yield f"{_tag(node)} {text}".rstrip()
    else:
        brackets = "[]" if isinstance(node.value, list) else "{}"
        if node.tag == TUPLE and all(type(item.value) in (int, float) for item in node.children.values()):
            brackets = "()"
        yield f"{_tag(node)} {brackets[0]}" if node.tag and brackets != "()" else brackets[0]
        for index, (name, child) in enumerate(node.children.items()):
            yield (", " if index else "") + (f"{_scalar(name)}: " if brackets == "{}" else "")
            yield from _pieces(child)
        yield brackets[1]


def _tag(node: Node) -> str:
    return node.tag.replace(YAML_TAG, "!!")


def _scalar(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return str(SafeRepresenter().represent_float(value).value)  # YAML 1.1 reads Python's 1e-08 as text.
    if isinstance(value, datetime.date):
        return value.isoformat()
    if not isinstance(value, str):
        return repr(value)
    if _BARE.fullmatch(value) and value.lower() not in _AMBIGUOUS and read_plain(value) == value:
        return value
    return '"' + "".join(map(_escaped, value)) + '"'


def _escaped(character: str) -> str:
    if character in _ESCAPES or character.isprintable():
        return _ESCAPES.get(character, character)
    return f"\\u{ord(character):04x}" if ord(character) < 0x10000 else f"\\U{ord(character):08x}"
