"""The runs that are over, so that a race of many hours can be interrupted, or made in parts."""

import dataclasses
import json
import math
import threading
from pathlib import Path
from typing import NamedTuple

from benchmarks.race.supervisor import Result


class Entry(NamedTuple):
    """One run of the job."""

    row: str
    trainer: str
    seed: int


class Results:
    """Each entry's result. With a ``path``, they are read from that file and added to it, one on each line.

    A void run is not stored, so that the next race makes it again.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._lock = threading.Lock()
        if path is not None:  # A file that cannot be written is found out before the first run.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        lines = [] if path is None else path.read_text().splitlines()
        self.known = {Entry(*entry): Result(**fields) for entry, fields in map(json.loads, lines)}

    def add(self, entry: Entry, result: Result) -> None:
        with self._lock:
            self.known[entry] = result
            if self._path is not None and not math.isnan(result.seconds):
                with self._path.open("a") as file:
                    print(json.dumps([entry, dataclasses.asdict(result)]), file=file)
