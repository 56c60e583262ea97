"""A fit_batch of the user's own that leaves the stepping to optimizers_step."""

from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Brain, Stage, TrainingDiverged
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
    batches[1][0][:, 0] = NAN  # In every example, so that none can be salvaged.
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


def test_a_skip_undoes_all_the_batches_of_a_hand_made_accumulation():
    class EveryOther(Raw):
        def fit_batch(self, batch):
            self.backward(loss := self.loss_of(batch))
            if self.step % 2 == 0:
                self.optimizers_step()
            return loss

    batches = make_batches(4)
    bad = with_fault(batches[0], "nan input")
    dirty = [bad, batches[0], *batches[:2], bad, batches[1], *batches[2:], bad]
    brain = train(dirty, cls=EveryOther)
    assert_same(brain.modules, train(batches, cls=EveryOther).modules)
    assert brain.skipped_steps == 2


class Guarded(Raw):
    def fit_batch(self, batch):
        self.backward(loss := self.loss_of(batch))
        self.optimizers_step()
        return loss


@pytest.mark.parametrize("bad_at", [0, 2])
def test_a_hand_written_fit_batch_is_guarded_in_a_loop_of_the_users_own(bad_at):
    batches, brain = make_batches(4), make_brain(cls=Guarded, max_grad_norm=None)
    brain.on_fit_start()
    for batch in [*batches[:bad_at], with_fault(batches[0], "nan input"), *batches[bad_at:]]:
        brain.fit_batch(batch)
    assert_same(brain.modules.model, plain_loop(batches)[0])


@pytest.mark.parametrize("bad_at", [0, 2])
def test_backward_and_optimizers_step_are_guarded_in_a_loop_of_the_users_own(bad_at):
    batches, brain = make_batches(4), make_brain(max_grad_norm=None)
    brain.on_fit_start()
    for batch in [*batches[:bad_at], with_fault(batches[0], "nan input"), *batches[bad_at:]]:
        brain.backward(faulty_loss(brain.modules.model(batch[0]), batch))
        brain.optimizers_step()
    assert_same(brain.modules.model, plain_loop(batches)[0])


def test_a_skip_leaves_an_earlier_update_of_the_same_batch_whole():
    class Chunked(Guarded):
        def fit_batch(self, chunks):
            return sum(Guarded.fit_batch(self, chunk) for chunk in chunks)

    batches = make_batches(3)
    brain = train([batches[:2], [batches[2], with_fault(batches[0], "nan input")]], cls=Chunked, max_grad_norm=None)
    assert_same(brain.modules.model, plain_loop(batches)[0])


def test_a_skipped_discriminator_leaves_the_buffers_of_the_generators_graph_alone():
    class Counting(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("calls", torch.ones(()))

        def forward(self, x):
            return super().forward(x) * self.calls.add_(1)

    def modules():
        return {"d": mlp(norm=False), "g": Counting()}

    [(real, noise, _)], expected = gan_batches([""]), modules()
    g_loss(expected, expected["g"](noise), "").backward()
    SGD(expected["g"].parameters()).step()
    brain = Gan(modules(), run_opts={"device": "cpu", "max_grad_norm": None})
    brain.fit(range(1), loader([(real * NAN, noise, "")]), progressbar=False)
    assert_same(brain.modules, nn.ModuleDict(expected))


def test_a_gan_accumulates_to_the_update_of_one_big_batch():
    def update(batches, factor):
        brain = Gan({"d": mlp(norm=False), "g": nn.Linear(4, 4)}, run_opts={"grad_accumulation_factor": factor})
        brain.fit(range(1), loader(batches), progressbar=False)
        return brain.modules.d

    batches = gan_batches([""] * 3)
    real, noise, _ = zip(*batches, strict=True)
    assert_same(update(batches, 3), update([(torch.cat(real), torch.cat(noise), "")], 1), 1e-6)


def test_buffers_are_guarded_while_every_optimizer_is_frozen(caplog):
    class Frozen(Regressor):
        def freeze_optimizers(self, optimizers):
            return {}

    batches = make_batches(3)
    dirty = [batches[0], with_fault(batches[0], "nan input"), *batches[1:]]
    assert_same(train(dirty, cls=Frozen).modules, train(batches, cls=Frozen).modules)
    assert warnings_in(caplog)[0].startswith("Skipped step 2")


def test_an_early_return_does_not_leak_its_window_into_the_next():
    norms = []

    class Leaving(Regressor):
        def fit_batch(self, batch):
            return 0.0 if self.step == 2 else super().fit_batch(batch)

        def clip_gradients(self, parameters, total_norm):
            norms.append(total_norm)

    train(make_batches(1) * 4, opt_class=partial(SGD, lr=0), cls=Leaving, grad_accumulation_factor=2)
    norm = plain_loop(make_batches(1))[3][0]
    assert norms == pytest.approx([norm / 2, norm])


def test_the_end_of_a_stream_steps_only_the_optimizers_that_have_gradients():
    class CriticOnly(Gan):
        def fit_batch(self, batch):
            self.backward(loss := d_loss(self.modules, batch[0], batch[1]))
            if self.should_step:
                self.optimizers_step("d")
            return loss

    brain = CriticOnly(gan_modules(), hparams={"grad_accumulation_factor": 2, "scheduler_factory": DECAY})
    brain.fit(range(1), iter(gan_batches([""] * 3)), progressbar=False)
    rates = {name: optimizer.param_groups[0]["lr"] for name, optimizer in brain.optimizers_dict.items()}
    assert rates == pytest.approx({"g": 0.05, "d": 0.05 * 0.95**2})


def test_a_skip_clears_an_optimizer_that_a_hook_steps():
    class Extra(Regressor):
        def init_optimizers(self):
            self.optimizer, self.head = SGD(self.modules.model[0].parameters()), SGD(self.modules.model[4].parameters())

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if should_step:
                self.head.step()
                self.head.zero_grad()

    batches = make_batches(3)
    dirty = [with_fault(batches[0], "nan input"), *batches]
    assert_same(train(dirty, cls=Extra).modules, train(batches, cls=Extra).modules)


def test_a_fit_batch_that_never_steps_is_warned(caplog):
    class Forgetful(Raw):
        def fit_batch(self, batch):
            self.backward(loss := self.loss_of(batch))
            return loss

    train(make_batches(3), cls=Forgetful)
    assert any("never optimizers_step" in line for line in warnings_in(caplog))


def test_a_model_outside_the_modules_is_warned_of(caplog):
    class Astray(Regressor):
        def compute_forward(self, batch, stage):
            return self.hparams.other(batch[0])

    train(make_batches(3), cls=Astray, other=mlp())
    assert sum("No parameter of the optimizer has a gradient" in line for line in warnings_in(caplog)) == 1


def test_a_backward_pass_from_a_stage_hook_takes_no_window_of_the_fit():
    class Decaying(Regressor):
        def on_stage_start(self, stage, epoch=None):
            self.backward(0 * self.modules.model[0].weight.sum())

    brain = train(make_batches(3), cls=Decaying, max_grad_norm=None)
    assert brain.global_step == 3
    assert_same(brain.modules.model, plain_loop(make_batches(3))[0])
