"""End a script on a user's mistake: one message, and status 2 on every rank."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from brain_core.config.errors import HparamsError
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import ddp_init_group, is_main, launched
from brain_core.options import OptionError

STATUS = 2
_PATIENCE_SECONDS = 30


@contextlib.contextmanager
def exit_on_mistake() -> Iterator[None]:
    """If the block meets a mistake on any rank, exit on all of them. Every rank must enter it."""
    try:
        yield
    except (HparamsError, OptionError) as error:
        messages = _tell_other_ranks(str(error))
    else:
        messages = gather_from_ranks("")
    if any(messages):
        _exit(messages)


def _tell_other_ranks(message: str) -> list[str]:
    if not launched():
        return gather_from_ranks(message)

    def leave_alone() -> NoReturn:
        print(f"error: {message}", file=sys.stderr, flush=True)
        os._exit(STATUS)

    # The others may be out of reach: waiting in another collective, or joined through another backend.
    watchdog = threading.Timer(_PATIENCE_SECONDS, leave_alone)
    watchdog.start()
    try:
        ddp_init_group({"device": "cpu"})
        return gather_from_ranks(message)
    except (RuntimeError, ValueError):
        print(f"error: {message}", file=sys.stderr)
        raise SystemExit(STATUS) from None
    finally:
        watchdog.cancel()


def _exit(messages: list[str]) -> NoReturn:
    if launched() and threading.current_thread() is threading.main_thread():
        # torchrun ends the other ranks as soon as one exits, which could cut off the message.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if is_main():
        first = next(rank for rank, message in enumerate(messages) if message)
        print(f"error{f' on rank {first}' if first else ''}: {messages[first]}", file=sys.stderr, flush=True)
    raise SystemExit(STATUS)
