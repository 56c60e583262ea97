"""Put overrides into a parsed document, or say why one cannot be."""

from __future__ import annotations

import datetime
import re
from collections.abc import Mapping
from typing import Any

from brain_core.config.callables import kind_of_argument, name_arguments, parameters_of
from brain_core.config.doubts import referred_keys
from brain_core.config.errors import HparamsError, nearest, suggest
from brain_core.config.expressions import REFERENCE, is_arithmetic
from brain_core.config.nodes import CALLS, PLACEHOLDER, REFERENCES, SECRET, TUPLE, Node
from brain_core.config.references import Resolver, child_named
from brain_core.config.values import YES_AND_NO, from_python, is_null, is_tagged, read_text
from brain_core.config.writing import inline
from brain_core.logs import logger
from brain_core.options import BRAIN_KEYS, OPTION_FIELDS, from_speechbrain, scaler_advice
from brain_core.parts import OBJECT_KEYS
from brain_core.redaction import WITHHELD, quoted, secrets_in

NO_VALUE = object()  # of a flag that stands alone
_NOT_TEXT_IN_YAML = re.compile(r"""null|~|true|false|\[.*\]|\{.*\}|'.*'|".*\"""", re.IGNORECASE)


def apply_overrides(root: Node, overrides: Mapping[str, Any], *, flags: bool) -> None:
    """Change the document in place. ``flags`` says whether messages name the keys as flags.

    An override through a reference to an object changes that shared object. One through a !copy, or a reference to a
    plain mapping or list, leaves the original as it is.
    """
    for name in OPTION_FIELDS.keys() & root.children.keys():
        _retype_option(root.children[name], root)

    overrides = from_speechbrain(overrides, spared=root.children)
    referred = referred_keys(root)
    for key in _in_order(overrides):
        _Override(root, key, flags).apply(overrides[key])
    for key in sorted(overrides.keys() & referred - referred_keys(root) - BRAIN_KEYS):
        origin = root.children[key].origin if key in root.children else key
        logger.warning("%s may have no effect: another override has replaced all that referred to it.", origin)


def _in_order(overrides: Mapping[str, Any]) -> list[str]:
    """A new object goes in before any change to its arguments, and after the list or mapping that it is part of."""
    early: list[str] = []
    late: list[str] = []
    for key, value in overrides.items():
        is_early = is_tagged(value) and not any(key.startswith(f"{other}.") for other in late)
        (early if is_early else late).append(key)
    return sorted(early, key=lambda key: key.count(".")) + late


def _retype_option(node: Node, root: Node) -> None:
    """Read a run option in the file as its flag would be, so that `debug: yes` and `inf` work."""
    kind = OPTION_FIELDS[node.key].metadata["kind"]
    if node.spelling and "<" not in node.spelling and (kind is str or isinstance(node.value, str)):
        node.become(read_text(node.spelling, None if is_null(node.spelling) else kind, node, root))


def _as_override(value: Any, place: Node) -> Node:
    """A Python value as a node in which text is still to be read by the type of its key."""
    node = from_python(value, place)
    if isinstance(value, str):
        node.spelling = node.value
    elif isinstance(value, Mapping):
        for (name, child), item in zip(node.children.items(), value.values(), strict=True):
            node.value[name] = _as_override(item, child)
    return node


class _Override:
    """One override on its way down the document."""

    def __init__(self, root: Node, key: str, flags: bool) -> None:
        self._root = root
        self._key = key
        self._dashes = "--" if flags else ""
        self._origin = f"--{key}" if flags else f"override {key}"

    def apply(self, value: Any) -> None:
        if value is not NO_VALUE:
            value = _as_override(value, Node(None, self._origin, self._key))
        self._set(self._root, self._key, value)

    def _error(self, message: str) -> HparamsError:
        return HparamsError(f"{self._origin}: {message}")

    def _set(self, parent: Node, path: str, new: Any) -> None:
        parent = self._open(parent)
        name, rest = _first_step(parent, path)
        if not name.isdecimal():
            name_arguments(parent)
        old = child_named(parent, name) or self._add(parent, name)
        if rest is None:
            self._replace(old, new, self._kind(parent, name, old))
            return
        if old.key == "scaler_factory" and old.is_scalar and old.value is None:
            old.become(Node("", self._origin, old.key, "!name:torch.amp.GradScaler"))
        self._set(old, rest, new)

    def _open(self, node: Node) -> Node:
        """The node whose children an override of ``node``'s children changes."""
        while node.tag in REFERENCES:
            resolver = Resolver(self._root)
            end = resolver.follow(node)
            target = resolver.target(node)
            if target is None or end.tag in REFERENCES or resolver.made(end):
                break
            if node.tag == "!ref" and not end.is_container:
                node = target  # Both names mean one object, and must go on doing so.
                continue
            # The node takes over its target's children one by one, so that the target stays as it is.
            copy = node.scope if isinstance(node.value, Node) else node
            links = {
                name: Node(child, child.origin, node.child_key(name), node.tag, scope=copy)
                for name, child in end.children.items()
            }
            node.tag = end.tag
            node.value = end.with_children(links).value
        if node.tag.startswith(CALLS) and not node.value:
            node.value = {}
        if not isinstance(node.value, list | dict):
            raise self._error(f"{node.key} is {_shown(node)}, which has no keys. Set {node.key} as a whole.")
        return node

    def _add(self, parent: Node, name: str) -> Node:
        """Make room for a key that the file lacks, if it is one that has an effect."""
        known: list[Any] = list(parent.children)
        form = self._dashes + parent.child_key("{}")
        if isinstance(parent.value, list):
            raise self._error(f"{parent.key} is a list of length {len(known)}. Give an index from 0, or a whole list.")
        if parent is self._root:
            known += [*OPTION_FIELDS, *OBJECT_KEYS]
            if name not in known:
                advice = None if nearest(name, known, 0.85) else scaler_advice(name)
                raise self._error(advice or f"there is no such key or run option. {self._hint(name, known, form)}")
        else:  # A signature is checked later, but a mapping or **kwargs would swallow a typo.
            known += parameters_of(parent) if parent.tag.startswith(CALLS) else ()
            if name not in known and nearest(name, known, 0.85):
                raise self._error(f"{parent.key} has no {name}. {suggest(name, known, form)}")
            if not parent.tag:
                logger.warning("%s: %s has no key %s, so it is added.", self._origin, parent.key, name)
        parent.value[name] = added = Node(None, self._origin, parent.child_key(name))
        return added

    def _hint(self, name: str, known: list[str], form: str) -> str:
        nested = [node.key for node in self._root.walk() if node.key.endswith(f".{name}")]
        match = nearest(name, known, 0.85) or next(iter(nested), None) or nearest(name, known)
        return f"Did you mean {form.format(match)}?" if match else "Add it to the file, or see --help."

    def _kind(self, parent: Node, name: str, old: Node) -> type | None:
        if parent is self._root and name in OPTION_FIELDS:
            kind: type = OPTION_FIELDS[name].metadata["kind"]
            return kind
        if old.is_scalar and old.value is None:
            return kind_of_argument(parent, name) if parent.tag.startswith(CALLS) else OBJECT_KEYS.get(old.key)
        return self._kind_of_value(old)

    def _kind_of_value(self, node: Node) -> type | None:
        try:
            node = Resolver(self._root).follow(node)
            if node.tag in REFERENCES:
                template = node.value
                if not (is_arithmetic(template) or REFERENCE.fullmatch(template) or template.startswith("(")):
                    return str
                node = Resolver(self._root).resolve(node)
        except HparamsError:  # The override may be what mends this reference.
            return None
        if node.is_container:
            return tuple if node.tag == TUPLE else type(node.value)
        if node.tag == PLACEHOLDER and node.value == SECRET:
            return str
        if node.tag:
            return None if node.tag.startswith((PLACEHOLDER, "!apply")) else object
        if node.spelling and node.spelling.lower() in YES_AND_NO:
            return bool
        kind = str if isinstance(node.value, datetime.date) else type(node.value)
        return kind if kind in (bool, int, float, str) and node.spelling not in ("None", "inf") else None

    def _replace(self, old: Node, new: Any, kind: type | None) -> None:
        place = Node(None, self._origin, old.key)
        if new is NO_VALUE:
            if kind is not bool and old.key in BRAIN_KEYS:
                raise self._error(f"a value is missing. Write {self._origin} VALUE or {self._origin}=VALUE.")
            if kind is not bool:
                logger.warning("%s has no value after it, so %s is set to null.", self._origin, old.key)
            new = place.holding(True if kind is bool else None)
        merges = kind in (dict, object) or old.tag.startswith(CALLS)
        if (text := new.spelling) is not None and new.value is not None:
            unsets_option = old.key in OPTION_FIELDS and is_null(text)
            if kind is str and (unsets_option or (is_tagged(text) and (old.tag or old.value is None))):
                kind = None
            elif kind is str and (is_tagged(text) or _NOT_TEXT_IN_YAML.fullmatch(text)):
                logger.warning(
                    "%s holds text, so %s is kept as text and not read as YAML.", old.key, quoted(old.key, text)
                )
            new = read_text(text, kind, place, self._root)
            merges = merges and not is_tagged(text)
        if merges and not new.tag and isinstance(new.value, dict) and (new.value or kind is object):
            for name, child in new.value.items():
                self._set(old, str(name), child)
            return
        if kind in (list, tuple) and isinstance(new.value, list) and new.is_container:
            self._retype_items(old, new)
        if new.children and text is None and not self._dashes:
            for part in new.walk():
                part.spelling = None  # Inside a Python container that is put in whole, text is text.
        old.become(new)

    def _retype_items(self, old: Node, new: Node) -> None:
        """Read the items of a new list by the type of the old ones, if these are all text or all flags."""
        kinds = {self._kind_of_value(item) for item in Resolver(self._root).follow(old).children.values()}
        if kinds in ({str}, {bool}):
            for item in new.children.values():
                if item.spelling and item.value is not None:
                    item.become(read_text(item.spelling, next(iter(kinds)), item, self._root))


def _shown(node: Node) -> str:
    return WITHHELD if secrets_in(node.key, node.value) else inline(node, 40)


def _first_step(parent: Node, path: str) -> tuple[str, str | None]:
    """Split off the first key of a dotted path. A key may have dots of its own."""
    parts = path.split(".")
    length = next((n for n in range(len(parts), 1, -1) if child_named(parent, ".".join(parts[:n]))), 1)
    return ".".join(parts[:length]), ".".join(parts[length:]) if parts[length:] else None
