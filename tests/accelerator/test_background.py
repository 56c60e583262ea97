"""A save in the background takes no room on the device, and its thread never touches that."""

import threading
from unittest import mock

import torch
from torch import nn

from brain_core import Checkpointer
from brain_core.checkpoints import saving
from brain_core.trees import tensors
from tests.accelerator import stand_in


def test_the_thread_writes_copies_in_main_memory_that_the_device_has_finished(device, tmp_path):
    model = nn.Linear(64, 64).to(device)
    checkpointer = Checkpointer(tmp_path, {"model": model}, background=True)
    expected, may_write, events = model.weight.detach().cpu().clone(), threading.Event(), []

    def write_state(state, path, write=saving.write_state):
        may_write.wait(60)
        events.append({(tensor.device.type, device == "cuda" and tensor.is_pinned()) for _, tensor in tensors(state)})
        write(state, path)

    def synchronize(where, wait=torch.accelerator.synchronize):
        events.append(where)
        wait(where)

    with (
        mock.patch.object(saving, "write_state", write_state),
        mock.patch("torch.accelerator.synchronize", synchronize),
    ):
        with stand_in.memory.limited(1000):
            saved = checkpointer.save_checkpoint()
        model.weight.detach().zero_()
        may_write.set()
        assert torch.equal(torch.load(saved.paramfiles["model"])["weight"], expected)
    assert events == [model.weight.device, {("cpu", device == "cuda")}]
    checkpointer.recover_if_possible()
    assert torch.equal(model.weight.cpu(), expected)
