import logging
import sys

import pytest

from brain_core import load_hparams, start_experiment
from brain_core.config import experiment

TASK = """\
seed: 7
lr: 0.001
epochs: 3
augment: true
data: tiny
data_folder: /data/speech
run_name: first
note: null
labels: [cat, dog]
sizes: [1, 2]
betas: (0.9, 0.99)
precision: fp32
used_precision: !ref <precision>
train_csv: !ref <data_folder>/train.csv
loader: {batch_size: 4, shuffle: true}
model: !new:torch.nn.LSTM
    input_size: 2
    hidden_size: 3
    num_layers: 2
    dropout: 0.1
modules:
    model: !ref <model>
opt_class: !name:torch.optim.Adam
    lr: !ref <lr>
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Run in an empty folder, and undo what start_experiment does to the process."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("brain_core.redaction._secrets", set())
    monkeypatch.setattr("brain_core.redaction._readings", set())
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    yield
    experiment._experiment.close()


@pytest.fixture
def write(tmp_path):
    def write(text=TASK, name="task.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


@pytest.fixture
def load(write):
    return lambda text=TASK, overrides=None: load_hparams(write(text), overrides)


@pytest.fixture
def start(write):
    return lambda *flags, text=TASK: start_experiment([write(text), *flags])


@pytest.fixture
def refusal(start, capsys, tmp_path):
    """The message for a mistake, checked to be one line, with status 2 and no output folder."""

    def refusal(*flags, text=TASK):
        with pytest.raises(SystemExit) as stop:
            start("--output_folder", "results/run", *flags, text=text)
        message = capsys.readouterr().err
        assert stop.value.code == 2
        assert message.startswith("error: ") and message.count("\n") == 1 and len(message) < 500
        assert not (tmp_path / "results").exists()
        return message

    return refusal
