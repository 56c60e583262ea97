"""A stream of predictions: a test stage that only the callbacks see, and that lasts while the caller reads."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch

from brain_core.callback import Batches, Callbacks
from brain_core.data.batches import to_device
from brain_core.data.dealing import can_deal, deal, in_order
from brain_core.data.feed import batches_of
from brain_core.data.gaps import Gap
from brain_core.data.lengths import kept_in_step
from brain_core.data.ordering import Parts, by_example, with_known_order
from brain_core.distributed.layout import Layout
from brain_core.protocols import Task
from brain_core.spans import Context
from brain_core.stage import Stage
from brain_core.state.progress import Progress


class Splitter(Protocol):
    """Runs a batch, whole or in parts."""

    def predict(self, batch: Any, loader: Any, predict: Callable[[Any], Any]) -> Parts: ...


class Predictions:
    """Runs one Brain's predictions, one at a time.

    Args:
        ignoring_logs: A context in which what the hooks log is dropped.
    """

    def __init__(
        self,
        task: Task,
        progress: Progress,
        layout: Layout,
        callbacks: Callbacks,
        runner: Splitter,
        ignoring_logs: Callable[[], Context],
    ) -> None:
        self._task, self._progress, self._layout = task, progress, layout
        self._callbacks, self._ignoring_logs = callbacks, ignoring_logs
        self._runner = runner
        self._open: contextlib.ExitStack | None = None

    def stream(self, testing: contextlib.AbstractContextManager[Any]) -> Iterator[Any]:
        """Yield each batch's predictions. ``testing`` enters the test stage, and gives its loader."""
        with contextlib.ExitStack() as stack:
            loader, self._open = stack.enter_context(testing), stack
            is_dealt = can_deal(loader, self._layout.mesh)
            loader, order = with_known_order(loader, shared=is_dealt)
            if is_dealt:
                loader = deal(loader, self._layout.mesh)
            turns: Iterator[Parts] = (self._predict(each, loader) for each in stack.enter_context(self._stage(loader)))
            turns = in_order(turns) if is_dealt else turns
            results = (result for parts in turns for _, result in parts) if order is None else by_example(turns, order)
            for predictions in results:
                yield predictions
                if self._open is not stack:
                    raise RuntimeError("The Brain was put to other work before this prediction had ended.")

    def end(self) -> None:
        """One that the caller has neither finished nor let go of still has the modules in its stage."""
        stack, self._open = self._open, None
        if stack is not None:
            stack.close()

    @contextlib.contextmanager
    def _stage(self, loader: Any) -> Iterator[Batches]:
        self._progress.start_stage(Stage.TEST, None, loader)
        self._callbacks.on_stage_start(Stage.TEST, None)
        self._layout.modules.eval()
        data = batches_of(loader, used_before=False)
        if self._layout.mesh.evaluates_together:
            data = kept_in_step(data, loader, Stage.TEST, self._layout.mesh)
        data = self._progress.measured(data, loader)
        with self._layout.evaluating(), self._callbacks.around_batches(Stage.TEST, data) as batches:
            yield batches

    def _predict(self, batch: Any, loader: Any) -> Parts:
        self._progress.count_batch()
        if type(batch) is not Gap:
            return self._runner.predict(batch, loader, self._run_pass)
        if batch.stand_in is not None:  # Other ranks wait for this one's pass.
            self._run_pass(batch.stand_in)
        return []

    def _run_pass(self, batch: Any) -> Any:
        with torch.no_grad(), self._ignoring_logs():
            predictions = self._task.predict_batch(self._task.transfer_batch_to_device(batch))
        return to_device(predictions, torch.device("cpu"))
