"""Withdrawing the record of a command that ``fit`` refuses, so that the output folder still describes its run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator


@dataclasses.dataclass
class _Replacement:
    """This start's record has replaced an earlier one. ``swap`` exchanges the two."""

    swap: Callable[[], None]
    is_withdrawn: bool = False

    def set_withdrawn(self, is_withdrawn: bool) -> None:
        if is_withdrawn != self.is_withdrawn:
            self.is_withdrawn = is_withdrawn
            with contextlib.suppress(OSError):  # It must neither hide the refusal nor stop a fit.
                self.swap()


_replacement: _Replacement | None = None


def offer(swap: Callable[[], None] | None) -> None:
    """Note how to exchange this start's record with the one that it has replaced, if there is one."""
    global _replacement
    _replacement = None if swap is None else _Replacement(swap)


def accept() -> None:
    """Keep this start's record for good, since a fit has accepted the command."""
    if _replacement is not None:
        _replacement.set_withdrawn(False)
    offer(None)


@contextlib.contextmanager
def on_error(kind: type[Exception]) -> Iterator[None]:
    """Withdraw the record if the block raises such an error before :func:`accept`."""
    try:
        yield
    except kind:
        if _replacement is not None:
            _replacement.set_withdrawn(True)
        raise
