"""The events that a callback gets, and what a resume and a rollback do to it."""

import signal

import pytest

from brain_core import Callback, Checkpointer, Stage
from brain_core.callback import BuiltIn
from tests.tasks import Regressor, assert_same, faulty_loss, loader, make_batches, make_brain, with_fault

BATCHES, VALID = make_batches(10), make_batches(2, seed=2)


class Task(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        if (stage, self.global_step) == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        return faulty_loss(predictions, batch)


def test_a_signal_never_saves_weights_that_a_callback_has_swapped_in_at_the_stages_start(tmp_path):
    class Doubling(Callback):
        def on_stage_start(self, run, stage, epoch):
            run.modules.model[0].weight.data *= 2 if stage == Stage.VALID else 1

        def on_stage_end(self, run, stage, metrics, epoch):
            run.modules.model[0].weight.data /= 2 if stage == Stage.VALID else 1

    def run(folder, stop=None):
        brain = make_brain(cls=Task, checkpointer=Checkpointer(folder), callbacks=[Doubling()], stop=stop)
        brain.fit(range(2), loader(BATCHES), loader(VALID))
        return brain.modules

    with pytest.raises(SystemExit):
        run(tmp_path / "stopped", (Stage.VALID, 10))
    assert_same(run(tmp_path / "stopped"), run(tmp_path / "whole"))


class Noting(BuiltIn):
    def __init__(self, name, notes):
        self.note = lambda event: notes.append(f"{name} {event}")

    def on_fit_start(self, run):
        self.note("fit")

    def on_stage_start(self, run, stage, epoch):
        self.note(stage.name)

    def on_update(self, run, update):
        assert all(each.grad is not None for each in update.parameters["opt_class"])
        self.note("update")

    def on_step_end(self, run, step):
        self.note("applied" if step.applied else "skipped")

    def on_stage_end(self, run, stage, metrics, epoch):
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
    brain = make_brain(cls=Hooked, callbacks=[Noting("a", notes), Noting("b", notes)])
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


def test_what_a_callback_logs_is_in_its_steps_row_and_reaches_the_callbacks_after_it():
    class Logging(Callback):
        def on_step_end(self, brain, step):
            brain.log("mine", brain.global_step)

        def on_stage_end(self, brain, stage, metrics, epoch):
            brain.log("double", 2 * metrics["loss"])

    class Rows:
        def log_metrics(self, values, step):
            rows.setdefault(step, {}).update(values)

    rows, notes = {}, []
    brain = make_brain(callbacks=[Logging(), Noting("b", notes)], loggers=[Rows()], log_interval=1)
    brain.fit(range(1), loader(BATCHES[:2]), loader(VALID))
    assert [rows[step]["train/mine"] for step in (1, 2)] == [1, 2]
    assert rows[2]["valid/double"] == 2 * rows[2]["valid/loss"] and "b VALID loss double" in notes


def test_a_callback_that_was_not_built_is_refused():
    with pytest.raises(TypeError, match="callbacks takes objects"):
        make_brain(callbacks=[Noting])
