"""The checks make no pass in a real run, leave no trace in a debug run, and work in each precision and compiled."""

import collections
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import brain_core.checks
from benchmarks.checks.catalogue import MISTAKES
from benchmarks.checks.runs import collecting, run
from brain_core import Stage
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, mlp

ONE_OF_EACH = {each.finding: name for name, each in reversed(MISTAKES.items()) if "workers" not in each.finding}


def test_watching_makes_no_pass_even_where_reading_a_saved_tensor_would_make_one():
    def passes(**hparams):
        count = collections.Counter()

        class Checkpointed(Regressor):
            def compute_objectives(self, predictions, batch, stage):
                def loss(outputs):
                    count[stage] += 1
                    return nn.functional.cross_entropy(outputs.repeat(1, 3), batch[0][:, :3].argmax(1))

                return checkpoint(loss, predictions, use_reentrant=False)

        make_brain(cls=Checkpointed, **hparams).fit(range(2), loader(make_batches(12)), loader(make_batches(3, 2)))
        return count

    assert passes() == passes(checks=False) == {Stage.TRAIN: 48, Stage.VALID: 6}


def test_a_debug_runs_probes_do_not_warn_of_the_sizes_of_their_own_batches(caplog):
    class Indexed(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return super().compute_objectives(predictions, batch[:2], stage)

    class Shrinking:
        size = 20

        def __iter__(self):
            self.size -= 2
            return (part.tolist() for part in torch.arange(36).split(self.size))

    inputs, targets = map(torch.cat, zip(*make_batches(12), strict=True))
    examples = [(inputs[at], targets[at], at) for at in range(36)]
    brain = make_brain(mlp(norm=False), cls=Indexed, debug=True)
    brain.fit(range(2), examples, train_loader_kwargs={"batch_sampler": Shrinking()})
    assert brain.global_step == 4 and "rows" not in caplog.text


def test_later_steps_run_none_of_the_checks_code():
    folder = str(Path(brain_core.checks.__file__).parent)
    touched = set()

    def note(frame, event, _):
        if frame.f_code.co_filename.startswith(folder):
            touched.add(brain.global_step)

    brain = make_brain(mlp(norm=False))
    sys.setprofile(note)
    try:
        brain.fit(range(4), loader(make_batches(150)))
    finally:
        sys.setprofile(None)
    first, second, third, fourth = ([each for each in touched if (each - 1) // 150 == epoch] for epoch in range(4))
    assert {*range(1, 11)} <= {*first} and len([each for each in first if each > 43]) <= 8
    assert len(second) == len(third) <= 20 and fourth == [600]


def test_probes_leave_no_trace_for_the_test_that_follows():
    class Tallying(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            passes.append(stage)
            self.losses.append(float(torch.rand(())))
            self.log("passes", len(self.losses))
            return super().compute_objectives(predictions, batch, stage)

    def finish(**hparams):
        brain = make_brain(mlp(dropout=0.5), cls=Tallying, debug=True, **hparams)
        brain.losses = []
        data = torch.utils.data.TensorDataset(*make_batches([24])[0])
        brain.fit(range(2), data, loader(make_batches(2, 2)), train_loader_kwargs={"batch_size": 6})
        modes = [each.training for each in brain.modules.modules()]
        return brain, [modes, brain.evaluate(loader(make_batches(2, 3))), brain.losses, brain.global_step], len(passes)

    passes = []
    plain, expected, usual = finish(checks=False)
    probed, actual, total = finish()
    assert 10 < total - 2 * usual <= 30
    assert actual == expected
    assert_same(probed.modules, plain.modules)
    assert_same(probed.optimizer, plain.optimizer)
    passes = []
    assert finish(debug_persistently=True)[2] == usual


def test_an_error_in_the_batch_whose_lines_are_recorded_leaves_anomaly_mode_off():
    class Failing(Mistaken):
        def on_fit_batch_end(self, *_):
            if torch.is_anomaly_enabled():
                raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        make_brain(cls=Failing).fit(range(1), loader(make_batches(2)), loader(make_batches(2, 2)))
    assert not torch.is_anomaly_enabled()


@pytest.mark.sampled
@pytest.mark.parametrize("name", ONE_OF_EACH.values())
def test_under_fp16_a_mistake_is_named_and_its_twin_is_not(name):
    program, finding = MISTAKES[name]
    settings = {"precision": "fp16", "scaler_factory": partial(torch.amp.GradScaler, init_scale=256.0)}
    if finding in ("rounded_updates", "misspelt_key"):  # Their mistakes are about the precision itself.
        settings = {"eval_precision": "fp16"}
    assert any(finding in run(partial(program, fixed=False), debug=each, **settings).findings for each in (True, False))
    assert run(partial(program, fixed=True), debug=True, **settings).findings == {}


@pytest.fixture
def graphs(monkeypatch):
    """Tracing and autograd are torch's own. Only code generation, which takes a minute, is left out."""
    made = []

    def backend(graph, inputs):
        made.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    yield made
    torch.compiler.reset()


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(norm=False)

    def forward(self, x):
        return self.layers(nn.functional.dropout(x, 0.1)).sigmoid()


class Mistaken(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        error = (predictions - batch[1].flatten()).square().mean()
        return error + nn.functional.binary_cross_entropy_with_logits(predictions, batch[1].gt(0).float())


@pytest.mark.parametrize(
    ("debug", "expected"),
    [(False, {"broadcast_loss"}), (True, {"broadcast_loss", "double_activation", "validation_dropout"})],
)
def test_compiled_modules_are_not_compiled_again_and_a_debug_run_sees_into_them(debug, expected, graphs):
    def fit(**hparams):
        torch.compiler.reset()
        graphs.clear()
        brain = make_brain(Dropping(), cls=Mistaken, compile=True, debug=debug, **hparams)
        brain.fit(range(2), loader(make_batches(12)), loader(make_batches(3, 2)))
        return brain.modules, len(graphs)

    with collecting() as collected:
        modules, count = fit()
    plain, usual = fit(checks=False)
    assert collected.findings.keys() == expected and not collected.failures
    assert count == usual == 2
    assert_same(modules, plain)
