"""Sound programs that a resume, a skip or a test could break by restoring too much."""

import collections
import contextlib
import signal
import time
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from brain_core import Checkpointer, Stage
from tests.ranks import run_ranks
from tests.tasks import SGD, Regressor, assert_same, loader, make_batches, make_brain, mlp, warnings_in, with_fault

BATCHES = make_batches(4)
TOKEN = "hf_" + "AbCdEfGhIjKlMnOpQrStUvWxYz0123456789"


def command(cls, folder, model=mlp, stop=None, batches=BATCHES, **hparams):
    """Three epochs, stopped by a signal in step ``stop``."""

    class Stopping(cls):
        def on_fit_batch_start(self, batch, should_step):
            if self.global_step == stop:
                signal.raise_signal(signal.SIGTERM)

    torch.manual_seed(0)
    brain = make_brain(model(), SGD, Stopping, Checkpointer(folder), **hparams)
    with pytest.raises(SystemExit) if stop else contextlib.nullcontext():
        brain.fit(range(3), loader(batches), loader(make_batches(1, seed=2)))
    return brain


# What a program builds once, behind a flag or a count


class BuildsAFunction(Regressor):
    is_ready = False

    def compute_objectives(self, predictions, batch, stage):
        if not self.is_ready:
            self.criterion = partial(nn.functional.huber_loss, delta=0.5)
            self.is_ready = True
        return self.criterion(predictions, batch[1])


class RegistersAHook(Regressor):
    is_hooked = False

    def on_stage_start(self, stage, epoch=None):
        if not self.is_hooked:
            self.modules.model[0].register_forward_hook(lambda module, inputs, outputs: outputs * 2)
            self.is_hooked = True


class CountsDownAnIterator(Regressor):
    left = 0

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if not self.left:
            self.numbers = iter(range(5))
            self.left = 5
        self.left -= 1
        next(self.numbers)


class FillsAReplayBuffer(Regressor):
    def on_fit_start(self):
        self.replay = types.SimpleNamespace(items=[], size=0)
        super().on_fit_start()

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.replay.items.append(object())
        self.replay.size += 1
        assert len(self.replay.items) == self.replay.size


class Lazy(nn.Linear):
    def __init__(self, builds):
        super().__init__(4, 1)
        self.builds = builds
        self.width = 0
        self.is_built = False

    def forward(self, inputs):
        if self.builds == "function" and self.width != inputs.shape[1]:
            self.width = inputs.shape[1]
            self.finish = lambda outputs: outputs / 2
        elif self.builds == "layer" and not self.is_built:
            self.finish = nn.Softplus()
        elif self.builds == "hook" and not self.is_built:
            self.weight.register_hook(lambda grad: grad / 2)
        self.is_built = True
        outputs = super().forward(inputs)
        return outputs if self.builds == "hook" else self.finish(outputs)


LAZY = {
    **{cls.__name__: (cls, mlp) for cls in (BuildsAFunction, RegistersAHook, CountsDownAnIterator, FillsAReplayBuffer)},
    **{f"a module's {kind}": (Regressor, partial(Lazy, kind)) for kind in ("function", "layer", "hook")},
}


@pytest.mark.parametrize("stop", [6, 8])
@pytest.mark.parametrize("name", LAZY)
def test_what_a_resume_cannot_build_is_built_again_by_the_program(name, stop, tmp_path):
    cls, model = LAZY[name]
    command(cls, tmp_path / "stopped", model, stop)
    assert_same(command(cls, tmp_path / "stopped", model).modules, command(cls, tmp_path / "whole", model).modules)


def test_a_skip_does_not_have_a_hook_registered_twice(tmp_path):
    model = partial(Lazy, "hook")
    dirty = command(Regressor, tmp_path / "dirty", model, batches=[with_fault(BATCHES[0], "nan input"), *BATCHES])
    assert_same(dirty.modules, command(Regressor, tmp_path / "clean", model).modules)


def test_an_object_that_each_epoch_makes_anew_holds_nothing_else_back(tmp_path, caplog):
    class Annealing(Regressor):
        beta = 1.0
        is_late = False

        def on_stage_start(self, stage, epoch=None):
            if stage is Stage.TRAIN:
                self.scorer = object()
                self.beta /= 2
                self.is_late |= epoch == 1

    make_brain(cls=Annealing, checkpointer=Checkpointer(tmp_path)).fit(range(2), loader(BATCHES))
    (brain := make_brain(cls=Annealing, checkpointer=Checkpointer(tmp_path))).fit(range(3), loader(BATCHES))
    assert (brain.beta, brain.is_late, warnings_in(caplog)) == (1 / 8, True, [])


# Settings come from the command


class Greedy(Regressor):
    """It validates with a beam of 1, and saves before it has put the real width back."""

    def on_stage_start(self, stage, epoch=None):
        if stage is Stage.VALID:
            self.modules.model.beam = 1

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage is Stage.VALID:
            self.checkpointer.save_and_keep_only(meta={"loss": stage_loss}, min_keys=["loss"])
            self.modules.model.beam = 4


def test_a_test_leaves_a_modules_settings_alone_and_loads_its_arrays(tmp_path):
    def model(beam=4):
        layers = nn.Sequential(mlp(), nn.Identity())
        layers.beam = beam
        layers[1].seen = torch.zeros(())
        return layers

    class Counting(Greedy):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.modules.model[1].seen += 1

    trained = command(Counting, tmp_path, model)
    fresh = make_brain(model(10), SGD, Counting, Checkpointer(tmp_path))
    for brain, beam in ((trained, 4), (fresh, 10)):
        brain.evaluate(loader(BATCHES), min_key="loss")
        assert brain.modules.model.beam == beam
        assert brain.modules.model[1].seen == brain.global_step > 0


def test_a_changed_setting_wins_beside_state_in_a_list_and_in_an_object_that_never_changes(tmp_path):
    class Settings:
        def __init__(self, top):
            self.top = top

        def state_dict(self):
            return {"top": self.top}

        def load_state_dict(self, state):
            self.top = state["top"]

    class Halving(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.hparams.weights[0] /= 2

    command(Halving, tmp_path, stop=6, weights=[1.0, 1.0], settings=Settings(1))
    hparams = command(Halving, tmp_path, weights=[1.0, 7.0], settings=Settings(5)).hparams
    assert (hparams.weights, hparams.settings.top) == ([1 / 64, 7.0], 5)


def test_a_deadline_is_not_taken_over_from_the_stopped_process(tmp_path):
    class Timed(Regressor):
        deadline = None

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.deadline = self.deadline or time.time() + 3600

    assert command(Timed, tmp_path, stop=6).deadline < command(Timed, tmp_path).deadline


# What a checkpoint must not hold


@pytest.mark.parametrize("place", ["dict", "object", "list", "first value"])
def test_a_secret_that_a_hook_passes_around_is_not_saved(place, tmp_path, caplog):
    class Notifying(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if place == "dict":
                self.headers = {"Authorization": f"Bearer {TOKEN}"}
            elif place == "object":
                self.hparams.client.api_key = TOKEN
            elif place == "list":
                self.hparams.targets[0]["last"] = stage_loss
            else:
                self.hparams.hf_token = None

    settings = {"hf_token": TOKEN, "client": types.SimpleNamespace(), "targets": [{"api_key": TOKEN, "last": None}]}
    command(Notifying, tmp_path, **settings)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and [path for path in files if TOKEN.encode() in path.read_bytes()] == []
    assert warnings_in(caplog) == []


def test_a_replay_buffer_of_very_many_arrays_is_named_and_not_stored(tmp_path, caplog):
    class Replaying(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.hparams.replay.append((np.zeros(4), np.zeros(4)))

    replay = collections.deque((np.zeros(4), np.zeros(4)) for _ in range(3000))
    checkpoint = command(Replaying, tmp_path, replay=replay).checkpointer.find_checkpoint()
    assert ["hparams.replay, which is too large" in line for line in warnings_in(caplog)] == [True]
    assert checkpoint.paramfiles["brain"].stat().st_size < 100_000


# Ranks


class Pool:
    def __init__(self, seed):
        self.state = {"seed": seed, "draws": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Local(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams.pool.state["draws"] += 1
        self.hparams.norm(batch[0])


def whole_and_resumed(rank, folder):
    results = []
    for name, epochs in (("whole", 2), ("parts", 1), ("parts", 2)):
        state = {"pool": Pool(100 + rank), "norm": nn.BatchNorm1d(4)}
        brain = make_brain(mlp(norm=False), SGD, Local, Checkpointer(folder / name), **state)
        brain.fit(range(epochs), loader(make_batches(3, seed=rank)))
        results.append((state["pool"].state, state["norm"].running_mean.tolist()))
    return results[0], results[2]


def test_each_rank_gets_its_own_objects_back(tmp_path):
    first, second = run_ranks(whole_and_resumed, 2, tmp_path)
    assert first[0] == first[1] != second[1] == second[0]
