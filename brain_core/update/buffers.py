"""Putting module buffers back after a skipped update."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.logs import logger

# Up to this many elements, copying a buffer at each step costs less than finding out whether it changed.
_SMALL = 16_384


@dataclasses.dataclass(eq=False)
class _Slot:
    """One named buffer of one module, and its value when the window opened."""

    module: nn.Module
    name: str
    tensor: Tensor | None = None
    copy: Tensor | None = None
    version: int = 0
    seen_changing: bool = False

    @property
    def copied_each_step(self) -> bool:
        return self.tensor is not None and (self.seen_changing or self.tensor.numel() <= _SMALL)

    def current(self) -> Tensor | None:
        table = self.module._buffers
        return table[self.name] if self.name in table else None  # noqa: SIM401 (scripted modules lack .get)

    def save(self) -> None:
        tensor = self.current()
        self.tensor = None if tensor is None or nn.parameter.is_lazy(tensor) else tensor
        self.copy = None
        if self.tensor is not None:
            self.version = self.tensor._version
            # A large constant needs its copy only on a skip, so it need not take the accelerator's memory.
            device = self.tensor.device if self.copied_each_step else "cpu"
            self.copy = self.tensor.detach().to(device, copy=True)

    def differs(self) -> bool:
        if self.tensor is None or self.copy is None or self.tensor.is_sparse:
            return False
        now = self.tensor.detach().to(self.copy.device)
        return now.shape != self.copy.shape or not bool(((now == self.copy) | now.isnan() & self.copy.isnan()).all())

    def restore(self) -> None:
        now = self.current()
        if self._is_healthy_cache(now):
            return
        if self.tensor is None or self.copy is None:
            # The buffer was made in this window, so there is nothing to go back to.
            if now is not None and not nn.parameter.is_lazy(now):
                self._unmake(now)
            return
        self.module._buffers[self.name] = self.tensor
        # Writing through .data leaves the version alone, so a graph that is still to be run stays valid.
        if self.tensor.shape == self.copy.shape:
            self.tensor.data.copy_(self.copy)
        else:
            self.tensor.data = self.copy.to(self.tensor.device, copy=True)

    def _is_healthy_cache(self, now: Tensor | None) -> bool:
        """A module that grows a cache tracks its size elsewhere, and would break if the cache shrank."""
        if now is None or self.name not in self.module._non_persistent_buffers_set:
            return False
        return (self.copy is None or now.shape != self.copy.shape) and not bool(now.isnan().any())

    def _unmake(self, now: Tensor) -> None:
        if isinstance(self.module, nn.modules.batchnorm._NormBase):
            self.module.reset_running_stats()
        elif not bool(now.isfinite().all()):
            self.module._buffers[self.name] = None


class BufferKeeper:
    """Remembers the buffers of all modules when a window opens, and restores them if its update is skipped.

    Small buffers are copied at every step, since BatchNorm changes them without a trace in their version.
    Large ones are copied once, and at every step only from when they are seen to change.
    """

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules
        self._slots: list[_Slot] = []
        self._saves_until_survey = 0
        self._index()
        #: For state outside buffers: each is called at a save, and returns the function that restores it.
        self.extras: list[Callable[[], Callable[[], None]]] = []
        self._undo_extras: list[Callable[[], None]] = []

    def expect_changes(self) -> None:
        """Look for new and changing buffers at the next two saves: before a forward pass, and after one."""
        self._saves_until_survey = 2

    def save(self) -> None:
        """Remember every buffer."""
        if self.extras:
            self._undo_extras = [save() for save in self.extras]
        if self._saves_until_survey:
            self._saves_until_survey -= 1
            self._survey()
        elif self._slots and not self._copy_in_place():
            self._save(self._slots)

    def keep(self, parameters: Collection[Tensor]) -> None:
        """Accept the present buffers of the modules that these parameters belong to, as part of their update."""
        stepped = set(parameters)
        owned: set[nn.Module] = set()
        for module in self._modules.modules():
            if module not in owned:
                trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
                if trained and stepped.issuperset(trained):
                    owned.update(module.modules())
        self._save(slot for slot in self._slots if slot.module in owned)

    def restore(self) -> None:
        """Put back what was remembered."""
        for undo in self._undo_extras:
            undo()
        for slot in self._slots:
            if slot.copied_each_step or slot.tensor is None or self._was_touched(slot):
                slot.restore()
            elif slot.differs():
                logger.warning(
                    f"The large buffer {type(slot.module).__name__}.{slot.name} began to change through .data "
                    "unnoticed, so it goes back to an earlier value. From now on it is saved at every step."
                )
                slot.restore()
                slot.seen_changing = True
        self._save(self._slots)

    def _copy_in_place(self) -> bool:
        """The fast path, which holds while every buffer is the tensor that it was."""
        try:
            if not all(map(operator.is_, map(operator.getitem, self._tables, self._names), self._bound)):
                return False
            if any(map(self._was_touched, self._constants)):
                return False
            with torch.no_grad():
                for copies, tensors in self._batches:
                    torch._foreach_copy_(copies, tensors)
        except (KeyError, RuntimeError):  # A buffer was deleted, or resized in place.
            return False
        return True

    @staticmethod
    def _was_touched(slot: _Slot) -> bool:
        now = slot.current()
        return now is not slot.tensor or (now is not None and now._version != slot.version)

    def _survey(self) -> None:
        known = {(slot.module, slot.name): slot for slot in self._slots}
        self._slots = [
            known.get((module, name)) or _Slot(module, name)
            for module in self._modules.modules()
            for name in module._buffers.keys()  # noqa: SIM118 (a scripted module's table is not iterable)
        ]
        for slot in self._slots:
            if isinstance(slot.module, nn.modules.batchnorm._NormBase):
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
        self._tables: list[Any] = [slot.module._buffers for slot in self._slots]
        self._names = [slot.name for slot in self._slots]
        self._bound = [slot.tensor for slot in self._slots]
        self._constants = [slot for slot in self._slots if slot.tensor is not None and not slot.copied_each_step]
        batches: dict[tuple[torch.device, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
        for slot in self._slots:
            if slot.copied_each_step and slot.tensor is not None and slot.copy is not None:
                copies, tensors = batches.setdefault((slot.tensor.device, slot.tensor.dtype), ([], []))
                copies.append(slot.copy)
                tensors.append(slot.tensor)
        self._batches = list(batches.values())
