"""Copies of training state, in main memory or in a file, to go back to without a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from brain_core.checkpoints.devices import device_of_weights, devices_in, placed
from brain_core.checkpoints.encoding import decode, encode, read_state, write_state
from brain_core.checkpoints.modes import in_modes, modes_of
from brain_core.checkpoints.origins import Origins
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.host import HostCopier
from brain_core.spans import Context, all_of
from brain_core.state.adapters import HookAdapter, adapter_for
from brain_core.state.frozen import frozen_values, without_frozen
from brain_core.torch_private import dtensor_of
from brain_core.trees import is_row, mapped, tensors

_SHARD = "__brain_core_shard__"
# An optional key beside the parts' states: the devices of the tensors that must go back to an accelerator.
_DEVICES = "__brain_core_devices__"
# An optional key beside the parts' states: the modes of the layers that override train().
_MODES = "__brain_core_modes__"


@dataclasses.dataclass(frozen=True)
class _Shard:
    """This rank's part of a DTensor, with what it takes to make the DTensor again."""

    local: Tensor
    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]


@dataclasses.dataclass
class Snapshot:
    """This rank's copy of the state of some objects.

    Attributes:
        states: By each object's storage key.
    """

    states: dict[str, Any]

    @classmethod
    def take(cls, parts: Mapping[str, Any], origins: Origins | None = None, *, lend: bool = False) -> Snapshot:
        """Copy the state of each object to the CPU. Nothing in the result is shared with the objects.

        With ``origins``, weights that never trained are left out, and ``restore`` needs the same ``origins``.
        With ``lend``, tensors are not copied, and stay on their devices: stage them before they change.
        """
        states = {name: adapter_for(part).state_dict() for name, part in parts.items()}
        states = without_frozen(parts, states, origins) if origins else states
        with HostCopier() as copier:
            kept = functools.partial(_kept, copier=copier, lend=lend)
            copies = {name: mapped(state, kept, _is_state) for name, state in states.items()}
        devices = {name: found for name in parts if (found := devices_in(parts[name], states[name], with_shards=True))}
        modes = {name: own for name, part in parts.items() if (own := modes_of(part))}
        return cls(copies | {key: notes for key, notes in ((_DEVICES, devices), (_MODES, modes)) if notes})

    @classmethod
    def read(cls, parts: Mapping[str, Any], path: Path) -> Snapshot:
        """Read a snapshot of ``parts``, which supply what a file cannot hold: functions and device meshes."""
        adapters = {name: adapter_for(part) for name, part in parts.items()}
        current = {name: each.state_dict() for name, each in adapters.items() if not isinstance(each, HookAdapter)}
        sharded: list[Any] = [tensor for _, tensor in tensors(current) if is_sharded(tensor)]
        layouts = {_layout(*layout): layout for layout in {(each.device_mesh, each.placements) for each in sharded}}

        def revive(value: Any) -> Any:
            if not (isinstance(value, dict) and _SHARD in value):
                return value
            local, layout, shape, stride = value[_SHARD]
            return _Shard(local, *layouts[layout], shape, stride)

        states: dict[str, Any] = mapped(decode(read_state(path), current), revive, _is_state)
        if _DEVICES in states:  # Another process may have written it, on other devices.
            device = device_of_weights(parts.values())
            states[_DEVICES] = {name: dict.fromkeys(found, device) for name, found in states[_DEVICES].items()}
        return cls(states)

    def write(self, path: Path) -> None:
        """Write a file that loads without running pickled code."""
        write_state(self.encoded(), path)

    def encoded(self) -> Any:
        """What :meth:`write` puts in the file. Nothing is copied."""
        return encode(self.plain(), ())

    def local_values(self, name: str) -> dict[str, Any]:
        """The state of a module, with this rank's values in place of each shard."""
        return {key: value.local if isinstance(value, _Shard) else value for key, value in self.states[name].items()}

    def plain(self) -> dict[str, Any]:
        """The states, with each shard as a tensor and plain values. Nothing is copied."""

        def plain(value: Any) -> Any:
            if not isinstance(value, _Shard):
                return value
            return {_SHARD: (value.local, _layout(value.mesh, value.placements), value.shape, value.stride)}

        return {name: mapped(state, plain, _is_state) for name, state in self.states.items()}

    def check(self, parts: Mapping[str, Any], origins: Origins) -> None:
        """Raise ``CheckpointError`` if frozen weights that the snapshot leaves out have been overwritten."""
        for name, part in parts.items():
            frozen_values(part, self.states.get(name), origins)

    def in_saved_modes(self, parts: Mapping[str, Any]) -> Context:
        """Inside the block, each layer with a ``train()`` of its own is in the mode that it was copied in."""
        return all_of(in_modes(parts.get(name), modes) for name, modes in self.states.get(_MODES, {}).items())

    def restore(self, parts: Mapping[str, Any], origins: Origins | None = None) -> None:
        """Load each object that the snapshot knows. The snapshot stays good for another use."""
        origins = Origins() if origins is None else origins
        with self.in_saved_modes(parts):
            known = {name: part for name, part in parts.items() if name in self.states}
            frozen = {name: frozen_values(part, self.states[name], origins) for name, part in known.items()}
            for name, part in known.items():
                self._load(name, part, {key: values for key, (_, values) in frozen[name].items()})
                for weight, _ in frozen[name].values():
                    origins[weight].settle(weight)

    def _load(self, name: str, part: Any, left_out: Mapping[str, Tensor]) -> None:
        adapter = adapter_for(part)
        state = self.states[name]
        if not isinstance(adapter, HookAdapter):
            present = devices_in(part, adapter.state_dict(), with_shards=True)
            devices = self.states.get(_DEVICES, {}).get(name, {}) | present
            adapter.make_room(state)
            state = placed(mapped(state, _copied, _is_state), devices)
        if left_out:
            state.update(left_out)
        adapter.load_state_dict(state)


def _layout(mesh: Any, placements: Any) -> str:
    return f"{mesh.mesh.tolist()} {mesh.mesh_dim_names} {tuple(placements)}"


def _is_state(value: object) -> bool:
    """Whether to recurse into the value. Any other container is copied whole, so its tensors keep their devices."""
    is_plain = (isinstance(value, dict) and _SHARD not in value) or type(value) in (list, tuple)
    return is_plain and not is_row(value)


def _kept(value: Any, copier: HostCopier, *, lend: bool) -> Any:
    if not isinstance(value, Tensor):
        return _copied(value)
    local = local_part(value)
    if not (lend and (type(value) is Tensor or is_sharded(value))):
        local = copier.copy(local)
    return _as_shard(local, value) if is_sharded(value) else local


def _as_shard(local: Tensor, whole: Any) -> _Shard:
    return _Shard(local, whole.device_mesh, whole.placements, whole.shape, whole.stride())


def _copied(value: Any) -> Any:
    if type(value) in (float, int, str) or is_row(value):
        return copy.copy(value)
    if isinstance(value, _Shard):
        return dtensor_of(value.local.clone(), value.mesh, value.placements, value.shape, value.stride)
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value if callable(value) else copy.deepcopy(value)
