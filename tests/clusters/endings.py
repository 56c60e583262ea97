"""A program whose forks are pairs of ranks, each of which ends through Python's real exit. It prints their statuses."""

import atexit
import gc
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch._dynamo
import torch.distributed as dist

from brain_core import Checkpointer, ddp_init_group
from brain_core.distributed import meeting
from tests.clusters.job import EXAMPLES, LOOPBACK, Unlucky, crash, hang
from tests.ranks import free_port
from tests.tasks import make_brain

meeting.PATIENCE = meeting.DEADLINE = 60.0  # A case shortens the one that it means to wait for.


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.02)


def destroy_as_nccl_does(destroy=dist.destroy_process_group):
    Path(f"destroying{dist.get_rank()}").touch()
    wait_for(f"destroying{1 - dist.get_rank()}")
    destroy()


def fit(*faults):
    brain = make_brain(cls=Unlucky, checkpointer=Checkpointer("saved"), faults=faults)
    brain.fit(range(1), EXAMPLES, train_loader_kwargs={"batch_size": 8})


def healthy(rank):
    fit()


def crash_of_rank_0(rank, culprit=0):
    if rank != culprit:
        meeting.DEADLINE = 1.0
    fit((culprit, 2, "crash"), (1 - culprit, 2, "hang"))  # gloo would notice the crash, and NCCL need not.


def crash_of_rank_1(rank):
    crash_of_rank_0(rank, culprit=1)


def crash_and_a_stuck_exit(rank):
    atexit.register(hang)
    ddp_init_group({"device": "cpu"})
    atexit.register(setattr, meeting, "DEADLINE", 3.0)
    crash()


def crash_beside_a_waiting_thread(rank):
    meeting.DEADLINE = 2.0
    threading.Thread(target=hang).start()
    fit((1, 2, "crash"), (0, 2, "hang"))


def exit_of_one_rank(rank):
    meeting.PATIENCE = 1.0
    fit()
    if rank:
        sys.exit(3)
    wait_for("ended1")


def rank_0_ends_long_before(rank):
    meeting.PATIENCE = meeting.DEADLINE = 1.0
    fit()
    if rank:
        wait_for("ended0")
        time.sleep(meeting.DEADLINE)


def error_that_was_caught(rank):
    try:
        crash()
    except ZeroDivisionError:
        sys.last_type, sys.last_value, sys.last_traceback = sys.exc_info()
    fit()


CASES = (
    healthy,
    crash_of_rank_0,
    crash_of_rank_1,
    crash_and_a_stuck_exit,
    crash_beside_a_waiting_thread,
    exit_of_one_rank,
    rank_0_ends_long_before,
    error_that_was_caught,
)

if __name__ == "__main__":
    dist.destroy_process_group, children = destroy_as_nccl_does, {}
    torch.set_num_threads(1)
    gc.freeze()
    for case in CASES:
        os.mkdir(case.__name__)
        os.environ.update(LOOPBACK, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
        for rank in (0, 1):
            if child := os.fork():
                children[child] = case.__name__, rank
                continue
            signal.alarm(90)
            os.chdir(case.__name__)
            os.dup2(os.open(f"output{rank}", os.O_WRONLY | os.O_CREAT), 2)
            os.environ["RANK"] = str(rank)
            case(rank)
            sys.exit()
    statuses = {case.__name__: [None, None] for case in CASES}
    while children:
        child, status = os.wait()
        name, rank = children.pop(child)
        statuses[name][rank] = os.waitstatus_to_exitcode(status)
        Path(name, f"ended{rank}").touch()
    print(json.dumps(statuses))
