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

    def median_ratio(what: str, mine: list[float], other: list[float]) -> list[str]:
        low, median, high = numpy.quantile(numpy.divide(mine, other), [0.25, 0.5, 0.75])
        return row(what, 1.0, median, f"{median:.3f}x (quartiles {low:.2f}-{high:.2f})")

    gap = numpy.abs(numpy.subtract(ours.losses, theirs.losses)).max()  # A NaN stays, and is a miss.
    yield row("largest gap in a loss", 1e-3, gap, f"{gap:.1e}")
    yield median_ratio("time, median step", ours.seconds, theirs.seconds)
    yield median_ratio("processor time, median step", ours.processor_seconds, theirs.processor_seconds)
    yield ratio("time, all steps", 1.0, sum(ours.seconds), sum(theirs.seconds), "s")
    yield ratio("peak memory", 1.05, ours.peak_mib, theirs.peak_mib, "MiB")
    if is_lora:
        yield ratio("checkpoint", 2.0, ours.checkpoint_mb, theirs.checkpoint_mb, "MB")
