"""One load, which changes every object or none. All ranks go through it together.

Modules and optimizers are large but can be checked beforehand, so they load last. Whatever can only be tried
loads first, and is put back if anything fails.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints import sharded
from brain_core.checkpoints.devices import device_of_weights, devices_in, placed
from brain_core.checkpoints.encoding import decode, read_state
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.checkpoints.frozen import Base, left_out
from brain_core.checkpoints.manifest import Checkpoint, Manifest
from brain_core.checkpoints.mismatch import module_mismatches, optimizer_mismatches
from brain_core.checkpoints.modes import in_modes
from brain_core.checkpoints.optimizers import is_standard, places_by_shape, rearranged, release_state, saved_places
from brain_core.checkpoints.origins import Origins
from brain_core.checkpoints.recoverable import Recoverable
from brain_core.checkpoints.speechbrain import read_text_state
from brain_core.checkpoints.wrappers import (
    parameter_keys,
    plain_state,
    vacant_buffers,
    with_plain_keys,
)
from brain_core.distributed.collectives import in_step
from brain_core.distributed.group import rank, world_size
from brain_core.distributed.shards import is_sharded
from brain_core.interception import attribute_restorer
from brain_core.logs import some_of
from brain_core.optim import parameters_of
from brain_core.spans import all_of
from brain_core.tensors import is_plain
from brain_core.torch_private import adapts_on_load
from brain_core.trees import Address, mapped, replaced, tensors


def verify(path: Path) -> Manifest:
    """Check all of a checkpoint's files, which the ranks divide among themselves."""
    manifest = in_step(Manifest.read, path)
    in_step(manifest.verify, list(manifest.files)[rank() % world_size() :: world_size()])
    return manifest


def load(checkpoint: Checkpoint, manifest: Manifest, items: Sequence[Recoverable], origins: Origins) -> None:
    """Load a verified checkpoint into the given recoverables."""
    modes = {item.name: manifest.recoverables.get(item.name, {}).get("modes", {}) for item in items}
    with all_of(in_modes(item.obj, modes[item.name]) for item in items):
        _load(checkpoint, manifest, items, origins)


def _load(checkpoint: Checkpoint, manifest: Manifest, items: Sequence[Recoverable], origins: Origins) -> None:
    device = device_of_weights(item.obj for item in items)
    loads = [
        in_step(_plan, item, checkpoint, manifest, base_of(item, checkpoint, manifest, origins), device)
        for item in items
    ]
    # An optimizer follows the modules, since it may derive state from their weights.
    loads.sort(key=lambda load: (load.is_certain, not load.item.is_module))
    with contextlib.ExitStack() as undo:
        for load in loads:
            if not load.is_certain:
                undo.callback(load.undo)
            in_step(_apply, load, checkpoint)
        undo.pop_all()


def base_of(item: Recoverable, checkpoint: Checkpoint, manifest: Manifest, origins: Origins) -> Base:
    """What the checkpoint leaves out of the recoverable, checked. Every rank must call this."""
    entry = manifest.recoverables.get(item.name, {})
    with blaming(item, checkpoint):
        if not left_out(entry):
            return Base(item, entry, origins)
        base = in_step(Base, item, entry, origins)
        in_step(base.check)
    return base


def read_whole(path: Path) -> Any:
    """A saved state with its shards, if any, joined. Its tensors may be mapped from the file."""
    if not path.is_dir():
        return decode(read_state(path))
    return sharded.ShardReader(path).fill(decode(read_state(path / sharded.SKELETON)), {})


class _HookLoad:
    """A load by the object's own hook, of which nothing can be checked beforehand."""

    is_certain = False

    def __init__(self, item: Recoverable, path: Path, end_of_epoch: bool) -> None:
        self.item = item
        self._path = path
        self._end_of_epoch = end_of_epoch
        self.undo = attribute_restorer(item.obj)

    def apply(self) -> None:
        assert self.item.load_hook is not None
        self.item.load_hook(self.item.obj, self._path, self._end_of_epoch)
        if self.item.save_hook is not None or self.item.is_module:
            self.item.baseline.accept(self.item.state())


class _StateLoad:
    """A load through ``load_state_dict``. Making it reads and checks the state; ``apply`` hands it over."""

    def __init__(
        self, item: Recoverable, path: Path, manifest: Manifest, end_of_epoch: bool, base: Base, device: str
    ) -> None:
        self.item = item
        self._base = base
        entry = manifest.recoverables.get(item.name, {})
        self._shards = sharded.ShardReader(path) if path.is_dir() else None
        self._current = _current_state(item)
        self._state: Any = read_text_state(item.obj, path, end_of_epoch) if manifest.format == 0 else None
        if self._state is None:
            self._state = decode(read_state(path / sharded.SKELETON if self._shards else path), self._current)

        mismatches = []
        self._places = None
        self._is_optimizer = item.is_optimizer and is_standard(self._state)
        if item.is_module:
            self._state = self._state if self._shards else with_plain_keys(self._state, self._current)
            mismatches = module_mismatches({**self._state, **base.values}, self._current, vacant_buffers(item.obj))
        elif self._is_optimizer:
            shapes = entry.get("shapes")
            named = saved_places(self._state, item.obj, item.names)
            self._places = named or places_by_shape(self._state, item.obj, shapes)
            shapes = shapes and [shapes[place] for place in self._places or range(len(shapes))]
            mismatches = optimizer_mismatches(rearranged(self._state, item.obj, self._places), shapes, item.obj)
        if mismatches and not (item.is_module and adapts_on_load(item.obj)):
            raise CheckpointError(
                f"{some_of(mismatches, separator='; ')}. Build it as it was when saved, or use another folder"
            )
        self.is_certain = (item.is_module or self._is_optimizer) and not mismatches
        self._backup = None if self.is_certain else mapped(self._current, _copied)
        self._restore_attributes = attribute_restorer(item.obj)
        self._present_devices = devices_in(item.obj, self._current)
        self._devices = dict.fromkeys(entry.get("on_device", ()), device) | self._present_devices
        if self._is_optimizer:
            self._current = None  # It would keep the old state on the device.

    def apply(self) -> None:
        templates = self._templates()
        if self._is_optimizer:
            release_state(self.item.obj)
        # A module copies into its parameters, so those can come straight from the mapped file.
        direct = {(key,) for key in parameter_keys(self.item.obj)} if self.item.is_module else set()
        new = {}
        copies: dict[int, Any] = {}
        for address, tensor in tensors(self._state):
            template = templates.get(address)
            if tensor.is_meta:
                continue
            if is_sharded(template):
                new[address] = sharded.shard_like(tensor, template)
            elif template is not None and template.device.type not in ("cpu", "meta") and not self.is_certain:
                new[address] = tensor.to(template.device)
            elif address not in direct:
                new[address] = copy.deepcopy(tensor, copies)
        state = replaced(self._state, new)
        if self._shards is not None:
            state = self._shards.fill(state, templates)
        state = rearranged(placed(state, self._devices), self.item.obj, self._places)
        self._base.before_load()
        self.item.load(self._base.completed(state))
        self._base.after_load()
        if self.item.is_checked:
            self.item.baseline.accept(state)
        if self.item.is_module:
            _unmap_parameters(self.item.obj, self._state)

    def undo(self) -> None:
        if self._backup is None:
            self._restore_attributes()
        else:
            with contextlib.suppress(Exception):  # The error that led here is the one to report.
                self.item.load(placed(self._backup, self._present_devices))

    def _templates(self) -> dict[Address, torch.Tensor]:
        """For each saved tensor, the live one that tells where it belongs."""
        if not self._is_optimizer:
            return dict(tensors(self._current))
        live = parameters_of(self.item.obj)
        parameters = dict(zip(self._places or range(len(live)), live, strict=True))
        return {
            address: parameters[address[1]]
            for address, tensor in tensors(self._state)
            if address[0] in ("state", "master_weights") and isinstance(address[1], int) and tensor.ndim > 0
        }


def _plan(
    item: Recoverable, checkpoint: Checkpoint, manifest: Manifest, base: Base, device: str
) -> _HookLoad | _StateLoad:
    path = Path(checkpoint.paramfiles[item.name])
    end_of_epoch = checkpoint.meta.get("end-of-epoch", True)
    if item.load_hook is not None:
        return _HookLoad(item, path, end_of_epoch)
    with blaming(item, checkpoint):
        return _StateLoad(item, path, manifest, end_of_epoch, base, device)


def _apply(load: _HookLoad | _StateLoad, checkpoint: Checkpoint) -> None:
    with blaming(load.item, checkpoint):
        load.apply()


@contextlib.contextmanager
def blaming(item: Recoverable, checkpoint: Checkpoint) -> Iterator[None]:
    """Have an error inside the block name the recoverable and the checkpoint."""
    try:
        yield
    except DamagedCheckpoint:
        raise
    except Exception as error:
        reason = error if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        raise CheckpointError(f"Cannot load {item.name!r} from {checkpoint.path}: {reason}") from error


def _current_state(item: Recoverable) -> Any:
    if item.is_module:
        return plain_state(item.obj)
    if not item.is_loader:
        with contextlib.suppress(Exception):  # An object may have no state to give before its first use.
            return item.state() if item.save_hook is None else item.obj.state_dict()
    return None


def _copied(leaf: Any) -> Any:
    """A copy that takes no room on the device. A deep one would clone the owner of a bound method."""
    if isinstance(leaf, torch.Tensor):
        if torch.nn.parameter.is_lazy(leaf):
            return leaf
        return leaf.detach().clone() if is_sharded(leaf) or leaf.is_meta else leaf.detach().to("cpu", copy=True)
    return leaf if callable(leaf) else copy.copy(leaf)


def _unmap_parameters(module: torch.nn.Module, state: Any) -> None:
    """Copy any parameter that a module's own loading code has adopted instead of copying."""

    def location(tensor: torch.Tensor) -> int:
        return tensor.untyped_storage().data_ptr() if is_plain(tensor) else 0

    locations = {location(tensor) for _, tensor in tensors(state)} - {0}
    for parameter in module.parameters():
        if location(parameter) in locations:
            parameter.data = parameter.data.clone()
