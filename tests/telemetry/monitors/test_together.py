"""Watching a run does not change it. The loggers' clients run in a process of their own: this file as a script."""

import json
import logging
import os
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from brain_core import (
    Checkpointer,
    FlopsMonitor,
    MasterWeights,
    NoiseScaleMonitor,
    ParameterMonitor,
    Rollback,
    TimerMonitor,
    seed_everything,
)
from tests.inside import private, shadowed_methods
from tests.ranks import run_ranks
from tests.tasks import ADAM, Regressor, assert_same, loader, make_batches, make_brain, mlp, train, with_fault
from tests.telemetry.monitors.recording import PLANS, share_of
from tests.telemetry.test_loggers import offline_loggers, refuse_the_network

NAMES = {"params/grad_norm/model.0.weight", "train/noise_scale", "train/mfu", "time/forward"}
CASES = {
    "plain": {},
    "accumulation": {"grad_accumulation_factor": 3},
    "fp16": {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=2.0**17)},
    "rollback": {"nonfinite_patience": 0, "grad_accumulation_factor": 2},
    "masters": {
        "precision": "bf16",
        "eval_precision": "bf16",
        "grad_accumulation_factor": 2,
        "opt_class": MasterWeights(ADAM),
    },
}


class Noisy(Regressor):
    """Draws from every generator, and keeps state of its own that a repeated forward pass would move."""

    passes = 0

    def compute_forward(self, batch, stage):
        self.passes += 1
        return self.modules.model(batch[0] + (random.random() + np.random.rand()) / self.passes)


def every_monitor():
    return [
        ParameterMonitor(interval=1),
        NoiseScaleMonitor(interval=1),
        FlopsMonitor(interval=1, peak_flops=1e12),
        TimerMonitor(interval=1, trace_steps=[2, 3]),
    ]


def outcome(folder=None, plan=None, rank=0, **options):
    """All that the run leaves behind. With a folder, every monitor is on."""
    seed_everything(0)
    model = mlp(norm=plan is None, dropout=0.0 if plan == "tensor" else 0.2)
    batches = [(inputs, targets + 2) for inputs, targets in make_batches([6, 4, 8] * 3)]
    if plan:
        batches, options["parallel"] = share_of(batches, rank, plan), PLANS[plan]()
    if "opt_class" in options:
        model[0].bfloat16()
    if "nonfinite_patience" in options:
        options["recovery"] = Rollback()
    batches[7] = with_fault(batches[7], "nan gradient")
    if folder:
        options.update(monitors=every_monitor(), output_folder=folder)
    brain = make_brain(model, cls=Noisy, **options)
    brain.fit(range(2), loader(batches), loader(batches[:2]))
    assert brain.optimizer_step
    if folder and not rank:
        with open(f"{folder}/metrics.jsonl") as rows:
            assert {name for row in rows for name in json.loads(row)} >= NAMES
    state = {name: getattr(value, "to_local", value.clone)() for name, value in brain.modules.state_dict().items()}
    return state, torch.get_rng_state(), random.random(), np.random.rand()


@pytest.mark.parametrize("case", CASES)
def test_monitors_leave_weights_buffers_and_generators_bit_identical(case, tmp_path):
    assert_same(outcome(tmp_path, **CASES[case]), outcome(**CASES[case]))


@pytest.mark.cuda
def test_and_so_on_cuda(tmp_path):
    assert_same(outcome(tmp_path, device="cuda"), outcome(device="cuda"))


def on_ranks(rank, folder):
    for plan in PLANS:
        for factor in (1, 2):
            run = partial(outcome, plan=plan, rank=rank, grad_accumulation_factor=factor)
            assert_same(run(folder / f"{plan}{factor}"), run())


def test_and_so_under_every_plan(tmp_path):
    run_ranks(on_ranks, 2, tmp_path)


def test_and_so_with_every_logger_on_as_well(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "COMET_"))}
    env.update({f"WANDB_{name}_DIR": str(tmp_path / "client") for name in ("CACHE", "CONFIG", "DATA")})
    result = subprocess.run(
        [sys.executable, __file__], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=140
    )
    assert result.returncode == 0, result.stderr
    assert "the run goes on" not in result.stderr + result.stdout
    assert not (tmp_path / "network").exists()
    for pattern in ("*tfevents*", "*.wandb", "*.zip"):
        assert list((tmp_path / "run").rglob(pattern))
    assert_same(torch.load(tmp_path / "outcome.pt"), outcome())


@pytest.mark.parametrize("fails", [False, True])
def test_a_fit_removes_all_that_the_monitors_installed(tmp_path, fails):
    brain = make_brain(checkpointer=Checkpointer(tmp_path / "ckpt"), monitors=every_monitor(), output_folder=tmp_path)
    own = brain.on_fit_batch_end = lambda *_: 1 / (not fails or brain.step < 5)
    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad():
        brain.fit(range(1), loader(make_batches(6)))
    assert shadowed_methods(brain) == ["Regressor.on_fit_batch_end"]
    assert brain.on_fit_batch_end is own
    assert not private(brain, "spans").listeners


class MovesTheWeights(Regressor):
    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch, None), batch, None)
        loss.backward()
        for weight in self.modules.parameters():
            weight.data -= 0.01 * weight.grad
        self.optimizer.zero_grad()
        return loss.detach()


@pytest.mark.parametrize(
    ("monitor", "cls", "reason"),
    [
        (ParameterMonitor(), Regressor, "the fit ended at step 3, short of its interval of 100."),
        (FlopsMonitor(), Regressor, "the fit ended at step 3, short of its interval of 100."),
        (NoiseScaleMonitor(), Regressor, "the fit ended at step 3, short of its interval of 10."),
        (ParameterMonitor(interval=1), MovesTheWeights, "it sees only guarded updates."),
        (NoiseScaleMonitor(interval=1), MovesTheWeights, "it sees only guarded updates."),
        (FlopsMonitor(interval=1), MovesTheWeights, None),
        (ParameterMonitor(interval=2), Regressor, None),
    ],
)
def test_a_monitor_that_measured_nothing_says_why(caplog, monitor, cls, reason):
    with caplog.at_level(logging.INFO, "brain_core"):
        train(make_batches(3), cls=cls, monitors=[monitor])
    found = [message for message in caplog.messages if "measured nothing" in message]
    assert found == ([f"{type(monitor).__name__} measured nothing: {reason}"] if reason else [])


@pytest.mark.parametrize(
    ("monitor", "name", "value"),
    [
        *((ParameterMonitor, "interval", value) for value in (0, 1.5, "10", True, float("inf"))),
        (NoiseScaleMonitor, "decay", 1.5),
        (FlopsMonitor, "peak_flops", 312),
        (FlopsMonitor, "formula", 6e9),
        *((TimerMonitor, "trace_steps", value) for value in (5, [4, 3], [0, 1], [1, 2, 3])),
    ],
)
def test_a_bad_setting_is_named(monitor, name, value):
    with pytest.raises((TypeError, ValueError), match=f"{monitor.__name__}'s {name} must be"):
        monitor(**{name: value})


if __name__ == "__main__":
    sys.addaudithook(refuse_the_network)
    torch.save(outcome("run", loggers=offline_loggers()), "outcome.pt")
