"""Progress bars that redraw on a terminal, and become occasional plain lines in a file."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from tqdm import tqdm

from brain_core.distributed.group import is_main

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 30.0


def with_bar(
    batches: Iterable[Any], title: str, done: int, total: int | None, describe: Callable[[], str]
) -> Generator[Any, None, None]:
    """Yield the batches and show the progress. ``describe`` is called only when its text will be seen."""
    if not is_main():
        yield from batches
        return
    redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
    display = _bar if redraws else _lines
    pause = _REDRAW_SECONDS if redraws else _LINE_SECONDS
    with display(title, done, total) as show:
        due = time.monotonic() + pause
        try:
            for batch in batches:
                done += 1
                yield batch
                if time.monotonic() >= due:
                    show(done, describe())
                    due = time.monotonic() + pause
        finally:
            show(done, describe())


@contextlib.contextmanager
def _bar(title: str, initial: int, total: int | None) -> Iterator[Callable[[int, str], None]]:
    with tqdm(desc=title, initial=initial, total=total, dynamic_ncols=True, miniters=1) as bar:

        def show(done: int, figures: str) -> None:
            bar.set_postfix_str(figures, refresh=False)
            bar.update(done - bar.n)

        yield show


@contextlib.contextmanager
def _lines(title: str, initial: int, total: int | None) -> Iterator[Callable[[int, str], None]]:
    start = time.monotonic()

    def show(done: int, figures: str) -> None:
        elapsed = time.monotonic() - start
        line = tqdm.format_meter(done, total or 0, elapsed, ncols=0, prefix=title, postfix=figures, initial=initial)
        print(line, file=sys.stderr, flush=True)

    yield show
