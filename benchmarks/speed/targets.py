"""The performance targets: each is measured, and compared with its limit."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks.speed import footprint, short_fit
from benchmarks.speed.contenders import FULL, brain_core, own_step, plain, unbatched_loader, without_salvage
from benchmarks.speed.counting import count_step
from benchmarks.speed.timing import Spread, Timings, ratio, time_runs, time_steps, untimed_steps
from benchmarks.speed.workloads import IMAGES, WORKLOADS, Workload, image_classifier, with_tensors


class Target(NamedTuple):
    what: str
    limit: float
    value: float
    unit: str
    detail: str

    def row(self) -> list[str]:
        verdict = "met" if self.value <= self.limit else "MISSED"
        measured = f"{self.value:.3f}{self.unit} ({self.detail})"
        return [self.what, f"at most {self.limit:.2f}{self.unit}", measured, verdict]


def _time_target(what: str, limit: float, spread: Spread) -> Target:
    return Target(what, limit, spread.median, "x", f"quartiles {spread.low:.2f}-{spread.high:.2f}")


def step_time(results: dict[str, Timings]) -> Iterator[Target]:
    for name, timings in results.items():
        if name in WORKLOADS and "brain_core" in timings:
            limit = 0.95 if name == "tiny" else 1.00
            yield _time_target(f"step time, {WORKLOADS[name].title}", limit, ratio(timings, "brain_core"))


def short_fit_time(repeats: int, device: str) -> Iterator[Target]:
    what = f"a whole fit of {short_fit.STEPS} steps, 24 BatchNorm blocks, fused AdamW"
    yield _time_target(what, 1.00, ratio(short_fit.time_fits(5 * repeats, device), "brain_core"))


def extras_time(repeats: int, device: str) -> Iterator[Target]:
    """A round is 200 steps, Rollback's interval: the median of shorter ones would leave its snapshots out."""
    workload = dataclasses.replace(WORKLOADS["language"], turn=4, turns=50, rounds=1)
    timings = time_steps(workload, ["plain", FULL], repeats, device)
    what = f"with metrics file, bar, DivergenceGuard and Rollback, {workload.title}"
    yield _time_target(what, 1.02, ratio(timings, FULL))


def own_step_cost(repeats: int, device: str) -> Iterator[Target]:
    """What guarding adds to the plain loop's body. The targets are counts, and the time stands beside them.

    On the CPU, AdamW makes some host reads of its own.
    """
    for workload in (WORKLOADS["tiny"], WORKLOADS["language"]):
        unguarded, guarded = (count_step(workload, train, device) for train in (plain, own_step))
        timings = time_runs({"plain": (workload, plain), "own": (workload, own_step)}, repeats, device)
        what, time = f"a step of your own, {workload.title}", f"{ratio(timings, 'own').median:.3f}x the time"
        yield Target(f"{what}: added passes over gradients", 1, round(guarded.passes - unguarded.passes, 6), "", time)
        yield Target(f"{what}: added host reads", 1, guarded.reads - unguarded.reads, "", f"{guarded.reads:g} in all")


def salvage_time(repeats: int, device: str) -> Iterator[Target]:
    for workload in WORKLOADS.values():
        if device == "cpu" or workload.ranks == 1:
            yield salvage_when_clean(workload, repeats, device)
    yield salvage_when_dirty(IMAGES, repeats, device)


def salvage_when_clean(workload: Workload, repeats: int, device: str) -> Target:
    """The limit is near the method's error, so a control shows that: the run without Salvage again."""
    trainers = {"without": without_salvage, "control": without_salvage, "with": brain_core}
    timings = time_runs({name: (workload, train) for name, train in trainers.items()}, repeats, device)
    target = _time_target(f"Salvage, clean, {workload.title}", 1.01, ratio(timings, "with", "without"))
    return target._replace(detail=f"{target.detail}, control {ratio(timings, 'control', 'without').median:.3f}")


def salvage_when_dirty(workload: Workload, repeats: int, device: str) -> Target:
    """Against clean batches without Salvage, since dirty ones would stop that run.

    The dirt begins with the first timed step and the run is one round, so neither the warm-up nor a median hides the
    first searches. Both runs have an output folder, so that writing the list counts too.
    """
    runs = {}
    for name, share, train in (("without", 0.0, without_salvage), ("with", 0.01, brain_core)):
        build = functools.partial(image_classifier, share, untimed_steps(workload))
        trainer = functools.partial(train, load=unbatched_loader, output_folder="run")
        runs[name] = dataclasses.replace(workload, build=build), trainer
    what = f"Salvage, 1% of NaN inputs, the first {workload.turns * workload.turn} steps, {workload.title}"
    return _time_target(what, 1.15, ratio(time_runs(runs, repeats, device), "with", "without"))


def peak_memory(repeats: int, device: str) -> Iterator[Target]:
    """On the CPU the figure leaves out the one copy of the weights that ``DivergenceGuard`` keeps in main memory."""
    for name in ("wide", "language"):
        workload = WORKLOADS[name]
        theirs, ours = (
            statistics.median(footprint.peak_memory(workload, contender, device) for _ in range(repeats))
            for contender in ("plain", "brain_core")
        )
        copy = footprint.weights_size(workload.task().model) if device == "cpu" else 0.0
        detail = f"{ours:.0f} against {theirs:.0f} MiB, of which {copy:.0f} are the copy"
        yield Target(f"peak memory beyond one copy, {workload.title}", 1.02, (ours - copy) / theirs, "x", detail)


def safe_memory(repeats: int, device: str) -> Iterator[Target]:
    for megabytes in (100, 400):
        peak = statistics.median(footprint.peak_with_safety(megabytes) for _ in range(repeats))
        what = f"peak memory with Adam, Rollback, EMA and background saves, over {megabytes} MB of weights"
        yield Target(what, 14, peak, "x", "with one rollback")


def memory_growth(repeats: int, device: str) -> Iterator[Target]:
    """Flat is taken as under 1 MiB, which one float kept per step would exceed threefold."""
    resident = footprint.resident_memory(WORKLOADS["tiny"], "brain_core", device, 100_000, 10_000)
    early, late = resident[10_000], resident[100_000]
    yield Target("memory growth, step 10,000 to 100,000", 1.0, late - early, " MiB", f"from {early:.0f} MiB")


def tensor_growth(repeats: int, device: str) -> Iterator[Target]:
    """The plain loop is linear in the tensors, so the ratio to it rises only if the overhead is worse than linear.

    The overhead itself, a difference that may be near zero or below, cannot be divided by.
    """
    runs = [time_steps(with_tensors(count), ["plain", "brain_core"], repeats, device) for count in (100, 1000)]
    few, many = (ratio(timings, "brain_core").median for timings in runs)
    what = "ratio to the plain loop, 1,000 against 100 parameter tensors"
    yield Target(what, 1.05, many / few, "x", f"{many:.3f} against {few:.3f}")


def import_time(repeats: int, device: str) -> Iterator[Target]:
    yield Target("import beyond torch", 0.2, footprint.import_seconds(repeats), " s", f"median of {repeats}")


MEASUREMENTS: dict[str, Callable[[int, str], Iterator[Target]]] = {
    "short": short_fit_time,
    "extras": extras_time,
    "own": own_step_cost,
    "salvage": salvage_time,
    "peak": peak_memory,
    "safety": safe_memory,
    "growth": memory_growth,
    "tensors": tensor_growth,
    "import": import_time,
}
