"""The keys of each row of metrics.jsonl, the events with their fields, and what the timers count."""

import signal
from functools import partial

import pytest
import torch

from brain_core import (
    Checkpointer,
    FlopsMonitor,
    Guard,
    NoiseScaleMonitor,
    ParameterMonitor,
    Rollback,
    Stage,
    TimerMonitor,
    Verdict,
)
from tests.released.runs import rows_of
from tests.tasks import ADAM, SGD, Regressor, loader, make_batches, make_brain, mlp, with_fault


class Default(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.log("score", 1.0)


class HandWritten(Default):
    def fit_batch(self, batch):
        with self.training_ctx:
            loss = self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)
        self.backward(loss)
        if self.should_step:
            self.optimizers_step()
        return loss.detach()


class TwoOptimizers:
    def init_optimizers(self):
        first, last = self.modules.model[0], self.modules.model[4]
        groups = [{"params": [last.weight]}, {"params": [last.bias], "lr": 0.01}]
        self.optimizers_dict = {"body": ADAM(first.parameters()), "head": SGD(groups)}


@pytest.fixture(params=[Default, HandWritten])
def cls(request):
    return request.param


def run(folder, cls, faults=None, **hparams):
    """Fit 6 steps of 2 batches, validate on 2 batches and test. ``faults`` is by step."""
    batches = make_batches(1) * 12  # Equal gradients are all signal, so the noise scale always has a value.
    for step, fault in (faults or {3: "nan input"}).items():
        batches[2 * step - 1] = with_fault(batches[0], fault)
    settings = {"output_folder": folder, "log_interval": 2, "grad_accumulation_factor": 2, "salvage": False, **hparams}
    brain = make_brain(mlp(norm=False), cls=cls, **settings)
    brain.fit([1], loader(batches), loader(make_batches(2, seed=2)))
    brain.evaluate(loader(make_batches(2)))
    return rows_of(folder)


def keys_in(rows):
    return {row["step"]: set(row) for row in rows}


def events_in(rows):
    return [(row["step"], event["kind"], set(event)) for row in rows for event in row.get("events", ())]


def under(prefix, names):
    return {f"{prefix}/{name}" for name in names.split()}


EVENT = {"kind", "message"}
ONLY_EVENTS = {"step", "time", "events"}
INTERVAL = {"step", "time", "epoch"} | under(
    "train",
    """loss grad_norm grad_norm_max clip_level clipped_share lr skipped_steps nonfinite_steps step_time
    examples_per_second units_per_second peak_memory_mb""",
)
LAST = {"events", "train/stage_loss", "train/score", "valid/loss", "valid/score", "test/loss", "test/score"}


def test_a_plain_run(cls, tmp_path):
    rows = run(tmp_path, cls)
    assert keys_in(rows) == {2: INTERVAL, 3: ONLY_EVENTS, 4: INTERVAL, 6: INTERVAL | LAST}
    assert events_in(rows) == [(3, "skip", EVENT), (6, "end", EVENT)]


def test_a_row_of_skipped_steps_has_no_loss_and_no_norms(cls, tmp_path):
    rows = run(tmp_path, cls, {3: "nan input", 4: "inf gradient"})
    assert keys_in(rows)[4] == INTERVAL - under("train", "loss grad_norm grad_norm_max clipped_share") | {"events"}


def test_fp16(cls, tmp_path):
    scaler = partial(torch.amp.GradScaler, init_scale=64.0)
    rows = run(tmp_path, cls, {3: "nan input", 5: "huge gradient"}, precision="fp16", scaler_factory=scaler)
    interval = INTERVAL | {"train/loss_scale"}
    assert keys_in(rows) == {2: interval, 3: ONLY_EVENTS, 4: interval, 5: ONLY_EVENTS, 6: interval | LAST}
    assert events_in(rows) == [(3, "skip", EVENT), (5, "overflow", EVENT), (6, "end", EVENT)]


def test_several_optimizers(cls, tmp_path):
    rows = run(tmp_path, type("Task", (TwoOptimizers, cls), {}))
    interval = INTERVAL - {"train/lr"} | under("train/lr", "body/0 head/0 head/1")
    assert keys_in(rows) == {2: interval, 3: ONLY_EVENTS, 4: interval, 6: interval | LAST}
    assert events_in(rows) == [(3, "skip", EVENT), (6, "end", EVENT)]


def monitors():
    return [
        ParameterMonitor(interval=2),
        NoiseScaleMonitor(interval=2),
        FlopsMonitor(interval=2, peak_flops=1e12),
        TimerMonitor(interval=2),
    ]


def of_parameters(kinds, layers):
    names = [f"model.{layer}.{name}" for layer in layers for name in ("weight", "bias")]
    return {f"params/{kind}/{name}" for kind in kinds.split() for name in names}


def calls_in(rows):
    (event,) = [event for event in rows[-1]["events"] if event["kind"] == "timers"]
    assert all(set(entry) == {"calls", "seconds"} for entry in event["table"].values())
    return {name: entry["calls"] for name, entry in event["table"].items()}


TIMES = under("time", "data transfer forward loss backward grad_norm clip optimizer logging other")
NORMS = of_parameters("grad_norm weight_norm zero_grad_share", [0, 4])
FLOPS = under("train", "flops_per_second mfu")
CALLS = {
    **dict.fromkeys(["data", "transfer", "forward", "loss", "backward"], 12),
    **dict.fromkeys(["evaluation/transfer", "evaluation/forward", "evaluation/loss"], 2),
    **dict.fromkeys(["on_stage_end", "evaluation", "evaluation/on_stage_end"], 1),
    "grad_norm": 6,
    "clip": 5,
    "optimizer": 5,
    "logging": 4,
    "other": 0,
}


def monitored_keys(cls, every, noise, last=frozenset()):
    """A hand-written step has its noise scale from two updates in a row, and so at other steps."""
    if cls is Default:
        return {2: every | noise, 3: ONLY_EVENTS, 4: every | FLOPS | noise, 6: every | FLOPS | noise | LAST | last}
    every = every | {"time/fit_batch"}
    between = {"step", "time"} | noise
    return {2: every, 3: ONLY_EVENTS, 4: every | FLOPS | noise, 5: between, 6: every | FLOPS | LAST | last}


def test_all_four_monitors(cls, tmp_path):
    rows = run(tmp_path, cls, monitors=monitors())
    every = INTERVAL | TIMES | NORMS | of_parameters("exp_avg_norm exp_avg_sq_norm", [0, 4])
    assert keys_in(rows) == monitored_keys(cls, every, {"train/noise_scale"})
    assert events_in(rows) == [(3, "skip", EVENT), (6, "timers", EVENT | {"seconds", "table"}), (6, "end", EVENT)]
    assert calls_in(rows) == CALLS | ({"fit_batch": 12} if cls is HandWritten else {})


def test_all_four_monitors_with_several_optimizers_checkpoints_and_recovery(cls, tmp_path):
    parts = {"checkpointer": Checkpointer(tmp_path / "save"), "ckpt_interval_steps": 4, "recovery": Rollback()}
    rows = run(tmp_path, type("Task", (TwoOptimizers, cls), {}), monitors=monitors(), **parts)
    every = INTERVAL - {"train/lr"} | under("train/lr", "body/0 head/0 head/1") | TIMES | {"time/recovery"} | NORMS
    every |= of_parameters("body.exp_avg_norm body.exp_avg_sq_norm", [0])
    every |= of_parameters("head.momentum_buffer_norm", [4])
    assert keys_in(rows) == monitored_keys(cls, every, under("train/noise_scale", "body head"), {"time/checkpoint"})
    more = {"clip": 10, "optimizer": 10, "checkpoint": 2, "recovery": 6}
    assert calls_in(rows) == CALLS | more | ({"fit_batch": 12} if cls is HandWritten else {})


def test_each_overridden_hook_has_a_timer(tmp_path):
    calls = {
        **dict.fromkeys(["batch_weight", "fit_batch", "on_fit_batch_start", "on_fit_batch_end"], 12),
        **dict.fromkeys(["optimizers_step", "freeze_optimizers"], 6),
        **dict.fromkeys(["on_stage_start", "evaluation/on_stage_start"], 1),
        **dict.fromkeys(["zero_grad", "evaluation/batch_weight", "evaluation/evaluate_batch"], 2),
    }

    def passing_on(name):
        return lambda self, *args, **kwargs: getattr(Default, name)(self, *args, **kwargs)

    hooks = {name.removeprefix("evaluation/") for name in calls}
    rows = run(tmp_path, type("Task", (Default,), {name: passing_on(name) for name in hooks}), monitors=monitors())
    assert calls_in(rows) == CALLS | calls


class Script(Guard):
    def check(self, record):
        if record.step == 5:
            signal.raise_signal(signal.SIGTERM)
        if record.step == 6:
            raise KeyError("a mistake")
        verdicts = {1: Verdict.apply("odd"), 2: Verdict.skip("bad"), 4: Verdict.alarm("worse")}
        return verdicts.get(record.step, Verdict.apply())


def test_the_events_of_a_troubled_run(cls, tmp_path):
    for ending in (SystemExit, KeyError):
        with pytest.raises(ending):
            run(tmp_path, cls, guards=[Script()], recovery=Rollback(), checkpointer=Checkpointer(tmp_path / "save"))
    assert events_in(rows_of(tmp_path)) == [
        (1, "warning", EVENT),
        (2, "skip", EVENT),
        (3, "skip", EVENT),
        (4, "alarm", EVENT),
        (4, "rollback", EVENT | {"to_step"}),
        (5, "preempted", EVENT),
        (5, "resume", EVENT),
        (6, "crash", EVENT),
    ]
