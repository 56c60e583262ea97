"""The speed benchmark compares like with like, and can miss a target. Peers join in where installed."""

import dataclasses
import importlib.util
import os
from unittest import mock

import pytest
import torch

from benchmarks import processes
from benchmarks.speed import footprint, targets
from benchmarks.speed.contenders import CONTENDERS, FULL, own_step, plain
from benchmarks.speed.counting import count_step
from benchmarks.speed.feeding import MarkedBatches
from benchmarks.speed.timing import ratio, time_steps
from benchmarks.speed.workloads import IMAGES, WORKLOADS, image_classifier

PEERS = [name for name in processes.PEERS if importlib.util.find_spec(name)]
STEPS, CLIP = 6, 0.1


@pytest.fixture(scope="module", autouse=True)
def prepared():
    with mock.patch.dict(os.environ):
        processes.prepare(PEERS)
        yield


def clipped_task():
    """SGD, since Adam would hide a wrong scale of the gradients."""
    task = WORKLOADS["tiny"].task()
    return dataclasses.replace(task, optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1), max_grad_norm=CLIP)


def send_weights(pipe, contender):
    task = clipped_task()
    CONTENDERS[contender](task, MarkedBatches(task.batches, STEPS, STEPS, print), "cpu")
    pipe.send(torch.nn.utils.parameters_to_vector(task.model.parameters()).tolist())


def weights_by_hand(ranks):
    task = clipped_task()
    for step in range(STEPS):
        batches = task.batches[step * ranks : (step + 1) * ranks]
        loss = sum(task.loss(task.model(inputs), wanted) for inputs, wanted in batches) / ranks
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, task.model.parameters())])
        assert gradient.norm() > CLIP
        weights = torch.nn.utils.parameters_to_vector(task.model.parameters()) - 0.1 * CLIP * gradient / gradient.norm()
        torch.nn.utils.vector_to_parameters(weights.detach(), task.model.parameters())
    return weights.detach()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("contender", ["plain", "brain_core", FULL, *PEERS])
def test_contenders_train_the_same_model(contender, ranks):
    with processes.started(send_weights, ranks, contender) as team:
        results = [torch.tensor(processes.receive(rank, timeout=120)) for rank in team]
    torch.testing.assert_close(results, [weights_by_hand(ranks)] * ranks)


def test_each_round_gives_each_contender_one_time():
    workload = dataclasses.replace(WORKLOADS["tiny"], turn=2, turns=2, rounds=3)
    timings = time_steps(workload, ["plain", "brain_core"], repeats=2, device="cpu")
    assert {name: len(times) for name, times in timings.items()} == {"plain": 6, "brain_core": 6}


def test_ratios_pair_the_times_of_one_round():
    assert ratio({"plain": [1.0, 10.0, 2.0], "ours": [3.0, 10.0, 4.0]}, "ours") == (1.5, 2.0, 2.5)


@pytest.mark.parametrize(("seconds", "result"), [(0.94, "met"), (0.96, "MISSED")])
def test_a_target_can_be_met_or_missed(seconds, result):
    (target,) = targets.step_time({"tiny": {"plain": [1.0], "brain_core": [seconds]}})
    assert target.row()[-1] == result


def test_the_dirty_images_are_the_clean_ones_with_nan_in_one_of_a_hundred_after_the_warm_up():
    def images(share):
        torch.manual_seed(0)
        return torch.stack([inputs for inputs, _ in image_classifier(share, 8).batches[:108]])

    clean, dirty = images(0.0), images(0.01)
    is_bad = dirty.isnan().flatten(2).any(2)
    assert not is_bad[:8].any() and is_bad[8].any() and 0.009 < is_bad[8:].float().mean() < 0.011
    assert clean.isfinite().all() and ((clean == dirty) | dirty.isnan()).all()


def test_salvages_first_searches_are_timed_and_a_run_that_is_all_searches_misses_the_target():
    target = targets.salvage_when_dirty(dataclasses.replace(IMAGES, turn=1, turns=2), 3, "cpu")
    assert target.row()[-1] == "MISSED"


def test_a_run_with_everything_on_takes_at_most_14_times_its_weights_in_memory():
    assert 5 < footprint.peak_with_safety(48) <= 14


def test_salvage_is_timed_on_two_clean_ranks_beside_a_control():
    workload = dataclasses.replace(WORKLOADS["tiny"], turn=2, turns=2, rounds=1, ranks=2)
    target = targets.salvage_when_clean(workload, 1, "cpu")
    assert target.limit == 1.01 and target.value > 0 and "control" in target.detail


def test_guarding_a_step_of_the_users_own_counts_as_one_pass_and_one_read():
    def with_one_more_of_each(task, data, device):
        def optimizer(weights):
            made = task.optimizer(weights := list(weights))
            made.register_step_pre_hook(lambda *_: sum(each.grad.sum() for each in weights).item() and None)
            return made

        plain(dataclasses.replace(task, optimizer=optimizer), data, device)

    bare, by_hand, guarded = (
        count_step(WORKLOADS["tiny"], train, "cpu") for train in (plain, with_one_more_of_each, own_step)
    )
    assert by_hand == pytest.approx((bare.passes + 1, bare.reads + 1))
    assert guarded == pytest.approx(by_hand)
