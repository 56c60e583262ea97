"""The checks on two real ranks: findings under each plan, and replicas that drift apart."""

import pytest
import torch

from benchmarks.checks.catalogue import MISTAKES
from benchmarks.checks.runs import collecting
from brain_core import EMA, Checkpointer, Checks, KeepBest, Rollback, TrainingDiverged
from tests.distributed.tasks import SGD, Net, Recording, brain_for, examples, plan_for, weights
from tests.ranks import run_ranks
from tests.tasks import assert_same

PROGRAMS = [
    "layers_in_plain_list",
    "mse_module_broadcasts",
    "softmax_module_before_cross_entropy",
    "labels_not_shifted",
    "transformer_without_causal_mask",
    "rnn_without_batch_first",
    "pooling_over_padding",
    "sum_reduction",
    "detached_branch",
    "penalty_through_item",
    "lora_factors_both_zero",
    "functional_dropout_always_on",
]


def debug_programs(rank, plan):
    def fit(name, fixed, **hparams):
        settings = {"parallel": plan_for(plan), "debug": True, "find_unused_parameters": plan == "ddp", **hparams}
        with collecting() as collected:
            brain = MISTAKES[name].program(settings, fixed)
        return [*collected.findings], {key: repr(each) for key, each in collected.failures.items()}, weights(brain)

    return {name: (fit(name, False), fit(name, True), fit(name, True, checks=False)) for name in PROGRAMS}


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_rank_0_names_each_mistake_and_a_twin_keeps_its_bits(plan):
    first, second = run_ranks(debug_programs, 2, plan)
    assert {name: each[0][:2] for name, each in first.items()} == {
        name: ([MISTAKES[name].finding], {}) for name in first
    }
    for name, (_, checked, plain) in first.items():
        assert checked[:2] == ([], {}), name
        assert_same(checked[2], plain[2])
        assert second[name][0][0] == []


class Slipping(Recording):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.rank == 0 and self.global_step == 5:
            self.optimizer.param_groups[0]["lr"] /= 10


class Rescaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(99, 1, max_norm=0.1)

    def forward(self, x):
        return self.table(x[:, 0].mul(20).long() % 99)


def drift(rank, folder):
    def fit(name, cls=Slipping, opt_class=SGD, model=None, **hparams):
        checkpointer = Checkpointer(folder / name)
        brain = brain_for("ddp", model, cls, opt_class, checkpointer=checkpointer, **hparams)
        try:
            brain.fit(range(3), examples(32), examples(5), train_loader_kwargs={"batch_size": 4})
        except TrainingDiverged as alarm:
            return str(alarm), max(each.meta["step"] for each in checkpointer.list_checkpoints())
        return "finished", brain.global_step

    class Rounding(Recording):
        def on_fit_batch_end(self, *_):
            self.modules.model.head.weight.data.mul_(1 + rank * 2**-23)

    sound = {"callbacks": [EMA(), KeepBest()], "ckpt_interval_steps": 1}
    return [
        fit("epoch", recovery=Rollback()),
        fit("save", ckpt_interval_steps=1),
        fit("ignored", checks=Checks(ignore=["replica_drift"])),
        fit("sound", Recording, torch.optim.Adam, Net(rank, 0.5), **sound),
        fit("rounding", Rounding),
        fit("max_norm", model=Rescaled()),
    ]


def test_replicas_that_drift_apart_stop_every_rank_before_a_save(tmp_path):
    first, second = run_ranks(drift, 2, tmp_path)
    assert first == second
    (at_epoch, kept), (at_save, kept_by_steps), *others = first
    assert "drifted apart by step 8: on rank 1, model.blocks.0.norm." in at_epoch and kept == 4
    assert "drifted apart by step 6" in at_save and kept_by_steps == 5
    assert others == [("finished", 12)] * 4
