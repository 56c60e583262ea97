"""The value of an override, read by the type of what it replaces."""

from __future__ import annotations

import datetime
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from brain_core.config.errors import HparamsError
from brain_core.config.limits import MAX_DEPTH
from brain_core.config.nodes import TUPLE, Node
from brain_core.config.parsing import TAGS, parse_value
from brain_core.config.writing import inline
from brain_core.logs import logger
from brain_core.options import BRAIN_KEYS
from brain_core.redaction import quoted, secrets_in

YES_AND_NO = {"yes": True, "on": True, "no": False, "off": False}
_TRUTHS = {"true": True, "false": False}
_NULLS = ("null", "none", "~")
_NUMBER = re.compile(r"[-+]?(?:(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[-+]?\d+)?|\.?inf|infinity)", re.I | re.ASCII)
_PATH = re.compile(r"(?=.*[a-z])\S*(?:/\S*|\.[a-z]{2,})")
# Inside brackets YAML would read the comma or bracket as part of the tag's name.
_TAG_BEFORE_BRACKET = re.compile(r"""("(?:\\.|[^"\\])*"|'[^']*')|(![a-z]+:[\w.]+)(?=[,\]}])""")
_WANTED = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    list: "a list, as in '[1, 2]'",
    tuple: "a tuple, as in '(1, 2)'",
    dict: "a mapping, as in '{key: value}'",
    object: "an object, as in '!new:torch.nn.ReLU' or '!name:torch.optim.SGD {lr: 0.1}'",
}


def is_tagged(text: object) -> bool:
    return isinstance(text, str) and text.startswith((*TAGS, "!!"))


def is_null(text: str) -> bool:
    return text.strip().lower() in _NULLS


def read_text(text: str, kind: type | None, place: Node, scope: Node) -> Node:
    """Read typed text as a value of ``kind``: ``object`` for a tagged node, ``None`` if it is unknown."""
    word = text.strip().lower()
    if kind is str:
        return place.holding(text)
    if is_null(text):
        return place.holding(None)
    if is_tagged(text):
        return _parse_yaml(text, place, scope)
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return place.holding(text[1:-1])
    truths = _TRUTHS | YES_AND_NO | {"1": True, "0": False} if kind is bool else _TRUTHS
    if kind in (bool, None) and word in truths:
        return place.holding(truths[word])
    if _NUMBER.fullmatch(word) and (kind in (int, float) or (kind is None and not re.match(r"0\d|.*_", word))):
        return place.holding(_number(word, kind))
    if word[:1] + word[-1:] in ("[]", "()", "{}") and kind in (list, tuple, dict, object, None):
        node = _parse_yaml(text, place, scope)
        if isinstance(node.value, dict) == (kind in (dict, object)) or kind is None:
            node.tag = TUPLE if kind is tuple else node.tag
            return node
    if kind is None:
        return Node(text, place.origin, place.key, spelling=text)
    mistake = f"{quoted(place.key, text)} is not {_WANTED[kind]}, which this key takes."
    if place.key in BRAIN_KEYS:
        raise place.error(mistake)
    node = read_text(text or "null", None, place, scope)
    if isinstance(node.value, str) and not _PATH.fullmatch(text):  # A slip of the finger, as `flase` or `0,1`.
        raise place.error(mistake + " To change it to text, add inner quotes: '\"text\"'." * (kind is not object))
    shown = "that" if secrets_in(place.key, text) else inline(node, 40)
    logger.warning("%s: %s It is set to %s all the same.", place.where, mistake, shown)
    return node


def _parse_yaml(text: str, place: Node, scope: Node) -> Node:
    return parse_value(_TAG_BEFORE_BRACKET.sub(lambda found: found[1] or f"{found[2]} ", text), place, scope)


def _number(word: str, kind: type | None) -> float:
    if kind is not float and len(word) < 1000 and word.lstrip("+-").replace("_", "").isdecimal():
        return int(word)
    number = float(word.replace(".inf", "inf"))
    return int(number) if kind is int and number.is_integer() else number


def from_python(value: Any, place: Node, depth: int = 0) -> Node:
    """A Python value as nodes. Paths become text and NumPy values plain; other objects stay as they are."""
    if depth > MAX_DEPTH:
        raise HparamsError(f"{place.origin}: nesting is over the limit of {MAX_DEPTH}. Flatten it.")
    value = _plain(value)

    def child(name: object, item: object) -> Node:
        return from_python(item, Node(None, place.origin, place.child_key(name)), depth + 1)

    if isinstance(value, Mapping):
        return place.holding({_plain(name): child(name, item) for name, item in value.items()})
    if isinstance(value, list) or type(value) is tuple:
        items = [child(index, item) for index, item in enumerate(value)]
        return place.holding(items, TUPLE if isinstance(value, tuple) else "")
    return place.holding(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def is_writable(node: Node) -> bool:
    """Whether YAML can hold every value in the node."""
    plain = (str, int, float, type(None), datetime.date)
    return all(isinstance(part.value, plain) for part in node.walk() if part.is_scalar)
