"""What users do with their modules and data works under ranks as on one process, or is refused."""

import itertools
import random
import signal
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from brain_core import Checkpointer, Stage
from tests.distributed.tasks import Net, Recording, brain_for, examples, weights
from tests.ranks import run_ranks
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, with_fault


def use_attributes(rank):
    net = Net()
    net.dim = 4
    brain = brain_for("ddp", net)
    brain.on_fit_start()
    brain.modules.model.dim += 1
    brain.modules.model.fresh = "new"
    return brain.modules.model.dim, net.dim, net.fresh


def test_ddp_hides_no_attribute_of_the_module():
    assert run_ranks(use_attributes, 2) == [(5, 5, "new")] * 2


def sample_between_fits(rank, plan, batch_size):
    brain = brain_for(plan)
    for _ in range(2):
        brain.fit(range(1), examples(16), train_loader_kwargs={"batch_size": batch_size})
        with torch.no_grad():
            brain.modules.model(torch.zeros(1, 4))
    brain.on_evaluate_start()
    return weights(brain)


def test_a_forward_pass_between_two_fits_does_not_stop_a_sharded_model_from_learning():
    for result in run_ranks(sample_between_fits, 2, "fsdp", 4):
        assert_same(result, sample_between_fits(0, None, 8), 1e-5)


class Averaging(Recording):
    def on_evaluate_start(self, max_key=None, min_key=None):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        super().on_evaluate_start(max_key, min_key)
        state = self.checkpointer.average_checkpoints("model")
        if self.hparams.sharded:
            set_model_state_dict(self.modules.model, state, options=StateDictOptions(full_state_dict=True))
        else:
            self.modules.model.load_state_dict(state)


def evaluate_average(rank, plan, batch_size, folder):
    brain = brain_for(plan, cls=Averaging, checkpointer=Checkpointer(folder), sharded=plan == "fsdp")
    brain.fit(range(2), examples(16), train_loader_kwargs={"batch_size": batch_size})
    return brain.evaluate(examples(5))


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_an_average_of_checkpoints_loads_as_the_docs_say(plan, tmp_path):
    expected = evaluate_average(0, None, 8, tmp_path / "one")
    assert run_ranks(evaluate_average, 2, plan, 4, tmp_path / "two") == pytest.approx([expected] * 2, abs=1e-5)


class Unsized:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(5000), 5000))


class Noise(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return random.random()


def draw(rank):
    brain = brain_for("ddp")
    indices = brain.make_dataloader(range(5000), Stage.TRAIN, sampler=Unsized(), batch_size=None)
    noise = brain.make_dataloader(Noise(), Stage.TRAIN, num_workers=1, generator=torch.Generator().manual_seed(0))
    return list(indices), next(iter(noise)).item()


def test_ranks_share_the_order_of_an_unsized_sampler_but_not_their_augmentation():
    (first, noise), (second, other_noise) = run_ranks(draw, 2)
    assert sorted(first + second) == list(range(5000))
    assert noise != other_noise


def misuse(rank):
    data = examples(8)
    with pytest.raises(ValueError, match="all must see the same batch"):
        brain_for("tp").fit(range(1), DataLoader(data, sampler=DistributedSampler(data)))
    with pytest.raises(ValueError, match=r"unequal numbers of validation batches \(2, 3\)"):
        brain_for("tp").fit(range(1), data, loader(make_batches(2 + rank)))


def test_data_that_would_mix_or_hang_sharded_ranks_is_refused():
    run_ranks(misuse, 2)


class Stopping(Recording):
    def on_fit_batch_start(self, batch, should_step):
        self.hparams._seen += batch[1].flatten().tolist()
        if self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)


def see(rank, folder, batch_size, stop):
    brain = brain_for("ddp", cls=Stopping, checkpointer=Checkpointer(folder), stop=stop, _seen=[])
    try:
        brain.fit(range(1), examples(64), train_loader_kwargs={"batch_size": batch_size})
    except SystemExit:
        assert stop
    return brain.hparams._seen


def test_another_world_size_with_the_same_global_batch_goes_on_from_the_same_example(tmp_path):
    seen = [*itertools.chain(*run_ranks(see, 2, tmp_path, 4, 3)), *see(0, tmp_path, 8, None)]
    assert sorted(seen) == sorted(examples(64).tensors[1].flatten().tolist())


class Centred(Net):
    def __init__(self, declared):
        super().__init__()
        if declared:
            self.register_buffer("centre", None)

    def forward(self, x):
        if getattr(self, "centre", None) is None:
            self.register_buffer("centre", x.mean(0))
        return super().forward(x - self.centre)


def start_badly(rank):
    batches = make_batches(3, seed=rank)
    first = with_fault(batches[0], "nan input") if rank else batches[0]
    for declared in (True, False):
        dirty, clean = (brain_for("ddp", Centred(declared)) for _ in range(2))
        dirty.fit(range(1), loader([first, *batches[1:]]))
        clean.fit(range(1), loader(batches[1:]))
        assert_same(dirty.modules, clean.modules)


def test_a_buffer_that_one_ranks_bad_batch_has_made_is_made_again_by_all():
    assert run_ranks(start_badly, 2) == [None, None]


def train_with_a_metric_as_the_loss(rank):
    from torchmetrics import MeanSquaredError

    class Learner(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return self.error(predictions, batch[1])

    torch.manual_seed(0)
    inputs = torch.randn(64, 3)
    brain = make_brain(torch.nn.Linear(3, 1), partial(torch.optim.SGD, lr=0.2), Learner)
    brain.error = MeanSquaredError(dist_sync_on_step=True)
    brain.fit(range(10), list(zip(inputs, inputs.sum(1, keepdim=True), strict=True)), None, None, {"batch_size": 8})
    return brain.avg_train_loss


def test_a_metric_that_syncs_in_each_step_can_be_the_loss():
    assert max(run_ranks(train_with_a_metric_as_the_loss, 2)) < 1e-3
