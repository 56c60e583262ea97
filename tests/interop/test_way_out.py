"""SpeechBrain's own code, on folders that brain_core has written."""

import shutil

import pytest
import torch
from speechbrain.inference.interfaces import Pretrained
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.checkpoints import Checkpointer as TheirCheckpointer
from speechbrain.utils.checkpoints import average_checkpoints
from speechbrain.utils.epoch_loop import EpochCounter, EpochCounterWithStopper
from speechbrain.utils.parameter_transfer import Pretrainer
from torch import nn
from torch.testing import assert_close

import brain_core
from tests.checkpoints.test_format import FIXTURE
from tests.interop.recipe import CHECKPOINTERS, Classifier, assert_same, build, fit, learnt, utterances
from tests.recovery import toy
from tests.released import runs

both = pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
pytestmark = pytest.mark.filterwarnings("ignore:.*missing a load path for dataloader")

INFERENCE = """
encoder: !new:torch.nn.Sequential [!new:torch.nn.Linear [4, 8], !new:torch.nn.Tanh {}]
head: !new:torch.nn.Linear [8, 2]
model: !new:torch.nn.ModuleList [[!ref <encoder>, !ref <head>]]
normalize: !new:speechbrain.processing.features.InputNormalization
modules: {model: !ref <model>, normalize: !ref <normalize>}
pretrainer: !new:speechbrain.utils.parameter_transfer.Pretrainer
    loadables: {model: !ref <model>, normalize: !ref <normalize>}
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Of the same run, under their Brain and under ours with either checkpointer."""
    root = tmp_path_factory.mktemp("runs")
    fit(build("theirs", folder=root / "reference"))
    for checkpointer in CHECKPOINTERS:
        fit(build(folder=root / checkpointer, checkpointer=checkpointer))
    return root


def transfer(loadables, source):
    pretrainer = Pretrainer(loadables=loadables)
    pretrainer.collect_files(default_source=str(source))
    pretrainer.load_collected()


@both
@pytest.mark.parametrize("key", [{}, {"min_key": "loss"}, {"max_key": "loss"}])
def test_their_brain_tests_the_checkpoint_that_it_would_have_of_its_own_run(folders, checkpointer, key):
    brains = [build("theirs", folder=folders / name) for name in (checkpointer, "reference")]
    losses = [brain.evaluate(utterances(8), test_loader_kwargs={"batch_size": 4}, **key) for brain in brains]
    assert losses[0] == losses[1]
    assert brains[0].hparams.epoch_counter.current == brains[1].hparams.epoch_counter.current > 0
    assert_same(*brains)


def test_their_checkpointer_ranks_and_averages_ours_as_its_own(folders):
    ours, theirs = (
        TheirCheckpointer(folders / name).find_checkpoints(min_key="loss") for name in ("ours", "reference")
    )
    assert [each.meta["epoch"] for each in ours] == [each.meta["epoch"] for each in theirs] and len(ours) > 1
    assert [each.meta for each in ours] == [
        each.meta for each in brain_core.Checkpointer(folders / "ours").find_checkpoints(min_key="loss")
    ]
    assert_close(average_checkpoints(ours, "model"), average_checkpoints(theirs, "model"), rtol=0, atol=0)


def test_from_hparams_loads_the_model_and_its_normalizer(folders, tmp_path):
    source = shutil.copytree(TheirCheckpointer(folders / "ours").find_checkpoint().path, tmp_path / "source")
    (source / "hyperparams.yaml").write_text(INFERENCE)
    loaded = Pretrained.from_hparams(str(source), savedir=tmp_path / "fetched", run_opts={"device": "cpu"}).mods
    expected = learnt(fit(build("theirs")))
    actual = {**loaded.model.state_dict(), "mean": loaded.normalize.glob_mean, "std": loaded.normalize.glob_std}
    assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["CNN", "modelA", "my model", "enc.0+dec"])
def test_a_recoverable_and_a_checkpoint_are_found_by_their_names(tmp_path, name):
    saved, recovered, transferred = (nn.Linear(2, 2) for _ in range(3))
    brain_core.Checkpointer(tmp_path, {name: saved}).save_checkpoint(name=name)
    TheirCheckpointer(tmp_path, {name: recovered}, allow_partial_load=True).recover_if_possible()
    transfer({name: transferred}, tmp_path / f"CKPT+{name}")
    assert_close([recovered.state_dict(), transferred.state_dict()], [saved.state_dict()] * 2)


@both
def test_a_run_goes_on_under_their_brain_and_then_under_ours_again(tmp_path, checkpointer):
    first = fit(build(folder=tmp_path, checkpointer=checkpointer, epoch_counter=brain_core.EpochCounter(1)))
    second = fit(build("theirs", folder=tmp_path, epoch_counter=EpochCounter(2)))
    third = fit(build(folder=tmp_path, checkpointer=checkpointer))
    whole = fit(build("theirs"))
    assert [len(each.hparams._seen) for each in (first, second, third)] == [6, 6, 6]
    assert_same(third, whole)


@both
def test_their_brain_begins_an_unfinished_epoch_again_and_says_so(tmp_path, checkpointer):
    fit(build(folder=tmp_path, checkpointer=checkpointer, kill_after=10))
    with pytest.warns(UserWarning, match="missing a load path for dataloader-TRAIN"):
        after = fit(build("theirs", folder=tmp_path))
    assert after.hparams._seen == fit(build("theirs")).hparams._seen[6:]
    assert after.optimizer_step == after.hparams.noam.n_steps == 10 + 12


@both
def test_a_name_that_they_save_again_in_place_is_read_as_theirs(tmp_path, checkpointer):
    class Named(Classifier):
        def save(self, meta):
            self.checkpointer.save_checkpoint(meta, name="latest")

    fit(build("ours", Named, tmp_path, checkpointer, epoch_counter=EpochCounter(1)))
    fit(build("theirs", Named, tmp_path, epoch_counter=EpochCounter(2)))
    assert_same(last := fit(build("ours", Named, tmp_path, checkpointer)), fit(build("theirs")))
    assert len(last.hparams._seen) == 6


def test_each_reads_its_own_form_of_a_counter_with_a_stopper(tmp_path):
    saved, ours, theirs = (EpochCounterWithStopper(9, 5, 0, "min") for _ in range(3))
    saved.current, saved.best_score = 4, 0.25
    brain_core.Checkpointer(tmp_path, {"counter": saved}).save_checkpoint()
    brain_core.Checkpointer(tmp_path, {"counter": ours}).recover_if_possible()
    TheirCheckpointer(tmp_path, {"counter": theirs}).recover_if_possible()
    assert (ours.current, ours.best_score, theirs.current) == (4, 0.25, 4)


def test_a_schedule_with_milestones_still_decays(tmp_path):
    def parts():
        optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
        return {"optimizer": optimizer, "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [1], gamma=0.5)}

    brain_core.Checkpointer(tmp_path, parts()).save_checkpoint()
    TheirCheckpointer(tmp_path, loaded := parts()).recover_if_possible()
    loaded["optimizer"].step()
    loaded["schedule"].step()
    assert loaded["optimizer"].param_groups[0]["lr"] == 0.5


def test_they_see_no_checkpoint_that_is_being_written(tmp_path):
    seen = []
    checkpointer = brain_core.Checkpointer(tmp_path, {"normalize": InputNormalization()})
    first = checkpointer.save_checkpoint()

    def look(obj, path):
        seen.extend(each.path for each in TheirCheckpointer(tmp_path).list_checkpoints())
        path.touch()

    checkpointer.add_recoverable("witness", object(), look, look)
    checkpointer.save_checkpoint()
    assert seen == [first.path]


@both
def test_after_a_divergence_they_load_the_last_good_checkpoint(tmp_path, checkpointer):
    class Saving(toy.Toy):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.checkpointer.save_and_keep_only({"epoch": epoch})

    settings = {"checkpointer": CHECKPOINTERS[checkpointer](tmp_path), "guards": [brain_core.DivergenceGuard()]}
    with pytest.raises(brain_core.TrainingDiverged, match="of step 200"):
        toy.fit(toy.toy(before=toy.rate_from(205), cls=Saving, ckpt_interval_steps=13, **settings))
    found = TheirCheckpointer(tmp_path, {"model": (model := toy.model())}).recover_if_possible()
    assert found.meta["epoch"] == 2 and toy.error_of(model) < 0.1
    assert TheirCheckpointer(tmp_path / "set_aside").list_checkpoints()


def test_weights_that_were_left_out_are_named_and_a_whole_copy_loads(tmp_path, caplog):
    def model(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))

    saved = brain_core.Checkpointer(tmp_path / "slim", {"model": model(0)}, skip_frozen=True).save_checkpoint()
    with pytest.raises(RuntimeError, match=r'Missing key.*"0\.weight"'):
        TheirCheckpointer(tmp_path / "slim", {"model": model(1)}).recover_if_possible()
    transfer({"model": model(1)}, saved.path)
    assert "parameters for the key: 0.weight" in caplog.text

    parts = {"model": model(0)}
    found = brain_core.Checkpointer(tmp_path / "slim", parts).recover_if_possible()
    brain_core.Checkpointer(tmp_path / "whole", parts).save_checkpoint(found.meta)
    TheirCheckpointer(tmp_path / "whole", {"model": (loaded := model(1))}).recover_if_possible()
    assert_close(loaded.state_dict(), model(0).state_dict())


def test_shards_are_an_error_and_a_whole_copy_loads(tmp_path):
    source = shutil.copytree(FIXTURE / "CKPT+sharded", tmp_path / "shards" / "CKPT+sharded")
    ours = brain_core.Checkpointer(source.parent, {"model": nn.Linear(2, 2)})
    ours.delete_checkpoints()  # It keeps the only one.
    with pytest.raises(OSError, match=r"model\.ckpt"):
        TheirCheckpointer(source.parent, {"model": nn.Linear(2, 2)}).recover_if_possible()
    with pytest.raises(OSError, match=r"model\.ckpt"):
        transfer({"model": nn.Linear(2, 2)}, source)

    found = ours.recover_if_possible()
    brain_core.Checkpointer(tmp_path / "whole", ours.recoverables).save_checkpoint(found.meta)
    TheirCheckpointer(tmp_path / "whole", {"model": (loaded := nn.Linear(2, 2))}).recover_if_possible()
    assert loaded.weight.tolist() == [[1, 2], [3, 4]]


def test_a_released_folder_is_found_once_a_run_has_held_it(tmp_path):
    folder = shutil.copytree(runs.FIXTURES / "fp16" / "save", tmp_path / "save")
    ours = brain_core.Checkpointer(folder)
    assert not TheirCheckpointer(folder).list_checkpoints()
    ours.delete_checkpoints(importance_keys=None)
    found = TheirCheckpointer(folder).find_checkpoints()
    assert [each[:2] for each in found] == [each[:2] for each in ours.find_checkpoints()] and len(found) == 2
    assert [each.paramfiles for each in found] == [each.paramfiles for each in ours.find_checkpoints()]
