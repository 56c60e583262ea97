"""Copies between the host and the device: the host waits for few, and reads none before it has arrived."""

import dataclasses
import itertools
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from brain_core import MasterWeights, PaddedBatch, Rollback, Stage
from brain_core.data.transfer import to_device
from brain_core.distributed.layout import Layout
from brain_core.host import HostCopier
from brain_core.optim import masters_of, parameters_of
from brain_core.state.snapshot import Snapshot
from brain_core.update.gradients import spoil_gradients
from tests.accelerator.test_step import only_stand_in, waits_for
from tests.tasks import SGD, Regressor, assert_same, loader, make_batches, make_brain, train


class Encoding:
    """It moves itself as a tokenizer's batch does."""

    def __init__(self):
        self.data = torch.ones(3)

    def to(self, device, *, non_blocking=False):
        self.data = self.data.to(device, non_blocking=non_blocking)
        return self


class Simple(Encoding):
    def to(self, device):
        self.data = self.data.to(device)


def test_the_host_does_not_wait_for_a_batch_that_moves_itself(device):
    batch = Encoding(), pack_sequence([torch.ones(3)]), PaddedBatch([{"sig": torch.ones(3)}])
    with waits_for(device) as waits:
        encoding, packed, padded = to_device(batch, torch.device(device, 0))
    assert not waits()
    moved = [encoding.data, packed.data, padded.sig.data[0]]
    assert_same(moved, [torch.ones(3, device=device)] * 3)


def test_a_batch_whose_to_takes_only_a_device_is_moved_too(device):
    assert_same(to_device(Simple(), torch.device(device, 0)).data, torch.ones(3, device=device))


def test_only_in_a_fits_first_validation_does_the_host_wait_for_each_batch(device):
    class Marking(Regressor):
        def evaluate_batch(self, batch, stage):
            marks[-1].append(len(waits()))
            return super().evaluate_batch(batch, stage)

        def on_stage_start(self, stage, epoch=None):
            marks.extend([[]] if stage == Stage.VALID else [])

    marks = []
    with waits_for(device) as waits:
        make_brain(cls=Marking, device=device).fit(range(2), loader(make_batches(2)), loader(make_batches(5, seed=2)))
    each_batch = [[end - start for start, end in itertools.pairwise(own)] for own in marks]
    assert each_batch == [[1] * 4, [0] * 4], waits()[marks[0][0] :]


@pytest.mark.parametrize("overflows", [False, True])
def test_a_gradient_on_the_host_is_spoilt_only_by_a_flag_that_is_set(overflows, device):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    spoil_gradients([weight], torch.tensor(overflows, device=device))
    assert weight.grad.isinf().tolist() == [overflows] * 2


@pytest.mark.parametrize("chunk", [2**26, 50])
def test_copies_on_the_host_are_complete_pageable_and_independent(chunk, device):
    values = [torch.arange(6.0), torch.arange(40), torch.eye(3).bool(), torch.rand(2, 3).T, torch.rand(5).half()]
    originals = [values[0].clone(), *(each.to(device) for each in values[1:])]
    with mock.patch("brain_core.host._CHUNK_BYTES", chunk), HostCopier() as copier:
        copies = [copier.copy(each) for each in originals]
        for each in originals:
            each.zero_()
    torch.testing.assert_close(copies, values, rtol=0, atol=0, check_stride=True)
    assert not any(each.is_pinned() for each in copies)


def layers(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)), nn.Linear(4, 1))


@only_stand_in
def test_a_snapshot_waits_once(device):
    brain = train(make_batches(1), layers(5), device=device)
    parts = {"model": brain.modules, "optimizer": brain.optimizer}
    with waits_for(device) as waits:
        states = Snapshot.take(parts).states
    assert len(waits()) == 1
    actual = [states["model"], states["optimizer"]["state"]]
    expected = [brain.modules.state_dict(), brain.optimizer.state_dict()["state"]]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@only_stand_in
def test_a_fit_with_snapshots_waits_no_more_often_for_more_parameters(device):
    def waits_with(count):
        brain = make_brain(layers(count), device=device, recovery=Rollback(interval=2), checks=False)
        with waits_for(device) as waits:
            brain.fit(range(1), loader(make_batches(5)))
        return sorted(waits())

    many, few = waits_with(6), waits_with(2)
    assert many == few, set(Counter(many) - Counter(few))


@only_stand_in
@pytest.mark.parametrize("opt_class", [SGD, MasterWeights(SGD)], ids=["plain", "master weights"])
def test_where_salvage_averages_in_the_update_only_a_rank_that_lacks_a_gradient_waits(opt_class, device):
    """The two ranks take turns. The first hears nothing of the second, which gets the sum of both."""

    def gradients_and_waits(rank, all_reduce):
        model = nn.Sequential(*(nn.Linear(1, 1, bias=False, dtype=torch.bfloat16) for _ in range(3))).to(device)
        model[0].requires_grad_(False)
        optimizer = opt_class(model.parameters())
        for layer in model[1 + rank :]:
            layer.weight.grad = torch.full_like(layer.weight, 2 + 2 * rank)
        if masters := masters_of(optimizer):
            masters.take_gradients()
        layout = Layout(nn.ModuleDict({"model": model}), torch.device(device, 0), None)
        layout.mesh = dataclasses.replace(layout.mesh, rank=rank, ranks=2)
        layout._averagers = {layer.weight: [] for layer in model[1:]}
        with (
            mock.patch("brain_core.distributed.mesh.world_size", lambda: 2),
            mock.patch.object(dist, "all_reduce", all_reduce),
            waits_for(device) as waits,
        ):
            layout.average_late(parameters_of(optimizer))
        return [each.grad and each.grad.item() for each in parameters_of(optimizer)], len(waits())

    def combine(tensor, op=dist.ReduceOp.SUM):
        tensor.copy_((torch.maximum if op == dist.ReduceOp.MAX else torch.add)(tensor, sent.pop(0)))

    sent = []
    assert gradients_and_waits(0, lambda tensor, *op: sent.append(tensor.clone()))[1] == 0
    assert gradients_and_waits(1, combine) == ([None, 1, 3], 1)
    assert not sent
