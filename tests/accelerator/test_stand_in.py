"""The stand-in shows what it claims to. Where a test also runs on CUDA, that is the reference."""

import copy

import pytest
import torch
from torch import nn

from tests.accelerator import stand_in
from tests.tasks import assert_same, make_batches, mlp, plain_loop

only_stand_in = pytest.mark.parametrize("device", [stand_in.NAME])


def test_a_plain_loop_gives_the_numbers_of_the_cpu(device):
    batches = make_batches(4)
    moved = [tuple(each.to(device) for each in batch) for batch in batches]
    assert plain_loop(moved, mlp().to(device))[2] == pytest.approx(plain_loop(batches)[2], rel=1e-3)


def test_devices_do_not_mix(device):
    ours, hosts = torch.ones(3, device=device), torch.ones(3)
    for mix in (torch.add, torch.dot, lambda *both: torch.cat(both), lambda it, other: other.sum().add_(it.sum())):
        with pytest.raises(RuntimeError, match="device"):
            mix(ours, hosts)
    for mix in (lambda: hosts[ours.long()], lambda: ours.normal_(generator=torch.Generator())):
        with pytest.raises(RuntimeError, match="device"):
            mix()
    with pytest.raises(TypeError, match="numpy"):
        ours.numpy()
    assert (ours * hosts.sum())[torch.tensor([0])].tolist() == [3]


def test_there_is_no_product_of_integer_matrices(device):
    whole_numbers = torch.ones(2, 2, dtype=torch.int64, device=device)
    with pytest.raises(RuntimeError, match="not implemented"):
        whole_numbers @ whole_numbers


def test_the_device_has_its_own_random_numbers(device):
    torch.manual_seed(0)
    hosts, first = torch.get_rng_state(), torch.rand(4, device=device)
    assert torch.equal(torch.get_rng_state(), hosts)
    assert not torch.equal(first, torch.rand(4, device=device))
    torch.manual_seed(0)
    assert torch.equal(first, torch.rand(4, device=device))


def test_copies_and_files_keep_the_device(device, tmp_path):
    values = torch.arange(6.0, device=device)[2:]
    torch.save(values, tmp_path / "file")
    copies = [copy.deepcopy(values), torch.load(tmp_path / "file"), torch.load(tmp_path / "file", "cpu")]
    values.zero_()
    assert [(each.device.type, each.tolist()) for each in copies] == [
        (at, [2, 3, 4, 5]) for at in (device, device, "cpu")
    ]


def test_autocast_narrows_a_product_and_widens_a_loss(device):
    with torch.autocast(device, torch.float16):
        outputs = nn.Linear(2, 2).to(device)(torch.ones(1, 2, device=device))
        assert (outputs.dtype, nn.functional.mse_loss(outputs, outputs).dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_an_rnn_has_a_backward_pass_only_in_training_mode_or_without_cudnn(kind, device):
    def gradient(device, training):
        torch.manual_seed(0)
        rnn = kind(4, 4).to(device).train(training)
        inputs = torch.ones(3, 2, 4, device=device, requires_grad=True)
        return torch.autograd.grad(rnn(inputs)[0].sum(), inputs)[0].cpu()

    with pytest.raises(RuntimeError, match="only be called in training mode"):
        gradient(device, training=False)
    with torch.backends.cudnn.flags(enabled=False):
        assert_same(gradient(device, training=False), gradient("cpu", training=False), tolerance=1e-4)
    assert_same(gradient(device, training=True), gradient("cpu", training=True), tolerance=1e-2)  # cuDNN uses TF32.


@only_stand_in
def test_a_non_blocking_copy_to_the_host_arrives_at_the_next_wait_unless_its_memory_is_pageable(device):
    ours = torch.ones(3, device=device)
    with stand_in.recording() as record:
        copies = [ours.to("cpu", non_blocking=True), torch.zeros(3).pin_memory().copy_(ours, non_blocking=True)]
    assert not record.reads and torch.cat(copies).isnan().all()
    ours.zero_()
    with stand_in.recording() as record:
        pageable = torch.ones(3).copy_(ours, non_blocking=True)
    assert (len(record.reads), pageable.tolist(), torch.cat(copies).tolist()) == (1, [0] * 3, [1] * 6)


@only_stand_in
def test_reads_transfers_and_kernels_are_counted(device):
    with stand_in.recording() as record:
        ours = torch.ones(3).to(device)
        torch.ones(3).to(device, non_blocking=True)
    assert (len(record.uploads), len(record.blocking_uploads), record.reads, record.kernels) == (2, 1, [], [])
    with stand_in.recording() as record:
        ours[torch.tensor([0])]
    assert len(record.blocking_uploads) == 1
    for read in (ours.tolist, ours.cpu, ours[0].item, ours.nonzero, lambda: ours[ours > 0], lambda: bool(ours[0])):
        with stand_in.recording() as record:
            read()
        assert len(record.reads) == 1
    for tensors, launches in (([ours, ours.clone()], 1), ([ours, ours.half()], 2)):
        with stand_in.recording() as record:
            torch._foreach_neg_(tensors)
        assert len(record.kernels) == launches


@only_stand_in
def test_memory_is_counted_and_runs_out(device):
    memory = stand_in.memory
    with memory.limited(6000):
        before, view = memory.used, torch.zeros(1000, device=device)[:1]
        assert memory.used == before + 4000
        with pytest.raises(torch.OutOfMemoryError):
            torch.zeros(1000, device=device)
        del view
        assert memory.used == before
