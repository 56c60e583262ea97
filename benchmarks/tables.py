"""Tables as Markdown that is also readable in a terminal."""

import importlib.metadata
from collections.abc import Iterable, Sequence

from benchmarks.processes import PEERS


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def versions(contenders: Sequence[str]) -> str:
    names = ["torch", *(name for name in PEERS if name in contenders)]
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
