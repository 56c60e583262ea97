"""What a healthy step costs on an accelerator, and that its numbers are those of a plain loop there."""

import contextlib
import io
import itertools
import json
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from brain_core import (
    EMA,
    Callback,
    Checkpointer,
    DivergenceGuard,
    EarlyStopping,
    Freeze,
    KeepBest,
    MasterWeights,
    Rollback,
    Salvage,
    ScaleGuard,
    SpikeGuard,
    Stage,
    Watchdog,
)
from tests.accelerator import stand_in
from tests.tasks import ADAM, SGD, Regressor, assert_same, loader, make_batches, make_brain, mlp, plain_loop, train

only_stand_in = pytest.mark.parametrize("device", [stand_in.NAME])


def on(device, batches):
    return [tuple(each.to(device) for each in batch) for batch in batches]


def logged(folder, name):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


@contextlib.contextmanager
def waits_for(device):
    """Yield a function that lists the times that the host has waited for the device."""
    if device == stand_in.NAME:
        with stand_in.recording() as record:
            yield lambda: record.reads + record.blocking_uploads
        return
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: [f"{each.filename}:{each.lineno}" for each in waits]
        finally:
            torch.cuda.set_sync_debug_mode("default")


class Logging(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        self.log("target", batch[1].mean())
        self.log("on_the_host", torch.tensor(self.step, dtype=torch.float64))
        return super().compute_objectives(predictions, batch, stage)


class ByHand(Logging):
    def fit_batch(self, batch):
        with self.training_ctx:
            loss = self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)
        self.check_loss_isfinite(loss)
        self.backward(loss)
        if self.should_step:
            self.optimizers_step()
        return loss.detach()


class Reporting(Callback):
    def on_step_end(self, brain, step):
        brain.log("examples", step.examples)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("cls", "precision", "factor"),
    [(Logging, "fp32", 1), (Logging, "fp16", 3), (Logging, "bf16", 2), (ByHand, "fp16", 2)],
)
def test_the_host_waits_once_for_each_update_and_never_for_a_micro_batch(cls, precision, factor, device, tmp_path):
    class Marking(cls):
        def transfer_batch_to_device(self, batch):
            marks.append(len(waits()))
            return super().transfer_batch_to_device(batch)

    marks, batches = [], make_batches(12 * factor)
    brain = make_brain(
        cls=Marking,
        checkpointer=Checkpointer(tmp_path / "checkpoints"),
        device=device,
        precision=precision,
        scaler_factory=partial(torch.amp.GradScaler, init_scale=64.0, growth_interval=4),
        grad_accumulation_factor=factor,
        max_grad_norm=0.1,
        guards=[SpikeGuard(), DivergenceGuard(), ScaleGuard()],
        recovery=Rollback(),
        salvage=Salvage(),
        callbacks=[EMA(), EarlyStopping(patience=2), KeepBest(), Freeze("model.0"), Watchdog(), Reporting()],
        output_folder=tmp_path,
        log_interval=1,
        noprogressbar=False,
    )
    redrawing = mock.patch("brain_core.telemetry.bars._REDRAW_SECONDS", 0)
    with redrawing, contextlib.redirect_stderr(Terminal()), waits_for(device) as waits:
        brain.fit(range(1), loader(batches), loader(batches[:1]))

    marks = marks[2 * factor : len(batches)]  # The first two steps look the model over.
    expected = [int(number % factor == 0) for number in range(1, len(marks))]
    assert [end - start for start, end in itertools.pairwise(marks)] == expected, waits()[marks[0] : marks[-1]]
    windows = [batches[start : start + factor] for start in range(0, len(batches), factor)]
    means = [torch.cat([batch[1] for batch in window]).mean().item() for window in windows]
    assert logged(tmp_path, "train/target") == pytest.approx(means, abs=1e-6)
    assert logged(tmp_path, "train/on_the_host") == [index * factor + (factor + 1) / 2 for index in range(12)]


def test_the_host_does_not_wait_for_a_validation_batch(device):
    class Marking(Logging):
        def evaluate_batch(self, batch, stage):
            marks.append(len(waits()))
            return super().evaluate_batch(batch, stage)

    marks = []
    with waits_for(device) as waits:
        make_brain(cls=Marking, device=device).evaluate(loader(make_batches(5)))
    assert marks == [marks[0]] * 5, waits()


def test_a_run_has_the_bits_of_a_plain_loop(device):
    batches = make_batches(6)
    model = plain_loop(on(device, batches), mlp(dropout=0.3).to(device), epochs=2)[0]
    brain = train(batches, mlp(dropout=0.3), epochs=2, device=device, max_grad_norm=None)
    assert_same(brain.modules.model, model)


class Replayed(torch.autograd.Function):
    """As a CUDA graph does, it writes each result into the same memory."""

    @staticmethod
    def forward(ctx, loss, memory):
        return memory.copy_(loss).detach()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class Reusing(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        loss = super().compute_objectives(predictions, batch, stage)
        return loss if self.hparams.memory is None else Replayed.apply(loss, self.hparams.memory[0])

    def on_stage_end(self, stage, stage_loss, epoch):
        self.hparams.losses.append(stage_loss)


class ReturningAnother(Reusing):
    def fit_batch(self, batch):
        loss = super().fit_batch(batch) * 2
        return loss if self.hparams.memory is None else self.hparams.memory[1].copy_(loss)


@pytest.mark.parametrize("cls", [Reusing, ReturningAnother])
def test_a_loss_whose_memory_is_used_again_keeps_its_value(cls, device):
    def losses(memory):
        brain = make_brain(cls=cls, device=device, grad_accumulation_factor=3, memory=memory, losses=[])
        brain.fit(range(1), loader(make_batches(6)), loader(make_batches(3)))
        return brain.hparams.losses

    assert losses(torch.zeros(2, device=device)) == losses(None)


def test_a_nan_is_seen_even_if_a_later_loss_takes_its_memory(device):
    batches = make_batches(2)
    batches[0] = (*batches[0], "inf loss")
    hparams = {"grad_accumulation_factor": 2, "memory": torch.zeros(1, device=device), "losses": [], "salvage": False}
    assert train([*batches, *make_batches(2)], cls=Reusing, device=device, **hparams).skipped_steps == 1


def mixed_halves(device, layers=2):
    torch.manual_seed(0)
    dtypes = itertools.islice(itertools.cycle([torch.bfloat16, torch.float16]), layers)
    model = nn.ModuleList(nn.Conv2d(2, 3, 2, dtype=dtype) for dtype in dtypes).to(device)
    model[0].to(memory_format=torch.channels_last)
    return list(model.parameters())


def give_gradients(parameters):
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)


@pytest.mark.parametrize("bucket", [2**24, 25])
def test_master_weights_are_fp32_copies_that_follow_what_is_written_to_the_model(bucket, device):
    parameters = mixed_halves(device, layers=4)
    copies = [nn.Parameter(each.detach().float()) for each in parameters]
    optimizer, reference = MasterWeights(SGD)(parameters), SGD(copies)
    for value in (float("nan"), 0.5, -float("inf")):
        give_gradients(parameters)
        for parameter, copy in zip(parameters, copies, strict=True):
            copy.grad = parameter.grad.float()
            parameter.data[1] = copy.data[1] = value
        with mock.patch("brain_core.update.masters._BUCKET", bucket):
            optimizer.step()
        optimizer.zero_grad()
        reference.step()
        rounded = [copy.to(parameter.dtype) for parameter, copy in zip(parameters, copies, strict=True)]
        actual = [parameters, optimizer.state_dict()["master_weights"]]
        torch.testing.assert_close(actual, [rounded, copies], rtol=0, atol=0, equal_nan=True)


@only_stand_in
def test_master_weights_launch_no_more_kernels_for_more_parameters(device):
    def launches(layers):
        optimizer = MasterWeights(ADAM)(parameters := mixed_halves(device, layers))
        for _ in range(2):
            optimizer.zero_grad()
            give_gradients(parameters)
            with stand_in.recording() as record:
                optimizer.step()
        assert not record.reads
        return len(record.kernels)

    assert launches(50) == launches(4)
