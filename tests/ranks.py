"""Run a function on several real processes, joined by gloo on loopback."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from pathlib import Path

# Forking from a server that has imported torch saves seconds for each process.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preloaded"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(function, world_size, *args, timeout=120):
    """Return ``function(rank, *args)`` from each rank. The function must be importable by its name."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_as_rank, args=(function, args, rank, world_size, port, folder))
            for rank in range(world_size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + timeout
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(processes) if process.is_alive()]
        for process in processes:
            process.kill()
        errors = "".join(path.read_text() for path in sorted(Path(folder).glob("*.error")))
        assert not errors and not hung, f"hung ranks: {hung}\n{errors}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world_size)]


def _as_rank(function, args, rank, world_size, port, folder):
    import torch

    from brain_core import ddp_init_group

    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world_size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
    )
    torch.set_num_threads(1)
    # With few cores, gloo's polling thread preempts the thread whose lock it needs, and then spins. Under Linux's batch
    # policy a thread that wakes preempts none, and a collective takes half the CPU time.
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        ddp_init_group({"device": "cpu"})
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(function(rank, *args)))
        torch.distributed.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"--- rank {rank}\n{traceback.format_exc()}")
    os._exit(0)
