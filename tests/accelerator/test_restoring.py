"""A rollback and a load put state back on its device, and need no room there for a second copy."""

import collections
import gc

import pytest
import torch
from torch import nn

from brain_core import Callback, Checkpointer, CheckpointError, Rollback
from brain_core.state.snapshot import Snapshot
from brain_core.trees import tensors
from tests.accelerator import stand_in
from tests.tasks import AlarmAt, Regressor, loader, make_batches, make_brain, with_fault

WAYS = pytest.mark.parametrize("way", ["memory", "disk", "checkpoint"])


class Holder:
    """It keeps the tensors that it is given."""

    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = state


class WithExtraState(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def kept(parts, way, folder):
    """Keep the parts' state, and return a function that gives it to others."""
    if way == "checkpoint":
        Checkpointer(folder, parts).save_checkpoint()
        return lambda others: Checkpointer(folder, others).recover_if_possible()
    snapshot = Snapshot.take(parts)
    snapshot.write(path := folder / "snapshot.pt")
    return lambda others: (snapshot if way == "memory" else Snapshot.read(others, path)).restore(others)


def described(state):
    return {address: (tensor.device.type, tensor.cpu().tolist()) for address, tensor in tensors(state)}


def parts_on(device, used):
    model, ones = WithExtraState(2, 2).to(device), torch.ones(2, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(0.5 if used else 0.1, device=device))
    holder = Holder(always=ones * used, lazy=None, history=[], queue=collections.deque(), on_host=torch.zeros(1))
    if used:
        model.extra = {"mean": ones * 2}
        holder.state |= {"lazy": ones * 3, "history": [ones * 4, torch.ones(1)], "queue": collections.deque([ones * 5])}
    return {"model": model, "optimizer": optimizer, "holder": holder}


@WAYS
def test_each_tensor_comes_back_where_it_was_though_none_is_there_now(device, way, tmp_path):
    saved, loaded = parts_on(device, used=True), parts_on(device, used=False)
    kept(saved, way, tmp_path)(loaded)
    for name in saved:
        assert described(loaded[name].state_dict()) == described(saved[name].state_dict())


@pytest.mark.parametrize("way", ["disk", "checkpoint"])
def test_a_run_that_has_moved_to_the_cpu_gets_them_there(device, way, tmp_path):
    kept(parts_on(device, used=True), way, tmp_path)(loaded := parts_on("cpu", used=False))
    assert described(loaded["holder"].state) == described(parts_on("cpu", used=True)["holder"].state)


def test_a_failed_load_leaves_them_where_they_were(device, tmp_path):
    class Refuser(Holder):
        def load_state_dict(self, state):
            raise ValueError

    Checkpointer(tmp_path, {"holder": parts_on(device, used=False)["holder"], "last": Holder()}).save_checkpoint()
    holder = parts_on(device, used=True)["holder"]
    before = described(holder.state)
    with pytest.raises(CheckpointError, match="'last'"):
        Checkpointer(tmp_path, {"holder": holder, "last": Refuser()}).recover_if_possible()
    assert described(holder.state) == before


def peak_of(device, action):
    """How many more bytes the device holds at most during the action than before it."""
    gc.collect()
    before = torch.accelerator.memory_allocated()
    if device == stand_in.NAME:
        stand_in.memory.peak = before
    else:
        torch.accelerator.reset_peak_memory_stats()
    action()
    return torch.accelerator.max_memory_allocated() - before


@WAYS
def test_an_optimizer_is_restored_without_room_for_a_second_state(device, way, tmp_path):
    def step():
        model(torch.ones(1, 64, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))).to(device)
    parts = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters()))}
    step()
    expected, restore = described(optimizer.state_dict()), kept(parts, way, tmp_path)
    step()
    assert peak_of(device, lambda: restore(parts)) <= model[0].weight.nbytes
    assert described(optimizer.state_dict()) == expected


class Remembering(Regressor):
    """Its recoverable holds the last predictions, and has none once they have gone wrong."""

    def compute_objectives(self, predictions, batch, stage):
        held, loss = self.hparams.holder.state, super().compute_objectives(predictions, batch, stage)
        if held["last"] is not None:
            self.hparams.changes.append((predictions.detach() - held["last"]).norm().item())
        held["last"] = predictions.detach() if loss.isfinite() else None
        return loss


def test_a_run_rolls_back_and_resumes_with_a_recoverable_that_rebinds(device, tmp_path):
    def fit(epochs, batches):
        holder, model = Holder(last=None), nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 256), nn.Linear(256, 1))
        settings = {"device": device, "recovery": Rollback(interval=5), "holder": holder, "changes": []}
        settings["salvage"] = False  # The tally begins after the first window, so a rerun would count twice in it.
        brain = make_brain(model, cls=Remembering, checkpointer=Checkpointer(tmp_path, {"held": holder}), **settings)
        brain.fit(range(epochs), loader(batches))
        return brain

    good = make_batches(40)
    bad = [with_fault(batch, "inf loss") for batch in good[:4]]
    first = fit(1, [*good[:30], *bad, *good[30:]])
    assert first.optimizer_step < 40 and first.global_step == 44
    assert len(first.hparams.changes) == 44 - 1  # Not at the first step. A skip puts the predictions back.

    resumed = fit(2, good)
    assert len(resumed.hparams.changes) == 43 + 40
    assert peak_of(device, resumed.checkpointer.recover_if_possible) < resumed.modules.model[1].weight.nbytes


def test_a_rollback_gives_state_back_on_the_device_that_it_has_moved_to_since(device):
    class Holding(Callback):
        value = torch.zeros(2)

        def on_step_end(self, run, step):
            if run.global_step == 3:
                self.value = self.value.to(device) + 1

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    holding = Holding()
    brain = make_brain(callbacks=[holding], guards=[AlarmAt(9, since=8)], recovery=Rollback(), device=device)
    brain.fit(range(1), loader(make_batches(10)))
    assert (holding.value.device.type, holding.value.tolist()) == (device, [0, 0])
