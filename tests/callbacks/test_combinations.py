"""Features that meet each other, or a user's own hooks."""

import json
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR, ReduceLROnPlateau
from torch.utils.data import TensorDataset

from brain_core import (
    EMA,
    Callback,
    Checkpointer,
    DivergenceGuard,
    Freeze,
    KeepBest,
    MasterWeights,
    Rollback,
    Stage,
    TotalSteps,
)
from tests.callbacks.test_callbacks import Scored
from tests.callbacks.test_numbers import column, readable, weights_of
from tests.ranks import run_ranks
from tests.recovery.test_bad_start import net, noisy_curve
from tests.tasks import ADAM, NAN, Regressor, assert_same, joined, loader, make_batches, make_brain, mlp, warnings_in

BATCHES = make_batches(6)
INPUTS, TARGETS = joined(BATCHES)


def test_a_hooks_own_retention_spares_the_best(tmp_path):
    class Saving(Scored):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            super().on_stage_end(stage, stage_loss, epoch)
            self.checkpointer.save_and_keep_only()

    settings = {"callbacks": [KeepBest(max_key="score")], "_scores": [1, 9, 2, 3]}
    (brain := make_brain(cls=Saving, checkpointer=Checkpointer(tmp_path), **settings)).fit(
        range(4), loader(BATCHES), loader(BATCHES)
    )
    assert [each.meta.get("score") for each in brain.checkpointer.list_checkpoints()] == [9, None]


def test_a_mode_of_the_optimizer_reaches_the_model_through_master_weights():
    import schedulefree

    class Half(Regressor):
        def compute_forward(self, batch, stage):
            return self.modules.model(batch[0].bfloat16())

    brain = make_brain(mlp(norm=False).bfloat16(), MasterWeights(partial(schedulefree.AdamWScheduleFree, lr=0.1)), Half)
    brain.fit(range(2), loader(BATCHES))
    group = brain.optimizer.param_groups[0]
    assert not group["train_mode"]
    assert_same([each.bfloat16() for each in group["params"]], list(brain.modules.parameters()))


@pytest.mark.parametrize("labelled", [False, True])
def test_images_of_unequal_sizes_are_counted(labelled):
    images = [torch.zeros(3, 5 + index, 4) for index in range(9)]
    data = [(image, torch.zeros(3)) for image in images] if labelled else images
    assert weights_of(data, {"batch_size": 4, "collate_fn": list}) == [4, 4, 1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_weight_thaws_when_the_last_freeze_lets_go(order):
    callbacks = [Freeze("model.[01]", until_step=2), Freeze("model.0")][::order]
    (brain := make_brain(callbacks=callbacks)).fit(range(1), loader(BATCHES))
    assert_same(brain.modules.model[0], mlp()[0])
    assert brain.modules.model[1].num_batches_tracked == 4
    assert not torch.equal(brain.modules.model[1].weight, mlp()[1].weight)
    assert all(weight.requires_grad for weight in brain.modules.parameters())


def test_no_validation_stops_a_search_for_a_rate(caplog):
    class Impatient(Callback):
        def on_stage_end(self, brain, stage, metrics, epoch):
            if stage == Stage.VALID and "now climbs" in caplog.text:
                brain.stop_training("no gain")

    settings = {"guards": [DivergenceGuard()], "recovery": Rollback(), "valid_interval_steps": 10}
    brain = make_brain(net(), partial(torch.optim.Adam, lr=1.0), callbacks=[Impatient()], **settings)
    brain.fit(range(2), loader(noisy_curve(0)), loader(BATCHES[:1]))
    assert "The search for a learning rate is over" in caplog.text and brain.global_step < 340


def test_a_stop_at_the_fits_start_is_obeyed():
    class Refusing(Callback):
        def on_fit_start(self, brain):
            brain.stop_training("no")

    (brain := make_brain(callbacks=[Refusing()])).fit(range(2), loader(BATCHES))
    assert brain.global_step == 0


@pytest.mark.parametrize(("epochs", "warnings"), [(range(2, 4), 1), (range(4), 0)])
def test_a_fit_that_would_outrun_total_steps_says_so(tmp_path, caplog, epochs, warnings):
    schedule = partial(LinearLR, start_factor=1.0, end_factor=0.0, total_iters=TotalSteps())
    for each in (range(2), epochs):
        make_brain(checkpointer=Checkpointer(tmp_path), scheduler_factory=schedule).fit(each, loader(BATCHES))
    assert sum("built for TotalSteps of 12, but this fit goes on" in line for line in warnings_in(caplog)) == warnings


def test_a_raised_step_limit_does_not_feel_the_closing_validation(tmp_path):
    def command(folder, limit):
        schedule = partial(ReduceLROnPlateau, patience=0, threshold=0.9)
        brain = make_brain(checkpointer=Checkpointer(folder), scheduler_factory=schedule, optimizer_step_limit=limit)
        brain.fit(range(9), BATCHES, loader(BATCHES), train_loader_kwargs={"batch_size": None})
        return brain.modules

    command(tmp_path / "a", 7)
    assert_same(command(tmp_path / "a", 16), command(tmp_path / "b", 16))


def test_ema_validates_with_the_averages_after_a_save_inside_the_validation(tmp_path):
    class Saving(Regressor):
        def on_stage_start(self, stage, epoch=None):
            if stage == Stage.VALID and self.hparams.dies:
                self.checkpointer.save_checkpoint()
                raise SystemExit

    def command(folder, dies=False):
        settings = {"callbacks": [EMA(decay=0.9)], "dies": dies, "output_folder": folder}
        make_brain(mlp(), ADAM, Saving, Checkpointer(folder / "save"), **settings).fit([0], *2 * [loader(BATCHES)])
        return column(folder, "valid/loss")

    with pytest.raises(SystemExit):
        command(tmp_path / "a", dies=True)
    assert command(tmp_path / "a") == command(tmp_path / "b")


def test_ema_takes_a_lazy_module(tmp_path):
    brain = make_brain(nn.LazyLinear(1), checkpointer=Checkpointer(tmp_path), callbacks=[ema := EMA()])
    brain.fit(range(1), loader(BATCHES), loader(BATCHES))
    assert ema.state_dict()["averages"]["model.weight"].shape == (1, 4)


class Averaging(Regressor):
    def on_stage_start(self, stage, epoch=None):
        from torchmetrics import MeanMetric

        if self.hparams.anew or not hasattr(self, "mean"):
            self.mean = MeanMetric()

    def compute_objectives(self, predictions, batch, stage):
        self.mean.update(batch[1])
        self.log("scalar", batch[1].mean())
        if self.hparams.each_batch:
            self.log("mean", self.mean)
        if self.step == self.hparams.fails_at:
            raise KeyError
        return super().compute_objectives(predictions, batch, stage)

    def on_stage_end(self, stage, stage_loss, epoch=None):
        if not self.hparams.each_batch:
            self.log("mean", self.mean)


def averaging(folder, **settings):
    settings = {"anew": False, "each_batch": True, "fails_at": None, **settings}
    return make_brain(mlp(norm=False), cls=Averaging, output_folder=folder, **settings)


@pytest.mark.parametrize("anew", [False, True])
@pytest.mark.parametrize("each_batch", [False, True])
def test_a_validation_inside_the_epoch_keeps_the_stages_metrics_apart(tmp_path, anew, each_batch):
    brain = averaging(tmp_path, anew=anew, each_batch=each_batch, valid_interval_steps=4)
    brain.fit(range(1), loader(BATCHES), loader(BATCHES[:1]))
    assert column(tmp_path, "train/mean") == pytest.approx([TARGETS.mean().item()], abs=1e-6)
    assert column(tmp_path, "valid/mean") == pytest.approx([TARGETS[:6].mean().item()] * 2, abs=1e-6)


def test_an_evaluation_that_fails_leaves_nothing_for_the_next(tmp_path):
    with pytest.raises(KeyError):
        (brain := averaging(tmp_path, fails_at=3)).evaluate(loader(BATCHES))
    brain.evaluate(loader(BATCHES[:1]))
    [row] = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [row["test/mean"], row["test/scalar"]] == pytest.approx([TARGETS[:6].mean().item()] * 2, abs=1e-6)


def with_a_gap(rank, folder):
    data = TensorDataset(INPUTS.clone(), TARGETS)
    data.tensors[0][13:18:2] = NAN
    brain = averaging(folder, scheduler_factory=lambda each: torch.optim.lr_scheduler.LambdaLR(each, lambda _: 0.0))
    brain.fit(range(1), data, train_loader_kwargs={"batch_size": 3, "collate_fn": readable})


def test_a_batch_that_only_keeps_a_rank_in_step_counts_nowhere(tmp_path):
    run_ranks(with_a_gap, 2, tmp_path)
    rows = [row for row in range(36) if row not in (13, 15, 17)]
    loss = nn.functional.mse_loss(mlp(norm=False)(INPUTS[rows]), TARGETS[rows]).item()
    assert column(tmp_path, "train/stage_loss") == pytest.approx([loss])
    assert column(tmp_path, "train/mean") == pytest.approx([TARGETS[rows].mean().item()], abs=1e-6)
