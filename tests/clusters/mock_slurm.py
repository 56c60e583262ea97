"""srun, scontrol and scancel on one machine, as their manuals describe them. It is started under each name."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path


def scontrol(*arguments):
    with open("scontrol.log", "a") as log:
        print(*arguments, file=log)


def scancel(*arguments):
    """Signal the batch shell, whose process id is the job's id here, and unless ``--batch`` is given the tasks too.

    On a cluster that signals the children of processes, as with ``SignalChildrenProcesses=yes``, srun is one of them.
    """
    options = options_in(arguments)
    shell = int(arguments[-1])
    srun, *tasks = map(int, Path("processes").read_text().split())
    children = [srun] if os.environ["SIGNAL_CHILDREN"] == "yes" else []
    for process in [shell] if "--batch" in options else [*children, *tasks, shell]:
        os.kill(process, signal.Signals["SIG" + options.get("--signal", "TERM")])


def options_in(arguments):
    return dict(each.partition("=")[::2] for each in itertools.takewhile(lambda each: each.startswith("--"), arguments))


def srun(*arguments):
    """Pass SIGUSR1 on, answer SIGTERM by killing the tasks, and return the highest status, or 128 plus a signal's.

    As in SLURM 22.05 and 23.02, a task gets one CPU unless srun itself is asked for more.
    """
    options = options_in(arguments)
    kills_on_bad_exit = "--kill-on-bad-exit" in options
    count, steps = int(os.environ["SLURM_NTASKS"]), Path("steps.log")
    with steps.open("a") as log:
        print(*arguments, file=log)
    step = step_variables(count, len(steps.read_text().splitlines()) - 1)
    step["SLURM_CPUS_PER_TASK"] = options.get("--cpus-per-task", "1")
    tasks = [
        subprocess.Popen(arguments[len(options) :], env={**os.environ, **step, "SLURM_PROCID": str(task)})
        for task in range(count)
    ]
    signal.signal(signal.SIGUSR1, lambda number, _: [task.send_signal(number) for task in tasks])
    signal.signal(signal.SIGTERM, lambda *_: [task.kill() for task in tasks])
    Path("processes").write_text(" ".join(map(str, [os.getpid(), *(task.pid for task in tasks)])))
    while None in (statuses := [task.poll() for task in tasks]):
        if kills_on_bad_exit and any(statuses):
            for task in tasks:
                task.kill()
        time.sleep(0.02)
    return max(128 - status if status < 0 else status for status in statuses)


def step_variables(tasks, step=0):
    """With one task on each node, all of which are this machine."""
    return {
        "SLURM_STEP_ID": str(step),
        "SLURM_STEP_NUM_TASKS": str(tasks),
        "SLURM_STEP_NUM_NODES": str(tasks),
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{tasks}]",
        "SLURM_LOCALID": "0",
    }


def batch_variables(tasks):
    return {"SLURM_JOB_ID": str(os.getpid()), "SLURM_NTASKS": str(tasks), "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


def warning_signal(script):
    """The signal that the batch shell gets before the time limit."""
    return signal.Signals["SIG" + re.search(r"^#SBATCH .*--signal=B:(\w+)@", script, re.MULTILINE)[1]]


def install(folder):
    folder.mkdir()
    for name in ("srun", "scontrol", "scancel"):
        (folder / name).write_text(f"#!/usr/bin/env python\n{Path(__file__).read_text()}")
        (folder / name).chmod(0o755)


if __name__ == "__main__":
    sys.exit(globals()[Path(sys.argv[0]).name](*sys.argv[1:]))
