"""Autocast and the GradScaler."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from brain_core.logs import logger
from brain_core.records import StepRecord
from brain_core.spans import NOTHING
from brain_core.torch_private import GROWTH_COUNT, SCALER_DEVICE

_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


def autocast_context(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    """A reusable context for the forward pass. In fp32 it is not autocast, which costs time even when off."""
    if precision == "fp32":
        return NOTHING
    return _Autocast(device.type, _DTYPES[precision])


class _Autocast:
    """Makes a new ``torch.autocast`` on each entry, since re-entering one object leaves autocast on for good."""

    def __init__(self, device_type: str, dtype: torch.dtype) -> None:
        self._make = functools.partial(torch.autocast, device_type, dtype)
        self._entered: list[Any] = []
        self._make()  # It refuses a dtype that the device lacks.

    def __enter__(self) -> None:
        self._entered.append(self._make())
        self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def build_scaler(factory: Callable[..., Any] | None, device: torch.device, precision: str) -> GradScaler:
    """Call ``scaler_factory`` with ``device`` and ``enabled``, less whichever it has bound already."""
    arguments: dict[str, Any] = {"device": device.type, "enabled": precision == "fp16"}
    if isinstance(factory, functools.partial):
        positional = inspect.signature(factory.func).bind_partial(*factory.args).arguments
        arguments = {key: value for key, value in arguments.items() if key not in {*factory.keywords, *positional}}
    try:
        inspect.signature(factory or GradScaler).bind(**arguments)
    except TypeError as error:
        raise TypeError(f"scaler_factory must take the keywords {' and '.join(arguments)}: {error}.") from None
    scaler = (factory or GradScaler)(**arguments)
    if not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler_factory must return a torch.amp.GradScaler, but returned {scaler!r}.")
    if scaler.is_enabled() and torch.device(made_for := getattr(scaler, SCALER_DEVICE)).type != device.type:
        raise ValueError(f"scaler_factory made a GradScaler for {made_for}, but the device is {device}.")
    if precision == "fp16" and not scaler.is_enabled():
        logger.warning("scaler_factory gave a disabled GradScaler, so small fp16 gradients will round to zero.")
    return scaler


def refuse_fp16_weights(parameters: Iterable[Tensor], scaler: GradScaler) -> None:
    """Unscaled in fp16, small gradients would round to zero, which is what scaling them was to prevent."""
    if scaler.is_enabled() and any(p.dtype is torch.float16 and p.requires_grad for p in parameters):
        raise ValueError(
            "precision is fp16, and so are some trainable weights. Keep the model in fp32 (autocast does the "
            "casting), or wrap opt_class in brain_core.MasterWeights."
        )


class LossScaling:
    """Drives a GradScaler from the update's verdict.

    The updater unscales gradients itself: one pass then also corrects the accumulation weights, a skipped
    update needs no pass, and complex and sharded gradients work. So the scaler never sees the gradients, and
    is told what all ranks found.
    """

    def __init__(self, scaler: GradScaler, device: torch.device) -> None:
        self.scaler = scaler
        self._one = torch.ones((), device=device)
        self._probe = torch.zeros(1, device=device)
        self._last_overflowed = False
        self.unsettled: list[StepRecord] = []
        self._probe_optimizer = cast(Any, SimpleNamespace(param_groups=[{"params": [self._probe]}]))

    def scale(self, loss: Tensor) -> Tensor:
        """The loss times the scale."""
        return self.scaler.scale(loss)

    def current(self) -> Tensor | None:
        """The scale, on the device; ``None`` if the scaler is off."""
        return self.scale(self._one) if self.scaler.is_enabled() else None

    def note(self, record: StepRecord) -> None:
        """Record an update's outcome. The scale waits for ``settle``, since updates may share one backward pass."""
        self.unsettled.append(record)

    def settle(self) -> None:
        """Back off, or count one more clean step towards growth. If the loss was bad, and not the scale, do neither."""
        records = self.unsettled
        self.unsettled = []
        overflowed = any(each.overflowed for each in records)
        hold = not all(each.loss_is_finite for each in records)
        if not hold:
            # Nothing is magnified at a scale of 1, so one failure points to its batch. Backing off for each such
            # batch would take a healthy run's scale to the floor.
            hold = overflowed and not self._last_overflowed and (records[-1].loss_scale or 0.0) <= 1
            self._last_overflowed = overflowed
        if hold:
            self.hold()
        else:
            self._probe.grad = torch.full_like(self._probe, torch.inf if overflowed else 0.0)
            self.scaler.unscale_(self._probe_optimizer)
            self.scaler.update()

    def hold(self) -> None:
        """Reset the scaler's record of what it has unscaled, and keep its scale and its count of clean steps."""
        self.scaler.update(self.current())

    def state_dict(self) -> dict[str, Any]:
        state = self.scaler.state_dict()
        if not state:
            return {}
        return {"scale": state["scale"], "growth_count": state[GROWTH_COUNT], "overflowed": self._last_overflowed}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the scale and growth count. The settings stay those of ``scaler_factory``."""
        if state and self.scaler.is_enabled():
            self._last_overflowed = state.get("overflowed", False)
            # The scaler grows when the count equals the interval, so a count beyond it would never grow.
            count = min(state["growth_count"], self.scaler.get_growth_interval() - 1)
            self.scaler.load_state_dict({**self.scaler.state_dict(), "scale": state["scale"], GROWTH_COUNT: count})
