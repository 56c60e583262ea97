"""A folder belongs to one experiment, and the same command is never taken for another."""

import dataclasses
import logging
import os
import shutil
import signal
import tempfile
import time
import types
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset

from brain_core import EMA, Checkpointer, CheckpointError, EpochCounter, Stage, load_hparams, volatile
from tests.scripts import run_script
from tests.tasks import ADAM, Regressor, assert_same, joined, make_batches, make_brain, mlp, warnings_in

INPUTS, TARGETS = joined(make_batches([40]))
DATA = TensorDataset(INPUTS, TARGETS)


class Stoppable(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == getattr(self.hparams, "_stop", None):
            signal.raise_signal(signal.SIGTERM)


def fit(folder, data=DATA, model=None, epochs=range(2), valid=None, batch_size=8, cls=Stoppable, **hparams):
    brain = make_brain(model, ADAM, cls, Checkpointer(folder / "save"), **hparams)
    arguments = None if isinstance(data, DataLoader) else {"batch_size": batch_size}
    brain.fit(epochs, data, valid, train_loader_kwargs=arguments, valid_loader_kwargs={"batch_size": 8})
    return brain


def rows_of_fold(fold):
    return [row for row in range(40) if row % 5 != fold]


class Files(Dataset):
    """Knows its examples by their names alone."""

    def __init__(self, root, rows):
        self.root = root
        self.paths = [str(Path(root, "clips", f"{row}.wav")) for row in rows]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return DATA[int(Path(self.paths[index]).stem)]


class Computed(Dataset):
    def __init__(self, fold):
        self.fold = fold

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return DATA[rows_of_fold(self.fold)[index]]


class Arrays(Dataset):
    def __init__(self, fold):
        inputs = INPUTS.numpy()[rows_of_fold(fold)]
        self._inputs = (inputs - inputs.mean(0)) / inputs.std(0)  # Each fold has the same mean and variance.

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self._inputs[index], np.zeros(1, np.float32)


FOLDS = {
    "tensors": lambda fold: TensorDataset(*DATA[rows_of_fold(fold)]),
    "list": lambda fold: [DATA[row] for row in rows_of_fold(fold)],
    "subset": lambda fold: Subset(DATA, rows_of_fold(fold)),
    "concatenation": lambda fold: ConcatDataset([Subset(DATA, range(at, 40, 5)) for at in range(5) if at != fold]),
    "sampler": lambda fold: DataLoader(DATA, 8, sampler=SubsetRandomSampler(rows_of_fold(fold))),
    "files": lambda fold: Files("/corpus", rows_of_fold(fold)),
    "setting": Computed,
    "arrays": Arrays,
}


@pytest.mark.parametrize("kind", FOLDS)
def test_a_finished_run_refuses_another_fold_and_takes_its_own_again(tmp_path, kind):
    first = fit(tmp_path, FOLDS[kind](0))
    with pytest.raises(CheckpointError, match=r"has finished.*the training data, in .*output folder of their own"):
        fit(tmp_path, FOLDS[kind](1))
    assert_same(fit(tmp_path, FOLDS[kind](0)).modules, first.modules)


def test_folds_whose_files_have_the_same_names_are_told_apart(tmp_path):
    def fold(number):
        (folder := tmp_path / f"fold {number}" / "clips").mkdir(parents=True, exist_ok=True)
        for row in range(8):
            (folder / f"{row}.wav").write_text(f"{number} {row}")
        return Files(folder.parent, range(8))

    fit(tmp_path, fold(0))
    fit(tmp_path, fold(0))
    with pytest.raises(CheckpointError, match=r"in data\.paths"):
        fit(tmp_path, fold(1))


def test_folds_of_a_hugging_face_data_set_are_told_apart_and_no_image_is_opened(tmp_path):
    import datasets

    class Rows(Dataset):
        def __init__(self, fold):
            table = datasets.Dataset.from_dict(
                {"row": list(range(40)), "image": [{"path": "none.png", "bytes": None}] * 40}
            )
            self.splits = datasets.DatasetDict(
                train=table.cast_column("image", datasets.Image()).select(rows_of_fold(fold))
            )

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return DATA[self.splits["train"].select_columns("row")[index]["row"]]

    for _ in range(2):
        fit(tmp_path, Rows(0), epochs=range(1))
    with pytest.raises(CheckpointError, match=r"in data\.splits"):
        fit(tmp_path, Rows(1), epochs=range(1))


STREAMED_FOLD = """
import datasets
from huggingface_hub import HfFileSystem
from brain_core import Checkpointer, CheckpointError
from tests.resume.test_one_experiment import INPUTS, TARGETS
from tests.tasks import Regressor, make_brain

def fit(fold):
    table = datasets.Dataset.from_dict({"x": INPUTS.tolist(), "y": TARGETS.tolist()}).shard(2, fold)
    stream = table.to_iterable_dataset(num_shards=2).shuffle(seed=0).with_format("torch")
    brain = make_brain(cls=Named, checkpointer=Checkpointer("save"))
    brain.fit(range(1), stream, train_loader_kwargs={"batch_size": 5})
    return brain

class Named(Regressor):
    def transfer_batch_to_device(self, batch):
        return batch["x"], batch["y"]

HfFileSystem()  # As load_dataset does. Every stream then holds it, under a key that is new in each process.
print("steps:", fit(0).global_step)
try:
    fit(1)
except CheckpointError as error:
    print(error)
"""


def test_a_stream_of_hugging_face_is_the_same_in_a_new_process_and_its_shards_are_told_apart(tmp_path):
    (tmp_path / "fold.py").write_text(STREAMED_FOLD)
    for _ in range(2):
        output = run_script(tmp_path / "fold.py", cwd=tmp_path)
        assert "steps: 4" in output and "would have no effect: the training data" in output


def test_a_key_that_is_marked_with_an_underscore_is_no_longer_compared(tmp_path):
    fit(tmp_path, beam=4)
    assert fit(tmp_path, _beam=8).global_step == 10


def test_folds_of_large_data_are_told_apart(tmp_path):
    inputs = torch.randn(50_000, 4, generator=torch.Generator().manual_seed(0))

    def without(block):
        rows = torch.arange(50_000) // 5_000 != block
        return TensorDataset(inputs[rows], inputs[rows, :1])

    fit(tmp_path, without(8), epochs=range(1), batch_size=45_000)
    with pytest.raises(CheckpointError, match="the training data"):
        fit(tmp_path, without(9), epochs=range(1), batch_size=45_000)


@dataclasses.dataclass
class Config:
    smoothing: float


@pytest.mark.parametrize(
    ("first", "second", "named"),
    [
        ({"model": mlp(dropout=0.1)}, {"model": mlp(dropout=0.3)}, r"model\.3\.p from 0\.1 to 0\.3"),
        ({}, {"model": nn.Sequential(*mlp()[:2], nn.ReLU(), *mlp()[3:])}, r"model\.2 from Tanh to ReLU"),
        ({"spare": nn.Conv1d(1, 1, 3)}, {"spare": nn.Conv1d(1, 1, 3, dilation=2)}, r"spare\.dilation"),
        ({"cost": nn.functional.mse_loss}, {"cost": nn.functional.l1_loss}, "cost from mse_loss to l1_loss"),
        ({"kind": nn.GRU, "dtype": torch.half}, {"kind": nn.LSTM, "dtype": torch.float}, "GRU to LSTM; dtype from"),
        ({"noise": 0.1}, {"noise": 0.2}, "noise from 0.1 to 0.2"),
        ({}, {"noise": 0.2}, "noise from nothing to 0.2"),
        ({"seed": 1}, {"seed": 2}, "seed from 1 to 2"),
        ({"base": "lab/small"}, {"base": "lab/large"}, "base from 'lab/small' to 'lab/large'"),
        ({"mix": {"alpha": [1, 2]}}, {"mix": {"alpha": [1, 3]}}, r"mix\.alpha from \[1, 2\] to \[1, 3\]"),
        ({"mix": {"alpha": 1}}, {"mix": {}}, r"effect: mix\.alpha from 1 to nothing\. "),
        ({"config": Config(0.1)}, {"config": Config(0.2)}, r"config\.smoothing"),
        ({"cost": partial(max, floor=1)}, {"cost": partial(max, floor=2)}, r"cost\.floor"),
        ({"cost": nn.HuberLoss(delta=1.0)}, {"cost": nn.HuberLoss(delta=2.0)}, r"cost\.delta from 1 to 2"),
        ({"callbacks": [EMA(decay=0.9)]}, {"callbacks": [EMA(decay=0.8)]}, "EMA from .*0.9.* to .*0.8"),
        ({}, {"precision": "bf16"}, "precision from 'fp32' to 'bf16'"),
        ({}, {"batch_size": 4}, "the batch size from 8 to 4"),
        ({}, {"data": Subset(DATA, range(32))}, "the training data from 40 to 32 items"),
        ({"valid": Subset(DATA, [0, 1])}, {"valid": Subset(DATA, [1, 2])}, "the validation data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sweep_in_one_folder_is_refused_with_what_differs(tmp_path, first, second, named):
    fit(tmp_path, **first)
    with pytest.raises(CheckpointError, match=named):
        fit(tmp_path, **second)


@pytest.mark.parametrize("epochs", [lambda: EpochCounter(2), lambda: iter(range(2)), lambda: ["a", "b"]])
def test_a_finished_run_is_known_whatever_counts_its_epochs(tmp_path, epochs):
    fit(tmp_path, epochs=epochs(), noise=0.1)
    with pytest.raises(CheckpointError, match="noise from"):
        fit(tmp_path, epochs=epochs(), noise=0.2)


@pytest.mark.parametrize(
    ("first", "second"),
    [({"epochs": range(3)}, {"epochs": range(2)}), ({"optimizer_step_limit": 7}, {"optimizer_step_limit": 3})],
)
def test_a_shorter_run_does_not_get_a_longer_ones_weights(tmp_path, first, second):
    fit(tmp_path, **first)
    with pytest.raises(CheckpointError, match="has gone further than the command asks"):
        fit(tmp_path, **second)


def test_an_unfinished_run_goes_on_and_the_log_names_the_difference(tmp_path, caplog):
    with pytest.raises(SystemExit):
        fit(tmp_path, FOLDS["subset"](0), noise=0.1, _stop=3)
    assert fit(tmp_path, FOLDS["subset"](1), noise=0.2).global_step == 8
    assert "the command's changes: noise from 0.1 to 0.2; the training data, in data.indices." in caplog.text


def test_peeking_at_an_iterator_of_epochs_loses_none(tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, epochs=iter(range(3)), noise=0.1, _stop=7)
    assert fit(tmp_path, epochs=iter(range(3)), noise=0.2).global_step == 15


def test_a_test_of_another_architecture_says_so(tmp_path, caplog):
    fit(tmp_path, noise=0.1)
    other = nn.Sequential(*mlp()[:2], nn.ReLU(), *mlp()[3:])
    make_brain(other, checkpointer=Checkpointer(tmp_path / "save")).evaluate(DATA)
    assert warnings_in(caplog) == [
        "The command differs from the one that trained these weights: model.2 from Tanh to ReLU."
    ]


class Cached(Dataset):
    """A sound data set with much that differs from one start to the next."""

    def __init__(self, root):
        self.root, self.created, self.owner, self.api_key = root, time.time(), os.getpid(), uuid.uuid4().hex[:8]
        self.paths = [str(Path(root, "clips", f"{row}.wav")) for row in np.random.default_rng().permutation(40)]
        self.inputs = INPUTS * (1 + 1e-7 * np.random.default_rng().choice([-1, 1]))
        self.cache, self.reads, self.generator, self.encoder = {}, [], np.random.default_rng(), nn.Linear(2, 2)
        self.calls = self.epoch = 0
        self.hparams = {"output_folder": root, "log_interval": np.random.default_rng().integers(1, 999)}
        self.odd = [np.ma.masked_array([1.0], [True]), torch.eye(2).to_sparse(), torch.empty(2, device="meta")]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.calls += 1
        self.reads.append(index)
        return self.cache.setdefault(index, (self.inputs[index] + self.generator.normal(), TARGETS[index]))


class Counting(nn.Sequential):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Noting(Stoppable):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.history["losses"].append(stage_loss)
        self.hparams.history["count"] += 1
        self.hparams.beta *= 0.5


def restless_hparams(scratch):
    return {
        "objects": [object(), lambda: None, np.random.default_rng(), torch.rand(3)],
        "thing": object(),
        "names": {"alpha", "beta", "gamma"},
        "missing": float("nan"),
        "scratch": tempfile.mkdtemp(dir=scratch),
        "cache": Path(tempfile.mkdtemp(dir=scratch)),
        "hf_token": uuid.uuid4().hex[:12],
        "started": time.time(),
        "run_id": str(uuid.uuid4()),
        "stamp": time.strftime("run-%Y-%m-%d-") + str(time.perf_counter_ns()),
        "stamps": [f"run-{time.time_ns()}", int(time.time() * 1000)],
        "tag": time.strftime("%b%d_%H-%M-%S-") + str(time.perf_counter_ns())[-6:],
        "began": f"{time.ctime()} {time.perf_counter()}",
        "job_id": uuid.uuid4().hex[:8],
        "huge": 10**400,
        "_note": time.perf_counter(),
        "beta": 1.0,
    }


@pytest.mark.parametrize("shares_objects", [False, True], ids=["a new process", "a notebook's cell"])
def test_the_same_command_is_no_error_whatever_it_holds(tmp_path, shares_objects):
    def objects():
        data = Cached(tempfile.mkdtemp(dir=tmp_path))
        return {"data": data, "model": Counting(*mlp()), "history": {"losses": [], "count": 0}}

    shared = objects()
    brains = [
        fit(tmp_path, cls=Noting, **(shared if shares_objects else objects()), **restless_hparams(tmp_path))
        for _ in range(3)
    ]
    assert [brain.global_step for brain in brains] == [10] * 3


def test_describing_the_data_loads_no_example(tmp_path):
    fit(tmp_path, data := Cached(tmp_path))
    assert data.reads == 2 * list(range(40))


def test_a_moved_folder_is_no_error(tmp_path, monkeypatch):
    def run(name):
        folder = Path("results", name)
        return fit(folder, output_folder=str(folder), name=name, log=f"{folder}/log.txt", data=Files(folder, range(40)))

    monkeypatch.chdir(tmp_path)
    first = run("first")
    shutil.move("results/first", "results/kept")
    assert_same(run("kept").modules, first.modules)


def test_another_absolute_path_is_named_since_it_may_be_other_files(tmp_path, caplog):
    fit(tmp_path, pretrained="/models/small")
    fit(tmp_path, pretrained="/models/large")
    assert "may be another experiment: pretrained from /models/small to /models/large" in caplog.text


@pytest.mark.parametrize(
    ("empty", "filled", "named"),
    [([], ["flip"], "extra from [] to ['flip']"), ({}, {"p": 2}, "extra.p from nothing to 2")],
)
def test_a_container_that_was_empty_is_named_since_it_may_hold_results(tmp_path, caplog, empty, filled, named):
    fit(tmp_path, extra=empty)
    fit(tmp_path, extra=filled)
    assert f"may be another experiment: {named}. " in caplog.text


def test_another_value_from_the_environment_is_named_and_never_recorded(tmp_path, monkeypatch, caplog):
    (tmp_path / "hparams.yaml").write_text("fold: !applyref:os.getenv [FOLD]")
    for fold, lines in [("first fold", 0), ("first fold", 0), ("second fold", 1)]:
        monkeypatch.setenv("FOLD", fold)
        fit(tmp_path, **load_hparams(tmp_path / "hparams.yaml"))
        assert caplog.text.count("may be another experiment: fold, which the file computes") == lines
    assert [path for path in tmp_path.glob("save/*/*") if b"first fold" in path.read_bytes()] == []


def test_a_seed_is_compared_in_a_container_whose_process_has_that_number(tmp_path, monkeypatch):
    monkeypatch.setattr(volatile, "os", types.SimpleNamespace(getpid=lambda: 1))
    fit(tmp_path, seed=1)
    with pytest.raises(CheckpointError, match="seed from 1 to 2"):
        fit(tmp_path, seed=2)


def test_a_setting_that_the_folder_is_named_after_is_compared(tmp_path):
    fit(tmp_path / "huber", cost="huber")
    with pytest.raises(CheckpointError, match="cost from huber to 'squares'"):
        fit(tmp_path / "huber", cost="squares")


def test_settings_that_change_no_weight_are_free(tmp_path, caplog):
    fit(tmp_path)
    fit(tmp_path, log_interval=3, ckpt_interval_steps=2, nonfinite_patience=9, eval_precision="bf16")
    assert [line for line in warnings_in(caplog) if "changes" in line] == []


def test_no_secret_is_in_a_checkpoint(tmp_path):
    fit(tmp_path, hf_token="hunter2hunter2", store={"password": "hunter2hunter2"})
    assert [path for path in tmp_path.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []


NOTEBOOK = """
import logging, sys, torch
from brain_core import Checkpointer
from tests.tasks import loader, make_batches, make_brain

if sys.argv[1] == "basicConfig":
    logging.basicConfig()
for epochs in (1, 2):
    make_brain(checkpointer=Checkpointer("save")).fit(range(epochs), loader(make_batches(3)))
"""


@pytest.mark.parametrize("logging_set_up", ["none", "basicConfig"])
def test_a_resume_is_announced_without_logging_set_up(tmp_path, logging_set_up):
    (tmp_path / "cell.py").write_text(NOTEBOOK)
    assert run_script(tmp_path / "cell.py", logging_set_up, cwd=tmp_path).count("Resuming after step 3.") == 1


def test_a_user_who_silences_the_log_is_obeyed(tmp_path, caplog):
    fit(tmp_path, epochs=range(1))
    logging.getLogger("brain_core").setLevel(logging.ERROR)
    try:
        fit(tmp_path)
    finally:
        logging.getLogger("brain_core").setLevel(logging.NOTSET)
    assert "Resuming" not in caplog.text


class SavesLast(Regressor):
    def on_evaluate_start(self, max_key=None, min_key=None):
        self.init_optimizers()
        self.checkpointer.add_recoverable("optimizer", self.optimizer)
        super().on_evaluate_start(max_key, min_key)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.TEST:
            self.checkpointer.save_and_keep_only()


def test_a_checkpoint_that_a_test_saves_still_knows_its_experiment(tmp_path):
    fit(tmp_path, noise=0.1)
    make_brain(cls=SavesLast, checkpointer=Checkpointer(tmp_path / "save")).evaluate(DATA)
    fit(tmp_path, noise=0.1)
    with pytest.raises(CheckpointError, match="noise from"):
        fit(tmp_path, noise=0.2)
