"""A stream of predictions: a test stage that only the callbacks see, and that lasts while the caller reads."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from brain_core.callback import Batches, Callbacks
from brain_core.data.batches import to_device
from brain_core.data.dealing import deal, in_order
from brain_core.data.feed import batches_of
from brain_core.data.gaps import Gap
from brain_core.distributed.layout import Layout
from brain_core.protocols import Task
from brain_core.spans import Context
from brain_core.stage import Stage
from brain_core.state.progress import Progress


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
        runner: Any,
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
            is_dealt = deal(loader, self._layout.mesh)
            results = map(self._predict, stack.enter_context(self._stage(loader)))
            for predictions in itertools.chain.from_iterable(in_order(results) if is_dealt else results):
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
        data = self._progress.measured(batches_of(loader, used_before=False), loader)
        with self._layout.evaluating(), self._callbacks.around_batches(Stage.TEST, data) as batches:
            yield batches

    def _predict(self, batch: Any) -> list[Any]:
        self._progress.count_batch()
        if type(batch) is Gap:  # Ranks that predict together have the same data, and so the same gaps.
            return []
        with torch.no_grad(), self._ignoring_logs():
            predictions = self._task.predict_batch(self._task.transfer_batch_to_device(batch))
        return [to_device(predictions, torch.device("cpu"))]
