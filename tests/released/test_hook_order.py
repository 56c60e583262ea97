"""The order of the hooks, and the counters that each of them sees.

In a trace, ``step/global_step/optimizer_step/should_step:`` gives those attributes for the calls that follow it.
"""

import inspect
import math
import signal

import pytest

from brain_core import Brain, Checkpointer, DivergenceGuard, KeepBest, Stage
from tests.tasks import SGD, Regressor, make_batches, mlp, with_fault

# Each hook, with the arguments that a trace shows. A call is noted as it begins.
HOOKS = {
    "make_dataloader": ["stage"],
    "on_fit_start": [],
    "on_evaluate_start": ["max_key", "min_key"],
    "init_optimizers": [],
    "on_stage_start": ["stage", "epoch"],
    "on_stage_end": ["stage", "epoch"],
    "zero_grad": [],
    "batch_weight": [],
    "transfer_batch_to_device": [],
    "fit_batch": [],
    "evaluate_batch": ["stage"],
    "on_fit_batch_start": ["should_step"],
    "compute_forward": ["stage"],
    "compute_objectives": ["stage"],
    "backward": [],
    "optimizers_step": [],
    "freeze_optimizers": [],
    "clip_gradients": [],
    "on_fit_batch_end": ["should_step"],
}
READY = {"batch_size": None}

FIT_AND_EVALUATE = """
    0/0/0/True:  make_dataloader(TRAIN) make_dataloader(VALID) on_fit_start init_optimizers on_stage_start(TRAIN,1)
                 zero_grad batch_weight
    1/1/0/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) batch_weight
    2/1/0/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    2/1/1/True:  on_fit_batch_end(True) batch_weight
    3/2/1/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) batch_weight
    4/2/1/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers on_fit_batch_end(False)
                 batch_weight
    5/3/1/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    5/3/2/True:  on_fit_batch_end(True) zero_grad on_stage_end(TRAIN,1)
    0/3/2/True:  on_stage_start(VALID,1)
    1/3/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID)
    2/3/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID) on_stage_end(VALID,1)
    0/3/2/True:  make_dataloader(TEST) on_evaluate_start(None,loss) on_stage_start(TEST,None)
    1/3/2/True:  batch_weight transfer_batch_to_device evaluate_batch(TEST) compute_forward(TEST)
                 compute_objectives(TEST)
    2/3/2/True:  batch_weight transfer_batch_to_device evaluate_batch(TEST) compute_forward(TEST)
                 compute_objectives(TEST) on_stage_end(TEST,None)
"""

STREAM = """
    0/0/0/True:  make_dataloader(TRAIN) on_fit_start init_optimizers on_stage_start(TRAIN,1) zero_grad batch_weight
    1/1/0/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) batch_weight
    2/1/0/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    2/1/1/True:  on_fit_batch_end(True) batch_weight
    3/2/1/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) optimizers_step freeze_optimizers
                 clip_gradients
    3/2/2/False: zero_grad on_stage_end(TRAIN,1)
    0/2/2/False: on_stage_start(TRAIN,2) zero_grad batch_weight
    1/3/2/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) batch_weight
    2/3/2/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    2/3/3/True:  on_fit_batch_end(True) batch_weight
    3/4/3/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) optimizers_step freeze_optimizers
                 clip_gradients
    3/4/4/False: zero_grad on_stage_end(TRAIN,2)
"""

RESUMED_IN_TRAINING = """
    0/0/0/True:  make_dataloader(TRAIN) make_dataloader(VALID) on_fit_start init_optimizers
    2/1/1/True:  on_stage_start(TRAIN,1) zero_grad batch_weight
    3/2/1/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    3/2/2/True:  on_fit_batch_end(True) zero_grad on_stage_end(TRAIN,1)
    0/2/2/True:  on_stage_start(VALID,1)
    1/2/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID)
    2/2/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID) on_stage_end(VALID,1)
"""

RESUMED_IN_VALIDATION = """
    0/0/0/True:  make_dataloader(TRAIN) make_dataloader(VALID) on_fit_start init_optimizers
    0/2/2/True:  on_stage_start(VALID,1)
    1/2/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID)
    2/2/2/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID) on_stage_end(VALID,1)
"""

RESUMED_BETWEEN_EPOCHS = """
    0/0/0/True:  make_dataloader(TRAIN) make_dataloader(VALID) on_fit_start init_optimizers
    0/2/2/True:  on_stage_start(TRAIN,2) zero_grad batch_weight
    1/3/2/False: transfer_batch_to_device fit_batch on_fit_batch_start(False) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward on_fit_batch_end(False) batch_weight
    2/3/2/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    2/3/3/True:  on_fit_batch_end(True) batch_weight
    3/4/3/True:  transfer_batch_to_device fit_batch on_fit_batch_start(True) compute_forward(TRAIN)
                 compute_objectives(TRAIN) backward optimizers_step freeze_optimizers clip_gradients
    3/4/4/True:  on_fit_batch_end(True) zero_grad on_stage_end(TRAIN,2)
    0/4/4/True:  on_stage_start(VALID,2)
    1/4/4/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID)
    2/4/4/True:  batch_weight transfer_batch_to_device evaluate_batch(VALID) compute_forward(VALID)
                 compute_objectives(VALID) on_stage_end(VALID,2)
"""


def noting(name):
    method = getattr(Regressor, name)

    def hook(self, *args, **kwargs):
        given = inspect.signature(getattr(Brain, name)).bind(self, *args, **kwargs)
        given.apply_defaults()
        shown = [given.arguments[key] for key in HOOKS[name]]
        arguments = ",".join(value.name if isinstance(value, Stage) else str(value) for value in shown)
        seen = f"{self.step}/{self.global_step}/{self.optimizer_step}/{self.should_step}:"
        call = f"{name}({arguments})" if shown else name
        self.hparams._calls.append((seen, call))
        if (seen, call) == self.hparams.stop_at:
            signal.raise_signal(signal.SIGTERM)
        return method(self, *args, **kwargs)

    return hook


class Traced:
    """Builds Brains that override, and so note, every hook but those ``left_alone``."""

    def __init__(self, left_alone):
        self.left_alone = left_alone
        self.cls = type("Noting", (Regressor,), {name: noting(name) for name in HOOKS if name not in left_alone})

    def brain(self, checkpointer=None, stop_at=None, **settings):
        hparams = {"_calls": [], "stop_at": stop_at, **settings}
        run_opts = {"device": "cpu", "noprogressbar": True, "grad_accumulation_factor": 2}
        return self.cls({"model": mlp()}, SGD, hparams, run_opts, checkpointer)

    def check(self, brain, trace):
        expected, seen = [], None
        for word in trace.split():
            if word.endswith(":"):
                seen = word
            elif word not in self.left_alone:
                expected.append((seen, word))
        assert brain.hparams._calls == expected


@pytest.fixture(params=[("fit_batch", "optimizers_step"), ()], ids=["default step", "overridden step"])
def traced(request):
    """To override either method makes the step a hand-written one, which must call the other hooks alike."""
    return Traced(request.param)


def test_a_fit_with_accumulation_a_skip_and_validation_and_then_evaluate(traced, tmp_path):
    batches = make_batches(5)
    batches[2] = with_fault(batches[2], "nan input")
    no_reruns = {"salvage": False, "guards": [DivergenceGuard(tolerance=math.inf)]}
    brain = traced.brain(Checkpointer(tmp_path), callbacks=[KeepBest()], **no_reruns)
    brain.fit([1], batches, make_batches(2), train_loader_kwargs=READY, valid_loader_kwargs=READY)
    brain.evaluate(make_batches(2), min_key="loss", test_loader_kwargs=READY)
    traced.check(brain, FIT_AND_EVALUATE)


class Stream:
    def __iter__(self):
        return iter(make_batches(3))


def test_a_stream_with_a_short_last_window(traced):
    brain = traced.brain()
    brain.fit([1, 2], Stream())
    traced.check(brain, STREAM)


@pytest.mark.parametrize(
    ("stop_at", "trace"),
    [
        (("1/1/0/False:", "compute_forward(TRAIN)"), RESUMED_IN_TRAINING),
        (("1/2/2/True:", "compute_forward(VALID)"), RESUMED_IN_VALIDATION),
        (("2/2/2/True:", "on_stage_end(VALID,1)"), RESUMED_BETWEEN_EPOCHS),
    ],
    ids=["in training", "in validation", "between epochs"],
)
def test_a_resumed_run(traced, stop_at, trace, tmp_path):
    def fit(brain, epochs):
        brain.fit(epochs, make_batches(3), make_batches(2), train_loader_kwargs=READY, valid_loader_kwargs=READY)

    epochs = [1, 2] if trace is RESUMED_BETWEEN_EPOCHS else [1]
    with pytest.raises(SystemExit):
        fit(traced.brain(Checkpointer(tmp_path), stop_at), epochs)
    brain = traced.brain(Checkpointer(tmp_path))
    fit(brain, epochs)
    traced.check(brain, trace)
