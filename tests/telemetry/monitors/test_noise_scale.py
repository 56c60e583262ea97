"""The loss of an example x is |w - x|^2 / 2 with x ~ N(1, SIGMA^2 I). At w = 0 the noise scale is SIGMA^2."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.utils.checkpoint import checkpoint

from brain_core import Brain, Checks, DataParallel, FullyShard, NoiseScaleMonitor, Rollback, TensorParallel
from tests.ranks import run_ranks
from tests.tasks import NAN, train, warnings_in
from tests.telemetry.monitors.recording import Rows

WIDTH, SIGMA = 512, 3.0
STILL = partial(torch.optim.SGD, lr=0.0)


class Centre(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(torch.ones(len(batch), 1))

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch).abs().square().sum(1).mean() / 2


def centre():
    model = nn.Sequential(nn.Linear(1, WIDTH, bias=False))
    nn.init.zeros_(model[0].weight)
    return model


def draws(sizes, seed=0, mean=1.0):
    generator = torch.Generator().manual_seed(seed)
    return [mean + SIGMA * torch.randn(size, WIDTH, generator=generator) for size in sizes]


def measured(batches, model=None, opt_class=STILL, cls=Centre, interval=1, decay=1, **options):
    rows, monitor = Rows(), NoiseScaleMonitor(interval=interval, decay=decay)
    options["checks"] = Checks(ignore=["vanished_rate"])  # The weights are held still on purpose.
    train(batches, model or centre(), opt_class, cls, monitors=[monitor], loggers=[rows], **options)
    return rows


def last(rows, name="train/noise_scale"):
    return list(rows.curve(name).values())[-1]


FP16 = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=64)}


@pytest.mark.parametrize("options", [{}, FP16], ids=["fp32", "fp16"])
@pytest.mark.parametrize("factor", [1, 3])
def test_the_known_noise_scale_is_recovered_with_uneven_and_bad_batches(factor, options):
    batches = draws([2, 9, 4, 16] * 30)
    batches[30][0, 0] = NAN
    assert last(measured(batches, grad_accumulation_factor=factor, **options)) == pytest.approx(SIGMA**2, rel=0.05)


def test_with_accumulation_a_sample_is_exact_at_any_learning_rate():
    batches, rate = draws([3, 5, 4, 2]), 0.5
    rows = measured(batches, None, partial(STILL, lr=rate), decay=0, grad_accumulation_factor=2, max_grad_norm=None)
    weights = rate * torch.cat(batches[:2]).mean(0)
    four, two, big = ((weights - x.mean(0)).square().sum().item() for x in (*batches[2:], torch.cat(batches[2:])))
    small = (4 * four + 2 * two) / 6
    noise, signal = (small - big) / (1 / 3 - 1 / 6), (6 * big - 3 * small) / (6 - 3)
    assert rows.curve("train/noise_scale")[2] == pytest.approx(noise / signal, rel=1e-3)


def test_samples_keep_to_the_interval():
    batches = draws([8] * 12)
    assert list(measured(batches, interval=4).curve("train/noise_scale")) == [5, 9]
    assert list(measured(batches, interval=2, grad_accumulation_factor=2).curve("train/noise_scale")) == [2, 4, 6]


@pytest.mark.parametrize("factor", [1, 2])
def test_what_a_rollback_undoes_leaves_the_averages(factor):
    batches = draws([8] * 100) + draws([8] * 4, mean=1e4) + draws([8] * 4 * factor, mean=NAN) + draws([8] * 80, seed=1)
    rows = measured(batches, grad_accumulation_factor=factor, recovery=Rollback())
    assert last(rows) == pytest.approx(SIGMA**2, rel=0.05)


class SharedByCheckpoints(Centre):
    def compute_forward(self, batch, stage):
        ones = torch.ones(len(batch), 1, requires_grad=True)
        return sum(checkpoint(self.modules.model, ones, use_reentrant=True) for _ in range(3)) / 3


def test_a_gradient_that_arrives_in_pieces_is_measured_whole():
    run = partial(measured, draws([8] * 8), decay=0, grad_accumulation_factor=2)
    expected = run().curve("train/noise_scale")
    del expected[1]
    assert run(cls=SharedByCheckpoints).curve("train/noise_scale") == pytest.approx(expected, rel=1e-3)


class SparseAndComplex(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding.from_pretrained(torch.zeros(3, WIDTH // 2), freeze=False, sparse=True)
        self.phase = nn.Parameter(torch.zeros(WIDTH // 4, dtype=torch.complex64))

    def forward(self, ones):
        return torch.cat([self.table(ones[:, 0].long()), ones * torch.view_as_real(self.phase).flatten()], 1)


@pytest.mark.parametrize("factor", [1, 2])
def test_sparse_and_complex_gradients(factor):
    rows = measured(draws([8] * 80), SparseAndComplex(), grad_accumulation_factor=factor)
    assert last(rows) == pytest.approx(SIGMA**2, rel=0.05)


class Halves(Centre):
    """The second half of the coordinates has twice the mean, so a quarter of the noise scale."""

    def init_optimizers(self):
        self.optimizers_dict = {name: STILL([half]) for name, half in self.modules.model.items()}

    def compute_forward(self, batch, stage):
        return torch.cat([self.modules.model["near"], self.modules.model["far"] - 1])


class HalvesByHand(Halves):
    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch, None), batch, None)
        self.backward(loss)
        if self.should_step:
            self.optimizers_step("near")
            self.optimizers_step("far")
        return loss.detach()


@pytest.mark.parametrize("cls", [Halves, HalvesByHand])
def test_each_optimizer_has_its_own(cls):
    model = nn.ParameterDict({name: torch.zeros(WIDTH // 2) for name in ("near", "far")})
    rows = measured(draws([8] * 160), model, cls=cls, grad_accumulation_factor=2)
    assert last(rows, "train/noise_scale/near") == pytest.approx(SIGMA**2, rel=0.05)
    assert last(rows, "train/noise_scale/far") == pytest.approx(SIGMA**2 / 4, rel=0.05)


@pytest.mark.parametrize("pairs", [2, 25])
def test_gradients_that_oppose_each_other_give_a_warning_and_no_number(caplog, pairs):
    assert not measured([torch.full((2, WIDTH), sign) for sign in [1.0, -1.0] * pairs]).curve("train/noise_scale")
    assert ["has been left out" in warning for warning in warnings_in(caplog)] == [True]


def on_ranks(rank):
    plans = {"ddp": DataParallel, "fsdp": FullyShard}
    plans["tensor"] = lambda: TensorParallel({"model.0": ColwiseParallel(output_layouts=Replicate())})
    found = {}
    for name, plan in plans.items():
        own = 0 if name == "tensor" else rank
        for factor in (1, 2):
            batches = draws([[3, 6], [9, 4]][own] * 30, seed=own)
            found[name, factor] = measured(batches, parallel=plan(), grad_accumulation_factor=factor)
    found["sparse", 1] = measured(draws([6] * 60, seed=rank), SparseAndComplex())
    return found


def test_every_plan_recovers_it():
    found = {case: last(rows) for case, rows in run_ranks(on_ranks, 2)[0].items()}
    assert found == pytest.approx(dict.fromkeys(found, SIGMA**2), rel=0.05)
