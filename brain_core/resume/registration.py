"""Finding the parts of a run that the user has not given to the checkpointer."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.encoding import decode, encode
from brain_core.checkpoints.origins import digest_of, edge_digest
from brain_core.checkpoints.wrappers import unwrap, vacant_buffers
from brain_core.context import RunContext
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank, working_alone, world_size
from brain_core.distributed.shards import is_sharded
from brain_core.optim import is_optimizer, model_parameters_of
from brain_core.state.adapters import adapter_for
from brain_core.state.backup import SMALL_BYTES, Backup, Budget
from brain_core.state.run import RunState, is_address, tensors_of
from brain_core.state.snapshot import Snapshot
from brain_core.torch_private import holder_of
from brain_core.trees import leaves

_BY_RANK = ".by_rank"  # Ends the name of a recoverable that holds each rank's copy of an object.


def unregistered(context: RunContext, recoverables: Sequence[Any]) -> dict[str, tuple[Any, bool]]:
    """Each part that no recoverable covers, by a name for it, with whether a checkpoint may lack it."""
    saved = {id(part) for part in recoverables}
    inside = {id(each) for part in recoverables if isinstance(part, nn.Module) for each in _contents(part)}
    missing: dict[str, tuple[Any, bool]] = {}

    for name, module in context.modules.items():
        tensors = {id(tensor) for tensor in tensors_of(module)}
        if id(unwrap(module)) not in inside and (not tensors <= inside if tensors else _will_have_state(module)):
            missing[name] = module, not tensors
            saved.add(id(module))
            inside |= {id(each) for each in _contents(module)}
    # A checkpoint lacks these if SpeechBrain wrote it, or a run with other callbacks.
    missing |= {name: (part, True) for name, part in context.state.extras.items() if id(part) not in saved}

    optimizers = context.optimizers
    for kind, parts in (("optimizer", optimizers.named), ("scheduler", optimizers.schedulers)):
        for name, part in parts.items():
            if id(part) not in saved:
                missing[kind if name == "opt_class" else f"{name}_{kind}"] = part, False

    inside |= {id(parameter) for parameter in context.modules.parameters()}
    for name, optimizer in optimizers.named.items():
        if loose := [parameter for parameter in model_parameters_of(optimizer) if id(parameter) not in inside]:
            missing["parameters" if name == "opt_class" else f"{name}_parameters"] = holder_of(loose), True
            inside |= set(map(id, loose))
    return missing


class FoundParts:
    """Chooses which of the objects that the discovery has found get a file in a checkpoint.

    An object gets one once training changes it, so a frozen encoder in hparams takes no room.
    """

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._first: dict[str, tuple[object, list[Backup]]] = {}
        self._changed: set[str] = set()
        self.loaded: dict[str, Any] = {}  #: The parts that the last load restored, by address.
        self._in_checkpoint: Collection[str] = ()

    def note_first_values(self) -> None:
        """Record the current values as the baseline that the command built."""
        self._first = {}
        for address, part in self._state.find().items():
            if address not in self._changed:
                backups = [Backup(each, budget=Budget(0)) for each in self._own_tensors(part)]
                self._first[address] = self._outline(part), backups

    def changed(self) -> dict[str, Any]:
        """The recoverables to save now, by name. Every rank must call this."""
        found = self._on_all_ranks()
        own = [address for address, part in found.items() if address in self._changed or self._differs(address, part)]
        self._changed = {address for each in gather_from_ranks(own) for address in each}
        parts = {address: part for address, part in found.items() if address in self._changed}
        digests = gather_from_ranks({address: _digest(part) for address, part in parts.items() if world_size() > 1})
        by_rank = {address for each in digests for address, digest in each.items() if digest != digests[0][address]}
        return _as_recoverables(parts, by_rank)

    def named(self, names: Collection[str]) -> dict[str, Any]:
        """The recoverables to load from a checkpoint with these files. Every rank must call this."""
        self._in_checkpoint = {name.removesuffix(_BY_RANK) for name in names}
        found = self._on_all_ranks().items()
        self.loaded = {address: part for address, part in found if address in self._in_checkpoint}
        self._changed.update(self.loaded)
        return _as_recoverables(self.loaded, self.loaded.keys() - names)

    def has_late_parts(self) -> bool:
        """Whether a part with a file in the last loaded checkpoint was built since. Every rank must call this."""
        found = self._on_all_ranks().items()
        return any(address in self._in_checkpoint and self.loaded.get(address) is not part for address, part in found)

    def _on_all_ranks(self) -> dict[str, Any]:
        """A save needs every rank, so it cannot hold an object that only one has built."""
        found = self._state.find()
        addresses = gather_from_ranks(list(found))
        return {address: found[address] for address in addresses[0] if all(address in each for each in addresses)}

    def _differs(self, address: str, part: Any) -> bool:
        if (first := self._first.get(address)) is None or is_optimizer(part):
            return True
        return first[0] != self._outline(part) or any(each.has_changed() for each in first[1])

    def _outline(self, part: Any) -> object:
        return [*map(id, self._own_tensors(part))] if isinstance(part, nn.Module) else _digest(part)

    def _own_tensors(self, part: Any) -> list[Any]:
        """A module's tensors that no other file of a checkpoint holds."""
        if not isinstance(part, nn.Module):
            return []
        modules = (each for each in self._state.discovery.recoverables.items() if isinstance(each[1], nn.Module))
        saved = {id(tensor) for name, module in modules if not is_address(name) for tensor in tensors_of(module)}
        return [each for each in part.state_dict(keep_vars=True).values() if id(each) not in saved]


class _ByRank:
    """Saves every rank's copy of an object. A checkpoint otherwise holds only rank 0's."""

    def __init__(self, part: Any) -> None:
        self._parts = {"part": part}

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": gather_from_ranks(encode(Snapshot.take(self._parts).states, ()))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        Snapshot(decode(state["ranks"][rank() % len(state["ranks"])])).restore(self._parts)


def _as_recoverables(parts: Mapping[str, Any], by_rank: Collection[str]) -> dict[str, Any]:
    alike = {address: part for address, part in parts.items() if address not in by_rank}
    return alike | {address + _BY_RANK: _ByRank(parts[address]) for address in parts if address in by_rank}


def _digest(part: Any) -> str:
    """Tells whether an object's state has changed, or differs by rank. Shards count as alike."""

    def summary(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.layout != torch.strided:
            return leaf
        if is_sharded(leaf):
            return "sharded"
        return edge_digest(leaf) if leaf.nbytes > SMALL_BYTES else digest_of(leaf)

    if is_optimizer(part):  # Its state may be sharded by rank, in a way that only the checkpointer knows.
        return ""
    with working_alone():
        state = encode(adapter_for(part).state_dict(), ())
    return hashlib.sha256(repr([(address, summary(leaf)) for address, leaf in leaves(state)]).encode()).hexdigest()


def _contents(module: nn.Module) -> list[object]:
    return [*module.modules(), *tensors_of(module)]


def _will_have_state(module: nn.Module) -> bool:
    """For a module without tensors: it may have extra state, or a buffer that its first batch fills."""
    return bool(vacant_buffers(module) or module.state_dict())
