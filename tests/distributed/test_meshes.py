"""Four ranks in two dimensions do what one process does on the same global batch."""

import signal
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from brain_core import EMA, Checkpointer, FullyShard, Rollback, Stage, TensorParallel
from tests.distributed.tasks import SGD, Net, Recording, brain_for, examples, listen, plan_for, refusal, weights
from tests.ranks import run_ranks
from tests.tasks import NAN, AlarmAt, assert_same, joined, loader, make_batches, plain_loop, with_fault

# Each with its number of different batches in a step.
LAYOUTS = {"replicas by shards": 4, "shards by slices": 2}
ADAMW = partial(torch.optim.AdamW, lr=0.01, fused=True)
SIZES = [[1, 20, 3, 3, 9], [7, 2, 3, 30, 1], [2, 2, 2, 2, 2], [5, 1, 8, 1, 4]]


def data_rank(rank, layout):
    return rank * LAYOUTS[layout] // 4


def in_twelves(layout, **arguments):
    return {"batch_size": 12 // LAYOUTS.get(layout, 1), **arguments}


class Counting(Recording):
    def compute_objectives(self, predictions, batch, stage):
        if stage is Stage.TRAIN:
            self.hparams.seen.update(len(predictions))
            self.log("seen", self.hparams.seen)
        return super().compute_objectives(predictions, batch, stage)


class Seen:
    def __init__(self):
        self.counts = []

    def log_metrics(self, metrics, step):
        self.counts += [value for name, value in metrics.items() if name.endswith("seen")]


def fit_shuffled(layout):
    from torchmetrics import SumMetric

    seen = Seen()
    brain = brain_for(
        layout, None, Counting, max_grad_norm=0.3, grad_accumulation_factor=2, seen=SumMetric(), loggers=seen
    )
    brain.fit(range(1), examples(59), examples(7), None, in_twelves(layout, shuffle=True), {"batch_size": 4})
    predictions = list(brain.predict(examples(5), {"batch_size": 3}))
    return weights(brain), brain.norms, brain.losses, predictions, seen.counts


def fit_streams(rank, layout):
    place = data_rank(rank, layout)
    brain = brain_for(layout, max_grad_norm=None, grad_accumulation_factor=2)
    brain.fit(range(1), iter(make_batches(SIZES[place] + [4] * place, seed=place)))
    share = sum(each.to_local().numel() for each in brain.modules.model.blocks[0].up.parameters()) / 40
    return (weights(brain), brain.norms), share


def fit_with_faults(rank, layout):
    batches, results = make_batches(2, seed=data_rank(rank, layout)), []
    faults = [with_fault(batches[0], fault) for fault in ("nan input", "inf loss", "inf gradient")]
    for data in (batches, [batches[0], *(faults if rank == 3 else [batches[0]] * 3), batches[1]]):
        brain = brain_for(layout)
        brain.fit(range(1), loader(data))
        results.append((weights(brain), brain.skipped_steps))
    return results


class Spoiling(Recording):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == self.hparams.spoil:
            self.modules.model.blocks[0].up.weight.data.to_local().fill_(NAN)


def roll_back(rank, layout, folder, on_disk):
    """In memory after an alarm of a guard, and from disk after a NaN in the shard of one rank."""
    brain = brain_for(
        layout,
        None,
        Spoiling,
        output_folder=folder,
        spoil=11 if on_disk and rank == 2 else None,
        guards=[] if on_disk else [AlarmAt(14, since=11)],
        recovery=Rollback(interval=5, on_disk=on_disk),
        max_grad_norm=None,
    )
    brain.fit(range(1), loader(make_batches(17, seed=data_rank(rank, layout))))
    return weights(brain)


class Stopping(Recording):
    def on_fit_batch_start(self, batch, should_step):
        if self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)


def fit_until(stop, layout, folder, seed=0):
    settings = {"checkpointer": Checkpointer(folder), "stop": stop, "callbacks": [EMA(decay=0.5)]}
    brain = brain_for(layout, Net(seed), Stopping, ADAMW, **settings)
    try:
        brain.fit(range(1), examples(72), examples(5), None, in_twelves(layout), {"batch_size": 5})
    except SystemExit:
        return None
    return weights(brain), brain.losses[-1]


def hand_on(layouts, folder):
    """Later runs begin with other weights, which the checkpoint must replace."""
    return [fit_until(2 * turn + 2 if turn < 2 else None, each, folder, turn) for turn, each in enumerate(layouts)][-1]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens)).mean(1, keepdim=True)


def fit_tied(layout, embedding="RowwiseParallel"):
    from torch.distributed.tensor import Replicate, parallel

    styles = {
        "model.embedding": getattr(parallel, embedding)(input_layouts=Replicate()),
        "model.head": parallel.ColwiseParallel(output_layouts=Replicate()),
    }
    brain = brain_for(layout and FullyShard(tensor_parallel=TensorParallel(styles, ranks=2)), Tied())
    data = TensorDataset(torch.arange(24) % 10, torch.ones(24, 1))
    brain.fit(range(1), data, train_loader_kwargs=in_twelves(layout))
    return weights(brain)


def misuse(rank):
    def fit(replicas, place):
        data = examples(4)
        sampler = DistributedSampler(data, replicas, place)
        brain = brain_for("shards by slices")
        brain.fit(range(1), DataLoader(data, sampler=sampler))
        return brain.global_step

    return {
        "a multiple of 3 ranks": refusal(lambda: brain_for(FullyShard(shards=3))),
        "FullyShard(tensor_parallel=...)": refusal(lambda: brain_for(plan_for("tp", ranks=2))),
        "num_replicas=2": refusal(lambda: fit(4, rank)),
        "rank=rank // 2": refusal(lambda: fit(2, rank % 2)),
        "would untie": refusal(lambda: fit_tied("shards by slices", "ColwiseParallel")),
    }, fit(2, rank // 2)


def warnings_of_streams(rank):
    lines, counts = listen(), []
    for part in (rank // 2, rank):
        brain_for("shards by slices").fit(range(1), iter(make_batches(1, seed=part)))
        counts.append(sum("part rank // 2 of 2" in line for line in lines))
    return counts


def do_everything(rank, folder):
    first, second = LAYOUTS
    results = {"tied": fit_tied(second), "misuse": misuse(rank), "streams": warnings_of_streams(rank)}
    for layout, other in ((first, second), (second, first)):
        results[layout] = {
            "shuffled": fit_shuffled(layout),
            "streams": fit_streams(rank, layout),
            "faults": fit_with_faults(rank, layout),
            "alarm": roll_back(rank, layout, folder / layout / "alarm", on_disk=False),
            "spoilt": roll_back(rank, layout, folder / layout / "spoilt", on_disk=True),
            "whole": fit_until(None, layout, folder / layout / "whole"),
            "resumed": hand_on([layout] * 3, folder / layout / "resumed"),
            "handed on": hand_on([layout, other, layout], folder / layout / "handed on"),
        }
        fit_until(4, layout, folder / layout / "from one", seed=1)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def ranks(folder):
    for layout in LAYOUTS:
        fit_until(2, None, folder / layout / "from one")
    return run_ranks(do_everything, 4, folder, timeout=400)


@pytest.fixture(params=LAYOUTS)
def layout(request):
    return request.param


def global_batches(layout, sizes):
    return [
        joined(step) for step in zip(*(make_batches(sizes[at], seed=at) for at in range(LAYOUTS[layout])), strict=True)
    ]


def test_training_validation_metrics_and_predictions_match_one_process(ranks, layout):
    *expected, seen = fit_shuffled(None)
    assert min(expected[1]) > 0.3
    assert ranks[0][layout]["shuffled"][-1] == seen == [59]
    for results in ranks:
        assert_same(results[layout]["shuffled"][:-1], expected, 1e-5)


def test_streams_of_unequal_batches_give_the_big_batch_until_the_longest_ends(ranks, layout):
    streams = [make_batches(SIZES[place] + [4] * place, seed=place) for place in range(LAYOUTS[layout])]
    starts = range(0, len(streams[-1]), 2)
    windows = [joined([batch for stream in streams for batch in stream[start : start + 2]]) for start in starts]
    model, _, _, norms = plain_loop(windows, Net(), SGD)
    for results in ranks:
        assert_same(results[layout]["streams"][0], (list(model.parameters()), norms), 1e-5)


def test_a_rank_holds_its_share_of_a_layer(ranks, layout):
    assert {results[layout]["streams"][1] for results in ranks} == {0.5 if layout == "replicas by shards" else 0.25}


def test_a_fault_on_one_rank_is_skipped_by_all(ranks, layout):
    for results in ranks:
        (clean, _), faulty = results[layout]["faults"]
        assert_same(faulty, (clean, 3))


@pytest.mark.parametrize("cause", ["alarm", "spoilt"])
def test_the_ranks_roll_back_to_one_process_that_never_saw_the_undone_batches(ranks, layout, cause):
    batches, model = global_batches(layout, [17] * 4), Net()
    _, optimizer, *_ = plain_loop(batches[:5], model, SGD)
    optimizer.param_groups[0]["lr"] *= 0.1 if cause == "alarm" else 1
    plain_loop(batches[14:], model, lambda _: optimizer)
    for results in ranks:
        assert_same(results[layout][cause], list(model.parameters()), 1e-5)


def test_a_resume_is_exact(ranks, layout):
    for results in ranks:
        assert_same(results[layout]["resumed"], results[layout]["whole"])


def test_the_layouts_and_one_process_load_each_others_checkpoints(ranks, layout, folder, tmp_path):
    expected = fit_until(None, None, tmp_path)
    assert_same([results[layout]["handed on"] for results in ranks], [expected] * 4, 1e-5)
    assert [each.meta["step"] for each in Checkpointer(folder / layout / "from one").find_checkpoints()] == [4, 2]
    assert_same(fit_until(None, None, folder / layout / "from one", seed=2), expected, 1e-5)


def test_neighbours_that_read_different_streams_are_warned(ranks):
    assert ranks[0]["streams"] == [0, 1]


def test_tied_weights_stay_tied(ranks):
    assert_same([results["tied"] for results in ranks], [fit_tied(None)] * 4, 1e-5)


def test_a_mesh_or_a_sampler_that_does_not_fit_is_refused_on_every_rank(ranks):
    for messages, steps in (results["misuse"] for results in ranks):
        assert [message for part, message in messages.items() if part not in message] == []
        assert steps == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: FullyShard(shards=0), "at least 1"),
        (lambda: TensorParallel({}, ranks=1.5), "whole number"),
        (lambda: FullyShard(tensor_parallel={"model.up": None}), "must be a TensorParallel"),
        (lambda: FullyShard(tensor_parallel=TensorParallel({})), "ranks=2"),
        (lambda: plan_for("shards by slices", shard_evaluation=True), "drop shard_evaluation"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused(build, message):
    assert message in refusal(build)
