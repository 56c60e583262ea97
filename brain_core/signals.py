"""Turning a request to stop into a clean end of the window, without changing what the user's processes do."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from brain_core.exits import say

#: After a signal, the seconds without a finished batch until the step is given up, and until the process is.
PATIENCE = 20.0
DEADLINE = 120.0

_SIGNALS = tuple(getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name))
# For each of our handlers that is installed, outermost first: it, and those that it has replaced.
_installed: list[tuple[Any, dict[int, Any]]] = []
_uninterrupted: list[None] = []
_forking = threading.local()


class GivenUp(SystemExit):
    """Raised inside a step that is stuck, so that the finished ones can be saved."""


class Preemption:
    """Catches SIGTERM, SIGUSR1 and the first Ctrl-C, says so at once, and sees to it that the run does stop.

    The handlers cannot act while C code holds the GIL.

    Attributes:
        caught: The number of the first signal, or 0.
    """

    def __init__(self) -> None:
        self.caught = 0
        self._interrupted = self._overdue = False

    @contextlib.contextmanager
    def listening(self, progress: Callable[[], object], can_save: Callable[[], bool]) -> Iterator[None]:
        """Catch the signals inside the block. Only the main thread can, so elsewhere this does nothing.

        Args:
            progress: Returns something that changes with each batch.
            can_save: Whether the finished steps could be saved if the step in progress were given up.
        """
        self.caught = 0
        self._interrupted = False
        self._overdue = False
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with _catching(functools.partial(self._catch, can_save), functools.partial(self._watch, progress)):
            _listeners(os.getpid()).value += 1
            try:
                yield
            finally:
                _listeners(os.getpid()).value -= 1
        if self.caught:  # It came after the last step, and what follows the fit must not run either.
            raise SystemExit(128 + self.caught)

    def _catch(self, can_save: Callable[[], bool], number: int, frame: object) -> None:
        self.caught = self.caught or number
        if self._overdue:
            self._overdue = False
            if not _uninterrupted and can_save():
                say(f"No batch has finished for {PATIENCE:g} s, so the one in progress is given up.")
                raise GivenUp(128 + self.caught)
        elif number == signal.SIGINT:
            if self._interrupted:
                raise KeyboardInterrupt
            self._interrupted = True

    def _watch(self, progress: Callable[[], object], arrivals: Iterator[int]) -> None:
        """In a thread, since a handler must wait for the main one, which may be stuck outside Python."""
        if not (number := next(filter(None, arrivals), 0)):
            return
        self.caught = self.caught or number
        say(
            f"Got {signal.Signals(number).name}. The run saves and stops after this step, and ends in any case "
            f"once no batch has finished for {DEADLINE:g} s."
        )
        seen = progress()
        since = time.monotonic()
        nudged = False
        for _ in arrivals:
            if _uninterrupted or progress() != seen:
                seen = progress()
                since = time.monotonic()
                nudged = False
            elif time.monotonic() - since >= DEADLINE:
                say(f"No batch has finished for {DEADLINE:g} s, so the run ends without another save.")
                exit_now(128 + self.caught)
            elif time.monotonic() - since >= PATIENCE and not nudged and hasattr(signal, "pthread_kill"):
                self._overdue = nudged = True
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def exit_now(status: int) -> NoReturn:
    """End the process and its loaders' workers from any thread, without unwinding."""
    for child in multiprocessing.active_children():
        if child.daemon:
            child.kill()
    os._exit(status)


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """For work that a stop must wait for however long it takes, such as a save."""
    _uninterrupted.append(None)
    try:
        yield
    finally:
        _uninterrupted.pop()


def is_uninterrupted() -> bool:
    """Whether such work is under way."""
    return bool(_uninterrupted)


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
    # Workers inherit the mask, which covers them until their own set-up has run. A fork server would keep it.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method == "spawn":  # Its first start would lift the mask.
        multiprocessing.resource_tracker.ensure_running()
    others = set(multiprocessing.active_children())
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, () if method == "forkserver" else _SIGNALS)
    try:
        return iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loader.worker_init_fn = users_init
        _workers(os.getpid()).update(each for each in set(multiprocessing.active_children()) - others if each.daemon)


def _shield_worker(listening: Any, users_init: Callable[[int], None] | None, worker_id: int) -> None:
    """A program that the worker starts loses its handlers, whereas it would inherit a mask."""
    parent = os.getppid()

    def watch(arrivals: Iterator[int]) -> None:
        # SIGTERM works again once the fit is over, or its process is.
        if any(number == signal.SIGTERM and not (listening.value and os.getppid() == parent) for number in arrivals):
            os._exit(0)

    vars(_forking)["shield"] = shield = _catching(lambda *_: None, watch)  # It lasts as long as the worker.
    shield.__enter__()
    for number in _SIGNALS:
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    if users_init is not None:
        users_init(worker_id)


@contextlib.contextmanager
def _catching(handler: Callable[[int, Any], None], watch: Callable[[Iterator[int]], None]) -> Iterator[None]:
    """Install the handler, and run ``watch`` in a thread. That gets each signal as it comes, and a 0 now and then."""
    reader, writer = socket.socketpair()
    process_id = os.getpid()
    with reader, writer:
        writer.setblocking(False)
        reader.settimeout(0.25)
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        thread = threading.Thread(target=watch, args=[_arrivals(reader, wakeup)], daemon=True)
        thread.start()
        _installed.append((handler, {number: signal.signal(number, handler) for number in _SIGNALS}))
        try:
            yield
        finally:
            if os.getpid() == process_id:  # A forked child that unwinds must not end its parent's watch.
                for number, earlier in _installed.pop()[1].items():
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
                signal.set_wakeup_fd(wakeup)
                writer.send(b"\0")
                thread.join()


def _arrivals(reader: socket.socket, earlier_wakeup: int) -> Iterator[int]:
    while True:
        try:
            number = reader.recv(1)
        except TimeoutError:
            yield 0
            continue
        if number in (b"", b"\0"):
            return
        if earlier_wakeup >= 0:  # An event loop, as in a notebook, is waiting for it too.
            with contextlib.suppress(OSError):
                os.write(earlier_wakeup, number)
        yield number[0] if number[0] in _SIGNALS else 0


@functools.cache
def _listeners(process_id: int) -> Any:
    """How many fits in that process are catching signals, in memory that its workers share."""
    return multiprocessing.RawValue("i", 0)


@functools.cache
def _workers(process_id: int) -> weakref.WeakSet[Any]:
    """That process's shielded workers. At exit it would wait for ever for one that is stuck outside Python."""
    workers: weakref.WeakSet[Any] = weakref.WeakSet()

    def kill() -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler takes a killed worker for an error.
        for worker in list(workers):
            worker.kill()

    multiprocessing.util.Finalize(None, kill, exitpriority=0)
    return workers


def _before_fork() -> None:
    """Hold signals back: one that reached the child before its handlers were put back would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _installed else None


def _after_fork(*, in_child: bool) -> None:
    if in_child and _installed:
        signal.set_wakeup_fd(-1)
        while _installed:
            ours, replaced = _installed.pop()
            for number, earlier in replaced.items():
                if signal.getsignal(number) == ours:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
    if (mask := getattr(_forking, "mask", None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=functools.partial(_after_fork, in_child=False),
        after_in_child=functools.partial(_after_fork, in_child=True),
    )
