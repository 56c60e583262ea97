"""Print the time to a trained model: python -m benchmarks.race [--faults kills all] [--contenders brain_core]"""

import argparse
import dataclasses
import math
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import processes, tables
from benchmarks.race.supervisor import Result, supervise
from benchmarks.race.task import FAULTS, Job
from benchmarks.race.trainers import TRAINERS

ROWS = {"none": "none, but with saves", **FAULTS, "all": "all five"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    contenders = [name for name in TRAINERS if name != "plain"]
    parser.add_argument("--faults", nargs="+", choices=list(ROWS), default=list(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--controls", type=int, default=3, help="runs of the plain loop, spread among the others")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; each needs a core")
    parser.add_argument("--seed", type=int, default=0, help="of the model, the data's order and the faults' places")
    arguments = parser.parse_args()
    if min(arguments.controls, arguments.jobs) < 1:
        parser.error("--controls and --jobs must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    rows, contenders = list(dict.fromkeys(arguments.faults)), list(dict.fromkeys(arguments.contenders))
    processes.prepare(contenders)
    healthy = Job(seed=arguments.seed)

    def run(entry: tuple[str, str]) -> Result:
        row, name = entry
        faults = tuple(fault for fault in FAULTS if row in (fault, "all"))
        result = supervise(name, dataclasses.replace(healthy, faults=faults))
        print(f"{row}, {name}: {result.duration:,.0f} units, {result}", file=sys.stderr, flush=True)
        spare = result.starts - 1 - 5 * ("kills" in faults) - ("hang" in faults)
        if spare < 0 or (spare and not (name == "lightning" and "burst" in faults)):  # That restarts at each spike.
            print("  That is not one start for each kill and hang: the cell is void.", file=sys.stderr)
            result.seconds = math.nan
        return result

    def cell(result: Result) -> str:
        if result.loss > healthy.target:
            return f"never: {result.loss:.2f} after {result.duration / baseline:.2f}x"
        return f"{result.duration / baseline:.2f}x ({result.furthest:,})"

    entries = [(row, name) for row in rows for name in contenders]
    for number in reversed(range(arguments.controls)):
        entries.insert(len(rows) * len(contenders) * number // arguments.controls, (f"control {number}", "plain"))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = dict(zip(entries, pool.map(run, entries), strict=True))

    controls = [result for (_, name), result in results.items() if name == "plain"]
    if any(result.loss > healthy.target for result in controls):
        raise SystemExit(f"The plain loop did not reach a loss of {healthy.target} on this Python's source.")
    baseline = statistics.median(result.duration for result in controls)
    times = ", ".join(f"{result.seconds:.1f}" for result in controls)
    errors = ", ".join(f"{result.duration / baseline:.3f}x" for result in controls)
    print(f"\n{tables.versions(contenders)}")
    print(f"The plain loop reaches {healthy.target} at batch {controls[0].furthest:,}, in {times} s: {errors}.")
    print("Wall time at an even pace of the machine, against their median, and the batch that reached the target:\n")
    lines = [[ROWS[row], *(cell(results[row, name]) for name in contenders)] for row in rows]
    own = [[results[row, name] for row in rows] for name in contenders]
    startups = [f"{statistics.median(each.startup / each.starts for each in runs):.1f} s" for runs in own]
    starts = [str(runs[-1].starts) for runs in own]
    lines += [["starts, in that last row", *starts], ["start-up, for each start", *startups]]
    print(tables.markdown(["faults", *contenders], lines))


if __name__ == "__main__":
    main()
