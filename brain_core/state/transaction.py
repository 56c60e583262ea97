"""The one way to undo a pass in place: for a skipped update, for salvage, and for the rerun of a failed step.

What never changes must cost nothing per step. So a few windows are *probes*, which back up everything and note what
the passes write to. The other windows back up only that, and the small things that are cheaper to copy than to check.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from brain_core.distributed.shards import is_fsdp_unit, is_sharded
from brain_core.optim import is_optimizer, is_schedule, model_parameters_of
from brain_core.state.backup import (
    DEEPEST,
    SMALL_BYTES,
    Backup,
    Budget,
    ContainerCopy,
    is_mutable,
    is_nonfinite,
    size_of,
)
from brain_core.state.buffers import BufferBackup
from brain_core.state.discovery import Discovery, Holder, Kind
from brain_core.state.norm_growth import Statistics, is_normalizer, statistics_in
from brain_core.torch_private import parameter_table

# After an epoch's first two windows, probes get this many times rarer each time, up to the longest gap.
_PROBE_SPACING = 8
_LONGEST_GAP = 1024
# A value with at most this many mutable parts is backed up whole, and a larger one only as deep as it has changed.
_FEW_PARTS = 64


@dataclasses.dataclass(eq=False, slots=True)
class _Slot:
    """One mutable attribute or frozen parameter, and what the probes have shown of it.

    Attributes:
        is_written: Whether a pass changes it in place, so that each window must back it up.
        is_moving: Whether anything at all changes it, as a hook does to an averaged teacher after each update.
        depth: The deepest level inside it that has changed.
        reference: Its backup from the last probe.
    """

    holder: Holder
    table: Any
    name: str
    is_written: bool = False
    is_moving: bool = False
    is_large: bool = False
    appends_only: bool = True
    depth: int = 0
    reference: Backup | None = None

    def back_up(self) -> Backup:
        depth = self.depth if self.is_large else DEEPEST
        return Backup(self.table.get(self.name), depth, appends_only=self.is_large and self.appends_only)

    def learn_from(self, backup: Backup) -> bool:
        """Note how the value has changed since the backup, and return whether it has."""
        changes = backup.changes()
        self.depth = max([self.depth, *(each.level for each in changes)])
        self.appends_only &= all(each.has_only_grown() for each in changes if type(each.value) is list)
        self.is_large |= bool(changes) and _is_large(backup)
        return bool(changes)


class Transaction:
    """Backs up one kind of state at ``begin``, and puts it back at each ``undo``. The next ``begin`` commits.

    A transaction over what was learnt also covers the buffers, if it is given a backup for them.

    Args:
        optimizers: The run's optimizers, whose parameter groups a scheduler writes to.

    Attributes:
        guards_progress: Whether to back up progress for :meth:`undo_skipped_step`. Holds the Brain until ``release``.
    """

    def __init__(
        self,
        discovery: Discovery,
        kinds: Collection[Kind],
        optimizers: Mapping[str, Optimizer],
        buffers: BufferBackup | None = None,
    ) -> None:
        self._discovery = discovery
        self._kinds = kinds
        self._optimizers = optimizers
        self.buffers = buffers
        self.is_probing = self.guards_progress = False
        self._windows = self._next_probe = 0
        self._holders: list[Holder] = []
        self._found_optimizers: list[Any] = []
        self._slots: dict[tuple[int, str], _Slot] = {}
        self._assigning: set[int] = set()  # The ids of the tables that a pass has been seen to assign to.
        self._idle_weights: set[int] = set()
        self._normalizers: set[int] = set()
        self._has_shards = False
        self._structures: list[str] = []  # Of the modules, when the probe began.
        # What each window backs up.
        self._watched: list[tuple[Holder | None, dict[str, Any]]] = []
        self._tables: list[dict[str, Any]] = []
        self._written: list[_Slot] = []
        # The backups of this window. The copies are in the order of ``_saved``.
        self._saved = self._watched
        self._copies: list[dict[str, Any]] = []
        self._backups: list[tuple[_Slot, Backup]] = []

    def expect_changes(self) -> None:
        """Probe the next two windows, as after a hook or a load that may have added or replaced state."""
        self._windows = self._next_probe = 0
        if self.buffers is not None:
            self.buffers.expect_changes()

    def begin(self, *, wide: bool = False) -> None:
        """Back up what a pass is known to write to. A ``wide`` backup has all the rest too, and takes far longer."""
        self._windows += 1
        if not wide and self._windows < self._next_probe:
            self.renew()
            return
        if self.is_probing:
            self.end_probe()
        self._back_up_all(is_probe=not wide)
        if self.buffers is not None:
            self.buffers.save()

    def renew(self) -> None:
        """Commit, and back up again without probing. A window with several updates does so after each."""
        if self.is_probing:
            self.end_probe()
        self._saved = self._watched
        self._copies = list(map(dict.copy, self._tables))
        if self._backups or self._written:
            self._back_up_written()
        if self.buffers is not None:
            self.buffers.save()

    def end_probe(self, stepped: Iterable[Tensor] = ()) -> None:
        """Note what has changed since ``begin``. An update calls this before it changes the ``stepped`` weights."""
        self.is_probing = False
        # A forward pass may write to a weight that requires gradients and gets none, as to a codebook.
        self._idle_weights |= {id(weight) for weight in stepped if weight.grad is None}
        # No undo takes a new hook away, so a flag that says "registered" must stay set too.
        keeps_flags = self._structures != self._present_structures()
        for (_, table), copy in zip(self._saved, self._copies, strict=True):
            if _has_changed(table, copy):
                self._assigning.add(id(table))
                if keeps_flags:
                    copy.update({name: value for name, value in table.items() if type(value) is bool})
        for slot, backup in self._backups:
            slot.is_written |= slot.learn_from(backup)
        self._choose_watched()
        for slot, backup in self._backups:
            if not slot.is_written:
                backup.shrink()
        self._backups = [each for each in self._backups if each[0].is_written]

    def widen(self) -> None:
        """Also back up what ``begin`` left out, at its current value. This is slow, so it is for a bad window only."""
        if self.is_probing:
            self.end_probe()
        saved = self._saved
        copies = self._copies
        backups = self._backups
        self._back_up_all(is_probe=False)
        self._saved += saved  # The earlier backups are restored last, and so win.
        self._copies += copies
        self._backups += backups

    def has_changed(self) -> bool:
        """Whether any of this kind of state has changed since ``begin``, other than the optimizers' settings."""
        for (holder, table), copy in zip(self._saved, self._copies, strict=True):
            if holder and _has_changed(table, copy) and _has_changed(holder.state_in(table), holder.state_in(copy)):
                return True
        return any(backup.has_changed() for _, backup in self._backups)

    def undo(self, *, distrust: bool = False) -> None:
        """Put back everything. It may be called again and again. ``distrust`` is as in :meth:`BufferBackup.restore`."""
        self._undo(lambda holder: holder is None or holder.kind in self._kinds)
        if self.buffers is not None:
            self.buffers.restore(distrust=distrust)

    def undo_modules(self, spared: Collection[Optimizer] = (), *, distrust: bool = False) -> None:
        """Put back the modules alone, at once, since the user's code may go on to another forward pass.

        The modules that the ``spared`` optimizers train are left for a later call, as in :meth:`BufferBackup.restore`.
        """
        assert self.buffers is not None
        waiting = self.buffers.trained_by(spared)
        self._undo(lambda holder: (module := _module_of(holder)) is not None and module not in waiting)
        self.buffers.restore(spared, distrust=distrust)
        self._mend_unwatched()

    def undo_skipped_step(self, *, has_applied: bool) -> None:
        """At the end of a window with a refused update, undo what the user's code has done in spite of the refusal.

        That is a step of a scheduler or of an averaged teacher, unless another optimizer ``has_applied`` its update.
        Progress goes on, except where it has turned NaN or infinite and would spoil every later step.
        """
        tables = zip(self._saved, self._copies, strict=True)
        changed = [holder for (holder, table), copy in tables if holder and _has_changed(table, copy)]
        if not has_applied:
            # A learning rate that a hook has set by hand in response to the skip is kept.
            moved_rates = any(is_schedule(holder.owner) for holder in changed)
            self._undo(lambda holder: moved_rates if holder is None else holder.kind is Kind.LEARNT)
        if self.buffers is not None and (self.buffers.has_spared or not has_applied):
            self.buffers.restore()
        for _, backup in self._backups:
            for each in backup.copies:
                each.restore_nonfinite()
        for (holder, table), copy in zip(self._saved, self._copies, strict=True):
            for name, before in holder.state_in(copy).items() if holder and holder in changed else ():
                if is_nonfinite(table.get(name)) and not is_nonfinite(before):
                    table[name] = before

    def commit(self, optimizers: Collection[Optimizer]) -> None:
        """Accept the present state of the modules that these optimizers train, as part of their update."""
        assert self.buffers is not None
        owned = self.buffers.trained_by(optimizers)
        stepped = {id(weight) for each in optimizers for weight in model_parameters_of(each)} if self._backups else ()
        for index, (holder, table) in enumerate(self._saved):
            if _module_of(holder) in owned:
                self._copies[index] = table.copy()
        for index, (slot, backup) in enumerate(self._backups):
            if _module_of(slot.holder) in owned or id(backup.value) in stepped:
                self._backups[index] = slot, slot.back_up()
        self.buffers.keep(optimizers)

    def excusing(self) -> Callable[[], None]:
        """Return a function that exempts from undo whatever has changed since this call, such as a loader's writes."""
        if self.is_probing:
            self.end_probe()
        tables = [table.copy() for _, table in self._saved]
        backups = [slot.back_up() for slot, _ in self._backups]

        def excuse() -> None:
            for (_, table), copy, then in zip(self._saved, self._copies, tables, strict=True):
                copy.update({name: value for name, value in table.items() if then.get(name, table) is not value})
            for index, (slot, _) in enumerate(self._backups):
                if backups[index].has_changed():
                    self._backups[index] = slot, slot.back_up()

        return excuse

    def parameters(self) -> Iterator[Tensor]:
        """The parameters of all the modules that the last search has found."""
        return iter(()) if self.buffers is None else self.buffers.modules.parameters()

    def stepped_parameters(self) -> list[Tensor]:
        """The parameters of the run's optimizers, and of any others that the last search has found."""
        optimizers = (*self._optimizers.values(), *self._found_optimizers)
        return [weight for optimizer in optimizers for weight in model_parameters_of(optimizer)]

    def norm_growth(self, *, is_first: bool) -> Tensor | None:
        """How far the statistics of normalisation layers have moved since ``begin``, if there are any."""
        assert self.buffers is not None
        if not self._normalizers:
            return self.buffers.growth([], is_first=is_first) if self.buffers.statistics else None
        in_attributes: list[Statistics] = []
        for (_, table), copy in zip(self._saved, self._copies, strict=True):
            in_attributes += statistics_in(table, copy) if id(table) in self._normalizers else ()
        return self.buffers.growth(in_attributes, is_first=is_first)

    def release(self) -> None:
        """Drop all references. They include the Brain, which would otherwise be in a reference cycle."""
        self._holders = []
        self._found_optimizers = []
        self._slots = {}
        self._assigning = set()
        self._choose_watched()
        self._saved = self._watched
        self._copies = []
        self._backups = []
        self.is_probing = False
        self.expect_changes()

    def _back_up_all(self, *, is_probe: bool) -> None:
        gap = min(self._windows * (_PROBE_SPACING - 1), _LONGEST_GAP) if is_probe and self._windows > 1 else 1
        self._next_probe = self._windows + gap
        self.is_probing = is_probe
        self._search()
        self._structures = self._present_structures() if is_probe else []
        self._saved = self._all_tables()
        self._copies = [table.copy() for _, table in self._saved]
        self._backups = []
        # What is probably constant is copied only when it is first seen, and then the smallest first.
        budget = Budget()
        for slot in sorted(self._slots.values(), key=lambda each: size_of(each.table[each.name])):
            value = slot.table[slot.name]
            earlier = slot.reference
            slot.is_moving = slot.is_moving or (earlier is not None and earlier.has_changed())
            slot.reference = Backup(value, budget=budget if earlier is None else Budget(0))
            self._backups.append((slot, slot.reference))
            if slot.is_written:
                self._backups.append((slot, slot.back_up()))
            elif slot.is_moving and not is_probe:
                self._backups.append((slot, Backup(value, budget=Budget(math.inf))))

    def _search(self) -> None:
        inventory = self._discovery.search()
        self._holders = [each for each in inventory.holders if each.kind in self._kinds]
        self._found_optimizers = [each for each in inventory.stateful.values() if is_optimizer(each)]
        self._has_shards = any(is_fsdp_unit(each.owner) for each in self._holders)
        if self.buffers is not None:
            self.buffers.watch(self._discovery.modules, inventory.other_modules)
            self._normalizers = {id(vars(each.owner)) for each in self._holders if is_normalizer(each.owner)}
            # Progress that a skipped step has turned NaN is put back too.
            progress = [each for each in inventory.holders if each.kind is Kind.PROGRESS and not each.saves_itself]
            self._holders += progress if self.guards_progress else []
        known = self._slots
        self._slots = {}
        for holder in self._holders:
            for table, name in self._mutable_places(holder):
                slot = known.get((id(holder.owner), name)) or _Slot(holder, table, name)
                slot.table = table
                self._slots[id(holder.owner), name] = slot

    def _present_structures(self) -> list[str]:
        return [each.structure() for each in self._holders if isinstance(each.owner, nn.Module)]

    def _mutable_places(self, holder: Holder) -> Iterator[tuple[Any, str]]:
        for name, value in holder.attributes().items():
            is_trained = isinstance(value, Tensor) and value.requires_grad
            if is_mutable(value) and not is_trained:
                yield vars(holder.owner), name
        table = parameter_table(module) if (module := _module_of(holder)) is not None else {}
        for name, weight in table.items():
            if weight is None or (weight.requires_grad and id(weight) not in self._idle_weights):
                continue
            # FSDP puts gathered weights in the table for a pass, and later frees their memory.
            if is_sharded(weight):
                yield {name: weight}, name
            elif not self._has_shards:
                yield table, name

    def _all_tables(self) -> list[tuple[Holder | None, dict[str, Any]]]:
        tables: list[tuple[Holder | None, dict[str, Any]]] = [(each, vars(each.owner)) for each in self._holders]
        for holder in () if self._has_shards else self._holders:
            if (module := _module_of(holder)) is not None and (weights := parameter_table(module)):
                tables.append((holder, weights))
        optimizers = {id(each): each for each in (*self._optimizers.values(), *self._found_optimizers)}
        return tables + [(None, group) for optimizer in optimizers.values() for group in optimizer.param_groups]

    def _choose_watched(self) -> None:
        def is_watched(holder: Holder | None, table: dict[str, Any]) -> bool:
            is_users = holder is None or (table is vars(holder.owner) and not holder.is_torch_layer)
            return is_users or id(table) in self._assigning

        self._watched = [each for each in self._all_tables() if is_watched(*each)]
        self._tables = [table for _, table in self._watched]
        for slot in self._slots.values():
            # A small value may first change after a warm-up, which the probes would miss. It costs little to copy.
            holder = slot.holder
            if slot.table is vars(holder.owner) and holder.address != "hparams" and slot.reference is not None:
                is_likely = (
                    holder.kind is Kind.PROGRESS or _module_of(holder) is not None or size_of(slot.reference.value)
                )
                slot.is_written |= bool(is_likely) and not _is_large(slot.reference)
        self._written = [slot for slot in self._slots.values() if slot.is_written and self._is_guarded(slot)]

    def _is_guarded(self, slot: _Slot) -> bool:
        """Of the progress that is watched only for NaN, a large container is not worth a copy at every step."""
        return slot.holder.kind in self._kinds or not slot.is_large or bool(size_of(slot.table.get(slot.name)))

    def _back_up_written(self) -> None:
        for slot, backup in self._backups:
            if slot.is_written and not slot.is_large and _is_large(backup):  # It has grown since the last probe.
                slot.learn_from(backup)
        self._backups = [(slot, slot.back_up()) for slot in self._written]

    def _undo(self, is_wanted: Callable[[Holder | None], bool]) -> None:
        if self.is_probing:
            self.end_probe()
        for (holder, table), copy in zip(self._saved, self._copies, strict=True):
            if is_wanted(holder) and _has_changed(table, copy):
                _restore_table(holder, table, copy)
        for slot, backup in self._backups:
            if is_wanted(slot.holder):
                backup.restore()

    def _mend_unwatched(self) -> None:
        """Restore a tensor that a pass began to write to after the last probe, if it is not finite: stale beats NaN."""
        for slot in self._slots.values():
            reference = None if slot.is_written or _module_of(slot.holder) is None else slot.reference
            if reference is not None and reference.has_changed() and is_nonfinite(reference.value):
                slot.is_written = True
                reference.restore()


def _has_changed(table: dict[str, Any], copy: dict[str, Any]) -> bool:
    return ContainerCopy(table, 0, copy).has_changed()


def _restore_table(holder: Holder | None, table: dict[str, Any], copy: Mapping[str, Any]) -> None:
    """Restore the table's state entries. Intercepted methods and a module's mode are not state, and are left alone."""
    is_attributes = holder is not None and table is vars(holder.owner)
    now, then = (holder.state_in(each) if holder and is_attributes else each for each in (table, copy))
    for name in now.keys() - then.keys():
        del table[name]
    table.update(then)


def _is_large(backup: Backup) -> bool:
    sizes = (
        len(each.content) * 64 if isinstance(each, ContainerCopy) else size_of(each.value) for each in backup.copies
    )
    return len(backup.copies) > _FEW_PARTS or sum(sizes) > SMALL_BYTES


def _module_of(holder: Holder | None) -> nn.Module | None:
    """The holder's module, unless that is a metric."""
    is_learnt = holder is not None and holder.kind is Kind.LEARNT
    return holder.owner if holder is not None and is_learnt and isinstance(holder.owner, nn.Module) else None
