"""Print the faults tables: python -m benchmarks.faults [--faults batch sigterm] [--contenders plain new_project]"""

import argparse
import sys

from benchmarks import processes, tables
from benchmarks.faults.trainers import DEFAULTS, TRAINERS
from benchmarks.faults.verdicts import FAULTS, Grade, Verdict, trials

Cell = tuple[str, Verdict]  # A setting, and the verdict with it.


def table(cells: dict[str, dict[str, Cell]], contenders: list[str]) -> str:
    def text(setting: str, verdict: Verdict) -> str:
        return str(verdict) if setting == DEFAULTS else f"{verdict} [{setting}]"

    rows = [[FAULTS[fault].title, *(text(*row[name]) for name in contenders)] for fault, row in cells.items()]
    passed = [sum(row[name][1].grade is Grade.PASS for row in cells.values()) for name in contenders]
    return tables.markdown(["fault", *contenders], [*rows, ["passed", *(f"{n} of {len(cells)}" for n in passed)]])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--faults", nargs="+", choices=list(FAULTS), default=list(FAULTS))
    parser.add_argument("--contenders", nargs="+", choices=list(TRAINERS), default=list(TRAINERS))
    arguments = parser.parse_args()
    contenders = list(dict.fromkeys(arguments.contenders))
    processes.prepare(contenders)

    defaults: dict[str, dict[str, Cell]] = {fault: {} for fault in arguments.faults}
    best: dict[str, dict[str, Cell]] = {fault: {} for fault in arguments.faults}
    for fault in defaults:
        for name in contenders:
            cells = list(trials(name, fault))
            print(
                f"{fault}, {name}:", "; ".join(f"[{setting}] {verdict}" for setting, verdict in cells), file=sys.stderr
            )
            defaults[fault][name], best[fault][name] = cells[0], min(cells, key=lambda cell: cell[1][:2])

    print(f"\n{tables.versions(contenders)}")
    print(f"\nWith each peer's best setting for each fault:\n\n{table(best, contenders)}")
    if peers := [name for name in contenders if TRAINERS[name].SETTINGS]:
        print(f"\nThe peers with their defaults:\n\n{table(defaults, peers)}")


if __name__ == "__main__":
    main()
