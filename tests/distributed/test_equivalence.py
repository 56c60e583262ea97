"""Many ranks give what one process gives on the same global batch."""

from functools import partial

import pytest
import torch
from torch import nn

from brain_core import FullyShard, MasterWeights, Stage, gather_from_ranks
from tests.distributed.tasks import PLANS, SGD, Net, Recording, brain_for, examples, plan_for, weights
from tests.ranks import run_ranks
from tests.tasks import assert_same, joined, loader, make_batches, plain_loop


def fit_shuffled(rank, plan, batch_size):
    brain = brain_for(plan, Net(seed=rank), max_grad_norm=0.3, grad_accumulation_factor=2)
    brain.fit(range(2), examples(59), train_loader_kwargs={"batch_size": batch_size, "shuffle": True})
    return weights(brain), brain.norms, brain.losses


@pytest.mark.parametrize(("plan", "ranks"), [*PLANS, ("ddp", 3), ("fsdp", 3)])
def test_each_plan_matches_one_process_with_clipping_and_accumulation(plan, ranks):
    expected = fit_shuffled(0, None, 12)
    assert min(expected[1]) > 0.3
    for result in run_ranks(fit_shuffled, ranks, plan, 12 if plan == "tp" else 12 // ranks):
        assert_same(result, expected, 1e-5)


SIZES = [[1, 20, 3, 3, 9], [7, 2, 3, 30, 1]]


def fit_unequal(rank, plan, sized, extra):
    batches = make_batches(SIZES[rank] + [4] * extra * rank, seed=rank)
    brain = brain_for(plan, max_grad_norm=None, grad_accumulation_factor=2)
    brain.fit(range(1), loader(batches) if sized else iter(batches))
    return weights(brain), brain.norms


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
@pytest.mark.parametrize(("sized", "extra"), [(True, 0), (False, 3)])
def test_unequal_weights_give_the_big_batch_and_streams_go_on_until_the_longest_ends(plan, sized, extra):
    first, second = (make_batches(sizes + [4] * extra * rank, seed=rank) for rank, sizes in enumerate(SIZES))
    big = [joined(first[start : start + 2] + second[start : start + 2]) for start in range(0, len(second), 2)]
    model, _, _, norms = plain_loop(big, Net(), SGD)
    for result in run_ranks(fit_unequal, 2, plan, sized, extra):
        assert_same(result, (list(model.parameters()), norms), 1e-5)


class PastTheWrapper(Recording):
    def compute_forward(self, batch, stage):
        model = self.modules.model
        if self.hparams.way == "method":
            return model.predict(batch[0])
        if self.hparams.way == "container":
            return model[0](batch[0])
        return model(batch[0]) if self.hparams.way == "unused" else self.hparams.net(batch[0])


def fit_past_the_wrapper(rank, way, batch_size):
    net = Net()
    if way == "unused":
        net.idle = nn.Linear(1, 1)
    model = nn.ModuleList([net]) if way == "container" else net
    brain = brain_for("ddp", model, PastTheWrapper, way=way, net=net, find_unused_parameters=way == "unused")
    brain.fit(range(1), examples(24), train_loader_kwargs={"batch_size": batch_size})
    return weights(brain)


@pytest.mark.parametrize("way", ["method", "hparams", "container", "unused"])
def test_a_module_that_is_called_past_ddp_does_not_drift(way):
    for result in run_ranks(fit_past_the_wrapper, 2, way, 4):
        assert_same(result, fit_past_the_wrapper(0, way, 8), 1e-5)


def count_traffic(rank):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    traffic, all_reduce = [], torch.distributed.all_reduce

    class Counting(Recording):
        def on_fit_start(self):
            super().on_fit_start()
            self.modules.model.register_comm_hook(None, allreduce_hook)

        def on_fit_batch_start(self, batch, should_step):
            traffic.append([])

    def counted(tensor, *args, **kwargs):
        traffic[-1].append("numbers" if tensor.dtype is torch.float64 else "gradients")
        return all_reduce(tensor, *args, **kwargs)

    torch.distributed.all_reduce = counted
    for data in (examples(12), iter(make_batches(5 + rank, seed=rank))):
        brain_for("ddp", cls=Counting, grad_accumulation_factor=3).fit(range(1), data)
    return traffic


def test_a_window_has_one_gradient_all_reduce_and_one_small_one_with_a_stream_too():
    assert run_ranks(count_traffic, 2) == [[[], [], ["gradients", "numbers"]] * 4] * 2


class Scoring(Recording):
    def on_stage_start(self, stage, epoch=None):
        self.targets = []

    def compute_objectives(self, predictions, batch, stage):
        self.targets += batch[1].flatten().tolist()
        return super().compute_objectives(predictions, batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.result = stage_loss, gather_from_ranks(self.targets)


def validate(rank, plan, sharded, count, batch_size):
    brain = brain_for(plan and plan_for(plan, shard_evaluation=sharded), cls=Scoring)
    brain.fit(range(2), examples(12), examples(count), None, {"batch_size": batch_size}, {"batch_size": 4})
    return brain.result


@pytest.mark.parametrize(
    ("plan", "sharded", "count"),
    [
        ("ddp", False, 37),
        ("ddp", True, 37),
        ("ddp", True, 2),
        ("fsdp", False, 37),
        ("fsdp", True, 37),
        ("fsdp", True, 2),
    ],
)
def test_validation_equals_one_process_and_counts_each_example_once(plan, sharded, count):
    expected, (targets,) = validate(0, None, False, count, 6)
    for loss, seen in run_ranks(validate, 3, plan, sharded, count, 2):
        assert loss == pytest.approx(expected, abs=1e-5)
        assert sorted(value for part in seen for value in part) == sorted(targets * (1 if sharded else 3))


class InHalf(Recording):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch[0].to(self.hparams.input_dtype))


def fit_in_half(rank, plan, batch_size):
    from torch.distributed.fsdp import MixedPrecisionPolicy

    if plan == "policy":
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        brain = brain_for(FullyShard(blocks=["Block"], mp_policy=policy), cls=InHalf, input_dtype=torch.float32)
    else:
        brain = brain_for(plan, Net().bfloat16(), InHalf, MasterWeights(partial(SGD)), input_dtype=torch.bfloat16)
    brain.fit(range(2), examples(24), train_loader_kwargs={"batch_size": batch_size})
    return [weight.float() for weight in weights(brain)], brain.norms


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "policy"])
def test_bf16_weights_with_fp32_masters_follow_one_process(plan):
    for result in run_ranks(fit_in_half, 2, plan, 4):
        assert_same(result, fit_in_half(0, None, 8), 3e-2)
