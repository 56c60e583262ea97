"""What is particular to each of the callbacks that come with the package."""

from functools import partial

import pytest
import torch
from torch import nn

from brain_core import EMA, Checkpointer, EarlyStopping, EpochCounter, Freeze, KeepBest, MasterWeights, Stage
from tests.ranks import run_ranks
from tests.tasks import (
    ADAM,
    NAN,
    Regressor,
    assert_same,
    faulty_loss,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    state_of,
    warnings_in,
)

BATCHES = make_batches(3)


class Scored(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.VALID:
            self.log("score", self.hparams._scores[epoch])


def scored(scores, *callbacks, folder=None):
    brain = make_brain(cls=Scored, checkpointer=folder and Checkpointer(folder), callbacks=callbacks, _scores=scores)
    brain.fit(range(len(scores)), loader(BATCHES[:1]), loader(BATCHES[:1]))
    return brain


@pytest.mark.parametrize(
    ("scores", "settings", "last"),
    [
        ([1, 2, 2, 1, 9], {"max_key": "score"}, 4),
        ([3, 2, 2, 1, 1, 1, 0], {"min_key": "valid/score"}, 6),
        ([1, 1.05, 1.09, 9], {"max_key": "score", "min_delta": 0.1}, 3),
        ([NAN, NAN, NAN, 1, 1, 1, 0], {"min_key": "score"}, 6),
        ([NAN, 1, NAN, torch.inf, 9], {"max_key": "score"}, 4),
    ],
)
def test_early_stopping_counts_validations_without_a_gain(scores, settings, last):
    assert scored(scores, EarlyStopping(patience=2, **settings)).global_step == last


@pytest.mark.parametrize("kind", [EarlyStopping, KeepBest])
def test_a_key_that_is_not_logged_is_an_error_at_the_first_validation(tmp_path, kind):
    with pytest.raises(ValueError, match="goes by 'scor', but this validation has only loss, score"):
        scored([1, 2], kind(max_key="scor"), folder=tmp_path)
    with pytest.raises(ValueError, match="takes one name"):
        kind(max_key="a", min_key="b")


def test_a_stop_lasts_through_a_requeue_and_more_epochs(tmp_path, caplog):
    first, again = (
        scored(scores, EarlyStopping(patience=1, max_key="score"), folder=tmp_path)
        for scores in ([1, 0, 0], [1, 0, 0, 5, 6])
    )
    assert first.global_step == again.global_step == 2
    assert_same(again.modules, first.modules)
    assert "stopped at step 2: 1 validation(s) have not beaten the best score, 1." in caplog.text


def test_without_a_checkpointer_a_second_fit_has_its_own_patience():
    brain = scored([1, 0, 0, 0], EarlyStopping(patience=2, max_key="score"))
    brain.fit([1, 2, 3], loader(BATCHES[:1]), loader(BATCHES[:1]))
    assert brain.global_step == 3 + 2


def test_callbacks_may_be_named():
    brain = make_brain(callbacks={"stop": EarlyStopping(patience=1, min_delta=99)})
    brain.fit(range(9), loader(BATCHES), loader(BATCHES))
    assert brain.global_step == 6


def test_callbacks_that_cannot_act_say_so(tmp_path, caplog):
    make_brain(callbacks=[KeepBest()], checkpointer=Checkpointer(tmp_path)).fit(range(1), loader(BATCHES))
    assert warnings_in(caplog) == ["KeepBest has saved nothing: no validation has had a finite loss."]
    caplog.clear()
    make_brain(callbacks=[EarlyStopping()]).fit(range(1), loader(BATCHES))
    assert warnings_in(caplog) == ["EarlyStopping has seen no validation. Give fit a valid_set."]
    with pytest.raises(ValueError, match="KeepBest saves checkpoints"):
        scored([1], KeepBest())


def test_the_best_are_kept_beside_the_latest_and_never_a_nan(tmp_path):
    brain = scored([NAN, 5, 9, 7, NAN, 7, 1, 2], KeepBest(max_key="score", num_to_keep=2), folder=tmp_path)
    kept = [(each.meta["step"], each.meta.get("score")) for each in brain.checkpointer.list_checkpoints()]
    assert kept == [(3, 9), (4, 7), (7, None), (8, None)]
    brain.evaluate(loader(BATCHES), max_key="valid/score")
    assert_same(brain.modules.model, plain_loop(BATCHES[:1], epochs=3, clip=5)[0], tolerance=1e-6)


class TestEMA:
    def test_a_process_that_only_tests_or_predicts_uses_the_averages(self, tmp_path):
        def brain():
            return make_brain(checkpointer=Checkpointer(tmp_path), callbacks=[EMA(decay=0.9, warmup=False)])

        (trained := brain()).fit(range(2), loader(BATCHES))
        weights = state_of(trained.modules)
        averaged = torch.optim.swa_utils.AveragedModel(
            mlp(), multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True
        )
        for steps in range(1, 7):
            averaged.update_parameters(plain_loop((2 * BATCHES)[:steps], clip=5)[0])
        expected = averaged.eval()(BATCHES[0][0])
        fresh = brain()
        assert fresh.evaluate(loader(BATCHES[:1])) == pytest.approx(faulty_loss(expected, BATCHES[0]).item())
        assert_same(next(fresh.predict(loader(BATCHES))), expected.detach(), tolerance=1e-6)
        assert_same(fresh.modules, weights)

    def test_frozen_weights_are_not_copied_and_half_ones_are_averaged_in_fp32(self):
        class Half(Regressor):
            def compute_forward(self, batch, stage):
                return self.modules.model(batch[0].bfloat16())

        (model := mlp(norm=False).bfloat16())[0].requires_grad_(False)
        make_brain(model, MasterWeights(ADAM), Half, callbacks=[ema := EMA()]).fit(range(1), loader(BATCHES))
        kept = {name: each.dtype for name, each in ema.state_dict()["averages"].items()}
        assert kept == {"model.4.weight": torch.float32, "model.4.bias": torch.float32}

    def test_an_error_in_a_validation_or_a_test_leaves_the_trained_weights(self):
        class Failing(Regressor):
            def evaluate_batch(self, batch, stage):
                raise KeyError

        with pytest.raises(KeyError):
            (brain := make_brain(cls=Failing, callbacks=[EMA()])).fit(range(1), loader(BATCHES), loader(BATCHES))
        with pytest.raises(KeyError):
            brain.evaluate(loader(BATCHES))
        assert_same(brain.modules.model, plain_loop(BATCHES, clip=5)[0], tolerance=1e-6)


class TestFreeze:
    def test_modules_keep_their_weights_and_statistics_until_the_epoch(self, caplog):
        def run(epochs):
            brain = make_brain(mlp(dropout=0.5), callbacks=[Freeze(["model.[01]", "model.3"], until_epoch=3)])
            torch.manual_seed(1)
            brain.fit(EpochCounter(epochs), loader(BATCHES), loader(make_batches(3, seed=2)))
            return brain.modules.model

        model = mlp(dropout=0.0)
        model[:2].eval().requires_grad_(False)
        assert_same(run(2), plain_loop(BATCHES, model, epochs=2, clip=5)[0], tolerance=1e-6)
        assert (thawed := run(3))[1].num_batches_tracked == 3 and not torch.equal(thawed[0].weight, model[0].weight)
        assert warnings_in(caplog) == [] and "train" not in vars(thawed[0])

    @pytest.mark.parametrize("until", [1, None])
    def test_it_leaves_the_flags_as_the_user_had_them(self, until):
        (model := mlp())[0].bias.requires_grad_(False)
        make_brain(model, callbacks=[Freeze("model.0", until_step=until)]).fit(range(1), loader(BATCHES))
        assert [each.requires_grad for each in model[0].parameters()] == [True, False]

    def test_a_command_without_it_trains_them_on_a_resume(self, tmp_path, caplog):
        for epochs, callbacks in [(1, [Freeze("model.0")]), (2, [])]:
            brain = make_brain(checkpointer=Checkpointer(tmp_path, skip_frozen=True), callbacks=callbacks)
            brain.fit(range(epochs), loader(BATCHES))
            assert torch.equal(brain.modules.model[0].weight, mlp()[0].weight) == (epochs == 1)
        assert "requires_grad of model.0.weight and 1 more from False to True" in caplog.text

    def test_a_wrong_name_is_an_error_with_the_right_ones(self):
        with pytest.raises(ValueError, match=r"no module 'model\.encoder'.* model\.0, model\.1"):
            make_brain(callbacks=[Freeze("model.encoder")]).fit(range(1), loader(BATCHES))
        with pytest.raises(ValueError, match="takes the names"):
            Freeze(nn.Linear(1, 1))


class Freezing(Regressor):
    def on_fit_batch_start(self, batch, should_step):
        self.modules.model[0].requires_grad_(not 2 <= self.global_step <= 4)


def freezing_by_hand(rank, ranks, accumulation):
    data = [batch for batch in make_batches(6 * accumulation) for _ in range(ranks)]
    brain = make_brain(mlp(norm=False), cls=Freezing, grad_accumulation_factor=accumulation)
    brain.fit(range(1), data, train_loader_kwargs={"batch_size": None})
    return [each.detach() for each in brain.modules.parameters()]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_layer_that_is_frozen_in_mid_run_under_ddp_is_as_in_one_process(accumulation):
    for weights in run_ranks(freezing_by_hand, 2, 2, accumulation):
        assert_same(weights, freezing_by_hand(0, 1, accumulation), tolerance=1e-6)


@pytest.mark.parametrize("source", ["hparams", "run_opts"])
def test_vectors_are_spared_from_weight_decay(source):
    opt_class, option = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.5), {"remove_vector_weight_decay": True}
    settings = {"hparams": {}, "run_opts": {"device": "cpu", "max_grad_norm": None}}
    settings[source] |= option
    (brain := Regressor({"model": mlp()}, opt_class, **settings)).fit(range(2), loader(BATCHES), progressbar=False)

    def grouped(weights):
        weights = list(weights)
        return opt_class([{"params": [each], "weight_decay": 0.5 * (each.ndim > 1)} for each in weights])

    assert_same(brain.modules.model, plain_loop(BATCHES, opt_class=grouped, epochs=2)[0])
