"""What the recipe must reach beside the Trainer."""

from collections.abc import Iterator

import numpy

from benchmarks.finetune.turns import Result


def rows(ours: Result, theirs: Result, *, is_lora: bool) -> Iterator[list[str]]:
    """What, the limit, the measurement and the verdict."""

    def row(what: str, limit: float, value: float, measured: str) -> list[str]:
        return [what, f"{limit:g}", measured, "met" if value <= limit else "MISSED"]

    def ratio(what: str, limit: float, mine: float, other: float, unit: str) -> list[str]:
        return row(what, limit, mine / other, f"{mine / other:.3f}x ({mine:.4g} against {other:.4g} {unit})")

    gap = numpy.abs(numpy.subtract(ours.losses, theirs.losses)).max()  # A NaN stays, and is a miss.
    yield row("largest gap in a loss", 1e-3, gap, f"{gap:.1e}")
    low, median, high = numpy.quantile(numpy.divide(ours.seconds, theirs.seconds), [0.25, 0.5, 0.75])
    yield row("time, median step", 1.0, median, f"{median:.3f}x (quartiles {low:.2f}-{high:.2f})")
    yield ratio("time, all steps", 1.0, sum(ours.seconds), sum(theirs.seconds), "s")
    yield ratio("peak memory", 1.05, ours.peak_mib, theirs.peak_mib, "MiB")
    if is_lora:
        yield ratio("checkpoint", 2.0, ours.checkpoint_mb, theirs.checkpoint_mb, "MB")
