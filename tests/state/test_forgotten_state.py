"""State that is easy for one of a skip, salvage and a resume to forget, and state that must cost nothing."""

import collections
import contextlib
import copy
import gc
import json
import shutil
import signal
import statistics
import sys
import tracemalloc
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset

from brain_core import (
    EMA,
    Callback,
    Checkpointer,
    DivergenceGuard,
    EarlyStopping,
    FlopsMonitor,
    Freeze,
    KeepBest,
    NoiseScaleMonitor,
    ParameterMonitor,
    Rollback,
    Salvage,
    SpikeGuard,
    Stage,
    TimerMonitor,
    TrainingDiverged,
)
from tests.tasks import (
    ADAM,
    DECAY,
    SGD,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    with_fault,
)

BATCHES = make_batches(8)
EPOCH = BATCHES[:4]


def with_nan_example(step, batches=BATCHES):
    return [*batches[: step - 1], with_fault(batches[step - 1], "nan example")[:2], *batches[step:]]


def with_nan_batch(step):
    return [*BATCHES[: step - 1], with_fault(BATCHES[step - 1], "nan input")[:2], *BATCHES[step:]]


def without_batch(step):
    return BATCHES[: step - 1] + BATCHES[step:]


def without_example(step):
    return [*BATCHES[: step - 1], tuple(each[1:] for each in BATCHES[step - 1]), *BATCHES[step:]]


class Killed(BaseException):
    pass


def run(folder, cls=Regressor, batches=EPOCH, *, stop=None, kill=None, epochs=3, fit_kwargs=None, **hparams):
    """One start of a program, which gets a signal in step ``stop``, or dies as step ``kill`` begins.

    A kill leaves the folder as it was at that moment, whatever the Brain writes on its way out.
    """
    remains = folder.with_name("remains")

    class Interrupted(cls):
        def on_fit_batch_start(self, batch, should_step):
            if self.global_step == kill:
                shutil.copytree(folder, remains)
                raise Killed
            if self.global_step == stop:
                signal.raise_signal(signal.SIGTERM)
            super().on_fit_batch_start(batch, should_step)

    checkpointer = Checkpointer(folder / "checkpoints")
    brain = make_brain(mlp(norm=False), ADAM, Interrupted, checkpointer, output_folder=str(folder), **hparams)
    with pytest.raises(Killed if kill else SystemExit) if kill or stop else contextlib.nullcontext():
        brain.fit(range(epochs), loader(batches) if isinstance(batches, list) else batches, **(fit_kwargs or {}))
    if kill:
        shutil.rmtree(folder)
        remains.rename(folder)
    return brain


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def values_in(folder):
    """Each value in the metrics, by step and name, other than those that depend on the machine."""
    varying = ("time", "per_second", "memory_mb", "events")
    rows = lines_of(folder / "metrics.jsonl")
    values = {(row["step"], name): value for row in rows for name, value in row.items() if not name.endswith(varying)}
    # A stop gets a row for its event.
    steps = {step for step, name in values if "/" in name}
    return {(step, name): value for (step, name), value in values.items() if step in steps}


def events_in(folder, kind):
    rows = lines_of(folder / "metrics.jsonl")
    return [(row["step"], each["message"]) for row in rows for each in row.get("events", ()) if each["kind"] == kind]


# A running mean that is no buffer


class Codebook(nn.Module):
    def __init__(self, kept_as, written):
        super().__init__()
        self.written = written
        if kept_as == "buffer":
            self.register_buffer("mean", torch.zeros(4))
        else:
            self.mean = nn.Parameter(torch.zeros(4), False) if kept_as == "frozen parameter" else torch.zeros(4)

    def forward(self, inputs):
        mean = self.mean.detach().lerp(inputs.mean(0), 0.1)
        if self.written == "in place":
            self.mean.copy_(mean)
        elif self.written == "through data":
            self.mean.data.copy_(mean)
        elif self.written == "as new data":
            self.mean.data = mean
        else:
            self.mean = nn.Parameter(mean, False) if isinstance(self.mean, nn.Parameter) else mean
        return inputs - self.mean


@pytest.mark.parametrize("step", [1, 6])
@pytest.mark.parametrize("salvages", [False, True], ids=["skip", "salvage"])
@pytest.mark.parametrize("written", ["in place", "through data", "as new data", "rebound"])
@pytest.mark.parametrize("kept_as", ["frozen parameter", "tensor"])
def test_a_running_mean_survives_a_nan_example_as_a_buffer_does(kept_as, written, salvages, step):
    model = nn.Sequential(Codebook(kept_as, written), mlp())
    train(with_nan_example(step), model, max_grad_norm=None, salvage=salvages)
    expected = nn.Sequential(Codebook("buffer", written), mlp())
    plain_loop(without_example(step) if salvages else without_batch(step), expected)
    assert_same(model[0].mean.data, expected[0].mean)
    assert_same(model[1], expected[1])


# What hooks have changed, across a resume


class WarmupWithOptimizer(Regressor):
    def init_optimizers(self):
        super().init_optimizers()
        self.warmup = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=14)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.warmup.step()


class WarmupAfterTheLoad(Regressor):
    def on_fit_start(self):
        super().on_fit_start()
        self.warmup = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=14)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.warmup.step()


class MeanTeacher(Regressor):
    def __init__(self, modules, opt_class, hparams, **kwargs):
        teacher = copy.deepcopy(modules["model"]).requires_grad_(False)
        super().__init__(modules, opt_class, {**hparams, "teacher": teacher}, **kwargs)

    def compute_objectives(self, predictions, batch, stage):
        return faulty_loss(predictions, batch) + (predictions - self.hparams.teacher(batch[0])).square().mean()

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        for mean, weight in zip(self.hparams.teacher.parameters(), self.modules.model.parameters(), strict=True):
            mean.data.lerp_(weight.data, 0.2)


class Penalised(Regressor):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.beta = 1.0

    def compute_objectives(self, predictions, batch, stage):
        return faulty_loss(predictions, batch) + self.beta * predictions.square().mean()


class AnnealedAfterEachBatch(Penalised):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.beta *= 0.9


class AnnealedBeforeEachEpoch(Penalised):
    def on_stage_start(self, stage, epoch=None):
        self.beta *= 0.5


class AnnealedAfterEachEpoch(Penalised):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.beta *= 0.5


class LimitedByHook(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        if self.global_step == 2:
            self.optimizer_step_limit = 11


class HalvedAfterItsSave(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.checkpointer.save_and_keep_only(meta={"loss": stage_loss})
        self.optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    "cls",
    [
        WarmupWithOptimizer,
        WarmupAfterTheLoad,
        MeanTeacher,
        AnnealedAfterEachBatch,
        AnnealedBeforeEachEpoch,
        AnnealedAfterEachEpoch,
        LimitedByHook,
        HalvedAfterItsSave,
    ],
)
def test_a_resume_has_what_hooks_had_changed(cls, tmp_path):
    whole = run(tmp_path / "whole", cls)
    for interruption in [{"kill": 5}, {"stop": 6}, {"kill": 10}]:
        run(tmp_path / "run", cls, **interruption)
    resumed = run(tmp_path / "run", cls)
    assert resumed.optimizer_step == whole.optimizer_step
    assert getattr(resumed, "beta", None) == getattr(whole, "beta", None)
    assert_same(resumed.optimizer, whole.optimizer)
    assert_same(resumed.modules, whole.modules)
    if cls is MeanTeacher:
        assert_same(resumed.hparams.teacher, whole.hparams.teacher)


# Large containers under Salvage


@pytest.mark.parametrize("starts", ["empty", "full"])
@pytest.mark.parametrize("tight_from", [1, 30], ids=["from the first batch", "late"])
def test_a_large_counter_counts_each_example_once_when_test_batches_are_split(tight_from, starts):
    words = torch.arange(3200) % 1500
    batches = [(*batch, ids) for batch, ids in zip(make_batches([64] * 50), words.split(64), strict=True)]
    overflows = []

    class Counting(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            self.counts.update(batch[2].tolist())
            if self.step >= tight_from and len(predictions) > 16:
                overflows.append(self.step)
                raise torch.OutOfMemoryError("Out of memory.")
            return faulty_loss(predictions, batch[:2])

    brain = make_brain(cls=Counting, salvage=Salvage())
    brain.counts = collections.Counter(dict.fromkeys(range(1500 if starts == "full" else 0), 0))
    brain.evaluate(loader(batches))
    assert overflows
    assert sum(brain.counts.values()) == len(words)
    assert brain.counts == collections.Counter(words.tolist())


def work_in_each_step(table):
    """Return the calls of each step, and the most bytes that it has allocated: one call can copy a whole list."""
    calls, allocated = [0], []

    def count(frame, event, argument):
        calls[-1] += event in ("call", "c_call")

    class Measuring(Callback):
        def on_step_end(self, brain, step):
            if tracemalloc.is_tracing():
                allocated.append(tracemalloc.get_traced_memory()[1])
                calls.append(0)
                tracemalloc.stop()
            if brain.global_step >= 3:  # An epoch's first two steps back up everything, and the third notes the result.
                tracemalloc.start()
                sys.setprofile(count)

    brain = make_brain(salvage=Salvage(), callbacks=[Measuring()])
    brain.table = table
    profiler = sys.getprofile()
    try:
        brain.fit(range(1), loader(make_batches(12)))
    finally:
        sys.setprofile(profiler)
        tracemalloc.stop()
    return calls[:-1], allocated


@pytest.mark.parametrize("container", [list, lambda arrays: dict(enumerate(arrays))], ids=["list", "dict"])
def test_a_constant_table_adds_no_work_to_a_step(container):
    size = 40_000
    plain_calls, plain_bytes = work_in_each_step(None)
    calls, allocated = work_in_each_step(container(np.zeros(3) for _ in range(size)))
    assert sum(calls) <= 1.02 * sum(plain_calls)
    assert statistics.mean(allocated) < statistics.mean(plain_bytes) + size  # A shallow copy takes 8 bytes an item.


# A stop at the edge of an epoch


class Stream(IterableDataset):
    def __init__(self, rewinds):
        self.rewinds = rewinds
        self.position = 0

    def __iter__(self):
        inputs, targets = make_batches([21])[0]
        if self.rewinds == "at the next start" and self.position == len(inputs):
            self.position = 0
        while self.position < len(inputs):
            self.position += 1
            yield inputs[self.position - 1], targets[self.position - 1], self.position - 1
        if self.rewinds == "at its end":
            self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("stop", [2, 3, 6])
@pytest.mark.parametrize("rewinds", ["at its end", "at the next start"])
def test_a_stream_with_state_trains_each_epoch_once_wherever_it_is_stopped(rewinds, stop, tmp_path):
    seen = []

    class Noting(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            seen.extend(batch[2].tolist())
            return faulty_loss(predictions, batch[:2])

    settings = {"fit_kwargs": {"train_loader_kwargs": {"batch_size": 8}}, "max_grad_norm": None}
    run(tmp_path / "run", Noting, Stream(rewinds), stop=stop, **settings)
    resumed = run(tmp_path / "run", Noting, Stream(rewinds), **settings)
    assert seen == list(range(21)) * 3
    batches = list(zip(*(each.split(8) for each in make_batches([21])[0]), strict=True))
    assert_same(resumed.modules.model, plain_loop(batches, mlp(norm=False), epochs=3)[0])


@pytest.mark.parametrize(("log_interval", "validates"), [(10, False), (10, True), (4, False)])
@pytest.mark.parametrize("stop", [4, 8], ids=["first epoch", "last epoch"])
def test_a_stop_in_an_epochs_last_step_changes_no_loss_and_no_row(stop, log_interval, validates, tmp_path):
    losses = []

    class Listening(Callback):
        def on_stage_end(self, brain, stage, metrics, epoch):
            if stage is Stage.TRAIN:
                losses.append(metrics["loss"])

    def start(name, **kwargs):
        valid = {"valid_set": loader(BATCHES[4:6])} if validates else {}
        hparams = {"scheduler_factory": DECAY, "log_interval": log_interval, "max_grad_norm": None}
        run(tmp_path / name, epochs=2, fit_kwargs=valid, callbacks=[Listening()], **hparams, **kwargs)

    start("run", stop=stop)
    start("run")
    by_step = plain_loop(EPOCH, mlp(norm=False), epochs=2, schedule=DECAY)[2]
    assert losses == pytest.approx([statistics.mean(by_step[:4]), statistics.mean(by_step[4:])])
    start("whole")
    assert (stop, "train/lr") in values_in(tmp_path / "whole")
    assert values_in(tmp_path / "run") == values_in(tmp_path / "whole")


# Events and rows across a resume


@pytest.mark.parametrize("bad_step", [3, 6], ids=["before the checkpoint", "after the checkpoint"])
def test_a_bad_example_is_one_event_and_one_line_after_a_kill(bad_step, tmp_path):
    def start(name, **kwargs):
        hparams = {"salvage": Salvage(), "ckpt_interval_steps": 4, "log_interval": 1}
        run(tmp_path / name, batches=with_nan_example(bad_step), epochs=1, **hparams, **kwargs)

    start("whole")
    start("run", kill=8)
    start("run")
    assert [step for step, _ in events_in(tmp_path / "whole", "salvage")] == [bad_step]
    assert events_in(tmp_path / "run", "salvage") == events_in(tmp_path / "whole", "salvage")
    assert lines_of(tmp_path / "run" / "bad_examples.jsonl") == lines_of(tmp_path / "whole" / "bad_examples.jsonl")


@pytest.mark.parametrize("skips", [False, True], ids=["sound", "the step that is due is skipped"])
@pytest.mark.parametrize("interruption", [{"stop": 2}, {"stop": 3}, {"kill": 5}], ids=str)
def test_a_parameter_monitor_has_the_same_rows_across_a_resume(interruption, skips, tmp_path):
    def start(name, **kwargs):
        hparams = {"monitors": [ParameterMonitor(interval=3)], "ckpt_interval_steps": 3}
        run(tmp_path / name, batches=with_nan_batch(3) if skips else BATCHES, epochs=1, **hparams, **kwargs)

    start("whole")
    start("run", **interruption)
    start("run")
    expected = values_in(tmp_path / "whole")
    assert {step for step, name in expected if name.startswith("params/")} == {3 + skips, 6}
    assert values_in(tmp_path / "run") == expected


# Optimizers that the program steps


def step_by_hand(model, optimizer, batch, *, with_closure):
    def closure():
        optimizer.zero_grad()
        loss = faulty_loss(model(batch[0]), batch)
        loss.backward()
        return loss

    if with_closure:
        return optimizer.step(closure).detach()
    loss = closure()
    optimizer.step()
    return loss.detach()


def stepped_by_hand(batches, opt_class):
    model = mlp(seed=1)
    optimizer = opt_class(model.parameters())
    for batch in batches:
        step_by_hand(model, optimizer, batch, with_closure=True)
    return model, optimizer


def assert_same_optimizer(actual, expected):
    """LBFGS has None among its state, which torch does not compare, and a mere count of its closure's calls."""

    def state_of(optimizer):
        states = optimizer.state_dict()["state"].values()
        return [{key: it for key, it in state.items() if it is not None and key != "func_evals"} for state in states]

    assert_same(state_of(actual), state_of(expected))


LBFGS = partial(torch.optim.LBFGS, lr=0.1, max_iter=3)


@pytest.mark.parametrize("step", [1, 6])
@pytest.mark.parametrize("kept_in", ["brain", "hparams"])
@pytest.mark.parametrize(
    ("opt_class", "with_closure"),
    [(ADAM, False), (SGD, False), (ADAM, True), (LBFGS, True)],
    ids=["Adam", "SGD", "Adam with a closure", "LBFGS"],
)
def test_a_nan_batch_leaves_no_trace_in_an_optimizer_that_a_hook_steps(opt_class, with_closure, kept_in, step):
    def owner(brain):
        return brain if kept_in == "brain" else brain.hparams

    class Probing(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            step_by_hand(self.hparams.probe, owner(self).probe_optimizer, batch, with_closure=with_closure)

    brain = make_brain(cls=Probing, probe=mlp(seed=1), max_grad_norm=None)
    owner(brain).probe_optimizer = opt_class(brain.hparams.probe.parameters())
    brain.fit(range(1), loader(with_nan_batch(step)))
    probe, optimizer = stepped_by_hand(without_batch(step), opt_class)
    assert_same(brain.hparams.probe, probe)
    assert_same_optimizer(owner(brain).probe_optimizer, optimizer)
    assert_same(brain.modules.model, plain_loop(without_batch(step))[0])


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.parametrize(("spoil", "clean"), [(with_nan_batch, without_batch), (with_nan_example, without_example)])
def test_a_nan_leaves_no_trace_where_a_hook_steps_on_the_gradients_of_the_brains_own_pass(spoil, clean, step):
    """As for a centre loss: the second optimizer's parameter is in the loss, and outside the modules."""

    class Centred(Regressor):
        def compute_forward(self, batch, stage):
            return super().compute_forward(batch, stage) + self.centre

        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.centre_optimizer.step()
            self.centre_optimizer.zero_grad()

    def fit(batches):
        brain = make_brain(cls=Centred, max_grad_norm=None)
        brain.centre = nn.Parameter(torch.zeros(1))
        brain.centre_optimizer = ADAM([brain.centre])
        brain.fit(range(1), loader(batches))
        return brain

    brain = fit(spoil(step))
    expected = fit(clean(step))
    assert expected.centre.item() != 0
    assert_same(brain.centre, expected.centre)
    assert_same(brain.centre_optimizer, expected.centre_optimizer)
    assert_same(brain.modules, expected.modules)


@pytest.mark.parametrize("step", [1, 8])
@pytest.mark.parametrize("opt_class", [ADAM, SGD, LBFGS], ids=["Adam", "SGD", "LBFGS"])
def test_a_nan_batch_leaves_no_trace_in_a_step_with_a_closure(opt_class, step):
    class WithClosure(Regressor):
        def fit_batch(self, batch):
            return step_by_hand(self.modules.model, self.optimizer, batch, with_closure=True)

    brain = train(with_nan_example(step), mlp(seed=1), opt_class, WithClosure)
    model, optimizer = stepped_by_hand(without_batch(step), opt_class)
    assert_same(brain.modules.model, model)
    assert_same_optimizer(brain.optimizer, optimizer)
    assert (brain.optimizer_step, brain.skipped_steps) == (len(BATCHES) - 1, 1)


# Dropped Brains


@pytest.fixture
def no_collector():
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    if was_enabled:
        gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_brains_that_are_made_in_a_loop_keep_one_model_alive():
    models = weakref.WeakSet()
    for _ in range(30):
        brain = train(BATCHES[:2])
        models.add(brain.modules.model)
        assert len(models) == 1


class OwnStep(Regressor):
    def fit_batch(self, batch):
        return step_by_hand(self.modules.model, self.optimizer, batch, with_closure=False)


FEATURES = {
    "nothing": lambda folder: {},
    "checkpointer": lambda folder: {"checkpointer": Checkpointer(folder), "ckpt_interval_steps": 3},
    "background saves": lambda folder: {"checkpointer": Checkpointer(folder, background=True)},
    "output folder": lambda folder: {"output_folder": str(folder)},
    "scheduler": lambda folder: {"scheduler_factory": DECAY},
    "salvage": lambda folder: {"salvage": Salvage(), "output_folder": str(folder)},
    "rollback": lambda folder: {"recovery": Rollback(), "nonfinite_patience": 0, "output_folder": str(folder)},
    "guards": lambda folder: {"guards": [SpikeGuard(), DivergenceGuard()]},
    "callbacks": lambda folder: {
        "callbacks": [EMA(), EarlyStopping(), KeepBest(), Freeze(modules="model.0", until_step=1), Callback()],
        "checkpointer": Checkpointer(folder),
    },
    "ParameterMonitor": lambda folder: {"monitors": [ParameterMonitor(interval=1)]},
    "NoiseScaleMonitor": lambda folder: {"monitors": [NoiseScaleMonitor(interval=1)]},
    "FlopsMonitor": lambda folder: {"monitors": [FlopsMonitor(interval=1)]},
    "TimerMonitor": lambda folder: {"monitors": [TimerMonitor(interval=1)]},
    "hooks and a teacher": lambda folder: {"cls": MeanTeacher, "checkpointer": Checkpointer(folder)},
    "own step": lambda folder: {"cls": OwnStep},
}


def references_to(brain):
    return {"Brain": weakref.ref(brain), "weights": weakref.ref(brain.modules.model[0].weight)}


def alive(references):
    return [name for name, reference in references.items() if reference() is not None]


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("use", ["unused", "sound fit and test", "fit with a bad example"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_dropped_brain_frees_its_model_at_once(feature, use, tmp_path):
    brain = make_brain(**FEATURES[feature](tmp_path))
    if use != "unused":
        brain.fit(range(1), loader(with_nan_example(2, EPOCH) if "bad" in use else EPOCH), loader(EPOCH[:1]))
    if use == "sound fit and test":
        brain.evaluate(loader(EPOCH[:1]))
        list(brain.predict(loader(EPOCH[:1])))
    references = references_to(brain)
    del brain
    assert not alive(references)


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["diverged", "stopped", "resumed"])
def test_a_brain_from_an_interrupted_run_is_freed_too(ending, tmp_path):
    class Stopping(Regressor):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            if self.global_step == 2:
                signal.raise_signal(signal.SIGTERM)

    for _ in range(2 if ending == "resumed" else 1):
        brain = make_brain(cls=Stopping, checkpointer=Checkpointer(tmp_path), nonfinite_patience=0)
        with contextlib.suppress(SystemExit, TrainingDiverged):
            brain.fit(range(1), loader(with_nan_batch(1) if ending == "diverged" else EPOCH))
    assert brain.optimizer_step == {"diverged": 0, "stopped": 2, "resumed": len(EPOCH)}[ending]
    references = references_to(brain)
    del brain
    assert not alive(references)
