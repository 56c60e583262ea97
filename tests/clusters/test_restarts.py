"""The commands of docs/clusters.md, with real processes on loopback, against a run that nothing disturbs."""

import contextlib
import os
import re
import signal
import subprocess
import time

import pytest
import torch

from tests.clusters import mock_slurm
from tests.clusters.job import ROOT, finish, project, start_ranks, train
from tests.ranks import free_port
from tests.tasks import assert_same

PAGE = (ROOT / "docs/clusters.md").read_text()
_, TWO_MACHINES, BATCH_SCRIPT = re.findall(r"```bash\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    assert finish(start_ranks(train, {"device": "cpu", "faults": []}, folder=folder)) == [0, 0]
    return ends(folder)


def ends(folder):
    return [torch.load(folder / f"end{rank}.pt") for rank in (0, 1)]


@contextlib.contextmanager
def shell(script, folder, environment):
    with (folder / "output").open("a") as output:
        process = subprocess.Popen(
            ["bash", "-c", script], cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        print((folder / "output").read_text())


def resumes(folder):
    return [int(step) for step in re.findall(r"Resuming after step (\d+)", (folder / "run/log.txt").read_text())]


def test_two_launchers_restart_after_a_kill_and_after_a_hang(uninterrupted, tmp_path):
    # Both strike just after a save. Later, the other rank might save alone, and the resume would not be bit-exact.
    environment = project(tmp_path, [[1, 5, "die"], [0, 13, "hang"]], timeout=4)
    command = TWO_MACHINES.replace("--nproc-per-node 8", "--nproc-per-node 1 --local-addr 127.0.0.1")
    command = command.replace("node0:29400", f"127.0.0.1:{free_port()}")
    with shell(command, tmp_path, environment) as one, shell(command, tmp_path, environment) as other:
        assert [one.wait(240), other.wait(30)] == [0, 0]
    assert resumes(tmp_path) == [4, 12]
    assert "Rank 0 is behind, in fit_batch, at step 13 and batch 1" in (tmp_path / "run/log.txt").read_text()
    assert "It waits for rank 0" in (tmp_path / "output").read_text()
    assert_same(ends(tmp_path), uninterrupted)


@pytest.fixture
def allocation(tmp_path):
    mock_slurm.install(tmp_path / "bin")
    faults = [[1, 5, "crash"], [0, 10, "run_out_of_time"]]
    cpus = {"SLURM_CPUS_PER_TASK": re.search(r"^#SBATCH .*--cpus-per-task=(\d+)", BATCH_SCRIPT, re.MULTILINE)[1]}
    return project(tmp_path, faults, timeout=900) | mock_slurm.batch_variables(tasks=2) | cpus


def test_the_batch_script_outlives_a_crash_and_requeues_itself_after_a_save(uninterrupted, allocation, tmp_path):
    with shell(BATCH_SCRIPT, tmp_path, allocation) as job:
        while job.poll() is None and not (tmp_path / "out_of_time").exists():
            time.sleep(0.02)
        job.send_signal(mock_slurm.warning_signal(BATCH_SCRIPT))
        job.wait(120)
    assert not (tmp_path / "end0.pt").exists()
    with shell(BATCH_SCRIPT, tmp_path, allocation) as job:
        assert job.wait(120) == 0
    assert (tmp_path / "scontrol.log").read_text() == f"requeue {allocation['SLURM_JOB_ID']}\n"
    assert resumes(tmp_path) == [4, 10]
    assert_same(ends(tmp_path), uninterrupted)


def test_the_batch_script_gives_up_on_an_error_that_stays(allocation, tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit(2)")
    with shell(BATCH_SCRIPT, tmp_path, allocation) as job:
        assert job.wait(120) == 1
    assert len((tmp_path / "steps.log").read_text().splitlines()) == 3
    assert not (tmp_path / "scontrol.log").exists()


def test_the_batch_script_gives_each_task_its_cpus(allocation, tmp_path):
    (tmp_path / "train.py").write_text("import os\nos.write(1, os.environb[b'SLURM_CPUS_PER_TASK'] + b' ')")
    with shell(BATCH_SCRIPT, tmp_path, allocation) as job:
        assert job.wait(120) == 0
    assert (tmp_path / "output").read_text().split() == ["8", "8"]


# A rank without the wait for torch's import: a signal has it save, which takes a while, and exit.
SLOW_SAVER = """
import os, pathlib, signal, time
asked = {signal.SIGTERM, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, asked)
pathlib.Path("started" + os.environ["SLURM_PROCID"]).touch()
number = signal.sigwait(asked)
time.sleep(0.5)
pathlib.Path("saved" + os.environ["SLURM_PROCID"]).touch()
raise SystemExit(128 + number)
"""


@pytest.mark.parametrize(("is_as_advised", "signals_children"), [(True, "yes"), (False, "no")])
def test_a_cancelled_job_ends_for_good_after_its_save(is_as_advised, signals_children, allocation, tmp_path):
    (tmp_path / "train.py").write_text(SLOW_SAVER)
    command = re.search(r"`(scancel .*?) JOB`", PAGE)[1].split() if is_as_advised else ["scancel"]
    with shell(BATCH_SCRIPT, tmp_path, allocation) as job:
        while not all((tmp_path / name).exists() for name in ("started0", "started1", "processes")):
            assert job.poll() is None
            time.sleep(0.02)
        cluster = allocation | {"SIGNAL_CHILDREN": signals_children}
        subprocess.run([*command, str(job.pid)], cwd=tmp_path, env=cluster, timeout=60, check=True)
        job.wait(60)
        assert len(list(tmp_path.glob("saved*"))) == 2
    assert len((tmp_path / "steps.log").read_text().splitlines()) == 1
    assert not (tmp_path / "scontrol.log").exists()
