"""A fit_batch of the user's own."""

from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Brain, Checkpointer, Stage, TrainingDiverged
from tests.tasks import (
    DECAY,
    NAN,
    SGD,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    state_of,
    train,
    warnings_in,
    with_fault,
)


def gan_modules():
    torch.manual_seed(0)
    return {"g": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "d": mlp()}


def d_loss(modules, real, fake):
    return (modules["d"](real).float() - 1).square().mean() + modules["d"](fake.detach()).float().square().mean()


def g_loss(modules, fake, fault):
    return faulty_loss(modules["d"](fake), (None, torch.ones(len(fake), 1), fault))


class Gan(Brain):
    """Batches are (real, noise, the generator's fault)."""

    def init_optimizers(self):
        self.optimizers_dict = {name: SGD(module.parameters()) for name, module in self.modules.items()}
        self.outcomes = []

    def fit_batch(self, batch):
        real, noise, fault = batch
        with self.training_ctx:
            fake = self.modules.g(noise)
            critic = d_loss(self.modules, real, fake)
        self.backward(critic)
        first = self.should_step and self.optimizers_step(["d"])
        self.modules.d.requires_grad_(False)
        with self.training_ctx:
            loss = g_loss(self.modules, fake, fault)
        self.backward(loss)
        self.modules.d.requires_grad_(True)
        self.outcomes.append((first, self.should_step and self.optimizers_step("g")))
        return loss


def gan_batches(faults):
    return [(x + 1, x, fault) for (x, _), fault in zip(make_batches(len(faults)), faults, strict=True)]


def fit_gan(batches, **settings):
    brain = Gan(gan_modules(), run_opts={"device": "cpu", "max_grad_norm": None, **settings})
    brain.fit(range(1), loader(batches), progressbar=False)
    return brain


def test_a_gan_is_guarded_for_each_optimizer():
    batches = gan_batches(["", "nan gradient", "", "inf loss", ""])
    modules = nn.ModuleDict(gan_modules())
    optimizers = {name: SGD(module.parameters()) for name, module in modules.items()}
    for real, noise, fault in batches:
        statistics = state_of(modules.g[1])
        fake = modules.g(noise)
        modules.zero_grad()
        d_loss(modules, real, fake).backward()
        optimizers["d"].step()
        if fault:
            modules.g[1].load_state_dict(statistics)
        else:
            g_loss(modules, fake, "").backward()
            optimizers["g"].step()

    brain = fit_gan(batches)
    assert_same(brain.modules, modules)
    assert brain.outcomes == [(True, not fault) for *_, fault in batches]
    assert (brain.optimizer_step, brain.skipped_steps) == (5, 2)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_healthy_discriminator_does_not_excuse_a_nan_generator(precision, factor):
    faults = (["inf loss"] + [""] * (factor - 1)) * 6
    with pytest.raises(TrainingDiverged, match="at step 4 for g: the loss is inf"):
        fit_gan(gan_batches(faults), precision=precision, grad_accumulation_factor=factor)


def test_a_skipped_discriminator_leaves_the_generators_graph_usable():
    batches = gan_batches(["", "", ""])
    batches[1][0][0, 0] = NAN
    brain = fit_gan(batches)
    assert brain.outcomes == [(True, True), (False, True), (True, True)]
    assert all(tensor.isfinite().all() for tensor in brain.modules.state_dict().values())


def test_two_updates_can_share_one_scaled_backward_pass():
    class Split(Regressor):
        def init_optimizers(self):
            first, *rest = self.modules.parameters()
            self.optimizers_dict = {"first": SGD([first]), "rest": SGD(rest)}

    class OneByOne(Split):
        def optimizers_step(self):
            return all([super().optimizers_step("first"), super().optimizers_step("rest")])

    settings = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=4, growth_interval=1)}
    batches = make_batches(5)
    batches[2] = with_fault(batches[2], "inf loss")
    assert_same(train(batches, cls=OneByOne, **settings).modules, train(batches, cls=Split, **settings).modules)


class Raw(Regressor):
    def loss_of(self, batch):
        with self.training_ctx:
            return self.compute_objectives(self.compute_forward(batch, Stage.TRAIN), batch, Stage.TRAIN)

    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        self.scaler.scale(loss).backward()
        if self.hparams.unscale:
            self.scaler.unscale_(self.optimizer)
        self.optimizers_step()
        return loss.item()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("unscale", [False, True])
def test_optimizers_step_works_after_a_raw_backward(precision, unscale):
    batches = make_batches(8)
    dirty = [*batches[:4], with_fault(batches[0], "nan input"), with_fault(batches[0], "inf loss"), *batches[4:]]
    brain, clean = train(dirty, cls=Raw, precision=precision, unscale=unscale), train(batches, precision=precision)
    assert_same(brain.modules, clean.modules)
    assert brain.scaler.state_dict() == clean.scaler.state_dict()


class Unscaled(Raw):
    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        self.check_loss_isfinite(loss)
        loss.backward()
        self.optimizers_step()
        return loss


def test_check_loss_isfinite_has_the_update_skipped():
    batches = make_batches(3)
    assert_same(train([with_fault(batches[0], "inf loss"), *batches], cls=Unscaled).modules, train(batches).modules)


def test_gradients_that_were_never_scaled_are_refused_in_fp16():
    with pytest.raises(RuntimeError, match="not scaled"):
        train(make_batches(1), cls=Unscaled, precision="fp16")


class SelfStepping(Raw):
    def fit_batch(self, batch):
        loss = self.loss_of(batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def test_code_that_steps_by_itself_is_warned_once_scheduled_and_checkpointed(caplog, tmp_path):
    batches = make_batches(4)
    for epochs in (1, 2):
        caplog.clear()
        brain = train(
            batches, cls=SelfStepping, epochs=epochs, checkpointer=Checkpointer(tmp_path), scheduler_factory=DECAY
        )
        assert sum("unguarded" in line for line in warnings_in(caplog)) == 1
    assert_same(brain.modules.model, plain_loop(batches, epochs=2, schedule=DECAY)[0])
    assert brain.optimizer_step == 8


def test_code_that_steps_by_itself_still_has_patience():
    with pytest.raises(TrainingDiverged, match="at step 4"):
        train([with_fault(make_batches(1)[0], "nan input")] * 9, cls=SelfStepping)


def test_an_optimizer_that_needs_a_closure_can_be_stepped_by_hand():
    class Closing(Raw):
        def fit_batch(self, batch):
            def closure():
                self.zero_grad()
                loss = self.loss_of(batch)
                loss.backward()
                return loss

            return self.optimizer.step(closure)

    assert train(make_batches(2), opt_class=torch.optim.LBFGS, cls=Closing).optimizer_step == 2


def test_fit_batch_is_guarded_in_a_loop_of_the_users_own():
    batches, brain = make_batches(4), make_brain(max_grad_norm=None)
    brain.on_fit_start()
    for batch in [batches[0], with_fault(batches[0], "nan input"), *batches[1:]]:
        brain.fit_batch(batch)
    assert_same(brain.modules.model, plain_loop(batches)[0])


def test_a_frozen_optimizer_keeps_no_stale_gradient():
    class Thawing(Regressor):
        def init_optimizers(self):
            model = self.modules.model
            self.optimizers_dict = {"body": SGD(model[:4].parameters()), "head": SGD(model[4].parameters())}

        def freeze_optimizers(self, optimizers):
            if self.step < 3:
                del optimizers["body"]
            return optimizers

    batches = make_batches(2)
    dirty = [with_fault(batches[0], "nan input"), *batches]
    assert_same(train(dirty[:2], cls=Thawing).modules.model[0], mlp()[0])
    brain = train(dirty, cls=Thawing)
    assert brain.skipped_steps == 1
    assert not torch.equal(brain.modules.model[0].weight, mlp()[0].weight)
