"""The dataset through which a run is observed: the one place that is the same in every trainer."""

from collections.abc import Callable

from torch.utils.data import Dataset

from benchmarks.processes import place
from benchmarks.speed.workloads import Batch


class MarkedBatches(Dataset[Batch]):
    """``steps`` batches for each rank, with a call to ``mark(batches fetched so far)`` before every ``interval``."""

    def __init__(self, batches: list[Batch], steps: int, interval: int, mark: Callable[[int], None]) -> None:
        self.batches, self.interval, self.mark = batches, interval, mark
        self.length, self.fetched = steps * place()[1], 0

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Batch:
        if self.fetched and self.fetched % self.interval == 0:
            self.mark(self.fetched)
        self.fetched += 1
        return self.batches[index % len(self.batches)]
