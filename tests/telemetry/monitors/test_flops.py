import logging
import re

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from brain_core import Brain, FlopsMonitor
from brain_core.telemetry.monitors import flops
from tests.ranks import run_ranks
from tests.tasks import ADAM, Regressor, loader, make_batches, make_brain, mlp, train, warnings_in, with_fault
from tests.telemetry.monitors.recording import PLANS, Clock, Rows, share_of

# An example's way through mlp(): each product forward and for the weights, and the second for its input too.
MLP_FLOPS = 2 * (2 * 4 * 8 + 3 * 8 * 1)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Squares(Brain):
    def compute_forward(self, batch, stage):
        outputs = self.modules.model(batch.detach().requires_grad_())
        return outputs[0] if isinstance(outputs, tuple) else outputs

    def compute_objectives(self, predictions, batch, stage):
        return predictions.float().square().mean()


@pytest.fixture
def counted(caplog):
    def count(model, shape, opt_class=ADAM, **options):
        with caplog.at_level(logging.INFO, "brain_core"):
            train([torch.randn(shape)] * 3, model, opt_class, Squares, monitors=[FlopsMonitor()], **options)
        return sum(int(number.replace(",", "")) for number in re.findall(r"Counted ([\d,]+) FLOPs", caplog.text))

    return count


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_mlp_matches_the_hand_formula(counted, caplog, precision):
    assert counted(mlp(), (6, 4), precision=precision) == 3 * 2 * 6 * (4 * 8 + 8 * 1)
    assert not warnings_in(caplog)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dropout", [0.0, 0.1], ids=["fused attention", "dropout"])
def test_a_transformer_matches_the_hand_formula(counted, caplog, dropout, device):
    batch, length, width, inner, layers = 3, 10, 16, 24, 2
    model = nn.Sequential(*(nn.TransformerEncoderLayer(width, 2, inner, dropout) for _ in range(layers)))
    each_token = 6 * (4 * width**2 + 2 * width * inner) + 12 * length * width
    assert counted(model, (length, batch, width), device=device) == layers * batch * length * each_token
    assert not warnings_in(caplog)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_match_the_hand_formula(counted, caplog, kind, device):
    model = kind(4, 8, num_layers=2, bidirectional=True)
    weights = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    # Unfused layers compute no gradient for the first hidden state.
    spared = 2 * 3 * sum(weight.numel() for name, weight in model.named_parameters() if "weight_hh" in name)
    assert 6 * 5 * 3 * weights - counted(model, (5, 3, 4), device=device) in (0, spared)
    assert not warnings_in(caplog)


def test_convolutions_match_torchs_counter(counted):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, stride=2, padding=1), nn.ConvTranspose2d(4, 3, 2, bias=False))
    with FlopCounterMode(display=False) as reference:
        model(torch.randn(3, 2, 9, 9, requires_grad=True)).sum().backward()
    assert counted(model, (3, 2, 9, 9)) == reference.get_total_flops()


@pytest.mark.parametrize(
    ("model", "shape", "positions"),
    [
        (nn.Conv1d(16, 16, 5, padding=2, groups=16), (2, 16, 20), 20),
        (nn.Conv2d(8, 16, 3, stride=2, groups=4), (2, 8, 7, 5), 3 * 2),
        (nn.ConvTranspose1d(8, 16, 3, stride=2, groups=4), (2, 8, 5), 5),
    ],
    ids=["depthwise", "grouped", "transposed"],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_grouped_convolutions_match_the_hand_formula(counted, model, shape, positions, frozen):
    model.weight.requires_grad_(not frozen)
    assert counted(model, shape) == (2 if frozen else 3) * 2 * shape[0] * positions * model.weight.numel()


def test_an_optimizers_products_are_not_the_models(counted):
    assert counted(nn.Linear(4, 8, bias=False), (6, 4), torch.optim.Muon) == 3 * 2 * 6 * 4 * 8


def test_a_compiled_module_is_counted_and_stays_compiled(counted):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    assert counted(torch.compile(mlp(norm=False), backend=backend), (6, 4)) == 3 * 2 * 6 * (4 * 8 + 8 * 1)
    assert len(runs) == 3


@torch.library.custom_op("brain_core_tests::opaque", mutates_args=())
def opaque(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.clone()


@torch.library.custom_op("brain_core_tests::priced", mutates_args=())
def priced(inputs: torch.Tensor) -> torch.Tensor:
    return inputs.clone()


register_flop_formula(torch.ops.brain_core_tests.priced)(lambda shape, **_: 1000 * shape[0])


class Custom(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs + opaque(inputs.detach()) + priced(inputs.detach()))


def test_an_operator_without_a_formula_is_named_and_a_registered_formula_is_used(counted, caplog):
    assert counted(Custom(4, 8), (6, 4)) == 3 * 2 * 6 * 4 * 8 + 6000
    (warning,) = warnings_in(caplog)
    assert "FLOPs of brain_core_tests::opaque cannot be counted" in warning


def test_a_model_without_products_gets_a_warning(counted, caplog):
    assert counted(nn.LayerNorm(4), (6, 4)) == 0
    assert "No FLOPs were found" in warnings_in(caplog)[0]


def test_another_profiler_is_left_alone(caplog):
    with torch.profiler.profile() as profile:
        train(make_batches(13), monitors=[FlopsMonitor()])
    assert sum(event.name.startswith("Optimizer.step") for event in profile.events()) == 13
    assert ["another profiler" in warning for warning in warnings_in(caplog)] == [True]


class HalfASecond(Regressor):
    def compute_forward(self, batch, stage):
        self.hparams.clock.spend(0.5)
        return super().compute_forward(batch, stage)


def timed(batches, monitor, epochs=1, valid=None, **options):
    clock, rows = Clock(), Rows()
    brain = make_brain(mlp(norm=False), cls=HalfASecond, monitors=[monitor], loggers=[rows], clock=clock, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flops, "perf_counter", clock)
        brain.fit(range(epochs), loader(batches), valid)
    return rows


def test_rates_follow_batch_weight_and_leave_validation_out():
    batches = make_batches([2, 4, 6, 8, 3, 1])
    batches[4] = with_fault(batches[4], "nan input")
    monitor = FlopsMonitor(interval=2, peak_flops=1e6)
    rows = timed(batches, monitor, 2, loader(make_batches(5)), grad_accumulation_factor=2, salvage=False)
    expected = {4: MLP_FLOPS * (4 + 6) / 2, 6: MLP_FLOPS * (14 + 4) / 2}
    assert rows.curve("train/flops_per_second") == expected
    assert rows.curve("train/mfu") == {step: rate / 1e6 for step, rate in expected.items()}


def test_a_formula_replaces_the_count():
    rows = timed(make_batches([2, 4]), FlopsMonitor(interval=1, formula=lambda batch: len(batch[0]) ** 2))
    assert rows.curve("train/flops_per_second") == {1: 8, 2: 32}
    assert not rows.curve("train/mfu")
    with pytest.raises(ValueError, match="formula must return one finite number"):
        timed(make_batches(1), FlopsMonitor(formula=lambda batch: None))


def on_ranks(rank):
    return {
        (name, formula is None): timed(
            share_of(make_batches(4), rank, name), FlopsMonitor(interval=4, formula=formula), parallel=plan()
        ).curve("train/flops_per_second")
        for name, plan in PLANS.items()
        for formula in (None, lambda batch: MLP_FLOPS * len(batch[0]))
    }


def test_under_every_plan_a_device_does_half_the_work():
    found = run_ranks(on_ranks, 2)[0]
    assert found == {case: {4: MLP_FLOPS * 6 / 2 / 0.5} for case in found}
