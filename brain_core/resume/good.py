"""Finding the last good checkpoint, and moving later ones to where a resume does not look."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from brain_core.checkpoints.encoding import read_state
from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.folders import is_free, move
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.speechbrain import own_file
from brain_core.checkpoints.store import SET_ASIDE
from brain_core.guards.damage import Doubt

# SpeechBrain's key for the same thing, which its users' retention predicates test for.
AUTOMATIC = "brain_intra_epoch_ckpt"
BEST_BY = "best_by"


def after_the_last_good(checkpoints: Sequence[Any], doubt_of: Callable[[Any], Doubt]) -> tuple[Any, list[Any]]:
    """The last checkpoint from before any divergence, or else the first in doubt, or ``None``; and the later ones."""
    ordered = sorted(checkpoints, key=lambda checkpoint: checkpoint.meta["unixtime"])
    good = -1
    for index in reversed(range(len(ordered))):
        doubt = doubt_of(ordered[index])
        good = index if doubt < Doubt.BAD else good
        if not doubt:
            break
    return ordered[good] if good >= 0 else None, ordered[good + 1 :]


def kept_as_best(checkpoints: Sequence[Any]) -> list[Any]:
    """The checkpoints that ``KeepBest`` keeps, which no other retention rule may delete."""
    kept = []
    ordered = sorted((each for each in checkpoints if BEST_BY in each.meta), key=lambda each: each.meta["unixtime"])
    for key in {each.meta[BEST_BY] for each in ordered}:
        own = [each for each in ordered if each.meta[BEST_BY] == key]
        sign = own[-1].meta["best_sign"]
        count = own[-1].meta["best_count"]
        kept += [each for _, _, each in sorted((sign * it.meta[key], at, it) for at, it in enumerate(own))[:count]]
    return kept


def check_direction(record: Mapping[str, Any], max_key: str | None, min_key: str | None) -> None:
    """Refuse to take the lowest for the best where the run has kept the highest, and the reverse.

    Args:
        record: The ``meta`` of the checkpoint that would be chosen, and the keys that it says the run is ``ranked_by``.
    """
    key, asked = (min_key, "min") if max_key is None else (max_key, "max")
    if key is None or not record:
        return
    name = key.removeprefix("valid/")
    meta = record["meta"]
    kept = {direction for ranked, direction in record["ranked_by"] or () if ranked in (key, name)}
    if meta.get(BEST_BY) == name:
        kept.add("max" if meta["best_sign"] < 0 else "min")
    if kept and asked not in kept:
        other = kept.pop()
        raise CheckpointError(
            f"The run has kept its checkpoints by {other}_key={name!r}, so {asked}_key would choose the worst of them. "
            f"Pass {other}_key={key!r}."
        )


def step_of(checkpoint: Any) -> int:
    """The ``global_step`` at which the checkpoint was saved, or -1 if brain_core did not write it."""
    if AUTOMATIC in checkpoint.meta and "step" in checkpoint.meta:
        return int(checkpoint.meta["step"])
    try:
        return int(read_state(own_file(Path(checkpoint.paramfiles[BRAIN])))["counters"]["global_step"])
    except (CheckpointError, OSError, LookupError):
        return -1


def set_aside(checkpoints: Sequence[Any], folder: Path) -> None:
    """Move the checkpoints, oldest first, to where no resume and no retention rule looks."""
    for checkpoint in checkpoints:
        (folder / SET_ASIDE).mkdir(exist_ok=True)
        names = (f"{checkpoint.path.name}{'+' * count}" for count in itertools.count())
        move(checkpoint.path, next(path for name in names if is_free(path := folder / SET_ASIDE / name)))
