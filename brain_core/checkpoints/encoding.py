"""State as files that ``torch.load(weights_only=True)`` opens.

A common value that it would refuse is stored as ``{TAG: kind, "value": plain data}``. Any other is an error
when saving, rather than on the day that the checkpoint is needed.
"""

from __future__ import annotations

import enum
import functools
import inspect
import io
import pickle
import zipfile
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.stage import Stage
from brain_core.torch_private import VERSIONS
from brain_core.trees import Address, is_row, spell

TAG = "__brain_core__"
_PLAIN = {type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter, torch.Size, torch.dtype}
_FACTORIES = {factory.__name__: factory for factory in (int, float, bool, str, list, dict, set, tuple)}
_MAPPINGS = {mapping.__name__: mapping for mapping in (dict, OrderedDict, Counter)}


def encode(value: Any, address: Address) -> Any:
    """Return the value in a form that loads safely. Tensors are shared, not copied."""
    kind = type(value)
    if kind in _PLAIN and not getattr(value, "__dict__", None):  # A tensor's attributes are pickled with it.
        return value
    if kind in (list, tuple):
        return kind(value if is_row(value) else (encode(item, (*address, index)) for index, item in enumerate(value)))
    if kind in (dict, OrderedDict) and TAG not in value and all(type(key) in _PLAIN for key in value):
        items = value if is_row(value) else ((key, encode(item, (*address, key))) for key, item in value.items())
        return _with_metadata(kind(items), value)
    if kind is Counter and all(type(each) in (int, str) for pair in value.items() for each in pair):
        return Counter(value)  # A MultiStepLR's milestones. A reader that took a tag for them would never decay.
    if (converted := _convert(value, address)) is not None:
        return {TAG: converted[0], "value": converted[1]}
    if not _loads_safely(value):
        raise CheckpointError(
            f"Cannot save {spell(address)!r}: a {kind.__module__}.{kind.__qualname__} cannot be loaded "
            "without running pickled code. Have state_dict return tensors, arrays and plain values, or "
            "add the recoverable with custom_save_hook and custom_load_hook."
        )
    return value


def _convert(value: Any, address: Address) -> tuple[str, Any] | None:
    kind = type(value)
    if kind in (dict, OrderedDict, Counter, defaultdict):
        items = [(encode(key, address), encode(item, (*address, key))) for key, item in value.items()]
        if kind is not defaultdict:
            return kind.__name__, items
        factory = value.default_factory
        return "defaultdict", (factory.__name__ if factory in _FACTORIES.values() else None, items)
    if kind in (set, frozenset):
        return kind.__name__, encode(list(value), address)
    if kind is deque:
        return "deque", (encode(list(value), address), value.maxlen)
    if kind is range:
        return "range", (value.start, value.stop, value.step)
    if kind is bytes:
        return "bytes", value.hex()
    if isinstance(value, enum.Enum):
        return "enum", (kind.__name__, value.name)
    if isinstance(value, Path):
        return "path", str(value)
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OV":
        raw = torch.from_numpy(np.array(value, order="C").reshape(-1).view(np.uint8))
        return "ndarray" if kind is np.ndarray else "scalar", (raw, np.array(value).dtype.str, value.shape)
    if inspect.isroutine(value) or kind is functools.partial:
        return "function", None
    return None


def decode(value: Any, current: Any = None) -> Any:
    """Undo ``encode``. Functions are code, not state, so they come from the object's ``current`` state."""
    kind = type(value)
    if kind in (list, tuple):
        return (
            kind(value)
            if is_row(value)
            else kind(decode(item, _child(current, index)) for index, item in enumerate(value))
        )
    if kind not in (dict, OrderedDict):
        return value
    if TAG not in value:
        items = ((key, decode(item, _child(current, key))) for key, item in value.items())
        return _with_metadata(kind(items), value)

    def entries(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
        return {decode(key): decode(item, _child(current, decode(key))) for key, item in pairs}

    match value[TAG], value["value"]:
        case "dict" | "OrderedDict" | "Counter" as name, pairs:
            return _MAPPINGS[name](entries(pairs))
        case "defaultdict", (factory, pairs):
            default: Callable[[], Any] | None = getattr(current, "default_factory", None)
            return defaultdict(_FACTORIES.get(factory, default), entries(pairs))
        case "set" | "frozenset" as name, members:
            return (set if name == "set" else frozenset)(decode(members))
        case "deque", (members, maxlen):
            return deque(decode(members, current), maxlen)
        case "range", bounds:
            return range(*bounds)
        case "bytes", digits:
            return bytes.fromhex(digits)
        case "enum", (kind_name, name) if kind_name in (type(current).__name__, "Stage"):
            return (type(current) if isinstance(current, enum.Enum) else Stage)[name]
        case "path", text:
            return Path(text)
        case "ndarray" | "scalar" as name, (raw, dtype, shape):
            array = np.frombuffer(raw.numpy(), dtype).reshape(shape).copy()
            return array if name == "ndarray" else array[()]
        case "function", _ if callable(current):
            return current
    raise CheckpointError(f"its state holds a {value[TAG]} in a place where the object has none")


def write_state(state: Any, path: Path) -> None:
    """Write an encoded state."""
    # Through a Python file, a failed write is an OSError that says why.
    with path.open("wb") as file:
        torch.save(state, file)


def read_state(path: Path) -> Any:
    """Read an encoded state. Its tensors are mapped from the file: copy whichever are to be kept."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        with path.open("rb") as file:
            begun_by_torch = b"PK".startswith(file.read(2))
        if begun_by_torch and not isinstance(error, pickle.UnpicklingError) and not zipfile.is_zipfile(path):
            raise DamagedCheckpoint(f"Checkpoint {path.parent} is damaged: {path.name} is cut short.") from error
        raise CheckpointError(
            f"{path} is not a state dict that loads without running pickled code. If a hook wrote it, "
            "add the recoverable with a matching custom_load_hook"
        ) from error


def _loads_safely(value: object) -> bool:
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer)
        buffer.seek(0)
        torch.load(buffer, map_location="cpu", weights_only=True)
    except Exception:
        return False
    return True


def _child(container: Any, key: Any) -> Any:
    if isinstance(container, dict):
        return container.get(key)
    is_there = isinstance(container, list | tuple | deque) and isinstance(key, int) and 0 <= key < len(container)
    return container[key] if is_there else None


def _with_metadata(new: Any, old: Any) -> Any:
    """Modules keep their version numbers in an attribute of the state dict."""
    if hasattr(old, VERSIONS):
        setattr(new, VERSIONS, getattr(old, VERSIONS))
    return new
