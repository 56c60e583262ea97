import random
from functools import partial

import pytest
import torch
from torch import nn

from tests.tasks import (
    ADAM,
    SGD,
    Regressor,
    assert_same,
    faulty_loss,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    with_fault,
)


def windows(batches, size):
    return [joined(batches[start : start + size]) for start in range(0, len(batches), size)]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sized", [True, False])
def test_unequal_batches_and_a_short_last_window_equal_big_batches(seed, sized):
    draw = random.Random(seed)
    factor = draw.randint(2, 4)
    batches = make_batches([draw.randint(1, 30) for _ in range(3 * factor + draw.randint(1, factor - 1))])
    model, *_ = plain_loop(windows(batches, factor), mlp(norm=False), SGD, clip=0.5)
    brain = make_brain(mlp(norm=False), SGD, grad_accumulation_factor=factor, max_grad_norm=0.5)
    brain.fit(range(1), loader(batches) if sized else iter(batches))
    assert_same(brain.modules.model, model, 1e-6)
    assert brain.global_step == brain.optimizer_step == 4


def test_equal_batches_give_the_bits_of_dividing_the_loss():
    batches, model = make_batches(9), mlp()
    optimizer = ADAM(model.parameters())
    for step, batch in enumerate(batches, 1):
        (faulty_loss(model(batch[0]), batch) / 3).backward()
        if step % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(train(batches, grad_accumulation_factor=3, max_grad_norm=None).modules.model, model)


class Tagger(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        return nn.functional.cross_entropy(predictions.flatten(0, 1).float(), batch[1].flatten())

    def batch_weight(self, batch):
        return (batch[1] >= 0).sum()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3)])
def test_token_counts_as_weights_equal_one_big_batch(precision, tolerance):
    torch.manual_seed(0)
    batches = []
    for kept in (9000, 300, 20_000, 5000):
        labels = torch.randint(3, (2, 10_000))
        labels.view(-1)[kept:] = -100
        batches.append((torch.randn(2, 10_000, 4) + labels.clamp(0)[..., None], labels))

    def run(data, **settings):
        torch.manual_seed(0)
        return train(data, nn.Linear(4, 3), SGD, Tagger, **settings)

    scaler = partial(torch.amp.GradScaler, init_scale=4096)
    brain = run(batches, grad_accumulation_factor=2, precision=precision, scaler_factory=scaler)
    assert brain.skipped_steps == 0
    assert_same(brain.modules.model, run(windows(batches, 2)).modules.model, tolerance)


def test_one_bad_micro_batch_drops_its_whole_window():
    batches = make_batches(6)
    dirty = [*batches[:2], with_fault(batches[2], "inf loss"), *batches[3:]]
    brain = train(dirty, grad_accumulation_factor=2, salvage=False)
    assert_same(brain.modules.model, train(batches[:2] + batches[4:], grad_accumulation_factor=2).modules.model)


def test_the_next_batch_is_never_fetched_early():
    order = []

    class Noting(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            order.append("trained")

    def stream():
        for batch in make_batches(3):
            order.append("fetched")
            yield batch

    make_brain(cls=Noting, grad_accumulation_factor=2).fit(range(1), stream())
    assert order == ["fetched", "trained"] * 3


def test_a_batch_without_weight_counts_for_nothing():
    class Tagger(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return nn.functional.cross_entropy(predictions, batch[1])

        def batch_weight(self, batch):
            return (batch[1] != -100).sum()

    def run(batches, factor):
        torch.manual_seed(0)
        brain = train(batches, nn.Linear(4, 3), SGD, cls=Tagger, grad_accumulation_factor=factor)
        return brain.modules, brain.evaluate(loader(batches))

    (first, _), (second, _) = make_batches(2)
    batches = [(first, torch.arange(6) % 3), (second, torch.full((6,), -100))]
    (model, loss), (expected, expected_loss) = run(batches, 2), run([joined(batches)], 1)
    assert_same(model, expected, 1e-6)
    assert loss == pytest.approx(expected_loss)


def test_lists_of_examples_are_weighted_by_their_length():
    class Ragged(Regressor):
        def compute_forward(self, batch, stage):
            return torch.stack([example.mean() for example in batch])

        def compute_objectives(self, predictions, batch, stage):
            return predictions.mean()

    examples = [*(torch.zeros(100 + index, 4) for index in range(32)), torch.ones(150, 4)]
    loss = make_brain(cls=Ragged).evaluate(examples, test_loader_kwargs={"batch_size": 8, "collate_fn": list})
    assert loss == pytest.approx(1 / 33)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_parameter_that_is_listed_twice_is_corrected_and_clipped_once(names):
    class Twice(Regressor):
        def init_optimizers(self):
            parameters = list(self.modules.parameters()) * (2 // len(names))
            self.optimizers_dict = {name: torch.optim.SGD(parameters, lr=0.05) for name in names}

    batches = make_batches(1)
    for clip in (None, 0.01):
        brain = train(batches, cls=Twice, grad_accumulation_factor=4, max_grad_norm=clip)
        expected = plain_loop(batches, opt_class=lambda parameters: torch.optim.SGD(parameters, lr=0.1), clip=clip)
        assert_same(brain.modules.model, expected[0], 1e-6)
