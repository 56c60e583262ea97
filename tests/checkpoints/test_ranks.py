import contextlib
import math
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from brain_core import Checkpointer, CheckpointError, gather_from_ranks, run_on_main
from brain_core.checkpoints.checksums import digest
from brain_core.checkpoints.manifest import Manifest
from tests.checkpoints.parts import Box, assert_same, flip_byte
from tests.ranks import run_ranks


class AdamWithMasters(torch.optim.Adam):
    masters = None

    def state_dict(self):
        return super().state_dict() | {"master_weights": self.masters}

    def load_state_dict(self, state):
        self.masters = state["master_weights"]
        super().load_state_dict(state)


def build(layout, seed, steps=0):
    """The last layer stays plain under tensor parallelism, and has fewer rows than there are ranks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 12), nn.Tanh(), nn.Linear(12, 5), nn.Linear(5, 1))
    model.register_buffer("mask", torch.tensor([seed, -math.inf]))
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    elif layout in ("tp", "2d"):
        shape = (dist.get_world_size() // 2, 2) if layout == "2d" else (1, dist.get_world_size())
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if layout == "2d":
            fully_shard(model, mesh=mesh["dp"])
    parts = {"model": model, "optimizer": AdamWithMasters(model.parameters(), lr=0.01, foreach=False)}
    if steps:
        train(parts, steps)
        parts["optimizer"].masters = [p.detach() * 2 if p.ndim == 2 else None for p in model.parameters()]
    return parts


def train(parts, steps):
    for _ in range(steps):
        parts["optimizer"].zero_grad()
        parts["model"](torch.linspace(-1, 1, 12).view(4, 3)).square().mean().backward()
        parts["optimizer"].step()


def whole(parts):
    optimizer = parts["optimizer"]
    tensors = list(parts["model"].state_dict().values())
    tensors += [value for p in parts["model"].parameters() for _, value in sorted(optimizer.state[p].items())]
    tensors += [master for master in optimizer.masters if master is not None]
    return [(t.full_tensor() if isinstance(t, DTensor) else t).clone() for t in tensors]


def save_in(rank, folder, layouts):
    states = {}
    for layout in layouts:
        parts = build(layout, seed=0, steps=2)
        Checkpointer(folder / layout, parts).save_checkpoint()
        states[layout] = [whole(parts)]
        train(parts, 1)
        states[layout].append(whole(parts))
    return states


def load_in(rank, folder, layouts, states):
    for source, (saved, a_step_later) in states.items():
        for layout in layouts:
            parts = build(layout, seed=1)
            Checkpointer(folder / source, parts).recover_if_possible()
            assert_same(whole(parts), saved)
            assert type(parts["optimizer"].masters[0]) is (torch.Tensor if layout in ("ddp", "plain") else DTensor)
            train(parts, 1)
            torch.testing.assert_close(whole(parts), a_step_later)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    return folder, run_ranks(save_in, 2, folder, ["ddp", "fsdp", "tp"])[0] | save_in(0, folder, ["plain"])


@pytest.mark.parametrize("ranks", [2, 3])
def test_any_layout_loads_into_any_other_at_any_world_size(saved, ranks):
    run_ranks(load_in, ranks, saved[0], ["ddp", "fsdp", "tp"], saved[1])


def test_any_layout_loads_into_one_process_and_can_be_averaged(saved):
    folder, states = saved
    load_in(0, folder, ["plain"], states)
    for layout, (state, _) in states.items():
        mean = Checkpointer(folder / layout).average_checkpoints("model")
        assert_same(list(mean.values()), state[: len(mean)])


def load_and_save_in_2d(rank, folder, target, states):
    load_in(rank, folder, ["2d"], {layout: states[layout] for layout in ("plain", "fsdp")})
    return save_in(rank, target, ["2d"])


def test_fsdp_over_tensor_parallelism_loads_and_saves(saved, tmp_path):
    load_in(0, tmp_path, ["plain"], run_ranks(load_and_save_in_2d, 4, saved[0], tmp_path, saved[1])[0])


class Gathering(Box):
    def state_dict(self):
        return {"value": gather_from_ranks(self.value)}

    def load_state_dict(self, state):
        self.value = state["value"][dist.get_rank()]


def write_shared_and_own(box, path):
    for target in (path, path.with_suffix(f".{dist.get_rank()}")):
        target.write_text(str(dist.get_rank()))


def fail_on_rank_1(box, path):
    if dist.get_rank() == 1:
        raise OSError(28, "No space left on device")


def agree(rank, folder):
    parts = build("fsdp", seed=0, steps=1) | {"brain": Gathering(rank), "hooked": Box()}
    checkpointer = Checkpointer(folder, parts, {"hooked": lambda *args: None}, {"hooked": write_shared_and_own})
    held = contextlib.ExitStack()
    held.enter_context(checkpointer.claimed())
    checkpointer.save_checkpoint()
    checkpointer.save_and_keep_only({"loss": rank})
    good, bad = checkpointer.find_checkpoint(), checkpointer.save_checkpoint()
    assert [path.read_text() for path in sorted(good.path.glob("hooked.*"))] == ["0", "1", "0"]

    run_on_main(flip_byte, [bad.paramfiles["optimizer"] / "__1_0.distcp"])
    parts["brain"].value = None
    assert checkpointer.recover_if_possible() == good
    assert parts["brain"].value == rank

    with pytest.raises(CheckpointError, match="out of run_on_main"):
        run_on_main(checkpointer.save_checkpoint)
    alone = run_on_main(Checkpointer(folder / "alone", {"brain": parts["brain"]}).save_checkpoint)

    checkpointer.custom_save_hooks["hooked"] = fail_on_rank_1
    with pytest.raises(CheckpointError, match="No space left"):
        checkpointer.save_and_keep_only()

    if rank == 1:
        parts["model"][0].weight.detach().to_local()[0] = math.nan
    with pytest.raises(CheckpointError, match=r"'0\.weight' of 'model'"):
        checkpointer.save_and_keep_only()

    other = fully_shard(nn.Sequential(nn.Linear(3, 10)), mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(CheckpointError, match=r"0\.weight"):
        Checkpointer(folder, {"model": other}).recover_if_possible()
    held.close()
    return good, bad, alone


def test_ranks_agree_on_results_choices_and_errors(tmp_path):
    first, second = run_ranks(agree, 2, tmp_path)
    assert first == second
    good, bad, _ = first
    assert good.meta["loss"] == 0
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "alone", good.path.name, bad.path.name}


class Attribute:
    def __reduce__(self):
        return getattr, (torch.Size, "numel")


@pytest.mark.parametrize(("content", "named"), [(Box, "Box"), (Attribute, "'numel'")])
def test_the_index_of_the_shards_is_not_unpickled_freely(content, named, tmp_path):
    run_ranks(save_in, 1, tmp_path, ["fsdp"])
    checkpointer = Checkpointer(tmp_path / "fsdp", build("plain", seed=0))
    manifest = Manifest.read(checkpointer.find_checkpoint().path)
    index = manifest.path / "model.ckpt/.metadata"
    index.write_bytes(pickle.dumps(content()))
    manifest.files["model.ckpt/.metadata"] = digest(index)
    manifest.write()
    with pytest.raises(CheckpointError, match=f"{named}, which is not safe"):
        checkpointer.recover_if_possible()
