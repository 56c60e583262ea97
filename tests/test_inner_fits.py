"""A fit that a hook of another calls."""

import contextlib
import json
import os
import signal
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import (
    EMA,
    Brain,
    Callback,
    Checkpointer,
    EarlyStopping,
    EpochCounter,
    Freeze,
    NoiseScaleMonitor,
    Rollback,
    Salvage,
    Stage,
    TimerMonitor,
    TotalSteps,
    TrainingDiverged,
)
from tests.ranks import run_ranks
from tests.tasks import ADAM, AlarmAt, assert_same, faulty_loss, loader, make_batches, mlp, warnings_in, with_fault

OUTER, INNER, VALID = make_batches(4), make_batches(3, seed=2), make_batches(2, seed=3)
HOOKS = ["fit start", "train start", "batch start", "batch end", "train end", "valid start", "valid end"]


class Killed(Exception):
    pass


class Rivals(Brain):
    """Trains the model in the outer fit, and in one hook the critic that weighs the model's loss."""

    side = "model"

    def init_optimizers(self):
        if self.side == "model":
            self.optimizers_dict = {name: ADAM(module.parameters()) for name, module in self.modules.items()}

    def freeze_optimizers(self, optimizers):
        return {self.side: optimizers[self.side]}

    def compute_forward(self, batch, stage):
        if stage == Stage.TRAIN:
            self.hparams.before_step(self)
        return self.modules[self.side](batch[0])

    def compute_objectives(self, predictions, batch, stage):
        self.log("size", predictions.abs().mean())
        return faulty_loss(predictions, batch) * (1 if self.side == "critic" else strength(self.modules.critic))

    def reach(self, hook, *seen):
        if self.side != "model":
            return
        self.hparams.seen.append((hook, *seen))
        if hook == self.hparams.hook:
            self.side = "critic"
            for _ in range(self.hparams.fits):
                self.fit(range(1), loader(self.hparams.inner), self.hparams.inner_valid)
            self.side = "model"

    def on_fit_start(self):
        super().on_fit_start()
        self.reach("fit start")

    def on_stage_start(self, stage, epoch):
        self.reach(f"{stage.name.lower()} start", epoch)

    def on_fit_batch_start(self, batch, should_step):
        self.reach("batch start", self.step)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.reach("batch end", self.step, should_step)

    def on_stage_end(self, stage, stage_loss, epoch):
        self.reach(f"{stage.name.lower()} end", epoch, self.step)
        self.hparams.losses.append((self.side, stage, stage_loss))


def strength(critic):
    return 1 + critic[0].weight.detach().abs().mean()


def models():
    return {"model": mlp(dropout=0.2), "critic": mlp(1, dropout=0.2)}


def build(hook="train start", folder=None, cls=Rivals, **settings):
    hparams = {"hook": hook, "inner": INNER, "inner_valid": None, "fits": 1, "before_step": lambda brain: None}
    hparams |= {"seen": [], "losses": [], "noprogressbar": True, "device": "cpu", "max_grad_norm": None, **settings}
    return cls(models(), hparams=hparams, checkpointer=folder and Checkpointer(folder))


def fit(brain, epochs=2):
    with contextlib.suppress(Killed):
        brain.fit(EpochCounter(epochs), OUTER, VALID, None, {"batch_size": None}, {"batch_size": None})
    return brain


def stages(brain):
    return [seen for seen in brain.hparams.seen if not seen[0].startswith("batch")]


def at_step(step, act):
    return lambda brain: brain.global_step == step and act()


def stop_at_11(brain):
    if brain.global_step == 11:
        brain.stop_training("enough")


def kill():
    raise Killed


def plain_loop(hook):
    """Returns the modules, and the mean loss of each outer epoch."""
    modules, means = nn.ModuleDict(models()), []
    optimizers = {name: ADAM(module.parameters()) for name, module in modules.items()}

    def step(side, batch):
        loss = faulty_loss(modules[side](batch[0]), batch) * (1 if side == "critic" else strength(modules.critic))
        loss.backward()
        optimizers[side].step()
        optimizers[side].zero_grad()
        return loss.item()

    def reach(place):
        for batch in loader(INNER) if place == hook else ():
            step("critic", batch)

    reach("fit start")
    for _ in range(2):
        reach("train start")
        losses = []
        for batch in loader(OUTER):
            reach("batch start")
            losses.append(step("model", batch))
            reach("batch end")
        means.append(sum(losses) / len(losses))
        reach("train end")
        reach("valid start")
        iter(loader(VALID))  # A loader draws a seed.
        reach("valid end")
    return modules, means


def assert_same_run(actual, expected):
    assert_same(actual.modules, expected.modules)
    for name, optimizer in expected.optimizers_dict.items():
        assert_same(actual.optimizers_dict[name], optimizer)
    assert (actual.global_step, actual.optimizer_step) == (expected.global_step, expected.optimizer_step)


@pytest.mark.parametrize("hook", HOOKS)
def test_both_fits_train_as_plain_loops_and_the_outer_keeps_its_place_and_means(hook, tmp_path, caplog):
    brain = fit(build(hook, tmp_path))
    modules, means = plain_loop(hook)
    assert_same(brain.modules, modules)
    outer = [loss for side, stage, loss in brain.hparams.losses if (side, stage) == ("model", Stage.TRAIN)]
    assert outer == pytest.approx(means)
    assert brain.hparams.seen == fit(build(None)).hparams.seen
    calls = sum(seen[0] == hook for seen in brain.hparams.seen)
    assert brain.global_step == brain.optimizer_step == 8 + 3 * calls
    assert [each.meta["epoch"] for each in brain.checkpointer.list_checkpoints()] == [1, 2]
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("hook", "steps"),
    [
        ("train start", [2, 5, 8, 12, 15, 19]),
        ("train end", [3, 6, 9, 12, 19]),
        ("batch start", [9, 14, 30]),
        ("batch end", [9, 14, 30]),
        ("valid start", [6, 13, 16]),
        ("valid end", [6, 13, 16]),
        ("fit start", [2, 9]),
    ],
)
@pytest.mark.sampled
def test_a_run_that_is_killed_in_either_fit_resumes_exactly(hook, steps, tmp_path):
    whole = fit(build(hook, fits=2))
    for step in steps:
        folder, settings = tmp_path / str(step), {"fits": 2, "ckpt_interval_steps": 3}
        assert fit(build(hook, folder, before_step=at_step(step, kill), **settings)).global_step == step
        resumed = fit(build(hook, folder, **settings))
        assert_same_run(resumed, whole)
        assert resumed.hparams.losses[-1] == whole.hparams.losses[-1]


def test_a_resume_does_not_train_again_in_the_first_hook_which_still_sees_what_the_fit_had_left(tmp_path):
    class Remembers(Rivals):
        def on_stage_start(self, stage, epoch):
            super().on_stage_start(stage, epoch)
            if (self.side, stage) == ("model", Stage.TRAIN):
                self.hparams.noted = self.last_loss, torch.rand(1).item()

        def on_stage_end(self, stage, stage_loss, epoch):
            self.last_loss = stage_loss

    first = fit(build(folder=tmp_path, cls=Remembers, before_step=at_step(6, kill)), epochs=1)
    sides = []
    second = fit(build(folder=tmp_path, cls=Remembers, before_step=lambda brain: sides.append(brain.side)), epochs=1)
    assert sides == ["model"] * 2 and second.hparams.noted == first.hparams.noted


@pytest.mark.parametrize(("hook", "step", "stops_at"), [("train start", 9, 9), ("train end", 5, 7)])
def test_a_signal_waits_for_the_inner_fit_only_if_the_outer_has_steps_to_save(hook, step, stops_at, tmp_path):
    brain = build(hook, tmp_path, before_step=at_step(step, partial(os.kill, os.getpid(), signal.SIGTERM)))
    with pytest.raises(SystemExit):
        fit(brain)
    assert brain.global_step == stops_at
    assert_same_run(fit(build(hook, tmp_path)), fit(build(hook)))


def test_a_checkpoint_that_a_hook_saves_in_the_inner_fit_holds_the_outer_place(tmp_path, caplog):
    class Saves(Rivals):
        def on_stage_end(self, stage, stage_loss, epoch):
            self.checkpointer.save_checkpoint()

    fit(build(folder=tmp_path, cls=Saves, before_step=at_step(11, kill), valid_interval_steps=3))
    assert "inside an inner fit" in caplog.text
    resumed = fit(build(folder=tmp_path, cls=Saves, valid_interval_steps=3))
    assert_same_run(resumed, fit(build()))
    assert resumed.hparams.seen.count(("valid start", 2)) == 2


def test_the_inner_fits_metrics_have_names_of_their_own(tmp_path):
    monitors = [TimerMonitor(interval=1), NoiseScaleMonitor(interval=1)]
    brain = fit(build(output_folder=str(tmp_path), log_interval=1, inner_valid=loader(VALID), monitors=monitors))
    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]

    def column(name, key=None):
        return [row[key or name] for row in rows if name in row]

    assert column("train/loss", "step") == column("train/size", "step") == [4, 5, 6, 7, 11, 12, 13, 14]
    assert column("train/in_fit/loss", "step") == column("train/in_fit/size", "step") == [1, 2, 3, 8, 9, 10]
    assert column("train/loss", "epoch") == [1] * 4 + [2] * 4
    for name, source in (("valid/loss", "model"), ("valid/in_fit/loss", "critic")):
        expected = [loss for side, stage, loss in brain.hparams.losses if (side, stage) == (source, Stage.VALID)]
        assert len(expected) == 2 and column(name) == pytest.approx(expected)
    assert [event["kind"] for events in column("events") for event in events] == ["timers", "end"]


def test_validations_by_steps_follow_the_outer_fits_own_steps():
    with_inner, alone = (fit(build(hook, valid_interval_steps=3)).hparams.seen for hook in ("batch end", None))
    assert with_inner == alone and alone.count(("valid start", 1)) == 2


def test_callbacks_and_schedules_see_every_step_but_only_the_outer_stages():
    class Noting(Callback):
        def on_fit_start(self, brain):
            events.append("fit")

        def on_stage_start(self, brain, stage, epoch):
            events.append(epoch)

        def on_step_end(self, brain, step):
            events.append(brain.side)

    events, callbacks = [], [Noting(), EarlyStopping(patience=2), Freeze("critic.4", until_epoch=2)]
    plateau = partial(torch.optim.lr_scheduler.ReduceLROnPlateau, patience=1, threshold=0.99)
    brain = fit(build(callbacks=callbacks, inner_valid=loader(VALID), scheduler_factory=plateau))
    assert events == ["fit", *(each for epoch in (1, 2) for each in (epoch, *["critic"] * 3, *["model"] * 4, epoch))]
    assert brain.optimizers_dict["model"].param_groups[0]["lr"] == 0.01
    assert brain.optimizers_dict["critic"].state[brain.modules.critic[4].weight]["step"] == 3


def test_a_fit_inside_a_validation_trains_the_weights_and_not_their_averages():
    assert_same(fit(build("valid end", callbacks=[EMA(decay=0.5)])).modules, plain_loop("valid end")[0])


@pytest.mark.parametrize("salvage", [False, Salvage()])
def test_a_nan_batch_of_the_inner_fit_leaves_no_trace(salvage):
    class Steady(Rivals):
        def compute_forward(self, batch, stage):
            torch.manual_seed(0)
            return super().compute_forward(batch, stage)

    damaged = fit(build(cls=Steady, inner=[INNER[0], with_fault(INNER[0], "nan input"), *INNER[1:]], salvage=salvage))
    assert damaged.skipped_steps == 2
    assert_same(damaged.modules, fit(build(cls=Steady)).modules)


def test_lasting_nan_in_the_inner_fit_stops_the_run_with_a_diagnosis_and_healthy_weights(tmp_path):
    brain = build("train end", tmp_path, inner=[with_fault(INNER[0], "nan input")] * 5)
    with pytest.raises(TrainingDiverged, match=r"(?s)step 8 for critic.*first appear in the input"):
        fit(brain)
    assert_same(brain.modules.critic, models()["critic"])


@pytest.mark.parametrize(("hook", "step"), [("train start", 2), ("train start", 5), ("batch end", 3)])
def test_a_rollback_from_either_fit_undoes_both_and_each_goes_on_with_its_next_batch(hook, step):
    def note(brain):
        sides.append(brain.side)
        if brain.global_step == step + 1:
            assert_same(brain.modules, initial)

    sides, initial = [], nn.ModuleDict(models())
    brain = fit(build(hook, guards=[AlarmAt(step, 1)], recovery=Rollback(), before_step=note))
    healthy = fit(build(hook))
    assert len(sides) >= brain.global_step == healthy.global_step
    assert brain.optimizer_step == healthy.optimizer_step - step
    assert stages(brain) == stages(healthy)


def test_the_diagnosis_of_an_outer_step_runs_no_inner_fit():
    brain = build("batch start", nonfinite_patience=0)
    with pytest.raises(TrainingDiverged, match="first appear in the input"):
        brain.fit(range(1), loader([with_fault(OUTER[0], "nan input")]))
    assert (brain.global_step, brain.optimizer_step) == (4, 3)


@pytest.mark.parametrize(
    "settings",
    [{"optimizer_step_limit": 11}, {"before_step": stop_at_11}],
)
def test_an_end_of_the_run_inside_the_inner_fit_ends_the_outer(settings):
    brain = fit(build(fits=2, **settings), epochs=3)
    assert brain.global_step == 11 and brain.hparams.seen[-1][:2] == ("valid end", 2)


def test_a_schedule_whose_total_lacks_the_inner_steps_gets_one_warning(caplog):
    fit(build(scheduler_factory=partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=TotalSteps())))
    assert ["TotalSteps counts the 8 updates of the outer fit" in line for line in warnings_in(caplog)] == [True]


def test_a_fit_amid_accumulation_is_refused():
    with pytest.raises(RuntimeError, match="when should_step is true"):
        fit(build("batch end", grad_accumulation_factor=2))


def test_an_inner_fit_keeps_the_optimizer_that_opt_class_has_built():
    class Twice(Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0])

        def compute_objectives(self, predictions, batch, stage):
            return faulty_loss(predictions, batch)

        def on_stage_start(self, stage, epoch):
            if epoch:
                self.fit(range(1), loader(INNER))

    nested, flat = (Twice({"model": mlp()}, ADAM, {"noprogressbar": True, "device": "cpu"}) for _ in range(2))
    nested.fit(range(1, 3), loader(OUTER))
    flat.fit(range(1), loader((INNER + OUTER) * 2))
    assert_same_run(nested, flat)


def on_a_rank(rank, folder):
    """The weights of a whole run, and of one that a signal to one rank has stopped inside an inner fit."""

    def run(folder=None, before_step=lambda brain: None):
        inner = [(inputs + rank, targets) for inputs, targets in INNER]
        return fit(build(folder=folder, inner=inner, before_step=before_step)).modules.state_dict()

    with pytest.raises(SystemExit):
        run(folder, at_step(9 if rank else -1, partial(os.kill, os.getpid(), signal.SIGTERM)))
    return [{key: value for key, value in each.items() if "weight" in key} for each in (run(), run(folder))]


def test_ranks_keep_in_step_through_an_inner_fit_and_a_resume(tmp_path):
    (whole, resumed), (other, _) = run_ranks(on_a_rank, 2, tmp_path)
    assert_same(other, whole)
    assert_same(resumed, whole)
