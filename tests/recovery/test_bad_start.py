"""A learning rate that is far too high from the first step, under DivergenceGuard and Rollback."""

import math
import re
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

from benchmarks.recovery import starts
from benchmarks.recovery.runs import Setting, run
from brain_core import Checkpointer, DivergenceGuard, Rollback, TrainingDiverged
from tests.distributed.tasks import brain_for, weights
from tests.ranks import run_ranks
from tests.recovery.test_rollback import Scripted, preempt, restored_steps
from tests.tasks import NAN, assert_same, faulty_loss, joined, loader, make_batches, make_brain, warnings_in, with_fault

SEED, STEPS, RATE = 7, 170, 1.0
CLIMB = 24  # The search's first step: the alarm comes after 20 updates and a trial on three more.
DECAY = partial(ExponentialLR, gamma=0.999)


def noisy_curve(seed):
    generator = torch.Generator().manual_seed(seed)
    return [
        (inputs, inputs.sum(1, keepdim=True).sin() + 0.2 * torch.randn(32, 1, generator=generator), *rest)
        for inputs, _, *rest in make_batches([32] * STEPS, seed=seed)
    ]


BATCHES = noisy_curve(0)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 1))


def two_groups(parameters):
    first, *rest = parameters
    return torch.optim.Adam([{"params": [first], "lr": 2 * RATE}, {"params": rest}], lr=RATE)


def brain_with(script=None, checkpointer=None, opt_class=two_groups, **hparams):
    defaults = {"guards": [DivergenceGuard()], "recovery": Rollback(), "max_grad_norm": None}
    return make_brain(net(), opt_class, Scripted, checkpointer, script=script or {}, **defaults | hparams)


def fit(brain, batches=BATCHES):
    brain.fit(range(1), loader(batches))
    return brain


def fit_and_note_rates(batches=BATCHES, **hparams):
    """The Brain, and by step the rates that the optimizer itself saw."""
    rates = {}

    def watch(brain):
        def note(optimizer, *_):
            rates[brain.global_step] = [group["lr"] for group in optimizer.param_groups]

        brain.optimizer.register_step_pre_hook(note)

    return fit(brain_with({1: watch}, **hparams), batches), rates


def rate_that_worked(caplog):
    (rates,) = re.findall(r"The learning rate that worked is (.*?)\. Use", "\n".join(warnings_in(caplog)[-2:]))
    return [float(rate) for rate in rates.split(", ")]


def search_end(caplog):
    return int(re.search(r"search for a learning rate is over at step (\d+)", caplog.text)[1])


@pytest.mark.parametrize(
    "name", ["MLP regression, Adam, 300x", "MLP classifier, Adam, 30x", "autoencoder, SGD, warm-up to 300x"]
)
def test_a_run_that_is_lost_without_repair_ends_near_the_tuned_one(name, caplog):
    task, tuned, most = starts.FAILING[name]
    repaired = run(task(SEED))
    assert rate_that_worked(caplog) == [pytest.approx(repaired.rate, rel=0.01)]
    assert "ends worse" not in caplog.text and "undertrained" not in caplog.text
    limit = most * run(starts.HEALTHY[tuned](SEED), Setting.OFF).final_loss
    assert repaired.final_loss <= limit < run(task(SEED), Setting.OFF).final_loss


@pytest.mark.parametrize(
    "name", ["pretrained, bump from near zero", "small initial weights", "large targets", "plateau, rate far too low"]
)
def test_a_healthy_start_keeps_its_bits(name, caplog):
    guarded, unguarded = (run(starts.HEALTHY[name](SEED), guarded) for guarded in (Setting.NEW_PROJECT, Setting.OFF))
    assert torch.equal(guarded.weights, unguarded.weights) and not warnings_in(caplog)


def test_the_repair_is_a_plain_loop_with_a_climb_and_then_a_cap_that_the_scheduler_never_sees(caplog):
    brain, rates = fit_and_note_rates(scheduler_factory=DECAY)
    (initial, kept), over = restored_steps(caplog), search_end(caplog)
    assert initial == 0 and 20 < kept < over

    climb = {step: RATE * 1000 ** ((step - CLIMB) / 120 - 1) for step in range(CLIMB, over + 1)}
    model = net()
    optimizer = two_groups(model.parameters())

    def update(step, rate):
        assert rates[step] == pytest.approx([2 * rate, rate])
        for group, own in zip(optimizer.param_groups, rates[step], strict=True):
            group["lr"] = own
        (loss := faulty_loss(model(BATCHES[step - 1][0]), BATCHES[step - 1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = torch.tensor([update(step, rate) for step, rate in climb.items()])
    means = losses.unfold(0, 20, 1).mean(1)
    lowest = (means <= means.min() + 0.3 * losses.diff().abs().quantile(0.5)).nonzero().max().item()
    cap = climb[CLIMB + (means.argmin().item() + lowest) // 2 + 10] / 5

    model = net()
    optimizer = two_groups(model.parameters())
    for step in [*range(CLIMB, kept + 1), *range(over + 1, STEPS + 1)]:
        update(step, climb.get(step, cap))
    assert_same(brain.modules.model, model)
    assert brain.optimizer.param_groups[1]["lr"] == pytest.approx(RATE * 0.999**brain.optimizer_step)
    assert rate_that_worked(caplog) == pytest.approx([2 * cap, cap], rel=0.01)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_resume_before_in_and_after_the_search_changes_nothing(on_disk, tmp_path, caplog):
    def attempt(folder, stop=None):
        settings = {"output_folder": folder, "recovery": Rollback(on_disk=on_disk), "scheduler_factory": DECAY}
        return fit(brain_with({stop: preempt}, Checkpointer(folder / "saves"), **settings))

    whole = attempt(tmp_path / "whole")
    over, expected = search_end(caplog), rate_that_worked(caplog)
    for stop in (7, 20, 22, 45, over - 3, over, over + 9):
        with pytest.raises(SystemExit):
            attempt(tmp_path / "stopped", stop)
    for _ in range(2):  # The second finds the run finished.
        caplog.clear()
        resumed = attempt(tmp_path / "stopped")
        assert_same(resumed.modules, whole.modules)
        assert_same(resumed.optimizer, whole.optimizer)
        assert rate_that_worked(caplog) == expected


def test_a_search_that_is_resumed_without_its_snapshots_still_finds_its_rate(tmp_path, caplog):
    fit(brain_with())
    over, expected = search_end(caplog), rate_that_worked(caplog)
    with pytest.raises(SystemExit):
        fit(brain_with({over - 1: preempt}, Checkpointer(tmp_path)))
    caplog.clear()
    fit(brain_with(None, Checkpointer(tmp_path)))
    assert restored_steps(caplog)[0] == over - 1 and f"capped at {expected[0]}, {expected[1]} from" in caplog.text


def test_a_second_fit_goes_on_with_the_repair(caplog):
    brain = fit(brain_with(), BATCHES[:50])
    assert "has ended before Rollback could show" in caplog.text and "worked" not in caplog.text
    assert_same(fit(brain, BATCHES[50:]).modules, fit(brain_with()).modules)


def test_one_try_and_two_snapshots_are_enough(caplog):
    fit(brain_with(recovery=Rollback(max_tries=1, keep=2)))
    assert caplog.text.count("(try 1 of 1)") == 2 and rate_that_worked(caplog)[-1] < RATE / 10


def test_bad_data_in_the_search_takes_the_climb_back_with_the_weights(caplog):
    batches = [with_fault(batch, "nan input") if 50 <= step < 54 else batch for step, batch in enumerate(BATCHES, 1)]
    _, rates = fit_and_note_rates(batches)
    assert restored_steps(caplog)[:2] == [0, 43]
    assert [rates[step] for step in range(54, 60)] == [rates[step] for step in range(44, 50)]


def test_a_damaged_weight_in_the_first_steps_starts_no_search(caplog):
    script = {12: lambda brain: next(brain.modules.parameters()).data.fill_(NAN)}
    fit(brain_with(script, opt_class=partial(torch.optim.Adam, lr=0.01)), BATCHES[:40])
    assert restored_steps(caplog) == [0] and "left as it is" in caplog.text and "worked" not in caplog.text


@pytest.mark.parametrize(
    "hparams",
    [{"precision": "fp16"}, {"opt_class": partial(torch.optim.SGD, lr=10.0, momentum=0.9)}],
    ids=["fp16", "SGD without clipping"],
)
def test_a_start_that_overflows_is_repaired(hparams, caplog):
    model = fit(brain_with(**hparams), BATCHES * 2).modules.model
    assert restored_steps(caplog)[0] == 0 and rate_that_worked(caplog)[-1] < 0.2
    # A constant prediction gets 0.54.
    assert sum(faulty_loss(model(batch[0]), batch).item() for batch in noisy_curve(1)) / STEPS < 0.2


@pytest.mark.parametrize("name", ["MLP classifier, SGD, 30x", "autoencoder, SGD, warm-up to 300x"])
def test_without_rollback_a_run_that_never_had_good_weights_and_gets_worse_is_no_success(name):
    result = run(starts.FAILING[name][0](31), Setting.BARE)
    assert result.stopped and "The weights have grown severalfold" in result.warnings[-1]


def test_without_rollback_the_run_stops_and_says_why():
    with pytest.raises(TrainingDiverged, match=r"have grown .* far too high from the first step\. Lower it"):
        fit(brain_with(recovery=None, max_grad_norm=5.0))


@pytest.mark.parametrize("tolerance", [1e6, math.inf])
def test_rollback_leaves_the_start_alone_unless_the_guard_objects(tolerance):
    assert fit(brain_with(guards=[DivergenceGuard(tolerance=tolerance)]), BATCHES[:60]).optimizer_step == 60


def on_a_rank(rank, plan):
    settings = {"guards": [DivergenceGuard()], "recovery": Rollback(), "max_grad_norm": None, "script": {}}
    brain = fit(brain_for(plan, net(), Scripted, two_groups, **settings), noisy_curve(rank))
    return brain.optimizer_step, weights(brain)


def on_both_plans(rank):
    return [on_a_rank(rank, plan) for plan in ("ddp", "fsdp")]


def test_two_ranks_make_the_repair_of_one_process():
    first, second = run_ranks(on_both_plans, 2)
    assert_same(first, second)
    alone = fit(brain_with(), [joined(pair) for pair in zip(noisy_curve(0), noisy_curve(1), strict=True)])
    assert alone.optimizer_step < STEPS - 20
    for updates, parameters in first:
        assert updates == alone.optimizer_step
        assert_same(parameters, [each.detach() for each in alone.modules.parameters()], 1e-3)
