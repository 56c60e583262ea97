"""The process group: joining it, and this process's place in it."""

from __future__ import annotations

import contextlib
import datetime
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from brain_core.distributed.meeting import Parting, Store, meet, under
from brain_core.distributed.slurm import srun_variables
from brain_core.extras import imported
from brain_core.logs import logger
from brain_core.options import OptionError, read_option, without_defaults

#: Ranks wait in a collective while run_on_main prepares data, and NCCL would give up after ten minutes.
TIMEOUT = datetime.timedelta(hours=2)
_working_alone = _has_device = _has_joined_tasks = False


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _from_srun() -> dict[str, str]:
    """srun's word counts unless the user has made a group of other processes than its tasks."""
    variables = srun_variables()
    return {} if variables and _joined() and int(variables["WORLD_SIZE"]) != dist.get_world_size() else variables


def _variable(name: str) -> str | None:
    return _from_srun().get(name, os.environ.get(name))


def launched() -> bool:
    """Whether this process was started by torchrun or the like, or by srun as one of several tasks."""
    return None not in (_variable("RANK"), _variable("WORLD_SIZE"))


def rank() -> int:
    """This process's rank, which is known before it joins the group."""
    if _joined():
        return dist.get_rank()
    return int(_variable("RANK") or 0) if launched() else 0


def world_size() -> int:
    """How many processes take part in a collective: 1 without a group, and inside anyone's ``run_on_main``."""
    alone = not _joined() or _working_alone or imported("speechbrain.utils.distributed", "MAIN_PROC_ONLY")
    return 1 if alone else dist.get_world_size()


def is_main() -> bool:
    """Whether this is the process that writes files, logs and bars."""
    return rank() == 0


def side_store(name: str) -> Store | None:
    """A connection of its own to the ranks' store, for a thread that must get through while the main one waits."""
    if world_size() == 1:
        return None
    world: Any = dist.group.WORLD
    return under(name, world.get_group_store().clone())


def set_timeout(group: Any, timeout: datetime.timedelta) -> None:
    """Change how long the group's collectives wait, if its backend has a timeout."""
    with contextlib.suppress(RuntimeError):
        group.set_timeout(timeout)


# Every rank reaches the same decisions, so one of them tells.
logger.addFilter(lambda record: is_main())


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Turn the package's collectives into no-ops, for code that only one rank runs."""
    global _working_alone
    before = _working_alone
    _working_alone = True
    try:
        yield
    finally:
        _working_alone = before


def select_device(requested: str | None) -> torch.device:
    """Complete the ``device`` run option, and make the result torch's current accelerator."""
    global _has_device
    _has_device = True
    device = torch.device(requested or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device.type == "mps" and _ranks_started() > 1:  # No backend serves it.
        if requested:
            raise OptionError("device is mps, which cannot serve several ranks. Set it to cpu, or start one process.")
        device = torch.device("cpu")
    if device.type in ("cpu", "mps"):
        return device
    local_rank = _variable("LOCAL_RANK")
    count = torch.accelerator.device_count()
    if device.index == 0 and local_rank not in (None, "0") and count > 1:
        raise OptionError(f"device is {device}, which would put every rank on one device. Set it to {device.type}.")
    if device.index is None:
        if count == 1 and "SLURM_LOCALID" in os.environ:  # SLURM may show each task only its own device.
            index = 0
        elif local_rank is not None:
            index = int(local_rank)
        elif rank() and not _is_in_use(device):  # No launcher has numbered the ranks, and the user has not chosen.
            index = rank() % max(count, 1)
        else:
            index = torch.accelerator.current_device_index()
        device = torch.device(read_option("device", f"{device.type}:{index}"))
    torch.accelerator.set_device_index(device)
    return device


def _ranks_started() -> int:
    if _joined():
        return dist.get_world_size()
    return int(_variable("WORLD_SIZE") or 1) if launched() else 1


def _is_in_use(device: torch.device) -> bool:
    return bool(getattr(torch.get_device_module(device), "is_initialized", lambda: True)())


def ddp_init_group(run_opts: Mapping[str, Any] | None = None) -> None:
    """Choose this rank's device, and join the process group of torchrun or srun. Without either, do nothing.

    In a group of the user's own it only chooses the device. A second call joins nothing.

    Args:
        run_opts: Run options or hparams; ``device`` and ``distributed_backend`` are read. The backend
            follows the device unless it is set: NCCL on CUDA, gloo on the CPU.
    """
    if not (_joined() or launched()):
        return
    options = without_defaults(run_opts) or {}
    if not (_joined() and _has_device):
        _join(options)
    refuse_separate_runs("output_folder", options.get("output_folder"))


def _join(options: Mapping[str, Any]) -> None:
    global _has_joined_tasks
    os.environ.update(from_srun := _from_srun())  # For torch, SpeechBrain and the user's own code.
    device = select_device(read_option("device", options.get("device")))
    if _joined():
        return
    backend = read_option("distributed_backend", options.get("distributed_backend"))
    # Its functions take the group as a default argument. Imported later, they would keep its threads alive at exit.
    importlib.import_module("torch.distributed.nn.functional")
    store, own, ranks = meet(TIMEOUT)
    backend = backend or dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, timeout=TIMEOUT, store=store, rank=own, world_size=ranks)
    Parting(store, own, ranks)
    _has_joined_tasks = bool(from_srun)


def refuse_separate_runs(name: str, folder: object) -> None:
    """srun also serves to start a sweep, whose runs must not average their gradients. Every rank must call this."""
    if not _has_joined_tasks or world_size() == 1:
        return
    folders: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(folders, folder and str(folder))
    if len(names := sorted(set(filter(None, folders)))) > 1:
        raise OptionError(
            f"The tasks of srun train one model together, but their {name} differs: {names[0]} and {names[1]}. "
            "Give them one folder, or export WORLD_SIZE=1 to make each task a run of its own."
        )
