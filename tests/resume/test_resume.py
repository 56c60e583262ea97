"""Resuming at every place, with every kind of loader and epoch counter."""

import itertools
import random
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from brain_core import Checkpointer, CheckpointError, EpochCounter, Stage, TrainingDiverged, seed_everything
from tests.resume.killable import POINTS, Augmented, run
from tests.tasks import NAN, Regressor, assert_same, loader, make_batches, make_brain, mlp, train, warnings_in


def signal_at(point, occurrence, number=signal.SIGTERM):
    count = itertools.count(1)
    return lambda name: name == point and next(count) == occurrence and signal.raise_signal(number)


@pytest.mark.parametrize("point", ["batch", "validation", "epoch start", "epoch end"])
@pytest.mark.sampled
def test_a_signal_at_any_place_resumes_exactly(point, tmp_path):
    whole = run(tmp_path / "whole", precision="fp16")
    for occurrence in range(1, POINTS[point] + 1):
        folder = tmp_path / str(occurrence)
        with pytest.raises(SystemExit) as stop:
            run(folder, signal_at(point, occurrence), precision="fp16")
        assert stop.value.code == 143
        assert_same(run(folder, precision="fp16"), whole)


@pytest.mark.parametrize("epochs", [lambda: range(3), lambda: [5, 5, 5], lambda: iter("abc")])
def test_plain_iterables_do_not_repeat_finished_epochs(epochs, tmp_path):
    with pytest.raises(SystemExit):
        run(tmp_path / "stopped", signal_at("batch", 10), epochs=epochs())
    whole = run(tmp_path / "whole", epochs=epochs())
    assert_same(run(tmp_path / "stopped", epochs=epochs()), whole)
    assert_same(run(tmp_path / "stopped", epochs=epochs()), whole)


class Stoppable(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)


def fit(folder, make_data, stop=None, epochs=3, **settings):
    seed_everything(0)
    brain = make_brain(mlp(dropout=0.2), cls=Stoppable, checkpointer=Checkpointer(folder), stop=stop, **settings)
    data, arguments = make_data()
    brain.fit(EpochCounter(epochs), data, train_loader_kwargs=arguments)
    return brain


class SelfShuffling:
    def __init__(self):
        self.epoch, self.random = 0, np.random.default_rng(1)

    def __len__(self):
        return 30

    def __iter__(self):
        self.epoch += 1
        return iter(np.roll(self.random.permutation(30), self.epoch).tolist())


class Stream(IterableDataset):
    def __iter__(self):
        data = Augmented(30)
        return (data[index] for index in random.sample(range(30), 30))


def seeded():
    return torch.Generator().manual_seed(4)


LOADERS = {
    "own generator": lambda: (Augmented(30), {"batch_size": 6, "shuffle": True, "generator": seeded()}),
    "weighted": lambda: (Augmented(30), {"batch_size": 6, "sampler": WeightedRandomSampler(torch.rand(30), 30)}),
    "own sampler": lambda: (Augmented(30), {"batch_size": 6, "sampler": SelfShuffling()}),
    "ready batches": lambda: (make_batches(5), {"batch_size": None, "shuffle": True}),
    "looped": lambda: (Augmented(18), {"batch_size": 6, "shuffle": True, "looped_nominal_epoch": 5}),
    "torchdata": lambda: (StatefulDataLoader(Augmented(30), batch_size=6, shuffle=True), None),
    "plain": lambda: (DataLoader(Augmented(30), batch_size=6, shuffle=True), None),
    "stream": lambda: (Stream(), {"batch_size": 6}),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_kind_of_loader_goes_on_from_its_place(kind, tmp_path, caplog):
    whole = fit(tmp_path / "whole", LOADERS[kind])
    for stop in (2, 5, 6, 9):
        with pytest.raises(SystemExit):
            fit(tmp_path / str(stop), LOADERS[kind], stop)
        assert_same(fit(tmp_path / str(stop), LOADERS[kind]).modules, whole.modules)
    fit(tmp_path / "edge", LOADERS[kind], epochs=1)
    assert_same(fit(tmp_path / "edge", LOADERS[kind]).modules, whole.modules)
    assert any("may not be exact" in line for line in warnings_in(caplog)) == (kind in ("plain", "stream"))


def test_examples_before_the_checkpoint_are_not_loaded_again(tmp_path):
    first, second = Augmented(30), Augmented(30)
    with pytest.raises(SystemExit):
        fit(tmp_path, lambda: (first, {"batch_size": 6, "shuffle": True}), stop=3)
    fit(tmp_path, lambda: (second, {"batch_size": 6, "shuffle": True}), epochs=1)
    assert sorted(first.loaded + second.loaded) == list(range(30))


def test_a_changed_order_is_reported(tmp_path, caplog):
    with pytest.raises(SystemExit):
        fit(tmp_path, lambda: (Augmented(30), {"batch_size": 6}), stop=3)
    fit(tmp_path, lambda: (Augmented(30), {"batch_size": 5}))
    assert any("does not repeat the order" in line for line in warnings_in(caplog))


def test_raising_the_step_limit_goes_on_inside_the_epoch(tmp_path):
    data = LOADERS["own generator"]
    for limit in (7, 7, 9):
        assert fit(tmp_path / "cut", data, optimizer_step_limit=limit).optimizer_step == limit
    assert_same(fit(tmp_path / "cut", data).modules, fit(tmp_path / "whole", data).modules)


def test_a_script_with_two_fits_resumes_in_the_second(tmp_path):
    def script(folder, stop=None):
        brain = make_brain(cls=Stoppable, checkpointer=Checkpointer(folder), stop=stop)
        for epochs, seed in ((range(2), 1), (range(2, 4), 2)):
            brain.fit(epochs, make_batches(3, seed), train_loader_kwargs={"batch_size": None})
        return brain

    with pytest.raises(SystemExit):
        script(tmp_path / "stopped", stop=10)
    resumed = script(tmp_path / "stopped")
    assert resumed.global_step == 12
    assert_same(resumed.modules, script(tmp_path / "whole").modules)


@pytest.mark.parametrize(
    ("settings", "steps"), [({"ckpt_interval_steps": 2}, [2, 4]), ({"ckpt_interval_minutes": 1e-9}, [3, 4])]
)
def test_intervals_save_and_keep_the_last_two(settings, steps, tmp_path):
    class Crashing(Regressor):
        def on_fit_batch_start(self, batch, should_step):
            if self.step == 5:
                raise RuntimeError("crash")

    with pytest.raises(RuntimeError, match="crash"):
        train(make_batches(9), cls=Crashing, checkpointer=Checkpointer(tmp_path), **settings)
    saved = Checkpointer(tmp_path).list_checkpoints()
    assert sorted((found.meta["step"], found.meta["epoch"]) for found in saved) == [(step, 0) for step in steps]


def test_a_damaged_latest_checkpoint_costs_only_its_interval(tmp_path):
    data = LOADERS["own generator"]
    with pytest.raises(SystemExit):
        fit(tmp_path / "hurt", data, stop=8, ckpt_interval_steps=3)
    Checkpointer(tmp_path / "hurt").find_checkpoint().paramfiles["optimizer"].write_bytes(b"PK")
    assert_same(fit(tmp_path / "hurt", data).modules, fit(tmp_path / "whole", data).modules)


def test_weights_that_turn_non_finite_never_replace_a_good_checkpoint(tmp_path):
    class Corrupting(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.step == 3:
                self.modules.model[0].weight.data[0, 0] = NAN

    with pytest.raises(TrainingDiverged, match=r"0\.weight"):
        train(make_batches(9), cls=Corrupting, checkpointer=Checkpointer(tmp_path), ckpt_interval_steps=1)
    assert Checkpointer(tmp_path).find_checkpoint().meta["step"] == 2


def test_evaluate_tests_the_best_checkpoint_or_else_the_latest(tmp_path):
    class Worsening(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage == Stage.TRAIN:
                self.checkpointer.save_and_keep_only(meta={"error": epoch}, min_keys=["error"])

    batches = make_batches(3)
    train(batches, cls=Worsening, epochs=3, checkpointer=Checkpointer(tmp_path))
    for key, epochs in ((None, 3), ("error", 1)):
        brain = train(batches, checkpointer=Checkpointer(tmp_path), test_only=True)
        assert brain.evaluate(loader(batches), min_key=key) == train(batches, epochs=epochs).evaluate(loader(batches))


def test_a_changed_model_is_refused_by_key(tmp_path):
    train(make_batches(1), torch.nn.Linear(4, 1), checkpointer=Checkpointer(tmp_path))
    with pytest.raises(CheckpointError, match="weight"):
        train(make_batches(1), torch.nn.Linear(3, 1), checkpointer=Checkpointer(tmp_path))


def test_a_signal_never_saves_weights_that_validation_has_swapped_in(tmp_path):
    class Swapping(Regressor):
        def on_stage_start(self, stage, epoch=None):
            if stage == Stage.VALID:
                self.modules.model[0].weight.data *= 2
                signal.raise_signal(signal.SIGTERM)

        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage == Stage.VALID:
                self.modules.model[0].weight.data /= 2

    batches = make_batches(3)
    with pytest.raises(SystemExit):
        make_brain(cls=Swapping, checkpointer=Checkpointer(tmp_path)).fit(range(2), loader(batches), loader(batches))
    saved = torch.load(Checkpointer(tmp_path).find_checkpoint().paramfiles["model"], weights_only=True)
    assert_same(saved, train(batches).modules.model)


def test_a_second_ctrl_c_stops_at_once_and_earlier_handlers_come_back(tmp_path):
    class Impatient(Regressor):
        def on_fit_batch_start(self, batch, should_step):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = [signal.getsignal(number) for number in numbers]
    with pytest.raises(KeyboardInterrupt):
        train(make_batches(3), cls=Impatient, checkpointer=Checkpointer(tmp_path))
    assert not Checkpointer(tmp_path).list_checkpoints()
    assert [signal.getsignal(number) for number in numbers] == before


def test_fit_works_off_the_main_thread(tmp_path):
    thread = threading.Thread(target=train, args=[make_batches(3)], kwargs={"checkpointer": Checkpointer(tmp_path)})
    thread.start()
    thread.join()
    assert Checkpointer(tmp_path).find_checkpoint().meta["step"] == 3
