"""The rows of ``bad_examples.jsonl``, which Salvage writes and the report reads."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

FILE = "bad_examples.jsonl"


@dataclasses.dataclass(frozen=True)
class BadExample:
    """An example that was left out, and where it was first met.

    Attributes:
        id: From the batch's ``id`` or ``ids`` field, if it has one.
        index: Its place in the data set, if the loader's order is known.
        batch, row: The number of its batch in the stage, from 1, and its place in that, from 0.
    """

    id: Any
    index: int | None
    cause: str
    step: int
    stage: str
    epoch: int | None
    batch: int
    row: int
    rank: int

    @property
    def name(self) -> str:
        """The best that is known to find it by."""
        if self.id is not None:
            return str(self.id)
        if self.index is not None:
            return f"index {self.index}"
        has_epoch = self.epoch is not None and self.stage == "train"  # Each validation has the same batches.
        place = f"row {self.row} of batch {self.batch}" + f" in epoch {self.epoch}" * has_epoch
        return f"{place} on rank {self.rank}" if self.rank else place

    @property
    def key(self) -> tuple[str, str, int | None]:
        """The same whenever the example is met."""
        return self.stage, self.name, self.index


def read_bad_examples(path: Path) -> list[BadExample]:
    """The file's whole rows, or none if there is no file."""
    examples = []
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        with contextlib.suppress(ValueError, TypeError):  # A kill may have torn it.
            examples.append(BadExample(**json.loads(line)))
    return examples


def append_bad_examples(path: Path, examples: Sequence[BadExample]) -> None:
    """Add a row for each, or raise ``OSError`` and add none."""
    rows = "".join(json.dumps(vars(each), ensure_ascii=False) + "\n" for each in examples)
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        file.seek(max(size - 1, 0))
        ends_line = file.read() in (b"", b"\n")  # People edit the list, and may leave its last line open.
        data = (rows if ends_line else "\n" + rows).encode("utf-8", "backslashreplace")
        try:
            if file.write(data) != len(data):
                raise OSError("the rows could not be written in full")
        except OSError:
            file.truncate(size)
            raise
