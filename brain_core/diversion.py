"""Where a run's files go while another run is live in its output folder."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from collections.abc import Iterator
from pathlib import Path

# One fit may run inside a hook of another, or in another thread, with the same output folder.
_diversion: contextvars.ContextVar[tuple[Path, Path | None]] = contextvars.ContextVar("diversion")


@contextlib.contextmanager
def diverting(output_folder: Path, actual: Path | None) -> Iterator[None]:
    """Inside the block, the files of a run with this output folder go to ``actual``, or nowhere."""
    token = _diversion.set((output_folder, actual))
    try:
        yield
    finally:
        _diversion.reset(token)


def own_folder(output_folder: Path | None) -> Path | None:
    """The folder that the running fit or evaluation may write to. Ask at each write."""
    named, actual = _diversion.get((None, None))
    return actual if named == output_folder else output_folder


def new_numbered_folder(parent: Path) -> Path:
    """Make the first of ``parent/1``, ``parent/2`` and so on that no other process has made."""
    parent.mkdir(exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = parent / str(next(numbers))
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
