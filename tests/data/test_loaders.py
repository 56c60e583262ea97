"""In one process too, an epoch and a score have every example: through a resume, workers and ``drop_last``."""

import contextlib
import signal

import datasets
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from brain_core import Brain, Callback, Checkpointer
from brain_core.data.loader import innermost
from brain_core.torch_private import stop_persistent_workers
from tests.tasks import faulty_loss, make_batches, make_brain, mlp, warnings_in


class Reading(Brain):
    loader = None

    def make_dataloader(self, *args, **kwargs):
        self.loader = super().make_dataloader(*args, **kwargs)
        return self.loader

    def compute_forward(self, batch, stage):
        self.hparams._seen += batch["number"].tolist()
        if self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        return self.modules.model(torch.ones(2, 4))

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()


def read(data, arguments=None, folder=None, stop=None, epochs=2):
    brain = make_brain(cls=Reading, checkpointer=folder and Checkpointer(folder), _seen=[], stop=stop)
    with contextlib.suppress(SystemExit):
        brain.fit(range(epochs), data, train_loader_kwargs=arguments)
    # Left to the garbage collector, each loader's workers would take torch 5 seconds to end.
    stop_persistent_workers(innermost(data if brain.loader is None else brain.loader))
    return brain.hparams._seen


def numbers():
    return datasets.Dataset.from_dict({"number": range(96)}).to_iterable_dataset(num_shards=4)


def shuffled():
    return numbers().shuffle(seed=0, buffer_size=24)


class Wrapped(IterableDataset):
    def __init__(self):
        self.source = shuffled()

    def __iter__(self):
        return iter(self.source)

    def state_dict(self):
        return self.source.state_dict()

    def load_state_dict(self, state):
        self.source.load_state_dict(state)


EIGHTS = {"batch_size": 8}
STREAMS = {
    "in order": lambda: (numbers(), EIGHTS),
    "mapped in batches": lambda: (numbers().map(dict, batched=True, batch_size=10).with_format("torch"), EIGHTS),
    "shuffled": lambda: (shuffled(), EIGHTS),
    "shuffled and mapped": lambda: (shuffled().map(dict).with_format("torch"), EIGHTS),
    "interleaved": lambda: (datasets.interleave_datasets([shuffled().take(48), numbers().skip(48)]), EIGHTS),
    "wrapped": lambda: (Wrapped(), EIGHTS),
    "looped": lambda: (shuffled(), {**EIGHTS, "looped_nominal_epoch": 12}),
    "stateful loader": lambda: (StatefulDataLoader(shuffled(), **EIGHTS), None),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_of_datasets_resumes_with_all_its_examples(kind, tmp_path, caplog):
    whole = read(*STREAMS[kind]())
    assert len(set(whole)) == 96 or kind == "interleaved"
    assert [number for stop in (3, 12, 17, None) for number in read(*STREAMS[kind](), tmp_path, stop)] == whole
    assert not any("may not be exact" in line for line in warnings_in(caplog))


def test_a_stream_of_datasets_without_a_shuffle_is_not_read_again(tmp_path):
    reads = []
    for stop in (6, None):
        read(numbers().map(lambda row: reads.append(row) or row), EIGHTS, tmp_path, stop, epochs=1)
    assert len(reads) == 96


class Seasonal(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"number": self.epoch}


class SeasonalStream(IterableDataset):
    epoch = 0
    set_epoch = Seasonal.set_epoch

    def __iter__(self):
        return iter([{"number": self.epoch}] * 2)


PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize(
    "make",
    [
        lambda: (Seasonal(), PERSISTENT),
        lambda: (torch.utils.data.Subset(Seasonal(), [0, 1]), {**PERSISTENT, "looped_nominal_epoch": 2}),
        lambda: (SeasonalStream(), PERSISTENT),
        lambda: (DataLoader(Seasonal(), **PERSISTENT), None),
        lambda: (StatefulDataLoader(Seasonal(), **PERSISTENT), None),
    ],
)
def test_set_epoch_reaches_persistent_workers_and_after_a_resume_too(make, tmp_path):
    seen = read(*make(), tmp_path, epochs=2) + read(*make(), tmp_path, epochs=3)
    first = seen[0]  # A looped loader counts its passes from 1.
    assert seen == [first + epoch for epoch in (0, 0, 1, 1, 2, 2)]


@pytest.mark.parametrize("has_set_epoch", [False, True])
def test_workers_persist_if_they_need_no_new_copy_of_the_data_set(has_set_epoch):
    class Counting(Dataset):
        reads = 0

        def __len__(self):
            return 1

        def __getitem__(self, index):
            self.reads += 1
            return {"number": self.reads}

    data = Counting()
    if has_set_epoch:
        data.epoch = torch.zeros(()).share_memory_()
        data.set_epoch = data.epoch.fill_
    assert read(data, PERSISTENT, epochs=3) == [1, 2, 3]


def test_drop_last_leaves_no_example_out_of_a_score_or_a_prediction():
    [batch] = make_batches([10])
    data, brain, arguments = TensorDataset(*batch), make_brain(), {"batch_size": 4, "drop_last": True}
    expected = faulty_loss(mlp().eval()(batch[0]), batch).item()
    assert brain.evaluate(data, test_loader_kwargs=arguments) == pytest.approx(expected)
    assert brain.evaluate(iter(data), test_loader_kwargs=arguments) == pytest.approx(expected)
    assert len(torch.cat(list(brain.predict(data, arguments)))) == 10
    assert brain.evaluate(DataLoader(data, 5, drop_last=True)) == pytest.approx(expected)
    with pytest.raises(ValueError, match="VALID loader has drop_last"):
        brain.fit(range(1), data, DataLoader(data, **arguments))
    assert brain.global_step == 0


@pytest.mark.parametrize("collate", [default_collate, lambda rows: default_collate(rows)])
@pytest.mark.parametrize(
    ("batching", "sizes"),
    [({"batch_size": 2}, [2, 2, 2, 2, 1]), ({"batch_sampler": [[0, 1], [2, 3, 4, 5], [6, 7, 8]]}, [2, 4, 3])],
)
def test_a_pair_of_inputs_and_targets_is_not_taken_for_two_examples(collate, batching, sizes, caplog):
    class Weighing(Callback):
        def on_step_end(self, brain, step):
            weights.extend(step.weights)

    weights, data = [], TensorDataset(*make_batches([9])[0])
    make_brain(mlp(norm=False), callbacks=[Weighing()]).fit(
        range(1), data, None, None, {**batching, "collate_fn": collate}
    )
    assert weights == sizes and warnings_in(caplog) == []
