"""The public names, signatures and defaults. Any other change than an addition needs its row in the changelog."""

import functools
import inspect
import re
import types
from inspect import Parameter

import pytest
import torch
from torch import nn

import brain_core
from brain_core import Brain, Checkpointer, EpochCounter, Guard, Stage, StepRecord, Verdict
from tests.tasks import SGD, Regressor, loader, make_batches, mlp

# A default of ... stands for a private object: the parameter need only stay optional.
CALLS = """
    Brain(modules=None, opt_class=None, hparams=None, run_opts=None, checkpointer=None)
    Brain.backward(loss)
    Brain.batch_weight(batch)
    Brain.check_gradients()
    Brain.check_loss_isfinite(loss)
    Brain.clip_gradients(parameters, total_norm)
    Brain.compute_forward(batch, stage)
    Brain.compute_objectives(predictions, batch, stage)
    Brain.evaluate(test_set, max_key=None, min_key=None, progressbar=None, test_loader_kwargs=None)
    Brain.evaluate_batch(batch, stage)
    Brain.fit(epoch_counter, train_set, valid_set=None, progressbar=None, train_loader_kwargs=None,
        valid_loader_kwargs=None)
    Brain.fit_batch(batch)
    Brain.freeze_optimizers(optimizers)
    Brain.init_optimizers()
    Brain.log(name, value)
    Brain.make_dataloader(dataset, stage, ckpt_prefix='dataloader-', **loader_kwargs)
    Brain.no_sync(use=True)
    Brain.on_evaluate_start(max_key=None, min_key=None)
    Brain.on_fit_batch_end(batch, outputs, loss, should_step)
    Brain.on_fit_batch_start(batch, should_step)
    Brain.on_fit_start()
    Brain.on_stage_end(stage, stage_loss, epoch=None)
    Brain.on_stage_start(stage, epoch=None)
    Brain.optimizers_step(names=None)
    Brain.transfer_batch_to_device(batch)
    Brain.update_average(loss, avg_loss)
    Brain.zero_grad(set_to_none=True)
    BucketBatchSampler(lengths, budget, shuffle=True)
    BucketBatchSampler.__iter__()
    BucketBatchSampler.__len__()
    Checkpointer(checkpoints_dir, recoverables=None, custom_load_hooks=None, custom_save_hooks=None,
        allow_partial_load=False)
    Checkpointer.add_recoverable(name, obj, custom_load_hook=None, custom_save_hook=None, optional_load=False)
    Checkpointer.add_recoverables(recoverables)
    Checkpointer.average_checkpoints(name, *, max_key=None, min_key=None, max_num_checkpoints=None, ckpt_predicate=None)
    Checkpointer.delete_checkpoints(*, num_to_keep=1, min_keys=None, max_keys=None, importance_keys=...,
        ckpt_predicate=None, verbosity=20)
    Checkpointer.find_checkpoint(importance_key=None, max_key=None, min_key=None, ckpt_predicate=None)
    Checkpointer.find_checkpoints(importance_key=None, max_key=None, min_key=None, ckpt_predicate=None,
        max_num_checkpoints=None)
    Checkpointer.list_checkpoints()
    Checkpointer.load_checkpoint(checkpoint)
    Checkpointer.recover_if_possible(importance_key=None, max_key=None, min_key=None, ckpt_predicate=None)
    Checkpointer.save_and_keep_only(meta=None, end_of_epoch=True, name=None, num_to_keep=1, keep_recent=True,
        importance_keys=None, max_keys=None, min_keys=None, ckpt_predicate=None, verbosity=20)
    Checkpointer.save_checkpoint(meta=None, end_of_epoch=True, name=None, verbosity=20)
    CometLogger(project=None, *, workspace=None, name=None, tags=None, offline=False, folder=None)
    CometLogger.close()
    CometLogger.log_metrics(metrics, step)
    CometLogger.open(step, output_folder, hparams)
    DataParallel(*, shard_evaluation=False)
    DivergenceGuard(*, tolerance=0.1, window=20, patience=3)
    DivergenceGuard.check(record)
    DivergenceGuard.load_state_dict(state)
    DivergenceGuard.state_dict()
    EpochCounter(limit)
    EpochCounter.__iter__()
    EpochCounter.__next__()
    EpochCounter.load_state_dict(state)
    EpochCounter.state_dict()
    FlopsMonitor(*, interval=100, peak_flops=None, formula=None)
    FullyShard(*, blocks=None, mp_policy=None, shard_evaluation=False)
    Guard()
    Guard.check(record)
    Guard.load_state_dict(state)
    Guard.state_dict()
    MasterWeights(opt_class)
    MasterWeights.__call__(parameters, **settings)
    NoiseScaleMonitor(*, interval=10, decay=0.95)
    PaddedBatch(examples, padding_values=None)
    PaddedBatch.__getitem__(key)
    PaddedBatch.__iter__()
    PaddedBatch.__len__()
    PaddedBatch.pin_memory()
    PaddedBatch.to(device, non_blocking=None)
    ParameterMonitor(*, interval=100)
    Rollback(*, max_tries=5, lr_factor=0.1, interval=200, keep=5, on_disk=None)
    ScaleGuard(*, min_scale=0.0001, max_scale=4294967296.0)
    ScaleGuard.check(record)
    ScaleGuard.load_state_dict(state)
    ScaleGuard.state_dict()
    SpikeGuard(*, threshold=10.0, window=128, patience=5)
    SpikeGuard.check(record)
    SpikeGuard.load_state_dict(state)
    SpikeGuard.state_dict()
    StepRecord(*, step, loss, grad_norm, loss_scale=None, optimizers=(), epoch=0)
    TensorBoardLogger(folder=None)
    TensorBoardLogger.close()
    TensorBoardLogger.log_metrics(metrics, step)
    TensorBoardLogger.open(step, output_folder, hparams)
    TensorParallel(plan)
    TimerMonitor(*, interval=100, trace_steps=None)
    Verdict.alarm(reason='', *, since=None)
    Verdict.apply(warning='')
    Verdict.skip(reason='')
    WandbLogger(project=None, *, entity=None, name=None, tags=None, offline=False, folder=None)
    WandbLogger.close()
    WandbLogger.log_metrics(metrics, step)
    WandbLogger.open(step, output_folder, hparams)
    ddp_init_group(run_opts=None)
    gather_from_ranks(value)
    load_hparams(path, overrides=None)
    run_on_main(func, args=None, kwargs=None)
    seed_everything(seed)
    start_experiment(argv=None)
"""
SIGNATURES = {
    path: eval(f"lambda {text}: None") for path, text in re.findall(r"(\S+)\((.*?)\)(?!,)", " ".join(CALLS.split()))
}
BASES = {
    "CheckpointError": RuntimeError,
    "HparamsError": ValueError,
    "TrainingDiverged": ValueError,
    "DivergenceGuard": Guard,
    "ScaleGuard": Guard,
    "SpikeGuard": Guard,
    "BucketBatchSampler": torch.utils.data.Sampler,
}
# Each option's default, and another value for it.
RUN_OPTIONS = {
    "precision": ("fp32", "bf16"),
    "eval_precision": ("fp32", "fp16"),
    "max_grad_norm": (5.0, None),
    "grad_accumulation_factor": (1, 2),
    "nonfinite_patience": (3, 0),
    "output_folder": (None, "results"),
    "log_interval": (10, 1),
    "optimizer_step_limit": (None, 7),
    "ckpt_interval_steps": (None, 7),
    "ckpt_interval_minutes": (30, 0.5),
    "test_only": (False, True),
    "debug": (False, True),
    "debug_batches": (2, 3),
    "debug_epochs": (2, 3),
    "noprogressbar": (False, True),
    "compile": (False, True),
    "distributed_backend": (None, "gloo"),
    "find_unused_parameters": (False, True),
}
FIXED = {"precision", "eval_precision", "output_folder", "debug", "distributed_backend"}
ATTRIBUTES = {
    "opt_class": None,
    "optimizer": None,
    "optimizers_dict": None,
    "checkpointer": None,
    "should_step": True,
    "avg_train_loss": 0.0,
    "step": 0,
    "global_step": 0,
    "optimizer_step": 0,
    "skipped_steps": 0,
    "nonfinite_count": 0,
    "train_sampler": None,
    "distributed_launch": False,
    "rank": 0,
    "device_type": "cpu",
    "auto_mix_prec": False,
    "bfloat16_mix_prec": False,
    "data_parallel_backend": False,
    "remove_vector_weight_decay": False,
    "skip_nonfinite_grads": False,
}


def parameters_of(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def breaks(released, current):
    """The names of the parameters that a call written for ``released`` could stumble over."""
    before, now = parameters_of(released), parameters_of(current)
    by_name = {each.name: each for each in now}

    def is_kept(index, old):
        new = by_name.get(old.name)
        if new is None or new.kind != old.kind or (old.kind < Parameter.KEYWORD_ONLY and now.index(new) != index):
            return False
        return new.default is not new.empty if old.default is ... else repr(new.default) == repr(old.default)

    added = [each for each in now if each.name not in {old.name for old in before}]
    variadic = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [each.name for each in added if each.default is each.empty and each.kind not in variadic]
    return [old.name for index, old in enumerate(before) if not is_kept(index, old)] + required


def test_every_released_name_is_exported():
    released = {path.partition(".")[0] for path in SIGNATURES} | {*BASES, "Stage"}
    assert len(released) == 33 and released <= set(brain_core.__all__)


def test_every_released_call_still_fits():
    found = {
        path: breaks(released, functools.reduce(getattr, path.split("."), brain_core))
        for path, released in SIGNATURES.items()
    }
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("current", "broken"),
    [
        (lambda a, b=1, new=0, *, also=0, c=2: None, []),
        (lambda a, new=0, b=1, *, c=2: None, ["b"]),
        (lambda a, b=1, *, c=2, new: None, ["new"]),
        (lambda a, b=True, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda renamed, b=1, *, c=2: None, ["a", "renamed"]),
        (lambda a, b=1, **others: None, ["c"]),
    ],
)
def test_only_new_optional_parameters_count_as_fitting(current, broken):
    assert breaks(lambda a, b=1, *, c=2: None, current) == broken


def test_the_classes_keep_their_bases():
    assert [name for name, base in BASES.items() if not issubclass(getattr(brain_core, name), base)] == []


def test_the_small_types_keep_their_attributes(tmp_path):
    assert [stage.name for stage in Stage] == ["TRAIN", "VALID", "TEST"]
    record = StepRecord(step=1, loss=2.0, grad_norm=float("inf"), loss_scale=4.0)
    assert (record.step, record.loss, record.loss_scale, record.optimizers, record.epoch) == (1, 2.0, 4.0, (), 0)
    assert (record.is_finite, record.loss_is_finite, record.overflowed) == (False, True, True)
    verdict = Verdict.alarm("why", since=3)
    assert (verdict.reason, verdict.since) == ("why", 3)
    assert (EpochCounter(3).current, EpochCounter(3).limit) == (0, 3)
    checkpointer = Checkpointer(tmp_path, {"model": mlp()})
    assert (checkpointer.checkpoints_dir, list(checkpointer.recoverables)) == (tmp_path, ["model"])
    saved = checkpointer.save_checkpoint()
    assert (saved.path.parent, list(saved.paramfiles)) == (tmp_path, ["model"])
    assert set(saved.meta) == {"unixtime", "end-of-epoch"}


def test_the_run_options_keep_their_defaults():
    brain = Brain()
    assert {name: getattr(brain, name) for name in RUN_OPTIONS} == {name: own[0] for name, own in RUN_OPTIONS.items()}
    assert brain.device == "cpu" or torch.accelerator.is_available()


def test_the_run_options_are_read_from_run_opts_and_else_from_hparams():
    defaults, others = ({name: own[index] for name, own in RUN_OPTIONS.items()} for index in (0, 1))
    for hparams, run_opts in ((others, {}), (defaults, others)):
        brain = Brain(hparams=hparams, run_opts={"device": "cpu", **run_opts})
        assert {name: getattr(brain, name) for name in RUN_OPTIONS} == others


def test_a_hook_may_set_the_run_options_that_are_not_fixed():
    brain = Brain(run_opts={"device": "cpu"})
    for name, (default, other) in RUN_OPTIONS.items():
        if name in FIXED:
            with pytest.raises(ValueError, match="fixed"):
                setattr(brain, name, other)
        else:
            setattr(brain, name, other)
        assert getattr(brain, name) == (default if name in FIXED else other)


def test_a_new_brain_has_the_released_attributes():
    brain = Brain(hparams={"lr": 0.1}, run_opts={"device": "cpu"})
    assert {name: getattr(brain, name) for name in ATTRIBUTES} == ATTRIBUTES
    assert isinstance(brain.modules, nn.ModuleDict) and brain.raw_modules is brain.modules
    assert brain.hparams == types.SimpleNamespace(lr=0.1)
    assert isinstance(brain.scaler, torch.amp.GradScaler) and not brain.scaler.is_enabled()
    with brain.training_ctx, brain.evaluation_ctx:
        assert not torch.is_autocast_enabled("cpu")


def test_the_attributes_that_recipes_assign_can_be_assigned(tmp_path):
    brain = Brain(run_opts={"device": "cpu"})
    values = dict.fromkeys(["step", "global_step", "optimizer_step", "skipped_steps", "nonfinite_count"], 2)
    values |= {"avg_train_loss": 0.5, "optimizer": SGD(mlp().parameters()), "checkpointer": Checkpointer(tmp_path)}
    values |= {"scaler": torch.amp.GradScaler("cpu"), "rank": 1, "raw_modules": None, "tqdm_barcolor": {}}
    for name, value in values.items():
        setattr(brain, name, value)
    assert {name: getattr(brain, name) for name in values} == values


def test_a_fit_leaves_the_optimizer_under_the_name_opt_class():
    brain = Regressor({"model": mlp()}, SGD, run_opts={"device": "cpu", "noprogressbar": True})
    brain.fit(range(2), loader(make_batches(3)))
    assert brain.opt_class is SGD and brain.optimizers_dict == {"opt_class": brain.optimizer}
    assert (brain.step, brain.global_step, brain.optimizer_step, brain.skipped_steps) == (0, 6, 6, 0)
