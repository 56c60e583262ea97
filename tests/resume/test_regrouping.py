"""A run that goes on with its vectors in a group of their own, or with one group again."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from brain_core import Checkpointer, Rollback
from brain_core.checkpoints.checksums import digest
from brain_core.checkpoints.manifest import Manifest
from tests.recovery.test_rollback import AlarmAt, restored_steps
from tests.resume.commands import BATCHES, STEPS, STOP, Stoppable, changes_in, command, stopped
from tests.tasks import assert_same, faulty_loss, mlp

ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5)


def falling(step, length):
    return 1 - step / length


SCHEDULES = {
    "none": None,
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=20),
    "lambda": partial(lr_scheduler.LambdaLR, lr_lambda=partial(falling, length=20)),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.02, step_size_up=4),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=20),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=8), SCHEDULES["lambda"](optimizer)], [8]
    ),
}


def split(parameters):
    parameters = list(parameters)
    vectors, rest = ([each for each in parameters if (each.ndim == 1) == kind] for kind in (True, False))
    return [{"params": vectors, "weight_decay": 0.0}, {"params": rest}]


class Grouping(Stoppable):
    def init_optimizers(self):
        parameters = self.modules.parameters()
        self.optimizer = self.opt_class(split(parameters) if self.hparams.groups == 2 else parameters)

    def on_fit_batch_start(self, batch, should_step):
        for group in self.optimizer.param_groups if self.global_step == self.hparams.halve else ():
            group["lr"] /= 2


def settings(groups, halve=None):
    return {"cls": Grouping, "groups": groups, "halve": halve}


def plain_run(schedule, groups, *, switch=STOP, steps=range(STEPS), halve=None, cap=1.0):
    """It has two groups throughout, and only the decay of the vectors changes."""
    model = mlp(norm=False)
    optimizer = ADAMW(split(model.parameters()))
    scheduler = schedule and schedule(optimizer)
    for count, step in enumerate(steps):
        optimizer.param_groups[0]["weight_decay"] = 0.5 * (groups[count >= switch] == 1)
        for group in optimizer.param_groups:
            group["lr"] = min(cap, group["lr"] / (2 if step + 1 == halve else 1))
        batch = BATCHES[step % len(BATCHES)]
        faulty_loss(model(batch[0]), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return model


@pytest.mark.parametrize("groups", [(1, 2), (2, 1)])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_each_parameter_keeps_its_state_and_its_rate(schedule, groups, tmp_path, caplog):
    stopped(tmp_path, ADAMW, schedule, **settings(groups[0], halve=3))
    resumed = command(tmp_path, ADAMW, schedule, **settings(groups[1]))
    assert_same(resumed.modules.model, plain_run(schedule, groups, halve=3))
    (line,) = changes_in(caplog)
    assert f"the number of groups of the optimizer from {groups[0]} to {groups[1]}" in line


@pytest.mark.parametrize("groups", [(1, 2), (2, 1)])
def test_so_it_does_from_a_checkpoint_without_names_whose_own_decay_wins(groups, tmp_path):
    no_decay, schedule = partial(ADAMW, weight_decay=0.0), SCHEDULES["lambda"]
    stopped(tmp_path / "old", no_decay, schedule, **settings(groups[0]))
    manifest = Manifest.read(Checkpointer(tmp_path / "old").find_checkpoint().path)
    for name, key in (("optimizer.ckpt", "__parameters__"), ("brain.ckpt", "built")):
        state = copy.deepcopy(torch.load(manifest.path / name))
        del state[key]
        torch.save(state, manifest.path / name)
        manifest.files[name] = digest(manifest.path / name)
    manifest.write()
    resumed = command(tmp_path / "old", ADAMW, schedule, **settings(groups[1]))
    assert_same(resumed.modules.model, command(tmp_path / "whole", no_decay, schedule).modules.model)


@pytest.mark.parametrize("groups", [(1, 2), (2, 1)])
def test_a_rollback_goes_back_to_a_snapshot_with_the_other_groups(groups, tmp_path, caplog):
    def run(how, count):
        recovery = {"recovery": Rollback(interval=2, lr_factor=1), "guards": [AlarmAt({9: 8})]}
        return how(tmp_path / "save", ADAMW, SCHEDULES["lambda"], output_folder=tmp_path, **recovery, **settings(count))

    run(stopped, groups[0])
    resumed = run(command, groups[1])
    assert restored_steps(caplog) == [2]
    assert_same(resumed.modules.model, plain_run(SCHEDULES["lambda"], groups, switch=2, steps=[0, 1, 9, 10, 11]))


def test_a_rollbacks_cap_on_the_rate_holds_for_both_groups(tmp_path):
    def run(how, count):
        recovery = {"recovery": Rollback(lr_factor=0.5), "guards": [AlarmAt({4: 1})]}
        return how(tmp_path / "save", ADAMW, output_folder=tmp_path, **recovery, **settings(count))

    run(stopped, 1)
    assert_same(run(command, 2).modules.model, plain_run(None, (1, 2), switch=2, steps=range(4, STEPS), cap=0.005))
