"""Trying a run's folders on every rank, so that a run fails at its start and not hours later."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path

from brain_core.checkpoints import folders
from brain_core.checkpoints.checksums import seal
from brain_core.checkpoints.errors import CheckpointError, folder_error
from brain_core.distributed.collectives import broadcast, in_step, run_on_main
from brain_core.distributed.group import is_main, rank, world_size

# Those of the output folder, which a run may first write to at an alarm.
_SUBFOLDERS = ("incidents", "snapshots")


def try_checkpoint_folder(folder: Path) -> None:
    """Do what a sharded save and a deletion do to the folder. Every rank must call this."""
    first, second = broadcast((folders.temporary(folder), folders.temporary(folder)))
    own = first / f"rank-{rank()}"
    ranks = world_size()

    def write() -> None:
        first.mkdir(parents=True, exist_ok=True)
        own.write_bytes(b"0")
        seal(own)

    def find_all() -> None:
        # Rank 0 looks, and at a new folder: NFS may remember for a minute that a name which was asked for is absent.
        found = set(os.listdir(first))
        if apart := [each for each in range(1, ranks) if f"rank-{each}" not in found]:
            raise CheckpointError(
                f"Rank {apart[0]} does not see the same checkpoint folder {folder} as rank 0, so the run could not "
                "resume. Choose a checkpoints_dir on a file system that all nodes share."
            )

    def delete_own() -> None:
        if not is_main():
            own.unlink()

    def move_and_delete() -> None:
        folders.move(first, second)  # It still holds a file, since gcsfuse renames a folder only while that is empty.
        (second / own.name).unlink()

    try:
        in_step(_explained, write, folder)
        run_on_main(_explained, [find_all, folder])
        in_step(_explained, delete_own, folder)
        run_on_main(_explained, [move_and_delete, folder])
    finally:
        for path in (first, second):
            folders.abandon(path)


def try_output_folder(folder: Path) -> None:
    """Write a file wherever this rank may have to write a snapshot or an incident. Every rank must call this."""
    in_step(_write_in, [folder, *filter(os.path.lexists, (folder / name for name in _SUBFOLDERS))])


def _explained(action: Callable[[], None], folder: Path) -> None:
    """The advice is worked out on the rank that has failed, to which the folder may look different."""
    try:
        action()
    except OSError as error:
        where = f"On rank {rank()}: " if rank() else ""
        raise CheckpointError(f"{where}{folder_error(folder, error)}") from error


def _write_in(places: list[Path]) -> None:
    for place in places:
        try:
            place.mkdir(parents=True, exist_ok=True)
            (file := folders.temporary(place)).write_bytes(b"0")  # A mount may not yet let an empty one be deleted.
            file.unlink()
        except OSError as error:
            raise OSError(
                f"Rank {rank()} cannot write to {place}: {error}. Make it a writable folder, or choose another "
                "output_folder."
            ) from error
