"""What gloo lets pass and NCCL or a GPU does not."""

import contextlib
import datetime
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import EMA, Checkpointer, DataParallel, FullyShard, Rollback, Stage
from tests.accelerator import stand_in
from tests.clusters import mock_nccl
from tests.distributed.tasks import brain_for, examples
from tests.ranks import run_ranks
from tests.tasks import Regressor, assert_same, joined, loader, plain_loop, train

HOUR = datetime.timedelta(hours=1)
PLAIN_SGD = partial(torch.optim.SGD, lr=0.1)


class Scoring(Regressor):
    """Its metrics stay on the host, as one of text does. One is logged, and the other computed by hand."""

    def on_stage_start(self, stage, epoch=None):
        from torchmetrics.text import WordErrorRate

        self.logged = WordErrorRate()
        self.by_hand = WordErrorRate()

    def compute_objectives(self, predictions, batch, stage):
        heard = ["yes" if target > 0 else "no no" for target in batch[1].flatten().tolist()]
        for metric in (self.logged, self.by_hand):
            metric.update(heard, ["yes"] * len(heard))
        self.log("wer", self.logged)
        return super().compute_objectives(predictions, batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage is not Stage.TRAIN:
            self.hparams._scores.append(self.by_hand.compute().item())


def score_on_a_device(rank, folder):
    mock_nccl.join(stand_in.NAME)
    with pytest.raises(RuntimeError, match="device type cpu"):
        torch.distributed.all_reduce(torch.ones(1))
    results = []
    for epochs, is_sharded in [(1, False), (2, True)]:
        brain = brain_for(
            DataParallel(shard_evaluation=is_sharded),
            cls=Scoring,
            device=stand_in.NAME,
            checkpointer=Checkpointer(folder / "save", background=True),
            output_folder=folder,
            recovery=Rollback(),
            callbacks=[EMA(decay=0.5)],
            _scores=results,
        )
        history = brain.fit(range(epochs), examples(8), examples(9), None, {"batch_size": 2}, {"batch_size": 2})
        results.append(history.validations[-1]["wer"])
    return results


def test_a_run_on_a_device_saves_resumes_and_scores_text_without_sending_a_host_tensor(tmp_path):
    expected = 2 * (examples(9).tensors[1] <= 0).sum().item() / 9
    assert run_ranks(score_on_a_device, 2, tmp_path) == [pytest.approx([expected] * 4)] * 2


def embedding_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 1))


def token_batches(rank):
    """The ranks touch unequal numbers of rows, some of them twice, and none touches row 0."""
    tokens = [[[1, 1, 2], [3, 3, 3], [8, 7, 6]], [[2, 5, 6], [3, 4, 3], [1, 1, 1]]][rank]
    return [(torch.tensor(each), torch.tensor(each).float().sin()[:, None]) for each in tokens]


class NotingRows(Regressor):
    def clip_gradients(self, parameters, total_norm):
        self.hparams._rows.append(self.modules.model.get_submodule("0").weight.grad.coalesce().indices()[0].tolist())


def train_sparse(rank):
    mock_nccl.join("cpu")
    brain = brain_for("ddp", embedding_model(), NotingRows, PLAIN_SGD, _rows=[])
    brain.fit(range(1), loader(token_batches(rank)))
    return list(brain.modules.parameters()), brain.hparams._rows


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = embedding_model()

    def forward(self, tokens):
        return self.head(self.table(tokens) if tokens[0] == 1 else torch.ones(len(tokens), 4))


def train_gated(rank):
    """In the first step only rank 0 uses the table, in the second neither, and in the third only rank 1."""
    mock_nccl.join("cpu")
    return list(train(token_batches(rank), Gated(), PLAIN_SGD, max_grad_norm=None).modules.parameters())


def test_a_sparse_table_that_only_one_rank_has_used_is_averaged():
    model = Gated()
    optimizer = PLAIN_SGD(model.parameters())
    for pair in zip(token_batches(0), token_batches(1), strict=True):
        (sum(nn.functional.mse_loss(model(tokens), targets) for tokens, targets in pair) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same(run_ranks(train_gated, 2), [list(model.parameters())] * 2, 1e-6)


def test_sparse_gradients_are_averaged_and_stay_sparse():
    batches = [joined(pair) for pair in zip(token_batches(0), token_batches(1), strict=True)]
    expected = plain_loop(batches, embedding_model(), PLAIN_SGD)[0]
    for weights, rows in run_ranks(train_sparse, 2):
        assert_same(weights, list(expected.parameters()), 1e-6)
        assert rows == [[1, 2, 5, 6], [3, 4], [1, 6, 7, 8]]


def timeouts_of_subgroups(rank):
    def timeouts(layout):
        brain = brain_for(layout)
        brain.on_fit_start()
        groups = brain.modules.model.blocks[0].up.weight.device_mesh.get_all_groups()
        return [group._get_backend(torch.device("cpu")).options._timeout / HOUR for group in groups]

    found = [timeouts("replicas by shards")]
    torch.distributed.group.WORLD.set_timeout(6 * HOUR)  # As in a group of the user's own.
    return [*found, timeouts("shards by slices")]


def test_the_subgroups_of_a_mesh_wait_as_long_as_the_whole_group():
    assert run_ranks(timeouts_of_subgroups, 4) == [[[2, 2], [6, 6]]] * 4


def use_philox():
    """Give the stand-in's generator the state of CUDA's, a seed and an offset, which DTensor reads and writes."""
    state = torch.zeros(2, dtype=torch.int64)

    @contextlib.contextmanager
    def drawing():
        hosts = torch.get_rng_state()
        torch.default_generator.manual_seed(int(state.sum()))
        yield
        state[1] += 4
        torch.set_rng_state(hosts)

    vars(torch.get_device_module(stand_in.NAME)).update(
        manual_seed_all=lambda seed: state.copy_(torch.tensor([seed, 0])),
        get_rng_state=lambda device=None: state.view(torch.uint8).clone(),
        set_rng_state=lambda new, device=None: state.copy_(new.view(torch.int64)),
        drawing=drawing,
    )


def draw_after_a_sharded_dropout(rank):
    from torch.distributed.tensor import DTensor, Shard

    mock_nccl.join(stand_in.NAME)
    use_philox()
    mesh = FullyShard().build_mesh(torch.device(stand_in.NAME, 0))
    devices, _ = mesh.device_meshes()
    mesh.reseed()
    DTensor.from_local(torch.ones(4, device=stand_in.NAME), devices, [Shard(0)]).bernoulli_(0.5)
    return torch.rand(4, device=stand_in.NAME).tolist()


def test_a_random_operator_on_a_dtensor_leaves_each_rank_its_own_seed():
    first, second = run_ranks(draw_after_a_sharded_dropout, 2)
    assert first != second
