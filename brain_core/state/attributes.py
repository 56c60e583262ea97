"""Saving the attributes that training has changed, wherever the program keeps them.

No ``state_dict`` holds them: a number that a hook anneals, a codebook's mean in a plain tensor, a scheduler's count.
What training never changes is not saved, and so comes from the command.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from brain_core.checkpoints.encoding import decode, encode
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.modes import has_own_train
from brain_core.distributed.group import world_size
from brain_core.logs import logger, some_of
from brain_core.state.backup import Backup, Budget, is_mutable
from brain_core.state.discovery import Discovery, Holder, Kind
from brain_core.state.entries import (
    ABSENT,
    MOST_ITEMS,
    Code,
    Entry,
    bytes_in,
    entry_for,
    has_arrays,
    holds_secret,
    is_lacking,
    is_plain,
    is_same,
    is_saved_by_key,
    is_time_of_day,
    is_unwieldy,
    restored,
)
from brain_core.torch_private import buffer_table, non_persistent_buffers
from brain_core.trees import SCALARS, expression, is_container

#: A holder's address, the name of one of its attributes, and any keys inside that.
Key = tuple[Any, ...]
#: A list of plain dicts, one for each attribute. docs/checkpoint_format.md describes them.
Changes = list[Entry]

# Every rank's changes are gathered into one file, so this is for all the ranks together.
_MOST_BYTES = 2**30
_BUFFERS = " buffers"  # Ends the address of a module's non-persistent buffers.
_ENDS = ("", _BUFFERS)
_STRUCTURE = "<hooks and children>"  # The name of a module's entry for those.


class _Place(NamedTuple):
    holder: Holder
    value: Any


class Attributes:
    """Compares each attribute with what the command built, and saves and loads the attributes that differ."""

    def __init__(self, discovery: Discovery, device: torch.device) -> None:
        self._discovery = discovery
        self._device = device
        self._first: dict[Key, Backup] = {}
        # An attribute that has changed once is saved from then on, even where it has its first value again.
        self._changed: dict[Key, Kind] = {}
        self._scratch: set[str] = set()
        self._absent: set[str] = set()
        self._named: set[str] = set()
        self._missing: dict[Key, Entry] = {}  # What the last load could not restore.
        self._builds: collections.Counter[str] = collections.Counter()  # By address, in the stages' start hooks.
        self._latest: Changes = []  # The changes in the last checkpoint that was saved or loaded.
        self._is_training = False

    def _note_first_values(self) -> None:
        """Record the current values as the ones that the command built, except where training has changed them."""
        places = self._places()
        self._first = {key: backup for key, backup in self._first.items() if key in self._changed}
        budget = Budget()
        for key, (holder, value) in places.items():
            if key not in self._changed:  # Only what was learnt is ever taken back to its first value.
                self._first[key] = _backup_of(value, budget if holder.kind is Kind.LEARNT else Budget(0))

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Track changes during a fit. A change outside a fit counts as part of what the command built."""
        self._note_first_values()
        self._is_training = True
        try:
            yield
        finally:
            self._note_changes()
            self._is_training = False

    def changes(self, *kinds: Kind) -> Changes:
        """Copies of the changed attributes of these kinds, in main memory."""
        if not self._discovery.has_brain:  # A checkpointer may outlive its Brain.
            return self._latest
        places = self._note_changes()
        wanted = [key for key, kind in self._changed.items() if kind in kinds]
        room = _MOST_BYTES // world_size()
        sizes = {key: bytes_in(places[key].value) if key in places else 0 for key in wanted}
        entries = {}
        for key in sorted(wanted, key=sizes.__getitem__):
            if key in places and not is_time_of_day(places[key].value):
                room -= sizes[key]
                entries[key] = self._entry(key, places[key], has_room=room >= 0)
            elif key not in places and key in self._first and _is_in_dict(key, places):
                entries[key] = {"is_deleted": True}
        changes = [
            {"key": encode(key, ()), "kind": self._changed[key].value, **entries[key]}
            for key in wanted
            if key in entries
        ]
        if len(kinds) == len(Kind):
            self._latest = changes
        return changes

    def changes_inside_hook(self) -> Changes:
        """For a save in an inner fit. The hook that called it is half run, so progress is the last checkpoint's."""
        return self.changes(Kind.LEARNT) + [each for each in self._latest if each["kind"] == Kind.PROGRESS.value]

    def load(self, changes: Changes, *kinds: Kind) -> None:
        """Restore the attributes of these kinds. Learnt ones that are not in ``changes`` go back to their first values.

        An object's attributes come back together or not at all: a count or a flag that says "built" would mislead
        the program if it came back without what was built.
        """
        if len(kinds) == len(Kind):
            self._latest = changes
        entries = {decode(each["key"]): each for each in changes if Kind(each["kind"]) in kinds}
        self._load(entries, lambda place: Kind.LEARNT in kinds)

    def load_with_weights(self, changes: Changes) -> None:
        """Restore only what a test needs: the attributes of modules that keep arrays in them, and modes' flags.

        Any other number on a module may be a setting for the test, as the width of a beam is.
        """
        entries = {decode(each["key"]): each for each in changes if Kind(each["kind"]) is Kind.LEARNT}
        owners = {key[0] for key, each in entries.items() if has_arrays(each)}
        wanted = {key: each for key, each in entries.items() if key[0] in owners or "training" in each}
        self._load(wanted, lambda place: bytes_in(place.value) > 0)
        self._absent = {key[0] for key in entries} - {each.address + end for each in self._holders() for end in _ENDS}

    def warn_of_missing(self) -> None:
        """Name what the last load could not restore, unless the program has built it again since."""
        places = self._places() if self._missing else {}
        live = _values_at(self._missing, places)
        names = [
            _name_of(key)
            for key, entry in self._missing.items()
            if (is_lacking(entry, live[key]) if "object" in entry else not is_same(live[key], entry.get("value")))
            and not entry.get("is_secret")
        ]
        self._missing = {}
        if names:
            logger.warning(
                f"Training had changed {some_of(names)}, which this resume cannot restore, so it may not be exact. "
                "Build objects, functions and hooks in on_fit_start, and not in a later hook."
            )

    @contextlib.contextmanager
    def counting_builds(self) -> Iterator[None]:
        """For a stage's start hook. An object or a container that it makes anew each time does not hold up a load."""
        before = self._ids(lambda value: type(value) not in SCALARS)
        yield
        after = self._ids(lambda value: type(value) not in SCALARS)
        self._builds.update(name for name, each in after.items() if before.get(name) != each)

    @contextlib.contextmanager
    def making_scratch(self) -> Iterator[None]:
        """Mark the objects that an evaluation's start hook makes, such as scorers, as scratch: it remakes them."""
        before = self.own_objects()
        yield
        self._scratch |= {address for address, each in self.own_objects().items() if before.get(address) != each}

    @contextlib.contextmanager
    def undoing_hook(self, changes: Changes) -> Iterator[None]:
        """For a hook that a resume runs again. After it, the attributes are as the checkpoint has them.

        The exception is a clock's reading, which means nothing in another process.
        """
        clocks = (time.perf_counter, time.monotonic)
        starts = [clock() for clock in clocks]
        yield
        spans = [(start, clock()) for start, clock in zip(starts, clocks, strict=True)]
        floats = {key: place.value for key, place in self._places().items() if type(place.value) is float}
        readings = {key for key, value in floats.items() if any(start <= value <= end for start, end in spans)}
        self.load([each for each in changes if decode(each["key"]) not in readings], *Kind)

    def is_scratch(self, address: str) -> bool:
        """Whether the object at that address was made under :meth:`making_scratch`, or is part of such an object."""
        return any(f"{address}.".startswith((f"{each}.", f"{each}[")) for each in self._scratch)

    def has_late_holders(self) -> bool:
        """Whether the last load had learnt state for an object that was missing then, and has been built since."""
        return bool(self._absent) and any(each.address in self._absent for each in self._holders())

    def own_objects(self) -> dict[str, int]:
        """By address, the id of each object on the Brain or in hparams that no checkpoint can build again."""
        return self._ids(_is_built)

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether any attribute has changed since this call."""
        backups = {key: _backup_of(place.value, Budget(0)) for key, place in self._places().items()}

        def has_changed() -> bool:
            places = self._places()
            return places.keys() != backups.keys() or any(_differs(backups[key], places[key].value) for key in places)

        return has_changed

    def _ids(self, is_wanted: Callable[[Any], bool]) -> dict[str, int]:
        places = self._places(lambda holder: holder.address in ("self", "hparams")).items()
        wanted = ((key, place.value) for key, place in places if is_wanted(place.value))
        return {_name_of(key): value.id if type(value) is Code else id(value) for key, value in wanted}

    def _holders(self) -> list[Holder]:
        holders = self._discovery.search().holders
        return [each for each in holders if not (each.saves_itself or self.is_scratch(each.address))]

    def _places(self, is_wanted: Callable[[Holder], bool] = bool) -> dict[Key, _Place]:
        places: dict[Key, _Place] = {}
        for holder in filter(is_wanted, self._holders()):
            for name, value in holder.attributes().items():
                self._add_place(places, (holder.address, name), _Place(holder, value))
            for name, function in holder.functions().items():
                code = Code(getattr(function, "__qualname__", type(function).__name__), id(function))
                self._add_place(places, (holder.address, name), _Place(holder, code))
            if isinstance(holder.owner, nn.Module):
                places[holder.address, _STRUCTURE] = _Place(holder, Code(holder.structure()))
                for name, value in non_persistent_buffers(holder.owner).items():
                    self._add_place(places, (holder.address + _BUFFERS, name), _Place(holder, value))
        return places

    def _add_place(self, places: dict[Key, _Place], key: Key, place: _Place) -> None:
        holder, value = place
        is_activation = isinstance(value, Tensor) and value.requires_grad
        if is_activation or (self._scratch and _name_of(key) in self._scratch):
            return
        places[key] = place
        for inner, item in value.items() if is_saved_by_key(value) and len(key) < 6 else ():
            self._add_place(places, (*key, inner), _Place(holder, item))

    def _note_changes(self) -> dict[Key, _Place]:
        places = self._places()
        if self._is_training:
            for key, (holder, value) in places.items():
                if key not in self._changed and (key not in self._first or _differs(self._first[key], value)):
                    self._changed[key] = holder.kind
            for key in self._first.keys() - places.keys() - self._changed.keys():
                if _is_in_dict(key, places):
                    self._changed[key] = places[key[:-1]].holder.kind
        return places

    def _entry(self, key: Key, place: _Place, *, has_room: bool) -> Entry:
        holder, value = place
        first = self._first.get(key)
        is_itself = first is not None and _is_itself(first, value)
        first_items = first.copies[0].content if first and is_itself and type(value) is list else None
        entry = entry_for(str(key[-1]), value, first_items, has_room=has_room)
        name = _name_of(key)
        if "object" in entry:
            entry["builds"] = max(self._builds[name], entry.get("is_secret", 0))
        else:
            entry["in_place"] = is_itself
        if first is not None and type(first.value) in SCALARS and not holds_secret(str(key[-1]), first.value):
            entry["first"] = first.value
        if type(value) is bool and has_own_train(holder.owner):
            entry["training"] = holder.owner.training
        is_private = key[1].startswith("_") and holder.address != "self"
        if entry.get("is_lost") and not (entry["builds"] or is_private or name in self._named):
            self._named.add(name)
            cause = (
                "holds objects that cannot be stored"
                if has_room and not is_unwieldy(value)
                else "is too large to store unasked"
            )
            logger.warning(
                f"Training changes {name}, which {cause}, so a resume does not restore it. If that matters, keep it "
                "in an object with state_dict and load_state_dict."
            )
        return entry

    def _load(self, entries: dict[Key, Entry], is_reset: Callable[[_Place], bool]) -> None:
        if not self._is_training:
            self._note_first_values()
        places = self._note_changes()
        holders = {each.address + end: each for each in self._holders() for end in _ENDS}
        self._absent = {key[0] for key, each in entries.items() if Kind(each["kind"]) is Kind.LEARNT} - holders.keys()
        later = [key for key, kind in self._changed.items() if kind is Kind.LEARNT and key not in entries]
        later = [key for key in later if key[0] in holders and is_reset(places.get(key, _Place(holders[key[0]], None)))]
        entries = {key: each for key, each in entries.items() if key[0] in holders and not self._is_set_anew(key, each)}

        # What the program has built since cannot be taken away, any more than what it has not built can be made.
        surplus = [key for key in later if key in places and _is_built(places[key].value)]
        live = _values_at(entries, places)
        self._missing = {key: each for key, each in entries.items() if is_lacking(each, live[key])}
        builds = {key: each.get("builds", 0) for key, each in self._missing.items()}
        incomplete = {key[0] for key in surplus} | {key[0] for key, count in builds.items() if not count}
        # A flag may stand for something that another object holds, as a hook on a layer.
        withholds_flags = any(count < 2 for count in builds.values()) or any(key[1] == _STRUCTURE for key in surplus)

        for key in later:
            is_flag = key in places and type(places[key].value) is bool
            if key[0] not in incomplete and not (is_flag and withholds_flags):
                self._reset(holders[key[0]], key)
        for key, entry in entries.items():
            holder = holders[key[0]]
            self._changed[key] = Kind(entry["kind"])
            if "object" in entry:
                self._builds |= {_name_of(key): entry.get("builds", 0)}
            if "training" in entry and entry["training"] != holder.owner.training:
                continue  # It was loaded with the weights, in their mode, and the layer's train() has run since.
            is_withheld = key[0] in incomplete or (withholds_flags and type(entry.get("value")) is bool)
            if "object" not in entry and (key in self._missing or is_withheld or not self._put(holder, key, entry)):
                self._missing[key] = entry

    def _is_set_anew(self, key: Key, entry: Entry) -> bool:
        """Whether the command now gives this scalar another initial value, which then wins over the saved one."""
        first = self._first.get(key)
        if first is None or "first" not in entry or type(first.value) not in SCALARS:
            return False
        return not any(is_same(first.value, each) for each in (entry["first"], entry.get("value")))

    def _put(self, holder: Holder, key: Key, entry: Entry) -> bool:
        if (table := _table_of(holder, key)) is None:
            return False
        if entry.get("is_deleted"):
            table.pop(key[-1], None)
            return True
        live = table.get(key[-1], ABSENT)
        if "items" in entry and (first := self._first.get(key)) and first.value is live:
            first.copies[0].restore()  # The entry leaves out the items that had their first values.
        try:
            value = restored(entry, live, self._device)
        except CheckpointError:
            return False
        if key[0].endswith(_BUFFERS) and live is ABSENT:
            holder.owner.register_buffer(key[-1], value, persistent=False)
        else:
            table[key[-1]] = value
        return True

    def _reset(self, holder: Holder, key: Key) -> None:
        if (table := _table_of(holder, key)) is None:
            return
        if (first := self._first.get(key)) is None:
            table.pop(key[-1], None)
        elif type(first.value) not in (_Identity, Code) and first.restore():
            table[key[-1]] = first.value


class _Identity(NamedTuple):
    """Stands for an object or a small dict, since a real reference could keep the Brain or its checkpointer alive."""

    id: int
    kind: type


def _backup_of(value: Any, budget: Budget) -> Backup:
    is_data = not is_saved_by_key(value) and (type(value) is Code or is_mutable(value) or is_plain(value))
    return Backup(value, budget=budget) if is_data else Backup(_Identity(id(value), type(value)))


def _is_itself(first: Backup, value: Any) -> bool:
    return first.value == _Identity(id(value), type(value)) if type(first.value) is _Identity else first.value is value


def _differs(first: Backup, value: Any) -> bool:
    if type(first.value) is Code:
        return bool(type(value) is not Code or first.value != value)
    if type(first.value) is not _Identity:
        return not is_same(first.value, value) or first.has_changed()
    return not is_saved_by_key(value) if first.value.kind is dict else not _is_itself(first, value)


def _values_at(keys: Iterable[Key], places: Mapping[Key, _Place]) -> dict[Key, Any]:
    return {key: places[key].value if key in places else ABSENT for key in keys}


def _is_in_dict(key: Key, places: Mapping[Key, _Place]) -> bool:
    return key[:-1] in places and is_saved_by_key(places[key[:-1]].value)


def _is_built(value: Any) -> bool:
    """Whether the value is an object that only the program can make. A long container is taken for data, unread."""
    return not (is_saved_by_key(value) or (is_container(value) and len(value) > MOST_ITEMS) or is_plain(value))


def _table_of(holder: Holder, key: Key) -> Any:
    table: Any = buffer_table(holder.owner) if key[0].endswith(_BUFFERS) else vars(holder.owner)
    for name in key[1:-1]:
        if not isinstance(table := table.get(name), dict):
            return None
    return table


def _name_of(key: Key) -> str:
    return expression(f"{key[0].removesuffix(_BUFFERS)}.{key[1]}", key[2:])
