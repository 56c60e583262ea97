"""Moving a batch of any shape to a device."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from brain_core.host import NON_BLOCKING, sent
from brain_core.trees import is_container, is_record, mapped


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in the batch, and anything else with a ``to`` method. Containers keep their types."""
    if type(batch) in (list, tuple, dict):
        for field in batch.values() if type(batch) is dict else batch:
            if type(field) is not Tensor or field.device != device:
                break
        else:  # The usual case on the CPU, without the cost of a walk.
            return type(batch)(batch)
    return mapped(batch, functools.partial(_moved, device=device), _is_moved_by_parts)


def _moved(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor):
        return leaf if leaf.device == device else sent(leaf, device)
    moved = _call_to(leaf, device) if _moves_itself(leaf) else None
    return leaf if moved is None else moved


def _call_to(leaf: Any, device: torch.device) -> Any:
    if device.type in NON_BLOCKING:
        with contextlib.suppress(TypeError):  # Its method may take only a device.
            return leaf.to(device, non_blocking=True)
    return leaf.to(device)


def _moves_itself(value: object) -> bool:
    return callable(getattr(type(value), "to", None))


def _is_moved_by_parts(value: object) -> bool:
    return not _moves_itself(value) and (is_container(value) or is_record(value))
