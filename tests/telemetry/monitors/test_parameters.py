from functools import partial

import pytest
import torch
from torch import nn

from brain_core import MasterWeights, ParameterMonitor
from tests.ranks import run_ranks
from tests.tasks import ADAM, Regressor, faulty_loss, joined, loader, make_batches, make_brain, mlp, train, with_fault
from tests.telemetry.monitors.recording import PLANS, Rows, share_of


def watched(batches, *args, interval=1, **kwargs):
    rows = Rows()
    train(batches, *args, monitors=[ParameterMonitor(interval=interval)], loggers=[rows], **kwargs)
    return rows


def by_hand(batches, model, opt_class=ADAM):
    """The last step's values, from a plain loop."""
    optimizer = opt_class(model.parameters())
    for batch in batches:
        optimizer.zero_grad()
        faulty_loss(model(batch[0]), batch).backward()
        row = {}
        for name, weight in model.named_parameters():
            grad = weight.grad.to_dense()
            moments = {key: value for key, value in optimizer.state[weight].items() if key != "step"}
            for key, value in {"grad": grad, "weight": weight, **moments}.items():
                row[f"params/{key}_norm/model.{name}"] = value.to_dense().abs().square().sum().sqrt().item()
            row[f"params/zero_grad_share/model.{name}"] = (grad == 0).float().mean().item()
        optimizer.step()
    return row


def with_dead_input(batches):
    return [(inputs * torch.tensor([1, 0, 1, 1]), targets) for inputs, targets in batches]


def test_values_equal_a_plain_loops():
    batches = with_dead_input(make_batches(4))
    row = watched(batches, mlp(norm=False), interval=2).under("params/", 4)
    assert row == pytest.approx(by_hand(batches, mlp(norm=False)), rel=1e-5)
    assert row["params/zero_grad_share/model.0.weight"] == 0.25
    assert row["params/exp_avg_sq_norm/model.4.bias"] > 0


def test_gradients_are_those_of_the_whole_window_unscaled_and_unclipped():
    batches = make_batches([2, 7, 3])
    scaler = partial(torch.amp.GradScaler, init_scale=256)
    options = {"precision": "fp16", "scaler_factory": scaler, "grad_accumulation_factor": 3, "max_grad_norm": 1e-3}
    row = watched(batches, mlp(norm=False), **options).under("params/", 1)
    assert row == pytest.approx(by_hand([joined(batches)], mlp(norm=False)), rel=1e-2)


def test_a_skipped_step_passes_its_turn_to_the_next():
    batches = make_batches(6)
    batches[1] = with_fault(batches[1], "nan gradient")
    assert list(watched(batches, interval=2).curve("params/grad_norm/model.0.weight")) == [3, 4, 6]


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.module = nn.Embedding(10, 2, sparse=True)
        self.phase = nn.Parameter(torch.randn(2, dtype=torch.complex64))

    def forward(self, inputs):
        return (self.module(torch.tensor([1, 1, 4, 1, 4, 7])) * self.phase * inputs[:, :2]).sum(1, True).abs()


def test_sparse_and_complex_gradients():
    batches, sgd = make_batches(3), partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    row = watched(batches, Unusual(), sgd, max_grad_norm=None).under("params/", 3)
    assert row == pytest.approx(by_hand(batches, Unusual(), sgd), rel=1e-5)
    assert row["params/zero_grad_share/model.module.weight"] == pytest.approx(0.7)


def test_masters_are_named_after_the_models_parameters():
    batches = [(inputs.bfloat16(), targets) for inputs, targets in make_batches(1)]
    row = watched(batches, mlp(norm=False).bfloat16(), MasterWeights(ADAM)).under("params/", 1)
    assert row == pytest.approx(by_hand(batches, mlp(norm=False).bfloat16()), rel=2e-2)


def test_an_unused_parameter_shows_and_a_frozen_one_does_not():
    model = mlp()
    model.spare = nn.Parameter(torch.ones(4))
    model[0].bias.requires_grad_(False)
    row = watched(make_batches(1), model).under("params/", 1)
    assert [row[f"params/{key}/model.spare"] for key in ("grad_norm", "weight_norm", "zero_grad_share")] == [0, 2, 1]
    assert not [name for name in row if name.endswith("model.0.bias")]


class TakingTurns(Regressor):
    def init_optimizers(self):
        model = self.modules.model
        self.optimizers_dict = {"body": ADAM(model[0].parameters()), "head": ADAM(model[4].parameters())}

    def fit_batch(self, batch):
        loss = faulty_loss(self.compute_forward(batch, None), batch)
        self.backward(loss)
        self.optimizers_step("body")
        self.optimizers_step("head")
        return loss.detach()


def test_optimizers_that_step_apart_are_all_measured():
    batches = make_batches(2)
    row = watched(batches, mlp(norm=False), cls=TakingTurns, interval=2).under("params/", 2)
    assert "params/head.exp_avg_norm/model.4.bias" in row
    row = {name.replace("head.", "").replace("body.", ""): value for name, value in row.items()}
    assert row == pytest.approx(by_hand(batches, mlp(norm=False)), rel=1e-5)


def on_ranks(rank):
    found = {}
    for name, plan in PLANS.items():
        rows = Rows()
        brain = make_brain(mlp(norm=False), parallel=plan(), monitors=[ParameterMonitor(interval=3)], loggers=[rows])
        brain.fit(range(1), loader(share_of(with_dead_input(make_batches(3)), rank, name)))
        found[name] = rows
    return found


def test_every_plan_gives_the_names_and_values_of_one_process():
    expected = by_hand(with_dead_input(make_batches(3)), mlp(norm=False))
    for plan, rows in run_ranks(on_ranks, 2)[0].items():
        assert rows.under("params/", 3) == pytest.approx(expected, rel=1e-4), plan
