"""The weights asked for are the weights used, or it is an error."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from brain_core import EMA, Brain, Checkpointer, CheckpointError, KeepBest, MasterWeights, Stage
from brain_core.options import OptionError
from tests.tasks import ADAM, Regressor, assert_same, faulty_loss, loader, make_batches, make_brain, mlp, plain_loop

BATCHES = make_batches(5)
TEST = make_batches(1, seed=3)


def loss_of(model):
    return faulty_loss(copy.deepcopy(model).eval()(TEST[0][0]), TEST[0]).item()


class Keeping(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.log("gain", -stage_loss)
            if self.hparams.kept:
                self.checkpointer.save_and_keep_only(
                    {"gain": -stage_loss}, max_keys=["gain"], num_to_keep=self.hparams.kept
                )


def build(folder, kept=0, cls=Keeping, **hparams):
    return make_brain(cls=cls, checkpointer=Checkpointer(folder), kept=kept, **hparams)


def trained(folder, kept=0, **hparams):
    (brain := build(folder, kept, **hparams)).fit(range(4), loader(BATCHES), loader(TEST))
    return brain


@pytest.mark.parametrize(
    "use",
    [
        lambda build: build().evaluate(loader(TEST), min_key="loss"),
        lambda build: next(build().predict(loader(TEST), max_key="gain")),
        lambda build: build(test_only=True).evaluate(loader(TEST)),
        lambda build: next(build(test_only=True).predict(loader(TEST))),
    ],
)
def test_a_mistyped_folder_is_an_error(tmp_path, use):
    with pytest.raises(CheckpointError, match=r"no (such )?checkpoint in .*mistyped\. Check that path"):
        use(partial(build, tmp_path / "mistyped"))


def test_a_key_is_an_error_where_nothing_can_be_loaded(tmp_path):
    class Asking(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.evaluate(loader(TEST), min_key="loss")

    with pytest.raises(CheckpointError, match="the Brain has no checkpointer"):
        make_brain().evaluate(loader(TEST), min_key="loss")
    with pytest.raises(CheckpointError, match="inside fit nothing is loaded"):
        build(tmp_path, cls=Asking).fit(range(1), loader(BATCHES))


def test_a_baseline_before_training_is_sound_and_says_what_it_tests(tmp_path, caplog):
    assert build(tmp_path).evaluate(loader(TEST)) == make_brain(test_only=True).evaluate(loader(TEST)) == loss_of(mlp())
    assert "Testing the weights that the modules were built with." in caplog.text


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", "https://example.invalid/run"])
def test_a_url_is_no_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for folder in (url, type(tmp_path)(url)):
        with pytest.raises(CheckpointError, match="not a URL"):
            Checkpointer(folder)
        with pytest.raises(OptionError, match="not a URL"):
            make_brain(output_folder=folder)
    assert list(tmp_path.iterdir()) == []


def test_the_error_does_not_show_a_urls_password():
    for use in (Checkpointer, lambda url: make_brain(output_folder=url)):
        with pytest.raises((CheckpointError, OptionError), match="not a URL") as error:
            use("s3://me:hunter2hunter2@bucket/run")
        assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("folder", ["C:/runs", "runs/12:30/x", "lr:0.1"])
def test_a_folder_may_have_a_colon(folder):
    assert str(Checkpointer(folder).checkpoints_dir) == folder


@pytest.mark.parametrize("keeper", [{"callbacks": [KeepBest(max_key="gain", num_to_keep=2)]}, {"kept": 2}])
def test_the_other_direction_of_a_key_is_an_error(tmp_path, keeper):
    for brain in (trained(tmp_path, **keeper), build(tmp_path)):
        with pytest.raises(CheckpointError, match=r"would choose the worst of them\. Pass max_key='gain'"):
            brain.evaluate(loader(TEST), min_key="gain")
        best = brain.checkpointer.find_checkpoint(max_key="gain")
        assert brain.evaluate(loader(TEST), max_key="gain") == pytest.approx(-best.meta["gain"])


@pytest.mark.parametrize("key", ["gain", None])
@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9)], ids=["cut", "changed"])
def test_the_second_best_is_not_tested_for_a_damaged_best(tmp_path, key, damage):
    first, second = trained(tmp_path, kept=3).checkpointer.find_checkpoints(max_key=key)[:2]
    first.paramfiles["model"].write_bytes(damage(first.paramfiles["model"].read_bytes()))
    with pytest.raises(CheckpointError, match="It is the one to test"):
        build(tmp_path).evaluate(loader(TEST), max_key=key)
    first.path.rename(tmp_path / "away")
    assert build(tmp_path).evaluate(loader(TEST), max_key=key) == pytest.approx(-second.meta["gain"])


def test_a_checkpoint_that_the_user_loads_is_the_one_tested_and_trained_on(tmp_path):
    for brain in (build(tmp_path, kept=9), trained(tmp_path, kept=9))[::-1]:
        oldest = brain.checkpointer.list_checkpoints()[0]
        brain.checkpointer.load_checkpoint(oldest)
        assert brain.evaluate(loader(TEST)) == pytest.approx(-oldest.meta["gain"])
    brain = trained(tmp_path / "again", kept=9, max_grad_norm=None)
    brain.checkpointer.load_checkpoint(brain.checkpointer.list_checkpoints()[0])
    brain.fit(range(1), loader(TEST))
    assert_same(brain.modules.model, plain_loop(BATCHES + TEST)[0])


@pytest.mark.parametrize(
    "alter",
    [
        lambda model: nn.init.zeros_(model[4].weight),
        lambda model: model[4].weight.data.mul_(0.5),
        lambda model: torch.optim.swa_utils.update_bn(make_batches(2, seed=5), model),
    ],
    ids=["a write", "a write through data", "new statistics"],
)
def test_what_the_user_does_to_a_tested_checkpoints_weights_is_tested_next(tmp_path, alter):
    trained(tmp_path)
    brain = build(tmp_path)
    whole = brain.evaluate(loader(TEST))
    alter(brain.modules.model)
    expected = loss_of(brain.modules.model)
    assert [brain.evaluate(loader(TEST)) for _ in range(2)] == [expected] * 2 != [whole] * 2


class TestEMA:
    @pytest.mark.parametrize("key", ["gain", None])
    def test_what_a_hook_loads_is_tested(self, tmp_path, key):
        class Averaging(Keeping):
            def on_evaluate_start(self, max_key=None, min_key=None):
                super().on_evaluate_start(max_key, min_key)
                self.hparams.loaded = self.checkpointer.average_checkpoints("model")
                self.modules.model.load_state_dict(self.hparams.loaded)

        first = trained(tmp_path, cls=Averaging, callbacks=[EMA(), KeepBest(max_key="gain", num_to_keep=2)])
        for brain in (first, build(tmp_path, cls=Averaging, callbacks=[EMA()])):
            loss = brain.evaluate(loader(TEST), max_key=key)
            (model := mlp()).load_state_dict(brain.hparams.loaded)
            assert loss == pytest.approx(loss_of(model))

    def test_what_the_user_loads_after_a_fit_is_tested_and_trained_on(self):
        brain = make_brain(callbacks=[EMA(decay=0.99, warmup=False)])
        brain.fit(range(1), loader(BATCHES))
        averaged = brain.evaluate(loader(TEST))
        assert averaged == brain.evaluate(loader(TEST)) != pytest.approx(loss_of(brain.modules.model))
        brain.modules.model.load_state_dict(mlp(seed=7).state_dict())
        brain.fit(range(1), loader(BATCHES[:1]))
        assert brain.evaluate(loader(TEST)) == pytest.approx(loss_of(brain.modules.model))
        brain.modules.model.load_state_dict(mlp(seed=8).state_dict())
        assert brain.evaluate(loader(TEST)) == pytest.approx(loss_of(mlp(seed=8)))

    @pytest.mark.parametrize("background", [False, True])
    def test_the_best_checkpoints_model_file_earns_its_score(self, tmp_path, background):
        checkpointer = Checkpointer(tmp_path, background=background)
        brain = make_brain(checkpointer=checkpointer, callbacks=[KeepBest(), EMA(decay=0.9)], max_grad_norm=None)
        brain.fit(range(4), loader(BATCHES), loader(TEST))
        assert_same(brain.modules.model, plain_loop(BATCHES, epochs=4)[0])
        best = checkpointer.find_checkpoint(min_key="loss")
        (model := mlp()).load_state_dict(torch.load(best.paramfiles["model"]))
        assert loss_of(model) == pytest.approx(best.meta["loss"])
        assert build(tmp_path).evaluate(loader(TEST), min_key="loss") == pytest.approx(best.meta["loss"])

    @pytest.mark.parametrize(("norm", "steps"), [(False, 500), (True, 4000)], ids=["short", "BatchNorm"])
    def test_its_defaults_are_as_good_as_the_trained_weights(self, norm, steps):
        inputs = torch.randn(4000, 4, generator=torch.Generator().manual_seed(0))
        data = TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())
        model = nn.Sequential(
            nn.Linear(4, 32), nn.BatchNorm1d(32) if norm else nn.Identity(), nn.ReLU(), nn.Linear(32, 1)
        )
        torch.manual_seed(0)
        model.apply(lambda layer: getattr(layer, "reset_parameters", lambda: None)())
        brain = make_brain(model, callbacks=[EMA()], optimizer_step_limit=steps)
        brain.fit(range(99), data, train_loader_kwargs={"batch_size": 16, "shuffle": True})
        raw = nn.functional.mse_loss(model.eval()(inputs), data.tensors[1]).item()
        assert brain.evaluate(loader([data.tensors])) < 1.1 * raw

    @pytest.mark.parametrize("style", ["ours", "torch's", "masters"])
    def test_an_average_moves_with_its_own_optimizer(self, style):
        class Alternating(Brain):
            def init_optimizers(self):
                build = MasterWeights(ADAM) if style == "masters" else ADAM
                self.optimizers_dict = {name: build(each.parameters()) for name, each in self.modules.items()}

            def fit_batch(self, batch):
                name = "generator" if self.step % 4 == 0 else "critic"
                loss = self.modules[name](batch[0].to(dtype)).float().square().mean()
                if style == "torch's":
                    loss.backward()
                    self.optimizers_dict[name].step()
                    self.optimizers_dict[name].zero_grad()
                else:
                    self.backward(loss)
                    self.optimizers_step(name)
                seen[name].append(self.modules[name].weight.detach().float().clone())
                return loss

        seen, dtype = {"generator": [], "critic": []}, torch.bfloat16 if style == "masters" else torch.float32
        modules = {name: nn.Linear(4, 1, dtype=dtype) for name in seen}
        hparams = {"callbacks": [ema := EMA(decay=0.5, warmup=False)], "noprogressbar": True}
        Alternating(modules, None, hparams, {"device": "cpu"}).fit(range(1), loader(make_batches(14)))
        for name, (expected, *later) in seen.items():
            for weight in later:
                expected = (expected + weight) / 2
            assert_same(ema.state_dict()["averages"][f"{name}.weight"], expected, tolerance=1e-6)
