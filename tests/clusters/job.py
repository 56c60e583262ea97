"""A user's script, with faults that strike once each, and what starts it."""

import ctypes
import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch

import brain_core
from tests.ranks import CONTEXT, free_port
from tests.tasks import ADAM, Regressor, joined, make_batches, mlp

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "CUDA_VISIBLE_DEVICES": ""}
EXAMPLES = torch.utils.data.TensorDataset(*joined(make_batches(8)))


def hang():
    time.sleep(600)


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    raise ZeroDivisionError("the disk caught fire")


def run_out_of_time():
    """Have the mock of SLURM warn the job, and go on when its signal has come."""
    got = []
    earlier = signal.signal(signal.SIGUSR1, lambda *arguments: got.append(arguments))
    Path("out_of_time").touch()
    while not got:
        time.sleep(0.01)
    signal.signal(signal.SIGUSR1, earlier)
    earlier(*got[0])


class Unlucky(Regressor):
    def on_fit_batch_start(self, batch, should_step):
        for rank, step, fault in self.hparams.faults:
            if (self.rank, self.global_step) == (rank, step) and not Path(fault).exists():
                Path(fault).touch()
                globals()[fault]()


def train(hparams):
    """Three epochs of six steps on two ranks, with shuffling and dropout."""
    brain = Unlucky({"model": mlp(dropout=0.2)}, ADAM, hparams, checkpointer=brain_core.Checkpointer("checkpoints"))
    brain.fit(range(3), EXAMPLES, EXAMPLES, False, {"batch_size": 4, "shuffle": True}, {"batch_size": 24})
    torch.save([brain.modules.state_dict(), brain.optimizer.state_dict()["state"]], f"end{brain.rank}.pt")


def start(function, *args, folder, name="output", **variables):
    """Run the function in a new process that starts at once, and whose stdout and stderr go to a file."""
    process = CONTEXT.Process(target=_inside, args=(function, args, folder, name, variables))
    process.start()
    return process


def start_ranks(function, *args, folder, ranks=2, **variables):
    shared = {"WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **variables}
    return [
        start(function, *args, folder=folder, name=f"output{rank}", RANK=rank, LOCAL_RANK=rank, **shared)
        for rank in range(ranks)
    ]


def finish(processes, timeout=120):
    """Their exit statuses, with None for one that had to be killed."""
    deadline = time.monotonic() + timeout
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def _inside(function, args, folder, name, variables):
    os.setsid()
    os.chdir(folder)
    with open(name, "a") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    os.environ.update(LOOPBACK, **{key: str(value) for key, value in variables.items()})
    torch.set_num_threads(1)
    function(*args)


def project(folder, faults, timeout):
    """Write the train.py and the hparams.yaml that the docs' commands name, and return their environment."""
    page = (ROOT / "docs" / "clusters.md").read_text()
    advised = page.split("```yaml\n")[1].split("```")[0].replace("900", str(timeout))
    (folder / "hparams.yaml").write_text(
        f"{advised}seed: 1\noutput_folder: run\nckpt_interval_steps: 4\nfaults: {faults}\n"
    )
    (folder / "train.py").write_text(
        "import brain_core\nfrom tests.clusters.job import train\n\ntrain(brain_core.start_experiment())\n"
    )
    path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {**os.environ, **LOOPBACK, "PATH": path}
