"""Shards that FSDP offloads stay in main memory, though their mesh is on the accelerator and DTensor would move them.

FSDP itself needs streams, which the stand-in lacks. The layers here hold and use their weights as it does.
"""

import contextlib
import os
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from brain_core import EMA, Checkpointer, EpochCounter, Rollback
from brain_core.checkpoints.origins import Origins
from brain_core.state.frozen import note_frozen
from brain_core.state.snapshot import Snapshot
from brain_core.trees import tensors
from tests.accelerator import stand_in
from tests.accelerator.test_restoring import Holder, kept, peak_of
from tests.tasks import ADAM, AlarmAt, assert_same, loader, make_batches, make_brain

pytestmark = pytest.mark.parametrize("device", [stand_in.NAME])


class Offloaded(nn.Module):
    def __init__(self, mesh, inputs, outputs):
        super().__init__()
        values = torch.randn(outputs, inputs) / inputs
        self.weight = nn.Parameter(DTensor.from_local(values, mesh, [Shard(0)]).cpu())

    def forward(self, inputs):
        return nn.functional.linear(inputs, self.weight.to(inputs.device).to_local()).tanh()


@contextlib.contextmanager
def offloading(device):
    """Yield a function that builds the model, in a process group of one rank."""

    def build():
        torch.manual_seed(0)
        return nn.Sequential(Offloaded(mesh, 4, 64), Offloaded(mesh, 64, 64), Offloaded(mesh, 64, 1))

    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=socket.if_indextoname(1)):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = DeviceMesh.from_group(dist.group.WORLD, device)
        yield build
    finally:
        dist.destroy_process_group()


def shards_in(state):
    return {address: each.to_local().detach().clone() for address, each in tensors(state) if isinstance(each, DTensor)}


def learnt(brain, ema):
    found = shards_in([brain.modules.state_dict(), brain.optimizer.state_dict(), ema.state_dict()])
    assert all(each.is_cpu for each in found.values())
    return found


@pytest.mark.parametrize("way", ["memory", "disk", "checkpoint"])
def test_a_restore_takes_no_room_on_the_device(way, device, tmp_path):
    def step():
        model(torch.ones(1, 4, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    with offloading(device) as build:
        model = build()
        optimizer = ADAM(model.parameters())
        parts = {"model": model, "optimizer": optimizer}
        step()
        expected = shards_in([model.state_dict(), optimizer.state_dict()])
        restore = kept(parts, way, tmp_path)
        step()
        assert peak_of(device, lambda: restore(parts)) == 0
        assert_same(shards_in([model.state_dict(), optimizer.state_dict()]), expected)


@pytest.mark.parametrize("way", ["memory", "disk"])
def test_shards_that_are_not_offloaded_go_back_to_the_device_with_no_second_copy_of_a_module(way, device, tmp_path):
    with offloading(device) as build:
        model = build().to(device)
        holder = Holder(kept=model[0].weight.detach().clone())
        parts = {"model": model, "holder": holder}
        expected = shards_in([model.state_dict(), holder.state])
        restore = kept(parts, way, tmp_path)
        model[1].weight.detach().zero_()
        holder.state = {"kept": None}
        assert peak_of(device, lambda: restore(parts)) == model[0].weight.nbytes
        assert_same(shards_in([model.state_dict(), holder.state]), expected)


def test_a_weight_that_has_thawed_since_a_snapshot_is_restored_without_room_on_the_device(device):
    with offloading(device) as build:
        model = build().requires_grad_(False)
        parts = {"model": model}
        expected = shards_in(model.state_dict())
        note_frozen(parts, origins := Origins())
        snapshot = Snapshot.take(parts, origins)
        model[1].weight.detach().zero_()
        assert peak_of(device, lambda: snapshot.restore(parts, origins)) == 0
        assert_same(shards_in(model.state_dict()), expected)


def fit(model, device, count, folder=None, **hparams):
    ema = EMA(decay=0.5)
    brain = make_brain(model, checkpointer=folder and Checkpointer(folder), device=device, callbacks=[ema], **hparams)
    brain.fit(EpochCounter(1), loader(make_batches(count)), loader(make_batches(1, seed=2)))
    return learnt(brain, ema)


def test_a_resumed_run_with_ema_equals_an_uninterrupted_one(device, tmp_path):
    with offloading(device) as build:
        fit(build(), device, 6, tmp_path, optimizer_step_limit=3)
        assert_same(fit(build(), device, 6, tmp_path), fit(build(), device, 6))


def test_a_rollback_goes_back_to_its_snapshot_and_leaves_every_shard_in_main_memory(device):
    with offloading(device) as build:
        rolled_back = fit(build(), device, 27, guards=[AlarmAt(27, since=27)], recovery=Rollback(interval=10))
        assert_same(rolled_back, fit(build(), device, 20))
