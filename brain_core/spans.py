"""Named stretches of work, which a monitor can time or measure. Without a listener they do nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

Context = contextlib.AbstractContextManager[Any]
NOTHING: Context = contextlib.nullcontext()


class Spans:
    """``with spans.span("backward"):`` runs its block inside the context that each listener returns for that name."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[str], Context]] = []

    def span(self, name: str) -> Context:
        # A listener would split the graph of a compiled fit_batch.
        if not self.listeners or torch.compiler.is_compiling():
            return NOTHING
        if len(self.listeners) == 1:  # On a tiny model an ExitStack shows.
            return self.listeners[0](name)
        return all_of(listen(name) for listen in self.listeners)


@contextlib.contextmanager
def all_of(contexts: Iterable[Context]) -> Iterator[None]:
    """Enter each of the contexts."""
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
