"""A stream of predictions: a test stage that only the callbacks see, and that lasts while the caller reads.

A later ``fit``, ``evaluate`` or ``predict`` ends it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from brain_core.callback import Batches
from brain_core.data.dealing import can_deal, deal, in_order
from brain_core.data.gaps import Gap
from brain_core.data.ordering import Parts, by_example, with_known_order
from brain_core.data.transfer import to_device
from brain_core.distributed.group import working_alone
from brain_core.protocols import Run
from brain_core.runtime import Runtime
from brain_core.stage import Stage
from brain_core.state.eval_mode import note_pause


class Predictions:
    """Runs one Brain's predictions, one at a time."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._context = runtime.context
        self._open: contextlib.ExitStack | None = None

    def stream(
        self,
        brain: Run,
        data: Any,
        arguments: Mapping[str, Any] | None,
        keys: tuple[str | None, str | None],
        bar: bool | None,
    ) -> Iterator[Any]:
        """Yield each batch's predictions, from the checkpoint that the ``max_key`` and ``min_key`` choose."""
        runtime = self._runtime
        mesh = self._context.mesh
        self.end()
        with contextlib.ExitStack() as stack:
            stack.enter_context(runtime.testing(bar))
            with working_alone():  # Its batches are dealt out whole, so that their order is kept.
                loader = runtime.loader(data, Stage.TEST, arguments)
            runtime.start_test("Predicting with", *keys)
            self._open = stack
            is_dealt = can_deal(loader, mesh)
            loader, order = with_known_order(loader, shared=is_dealt)
            if is_dealt:
                loader = deal(loader, mesh)
            batches = stack.enter_context(self._stage(loader))
            turns: Iterator[Parts] = (self._predict(brain, each, loader) for each in batches)
            turns = in_order(turns) if is_dealt else turns
            results = (result for parts in turns for _, result in parts) if order is None else by_example(turns, order)
            for predictions in results:
                yield predictions
                if self._open is not stack:
                    raise RuntimeError("The Brain was put to other work before this prediction had ended.")

    def end(self) -> None:
        """Close any prediction that the caller has left unfinished, which still holds the modules in its test stage."""
        stack = self._open
        self._open = None
        if stack is not None:
            stack.close()

    @contextlib.contextmanager
    def _stage(self, loader: Any) -> Iterator[Batches]:
        context = self._context
        note_pause(context.modules)
        context.loop.start_stage(Stage.TEST, None, loader)
        context.callbacks.on_stage_start(Stage.TEST, None)
        context.modules.eval()
        data = context.loop.evaluation_batches(loader, in_step=context.mesh.evaluates_together)
        with context.layout.evaluating(), context.callbacks.around_batches(Stage.TEST, data) as batches:
            yield batches

    def _predict(self, brain: Run, batch: Any, loader: Any) -> Parts:
        def run_pass(batch: Any) -> Any:
            with torch.no_grad(), frame.ignoring_logs():
                predictions = brain.predict_batch(brain.transfer_batch_to_device(batch))
            return to_device(predictions, torch.device("cpu"))

        frame = self._context.loop.frame
        frame.step += 1
        if type(batch) is not Gap:
            return self._runtime.runner.predict(batch, loader, run_pass)
        if batch.stand_in is not None:  # Other ranks wait for this one's pass.
            run_pass(batch.stand_in)
        return []
