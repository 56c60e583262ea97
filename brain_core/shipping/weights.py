"""One module's weights, read from a run or a checkpoint as a test would have them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any

from torch import Tensor

from brain_core.callbacks.ema import EMA
from brain_core.checkpoints.encoding import read_state
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.checkpoints.frozen import left_out
from brain_core.checkpoints.loading import read_whole
from brain_core.checkpoints.manifest import Manifest
from brain_core.checkpoints.sharded import SKELETON
from brain_core.migrations import ema_aliases
from brain_core.shipping.catalog import Catalog, Entry, find_checkpoints_dir, is_checkpoint
from brain_core.state.run import is_address
from brain_core.torch_private import VERSIONS

_EMA = f"callback_{EMA.storage_key}"


@dataclasses.dataclass
class Weights:
    """A module's saved state, whole and on the CPU. Its tensors may be mapped from a file.

    Attributes:
        origin: Which weights these are, as a phrase for the user.
        left_out: The digest of each frozen weight that ``state`` lacks.
        modes: Whether each layer with a ``train()`` of its own was in training mode.
        averages: By key, the moving averages that a test puts in the place of the weights in ``state``.
    """

    state: dict[str, Any]
    origin: str
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    modes: dict[str, bool] = dataclasses.field(default_factory=dict)
    averages: dict[str, Tensor] = dataclasses.field(default_factory=dict)


def read_weights(run: Path, name: str | None, min_key: str | None, max_key: str | None) -> Weights:
    """The weights of the module ``name``, or of the only one, in a checkpoint or in the best one of a run."""
    if is_checkpoint(run):
        if min_key is not None or max_key is not None:
            raise ValueError(f"{run} is one checkpoint, so a key has nothing to choose from. Name the run's folder.")
        return _read(Entry.read(run), name)
    if (folder := find_checkpoints_dir(run)) is None:
        raise CheckpointError(f"There are no checkpoints in {run}. Name the folder that the Checkpointer was given.")
    while True:
        entry, reason = Catalog(folder).choose(min_key, max_key)
        try:
            weights = _read(entry, name)
        except (CheckpointError, OSError) as error:
            if _has_gone(entry):
                continue
            if isinstance(error, DamagedCheckpoint):
                raise CheckpointError(f"{error} Restore it, or move it away to get the next best.") from error
            raise
        if not _has_gone(entry):  # A namesake may have replaced it between two files.
            return dataclasses.replace(weights, origin=f"{weights.origin} ({reason})")


def _has_gone(entry: Entry) -> bool:
    """Whether a live run has deleted or replaced the checkpoint since it was listed."""
    return Entry.read(entry.path).time != entry.time


def _read(entry: Entry, name: str | None) -> Weights:
    manifest = Manifest.read(entry.path)
    manifest.verify()
    name = _module_name(manifest, name)
    files = manifest.checkpoint.paramfiles
    read = functools.cache(lambda recoverable: read_whole(files[recoverable]))
    state = read(name)
    ema = read(_EMA) if _EMA in files else {"averages": {}, "trained": {}}
    averages = {}
    if ema["averages"] and not ema["trained"]:  # In a validation, the module's own file gets the averages.
        if (aliases := ema.get("aliases")) is None:
            aliases = ema_aliases(ema["averages"], name, files, read)
        names = {key: aliases.get(f"{name}.{key}", f"{name}.{key}") for key in state}
        averages = {key: ema["averages"][it].to(state[key].dtype) for key, it in names.items() if it in ema["averages"]}
    kind = "averaged weights" if averages or ema["trained"] else "weights"
    step = "" if entry.step is None else f" at step {entry.step}"
    notes = manifest.recoverables[name]
    origin = f"the {kind} of {name!r}{step}, from {entry.path}"
    return Weights(state, origin, left_out(notes), notes.get("modes", {}), averages)


def _module_name(manifest: Manifest, name: str | None) -> str:
    modules = [each for each, path in manifest.checkpoint.paramfiles.items() if _holds_module(path)]
    # A module that the Brain has found by itself, such as a teacher in hparams, must be asked for by name.
    matches = [each for each in modules if each == name or (name is None and not is_address(each))]
    if len(matches) != 1:
        problem = "The module to take is not clear" if name is None else f"There is no module {name!r}"
        raise CheckpointError(f"{problem}: {manifest.path} holds the modules {modules}. Give one as the name.")
    return matches[0]


def _holds_module(path: Path) -> bool:
    """Only a module's state dict has version numbers. One without any state, such as a loss, does not count."""
    with contextlib.suppress(CheckpointError, OSError):  # A save hook may write anything.
        state = read_state(path / SKELETON if path.is_dir() else path)
        return hasattr(state, VERSIONS) and bool(state)
    return False
