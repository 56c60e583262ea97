"""The one walker for nested values: batches, state dicts and snapshots.

A caller says with ``enter`` which values are to be opened. The others are leaves.
"""

from __future__ import annotations

import copy
import dataclasses
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn

#: The keys, indices and fields that lead to a value.
Address = tuple[Any, ...]
Enter = Callable[[Any], bool]

SCALARS = frozenset({type(None), bool, int, float, str})
_SHORT = 4  # To look at each of so few items is quicker than to ask whether they are a row.


class Field(str):
    """In an address, the name of an attribute."""


def is_container(value: object) -> bool:
    """Whether the value is a sequence or a mapping, other than text."""
    return type(value) not in SCALARS and isinstance(value, (dict, list, tuple, deque, Mapping))


def is_record(value: object) -> bool:
    """Whether the value is a dataclass or a namespace."""
    return isinstance(value, types.SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type))


def is_row(value: Any) -> bool:
    """Whether it is a list, tuple or dict of numbers, text and tuples of those, so that a shallow copy is a deep one.

    No walk need visit the thousands in a run's state.
    """
    if (kind := type(value)) not in (dict, list, tuple):
        return False
    items = value.values() if kind is dict else value
    if SCALARS.issuperset(map(type, items)):
        return True
    return all(type(item) in SCALARS or (type(item) is tuple and is_row(item)) for item in items)


def children(value: Any) -> list[tuple[Any, Any]]:
    """A container's items, or else an object's attributes, each with its key."""
    if type(value) in (list, tuple):
        return list(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return list(value.items())
    if is_container(value):
        return list(zip(map(Field, getattr(value, "_fields", ())), value, strict=False)) or list(enumerate(value))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return [(Field(name), getattr(value, name)) for name in names]
    return [(Field(name), item) for name, item in getattr(value, "__dict__", {}).items()]


def leaves(tree: Any, enter: Enter = is_container, depth: int = 64) -> Iterator[tuple[Address, Any]]:
    """Yield each leaf with its address. Nothing is opened inside itself, or below ``depth``."""
    pending: list[tuple[Address, Any, tuple[int, ...]]] = [((), tree, ())]
    while pending:
        address, value, above = pending.pop()
        if not enter(value):
            yield address, value
        elif len(above) < depth and id(value) not in above:
            inside = (*above, id(value))
            pending += [((*address, key), child, inside) for key, child in reversed(children(value))]


def objects(tree: Any) -> list[tuple[Address, Any]]:
    """Like :func:`leaves`, but faster, since it passes over the numbers and text in the containers."""
    if isinstance(tree, Tensor) or not is_container(tree):
        return [((), tree)]
    found: list[tuple[Address, Any]] = []
    _add_objects(tree, (), {id(tree)}, found)
    return found


def _add_objects(container: Any, address: Address, above: set[int], found: list[tuple[Address, Any]]) -> None:
    if len(container) > _SHORT and is_row(container):
        return
    for key, child in container.items() if type(container) is dict else children(container):
        if type(child) in SCALARS:
            continue
        if type(child) is Tensor or not is_container(child):
            found.append(((*address, key), child))
        elif id(child) not in above:
            above.add(id(child))
            _add_objects(child, (*address, key), above, found)
            above.remove(id(child))


def tensors(tree: Any) -> Iterator[tuple[Address, Tensor]]:
    """Yield each tensor in the containers, with its address."""
    return ((address, leaf) for address, leaf in objects(tree) if isinstance(leaf, Tensor))


def modules_in(holder: Mapping[str, Any]) -> list[tuple[Address, nn.Module]]:
    """The modules among the holder's values, and in its lists and dicts, other than those of a data set's size."""
    found = leaves(holder, lambda value: value is holder or (is_container(value) and len(value) <= 1000), depth=2)
    return [(address, leaf) for address, leaf in found if isinstance(leaf, nn.Module)]


def mapped(tree: Any, convert: Callable[[Any], Any], enter: Enter = is_container) -> Any:
    """A copy of the tree, with ``convert`` applied to each leaf."""
    if not enter(tree):
        return convert(tree)
    items = {key: mapped(child, convert, enter) for key, child in children(tree)}
    return items if type(tree) is dict else rebuilt(tree, items)


def replaced(tree: Any, new: Mapping[Address, Any]) -> Any:
    """The tree with other values at some addresses. Only the containers on the way to them are copied."""
    if not new or () in new or not is_container(tree):
        return new.get((), tree)
    below: dict[Any, dict[Address, Any]] = {}
    for (key, *rest), value in new.items():
        below.setdefault(key, {})[tuple(rest)] = value
    before = dict(children(tree))
    after = {key: replaced(child, below[key]) if key in below else child for key, child in before.items()}
    return tree if all(after[key] is before[key] for key in before) else rebuilt(tree, after)


def spell(address: Address) -> str:
    """An address as text. For a module this is the usual key."""
    return "/".join(map(str, address))


def expression(root: str, address: Address) -> str:
    """The Python code that reaches an address from a value called ``root``."""
    return root + "".join(f".{key}" if type(key) is Field else f"[{key!r}]" for key in address)


def rebuilt(value: Any, items: dict[Any, Any]) -> Any:
    """A value like this one with other children. A mapping that cannot be written to becomes a dict."""
    if isinstance(value, list | tuple):
        return type(value)(*items.values()) if hasattr(value, "_fields") else type(value)(items.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items
    duplicate = copy.copy(value)  # This keeps its type and attributes, such as a state dict's version numbers.
    for key, item in items.items():
        if type(key) is Field:
            object.__setattr__(duplicate, key, item)  # A dataclass may be frozen.
        else:
            duplicate[key] = item
    return duplicate
