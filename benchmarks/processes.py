"""Processes for the benchmarks: quick to start, joined by gloo on loopback, and confined to a temporary folder."""

import contextlib
import importlib.util
import multiprocessing
import os
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import tqdm

CONTEXT = multiprocessing.get_context("forkserver")
PEERS = ("speechbrain", "lightning", "accelerate")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


class Rank(NamedTuple):
    process: BaseProcess
    pipe: Connection
    log: Path


def prepare(contenders: Iterable[str]) -> None:
    """Have every later process fork from a server that has imported the libraries, which saves seconds for each."""
    peers = [name for name in PEERS if name in contenders]
    if missing := [name for name in peers if importlib.util.find_spec(name) is None]:
        raise SystemExit(f"Not installed: {', '.join(missing)}. Run `make bench`, or choose with --contenders.")
    os.environ.update(ENVIRONMENT)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or the compiler's time and memory would count as the library's.
    CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "brain_core.brain", *peers])


@contextlib.contextmanager
def started(
    function: Callable[..., None], world_size: int, *arguments: Any, fresh: bool = False
) -> Iterator[list[Rank]]:
    """Run ``function(pipe, *arguments)`` on each rank, and end whichever are left when the block does.

    A ``fresh`` process is a new interpreter, which holds only what it imports itself.
    """
    context: Any = multiprocessing.get_context("spawn") if fresh else CONTEXT
    with tempfile.TemporaryDirectory() as folder, socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()
        ranks = []
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                log = Path(folder, f"{rank}.log")
                log.touch()
                place = (rank, world_size, port, log)
                process = context.Process(target=_as_rank, args=(function, (theirs, *arguments), *place))
                process.start()
                theirs.close()
                ranks.append(Rank(process, ours, log))
            yield ranks
        finally:
            for process, pipe, _ in ranks:
                process.kill()
                process.join()
                pipe.close()


def receive(rank: Rank, timeout: float = 600) -> Any:
    """The rank's next message. If none comes, the error quotes what the rank has printed."""
    with contextlib.suppress(EOFError, ConnectionError):
        if rank.pipe.poll(timeout):
            return rank.pipe.recv()
    rank.process.join(5)
    raise RuntimeError(f"A benchmark process failed or hung. It printed:\n{rank.log.read_text()[-4000:]}")


def place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _as_rank(
    function: Callable[..., None], arguments: tuple[Any, ...], rank: int, world_size: int, port: int, log: Path
) -> None:
    os.chdir(log.parent)
    tempfile.tempdir = str(log.parent)
    tqdm.tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, which a killed process would leak.
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(ENVIRONMENT)
    torch.set_num_threads(1)
    # Importing SpeechBrain turns TF32 on for the whole process.
    torch.backends.cuda.matmul.allow_tf32 = False
    if world_size > 1:
        os.environ.update(
            RANK=str(rank),
            LOCAL_RANK=str(rank),
            WORLD_SIZE=str(world_size),
            LOCAL_WORLD_SIZE=str(world_size),
            MASTER_ADDR="127.0.0.1",
            MASTER_PORT=str(port),
            GLOO_SOCKET_IFNAME=socket.if_indextoname(1),
        )
        dist.init_process_group("gloo")
    function(*arguments)
