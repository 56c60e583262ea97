"""Who is a rank, and which device it takes."""

import json
import os
import pty
import time
import types
from pathlib import Path
from subprocess import PIPE, Popen

import pytest
import torch
import torch.distributed as dist

from brain_core import Checkpointer, ddp_init_group, gather_from_ranks
from brain_core.distributed import group
from brain_core.distributed.group import launched, rank, select_device
from brain_core.distributed.slurm import first_host, srun_variables
from brain_core.options import OptionError
from tests.clusters.job import finish, start, start_ranks
from tests.clusters.mock_slurm import batch_variables, step_variables
from tests.ranks import free_port
from tests.tasks import make_brain

BATCH = batch_variables(tasks=8)
TASK_5 = BATCH | step_variables(tasks=8) | {"SLURM_PROCID": "5"}


@pytest.fixture
def export(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*each) for each in variables.items()]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param(TASK_5, (True, 5), id="srun"),
        pytest.param(TASK_5 | {"WORLD_SIZE": "8"}, (True, 5), id="srun with an exported size"),
        pytest.param(TASK_5 | {"SLURM_PTY_PORT": "1"}, (True, 5), id="srun from an interactive shell"),
        pytest.param(TASK_5 | {"RANK": "41", "WORLD_SIZE": "64"}, (True, 41), id="torchrun under srun"),
        pytest.param(TASK_5 | {"WORLD_SIZE": "1"}, (False, 0), id="sweep"),
        pytest.param(BATCH, (False, 0), id="batch script"),
        pytest.param(BATCH | step_variables(tasks=1), (False, 0), id="srun of one task"),
    ],
)
def test_a_process_knows_its_rank_before_it_joins(variables, expected, export, monkeypatch):
    export(variables)
    monkeypatch.setattr(os, "ctermid", lambda: "/no/terminal")
    assert (launched(), rank()) == expected


def in_a_terminal():
    child, _ = pty.fork()
    if not child:
        Path("launched").write_text(str(launched()))
        os._exit(0)
    os.waitpid(child, 0)


def test_the_shell_of_srun_pty_runs_one_process(tmp_path):
    assert finish([start(in_a_terminal, folder=tmp_path, **TASK_5, SLURM_PTY_PORT=1)]) == [0]
    assert (tmp_path / "launched").read_text() == "False"


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux, as SLURM does")
@pytest.mark.parametrize(("step", "expected"), [("batch", False), ("0", True)])
def test_a_batch_script_that_a_task_has_submitted_runs_one_process(step, expected, export):
    daemon = [f"slurmstepd: [12.{step}]", "-c", "echo $(echo $BASHPID >&2; cat)"]
    with Popen(daemon, executable="bash", stdin=PIPE, stderr=PIPE, text=True) as parent:
        export(TASK_5 | {"SLURM_TASK_PID": parent.stderr.readline().strip()})
        assert launched() == expected


@pytest.mark.parametrize(
    ("hosts", "first"),
    [
        ("node1", "node1"),
        ("a-1.lab,b", "a-1.lab"),
        ("gpu[007-009,012],big1", "gpu007"),
        ("big1,gpu[3,5]", "big1"),
        ("r[1-2]n[05,07]-ib", "r1n05-ib"),
    ],
)
def test_the_first_host_of_a_list(hosts, first):
    assert first_host(hosts) == first


def test_steps_that_may_share_a_node_have_ports_of_their_own_unless_one_is_given(export):
    def address(**variables):
        export(TASK_5 | {name: str(value) for name, value in variables.items()})
        return srun_variables()["MASTER_ADDR"], int(srun_variables()["MASTER_PORT"])

    ports = {address(SLURM_JOB_ID=70000000 + job, SLURM_STEP_ID=step)[1] for job in range(50) for step in range(8)}
    assert len(ports) == 400
    assert min(ports) >= 20000
    assert max(ports) <= 31999
    assert address(MASTER_ADDR="head", MASTER_PORT=1234) == ("head", 1234)


def join_with_own_folder():
    ddp_init_group({"device": "cpu", "output_folder": f"run{rank()}"})


def join_before_the_folder_is_known():
    ddp_init_group({"device": "cpu"})
    make_brain(output_folder=f"run{rank()}")


def join_with_own_checkpoints():
    make_brain(checkpointer=Checkpointer(f"run{rank()}"))


@pytest.mark.parametrize("join", [join_with_own_folder, join_before_the_folder_is_known, join_with_own_checkpoints])
def test_a_sweep_under_srun_is_not_taken_for_one_run(join, tmp_path):
    step = BATCH | step_variables(tasks=2) | {"MASTER_PORT": free_port()}
    tasks = [start(join, folder=tmp_path, **step | {"SLURM_PROCID": task}) for task in (0, 1)]
    assert finish(tasks) == [1, 1]
    assert (tmp_path / "output").read_text().count("run1. Give them one folder, or export WORLD_SIZE=1") == 2


def join_after(late):
    if rank() == late:
        time.sleep(0.5)
    ddp_init_group({"device": "cpu"})
    assert gather_from_ranks(rank()) == [0, 1]
    dist.barrier()


def test_restarted_ranks_pass_over_what_the_dead_have_left_in_the_launchers_store(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    agent = {"MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    for late in (None, 0, 1):
        assert finish(start_ranks(join_after, late, folder=tmp_path, **agent), 60) == [0, 0]


def four_gpus(current=None):
    """Have torch report four devices, and return what knows the current one."""
    gpus = types.SimpleNamespace(current=current, is_initialized=lambda: gpus.current is not None)
    torch.get_device_module = lambda device: gpus
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.device_count = lambda: 4
    torch.accelerator.current_device_index = lambda: gpus.current or 0
    torch.accelerator.set_device_index = lambda device: setattr(gpus, "current", device.index)
    return gpus


def choose_in_own_group():
    def choice(current=None):
        gpus, group._has_device = four_gpus(current), False
        ddp_init_group()
        chosen = gpus.current
        assert select_device(None).index == chosen  # The Brain's choice, which comes later.
        return chosen

    dist.init_process_group("gloo")
    assert gather_from_ranks(rank()) == [0, 1]
    os.environ["LOCAL_RANK"] = str(2 + rank())
    choices = {"torchrun": choice()}
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    choices |= {"spawned": choice(), "chosen": choice(current=3 - 3 * rank())}
    os.environ.update(TASK_5)
    choices["spawned by a task of srun"] = choice()
    os.environ.update(step_variables(tasks=2), SLURM_PROCID=str(rank()), SLURM_LOCALID=str(1 + rank()))
    choices["srun"] = choice()
    select_device("cuda:3")
    ddp_init_group()
    choices["second call"] = torch.accelerator.current_device_index()
    Path(f"choices{rank()}").write_text(json.dumps(choices))


def test_the_ranks_of_a_users_own_group_get_a_device_each(tmp_path):
    assert finish(start_ranks(choose_in_own_group, folder=tmp_path)) == [0, 0], (tmp_path / "output0").read_text()
    first, second = (json.loads((tmp_path / f"choices{each}").read_text()) for each in (0, 1))
    assert {case: (first[case], second[case]) for case in first} == {
        "torchrun": (2, 3),
        "spawned": (0, 1),
        "chosen": (3, 0),
        "spawned by a task of srun": (0, 1),
        "srun": (1, 2),
        "second call": (3, 3),
    }


@pytest.mark.parametrize(("ranks", "expected"), [(None, "mps"), ("1", "mps"), ("2", "cpu")])
def test_ranks_on_a_mac_take_the_cpu_since_gloo_does_not_serve_its_gpu(ranks, expected, export, monkeypatch):
    assert "mps" not in dist.Backend.backend_capability["gloo"]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: torch.device("mps"))
    monkeypatch.setattr(group, "_has_device", False)
    export({"RANK": "0", "WORLD_SIZE": ranks} if ranks else {})
    assert select_device(None).type == expected
    if expected == "cpu":
        with pytest.raises(OptionError, match="Set it to cpu, or start one process"):
            select_device("mps")
