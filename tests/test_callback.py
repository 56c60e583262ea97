"""The seam is real: early stopping and weight averaging, written here as callbacks, resume and roll back."""

import contextlib
import copy
import math
import signal

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from brain_core import Checkpointer, Guard, Rollback, Stage, Verdict
from brain_core.callback import Callback
from tests.ranks import run_ranks
from tests.tasks import ADAM, Regressor, assert_same, faulty_loss, loader, make_batches, make_brain, mlp, with_fault

DECAY = 0.9
BATCHES = make_batches(10)
# The model comes nearer to these for a while, and then leaves them.
VALID = [(inputs, 0.3 * targets) for inputs, targets in make_batches(2, seed=2)]


class EarlyStopping(Callback):
    def __init__(self, patience):
        self.patience, self.history = patience, []

    def on_fit_start(self, run):
        self.stop_if_due(run)

    def on_stage_end(self, run, stage, metrics):
        if stage == Stage.VALID:
            self.history.append(metrics["error"])
            self.stop_if_due(run)

    def stop_if_due(self, run):
        if self.history and self.history.index(min(self.history)) < len(self.history) - self.patience:
            run.optimizer_step_limit = run.optimizer_step

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


class Averaging(Callback):
    """Validates and tests with a moving average of the weights."""

    def __init__(self):
        self.average = []

    def on_step_end(self, run, step):
        if step.applied:
            weights = [weight.detach() for weight in run.modules.parameters()]
            self.average = [old.lerp(new, 1 - DECAY) for old, new in zip(self.average or weights, weights, strict=True)]

    @contextlib.contextmanager
    def _around_batches(self, run, stage, batches):
        self.swap(run, stage)
        try:
            yield batches
        finally:
            self.swap(run, stage)

    def swap(self, run, stage):
        for index, weight in enumerate(run.modules.parameters() if stage != Stage.TRAIN else ()):
            weight.data, self.average[index] = self.average[index], weight.data

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


class Task(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        if (stage, self.global_step) == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        loss = faulty_loss(predictions, batch)
        self.log("error", loss)
        return loss

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID and (stage, self.global_step, "saved") == self.hparams.stop:
            self.checkpointer.save_checkpoint()
            signal.raise_signal(signal.SIGTERM)


class AlarmAt(Guard):
    def __init__(self, step, since):
        self.step, self.since = step, since

    def check(self, record):
        return Verdict.alarm("made up", since=self.since) if record.step == self.step else Verdict.apply()


def fit(folder=None, stop=None, batches=BATCHES, **settings):
    average, stopping = Averaging(), EarlyStopping(patience=3)
    checkpointer = folder and Checkpointer(folder / "save")
    settings |= {"callbacks": [average, stopping], "max_grad_norm": None, "output_folder": folder, "stop": stop}
    brain = make_brain(mlp(norm=False), cls=Task, checkpointer=checkpointer, **settings)
    brain.fit(range(30), batches, loader(VALID), train_loader_kwargs={"batch_size": None})
    return list(brain.modules.parameters()), average.average, stopping.history


def by_hand(undo=None):
    """A plain loop with torch's own average. ``undo`` is a step, and the earlier one that it goes back to."""
    model, history, kept, step = mlp(norm=False), [], {}, 0
    average, optimizer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY)), ADAM(model.parameters())
    while not history or min(history) in history[-3:]:
        for batch in BATCHES:
            step += 1
            if undo and step == undo[0]:
                model, optimizer, average, history = kept[undo[1]]
                continue
            optimizer.zero_grad()
            faulty_loss(model(batch[0]), batch).backward()
            optimizer.step()
            average.update_parameters(model)
            kept[step] = copy.deepcopy((model, optimizer, average, history))
        history.append(math.fsum(faulty_loss(average(batch[0]), batch).item() for batch in VALID) / len(VALID))
    assert 4 <= len(history) < 25
    return list(model.parameters()), list(average.parameters()), history


def test_they_match_a_plain_loop_and_pass_over_a_skipped_step():
    assert_same(fit(batches=[with_fault(BATCHES[0], "nan input"), *BATCHES]), by_hand(), 1e-6)


@pytest.mark.parametrize("stop", [(Stage.TRAIN, 25), (Stage.VALID, 30), (Stage.VALID, 20, "saved")])
def test_they_resume_and_a_run_that_has_stopped_stays_stopped(stop, tmp_path):
    with pytest.raises(SystemExit):
        fit(tmp_path, stop)
    whole = fit()
    assert_same(fit(tmp_path), whole)
    assert_same(fit(tmp_path), whole)


def test_a_signal_never_saves_weights_that_a_callback_has_swapped_in_at_the_stages_start(tmp_path):
    class Doubling(Callback):
        def on_stage_start(self, run, stage):
            run.modules.model[0].weight.data *= 2 if stage == Stage.VALID else 1

        def on_stage_end(self, run, stage, metrics):
            run.modules.model[0].weight.data /= 2 if stage == Stage.VALID else 1

    def run(folder, stop=None):
        brain = make_brain(cls=Task, checkpointer=Checkpointer(folder), callbacks=[Doubling()], stop=stop)
        brain.fit(range(2), loader(BATCHES), loader(VALID))
        return brain.modules

    with pytest.raises(SystemExit):
        run(tmp_path / "stopped", (Stage.VALID, 10))
    assert_same(run(tmp_path / "stopped"), run(tmp_path / "whole"))


def test_a_rollback_gives_state_back_on_the_device_that_it_is_on():
    class Holding(Callback):
        value = torch.zeros(2)

        def on_step_end(self, run, step):
            if run.global_step == 3:
                self.value = self.value.to("meta")

        def state_dict(self):
            return {"value": self.value}

        def load_state_dict(self, state):
            self.value = state["value"]

    holding = Holding()
    brain = make_brain(callbacks=[holding], guards=[AlarmAt(9, since=8)], recovery=Rollback())
    brain.fit(range(1), loader(BATCHES + BATCHES[:8]))
    assert brain.optimizer_step == 9 and holding.value.is_meta


def recovering():
    return {"guards": [AlarmAt(35, since=31)], "recovery": Rollback(interval=5, keep=8, lr_factor=1.0)}


@pytest.mark.parametrize("resumed", [False, True])
def test_they_are_rolled_back(resumed, tmp_path, caplog):
    if resumed:
        with pytest.raises(SystemExit):
            fit(tmp_path, (Stage.TRAIN, 33), **recovering())
    result = fit(tmp_path if resumed else None, **recovering())
    assert "Rolled back to step 25" in caplog.text
    assert_same(result, by_hand(undo=(35, 25)), 1e-6)


def on_ranks(rank, folder):
    batches = [batch for batch in BATCHES for _ in range(2)]  # Both ranks get each batch.
    with pytest.raises(SystemExit):
        fit(folder, (Stage.TRAIN, 33), batches, **recovering())
    return fit(folder, None, batches, **recovering())


def test_and_so_on_two_ranks(tmp_path):
    for result in run_ranks(on_ranks, 2, tmp_path):
        assert_same(result, by_hand(undo=(35, 25)), 1e-5)


class Noting(Callback):
    def __init__(self, name, notes):
        self.note = lambda event: notes.append(f"{name} {event}")

    def on_fit_start(self, run):
        self.note("fit")

    def on_stage_start(self, run, stage):
        self.note(stage.name)

    def _on_update(self, run, update):
        assert all(each.grad is not None for each in update.parameters["opt_class"])
        self.note("update")

    def on_step_end(self, run, step):
        self.note("applied" if step.applied else "skipped")

    def on_stage_end(self, run, stage, metrics):
        self.note(f"{stage.name} {' '.join(metrics)}")

    def on_fit_end(self, run, error):
        self.note(f"end {error!r}")


def test_the_events_come_in_order_around_the_hooks():
    class Hooked(Regressor):
        def on_stage_start(self, stage, epoch=None):
            notes.append("start hook")

        def on_stage_end(self, stage, stage_loss, epoch=None):
            notes.append("end hook")
            self.log("score", 1.0)

    notes = []
    brain = make_brain(cls=Hooked, callbacks=[Noting("a", notes), "the user's own", Noting("b", notes)])
    brain.fit(range(1), loader([BATCHES[0], with_fault(BATCHES[1], "nan input")]))
    assert notes == [
        *("a fit", "b fit", "a TRAIN", "b TRAIN", "start hook", "a update", "b update", "a applied", "b applied"),
        *("a skipped", "b skipped", "end hook", "a TRAIN loss score", "b TRAIN loss score", "b end None", "a end None"),
    ]


def test_those_that_have_started_see_the_error():
    class Failing(Callback):
        def on_fit_start(self, run):
            raise OSError("full")

    notes = []
    with pytest.raises(OSError, match="full"):
        make_brain(callbacks=[Noting("a", notes), Failing(), Noting("b", notes)]).fit(range(1), loader(BATCHES))
    assert notes == ["a fit", "a end OSError('full')"]
