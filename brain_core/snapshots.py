"""Copies of training state, in main memory or in a file, to go back to without a checkpoint."""

from __future__ import annotations

import copy
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.encoding import decode, encode, read_state, write_state
from brain_core.checkpoints.trees import tensors
from brain_core.distributed.shards import is_sharded
from brain_core.interop.hooks import find_load_hook, find_save_hook

_SHARD = "__brain_core_shard__"


@dataclasses.dataclass(frozen=True)
class _Shard:
    """This rank's part of a DTensor, with what it takes to make the DTensor again."""

    local: Tensor
    mesh: Any
    placements: Any
    shape: torch.Size
    stride: tuple[int, ...]


def take_snapshot(parts: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the state of each object to the CPU. Nothing in the result is shared with the objects."""
    return {name: _map_leaves(_state_of(part), _to_host) for name, part in parts.items()}


def restore_snapshot(parts: Mapping[str, Any], snapshot: Mapping[str, Any]) -> None:
    """Load each object that the snapshot knows. The snapshot stays good for another use."""
    for name, part in parts.items():
        if name not in snapshot:
            continue
        if (load := find_load_hook(part)) is None:
            state = _map_leaves(snapshot[name], _from_host)
            if isinstance(part, nn.Module):
                _fit_buffers(part, state)
            part.load_state_dict(state)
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

    return {name: _map_leaves(state, plain) for name, state in snapshot.items()}


def write_snapshot(snapshot: Mapping[str, Any], path: Path) -> None:
    """Write this rank's snapshot as a file that loads without running pickled code."""
    write_state(encode(plain_snapshot(snapshot), ()), path)


def read_snapshot(parts: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Read a snapshot of these objects. What a file cannot hold, functions and device meshes, comes from them."""
    current = {name: part.state_dict() for name, part in parts.items() if find_save_hook(part) is None}
    sharded: list[Any] = [tensor for _, tensor in tensors(current) if is_sharded(tensor)]
    layouts = {_layout(*layout): layout for layout in {(each.device_mesh, each.placements) for each in sharded}}

    def revive(value: Any) -> Any:
        if not (isinstance(value, dict) and _SHARD in value):
            return value
        local, layout, shape, stride = value[_SHARD]
        return _Shard(local, *layouts[layout], shape, stride)

    snapshot: dict[str, Any] = _map_leaves(decode(read_state(path), current), revive)
    return snapshot


def _layout(mesh: Any, placements: Any) -> str:
    return f"{mesh.mesh.tolist()} {mesh.mesh_dim_names} {tuple(placements)}"


def _state_of(part: Any) -> Any:
    if (save := find_save_hook(part)) is None:
        state = part.state_dict()
        for key, owner, name in _buffers_of(part) if isinstance(part, nn.Module) else ():
            if owner._buffers[name] is None:  # A state dict does not tell this from no buffer at all.
                state.setdefault(key, None)
        return state
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "state")
        save(part, path)
        return path.read_bytes()


def _buffers_of(module: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The key, owner and name of each persistent buffer, even if it is ``None``."""
    for prefix, owner in module.named_modules(remove_duplicate=False):
        if not isinstance(owner, torch.jit.ScriptModule):
            for name in owner._buffers.keys() - owner._non_persistent_buffers_set:
                yield f"{prefix}.{name}".lstrip("."), owner, name


def _fit_buffers(module: nn.Module, state: dict[str, Any]) -> None:
    """Make the state loadable, though forward passes have since added, filled, emptied or resized buffers."""
    present = module.state_dict().keys()
    device = next((weight.device for weight in module.parameters()), None)
    for key, owner, name in _buffers_of(module):
        now, then = owner._buffers[name], state.get(key)
        if key not in state:
            if key in present:
                delattr(owner, name)
        elif then is None:
            owner._buffers[name] = state.pop(key)
        elif now is None or not (nn.parameter.is_lazy(now) or now.shape == then.shape):
            owner._buffers[name] = torch.empty_like(then, device=device if now is None else now.device)


def _map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict) and _SHARD not in value:
        result = copy.copy(value)  # This keeps the type, and a module state's version metadata.
        for key, item in value.items():
            result[key] = _map_leaves(item, convert)
        return result
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, convert) for item in value)
    return convert(value)


def _to_host(value: Any) -> Any:
    if type(value) in (float, int, str):
        return value
    if is_sharded(value):
        local = value.detach().to_local().to("cpu", copy=True)
        return _Shard(local, value.device_mesh, value.placements, value.shape, value.stride())
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return value if callable(value) else copy.deepcopy(value)


def _from_host(value: Any) -> Any:
    if isinstance(value, _Shard):
        from torch.distributed.tensor import DTensor

        local = value.local.to(value.mesh.device_type, copy=True)
        return DTensor.from_local(local, value.mesh, value.placements, shape=value.shape, stride=value.stride)
    return _to_host(value)
