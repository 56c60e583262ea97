"""Finding the state that a program keeps: in the modules, in hparams, on the Brain and among the recoverables.

Skips, reruns, rollbacks and checkpoints all work from this one search. docs/state.md has the table of what each does.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import itertools
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, cast

from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils.data import DataLoader, Dataset, Sampler

from brain_core.checkpoints.manifest import BRAIN, REFERENCE
from brain_core.checkpoints.wrappers import plain_key, unwrap
from brain_core.optim import is_optimizer, is_schedule
from brain_core.options import BRAIN_KEYS
from brain_core.torch_private import hooks_of
from brain_core.trees import SCALARS, children, expression

# A longer container is data, and is not searched for modules and objects.
_LONGEST = 1000
_DEEPEST = 4
_MODULE_INTERNALS = frozenset(vars(nn.Module())) | {"_compiled_call_impl"}
# The Brain manages these attributes itself.
_BRAIN_INTERNALS = frozenset(
    {"hparams", "opt_class", "optimizers_dict", "training_ctx", "evaluation_ctx", "should_step", "train_sampler"}
    | {"rank", "device_type", "raw_modules", "tqdm_barcolor", "distributed_launch"}
)
# An object that holds anything from these packages stands for something outside the process, as a logger's client does.
_HANDLES = frozenset({"io", "thread", "threading", "socket", "ssl", "multiprocessing", "queue", "sqlite3", "tempfile"})


class Kind(enum.Enum):
    """What a piece of state is. Anything that training never changes is a constant, whatever its kind."""

    LEARNT = "learnt"  #: Held by a module, a scheduler or another object with a ``state_dict``.
    PROGRESS = "progress"  #: Held by the Brain, by hparams or by a plain object.


@dataclasses.dataclass(eq=False, slots=True)
class Holder:
    """An object whose attributes may be state.

    Attributes:
        address: The expression that reaches the object, as in ``hparams.teacher.head``. It is a storage key.
        ignored: The attributes that belong to torch or to the Brain.
        saves_itself: Whether the object's own ``state_dict``, or the metrics, keep it in checkpoints.
    """

    address: str
    owner: Any
    kind: Kind
    ignored: Collection[str] = ()
    saves_itself: bool = False

    @property
    def is_torch_layer(self) -> bool:
        """Whether the object is one of torch's own layers, whose forward passes assign no attributes."""
        return type(self.owner).__module__.startswith(("torch.nn.", "torch.jit."))

    def attributes(self) -> dict[str, Any]:
        """The object's attributes that may be state, by name."""
        return self.state_in(vars(self.owner))

    def state_in(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Like :meth:`attributes`, but from a copy of the object's ``__dict__``."""
        return {name: value for name, value in self._visible(table) if not _is_function(value)}

    def functions(self) -> dict[str, Any]:
        """The attributes that hold functions, other than those that wrap a method."""
        found = ((name, value) for name, value in self._visible(vars(self.owner)) if _is_function(value))
        return {name: value for name, value in found if not callable(getattr(type(self.owner), name, None))}

    def structure(self) -> str:
        """For a module, its children's names and the number of the program's hooks on it and on its parameters."""
        makers = (str(getattr(getattr(hook, "func", hook), "__module__", "")) for hook in hooks_of(self.owner))
        hooks = sum(not maker.startswith(("torch.", "brain_core.")) for maker in makers)
        children = () if self.address == "modules" else sorted(name for name, _ in self.owner.named_children())
        return f"{hooks} hooks; {' '.join(children)}"

    def _visible(self, table: Mapping[str, Any]) -> list[tuple[str, Any]]:
        hidden = "_" if self.is_torch_layer or self.address == "hparams" else "_Brain__"
        names = itertools.filterfalse(self.ignored.__contains__, table)
        return [(name, table[name]) for name in names if isinstance(name, str) and not name.startswith(hidden)]


@dataclasses.dataclass
class Inventory:
    """What one search has found.

    Attributes:
        holders: Every module and plain object, each once, after the Brain's modules in their order.
        stateful: By address, the outermost objects outside the Brain's modules that have a ``state_dict``, other than
            schedulers: a teacher, an optimizer, a GradScaler.
        other_modules: The outermost modules outside the Brain's, those inside a stateful object included.
    """

    holders: list[Holder] = dataclasses.field(default_factory=list)
    stateful: dict[str, Any] = dataclasses.field(default_factory=dict)
    other_modules: list[nn.Module] = dataclasses.field(default_factory=list)


class Discovery:
    """Searches one Brain for state. It keeps neither the Brain nor the checkpointer alive, since both lead to it.

    Attributes:
        modules: The Brain's modules.
    """

    def __init__(self, brain: weakref.ref[Any], modules: nn.ModuleDict) -> None:
        self._brain = brain
        self.modules = modules
        self._checkpointer: weakref.ref[Any] | None = None
        self._data: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    @property
    def checkpointer(self) -> Any:
        """The run's checkpointer, if it has one."""
        return self._checkpointer and self._checkpointer()

    @checkpointer.setter
    def checkpointer(self, checkpointer: Any) -> None:
        self._checkpointer = None if checkpointer is None else weakref.ref(checkpointer)

    @property
    def recoverables(self) -> dict[str, Any]:
        """The checkpointer's recoverables, without the Brain's own entries."""
        recoverables = getattr(self.checkpointer, "recoverables", {})
        return {name: part for name, part in recoverables.items() if name not in (BRAIN, REFERENCE)}

    @property
    def has_brain(self) -> bool:
        """False once the program has dropped the Brain, and kept only its checkpointer."""
        return self._brain() is not None

    def note_data(self, parts: Iterable[Any]) -> None:
        """Leave these data objects out of every search, whatever their classes: the loop saves their position."""
        self._data.update({id(part): part for part in parts if hasattr(part, "__weakref__")})

    def search(self) -> Inventory:
        """Look everywhere now. A hook may add an object at any time."""
        recoverables = self.recoverables
        search = _Search({id(unwrap(each)) for each in recoverables.values()}, set(self._data))
        search.add_module("modules", self.modules)
        if (brain := self._brain()) is not None:
            roots = [Holder("self", brain, Kind.PROGRESS, _BRAIN_INTERNALS)]
            if hasattr(brain.hparams, "__dict__"):
                roots.insert(0, Holder("hparams", brain.hparams, Kind.PROGRESS, BRAIN_KEYS))
            search.seen.update(id(each.owner) for each in roots)
            for holder in roots:
                search.add_holder(holder, 0)
        for name, part in recoverables.items():
            search.visit(expression("recoverables", (name,)), part, Kind.LEARNT, 0)
        search.look_inside_savers()
        return search.found


class _Search:
    def __init__(self, registered: set[int], data: set[int]) -> None:
        self._registered = registered
        self.seen = set(data)
        self.found = Inventory()
        self._savers: list[tuple[Holder, int]] = []
        self._is_in_saver = False

    def add_holder(self, holder: Holder, depth: int) -> None:
        self.found.holders.append(holder)
        if not holder.saves_itself or self._is_in_saver:
            holder.saves_itself = self._is_in_saver
            self._look_inside(holder, depth)
        elif holder.kind is Kind.LEARNT:
            self._savers.append((holder, depth))

    def look_inside_savers(self) -> None:
        """Search inside objects that save themselves. A skip undoes what is found there, but the object saves it."""
        stateful = dict(self.found.stateful)
        self._is_in_saver = True
        for holder, depth in self._savers:
            self._look_inside(holder, depth)
        self.found.stateful = stateful

    def _look_inside(self, holder: Holder, depth: int) -> None:
        for name, value in holder.attributes().items() if depth < _DEEPEST else ():
            if type(value) not in SCALARS:
                self.visit(f"{holder.address}.{name}", value, holder.kind, depth + 1)

    def add_module(self, address: str, root: nn.Module) -> None:
        new = [(key, each) for key, each in root.named_modules() if id(each) not in self.seen]
        self.seen.update(id(each) for _, each in new)
        for key, module in new:
            is_lazy = isinstance(module, LazyModuleMixin) and cast(Any, module).has_uninitialized_params()
            if unwrap(module) is module and not is_lazy:
                is_metric = is_accumulator(module)
                path = f"{address}.{plain_key(root, key)}".rstrip(".")
                kind = Kind.PROGRESS if is_metric else Kind.LEARNT
                self.add_holder(Holder(path, module, kind, _MODULE_INTERNALS, saves_itself=is_metric), 1)

    def visit(self, address: str, value: Any, kind: Kind, depth: int) -> None:
        if isinstance(value, Tensor) or id(value) in self.seen:
            return
        if isinstance(value, nn.Module):
            self.found.stateful[address] = value
            self.found.other_modules.append(value)
            self.add_module(address, value)
            return
        self.seen.add(id(value))
        if isinstance(value, dict | list | tuple):
            for key, item in children(value) if len(value) <= _LONGEST and depth < _DEEPEST else ():
                if type(item) not in SCALARS:
                    self.visit(expression(address, (key,)), item, kind, depth + 1)
        elif is_optimizer(value) or isinstance(value, GradScaler):  # A skip must not undo a scaler's back-off.
            self.found.stateful[address] = value
        elif _is_the_programs(value):
            self._add_object(address, value, kind, depth)

    def _add_object(self, address: str, value: Any, kind: Kind, depth: int) -> None:
        is_registered = id(value) in self._registered
        is_plain = _is_plain_object(value)
        has_state_dict = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
        # A scheduler's state dict has its settings too, so only the attributes that have changed are saved.
        saves_itself = is_registered or (has_state_dict and not (is_plain and is_schedule(value)))
        if saves_itself and has_state_dict:
            self.found.stateful[address] = value
        if is_plain:
            is_learnt = saves_itself or is_schedule(value)
            self.add_holder(Holder(address, value, Kind.LEARNT if is_learnt else kind, (), saves_itself), depth)


def is_accumulator(value: object) -> bool:
    """Whether the value is a metric object, as those of torchmetrics are, or a collection of them."""
    kind = type(value)
    return hasattr(kind, "compute") and all(callable(getattr(kind, name, None)) for name in ("update", "reset"))


def is_data(value: object) -> bool:
    """Whether the value is a data set, a loader, a sampler or an epoch counter, whose position the loop keeps."""
    is_iterable = hasattr(type(value), "__iter__") and not isinstance(value, nn.Module)
    return is_iterable or isinstance(value, DataLoader | Dataset | Sampler)


def _is_function(value: object) -> bool:
    return callable(value) and not (hasattr(type(value), "state_dict") or is_schedule(value))


def _is_the_programs(value: object) -> bool:
    """Whether the value is an object of the program's, as opposed to code, data or a part of the Brain or of torch."""
    if str(type(value).__module__).startswith("torch.") and not hasattr(type(value), "state_dict"):
        return False  # Such as the bookkeeping that FSDP keeps in a module's attributes.
    packages = {each.__module__.partition(".")[0] for each in type(value).__mro__ if isinstance(each.__module__, str)}
    is_code = isinstance(value, type | types.ModuleType | enum.Enum)
    return packages.isdisjoint({"brain_core", "logging"}) and not (is_code or is_data(value))


def _is_plain_object(value: object) -> bool:
    """Whether its attributes are all that there is to the object: it has no native part, file, thread or lock."""
    is_python = type(value).__new__ is object.__new__ or isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if not (is_python and hasattr(value, "__dict__")):
        return False
    return not any(str(type(each).__module__).lstrip("_").partition(".")[0] in _HANDLES for each in _inside(value))


def _inside(root: object) -> Iterator[object]:
    level: Iterable[Any] = [root]
    seen = set()
    for _ in range(_DEEPEST + 1):
        inner = []
        for value in level:
            yield value
            if id(value) in seen or isinstance(value, Tensor | nn.Module) or is_optimizer(value):
                continue
            seen.add(id(value))
            is_short = isinstance(value, dict | list | tuple) and len(value) <= 32
            if is_short or (_is_the_programs(value) and hasattr(value, "__dict__")):
                inner += [item for _, item in children(value) if type(item) not in SCALARS]
        level = inner
