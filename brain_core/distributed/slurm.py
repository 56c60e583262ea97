"""What SLURM tells a process: its job, and its place among srun's tasks in torchrun's terms."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple


class Attempt(NamedTuple):
    """One start of a SLURM job. The first has the number 1, and a requeue keeps the job and raises the number."""

    job: str
    number: int


def job_attempt() -> Attempt | None:
    """The attempt that this process belongs to, if it runs under SLURM."""
    given = os.environ
    if "SLURM_JOB_ID" not in given:
        return None
    job = f"job {given['SLURM_JOB_ID']} on {given.get('SLURM_CLUSTER_NAME', 'SLURM')}"
    return Attempt(job, int(given.get("SLURM_RESTART_COUNT") or 0) + 1)


def srun_variables() -> dict[str, str]:
    """This task's place among several that srun has started, or nothing for any other process.

    A batch script has ``SLURM_NTASKS`` and ``SLURM_PROCID`` too, so only the size of the *step* will do.
    """
    given = os.environ
    tasks = given.get("SLURM_STEP_NUM_TASKS", "1")
    if tasks == "1" or "RANK" in given or given.get("WORLD_SIZE") == "1" or _is_interactive() or _is_batch():
        return {}
    address = "127.0.0.1" if given["SLURM_STEP_NUM_NODES"] == "1" else first_host(given["SLURM_STEP_NODELIST"])
    # Steps may share a node. Linux gives the ports from 32768 to outgoing connections.
    port = 20000 + (int(given["SLURM_JOB_ID"]) * 101 + int(given["SLURM_STEP_ID"])) % 12000
    return {
        "RANK": given["SLURM_PROCID"],
        "LOCAL_RANK": given.get("LOCAL_RANK", given["SLURM_LOCALID"]),
        "WORLD_SIZE": tasks,
        "MASTER_ADDR": given.get("MASTER_ADDR", address),
        "MASTER_PORT": given.get("MASTER_PORT", str(port)),
    }


def first_host(hosts: str) -> str:
    """The first name in one of SLURM's lists, such as ``gpu[07-09,12],big1``."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", hosts).partition(",")[0]


def _is_batch() -> bool:
    """Whether this is a batch script's own process. One that a task has submitted inherits that step's variables."""
    try:
        status = Path("/proc", os.environ["SLURM_TASK_PID"], "stat").read_bytes()
        parent = int(status.rpartition(b")")[2].split()[1])
        return b".batch]" in Path(f"/proc/{parent}/cmdline").read_bytes()  # As in "slurmstepd: [12.batch]".
    except (KeyError, OSError):
        return False


def _is_interactive() -> bool:
    """Whether this is typed into the shell of ``srun --pty``. A step that is started from there has no terminal."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
