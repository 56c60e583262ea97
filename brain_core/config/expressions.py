"""A ``!ref`` that combines values: arithmetic on numbers, and otherwise text."""

from __future__ import annotations

import ast
import contextlib
import math
import operator
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from brain_core.config.limits import MAX_BITS

REFERENCE = re.compile(r"<([^<>]*)>")

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_NUMERIC = re.compile(r"[\d\s.eE+\-*/%()]+")
_SPACED_OPERATOR = re.compile(r" [+*/%]+ ")
_PYTHON = re.compile(r"not \d|(?:math\.)?(?:int|float|round|abs|min|max|sqrt|ceil|floor)\(|\d+ ?[=!>]=|\d+ > ")


def is_arithmetic(template: str) -> bool:
    """Whether the template gives a number if each of its references does."""
    return _parse(REFERENCE.sub("1", template)) is not None


def is_calculation(template: str) -> bool:
    """Whether the template cannot be meant as text, as ``<a> / <b>`` cannot and ``<year>/<month>`` can."""
    is_spaced = _SPACED_OPERATOR.search(template) and is_arithmetic(template)
    return bool(is_spaced or _PYTHON.match(REFERENCE.sub("1", template)))


def combine(template: str, values: Mapping[str, Any]) -> Any:
    """Put the values of the references into the template. Raises ``ValueError`` with the fix."""
    numbers = {name: _as_number(value) for name, value in values.items()} if is_calculation(template) else values
    is_numeric = numbers and all(isinstance(number, int | float) for number in numbers.values())
    if is_numeric and (tree := _parse(REFERENCE.sub(lambda found: _literal(numbers[found[1]]), template))):
        try:
            return _evaluate(tree)
        except (ArithmeticError, RecursionError) as error:
            raise ValueError(f"`{template[:80]}` has no value ({error.args[-1]}). Change it.") from None
    return REFERENCE.sub(lambda found: str(values[found[1]]), template)


def _as_number(value: Any) -> Any:
    with contextlib.suppress(AttributeError, ValueError):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return value


def _literal(number: float) -> str:
    text = str(+number).replace("inf", "1e999").replace("nan", "(1e999 * 0)")
    return f"({text})" if number < 0 else text


def _parse(text: str) -> ast.expr | None:
    if len(text) > 2000 or not _NUMERIC.fullmatch(text):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        return None
    for part in ast.walk(tree):
        number = isinstance(part, ast.Constant) and isinstance(part.value, int | float)
        if not (number or isinstance(part, ast.BinOp | ast.UnaryOp) or type(part) in _OPERATORS):
            return None
    return tree


def _evaluate(tree: Any) -> Any:
    if isinstance(tree, ast.Constant):
        return tree.value
    if isinstance(tree, ast.UnaryOp):
        return _OPERATORS[type(tree.op)](_evaluate(tree.operand))
    left = _evaluate(tree.left)
    right = _evaluate(tree.right)
    if isinstance(tree.op, ast.Pow) and abs(left) > 1 and right * math.log2(abs(left)) > MAX_BITS:
        raise OverflowError("the result is too large")
    result = _OPERATORS[type(tree.op)](left, right)
    if isinstance(result, complex):
        raise ArithmeticError("the result is not a real number")
    if isinstance(result, int) and result.bit_length() > MAX_BITS:
        raise OverflowError("the result is too large")
    return result
