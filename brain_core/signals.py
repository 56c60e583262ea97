"""Turning a request to stop into a clean end of the window, in the main process and past its workers."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))


class Preemption:
    """Catches SIGTERM, SIGUSR1 and the first Ctrl-C.

    Attributes:
        caught: The number of the first signal, or 0.
    """

    def __init__(self) -> None:
        self.caught = 0
        self._interrupted = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the signals inside the block. Only the main thread can, so elsewhere this does nothing."""
        self.caught, self._interrupted = 0, False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        earlier = {number: signal.signal(number, self._catch) for number in _SIGNALS}
        _listeners(os.getpid()).value += 1
        try:
            yield
        finally:
            _listeners(os.getpid()).value -= 1
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _catch(self, number: int, frame: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True
        self.caught = self.caught or number


def shielded_iterator(loader: Iterable[Any]) -> Iterator[Any]:
    """``iter(loader)``, with workers that outlive a signal to the whole process group.

    A terminal or a cluster's scheduler signals every process of a job. The workers must not die of it, since
    the main process needs their batches to finish its window.
    """
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    if not (_listeners(os.getpid()).value and hasattr(signal, "pthread_sigmask")):
        return iter(loader)
    users_init = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_shield_worker, _listeners(os.getpid()), users_init)
    # Workers inherit the mask, which covers them until their own set-up has run.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = users_init


def _shield_worker(listening: Any, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    def wait() -> None:
        # Afterwards SIGTERM must work again: it is how an exiting parent ends its workers.
        while signal.sigwait(_SIGNALS) != signal.SIGTERM or listening.value:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=wait, daemon=True).start()
    if users_init is not None:
        users_init(worker_id)


@functools.cache
def _listeners(process_id: int) -> Any:
    """How many fits in that process are catching signals, in memory that its workers share."""
    return multiprocessing.RawValue("i", 0)
