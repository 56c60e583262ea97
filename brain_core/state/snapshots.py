"""Copies of training state, in main memory or in a file, to go back to without a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.devices import device_of_weights, devices_in, placed
from brain_core.checkpoints.encoding import decode, encode, read_state, write_state
from brain_core.checkpoints.hooks import find_load_hook, find_save_hook
from brain_core.checkpoints.modes import in_modes, modes_of
from brain_core.checkpoints.nesting import flat_state, load_flat_state
from brain_core.checkpoints.optimizers import is_standard, load_optimizer, own_state, release_state
from brain_core.checkpoints.origins import Origins
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.optim import is_optimizer
from brain_core.spans import all_of
from brain_core.state.frozen import frozen_values, without_frozen
from brain_core.torch_private import BufferSlot, buffer_slots
from brain_core.trees import is_row, mapped, tensors

OnCopy = Callable[[Tensor, Tensor], None]
_SHARD = "__brain_core_shard__"
# Beside the parts, if any has tensors on an accelerator that it must get back there: their devices.
_DEVICES = "__brain_core_devices__"
# Likewise, if any has layers with a train() of their own: their modes.
_MODES = "__brain_core_modes__"


@dataclasses.dataclass(frozen=True)
class _Shard:
    """This rank's part of a DTensor, with what it takes to make the DTensor again."""

    local: Tensor
    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]


def take_snapshot(
    parts: Mapping[str, Any], origins: Origins | None = None, *, lend: bool = False, on_copy: OnCopy | None = None
) -> dict[str, Any]:
    """Copy the state of each object to the CPU. Nothing in the result is shared with the objects.

    With ``origins``, weights that never trained are left out, and it takes the same to restore the snapshot.
    With ``lend``, tensors that are on the CPU are not copied: write the snapshot before they change.
    ``on_copy`` is told of each of this rank's tensors, and of its copy.
    """
    states = {name: _state_of(part) for name, part in parts.items()}
    states = without_frozen(parts, states, origins) if origins else states
    convert = _lent if lend else functools.partial(_to_host, on_copy=on_copy)
    snapshot = {name: mapped(state, convert, _is_state) for name, state in states.items()}
    devices = {name: found for name, state in states.items() if (found := devices_in(parts[name], state))}
    modes = {name: own for name, part in parts.items() if (own := modes_of(part))}
    return snapshot | {key: notes for key, notes in ((_DEVICES, devices), (_MODES, modes)) if notes}


def restore_snapshot(parts: Mapping[str, Any], snapshot: Mapping[str, Any], origins: Origins | None = None) -> None:
    """Load each object that the snapshot knows. The snapshot stays good for another use."""
    with all_of(in_modes(parts.get(name), modes) for name, modes in snapshot.get(_MODES, {}).items()):
        _restore(parts, snapshot, Origins() if origins is None else origins)


def _restore(parts: Mapping[str, Any], snapshot: Mapping[str, Any], origins: Origins) -> None:
    frozen = {name: frozen_values(part, snapshot.get(name), origins) for name, part in parts.items()}
    for name, part in parts.items():
        if name not in snapshot:
            continue
        if (load := find_load_hook(part)) is None:
            devices = snapshot.get(_DEVICES, {}).get(name, {}) | devices_in(part, _state_of(part))
            if is_optimizer(part) and is_standard(snapshot[name]):
                release_state(part)
            state = placed(mapped(snapshot[name], _from_host, _is_state), devices)
            if isinstance(part, nn.Module):
                state.update({key: values for key, (_, values) in frozen[name].items()})
                _fit_buffers(part, state)
                part.load_state_dict(state)
                for weight, _ in frozen[name].values():
                    origins[weight].settle(weight)
            elif is_optimizer(part):
                load_optimizer(part, state, same_dtypes=True)
            else:
                load_flat_state(part, state)
            continue
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "state")
            path.write_bytes(snapshot[name])
            load(part, path, False)


def plain_snapshot(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """The snapshot with each shard as a tensor and plain values. Nothing is copied."""

    def plain(value: Any) -> Any:
        if not isinstance(value, _Shard):
            return value
        return {_SHARD: (value.local, _layout(value.mesh, value.placements), value.shape, value.stride)}

    return {name: mapped(state, plain, _is_state) for name, state in snapshot.items()}


def write_snapshot(snapshot: Mapping[str, Any], path: Path) -> None:
    """Write this rank's snapshot as a file that loads without running pickled code."""
    write_state(encode(plain_snapshot(snapshot), ()), path)


def read_snapshot(parts: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read a snapshot of these objects. What a file cannot hold, functions and device meshes, comes from them."""
    current = {name: _state_of(part) for name, part in parts.items() if find_save_hook(part) is None}
    sharded: list[Any] = [tensor for _, tensor in tensors(current) if is_sharded(tensor)]
    layouts = {_layout(*layout): layout for layout in {(each.device_mesh, each.placements) for each in sharded}}

    def revive(value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARD in value):
            return value
        local, layout, shape, stride = value[_SHARD]
        return _Shard(local, *layouts[layout], shape, stride)

    snapshot: dict[str, Any] = mapped(decode(read_state(path), current), revive, _is_state)
    if _DEVICES in snapshot:  # Another process may have written it, on other devices.
        device = device_of_weights(parts.values())
        snapshot[_DEVICES] = {name: dict.fromkeys(found, device) for name, found in snapshot[_DEVICES].items()}
    return snapshot


def _layout(mesh: Any, placements: Any) -> str:
    return f"{mesh.mesh.tolist()} {mesh.mesh_dim_names} {tuple(placements)}"


def _state_of(part: Any) -> Any:
    if (save := find_save_hook(part)) is None:
        if not isinstance(part, nn.Module):
            return own_state(part) if is_optimizer(part) else flat_state(part)
        state = part.state_dict()
        for slot in _buffers_of(part):
            if slot.tensor is None:  # A state dict does not tell this from no buffer at all.
                state.setdefault(slot.key, None)
        return state
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state")
        save(part, path)
        return path.read_bytes()


def _buffers_of(module: nn.Module) -> list[BufferSlot]:
    slots = buffer_slots(module, remove_duplicate=False)
    return [slot for slot in slots if not isinstance(slot.owner, torch.jit.ScriptModule) and slot.is_persistent]


def _fit_buffers(module: nn.Module, state: dict[str, Any]) -> None:
    """Make the state loadable, though forward passes have since added, filled, emptied or resized buffers."""
    present = module.state_dict().keys()
    device = next((weight.device for weight in module.parameters()), None)
    for slot in _buffers_of(module):
        now, then = slot.tensor, state.get(slot.key)
        if slot.key not in state:
            if slot.key in present:
                delattr(slot.owner, slot.name)
        elif then is None:
            slot.table[slot.name] = state.pop(slot.key)
        elif now is None or not (nn.parameter.is_lazy(now) or now.shape == then.shape):
            slot.table[slot.name] = torch.empty_like(then, device=device if now is None else now.device)


def _is_state(value: object) -> bool:
    """Any other container is copied whole, and so keeps its tensors where they are."""
    is_plain = (isinstance(value, dict) and _SHARD not in value) or type(value) in (list, tuple)
    return is_plain and not is_row(value)


def _to_host(value: Any, on_copy: OnCopy | None = None) -> Any:
    if type(value) in (float, int, str) or is_row(value):
        return copy.copy(value)
    if not isinstance(value, Tensor):
        return value if callable(value) else copy.deepcopy(value)
    own = local_part(value)
    local = own.to("cpu", copy=True)
    if on_copy is not None:
        on_copy(own, local)
    return _as_shard(local, value) if is_sharded(value) else local


def _as_shard(local: Tensor, whole: Any) -> _Shard:
    return _Shard(local, whole.device_mesh, whole.placements, whole.shape, whole.stride())


def _lent(value: Any) -> Any:
    return value.detach() if type(value) is Tensor and value.is_cpu else _to_host(value)


def _from_host(value: Any) -> Any:
    if isinstance(value, _Shard):
        from torch.distributed.tensor import DTensor

        local = value.local.to(value.mesh.device_type, copy=True)
        return DTensor.from_local(local, value.mesh, value.placements, shape=value.shape, stride=value.stride)
    return _to_host(value)
