"""A bad step leaves no trace, and a run that cannot go on stops."""

import random
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Guard, TrainingDiverged, Verdict
from tests.tasks import (
    ADAM,
    DECAY,
    FAULTS,
    SGD,
    Regressor,
    assert_same,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    warnings_in,
    with_fault,
)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh()).sum(1, keepdim=True)


class PartlyIdle(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.unused, self.head = nn.Linear(4, 4), nn.Linear(2, 2), nn.Linear(4, 1)
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.head(self.frozen(x))


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 4, sparse=True), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.table((x[:, 1] > 0).long()) * x)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, dtype=torch.cfloat))

    def forward(self, x):
        return (x * self.weight).sum(1, keepdim=True).abs()


class MixedDtypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high, self.head = nn.Linear(4, 4).bfloat16(), nn.Linear(4, 4).double(), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.high(self.low(x.bfloat16()).double()).float())


MODELS = [mlp, Tied, PartlyIdle, Sparse, Complex, MixedDtypes]


def build(kind):
    torch.manual_seed(0)
    return kind()


def sprinkle(batches, seed):
    """The batches with runs of up to three faulty ones between them."""
    draw, dirty = random.Random(seed), []
    for batch in batches:
        dirty += [with_fault(draw.choice(batches), draw.choice(FAULTS)) for _ in range(draw.choice([0, 0, 0, 1, 2, 3]))]
        dirty.append(batch)
    return dirty


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("seed", range(4))
def test_a_run_with_random_faults_equals_the_plain_loop_without_them(kind, seed):
    opt_class = SGD if kind is Sparse else ADAM
    batches = make_batches(12, seed)
    dirty = sprinkle(batches, seed)
    model, optimizer, _, _ = plain_loop(batches, build(kind), opt_class, schedule=DECAY)
    brain = train(dirty, build(kind), opt_class, scheduler_factory=DECAY, max_grad_norm=None)
    assert_same(brain.modules.model, model)
    assert_same(brain.optimizer, optimizer)
    assert brain.skipped_steps == len(dirty) - 12 > 0
    assert (brain.optimizer_step, brain.global_step) == (12, len(dirty))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_nan_window_leaves_no_trace_in_half_precision_with_clipping_and_accumulation(kind, precision):
    settings = {"precision": precision, "grad_accumulation_factor": 2, "max_grad_norm": 0.2, "salvage": False}
    settings["scaler_factory"] = partial(torch.amp.GradScaler, init_scale=64, growth_interval=2)
    batches = make_batches([6, 3, 5, 5, 2, 7, 4])
    big = make_batches([40])[0]
    clean = train(batches, build(kind), SGD, **settings)
    dirty = train([*batches[:2], big, with_fault(big, "nan input"), *batches[2:]], build(kind), SGD, **settings)
    assert_same(dirty.modules.model, clean.modules.model)
    assert dirty.scaler.state_dict() == clean.scaler.state_dict()
    assert (clean.optimizer_step, dirty.skipped_steps) == (4, 1)


@pytest.mark.parametrize("kind", MODELS)
def test_the_norm_and_the_clip_are_right_for_every_kind_of_parameter(kind):
    batch = make_batches(1)
    opt_class = partial(torch.optim.SGD, lr=1.0)
    unclipped, _, _, (norm,) = plain_loop(batch, build(kind), opt_class)
    brain = train(batch, build(kind), opt_class, max_grad_norm=norm / 4)
    for start, full, clipped in zip(*(m.parameters() for m in (build(kind), unclipped, brain.modules)), strict=True):
        assert_same(clipped - start, (full - start) / 4, 1e-2 if start.dtype is torch.bfloat16 else 1e-5)


def test_an_optimizer_with_no_gradients_is_harmless():
    class WithIdle(Regressor):
        def init_optimizers(self):
            self.optimizers_dict = {"idle": ADAM(nn.Linear(1, 1).parameters()), "main": ADAM(self.modules.parameters())}

    batches = make_batches(4)
    for precision in ("fp32", "fp16"):
        dirty = train([with_fault(batches[0], "nan input"), *batches], cls=WithIdle, precision=precision)
        assert_same(dirty.modules.model, train(batches, precision=precision).modules.model)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("fault", FAULTS)
def test_persistent_faults_stop_the_run_with_the_weights_intact(kind, fault):
    batches = make_batches(3)
    if fault == "inf input" and kind in (mlp, Tied):
        fault = "nan input"  # tanh would make it finite.
    brain = make_brain(build(kind), SGD, max_grad_norm=None)
    with pytest.raises(TrainingDiverged, match=r"at step 7.*4 non-finite update.*nonfinite_patience is 3"):
        brain.fit(range(1), loader(batches + [with_fault(batches[0], fault)] * 10))
    assert_same(brain.modules.model, plain_loop(batches, build(kind), SGD)[0])
    assert all(parameter.grad is None for parameter in brain.modules.parameters())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("patience", [0, 1, 5, 70])
def test_patience_runs_on_across_epochs(precision, patience):
    brain = make_brain(nonfinite_patience=patience, precision=precision)
    with pytest.raises(ValueError, match="diverged"):
        brain.fit(range(100), loader([with_fault(make_batches(1)[0], "nan input")] * 2))
    assert brain.global_step == brain.nonfinite_count == patience + 1


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_scattered_bad_batches_never_stop_a_run_or_flood_the_log(precision, caplog):
    draw, (good,) = random.Random(0), make_batches(1)
    batches = [with_fault(good, "nan input") if draw.random() < 0.01 else good for _ in range(3000)]
    bad = sum(batch is not good for batch in batches)
    scaler = partial(torch.amp.GradScaler, init_scale=16, growth_interval=10**6)
    brain = train(batches, nn.Linear(4, 1), SGD, precision=precision, scaler_factory=scaler)
    assert brain.skipped_steps == bad > 20
    assert 20 <= sum(line.startswith("Skipped") for line in warnings_in(caplog)) < bad
    assert brain.scaler.get_scale() == (16 if precision == "fp16" else 1)


def test_a_run_that_is_mostly_non_finite_stops():
    (good,) = make_batches(1)
    bad = with_fault(good, "nan input")
    assert train([good, bad] * 100).skipped_steps == 100
    with pytest.raises(TrainingDiverged, match="51 of the last 100"):
        train([good, bad, bad] * 100)


def test_each_skip_warns_once_with_step_cause_patience_and_examples(caplog):
    class Named(Regressor):
        def batch_weight(self, batch):
            return len(batch["id"])

        def compute_forward(self, batch, stage):
            return super().compute_forward(batch["data"], stage)

        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(predictions, batch["data"], stage)

    (good,) = make_batches(1)
    data = [good, with_fault(good, "nan input"), with_fault(good, "nan gradient"), good]
    train([{"id": [f"a{index}", f"b{index}"], "data": batch} for index, batch in enumerate(data)], cls=Named)
    assert warnings_in(caplog) == [
        "Skipped step 2: the loss is nan (patience left: 2 of 3). Examples: a1, b1.",
        "Skipped step 3: the gradient norm is nan (patience left: 1 of 3). Examples: a2, b2.",
        "This run skipped 2 update(s):\n  1 for a non-finite loss, at step 2\n  1 for non-finite gradients, at step 3",
    ]


def test_a_users_guard_can_skip_and_raise_the_alarm():
    class Picky(Guard):
        def check(self, record):
            return {2: Verdict.skip("no"), 4: Verdict.alarm("enough")}.get(record.step, Verdict.apply())

    batches = make_batches(6)
    brain = make_brain(guards=[Picky()], max_grad_norm=None)
    with pytest.raises(TrainingDiverged, match="step 4: enough"):
        brain.fit(range(1), loader(batches))
    assert_same(brain.modules.model, plain_loop([batches[0], batches[2]])[0])
