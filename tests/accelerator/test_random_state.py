"""The device's random numbers, those of the dropout inside cuDNN's RNNs included, belong to the run alone."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, EpochCounter
from tests.tasks import assert_same, loader, make_batches, make_brain


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.first, self.last = nn.RNN(8, 8, 2, dropout=0.5), nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, inputs):
        hidden = nn.functional.dropout(self.first(inputs), 0.2, self.training)
        return self.last(self.rnn(hidden)[0])


class Logger:
    def __init__(self, draws_on):
        self.draws_on = draws_on

    def log_metrics(self, metrics, step):
        torch.rand(1, device=self.draws_on)

    def close(self):
        pass


def trained(device, folder=None, **hparams):
    brain = make_brain(Recurrent(), checkpointer=folder and Checkpointer(folder), device=device, **hparams)
    brain.fit(EpochCounter(2), loader(make_batches(5)), loader(make_batches(1)))
    return brain.modules.model


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        with mock.patch.dict(os.environ, CUBLAS_WORKSPACE_CONFIG=":4096:8"):
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_logging_validating_and_saving_do_not_change_the_run(device, tmp_path):
    busy = {"loggers": [Logger("cpu")], "log_interval": 1, "valid_interval_steps": 2, "ckpt_interval_steps": 3}
    assert_same(trained(device, tmp_path, **busy), trained(device))


def test_with_deterministic_algorithms_not_even_a_logger_that_draws_on_the_device_does(device):
    with deterministic():
        assert_same(trained(device, loggers=[Logger(device)], log_interval=1), trained(device))


@pytest.mark.parametrize("stop", [3, 5])
def test_with_deterministic_algorithms_a_resumed_run_has_the_same_dropout(stop, device, tmp_path):
    with deterministic():
        trained(device, tmp_path, optimizer_step_limit=stop)
        assert_same(trained(device, tmp_path), trained(device))
