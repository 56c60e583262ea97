"""Ranks agree on the last good checkpoint, and one that fails saves without waiting for the others."""

import pytest

from brain_core import DivergenceGuard, TrainingDiverged
from tests.ranks import run_ranks
from tests.recovery.toy import error_of, fit, rate_from, saved_errors, toy


def diverge_and_go_on(rank, folder):
    with pytest.raises(TrainingDiverged) as alarm:
        fit(toy(folder, rate_from(205), guards=[DivergenceGuard()], ckpt_interval_steps=13), epochs=8)
    kept = saved_errors(folder)
    resumed = fit(toy(folder, guards=[DivergenceGuard()], ckpt_interval_steps=13), epochs=6)
    return str(alarm.value), kept, error_of(resumed.modules.model)


def test_all_ranks_go_on_from_the_last_good_checkpoint(tmp_path):
    first, second = run_ranks(diverge_and_go_on, 2, tmp_path)
    message, kept, error = first
    assert first == second and "of step 200" in message
    assert list(kept) == [200] and error < 0.1


def fail_on_rank_one(rank, folder):
    def before(brain, batch):
        if brain.global_step == 70:  # Both leave here, so that neither waits for the other's gradients.
            raise OSError("unreadable") if rank else SystemExit

    with pytest.raises((OSError, SystemExit)):
        fit(toy(folder, before))


def test_an_error_on_one_rank_is_raised_after_a_save_of_its_own(tmp_path):
    run_ranks(fail_on_rank_one, 2, tmp_path, timeout=60)
    assert list(saved_errors(tmp_path)) == [50, 69]
