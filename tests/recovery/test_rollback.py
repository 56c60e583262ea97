"""Rollback, against a plain loop that never saw the batches that were undone."""

import gc
import json
import math
import re
import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from brain_core import (
    Checkpointer,
    DivergenceGuard,
    EpochCounter,
    Guard,
    Rollback,
    SpikeGuard,
    TrainingDiverged,
    Verdict,
)
from brain_core.checkpoints.writer import wait_for_thread
from tests.inside import private
from tests.tasks import (
    ADAM,
    DECAY,
    NAN,
    SGD,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    warnings_in,
    with_fault,
)

BATCHES = make_batches(60)
SHUFFLED = {"batch_size": 4, "shuffle": True}


class AlarmAt(Guard):
    """Raises the alarm at each of the steps, for trouble since the step that it maps to."""

    def __init__(self, steps):
        self.steps = steps

    def check(self, record):
        return Verdict.alarm("planted", since=self.steps[record.step]) if record.step in self.steps else Verdict.apply()


class Scripted(Regressor):
    """Calls ``hparams.script[step](brain)`` before the step."""

    def on_fit_batch_start(self, batch, should_step):
        if action := self.hparams.script.get(self.global_step):
            action(self)


def spoil(brain, value=NAN):
    list(brain.modules.parameters())[-1].data.fill_(value)


def preempt(brain):
    signal.raise_signal(signal.SIGTERM)


def restored_steps(caplog):
    return [int(step) for step in re.findall(r"Rolled back to step (\d+)", "\n".join(warnings_in(caplog)))]


def rows_in(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def with_nan(steps):
    return [with_fault(batch, "nan input") if step in steps else batch for step, batch in enumerate(BATCHES, 1)]


def test_a_healthy_run_is_the_plain_loop():
    guards = [SpikeGuard(), DivergenceGuard()]
    brain = train(BATCHES, mlp(dropout=0.2), epochs=2, guards=guards, recovery=Rollback(), max_grad_norm=None)
    assert_same(brain.modules.model, plain_loop(loader(BATCHES), mlp(dropout=0.2), epochs=2)[0])


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_nan_weight_leaves_no_trace(on_disk, tmp_path, caplog):
    recovery = Rollback(interval=10, on_disk=on_disk)
    settings = {"scheduler_factory": DECAY, "max_grad_norm": None, "output_folder": tmp_path}
    brain = train(BATCHES, cls=Scripted, script={38: spoil}, recovery=recovery, **settings)

    model, optimizer, *_ = plain_loop(BATCHES[:30] + BATCHES[41:], schedule=DECAY)
    assert_same(brain.modules.model, model)
    assert_same(brain.optimizer, optimizer)
    assert (brain.global_step, brain.optimizer_step, brain.skipped_steps, brain.nonfinite_count) == (60, 49, 4, 0)
    (warning,) = [line for line in warnings_in(caplog) if "diverged at step 41" in line]
    assert "Rolled back to step 30, undoing 7 update(s)" in warning and "left as it is" in warning
    events = [(row["step"], event) for row in rows_in(tmp_path) for event in row.get("events", ())]
    assert [(step, event["to_step"]) for step, event in events if event["kind"] == "rollback"] == [(41, 30)]
    assert not (tmp_path / "snapshots").exists()


@pytest.mark.parametrize(("since", "restored"), [(1, 0), (17, 10), (22, 10), (27, 20), (None, 40)])
def test_it_goes_back_to_before_the_trouble_and_not_to_the_latest_snapshot(since, restored, caplog):
    recovery = Rollback(interval=10, lr_factor=1)
    brain = train(BATCHES, guards=[AlarmAt({48: since})], recovery=recovery, max_grad_norm=None)
    assert restored_steps(caplog) == [restored]
    assert_same(brain.modules.model, plain_loop(BATCHES[:restored] + BATCHES[48:])[0])


@pytest.mark.parametrize("keep", [2, 5])
def test_the_last_sound_snapshot_is_kept_for_as_long_as_a_guard_has_doubts(keep, caplog):
    def sink(brain):  # The loss creeps up, with a gradient that stays large.
        brain.modules.model.bias.data.add_(0.01 * (brain.optimizer_step > 100 and not restored_steps(caplog)))
        set_rate(0.05 * (brain.optimizer_step <= 100), brain)

    batches = [(inputs, inputs.sum(1, keepdim=True)) for inputs, _ in BATCHES] * 8
    settings = {"guards": [DivergenceGuard(window=5)], "recovery": Rollback(interval=5, keep=keep)}
    train(batches, nn.Linear(4, 1), SGD, Scripted, script=dict.fromkeys(range(481), sink), **settings)
    (step,) = restored_steps(caplog)
    alarm = int(re.search(r"diverged by step (\d+)", caplog.text)[1])
    assert 75 <= step <= 140 < alarm - 50


def test_the_data_the_epoch_and_the_random_draws_go_on(tmp_path):
    def seen(guards):
        class Watching(Regressor):
            def on_fit_batch_start(self, batch, should_step):
                log.append((counter.current, self.step, self.global_step, batch[0].sum().item(), torch.rand(1).item()))

        log, counter = [], EpochCounter(3)
        checkpointer = Checkpointer(tmp_path / str(len(guards)), {"counter": counter})
        guards = [*guards, DivergenceGuard(tolerance=math.inf)]  # A trial would call the hook too.
        brain = make_brain(mlp(dropout=0.2), ADAM, Watching, checkpointer, guards=guards, recovery=Rollback())
        brain.fit(counter, torch.utils.data.TensorDataset(*make_batches([80])[0]), None, None, SHUFFLED)
        return log, brain.optimizer_step

    (rolled_back, applied), (whole, _) = seen([AlarmAt({25: 10})]), seen([])
    assert rolled_back == whole and applied == 60 - 25


class Tally(Guard):
    def __init__(self):
        self.steps = []

    def check(self, record):
        self.steps.append(record.step)
        return Verdict.apply()

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_recoverables_guard_statistics_and_the_scaler_are_rewound(tmp_path):
    class Averaging(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.checkpointer.recoverables["average"].update_parameters(self.modules.model)

    def fit(batches, *guards):
        average, tally = torch.optim.swa_utils.AveragedModel(mlp()), Tally()
        brain = train(
            batches,
            cls=Averaging,
            checkpointer=Checkpointer(tmp_path / str(len(guards)), {"average": average}),
            guards=[tally, *guards],
            recovery=Rollback(interval=10, lr_factor=1),
            precision="fp16",
            scaler_factory=partial(torch.amp.GradScaler, init_scale=2, growth_interval=7),
        )
        return tally.steps, [average.state_dict(), brain.scaler.state_dict()]

    steps, state = fit(BATCHES[:40], AlarmAt({35: 18}))
    assert steps == [*range(1, 11), *range(36, 41)]
    assert_same(state, fit(BATCHES[:10] + BATCHES[35:40])[1])


# The learning rate

SCHEDULES = {
    "none": None,
    "chained on the last rate": DECAY,
    "from a formula": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(step + 1, 40 - step) / 20),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=40),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=8),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=41, cycle_momentum=False),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=15), lr_scheduler.StepLR(optimizer, 5, 0.4)], [15]
    ),
}


def two_groups(parameters):
    first, *rest = parameters
    return torch.optim.Adam([{"params": [first], "lr": 0.03}, {"params": rest}], lr=0.01)


def rates_of(schedule, updates):
    optimizer = two_groups(mlp().parameters())
    scheduler, rates = schedule and schedule(optimizer), []
    for _ in range(updates):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        if scheduler:
            scheduler.step()
    return rates


def loop_at(rates, batches):
    model = mlp()
    optimizer = two_groups(model.parameters())
    for own, batch in zip(rates, batches, strict=True):
        for group, rate in zip(optimizer.param_groups, own, strict=True):
            group["lr"] = rate
        faulty_loss(model(batch[0]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_no_scheduler_erases_or_compounds_the_cap(name, on_disk, tmp_path, caplog):
    settings = {"scheduler_factory": SCHEDULES[name], "max_grad_norm": None, "output_folder": tmp_path}
    recovery = Rollback(interval=10, lr_factor=0.5, on_disk=on_disk)
    brain = train(BATCHES, None, two_groups, guards=[AlarmAt({30: 18})], recovery=recovery, **settings)

    planned = rates_of(SCHEDULES[name], 41)
    caps = []
    for rates in zip(*planned[:29], strict=True):
        survived = max(rates[:10])
        caps.append(min(survived, 0.5 * (max(rates) if max(rates) > survived else max(rates[9], rates[-1]))))
    assert f"capped at {caps[0]:.3g}, {caps[1]:.3g}." in caplog.text
    (kept,) = restored_steps(caplog)
    assert kept == (0 if name in ("one cycle", "sequential") else 10)  # These had warmed up past the cap by step 10.
    used = planned[:kept] + [list(map(min, rates, caps)) for rates in planned[kept : kept + 30]]
    assert used != planned[: kept + 30]
    assert_same(brain.modules.model, loop_at(used, BATCHES[:kept] + BATCHES[30:]))
    assert [group["lr"] for group in brain.optimizer.param_groups] == planned[kept + 30]


@pytest.mark.parametrize(("since", "restored"), [(38, 10), (58, 50)])
def test_a_warm_up_is_undone_to_below_the_cap_unless_that_costs_over_three_times_as_much(since, restored, caplog):
    warm_up = partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: (step + 1) / 60)
    recovery = Rollback(interval=10, keep=6, lr_factor=0.25)
    train(BATCHES, guards=[AlarmAt({60: since})], recovery=recovery, scheduler_factory=warm_up)
    assert restored_steps(caplog) == [restored]


class Growing(Scripted):
    """The loss, and so the gradients, triple at each step from 28 on, and are NaN from step 38 to step 41."""

    def compute_objectives(self, predictions, batch, stage):
        age = self.global_step - 27
        return faulty_loss(predictions, batch) * (1 if not 0 < age < 15 else 3.0**age if age < 11 else NAN)


def rates_used(batches=BATCHES, opt_class=ADAM, script=None, cls=Scripted, **settings):
    """The rate that the optimizer itself saw, by step."""
    rates = {}

    def watch(brain):
        def note(optimizer, *_):
            rates[brain.global_step] = float(optimizer.param_groups[0]["lr"])

        brain.optimizer.register_step_pre_hook(note)

    train(batches, None, opt_class, cls, script={1: watch, **(script or {})}, **settings)
    return rates


def set_rate(rate, brain):
    brain.optimizer.param_groups[0]["lr"] = rate


def test_a_burst_is_capped_at_the_rate_before_it_even_if_it_comes_again():
    script = {step: partial(set_rate, rate) for step, rate in {28: 10.0, 30: 0.01, 50: 10.0}.items()}
    rates = rates_used(script=script, guards=[AlarmAt({35: 28})], recovery=Rollback())
    assert {rates[step] for step in range(36, 61)} == {0.01}


def test_a_rate_that_is_a_tensor_is_capped():
    opt_class = partial(torch.optim.Adam, lr=torch.tensor(0.01))
    rates = rates_used(opt_class=opt_class, guards=[AlarmAt({35: 28})], recovery=Rollback())
    assert (rates[34], rates[60]) == pytest.approx((0.01, 0.001))


@pytest.mark.parametrize("patience", [0, 3])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_bad_data_never_caps_the_rate(patience, value, caplog):
    bad = [*range(30, 31 + patience), *range(50, 51 + patience)]
    batches = [(inputs.nan_to_num(value), *rest) for inputs, *rest in with_nan(bad)]
    rates = rates_used(batches, recovery=Rollback(), nonfinite_patience=patience)
    assert caplog.text.count("left as it is: the batches held non-finite") == 2 and set(rates.values()) == {0.01}


def test_trouble_after_bad_data_is_not_taken_for_its_return():
    script = {50: lambda brain: next(brain.modules.parameters()).data.fill_(torch.nan)}
    rates = rates_used(with_nan(range(25, 29)), script=script, recovery=Rollback(interval=5))
    assert set(rates.values()) == {0.01} and 60 in rates


def test_gradients_that_grew_into_nan_put_the_trouble_earlier_and_cap_the_rate(caplog):
    rates = rates_used(cls=Growing, recovery=Rollback(interval=10))
    assert restored_steps(caplog) == [20] and rates[60] == pytest.approx(0.001)


def test_trouble_that_comes_back_sends_it_further_back_and_lowers_the_rate(caplog):
    rates = rates_used(script={28: spoil, 45: spoil}, recovery=Rollback(interval=10))
    assert restored_steps(caplog) == [20, 10]
    assert (rates[44], rates[60]) == pytest.approx((0.01, 0.001))


def test_the_log_shows_the_capped_rate(tmp_path):
    train(BATCHES, guards=[AlarmAt({35: 28})], recovery=Rollback(), output_folder=tmp_path)
    assert [row["train/lr"] for row in rows_in(tmp_path) if "train/lr" in row] == pytest.approx(
        [0.01] * 3 + [0.001] * 3
    )


def test_code_that_moves_the_weights_by_itself_is_told_that_no_cap_can_hold(caplog):
    class ByHand(Scripted):
        def fit_batch(self, batch):
            self.on_fit_batch_start(batch, True)
            loss = faulty_loss(self.modules.model(batch[0]), batch)
            loss.backward()
            with torch.no_grad():
                for weight in self.modules.parameters():
                    weight.add_(weight.grad, alpha=-0.01)
            self.optimizer.zero_grad()
            return loss.detach()

    brain = train(BATCHES, cls=ByHand, script={28: spoil, 45: spoil}, recovery=Rollback(interval=10))
    expected = plain_loop(BATCHES[48:], None, partial(torch.optim.SGD, lr=0.01))[0]
    assert_same(brain.modules.model, expected)
    assert "capped" not in caplog.text and "the updates of fit_batch are unguarded" in caplog.text


# Every kind of alarm, and the end of its tries


def test_it_answers_a_collapsed_loss_scale(caplog):
    batches = BATCHES[:30] + [with_fault(batch, "inf gradient") for batch in BATCHES[30:46]] + BATCHES[46:]
    settings = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=2)}
    brain = train(batches, recovery=Rollback(), **settings)
    assert "loss scale has collapsed" in caplog.text and restored_steps(caplog) == [20]
    assert_same(brain.modules.model, train(BATCHES[:20] + BATCHES[46:], **settings).modules.model)


def test_it_answers_nan_that_only_a_checkpoint_finds_and_takes_no_snapshot_of_it(tmp_path, caplog):
    script = {25: lambda brain: brain.modules.model.unused.fill_(NAN)}
    model = mlp()
    model.register_buffer("unused", torch.zeros(1))
    settings = {"checkpointer": Checkpointer(tmp_path), "ckpt_interval_steps": 50, "max_grad_norm": None}
    train(BATCHES, model, cls=Scripted, script=script, recovery=Rollback(interval=10), **settings)
    assert restored_steps(caplog) == [20]
    del model.unused
    assert_same(model, plain_loop(BATCHES[:20] + BATCHES[50:])[0])


def test_an_infinity_that_a_buffer_always_held_does_not_stop_snapshots(caplog):
    model = mlp()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    train(BATCHES, model, cls=Scripted, script={28: spoil}, recovery=Rollback())
    assert restored_steps(caplog) == [20]


def test_it_drops_the_whole_accumulation_window():
    settings = {"grad_accumulation_factor": 2}
    brain = train(BATCHES, guards=[AlarmAt({20: 17})], recovery=Rollback(interval=10, lr_factor=1), **settings)
    assert_same(brain.modules.model, train(BATCHES[:20] + BATCHES[40:], **settings).modules.model)


def test_optimizers_that_take_turns_are_rewound_together(caplog):
    class InTurns(Scripted):
        def init_optimizers(self):
            self.optimizers_dict = {str(index): ADAM(self.modules.model[index].parameters()) for index in (0, 4)}

        def fit_batch(self, batch):
            self.on_fit_batch_start(batch, True)
            for name in self.optimizers_dict:
                self.zero_grad()
                self.backward(loss := faulty_loss(self.modules.model(batch[0]), batch))
                self.optimizers_step(name)
            return loss.detach()

    brain = train(BATCHES, mlp(norm=False), None, InTurns, script={28: spoil}, recovery=Rollback())
    expected = train(BATCHES[:20] + BATCHES[31:], mlp(norm=False), None, InTurns, script={})
    assert_same(brain.modules.model, expected.modules.model)


def test_a_lazy_module_is_restored_from_after_its_first_update(caplog):
    train(BATCHES, nn.LazyLinear(1), cls=Scripted, script={10: spoil}, recovery=Rollback())
    assert restored_steps(caplog) == [1]


@pytest.mark.parametrize("tries", [0, 2])
def test_it_stops_as_usual_when_its_tries_are_used(tries, caplog):
    with pytest.raises(TrainingDiverged, match=f"(?s)at step {24 + 4 * tries}: the loss is nan.*used all {tries} of"):
        train(with_nan(range(21, 61)), recovery=Rollback(max_tries=tries))
    assert len(restored_steps(caplog)) == tries


def test_one_object_serves_one_run_after_another():
    recovery = Rollback(max_tries=1)
    first, second = (train(BATCHES, guards=[AlarmAt({35: 28})], recovery=recovery) for _ in range(2))
    assert_same(second.modules.model, first.modules.model)


def test_a_second_fit_can_go_back_into_the_first(caplog):
    brain = make_brain(guards=[AlarmAt({32: 29})], recovery=Rollback(lr_factor=1), max_grad_norm=None)
    for batches in (BATCHES[:30], BATCHES[30:]):
        brain.fit(range(1), loader(batches))
    assert_same(brain.modules.model, plain_loop(BATCHES[:20] + BATCHES[32:])[0])


# Memory and disk


@pytest.mark.parametrize(("on_disk", "most"), [(False, 3 + 2), (True, 1 + 2)])
def test_memory_holds_no_more_copies_than_stated(on_disk, most, tmp_path):
    class Census:
        """At each snapshot it counts the weight itself, the guard's reference, and every other copy."""

        def state_dict(self):
            alike = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (17, 31, 37))
            copies.append(len({each.data_ptr() for each in alike}))
            files.append(len(list(tmp_path.glob("snapshots/*"))))
            return {}

        def load_state_dict(self, state):
            pass

    copies, files, model = [], [], mlp()
    model.register_parameter("marked", nn.Parameter(torch.zeros(17, 31, 37)))
    gc.collect()
    gc.freeze()  # The census then walks only the objects that are new.
    try:
        brain = make_brain(model, recovery=Rollback(interval=5, keep=3, on_disk=on_disk), output_folder=tmp_path)
        private(brain, "context").state.extras["census"] = Census()
        brain.fit(range(1), loader(BATCHES))
    finally:
        gc.unfreeze()
    assert len(copies) == 13 and max(copies) == most
    assert max(files) == (3 if on_disk else 0)


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"junk")])
def test_a_snapshot_that_cannot_be_read_is_passed_over(damage, tmp_path, caplog):
    def damage_once_written(brain):
        wait_for_thread()
        damage(next(tmp_path.glob("snapshots/step-20-*")))

    script = {25: damage_once_written, 28: spoil}
    settings = {"recovery": Rollback(interval=10, on_disk=True), "output_folder": tmp_path, "max_grad_norm": None}
    brain = train(BATCHES, cls=Scripted, script=script, **settings)
    assert "snapshot of step 20 cannot be read" in caplog.text
    assert_same(brain.modules.model, plain_loop(BATCHES[:10] + BATCHES[31:])[0])


def test_a_folder_that_cannot_be_written_costs_the_snapshots_and_not_the_run(tmp_path, caplog, monkeypatch):
    # The folder goes bad just after the start's trial of it.
    monkeypatch.setattr("brain_core.telemetry.writer.try_output_folder", lambda folder: (folder / "snapshots").touch())
    with pytest.raises(TrainingDiverged, match=r"(?s)at step 31.*no snapshot from before step 28"):
        train(BATCHES, cls=Scripted, script={28: spoil}, recovery=Rollback(on_disk=True), output_folder=tmp_path)
    assert "could not be written" in caplog.text


# Resuming


def resumable(folder, stop=None, on_disk=False, max_tries=5, **settings):
    """Three epochs of 20 steps, in which the first alarm caps the rate and the second goes further back."""
    torch.manual_seed(0)
    brain = make_brain(
        mlp(dropout=0.2),
        cls=Scripted,
        checkpointer=Checkpointer(folder / "checkpoints"),
        script={stop: preempt, 48: spoil},
        guards=[SpikeGuard(), DivergenceGuard(), AlarmAt({35: 28})],
        recovery=Rollback(interval=5, on_disk=on_disk, max_tries=max_tries),
        scheduler_factory=DECAY,
        **{"output_folder": folder, **settings},
    )
    brain.fit(EpochCounter(3), torch.utils.data.TensorDataset(*make_batches([80])[0]), None, None, SHUFFLED)
    return brain


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_run_that_is_resumed_before_between_and_after_alarms_equals_one_that_is_not(on_disk, tmp_path, caplog):
    whole = resumable(tmp_path / "whole", on_disk=on_disk)
    expected = restored_steps(caplog)
    assert len(expected) == 2
    caplog.clear()
    for stop in (12, 34, 36, 40, 49, 55):
        with pytest.raises(SystemExit):
            resumable(tmp_path / "stopped", stop, on_disk)
    resumed = resumable(tmp_path / "stopped", on_disk=on_disk)
    assert restored_steps(caplog) == expected and resumed.optimizer_step == whole.optimizer_step
    assert_same(resumed.modules, whole.modules)
    assert_same(resumed.optimizer, whole.optimizer)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_crash_leaves_the_snapshots_that_the_last_checkpoint_needs(on_disk, tmp_path):
    class Crash(Guard):
        def check(self, record):
            assert record.step < 39, "crash"
            return Verdict.apply()

    def fit(folder, *guards):
        recovery = Rollback(interval=5, on_disk=on_disk, keep=3)
        settings = {"checkpointer": Checkpointer(folder / "c"), "ckpt_interval_steps": 30, "output_folder": folder}
        return train(BATCHES, guards=[AlarmAt({33: 12}), *guards], recovery=recovery, **settings)

    with pytest.raises(AssertionError, match="crash"):
        fit(tmp_path / "crashed", Crash())
    assert_same(fit(tmp_path / "crashed").modules, fit(tmp_path / "whole").modules)


@pytest.mark.parametrize("stop", [35, 39])
def test_a_resume_inside_the_trouble_gives_the_same_answer(stop, tmp_path):
    def fit(folder, stop=None):
        settings = {"checkpointer": Checkpointer(folder / "c"), "output_folder": folder, "script": {stop: preempt}}
        restarts = partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=11)
        return train(BATCHES, cls=Growing, recovery=Rollback(interval=10), scheduler_factory=restarts, **settings)

    with pytest.raises(SystemExit):
        fit(tmp_path / "stopped", stop)
    assert_same(fit(tmp_path / "stopped").modules, fit(tmp_path / "whole").modules)


def test_a_resume_gives_no_new_tries(tmp_path):
    with pytest.raises(SystemExit):
        resumable(tmp_path, stop=40, max_tries=1)
    with pytest.raises(TrainingDiverged, match="used all 1 of its tries"):
        resumable(tmp_path, max_tries=1)


def test_without_an_output_folder_it_does_not_pass_off_a_resumed_state_as_sound(tmp_path):
    with pytest.raises(SystemExit):
        resumable(tmp_path, stop=30, output_folder=None)
    with pytest.raises(TrainingDiverged, match="no snapshot from before step 28"):
        resumable(tmp_path, output_folder=None)


@pytest.mark.parametrize(
    "setting",
    [{"max_tries": -1}, {"lr_factor": 0}, {"lr_factor": 2}, {"interval": 0.5}, {"keep": 1}, {"on_disk": "a/folder"}],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(ValueError, match=f"Rollback's {next(iter(setting))} must be"):
        Rollback(**setting)


def test_snapshots_on_disk_need_an_output_folder():
    with pytest.raises(ValueError, match="under output_folder"):
        train(BATCHES, recovery=Rollback(on_disk=True))


def test_a_fault_outside_the_weights_and_the_data_stops_the_run_with_its_other_tries_unused():
    class Annealed(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(predictions, batch, stage) * torch.tensor(30.0 - self.step).log()

    brain = make_brain(cls=Annealed, recovery=Rollback())
    with pytest.raises(TrainingDiverged, match=r"(?s)at step 37.*try 2 of 5.*neither the weights nor the data"):
        brain.fit(range(1), loader(BATCHES))


@pytest.mark.parametrize("reuses_memory", [False, True])
def test_a_stretch_of_finite_batches_with_no_finite_loss_may_use_every_try(reuses_memory):
    class Impossible(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(predictions, batch, stage) / (batch[1].min() < 100)

    stretch = [(inputs, targets + 1000) for inputs, targets in BATCHES[:20]]
    brain = make_brain(cls=Impossible, recovery=Rollback())
    batches, memory = BATCHES[:30] + stretch + BATCHES[30:], [each.clone() for each in BATCHES[0]]
    refilled = ([each.copy_(new) for each, new in zip(memory, batch, strict=True)] for batch in batches)
    brain.fit(range(1), refilled if reuses_memory else loader(batches))
    assert (brain.global_step, brain.skipped_steps) == (80, 20)
