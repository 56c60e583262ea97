"""Running code that was written for whole tensors on sharded ones, with one of them gathered at a time."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from brain_core.distributed.shards import is_sharded, joined, local_part, own_part
from brain_core.torch_private import DispatchMode, schema_of
from brain_core.trees import mapped, tensors

# What these do to a shard is what they would do to that part of the whole.
_ON_SHARDS = {"alias", "detach", "clone", "_to_copy", "empty_like", "zeros_like", "copy_", "fill_", "zero_"}


class Gathering(DispatchMode):
    """Gives each operator whole tensors, and puts this rank's part of what it writes back in the shard.

    By themselves DTensors lose a write to a slice, refuse a plain tensor, and on the CPU draw the same numbers for
    every shard. All ranks must run the same code.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # A whole tensor lasts as long as a view of it does.
        self._shards: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        stays_sharded = all(is_sharded(each) and self._viewed(each) is None for _, each in tensors(given))
        if stays_sharded and func.overloadpacket.__name__ in _ON_SHARDS:
            return func(*given[0], **given[1])
        args, kwargs = mapped(given, lambda each: self._whole(each) if is_sharded(each) else each)
        result = func(*args, **kwargs)
        for place, argument in enumerate(getattr(schema_of(func), "arguments", ())):
            if argument.alias_info is not None and argument.alias_info.is_write:
                for _, written in tensors(args[place] if place < len(args) else kwargs.get(argument.name)):
                    self._put_back(written.untyped_storage())
        return result

    def _whole(self, shard: Tensor) -> Tensor:
        # Whether a view is still alive may differ between ranks, so that must not decide who communicates.
        gathered = joined(shard)
        viewed = self._viewed(shard)
        if viewed is not None:
            return _on(viewed, shard)
        whole = gathered.clone(memory_format=torch.contiguous_format)
        self._shards[whole.untyped_storage()] = shard
        return whole

    def _viewed(self, shard: Tensor) -> torch.UntypedStorage | None:
        own = local_part(shard).untyped_storage()
        return next((whole for whole, its in self._shards.items() if local_part(its).untyped_storage() is own), None)

    def _put_back(self, whole: torch.UntypedStorage) -> None:
        if (shard := self._shards.get(whole)) is not None:
            local_part(shard).copy_(own_part(_on(whole, shard), shard))


def _on(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return torch.empty(0, dtype=like.dtype, device=storage.device).set_(storage, 0, like.shape)  # type: ignore[call-overload,no-any-return]
