"""Runs that are measured in steps: validating, stopping and scheduling."""

import itertools
import types
from functools import partial

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR, OneCycleLR, ReduceLROnPlateau
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from brain_core import Checkpointer, EpochCounter, Rollback, Stage, TotalSteps
from brain_core.telemetry import bars
from tests.ranks import run_ranks
from tests.tasks import (
    ADAM,
    AlarmAt,
    Regressor,
    assert_same,
    faulty_loss,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    warnings_in,
)

BATCHES = make_batches(6)
DATA = TensorDataset(*joined(BATCHES))


class Noting(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.notes.append((stage.name, self.global_step, self.step, stage_loss))


class TestValidatingBySteps:
    def test_the_training_does_not_feel_it(self):
        class Mixed(Noting):
            def on_fit_batch_start(self, batch, should_step):
                if self.step == 1:
                    self.modules.model[1].eval()

            def evaluate_batch(self, batch, stage):
                torch.rand(3)
                return super().evaluate_batch(batch, stage)

        def run(interval):
            brain = make_brain(mlp(dropout=0.5), cls=Mixed, valid_interval_steps=interval, notes=[])
            brain.fit(range(2), DATA, DATA, None, {"batch_size": 4, "shuffle": True}, {"batch_size": 36})
            return brain.modules, [note for note in brain.hparams.notes if note[1] % 9 == 0]

        (with_it, notes), (without, expected) = run(2), run(None)
        assert_same(with_it, without)
        assert notes == expected

    @pytest.mark.parametrize("sized", [True, False])
    def test_a_step_that_also_ends_the_epoch_is_validated_once(self, tmp_path, sized):
        class Stream:
            def __iter__(self):
                return iter(BATCHES)

        brain = make_brain(cls=Noting, checkpointer=Checkpointer(tmp_path), notes=[], valid_interval_steps=4)
        brain.fit(range(2), loader(BATCHES) if sized else Stream(), loader(BATCHES))
        assert [step for stage, step, *_ in brain.hparams.notes if stage == "VALID"] == [4, 6, 8, 12]
        assert [each.meta["step"] for each in brain.checkpointer.list_checkpoints()] == [6, 12]

    def test_an_error_in_it_resumes_with_it(self, tmp_path):
        class Failing(Noting):
            def on_stage_end(self, stage, stage_loss, epoch=None):
                if self.hparams.fails:
                    raise KeyError
                super().on_stage_end(stage, stage_loss, epoch)

        def command(folder, fails=False):
            brain = make_brain(
                mlp(), ADAM, Failing, Checkpointer(folder), notes=[], valid_interval_steps=4, fails=fails
            )
            brain.fit(range(1), BATCHES, loader(BATCHES), train_loader_kwargs={"batch_size": None})
            return brain.hparams.notes

        with pytest.raises(KeyError):
            command(tmp_path / "a", fails=True)
        assert Checkpointer(tmp_path / "a").find_checkpoint().meta["step"] == 4
        assert command(tmp_path / "a") == command(tmp_path / "b")

    def test_without_a_validation_set_there_is_a_warning(self, caplog):
        make_brain(valid_interval_steps=2).fit(range(1), loader(BATCHES))
        assert warnings_in(caplog) == [
            "valid_interval_steps is set, but fit has no valid_set, so nothing is validated."
        ]


class Stopping(Noting):
    def compute_forward(self, batch, stage):
        self.maybe_stop("forward")
        return super().compute_forward(batch, stage)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.maybe_stop("after" if should_step else "inside")

    def maybe_stop(self, place):
        if (place, self.global_step, self.rank) == self.hparams.stop:
            self.stop_training("Enough.")


def stopped(rank, folder, ranks, stop):
    results = []
    for _ in range(2):
        settings = {"notes": [], "stop": stop, "grad_accumulation_factor": 2, "max_grad_norm": None}
        brain = make_brain(mlp(norm=False), ADAM, Stopping, Checkpointer(folder), **settings)
        brain.fit(range(5), DATA, loader(BATCHES), train_loader_kwargs={"batch_size": 6 // ranks})
        notes = [note[:2] for note in brain.hparams.notes]
        results.append(([each.detach() for each in brain.modules.parameters()], brain.global_step, notes))
    return results


def stopped_everywhere(rank, folder, stops):
    return [stopped(rank, folder / str(number), 2, (*stop, 1)) for number, stop in enumerate(stops)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_stop_training_ends_the_run_after_the_window_on_all_ranks_for_good(tmp_path, ranks):
    stops = [("forward", 4), ("inside", 4), ("after", 4), ("after", 6)]
    if ranks == 1:
        by_rank = [[stopped(0, tmp_path / str(number), 1, (*stop, 0)) for number, stop in enumerate(stops)]]
    else:
        by_rank = run_ranks(stopped_everywhere, 2, tmp_path, stops)
    windows = 2 * [joined(BATCHES[start : start + 2]) for start in (0, 2, 4)]
    for (_, last), (first, again) in (each for results in by_rank for each in zip(stops, results, strict=True)):
        expected = [each.detach() for each in plain_loop(windows[:last], mlp(norm=False))[0].parameters()]
        assert_same(first[:2], (expected, last), tolerance=1e-5)
        assert first[2] == [("TRAIN", 3), ("VALID", 3), ("TRAIN", last), ("VALID", last)]
        assert_same(again[:2], first[:2])
        assert again[2] == first[2]  # The notes have been restored, and no stage has added to them.


class ForeignCounter:
    def __init__(self, limit):
        self.limit, self.current = limit, 0

    def __iter__(self):
        while self.current < self.limit:
            self.current += 1
            yield self.current


@pytest.mark.parametrize("kind", [EpochCounter, ForeignCounter])
def test_an_epoch_limit_that_a_hook_lowers_after_its_own_save_lasts(tmp_path, kind):
    class Lowering(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.checkpointer.save_checkpoint()
            if epoch == 2:
                counter.limit = 2

    for _ in range(2):
        (brain := make_brain(cls=Lowering, checkpointer=Checkpointer(tmp_path))).fit(
            counter := kind(5), loader(BATCHES)
        )
        assert brain.global_step == 12


def total_of(epochs, data, arguments=None, share=1.0, **settings):
    totals = []

    def factory(optimizer, total):
        totals.append(total)
        return LambdaLR(optimizer, lambda _: 1.0)

    brain = make_brain(mlp(norm=False), scheduler_factory=partial(factory, total=TotalSteps(share)), **settings)
    brain.fit(epochs, data, train_loader_kwargs=arguments)
    return totals[0], brain.optimizer_step


def totals_on_ranks(rank):
    return total_of(range(3), DATA, {"batch_size": 4}, grad_accumulation_factor=2)


class TestTotalSteps:
    @pytest.mark.parametrize(
        ("epochs", "settings", "total"),
        [
            (lambda: range(3), {}, 24),
            (lambda: EpochCounter(3), {"grad_accumulation_factor": 3}, 9),
            (lambda: [1, 2], {"optimizer_step_limit": 100}, 16),
            (itertools.count, {"optimizer_step_limit": 11}, 11),
            (lambda: range(9), {"debug": True}, 4),
        ],
    )
    def test_it_is_the_number_of_updates_that_the_run_makes(self, epochs, settings, total):
        assert total_of(epochs(), DATA, {"batch_size": 5}, **settings) == (total, total)

    def test_and_so_on_two_ranks(self):
        assert run_ranks(totals_on_ranks, 2) == [(9, 9)] * 2

    @pytest.mark.parametrize(("share", "steps"), [(0.1, 2), (0.001, 1), (0, 0)])
    def test_a_share(self, share, steps):
        assert total_of(range(3), loader(BATCHES), share=share)[0] == steps

    def test_what_is_missing_is_named(self):
        with pytest.raises(ValueError, match=r"the epoch counter has no length.*optimizer_step_limit"):
            total_of(itertools.count(), loader(BATCHES))
        with pytest.raises(ValueError, match="the training loader has no length"):
            total_of(range(1), iter(BATCHES))
        with pytest.raises(TypeError, match="only as an argument that scheduler_factory binds"):
            make_brain(scheduler_factory=lambda each: OneCycleLR(each, 1, TotalSteps() * 1)).fit([0], loader(BATCHES))

    @pytest.mark.parametrize("kind", ["one cycle", "milestones", "hugging face"])
    def test_it_works_in_schedule_factories(self, kind):
        def factory(total, third):
            if kind == "hugging face":
                from transformers import get_cosine_schedule_with_warmup as warm

                return partial(warm, num_warmup_steps=third, num_training_steps=total)
            if kind == "milestones":
                return partial(MultiStepLR, milestones=[third, total])
            return partial(OneCycleLR, max_lr=0.1, total_steps=total)

        brain = make_brain(scheduler_factory=factory(TotalSteps(), TotalSteps(1 / 3)), max_grad_norm=None)
        brain.fit(range(2), loader(BATCHES))
        assert_same(brain.modules.model, plain_loop(BATCHES, epochs=2, schedule=factory(12, 4))[0])


class TestPlateau:
    PLATEAU = partial(ReduceLROnPlateau, patience=0, factor=0.5, threshold=0.5)

    def test_it_is_stepped_on_each_validation_loss_across_a_resume(self, tmp_path):
        for epochs in (1, 3):
            settings = {"scheduler_factory": self.PLATEAU, "valid_interval_steps": 3, "max_grad_norm": None}
            brain = make_brain(mlp(norm=False), checkpointer=Checkpointer(tmp_path), **settings)
            brain.fit(range(epochs), loader(BATCHES), loader(BATCHES[:1]))
        optimizer = ADAM((model := mlp(norm=False)).parameters())
        schedule = self.PLATEAU(optimizer)
        for step, batch in enumerate(3 * BATCHES, 1):
            optimizer.zero_grad()
            faulty_loss(model(batch[0]), batch).backward()
            optimizer.step()
            if step % 3 == 0:
                schedule.step(faulty_loss(model(BATCHES[0][0]), BATCHES[0]).item())
        assert_same(brain.modules.model, model)
        assert brain.optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] < 0.002

    def test_what_cannot_work_is_refused(self):
        with pytest.raises(ValueError, match="no valid_set"):
            make_brain(scheduler_factory=self.PLATEAU).fit(range(1), loader(BATCHES))
        with pytest.raises(ValueError, match="mode"):
            make_brain(scheduler_factory=partial(self.PLATEAU, mode="max")).fit([0], loader(BATCHES), loader(BATCHES))


@pytest.mark.parametrize(("limit", "left"), [(None, "00:17"), (5, "00:04")])
def test_the_bar_shows_the_time_left_for_the_whole_run(monkeypatch, capsys, limit, left):
    brain = make_brain(optimizer_step_limit=limit)
    monkeypatch.setattr(bars, "time", types.SimpleNamespace(monotonic=lambda: float(brain.global_step)))
    monkeypatch.setattr(bars, "_LINE_SECONDS", 1.0)
    brain.fit(range(3), loader(BATCHES), progressbar=True)
    assert capsys.readouterr().err.splitlines()[0].endswith(f"run ends in {left}]")


class Sharded(IterableDataset):
    def __len__(self):
        return 18

    def __iter__(self):
        return (DATA[index] for index in range(get_worker_info().id, 18, 2))


def test_a_stream_whose_workers_yield_more_batches_than_it_says_keeps_its_windows():
    brain = make_brain(mlp(norm=False), grad_accumulation_factor=3)
    brain.fit(range(1), data := DataLoader(Sharded(), 4, num_workers=2))
    assert (len(data), brain.optimizer_step) == (5, 2)


class TestOptimizersWithModes:
    @staticmethod
    def optimizer(weights):
        import schedulefree

        return schedulefree.AdamWScheduleFree(weights, lr=0.05)

    def by_hand(self, batches):
        optimizer = self.optimizer((model := mlp(norm=False)).parameters())
        optimizer.train()
        for batch in batches:
            optimizer.zero_grad()
            faulty_loss(model(batch[0]), batch).backward()
            optimizer.step()
        optimizer.eval()
        return model

    def command(self, folder, **settings):
        settings = {"notes": [], "max_grad_norm": None, "valid_interval_steps": 4, **settings}
        return make_brain(mlp(norm=False), self.optimizer, Noting, Checkpointer(folder), **settings)

    def test_validations_checkpoints_and_the_end_have_the_weights_of_eval_mode(self, tmp_path):
        class Every(Checkpointer):
            def save_and_keep_only(self, meta, end_of_epoch, **_):
                self.save_checkpoint(meta, end_of_epoch)

        brain = self.command(tmp_path, ckpt_interval_steps=5)
        brain.checkpointer = Every(tmp_path)
        brain.fit(range(2), loader(BATCHES), loader(BATCHES[:1]))
        assert_same(brain.modules.model, self.by_hand(2 * BATCHES), tolerance=1e-5)
        for stage, step, _, loss in brain.hparams.notes:
            expected = faulty_loss(self.by_hand((2 * BATCHES)[:step])(BATCHES[0][0]), BATCHES[0]).item()
            assert stage == Stage.TRAIN.name or loss == pytest.approx(expected, rel=1e-4)
        saved = brain.checkpointer.list_checkpoints()
        assert [each.meta["step"] for each in saved] == [5, 6, 10, 12]
        for each in saved:
            expected = self.by_hand((2 * BATCHES)[: each.meta["step"]])
            assert_same(torch.load(each.paramfiles["model"]), expected, tolerance=1e-5)

    def test_through_a_rollback_to_the_start_and_a_resume(self, tmp_path):
        for epochs in (1, 2):
            brain = self.command(tmp_path, guards=[AlarmAt(3, since=1)], recovery=Rollback(lr_factor=1.0))
            brain.fit(range(epochs), loader(BATCHES), loader(BATCHES[:1]))
        assert_same(brain.modules.model, self.by_hand(BATCHES[3:] + BATCHES), tolerance=1e-5)
