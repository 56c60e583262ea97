"""What tells one experiment from another: the plain hparams, the modules' structure and the data.

The same command must never look like another experiment, so values that vary between its runs are left out: objects,
secrets, time stamps, and what the run itself changes.
"""

from __future__ import annotations

import argparse
import enum
import functools
import inspect
import numbers
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from brain_core.checkpoints.wrappers import plain_key, unwrap
from brain_core.computed import was_computed
from brain_core.data.fingerprint import Fingerprint, differing_parts, fingerprint
from brain_core.data.loader import innermost
from brain_core.distributed.group import is_main
from brain_core.logs import some_of
from brain_core.options import BRAIN_KEYS, SPEECHBRAIN_OPTIONS, RunOptions
from brain_core.redaction import is_secret, secrets_in
from brain_core.trees import children, is_record
from brain_core.volatile import is_volatile

#: Each setting by name, as text. It is ``None`` if it is not to be compared.
Described = dict[str, str | None]

# Other run options do not change what is learnt, or are compared where they are restored.
_OPTIONS = ("precision", "remove_vector_weight_decay")
_NOT_DESCRIBED = BRAIN_KEYS | SPEECHBRAIN_OPTIONS
# A key that names the run, and so may be new at each start.
_LABEL = re.compile(r"(^|[._])((run|job|exp|experiment|session)_?(id|name)|uu?id|time_?stamp)$", re.IGNORECASE)
_LONGEST_TEXT = 120
_MOST_ITEMS = 100
_DEPTH = 5
# Prefixes for a value that may differ between two runs of the same command.
_UNSURE = "perhaps "
_COMPUTED = "computed "
# An empty list or dict may be there to collect results.
_EMPTY_LIST = f"{_UNSURE}[]"
_EMPTY_DICT = f"{_UNSURE}{{}}"


class Difference(NamedTuple):
    """One difference between this command and the checkpoint's.

    Attributes:
        values: For a setting, the old and the new one as text.
        is_sure: False where the same command may give another value, as with a path or a value from a call.
    """

    text: str
    values: tuple[str, str] | None = None
    is_sure: bool = True
    is_data: bool = False

    def __str__(self) -> str:
        return self.text


def describe_differences(differences: Sequence[object]) -> str:
    """The first few, for a message."""
    return some_of(differences, 8, separator="; ")


class Identity:
    """Describes the experiment as a Brain's first fit or test finds it, and each fit's data.

    Args:
        callbacks: The callbacks that have state, by name.
    """

    def __init__(self, modules: nn.ModuleDict, options: RunOptions, callbacks: Mapping[str, Any]) -> None:
        self._modules = modules
        self._options = options
        self._callbacks = callbacks
        self._hparams: dict[str, Any] | None = None
        self._folders: list[Path] = []
        self._settings: dict[str, Described] = {}
        self._loaders: dict[str, Any] = {}
        self._data: dict[str, Fingerprint] = {}
        self._changing: set[str] = set()  # The paths of the parts of the data that training changes.
        self._batches: dict[str, Any] = {}
        self._saves = 0

    def note_settings(self, hparams: Mapping[str, Any], checkpointer: Any) -> None:
        """Record the hparams and modules. Only the first call counts, since hooks may change them later."""
        if self._hparams is None:
            folder = checkpointer.checkpoints_dir
            # The checkpointer leads back here.
            self._hparams = {name: object() if each is checkpointer else each for name, each in hparams.items()}
            self._folders = [Path(each).absolute() for each in (folder, self._options.output_folder) if each]
            self._settings = self._describe()

    def note_data(self, train: Any, valid: Mapping[str | None, Any], ranks: int) -> Mapping[str, Fingerprint]:
        """Fingerprint a new fit's data, and return the previous fit's fingerprints."""
        before = self._data
        first = {"validation": next(iter(valid.values()))} if valid else {}
        named = {f"{name} validation": each for name, each in valid.items() if name is not None}
        self._loaders = {"training": train, **first, **named}
        self._data = {name: fingerprint(loader) for name, loader in self._loaders.items()}
        self._batches = {"ranks": ranks, "batch_size": getattr(innermost(train), "batch_size", None)}
        self._saves = 0
        return before

    def release_data(self) -> None:
        """Drop the loaders at the end of the fit, so that their workers exit."""
        self._loaders = {}

    def has_other_validation_data(self, then: Mapping[str, Fingerprint], keys: Iterable[str]) -> bool:
        """Whether the fits' scores cannot be compared: their first sets differ, or a set that one of the keys names."""
        judged = {"validation", *(f"{key.partition('/')[0]} validation" for key in keys)}
        in_both = judged & then.keys() & self._data.keys()
        return any(self._data_difference(name, then[name]) for name in in_both)

    def differences(self, then: Mapping[str, Any], *, of_fit: bool) -> list[Difference]:
        """How this command differs from that of a checkpoint. A test may lack hparams, and has data of its own."""
        found: list[Difference] = []
        for kind, now in self._settings.items():
            old = then.get(kind, {})
            names = [*now, *(name for name in old if name not in now)] if of_fit else [n for n in now if n in old]
            pairs = {name: (old.get(name, "nothing"), now.get(name, "nothing")) for name in names}
            unknown = tuple(f"{name}." for name, pair in pairs.items() if None in pair)
            was_empty = tuple(f"{name}." for name, (before, _) in pairs.items() if before == _EMPTY_DICT)
            for name, (before, after) in pairs.items():
                if before is None or after is None or before == after or name.startswith(unknown):
                    continue
                is_said_by_its_keys = {before, after} == {_EMPTY_DICT, "nothing"}
                if not is_said_by_its_keys and (each := _difference(kind, name, before, after)):
                    found.append(each._replace(is_sure=False) if name.startswith(was_empty) else each)
        # With another number of ranks, each rank's data and batch size may differ while the totals do not.
        if of_fit and then.get("data") and then["batches"]["ranks"] == self._batches["ranks"]:
            sizes = str(then["batches"]["batch_size"]), str(self._batches["batch_size"])
            if sizes[0] != sizes[1]:
                found.append(Difference(f"the batch size from {sizes[0]} to {sizes[1]}", sizes, is_data=True))
            for name in self._data:
                if name in then["data"] and (change := self._data_difference(name, then["data"][name])):
                    found.append(Difference(change, is_data=True))
        return found

    def state_dict(self) -> dict[str, Any] | None:
        """Values that changed since the start are left out: they are state, which a later Brain may start with."""
        if self._hparams is None or not self._data or not is_main():  # Only rank 0's are compared.
            return None
        for kind, now in self._describe().items():
            first = self._settings[kind]
            changed = [name for name in first if first[name] != now.get(name)] + [n for n in now if n not in first]
            first.update(dict.fromkeys(changed))
        self._saves += 1
        if self._saves.bit_count() == 1:  # At the 1st, 2nd, 4th... save, since this takes milliseconds.
            for name, loader in self._loaders.items():
                self._changing.update(differing_parts(self._data[name], fingerprint(loader)))
        data = {
            name: {path: part for path, part in parts.items() if path not in self._changing}
            for name, parts in self._data.items()
        }
        return {**self._settings, "data": data, "batches": self._batches}

    def _data_difference(self, name: str, then: Fingerprint) -> str | None:
        now = self._data[name]
        if None not in (then["size"], now["size"]) and then["size"] != now["size"]:
            return f"the {name} data from {then['size']} to {now['size']} items"
        paths = [path for path in differing_parts(then, now) if path not in self._changing]
        return f"the {name} data, in {some_of(paths, 2)}" if paths else None

    def _describe(self) -> dict[str, Described]:
        hparams: Described = {name: as_text(getattr(self._options, name)) for name in _OPTIONS}
        own = {id(unwrap(module)) for module in self._modules.modules()} | {id(self._modules)}
        for name, value in (self._hparams or {}).items():
            if not isinstance(name, str) or name in _NOT_DESCRIBED:
                continue
            if name.startswith("_"):  # An earlier command may have had the key without the underscore.
                hparams.setdefault(name.lstrip("_"), None)
            elif was_computed(name, value):
                hparams[name] = _computed(name, value)
            else:
                hparams.update(self._flat(name, value, own))
        # In the user's own callbacks, settings cannot be told from state.
        ours = {name: each for name, each in self._callbacks.items() if type(each).__module__.startswith("brain_core.")}
        for name, callback in ours.items():
            hparams[name] = as_text({key: value for key, value in vars(callback).items() if not key.startswith("_")})
        return {"hparams": hparams, "modules": dict(self._structure("", self._modules))}

    def _flat(self, name: str, value: Any, own: Set[int], depth: int = 0) -> Iterator[tuple[str, str | None]]:
        """The plain values in one of the hparams, by dotted name. The ``own`` modules are described elsewhere."""
        if isinstance(value, functools.partial):
            yield name, getattr(value.func, "__name__", None)
            inside: Any = [*enumerate(value.args), *value.keywords.items()]
        elif isinstance(value, nn.Module) and id(value) not in own:
            yield from self._structure(name, value)
            return
        elif _has_plain_parts(value) and depth < _DEPTH:
            inside = children(value)
        else:
            yield name, self._plain(name, value)
            return
        for key, child in inside:
            yield from self._flat(f"{name}.{key}", child, own, depth + 1)

    def _structure(self, prefix: str, root: nn.Module) -> Iterator[tuple[str, str | None]]:
        """Each layer's class and plain attributes. The shapes of its weights are compared when they are loaded."""
        for key, module in root.named_modules():
            if unwrap(module) is not module or module is self._modules:
                continue
            name = ".".join(filter(None, [prefix, plain_key(root, key)]))
            # FSDP derives a class from the module's, and DDP may turn BatchNorm into SyncBatchNorm.
            kind = type(module).__name__.removeprefix("FSDP")
            yield name, "BatchNorm" if "BatchNorm" in kind else kind
            for attribute, value in vars(module).items():
                if attribute[0] == "_" or attribute == "training" or hasattr(type(module), attribute):
                    continue
                if isinstance(value, int | float | str | tuple) or _name_of(value) is not None:
                    yield f"{name}.{attribute}", self._plain(attribute, value)

    def _plain(self, name: str, value: Any) -> str | None:
        if is_secret(name.rpartition(".")[2], value) or is_volatile(value):
            return None
        if isinstance(value, list | dict) and not value:
            return _EMPTY_LIST if isinstance(value, list) else _EMPTY_DICT
        if isinstance(value, str | os.PathLike) and self._may_have_moved(str(value)):
            return f"{_UNSURE}{value}"
        if isinstance(value, str | int) and _LABEL.search(name):
            return f"{_UNSURE}{value}"
        if isinstance(value, list | tuple | Set) and value:
            items = [self._plain(name, item) for item in value] if len(value) <= _MOST_ITEMS else [None]
            if any(item is None or item.startswith(_UNSURE) for item in items):
                return None
            return _shortened(f"[{', '.join(sorted(map(str, items)) if isinstance(value, Set) else map(str, items))}]")
        return (
            as_text(value)
            if isinstance(value, str | os.PathLike | numbers.Real | enum.Enum | None)
            else _name_of(value)
        )

    def _may_have_moved(self, text: str) -> bool:
        """Whether it is an absolute path, or has to do with where the run's own folders are."""
        if os.path.isabs(text) or text.startswith("~"):
            return True
        first = Path(text).parts[:1]
        is_near = any(folder.is_relative_to(Path(*first).absolute()) for folder in self._folders)
        return bool(first) and (is_near or any(text in folder.parts[-3:] for folder in self._folders))


def _name_of(value: Any) -> str | None:
    """The name of a function, a class or a dtype, or else ``None``."""
    if isinstance(value, torch.dtype):
        return str(value)
    is_named = inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value)
    return str(value.__name__) if is_named else None


def _computed(name: str, value: Any) -> str | None:
    """A checksum of a computed value, such as a fold or job number from the environment. No record holds the value."""
    if not isinstance(value, str | int | float) or is_volatile(value) or secrets_in(name, value):
        return None
    return f"{_COMPUTED}{zlib.crc32(repr(value).encode()) % 2**16}"


def _difference(kind: str, name: str, before: str, after: str) -> Difference | None:
    if before.startswith(_COMPUTED) != after.startswith(_COMPUTED):  # A run's record has the result of some calls.
        return None
    if before.startswith(_COMPUTED):
        return Difference(f"{name}, which the file computes", (before, after), is_sure=False)
    text = f"{name} from {before.removeprefix(_UNSURE)} to {after.removeprefix(_UNSURE)}"
    is_unsure = (before.startswith(_UNSURE) and after.startswith(_UNSURE)) or before == _EMPTY_LIST
    return Difference(text, (before, after) if kind == "hparams" else None, is_sure=not is_unsure)


def _has_plain_parts(value: Any) -> bool:
    if isinstance(value, dict):
        return 0 < len(value) <= _MOST_ITEMS and all(isinstance(key, str | int) for key in value)
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_ITEMS and any(isinstance(each, dict | functools.partial) for each in value)
    return is_record(value) or isinstance(value, argparse.Namespace)


def as_text(value: Any) -> str:
    """A plain value as it is compared and shown. 1 and 1.0 are the same."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool | numbers.Integral):
        return repr(float(value)).removesuffix(".0")
    return _shortened(repr(str(value)) if isinstance(value, str | os.PathLike) else str(value))


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"{text[: _LONGEST_TEXT // 2]}... ({zlib.crc32(text.encode(errors='replace')):08x})"
