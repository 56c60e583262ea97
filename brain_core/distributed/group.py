"""The process group: joining it, and this process's place in it."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import gc
import importlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from brain_core.extras import imported
from brain_core.logs import logger
from brain_core.options import OptionError, read_option, without_defaults

# Ranks wait in a collective while run_on_main prepares data, and NCCL would give up after ten minutes.
_TIMEOUT = datetime.timedelta(hours=2)
_working_alone = False


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def rank() -> int:
    """This process's rank, which is known before it joins the group."""
    if _joined():
        return dist.get_rank()
    return int(os.environ["RANK"]) if launched() else 0


def world_size() -> int:
    """How many processes take part in a collective: 1 without a group, and inside anyone's ``run_on_main``."""
    alone = not _joined() or _working_alone or imported("speechbrain.utils.distributed", "MAIN_PROC_ONLY")
    return 1 if alone else dist.get_world_size()


def is_main() -> bool:
    """Whether this is the process that writes files, logs and bars."""
    return rank() == 0


# Every rank reaches the same decisions, so one of them tells.
logger.addFilter(lambda record: is_main())


@contextlib.contextmanager
def working_alone() -> Iterator[None]:
    """Turn the package's collectives into no-ops, for code that only one rank runs."""
    global _working_alone
    before, _working_alone = _working_alone, True
    try:
        yield
    finally:
        _working_alone = before


def select_device(requested: str | None) -> torch.device:
    """Complete the ``device`` run option, and make the result torch's current accelerator."""
    device = torch.device(requested or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device.type in ("cpu", "mps"):
        return device
    if device.index == 0 and os.environ.get("LOCAL_RANK", "0") != "0" and torch.accelerator.device_count() > 1:
        raise OptionError(f"device is {device}, which would put every rank on one device. Set it to {device.type}.")
    if device.index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
        # A launcher may show each process only its own device.
        if torch.accelerator.device_count() == 1 and "SLURM_LOCALID" in os.environ:
            index = 0
        device = torch.device(read_option("device", f"{device.type}:{index}"))
    torch.accelerator.set_device_index(device)
    return device


def ddp_init_group(run_opts: Mapping[str, Any] | None = None) -> None:
    """Join the process group that torchrun describes. Does nothing without torchrun, or a second time.

    Args:
        run_opts: Run options or hparams; ``device`` and ``distributed_backend`` are read. The backend
            follows the device unless it is set: NCCL on CUDA, gloo on the CPU.
    """
    if _joined() or not launched():
        return
    options = without_defaults(run_opts) or {}
    device = select_device(read_option("device", options.get("device")))
    backend = read_option("distributed_backend", options.get("distributed_backend"))
    # Its functions take the group as a default argument. Imported later, they would keep its threads alive at exit.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(backend or dist.get_default_backend_for_device(device), timeout=_TIMEOUT)
    atexit.register(_leave)


def _leave() -> None:
    if _joined():
        gc.collect()  # A DDP wrapper that is freed after the group can abort the process.
        dist.destroy_process_group()
