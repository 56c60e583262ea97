"""Time and size of the report of a very long run: python benchmarks/report_size.py [--rows N]

The run is made up, with every always-on metric in every row at full precision. The time is that of a
new process, imports included.
"""

import argparse
import json
import math
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPORT = "import sys; from brain_core.telemetry.report import write_report; write_report(sys.argv[1:])"


def write_run(folder: Path, rows: int, skip_every: int) -> None:
    draw = random.Random(0)
    spikes = {rows // 7, rows // 2, rows * 9 // 10}
    with (folder / "metrics.jsonl").open("w") as file:
        for index in range(1, rows + 1):
            spike = 30 if index in spikes else 1
            norm, step_time = draw.lognormvariate(-1, 0.2), draw.gauss(0.1, 0.003)
            row = {
                "step": 10 * index,
                "time": 1.7e9 + index + draw.random(),
                "epoch": 1 + 20 * index // rows,
                "train/loss": (2 + 6 * index**-0.25 + draw.gauss(0, 0.05)) * spike,
                "train/grad_norm": norm * (9 + spike) / 10,
                "train/grad_norm_max": norm * 1.5 * spike,
                "train/clip_level": 1.0,
                "train/clipped_share": 0.1 * (norm * 1.5 * spike > 1),
                "train/lr": 3e-4 * (1 + math.cos(math.pi * index / rows)) / 2,
                "train/loss_scale": 2.0 ** (14 + index * 30 // rows % 3),
                "train/skipped_steps": index // skip_every,
                "train/nonfinite_steps": index // skip_every,
                "train/step_time": step_time,
                "train/examples_per_second": 32 / step_time,
                "train/units_per_second": 32 * 512 / step_time,
                "train/peak_memory_mb": 11_264.5,
            }
            if index % skip_every == 0:
                row["events"] = [{"kind": "skip", "message": f"The loss at step {10 * index} is not finite."}]
            file.write(json.dumps(row) + "\n")


def measure(folder: Path, rows: int, skip_every: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_run(folder, rows, skip_every)
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-c", REPORT, folder], check=True)
    wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    log, page = ((folder / name).stat().st_size / 1e6 for name in ("metrics.jsonl", "report.html"))
    print(
        f"{rows:,} rows, {rows // skip_every:,} events ({log:.0f} MB): "
        f"{wall:.1f} s ({cpu:.1f} s of CPU), page {page:.2f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the runs and their pages")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, skip_every in (("few-events", 50_000), ("an-event-a-row", 1)):
            measure((args.keep or Path(scratch)) / name, args.rows, skip_every)


if __name__ == "__main__":
    main()
