"""Enough of a data set to tell it from another of the same size, as one fold from the next.

No example is loaded, since that may draw random numbers, or open a file that workers must open themselves. The
fingerprint comes from what the data set holds: its arrays, lists of files or indices, and settings.
"""

from __future__ import annotations

import collections
import itertools
import math
import numbers
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.data.batches import is_record
from brain_core.data.feed import length_of
from brain_core.data.loader import samplers_of
from brain_core.redaction import is_secret
from brain_core.trees import children
from brain_core.volatile import is_volatile

# How much is looked at: the items of a list or the rows of an array, the numbers of one array, and levels of nesting.
_ITEMS, _NUMBERS, _DEPTH = 256, 2**16, 6
# Another machine may round the user's preprocessing otherwise.
_TOLERANCE = 1e-5


class Summary(NamedTuple):
    """Sums over a part of the data, so that the order of a list's items does not count.

    Attributes:
        checksum: Of the text and the whole numbers.
        projection: Of the other numbers on a fixed direction, which rounding hardly moves.
        energy: The sum of their squares.
    """

    checksum: int = 0
    projection: float = 0.0
    energy: float = 0.0


#: By the path of attributes to each part: its summary. Beside those is the ``size``.
Fingerprint = dict[str, Any]


def fingerprint(loader: Any) -> Fingerprint:
    """That of the loader's data set, and of any list of indices that its samplers draw from."""
    while hasattr(loader, "loader"):  # One that loops another.
        loader = loader.loader
    dataset = getattr(loader, "dataset", loader)
    seen: set[int] = set()
    parts = dict(_parts("data", dataset, seen))
    for sampler in samplers_of(loader):
        held = {name: value for name, value in children(sampler) if isinstance(value, Sized)}
        for name, value in held.items():
            parts |= _parts(f"{type(sampler).__name__}.{name}", value, seen)
    return {"size": length_of(dataset), **{path: tuple(part) for path, part in parts.items() if part != Summary()}}


def differing_parts(then: Fingerprint, now: Fingerprint) -> list[str]:
    """The paths of the parts that both have, with other contents."""
    paths = [path for path in now if path in then and path != "size"]
    return [path for path in paths if not _is_close(Summary(*then[path]), Summary(*now[path]))]


def _is_close(then: Summary, now: Summary) -> bool:
    return (
        then.checksum == now.checksum
        and abs(then.projection - now.projection) <= _TOLERANCE * math.sqrt(then.energy)
        and abs(then.energy - now.energy) <= _TOLERANCE * then.energy
    )


def _parts(path: str, value: Any, seen: set[int], depth: int = 0) -> Iterable[tuple[str, Summary]]:
    """Each attribute is a part of its own, so that one which changes, as a cache does, can be left out."""
    if _is_holder(value):
        if id(value) in seen or depth > _DEPTH:
            return
        seen.add(id(value))
        for name, child in _attributes(value):
            yield from _parts(f"{path}.{name}", child, seen, depth + 1)
    elif isinstance(value, str | os.PathLike) and os.path.isfile(value):  # It may have been moved or copied.
        with open(value, "rb") as file:
            yield path, Summary(zlib.crc32(file.read(_NUMBERS), os.path.getsize(value) % 2**32))
    elif not (isinstance(value, str | os.PathLike) and (os.path.isabs(value) or os.path.isdir(value))):
        yield path, _summary(value, depth)


def _is_holder(value: Any) -> bool:
    """Whether it is a data set or a record, as opposed to a collection of examples, a model or a tool."""
    if isinstance(value, nn.Module | Tensor | np.ndarray | Sequence | Mapping | Set) or _is_table(value):
        return False
    return is_record(value) or any(hasattr(type(value), method) for method in ("__getitem__", "__iter__"))


def _is_table(value: Any) -> bool:
    """Whether it is one of pandas or of Hugging Face's ``datasets``."""
    return isinstance(value, Sized) and any(hasattr(type(value), name) for name in ("iloc", "with_format"))


def _attributes(holder: Any) -> Iterable[tuple[str, Any]]:
    for name, value in children(holder):
        is_setting = isinstance(value, str | numbers.Number)
        may_vary = is_setting and (name.startswith("_") or "epoch" in name or is_volatile(value))
        if not (may_vary or is_secret(name, value)):
            yield name, value


def _summary(value: Any, depth: int) -> Summary:
    if depth > _DEPTH or isinstance(value, nn.Module):
        return Summary()
    if isinstance(value, Tensor | np.ndarray):
        return _of_array(value, depth)
    if isinstance(value, float | np.floating):
        return Summary(0, float(value), float(value) ** 2) if abs(float(value)) < 1e100 else Summary()
    if isinstance(value, str | os.PathLike):
        text = str(value)
        if os.path.isabs(text) or " " not in text:  # Of a path, only the end is sure to stay when its folder is moved.
            text = os.sep.join(text.split(os.sep)[-2:])
        return Summary(zlib.crc32(text.encode(errors="replace")))
    if isinstance(value, bytes):
        return Summary(zlib.crc32(value))
    if isinstance(value, numbers.Integral | range):
        return Summary(zlib.crc32(str(value).encode()))
    return _total(_summary(item, depth + 1) for item in _items(value))


def _items(value: Any) -> Any:
    if _is_table(value):
        rows = list(_spread(len(value)))
        return (
            value.iloc[rows].to_numpy().tolist() if hasattr(value, "iloc") else value.with_format(None)[rows].values()
        )
    if isinstance(value, list | tuple | collections.deque):
        is_cheap = 0 < len(value) <= _NUMBERS and isinstance(value[0], int | str)  # Indices, or the names of files.
        return value if is_cheap else (value[index] for index in _spread(len(value)))
    if isinstance(value, dict):
        items = itertools.islice(value.items(), 0, None, _spread(len(value)).step)
        return (item for item in items if not is_secret(str(item[0]), item[1]))
    return (child for _, child in _attributes(value)) if _is_holder(value) else ()


def _of_array(array: Any, depth: int) -> Summary:
    if isinstance(array, Tensor) and (type(array) is not Tensor or array.layout != torch.strided or array.is_meta):
        return Summary()
    if math.prod(array.shape) > _NUMBERS:
        rows = array[:: _spread(len(array)).step]
        array = rows.reshape(-1)[:: _spread(math.prod(rows.shape), _NUMBERS).step]
    if isinstance(array, Tensor):
        array = array.detach().cpu()
        array = (array.abs() if array.is_complex() else array.double() if array.is_floating_point() else array).numpy()
    if array.dtype.kind in "biu":
        return Summary(zlib.crc32(array.tobytes()))
    if array.dtype.kind != "f":
        return _summary(array.ravel().tolist(), depth)
    values = array.ravel().astype(np.float64)
    values[~(np.abs(values) < 1e100)] = 0
    return Summary(0, float(values @ np.cos(np.arange(len(values)))), float(values @ values))


def _spread(count: int, most: int = _ITEMS) -> range:
    return range(0, count, max(math.ceil(count / most), 1))


def _total(summaries: Iterable[Summary]) -> Summary:
    checksums, projections, energies = zip(Summary(), *summaries, strict=True)
    return Summary(sum(checksums) % 2**32, math.fsum(projections), math.fsum(energies))
