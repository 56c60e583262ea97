"""Every fit trains the epochs that it is given, and a resume passes over those that had finished."""

import signal

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from brain_core import EMA, Checkpointer, CheckpointError, EarlyStopping, EpochCounter, KeepBest, Rollback, Stage
from tests.ranks import run_ranks
from tests.released.runs import rows_of
from tests.tasks import ADAM, Regressor, assert_same, joined, loader, make_batches, make_brain, mlp, plain_loop

A, B = make_batches(4, seed=1), make_batches(7, seed=2)
SHUFFLED = {"batch_size": 6, "shuffle": True}


class Stoppable(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams._steps.append(self.global_step)
        if self.global_step == self.hparams._stop:
            signal.raise_signal(signal.SIGTERM)


def build(folder, stop=None, model=None, **hparams):
    checkpointer = folder and Checkpointer(folder / "save")
    hparams = {"_stop": stop, "_steps": [], "max_grad_norm": None, "output_folder": folder, **hparams}
    return make_brain(model, ADAM, Stoppable, checkpointer, **hparams)


EPOCHS = {
    "longer": lambda: (range(3), range(5)),
    "equal": lambda: (range(3), range(3)),
    "counting on": lambda: (range(3), range(3, 8)),
    "counters": lambda: (EpochCounter(3), EpochCounter(5)),
    "iterators": lambda: (iter(range(3)), iter(range(5))),
}


@pytest.mark.parametrize("saves", [True, False])
@pytest.mark.parametrize("kind", EPOCHS)
def test_a_second_fit_makes_all_its_updates(tmp_path, kind, saves):
    brain = build(tmp_path if saves else None)
    for epochs, batches in zip(EPOCHS[kind](), (A, B), strict=True):
        brain.fit(epochs, loader(batches))
    assert_same(brain.modules.model, plain_loop(3 * A + (3 if kind == "equal" else 5) * B)[0])


def two_phases(folder, kind="longer", stop=None, **hparams):
    """What comes between the fits depends on the first one's weights and random state, and changes the model."""
    brain = build(folder, stop, mlp(dropout=0.2), **hparams)
    first, second = EPOCHS[kind]()
    brain.fit(first, TensorDataset(*joined(A)), loader(A), train_loader_kwargs=SHUFFLED)
    scores = [brain.evaluate(loader(B)), brain.evaluate(loader(B), min_key="loss") if "callbacks" in hparams else 0]
    inputs = torch.randn(42, 4)
    labels = torch.cat([*brain.predict(loader([(inputs,)]))])
    brain.modules.model[4] = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 1))
    brain.fit(second, TensorDataset(inputs, labels), loader(A), train_loader_kwargs=SHUFFLED)
    return brain, scores


@pytest.mark.parametrize("stop", [5, 12, 13, 19, 30])
@pytest.mark.parametrize("kind", EPOCHS)
@pytest.mark.sampled
def test_a_resume_inside_either_fit_is_exact(tmp_path, kind, stop):
    straight, scores = two_phases(tmp_path / "straight", kind)
    with pytest.raises(SystemExit):
        two_phases(tmp_path, kind, stop)
    for steps in (straight.hparams._steps[stop:], []):  # And then the same command, once the run has finished.
        resumed, resumed_scores = two_phases(tmp_path, kind)
        assert (resumed.hparams._steps, resumed_scores) == (steps, scores)
        assert_same(resumed.modules, straight.modules)
    losses = [
        {row["step"]: row.get("valid/loss") for row in rows_of(each)} for each in (tmp_path, tmp_path / "straight")
    ]
    assert {step: losses[0][step] for step in losses[1]} == losses[1]


def with_everything(folder, stop=None):
    return two_phases(folder, stop=stop, callbacks=[KeepBest()], recovery=Rollback(interval=3))


def test_the_best_of_a_finished_fit_is_tested_again_on_a_resume(tmp_path):
    straight, scores = with_everything(tmp_path / "straight")
    with pytest.raises(SystemExit):
        with_everything(tmp_path, stop=40)
    resumed, resumed_scores = with_everything(tmp_path)
    assert resumed_scores == scores
    assert_same(resumed.modules, straight.modules)


def on_ranks(rank, folder):
    def run(folder, stop=None):
        brain = build(folder, stop, mlp(dropout=0.2), callbacks=[EMA()])
        for epochs, batches in ((range(2), A), (range(3), B[:4])):
            brain.fit(epochs, TensorDataset(*joined(batches)), loader(A), train_loader_kwargs=SHUFFLED)
        return brain.modules.state_dict()

    with pytest.raises(SystemExit):
        run(folder, stop=7)
    return run(folder), run(folder / "straight")


def test_a_resume_in_the_second_fit_is_exact_on_two_ranks(tmp_path):
    for resumed, straight in run_ranks(on_ranks, 2, tmp_path):
        assert_same(resumed, straight)


def active_learning(folder, stop=None, asks=False):
    """Each round draws its data at random, and is scored."""
    brain, scores = build(folder, stop), []
    for _ in range(6):
        brain.fit(range(1), loader([B[at] for at in torch.randperm(len(B))[:4]]))
        scores.append(next(brain.predict(loader(A))).sum().item() if asks else brain.evaluate(loader(A)))
    return brain, scores


@pytest.mark.parametrize("asks", [False, True], ids=["evaluate", "predict"])
def test_a_loop_of_fits_resumes_with_each_rounds_own_score(tmp_path, asks):
    straight, scores = active_learning(tmp_path / "straight", asks=asks)
    with pytest.raises(SystemExit):
        active_learning(tmp_path, 18, asks)
    for _ in range(2):
        resumed, resumed_scores = active_learning(tmp_path, asks=asks)
        assert resumed_scores == scores
        assert_same(resumed.modules, straight.modules)


def test_a_large_model_keeps_few_checkpoints_and_no_round_gets_another_ones_score(tmp_path, monkeypatch):
    monkeypatch.setattr("brain_core.resume.fits._ROOM", 0)
    brain, scores = active_learning(tmp_path)
    assert len(brain.checkpointer.list_checkpoints()) <= 4
    assert active_learning(tmp_path)[1] == scores
    with pytest.raises(CheckpointError, match="no checkpoint left from the end of fit 1"):
        active_learning(tmp_path, asks=True)


def test_a_second_fit_that_dies_at_once_can_be_mended(tmp_path):
    class Dying(Stoppable):
        def on_fit_batch_start(self, batch, should_step):
            if self.global_step > len(A) and self.hparams.size > 6:
                raise KeyboardInterrupt  # As with a kill, nothing more is saved.

    def run(size):
        hparams = {"_stop": None, "_steps": [], "max_grad_norm": None, "size": size}
        brain = make_brain(None, ADAM, Dying, Checkpointer(tmp_path), **hparams)
        brain.fit(range(1), loader(A))
        brain.fit(range(1), TensorDataset(*joined(B)), train_loader_kwargs={"batch_size": size})
        return brain

    with pytest.raises(KeyboardInterrupt):
        run(42)
    assert_same(run(6).modules.model, plain_loop(A + B)[0])


def test_other_data_for_either_fit_of_a_finished_run_is_an_error(tmp_path):
    def run(first, second):
        brain = build(tmp_path)
        brain.fit(range(2), loader(first))
        brain.fit(range(2), loader(second))

    run(A, B)
    for data in ((make_batches(4, seed=9), B), (A, make_batches(7, seed=9))):
        with pytest.raises(CheckpointError, match="the training data"):
            run(*data)


@pytest.mark.parametrize("later", [range(2, 4), range(4)], ids=["counting on", "more epochs"])
def test_a_script_whose_second_brain_trains_on_can_be_run_again(tmp_path, later):
    for _ in range(2):
        (first := build(tmp_path, epochs=2)).fit(range(2), loader(A))
        assert_same(first.modules.model, plain_loop(2 * A)[0])
        (second := build(tmp_path, epochs=4)).fit(later, loader(A))
        assert_same(second.modules.model, plain_loop(4 * A)[0])


def test_one_long_fit_takes_over_from_two_that_counted_on(tmp_path):
    brain = build(tmp_path, stop=14)
    brain.fit(range(2), loader(A))
    with pytest.raises(SystemExit):
        brain.fit(range(2, 5), loader(A))
    (whole := build(tmp_path)).fit(range(5), loader(A))
    assert_same(whole.modules.model, plain_loop(5 * A)[0])


def test_a_new_process_counts_on_after_the_last_of_several_fits(tmp_path):
    brain = build(tmp_path)
    brain.fit(range(1), loader(A))
    brain.fit(range(2), loader(B))
    (later := build(tmp_path)).fit(range(2, 3), loader(B))
    assert_same(later.modules.model, plain_loop(A + 3 * B)[0])


def test_a_second_fit_in_a_folder_of_its_own_resumes(tmp_path):
    def run(stop=None):
        brain = build(tmp_path, stop)
        brain.fit(range(1), loader(A))
        brain.checkpointer = Checkpointer(tmp_path / "second")
        brain.fit(range(2), loader(B))
        return brain

    with pytest.raises(SystemExit):
        run(stop=9)
    resumed = run()
    assert resumed.hparams._steps == list(range(10, 19))
    assert_same(resumed.modules.model, plain_loop(A + 2 * B)[0])


def test_a_fit_that_was_interrupted_goes_on_when_it_is_called_again(tmp_path):
    brain = build(tmp_path, stop=6)
    brain.fit(range(1), loader(A))
    with pytest.raises(SystemExit):
        brain.fit(range(2), loader(B))
    brain.fit(range(2), loader(B))
    assert_same(brain.modules.model, plain_loop(A + 2 * B)[0])


@pytest.mark.parametrize("saves", [True, False])
def test_an_early_stop_ends_one_fit_and_not_the_next(tmp_path, saves):
    brain = build(tmp_path if saves else None, callbacks=[EarlyStopping(patience=1, min_delta=99)])
    brain.fit(range(9), loader(A), loader(A))
    assert brain.global_step == 2 * len(A)
    brain.fit(range(9), loader(B), loader(B))  # Its first score on other data is a best of its own.
    assert brain.global_step == 2 * len(A) + 2 * len(B)


def test_scores_on_an_earlier_fits_validation_data_do_not_compete(tmp_path):
    harder = [(inputs, targets + 3) for inputs, targets in B]
    brain = build(tmp_path, callbacks=[KeepBest()])
    brain.fit(range(2), loader(A), loader(A))
    brain.fit(range(3), loader(harder), loader(harder))
    best = min(row["valid/loss"] for row in rows_of(tmp_path) if row["step"] > 8 and "valid/loss" in row)
    for each in (brain, build(tmp_path)):
        assert each.evaluate(loader(harder), min_key="loss") == pytest.approx(best)


class Scored(Stoppable):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.log("score", self.global_step if self.global_step > 14 or self.global_step < 5 else 0)


@pytest.mark.parametrize("interval", [None, 3], ids=["after an epoch", "inside one"])
def test_more_patience_takes_a_stopped_run_on_to_the_end_of_one_that_had_it(tmp_path, interval):
    def run(folder, patience):
        callbacks = [EarlyStopping(patience=patience, max_key="score")]
        hparams = {"callbacks": callbacks, "valid_interval_steps": interval, "_stop": None, "_steps": []}
        brain = make_brain(mlp(dropout=0.2), ADAM, Scored, Checkpointer(folder), **hparams)
        brain.fit(range(6), TensorDataset(*joined(A)), loader(A), train_loader_kwargs=SHUFFLED)
        return brain

    assert run(tmp_path, 1).global_step == run(tmp_path, 1).global_step == (6 if interval else 8)
    patient, straight = run(tmp_path, 9), run(tmp_path / "straight", 9)
    assert patient.global_step == 24
    assert_same(patient.modules, straight.modules)


def test_a_stop_of_the_users_own_lasts(tmp_path, caplog):
    class Satisfied(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.stop_training("it is good enough")

    for epochs in (3, 9):
        (brain := make_brain(cls=Satisfied, checkpointer=Checkpointer(tmp_path))).fit(range(epochs), loader(A))
        assert brain.global_step == len(A)
    assert "was stopped at step 4: it is good enough" in caplog.text
