"""Work is saved without being asked: by the clock, with a checkpoint to fall back on, and when one rank fails."""

import contextlib
import logging.handlers
import os
import signal
import types

import pytest
import torch
from torch.utils.data import TensorDataset

from brain_core import Callback, Checkpointer, FullyShard, KeepBest, Rollback, Stage, gather_from_ranks
from brain_core.resume import autosave
from tests.ranks import run_ranks
from tests.tasks import (
    ADAM,
    DECAY,
    Regressor,
    assert_same,
    joined,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    warnings_in,
)

BATCHES = make_batches(5)


@pytest.mark.parametrize(("settings", "steps"), [({}, [3, 6, 9]), ({"ckpt_interval_minutes": 0}, [])])
def test_a_long_epoch_is_saved_every_half_hour(tmp_path, monkeypatch, caplog, settings, steps):
    class Slow(Regressor):
        def on_fit_batch_start(self, batch, should_step):
            saved.update(each.meta["step"] for each in self.checkpointer.list_checkpoints())

    saved, brain = set(), make_brain(cls=Slow, checkpointer=Checkpointer(tmp_path), **settings)
    monkeypatch.setattr(autosave, "time", types.SimpleNamespace(monotonic=lambda: 600.0 * brain.global_step))
    brain.fit(range(1), loader(make_batches(11)))
    assert (sorted(saved), warnings_in(caplog)) == (steps, [])


class KeepingOne(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID and not self.hparams.callbacks:
            self.checkpointer.save_and_keep_only({"loss": -epoch}, min_keys=["loss"])


@pytest.mark.parametrize("damage", [lambda data: data[:99], lambda data: data[:-9] + bytes(9)], ids=["cut", "changed"])
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("callbacks", [[], [KeepBest()]], ids=["a hook", "KeepBest"])
def test_a_run_that_keeps_one_checkpoint_outlives_its_damage(tmp_path, callbacks, background, damage):
    def run(epochs):
        checkpointer = Checkpointer(tmp_path, background=background)
        brain = make_brain(mlp(norm=False), ADAM, KeepingOne, checkpointer, callbacks=callbacks, max_grad_norm=None)
        brain.fit(range(epochs), loader(BATCHES), loader(BATCHES))
        return brain

    (only,) = run(3).checkpointer.list_checkpoints()  # So an average of all that are listed is what it was.
    assert len(list(tmp_path.rglob("manifest.json"))) == 2
    only.paramfiles["model"].write_bytes(damage(only.paramfiles["model"].read_bytes()))
    assert_same(run(5).modules.model, plain_loop(BATCHES, mlp(norm=False), epochs=5)[0])


class Failing(Regressor):
    def compute_forward(self, batch, stage):
        if (stage, self.global_step) == self.hparams._fault[:2] and self.rank in self.hparams._fault[2]:
            raise torch.OutOfMemoryError("out of memory")
        return super().compute_forward(batch, stage)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams._seen.append((self.global_step, batch[0][:, 0].tolist()))


def train(folder, fault=(None, None, ()), **hparams):
    checkpointer = Checkpointer(folder / "save", background=hparams.pop("background", False))
    hparams |= {"_fault": fault, "_seen": (seen := []), "output_folder": folder, "scheduler_factory": DECAY}
    brain = make_brain(mlp(norm=False), ADAM, Failing, checkpointer, recovery=Rollback(interval=4), **hparams)
    data = TensorDataset(*joined(make_batches(20)))
    brain.fit(range(2), data, loader(BATCHES), train_loader_kwargs={"batch_size": 6, "shuffle": True})
    return seen, brain.modules.state_dict()


def fail(rank, folder, fault, hparams):
    """A rank that waits in a collective fails once the other has exited."""
    with pytest.raises(Exception, match=r"out of memory|Connection"):
        train(folder, fault, **hparams)
    os._exit(0)


def crash(folder, fault, **hparams):
    with pytest.raises(FileNotFoundError, match="result"):  # No rank returns.
        run_ranks(fail, 2, folder, fault, hparams)
    return Checkpointer(folder / "save").list_checkpoints()


def resumed_and_straight(rank, folder):
    return train(folder), train(folder / "straight")


@pytest.mark.parametrize(
    ("fault", "hparams", "step"),
    [
        ((Stage.TRAIN, 18, [1]), {}, 17),
        ((Stage.TRAIN, 18, [0]), {}, 17),
        ((Stage.TRAIN, 18, [0, 1]), {"background": True, "ckpt_interval_steps": 4}, 17),
        ((Stage.VALID, 20, [1]), {}, 20),
    ],
    ids=["rank 1", "rank 0", "both", "in a validation"],
)
def test_the_steps_before_a_rank_fails_are_saved_and_each_example_comes_once(tmp_path, fault, hparams, step):
    assert [each.meta["step"] for each in crash(tmp_path, fault, **hparams)].count(step) == 1
    for (seen, weights), (all_seen, straight) in run_ranks(resumed_and_straight, 2, tmp_path):
        assert seen == all_seen[step:]
        assert_same(weights, straight)


def warnings_of_resume(rank, folder):
    logging.getLogger("brain_core").addHandler(handler := logging.handlers.BufferingHandler(1000))
    train(folder)
    return [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


def test_what_another_rank_has_saved_is_not_taken_for_another_experiment(tmp_path):
    crash(tmp_path, (Stage.TRAIN, 18, [1]))
    [warning] = run_ranks(warnings_of_resume, 2, tmp_path)[0]
    assert "no longer bit-exact" in warning


class Gathering(Callback):
    def state_dict(self):
        return {"ranks": gather_from_ranks(torch.distributed.get_rank())}

    def load_state_dict(self, state):
        assert state["ranks"] == [0, 1]


@pytest.mark.parametrize(
    "hparams", [{"parallel": FullyShard()}, {"callbacks": [Gathering()]}], ids=["shards", "gathers"]
)
def test_no_rank_saves_alone_what_needs_the_others(tmp_path, hparams):
    assert [each.meta["step"] for each in crash(tmp_path, (Stage.TRAIN, 18, [1]), **hparams)] == [10]


def test_a_resume_with_another_batch_size_has_the_rest_of_the_epoch(tmp_path):
    def rows(size, stop=None):
        hparams = {"_fault": (Stage.TRAIN, stop, [0]), "_seen": (seen := []), "salvage": False}
        brain = make_brain(mlp(norm=False), ADAM, Failing, Checkpointer(tmp_path), **hparams)
        with pytest.raises(torch.OutOfMemoryError) if stop else contextlib.nullcontext():
            brain.fit(range(1), data, train_loader_kwargs={"batch_size": size, "shuffle": True})
        return [row for _, batch in seen for row in batch]

    data = TensorDataset(*joined(make_batches(8)))
    assert sorted(rows(6, stop=3) + rows(3)) == sorted(data.tensors[0][:, 0].tolist())


@pytest.mark.parametrize("saves_at", [4, 5, 6])
def test_a_hooks_save_inside_a_window_loses_none_of_its_batches(tmp_path, saves_at):
    class Impatient(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.step == self.hparams._saves_at:
                self.checkpointer.save_checkpoint()
                raise KeyboardInterrupt

    def run(folder, saves_at=None):
        settings = {"grad_accumulation_factor": 3, "_saves_at": saves_at}
        brain = make_brain(mlp(norm=False), ADAM, Impatient, Checkpointer(folder), **settings)
        brain.fit(range(1), make_batches(9), train_loader_kwargs={"batch_size": None})
        return brain.modules, brain.global_step

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, saves_at)
    (resumed, steps), (straight, _) = run(tmp_path), run(tmp_path / "straight")
    assert steps == 3
    assert_same(resumed, straight)


class Growing(Regressor):
    """Thaws the first layer by giving it a group of its own."""

    def init_optimizers(self):
        self.optimizer = ADAM(self.modules.model[4].parameters())
        self.optimizers_dict = {"opt_class": self.optimizer} if self.hparams.listed else None

    def on_stage_start(self, stage, epoch=None):
        if epoch == 1:
            self.optimizer.add_param_group({"params": self.modules.model[0].parameters(), "lr": 0.003})

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.modules.zero_grad()
        if self.global_step == self.hparams._stop:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("stop", [3, 5, 7, 12])
@pytest.mark.parametrize("listed", [True, False])
def test_a_group_that_a_hook_adds_resumes_exactly(tmp_path, listed, stop):
    def run(folder, stop=None):
        brain = make_brain(mlp(norm=False), None, Growing, Checkpointer(folder), _stop=stop, listed=listed)
        brain.fit(range(3), loader(BATCHES))
        return brain

    with pytest.raises(SystemExit):
        run(tmp_path, stop)
    resumed, straight = run(tmp_path), run(tmp_path / "straight")
    assert_same(resumed.modules, straight.modules)
    assert_same(resumed.optimizer, straight.optimizer)
