from pathlib import Path

import pytest
import torch
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from brain_core import FullyShard, TensorParallel, TrainingDiverged
from tests.ranks import run_ranks
from tests.recovery.faults import PLACES, TRAPS, Task, build, data_for, examples, network
from tests.recovery.test_replay import replay_here
from tests.tasks import loader

PLANS = {
    "ddp": lambda: None,
    "fsdp": lambda: FullyShard(blocks=[torch.nn.Linear]),
    "tensor": lambda: TensorParallel({"model.4": ColwiseParallel(), "model.6": RowwiseParallel()}),
}
CAUSES = ("input", "weight", "forward", "backward")


def fail(brain, cause):
    with pytest.raises(TrainingDiverged) as caught:
        brain.fit(range(1), data_for(cause))
    return str(caught.value)


def train_on(brain):
    """What follows an alarm if the run recovers."""
    brain.modules.model[3].is_set.fill_(False)
    brain.hparams.cause = None
    brain.fit(range(1), loader(examples(3)))
    return brain.avg_train_loss


def diverge_on_rank_1(rank, plan, folder):
    messages = {}
    for cause in CAUSES:
        own = cause if rank == 1 else None
        model = network(cause)
        if rank == 0:  # DDP gives every rank the buffers of rank 0, so that sets its trap too, to no effect.
            model[3].function = torch.clone
        settings = {"parallel": PLANS[plan](), "output_folder": Path(folder, cause)}
        if cause == "input":  # On both ranks, though only one has the cause.
            settings["salvage"] = False
        brain = build(cause if cause in TRAPS else own, Task, model, **settings)
        messages[cause] = fail(brain, own)

    # The second step's rerun breaks off on rank 0 alone, between collectives.
    def break_off(module, args):
        calls.append(1)
        if rank == 0 and len(calls) == 5:
            raise MemoryError("no room")

    losses, calls = [], []
    for breaks in (False, True):
        brain = build("forward", Task, parallel=PLANS[plan](), salvage=False)
        if breaks:
            brain.modules.model[4].register_forward_pre_hook(break_off)
        messages["broken"] = fail(brain, "forward")
        losses.append(train_on(brain))
    return messages, losses


@pytest.mark.parametrize("plan", PLANS)
def test_every_rank_names_the_same_culprit_and_none_hangs(plan, tmp_path, monkeypatch, capsys):
    (messages, losses), (others, _) = run_ranks(diverge_on_rank_1, 2, plan, str(tmp_path))
    assert messages == others
    for cause in CAUSES:
        assert f"first appear in {PLACES[cause]}, on rank 1: " in messages[cause]
        (bundle,) = (tmp_path / cause / "incidents").iterdir()
        assert replay_here(build(cause), bundle, monkeypatch) == 0, capsys.readouterr().out
    assert "the loss is nan" in messages["broken"]
    assert "the rerun of the step failed (MemoryError: no room, on rank 0)" in messages["broken"]
    assert losses[0] == losses[1] > 0
