"""Epochs of a fixed number of batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from brain_core.data.feed import Feed
from brain_core.data.gaps import Gap


class LoopedLoader:
    """Yields ``length`` batches an epoch, going on where the last epoch stopped and round again as needed.

    Attributes:
        is_at_repeat: Whether the latest batch only repeats examples, to keep the ranks in step.
    """

    def __init__(self, loader: Any, length: int) -> None:
        if length < 1:
            raise ValueError(f"looped_nominal_epoch must be at least 1, but is {length!r}.")
        self.loader = loader
        self.is_at_repeat = False
        self._length = length
        self._feed = Feed(loader)
        self._batches: Iterator[Any] = iter(())
        self._passes = 0
        self._yielded = 0
        self._saved: Mapping[str, Any] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        if self._saved is None:
            self._yielded = 0
        else:
            saved = self._saved
            self._saved = None
            self._passes = saved["passes"]
            self._yielded = saved["yielded"]
            self._batches = self._feed.start(self._passes, saved["feed"])
        return self._epoch()

    def _epoch(self) -> Iterator[Any]:
        while self._yielded < self._length:
            try:
                batch = next(self._batches)
            except StopIteration:
                if self._passes and not self._feed.taken:
                    return
                self._passes += 1
                self._batches = self._feed.start(self._passes)
                continue
            self._yielded += 1
            self.is_at_repeat = type(batch) is Gap
            yield batch.stand_in if self.is_at_repeat else batch
        self._yielded = 0

    def state_dict(self) -> Mapping[str, Any]:
        return self._saved or {
            "passes": self._passes,
            "yielded": self._yielded,
            "feed": self._feed.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._saved = state


def looped_without_states(state: Any) -> Any:
    """Of a looped loader's state, the counts, which are the same on every rank. Of another loader's, ``None``."""
    if not (isinstance(state, Mapping) and state.keys() == {"passes", "yielded", "feed"}):
        return None
    return {**state, "feed": {**state["feed"], "fingerprint": None, "loader": None, "datasets": None}}
