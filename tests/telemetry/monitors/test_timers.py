import json
import logging
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import IterableDataset

from brain_core import Checkpointer, FlopsMonitor, Rollback, TimerMonitor, TrainingDiverged
from brain_core.telemetry.monitors import timeline
from tests.ranks import run_ranks
from tests.tasks import Regressor, loader, make_batches, make_brain, mlp, train, warnings_in, with_fault
from tests.telemetry.monitors.recording import PLANS, Clock, Rows, share_of

RENAMED = ["transfer_batch_to_device", "compute_forward", "compute_objectives", "clip_gradients"]
OWN_NAMES = ["on_stage_start", "on_stage_end", "on_fit_batch_start", "on_fit_batch_end", "batch_weight", "fit_batch"]
OWN_NAMES += ["evaluate_batch", "optimizers_step", "freeze_optimizers", "zero_grad"]
HOOKS = RENAMED + OWN_NAMES
PHASES = ["data", "transfer", "forward", "loss", "backward", "grad_norm", "clip", "optimizer"]


def passing_on(name):
    return lambda self, *args, **kwargs: getattr(Regressor, name)(self, *args, **kwargs)


EveryHook = type("EveryHook", (Regressor,), {name: passing_on(name) for name in HOOKS})


def summary_in(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    (event,) = [event for row in rows for event in row.get("events", ()) if event["kind"] == "timers"]
    return event


def calls_in(folder):
    return {name: timer["calls"] for name, timer in summary_in(folder)["table"].items()}


def test_every_timer_in_the_table_is_hit(tmp_path):
    options = {"monitors": [TimerMonitor()], "recovery": Rollback(), "grad_accumulation_factor": 2}
    brain = make_brain(cls=EveryHook, checkpointer=Checkpointer(tmp_path / "ckpt"), output_folder=tmp_path, **options)
    brain.fit(range(1), loader(make_batches(6)), loader(make_batches(2)))
    calls = calls_in(tmp_path)
    others = ["logging", "recovery", "checkpoint", "evaluation", "other"]
    assert {name.rpartition("/")[2] for name in calls} == {*PHASES, *OWN_NAMES, *others}
    expected = dict.fromkeys(["data", "transfer", "forward", "loss", "backward", "fit_batch"], 6)
    expected |= dict.fromkeys(["grad_norm", "clip", "optimizer"], 3) | {"checkpoint": 1, "evaluation/forward": 2}
    assert {name: calls[name] for name in expected} == expected


def test_every_hook_of_the_loop_has_a_timer():
    hooks = {name for name in vars(Regressor.__base__) if name.startswith(("on_", "compute_"))}
    assert hooks - set(HOOKS) == {"on_fit_start", "on_evaluate_start"}


def test_only_the_users_hooks_are_listed(tmp_path):
    brain = make_brain(monitors=[FlopsMonitor(), TimerMonitor()], output_folder=tmp_path)
    brain.on_fit_batch_end = lambda *_: None
    brain.fit(range(1), loader(make_batches(1)))
    assert calls_in(tmp_path).keys() & HOOKS == {"on_fit_batch_end"}


class Slow(Regressor):
    def fit_batch(self, batch):
        self.hparams.clock.spend(1)
        return super().fit_batch(batch)

    def compute_forward(self, batch, stage):
        self.hparams.clock.spend(2)
        return super().compute_forward(batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch):
        self.hparams.clock.spend(4)
        self.checkpointer.save_checkpoint()


class SlowData(IterableDataset):
    def __init__(self, clock):
        self.clock = clock

    def __iter__(self):
        for batch in make_batches(4):
            self.clock.spend(8)
            yield batch


def test_a_timer_leaves_out_those_inside_it(tmp_path, monkeypatch, caplog):
    clock, rows = Clock(), Rows()
    monkeypatch.setattr(timeline, "perf_counter", clock)
    options = {"monitors": [TimerMonitor(interval=2)], "loggers": [rows], "clock": clock, "output_folder": tmp_path}
    brain = make_brain(cls=Slow, checkpointer=Checkpointer(tmp_path / "ckpt"), **options)
    with caplog.at_level(logging.INFO, "brain_core"):
        brain.fit(range(1), loader(SlowData(clock)), loader(make_batches(3)))

    summary = summary_in(tmp_path)
    expected = {"data": 32, "forward": 8, "fit_batch": 4, "on_stage_end": 4}
    expected |= {"evaluation/forward": 6, "evaluation/on_stage_end": 4}
    assert {name: timer["seconds"] for name, timer in summary["table"].items() if timer["seconds"]} == expected
    assert summary["seconds"] == clock.now == 58
    assert summary["table"]["checkpoint"]["calls"] == 2
    assert "on_fit_batch_end" not in summary["table"]
    assert rows.curve("time/data") == {2: 8, 4: 8}
    assert rows.curve("time/fit_batch") == {2: 1, 4: 1}
    assert ["data", "4", "32.000", "8000.000", "55.2%"] in [line.split() for line in caplog.text.splitlines()]


def test_a_run_that_diverges_still_gets_its_table_and_trace(tmp_path):
    batches = [with_fault(batch, "nan input") for batch in make_batches(9)]
    with pytest.raises(TrainingDiverged):
        train(batches, monitors=[TimerMonitor(trace_steps=(1, 9))], output_folder=tmp_path)
    # Each of four windows is searched, and run once more. Then comes the diagnosis.
    assert [calls_in(tmp_path)[name] for name in ("forward", "grad_norm", "recovery")] == [8, 8, 5]
    assert "optimizer" not in calls_in(tmp_path)
    assert (tmp_path / "traces/steps_1-9_rank_0.json").exists()
    assert not torch.autograd._profiler_enabled()


def test_the_trace_has_the_timers_names_for_its_steps_alone(tmp_path):
    train(make_batches(6), monitors=[TimerMonitor(trace_steps=[3, 4])], output_folder=tmp_path)
    events = json.loads((tmp_path / "traces/steps_3-4_rank_0.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event.get("name", "").startswith("time/")]
    assert sorted(names) == sorted(f"time/{name}" for name in PHASES * 2)


def test_a_trace_whose_steps_never_come_is_not_missed_in_silence(tmp_path, caplog):
    train(make_batches(3), monitors=[TimerMonitor(trace_steps=[10, 12])], output_folder=tmp_path)
    assert warnings_in(caplog) == ["The fit ended at step 3, short of the trace's first step, 10."]


def test_a_trace_needs_an_output_folder():
    with pytest.raises(ValueError, match="Set output_folder"):
        train(make_batches(1), monitors=[TimerMonitor(trace_steps=[1, 1])])


def test_a_fit_that_a_replay_passes_through_writes_no_trace(tmp_path, monkeypatch):
    monkeypatch.setattr("brain_core.runtime.replaying", lambda: True)
    train(make_batches(1), monitors=[TimerMonitor(trace_steps=[1, 1])], output_folder=tmp_path)
    assert not list(tmp_path.iterdir())


def on_ranks(rank, folder):
    for name, plan in PLANS.items():
        options = {"monitors": [TimerMonitor(trace_steps=[2, 2])], "parallel": plan(), "output_folder": folder / name}
        train(share_of(make_batches(3), rank, name), mlp(norm=False), **options)


def test_ranks_time_the_all_reduce_and_write_a_trace_each(tmp_path):
    run_ranks(on_ranks, 2, tmp_path)
    for name in PLANS:
        assert calls_in(tmp_path / name)["all_reduce"] == 3
        assert len(list((tmp_path / name / "traces").iterdir())) == 2


def test_an_accelerator_is_timed_by_its_own_clock_and_awaited_only_for_a_reading(monkeypatch):
    stream, waits = Clock(), []

    def event(device, enable_timing):
        made = SimpleNamespace(elapsed_time=lambda end: 1000 * (end.at - made.at), synchronize=lambda: waits.append(1))
        made.record = lambda on: setattr(made, "at", on.now)
        return made

    monkeypatch.setattr(torch, "Event", event)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    line = timeline.Timeline(torch.device("cuda", 0))
    with line.section("outer"):
        stream.spend(1)
        with line.section("inner"):
            stream.spend(2)
    assert not waits
    assert line.seconds() == {"other": 0, "outer": 1, "inner": 2}
    assert len(waits) == 1


@pytest.mark.cuda
def test_queued_work_is_charged_to_the_section_that_queued_it():
    line, matrix = timeline.Timeline(torch.device("cuda", 0)), torch.randn(4096, 4096, device="cuda")
    with line.section("work"):
        for _ in range(50):
            product = matrix @ matrix
    with line.section("wait"):
        product[0, 0].item()
    seconds = line.seconds()
    assert seconds["work"] > seconds["wait"]
