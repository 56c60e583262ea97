"""Giving a disk what it lacks of the run on the remote."""

from __future__ import annotations

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from brain_core.checkpoints import folders
from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.manifest import MANIFEST, Manifest
from brain_core.checkpoints.remote.layout import (
    JOURNALS,
    MARKS,
    RUN,
    SNAPSHOTS,
    Copy,
    checkpoints_in,
    run_files_in,
    whole_copies_in,
)
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.store import SET_ASIDE, show_to_speechbrain
from brain_core.logs import announce

# In the checkpoint folder, from the download of newer checkpoints until that of the metrics that go with them.
_BEHIND = ".metrics_behind"


class _Label(NamedTuple):
    """A checkpoint's name and time, as far as its manifest can be read."""

    name: str | None
    time: float

    @classmethod
    def of(cls, manifest: bytes) -> _Label:
        try:
            content = json.loads(manifest)
            return cls(content["name"], float(content["meta"]["unixtime"]))
        except (ValueError, LookupError, TypeError):
            return cls(None, 0.0)

    def replaces(self, other: _Label) -> bool:
        return self.name is not None and self.name == other.name and self.time > other.time


def download(remote: Remote, listing: Mapping[str, int], folder: Path, output_folder: Path | None) -> set[str]:
    """Fill the folders, and return the fingerprints of the checkpoints that a newer one of their name replaces.

    Nothing is verified here. Damage is found and passed over as in any checkpoint, when that is loaded.
    """
    folders.clear_leftovers(folder)
    copies = whole_copies_in(listing)
    _follow_marks(copies, folder)
    local = checkpoints_in(folder)
    missing = {key: copy for key, copy in copies.items() if key not in local and copy.place != SET_ASIDE}
    here = {key: _Label.of((path / MANIFEST).read_bytes()) for key, path in local.items()}
    there = {key: _Label.of(remote.read(f"{copy.folder}/{MANIFEST}")) for key, copy in missing.items()}
    latest = max((label.time for label in here.values()), default=0.0)
    if any(label.time > latest for label in there.values()):
        announce(f"The run comes from the remote {remote}, which is ahead of {folder}. A new run needs a new URL.")
        (folder / _BEHIND).touch()
    elif not any(here[key].time == latest for key in here.keys() & copies.keys()):  # The disk is ahead.
        (folder / _BEHIND).unlink(missing_ok=True)
    if output_folder is not None:
        _download_run(remote, listing, output_folder, replace=(folder / _BEHIND).exists())
        (folder / _BEHIND).unlink(missing_ok=True)

    labels = there | {key: label for key, label in here.items() if local[key].parent == folder}
    replaced = {key for key, label in labels.items() if any(other.replaces(label) for other in labels.values())}
    for key in missing.keys() - replaced:
        _download_checkpoint(remote, missing[key], folder)
    for key in replaced & local.keys():
        folders.remove(local[key])
    show_to_speechbrain(folder)
    return replaced


def repair(remote: Remote, copy: Copy, path: Path) -> None:
    """Replace the files of a damaged checkpoint with those of its copy, or raise if that is damaged too."""
    draft = folders.temporary(path.parent)
    try:
        _download_files(remote, copy, draft)
        manifest = Manifest.read(draft)
        manifest.verify()
        for name in manifest.files:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            folders.move_file(draft / name, path / name)
    finally:
        folders.abandon(draft)


def _follow_marks(copies: Mapping[str, Copy], folder: Path) -> None:
    """Move the checkpoints that the run has moved on another disk. None comes back from being set aside."""
    for key, path in checkpoints_in(folder).items():
        if key in copies and (place := copies[key].place) and path.parent not in (folder / place, folder / SET_ASIDE):
            announce(f"Moving {path} to {place}/, as the run has done on the remote.")
            (folder / place).mkdir(exist_ok=True)
            names = (folder / place / f"{path.name}{'+' * count}" for count in itertools.count())
            folders.move(path, next(filter(folders.is_free, names)))


def _download_checkpoint(remote: Remote, copy: Copy, folder: Path) -> None:
    parent = folder / copy.place
    places = (parent / copy.folder.rpartition("~")[0], parent / copy.folder)
    # Both are taken only by earlier downloads of a copy whose manifest is damaged.
    if (place := next(filter(folders.is_free, places), None)) is None:
        return
    _download_files(remote, copy, draft := folders.temporary(folder))
    parent.mkdir(exist_ok=True)
    folders.move(draft, place)


def _download_files(remote: Remote, copy: Copy, draft: Path) -> None:
    announce(f"Downloading {remote}/{copy.folder}.")
    for name in copy.files.difference(MARKS.values()):
        remote.download(f"{copy.folder}/{name}", draft / name)
    for path in [*draft.rglob("*"), draft]:
        sync(path)


def _download_run(remote: Remote, listing: Mapping[str, int], output_folder: Path, *, replace: bool) -> None:
    for name in run_files_in(listing, *JOURNALS, SNAPSHOTS):
        path = output_folder / name.removeprefix(RUN)
        if replace or not path.exists():
            remote.download(name, draft := path.with_name(f".{path.name}.part"))
            sync(draft)
            draft.replace(path)
