"""One changed attribute as an entry of a checkpoint, and back. docs/checkpoint_format.md describes the entries."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.checkpoints.devices import devices_in, placed
from brain_core.checkpoints.encoding import decode, encode
from brain_core.checkpoints.errors import CheckpointError
from brain_core.redaction import is_secret
from brain_core.rng import GENERATORS, generator_state, set_generator_state
from brain_core.state.backup import is_mutable, size_of
from brain_core.trees import SCALARS, is_container, is_row, leaves, mapped, objects

Entry = dict[str, Any]

#: A dict or a list with no more items than this is saved item by item, since it may hold settings beside its state.
MOST_ITEMS = 100
ABSENT = object()
# Each array in a container adds to the time of every save, however small it is.
_MOST_ARRAYS = 5000
_TWO_MONTHS = 60 * 24 * 3600


@dataclasses.dataclass(frozen=True, slots=True)
class Code:
    """Stands for what only the program can make: a function, or a module's hooks and children."""

    description: str
    id: int = dataclasses.field(default=0, compare=False)


def entry_for(name: str, value: Any, first_items: list[Any] | None, *, has_room: bool) -> Entry:
    """The entry for the value of an attribute or a key with that name.

    Args:
        first_items: If the value is the list that the command built, the items that it began with.
    """
    if is_saved_by_key(value):
        return {"is_dict": True}
    if isinstance(value, GENERATORS):
        return {"generator": encode(generator_state(value), ())}
    if is_unwieldy(value):
        return {"object": _description(value), "is_lost": True}
    if not (is_mutable(value) or is_plain(value)):
        return {"object": _description(value)}
    items = _changed_items(first_items, value)
    data = value if items is None else items
    if holds_secret(name, data):
        return {"object": _description(value), "is_lost": True, "is_secret": True}
    with contextlib.suppress(CheckpointError):
        if has_room and is_plain(data):
            form = "value" if items is None else "items"
            return {form: _copied(encode(data, ())), "on_device": list(devices_in(None, data))}
    return {"object": _description(value), "is_lost": True}


def is_lacking(entry: Mapping[str, Any], live: Any) -> bool:
    """Whether the entry needs an object that the program has not built, or has lost its value."""
    if "object" in entry:
        return bool(entry.get("is_lost") or _description(live) != entry["object"])
    if "items" in entry:
        return type(live) is not list or len(live) <= max(decode(entry["items"]), default=-1)
    return "generator" in entry and not isinstance(live, GENERATORS)


def restored(entry: Mapping[str, Any], live: Any, device: torch.device) -> Any:
    """What the attribute must be. That is the ``live`` value itself if the state could be written into it.

    Raises:
        CheckpointError: The entry holds a function or an enum that the program has not put there.
    """
    if "generator" in entry:
        set_generator_state(live, decode(_copied(entry["generator"])))
    elif entry.get("is_dict"):
        return live if type(live) is dict else {}
    elif "object" not in entry:
        like = dict(enumerate(live)) if "items" in entry else live
        data = decode(_copied(entry["items" if "items" in entry else "value"]), like)
        data = placed(data, dict.fromkeys(entry.get("on_device", ()), str(device)) | devices_in(None, like))
        if "value" in entry:
            return live if entry.get("in_place") and _fill(live, data) else data
        for index, item in data.items():
            live[index] = _item_for(live[index], item)
    return live


def has_arrays(entry: Mapping[str, Any]) -> bool:
    """Whether the entry holds any tensor or array."""
    return bytes_in(entry.get("value", entry.get("items"))) > 0


def is_saved_by_key(value: Any) -> bool:
    """Whether the value is a small dict whose items each get an entry."""
    is_small = type(value) is dict and len(value) <= MOST_ITEMS
    return is_small and all(isinstance(key, str | enum.Enum) for key in value)


def is_plain(value: Any) -> bool:
    """Whether the value is data alone, with no object inside that a load would have to build."""
    if type(value) in SCALARS:
        return True
    kinds = (Tensor, np.ndarray, np.generic, set, frozenset, bytes, range, enum.Enum, torch.dtype, Path, *SCALARS)
    inside = [each for _, each in objects(value)]
    is_trained = any(isinstance(each, nn.Parameter) and each.requires_grad for each in inside)
    return not is_trained and all(isinstance(each, kinds) for each in inside)


def is_same(one: Any, other: Any) -> bool:
    """Whether both are one object, or equal scalars. NaN equals NaN here."""
    is_scalar = type(one) is type(other) and (type(one) in SCALARS or (type(one) is tuple and is_row(one)))
    return one is other or (is_scalar and repr(one) == repr(other))


def is_time_of_day(value: Any) -> bool:
    """Whether the value comes from ``time.time()``, as a start or a deadline does. Another process needs its own."""
    return type(value) is float and abs(value - time.time()) < _TWO_MONTHS and not value.is_integer()


def holds_secret(name: str, value: Any) -> bool:
    """Whether a text in the value is a secret. A long container is data, and is not read."""
    inside = leaves(value, lambda each: is_container(each) and len(each) <= MOST_ITEMS, depth=3)
    texts = ((address, leaf) for address, leaf in inside if isinstance(leaf, str))
    return any(is_secret(next((key for key in path[::-1] if type(key) is str), name), text) for path, text in texts)


def is_unwieldy(value: Any) -> bool:
    """Whether the value is a container of too many arrays to store unasked, to judge by its first item."""
    if not (is_mutable(value) and is_container(value)) or len(value) <= MOST_ITEMS:
        return False
    first = next(iter(value.values() if isinstance(value, dict) else value))
    return len(value) * sum(size_of(each) > 0 for _, each in objects(first)) > _MOST_ARRAYS


def bytes_in(value: Any) -> int:
    """The size of the tensors and arrays in the value, if it can be stored."""
    return 0 if type(value) in SCALARS or is_unwieldy(value) else sum(size_of(each) for _, each in objects(value))


def _description(value: Any) -> str:
    return value.description if type(value) is Code else type(value).__name__


def _changed_items(first_items: list[Any] | None, value: Any) -> dict[int, Any] | None:
    """By index, the items that may have changed, if the value is a short list that has kept its length."""
    if first_items is None or len(first_items) != len(value) or len(value) > MOST_ITEMS:
        return None
    pairs = enumerate(zip(first_items, value, strict=True))
    return {index: new for index, (old, new) in pairs if not is_same(old, new) or (is_mutable(new) and is_plain(new))}


def _copied(encoded: Any) -> Any:
    def on_host(leaf: Any) -> Any:
        return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf

    return mapped(encoded, on_host, lambda each: is_container(each) and not is_row(each))


def _fill(live: Any, value: Any) -> bool:
    """Write into the live value if that can be done, so that every other reference to it sees the saved state too."""
    if type(live) is not type(value) and not (isinstance(live, nn.Parameter) and type(value) is Tensor):
        return False
    if isinstance(live, Tensor | np.ndarray):
        if is_alike := live.shape == value.shape and live.dtype == value.dtype:
            (live.data if isinstance(live, Tensor) else live)[...] = value
        return bool(is_alike)
    if can_be_filled := hasattr(live, "clear"):
        live.clear()
        (live.extend if hasattr(live, "extend") else live.update)(value)
    return can_be_filled


def _item_for(live: Any, value: Any) -> Any:
    """A frozen parameter stays the object that it is. Any other item of a list is replaced."""
    return live if isinstance(live, nn.Parameter) and _fill(live, value) else value
