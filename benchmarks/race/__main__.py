"""Print the time to a trained model: python -m benchmarks.race [--faults kills all] [--contenders brain_core]"""

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import processes, tables
from benchmarks.race.results import Entry, Results
from benchmarks.race.supervisor import Result, supervise
from benchmarks.race.task import FAULTS, Job
from benchmarks.race.trainers import TRAINERS

ROWS = {**FAULTS, "all": "all five"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    contenders = [name for name in TRAINERS if name != "plain"]
    parser.add_argument("--faults", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; each needs a core")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the model, the data and the faults")
    parser.add_argument("--results", type=Path, help="keeps the runs, to go on later with the same code and machine")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return arguments


def run(entry: Entry) -> Result:
    faults = tuple(fault for fault in FAULTS if entry.row in (fault, "all"))
    result = supervise(entry.trainer, Job(faults, seed=entry.seed))
    print(f"{entry}: {result.duration:,.0f} units, {result}", file=sys.stderr, flush=True)
    spare = result.starts - 1 - 5 * ("kills" in faults) - ("hang" in faults)
    restarts_at_spikes = entry.trainer == "lightning" and "burst" in faults
    if spare < 0 or (spare and not restarts_at_spikes):
        print("  That is not one start for each kill and hang: the cell is void.", file=sys.stderr)
        result.seconds = math.nan
    return result


def cell(results: Sequence[Result], baselines: Sequence[Result]) -> str:
    """The mean and the range over the seeds of the time, as a multiple of the plain loop's with the same seed."""
    pairs = zip(results, baselines, strict=True)
    ratios = [ours.duration / plain.duration for ours, plain in pairs if ours.loss <= Job.target]
    if not ratios:
        return "not reached"
    reached = f", reached with {len(ratios)} of {len(results)}" if len(ratios) < len(results) else ""
    spread = f" ({min(ratios):.2f}-{max(ratios):.2f})" if len(ratios) > 1 else ""
    return f"{statistics.fmean(ratios):.2f}x{spread}{reached}"


def main() -> None:
    arguments = parse_arguments()
    rows, contenders, seeds = (
        [*dict.fromkeys(each)] for each in (arguments.faults, arguments.contenders, arguments.seeds)
    )
    processes.prepare(contenders)
    cells = [("none", "plain"), *itertools.product(rows, contenders)]
    entries = [Entry(row, name, seed) for seed in seeds for row, name in cells]
    done = Results(arguments.results)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda entry: done.add(entry, run(entry)), [each for each in entries if each not in done.known]))
    results = {(row, name): [done.known[Entry(row, name, seed)] for seed in seeds] for row, name in cells}

    baselines = results["none", "plain"]
    if any(result.loss > Job.target for result in baselines):
        raise SystemExit(f"The plain loop did not reach a loss of {Job.target} on this Python's source.")
    print(f"\n{tables.versions(contenders)}")
    for seed, result in zip(seeds, baselines, strict=True):
        print(f"With seed {seed}, the plain loop takes {result.furthest:,} batches and {result.seconds:.0f} s.")
    lines = [[ROWS[row], *(cell(results[row, name], baselines) for name in contenders)] for row in rows]
    restarts = [
        [each for row in rows for result in results[row, name] for each in result.restarts] for name in contenders
    ]
    if all(restarts):
        lines.append(["a restart, median", *(f"{statistics.median(each):.2f} s" for each in restarts)])
    print(f"\n{tables.markdown(['faults', *contenders], lines)}")


if __name__ == "__main__":
    main()
