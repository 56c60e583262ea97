"""All ranks roll back together, under DDP and FSDP2."""

import pytest

from brain_core import Checkpointer, Rollback
from tests.distributed.tasks import Net, brain_for, weights
from tests.ranks import run_ranks
from tests.recovery.test_rollback import AlarmAt, Scripted, preempt
from tests.tasks import ADAM, DECAY, NAN, assert_same, faulty_loss, joined, loader, make_batches

STEPS = 20


def spoil_own_part(brain):
    weight = next(brain.modules.parameters()).data
    getattr(weight, "to_local", lambda: weight)().fill_(NAN)


def fit(rank, plan, folder, on_disk, script):
    """Rank 1 alone follows the script."""
    brain = brain_for(
        plan,
        None,
        Scripted,
        ADAM,
        checkpointer=Checkpointer(folder / "checkpoints"),
        output_folder=folder,
        script=script if rank == 1 else {},
        guards=[] if spoil_own_part in script.values() else [AlarmAt({14: 11})],
        recovery=Rollback(interval=5, on_disk=on_disk),
        scheduler_factory=DECAY,
        max_grad_norm=None,
    )
    try:
        brain.fit(range(1), loader(make_batches(STEPS, seed=rank)))
    except SystemExit:
        return None
    return weights(brain)


def fit_in_every_way(rank, plan, folder):
    def lose_a_file(brain):
        next((folder / "damaged/snapshots").glob("step-5-*.rank-1.pt")).unlink()

    return {
        "in memory": fit(rank, plan, folder / "memory", False, {}),
        "on disk": fit(rank, plan, folder / "disk", True, {}),
        "resumed": [fit(rank, plan, folder / "resumed", False, {stop: preempt}) for stop in (12, 17, None)][-1],
        "NaN on one rank": fit(rank, plan, folder / "nan", False, {11: spoil_own_part}),
        "damaged": fit(rank, plan, folder / "damaged", True, {13: lose_a_file}),
    }


def one_process(steps, cap):
    """The plain loop on both ranks' batches, in which the rate is capped from step 15 on."""
    model, batches = Net(), [make_batches(STEPS, seed=rank) for rank in range(2)]
    optimizer = ADAM(model.parameters())
    for update, step in enumerate(steps):
        optimizer.param_groups[0]["lr"] = min(0.01 * 0.95**update, cap if step > 14 else 1)
        batch = joined([own[step - 1] for own in batches])
        faulty_loss(model(batch[0]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach() for parameter in model.parameters()]


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_the_ranks_equal_one_process_that_never_saw_the_undone_batches(plan, tmp_path):
    first, second = run_ranks(fit_in_every_way, 2, plan, tmp_path)
    assert_same(first, second)
    assert_same(first["on disk"], first["in memory"])
    assert_same(first["resumed"], first["in memory"])
    after, cap = list(range(15, STEPS + 1)), 0.1 * 0.01 * 0.95**4
    assert_same(first["in memory"], one_process([1, 2, 3, 4, 5, *after], cap), 1e-5)
    assert_same(first["NaN on one rank"], one_process([1, 2, 3, 4, 5, *after], cap=1), 1e-5)
    assert_same(first["damaged"], one_process(after, cap), 1e-5)
