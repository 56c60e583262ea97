"""Norms of each parameter, its gradient and its optimizer state."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from brain_core.checkpoints.wrappers import plain_names
from brain_core.optim import model_parameters_of, parameters_of
from brain_core.protocols import Run
from brain_core.records import Update
from brain_core.telemetry.monitors.monitor import Meter, Monitor, Probes
from brain_core.telemetry.monitors.totals import nonzero_counts, squared_norms


class ParameterMonitor(Monitor):
    """Logs each trained parameter's gradient norm, weight norm, share of zero gradients and optimizer-state norms.

    All are read just before an update is applied: the gradients are unscaled and not yet clipped.

    A parameter outside ``modules`` is logged as ``<optimizer>.<index>``. With several optimizers, each one's state is
    logged as ``<optimizer>.<key>``.

    Args:
        interval: The steps between measurements.
    """

    storage_key = "ParameterMonitor"

    def __init__(self, *, interval: int = 100) -> None:
        super().__init__(interval)

    def build_meter(self, probes: Probes) -> Meter:
        return _ParameterMeter(self, probes)


class _ParameterMeter(Meter):
    def on_fit_start(self, run: Run) -> None:
        super().on_fit_start(run)
        # FSDP swaps other tensors into a module between its forward and backward passes, so look now as well.
        self._first_names = plain_names(run.modules)

    def on_update(self, run: Run, update: Update) -> None:
        for name in update.parameters:
            if name in self._optimizers and self._serve(name):
                self._writer.write(self._measure(name, plain_names(run.modules) | self._first_names, update.factor))

    def _measure(self, optimizer_name: str, names: dict[Tensor, str], factor: float) -> dict[str, float]:
        optimizer = self._optimizers[optimizer_name]
        # Two optimizers may keep state under one key for the same parameter.
        owner = f"{optimizer_name}." if len(self._optimizers) > 1 else ""
        row: dict[str, float] = {}
        normed: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}
        stepped = zip(parameters_of(optimizer), model_parameters_of(optimizer), strict=True)
        for index, (parameter, weight) in enumerate(stepped):
            if not weight.requires_grad or nn.parameter.is_lazy(weight) or not weight.numel():
                continue
            name = names.get(weight, f"{optimizer_name}.{index}")
            normed[f"params/weight_norm/{name}"] = weight
            if parameter.grad is None:
                row[f"params/grad_norm/{name}"] = 0.0
                row[f"params/zero_grad_share/{name}"] = 1.0
            else:
                normed[f"params/grad_norm/{name}"] = gradients[name] = parameter.grad
            for key, value in _statistics(getattr(optimizer, "state", {}).get(parameter, {}), parameter):
                normed[f"params/{owner}{key}_norm/{name}"] = value
        for key, square in squared_norms(normed, self._mesh).items():
            row[key] = math.sqrt(square) * (factor if key.startswith("params/grad_norm/") else 1.0)
        for name, count in nonzero_counts(gradients, self._mesh).items():
            row[f"params/zero_grad_share/{name}"] = 1 - count / gradients[name].numel()
        return row


def _statistics(state: Mapping[str, Any], parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
    """An optimizer's moments for one parameter, without its counters and quantized codes."""
    for key, value in state.items():
        is_measure = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        if is_measure and key != "step" and (value.ndim or not parameter.ndim):
            yield key, value
