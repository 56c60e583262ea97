"""Where things stand on the remote. docs/checkpoint_format.md shows it.

A checkpoint's folder there is named for its fingerprint, so none is ever overwritten or renamed, and one listing says
all that is there.
"""

from __future__ import annotations

import collections
import fnmatch
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from brain_core import bad_examples
from brain_core.checkpoints.manifest import MANIFEST, PREFIX
from brain_core.checkpoints.store import FALLBACK, SET_ASIDE

#: Holds the files of the output folder that a resume needs.
RUN = "run/"
#: Those files: the ones that a resume adds to, and the ones that it only reads.
JOURNALS = ("metrics*.jsonl", ".metrics.owners", bad_examples.FILE, "*/run_id")
SNAPSHOTS = "snapshots/step-*.pt"
#: Says whose checkpoints these are, on the remote and in the checkpoint folder.
RUN_ID = "run_id.txt"
#: The subfolders that a checkpoint may move to. On the remote an empty file says so, since a move would be a copy.
MARKS = {SET_ASIDE: f".{SET_ASIDE}", FALLBACK: f".{FALLBACK}"}

_IN_CHECKPOINT = re.compile(rf"({re.escape(PREFIX)}[^/]*~[0-9a-f]{{16}})/(.+)")


class Copy(NamedTuple):
    """A checkpoint's folder on the remote, and the names of the files in it."""

    folder: str
    files: set[str]

    @property
    def is_whole(self) -> bool:
        return MANIFEST in self.files

    @property
    def place(self) -> str:
        """The subfolder that the checkpoint has moved to, if any."""
        return next((place for place, mark in MARKS.items() if mark in self.files), "")


def copies_in(listing: Mapping[str, int]) -> dict[str, Copy]:
    """The checkpoints in a listing of the remote, by fingerprint."""
    contents: dict[str, set[str]] = collections.defaultdict(set)
    for found in filter(None, map(_IN_CHECKPOINT.fullmatch, listing)):
        contents[found[1]].add(found[2])
    return {folder.rpartition("~")[2]: Copy(folder, files) for folder, files in contents.items()}


def whole_copies_in(listing: Mapping[str, int]) -> dict[str, Copy]:
    """The same, without what an unfinished upload or deletion has left."""
    return {key: copy for key, copy in copies_in(listing).items() if copy.is_whole}


def run_files_in(listing: Mapping[str, int], *patterns: str) -> list[str]:
    """The names in a listing that match these patterns of the output folder."""
    matches = ((name, RUN + each) for each in patterns for name in fnmatch.filter(listing, RUN + each))
    return [name for name, pattern in matches if name.count("/") == pattern.count("/")]


def checkpoints_in(folder: Path) -> dict[str, Path]:
    """The checkpoints in a local folder and its subfolders, by fingerprint."""
    paths = (path for place in (*MARKS, "") for path in (folder / place).glob(f"{PREFIX}*"))
    return {key: path for path in paths if (key := fingerprint(path))}


def fingerprint(path: Path) -> str | None:
    """What tells a checkpoint from any other, whatever its folder is called. Without a manifest it has none."""
    try:
        return hashlib.sha256((path / MANIFEST).read_bytes()).hexdigest()[:16]
    except (FileNotFoundError, NotADirectoryError):
        return None
