"""A module's mode is the user's where they have chosen it, and changes only through ``train()``."""

import copy
import signal

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from brain_core import EMA, Brain, Checkpointer, Freeze, KeepBest, Rollback, Stage
from tests.ranks import run_ranks
from tests.tasks import ADAM, AlarmAt, Regressor, assert_same, loader, make_batches, make_brain, mlp

BATCHES = make_batches(4)
OPTIONS = {"device": "cpu", "noprogressbar": True, "max_grad_norm": None}


class Watching(Regressor):
    """Notes, for each training batch, the epoch and which of the watched layers are in training mode."""

    def on_stage_start(self, stage, epoch=None):
        self.epoch = epoch
        self.hparams._hook(self, stage, epoch)

    def on_fit_batch_end(self, batch, outputs, loss, should_step):
        self.hparams._seen.append((self.epoch, *(each.training for each in self.hparams._watched)))
        if self.global_step == self.hparams._stop:
            signal.raise_signal(signal.SIGTERM)


def watching(modules, watched, hook=lambda *_: None, stop=None, folder=None, **hparams):
    hparams = {**OPTIONS, "_watched": watched, "_hook": hook, "_seen": [], "_stop": stop, **hparams}
    return Watching(modules, ADAM, hparams, checkpointer=folder and Checkpointer(folder))


def modes_in(brain, epochs=3):
    """The modes that each epoch's batches had, which must not change inside it."""
    del brain.hparams._seen[:]
    brain.fit(range(epochs), loader(BATCHES), loader(BATCHES))
    return [tuple(modes) for _, *modes in dict.fromkeys(brain.hparams._seen)]


def frozen(module):
    return module.requires_grad_(False).eval()


class Distilling(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.student(batch[0]), self.modules.teacher(batch[0])

    def compute_objectives(self, predictions, batch, stage):
        return nn.functional.mse_loss(*predictions)


def distilled(rank=0, **hparams):
    modules = {"student": mlp(norm=False), "teacher": frozen(mlp(seed=1, dropout=0.5))}
    data = loader(BATCHES) if not hparams.get("ranks") else [batch for batch in BATCHES for _ in range(2)]
    Distilling(modules, ADAM, OPTIONS | hparams).fit(range(2), data, loader(BATCHES), None, hparams.get("ranks"))
    return modules["student"].state_dict(), modules["teacher"].state_dict()


def distilled_on_ranks(rank):
    return distilled(ranks={"batch_size": None})


def distilled_by_hand():
    student, teacher = mlp(norm=False), frozen(mlp(seed=1, dropout=0.5))
    optimizer = ADAM(student.parameters())
    for inputs, _ in 2 * BATCHES:
        optimizer.zero_grad()
        nn.functional.mse_loss(student(inputs), teacher(inputs)).backward()
        optimizer.step()
    return student.state_dict(), teacher.state_dict()


@pytest.mark.parametrize("interval", [None, 3])
def test_a_frozen_teacher_in_eval_mode_gives_the_targets_of_a_plain_loop(interval):
    assert_same(distilled(valid_interval_steps=interval), distilled_by_hand())


def test_it_does_under_ddp_too():
    for result in run_ranks(distilled_on_ranks, 2):
        assert_same(result, distilled_by_hand(), tolerance=1e-6)


@pytest.mark.parametrize("choose", [frozen, nn.Module.eval], ids=["frozen", "singled out"])
def test_a_batchnorm_that_the_user_put_in_eval_mode_keeps_its_statistics(choose):
    choose((model := mlp(dropout=0.5))[1])
    assert modes_in(watching({"model": model}, [model[1], model[3]], valid_interval_steps=3)) == [(False, True)] * 3
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize("rewrapped", [False, True])
def test_a_pretrained_model_that_arrives_in_eval_mode_trains_with_dropout(rewrapped):
    model = mlp(dropout=0.5).eval()
    model[0].requires_grad_(False)
    model = nn.Sequential(*model) if rewrapped else model
    assert modes_in(watching({"model": model}, [model[1], model[3]])) == [(True, True)] * 3


def test_a_frozen_module_that_was_left_in_training_mode_stays_so_for_each_brain_that_gets_it():
    model, encoder = mlp(), mlp(dropout=0.5).requires_grad_(False)
    model[1].requires_grad_(False)
    for _ in range(2):
        brain = watching({"model": model, "encoder": encoder}, [model[1], encoder[3]])
        brain.evaluate(loader(BATCHES))
        next(brain.predict(loader(BATCHES)))
        assert modes_in(brain) == [(True, True)] * 3


HOOKS = {
    "freezes and chooses": (lambda part, brain: frozen(part), False),
    "only freezes": (lambda part, brain: part.requires_grad_(False), True),
    "evaluates everything": (lambda part, brain: (part.requires_grad_(False), brain.modules.eval()), True),
}


@pytest.mark.parametrize("stop", [None, 10])
@pytest.mark.parametrize("name", ["model.1", "encoder"])
@pytest.mark.parametrize("kind", HOOKS)
def test_a_hook_chooses_after_a_validation_and_a_resume_remembers(tmp_path, kind, name, stop):
    def build(stop=None):
        modules = nn.ModuleDict({"model": mlp(), "encoder": mlp()})
        part = modules.get_submodule(name)

        def hook(brain, stage, epoch):
            if (stage, epoch) == (Stage.TRAIN, 1):
                HOOKS[kind][0](part, brain)

        return watching(modules, [part], hook, stop, tmp_path)

    if stop:
        with pytest.raises(SystemExit):
            modes_in(build(stop), 4)
    assert modes_in(build(), 4) == [(True,), *[(HOOKS[kind][1],)] * 3][2 * bool(stop) :]


def test_a_hook_that_sets_the_mode_of_a_validation_chooses_nothing():
    encoder = mlp().requires_grad_(False)
    brain = watching(
        {"model": mlp(), "encoder": encoder}, [encoder], lambda _, stage, e: stage == Stage.TRAIN or encoder.eval()
    )
    assert modes_in(brain) == [(True,)] * 3


def test_a_hook_that_evaluates_layer_by_layer_chooses_nothing():
    class Sampling(Watching):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            for layer in model:
                layer.eval()

    model = mlp()
    hparams = {**OPTIONS, "_watched": [model[1]], "_hook": lambda *_: None, "_seen": [], "_stop": None}
    assert modes_in(Sampling({"model": model}, ADAM, hparams)) == [(True,)] * 3


def test_a_batchnorm_that_is_singled_out_after_a_validation_stays_in_eval_mode():
    brain = watching({"model": (model := mlp())}, [model[1], model[3]])
    modes_in(brain, 1)
    model.train()[1].eval()
    assert modes_in(brain, 2) == [(False, True)] * 2


@pytest.mark.parametrize("wrap", [lambda teacher: teacher, lambda teacher: nn.ModuleList([mlp(), teacher])])
def test_a_teacher_that_another_brain_has_tested_stays_in_eval_mode(wrap):
    make_brain(teacher := mlp().requires_grad_(False)).evaluate(loader(BATCHES))
    assert modes_in(watching({"model": mlp(), "teachers": wrap(teacher.eval())}, [teacher[3]])) == [(False,)] * 3


def test_a_choice_between_two_fits_counts_and_so_does_a_thaw():
    brain = watching({"model": mlp(), "encoder": (encoder := mlp())}, [encoder[1]])
    assert modes_in(brain, 1) == [(True,)]
    frozen(encoder)
    assert modes_in(brain, 2) == [(False,)] * 2
    encoder.requires_grad_(True)
    assert modes_in(brain, 1) == [(True,)]


@pytest.mark.parametrize("arrives_training", [True, False])
def test_freeze_thaws_what_it_froze_and_not_what_the_user_has(arrives_training):
    model = nn.Sequential(mlp(), nn.Linear(1, 4), mlp()).train(arrives_training)
    frozen(model[2][1])
    brain = watching(
        {"model": model}, [model[0][1], model[2][1]], callbacks=[Freeze(["model.0.1", "model.2"], until_epoch=1)]
    )
    assert modes_in(brain) == [(False, False), (True, False), (True, False)]


def test_a_compiled_block_in_a_container_trains(tmp_path):
    model = nn.Sequential(torch.compile(nn.Linear(4, 4), backend="eager"), *mlp())
    plain = nn.Sequential(copy.deepcopy(model[0]._orig_mod), *mlp())
    for index, each in enumerate((model, plain)):
        settings = {"callbacks": [EMA(), KeepBest(), Freeze("model.0", until_step=2)], "recovery": Rollback()}
        brain = make_brain(each, checkpointer=Checkpointer(tmp_path / str(index)), valid_interval_steps=3, **settings)
        brain.fit(range(2), loader(BATCHES), loader(BATCHES))
    assert_same(list(model.parameters()), list(plain.parameters()), tolerance=1e-6)


class Merging(nn.Linear):
    """As in loralib, eval mode adds the adapter to the frozen weight, and training mode takes it out again."""

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 1)
        self.weight.requires_grad_(False)
        self.adapter = nn.Parameter(torch.zeros(1, 4))
        self.merged = False

    def train(self, mode=True):
        super().train(mode)
        if self.merged == mode:
            self.weight.data += self.adapter.data * (-1 if mode else 1)
            self.merged = not mode
        return self

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


def test_a_switch_for_swapping_averages_in_is_no_choice_of_the_users():
    encoder = Merging().requires_grad_(False)
    assert modes_in(watching({"model": mlp(), "encoder": encoder}, [encoder], callbacks=[EMA()])) == [(True,)] * 3


class Unmerged(Merging):
    train = nn.Module.train


class TestALayerThatMergesItsWeights:
    @staticmethod
    def run(kind, folder, stop=None, settings=dict):
        brain = watching({"model": kind()}, [], stop=stop, folder=folder, output_folder=folder, **settings())
        brain.fit(range(4), loader(BATCHES), loader(BATCHES))
        key = "loss" if "callbacks" in settings() else None
        fresh = watching({"model": kind()}, [], folder=folder, **settings())
        return [each.evaluate(loader(BATCHES), min_key=key) for each in (brain, fresh)]

    @pytest.mark.parametrize("stop", [None, 6, 8])
    @pytest.mark.parametrize(
        "settings",
        [
            dict,
            lambda: {"valid_interval_steps": 3},
            lambda: {"callbacks": [EMA(), KeepBest()], "valid_interval_steps": 3},
            lambda: {"guards": [AlarmAt(11, since=7)], "recovery": Rollback(interval=2, lr_factor=1.0)},
        ],
        ids=["plain", "by steps", "averaged", "rolled back"],
    )
    def test_it_gives_the_numbers_of_one_that_does_not(self, tmp_path, settings, stop):
        if stop:
            with pytest.raises(SystemExit):
                self.run(Merging, tmp_path, stop, settings)
        expected = self.run(Unmerged, tmp_path / "plain", None, settings)
        assert self.run(Merging, tmp_path, None, settings) == pytest.approx(expected, rel=1e-5)

    def test_a_resume_from_a_save_after_validation(self, tmp_path):
        for epochs in (2, 4):
            brain = watching({"model": Merging()}, [], folder=tmp_path)
            brain.fit(range(epochs), loader(BATCHES), loader(BATCHES))
        assert brain.evaluate(loader(BATCHES)) == pytest.approx(self.run(Unmerged, tmp_path / "plain")[0], rel=1e-5)

    @pytest.mark.parametrize(("saved", "loaded"), [(True, False), (False, True)])
    def test_a_checkpointer_alone_loads_in_the_saved_mode_and_goes_back(self, tmp_path, saved, loaded):
        nn.init.ones_((model := Merging()).adapter)
        Checkpointer(tmp_path, {"model": model.train(saved)}).save_checkpoint()
        Checkpointer(tmp_path, {"model": (other := Merging().train(loaded))}).recover_if_possible()
        assert other.training == loaded
        assert_same(other(BATCHES[0][0]), model(BATCHES[0][0]), tolerance=1e-6)


def saved_for_backward(brain, batches):
    """The elements that autograd holds in each training batch's forward pass."""
    sizes, forward = [], brain.compute_forward

    def count(tensor):
        sizes[-1] += tensor.numel()
        return tensor

    def counting(batch, stage):
        sizes.extend([0] * (stage == Stage.TRAIN))
        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            return forward(batch, stage)

    brain.compute_forward = counting
    brain.fit(range(2), loader(batches), loader(batches))
    return sizes


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(layer for _ in range(6) for layer in (nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5)))
        )

    def forward(self, x):
        return checkpoint(self.layers, x, use_reentrant=False) if self.training else self.layers(x)


class TestWhatABackwardPassNeedsOfAFrozenModule:
    @pytest.mark.parametrize("how", ["Freeze", "by hand"])
    def test_a_users_activation_checkpointing_stays_on_and_dropout_off(self, how):
        class Chain(Regressor):
            def compute_forward(self, batch, stage):
                return self.modules.blocks(self.modules.stem(batch[0]))[:, :1]

        def run(blocks, **hparams):
            torch.manual_seed(0)
            modules = {"stem": nn.Linear(4, 4), "blocks": blocks(Checkpointed())}
            brain = Chain(modules, ADAM, {**OPTIONS, "valid_interval_steps": 3, **hparams})
            return set(saved_for_backward(brain, BATCHES)), brain.modules.stem

        sizes, stem = run(lambda each: each, callbacks=[Freeze("blocks")]) if how == "Freeze" else run(frozen)
        (plain_size,), plain_stem = run(lambda each: frozen(each.layers))
        assert len(sizes) == 1 and 4 * sizes.pop() < plain_size
        assert_same(stem, plain_stem)

    def test_so_does_that_of_hugging_face(self):
        from transformers import BartConfig, BartForCausalLM

        class Language(Brain):
            def compute_forward(self, batch, stage):
                return self.modules.model(input_ids=batch, labels=batch).loss

            def compute_objectives(self, loss, batch, stage):
                return loss

        def run(checkpoints):
            torch.manual_seed(0)
            sizes = {"d_model": 16, "decoder_layers": 6, "decoder_attention_heads": 2, "decoder_ffn_dim": 64}
            model = BartForCausalLM(BartConfig(vocab_size=8, dropout=0.0, activation_dropout=0.5, **sizes))
            if checkpoints:
                model.gradient_checkpointing_enable()
            hparams = {**OPTIONS, "callbacks": [Freeze("model.model.decoder.layers")], "valid_interval_steps": 3}
            batches = list(torch.randint(3, 8, (4, 2, 16)))
            return max(saved_for_backward(Language({"model": model}, ADAM, hparams), batches)), model

        (size, model), (plain_size, plain) = run(True), run(False)
        assert 4 * size < plain_size
        assert_same(model, plain, tolerance=1e-6)

    @pytest.mark.parametrize("how", ["Freeze", "by hand"])
    def test_an_rnn_has_the_flag_that_cudnn_asks_for_and_no_dropout(self, how):
        class Recurrent(Regressor):
            def compute_forward(self, batch, stage):
                outputs = self.modules.rnn(self.modules.stem(batch[0]))[0]
                flags.add((stage, self.modules.rnn.training))
                assert_same(outputs, reference(self.modules.stem(batch[0]))[0], tolerance=1e-6)
                return outputs

        rnn, flags = nn.GRU(4, 1, num_layers=2, dropout=0.5), set()
        reference = frozen(copy.deepcopy(rnn))
        modules = {"stem": nn.Linear(4, 4), "rnn": rnn if how == "Freeze" else frozen(rnn)}
        hparams = {**OPTIONS, "valid_interval_steps": 3, "callbacks": [Freeze("rnn")] * (how == "Freeze")}
        Recurrent(modules, ADAM, hparams).fit(range(2), loader(BATCHES), loader(BATCHES))
        assert flags == {(Stage.TRAIN, True), (Stage.VALID, False)}
        assert (rnn.dropout, rnn.training, "forward" in vars(rnn)) == (0.5, False, False)
