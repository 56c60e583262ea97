import functools
import math

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.processing.features import GlobalNorm, InputNormalization
from torch.nn.utils import parameters_to_vector

import brain_core
from tests.interop.recipe import (
    BASES,
    Classifier,
    HandWritten,
    RawBackward,
    StepsByItself,
    TwoOptimizers,
    assert_same,
    build,
    fit,
    learnt,
    utterances,
)

GUARDED = [Classifier, TwoOptimizers, HandWritten, RawBackward]


def batches_but(skipped=None):
    return [list(range(4 * number, 4 * number + 4)) for number in range(6) if number != skipped]


@pytest.mark.parametrize("name", ["TRAIN", "VALID", "TEST"])
def test_stages_equal_their_namesakes_both_ways_and_as_keys(name):
    ours, theirs = brain_core.Stage[name], sb.Stage[name]
    assert ours == theirs and theirs == ours
    assert {theirs: 1}[ours] == {ours: 1}[theirs]
    assert [stage.name for stage in sb.Stage if not stage != ours] == [name]  # noqa: SIM202


@pytest.mark.parametrize("task", [*GUARDED, StepsByItself])
def test_a_healthy_run_has_speechbrains_batches_and_numbers(task):
    ours, theirs = fit(build("ours", task)), fit(build("theirs", task))
    assert len(ours.hparams._seen) == 18 and ours.hparams._seen == theirs.hparams._seen
    assert_same(ours, theirs)
    kwargs = {"batch_size": 4}
    losses = [brain.evaluate(utterances(8), test_loader_kwargs=dict(kwargs)) for brain in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize("task", [Classifier, HandWritten])
def test_accumulation_matches_speechbrains_when_the_windows_are_full(task):
    ours, theirs = (fit(build(base, task, grad_accumulation_factor=2)) for base in ("ours", "theirs"))
    torch.testing.assert_close(learnt(ours), learnt(theirs))


@pytest.mark.parametrize("task", [Classifier, HandWritten])
def test_the_short_last_window_is_applied_where_speechbrain_drops_it(task):
    ours, theirs = (fit(build(base, task, grad_accumulation_factor=4)) for base in ("ours", "theirs"))
    assert (ours.optimizer_step, theirs.optimizer_step) == (6, 3)


def test_isolated_nan_losses_never_use_up_patience_as_they_do_in_speechbrain():
    class EveryThirdIsNan(Classifier):
        def compute_objectives(self, predictions, batch, stage):
            loss = super().compute_objectives(predictions, batch, stage)
            return loss + torch.nan if stage == sb.Stage.TRAIN and self.step % 3 == 0 else loss

    with pytest.raises(ValueError, match="patience"):
        fit(build("theirs", EveryThirdIsNan), batch_size=2)
    ours = fit(build("ours", EveryThirdIsNan), batch_size=2)
    assert (ours.optimizer_step, ours.skipped_steps) == (24, 12)


def test_all_parameter_groups_are_clipped_where_speechbrain_clips_the_first():
    class TwoGroups(Classifier):
        def init_optimizers(self):
            groups = [{"params": module.parameters()} for module in self.hparams.model]
            self.optimizer = torch.optim.SGD(groups, lr=1.0)

    def moved(base):
        brain = build(base, TwoGroups, max_grad_norm=0.01, optimizer_step_limit=1)
        before = parameters_to_vector(brain.modules.parameters())
        return (parameters_to_vector(fit(brain).modules.parameters()) - before).norm().item()

    assert moved("ours") == pytest.approx(0.01, rel=1e-3)
    assert moved("theirs") > 0.02


def test_a_stages_loss_weighs_each_example_where_speechbrain_weighs_each_batch():
    class CountsExamples(Classifier):
        def evaluate_batch(self, batch, stage):
            return torch.tensor(float(len(batch.id)))

    ours, theirs = (
        build(base, CountsExamples).evaluate(utterances(5), test_loader_kwargs={"batch_size": 4}) for base in BASES
    )
    assert (ours, theirs) == pytest.approx(((4 * 4 + 1) / 5, (4 + 1) / 2))


def test_a_nan_test_batch_shows_in_the_loss_where_speechbrain_leaves_it_out():
    ours, theirs = (
        fit(build(base)).evaluate(utterances(8, damaged={0}), test_loader_kwargs={"batch_size": 4}) for base in BASES
    )
    assert math.isnan(ours) and math.isfinite(theirs)


def test_a_frozen_optimizers_gradients_are_dropped_where_speechbrain_piles_them_up():
    class NotesGradients(TwoOptimizers):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.left_over = self.modules.encoder[0].weight.grad

    ours, theirs = (fit(build(base, NotesGradients)).left_over for base in BASES)
    assert ours is None and theirs.any()


def test_evaluate_without_a_key_tests_the_last_epoch_even_if_the_recipe_did_not_save_it(tmp_path):
    class SavesOnce(Classifier):
        def save(self, meta):
            if meta["epoch"] == 1:
                super().save(meta)

    def tested_after(base, **key):
        brain = fit(build(base, SavesOnce, tmp_path / f"{base}{len(key)}"))
        brain.evaluate(utterances(4), test_loader_kwargs={"batch_size": 4}, **key)
        return brain.optimizer_step

    assert (tested_after("ours"), tested_after("theirs"), tested_after("ours", min_key="loss")) == (18, 6, 6)


def test_check_loss_isfinite_guards_a_fit_batch_that_passes_over_bad_batches_by_itself():
    class PassesOver(Classifier):
        def fit_batch(self, batch):
            loss = self.compute_objectives(self.compute_forward(batch, sb.Stage.TRAIN), batch, sb.Stage.TRAIN)
            self.check_loss_isfinite(loss)
            if loss < 1000:
                loss.backward()
                self.optimizer.step()
            else:
                loss.data = torch.tensor(0.0)
            self.optimizer.zero_grad()
            return loss.detach()

    brain = fit(build(task=PassesOver), utterances(damaged={9}))
    assert (brain.optimizer_step, brain.skipped_steps) == (15, 3)
    assert brain.hparams.normalize.glob_mean.isfinite().all()


def test_a_nan_batch_ruins_a_run_under_speechbrain():
    with pytest.raises(ValueError, match="patience"):
        fit(build("theirs"), utterances(damaged={9}), batch_sampler=batches_but())


@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("task", GUARDED)
def test_a_nan_batch_leaves_no_trace_in_weights_statistics_or_schedule(task, bad):
    damaged = fit(build("ours", task, salvage=False), utterances(damaged={4 * bad + 1}), batch_sampler=batches_but())
    assert damaged.skipped_steps == 3
    assert_same(damaged, fit(build("theirs", task), batch_sampler=batches_but(bad)))


@pytest.mark.parametrize("held", ["nested", "hparams"])
def test_a_normalizer_is_guarded_wherever_it_is_held(held):
    damaged = fit(build(held=held, salvage=False), utterances(damaged={9}), batch_sampler=batches_but())
    assert_same(damaged, fit(build("theirs", held=held), batch_sampler=batches_but(2)))


def test_a_hand_written_fit_batch_skips_nan_batches_in_fp16():
    skipping = build("ours", HandWritten, precision="fp16", salvage=False)
    brain = fit(skipping, utterances(damaged={9}), batch_sampler=batches_but())
    clean = fit(build("ours", HandWritten, precision="fp16"), batch_sampler=batches_but(2))
    assert brain.skipped_steps == clean.skipped_steps + 3
    assert_same(brain, clean)


def test_check_gradients_saves_a_fit_batch_that_steps_by_itself():
    damaged = fit(build("ours", StepsByItself, salvage=False), utterances(damaged={9}), batch_sampler=batches_but())
    clean = fit(build("theirs", StepsByItself), batch_sampler=batches_but(2))
    assert_same(damaged, clean, but="updates")


def test_a_skipped_batch_does_not_count_towards_global_norms_update_steps():
    class Scaler(brain_core.Brain):
        def compute_forward(self, batch, stage):
            return self.modules.model(self.modules.norm(batch))

        def compute_objectives(self, predictions, batch, stage):
            return predictions.square().mean()

    good, reference = torch.randn(2, 3, 4), GlobalNorm(update_steps=1)
    reference(good)
    brain = Scaler({"norm": GlobalNorm(update_steps=1), "model": torch.nn.Linear(4, 1)}, torch.optim.Adam)
    brain.fit(range(1), [good * torch.nan, good], progressbar=False, train_loader_kwargs={"batch_size": None})
    torch.testing.assert_close(brain.modules.norm.state_dict(), reference.state_dict())


@pytest.mark.parametrize("held", ["modules", "nested", "hparams"])
@pytest.mark.parametrize("checkpointer", ["ours", "theirs"])
def test_a_rollback_rewinds_statistics_and_schedule(tmp_path, checkpointer, held):
    batches = [list(range(start, start + 4)) for start in range(0, 36, 4)]  # Two good, four NaN, three good.
    settings = {"held": held, "optimizer_step_limit": 3}
    brain = build(folder=tmp_path, checkpointer=checkpointer, recovery=brain_core.Rollback(), **settings)
    fit(brain, utterances(36, damaged=range(8, 24)), batch_sampler=batches)
    assert_same(brain, fit(build("theirs", **settings), utterances(36), batch_sampler=batches[6:]))


def test_a_run_of_nan_batches_stops_and_leaves_an_incident_and_clean_statistics(tmp_path):
    brain = build(folder=tmp_path / "save", output_folder=tmp_path)
    with pytest.raises(brain_core.TrainingDiverged, match="utt20"):
        fit(brain, utterances(damaged=range(8, 24)), batch_sampler=batches_but())
    assert len(list((tmp_path / "incidents").iterdir())) == 1
    assert_same(brain, fit(build("theirs", optimizer_step_limit=2), batch_sampler=batches_but()), but="newbob")


def test_a_nested_normalizer_is_told_the_device():
    normalize = InputNormalization(device="meta")
    brain_core.Brain({"front": torch.nn.Sequential(normalize)}, run_opts={"device": "cpu"})
    assert torch.device(normalize.device).type == "cpu"


def test_batches_are_padded_as_speechbrain_pads_them():
    ours = next(iter(build().make_dataloader(utterances(), sb.Stage.VALID, ckpt_prefix="valid-", batch_size=3)))
    assert ours.id == ["utt0", "utt1", "utt2"]
    torch.testing.assert_close(ours.sig.lengths, torch.tensor([5, 6, 7]) / 7)
    torch.testing.assert_close(ours.sig.data, next(iter(make_dataloader(utterances(), batch_size=3))).sig.data)


def test_the_attributes_that_recipes_touch_have_speechbrains_values():
    ours, theirs = fit(build("ours")), fit(build("theirs"))
    names = "nonfinite_count distributed_launch device device_type auto_mix_prec bfloat16_mix_prec precision debug"
    for name in [*names.split(), "data_parallel_backend", "skip_nonfinite_grads", "step"]:
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.raw_modules is ours.modules and ours.rank == 0
    assert ours.tqdm_barcolor["train"] == theirs.tqdm_barcolor["train"]
    for brain in (ours, theirs):
        brain.train_sampler.set_epoch(7)
        brain.step, brain.rank = 4, 3
    assert list(ours.train_sampler) == list(theirs.train_sampler)
    for loss in map(torch.tensor, (2.0, torch.nan)):
        assert ours.update_average(loss, 1.0) == theirs.update_average(loss, 1.0)


def test_an_override_of_a_private_method_is_reported(caplog):
    build()
    assert "never calls" not in caplog.text
    build(task=type("Private", (Classifier,), {"_fit_valid": functools.partialmethod(print)}))
    assert "Private defines _fit_valid, which this Brain never calls" in caplog.text


def test_a_recipes_own_global_step_is_reported(caplog):
    class Counts(Classifier):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.global_step += 1

    build()
    assert "global_step" not in caplog.text
    build(task=Counts)
    assert "Counts sets global_step" in caplog.text
