"""Telling optimizers and schedulers, and an optimizer's parameters from the fp32 masters that stand in for them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.lr_scheduler import LRScheduler


def is_optimizer(value: object) -> bool:
    """Whether the value is an optimizer, or a wrapper that passes for one."""
    return hasattr(value, "param_groups") and hasattr(value, "step")


def is_schedule(value: object) -> bool:
    """Whether the value is one of torch's schedulers, is called like one, or wraps one."""
    if is_optimizer(value) or not hasattr(value, "__dict__"):
        return False
    held = vars(value).values() if hasattr(type(value), "step") and hasattr(value, "state_dict") else ()
    return "schedul" in type(value).__name__.lower() or any(isinstance(each, LRScheduler) for each in (value, *held))


def parameters_of(optimizer: Any) -> list[Tensor]:
    """The parameters of all the optimizer's groups, in the order in which its state dict numbers them."""
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def sparing_vectors(parameters: Iterable[Tensor]) -> list[dict[str, Any]]:
    """Parameter groups in which biases and the weights of norms have no weight decay."""
    vectors: list[Tensor] = []
    others: list[Tensor] = []
    for parameter in parameters:
        (vectors if not is_lazy(parameter) and parameter.ndim == 1 else others).append(parameter)
    return [group for group in ({"params": vectors, "weight_decay": 0.0}, {"params": others}) if group["params"]]


def masters_of(optimizer: Any) -> Any:
    """The optimizer's master weights, if ``MasterWeights`` built it."""
    return optimizer.__dict__.get("_masters")


def model_weight(parameter: Tensor) -> Tensor:
    """The model's own parameter, if an optimizer's is a master that stands in for it."""
    weight: Tensor = vars(parameter).get("_model_weight", parameter)
    return weight


def in_model(optimizer: Any, parameters: list[Tensor]) -> list[Tensor]:
    """Some of the optimizer's parameters, with the model's own in place of each master."""
    masters = masters_of(optimizer)
    return [masters.models.get(parameter, parameter) for parameter in parameters] if masters else parameters


def model_parameters_of(optimizer: Any) -> list[Tensor]:
    """The same for all of them."""
    return in_model(optimizer, parameters_of(optimizer))
