"""Callbacks, monitors, checkpoints and predictions on an accelerator give what they give on the CPU."""

import json

import pytest
import torch
from torch import nn

from brain_core import (
    EMA,
    Checkpointer,
    EarlyStopping,
    EpochCounter,
    FlopsMonitor,
    Freeze,
    KeepBest,
    NoiseScaleMonitor,
    ParameterMonitor,
    TimerMonitor,
)
from tests.tasks import SGD, assert_same, loader, make_batches, make_brain, mlp, train


def rows_of(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {(row["step"], name): value for row in rows for name, value in row.items() if "/" in name}


@pytest.mark.parametrize("factor", [1, 2])
def test_monitors_measure_the_same_and_leave_the_run_alone(factor, device, tmp_path):
    def run(device, monitors=()):
        monitors = [each(interval=2) for each in monitors]
        hparams = {"grad_accumulation_factor": factor, "output_folder": tmp_path / device / str(len(monitors))}
        brain = train(
            make_batches(1) * 2 + make_batches(6), mlp(norm=False), SGD, device=device, monitors=monitors, **hparams
        )
        return brain.modules, rows_of(hparams["output_folder"])

    monitors = [TimerMonitor, FlopsMonitor, NoiseScaleMonitor, ParameterMonitor]
    (model, rows), (_, expected) = run(device, monitors), run("cpu", monitors)
    assert_same(model, run(device)[0])
    assert rows.keys() == expected.keys()
    measured = [key for key in expected if key[1].startswith(("params/", "train/noise_scale"))]
    assert {"params/grad_norm/model.0.weight", "train/noise_scale"} <= {name for _, name in measured}
    assert [rows[key] for key in measured] == pytest.approx([expected[key] for key in measured], rel=1e-2, abs=1e-5)


def test_a_run_with_callbacks_resumes_tests_and_predicts(device, tmp_path):
    def run(device, folder, **hparams):
        callbacks = [EMA(decay=0.5), KeepBest(), EarlyStopping(patience=3), Freeze("model.0", until_step=6)]
        checkpointer = Checkpointer(tmp_path / folder, skip_frozen=True)
        brain = make_brain(mlp(), SGD, checkpointer=checkpointer, device=device, callbacks=callbacks, **hparams)
        brain.fit(EpochCounter(3), loader(make_batches(4)), held_out)
        return brain

    def results(brain):
        return [brain.evaluate(held_out, min_key="loss"), *brain.predict(held_out, min_key="loss")]

    held_out = loader(make_batches(2, seed=2))
    whole = run(device, "whole")
    run(device, "resumed", optimizer_step_limit=4)
    assert_same(run(device, "resumed").modules, whole.modules)
    assert_same(results(whole), results(run("cpu", "host")), tolerance=1e-4)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_run_moves_between_the_device_and_the_host(leaves, device, tmp_path):
    def run(device, **hparams):
        brain = make_brain(mlp(norm=False), SGD, checkpointer=Checkpointer(tmp_path), device=device, **hparams)
        brain.fit(EpochCounter(1), loader(make_batches(6)))
        return brain.modules.cpu()

    first, second = (device, "cpu") if leaves else ("cpu", device)
    run(first, optimizer_step_limit=3)
    assert_same(run(second), train(make_batches(6), mlp(norm=False), SGD).modules, tolerance=1e-4)


def test_tied_and_lazy_weights_come_through_the_move(device):
    model = nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].weight = model[1].weight
    assert train(make_batches(2), model, device=device, callbacks=[EMA()]).optimizer_step == 2
    assert model[2].weight is model[1].weight
    assert (model[0].weight.shape, model[0].weight.device.type) == (torch.Size([4, 4]), device)
