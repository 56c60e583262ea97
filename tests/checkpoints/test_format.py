"""Every version must open the checkpoints in tests/fixtures/checkpoint_format_1. Never regenerate them."""

import json
import math
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from brain_core import Checkpointer
from tests.checkpoints.parts import Box, assert_same, training

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint_format_1"


@pytest.mark.parametrize("name", ["plain", "sharded"])
def test_format_1_opens(name):
    model, box, note = nn.Linear(2, 2), Box(), Box()
    optimizer = torch.optim.SGD(model.parameters())
    checkpointer = Checkpointer(FIXTURE, {"model": model, "optimizer": optimizer, "Box/1": box})
    checkpointer.add_recoverable("note", note, lambda obj, path, _: setattr(obj, "value", path.read_text()))
    checkpoint = checkpointer.recover_if_possible(ckpt_predicate=lambda found: found.path.name == f"CKPT+{name}")

    assert checkpoint.meta["epoch"] == 3 and math.isnan(checkpoint.meta["loss"])
    assert (model.weight.tolist(), model.bias.tolist()) == ([[1, 2], [3, 4]], [5, 6])
    assert_same(optimizer.state[model.bias]["momentum_buffer"], torch.ones(2))
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert repr(box.value) == repr([np.arange(3, dtype="<i2"), Counter(a=2), b"\xff"])
    assert note.value == "by a hook"


def test_the_documented_checksums_can_be_checked_with_the_standard_library(tmp_path):
    folder = Checkpointer(tmp_path, training(0)).save_checkpoint().path
    manifest = json.loads((folder / "manifest.json").read_text())
    crc = manifest.pop("crc32")
    assert crc == zlib.crc32(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode())
    contents = {path.name: path.read_bytes() for path in folder.glob("*.ckpt")}
    assert len(contents) == 3
    assert manifest["files"] == {
        name: {"size": len(content), "crc32": [zlib.crc32(content)]} for name, content in contents.items()
    }
