"""Warnings for what a hparams file may say, but seldom means."""

from __future__ import annotations

from brain_core.config.expressions import REFERENCE, is_calculation
from brain_core.config.nodes import REFERENCES, Node
from brain_core.logs import logger
from brain_core.near_misses import near_miss, settled_keys
from brain_core.options import BRAIN_KEYS, OPTION_FIELDS


def warn_of_slips(root: Node) -> None:
    """Look over the document as written, with its overrides in place."""
    settled_keys.clear()
    settled_keys.update(referred_keys(root))
    _warn_of_misspelt_keys(root)
    for node in root.walk():
        if node.is_scalar and isinstance(node.value, str):
            _warn_of_text(node, root)


def doubt_text(node: Node, values: dict[str, object]) -> str | None:
    """What is probably wrong with a ``!ref`` that has made text of these values of its keys."""
    if nulls := sorted(name for name, value in values.items() if value is None):
        return f"If it is used, give <{nulls[0]}> a value: it is null."
    if values:
        return "!ref computes only + - * / // % and ** on numbers." if is_calculation(node.value) else None
    is_key = node.value != node.key and node.scope and node.value in node.scope.children
    return "A reference is written `!ref <key>`." if is_key or "<" in node.value else None


def referred_keys(root: Node) -> set[str]:
    """The names that the document's references begin with."""
    templates = (node.value for node in root.walk() if node.tag in REFERENCES and isinstance(node.value, str))
    return {path.replace("[", ".").partition(".")[0] for text in templates for path in REFERENCE.findall(text)}


def _warn_of_misspelt_keys(root: Node) -> None:
    """Any key is allowed, so `precison: fp16` or `guard:` would otherwise pass unseen."""
    unset = BRAIN_KEYS - root.children.keys()
    for name, node in root.children.items():
        meant = None if name in BRAIN_KEYS else near_miss(str(name), unset)
        if meant is None:
            continue
        settled_keys.add(name)
        if meant in OPTION_FIELDS:
            logger.warning("%s: this is not a run option. Did you mean %s?", node.where, meant)
        # Words such as `logger` and `monitor` have other uses.
        elif meant.endswith("_factory") or any(":brain_core." in part.tag for part in node.walk()):
            logger.warning("%s: the Brain does not read this key. Did you mean %s?", node.where, meant)


def _warn_of_text(node: Node, root: Node) -> None:
    """Quotes in the file show that text is meant. A flag has none to show."""
    if node.spelling == "None":
        logger.warning('%s: None is text in YAML, and so true. Write null, or "None" for the word.', node.where)
    elif node.spelling or node.key == "output_folder":
        keys = (node.scope or root).children
        if name := next((name for name in REFERENCE.findall(node.value) if name in keys), None):
            logger.warning("%s: <%s> stays as it is. For that key's value, put !ref in front.", node.where, name)
