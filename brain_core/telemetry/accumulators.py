"""Metric objects that add up over a stage, as those of torchmetrics do."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.wrappers import plain_key
from brain_core.data.batches import to_device
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.extras import imported
from brain_core.protocols import Run
from brain_core.stage import Stage
from brain_core.trees import modules_in, spell

States = list[tuple[Any, dict[str, Any]]]


def is_accumulator(value: object) -> bool:
    """Whether the value is a metric object, or a collection of them."""
    return all(callable(getattr(type(value), method, None)) for method in ("update", "compute", "reset"))


class Accumulators:
    """Computes and resets those that were given to ``log``. A skip leaves no trace in any that the Brain holds.

    Attributes:
        training: Those that a training step may add to.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._held: dict[str, Any] = {}  # By where the Brain holds them.
        self._logged: dict[Stage, dict[str, Any]] = {stage: {} for stage in Stage}
        self._computed: dict[Stage, dict[str, Any]] = {stage: {} for stage in Stage}
        self.training: list[Any] = []
        self._before_step: States = []
        self._waiting: Mapping[str, Any] = {}
        self._fed: set[int] = set()  # The ids of those that this epoch's steps have added to.
        self._attributes: dict[str, Any] = {}
        self._held_in_training: dict[str, Any] = {}

    def start_batches(self, run: Run, stage: Stage) -> None:
        """Find those that the stage's first hook has left. Training that resumes gives them their sums back."""
        holders = {"self": vars(run), "hparams": vars(run.hparams), "modules": {"": run.modules}}
        roots = [(f"{owner}/{spell(at)}", root) for owner, held in holders.items() for at, root in modules_in(held)]
        self._held = {
            f"{place}/{plain_key(root, name)}": module
            for place, root in roots
            for name, module in root.named_modules()
            if is_accumulator(module)
        }
        if stage is not Stage.TRAIN:
            return
        waiting, self._waiting = self._waiting, {}
        _put_back([(self._held[at], sums) for at, sums in waiting.get("sums", {}).items() if at in self._held])
        self._logged[stage] |= {
            name: self._held[at] for name, at in waiting.get("names", {}).items() if at in self._held
        }
        self._fed = {id(self._held[at]) for at in waiting.get("fed", ()) if at in self._held}
        self.training, self._attributes, self._held_in_training = _members(self._held), vars(run), self._held
        self._before_step = _states(self.training)

    def add(self, stage: Stage, name: str, metric: Any) -> None:
        """Have it computed at the stage's end."""
        if self._logged[stage].get(name) is not metric:
            self._logged[stage][name] = metric
            if stage is Stage.TRAIN:
                self.training = list(dict.fromkeys([*self.training, *_members({name: metric})]))

    def end_step(self, *, skipped: bool) -> None:
        """Keep or undo what the step has added."""
        if skipped:
            _put_back(self._before_step)
        self._fed |= {id(each) for each, state in self._before_step if each.update_count != state["_update_count"]}
        self._before_step = _states(self.training)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """For a pass that is not to count."""
        states = _states(_members(self._held))
        try:
            yield
        finally:
            _put_back(states)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """For an evaluation in the midst of training, which may use the same objects, or replace them."""
        logged = {*map(id, _members(self._logged[Stage.TRAIN]))}
        held, states = self._held, _states([each for each in self.training if id(each) in self._fed | logged])
        fed = {id(each) for each, _ in states}
        names = {name: each for name, each in self._attributes.items() if fed & {*map(id, _members({name: each}))}}
        for metric, _ in states:
            metric.reset()
        yield
        _put_back(states)
        self._attributes.update(names)
        self._held, self._before_step = held, _states(self.training)

    def discard(self, stage: Stage) -> None:
        """Reset those of a stage that has not come to its end."""
        self._computed[stage] |= self._logged[stage]
        self._logged[stage] = {}
        self.reset(stage)

    def compute(self, stage: Stage) -> dict[str, float]:
        """The values of those that were logged since the last call. Every rank must call this."""
        logged, self._logged[stage] = self._logged[stage], {}
        values: dict[str, float] = {}
        # Computing is a collective, and a rank that has had no batch has not logged.
        places = {name: at for own in gather_from_ranks(_places(logged, self._held)) for name, at in own.items()}
        for name, at in places.items():
            metric = self._computed[stage][name] = logged[name] if name in logged else self._held[at]
            with _once_for_each_batch(metric, self._mesh) if self._mesh.splits(stage) else _unsynced(metric):
                values |= _numbers(name, metric.compute())
        return values

    def reset(self, stage: Stage) -> None:
        """Called after the stage's last hook, which may compute them too."""
        if stage is Stage.TRAIN:
            self._before_step, self.training = [], []
        while self._computed[stage]:
            self._computed[stage].popitem()[1].reset()

    def state_dict(self) -> Mapping[str, Any]:
        """The sums of the epoch so far."""
        members = {id(metric): to_device(state, torch.device("cpu")) for metric, state in self._before_step}
        held = self._held_in_training
        sums = {at: members[id(metric)] for at, metric in held.items() if id(metric) in members}
        fed = [at for at, metric in held.items() if id(metric) in self._fed]
        return self._waiting or {"sums": sums, "fed": fed, "names": _places(self._logged[Stage.TRAIN], held)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._waiting = state


def _places(metrics: Mapping[str, Any], held: Mapping[str, Any]) -> dict[str, Any]:
    places = {id(metric): at for at, metric in held.items()}
    return {name: places.get(id(metric)) for name, metric in metrics.items()}


def _members(metrics: Mapping[str, Any]) -> list[Any]:
    """Those of torchmetrics, which say what their state is."""
    modules = (each for metric in metrics.values() if isinstance(metric, nn.Module) for each in metric.modules())
    return [each for each in dict.fromkeys(modules) if hasattr(type(each), "metric_state") and not _is_collection(each)]


def _is_collection(metric: Any) -> bool:
    return isinstance(metric, nn.ModuleDict)


def _states(metrics: list[Any]) -> States:
    """Each one's sums, with its count of updates, and with no cached result."""
    return [(it, _copied(it.metric_state) | {"_update_count": it.update_count, "_computed": None}) for it in metrics]


def _put_back(states: States) -> None:
    for metric, state in states:
        for name, value in _copied(state).items():
            setattr(metric, name, to_device(value, metric.device))


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """A tensor is added to in place. A list is appended to, and its items stay as they are."""
    return {name: value.clone() if isinstance(value, Tensor) else copy.copy(value) for name, value in state.items()}


@contextlib.contextmanager
def _unsynced(metric: Any) -> Iterator[None]:
    """Where every rank has seen all the data, a sum over the ranks would count it several times."""
    with contextlib.ExitStack() as stack:
        for each in _members({"": metric}):
            stack.callback(setattr, each, "distributed_available_fn", each.distributed_available_fn)
            each.distributed_available_fn = bool
        yield


@contextlib.contextmanager
def _once_for_each_batch(metric: Any, mesh: Mesh) -> Iterator[None]:
    """Tensor-parallel neighbours have seen the same examples."""
    gather = imported("torchmetrics.utilities.distributed", "gather_all_tensors")
    with contextlib.ExitStack() as stack:
        for each in _members({"": metric}) if mesh.ranks_per_batch > 1 else ():
            if each.dist_sync_fn is None and each.process_group is None:
                stack.callback(setattr, each, "dist_sync_fn", None)
                each.dist_sync_fn = lambda sums, group: gather(sums, group)[:: mesh.ranks_per_batch]
        yield


def _numbers(name: str, value: Any) -> dict[str, float]:
    """A collection's members, and the entries of a vector, each get a name below the metric's."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {inner: number for key, item in items for inner, number in _numbers(f"{name}/{key}", item).items()}
    return {name: float(value)}
