"""How the ranks meet and part. They talk through torch's store, which works when collectives do not."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import gc
import os
import sys
import threading
import time
import uuid
from typing import Any

import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from brain_core.exits import exit_after, say
from brain_core.signals import exit_now
from brain_core.torch_private import abort_process_groups

#: The seconds that a rank waits at its exit for the others, and that it has to end in once one has crashed.
PATIENCE = 10.0
DEADLINE = 30.0

_TOGETHER = "together"
_APART = "apart"
_WEEK = datetime.timedelta(weeks=1)

Store = Any  # torch's stubs lack half of its methods.


def under(prefix: str, store: Store) -> Store:
    """A view of the store whose keys are apart from all others."""
    return dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]


def meet(timeout: datetime.timedelta) -> tuple[Store, int, int]:
    """Wait for all ranks, and return an empty store that they share, this one's rank, and their number.

    After a restart torchrun's store still holds the addresses of the dead ranks, and its count of restarts differs
    between nodes. So rank 0 makes up a new prefix, and tells it in answer to a question that is new as well.
    """
    store, rank, ranks = next(rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    store = under("brain_core", store)
    prefix = question = uuid.uuid4().hex
    if rank:
        store.set(f"question/{rank}", question)
        prefix = store.get(f"answer/{question}").decode()
    deadline = time.monotonic() + timeout.total_seconds()
    arrived = store.add(f"arrived/{prefix}", 1)
    while not rank and arrived < ranks:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Only {arrived} of {ranks} ranks have started in {timeout}.")
        questions = store.multi_get([f"question/{other}" for other in range(1, ranks)])
        store.multi_set([f"answer/{each.decode()}" for each in questions], [prefix] * len(questions))
        time.sleep(0.02)
        arrived = store.add(f"arrived/{prefix}", 0)
    return under(prefix, store), rank, ranks


class Parting:
    """Leaves the process group at exit, and ends this rank if another has crashed.

    NCCL's ``destroy_process_group`` waits for the other ranks, and a rank that waits in a collective may never
    notice that another has gone. So the group is destroyed only if all ranks are leaving, and else aborted.
    """

    def __init__(self, store: Store, rank: int, ranks: int) -> None:
        self._store = store
        self._rank = rank
        self._ranks = ranks
        self._process = os.getpid()
        self._news = _APART
        self._is_leaving = threading.Event()
        self._listener = threading.Thread(target=self._listen, args=[store.clone()], name="parting", daemon=True)
        self._listener.start()
        atexit.register(self._leave)
        self._earlier_hook = sys.excepthook
        sys.excepthook = self._on_error

    def _listen(self, store: Store) -> None:
        store.set_timeout(_WEEK)
        while True:
            try:
                self._news = store.get("parting").decode()
                break
            except dist.DistStoreError:  # The week is over.
                continue
            except dist.DistNetworkError:
                return
        if self._news not in (_TOGETHER, _APART) and not self._is_leaving.wait(DEADLINE):
            say(f"{self._news} That was {DEADLINE:g} s ago, so rank {self._rank} ends too.")
            exit_now(1)

    def _on_error(self, *error: Any) -> None:
        """Python joins its threads before it runs any exit handler, and one may be waiting for ever."""
        self._earlier_hook(*error)
        self._tell_of_crash()

    def _tell_of_crash(self) -> bool:
        """Return whether there has been one."""
        trace = getattr(sys, "last_traceback", None)  # A debugger leaves caught errors there as well.
        if trace is None or trace.tb_frame.f_back is not None or os.getpid() != self._process:
            return False
        self._is_leaving.set()
        exit_after(DEADLINE)
        self._tell(f"Rank {self._rank} has crashed with {type(sys.last_value).__name__}.")
        return True

    def _leave(self) -> None:
        if os.getpid() != self._process:
            return
        self._is_leaving.set()
        if not self._tell_of_crash() and self._listener.is_alive():
            with contextlib.suppress(dist.DistError):
                if self._store.add("leaving", 1) == self._ranks:
                    self._tell(_TOGETHER)
            self._listener.join(PATIENCE)
            self._tell(_APART)
        if dist.is_initialized():
            gc.collect()  # A DDP wrapper that is freed after the group can abort the process.
            if self._news == _TOGETHER:
                dist.destroy_process_group()
            else:
                abort_process_groups()

    def _tell(self, news: str) -> None:
        """The first news is the last: after it the store may be gone with rank 0."""
        if self._listener.is_alive():
            with contextlib.suppress(dist.DistError):
                self._store.compare_set("parting", "", news)
            self._listener.join(PATIENCE)
