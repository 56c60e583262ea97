"""Predictions stream out in the data's order, each example once."""

import itertools

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from brain_core import EMA, BucketBatchSampler, Checkpointer, DataParallel, KeepBest, Stage
from tests.distributed.tasks import Net, plan_for
from tests.ranks import run_ranks
from tests.tasks import Regressor, assert_same, joined, loader, make_batches, make_brain, mlp, plain_loop

BATCHES = make_batches(4)
INPUTS = joined(BATCHES)[0][:23]


def test_they_need_no_labels_and_no_optimizer():
    brain = make_brain(mlp(dropout=0.5), opt_class=None)
    parts = list(brain.predict(TensorDataset(INPUTS), {"batch_size": 5}))
    assert [len(part) for part in parts] == [5, 5, 5, 5, 3] and not parts[0].requires_grad
    assert_same(torch.cat(parts), mlp().eval()(INPUTS).detach(), tolerance=1e-6)


def test_they_stream_and_leave_the_callers_code_alone():
    class Labelling(Regressor):
        def predict_batch(self, batch):
            return {"n": batch, "grad": torch.is_grad_enabled()}

    predictions = make_brain(cls=Labelling, eval_precision="bf16").predict(itertools.count())
    assert [next(predictions) for _ in range(2)] == [{"n": 0, "grad": False}, {"n": 1, "grad": False}]
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_the_checkpoint_is_chosen_as_evaluate_does(tmp_path):
    def brain():
        return make_brain(checkpointer=Checkpointer(tmp_path), callbacks=[KeepBest(max_key="loss")], max_grad_norm=None)

    brain().fit(range(3), loader(BATCHES), loader(BATCHES))
    for epochs, key in [(3, None), (1, "loss")]:
        expected = plain_loop(BATCHES, epochs=epochs)[0].eval()(BATCHES[0][0]).detach()
        assert_same(next(brain().predict(loader(BATCHES), max_key=key)), expected)


def test_one_that_is_left_unfinished_does_not_reach_into_later_work():
    def run(predicts):
        brain = make_brain(callbacks=[EMA(decay=0.9)])
        brain.fit(range(1), loader(BATCHES))
        predictions = brain.predict(loader(BATCHES))
        if predicts:
            next(predictions)
        brain.fit(range(1), loader(BATCHES))
        return brain.modules, predictions

    modules, unfinished = run(True)
    assert_same(modules, run(False)[0])
    with pytest.raises(RuntimeError, match="put to other work"):
        next(unfinished)


def test_a_hook_may_predict_in_the_midst_of_training():
    class Sampling(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            assert len(list(self.predict(loader(BATCHES[:3])))) == 3

    (brain := make_brain(cls=Sampling, max_grad_norm=None)).fit(range(2), loader(BATCHES))
    assert_same(brain.modules.model, plain_loop(BATCHES, epochs=2)[0])


LENGTHS = [1 + 7 * index % 5 for index in range(23)]
ORDERS = {
    "buckets": {"batch_sampler": BucketBatchSampler(LENGTHS, budget=12)},
    "longest first": {"batch_sampler": BucketBatchSampler(LENGTHS, budget=12, shuffle=False), "num_workers": 1},
    "shuffled": {"batch_size": 5, "shuffle": True},
    "backwards": {"sampler": range(22, -1, -1)},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("ready", [False, True])
def test_they_come_in_the_datas_order_whatever_the_samplers(order, ready):
    data = TensorDataset(INPUTS)
    predictions = make_brain().predict(*([DataLoader(data, **ORDERS[order])] if ready else [data, ORDERS[order]]))
    assert_same(list(predictions), list(mlp().eval()(INPUTS).detach().split(1)), tolerance=1e-6)


def predict_shuffled(result, count=6):
    brain = make_brain(cls=type("Returning", (Regressor,), {"predict_batch": lambda self, batch: result(batch)}))
    return list(brain.predict(range(count), {"batch_size": 2, "sampler": range(count - 1, -1, -1)}))


@pytest.mark.parametrize("count", [5, 6])
@pytest.mark.parametrize(
    "result",
    [
        lambda batch: [batch, -batch],
        lambda batch: (batch, torch.tensor(0.5)),
        lambda batch: [torch.full([index + 1], index) for index in batch.tolist()],
        lambda batch: {"tokens": [[index, 9] for index in batch.tolist()], "scores": batch / 2, "beam": 4},
    ],
)
def test_lists_of_fields_and_of_examples_are_told_apart_in_batches_of_two(result, count):
    assert_same(predict_shuffled(result, count), [result(torch.tensor([index])) for index in range(count)])


def test_texts_are_put_back_in_order():
    assert predict_shuffled(lambda batch: list(map(str, batch.tolist()))) == [[text] for text in "012345"]


def test_results_that_cannot_be_matched_to_their_examples_are_refused():
    with pytest.raises(TypeError, match="one row for each example"):
        predict_shuffled(lambda batch: batch.expand(3, -1))


class Counting(Regressor):
    def predict_batch(self, batch):
        self.hparams.computed += len(batch[0])
        return super().predict_batch(batch)


def on_ranks(rank):
    results = {}
    for name in ("ddp", "sharded evaluation", "fsdp", "tp"):
        plan = DataParallel(shard_evaluation=True) if " " in name else plan_for(name)
        brain = make_brain(Net(), cls=Counting, parallel=plan, computed=0)
        results[name] = torch.cat(list(brain.predict(TensorDataset(INPUTS), {"batch_size": 5}))), brain.hparams.computed
        torch.manual_seed(0 if name == "tp" else rank)
        assert_same(torch.cat(list(brain.predict(TensorDataset(INPUTS), ORDERS["buckets"]))), results[name][0], 1e-5)
    brain = make_brain(Net())
    reused = brain.make_dataloader(TensorDataset(INPUTS), Stage.TEST, batch_size=5)
    assert [len(torch.cat(list(brain.predict(reused)))) for _ in range(2)] == [23, 23]
    own = [(part,) for part in INPUTS[: 5 + 10 * rank].split(5)]
    assert len(list(make_brain(Net(), parallel=plan_for("fsdp")).predict(iter(own)))) == len(own)
    with pytest.raises(ValueError, match="splits its data"):
        next(make_brain().predict(DataLoader(INPUTS, sampler=DistributedSampler(INPUTS))))
    return results


def test_ranks_share_the_work_and_each_yields_all_of_it_in_order():
    for rank, results in enumerate(run_ranks(on_ranks, 2)):
        for name, (predictions, computed) in results.items():
            assert_same(predictions, Net()(INPUTS).detach(), tolerance=1e-5)
            assert computed == (23 if name in ("fsdp", "tp") else [13, 10][rank])
