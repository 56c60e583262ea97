"""``metrics.jsonl``: one strict-JSON row for each step that has something to say."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from brain_core.checkpoints.lock import exclusively
from brain_core.logs import logger

_NAME = "metrics.jsonl"
# A finished fit has these events again each time that a resume passes over it. A row holds them once.
_CLOSING = ("end", "warning")
_OWNERS = ".metrics.owners"  # By checkpoint folder, the name of its run's file.


def claim_file(folder: Path, checkpoints_dir: str | os.PathLike[str] | None, *, fresh: bool) -> Path:
    """The file for a run's rows. Runs that take turns in one folder, as folds may, never cut each other's.

    Args:
        fresh: Whether a new run begins, so that an earlier file is set aside.
    """
    path = folder / _NAME
    record = folder / _OWNERS
    # Checkpoints inside the folder go by the rest of their path, which stays when the folder is moved.
    inside = os.path.realpath(folder) + os.sep
    owner = None if checkpoints_dir is None else os.path.realpath(checkpoints_dir).removeprefix(inside)
    owners: dict[str, str] = json.loads(record.read_bytes()) if record.exists() else {}
    if not fresh and _NAME in owners.values():
        return path if owner is None else folder / owners.get(owner, _NAME)
    if fresh and path.exists() and path.stat().st_size:
        names = (f"metrics.{number}.jsonl" for number in itertools.count(1))
        aside = next(name for name in names if name not in owners.values() and not (folder / name).exists())
        path.rename(folder / aside)
        owners = {each: aside if name == _NAME else name for each, name in owners.items()}
        logger.info("The metrics of the earlier run in this folder are now in %s.", folder / aside)
    if owner is not None:
        owners[owner] = _NAME
    if owners:
        with (draft := folder / f"{_OWNERS}.new").open("w") as file:
            print(json.dumps(owners), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(record)
    return path


class MetricsFile:
    """Appends rows. What arrives for the step of the last row is merged into it, so no step appears twice.

    Args:
        resumed_at: The step that training goes on from, beyond which earlier rows are void. ``None``, for
            evaluation, keeps every row.

    Attributes:
        last_row: The file's last row. Without one, its step is -1.
    """

    def __init__(self, path: Path, resumed_at: int | None) -> None:
        path.touch()
        self._file: IO[bytes] = path.open("r+b", buffering=0)
        self.last_row: dict[str, Any] = {"step": -1}
        self._last_line = b""
        self._last_start = 0
        self._is_whole = True
        self._find_end(math.inf if resumed_at is None else resumed_at)

    def write(self, row: dict[str, Any]) -> None:
        """Add the row. If that fails, the file is left as it was."""
        self._mend()
        row = _strict(row)
        start = self._last_start + len(self._last_line)
        if row["step"] <= self.last_row["step"]:
            events = [*self.last_row.get("events", ())]
            said = {_gist(each) for each in events if each.get("kind") in _CLOSING}
            events += [each for each in row.get("events", ()) if _gist(each) not in said]
            row = {**self.last_row, **row, "step": self.last_row["step"], **({"events": events} if events else {})}
            start = self._last_start
        line = json.dumps(row, allow_nan=False).encode() + b"\n"
        try:
            self._put(start, line)
        finally:
            with contextlib.suppress(OSError):
                self._mend()
        self.last_row = row
        self._last_start = start
        self._last_line = line

    def close(self) -> None:
        """Close the file."""
        with self._file:
            self._mend()

    def _put(self, start: int, line: bytes) -> None:
        """Make this the file's last line."""
        self._is_whole = False
        self._file.seek(start)
        if self._file.write(line) != len(line):
            raise OSError(f"{self._file.name} could not be written in full")
        if start == self._last_start:
            self._file.truncate()
        self._is_whole = True

    def _mend(self) -> None:
        """A failed write may have left half a row, or have overwritten a part of the last one."""
        if not self._is_whole:
            self._put(self._last_start, self._last_line)

    def _find_end(self, last_step: float) -> None:
        """Keep the whole rows up to ``last_step``. The search runs backwards, since the file may be large."""
        size = self._file.seek(0, os.SEEK_END)
        reach = 1 << 16
        while True:
            begin = self._file.seek(max(size - reach, 0))
            lines = self._file.read().splitlines(keepends=True)
            end = size
            for line in reversed(lines[1:] if begin else lines):
                row = _parse(line)
                if row is not None and row["step"] <= last_step:
                    self.last_row = row
                    self._last_start = end - len(line)
                    self._last_line = line
                    break
                end -= len(line)
            if self._last_line or not begin:
                self._file.truncate(self._last_start + len(self._last_line))
                return
            reach *= 16


class SharedMetricsFile:
    """The same for an evaluation, which must never get in the way of a run that is training in the folder.

    Args:
        claim: ``claim_file``, given all but ``fresh``.

    Raises:
        OSError: Such a run holds the ``lock``, now or when a row is to be written.
    """

    def __init__(self, claim: Callable[..., Path], lock: Path, *, fresh: bool) -> None:
        self._claim = claim
        self._lock = lock
        with self._opened(fresh=fresh) as file:
            self.last_row = file.last_row

    def write(self, row: dict[str, Any]) -> None:
        """Add the row."""
        with self._opened(fresh=False) as file:
            file.write(row)

    def close(self) -> None:
        """Nothing is held between rows."""

    @contextlib.contextmanager
    def _opened(self, *, fresh: bool) -> Iterator[MetricsFile]:
        with exclusively(self._lock, seconds=0.2) as is_ours:
            if not is_ours:
                raise OSError("a run is training there")
            with contextlib.closing(MetricsFile(self._claim(fresh=fresh), None)) as file:
                yield file


def _gist(event: dict[str, Any]) -> tuple[Any, str]:
    return event.get("kind"), str(event.get("message")).partition(". ")[0]


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line) if line.endswith(b"\n") else None
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _strict(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they are written as the words that JavaScript and Python both read."""
    return {
        name: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row.items()
    }
