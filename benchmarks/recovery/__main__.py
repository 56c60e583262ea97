"""Run every task with bare defaults and with the new project's settings, and exit with 1 if a target is missed.

    python -m benchmarks.recovery [--seeds 30 31 32] [--only WORD ...] [--sweep]

Each line is one task over all the seeds. The settings were tuned on these tasks, and partly on these seeds.

A ratio is the mean loss of the last 50 batches over that of a well-tuned run with as many batches. A bad start trains
for 600 batches with SGD and with Adam, at 30 and 300 times the best constant rate and with a warm-up to 300 times.
"""

import argparse
import functools
import itertools
import logging
import statistics
import sys
from collections.abc import Iterable, Sequence

import torch

from benchmarks.recovery import hostile, kinds, shifting, starts, surrogates, tasks
from benchmarks.recovery.plain import plain_loop
from benchmarks.recovery.runs import Result, Setting, run

HEALTHY = tasks.HEALTHY | starts.HEALTHY
LOOKING_ILL = shifting.HEALTHY | surrogates.HEALTHY | hostile.HEALTHY
FAILING = tasks.FAILING | starts.FAILING


@functools.cache
def clean_run(name: str, seed: int) -> Result:
    return run(HEALTHY[name](seed))


def judge_healthy(name: str, seeds: Sequence[int]) -> bool:
    """With either setting, a run must give no warning, and end with the bits of the plain loop."""
    task = (HEALTHY | LOOKING_ILL)[name]
    bare = new = 0
    for seed in seeds:
        expected = plain_loop(task(seed))
        bare += is_left_alone(run(task(seed), Setting.BARE), expected)
        new += is_left_alone(clean_run(name, seed) if name in HEALTHY else run(task(seed)), expected)
    figures = f"left alone in {bare} of {len(seeds)} with bare defaults, and in {new} with the new project"
    return show(name, bare == new == len(seeds), figures)


def is_left_alone(result: Result, expected: torch.Tensor) -> bool:
    return not result.warnings and torch.equal(result.weights, expected)


def judge_failing(name: str, seeds: Sequence[int]) -> bool:
    """The new project must repair the run. With bare defaults, it must not return if it has lost most of its gains."""
    task, clean, most = FAILING[name]
    results = [run(task(seed)) for seed in seeds]
    references = [clean_run(clean, seed) for seed in seeds]
    pairs = list(zip(results, references, strict=True))
    ratios = [result.final_loss / reference.final_loss for result, reference in pairs]
    bare = [run(task(seed), Setting.BARE) for seed in seeds]
    passed_off = sum(not each.stopped and (each.share_lost or 0) > 0.5 for each in bare)
    figures = (
        f"ratio {' '.join(f'{ratio:.3f}' for ratio in ratios)} (target {most}), "
        f"last rate {span(result.rate / reference.rate for result, reference in pairs)} of the reference's, "
        f"rollbacks {span(len(each.rollbacks) for each in results)}, stops {sum(each.stopped for each in results)}; "
        f"bare defaults stop {sum(each.stopped for each in bare)}, and return {passed_off} that lost over half"
    )
    is_repaired = all(ratio <= most for ratio in ratios) and not any(each.stopped for each in results)
    return show(name, is_repaired and not passed_off, figures)


def sweep(words: Sequence[str], seeds: Sequence[int]) -> None:
    """Print each kind's mean loss at the rates around its tuned one, with only the finite check."""
    for kind, optimizer in itertools.product(kinds.KINDS, kinds.OPTIMIZERS):
        if any(word in f"{kind}, {optimizer}" for word in words):
            print(f"{kind}, {optimizer}", end="")
            for times in (0.1, 1 / 3, 1, 3, 10):
                results = [run(starts.training(kind, optimizer, seed, times), Setting.OFF) for seed in seeds]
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
    parser.add_argument(
        "--seeds", type=int, nargs="+", help="by default 30 to 32, and to 34 for healthy runs that look ill"
    )
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="tasks whose name holds such a word")
    parser.add_argument("--sweep", action="store_true", help="measure the rates around the tuned ones instead")
    arguments = parser.parse_args()
    judges = dict.fromkeys(FAILING, judge_failing) | dict.fromkeys(HEALTHY | LOOKING_ILL, judge_healthy)
    chosen = [name for name in judges if any(word in name for word in arguments.only)]
    if not chosen:
        parser.error(f"--only matches no task. The tasks are: {'; '.join(judges)}.")
    torch.set_num_threads(1)
    logging.getLogger("brain_core").addHandler(logging.NullHandler())
    if arguments.sweep:
        sweep(arguments.only, arguments.seeds or range(30, 33))
        return 0
    met = [judges[name](name, arguments.seeds or range(30, 35 if name in LOOKING_ILL else 33)) for name in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
