"""Putting module buffers back after a skipped update."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from brain_core.logs import logger
from brain_core.optim import model_parameters_of
from brain_core.state.norm_growth import Growth, Statistics, statistics_in
from brain_core.torch_private import BufferSlot, NormLayer, buffer_slots, foreach_copy_, version_of

# Up to this many elements, copying a buffer at each step costs less than finding out whether it changed.
_SMALL = 16_384


@dataclasses.dataclass(eq=False)
class _Slot:
    """One named buffer of one module, and its value when the window opened."""

    place: BufferSlot
    tensor: Tensor | None = None
    copy: Tensor | None = None
    version: int = 0
    seen_changing: bool = False
    changed_last_time: bool = False

    @property
    def copied_each_step(self) -> bool:
        return self.tensor is not None and (self.seen_changing or self.tensor.numel() <= _SMALL)

    def save(self) -> None:
        tensor = self.place.tensor
        self.tensor = None if tensor is None or nn.parameter.is_lazy(tensor) or tensor.is_meta else tensor
        self.copy = None
        if self.tensor is not None:
            self.version = version_of(self.tensor)
            # A large constant needs its copy only on a skip, so it need not take the accelerator's memory.
            device = self.tensor.device if self.copied_each_step else "cpu"
            self.copy = self.tensor.detach().to(device, copy=True)

    def differs(self) -> bool:
        if self.tensor is None or self.copy is None or self.tensor.layout != torch.strided:
            return False
        now = self.tensor.detach().to(self.copy.device)
        return now.shape != self.copy.shape or not bool(((now == self.copy) | now.isnan() & self.copy.isnan()).all())

    def is_finite(self) -> bool:
        now = self.place.tensor
        if now is None or nn.parameter.is_lazy(now) or now.is_meta or now.layout != torch.strided:
            return True
        return not now.is_floating_point() or bool((now.float() < torch.inf).all())  # A mask may hold -inf.

    def restore(self, distrust: bool) -> None:
        now = self.place.tensor
        if self._is_healthy_cache(now):
            return
        if self.tensor is None or self.copy is None:
            # The buffer was made in this window, so there is nothing to go back to.
            if now is not None and not (nn.parameter.is_lazy(now) or now.is_meta):
                self._unmake(distrust)
            return
        self.place.table[self.place.name] = self.tensor
        expanded = self.tensor.layout == torch.strided and 0 in self.tensor.stride()
        if self.tensor.is_inference() or (expanded and not self.differs()):
            return
        # Writing through .data leaves the version alone, so a graph that is still to be run stays valid.
        if self.tensor.shape == self.copy.shape and not expanded:
            self.tensor.data.copy_(self.copy)
        else:
            self.tensor.data = self.copy.to(self.tensor.device, copy=True)

    def _is_healthy_cache(self, now: Tensor | None) -> bool:
        """A module that grows a cache tracks its size elsewhere, and would break if the cache shrank."""
        if now is None or self.place.is_persistent:
            return False
        return (self.copy is None or now.shape != self.copy.shape) and not bool(now.isnan().any())

    def _unmake(self, distrust: bool) -> None:
        if isinstance(self.place.owner, NormLayer):
            self.place.owner.reset_running_stats()
        elif distrust or not self.is_finite():
            self.place.table[self.place.name] = None


class BufferBackup:
    """Remembers the buffers of all modules when a window opens, and restores them if its update is skipped.

    Small buffers are copied at every step, since BatchNorm changes them without a trace in their version.
    Large ones are copied once, and at every step only from when they are seen to change.
    """

    def __init__(self) -> None:
        self.modules: nn.Module = nn.Module()
        self._slots: list[_Slot] = []
        self._saves_until_survey = 0
        #: Whether the last restore has left some buffers for later.
        self.has_spared = False
        self._owners: dict[object, set[nn.Module]] = {}
        self._index()

    def watch(self, modules: nn.Module, others: Iterable[nn.Module]) -> None:
        """Cover all these modules from the next survey on."""
        self.modules = nn.ModuleList([modules, *others])

    def expect_changes(self) -> None:
        """Look for new and changing buffers at the next two saves: before a forward pass, and after one."""
        self._saves_until_survey = 2

    def save(self) -> None:
        """Remember every buffer."""
        if self._saves_until_survey:
            self._saves_until_survey -= 1
            self._survey()
        elif self._slots and not self._copy_in_place():
            for slot in self._constants:
                # One change may be a loaded checkpoint. Two in a row mean that the module writes to the buffer.
                changed = self._was_touched(slot)
                slot.seen_changing = changed and slot.changed_last_time
                slot.changed_last_time = changed
            self._save(self._slots)

    def growth(self, others: list[Statistics], *, is_first: bool) -> Tensor | None:
        """How far the statistics in buffers, and the ``others``, have moved since the save, if there are any."""
        if others:
            return Growth(others + self.statistics).largest(is_first=is_first)
        return None if self._growth is None else self._growth.largest(is_first=is_first)

    def keep(self, optimizers: Collection[Optimizer]) -> None:
        """Accept the present buffers of the modules that these optimizers train, as part of their update."""
        if self._slots:
            owned = self.trained_by(optimizers)
            self._save(slot for slot in self._slots if slot.place.owner in owned)

    def restore(self, spared: Collection[Optimizer] = (), *, distrust: bool = False) -> None:
        """Put back what was remembered.

        Finite buffers of the modules that the ``spared`` optimizers train are left for a later call: their update
        is still to come, and its graph may read them. A buffer that the window has made is kept if it is finite,
        unless there is reason to ``distrust`` it: ranks must not differ in which buffers they have.
        """
        self._drop_newcomers(all_of_them=distrust and self._saves_until_survey == 1)
        waiting = self.trained_by(spared)
        slots = [slot for slot in self._slots if slot.place.owner not in waiting or not slot.is_finite()]
        self.has_spared = len(slots) < len(self._slots)
        for slot in slots:
            if slot.copied_each_step or slot.tensor is None or self._was_touched(slot):
                slot.restore(distrust)
            elif slot.differs():
                logger.warning(
                    f"The large buffer {type(slot.place.owner).__name__}.{slot.place.name} began to change through "
                    ".data unnoticed, so it goes back to an earlier value. From now on it is saved at every step."
                )
                slot.restore(distrust)
                slot.seen_changing = True
        self._save(slots)

    def trained_by(self, optimizers: Collection[Optimizer]) -> set[nn.Module]:
        """The modules whose trainable weights all belong to these optimizers, and their submodules."""
        key = tuple(map(id, optimizers))
        if key not in self._owners:
            stepped = {parameter for optimizer in optimizers for parameter in model_parameters_of(optimizer)}
            owned = self._owners[key] = set()
            for module in self.modules.modules() if stepped else ():
                if module not in owned:
                    trained = {each for each in module.parameters() if each.requires_grad or each in stepped}
                    if trained and trained <= stepped:
                        owned.update(module.modules())
        return self._owners[key]

    def _drop_newcomers(self, *, all_of_them: bool) -> None:
        """A buffer that was registered since the last survey has no earlier value to go back to."""
        known = {(slot.place.owner, slot.place.name) for slot in self._slots}
        for place in buffer_slots(self.modules):
            if (place.owner, place.name) not in known and (all_of_them or not _Slot(place).is_finite()):
                delattr(place.owner, place.name)

    def _copy_in_place(self) -> bool:
        """The fast path of ``save``. Return False if a buffer was replaced or resized, or a constant one changed."""
        try:
            if not all(map(operator.is_, map(operator.getitem, self._tables, self._names), self._bound)):
                return False
            if any(map(self._was_touched, self._constants)):
                return False
            with torch.no_grad():
                for copies, tensors in self._batches:
                    foreach_copy_(copies, tensors)
        except (KeyError, RuntimeError):  # A buffer was deleted, or resized in place.
            return False
        return True

    @staticmethod
    def _was_touched(slot: _Slot) -> bool:
        now = slot.place.tensor
        return now is not slot.tensor or (now is not None and version_of(now) != slot.version)

    def _survey(self) -> None:
        known = {(slot.place.owner, slot.place.name): slot for slot in self._slots}
        self._slots = [known.get((place.owner, place.name)) or _Slot(place) for place in buffer_slots(self.modules)]
        self._owners.clear()
        for slot in self._slots:
            if isinstance(slot.place.owner, NormLayer):
                slot.seen_changing = True
            elif not slot.copied_each_step and not self._was_touched(slot):
                slot.seen_changing = slot.differs()
        self._save(self._slots)

    def _save(self, slots: Iterable[_Slot]) -> None:
        for slot in slots:
            if slot.copied_each_step or self._was_touched(slot):
                slot.save()
        self._index()

    def _index(self) -> None:
        self._tables: list[Any] = [slot.place.table for slot in self._slots]
        self._names = [slot.place.name for slot in self._slots]
        self._bound = [slot.tensor for slot in self._slots]
        self._constants = [slot for slot in self._slots if slot.tensor is not None and not slot.copied_each_step]
        batches: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for slot in self._slots:
            if slot.copied_each_step and slot.tensor is not None and slot.copy is not None:
                copies, tensors = batches.setdefault((slot.tensor.device, slot.tensor.dtype), ([], []))
                copies.append(slot.copy)
                tensors.append(slot.tensor)
        self._batches = list(batches.values())
        owners: dict[nn.Module, tuple[Any, dict[str, Any]]] = {}
        for slot in self._slots:
            if slot.copied_each_step:
                owners.setdefault(slot.place.owner, (slot.place.table, {}))[1][slot.place.name] = slot.copy
        self.statistics = [each for table, saved in owners.values() for each in statistics_in(table, saved)]
        self._growth = Growth(self.statistics) if self.statistics else None
