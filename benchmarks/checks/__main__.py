"""Count the mistakes that the checks name and their false alarms, time them, and exit with 1 if a target is missed.

python -m benchmarks.checks [--speechbrain SOURCE_TREE | --cost]

Each program also runs with ``checks: false``, to compare its weights, random state and validation losses. A mistake
counts only if it gets its own finding, and each has a mended twin. The checks were tuned on these programs, so the
figures are not held out.
"""

import argparse
import functools
import logging
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from benchmarks.checks import catalogue, cost
from benchmarks.checks.runs import Program, run
from benchmarks.checks.verdicts import INDEPENDENT, TRUE_FINDINGS
from benchmarks.tables import markdown

_BY_WATCHING = 0.6
_IN_ALL = 0.9
_MOST_STEPS = 5


def judge_mistakes(title: str, mistakes: Iterable[tuple[catalogue.registry.Program, str | None]]) -> bool:
    """A mistake counts as named only by the finding that it deserves."""
    watched = named = 0
    twins = {}
    for program, finding in mistakes:
        real, debug = (
            finding in run(functools.partial(program, fixed=False), debug=each).findings for each in (False, True)
        )
        watched += real
        named += real or debug
        twins[program.__name__] = functools.partial(program, fixed=True)
    count = len(twins)
    print(f"{title}: of {count}, watching names {watched}, and a debug run brings that to {named}.")
    return judge_sound("Their twins", twins) and watched >= _BY_WATCHING * count and named >= _IN_ALL * count


def judge_sound(title: str, programs: Mapping[str, Program]) -> bool:
    false_alarms = {False: 0, True: 0}
    changed = 0
    for name, program in programs.items():
        for debug in false_alarms:
            outcome = run(program, debug=debug)
            changed += not outcome.has_the_bits_of(run(program, debug=debug, checks=False))
            for finding, message in outcome.findings.items():
                is_true = finding in TRUE_FINDINGS.get(name, ())
                false_alarms[debug] += not is_true
                print(f"    {'True' if is_true else 'FALSE'}, in {name}: {message}")
    print(
        f"{title}: in {len(programs)}, {false_alarms[False]} false alarms by watching and {false_alarms[True]} in a "
        f"debug run. {changed} runs differ from those with checks: false.",
        flush=True,
    )
    return not (changed or any(false_alarms.values()))


def judge_cost() -> bool:
    times = {workload.title: cost.measure(workload) for workload in cost.TIMED}
    rows = (
        [title, f"{step * 1e3:.3g} ms", f"{watching * 1e3:.3g} ms", f"{watching / step:.2g}"]
        for title, (watching, step) in times.items()
    )
    print(markdown(["Model", "A step", "Watching, in all", "In steps"], rows))
    return all(watching <= _MOST_STEPS * step for watching, step in times.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--speechbrain", type=Path, metavar="SOURCE_TREE", help="run its integration examples instead")
    only.add_argument("--cost", action="store_true", help="time watching instead")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("brain_core").propagate = False
    if arguments.cost:
        met = [judge_cost()]
    elif arguments.speechbrain:  # Its environment has no transformers, and the other no speechbrain.
        from benchmarks.checks.speechbrain_examples import examples

        met = [judge_sound("SpeechBrain's examples", examples(arguments.speechbrain))]
    else:
        from benchmarks.checks import independent_mistakes, independent_sound
        from benchmarks.checks.architectures import ARCHITECTURES

        independent = [(program, INDEPENDENT[program.__name__]) for program in independent_mistakes.MISTAKES]
        met = [
            judge_mistakes("The catalogue", catalogue.MISTAKES.values()),
            judge_mistakes("Independent mistakes", independent),
            judge_sound("Awkward sound programs", {each.__name__: each for each in independent_sound.SOUND}),
            judge_sound("Models of transformers", ARCHITECTURES),
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
