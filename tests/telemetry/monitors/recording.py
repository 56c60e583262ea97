"""Reading back what monitors log, and a clock that moves only when told to."""

from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from brain_core import DataParallel, FullyShard, TensorParallel

PLANS = {
    "ddp": DataParallel,
    "fsdp": FullyShard,
    "tensor": lambda: TensorParallel({"model.0": ColwiseParallel(), "model.4": RowwiseParallel()}),
}


class Rows(dict):
    """A logger that keeps each step's values."""

    def log_metrics(self, metrics, step):
        self.setdefault(step, {}).update(metrics)

    def curve(self, name):
        return {step: row[name] for step, row in self.items() if name in row}

    def under(self, prefix, step):
        return {name: value for name, value in self[step].items() if name.startswith(prefix)}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds


def share_of(batches, rank, plan):
    """Each rank's half of every batch, unless the ranks share their data."""
    return batches if plan == "tensor" else [tuple(part.chunk(2)[rank] for part in batch) for batch in batches]
