"""Most targets are zero, so a few small batches can make a sound run look like a failure."""

from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, DivergenceGuard, Rollback, TrainingDiverged
from tests.tasks import Regressor, loader, make_brain, warnings_in

STEPS = 400


def sparse_batches(seed, size, easy):
    """One target in ten is not zero, and none is in the ``easy`` steps."""
    torch.manual_seed(seed)
    inputs = torch.randn(STEPS, size, 4)
    inputs[easy, :, 0] = -inputs[easy, :, 0].abs()
    return loader(list(zip(inputs, 10 * (inputs[..., :1] - 1.28).relu(), strict=True)))


def network():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))


class Shifted(Regressor):
    """Moves all its predictions just before the last three steps."""

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == STEPS - 3:
            self.modules.model[-1].bias.data += self.hparams.shift


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("size", [4, 8])
def test_a_run_that_begins_and_ends_on_zero_targets_is_a_success(size, seed):
    batches = sparse_batches(seed, size, easy=[0, -3, -2, -1])
    brain = make_brain(network(), partial(torch.optim.Adam, lr=0.08))
    brain.fit(range(1), batches)
    assert brain.optimizer_step == STEPS


class Crashing(Regressor):
    def compute_forward(self, batch, stage):
        if self.global_step == STEPS - 3:
            raise ConnectionError
        return super().compute_forward(batch, stage)


def fit_and_resume(batches, folder, lr, shift):
    """The resumed run sees only the last four steps."""

    def fit(cls):
        optimizer = partial(torch.optim.Adam, lr=lr)
        brain = make_brain(network(), optimizer, cls, Checkpointer(folder), ckpt_interval_steps=STEPS - 4, shift=shift)
        brain.fit(range(1), batches)
        return brain

    with pytest.raises(ConnectionError):
        fit(Crashing)
    return fit(Shifted)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_so_it_is_after_a_resume_that_has_seen_only_the_zero_targets(seed, tmp_path):
    batches = sparse_batches(seed, 4, easy=[0, -4, -3, -2, -1])
    assert fit_and_resume(batches, tmp_path, lr=0.08, shift=0).optimizer_step == STEPS


def test_a_junk_target_just_before_a_resume_does_not_hide_wrecked_weights(tmp_path):
    batches = sparse_batches(0, 4, easy=[0, -4, -3, -2, -1])
    batches.dataset[-10][1][0] = 9999
    with pytest.raises(TrainingDiverged, match="The run has ended with these weights"):
        fit_and_resume(batches, tmp_path, lr=0.02, shift=50)


@pytest.mark.parametrize("seed", [4, 6, 7])
def test_a_run_on_sparse_targets_with_a_cosine_schedule_is_a_success(seed):
    torch.manual_seed(seed)
    inputs = torch.randn(500, 4, 4)
    schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=500)
    brain = make_brain(network(), partial(torch.optim.Adam, lr=0.08), scheduler_factory=schedule)
    brain.fit(range(1), loader(list(zip(inputs, 10 * (inputs[..., :1] - 1.28).relu(), strict=True))))
    assert brain.optimizer_step == 500


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("has_junk", [False, True])
def test_the_same_run_is_a_failure_if_its_last_weights_are_wrecked(has_junk, seed):
    batches = sparse_batches(seed, 4, easy=[0, -3, -2, -1])
    if has_junk:
        batches.dataset[300][1][0] = 9999
    brain = make_brain(network(), partial(torch.optim.Adam, lr=0.02), Shifted, shift=50)
    with pytest.raises(TrainingDiverged, match="The run has ended with these weights"):
        brain.fit(range(1), batches)


@pytest.mark.parametrize("seed", range(3))
def test_a_leap_from_an_easy_first_batch_to_ordinary_ones_does_not_start_the_run_over(seed, caplog):
    batches = sparse_batches(seed, 64, easy=[0])
    guards = [DivergenceGuard(tolerance=0.05)]
    brain = make_brain(network(), partial(torch.optim.Adam, lr=0.05), guards=guards, recovery=Rollback())
    brain.fit(range(1), batches)
    assert brain.optimizer_step == STEPS and not warnings_in(caplog)
