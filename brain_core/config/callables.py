"""Check the names and arguments of ``!new:``, ``!name:``, ``!apply:`` and ``!module:`` before any call."""

from __future__ import annotations

import inspect
import pydoc
import re
from typing import Any

from brain_core.config.errors import nearest, suggest
from brain_core.config.nodes import CALLS, Node

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_ANNOTATED = {"bool": bool, "int": int, "float": float}
_OPTIONAL = re.compile(r"^Optional\[|\]$| \| None$")


def check_call(node: Node) -> None:
    """Refuse a node that HyperPyYAML would fail on, or would drop a part of."""
    if not node.tag.startswith((*CALLS, "!module:")):
        return
    form, _, name = node.tag.partition(":")
    if node.value and not node.children:
        raise node.error(
            f"arguments go in a list or a mapping. Write `{node.tag} [{node.value}]`, or `key: value` lines."
        )
    target = locate(node)
    if form == "!module" and (node.value or not inspect.ismodule(target)):
        raise node.error("!module: takes the name of a module and no arguments. Use !name: for anything else.")
    if form == "!new" and not inspect.isclass(target):
        raise node.error(f"{name} is not a class. Use !apply: to call a function, or !name: to pass it on.")
    if form.startswith("!apply") and not inspect.isroutine(target):
        raise node.error(f"{name} is not a function. Use !new: to build a class, or !name: to pass it on.")
    if form == "!name" and node.value and not (inspect.isclass(target) or inspect.isroutine(target)):
        raise node.error(f"{name} is not a class or a function, so it takes no arguments. Remove them.")
    signature = _signature(target)
    if signature is None or (form == "!applyref" and "_args" in node.children):
        return
    args = node.value if isinstance(node.value, list) else []
    kwargs = node.value if isinstance(node.value, dict) else {}
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        known = parameters_of(node)
        for keyword, argument in kwargs.items():
            if keyword not in signature.parameters:
                raise argument.error(f"{name} takes no argument {keyword}. {suggest(keyword, known)}")
    try:
        (signature.bind_partial if form == "!name" else signature.bind)(*args, **kwargs)
    except TypeError as error:
        raise node.error(f"{name}: {error}. It takes ({', '.join(signature.parameters)}).") from None


def parameters_of(node: Node) -> dict[str, inspect.Parameter]:
    """The arguments that the node's class or function takes by name, as far as they can be told."""
    signature = _signature(locate(node))
    parameters = signature.parameters if signature else {}
    return {name: parameter for name, parameter in parameters.items() if parameter.kind in _BY_NAME}


def kind_of_argument(node: Node, name: str) -> type | None:
    """The type that an argument takes, if its annotation or its default tells."""
    parameter = parameters_of(node).get(name)
    if parameter is None:
        return None
    annotation = parameter.annotation
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    # A whole number as the default says little: `padding=0` also takes "same", and `stride=1` a tuple.
    default = type(parameter.default) if type(parameter.default) in (bool, str, float, tuple) else None
    return _ANNOTATED.get(_OPTIONAL.sub("", written), default)


def name_arguments(node: Node) -> None:
    """Turn a call's list of arguments into a mapping if they all have names, since tags take only one."""
    if node.tag.startswith(("!new:", "!apply:")) and isinstance(node.value, list):
        signature = _signature(locate(node))
        parameters = list(signature.parameters.values())[: len(node.value)] if signature else []
        names = [parameter.name for parameter in parameters if parameter.kind in _BY_NAME]
        if len(names) == len(node.value):
            node.value = dict(zip(names, node.value, strict=True))


def locate(node: Node) -> Any:
    """Import what the tag names, as HyperPyYAML will. An error in that module is raised as it is."""
    name = node.tag.partition(":")[2]
    try:
        target = pydoc.locate(name)
    except pydoc.ErrorDuringImport as error:
        failure = error.value
    else:
        if target is None:
            raise node.error(_explain_missing(name))
        return target
    assert isinstance(failure, BaseException)
    raise failure


def _explain_missing(name: str) -> str:
    if name.endswith(","):
        return f"the tag {name} runs into the comma after it. Put a space between them."
    owner, _, missing = name.rpartition(".")
    while owner and (found := pydoc.locate(owner)) is None:
        owner, _, missing = owner.rpartition(".")
    if not owner:
        return (
            f"{missing} cannot be imported. Install it or put it beside the script, and give the full name, "
            "as in torch.nn.Linear or __main__.Net."
        )
    if match := nearest(missing, [*dir(found), *getattr(found, "__all__", ())]):
        return f"{owner} has no {missing}. Did you mean {owner}.{match}?"
    fix = "Define it above the line that loads the hparams." if owner == "__main__" else "Check the name."
    return f"{owner} has no {missing}. {fix}"


def _signature(target: Any) -> inspect.Signature | None:
    try:
        # A decorator may take arguments that the function inside it does not.
        return inspect.signature(target, follow_wrapped=False)
    except (TypeError, ValueError):
        return None
