"""Metric objects that add up over a stage, as those of torchmetrics do."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.wrappers import plain_key
from brain_core.data.transfer import to_device
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank
from brain_core.distributed.mesh import Mesh
from brain_core.protocols import Run
from brain_core.stage import Stage
from brain_core.state.discovery import is_accumulator
from brain_core.trees import modules_in, spell

States = list[tuple[Any, dict[str, Any]]]


class Accumulators:
    """Computes and resets the metric objects given to ``log``, and undoes what a skipped step adds to the Brain's.

    Attributes:
        training: The metric objects that a training step may add to.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._held: dict[str, Any] = {}  # By where the Brain holds them.
        self._logged: dict[Stage, dict[str, Any]] = {stage: {} for stage in Stage}
        self._computed: dict[Stage, dict[str, Any]] = {stage: {} for stage in Stage}
        self.training: list[Any] = []
        self._before_step: States = []
        self._waiting: Mapping[str, Any] = {}
        self._fed: set[int] = set()  # The ids of the metrics that this epoch's steps have added to.
        self._held_in_training: dict[str, Any] = {}

    def start_batches(self, run: Run, stage: Stage) -> None:
        """Find the metric objects after ``on_stage_start``. When training resumes, restore their saved sums."""
        holders = {"self": vars(run), "hparams": vars(run.hparams), "modules": {"": run.modules}}
        roots = [(f"{owner}/{spell(at)}", root) for owner, held in holders.items() for at, root in modules_in(held)]
        self._held = {
            f"{place}/{plain_key(root, name)}": module
            for place, root in roots
            for name, module in root.named_modules()
            if is_accumulator(module)
        }
        _sync_through_us(self._held, self._mesh)  # A hook may compute them itself.
        if stage is not Stage.TRAIN:
            return
        waiting = self._waiting
        self._waiting = {}
        _put_back([(self._held[at], sums) for at, sums in waiting.get("sums", {}).items() if at in self._held])
        self._logged[stage] |= {
            name: self._held[at] for name, at in waiting.get("names", {}).items() if at in self._held
        }
        self._fed = {id(self._held[at]) for at in waiting.get("fed", ()) if at in self._held}
        self.training = _members(self._held)
        self._held_in_training = self._held
        self._before_step = _states(self.training)

    def add(self, stage: Stage, name: str, metric: Any) -> None:
        """Have the metric computed at the stage's end."""
        if self._logged[stage].get(name) is not metric:
            self._logged[stage][name] = metric
            if stage is Stage.TRAIN:
                self.training = list(dict.fromkeys([*self.training, *_members({name: metric})]))

    def logged(self, stage: Stage) -> dict[str, Any]:
        """The metrics that are to be computed at the stage's end, by name."""
        return dict(self._logged[stage])

    def end_step(self, *, skipped: bool) -> None:
        """Keep or undo what the step has added."""
        if skipped:
            _put_back(self._before_step)
        self._fed |= {id(each) for each, state in self._before_step if each.update_count != state["_update_count"]}
        self._before_step = _states(self.training)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Undo what the block adds to the metric objects."""
        states = _states(_members(self._held))
        try:
            yield
        finally:
            _put_back(states)

    @contextlib.contextmanager
    def set_aside(self, run: Run) -> Iterator[None]:
        """Keep the training sums safe from an evaluation inside an epoch, which may reuse or replace the metrics."""
        logged = {*map(id, _members(self._logged[Stage.TRAIN]))}
        held = self._held
        states = _states([each for each in self.training if id(each) in self._fed | logged])
        fed = {id(each) for each, _ in states}
        names = {name: each for name, each in vars(run).items() if fed & {*map(id, _members({name: each}))}}
        for metric, _ in states:
            metric.reset()
        try:
            yield
        finally:
            _put_back(states)
            vars(run).update(names)
            self._held = held
            self._before_step = _states(self.training)

    def discard(self, stage: Stage) -> None:
        """Reset the metrics of an unfinished stage."""
        self._computed[stage] |= self._logged[stage]
        self._logged[stage] = {}
        self.reset(stage)

    def compute(self, stage: Stage) -> dict[str, float]:
        """The values of the metrics that were logged since the last call. Every rank must call this."""
        logged = self._logged[stage]
        self._logged[stage] = {}
        values: dict[str, float] = {}
        # Computing is a collective, and a rank that has had no batch has not logged.
        places = {name: at for own in gather_from_ranks(_places(logged, self._held)) for name, at in own.items()}
        for name, at in places.items():
            metric = self._computed[stage][name] = logged[name] if name in logged else self._held[at]
            _sync_through_us({name: metric}, self._mesh)
            with contextlib.nullcontext() if self._mesh.splits(stage) else _unsynced(metric):
                values |= _numbers(name, metric.compute())
        return values

    def reset(self, stage: Stage) -> None:
        """Reset the computed metrics. Called after ``on_stage_end``, which may compute them too."""
        if stage is Stage.TRAIN:
            self._before_step = []
            self.training = []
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
    """The torchmetrics objects in these metrics and collections. Only they expose their state."""
    modules = (each for metric in metrics.values() if isinstance(metric, nn.Module) for each in metric.modules())
    return [each for each in dict.fromkeys(modules) if hasattr(type(each), "metric_state") and not _is_collection(each)]


def _is_collection(metric: Any) -> bool:
    return isinstance(metric, nn.ModuleDict)


def _states(metrics: list[Any]) -> States:
    """Each metric's sums and update count, without its cached result."""
    return [(it, _copied(it.metric_state) | {"_update_count": it.update_count, "_computed": None}) for it in metrics]


def _put_back(states: States) -> None:
    for metric, state in states:
        for name, value in _copied(state).items():
            setattr(metric, name, to_device(value, metric.device))


def _copied(state: Mapping[str, Any]) -> dict[str, Any]:
    """Clone tensors, which are updated in place. Lists are only appended to, so a shallow copy is enough."""
    return {name: value.clone() if isinstance(value, Tensor) else copy.copy(value) for name, value in state.items()}


@contextlib.contextmanager
def _unsynced(metric: Any) -> Iterator[None]:
    """Where every rank has seen all the data, a sum over the ranks would count it several times."""
    with contextlib.ExitStack() as stack:
        for each in _members({"": metric}):
            stack.callback(setattr, each, "distributed_available_fn", each.distributed_available_fn)
            each.distributed_available_fn = bool
        yield


def _sync_through_us(metrics: Mapping[str, Any], mesh: Mesh) -> None:
    """Have the metrics gather with :class:`_Gather` from now on, unless the user has said how they are to."""
    for each in _members(metrics) if mesh.ranks > 1 else ():
        if isinstance(each.dist_sync_fn, _Gather | None) and each.process_group is None:
            each.dist_sync_fn = _Gather(mesh.ranks_per_batch)


@dataclasses.dataclass(frozen=True)
class _Gather:
    """Gathers a metric's state from one rank of each tensor-parallel group, whose ranks have seen the same examples.

    torchmetrics' own function sends the state from the device that it is on. NCCL refuses that for a metric that has
    stayed on the host, as one of text does.
    """

    ranks_per_batch: int

    def __call__(self, state: Tensor, group: object = None) -> list[Tensor]:
        parts = gather_from_ranks(state.detach().clone())[:: self.ranks_per_batch]  # A view would pickle its base.
        parts[rank() // self.ranks_per_batch] = state  # It keeps its graph, since the metric may be the loss.
        return parts


def _numbers(name: str, value: Any) -> dict[str, float]:
    """A collection's members, and the entries of a vector, each get a name below the metric's."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else value.tolist()
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {inner: number for key, item in items for inner, number in _numbers(f"{name}/{key}", item).items()}
    return {name: float(value)}
