"""Withdrawing the record of a command that ``fit`` refuses, so that the output folder still describes its run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

_pending: list[Callable[[], None]] = []


def offer(withdraw: Callable[[], None]) -> None:
    """Note how to bring back the record that this start has replaced."""
    _pending[:] = [withdraw]


def cancel() -> None:
    """Keep this start's record, since a fit has accepted the command."""
    _pending.clear()


@contextlib.contextmanager
def on_error(kind: type[Exception]) -> Iterator[None]:
    """Withdraw the record if the block raises such an error before :func:`cancel`."""
    try:
        yield
    except kind:
        while _pending:
            with contextlib.suppress(OSError):  # The error to report is the refusal.
                _pending.pop()()
        raise
