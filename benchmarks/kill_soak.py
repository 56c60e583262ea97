"""Kill real training processes at seeded points, and check that each run ends with the bits of an unbroken one.

python -m benchmarks.kill_soak [--kills 100] [--seed 0] [--background]
"""

import argparse
import collections
import logging
import random
import signal
import sys
import tempfile
from pathlib import Path

import torch

from tests.resume.killable import POINTS, run, run_in_process
from tests.tasks import assert_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--background", action="store_true", help="the killed runs save in the background")
    options = parser.parse_args()
    logging.disable()
    torch.set_num_threads(1)

    draw, lost, cut_short = random.Random(options.seed), [], 0
    kills: collections.Counter[str] = collections.Counter()
    while kills.total() < options.kills:
        settings = {"precision": draw.choice(["fp32", "fp16"]), "workers": draw.choice([0, 2])}
        history, result = [], None
        with tempfile.TemporaryDirectory() as folder:
            # A resumed run is killed again, until it ends before the point drawn for it.
            while result is None:
                point, number = draw.choice(list(POINTS)), draw.choice([signal.SIGKILL, signal.SIGTERM])
                occurrence = draw.randint(1, POINTS[point]) if kills.total() < options.kills else 0
                killed = Path(folder, "killed")
                status, result = run_in_process(
                    killed, point, occurrence, number, background=options.background, **settings
                )
                if result is None:
                    history.append((point, occurrence, number.name))
                    kills[f"{number.name} at {point}"] += 1
                    cut_short += any(killed.glob("save/.incomplete-*"))
                    if status not in (-signal.SIGKILL, 128 + signal.SIGTERM):
                        break
            try:
                assert_same(result, run(Path(folder, "whole"), **settings))
            except (AssertionError, TypeError):
                lost.append((settings, history))

    for kind, count in sorted(kills.items()):
        print(f"{count:4} {kind}")
    print(f"{kills.total()} kills, {cut_short} of them in a save or a deletion, {len(lost)} runs lost", *lost, sep="\n")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main()
