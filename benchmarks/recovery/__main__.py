"""Run every task with the default guards and Rollback, and exit with 1 if a target is missed.

    python -m benchmarks.recovery [--seeds 15 16 17 18 19] [--only WORD ...]

Each line is one task over all the seeds. The defaults were tuned on other seeds.
"""

import argparse
import functools
import logging
import sys
from collections.abc import Iterable, Sequence

import torch

from benchmarks.recovery import tasks
from benchmarks.recovery.runs import Result, run

MOST_SKIPPED = 0.005


@functools.cache
def clean_run(name: str, seed: int) -> Result:
    return run(tasks.HEALTHY[name](seed))


def judge_healthy(name: str, seeds: Sequence[int]) -> bool:
    results = [clean_run(name, seed) for seed in seeds]
    alarms, skipped = sum(len(each.alarms) for each in results), sum(each.skipped for each in results)
    updates = sum(len(each.records) for each in results)
    worst = max(each.skipped / len(each.records) for each in results)
    figures = f"{alarms} alarms, {skipped} of {updates} updates skipped, at most {worst:.2%} of a run"
    return show(name, not alarms and worst <= MOST_SKIPPED, figures)


def judge_failing(name: str, seeds: Sequence[int]) -> bool:
    task, clean, most = tasks.FAILING[name]
    results = [run(task(seed)) for seed in seeds]
    references = [clean_run(clean, seed).final_loss for seed in seeds] if clean else [r.best_loss for r in results]
    ratios = [result.final_loss / reference for result, reference in zip(results, references, strict=True)]
    unguarded = [run(task(seed), guarded=False) for seed in seeds]
    figures = (
        f"loss {losses(results)}, reference {span(references)}, ratio {span(ratios)} (target {most}), "
        f"alarms {span(len(each.alarms) for each in results)}, unguarded {losses(unguarded)}"
    )
    return show(name, all(ratio <= most for ratio in ratios) and not any(each.stopped for each in results), figures)


def losses(results: Sequence[Result]) -> str:
    stopped = sum(each.stopped for each in results)
    return f"stops in {stopped} of {len(results)}" if stopped else span(each.final_loss for each in results)


def span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.3g}" for value in (ordered[0], ordered[-1])))


def show(name: str, met: bool, figures: str) -> bool:
    print(f"{'ok  ' if met else 'MISS'} {name:<32} {figures}", flush=True)
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(15, 20))
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="tasks whose name holds such a word")
    arguments = parser.parse_args()
    judges = dict.fromkeys(tasks.HEALTHY, judge_healthy) | dict.fromkeys(tasks.FAILING, judge_failing)
    chosen = [name for name in judges if any(word in name for word in arguments.only)]
    if not chosen:
        parser.error(f"--only matches no task. The tasks are: {'; '.join(judges)}.")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    misses = sum(not judges[name](name, arguments.seeds) for name in chosen)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
