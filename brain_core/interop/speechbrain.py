"""What a subclass written for SpeechBrain's Brain expects. Nothing here imports speechbrain."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from brain_core.checkpoints.encoding import decode, encode
from brain_core.distributed.group import is_main
from brain_core.interop.hooks import find_save_hook
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS

_UNCALLED = ("_fit_train", "_fit_valid", "_save_intra_epoch_ckpt", "_should_save_intra_epoch_ckpt",
             "_train_loader_specifics", "check_gradients")  # fmt: skip


def is_from_speechbrain(value: object, name: str) -> bool:
    """Whether the value is an instance of SpeechBrain's class of that name."""
    return any(cls.__name__ == name and cls.__module__.startswith("speechbrain.") for cls in type(value).__mro__)


def explicit_run_opts(run_opts: Any) -> Any:
    """SpeechBrain's ``RunOptions`` lists every default: keep what was set. Anything else passes through."""
    if not hasattr(run_opts, "overridden_args"):
        return run_opts
    explicit = {name: getattr(run_opts, name, None) for name in run_opts.overridden_args}
    if lacking := sorted(explicit.keys() - OPTION_FIELDS.keys()):
        logger.warning(f"These SpeechBrain run options have no effect here: {', '.join(lacking)}.")
    return {name: value for name, value in explicit.items() if name in OPTION_FIELDS}


def warn_of_uncalled_overrides(brain_class: type) -> None:
    """Say which of the subclass's methods only SpeechBrain's loop would call."""
    if uncalled := [name for name in _UNCALLED if hasattr(brain_class, name)]:
        logger.warning(f"{brain_class.__name__} defines {', '.join(uncalled)}, which this Brain never calls.")


def loader_arguments(dataset: Any, arguments: dict[str, Any], hparams: Any, *, ddp_training: bool) -> dict[str, Any]:
    """Add the defaults that SpeechBrain gives to its own data sets."""
    if not is_from_speechbrain(dataset, "DynamicItemDataset"):
        return arguments
    defaults: dict[str, Any] = {"collate_fn": sys.modules["speechbrain.dataio.batch"].PaddedBatch}
    if ddp_training and arguments.get("sampler") is None and arguments.get("batch_sampler") is None:
        return {**defaults, **arguments, "shuffle": getattr(hparams, "sorting", "random") == "random"}
    return {**defaults, **arguments}


def statistics_savers(modules: nn.Module, hparams: Mapping[str, Any]) -> list[Callable[[], Callable[[], None]]]:
    """Savers for ``InputNormalization``, whose statistics are plain attributes that one NaN batch ruins."""
    holders = [modules, *(value for value in hparams.values() if isinstance(value, nn.Module))]
    found = {m for holder in holders for m in holder.modules() if is_from_speechbrain(m, "InputNormalization")}
    return [functools.partial(_save_statistics, module) for module in found]


def hooked_ids(module: nn.Module) -> set[int]:
    """The module's id, if it saves state through hooks although it has no tensors."""
    return {id(module)} if find_save_hook(module) else set()


def add_recoverable(checkpointer: Any, name: str, part: Any) -> None:
    """Register an object with SpeechBrain's Checkpointer, which knows nothing of plain ``state_dict``."""
    if isinstance(part, nn.Module | torch.optim.Optimizer):
        checkpointer.add_recoverable(name, part, optional_load=True)
    else:
        checkpointer.add_recoverable(name, part, custom_load_hook=_load, custom_save_hook=_save, optional_load=True)


def _save_statistics(module: nn.Module) -> Callable[[], None]:
    saved = {
        name: value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
        for name, value in vars(module).items()
        if not name.startswith("_") and name != "training"
    }
    return lambda: vars(module).update(copy.deepcopy(saved))


def _save(part: Any, path: Path) -> None:
    state = encode(part.state_dict(), ())
    if is_main():
        torch.save(state, path)


def _load(part: Any, path: Path, end_of_epoch: bool) -> None:
    with open(path, "rb") as file:
        written_by_torch = file.read(2) == b"PK"
    if written_by_torch:
        part.load_state_dict(decode(torch.load(path, map_location="cpu", weights_only=True)))
    else:  # SpeechBrain's Brain saves its counters as YAML.
        import yaml

        part.load_state_dict(yaml.safe_load(Path(path).read_text(encoding="utf-8")))
