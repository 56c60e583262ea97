"""Two real ranks, whose group is as slow to destroy as NCCL's: it waits for both."""

import json
import os
import subprocess
import sys

import pytest

from tests.clusters.job import ROOT


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """Gives a case's statuses, what each rank wrote, and how many destroyed the group."""
    folder = tmp_path_factory.mktemp("endings")
    # This path leaves out tests/startup, so that Python tears everything down at exit, as it does for users.
    command, environment = [sys.executable, "-m", "tests.clusters.endings"], {**os.environ, "PYTHONPATH": str(ROOT)}
    statuses = json.loads(subprocess.check_output(command, cwd=folder, env=environment, timeout=240))
    return lambda case: (
        statuses[case],
        [(folder / case / f"output{rank}").read_text() for rank in (0, 1)],
        len(list(folder.glob(f"{case}/destroying*"))),
    )


@pytest.mark.parametrize("case", ["healthy", "error_that_was_caught"])
def test_ranks_that_end_together_destroy_their_group_without_a_word(case, ending):
    assert ending(case) == ([0, 0], ["", ""], 2)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_crash_waits_for_nobody_and_ends_a_rank_that_has_not_noticed(culprit, ending):
    statuses, outputs, destroyed = ending(f"crash_of_rank_{culprit}")
    assert (statuses, destroyed) == ([1, 1], 0)
    assert "the disk caught fire" in outputs[culprit]
    assert "Timeout" not in outputs[culprit]
    assert f"Rank {culprit} has crashed with ZeroDivisionError" in outputs[1 - culprit]


def test_a_crashed_rank_ends_though_its_exit_is_stuck(ending):
    statuses, outputs, _ = ending("crash_and_a_stuck_exit")
    assert statuses == [1, 1]
    assert all("in hang\n" in output for output in outputs)


def test_a_thread_that_waits_for_ever_does_not_hold_a_crash_back(ending):
    statuses, outputs, _ = ending("crash_beside_a_waiting_thread")
    assert statuses == [1, 1]
    assert "Rank 1 has crashed with ZeroDivisionError" in outputs[0]


@pytest.mark.parametrize(("case", "statuses"), [("exit_of_one_rank", [0, 3]), ("rank_0_ends_long_before", [0, 0])])
def test_a_rank_may_leave_alone_with_its_own_status(case, statuses, ending):
    assert ending(case) == (statuses, ["", ""], 0)
