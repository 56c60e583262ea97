"""Run every task with the default guards and Rollback, and exit with 1 if a target is missed.

    python -m benchmarks.recovery [--seeds 30 31 32] [--only WORD ...] [--sweep]

Each line is one task over all the seeds. The defaults were tuned on other seeds.
"""

import argparse
import functools
import itertools
import logging
import statistics
import sys
from collections.abc import Iterable, Sequence

import torch

from benchmarks.recovery import kinds, starts, tasks
from benchmarks.recovery.runs import Result, run

MOST_SKIPPED = 0.005
HEALTHY, FAILING = tasks.HEALTHY | starts.HEALTHY, tasks.FAILING | starts.FAILING


@functools.cache
def clean_run(name: str, seed: int) -> Result:
    return run(HEALTHY[name](seed))


def judge_healthy(name: str, seeds: Sequence[int]) -> bool:
    """A run without a skip must end with the bits of one that has only the built-in guards."""
    results = [clean_run(name, seed) for seed in seeds]
    alarms, skipped = sum(len(each.rollbacks) + each.stopped for each in results), sum(each.skipped for each in results)
    updates = sum(len(each.records) for each in results)
    worst = max(each.skipped / len(each.records) for each in results)
    same = [
        torch.equal(result.weights, run(HEALTHY[name](seed), guarded=False).weights)
        for seed, result in zip(seeds, results, strict=True)
        if not result.skipped
    ]
    figures = (
        f"{alarms} alarms, {skipped} of {updates} updates skipped, at most {worst:.2%} of a run, "
        f"same bits in {sum(same)} of {len(same)}"
    )
    return show(name, not alarms and worst <= MOST_SKIPPED and all(same), figures)


def judge_failing(name: str, seeds: Sequence[int]) -> bool:
    """The run with only the built-in guards is there for scale, so it has only the first seed."""
    task, clean, most = FAILING[name]
    results, references = [run(task(seed)) for seed in seeds], [clean_run(clean, seed) for seed in seeds]
    pairs = list(zip(results, references, strict=True))
    ratios = [result.final_loss / reference.final_loss for result, reference in pairs]
    unguarded = run(task(seeds[0]), guarded=False)
    figures = (
        f"ratio {' '.join(f'{ratio:.3f}' for ratio in ratios)} (target {most}), "
        f"last rate {span(result.rate / reference.rate for result, reference in pairs)} of the reference's, "
        f"rollbacks {span(len(each.rollbacks) for each in results)}, stops {sum(each.stopped for each in results)}, "
        f"unguarded {'stops' if unguarded.stopped else span([unguarded.final_loss / references[0].final_loss])}"
    )
    return show(name, all(ratio <= most for ratio in ratios) and not any(each.stopped for each in results), figures)


def sweep(words: Sequence[str], seeds: Sequence[int]) -> None:
    """Print each kind's mean loss at the rates around its tuned one, with only the built-in guards."""
    for kind, optimizer in itertools.product(kinds.KINDS, kinds.OPTIMIZERS):
        if any(word in f"{kind}, {optimizer}" for word in words):
            print(f"{kind}, {optimizer}", end="")
            for times in (0.1, 1 / 3, 1, 3, 10):
                results = [run(starts.training(kind, optimizer, seed, times), guarded=False) for seed in seeds]
                print(f" | {results[0].rate:.2g}: {statistics.fmean(each.final_loss for each in results):.4g}", end="")
            print(flush=True)


def span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (ordered[0], ordered[-1])))


def show(name: str, met: bool, figures: str) -> bool:
    print(f"{'ok  ' if met else 'MISS'} {name:<48} {figures}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(30, 33))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="tasks whose name holds such a word")
    parser.add_argument("--sweep", action="store_true", help="measure the rates around the tuned ones instead")
    arguments = parser.parse_args()
    judges = dict.fromkeys(FAILING, judge_failing) | dict.fromkeys(HEALTHY, judge_healthy)
    chosen = [name for name in judges if any(word in name for word in arguments.only)]
    if not chosen:
        parser.error(f"--only matches no task. The tasks are: {'; '.join(judges)}.")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    if arguments.sweep:
        sweep(arguments.only, arguments.seeds)
        return 0
    misses = sum(not judges[name](name, arguments.seeds) for name in chosen)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
