"""Running the checks' probes at the end of a debug run."""

from __future__ import annotations

import copy
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from brain_core.checks.check import Check
from brain_core.checks.findings import Findings, Panel, note_failure
from brain_core.checks.graph import LossGraph, recording_lines
from brain_core.checks.sandbox import Inconclusive, Sandbox
from brain_core.context import RunContext
from brain_core.data.gaps import Gap
from brain_core.data.loader import innermost
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks, run_on_main
from brain_core.logs import logger
from brain_core.recovery.lockstep import Abandoned, in_lockstep
from brain_core.stage import Stage
from brain_core.state.loop import Frame

_INCONCLUSIVE = "no sign"


class Probes:
    """Keeps the run's first training batch, and probes with it. All ranks use rank 0's, and so make the same passes."""

    def __init__(self, context: RunContext, checks: Sequence[Check], findings: Findings) -> None:
        self._context = context
        self._checks = checks
        self._findings = findings
        self._kept: tuple[Any, int] | None = None
        self._frame: Frame | None = None
        self._modes: list[tuple[nn.Module, bool]] = []

    def keep(self, batch: Any) -> None:
        if self._frame is None and type(batch) is not Gap:
            frame = self._context.loop.frame
            self._frame = dataclasses.replace(frame, step=1, counter=copy.copy(frame.counter))
            self._frame.counter.warns = False  # A probe's batches are not the sizes that the loader makes.
            self._modes = [(module, module.training) for module in self._context.modules.modules()]
            self._kept = BatchView(batch).copy(), _examples_in(batch, frame)

    def run(self) -> None:
        """Every rank must call this."""
        kept = run_on_main(lambda: self._kept)
        is_ready = all(gather_from_ranks(kept is not None and self._frame is not None))
        if not is_ready or kept is None or self._frame is None:
            return
        errors: dict[str, str] = {}
        with self._context.loop.push(self._frame):
            self._attempt("of the graph", Stage.TRAIN, kept, self._read_graph)
            for check in self._checks:
                for stage in check.stages if type(check).probe is not Check.probe else ():
                    errors[check.name] = self._attempt(check.name, stage, kept, functools.partial(self._probe, check))
                    if not errors[check.name]:
                        break
        if failed := [name for name, error in errors.items() if error not in ("", _INCONCLUSIVE)]:
            logger.info(f"These probes could not be made: {', '.join(failed)}. The first met {errors[failed[0]]}")

    def _attempt(self, name: str, stage: Stage, kept: tuple[Any, int], work: Callable[[Sandbox], None]) -> str:
        """Return what kept any rank from a conclusion, or nothing."""
        obstacle = ""
        try:
            with in_lockstep(self._context.mesh):
                work(Sandbox(self._context, *kept, stage, self._modes))
        except (Inconclusive, Abandoned):
            obstacle = _INCONCLUSIVE
        except Exception as error:
            note_failure(name)
            obstacle = f"{type(error).__name__}: {textwrap.shorten(str(error), 200)}"
        return max(gather_from_ranks(obstacle), key=len)

    def _probe(self, check: Check, sandbox: Sandbox) -> None:
        self._findings.add(check, check.probe(sandbox))

    def _read_graph(self, sandbox: Sandbox) -> None:
        """A compiled module is one node in the run's own graph, and a probe's pass is not compiled."""
        fresh = Panel([type(check)(self._context) for check in self._checks], self._findings)
        with sandbox.running(sandbox.batch, training=True, around=recording_lines()) as result:
            fresh.tell(Check.on_graph, LossGraph(result.loss, batch=sandbox.batch))


def _examples_in(batch: Any, frame: Frame) -> int:
    """How many there are along dimension 0, or 0 if that may be time, as in a batch that comes ready made."""
    view = BatchView(batch)
    size = view.size
    loader = frame.fit.feed and innermost(frame.fit.feed.loader)
    has_a_column = any(array.shape == (size,) or address == ("input_ids",) for address, array in view.arrays())
    return size if has_a_column or size == getattr(loader, "batch_size", None) else 0
