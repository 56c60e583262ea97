"""Progress bars that redraw on a terminal, and become occasional plain lines in a file."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from tqdm import tqdm

from brain_core.callback import Batches, BuiltIn, Priority
from brain_core.distributed.group import is_main
from brain_core.protocols import Run
from brain_core.stage import Stage
from brain_core.state.loop import LoopState

_REDRAW_SECONDS = 0.25
_LINE_SECONDS = 30.0


class Bars(BuiltIn):
    """Shows each stage's progress on rank 0.

    Args:
        shown: Overrules the run option ``noprogressbar``, unless it is ``None``.
        describe: Gives the figures beside the bar. It is called only when its text will be seen.
    """

    priority = Priority.BARS

    def __init__(self, loop: LoopState, shown: bool | None, describe: Callable[[], str]) -> None:
        self._loop = loop
        self._shown = shown
        self._describe = describe
        self._began: tuple[float, int] | None = None

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        if not (is_main() and (not run.noprogressbar if self._shown is None else self._shown)):
            return contextlib.nullcontext(batches)
        return contextlib.closing(self._with_bar(batches))

    def _with_bar(self, batches: Batches) -> Generator[Any, None, None]:
        current = self._loop.frame
        done = self._loop.frame.step
        if current.stage is Stage.TRAIN and self._began is None:
            self._began = time.monotonic(), self._loop.counters.global_step
        redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        display, pause = (_bar, _REDRAW_SECONDS) if redraws else (_lines, _LINE_SECONDS)
        with display(current.title(current.epoch), done, current.length) as show:
            due = time.monotonic() + pause
            try:
                for batch in batches:
                    done += 1
                    yield batch
                    if time.monotonic() >= due:
                        show(done, self._describe() + self._time_left())
                        due = time.monotonic() + pause
            finally:
                show(done, self._describe())

    def _time_left(self) -> str:
        """For the whole run, at this fit's pace so far, validations and saves included."""
        loop = self._loop
        if loop.frame.stage is not Stage.TRAIN or self._began is None:
            return ""
        steps = loop.counters.global_step - self._began[1]
        left = loop.steps_left(loop.frame.epoch)
        if not steps or left is None:
            return ""
        return f", run ends in {tqdm.format_interval((time.monotonic() - self._began[0]) / steps * left)}"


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
