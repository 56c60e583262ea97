"""Sound programs that were written, with sight of the checks, to raise a false alarm or to come to harm."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

from benchmarks.checks.catalogue import tasks
from benchmarks.checks.runs import run
from brain_core import Brain, Stage
from tests.ranks import run_ranks
from tests.tasks import ADAM, loader, make_batches, mlp


def program(loss, model=mlp, batches=lambda seed: make_batches(12, seed), before=None, **hparams):
    """``loss(model, batch, brain)`` is the whole step."""

    class Learner(Brain):
        def compute_forward(self, batch, stage):
            return loss(self.modules.model, batch, self)

        def compute_objectives(self, predictions, batch, stage):
            return predictions

        def on_fit_batch_start(self, batch, should_step):
            if before:
                before(self)

    def fit(settings):
        torch.manual_seed(0)
        brain = Learner({"model": model()}, ADAM, {**hparams, **settings})
        brain.fit(range(2), loader(batches(1)), loader(batches(2)[:2]))
        return brain

    return fit


def squared_error(model, batch, brain):
    return F.mse_loss(model(batch[0]), batch[1])


def biased_attention(model, batch, brain):
    keys = model(batch[0]).view(6, 2, 6, 4)
    return (
        F.scaled_dot_product_attention(keys[:, :, 3:], keys, keys, attn_mask=causal_lower_right(3, 6)).square().mean()
    )


def scripted_for_validation(model, batch, brain):
    return squared_error(model if model.training else torch.jit.script(model), batch, brain)


def as_many_quantiles_as_examples(model, batch, brain):
    return (model(batch[0])[:, None] - batch[1].expand(6, 6)[:, :, None]).abs().mean()


def perturbed(model, batch, brain):
    return F.mse_loss(model(batch[0] + nn.Parameter(torch.zeros(6, 4))), batch[1])


def gated(model, batch, brain):
    return F.mse_loss((model(batch[0]).sigmoid().softmax(1) * batch[0]).sum(1, keepdim=True), batch[1])


def balanced(model, batch, brain):
    first = squared_error(model, batch, brain)
    second = model(batch[0]).abs().mean()
    return first + second / (first.detach() + second)


def own_generator(model, batch, brain):
    return F.mse_loss(model(batch[0] + torch.randn(4, generator=torch.Generator().manual_seed(brain.step))), batch[1])


def noise_levels(seed):
    """Training draws a level for each example, and validation has one."""
    levels = [10 ** (torch.rand(16, 1) * 3 - 2) if seed == 1 else 0.1 for _ in range(12)]
    return [(level * torch.randn(16, 32), torch.randn(16, 1)) for level in levels]


def spelling(seed):
    texts = torch.randint(1, tasks.VOCABULARY, (12, 16, 12))
    return [(text.where(torch.rand(text.shape) < 0.95, 1), text) for text in texts]


SOUND = {
    "a mask that is a subclass of Tensor": program(biased_attention, lambda: nn.Linear(4, 48)),
    "scripted in validation": program(scripted_for_validation, lambda: mlp(norm=False, dropout=0.1)),
    "as many quantiles as examples": program(as_many_quantiles_as_examples, lambda: nn.Linear(4, 6)),
    "an adversarial perturbation": program(perturbed),
    "a gate": program(gated, lambda: nn.Linear(4, 4)),
    "a weighting that follows the losses": program(balanced),
    "a lazy layer and a generator of its own": program(own_generator, lambda: nn.LazyLinear(1)),
    "noise of many levels": program(squared_error, lambda: nn.Linear(32, 1), noise_levels),
    "a causal speller": program(
        lambda model, batch, _: tasks.token_loss(model(batch[0]), batch[1]), tasks.LanguageModel, spelling
    ),
    "statistics frozen after two steps": program(
        squared_error, before=lambda brain: brain.modules.model.train(brain.optimizer_step < 2)
    ),
    "other trainers' defaults": program(
        squared_error, max_steps=9, mixed_precision="no", gradient_clip_val=0, val_check_interval=1.0
    ),
}


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("name", SOUND)
def test_it_is_left_alone(name, debug):
    checked = run(SOUND[name], debug=debug)
    assert checked.findings == {}
    assert checked.has_the_bits_of(run(SOUND[name], debug=debug, checks=False))


def test_validation_frees_each_activation_at_once():
    most = []

    def loss(model, batch, brain):
        values = batch[0]
        alive = weakref.WeakValueDictionary()
        for depth in range(8):
            values = alive[depth] = F.dropout(values + 1, 0.1, model.training)
        most.append(0 if model.training else len(alive))
        return F.mse_loss(model(values), batch[1])

    gc.disable()
    try:
        run(program(loss))
    finally:
        gc.enable()
    assert max(most) == 1


def train_a_long_chain(rank):
    class Chained(Brain):
        def compute_forward(self, batch, stage):
            values = self.modules.model(batch[0]).sum()
            for _ in range(200_000 if stage is Stage.TRAIN else 0):
                values = -values
            return values

        def compute_objectives(self, predictions, batch, stage):
            return predictions

    brain = Chained({"model": mlp()}, ADAM, {"device": "cpu", "noprogressbar": True})
    brain.fit(range(1), loader(make_batches(1)))
    return brain.optimizer_step


def test_a_graph_that_is_too_deep_to_walk_does_not_crash_the_process():
    assert run_ranks(train_a_long_chain, 1) == [1]
