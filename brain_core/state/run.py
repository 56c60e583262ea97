"""The one answer to "what is the run's state?", for checkpoints, rollbacks, skips and reruns."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from brain_core.callback import Callback
from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.encoding import encode
from brain_core.checkpoints.hooks import find_save_hook
from brain_core.checkpoints.origins import Origins
from brain_core.distributed.group import working_alone
from brain_core.optim import is_optimizer, model_parameters_of
from brain_core.protocols import Stateful
from brain_core.state.adapters import adapter_for
from brain_core.state.attributes import Attributes, Changes
from brain_core.state.discovery import Discovery, Kind, is_data
from brain_core.state.frozen import note_frozen
from brain_core.state.snapshot import Snapshot
from brain_core.state.transaction import Transaction
from brain_core.storage_keys import by_storage_key

_ATTRIBUTES = "attributes"


class RunState:
    """Knows each part that was learnt by a fixed storage key, and copies and restores them together.

    Args:
        updater: Has the loss scale and the guards' statistics.
        hooked: The modules that save through hooks, by their paths.
        transaction: The transaction over learnt state that each window begins.

    Attributes:
        callbacks: The callbacks that have state, by storage key.
        extras: The ``callbacks`` and the ``hooked`` modules, by the names of their files in a checkpoint.
        found: By address, the objects with a ``state_dict`` that the program keeps and has not registered.
    """

    def __init__(
        self,
        discovery: Discovery,
        attributes: Attributes,
        transaction: Transaction,
        optimizers: Mapping[str, Optimizer],
        schedulers: Mapping[str, Any],
        updater: Stateful,
        hooked: Mapping[str, nn.Module],
        callbacks: Sequence[Callback],
    ) -> None:
        self.discovery = discovery
        self.attributes = attributes
        self.transaction = transaction
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._updater = updater
        self.callbacks = by_storage_key(each for each in callbacks if hasattr(each, "state_dict"))
        self.extras = {**hooked, **{f"callback_{name}": each for name, each in self.callbacks.items()}}
        self.found: dict[str, Any] = {}
        self._own_origins = Origins()
        self._rerun_progress = self.new_transaction(Kind.PROGRESS)

    @property
    def origins(self) -> Origins:
        """Knows the weights that never trained, which no snapshot copies. Our checkpointer shares its own."""
        checkpointer = self.discovery.checkpointer
        return checkpointer.origins if isinstance(checkpointer, Checkpointer) else self._own_origins

    def declared(self) -> dict[str, Any]:
        """The learnt parts that the Brain was given or has built, and the user's recoverables."""
        modules = self.discovery.modules
        parts: dict[str, Any] = {"modules": modules, "updater": self._updater}
        parts |= {f"optimizer {name}": optimizer for name, optimizer in self._optimizers.items()}
        parts |= {f"scheduler {name}": scheduler for name, scheduler in self._schedulers.items()}
        parts |= {f"hooked {name}": part for name, part in self.extras.items()}
        known = set(map(id, parts.values()))
        inside = set(map(id, tensors_of(modules)))
        for name, part in self.discovery.recoverables.items():
            tensors = tensors_of(part) if isinstance(part, nn.Module) else []
            is_covered = id(part) in known or (tensors and inside.issuperset(map(id, tensors)))
            # An object that only the checkpointer's custom hooks can save cannot be copied.
            can_be_copied = hasattr(part, "state_dict") or find_save_hook(part) is not None
            if can_be_copied and not (is_covered or is_data(part) or is_address(name)):
                parts[f"recoverable {name}"] = part
        return parts

    def learnt(self) -> dict[str, Any]:
        """The :meth:`declared` parts, and the parts that :meth:`find` has found."""
        return self.declared() | {f"recoverable {address}": part for address, part in self.found.items()}

    def find(self) -> dict[str, Any]:
        """Search the program again, and return ``found``."""
        declared = self.declared().values()
        known = {*map(id, declared), *(id(part) for name, part in self._recoverables_by_name())}
        inside = {id(each) for part in declared if isinstance(part, nn.Module) for each in tensors_of(part)}
        earlier = set(map(id, self.found.values()))
        self.found = {}
        for address, part in self.discovery.search().stateful.items():
            if id(part) in known or not is_address(address) or self.attributes.is_scratch(address):
                continue
            if isinstance(part, nn.Module):
                if not inside.issuperset(tensors := set(map(id, tensors_of(part)))):
                    self.found[address] = part
                    inside |= tensors
            elif id(part) in earlier or _can_be_stored(part):
                self.found[address] = part
        return self.found

    # Long-lived copies

    def note_frozen(self) -> None:
        """Choose the frozen weights that snapshots leave out, and copy the smallest in case they change."""
        self.find()
        parts = self.learnt()
        # A teacher or a loss network may require gradients, though no optimizer will ever change it.
        stepped = {weight for part in parts.values() if is_optimizer(part) for weight in model_parameters_of(part)}
        held = {each for part in self.found.values() if isinstance(part, nn.Module) for each in part.parameters()}
        self.origins.idle = held - stepped - set(self.discovery.modules.parameters())
        note_frozen(parts, self.origins)

    def snapshot(self, *, lend: bool = False) -> Snapshot:
        """Copy what was learnt to main memory, less the weights that have never changed. Every rank must call this."""
        self.note_frozen()
        snapshot = Snapshot.take(self.learnt(), self.origins, lend=lend)
        snapshot.states[_ATTRIBUTES] = self.attributes.changes(Kind.LEARNT)
        return snapshot

    def restore(self, snapshot: Snapshot) -> None:
        """Give each learnt part the state that the snapshot has of it. The snapshot stays good for another use."""
        parts = self.learnt()
        changes: Changes | None = snapshot.states.get(_ATTRIBUTES)
        with snapshot.in_saved_modes(parts):
            snapshot.restore(parts, self.origins)
            if changes is not None:
                self.attributes.load(changes, Kind.LEARNT)

    # Short-lived copies, in place

    def new_transaction(self, *kinds: Kind) -> Transaction:
        """A new transaction over these kinds of state, without the buffers."""
        return Transaction(self.discovery, kinds, self._optimizers)

    @contextlib.contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo the block's changes to learnt state and progress, other than to the trainable weights."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._rerun_progress.release)
            if self.transaction.buffers is not None:  # A buffer that the block makes must not outlive it.
                self.transaction.buffers.expect_changes()
            for transaction in (self.transaction, self._rerun_progress):
                transaction.begin(wide=True)
                stack.callback(transaction.undo, distrust=True)
            yield

    def _recoverables_by_name(self) -> list[tuple[str, Any]]:
        return [(name, part) for name, part in self.discovery.recoverables.items() if not is_address(name)]


def is_address(name: str) -> bool:
    """Whether a recoverable's name is that of a part which was found, and not registered by the user."""
    return name.startswith(("self.", "hparams.", "modules.", "recoverables["))


def tensors_of(module: nn.Module) -> list[Any]:
    """The module's parameters and buffers."""
    return [*module.parameters(), *module.buffers()]


def _can_be_stored(part: object) -> bool:
    """Whether the object's state can be encoded. The user did not register it, so it must not make a save fail."""
    if is_optimizer(part):
        return True
    try:
        with working_alone():
            encode(adapter_for(part).state_dict(), ())
    except Exception:
        return False
    return True
