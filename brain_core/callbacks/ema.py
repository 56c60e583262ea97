"""An exponential moving average of the weights."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from brain_core.callback import Batches, BuiltIn
from brain_core.checkpoints.modes import in_modes, modes_of
from brain_core.checkpoints.sharded import shard_like
from brain_core.checkpoints.wrappers import plain_key, plain_names
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.guards import settings
from brain_core.logs import announce, some_of
from brain_core.optim import model_weight
from brain_core.protocols import Run
from brain_core.records import Action, Step
from brain_core.resume.marks import weight_marks
from brain_core.stage import Stage
from brain_core.torch_private import NormLayer


class EMA(BuiltIn):
    """Averages the weights that train, and has the modules hold the averages while they validate, test and predict.

    An average starts at its weight's first update, is kept in at least fp32, and moves with the applied updates of its
    own optimizer. The running statistics of normalisation layers are averaged too, so that they fit those weights.

    After a test of a checkpoint that was saved in a validation, the modules keep the averages until the next fit.
    Buffers other than normalisation statistics are the trained model's.

    Args:
        decay: How much of the average each update keeps.
        warmup: Whether the decay rises to that value, so that the average soon forgets the untrained weights.
    """

    storage_key = "EMA"

    def __init__(self, *, decay: float = 0.999, warmup: bool = True) -> None:
        self.decay = settings.positive(self, "decay", decay, most=1.0)
        if not isinstance(warmup, bool):
            raise ValueError(f"EMA's warmup must be true or false, but is {warmup!r}.")
        self.warmup = warmup
        self._averages: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}
        # While the modules hold the averages. A checkpoint from then has these too, so a resume finds its way back.
        self._trained: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}
        self._statistics: dict[str, tuple[nn.Module, str]] = {}
        # For an export: each "recoverable.key" whose average goes by another name, as that of a tied weight does.
        self._aliases: dict[str, str] | None = None
        self._was_averaged: list[bool] = []
        # Outside a fit, each weight's mark from when it was last known to go with its average.
        self._marks: dict[str, object] = {}
        self._is_in_fit = False

    def on_fit_start(self, run: Run) -> None:
        self._was_averaged = []
        self._is_in_fit = True
        self._hold(run, averaged=False)
        names = {id(tensor): name for name, tensor in self._live().items()}
        saved = _tensors_in({} if run.checkpointer is None else run.checkpointer.recoverables)
        self._aliases = {key: name for key, tensor in saved if (name := names.get(id(tensor), key)) != key}
        if not run.global_step:  # It may have served another run.
            self._averages = {}

    def on_next_fit(self, run: Run, *, starts_over: bool, has_other_scores: bool) -> None:
        self._drop_overwritten(run)

    def on_load(self, run: Run) -> None:
        if not self._is_in_fit:
            self._marks = weight_marks(run.modules)

    def before_save(self, run: Run) -> None:
        """Whoever loads a checkpoint of weights that were changed after the fit must not get the older averages."""
        if not (self._is_in_fit or self._was_averaged):
            self._drop_overwritten(run)

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        if not self._is_in_fit:
            self._drop_overwritten(run)
        self._was_averaged.append(bool(self._trained))
        self._hold(run, averaged=stage != Stage.TRAIN)

    @contextlib.contextmanager
    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> Iterator[Batches]:
        """Of a fit that a hook has called, only the batches are seen."""
        with self._holding(run, averaged=stage != Stage.TRAIN):
            yield batches

    def as_validated(self, run: Run) -> contextlib.AbstractContextManager[None]:
        return self._holding(run, averaged=True)

    @torch.no_grad()
    def on_step_end(self, run: Run, step: Step) -> None:
        if not step.applied:
            return
        by_decay: dict[float, tuple[list[Tensor], list[Tensor]]] = collections.defaultdict(lambda: ([], []))
        for name, values in self._moved_by(step).items():
            if (average := self._averages.get(name)) is None:
                self._averages[name] = values.detach().to(torch.promote_types(values.dtype, torch.float32), copy=True)
                self._counts[name] = 1
                continue
            if average.device != values.device or type(average) is not type(values.data):
                average = self._averages[name] = _placed(average, values)
            count = self._counts.get(name, run.optimizer_step - 1)
            self._counts[name] = count + 1
            averages, latest = by_decay[min(self.decay, (1 + count) / (10 + count)) if self.warmup else self.decay]
            averages.append(local_part(average))
            latest.append(local_part(values).to(average.dtype))
        for decay, (averages, latest) in by_decay.items():
            get_ema_multi_avg_fn(decay)(averages, latest, 1)

    def on_stage_end(self, run: Run, stage: Stage, metrics: Mapping[str, float], epoch: Any) -> None:
        self._hold(run, averaged=self._was_averaged.pop())
        if not self._is_in_fit:
            self._marks = weight_marks(run.modules)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._hold(run, averaged=False)
        self._is_in_fit = False
        self._marks = weight_marks(run.modules)

    def _moved_by(self, step: Step) -> dict[str, Tensor]:
        """The weights of the optimizers that have stepped, and the statistics that go with them, by name."""
        applied = (update for update in step.updates if update.verdict.action is Action.APPLY)
        stepped = {model_weight(each) for update in applied for group in update.parameters.values() for each in group}
        moved = {
            name: weight
            for name, weight in self._weights.items()
            # After a step with a closure, or one without an optimizer, nothing says which weights have moved.
            if (weight in stepped or not stepped) and (weight.requires_grad or name in self._averages)
        }
        for name, (layer, buffer) in self._statistics.items():
            weight = name.removesuffix(buffer) + "weight"
            if (layer.training or name in self._averages) and (weight in moved or weight not in self._averages):
                moved[name] = getattr(layer, buffer)
        return moved

    @contextlib.contextmanager
    def _holding(self, run: Run, *, averaged: bool) -> Iterator[None]:
        was_averaged = bool(self._trained)
        self._hold(run, averaged=averaged)
        yield
        self._hold(run, averaged=was_averaged)

    @torch.no_grad()
    def _hold(self, run: Run, *, averaged: bool) -> None:
        self._weights = {name: weight for weight, name in plain_names(run.modules).items()}
        self._statistics = dict(_statistics_of(run.modules))
        if averaged == bool(self._trained):
            return
        live = self._live()
        source = {name: each for name, each in (self._trained or self._averages).items() if name in live}
        # A layer that merges its weights for evaluation must do so with those that it is given here.
        with in_modes(run.modules, dict.fromkeys(modes_of(run.modules), True)):
            self._trained = {name: live[name].detach().clone() for name in source} if averaged else {}
            for name, values in source.items():
                live[name].copy_(_placed(values, live[name]))

    def _live(self) -> dict[str, Tensor]:
        return self._weights | {name: getattr(*place) for name, place in self._statistics.items()}

    def _drop_overwritten(self, run: Run) -> None:
        """Forget the averages of each entry of ``modules`` into which the user has put other weights."""
        now = weight_marks(run.modules)
        entries = {_entry_of(name) for name in self._averages if self._marks.get(name) != now.get(name)}
        if entries:
            announce(f"{some_of(sorted(entries))} has been given other weights, so EMA drops its averages of them.")
            self._averages = {name: each for name, each in self._averages.items() if _entry_of(name) not in entries}
            self._trained = {name: each for name, each in self._trained.items() if _entry_of(name) not in entries}

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages, "trained": self._trained, "counts": self._counts, "aliases": self._aliases}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._averages = dict(state["averages"])
        self._trained = dict(state["trained"])
        self._counts = dict(state.get("counts", {}))
        self._aliases = self._aliases if self._is_in_fit else state.get("aliases")


def _statistics_of(modules: nn.Module) -> Iterable[tuple[str, tuple[nn.Module, str]]]:
    for key, layer in modules.named_modules():
        if isinstance(layer, NormLayer) and layer.track_running_stats:
            for buffer in ("running_mean", "running_var"):
                yield f"{plain_key(modules, key)}.{buffer}", (layer, buffer)


def _tensors_in(recoverables: Mapping[str, Any]) -> Iterable[tuple[str, Tensor]]:
    for name, part in recoverables.items():
        if isinstance(part, nn.Module):
            for members in (part.named_parameters, part.named_buffers):
                yield from ((f"{name}.{plain_key(part, key)}", each) for key, each in members(remove_duplicate=False))


def _entry_of(name: str) -> str:
    return name.partition(".")[0]


def _placed(values: Tensor, weight: Tensor) -> Tensor:
    """A checkpoint gives them back whole, and on the CPU."""
    return shard_like(values, weight) if is_sharded(weight) and not is_sharded(values) else values.to(weight.device)
