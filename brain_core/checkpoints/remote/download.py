"""Giving a disk what it lacks of the run on the remote."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from brain_core.checkpoints import folders
from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.manifest import MANIFEST
from brain_core.checkpoints.remote.layout import MARKS, RUN, Copy, checkpoints_in, copies_in
from brain_core.checkpoints.remote.storage import Remote
from brain_core.checkpoints.store import SET_ASIDE, show_to_speechbrain
from brain_core.logs import announce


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
    local = checkpoints_in(folder)
    missing = {
        key: copy
        for key, copy in copies_in(listing).items()
        if key not in local and copy.is_whole and copy.place != SET_ASIDE
    }
    here = {key: _Label.of((path / MANIFEST).read_bytes()) for key, path in local.items()}
    there = {key: _Label.of(remote.read(f"{copy.folder}/{MANIFEST}")) for key, copy in missing.items()}
    if output_folder is not None:  # First: once the checkpoints are here, nothing shows that the disk was behind.
        latest = max((label.time for label in here.values()), default=0.0)
        _download_run(remote, listing, output_folder, replace=any(label.time > latest for label in there.values()))

    labels = there | {key: label for key, label in here.items() if local[key].parent == folder}
    replaced = {key for key, label in labels.items() if any(other.replaces(label) for other in labels.values())}
    for key in missing.keys() - replaced:
        _download_checkpoint(remote, missing[key], folder)
    for key in replaced & local.keys():
        folders.remove(local[key])
    show_to_speechbrain(folder)
    return replaced


def _download_checkpoint(remote: Remote, copy: Copy, folder: Path) -> None:
    parent = folder / copy.place
    places = (parent / copy.folder.rpartition("~")[0], parent / copy.folder)
    # Both are taken only by earlier downloads of a copy whose manifest is damaged.
    if (place := next(filter(folders.is_free, places), None)) is None:
        return
    announce(f"Downloading {remote}/{copy.folder}.")
    draft = folders.temporary(folder)
    for name in copy.files.difference(MARKS.values()):
        remote.download(f"{copy.folder}/{name}", draft / name)
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    parent.mkdir(exist_ok=True)
    folders.move(draft, place)


def _download_run(remote: Remote, names: Iterable[str], output_folder: Path, *, replace: bool) -> None:
    for name in names:
        path = output_folder / name.removeprefix(RUN)
        if name.startswith(RUN) and (replace or not path.exists()):
            remote.download(name, draft := path.with_name(f".{path.name}.part"))
            sync(draft)
            draft.replace(path)
