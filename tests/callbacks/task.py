"""A run with any of the everyday features, and a plain PyTorch loop with the same ones."""

import copy
import dataclasses
import math
import signal
from functools import partial

import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import TensorDataset

from brain_core import EMA, Checkpointer, EarlyStopping, Freeze, KeepBest, Rollback, Stage, TotalSteps
from tests.tasks import ADAM, NAN, AlarmAt, Regressor, joined, make_batches, make_brain

STEPS, EPOCHS, SIZE, DECAY, INTERVAL, PATIENCE, THAW = 10, 12, 8, 0.8, 4, 3, 7
INPUTS, TARGETS = joined(make_batches([SIZE] * STEPS))
# The model comes nearer to these for a while, and then leaves them. Their last batch is short.
VALID = TensorDataset(INPUTS[:21], 0.3 * TARGETS[:21])
FEATURES = ("ema", "stopping", "best", "freeze", "interval", "schedule")
ALARM, UNDONE_TO = 15, 5


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def training_set(skip):
    inputs = INPUTS.clone()
    if skip:
        inputs[2 * SIZE : 3 * SIZE] = NAN  # A whole batch, so that nothing can be salvaged.
    return TensorDataset(inputs, TARGETS)


class Task(Regressor):
    """Sends itself a signal where ``hparams.stop`` says."""

    def compute_objectives(self, predictions, batch, stage):
        if (stage, self.global_step) == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)
        self.log("error", (predictions - batch[1]).abs().mean())
        return nn.functional.mse_loss(predictions, batch[1])

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.hparams.validations[self.global_step] = stage_loss
            if ("saved", self.global_step) == self.hparams.stop:
                self.checkpointer.save_checkpoint()
                signal.raise_signal(signal.SIGTERM)


@dataclasses.dataclass
class Result:
    weights: list
    validations: dict
    steps: int
    test_loss: float


def run(features, folder, *, skip=False, rollback=False, stop=None, ranks=1, validations=None, cls=Task, **hparams):
    makers = {
        "best": partial(KeepBest, min_key="error"),
        "ema": partial(EMA, decay=DECAY),
        "stopping": partial(EarlyStopping, patience=PATIENCE, min_key="error"),
        "freeze": partial(Freeze, "model.0", until_step=THAW),
    }
    hparams |= {
        "callbacks": [make() for name, make in makers.items() if name in features],
        "valid_interval_steps": INTERVAL if "interval" in features else None,
        "scheduler_factory": partial(CosineAnnealingLR, T_max=TotalSteps(2)) if "schedule" in features else None,
        "validations": {} if validations is None else validations,
    }
    if rollback:
        hparams |= {"guards": [AlarmAt(ALARM, since=11)], "recovery": Rollback(interval=5, keep=8, lr_factor=1.0)}
    checkpointer = Checkpointer(folder / "save")
    brain = make_brain(
        network(), ADAM, cls, checkpointer, max_grad_norm=None, output_folder=folder, stop=stop, **hparams
    )
    brain.fit(range(EPOCHS), training_set(skip), VALID, None, {"batch_size": SIZE // ranks}, {"batch_size": 4})
    weights = [getattr(each, "full_tensor", each.clone)().detach() for each in brain.modules.parameters()]
    steps, key = brain.global_step, "error" if "best" in features else None
    return Result(weights, hparams["validations"], steps, brain.evaluate(VALID, None, key, None, {"batch_size": 4}))


def warming_average(average, weight, count):
    return average.lerp(weight, 1 - min(DECAY, (1 + int(count)) / (10 + int(count))))


def by_hand(features, *, skip=False, rollback=False):
    model, data, validations, errors, kept, step = network(), training_set(skip), {}, {}, {}, 0
    optimizer, applied, history = ADAM(model.parameters()), 0, []
    schedule = CosineAnnealingLR(optimizer, 2 * STEPS * EPOCHS) if "schedule" in features else None
    averages = {index: AveragedModel(model[index], avg_fn=warming_average) for index in (0, 2)}

    def validate():
        shown = nn.Sequential(averages[0], nn.Tanh(), averages[2]) if "ema" in features else model
        predictions = shown(VALID.tensors[0])
        validations[step] = nn.functional.mse_loss(predictions, VALID.tensors[1]).item()
        errors[step] = (predictions - VALID.tensors[1]).abs().mean().item()
        history.append(errors[step])

    while step < STEPS * EPOCHS and not ("stopping" in features and min(history, default=0) in history[:-PATIENCE]):
        inputs, targets = data[step % STEPS * SIZE : (step % STEPS + 1) * SIZE]
        step += 1
        is_frozen = "freeze" in features and applied < THAW
        model[0].requires_grad_(not is_frozen)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
        if rollback and step == ALARM:
            model, optimizer, schedule, averages, applied, history = kept[UNDONE_TO]
        elif math.isfinite(loss.item()):
            optimizer.step()
            applied += 1
            if schedule:
                schedule.step()
            for index in (2,) if is_frozen else (0, 2):
                averages[index].update_parameters(model[index])
        kept[step] = copy.deepcopy((model, optimizer, schedule, averages, applied, history))
        if step % STEPS == 0 or ("interval" in features and step % INTERVAL == 0):
            validate()
    tested = min(errors, key=errors.get) if "best" in features else step
    return Result([each.detach() for each in model.parameters()], validations, step, validations[tested])


def assert_same_result(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(vars(actual), vars(expected), rtol=tolerance, atol=tolerance)
