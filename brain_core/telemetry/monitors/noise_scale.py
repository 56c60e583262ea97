"""The gradient noise scale of McCandlish et al. (2018), "An Empirical Model of Large-Batch Training".

The mean gradient ``g`` of a batch of size ``b`` has ``E|g|^2 = signal + noise / b``. Two gradients give an
estimate of each unknown, and the noise scale is the ratio of their moving averages.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.mesh import Mesh
from brain_core.distributed.shards import is_sharded
from brain_core.host import to_host
from brain_core.logs import logger
from brain_core.optim import model_parameters_of
from brain_core.protocols import Run
from brain_core.records import Update
from brain_core.spans import NOTHING, Context
from brain_core.telemetry.monitors.monitor import Meter, Monitor, Probes
from brain_core.telemetry.monitors.totals import squared_norms
from brain_core.update.gradients import tensor_norms
from brain_core.update.hand_written import HandDriver
from brain_core.update.window import Window

_SAMPLES_BEFORE_WARNING = 20


class NoiseScaleMonitor(Monitor):
    """Logs ``train/noise_scale``: the batch size, in ``batch_weight`` units, at which noise equals signal.

    With accumulation or DDP it compares the micro-batches with the whole batch, at the same weights. Otherwise
    it compares consecutive updates, which holds a copy of the gradients and reads high at a large learning rate.

    It assumes that the units are independent draws. A ``FullyShard`` run that leaves some trainable parameters whole
    compares consecutive updates.

    Args:
        interval: The steps between samples.
        decay: How much of the moving averages each sample keeps.
    """

    storage_key = "NoiseScaleMonitor"

    def __init__(self, *, interval: int = 10, decay: float = 0.95) -> None:
        super().__init__(interval)
        if not (isinstance(decay, numbers.Real) and 0 <= decay <= 1):
            raise ValueError(f"NoiseScaleMonitor's decay must be a number from 0 to 1, but is {decay!r}.")
        self.decay: float = float(decay)

    def build_meter(self, probes: Probes) -> Meter:
        return _Estimator(self, probes)


class _Sample(NamedTuple):
    signal: float
    noise: float


class _Gradient(NamedTuple):
    tensors: dict[int, Tensor]
    square: float
    size: float


class _Estimator(Meter):
    """Samples each optimizer's gradients by whichever comparison the run allows."""

    def __init__(self, monitor: NoiseScaleMonitor, probes: Probes) -> None:
        super().__init__(monitor, probes)
        self._decay = monitor.decay
        self._sums: dict[str, _Sample] = {}
        self._unresolved: collections.Counter[str] = collections.Counter()
        self._logged: set[str] = set()
        self._earlier: dict[str, _Gradient] = {}
        # For each optimizer, the raw norms that each of the window's backward passes gave.
        self._parts: dict[str, list[list[Tensor]]] = {}
        self._used: dict[str, tuple[int, int]] = {}
        self._in_pieces: set[Tensor] = set()
        weights = probes.driver.updater.layout.modules.parameters()
        kinds = {is_sharded(weight) for weight in weights if weight.requires_grad}
        several = self._mesh.data_ranks > 1
        self._sharded = True in kinds
        self._replicated = several and not self._sharded
        # A hand-written step may mix several losses. Beside shards, whole gradients are averaged at another time.
        self._can_split = not isinstance(probes.driver, HandDriver) and not (several and len(kinds) > 1)

    def during(self, span: str) -> Context:
        window = self._driver.window
        if span == "alarm":  # The squares of a divergence would swamp thousands of later samples.
            self._sums.clear()
            self._earlier.clear()
        return self._measuring(window) if span == "backward" and window and self._splits(window) else NOTHING

    def on_update(self, run: Run, update: Update) -> None:
        """Take a sample from each optimizer that is due for one."""
        window = self._driver.window
        assert window is not None
        for name, norm in update.norms.items():
            if not (size := self._batch_size(name, update.stats.weights)):
                continue
            if self._splits(window):
                sample = self._against_parts(name, window, update, size)
            elif name in self._earlier or self._is_due(name):
                sample = self._against_earlier(name, _gradients(update.parameters[name], update.factor), norm**2, size)
            else:
                continue
            if sample is not None and math.isfinite(sample.signal + sample.noise):
                self._add(name, sample)

    def state_dict(self) -> dict[str, Any]:
        """A gradient that waits for the next to be compared with is left out, and costs one sample."""
        return {**super().state_dict(), "sums": {name: tuple(sums) for name, sums in self._sums.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._sums = {name: _Sample(*sums) for name, sums in state["sums"].items()}

    def _explain_silence(self) -> None:
        """Give the reason for each metric that has had neither a value nor a warning."""
        for metric, count in self._unresolved.items():
            if metric not in self._logged and count < _SAMPLES_BEFORE_WARNING:
                _warn_of_no_signal(metric, count)
        super()._explain_silence()

    @contextlib.contextmanager
    def _measuring(self, window: Window) -> Iterator[None]:
        """Measure the gradient of a micro-batch's backward pass, if a sample is due."""
        if len(window.weights) == 1:
            self._parts = {name: [] for name in self._optimizers if self._is_due(name)}
        with contextlib.ExitStack() as stack:
            for name, parts in self._parts.items():
                weights = [each for each in model_parameters_of(self._optimizers[name]) if each.requires_grad]
                norms = _added_norms(weights, self._mesh) if self._sharded else _own_norms(weights, self._in_pieces)
                parts.append(stack.enter_context(norms))
            yield

    def _splits(self, window: Window) -> bool:
        return self._can_split and (window.size > 1 or self._replicated)

    def _batch_size(self, name: str, weights: Sequence[float]) -> float:
        """The weight, over all ranks, of the micro-batches since the optimizer's last update."""
        step = self._counters.global_step
        last_step, used = self._used.get(name, (None, 0))
        self._used[name] = step, len(weights)
        first = min(used, len(weights) - 1) if last_step == step else 0
        return self._mesh.counted_once(sum(weights[first:]))

    def _against_parts(self, name: str, window: Window, update: Update, size: float) -> _Sample | None:
        norms = self._parts.pop(name, [])
        square = update.norms[name] ** 2
        if len(norms) != len(window.weights) or window.is_rerun:
            return None
        # DDP's parts are each rank's own. Sharded gradients are averaged over the ranks in every backward pass.
        weights = window.weights if self._replicated else [total / self._mesh.ranks for total in update.stats.weights]
        parts = [(math.hypot(*to_host(raw)), weight) for raw, weight in zip(norms, weights, strict=True) if weight]
        if self._replicated:
            parts = [part for of_rank in gather_from_ranks(parts) for part in of_rank]
        if len(parts) < 2:
            return None
        self._serve(name)
        # The backward pass multiplied each part's mean gradient by its weight, and by this.
        factor = (update.record.loss_scale or 1.0) / (window.divisor or 1.0)
        mean_square = sum((raw / factor) ** 2 / weight for raw, weight in parts) / sum(weight for _, weight in parts)
        noise = (mean_square - square) * size / (len(parts) - 1)
        return _Sample(square - noise / size, noise)

    def _against_earlier(self, name: str, tensors: dict[int, Tensor], square: float, size: float) -> _Sample | None:
        earlier = self._earlier.pop(name, None)
        if self._serve(name):
            self._earlier[name] = _Gradient(_copies(tensors), square, size)
        if earlier is None:
            return None
        distance = _squared_distance(tensors, earlier.tensors, self._mesh)
        return _Sample((earlier.square + square - distance) / 2, distance / (1 / earlier.size + 1 / size))

    def _add(self, name: str, sample: _Sample) -> None:
        sums = self._sums.get(name, _Sample(0.0, 0.0))
        signal, noise = self._sums[name] = _Sample(
            self._decay * sums.signal + sample.signal, self._decay * sums.noise + sample.noise
        )
        metric = "train/noise_scale" if len(self._optimizers) == 1 else f"train/noise_scale/{name}"
        if signal > 0:
            self._writer.write({metric: max(noise, 0.0) / signal})
            self._logged.add(metric)
            return
        self._unresolved[metric] += 1
        if self._unresolved[metric] == _SAMPLES_BEFORE_WARNING:
            _warn_of_no_signal(metric, _SAMPLES_BEFORE_WARNING)


def _warn_of_no_signal(metric: str, count: int) -> None:
    logger.warning(
        f"{metric} has been left out {count} time(s), because no mean gradient showed above the noise: the noise "
        "scale is far above the batch size, or consecutive gradients oppose each other. Raise NoiseScaleMonitor's "
        "decay, or grad_accumulation_factor."
    )


def _gradients(parameters: list[Tensor], factor: float = 1.0) -> dict[int, Tensor]:
    found = {index: parameter.grad for index, parameter in enumerate(parameters) if parameter.grad is not None}
    return found if factor == 1.0 else {index: grad * factor for index, grad in found.items()}


def _copies(tensors: dict[int, Tensor]) -> dict[int, Tensor]:
    return {index: tensor.detach().clone() for index, tensor in tensors.items()}


def _squared_distance(tensors: dict[int, Tensor], copies: dict[int, Tensor], mesh: Mesh) -> float:
    """A missing gradient is zero. The copies are used up, so that memory holds one set of them at most."""
    for index, tensor in tensors.items():
        copies[index] = tensor.detach() - copies[index] if index in copies else tensor
    return sum(squared_norms(copies, mesh).values())


@contextlib.contextmanager
def _own_norms(weights: list[Tensor], in_pieces: set[Tensor]) -> Iterator[list[Tensor]]:
    """Collect the norms of the block's gradients, before they are accumulated or DDP averages them.

    A weight that reentrant checkpoints share gets its gradient in pieces, which must be summed first. The pass
    that shows this adds the weight to ``in_pieces``, and gives NaN.
    """
    norms: list[Tensor] = []
    seen: set[Tensor] = set()
    sums: dict[Tensor, Tensor] = {}

    def note(weight: Tensor, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        if weight in in_pieces:
            sums[weight] = sums[weight] + gradient.detach() if weight in sums else gradient.detach().clone()
            return
        (norm,) = tensor_norms([gradient.detach()])
        if weight in seen:
            in_pieces.add(weight)
            norm = norm * math.nan
        seen.add(weight)
        norms.append(norm)

    with contextlib.ExitStack() as hooks:
        for weight in weights:
            hooks.callback(weight.register_hook(functools.partial(note, weight)).remove)
        yield norms
    norms.extend(tensor_norms(list(sums.values())))


@contextlib.contextmanager
def _added_norms(weights: list[Tensor], mesh: Mesh) -> Iterator[list[Tensor]]:
    """Collect the norm of what the block adds to the gradients. FSDP writes them without calling any hook."""
    norms: list[Tensor] = []
    before = _copies(_gradients(weights))
    yield norms
    norms.append(torch.tensor(math.sqrt(_squared_distance(_gradients(weights), before, mesh)), dtype=torch.float64))
