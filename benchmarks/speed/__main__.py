"""Print the speed table and the targets: python -m benchmarks.speed [--workloads tiny wide] [--targets]"""

import argparse
import os
import platform
import statistics
import sys
import time

from benchmarks import processes, tables
from benchmarks.speed import targets
from benchmarks.speed.contenders import CONTENDERS, FULL
from benchmarks.speed.timing import Timings, ratio, time_steps
from benchmarks.speed.workloads import WORKLOADS, Workload, workloads_for


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    for flag, names, meaning in (
        ("--workloads", WORKLOADS | workloads_for("cuda"), "what to time; the bare flag means none"),
        ("--contenders", [name for name in CONTENDERS if name != FULL], "plain always runs"),
        ("--targets", targets.MEASUREMENTS, "what to measure besides step times; the bare flag means none"),
    ):
        parser.add_argument(flag, nargs="*", choices=list(names), default=list(names), help=meaning)
    parser.add_argument("--repeats", type=int, default=4, help="sets of new processes for each measurement")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="ddp runs only on cpu, larger only on cuda"
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    return arguments


def speed_table(results: dict[str, Timings], workloads: dict[str, Workload], contenders: list[str]) -> str:
    others = [name for name in contenders if name != "plain"]
    rows = [
        [workloads[name].title, f"{statistics.median(timings['plain']) * 1e3:.2f} ms"]
        + [str(ratio(timings, other)) for other in others]
        for name, timings in results.items()
    ]
    return tables.markdown(["workload", "plain", *others], rows)


def main() -> None:
    arguments = parse_arguments()
    repeats, device, start = arguments.repeats, arguments.device, time.monotonic()
    contenders = list(dict.fromkeys(["plain", *arguments.contenders]))
    if device == "cpu":  # There a read waits for nothing.
        contenders = [name for name in contenders if name != "one_read"]
    processes.prepare(contenders)

    def announce(name: str) -> None:
        print(f"{time.monotonic() - start:4.0f} s  {name}", file=sys.stderr)

    results = {}
    workloads = workloads_for(device)
    for name in arguments.workloads:
        if name in workloads:
            announce(name)
            results[name] = time_steps(workloads[name], contenders, repeats, device)
    print(f"\n{tables.versions(contenders)}; {device}, {os.cpu_count()} {platform.machine()} cores, one thread a rank")
    if results:
        print("Time per step as a ratio to the plain loop: median (quartiles) over rounds.\n")
        if device != "cpu":
            print("The plain loop never waits for the device. one_read is that loop with one host read in each step.\n")
        print(speed_table(results, workloads, contenders), end="\n\n", flush=True)

    measured = list(targets.step_time(results))
    for name in arguments.targets:
        announce(name)
        measured += targets.MEASUREMENTS[name](repeats, device)
    announce("done")
    if measured:
        print(tables.markdown(["what", "target", "measured", "result"], (target.row() for target in measured)))


if __name__ == "__main__":
    main()
