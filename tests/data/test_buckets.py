import numpy as np
import pytest
import torch

from brain_core import Brain, BucketBatchSampler, Checkpointer, EpochCounter, PaddedBatch, seed_everything
from tests.ranks import run_ranks

LENGTHS = np.random.default_rng(0).integers(5, 30, size=68).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_has_every_example_once_within_the_budget_in_len_batches(seed):
    draws = np.random.default_rng(seed)
    lengths = draws.lognormal(size=draws.integers(1, 400)).round(seed % 3)
    budget = draws.uniform(1, 60)
    sampler = BucketBatchSampler(lengths, budget, shuffle=seed % 4 > 0)
    for _ in range(2):
        promised, batches = len(sampler), list(sampler)
        assert len(batches) == promised and all(batches)
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(len(batch) * lengths[batch].max() <= budget or len(batch) == 1 for batch in batches)


def test_batches_are_nearly_full_and_hold_little_padding():
    lengths = np.random.default_rng(0).uniform(1, 20, size=5000)
    batches = list(BucketBatchSampler(lengths, 200))
    assert lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches) > 0.93
    assert lengths.sum() / (200 * len(batches)) > 0.88


def test_the_seed_decides_the_batches_and_each_epoch_has_others():
    sampler = BucketBatchSampler(np.random.default_rng(0).uniform(1, 2, size=500), 10)
    torch.manual_seed(0)
    first, second = list(sampler), list(sampler)
    torch.manual_seed(0)
    assert list(sampler) == first
    assert len(set(map(frozenset, first)) & set(map(frozenset, second))) < len(first) / 10
    assert [len(batch) for batch in first] != sorted(map(len, first))


def test_without_shuffling_the_longest_come_first_and_nothing_is_drawn():
    state = torch.get_rng_state()
    assert list(BucketBatchSampler(torch.tensor([1, 4, 2, 3, 1]), 8, shuffle=False)) == [[1, 3], [2, 0, 4]]
    assert torch.equal(torch.get_rng_state(), state)


def test_rounding_does_not_cost_a_place():
    assert len(BucketBatchSampler([0.1] * 3, 0.3)) == 1


def test_an_example_over_the_budget_is_kept_alone_with_a_warning(caplog):
    assert list(BucketBatchSampler([1, 50, 1], 10, shuffle=False)) == [[1], [0, 2]]
    assert "example 1, at 50" in caplog.text


@pytest.mark.parametrize(
    ("lengths", "budget", "message"),
    [([1], 0, "budget"), ([1], np.nan, "budget"), ([1, -1], 5, "example 1"), ([np.nan], 5, "example 0")],
)
def test_impossible_numbers_are_refused(lengths, budget, message):
    with pytest.raises(ValueError, match=message):
        BucketBatchSampler(lengths, budget)


@pytest.mark.parametrize("lengths", [{0: 5.0, 1: 1.0}, {5.0, 1.0}])
def test_lengths_that_would_be_read_by_key_or_out_of_order_are_refused(lengths):
    with pytest.raises(TypeError, match="in the data set's order"):
        BucketBatchSampler(lengths, 5)


class Crash(Exception):
    pass


class Recorder(Brain):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == self.hparams.crash_at:
            raise Crash
        self.hparams.seen.append(batch.id.tolist())

    def compute_forward(self, batch, stage):
        return self.modules.model(batch.sig.data.sum(1) / batch.sig.abs_lengths[:, None])

    def compute_objectives(self, predictions, batch, stage):
        return (predictions - 1).square().mean()


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        return {"id": index, "sig": torch.randn(LENGTHS[index], 2)}


def train(rank, folder, crash_at=None, workers=0):
    """Return the ids in each batch of two epochs, and the final weights."""
    seed_everything(1)
    model, seen = torch.nn.Linear(2, 1), []
    options = {"device": "cpu", "ckpt_interval_steps": crash_at and crash_at - 1, "noprogressbar": True}
    brain = Recorder(
        {"model": model}, torch.optim.Adam, {"crash_at": crash_at, "seen": seen}, options, Checkpointer(folder)
    )
    loader = {"batch_sampler": BucketBatchSampler(LENGTHS, 90), "collate_fn": PaddedBatch, "num_workers": workers}
    try:
        brain.fit(EpochCounter(2), Noisy(), train_loader_kwargs=loader)
    except Crash:
        return seen, None
    return seen, model.weight.tolist()


def whole_and_resumed(rank, folder, crash_at, workers=0):
    whole = train(rank, folder / "whole", None, workers)
    _, no_weights = train(rank, folder / "parts", crash_at, workers)
    assert no_weights is None
    return whole, train(rank, folder / "parts", None, workers)  # It goes on with the checkpoint's list of ids.


@pytest.mark.parametrize(("crash_at", "workers"), [(4, 0), (len(BucketBatchSampler(LENGTHS, 90)) + 1, 0), (20, 1)])
def test_a_resumed_run_is_the_uninterrupted_one(tmp_path, crash_at, workers):
    whole, resumed = whole_and_resumed(0, tmp_path, crash_at, workers)
    assert resumed == whole


def test_ranks_share_each_epoch_out_evenly_and_resume_exactly(tmp_path):
    batches = len(BucketBatchSampler(LENGTHS, 90))
    assert batches % 2, "One rank must be a batch short."
    results = run_ranks(whole_and_resumed, 2, tmp_path, 11)
    assert all(resumed == whole for whole, resumed in results)
    (first, weights), (second, other_weights) = (whole for whole, _ in results)
    assert weights == other_weights
    dealt = [batch for pair in zip(first, second, strict=True) for batch in pair]
    for epoch in (dealt[: batches + 1], dealt[batches + 1 :]):
        assert sorted(index for batch in epoch[:-1] for index in batch) == list(range(len(LENGTHS)))
        assert epoch[-1] == epoch[0]
