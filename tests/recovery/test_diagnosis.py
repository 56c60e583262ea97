import dataclasses
import json
import math
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

from brain_core import Brain, Checkpointer, DivergenceGuard, Rollback, TrainingDiverged
from brain_core.recovery import response
from brain_core.recovery.diagnosis import Diagnosis
from brain_core.rng import capture_rng
from tests.inside import private
from tests.recovery.faults import PLACES, AlarmAt, Task, build, data_for, examples, network
from tests.tasks import (
    ADAM,
    INF,
    NAN,
    SGD,
    assert_same,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    state_of,
    train,
    with_fault,
)


def message_of(brain, batches):
    with pytest.raises(TrainingDiverged) as caught:
        brain.fit(range(1), loader(batches) if isinstance(batches, list) else batches)
    return str(caught.value)


def diagnosis_of(brain, batches):
    return message_of(brain, batches).splitlines()[1]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 1))


@pytest.mark.parametrize("cause", PLACES)
def test_each_cause_is_named(cause):
    text = diagnosis_of(build(cause), data_for(cause))
    assert text.startswith(f"Diagnosis: non-finite values first appear in {PLACES[cause]}: ")
    assert "random state" not in text
    assert ("fp32" in text) == (cause == "fp16")


def test_bad_examples_are_named_by_id_or_else_by_row():
    assert "it holds NaN in examples b3e1, b3e4." in diagnosis_of(build("input"), data_for("input"))
    batches = [with_fault(batch, "inf example") for batch in make_batches(4)]
    assert "the input batch[0]: it holds inf in row 0." in diagnosis_of(make_brain(salvage=False), batches)


def test_fields_of_custom_batches_and_numpy_arrays_are_named():
    @dataclasses.dataclass
    class Batch:
        audio: dict

    class Converting(Brain):
        def transfer_batch_to_device(self, batch):
            return torch.from_numpy(batch.audio["mel"]).float()

        def compute_forward(self, batch, stage):
            return self.modules.model(batch)

        def compute_objectives(self, predictions, batch, stage):
            return predictions.mean()

    mel = np.ones((3, 4))
    mel[2, 1] = -INF
    batches = torch.utils.data.DataLoader([Batch({"mel": mel})] * 4, batch_size=None, collate_fn=lambda batch: batch)
    text = diagnosis_of(make_brain(cls=Converting, salvage=False), batches)
    assert "the input batch.audio['mel']: it holds -inf in row 2." in text


def test_fp16_says_whether_fp32_would_have_been_finite():
    assert "In fp32 the step is finite" in diagnosis_of(build("fp16"), data_for("fp16"))
    brain = build(
        "forward", precision="fp16", scaler_factory=lambda **given: torch.amp.GradScaler(init_scale=4, **given)
    )
    assert "In fp32 the step is not finite either" in diagnosis_of(brain, data_for("forward"))


def test_a_collapsed_loss_scale_is_traced_to_the_backward_pass():
    text = diagnosis_of(build("backward", precision="fp16"), examples(40))
    assert PLACES["backward"] in text and "not finite either" in text


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("inf loss", "appear in the loss: add gave inf"),
        ("nan gradient", "the backward pass of the loss: BadGradientBackward gave NaN"),
        ("huge gradient", "the gradient norm: every gradient is finite, but that of model."),
    ],
)
def test_faults_in_the_loss_are_told_apart(fault, expected):
    assert expected in diagnosis_of(make_brain(), [with_fault(batch, fault) for batch in make_batches(4)])


class Attention(nn.Module):
    """Has a mask as a buffer, as an input and as a module's output, and a harmless log of zero."""

    def __init__(self, cause):
        super().__init__()
        torch.manual_seed(0)
        self.register_buffer("causal", torch.full((6, 6), -INF).triu(1))
        self.masker = Apply(lambda scores: scores.masked_fill(torch.eye(6).roll(5, 1).tril().bool(), -INF))
        self.logs = Apply(lambda weights: weights.detach().log())
        self.inner, self.trap, self.outer = nn.Linear(4, 4), network(cause)[3], nn.Linear(4, 1)
        self.trap.is_set.fill_(cause is not None)

    def forward(self, x, padding):
        hidden = self.inner(x)
        weights = (self.masker(hidden @ hidden.T) + self.causal + padding).softmax(-1)
        return self.outer(self.trap(weights @ hidden)) + self.logs(weights).max()


class Attending(Task):
    def compute_forward(self, batch, stage):
        if getattr(self.hparams, "recompute", False):
            return checkpoint(self.modules.model, batch["x"], batch["padding"], use_reentrant=False)
        return self.modules.model(batch["x"], batch["padding"])


def padded(column):
    return [batch | {"padding": torch.zeros(6, 6).index_fill(1, torch.tensor(column), -INF)} for batch in examples()]


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("cause", ["forward", "backward"])
def test_harmless_infinities_are_not_blamed(cause, recompute):
    text = diagnosis_of(build(None, Attending, Attention(cause), recompute=recompute), padded(5))
    assert f"appear in the {cause} pass of model.trap (Trap)" in text


def test_a_wholly_masked_row_is_blamed_on_its_softmax():
    text = diagnosis_of(build(None, Attending, Attention(None)), padded(0))
    assert "appear in the forward pass of model (Attention): _softmax gave NaN, given non-finite values from" in text


def test_a_nan_that_nothing_reads_is_not_blamed():
    batches = [batch | {"missing": torch.full((6,), NAN)} for batch in examples()]
    brain = build("forward")
    brain.modules["spare"] = nn.Linear(1, 1).requires_grad_(False)
    brain.modules.spare.weight.fill_(NAN)
    assert PLACES["forward"] in diagnosis_of(brain, batches)


def test_a_nan_that_where_hides_from_the_loss_is_found_in_the_backward_pass():
    model = around(Apply(lambda x: torch.where(x > 0, x.sqrt(), 0.0)))
    text = diagnosis_of(make_brain(model), make_batches(4))
    assert "backward pass of model.1 (Apply): SqrtBackward0 gave NaN, given non-finite values from the forward" in text


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_function_belongs_to_the_module_that_calls_it(reentrant):
    model = around(Apply(lambda x: checkpoint(lambda y: (y * 0).sqrt(), x, use_reentrant=reentrant)))
    assert "appear in the backward pass of model.1 (Apply)" in diagnosis_of(make_brain(model), make_batches(4))


def test_a_target_that_is_masked_out_is_blamed_on_the_loss():
    class Classifier(Task):
        def compute_objectives(self, predictions, batch, stage):
            return nn.functional.cross_entropy(predictions, torch.zeros(6).long())

    model = nn.Sequential(nn.Linear(4, 2), Apply(lambda x: x.masked_fill(torch.tensor([True, False]), -INF)))
    text = diagnosis_of(build(None, Classifier, model), data_for(None))
    assert "appear in the loss: it takes in an infinity from the forward pass of model.1 (Apply)" in text


class Outside(Task):
    """Has a module and a weight that are not among its modules."""

    def init_optimizers(self):
        self.optimizer = SGD([*self.modules.parameters(), *getattr(self.hparams, "extra", ())])

    def compute_forward(self, batch, stage):
        return self.modules.model(self.hparams.features(batch["x"])) * sum(getattr(self.hparams, "extra", [1]))


def test_modules_and_weights_outside_the_modules_are_named():
    def diagnosis(features, **hparams):
        return diagnosis_of(build(None, Outside, features=features, **hparams), data_for(None))

    assert "the forward pass of hparams.features.0 (Apply): log" in diagnosis(nn.Sequential(Apply(torch.log)))
    damaged = nn.Linear(4, 4).requires_grad_(False)
    damaged.bias[0] = NAN
    assert "the weight hparams.features.bias: it holds NaN" in diagnosis(damaged)
    text = diagnosis(nn.Identity(), extra=[nn.Parameter(torch.tensor(NAN))])
    assert "the weight at index 8 of the optimizer 'opt_class'" in text


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_nan_from_numpy_is_blamed_on_its_maker_and_not_on_the_next_module():
    model = nn.Sequential(Apply(lambda x: torch.from_numpy(np.log(x.numpy()))), nn.Linear(4, 1))
    assert "the forward pass of model.0 (Apply): it returned NaN" in diagnosis_of(make_brain(model), make_batches(4))


def test_a_module_is_followed_under_vmap():
    inner = Apply(torch.log)
    outer = Apply(torch.vmap(inner))
    outer.inner = inner
    assert "forward pass of model.1.inner (Apply)" in diagnosis_of(make_brain(around(outer)), make_batches(4))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_nan_is_followed_through_flex_attention():
    attention = Apply(lambda x: flex_attention(*[x[None, None]] * 3)[0, 0])
    model = nn.Sequential(Apply(torch.log), attention, nn.Linear(4, 1))
    assert "the forward pass of model.0 (Apply): log" in diagnosis_of(make_brain(model), make_batches(4))


class Recurrent(nn.Module):
    hidden = (0.0,)

    def forward(self, x):
        x = x + self.hidden[0]
        self.hidden = (x.detach(),)
        return x


def test_carried_state_is_blamed_only_if_nothing_else_is_at_fault():
    first, *rest = make_batches(5)
    assert train([with_fault(first, "nan input"), *rest], around(Recurrent())).skipped_steps == 1
    recurrent = Recurrent()
    recurrent.hidden = (torch.full((1,), torch.nan),)
    text = diagnosis_of(make_brain(around(recurrent)), rest)
    assert "the attribute model.1.hidden[0]: it holds NaN" in text
    text = diagnosis_of(make_brain(around(Apply(torch.log), Recurrent())), rest)
    assert "the forward pass of model.1 (Apply)" in text


def test_the_micro_batch_is_found_and_has_its_own_random_state():
    def rarely_bad(x):
        return x * NAN if torch.rand(()) < 0.2 else x

    class Augmented(torch.utils.data.Dataset):
        def __len__(self):
            return 200

        def __getitem__(self, index):
            return torch.randn(6, 4), torch.randn(6, 1)

    for seed in range(4):
        drawn = []
        model = around(Apply(rarely_bad))
        model.register_forward_hook(lambda module, args, output, drawn=drawn: drawn.append(output.detach()))
        no_other_reruns = {"salvage": False, "guards": [DivergenceGuard(tolerance=math.inf)]}
        brain = make_brain(model, grad_accumulation_factor=4, nonfinite_patience=1, **no_other_reruns)
        torch.manual_seed(seed)
        text = diagnosis_of(brain, torch.utils.data.DataLoader(Augmented(), batch_size=None))
        failed, again = drawn[-8:-4], drawn[-4:]
        torch.testing.assert_close(again, failed, equal_nan=True, rtol=0, atol=0)
        first = next(index for index, output in enumerate(failed) if output.isnan().any())
        assert f"model.1 (Apply), in micro-batch {first + 1} of 4" in text


def test_a_step_that_writes_to_its_batch_is_rerun_on_the_batch_as_loaded():
    def model():
        return nn.Sequential(Apply(torch.log_), nn.Linear(4, 1))

    assert "appear in the forward pass of model.0 (Apply): log_" in diagnosis_of(make_brain(model()), make_batches(4))
    assert "changes its batch in place" in diagnosis_of(make_brain(model(), nonfinite_patience=0), make_batches(4))


def test_a_compiled_module_is_diagnosed_and_stays_compiled():
    graphs = []
    model = torch.compile(
        around(Apply(torch.log)), backend=lambda graph, inputs: lambda *args: graphs.append(1) or graph(*args)
    )
    assert "the forward pass of model.1 (Apply)" in diagnosis_of(make_brain(model), make_batches(4))
    assert len(graphs) == 4 * 2  # Each window is run once more before it is skipped. Searches run eagerly.
    model(torch.randn(6, 4))
    assert len(graphs) == 4 * 2 + 1


def test_a_fault_that_does_not_recur_is_not_explained_away():
    faults = iter([NAN])
    model = around(Apply(lambda x: x * next(faults, 1.0)))
    text = diagnosis_of(make_brain(model, nonfinite_patience=0, salvage=False), make_batches(4))
    assert "the step was finite when it was run again. It had the same batch, weights and random state." in text


def test_an_unknown_random_state_is_admitted():
    brain = build("forward", guards=[AlarmAt(3)])
    text = diagnosis_of(brain, data_for("forward"))
    assert PLACES["forward"] in text and "random state was not kept" in text


def test_a_finite_alarm_is_not_rerun():
    brain, calls = build(None, guards=[AlarmAt(3)]), []
    brain.modules.model.register_forward_hook(lambda *_: calls.append(1))
    assert "no NaN or infinity to trace" in diagnosis_of(brain, data_for(None))
    assert len(calls) == 3


def test_healthy_steps_keep_nothing(monkeypatch):
    captures = []
    monkeypatch.setattr(response, "capture_rng", lambda device: captures.append(1))
    batches = make_batches(130)
    make_brain(mlp(norm=False)).fit(range(1), loader(batches[:10]))
    assert not captures
    make_brain(mlp(norm=False)).fit(range(1), loader([with_fault(batches[0], "nan input"), *batches]))
    assert len(captures) == 100


def test_an_alarm_from_a_save_names_the_state(tmp_path):
    class Spoiling(Task):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.optimizer.state[self.modules.model[0].bias]["momentum_buffer"][0] = INF

    brain = build(None, Spoiling, checkpointer=Checkpointer(tmp_path), ckpt_interval_steps=1)
    assert "values in the optimizer's momentum_buffer for model.0.bias (inf)." in diagnosis_of(brain, data_for(None))


class Gan(Brain):
    """Has no compute_forward, and changes all manner of state by hand."""

    def init_optimizers(self):
        self.optimizers_dict = {name: ADAM(module.parameters()) for name, module in self.modules.items()}
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizers_dict["critic"], 0.9)
        self.calls = 0

    def fit_batch(self, batch):
        self.calls += 1
        with self.training_ctx:
            fake = self.modules.generator(torch.randn(6, 4))
            self.backward(self.modules.critic(fake.detach().expand(6, 4)).mean() - self.modules.critic(batch[0]).mean())
        self.optimizers_step("critic")
        self.schedule.step()
        self.modules.critic[0].weight.data.mul_(0.9)
        with self.training_ctx:
            loss = -self.modules.critic(fake.expand(6, 4)).mean()
        self.log("generator", loss)
        self.backward(loss)
        self.optimizers_step("generator")
        self.zero_grad()
        return loss.detach()


class Unguarded(Task):
    def fit_batch(self, batch):
        loss = self.compute_objectives(self.compute_forward(batch, None), batch, None)
        loss.backward()
        if loss.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


def gan(**hparams):
    modules = {"generator": network("backward"), "critic": mlp(dropout=0.3)}
    modules["generator"][3].is_set.fill_(True)
    return Gan(modules, hparams={"device": "cpu", "noprogressbar": True, **hparams})


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_a_hand_written_step_is_rerun_by_itself():
    assert "the backward pass of generator.3 (Trap)" in diagnosis_of(gan(), make_batches(5))
    assert PLACES["input"] in diagnosis_of(build("input", Unguarded), data_for("input"))


def everything(brain, folder):
    updater, loop = private(brain, "driver").updater, private(brain, "loop")
    metrics = loop.run.metrics.state_dict()
    metrics["row"] = metrics["row"][:3]  # The rest has its seconds.
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rng = capture_rng()
    tensors = {
        "modules": state_of(brain.modules),
        "optimizers": [state_of(optimizer) for optimizer in brain.optimizers_dict.values()],
        "gradients": [parameter.grad for parameter in brain.modules.parameters()],
        "rng": rng.pop("cpu"),
    }
    plain = [rng, updater.counters, updater.state_dict(), list(updater.guards.recent), brain.should_step]
    plain += [metrics, updater.optimizers.state_dict(), loop.frame.logged, len(rows), sorted(vars(brain))]
    plain += [getattr(brain, "calls", 0), hasattr(brain, "schedule") and brain.schedule.state_dict()]
    plain += [
        [sorted(vars(module)), module._forward_hooks, module._forward_pre_hooks] for module in brain.modules.modules()
    ]
    return tensors, repr(plain)


@pytest.mark.parametrize("cause", ["input", "backward", "fp16", "gan"])
def test_the_rerun_changes_nothing(cause, tmp_path, monkeypatch):
    def run(folder):
        random.seed(0)
        np.random.seed(0)
        brain = (
            gan(output_folder=folder)
            if cause == "gan"
            else build(cause, output_folder=folder, grad_accumulation_factor=2)
        )
        text = diagnosis_of(brain, make_batches(5) if cause == "gan" else data_for(cause))
        return text, *everything(brain, folder)

    text, tensors, plain = run(tmp_path / "diagnosed")
    monkeypatch.setattr(response, "diagnose_step", lambda *_: Diagnosis("None."))
    _, expected_tensors, expected_plain = run(tmp_path / "reference")
    assert "first appear" in text
    assert_same(tensors, expected_tensors)
    assert plain == expected_plain


def test_the_rerun_undoes_what_a_forward_pass_writes_outside_the_buffers():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.codebook, self.calls = nn.Parameter(torch.zeros(()), requires_grad=False), torch.zeros(())

        def forward(self, x):
            self.codebook.data = self.codebook + 1
            self.calls += 1
            return x.log()

    counting, norm = Counting(), nn.BatchNorm1d(4)
    brain = build(None, Outside, around(counting), features=norm, nonfinite_patience=0)
    assert "model.1 (Counting)" in diagnosis_of(brain, data_for(None))
    assert counting.codebook == counting.calls == 0
    assert norm.num_batches_tracked == 0


class Centred(nn.Module):
    """Its buffer is made by its first forward pass, in one of three ways."""

    def __init__(self, start):
        super().__init__()
        if start != "absent":
            self.register_buffer("means", None if start == "vacant" else torch.zeros(0))
        self.start = start

    def forward(self, x):
        mean = x.detach().mean()[None]
        if self.start == "empty":
            self.means = torch.cat([self.means, mean])
        elif not hasattr(self, "means") if self.start == "absent" else self.means is None:
            self.register_buffer("means", mean)
        return x - self.means.mean()


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("start", ["vacant", "absent", "empty"])
def test_a_rollback_undoes_the_making_of_a_buffer(start, on_disk, tmp_path):
    batches = make_batches(6)
    recovery = Rollback(on_disk=on_disk)
    brain = make_brain(around(Centred(start)), recovery=recovery, nonfinite_patience=0, output_folder=tmp_path)
    brain.fit(range(1), loader([*batches[:2], with_fault(batches[2], "nan input"), *batches[3:]]))
    assert_same(brain.modules.model, plain_loop(batches[3:], around(Centred(start)))[0])


def test_a_failing_diagnosis_and_bundle_do_not_hide_the_alarm(tmp_path):
    calls = iter([1])
    batches = [(*batch, "", threading.Lock()) for batch in make_batches(2)]
    brain = make_brain(
        around(Apply(lambda x: x * NAN * [1][next(calls, 2) - 1])), SGD, nonfinite_patience=0, output_folder=tmp_path
    )
    first, second, third = message_of(brain, batches).splitlines()
    assert first.startswith("Training diverged at step 1: the loss is nan")
    assert second == "There is no diagnosis, since the rerun of the step failed (IndexError: list index out of range)."
    assert third.startswith("The incident could not be saved (TypeError: cannot pickle")


def test_the_alarm_event_carries_the_diagnosis(tmp_path):
    text = diagnosis_of(build("loss", output_folder=tmp_path), data_for("loss"))
    rows = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    (alarm,) = (event for row in rows for event in row.get("events", ()) if event["kind"] == "alarm")
    assert text in alarm["message"]
