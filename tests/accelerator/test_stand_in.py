"""The stand-in shows what it claims to. Where a test also runs on CUDA, that is the reference."""

import copy

import pytest
import torch
from torch import nn

from tests.accelerator import stand_in
from tests.tasks import make_batches, mlp, plain_loop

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
    with pytest.raises(TypeError, match="numpy"):
        ours.numpy()
    assert (ours * hosts.sum())[torch.tensor([0])].tolist() == [3]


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


@only_stand_in
def test_reads_transfers_and_kernels_are_counted(device):
    with stand_in.recording() as record:
        ours = torch.ones(3).to(device)
        torch.ones(3).to(device, non_blocking=True)
    assert (len(record.uploads), len(record.blocking_uploads), record.reads, record.kernels) == (2, 1, [], [])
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
