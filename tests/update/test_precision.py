from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from brain_core import Brain, Checkpointer, MasterWeights, ScaleGuard, Stage, TrainingDiverged
from tests.tasks import (
    ADAM,
    SGD,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    train,
    warnings_in,
    with_fault,
)


def amp_loop(batches, dtype, scaler, clip):
    model = mlp(norm=False)
    optimizer = ADAM(model.parameters())
    for batch in batches:
        with torch.autocast("cpu", dtype=dtype):
            loss = faulty_loss(model(batch[0]), batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(("clip", "tolerance"), [(1e3, 0.0), (0.1, 1e-4)])
def test_real_overflow_backs_off_like_torchs_recipe_and_spends_no_patience(clip, tolerance):
    factory = partial(GradScaler, init_scale=2.0**24, growth_interval=3)
    batches, scaler = make_batches(40), factory("cpu")
    model = amp_loop(batches, torch.float16, scaler, clip)
    brain = train(
        batches, mlp(norm=False), precision="fp16", scaler_factory=factory, nonfinite_patience=0, max_grad_norm=clip
    )
    assert brain.skipped_steps > 8
    assert brain.scaler.state_dict() == scaler.state_dict()
    assert_same(brain.modules.model, model, tolerance)


def test_bf16_is_torchs_recipe_with_no_scaler():
    batches = make_batches(10)
    brain = train(batches, mlp(norm=False), precision="bf16", max_grad_norm=None)
    assert not brain.scaler.is_enabled()
    assert_same(brain.modules.model, amp_loop(batches, torch.bfloat16, GradScaler("cpu", enabled=False), 1e9))


def test_each_stage_has_its_own_precision():
    seen = {}

    class Noting(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            seen[stage] = predictions.dtype
            return super().compute_objectives(predictions, batch, stage)

    data = loader(make_batches(1))
    make_brain(cls=Noting, precision="fp16", eval_precision="bf16").fit(range(1), data, data)
    assert seen == {Stage.TRAIN: torch.float16, Stage.VALID: torch.bfloat16}


def test_an_overflow_neither_spends_nor_resets_patience():
    (good,) = make_batches(1)
    nan, overflow = with_fault(good, "nan input"), with_fault(good, "inf gradient")
    with pytest.raises(TrainingDiverged, match="at step 7"):
        train([nan, overflow] * 5, precision="fp16")


@pytest.mark.parametrize(("guards", "step"), [([], 31), ([ScaleGuard(min_scale=1024)], 8)])
def test_a_collapsed_scale_stops_the_run(guards, step):
    brain = make_brain(precision="fp16", guards=guards)
    with pytest.raises(TrainingDiverged, match=f"at step {step}: the loss scale has collapsed"):
        brain.fit(range(1), loader([with_fault(make_batches(1)[0], "nan gradient")] * 200))
    assert_same(brain.modules.model, mlp())


def test_a_retuned_scale_guard_replaces_the_built_in_one():
    bad = [with_fault(make_batches(1)[0], "nan gradient")] * 40
    assert train(make_batches(1) + bad, precision="fp16", guards=[ScaleGuard(min_scale=1e-20)]).skipped_steps == 40


def test_a_scale_that_grows_without_end_warns_once(caplog):
    class Flat(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return predictions.float().sum() * 0

    train(make_batches(30), cls=Flat, precision="fp16", scaler_factory=partial(GradScaler, growth_interval=1))
    assert sum("has grown" in line for line in warnings_in(caplog)) == 1


@pytest.mark.parametrize(
    ("factory", "precision", "enabled"),
    [
        (GradScaler, "fp16", True),
        (partial(GradScaler, init_scale=4), "fp32", False),
        (partial(GradScaler, enabled=True), "bf16", True),
        (partial(GradScaler, "cpu"), "fp16", True),
        (lambda device, enabled: GradScaler(device, enabled=enabled), "fp16", True),
    ],
)
def test_the_factory_gets_the_arguments_that_it_has_not_bound(factory, precision, enabled):
    brain = train(make_batches(2), scaler_factory=factory, precision=precision)
    assert brain.scaler.is_enabled() is enabled


@pytest.mark.parametrize("name", ["init_scale", "growth_interval", "grad_scaler_init_scale", "scaler"])
def test_a_scaler_setting_is_no_run_option(name):
    with pytest.raises(ValueError, match="scaler_factory"):
        Brain(run_opts={name: 2})


def test_a_resume_restores_the_scale_but_not_the_settings(tmp_path):
    def run(epochs, **settings):
        factory = partial(GradScaler, **settings)
        checkpointer = Checkpointer(tmp_path)
        return train(
            make_batches(5), epochs=epochs, precision="fp16", scaler_factory=factory, checkpointer=checkpointer
        )

    run(1, init_scale=8, growth_interval=100)
    scaler = run(2, init_scale=1, growth_interval=3).scaler
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (32, 3)


def test_fp16_weights_are_refused_with_the_fix():
    with pytest.raises(ValueError, match="MasterWeights"):
        train(make_batches(1), mlp().half(), precision="fp16")


class HalfRegressor(Regressor):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0].to(self.modules.model.weight.dtype))


def one_weight(dtype):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model.to(dtype)


TINY_STEPS = partial(torch.optim.SGD, lr=1e-4)
TOWARDS_TWO = [(torch.ones(1, 1), torch.full((1, 1), 2.0))] * 300


@pytest.mark.parametrize(("dtype", "precision"), [(torch.bfloat16, "fp32"), (torch.float16, "fp16")])
def test_master_weights_learn_from_updates_too_small_for_the_model(dtype, precision):
    alone = train(TOWARDS_TWO, one_weight(dtype), TINY_STEPS, cls=HalfRegressor)
    assert alone.modules.model.weight.item() == 1
    scaler = partial(GradScaler, init_scale=128)
    brain = train(
        TOWARDS_TWO,
        one_weight(dtype),
        MasterWeights(TINY_STEPS),
        HalfRegressor,
        precision=precision,
        scaler_factory=scaler,
    )
    assert brain.modules.model.weight.dtype is dtype
    assert brain.modules.model.weight.item() == pytest.approx(2 - (1 - 2e-4) ** 300, abs=4e-3)


def test_master_weights_are_clipped_in_fp32_checkpointed_and_guarded(tmp_path):
    class Checking(HalfRegressor):
        def clip_gradients(self, parameters, total_norm):
            assert [parameter.grad.dtype for parameter in parameters] == [torch.float32]
            super().clip_gradients(parameters, total_norm)

    def run(epochs, folder):
        batches = [*TOWARDS_TWO[:5], with_fault(TOWARDS_TWO[0], "nan input")]
        arguments = (one_weight(torch.bfloat16), MasterWeights(TINY_STEPS), Checking, Checkpointer(tmp_path / folder))
        return train(batches, *arguments, epochs=epochs, max_grad_norm=0.5).optimizer.param_groups[0]["params"][0]

    run(1, "resumed")
    assert run(2, "resumed").item() == run(2, "whole").item() == pytest.approx(1 + 10 * 0.5e-4, abs=1e-6)


def test_weights_loaded_after_the_masters_were_made_are_not_overwritten():
    model = one_weight(torch.bfloat16)
    optimizer = MasterWeights(partial(torch.optim.SGD, lr=0.5))(model.parameters())
    model.load_state_dict({"weight": torch.full((1, 1), 8.0)})
    model.weight.sum().backward()
    optimizer.step()
    assert model.weight.item() == 7.5


def test_scattered_bad_gradients_never_collapse_the_scale(caplog):
    batches = make_batches(2)
    brain = train([batches[0], with_fault(batches[1], "nan gradient")] * 40, precision="fp16")
    assert (brain.scaler.get_scale(), brain.global_step) == (1.0, 80)
    assert any("not finite even at loss scale 1," in line for line in warnings_in(caplog))


def test_the_autocast_context_can_be_entered_inside_itself():
    class Nesting(Regressor):
        def compute_forward(self, batch, stage):
            with self.training_ctx:
                return super().compute_forward(batch, stage)

    train(make_batches(2), cls=Nesting, precision="bf16")
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    ("factory", "error"),
    [
        (lambda: torch.amp.GradScaler("cpu"), "must take the keywords device and enabled"),
        (partial(torch.amp.GradScaler, "mps"), "for mps, but the device is cpu"),
    ],
)
def test_a_scaler_factory_that_cannot_serve_is_refused(factory, error):
    with pytest.raises((TypeError, ValueError), match=error):
        make_brain(precision="fp16", scaler_factory=factory)


def test_a_frozen_parameter_gets_its_master_when_it_thaws():
    def build():
        model = mlp(norm=False).bfloat16()
        model[0].requires_grad_(False)
        return model, MasterWeights(SGD)(model.parameters())

    def masters(optimizer):
        return optimizer.state_dict()["master_weights"]

    model, optimizer = build()
    assert [master is None for master in masters(optimizer)] == [True, True, False, False]
    model.requires_grad_(True)(make_batches(1)[0][0].bfloat16()).sum().backward()
    optimizer.step()
    assert all(master.dtype is torch.float32 for master in masters(optimizer))

    resumed = build()[1]
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(masters(resumed), masters(optimizer))
    assert_same(resumed, optimizer)
