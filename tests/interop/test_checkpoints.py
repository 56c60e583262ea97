import os
import signal

import pytest
import speechbrain as sb
import torch
from speechbrain.dataio.dataloader import make_dataloader
from speechbrain.dataio.encoder import CategoricalEncoder
from speechbrain.dataio.sampler import DynamicBatchSampler, ReproducibleRandomSampler
from speechbrain.lobes.features import Fbank
from speechbrain.utils.checkpoints import average_checkpoints
from speechbrain.utils.epoch_loop import EpochCounterWithStopper

import brain_core
from tests.interop.recipe import (
    CHECKPOINTERS,
    Classifier,
    HandWritten,
    Killed,
    StartsByItself,
    TwoOptimizers,
    assert_same,
    build,
    fit,
    learnt,
    utterances,
)
from tests.recovery import toy

both = pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
# After 6 batches the latest checkpoint is from an epoch's end, and after 10 from the middle of the second.
kills = pytest.mark.parametrize("kill_after", [6, 10])


def killed_and_resumed(run, kill_after, first=None, **settings):
    before = run(build(**{**settings, **(first or {})}, kill_after=kill_after, ckpt_interval_steps=2))
    after = run(build(**settings))
    after.hparams._seen[:0] = before.hparams._seen
    return after


def assert_same_run(actual, expected):
    assert actual.hparams._seen == expected.hparams._seen
    assert_same(actual, expected)


@both
@kills
@pytest.mark.parametrize("task", [Classifier, TwoOptimizers, HandWritten, StartsByItself])
def test_a_run_with_a_nan_batch_resumes_exactly(tmp_path, checkpointer, kill_after, task):
    def run(brain):
        return fit(brain, utterances(damaged={9}, noisy=True))

    resumed = killed_and_resumed(run, kill_after, task=task, folder=tmp_path, checkpointer=checkpointer, salvage=False)
    assert resumed.skipped_steps == 3
    assert_same_run(resumed, run(build(task=task, salvage=False)))


@both
@kills
@pytest.mark.parametrize("task", [Classifier, TwoOptimizers])
def test_a_run_checkpointed_under_speechbrains_brain_continues(tmp_path, checkpointer, kill_after, task):
    first = {"base": "theirs", "checkpointer": "theirs"}
    resumed = killed_and_resumed(fit, kill_after, first, task=task, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, fit(build("theirs", task)))


@both
def test_a_run_moves_with_modules_that_its_recipe_never_saved(tmp_path, checkpointer):
    def run(brain):
        brain.modules.update({"features": Fbank(), "frozen": torch.nn.Linear(2, 2).requires_grad_(False)})
        return fit(brain)

    first = {"base": "theirs", "checkpointer": "theirs"}
    resumed = killed_and_resumed(run, 10, first, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, run(build("theirs")))


class ResetsOptimizer(Classifier):
    def on_stage_start(self, stage, epoch=None):
        super().on_stage_start(stage, epoch)
        if stage == sb.Stage.TRAIN and epoch == 2:
            self.init_optimizers()


@both
@kills
def test_a_hook_that_calls_init_optimizers_gets_a_fresh_one_once(tmp_path, checkpointer, kill_after):
    resumed = killed_and_resumed(fit, kill_after, task=ResetsOptimizer, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, fit(build("theirs", ResetsOptimizer)))


@both
def test_a_move_after_an_epochs_last_batch_keeps_that_epochs_loss(tmp_path, checkpointer):
    class KilledBeforeValidation(Classifier):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage == sb.Stage.TRAIN:
                losses.append(stage_loss)
                if len(losses) == 1:
                    raise Killed
            super().on_stage_end(stage, stage_loss, epoch)

    losses = []
    fit(build("theirs", KilledBeforeValidation, tmp_path, ckpt_interval_steps=6))
    assert_same(fit(build("ours", KilledBeforeValidation, tmp_path, checkpointer)), fit(build("theirs")))
    assert len(losses) == 4 and losses[1] == losses[0]


@both
def test_a_debug_run_leaves_a_real_runs_checkpoints_alone(tmp_path, checkpointer):
    fit(build(folder=tmp_path, checkpointer=checkpointer, kill_after=6))
    before = sorted(tmp_path.rglob("*"))
    run_opts = sb.parse_arguments(["train.yaml", "--debug"])[1]
    assert fit(build(folder=tmp_path, checkpointer=checkpointer, run_opts=run_opts)).optimizer_step == 4
    assert sorted(tmp_path.rglob("*")) == before


@both
@pytest.mark.parametrize("ckpt_prefix", ["phase1-", None])
def test_a_loader_that_the_script_makes_with_a_ckpt_prefix_resumes(tmp_path, checkpointer, ckpt_prefix):
    def run(brain):
        return fit(brain, brain.make_dataloader(utterances(), sb.Stage.TRAIN, ckpt_prefix, batch_size=4, shuffle=True))

    resumed = killed_and_resumed(run, 10, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, run(build("theirs")))


@both
@kills
@pytest.mark.parametrize("base", ["ours", "theirs"])
def test_our_epoch_counter_takes_over_from_speechbrains(tmp_path, checkpointer, kill_after, base):
    before = fit(build(base, folder=tmp_path, kill_after=kill_after, ckpt_interval_steps=2))
    after = fit(build(folder=tmp_path, checkpointer=checkpointer, epoch_counter=brain_core.EpochCounter(3)))
    after.hparams._seen[:0] = before.hparams._seen
    assert_same_run(after, fit(build("theirs")))


@both
@pytest.mark.parametrize("first", [{}, {"base": "theirs", "checkpointer": "theirs"}])
def test_an_epoch_counter_with_a_stopper_resumes(tmp_path, checkpointer, first):
    def run(brain):
        brain.hparams.epoch_counter = EpochCounterWithStopper(3, 5, 0, "min")
        brain.checkpointer.add_recoverable("epoch_counter", brain.hparams.epoch_counter)
        return fit(brain)

    resumed = killed_and_resumed(run, 10, first, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, fit(build("theirs")))


@both
@pytest.mark.parametrize("held", ["nested", "hparams"])
def test_a_normalizer_that_the_recipe_did_not_register_is_checkpointed(tmp_path, checkpointer, held):
    resumed = killed_and_resumed(fit, 10, folder=tmp_path, checkpointer=checkpointer, held=held)
    assert_same_run(resumed, fit(build(held=held)))


@both
def test_a_scheduler_factory_resumes(tmp_path, checkpointer):
    def factory(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)

    task = type("NoNoam", (Classifier,), {"on_fit_batch_end": lambda *_: None})
    settings = {"task": task, "scheduler_factory": factory}
    resumed = killed_and_resumed(fit, 10, folder=tmp_path, checkpointer=checkpointer, **settings)
    assert_same_run(resumed, fit(build(**settings)))


LOADER_KWARGS = {
    "dynamic batches": lambda data: {"batch_sampler": DynamicBatchSampler(data, 40, num_buckets=3)},
    "reproducible sampler": lambda data: {"batch_size": 4, "sampler": ReproducibleRandomSampler(data, seed=5)},
    "sorted": lambda data: {"batch_size": 4, "shuffle": False},
}


@pytest.mark.parametrize("base", ["ours", "theirs"])
@pytest.mark.parametrize("kind", LOADER_KWARGS)
def test_speechbrains_samplers_resume_in_mid_epoch(tmp_path, kind, base):
    def run(brain):
        data = utterances()
        kwargs = LOADER_KWARGS[kind](data)
        brain.train_sampler = kwargs.get("sampler", kwargs.get("batch_sampler"))  # It then gets set_epoch.
        return fit(brain, data, **kwargs)

    whole = run(build("theirs"))
    kill_after = len(whole.hparams._seen) // 3 + 2
    before = run(build(base, folder=tmp_path, kill_after=kill_after, ckpt_interval_steps=1))
    after = run(build(folder=tmp_path))
    assert before.hparams._seen + after.hparams._seen == whole.hparams._seen
    assert_same(after, whole)


@both
@pytest.mark.parametrize(
    "extra", [{"looped_nominal_epoch": 5}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}]
)
def test_loaders_resume_exactly_although_speechbrain_has_patched_torchs_iterator(tmp_path, checkpointer, extra):
    def run(brain):
        return fit(brain, utterances(noisy=True), batch_size=4, shuffle=True, **extra)

    resumed = killed_and_resumed(run, 8, folder=tmp_path, checkpointer=checkpointer)
    assert len(resumed.hparams._seen) == 3 * extra.get("looped_nominal_epoch", 6)
    assert_same_run(resumed, run(build()))


def with_own_loader(registered=True, **kwargs):
    def run(brain):
        loader = make_dataloader(utterances(), batch_size=4, **kwargs)
        if registered and brain.checkpointer is not None:
            brain.checkpointer.add_recoverable("train_loader", loader)
        return fit(brain, loader)

    return run


@both
@pytest.mark.parametrize("first", [{}, {"base": "theirs", "checkpointer": "theirs"}])
@pytest.mark.parametrize("kwargs", [{}, {"registered": False}, {"num_workers": 1}, {"looped_nominal_epoch": 4}])
def test_speechbrains_loaders_given_directly_resume_in_mid_epoch(tmp_path, checkpointer, first, kwargs):
    run = with_own_loader(**kwargs)
    resumed = killed_and_resumed(run, 10, first, folder=tmp_path, checkpointer=checkpointer)
    assert_same_run(resumed, run(build("theirs")))


@both
@pytest.mark.parametrize("kwargs", [{}, {"looped_nominal_epoch": 4}])
def test_a_stop_during_validation_costs_speechbrains_loaders_no_epoch(tmp_path, checkpointer, kwargs):
    class Preempted(Classifier):
        def evaluate_batch(self, batch, stage):
            os.kill(os.getpid(), signal.SIGTERM)
            return super().evaluate_batch(batch, stage)

    run = with_own_loader(**kwargs)
    with pytest.raises(SystemExit):
        run(build(task=Preempted, folder=tmp_path, checkpointer=checkpointer))
    assert_same(run(build(folder=tmp_path, checkpointer=checkpointer)), run(build("theirs")))


def test_our_checkpointer_saves_a_label_encoder_through_its_hooks(tmp_path):
    saved, loaded = CategoricalEncoder(), CategoricalEncoder()
    saved.update_from_iterable(["yes", "no"])
    brain_core.Checkpointer(tmp_path, {"labels": saved}).save_checkpoint()
    brain_core.Checkpointer(tmp_path, {"labels": loaded}).recover_if_possible()
    assert loaded.lab2ind == {"yes": 0, "no": 1}


@both
def test_checkpoints_are_averaged_and_chosen_as_in_speechbrain(tmp_path, checkpointer):
    ours = fit(build(folder=tmp_path / "ours", checkpointer=checkpointer))
    theirs = fit(build("theirs", folder=tmp_path / "theirs"))
    best = [brain.checkpointer.find_checkpoints(min_key="loss", max_num_checkpoints=2) for brain in (ours, theirs)]
    assert len(best[0]) == 2
    torch.testing.assert_close(*(average_checkpoints(found, "model") for found in best))
    with pytest.raises(brain_core.CheckpointError, match="max_key would choose the worst"):
        ours.evaluate(utterances(8), max_key="loss")
    for brain in (ours, theirs):
        brain.evaluate(utterances(8), min_key="epoch", test_loader_kwargs={"batch_size": 4})
    assert learnt(ours)["updates"] < 18
    assert_same(ours, theirs)


@both
def test_a_retention_predicate_can_read_the_epoch_of_automatic_checkpoints(tmp_path, checkpointer):
    class KeepsEven(Classifier):
        def save(self, meta):
            self.checkpointer.save_and_keep_only(meta=meta, ckpt_predicate=lambda ckpt: ckpt.meta["epoch"] % 2)

    brain = fit(build(task=KeepsEven, folder=tmp_path, checkpointer=checkpointer, ckpt_interval_steps=4))
    metas = [checkpoint.meta for checkpoint in brain.checkpointer.list_checkpoints()]
    assert sorted(meta["epoch"] for meta in metas if "loss" in meta) == [2, 3]
    assert {meta["epoch"] for meta in metas if sb.core.INTRA_EPOCH_CKPT_FLAG in meta} == {2}


def test_speechbrains_checkpointer_keeps_the_last_good_checkpoint_too(tmp_path):
    def run(**settings):
        checkpointer = sb.utils.checkpoints.Checkpointer(tmp_path)
        guards = [brain_core.DivergenceGuard()]
        return toy.fit(toy.toy(checkpointer=checkpointer, ckpt_interval_steps=13, guards=guards, **settings))

    with pytest.raises(brain_core.TrainingDiverged, match="of step 200"):
        run(before=toy.rate_from(205))
    assert [each.meta["step"] for each in sb.utils.checkpoints.Checkpointer(tmp_path).list_checkpoints()] == [200]
    assert toy.error_of(run().modules.model) < 0.1
