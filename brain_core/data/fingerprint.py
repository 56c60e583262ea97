"""Enough of a data set to tell it from another of the same size, as one fold from the next.

No example is loaded, since that may draw random numbers, or open a file that workers must open themselves. The
fingerprint comes from what the data set holds: its arrays, lists of files or indices, and settings.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import itertools
import math
import numbers
import os
import re
import zlib
from collections.abc import Iterable, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader

from brain_core.data.feed import length_of
from brain_core.data.loader import innermost, samplers_of
from brain_core.options import BRAIN_KEYS
from brain_core.redaction import is_secret
from brain_core.trees import children, is_record
from brain_core.volatile import is_volatile

# How much is looked at: the items of a list or the rows of an array, the numbers of one array, and levels of nesting.
_ITEMS = 256
_NUMBERS = 2**16
_DEPTH = 6
_FILES = 8
_TABLE_ROWS = 32
# Another machine may round the user's preprocessing otherwise.
_TOLERANCE = 1e-5
# A data set's private bookkeeping. In a stream of Hugging Face's, it differs from one process to the next.
_BOOKKEEPING = re.compile(r"_(.*_)?(cache|epoch|info|state_dict)")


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
    """That of a data set, or of a loader's with any list of indices that its samplers draw from."""
    if isinstance(innermost(loader), DataLoader):  # It may loop another.
        loader = innermost(loader)
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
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
    else:
        with contextlib.suppress(Exception):  # What cannot be summed up tells no data apart, and must stop no run.
            files = [*map(_of_file, _files_in(value))]
            is_one_file = files and isinstance(value, str | os.PathLike)  # It may have been copied to another name.
            yield path, _total(files if is_one_file else [_summary(value), *files])


def _is_folder(value: Any) -> bool:
    is_path = isinstance(value, str | os.PathLike) and not os.path.isfile(value)
    return is_path and (os.path.isabs(value) or os.path.isdir(value))


def _files_in(value: Any) -> list[Any]:
    """The file that the value names, or a few of those in a list. Folds may have files of the same names."""
    names = value if isinstance(value, list | tuple) and len(value) <= _NUMBERS else [value]
    if not (names and isinstance(names[0], str | os.PathLike) and os.path.isfile(names[0])):
        return []
    return sorted(names, key=str)[:: _spread(len(names), _FILES).step]


def _of_file(path: Any) -> Summary:
    with open(path, "rb") as file:
        return Summary(zlib.crc32(file.read(_NUMBERS), os.path.getsize(path) % 2**32))


def _is_holder(value: Any) -> bool:
    """Whether it is a data set or a record, as opposed to a collection of examples, a model or a tool."""
    if isinstance(value, nn.Module | Tensor | np.ndarray | Sequence | Mapping | Set) or _is_table(value):
        return False
    return is_record(value) or isinstance(value, argparse.Namespace) or _is_data_set(value)


def _is_data_set(value: Any) -> bool:
    return not isinstance(value, Mapping) and any(hasattr(type(value), name) for name in ("__getitem__", "__iter__"))


def _is_table(value: Any) -> bool:
    """Whether it is one of pandas or of Hugging Face's ``datasets``."""
    is_rows = isinstance(value, Sized) and not isinstance(value, Mapping)
    return is_rows and any(hasattr(type(value), name) for name in ("iloc", "with_format"))


def _attributes(holder: Any) -> list[tuple[Any, Any]]:
    """Those of an object or a small dict, less what the same command may give another value."""
    pairs = children(holder)
    if any(name in BRAIN_KEYS for name, _ in pairs if isinstance(name, str)) and not _is_data_set(holder):
        return []  # These are the run's hparams, which are compared by rules of their own.
    return [(name, value) for name, value in pairs if not _may_vary(str(name), value)]


def _may_vary(name: str, value: Any) -> bool:
    if not isinstance(value, str | os.PathLike | numbers.Number):
        return bool(_BOOKKEEPING.fullmatch(name))
    is_state = name.startswith("_") or "epoch" in name
    return is_state or name in BRAIN_KEYS or is_volatile(value) or is_secret(name, value) or _is_folder(value)


def _summary(value: Any, depth: int = 0) -> Summary:
    if depth > _DEPTH or isinstance(value, nn.Module):
        return Summary()
    if isinstance(value, Tensor | np.ndarray):
        return _of_array(value, depth)
    if hasattr(type(value), "iloc"):
        return _of_array(value.iloc[:: _spread(len(value)).step].to_numpy(), depth)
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
    if _is_table(value):  # As Arrow has them, so that no image or sound is decoded.
        return value.with_format("arrow")[list(_spread(len(value), _TABLE_ROWS))].to_pydict().values()
    if isinstance(value, list | tuple | collections.deque):
        is_cheap = 0 < len(value) <= _NUMBERS and isinstance(value[0], int | str)  # Indices, or the names of files.
        return value if is_cheap else (value[index] for index in _spread(len(value)))
    if isinstance(value, dict):
        return (
            _attributes(value)
            if len(value) <= _ITEMS
            else itertools.islice(value.items(), 0, None, _spread(len(value)).step)
        )
    return (child for _, child in _attributes(value)) if _is_holder(value) else ()


def _of_array(array: Any, depth: int) -> Summary:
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
    values = np.array(array, dtype=np.float64).ravel()
    values[~(np.abs(values) < 1e100)] = 0
    return Summary(0, float(values @ np.cos(np.arange(len(values)))), float(values @ values))


def _spread(count: int, most: int = _ITEMS) -> range:
    return range(0, count, max(math.ceil(count / most), 1))


def _total(summaries: Iterable[Summary]) -> Summary:
    checksums, projections, energies = zip(Summary(), *summaries, strict=True)
    return Summary(sum(checksums) % 2**32, math.fsum(projections), math.fsum(energies))
