"""Guards, rollback, salvage and the diagnosis, on an accelerator."""

import contextlib
import gc
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import EMA, Guard, MasterWeights, Rollback, Salvage, SpikeGuard, TrainingDiverged, Verdict
from tests.accelerator import stand_in
from tests.accelerator.test_step import logged, on
from tests.recovery.salvage import text
from tests.tasks import ADAM, FAULTS, SGD, assert_same, loader, make_batches, make_brain, mlp, train, with_fault


def tensors_of(brain):
    """All but Adam's counts of steps, which torch keeps on the host."""
    moments = [each for state in brain.optimizer.state.values() for key, each in state.items() if key != "step"]
    return [*brain.modules.state_dict().values(), *moments]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_bad_steps_leave_no_trace(precision, device):
    batches, scaler = make_batches(len(FAULTS) + 1), partial(torch.amp.GradScaler, init_scale=256.0)
    # Those of the gradient would rightly lower the scale.
    faults = [fault for fault in FAULTS if precision != "fp16" or "gradient" not in fault]
    dirty = list(batches)
    for index, fault in enumerate(faults):
        dirty.insert(2 * index + 1, with_fault(batches[index], fault))
    clean, dirty = (train(it, device=device, precision=precision, scaler_factory=scaler) for it in (batches, dirty))
    assert (clean.skipped_steps, dirty.skipped_steps) == (0, len(faults))
    assert_same(tensors_of(dirty), tensors_of(clean))


def test_an_overflow_lowers_the_scale_as_in_a_plain_loop(device):
    batches, model = make_batches(10), mlp(norm=False).to(device)
    factory = partial(torch.amp.GradScaler, init_scale=2.0**20)
    optimizer, scaler = SGD(model.parameters()), factory(device)
    for inputs, targets in on(device, batches):
        with torch.autocast(device, torch.float16):
            loss = nn.functional.mse_loss(model(inputs).float(), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    hparams = {"device": device, "precision": "fp16", "scaler_factory": factory, "max_grad_norm": None}
    brain = train(batches, mlp(norm=False), SGD, **hparams)
    assert 0 < brain.optimizer_step < 10
    assert brain.scaler.get_scale() == scaler.get_scale()
    assert_same(brain.modules.model, model)


def test_a_spike_is_skipped(device):
    batches = make_batches(1) * 23
    spike = (batches[0][0], batches[0][1] + 1000)
    clean, dirty = (
        train(each, device=device, guards=[SpikeGuard()]) for each in (batches, [*batches[:22], spike, *batches[22:]])
    )
    assert dirty.skipped_steps == 1
    assert_same(tensors_of(dirty), tensors_of(clean))


def test_lasting_faults_stop_the_run_with_a_diagnosis(device, tmp_path):
    batches, model = make_batches(8), mlp(dropout=0.2)
    brain = make_brain(model, device=device, output_folder=tmp_path)
    with pytest.raises(TrainingDiverged, match="first appear in the input"):
        brain.fit(range(1), loader([*batches[:2], *(with_fault(each, "nan input") for each in batches[2:])]))
    assert_same(tensors_of(brain), tensors_of(train(batches[:2], mlp(dropout=0.2), device=device)))


class AlarmOnce(Guard):
    def check(self, record):
        return Verdict.alarm("made up", since=27) if record.step == 27 else Verdict.apply()


@pytest.mark.parametrize(("on_disk", "half"), [(False, False), (True, False), (False, True)])
def test_a_rollback_goes_back_to_the_bits_of_its_snapshot_and_trains_on(on_disk, half, device, tmp_path):
    def run(count, **hparams):
        ema, dtype = EMA(decay=0.5), torch.bfloat16 if half else torch.float32
        batches = [(inputs.to(dtype), targets) for inputs, targets in make_batches(count)]
        model, opt_class = mlp().to(dtype), MasterWeights(ADAM) if half else ADAM
        brain = train(batches, model, opt_class, device=device, callbacks=[ema], **hparams)
        return brain, tensors_of(brain), {name: each.to(device) for name, each in ema.state_dict()["averages"].items()}

    def rolled_back(count):
        recovery = Rollback(interval=10, on_disk=on_disk)
        return run(count, guards=[AlarmOnce()], recovery=recovery, output_folder=tmp_path / str(count))

    assert_same(rolled_back(27)[1:], run(20)[1:])
    brain, tensors, _ = rolled_back(29)
    assert brain.optimizer.state_dict()["state"][0]["step"] == 22
    assert {each.device.type for each in tensors} == {device}


def test_salvage_gives_the_run_without_the_bad_examples(device, tmp_path):
    data, bad = text.examples(64, share=[3, 20, 21, 50])
    brain = text.fit(text.speller(device=device, output_folder=tmp_path), data, 16)
    reference = text.speller(device=device, salvage=False)
    reference.fit(range(1), loader([data[rows] for rows in text.filtered(data, bad, 16)]))
    assert (brain.skipped_steps, len(text.listed(tmp_path))) == (0, len(bad))
    assert_same(brain.modules, reference.modules)


@contextlib.contextmanager
def little_memory(device, room):
    """The device's own allocator fails beyond this many more bytes."""
    if device == stand_in.NAME:
        with stand_in.memory.limited(room):
            yield
        return
    gc.collect()  # What is freed later would add to the room.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


class Hungry(nn.Module):
    """Takes ``size`` bytes for each example, for a moment."""

    def __init__(self, size, when):
        super().__init__()
        self.size, self.when = size, when

    def forward(self, inputs):
        if self.when == "forward":
            inputs.new_empty(len(inputs), self.size // 4)
        # The gradient of a slice is as large as the whole, which in the forward pass is only a view.
        return inputs[..., None].expand(-1, -1, self.size // inputs[0].nbytes)[..., 0]


@pytest.mark.parametrize("when", ["forward", "backward"])
def test_a_batch_that_runs_out_of_memory_gives_the_whole_batchs_update(when, device, tmp_path):
    size = 2**16 if device == stand_in.NAME else 2**26
    data, model = text.examples(48)[0], text.network(norm=False, dropout=0.0)
    whole = text.fit(text.speller(text.network(norm=False, dropout=0.0), device=device), data, 16)
    model[3] = Hungry(size, when)
    brain = text.speller(model, device=device, salvage=Salvage(), output_folder=tmp_path)
    with little_memory(device, 12 * size):
        with pytest.raises(torch.OutOfMemoryError):
            text.fit(text.speller(model, device=device, salvage=False), data, 16)
        text.fit(brain, data, 16)
    assert logged(tmp_path, "train/stage_loss") == pytest.approx([whole.avg_train_loss], rel=1e-4)
    assert_same(brain.modules, whole.modules, tolerance=1e-4)
