"""Ending a process that is stuck, without depending on the very thing that may be."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import threading
import time

from brain_core.extras import imported

_STDERR = 2
# Unlike its parent, this logger speaks on every rank.
_logger = logging.getLogger("brain_core.signals")
_lock = threading.RLock()
_deadline: float | None = None


def is_pruning(error: BaseException | None) -> bool:
    """Whether the error is Optuna's way to end a trial that is not worth going on with."""
    return isinstance(error, imported("optuna", "TrialPruned") or ())


def say(message: str) -> None:
    """Log a warning on this rank, or write it to stderr if the log is stuck, or give up if that is too."""

    def write() -> None:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"{message}\n".encode(errors="backslashreplace"))

    for attempt in (lambda: _logger.warning(message), write):
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(2)
        if not thread.is_alive():
            return


def exit_after(seconds: float | None) -> None:
    """Unless this is called again in time, write every thread's stack and exit with status 1. ``None`` is for never.

    The timer is faulthandler's, which needs no GIL, and of which a process has one.
    """
    global _deadline
    with _lock:
        _deadline = None if seconds is None else time.monotonic() + seconds
        if seconds is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, file=_STDERR, exit=True)


def _before_fork() -> None:
    """A child would inherit the timer without its thread, and wait for that for ever when it exits."""
    _lock.acquire()
    if _deadline is not None:
        faulthandler.cancel_dump_traceback_later()


def _after_fork_in_parent() -> None:
    if _deadline is not None:
        exit_after(max(_deadline - time.monotonic(), 1.0))
    _lock.release()


def _after_fork_in_child() -> None:
    global _lock, _deadline
    _lock = threading.RLock()
    _deadline = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
