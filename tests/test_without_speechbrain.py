"""brain_core leaves speechbrain alone, even where it is installed."""

import os
import subprocess
import sys
from pathlib import Path

import brain_core

SCRIPT = """
import importlib, pkgutil, sys
import torch
import brain_core

for module in pkgutil.walk_packages(brain_core.__path__, "brain_core."):
    if module.name != "brain_core.__main__":
        importlib.import_module(module.name)

class Task(brain_core.Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()

data = [torch.ones(2), torch.full((2,), torch.nan), torch.ones(2)]
for epochs in (1, 2):
    brain = Task({"model": torch.nn.Linear(2, 1)}, torch.optim.SGD, checkpointer=brain_core.Checkpointer("save"))
    brain.fit(brain_core.EpochCounter(epochs), data, data[:1], progressbar=False)
brain.evaluate(data[:1], progressbar=False)
print(brain.optimizer_step, "speechbrain" in sys.modules)
import speechbrain
print(speechbrain.IS_DECOY)
"""


def test_importing_training_and_resuming_do_not_import_speechbrain(tmp_path):
    (tmp_path / "speechbrain.py").write_text("IS_DECOY = True\n")
    path = os.pathsep.join([str(tmp_path), str(Path(brain_core.__file__).parents[1])])
    run = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert run.stdout == "4 False\nTrue\n", run.stderr
