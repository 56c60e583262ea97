"""Telling whether a mutable value has changed, and putting it back in place."""

from __future__ import annotations

import collections
import copy
import dataclasses
import itertools
import math
import operator
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.checkpoints.origins import edge_digest
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.rng import GENERATORS, generator_state, set_generator_state
from brain_core.tensors import is_plain
from brain_core.torch_private import version_of
from brain_core.trees import tensors

# Subclasses are left out, since they may copy and update in ways of their own.
_MAPPINGS = frozenset({dict, collections.OrderedDict, collections.defaultdict, collections.Counter})
_CONTAINERS = _MAPPINGS | {list, set, collections.deque}
_MUTABLE = _CONTAINERS | {tuple, Tensor, nn.Parameter, np.ndarray, *GENERATORS}

DEEPEST = 6
#: Up to this size, copying an array costs less than finding out whether it has changed.
SMALL_BYTES = 1 << 16
_SAMPLED_ITEMS = 1000


@dataclasses.dataclass(slots=True)
class Budget:
    """How many bytes of large arrays may still be copied, on the chance that they will change."""

    remaining: float = 64 * 2**20

    def take(self, size: int) -> bool:
        """Spend the bytes, if there are enough. No single array gets more than an eighth."""
        fits = size <= self.remaining / 8
        self.remaining -= size * fits
        return fits


class Backup:
    """A copy of a value's content, and of every mutable value inside it.

    Args:
        depth: How many levels below the value are copied too.
        budget: For a value that is probably constant. Only a sample of a long container's items is then looked into,
            and a large array that the budget refuses gets a digest and no copy.
        appends_only: Whether a long list is known only to grow, so that its length is all that must be kept.

    Attributes:
        copies: One for each mutable value, outermost first.
    """

    __slots__ = ("copies", "value")

    def __init__(
        self, value: Any, depth: int = DEEPEST, budget: Budget | None = None, *, appends_only: bool = False
    ) -> None:
        self.value = value
        self.copies: list[Copy] = []
        level = [value]
        for number in range(depth + 1):
            inner: list[Any] = []
            most_items = None if budget is None else max(_SAMPLED_ITEMS // len(level), 1)
            for each in level:
                if (made := _copy_of(each, number, budget, appends_only)) is not None:
                    self.copies.append(made)
                if number < depth:
                    inner += _mutable_items(each, most_items)
            if not (level := inner):
                break

    def changes(self) -> list[Copy]:
        """The copies whose values are no longer what they were."""
        return [each for each in self.copies if each.has_changed()]

    def has_changed(self) -> bool:
        return any(each.has_changed() for each in self.copies)

    def restore(self) -> bool:
        """Undo the changes, and return whether all could be. The backup stays good for another use."""
        return all([each.restore() for each in self.changes()])  # noqa: C419 (every copy must have its turn)

    def shrink(self) -> None:
        """Free the copies of large arrays. Their digests can still tell a change."""
        for each in self.copies:
            if isinstance(each, _ArrayCopy) and each.digest is not None:
                each.content = None


def is_mutable(value: object) -> bool:
    """Whether a :class:`Backup` of the value could hold anything."""
    return type(value) in _MUTABLE or isinstance(value, Tensor)


def is_nonfinite(value: Any) -> bool:
    """Whether a number, an array, a tensor or a tuple of tensors holds NaN or infinity. A mask may hold -inf."""
    if isinstance(value, float | np.floating):
        return not math.isfinite(value)
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and not (value < math.inf).all()
    held = [each for _, each in tensors(value)] if type(value) is tuple else [value]
    return any(set(kinds_in(each)) - {"-inf"} for each in held)


def size_of(value: object) -> int:
    """The bytes of a tensor or an array on this rank, and 0 for anything else."""
    if isinstance(value, np.ndarray):
        return value.nbytes
    return local_part(value).nbytes if isinstance(value, Tensor) and _can_be_copied(value) else 0


class Copy:
    """The content of one container, array or random generator, which lies ``level`` steps below a backup's value."""

    __slots__ = ("content", "level", "value")

    def __init__(self, value: Any, level: int, content: Any) -> None:
        self.value = value
        self.level = level
        self.content = content

    def has_changed(self) -> bool:
        raise NotImplementedError

    def restore(self) -> bool:
        """Put the content back, and return whether it was there to put back."""
        raise NotImplementedError

    def restore_nonfinite(self) -> None:
        """Put back the values that were finite, and are now NaN or infinite."""

    def has_only_grown(self) -> bool:
        """Whether the value is a list with all its old items in their places."""
        return False


class ContainerCopy(Copy):
    """A shallow copy."""

    __slots__ = ()

    def has_changed(self) -> bool:
        now = self.value
        if len(now) != len(self.content):
            return True
        if type(now) is set:
            return bool(now != self.content)
        has_other_values = isinstance(now, dict) and any(map(operator.is_not, now.values(), self.content.values()))
        return has_other_values or any(map(operator.is_not, now, self.content))

    def restore(self) -> bool:
        self.value.clear()
        (self.value.update if isinstance(self.value, dict | set) else self.value.extend)(self.content)
        return True

    def restore_nonfinite(self) -> None:
        now = self.value
        if isinstance(now, dict):
            keys: Iterable[Any] = now.keys() & self.content.keys()
        else:
            keys = range(len(now)) if type(now) is list and len(now) == len(self.content) else ()
        for key in keys:
            if now[key] is not self.content[key] and is_nonfinite(now[key]) and not is_nonfinite(self.content[key]):
                now[key] = self.content[key]

    def has_only_grown(self) -> bool:
        is_longer = type(self.value) is list and len(self.value) > len(self.content)
        return is_longer and all(map(operator.is_, self.value, self.content))


class _LengthCopy(Copy):
    __slots__ = ()

    def has_changed(self) -> bool:
        return bool(len(self.value) != self.content)

    def restore(self) -> bool:
        is_whole = bool(len(self.value) >= self.content)
        del self.value[self.content :]
        return is_whole

    def has_only_grown(self) -> bool:
        return bool(len(self.value) > self.content)


class _GeneratorCopy(Copy):
    __slots__ = ()

    def has_changed(self) -> bool:
        return not _is_equal(generator_state(self.value), self.content)

    def restore(self) -> bool:
        set_generator_state(self.value, self.content)
        return True


class _ArrayCopy(Copy):
    """A copy of a tensor or NumPy array. A large, probably constant one has a digest, and perhaps no content."""

    __slots__ = ("digest", "memory")

    def __init__(self, value: Any, level: int, budget: Budget | None) -> None:
        size = size_of(value)
        is_optional = budget is not None and size > SMALL_BYTES
        self.digest = _digest_of(value) if is_optional else None
        # An assignment to ``.data`` gives a tensor other memory, and leaves the old values intact.
        is_array = isinstance(value, np.ndarray)
        self.memory: Any = value if is_array else local_part(value).data
        content = None
        if budget is None or not is_optional or budget.take(size):
            content = value.copy() if is_array else self.memory.to("cpu" if is_optional else value.device, copy=True)
        super().__init__(value, level, content)

    def has_changed(self) -> bool:
        if self.level and getattr(self.value, "requires_grad", False):  # It has been unfrozen, and now trains.
            return False
        if self.content is None:
            return _digest_of(self.value) != self.digest
        return not _is_equal(self.value if isinstance(self.value, np.ndarray) else local_part(self.value), self.content)

    def restore(self) -> bool:
        if self.content is None:
            return False
        if isinstance(self.value, np.ndarray):
            self.value[...] = self.content
            return True
        # Writing through ``.data`` leaves the version alone, so a graph that is still to be run stays valid.
        self.memory.resize_(self.content.shape).copy_(self.content)
        if not is_sharded(self.value):
            self.value.data = self.memory
        return True

    def restore_nonfinite(self) -> None:
        if is_nonfinite(self.value) and self.has_changed() and not is_nonfinite(self.content):
            self.restore()


def _copy_of(value: Any, level: int, budget: Budget | None, appends_only: bool) -> Copy | None:
    kind = type(value)
    if kind is list and appends_only and len(value) > _SAMPLED_ITEMS:
        return _LengthCopy(value, level, len(value))
    if kind in _CONTAINERS:
        return ContainerCopy(value, level, value.copy())
    if kind in GENERATORS:
        return _GeneratorCopy(value, level, copy.deepcopy(generator_state(value)))
    if kind is np.ndarray:
        is_writable = value.flags.writeable and value.dtype != object
    else:
        # A tensor that requires gradients is an activation, or a weight that only its optimizer changes.
        is_state = isinstance(value, Tensor) and (not value.requires_grad or (level == 0 and value.is_leaf))
        is_writable = is_state and _can_be_copied(value) and not (value.is_inference() or 0 in value.stride())
    return _ArrayCopy(value, level, budget) if is_writable else None


def _mutable_items(value: Any, most: int | None) -> list[Any]:
    if type(value) not in _CONTAINERS and type(value) is not tuple:
        return []
    items = value.values() if isinstance(value, dict) else value
    if most is not None and len(items) > most:
        items = itertools.islice(items, 0, None, math.ceil(len(items) / most))
    return [each for each in items if type(each) in _MUTABLE]


def _can_be_copied(tensor: Tensor) -> bool:
    return is_plain(tensor) or (is_sharded(tensor) and not tensor.is_meta)


def _digest_of(value: Any) -> object:
    """A checksum of one value from each row and each column, and for a tensor its version counter."""
    if isinstance(value, Tensor):
        return version_of(value), edge_digest(value)
    first_of_each_row = value[(slice(None), *[0] * (value.ndim - 1))]
    return zlib.crc32(first_of_each_row[:: 1 + len(value) // 2**20].tobytes()), zlib.crc32(value[0].tobytes())


def _is_equal(now: Any, then: Any) -> bool:
    """NaN equals NaN here."""
    if isinstance(now, np.ndarray):
        return bool(now.shape == then.shape and now.tobytes() == then.tobytes())
    if isinstance(now, Tensor):
        now = now.detach().to(then.device)
        is_alike = now.shape == then.shape and now.dtype == then.dtype
        return is_alike and torch.equal(_bytes_of(now), _bytes_of(then))
    if isinstance(now, dict | tuple):
        pairs = zip(now.values(), then.values(), strict=True) if isinstance(now, dict) else zip(now, then, strict=True)
        return all(itertools.starmap(_is_equal, pairs))
    return bool(now == then)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().contiguous().view(-1).as_strided([tensor.numel()], [1]).view(torch.uint8)
