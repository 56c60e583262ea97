"""A process group with NCCL's rules, on real gloo processes: it serves one kind of device, and no sparse tensors."""

import datetime
import os

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from tests.accelerator import stand_in

NAME = "strict"


def join(device):
    """Leave the gloo group of ``run_ranks`` for such a one, which serves the stand-in or else the CPU."""
    if device == stand_in.NAME:
        stand_in.install()
        os.environ["LOCAL_RANK"] = "0"  # Each rank is a node with one device.
    store = dist.PrefixStore(NAME, dist.group.WORLD.get_group_store())
    dist.barrier()
    dist.destroy_process_group()
    dist.Backend.register_backend(NAME, lambda *arguments: Group(device, *arguments), devices=[device])
    rank, ranks = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
    dist.init_process_group(NAME, store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(seconds=60))


class Group(dist.ProcessGroup):
    def __init__(self, device, store, rank, size, timeout):
        super().__init__(rank, size)
        self._store = store
        self._device = device
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    @property
    def _device_types(self):
        """From this torch learns where to put the bytes of a pickled object."""
        return [torch.device(self._device)]

    @property
    def group_name(self):
        return "0"  # That of the default group.

    def get_group_store(self):
        return self._store

    def getBackendName(self):
        return NAME

    def allreduce(self, tensors, opts):
        return self._run(tensors, lambda own: self._gloo.allreduce(own, opts))

    def broadcast(self, tensors, opts):
        return self._run(tensors, lambda own: self._gloo.broadcast(own, opts))

    def allgather(self, outputs, inputs, opts=None):
        return self._run(outputs[0], lambda own: self._gloo.allgather([own], self._on_host(inputs)))

    def barrier(self, opts=None):
        return self._run([], lambda _: self._gloo.barrier())

    def _on_host(self, tensors):
        for tensor in tensors:
            if tensor.device.type != self._device:
                raise RuntimeError(f"No backend type associated with device type {tensor.device.type}")
            if tensor.is_sparse:
                raise RuntimeError("NCCL does not support all_reduce with sparse tensors.")
        return [tensor.detach().to("cpu", copy=True) for tensor in tensors]

    def _run(self, tensors, collective):
        copies = self._on_host(tensors)
        collective(copies).wait()
        for tensor, copy in zip(tensors, copies, strict=True):
            tensor.data.copy_(copy)
        future = torch.futures.Future()
        future.set_result(tensors)
        return _create_work_from_future(future)
