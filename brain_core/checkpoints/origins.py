"""Telling that a weight still has its first values, so that a checkpoint or a snapshot need only name them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from brain_core.checkpoints.finiteness import kinds_in
from brain_core.checkpoints.wrappers import plain_key
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.optim import masters_of, parameters_of
from brain_core.tensors import is_plain
from brain_core.torch_private import dtensor_of, version_of


class Origin:
    """What one weight held on this rank when it was first seen. Its values are read whole only after a write.

    Each method is given the weight, which holds this object through a hook.

    Attributes:
        is_built: Whether these are the values that the command builds, and so the next process will have too.
        is_relied_on: Whether some checkpoint or snapshot has left them out.
        whole: The digest of all ranks' values, once a checkpoint has asked for it.
    """

    def __init__(self, weight: Tensor) -> None:
        self.digest = digest_of(weight)
        self.is_built = False
        self.is_relied_on = False
        self.whole = None if is_sharded(weight) else self.digest
        self._edges = edge_digest(weight)
        self._stamp = _stamp(weight)
        self._copy: Tensor | None = None
        self._has_had_gradient = False

    def holds(self, weight: Tensor) -> bool:
        """Whether the weight has its first values now."""
        # A write through .data, as to an averaged teacher, is not counted in the stamp.
        if edge_digest(weight) != self._edges or (_stamp(weight) != self._stamp and digest_of(weight) != self.digest):
            return False
        self.settle(weight)
        return True

    def settle(self, weight: Tensor) -> None:
        """Take it on trust that the weight has its first values, as it has just been given them."""
        self._stamp = _stamp(weight)

    def rely_on(self, weight: Tensor) -> None:
        """Have the first values copied if the weight ever gets a gradient. Until then that costs nothing."""
        if not self.is_relied_on and (weight.is_floating_point() or weight.is_complex()):
            # Only such a tensor takes a hook.
            trains = weight.requires_grad
            weight.requires_grad = True
            weight.register_post_accumulate_grad_hook(self._on_gradient)
            weight.requires_grad = trains
        self.is_relied_on = True

    def keep(self, weight: Tensor) -> None:
        """Copy the first values to main memory, if that is still to do and still possible."""
        if self._copy is None and self.holds(weight):
            self._copy = local_part(weight).to("cpu", copy=True)

    def values(self, weight: Any) -> Tensor | None:
        """The first values, laid out like the weight and perhaps shared with it; ``None`` if they are lost."""
        if self.holds(weight):
            shared: Tensor = weight.detach()
            return shared
        if self._copy is None or not is_sharded(weight):
            return self._copy
        return dtensor_of(self._copy, weight.device_mesh, weight.placements, weight.shape, weight.stride())

    def _on_gradient(self, weight: Tensor) -> None:
        if not self._has_had_gradient:
            self._has_had_gradient = True
            self.keep(weight)


class Origins(dict[Tensor, Origin]):
    """The origin of each weight that has one. A run's checkpoints and snapshots share them.

    Attributes:
        idle: The weights that count as frozen though they require gradients, since no optimizer holds them.
    """

    idle: Set[Tensor] = frozenset()

    def is_frozen(self, weight: Tensor) -> bool:
        """Whether no update changes the weight."""
        return not weight.requires_grad or weight in self.idle

    def of(self, weight: Tensor) -> Origin:
        """The weight's origin, which is its present values if it had none."""
        if weight not in self:
            self[weight] = Origin(weight)
        return self[weight]

    def note_built(self, weights: Iterable[Tensor]) -> None:
        """Take the present values of these weights for what the command builds."""
        for weight in weights:
            if weight not in self or not self[weight].holds(weight):
                self[weight] = Origin(weight)
            self[weight].is_built = not kinds_in(weight)  # Others are saved, so that their check sees them.

    def is_untouched(self, weight: Tensor) -> bool:
        """Whether the weight is frozen, and has its first values."""
        return self.is_frozen(weight) and weight in self and self[weight].holds(weight)


def weights_in(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """By their keys in a fresh state dict of the module, the ordinary parameters that it holds as they are."""
    named = {plain_key(module, key): weight for key, weight in module.named_parameters(remove_duplicate=False)}
    found = {key: named.get(key, named.get(plain_key(module, key))) for key in state}
    return {key: weight for key, weight in found.items() if weight is not None and _is_itself(state[key], weight)}


def without_idle_masters(optimizer: Any, state: Any, is_left_out: Callable[[Tensor], bool]) -> Any:
    """An optimizer's state, less the fp32 masters that only repeat a weight which is left out."""
    if (masters := masters_of(optimizer)) is None or "master_weights" not in state:
        return state

    def is_idle(master: Tensor) -> bool:
        weight = masters.models.get(master)
        return weight is not None and is_left_out(weight) and edge_digest(master) == edge_digest(weight, master.dtype)

    pairs = zip(parameters_of(optimizer), state["master_weights"], strict=True)
    return {**state, "master_weights": [None if is_idle(master) else saved for master, saved in pairs]}


def digest_of(tensor: Tensor) -> str:
    """The dtype, the shape and the CRC-32 of this rank's values."""
    values = local_part(tensor)
    raw = values.cpu().contiguous().reshape(-1).view(torch.uint8) if values.numel() else None
    # Through DLPack, since numpy() would forbid the weight's storage ever to be resized.
    crc = 0 if raw is None else zlib.crc32(np.from_dlpack(raw).data)
    return f"{str(values.dtype).removeprefix('torch.')}{list(values.shape)} {crc:08x}"


def edge_digest(weight: Tensor, dtype: torch.dtype | None = None) -> str:
    """A digest of one value from each row and each column."""
    values = torch.atleast_1d(local_part(weight))
    if values.ndim > 1 and values.numel():
        values = torch.cat([values[(slice(None), *[0] * (values.ndim - 1))], values[0].flatten()])
    return digest_of(values.to(dtype or values.dtype))


def _stamp(weight: Tensor) -> tuple[int, int]:
    return version_of(weight), local_part(weight).data_ptr()


def _is_itself(value: Any, weight: Tensor) -> bool:
    if not is_plain(local_part(weight) if is_sharded(weight) else weight):
        return False
    if weight.is_inference() or not isinstance(value, Tensor) or value.shape != weight.shape:
        return False
    return local_part(value).data_ptr() == local_part(weight).data_ptr()
