"""``load_weights`` gives a module what ``evaluate`` would test, or leaves it as it was."""

import copy
import os
import shutil
import signal

import pytest
import torch
from safetensors.torch import save_model
from torch import nn
from torch.utils.data import TensorDataset

from brain_core import EMA, Checkpointer, CheckpointError, KeepBest, TrainingDiverged, load_weights
from brain_core.shipping import catalog
from tests.recovery import toy
from tests.released import feature_runs, runs
from tests.shipping.plain import INPUTS, TARGETS, network, score
from tests.shipping.runs import best_of, command, losses, train
from tests.tasks import Regressor, assert_same


def loaded(model, *arguments, **options):
    load_weights(model, *arguments, **options)
    return model


def test_it_takes_a_run_its_checkpoints_one_of_them_or_a_file(run, capsys):
    command(capsys, "export", run, "-o", run / "model.pt")
    for source in (run, str(run / "save"), best_of(run).path, run / "model.pt", best_of(run).paramfiles["model"]):
        assert score(loaded(network(seed=1), source)) == pytest.approx(min(losses(run).values()))


def test_wrappers_are_seen_through(run):
    model = network(seed=1)
    load_weights(nn.DataParallel(torch.compile(model, backend="eager")), run)
    assert score(model.cpu()) == pytest.approx(min(losses(run).values()))


def test_a_run_with_two_keys_must_be_told_which(tmp_path):
    class Sized(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.log("noisy/gain", -abs(self.global_step - 15))

    train(tmp_path, KeepBest(), KeepBest(max_key="noisy/gain"), cls=Sized)
    with pytest.raises(CheckpointError, match="min_key='loss' and max_key='noisy/gain'"):
        load_weights(network(), tmp_path)
    assert score(loaded(network(), tmp_path, max_key="noisy/gain")) == pytest.approx(losses(tmp_path)[15])


def test_scores_on_an_earlier_fits_other_data_do_not_compete(tmp_path):
    brain = train(tmp_path, KeepBest())
    harder = TensorDataset(INPUTS, TARGETS + 3)
    brain.fit(range(2), TensorDataset(INPUTS, TARGETS), harder, None, {"batch_size": 16}, {"batch_size": 16})
    brain.evaluate(harder, min_key="loss")
    assert_same(loaded(network(), tmp_path), brain.modules.model)


def test_of_several_modules_one_must_be_named(tmp_path):
    modules = {"encoder": network(seed=1), "decoder": network(seed=2)}
    Checkpointer(tmp_path, modules).save_checkpoint()
    with pytest.raises(CheckpointError, match=r"holds the modules \['encoder', 'decoder'\]"):
        load_weights(network(), tmp_path)
    assert_same(loaded(network(), tmp_path, "decoder"), modules["decoder"])


@pytest.mark.parametrize("skip", ["4", ["4.*"], ("4.weight", "[4-9].bias")])
def test_skip_leaves_a_new_head_alone(skip, run):
    model = loaded(network(seed=1, outputs=3), run, skip=skip)
    assert_same(model[4], network(seed=1, outputs=3)[4])
    assert_same(model[:4], loaded(network(), run)[:4])


@pytest.mark.parametrize(
    ("model", "skip", "message"),
    [
        (network(outputs=3), "4.bias", r"'4.weight' has shape \(1, 4\) in the checkpoint, \(3, 4\) in the module"),
        (network()[:4], (), "'4.weight' is missing from the module"),
        (network().append(nn.Linear(1, 1)), (), "'5.weight' is missing from the checkpoint"),
        (network(tied=True), (), "'0.weight' and '3.weight' are tied in the module"),
        (network(), "head", "'head', which matches no key"),
    ],
)
def test_any_other_mismatch_changes_nothing(model, skip, message, run):
    before = copy.deepcopy(model)
    with pytest.raises(CheckpointError, match=message):
        load_weights(model, run, skip=skip)
    assert_same(model, before)


def test_a_module_on_the_meta_device_is_refused(run):
    with pytest.raises(CheckpointError, match="to_empty"):
        load_weights(network().to("meta"), run)


def test_a_tied_weight_may_be_in_a_file_only_once(tmp_path):
    save_model(saved := network(tied=True, seed=1), tmp_path / "model.safetensors")
    assert_same(loaded(network(tied=True), tmp_path / "model.safetensors"), saved)


def test_pickled_code_is_never_run(tmp_path):
    class Acting:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": Acting()}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="pickled code"):
        load_weights(network(), tmp_path / "model.pt")
    assert not (tmp_path / "made").exists()


class Merging(nn.Linear):
    """Adds its adapter to its weight for evaluation, as a layer of loralib does."""

    def __init__(self):
        super().__init__(4, 1)
        self.adapter = nn.Parameter(torch.zeros(1, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (inputs @ self.adapter.T if self.training else 0)


@pytest.mark.parametrize("is_best", [True, False])
def test_a_layer_that_merges_its_weights_for_evaluation_gets_its_score(is_best, tmp_path, capsys):
    torch.manual_seed(0)
    train(tmp_path, EMA(decay=0.8), *[KeepBest()] * is_best, model=Merging())
    recorded = list(losses(tmp_path).values())
    assert score(loaded(Merging(), tmp_path)) == pytest.approx(min(recorded) if is_best else recorded[-1], rel=1e-4)
    assert "Saved in eval mode" in command(capsys, "export", tmp_path, "-o", tmp_path / "model.pt")


def test_it_chooses_again_if_a_live_run_deletes_its_choice(run, monkeypatch):
    def choose_and_lose(*arguments):
        chosen = choose(*arguments)
        shutil.rmtree(best.path, ignore_errors=True)
        return chosen

    best, choose = best_of(run), catalog.Catalog.choose
    monkeypatch.setattr(catalog.Catalog, "choose", choose_and_lose)
    assert score(loaded(network(), run)) == pytest.approx(sorted(losses(run).values())[1])


@pytest.mark.parametrize("ending", [SystemExit, TrainingDiverged])
def test_weights_from_after_a_divergence_are_never_chosen(ending, tmp_path, capsys):
    def before(brain, batch):
        toy.rate_from(205)(brain, batch)
        if ending is SystemExit and brain.global_step == 250:  # A trial has found the damage, and no alarm yet.
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(ending):
        toy.fit(brain := toy.toy(tmp_path, before, ckpt_interval_steps=70), 5)
    assert toy.error_of(brain.modules.model) > 1
    assert toy.error_of(loaded(brain.modules.model, tmp_path)) < 0.1
    assert " diverged" in command(capsys, "inspect", tmp_path)


@pytest.mark.parametrize(
    ("release", "name"),
    [(runs, "ddp"), (runs, "fully_shard"), (feature_runs, "skip_frozen"), (feature_runs, "counted_on")],
)
def test_a_run_of_an_earlier_release_gives_what_its_checkpointer_loads(release, name, tmp_path):
    def model():
        return feature_runs.build(name if release is feature_runs else "finished", tmp_path).modules.model

    Checkpointer(release.FIXTURES / name / "save", {"model": (expected := model())}).recover_if_possible()
    assert_same(loaded(model(), release.FIXTURES / name), expected)


@pytest.mark.parametrize("name", ["ema_keep_best", "ema_best_is_latest"])
def test_an_averaged_run_of_an_earlier_release_gives_its_recorded_score(name, tmp_path):
    brain = feature_runs.build(name, tmp_path)
    brain.checkpointer = None
    load_weights(brain.modules.model, feature_runs.FIXTURES / name)
    assert brain.evaluate(feature_runs.valid_set()) == pytest.approx(best_of(feature_runs.FIXTURES / name).meta["loss"])


def test_tied_weights_are_averaged_from_a_checkpoint_that_does_not_list_them(tmp_path, monkeypatch):
    state_dict = EMA.state_dict
    monkeypatch.setattr(EMA, "state_dict", lambda ema: {**state_dict(ema), "aliases": None})
    train(tmp_path, EMA(decay=0.8), model=network(tied=True))
    assert score(loaded(network(), tmp_path)) == pytest.approx([*losses(tmp_path).values()][-1])
