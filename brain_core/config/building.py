"""Have HyperPyYAML build the objects of a resolved document."""

from __future__ import annotations

import functools
import re
import sys
import traceback
from typing import Any

import hyperpyyaml
import ruamel.yaml
import torch
import yaml
from ruamel.yaml.loader import Loader

from brain_core.config.callables import check_call, locate, parameters_of
from brain_core.config.errors import HparamsError, suggest
from brain_core.config.nodes import YAML_TAG, Node
from brain_core.config.values import from_python, is_writable

_READY = "!ready"  # the tag of a scalar that has been read already
_NUMBER_LIKE = re.compile(r"[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_LIBRARIES = {"brain_core", "hyperpyyaml", "ruamel", "torch", "numpy", *sys.stdlib_module_names}


class Builder(Loader):
    """A loader of our own for HyperPyYAML's tags, so that ruamel.yaml's shared one stays as it is.

    It builds each node once, however often it is asked for.
    """

    def __init__(self, stream: Any = "") -> None:
        super().__init__(stream)
        self._converted: dict[Node, Any] = {}
        self._sources: dict[Any, Node] = {}

    @classmethod
    def add_implicit_resolver(cls, tag: Any, regexp: Any, first: Any) -> None:
        """Do nothing: ruamel.yaml would add it to every loader, and tuples have been read already."""

    def build(self, node: Node) -> Any:
        _install_tags()
        return self.construct_object(self._convert(node))

    def construct_object(self, node: Any, deep: bool = True) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except HparamsError:
            raise
        except Exception as error:
            source = self._sources.get(node)
            if source is not None and source.tag:
                _blame(source, error)
            raise

    def _convert(self, node: Node) -> Any:
        if node not in self._converted:
            converted: Any
            if isinstance(node.value, dict):
                pairs = [(_scalar(_READY, name), self._convert(child)) for name, child in node.value.items()]
                converted = ruamel.yaml.MappingNode(node.tag or YAML_TAG + "map", pairs)
            elif isinstance(node.value, list):
                items = [self._convert(child) for child in node.value]
                converted = ruamel.yaml.SequenceNode(node.tag or YAML_TAG + "seq", items)
            else:
                converted = _scalar(node.tag or _READY, node.value)
            self._converted[node] = converted
            self._sources[converted] = node
        return self._converted[node]


def apply_now(node: Node) -> Node:
    """The result of an ``!applyref:`` node, whose arguments are resolved."""
    for part in node.walk():
        check_call(part)
    arguments = Builder().build(node.holding(node.value or []))
    args, kwargs = ([], arguments) if isinstance(arguments, dict) else (arguments, {})
    if kwargs.keys() == {"_args", "_kwargs"}:
        args = kwargs["_args"]
        kwargs = kwargs["_kwargs"]
    try:
        result = from_python(locate(node)(*args, **kwargs), node)
    except Exception as error:
        _blame(node, error)
        raise
    if not is_writable(result):
        raise node.error("!applyref: must give plain data, which can be saved. Use !apply: for an object.")
    return result


def _scalar(tag: str, value: Any) -> Any:
    return ruamel.yaml.ScalarNode(tag, value, None, None)


@functools.cache
def _install_tags() -> None:
    """HyperPyYAML installs its tags on the loader that it is given, and changes two defaults as it does."""
    bases = (yaml.constructor.BaseConstructor, ruamel.yaml.constructor.BaseConstructor)
    defaults = {base.construct_object: base.construct_object.__defaults__ for base in bases}
    try:
        hyperpyyaml.load_hyperpyyaml("{}", loader=Builder)
    finally:
        for method, values in defaults.items():
            method.__defaults__ = values
    Builder.add_constructor(_READY, lambda loader, node: node.value)


def _blame(node: Node, error: Exception) -> None:
    """Raise a short error if a library refused the file's values. The user's own code keeps its traceback."""
    if isinstance(error, TypeError) and error.args and str(error.args[0]).startswith("Invalid argument to "):
        error.args = error.args[1:]  # HyperPyYAML says so of every TypeError, whatever its cause.
    name = node.tag.partition(":")[2]
    keyword = re.search(r"unexpected keyword argument '(\w+)'", str(error))
    if isinstance(error, TypeError) and keyword and keyword[1] in node.children:
        known = parameters_of(node).keys() - {keyword[1]}
        if keyword[1] not in parameters_of(node):
            fix = suggest(keyword[1], sorted(known))
            raise node.children[keyword[1]].error(f"{name} takes no argument {keyword[1]}. {fix}") from error
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    in_libraries = all(module.partition(".")[0] in _LIBRARIES for module in modules)
    if in_libraries and not isinstance(error, MemoryError | torch.OutOfMemoryError):
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise node.error(f"{name} failed ({type(error).__name__}: {reason}). {_advice(node)}") from error
    if sys.version_info >= (3, 11) and not hasattr(error, "__notes__"):
        error.add_note(f"While building {node.where}.")


def _advice(node: Node) -> str:
    """Point at the arguments that are most likely wrong."""
    for child in node.children.values():
        if child.is_scalar and isinstance(child.value, str) and _NUMBER_LIKE.fullmatch(child.value):
            return f"{child.key} is the text {child.value!r}: write a number with no quotes and no comma."
    flags = dict.fromkeys(child.origin for child in node.children.values() if child.origin.startswith("--"))
    return f"Check {', '.join(flags)} and its other arguments." if flags else "Check its arguments."
