"""Weights that never trained, which checkpoints with skip_frozen and all snapshots leave out."""

import copy
import json
import signal
from functools import partial

import pytest
import torch
from torch import nn

from brain_core import Checkpointer, CheckpointError, DivergenceGuard, MasterWeights, Rollback, Stage, TrainingDiverged
from brain_core.callback import Callback
from brain_core.checkpoints import origins
from tests.distributed.tasks import plan_for
from tests.ranks import run_ranks
from tests.recovery.test_rollback import AlarmAt, restored_steps
from tests.tasks import ADAM, Regressor, assert_same, loader, make_batches, make_brain, warnings_in, with_fault

BATCHES = make_batches(10)
BATCHES[4] = with_fault(BATCHES[4], "nan gradient")
WIDTH = 256
BASE_BYTES = WIDTH * WIDTH * 4


class Net(nn.Module):
    """``body`` is most of it, and ``again`` shares its weight."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH)
        self.body, self.again, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1)
        self.again.weight = self.body.weight

    def forward(self, x):
        return self.head(self.again(self.body(self.norm(self.first(x.to(self.head.weight.dtype))).tanh())))


def frozen_net(seed=0):
    model = Net(seed)
    model.body.requires_grad_(False)
    return model


class Thawing(Callback):
    """Lets the body train in the given steps alone, as a callback does: after the optimizer and the load."""

    def __init__(self, steps=(), stop=None, overwrite=None):
        self.steps, self.stop, self.overwrite = steps, stop, overwrite

    def on_fit_start(self, run):
        run.modules.model.body.requires_grad_(run.global_step + 1 in self.steps)

    def on_step_end(self, run, step):
        self.on_fit_start(run)
        if run.global_step == self.overwrite:
            run.modules.model.body.weight.data[7] += 1
        if run.global_step == self.stop:
            signal.raise_signal(signal.SIGTERM)


def unjudged():
    """These few steps leave the wide layers worse than they began, which is not the point here."""
    return DivergenceGuard(tolerance=float("inf"))


class KeepingAll(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage is Stage.TRAIN:
            self.checkpointer.save_checkpoint({"rank": epoch})


def build(folder, *, skip=True, model=None, opt_class=ADAM, cls=KeepingAll, steps=(), stop=None, at=None, **hparams):
    checkpointer = Checkpointer(folder / "save", skip_frozen=skip)
    hparams |= {"callbacks": [Thawing(steps, stop, at)], "output_folder": folder}
    hparams.setdefault("guards", [unjudged()])
    return make_brain(Net() if model is None else model, opt_class, cls, checkpointer, **hparams)


def run(folder, **settings):
    brain = build(folder, **settings)
    brain.fit(range(3), loader(BATCHES))
    return brain


def stopped(folder, stop, **settings):
    with pytest.raises(SystemExit):
        run(folder, stop=stop, **settings)


def saved_keys(checkpoint):
    return set(torch.load(checkpoint.paramfiles["model"], weights_only=True))


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


BODY = {"body.weight", "body.bias", "again.weight"}
THAWS = {"never": (), "later": range(14, 99), "between two saves": (12, 13), "at first": (1, 2)}


@pytest.mark.parametrize("steps", THAWS.values(), ids=THAWS)
def test_a_resumed_run_is_the_whole_one_and_only_what_never_trained_is_left_out(steps, tmp_path):
    expected = run(tmp_path / "whole", skip=False, steps=steps)
    for stop in (7, 17):
        stopped(tmp_path, stop, steps=steps)
    resumed = run(tmp_path, steps=steps)
    assert_same(resumed.modules, expected.modules)
    assert_same(resumed.optimizer, expected.optimizer)
    assert Net().state_dict().keys() - saved_keys(resumed.checkpointer.find_checkpoint()) == (set() if steps else BODY)
    manifest = json.loads((expected.checkpointer.find_checkpoint().path / "manifest.json").read_text())
    assert manifest["recoverables"]["model"] == {"path": "model.ckpt", "kind": "state"}


@pytest.mark.parametrize("stop", [None, 25])
def test_an_earlier_checkpoint_and_an_average_have_the_first_values_of_a_layer_that_has_trained_since(stop, tmp_path):
    expected = run(tmp_path / "whole", skip=False, steps=THAWS["later"])
    if stop:
        stopped(tmp_path, stop, steps=THAWS["later"])
    brain = run(tmp_path, steps=THAWS["later"])
    means = [each.checkpointer.average_checkpoints("model", min_key="rank") for each in (brain, expected)]
    assert_same(dict(means[0]), dict(means[1]))
    for key in ("min_key", "max_key", "min_key"):
        assert brain.evaluate(loader(BATCHES), **{key: "rank"}) == expected.evaluate(loader(BATCHES), **{key: "rank"})
        assert_same(brain.modules, expected.modules)
    assert_same(brain.modules.model.body, Net().body)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("stop", [None, 13, 17])
def test_a_rollback_to_before_a_thaw_brings_back_the_first_values(skip, stop, tmp_path, caplog):
    settings = {"skip": skip, "steps": range(15, 20), "guards": [AlarmAt({20: 16})]}
    settings["recovery"] = Rollback(interval=10, lr_factor=1)
    if stop:
        stopped(tmp_path, stop, **settings)
    brain = run(tmp_path, **settings)
    assert restored_steps(caplog) == [10]
    expected = make_brain(frozen_net())
    expected.fit(range(2), loader(BATCHES))
    assert_same(brain.modules, expected.modules)


@pytest.mark.parametrize("half", [False, True])
def test_no_file_holds_the_base_and_it_is_read_only_once(half, tmp_path, monkeypatch):
    sizes, digest_of = [], origins.digest_of
    monkeypatch.setattr(origins, "digest_of", lambda tensor: sizes.append(tensor.numel()) or digest_of(tensor))
    settings = {"model": Net().bfloat16(), "opt_class": MasterWeights(ADAM)} if half else {}
    stopped(tmp_path, 28, recovery=Rollback(interval=4), guards=[AlarmAt({18: 16})], **settings)
    files = [*(tmp_path / "save").glob("CKPT*"), *(tmp_path / "snapshots").iterdir()]
    assert len(files) > 5
    assert max(size_of(each) if each.is_dir() else each.stat().st_size for each in files) < BASE_BYTES / 2
    assert sizes.count(WIDTH * WIDTH) == 1


def test_master_weights_follow_a_thaw_a_rollback_and_a_resume(tmp_path):
    def settings():
        return {"model": Net().bfloat16(), "opt_class": MasterWeights(partial(ADAM, lr=1e-4))}

    recovery = {"recovery": Rollback(interval=10, lr_factor=1), "guards": [AlarmAt({20: 16})]}
    stopped(tmp_path, 17, steps=range(15, 99), **recovery, **settings())
    brain = run(tmp_path, steps=range(15, 99), **recovery, **settings())
    expected = build(tmp_path / "whole", skip=False, steps=range(11, 99), **settings())
    expected.fit(range(2), loader(BATCHES))
    assert_same(brain.modules, expected.modules)
    assert_same(*(each.optimizer.state_dict()["master_weights"] for each in (brain, expected)))


def test_a_frozen_weight_that_is_written_to_is_saved_and_its_loss_is_never_silent(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("brain_core.state.frozen._EXTRA_ROOM", 0)  # As for a large model.
    brain = run(tmp_path, at=15)
    before = copy.deepcopy(brain.modules)
    with pytest.raises(CheckpointError, match="which this process has overwritten since"):
        brain.evaluate(loader(BATCHES), min_key="rank")
    assert_same(brain.modules, before)
    assert_same(run(tmp_path, at=15).modules, before)

    with pytest.raises(TrainingDiverged, match="no snapshot"):
        run(tmp_path / "alarm", at=15, recovery=Rollback(), guards=[AlarmAt({18: 16})])
    assert any("passed over" in line and "has been overwritten" in line for line in warnings_in(caplog))


class Distilling(Regressor):
    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        for teacher, student in zip(self.modules.teacher.parameters(), self.modules.model.parameters(), strict=True):
            teacher.data.lerp_(student.data, 0.1)
        if self.global_step == self.hparams.stop:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("stop", [None, 3])
def test_an_averaged_teacher_is_rolled_back_to_the_start(skip, stop, tmp_path, caplog):
    def fit(batches, checkpointer=None, stop=None, **hparams):
        modules = {"model": Net(), "teacher": Net(1).requires_grad_(False)}
        hparams = {"device": "cpu", "noprogressbar": True, "stop": stop, "guards": [unjudged()], **hparams}
        brain = Distilling(modules, ADAM, hparams, checkpointer=checkpointer and checkpointer())
        brain.fit(range(1), loader(batches))
        return brain.modules

    settings = {"recovery": Rollback(lr_factor=1), "guards": [AlarmAt({6: 2}), unjudged()], "output_folder": tmp_path}
    settings["checkpointer"] = partial(Checkpointer, tmp_path / "save", skip_frozen=skip)
    if stop:
        with pytest.raises(SystemExit):
            fit(BATCHES, stop=stop, **settings)
    assert_same(fit(BATCHES, **settings), fit(BATCHES[6:]))
    assert restored_steps(caplog) == [0]


@pytest.mark.parametrize("skip", [False, True])
def test_what_a_stages_hook_writes_to_a_frozen_weight_is_not_done_twice_on_a_resume(skip, tmp_path):
    class Shrinking(Regressor):
        def on_stage_start(self, stage, epoch=None):
            self.modules.model.body.weight.data.mul_(0.9)

    stopped(tmp_path, 13, skip=skip, cls=Shrinking)
    assert_same(run(tmp_path, skip=skip, cls=Shrinking).modules, run(tmp_path / "whole", cls=Shrinking).modules)


def one_other_value(model):
    model.body.weight.data[100, 100] += 1e-3
    return model


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize("other", [one_other_value, nn.Module.double, lambda model: frozen_net(1)])
def test_another_base_is_an_error_that_changes_nothing(other, skip, tmp_path):
    saved = frozen_net()
    checkpointer = Checkpointer(tmp_path, {"model": saved}, skip_frozen=True)
    nn.init.ones_(saved.head.weight)
    checkpointer.save_checkpoint()

    model = other(frozen_net())
    before = copy.deepcopy(model)
    with pytest.raises(CheckpointError, match=r"different base model. It leaves out 'again.weight'"):
        Checkpointer(tmp_path, {"model": model}, skip_frozen=skip).recover_if_possible()
    assert_same(model, before)

    model = Net()
    model.body = torch.compile(model.body, backend="eager")
    Checkpointer(tmp_path, {"model": torch.compile(model, backend="eager")}, skip_frozen=skip).recover_if_possible()
    assert_same(list(model.parameters()), list(saved.parameters()))
    with pytest.raises(CheckpointError, match="add the model that has them"):
        Checkpointer(tmp_path).average_checkpoints("model")


def test_pretrained_weights_count_as_the_base_only_if_a_resume_would_find_them(tmp_path):
    model, pretrained = frozen_net(), Net(1)
    checkpointer = Checkpointer(tmp_path, {"model": model}, skip_frozen=True)
    model.body.load_state_dict(pretrained.body.state_dict())
    checkpointer.recover_if_possible()
    with torch.no_grad():
        model.body.weight.mul_(2).div_(2)
        model.body.bias[3] = 5
    assert model.state_dict().keys() - saved_keys(checkpointer.save_checkpoint()) == {"body.weight", "again.weight"}


def on_ranks(rank, folder, plan):
    def whole(brain):
        return [getattr(each, "full_tensor", each.clone)().detach() for each in brain.modules.parameters()]

    def settings():
        model = Net()
        model.first.requires_grad_(False)
        recovery = {"recovery": Rollback(interval=10, lr_factor=1), "guards": [AlarmAt({20: 16})]}
        parallel = {"parallel": plan_for(plan), "find_unused_parameters": True}
        return {"model": model, "steps": range(15, 20), **parallel, **recovery}

    expected = build(folder / "whole", skip=False, **settings() | {"steps": (), "guards": [], "recovery": None})
    expected.fit(range(2), loader(BATCHES))
    stopped(folder, 17, **settings())
    brain = run(folder, **settings())
    assert_same(whole(brain), whole(expected))
    means = [
        each.checkpointer.average_checkpoints("model", min_key="rank", max_num_checkpoints=1)
        for each in (brain, expected)
    ]
    assert_same(dict(means[0]), dict(means[1]))
    return whole(brain)


@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_ranks_roll_back_and_resume_and_one_process_loads_their_checkpoint(plan, tmp_path):
    weights, _ = run_ranks(on_ranks, 2, tmp_path, plan, timeout=90)
    model = Net()
    latest = Checkpointer(tmp_path / "save", {"model": model}).recover_if_possible()
    assert_same([each.detach() for each in model.parameters()], weights)
    assert size_of(latest.path) < BASE_BYTES
    with pytest.raises(CheckpointError, match="different base model"):
        Checkpointer(tmp_path / "save", {"model": one_other_value(Net())}).recover_if_possible()
