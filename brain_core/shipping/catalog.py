"""A run's checkpoints as a reader sees them, and which of them won. Nothing here writes or takes a lock."""

from __future__ import annotations

import dataclasses
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.encoding import decode, read_state
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.checkpoints.manifest import BRAIN, PREFIX, Checkpoint, Manifest, stated_checkpoint
from brain_core.checkpoints.retention import Ranking
from brain_core.checkpoints.store import Store
from brain_core.distributed.mesh import Mesh
from brain_core.guards.damage import DamageLog, Doubt
from brain_core.guards.divergence import DivergenceGuard
from brain_core.logs import some_of
from brain_core.migrations import migrated_brain
from brain_core.paths import URL_ADVICE, is_url
from brain_core.resume.fits import Fits
from brain_core.resume.good import AUTOMATIC, BEST_BY, check_direction

LATEST = "the latest"
#: The keys of a checkpoint's meta that are no scores.
NO_METRICS = {"unixtime", "end-of-epoch", "step", "epoch", AUTOMATIC, BEST_BY, "best_sign", "best_count"}

_BRAIN_KEYS = ("counters", "position", "fits", "ranked_by", "health", "updater")
_ONE_PROCESS = Mesh(torch.device("cpu"), 0, 1, 1, shards_evaluation=False, evaluates_together=False)


@dataclasses.dataclass
class Entry:
    """One checkpoint, whole or damaged.

    Attributes:
        meta: Empty if not even the manifest can be read.
        brain: Some keys of its ``brain.ckpt``. Empty if no Brain of ours saved it.
        damage: What is known to be wrong with its files.
    """

    path: Path
    meta: dict[str, Any]
    brain: dict[str, Any] = dataclasses.field(default_factory=dict)
    damage: str | None = None

    @classmethod
    def read(cls, path: Path, *, verify: bool = False) -> Entry:
        """Check the sizes of its files, and with ``verify`` all their checksums."""
        try:
            manifest = Manifest.read(path)
            if verify:
                manifest.verify()
            return cls(path, manifest.meta, _read_brain(manifest))
        except (DamagedCheckpoint, FileNotFoundError) as error:
            stated = stated_checkpoint(path)
            return cls(path, stated.meta if stated else {}, damage=str(error))

    @property
    def step(self) -> int | None:
        step = self.brain["counters"]["global_step"] if self.brain else self.meta.get("step")
        return step if isinstance(step, int) else None

    @property
    def time(self) -> float:
        return float(self.meta.get("unixtime", 0))


class Catalog:
    """The checkpoints of one folder at one moment, with what the latest says of the run.

    Attributes:
        entries: Oldest first.
        has_finished: Whether the latest checkpoint is from the end of the run's last fit.
    """

    def __init__(self, folder: Path, *, verify: bool = False) -> None:
        self.folder = folder
        self.entries = sorted(_read_entries(folder, verify), key=lambda entry: entry.time)
        latest = next(({**each.brain, "meta": each.meta} for each in reversed(self.entries) if each.brain), {})
        self._fits = Fits()
        self._fits.read(latest)
        self._damage_log = _damage_log(latest)
        self.has_finished = self._fits.has_run_finished

    def has_diverged(self, entry: Entry) -> bool:
        """Whether an alarm or a trial has shown its weights to be bad."""
        return entry.step is not None and self._damage_log.proven(entry.step) is Doubt.BAD

    def choose(self, min_key: str | None = None, max_key: str | None = None) -> tuple[Entry, str]:
        """The best checkpoint by the key, or else by the run's own key, or else the latest; and why it is chosen.

        As in ``evaluate``, a damaged checkpoint keeps its rank: the second best is never passed off as the best.
        """
        if min_key is not None and max_key is not None:
            raise ValueError("Give only one of min_key and max_key.")
        usable = {Checkpoint(it.path, it.meta, {}): it for it in self.entries if it.meta and not self.has_diverged(it)}
        if not usable:
            raise CheckpointError(
                f"There is no usable checkpoint in {self.folder}: none was saved, or all are damaged or have diverged."
            )
        rivals = {checkpoint: entry for checkpoint, entry in usable.items() if self._fits.is_rival(checkpoint)}
        ranked_by = {pair for entry in rivals.values() for pair in _ranked_by(entry)}
        ranking = Ranking(None, max_key, min_key)
        if ranking.meta_key is None:
            ranking = self._only_ranking(ranked_by)
        if (key := ranking.meta_key) is None:
            return [*usable.values()][-1], LATEST
        if not (ranked := ranking.split(rivals)[0]):
            keys = sorted({name for checkpoint in rivals for name in checkpoint.meta} - NO_METRICS)
            raise CheckpointError(
                f"No checkpoint in {self.folder} has a score for {key!r}. They have scores for {keys}: choose by "
                "one of those, or name one checkpoint's folder. KeepBest saves a score for its own key."
            )
        best = rivals[ranked[0]]
        check_direction({"meta": best.meta, "ranked_by": ranked_by}, ranking.max_key, ranking.min_key)
        score = f"{value:.5g}" if isinstance(value := best.meta[key], float) else value
        reason = f"the {'lowest' if ranking.max_key is None else 'highest'} {key}, {score}"
        begun = self._fits.records[-2].end if len(self._fits.records) > 1 else None
        if begun is not None and all(rivals[each].time <= begun for each in ranked):
            reason += f", from before the run's last fit, whose own last checkpoint is {[*usable][-1].path.name}"
        return best, reason

    def _only_ranking(self, ranked_by: set[tuple[str, str]]) -> Ranking:
        if len(ranked_by) > 1:
            choices = " and ".join(f"{direction}_key={key!r}" for key, direction in sorted(ranked_by))
            raise CheckpointError(f"The run in {self.folder} has kept its best by {choices}. Give one of those.")
        keys = {direction: key for key, direction in ranked_by}
        return Ranking(None, keys.get("max"), keys.get("min"))


def is_checkpoint(path: Path) -> bool:
    """Whether the folder is one checkpoint, under whatever name."""
    return path.name.startswith(PREFIX) or stated_checkpoint(path) is not None


def find_checkpoints_dir(run: Path) -> Path | None:
    """The folder itself if it holds checkpoints, or else the one folder a level or two below that does."""
    if is_url(run):
        raise CheckpointError(f"The run must be in {URL_ADVICE}. To read a remote, resume the run from it first.")
    if not run.is_dir():
        raise CheckpointError(f"{run} is not a folder. Name a run's output folder, or its folder of checkpoints.")
    for below in ("", "*/", "*/*/"):
        folders = sorted({path.parent for name in (f"{PREFIX}*", ".lock") for path in run.glob(below + name)})
        if len(folders) > 1:
            raise CheckpointError(f"{run} holds the checkpoints of several runs. Name one: {some_of(folders)}.")
        if folders:
            return folders[0]
    return None


def _read_entries(folder: Path, verify: bool) -> list[Entry]:
    store = Store(folder)
    while True:
        paths = [*(manifest.path for manifest in store.scan()), *store.damaged]
        entries = [Entry.read(path, verify=verify) for path in paths]
        if not any(store.has_gone(entry.path) for entry in entries if entry.damage):  # A live run deletes some.
            return entries


def _read_brain(manifest: Manifest) -> dict[str, Any]:
    path = manifest.checkpoint.paramfiles.get(BRAIN)
    manifest.verify(name for name in manifest.files if manifest.path / name == path)
    # SpeechBrain's Brain writes text, and a program without a Brain may give the name to anything.
    if path is None or not zipfile.is_zipfile(path) or "ranks" not in (saved := read_state(path)):
        return {}
    saved = migrated_brain(saved, _ONE_PROCESS)
    return {key: decode(saved.get(key)) for key in _BRAIN_KEYS}


def _ranked_by(entry: Entry) -> set[tuple[str, str]]:
    """The keys that retention had gone by when it was saved, each with ``min`` or ``max``."""
    pairs = {(key, direction) for key, direction in entry.brain.get("ranked_by") or ()}
    if BEST_BY in entry.meta:
        pairs.add((entry.meta[BEST_BY], "max" if entry.meta["best_sign"] < 0 else "min"))
    return pairs


def _damage_log(brain: Mapping[str, Any]) -> DamageLog:
    """The log as the run had it."""
    state = (brain.get("updater") or {}).get("guards", {}).get(DivergenceGuard.storage_key, {})
    history = state.get("history", {})
    guard = DivergenceGuard(**{name: history[name] for name in ("tolerance", "window") if name in history})
    guard.load_state_dict(state)
    log = DamageLog(guard)
    log.load_state_dict(brain.get("health") or {"stretches": []})
    return log
