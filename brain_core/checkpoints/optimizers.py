"""An optimizer's state, tied to its parameters' names and not to their order, and kept in its own dtypes."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.wrappers import plain_key
from brain_core.distributed.group import is_main
from brain_core.optim import masters_of, model_parameters_of, parameters_of
from brain_core.trees import replaced, tensors

#: The key under which a saved state lists each parameter's name and dtype.
LABELS = "__parameters__"


def names_in(recoverables: Mapping[str, Any]) -> dict[Tensor, str]:
    """A name for each parameter of the modules. A tied one gets the same, whatever the order of its holders."""
    found: dict[Tensor, list[str]] = {}
    for prefix, module in recoverables.items():
        for key, parameter in module.named_parameters(remove_duplicate=False) if isinstance(module, nn.Module) else ():
            found.setdefault(parameter, []).append(f"{prefix}.{plain_key(module, key)}")
    return {parameter: min(names) for parameter, names in found.items()}


def names_of(optimizer: Any, names: Mapping[Tensor, str]) -> list[str]:
    """The name of each of the optimizer's parameters. One that has none goes by its place."""
    return [names.get(parameter, f"#{index}") for index, parameter in enumerate(model_parameters_of(optimizer))]


def own_state(optimizer: Any) -> Any:
    """The state dict, or of a ``ZeroRedundancyOptimizer`` this rank's part of it."""
    if not is_partitioned(optimizer):
        return optimizer.state_dict()
    held = optimizer.optim.state
    state = {index: held[each] for index, each in enumerate(parameters_of(optimizer)) if each in held}
    return {"state": state, "param_groups": torch.optim.Optimizer.state_dict(optimizer)["param_groups"]}


def whole_state(optimizer: Any, names: Mapping[Tensor, str]) -> Any:
    """The state to save, which only rank 0 is sure to get. Every rank must call this."""
    if is_partitioned(optimizer):
        optimizer.consolidate_state_dict()
        if not is_main():
            return {}
    if not is_standard(state := optimizer.state_dict()):
        return state
    dtypes = [parameter.dtype for parameter in parameters_of(optimizer)]
    return {**state, LABELS: list(zip(names_of(optimizer, names), dtypes, strict=True))}


def is_standard(state: Any) -> bool:
    """Whether the state is laid out as torch's optimizers lay theirs out."""
    return isinstance(state, Mapping) and "state" in state and "param_groups" in state


def saved_places(state: Any, optimizer: Any, names: Mapping[Tensor, str]) -> list[int] | None:
    """For each parameter its place in the state, if they have the same names. Else they go by their order."""
    saved = {name: place for place, (name, _) in enumerate(state.get(LABELS, ()))} if is_standard(state) else {}
    current = names_of(optimizer, names)
    if not saved or sorted(saved) != sorted(current) or len(saved) != len(state[LABELS]):
        return None
    places = [saved[name] for name in current]
    is_as_saved = places == sorted(places) and _sizes(state["param_groups"]) == _sizes(optimizer.param_groups)
    return None if is_as_saved else places


def places_by_shape(state: Any, optimizer: Any, shapes: list[list[int]] | None) -> list[int] | None:
    """The same for a state without names, if one side has a single group and the other its vectors and the rest."""
    if LABELS in state or not shapes:
        return None
    kinds = (len(shape) == 1 for shape in shapes)
    saved = [[next(kinds) for _ in group["params"]] for group in state["param_groups"]]
    live = [[parameter.ndim == 1 for parameter in group["params"]] for group in optimizer.param_groups]
    single, split = sorted((saved, live), key=len)
    if len(single) != 1 or split != [[True] * sum(single[0]), [False] * single[0].count(False)]:
        return None
    left = {kind: iter([at for at, shape in enumerate(shapes) if (len(shape) == 1) == kind]) for kind in (True, False)}
    return [next(left[kind]) for group in live for kind in group]


def rearranged(state: Any, optimizer: Any, places: list[int] | None) -> Any:
    """The state in the optimizer's order. Each group gets the settings of the one that held its first parameter."""
    if places is None:
        return state
    if unknown := [key for key in state if key not in ("state", "param_groups", "master_weights", LABELS)]:
        raise CheckpointError(
            f"its parameters are in another order than when it was saved, and its {unknown[0]!r} cannot be "
            "rearranged. Declare them in the earlier order"
        )
    keys, holders = zip(*((key, group) for group in state["param_groups"] for key in group["params"]), strict=True)
    groups = []
    start = 0
    for group in optimizer.param_groups:
        members = range(start, start := start + len(group["params"]))
        settings = holders[places[members[0]]] if members else group
        groups.append({key: settings[key] for key in settings if key != "param_names"} | {"params": list(members)})
    held = state["state"]
    moments = {index: held[keys[place]] for index, place in enumerate(places) if keys[place] in held}
    lists = {key: [state[key][place] for place in places] for key in ("master_weights", LABELS) if key in state}
    return {"state": moments, "param_groups": groups, **lists}


def release_state(optimizer: Any) -> None:
    """Free the state that a load will replace. Torch would hold it until the new one is whole beside it."""
    if is_partitioned(optimizer):
        optimizer.optim.state.clear()
    elif type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:  # Another may load in place.
        optimizer.state.clear()


def load_optimizer(optimizer: Any, state: Any, *, same_dtypes: bool = False) -> None:
    """Load the state. Torch casts it to each parameter's dtype, which is right only if that has changed."""
    if not is_standard(state):
        optimizer.load_state_dict(state)
        return
    if is_partitioned(optimizer) or _sizes(state["param_groups"]) == _sizes(optimizer.param_groups):
        release_state(optimizer)
    optimizer.load_state_dict({key: state[key] for key in state if key != LABELS} | {"state": dict(state["state"])})
    if masters := masters_of(optimizer):
        for master, saved_master in zip(parameters_of(optimizer), state.get("master_weights", ()), strict=False):
            if saved_master is None and master in masters.models:  # It had nothing that its weight has not.
                master.detach().copy_(masters.models[master].detach())
    keys = [key for group in state["param_groups"] for key in group["params"]]
    dtypes = dict(enumerate(dtype for _, dtype in state.get(LABELS, ())))
    held = getattr(optimizer, "state", {})
    for index, (key, parameter) in enumerate(zip(keys, parameters_of(optimizer), strict=False)):
        if parameter in held and (same_dtypes or dtypes.get(index) == parameter.dtype):
            saved = dict(tensors(state["state"].get(key)))
            cast = [(at, now) for at, now in tensors(held[parameter]) if at in saved and saved[at].dtype != now.dtype]
            if restored := {at: saved[at].to(now.device) for at, now in cast if at != ("step",)}:
                held[parameter] = replaced(held[parameter], restored)


def missing_state(optimizer: Any) -> list[str] | None:
    """What the optimizer needs for a step that its loaded state lacks, tried on a stand-in; ``None`` if unknown."""
    held = getattr(optimizer, "state", {})
    found = next(
        ((group, each) for group in optimizer.param_groups for each in group["params"] if held.get(each)), None
    )
    if found is None:
        return []
    group, parameter = found
    weight = torch.ones(2, 2, dtype=parameter.dtype, device=parameter.device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    settings = {key: copy.deepcopy(value) for key, value in group.items() if not key.startswith("param")}
    try:
        stand_in = type(optimizer)([{**settings, "params": [weight]}])
        stand_in.step()
    except Exception:
        return None
    lacking = [key for key in stand_in.state[weight] if key not in held[parameter]]
    for key in lacking:
        del stand_in.state[weight][key]
    try:
        stand_in.step()
    except (KeyError, AttributeError, TypeError):
        return lacking
    return []


def _sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def is_partitioned(optimizer: Any) -> bool:
    """Whether each rank holds a part of its state, as of a ``ZeroRedundancyOptimizer``."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")
