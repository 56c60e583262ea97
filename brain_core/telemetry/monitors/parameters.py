"""Norms of each parameter, its gradient and its optimizer state."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from brain_core.checkpoints.wrappers import unwrap
from brain_core.telemetry.monitors.monitor import Monitor, Schedule, listed
from brain_core.telemetry.monitors.totals import nonzero_counts, squared_norms
from brain_core.torch_private import CHECKPOINTED
from brain_core.update.masters import model_parameters_of

if TYPE_CHECKING:
    from brain_core.core import Core


class ParameterMonitor(Monitor):
    """Logs each trained parameter's gradient norm, weight norm, share of zero gradients and optimizer-state norms.

    All are read just before an update is applied: the gradients are unscaled and not yet clipped.

    Args:
        interval: The steps between measurements.
    """

    def __init__(self, *, interval: int = 100) -> None:
        super().__init__(interval)

    @contextlib.contextmanager
    def _watch(self, core: Core) -> Iterator[None]:
        # FSDP swaps other tensors into a module between its forward and backward passes, so look now as well.
        names = _names(core.layout.modules)
        with (
            self._scheduled(core) as schedule,
            listed(core.updater.observers, functools.partial(_observe, core, schedule, names)),
        ):
            yield


def _observe(
    core: Core,
    schedule: Schedule,
    names: dict[Tensor, str],
    record: object,
    parameters: dict[str, list[Tensor]],
    norms: object,
) -> None:
    for optimizer_name, stepped in parameters.items():
        if schedule.is_due(optimizer_name):
            schedule.serve(optimizer_name)
            core.metrics.put(_measure(core, optimizer_name, stepped, _names(core.layout.modules) | names))


def _measure(core: Core, optimizer_name: str, stepped: list[Tensor], names: dict[Tensor, str]) -> dict[str, float]:
    optimizer = core.optimizers.named[optimizer_name]
    # Two optimizers may keep state under one key for the same parameter.
    owner = f"{optimizer_name}." if len(core.optimizers.named) > 1 else ""
    row: dict[str, float] = {}
    normed: dict[str, Tensor] = {}
    gradients: dict[str, Tensor] = {}
    for index, (parameter, weight) in enumerate(zip(stepped, model_parameters_of(optimizer), strict=True)):
        if not weight.requires_grad or nn.parameter.is_lazy(weight) or not weight.numel():
            continue
        name = names.get(weight, f"{optimizer_name}.{index}")
        normed[f"params/weight_norm/{name}"] = weight
        if parameter.grad is None:
            row[f"params/grad_norm/{name}"], row[f"params/zero_grad_share/{name}"] = 0.0, 1.0
        else:
            normed[f"params/grad_norm/{name}"] = gradients[name] = parameter.grad
        for key, value in _statistics(getattr(optimizer, "state", {}).get(parameter, {}), parameter):
            normed[f"params/{owner}{key}_norm/{name}"] = value
    for key, square in squared_norms(normed, core.layout.mesh).items():
        row[key] = math.sqrt(square)
    for name, count in nonzero_counts(gradients, core.layout.mesh).items():
        row[f"params/zero_grad_share/{name}"] = 1 - count / gradients[name].numel()
    return row


def _statistics(state: Mapping[str, Any], parameter: Tensor) -> Iterator[tuple[str, Tensor]]:
    """An optimizer's moments for one parameter, without its counters and quantized codes."""
    for key, value in state.items():
        is_measure = isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
        if is_measure and key != "step" and (value.ndim or not parameter.ndim):
            yield key, value


def _names(module: nn.Module, prefix: str = "") -> dict[Tensor, str]:
    """Each parameter's first name, as it was before DDP, compilation or checkpointing wrapped anything."""
    names: dict[Tensor, str] = {value: prefix + name for name, value in module.named_parameters(recurse=False)}
    for name, child in module.named_children():
        wraps = unwrap(module) is not module or name == CHECKPOINTED
        for parameter, full_name in _names(child, prefix if wraps else f"{prefix}{name}.").items():
            names.setdefault(parameter, full_name)
    return names
