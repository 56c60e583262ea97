"""Finding the parts of a run that the user has not given to the checkpointer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from brain_core.checkpoints.wrappers import unwrap, vacant_buffers
from brain_core.optim import model_parameters_of
from brain_core.state.run import RunState, tensors_of
from brain_core.torch_private import holder_of


def unregistered(state: RunState, recoverables: Sequence[Any]) -> dict[str, tuple[Any, bool]]:
    """Each part that no recoverable covers, by a name for it, with whether a checkpoint may lack it."""
    saved = {id(part) for part in recoverables}
    inside = {id(each) for part in recoverables if isinstance(part, nn.Module) for each in _contents(part)}
    missing: dict[str, tuple[Any, bool]] = {}

    for name, module in state.layout.modules.items():
        tensors = {id(tensor) for tensor in tensors_of(module)}
        if id(unwrap(module)) not in inside and (not tensors <= inside if tensors else _will_have_state(module)):
            missing[name] = module, not tensors
            saved.add(id(module))
            inside |= {id(each) for each in _contents(module)}
    # A checkpoint lacks these if SpeechBrain wrote it, or a run with other callbacks.
    missing |= {name: (part, True) for name, part in state.extras.items() if id(part) not in saved}

    optimizers = state.optimizers
    for kind, parts in (("optimizer", optimizers.named), ("scheduler", optimizers.schedulers)):
        for name, part in parts.items():
            if id(part) not in saved:
                missing[kind if name == "opt_class" else f"{name}_{kind}"] = part, False

    inside |= {id(parameter) for parameter in state.layout.modules.parameters()}
    for name, optimizer in optimizers.named.items():
        if loose := [parameter for parameter in model_parameters_of(optimizer) if id(parameter) not in inside]:
            missing["parameters" if name == "opt_class" else f"{name}_parameters"] = holder_of(loose), True
            inside |= set(map(id, loose))
    return missing


def _contents(module: nn.Module) -> list[object]:
    return [*module.modules(), *tensors_of(module)]


def _will_have_state(module: nn.Module) -> bool:
    """For a module without tensors: it may have extra state, or a buffer that its first batch fills."""
    return bool(vacant_buffers(module) or module.state_dict())
