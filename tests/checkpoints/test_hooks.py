"""Objects that save themselves through hooks, and folders that SpeechBrain wrote."""

import math
import sys
import types

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, CheckpointError
from tests.checkpoints.parts import Box, assert_same, flip_byte, training, truncate


class Normalizer(nn.Module):
    """Like SpeechBrain's: its statistics are attributes, which only its marked methods save."""

    def __init__(self, mean):
        super().__init__()
        self.mean = torch.tensor(mean)

    def _save(self, path):
        path.with_suffix(".txt").write_text(str(self.mean.item()))

    def _load(self, path, end_of_epoch):
        self.mean = torch.tensor(float(path.with_suffix(".txt").read_text()))
        self.end_of_epoch = end_of_epoch

    _save._speechbrain_saver = _load._speechbrain_loader = True


def write_value(box, path):
    path.write_text(str(box.value))


def read_value(box, path, end_of_epoch):
    box.value = path.read_text()


def test_marked_hooks_come_before_state_dict_and_their_files_are_checksummed(tmp_path):
    subclass = type("Subclass", (Normalizer,), {})
    saved = Checkpointer(tmp_path, {"norm": subclass(1.5)}).save_checkpoint(end_of_epoch=False)
    norm = Normalizer(0.0)
    checkpointer = Checkpointer(tmp_path, {"norm": nn.DataParallel(norm)})
    checkpointer.recover_if_possible()
    assert (norm.mean.item(), norm.end_of_epoch) == (1.5, False)
    flip_byte(saved.path / "norm.txt")
    with pytest.raises(CheckpointError, match=r"norm\.txt fails its checksum"):
        checkpointer.recover_if_possible()


def test_a_hooked_object_with_ruined_statistics_is_not_saved(tmp_path):
    norm = Normalizer(0.0)
    checkpointer = Checkpointer(tmp_path, {"norm": norm})
    norm.mean = torch.tensor(math.nan)
    with pytest.raises(CheckpointError, match="'mean' of 'norm'"):
        checkpointer.save_checkpoint()


def test_a_failed_load_undoes_a_hook(tmp_path):
    Checkpointer(tmp_path, {"norm": Normalizer(1.0), "other": Box()}).save_checkpoint()
    norm = Normalizer(0.0)
    with pytest.raises(CheckpointError, match="'other'"):
        Checkpointer(tmp_path, {"norm": norm, "other": Normalizer(0.0)}).recover_if_possible()
    assert norm.mean == 0


@pytest.mark.parametrize("source", ["arguments", "registry"])
def test_hooks_come_from_arguments_or_from_speechbrains_registry(tmp_path, monkeypatch, source):
    box = Box(7)
    checkpointer = Checkpointer(tmp_path, {"box": box})
    if source == "arguments":
        checkpointer.add_recoverable("box", box, read_value, write_value)
    else:
        registry = types.SimpleNamespace(DEFAULT_SAVE_HOOKS={Box: write_value}, DEFAULT_LOAD_HOOKS={Box: read_value})
        monkeypatch.setitem(sys.modules, "speechbrain.utils.checkpoints", registry)
    checkpointer.load_checkpoint(checkpointer.save_checkpoint())
    assert box.value == "7"


def write_as_speechbrain(folder, seed):
    path = folder / f"CKPT+2024-01-0{seed}+00-00-00+00"
    path.mkdir()
    (path / "CKPT.yaml").write_text(f"# yamllint disable\nWER: 0.5\nend-of-epoch: true\nunixtime: {seed}.5\n")
    (path / "brain.ckpt").write_text(f"avg_train_loss: 0.0\noptimizer_step: {seed}\nstep: 0\n")
    (path / "counter.ckpt").write_text(str(seed))
    torch.save(training(seed)["model"].state_dict(), path / "model.ckpt")
    return path


def test_a_folder_that_speechbrain_wrote_is_resumed(tmp_path):
    good = write_as_speechbrain(tmp_path, 1)
    truncate(write_as_speechbrain(tmp_path, 2) / "model.ckpt")
    model, counter, states = training(0)["model"], Box(), []
    brain = types.SimpleNamespace(state_dict=dict, load_state_dict=states.append)
    checkpointer = Checkpointer(tmp_path, {"brain": brain, "counter": counter, "model": model})
    with pytest.raises(CheckpointError, match=r"'counter'.*custom_load_hook"):
        checkpointer.recover_if_possible()
    checkpointer.add_recoverable("counter", counter, custom_load_hook=read_value)
    assert checkpointer.recover_if_possible(min_key="WER").path == good
    assert (counter.value, states) == ("1", [{"avg_train_loss": 0.0, "optimizer_step": 1, "step": 0}])
    assert_same(model.state_dict(), training(1)["model"].state_dict())
