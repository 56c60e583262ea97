"""The tensors in a nested state, each addressed by the keys and indices that lead to it."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

Address = tuple[Any, ...]


def tensors(state: Any, address: Address = ()) -> Iterator[tuple[Address, torch.Tensor]]:
    """Yield every tensor in the state, with its address."""
    if isinstance(state, torch.Tensor):
        yield address, state
    for key, child in _children(state):
        yield from tensors(child, (*address, key))


def replaced(state: Any, new: Mapping[Address, torch.Tensor], address: Address = ()) -> Any:
    """The state with other tensors at some addresses. Only the containers on the way to them are copied."""
    if not new or address in new:
        return new.get(address, state)
    changes = {
        key: result for key, child in _children(state) if (result := replaced(child, new, (*address, key))) is not child
    }
    if not changes:
        return state
    duplicate = list(state) if isinstance(state, tuple) else copy.copy(state)
    for key, child in changes.items():
        duplicate[key] = child
    return tuple(duplicate) if isinstance(state, tuple) else duplicate


def spell(address: Address) -> str:
    """An address as text. For a module this is the usual key."""
    return "/".join(map(str, address))


def _children(state: Any) -> list[tuple[Any, Any]]:
    if isinstance(state, dict):
        return list(state.items())
    return list(enumerate(state)) if isinstance(state, list | tuple | deque) else []
