"""Having a folder appear and disappear whole, also on storage that cannot rename one, as a mounted bucket cannot.

There a folder is filled or emptied where it stands, with a mark beside it. Its manifest is written last and deleted
first, and so says whether it is whole. The mark tells one that is unfinished from one that is damaged.

A bucket has no real folders. One vanishes with its last file, so a failure to delete it means nothing, and a folder
that has been emptied is made again before it is used.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path

from brain_core.checkpoints import speechbrain
from brain_core.checkpoints.checksums import sync
from brain_core.checkpoints.errors import CheckpointError, DamagedCheckpoint
from brain_core.checkpoints.manifest import MANIFEST, PREFIX, Manifest

_INCOMPLETE = ".incomplete-"
# A reader, ours or SpeechBrain's, takes a folder for whole once it has these.
_LAST = (MANIFEST, speechbrain.META)
_without_renames: set[Path] = set()


def temporary(folder: Path) -> Path:
    """An unused path that no reader looks at."""
    return folder / f"{_INCOMPLETE}{uuid.uuid4().hex}"


def begin(target: Path) -> Path:
    """Make the folder in which to write what ``move`` will then put at the target."""
    draft = _mark(target) if target.parent in _without_renames else temporary(target.parent)
    draft.mkdir()
    return draft


def move(source: Path, target: Path) -> None:
    """Put a folder of synced files at a free path. A kill on the way leaves it whole at one of the two.

    Without renames the folder is copied, as when a checkpoint replaces a namesake or is set aside.
    """
    if source == target:
        _mark_of(target).unlink(missing_ok=True)
    elif not _renamed(source, target):
        try:
            _copy(source, _mark(target))
        except BaseException:
            abandon(target)
            raise
        _mark_of(target).unlink()
        _erase(source)
    sync(target.parent)
    if source.parent != target.parent and source.parent.exists():
        sync(source.parent)


def remove(path: Path) -> None:
    """Delete a folder. A kill on the way leaves a leftover, never half a checkpoint."""
    if not path.is_symlink() and _renamed(path, doomed := temporary(path.parent)):
        sync(path.parent)
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        _erase(path)


def abandon(draft: Path) -> None:
    """Delete what can be deleted of a folder, unless ``move`` has finished it."""
    if draft.name.startswith(_INCOMPLETE):
        shutil.rmtree(draft, ignore_errors=True)
    elif is_marked(draft):
        with contextlib.suppress(OSError):
            _erase(draft)


def is_marked(path: Path) -> bool:
    """Whether the folder is being filled or emptied, or was when its writer was killed."""
    return os.path.lexists(_mark_of(path))


def is_free(path: Path) -> bool:
    """Whether a folder can be put there."""
    return not (os.path.lexists(path) or is_marked(path))


def clear_leftovers(folder: Path) -> None:
    """Remove what a killed save or deletion left behind. Only for the holder of the folder's lock."""
    for path in list(folder.glob(f"{_INCOMPLETE}*")):
        name = path.name.removeprefix(_INCOMPLETE)
        with contextlib.suppress(OSError, CheckpointError):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            elif name.startswith(PREFIX) and not _is_whole(folder / name):
                _erase(folder / name)
            else:
                path.unlink()


def move_file(source: str | os.PathLike[str], target: str | os.PathLike[str]) -> None:
    """Rename a file inside an unfinished folder, or else copy it."""
    shutil.move(source, target, copy_function=shutil.copyfile)


def _renamed(source: Path, target: Path) -> bool:
    """Each kind of storage refuses with an error of its own. If the cause is another, the other way fails too."""
    try:
        source.rename(target)
    except OSError:
        if not source.is_dir():
            raise
        _without_renames.add(source.parent)
        return False
    return True


def _copy(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for path in sorted(source.iterdir(), key=lambda path: (path.name in _LAST, path.name == _LAST[-1])):
        if path.is_dir():
            _copy(path, target / path.name)
        else:
            sync(shutil.copyfile(path, target / path.name))
    sync(target)


def _erase(path: Path) -> None:
    if path.is_symlink():
        path.unlink()
        return
    _mark(path)
    for name in reversed(_LAST):
        (path / name).unlink(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    if path.name not in os.listdir(path.parent):  # A mount caches whether a path exists, but not a listing.
        _mark_of(path).unlink()


def _is_whole(path: Path) -> bool:
    try:
        Manifest.read(path)
    except DamagedCheckpoint:
        return False
    return True


def _mark(path: Path) -> Path:
    if not is_marked(path):
        _mark_of(path).write_bytes(b"\n")  # A mount may upload an empty file later, and cannot delete it until then.
        sync(path.parent)
    return path


def _mark_of(path: Path) -> Path:
    return path.with_name(f"{_INCOMPLETE}{path.name}")
