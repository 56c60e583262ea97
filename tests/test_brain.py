"""The loops, their hooks, and what they refuse."""

import doctest
import enum
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import brain_core.brain
from brain_core import Brain, Checkpointer, EpochCounter, ScaleGuard, Stage
from tests.tasks import (
    ADAM,
    DECAY,
    NAN,
    Regressor,
    assert_same,
    faulty_loss,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    with_fault,
)


def test_the_docstring_example_runs():
    result = doctest.testmod(brain_core.brain)
    assert result.attempted and not result.failed


class Noting(Regressor):
    def on_fit_start(self):
        super().on_fit_start()
        self.calls, self.losses = ["fit"], {}

    def on_evaluate_start(self, max_key=None, min_key=None):
        self.calls.append("evaluate")

    def on_stage_start(self, stage, epoch=None):
        self.calls.append(f"start {stage.name} {epoch}")

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.calls.append(f"end {stage.name} {epoch}")
        self.losses[stage] = stage_loss

    def on_fit_batch_start(self, batch, should_step):
        self.calls.append(f"batch {self.step} {should_step}")

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.calls.append(f"done {should_step}")

    def compute_forward(self, batch, stage):
        assert self.modules.training == torch.is_grad_enabled() == (stage == Stage.TRAIN)
        return super().compute_forward(batch, stage)


def test_hooks_come_in_order_and_a_skip_says_should_step_false():
    batches = make_batches(3)
    batches[1] = with_fault(batches[1], "nan input")
    brain = make_brain(cls=Noting, grad_accumulation_factor=2, salvage=False)
    brain.fit(EpochCounter(1), loader(batches), loader(batches[:1]))
    brain.evaluate(loader(batches[:1]))
    assert brain.calls == [
        *("fit", "start TRAIN 1", "batch 1 False", "done False", "batch 2 True", "done False"),
        *("batch 3 True", "done True", "end TRAIN 1", "start VALID 1", "end VALID 1"),
        *("evaluate", "start TEST None", "end TEST None"),
    ]


@pytest.mark.parametrize("factor", [1, 2])
def test_stage_losses_are_weighted_means_and_training_leaves_skipped_batches_out(factor):
    batches = make_batches([2, 9, 4, 30])
    expected = faulty_loss(mlp(norm=False)(joined(batches)[0]), joined(batches)).item()
    brain = make_brain(mlp(norm=False), partial(torch.optim.SGD, lr=0), Noting, grad_accumulation_factor=factor)
    bad = with_fault(make_batches([50], seed=5)[0], "nan gradient")
    brain.fit(range(1), loader([bad] * factor + batches), loader(batches))
    assert brain.losses == pytest.approx({Stage.TRAIN: expected, Stage.VALID: expected})
    assert brain.evaluate(loader(batches)) == pytest.approx(expected)


@pytest.mark.parametrize("good", [0, 3])
def test_a_non_finite_validation_loss_is_not_hidden(good):
    batches = [*make_batches(good), with_fault(make_batches(1)[0], "nan input")]
    assert math.isnan(make_brain().evaluate(loader(batches)))


def test_an_epoch_of_skipped_batches_has_a_nan_loss():
    assert math.isnan(train([with_fault(make_batches(1)[0], "nan input")], cls=Noting).losses[Stage.TRAIN])


def test_the_step_limit_counts_applied_updates_and_ends_with_a_validation():
    batches = make_batches(4)
    brain = make_brain(cls=Noting, optimizer_step_limit=6)
    brain.fit(range(9), loader([with_fault(batches[0], "nan input"), *batches]), loader(batches))
    assert (brain.optimizer_step, brain.global_step, brain.calls[-1]) == (6, 8, "end VALID 1")


def test_a_debug_run_is_short_and_leaves_a_real_run_alone(tmp_path):
    def run(**settings):
        checkpointer = Checkpointer(tmp_path / "save")
        return train(make_batches(5), epochs=4, checkpointer=checkpointer, output_folder=tmp_path, **settings)

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and "debug" not in path.parts}

    run()
    before = contents()
    assert run(debug=True, debug_batches=3, grad_accumulation_factor=2).global_step == 4
    assert contents() == before


def test_test_only_skips_training():
    assert_same(train(make_batches(2), test_only=True).modules.model, mlp())


def test_a_second_fit_goes_on_with_the_same_optimizer():
    batches = make_batches(3)
    brain = train(batches, scheduler_factory=DECAY, max_grad_norm=None)
    brain.fit(range(1), loader(batches))
    assert_same(brain.modules.model, plain_loop(batches, epochs=2, schedule=DECAY)[0])


def test_a_hook_can_evaluate_without_disturbing_training(tmp_path):
    class Peeking(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.evaluate(loader(make_batches(2)))

    batches = make_batches(3)
    brain = train(batches, cls=Peeking, epochs=2, max_grad_norm=None, checkpointer=Checkpointer(tmp_path))
    assert_same(brain.modules.model, plain_loop(batches, epochs=2)[0])


def test_nothing_is_written_without_an_output_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(make_batches(2))
    assert not list(tmp_path.iterdir())


def test_a_stage_equals_its_namesake_in_another_library():
    other = enum.Enum("Stage", ["TEST", "TRAIN"])
    assert Stage.TRAIN == other.TRAIN and other.TRAIN == Stage.TRAIN
    assert {other.TRAIN: 1}[Stage.TRAIN] == 1
    assert Stage.TRAIN not in (other.TEST, enum.Enum("Phase", ["TRAIN"]).TRAIN, "TRAIN", Stage.VALID)


def test_run_opts_win_over_hparams_and_hparams_over_defaults():
    brain = Brain(hparams={"max_grad_norm": 2, "log_interval": 3}, run_opts={"max_grad_norm": None})
    assert (brain.max_grad_norm, brain.log_interval, brain.nonfinite_patience) == (None, 3, 3)


def test_an_option_set_from_a_hook_is_validated_and_takes_effect():
    class Growing(Regressor):
        def on_stage_start(self, stage, epoch=None):
            self.grad_accumulation_factor = epoch + 1

    brain = train(make_batches(6), cls=Growing, epochs=3)
    assert brain.optimizer_step == 6 + 3 + 2
    with pytest.raises(ValueError, match="at least 1"):
        brain.grad_accumulation_factor = 0
    with pytest.raises(ValueError, match="fixed"):
        brain.precision = "fp16"


@pytest.mark.parametrize(
    ("run_opts", "message"),
    [
        ({"max_grad_nrom": 1}, "Did you mean max_grad_norm"),
        ({"precision": "fp8"}, "fp32, fp16 or bf16"),
        ({"grad_accumulation_factor": 0}, "at least 1"),
        ({"grad_accumulation_factor": 1.5}, "whole number"),
        ({"nonfinite_patience": -1}, "at least 0"),
        ({"max_grad_norm": NAN}, "a number"),
        ({"debug": "False"}, "true or false"),
        ({"device": "cuda:99"}, "this machine has .cpu"),
        ({"device": "gpu"}, "such as cpu"),
        ({"guards": []}, "put it in hparams"),
    ],
)
def test_a_bad_option_is_refused_with_the_fix(run_opts, message):
    with pytest.raises(ValueError, match=message):
        Brain(run_opts=run_opts)


def returning(make_loss):
    return type("Returning", (Regressor,), {"compute_objectives": lambda self, out, batch, stage: make_loss(out)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cls": returning(lambda out: None)}, "return statement"),
        ({"cls": returning(lambda out: out)}, r"shape \(6, 1\)"),
        ({"cls": returning(lambda out: out.sum().item())}, "is a float"),
        ({"cls": returning(lambda out: out.sum().detach())}, "does not depend on any trainable"),
        ({"cls": type("Heavy", (Regressor,), {"batch_weight": lambda self, batch: -1})}, "batch_weight must"),
        ({"cls": type("Shadowing", (Regressor,), {"max_grad_norm": 1})}, "redefines the run option"),
        ({"cls": Brain}, "must implement compute_forward"),
        ({"opt_class": None}, "no optimizer"),
        ({"opt_class": torch.optim.LBFGS}, "needs a closure"),
        ({"opt_class": ADAM(nn.Linear(1, 1).parameters())}, "opt_class must"),
        ({"scheduler_factory": torch.optim.lr_scheduler.ReduceLROnPlateau}, "no valid_set"),
        ({"scaler_factory": {"init_scale": 4}}, "!name:torch.amp.GradScaler"),
        ({"guards": [ScaleGuard]}, "!new:"),
    ],
)
def test_bad_input_is_refused_before_any_weight_changes(settings, message):
    model = mlp(norm=False)
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        train(make_batches(2), model, **settings)
    assert_same(model, mlp(norm=False))


@pytest.mark.parametrize("empty", [[], iter(()), DataLoader([1], batch_size=2, drop_last=True)])
def test_an_empty_set_is_refused(empty):
    with pytest.raises(ValueError, match="empty"):
        make_brain().fit(range(1), empty)
    with pytest.raises(ValueError, match="empty"):
        make_brain().evaluate(empty)


def test_an_empty_validation_set_is_refused_before_training():
    brain = make_brain()
    with pytest.raises(ValueError, match="empty"):
        brain.fit(range(1), loader(make_batches(2)), loader([]))
    assert brain.global_step == 0


def test_a_generator_that_runs_dry_in_the_second_epoch_is_an_error():
    with pytest.raises(ValueError, match="exhausted"):
        make_brain().fit(range(2), iter(make_batches(2)))
