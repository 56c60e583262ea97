"""What a run will need hours later is tried at its start, on every rank that will need it."""

import datetime
import os
import tempfile
import time

import pytest

from brain_core import Checkpointer, CheckpointError, Rollback
from brain_core.checkpoints import crew
from tests.distributed.tasks import brain_for, examples
from tests.ranks import run_ranks

DATA = examples(8)


def refusal(kind, **settings):
    brain = brain_for("ddp", **settings)
    with pytest.raises(kind) as error:
        brain.fit(range(1), DATA)
    assert brain.global_step == 0
    return str(error.value)


def save_without_gloo(rank, folder):
    crew.CONNECTING = datetime.timedelta(seconds=1)
    if rank:
        os.environ["GLOO_SOCKET_IFNAME"] = "unplugged"
    message = refusal(CheckpointError, checkpointer=Checkpointer(folder, background=True))
    with pytest.raises(CheckpointError, match="gloo"):  # A loop of one's own begins so.
        Checkpointer(folder, background=True).recover_if_possible()
    brain_for("ddp", checkpointer=Checkpointer(folder, background=False)).fit(range(1), DATA)
    return message


def test_background_saves_that_gloo_cannot_connect_for_are_refused_with_a_fix_that_works(tmp_path):
    for message in run_ranks(save_without_gloo, 2, tmp_path):
        assert "GLOO_SOCKET_IFNAME" in message and "background=False" in message
    assert Checkpointer(tmp_path).find_checkpoint().meta["step"] == 4


def wait_for_a_slow_rank(rank):
    crew.CONNECTING = datetime.timedelta(seconds=2)
    time.sleep(2.5 * rank)
    beside = crew.Crew.beside()
    time.sleep(2.5 * rank)
    return beside.gather(rank)


def test_the_time_to_connect_limits_neither_a_late_rank_nor_a_slow_save():
    assert run_ranks(wait_for_a_slow_rank, 2) == [[0, 1]] * 2


def move_to_own_node(rank, nodes):
    """A relative path is then on a disk that no other rank sees, and so is a temporary folder."""
    (nodes / str(rank)).mkdir()
    os.chdir(nodes / str(rank))
    tempfile.mkdtemp = lambda suffix, prefix, dir, make=tempfile.mkdtemp: os.path.relpath(
        make(suffix, prefix, dir or ".")
    )


def use_local_disks(rank, nodes):
    move_to_own_node(rank, nodes)
    messages = [refusal(CheckpointError, checkpointer=Checkpointer("save"))]
    if rank:
        (nodes / "1" / "taken").touch()
    messages.append(refusal(CheckpointError, checkpointer=Checkpointer("taken")))
    messages.append(refusal(OSError, output_folder="taken"))
    brain = brain_for("fsdp", checkpointer=Checkpointer(nodes / "shared"), debug=True)
    brain.fit(range(1), DATA)
    brain.evaluate(DATA)
    return messages


def test_ranks_need_one_checkpoint_folder_and_a_writable_output_folder_and_a_debug_run_finds_one(tmp_path):
    for apart, unwritable, output in run_ranks(use_local_disks, 2, tmp_path):
        assert "Rank 1 does not see" in apart and "all nodes share" in apart
        assert "On rank 1" in unwritable and "is not a folder" in unwritable
        assert "Rank 1 cannot write to taken" in output
    assert not list(tmp_path.glob("**/.incomplete-*"))


@pytest.mark.parametrize("name", ["incidents", "snapshots"])
def test_a_subfolder_that_an_alarm_would_need_is_tried(name, tmp_path):
    (tmp_path / name).touch()
    assert str(tmp_path / name) in refusal(OSError, output_folder=tmp_path, recovery=Rollback())
