"""How a finding reaches the user, and how it is silenced."""

import inspect
import json
import logging
import re
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.checks.catalogue import MISTAKES
from benchmarks.checks.runs import collecting, run
from brain_core import Brain, Callback, Checkpointer, Checks, Stage, TotalSteps, load_hparams
from brain_core.checks import losses, sample
from tests.scripts import run_script
from tests.tasks import Regressor, assert_same, loader, make_batches, make_brain, mlp, plain_loop, train, warnings_in
from tests.telemetry.test_report import Page


class Broadcasting(Regressor):
    def compute_objectives(self, predictions, batch, stage):
        return (predictions - batch[1].flatten()).square().mean()


def faulty(name):
    return partial(MISTAKES[name].program, fixed=False)


def findings_of(brain_class=Regressor, **hparams):
    with collecting() as collected:
        train(make_batches(3), cls=brain_class, **hparams)
    return collected.findings


def test_a_finding_names_the_users_line_once_and_is_listed_again_at_the_end(caplog, tmp_path):
    brain = make_brain(cls=Broadcasting, output_folder=tmp_path)
    brain.fit(range(3), loader(make_batches(12)))
    first, last = warnings_in(caplog)
    line = inspect.getsourcelines(Broadcasting)[1] + 2
    place = f"{__file__}:{line} (`return (predictions - batch[1].flatten()).square().mean()`)"
    assert first.startswith(
        f"Possible mistake (broadcast_loss): The loss broadcasts the shape [6, 1] to [6, 6] at {place}."
    )
    assert "predict the mean" in first and "squeeze(1)" in first and 'Checks(ignore=["broadcast_loss"])' in first
    assert last.splitlines()[1].startswith("  broadcast_loss: The loss broadcasts")
    assert not torch.is_anomaly_enabled()

    rows = [json.loads(each) for each in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    events = [
        (row["step"], each["name"]) for row in rows for each in row.get("events", ()) if each["kind"] == "finding"
    ]
    assert events == [(2, "broadcast_loss")]


def test_the_report_shows_each_finding_once_after_a_resume_and_as_text(tmp_path):
    class Marked(Regressor):
        def compute_objectives(self, predictions, batch, stage):
            return (predictions - batch[1].flatten()).square().mean()  # <b>&

    for epochs in (1, 2):
        train(
            make_batches(3),
            cls=Marked,
            epochs=epochs,
            output_folder=tmp_path,
            checkpointer=Checkpointer(tmp_path / "c"),
        )
    page = Page(tmp_path)
    [(step, name, message)] = page.table("events")
    assert (step, name) == ("2", "broadcast_loss") and "# <b>&" in message
    assert page.sentences[0].endswith("The checks found 1 possible mistake.")


def test_a_run_without_findings_claims_nothing(caplog, tmp_path):
    caplog.set_level(logging.INFO)
    make_brain(output_folder=tmp_path, debug=True).fit(range(2), loader(make_batches(4)), loader(make_batches(2, 2)))
    said = (caplog.text + Page(tmp_path).text).replace(tmp_path.name, "").lower()
    assert "valid" in said and "mistake" not in said and "check" not in said.replace("checkpoint", "")


def test_the_findings_are_listed_when_the_run_ends_in_an_error_too(caplog):
    class Failing(Broadcasting):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        train(make_batches(3), cls=Failing)
    assert "broadcast_loss" in warnings_in(caplog)[-1].splitlines()[1]


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        (True, {"broadcast_loss", "misspelt_key"}),
        (Checks(ignore=["broadcast_loss"]), {"misspelt_key"}),
        (Checks(ignore="misspelt_key"), {"broadcast_loss"}),
        (False, set()),
    ],
)
def test_findings_can_be_silenced(checks, expected):
    assert findings_of(Broadcasting, checks=checks, precison="bf16").keys() == expected


def test_a_mistake_in_the_setting_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Did you mean broadcast_loss"):
        Checks(ignore=["broadcast"])
    with pytest.raises(TypeError, match=r"checks takes objects, such as Checks\(\)"):
        make_brain(checks=["broadcast_loss"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("layers_in_plain_list", r"modules\.model\.\w+\[0\]\.weight"),
        ("head_on_the_brain", r"self\.head\.weight"),
        ("head_only_in_hparams", r"hparams\.head\.weight"),
        ("keras_momentum", r"model\.2 has a momentum of 0\.99"),
        ("functional_dropout_always_on", r"modes\.py:\d+ \(`.*F\.dropout"),
        ("lightning_key", r"\(ours is \w+\)"),
    ],
)
def test_a_finding_says_where(name, words):
    [message] = run(faulty(name), debug=True).findings.values()
    assert re.search(words, message), message


@pytest.mark.parametrize("part", [(losses.BroadcastLoss, "on_graph"), (sample.Sample, "add")], ids=["check", "sample"])
def test_a_check_that_fails_harms_neither_the_run_nor_the_other_checks(part, monkeypatch, caplog):
    monkeypatch.setattr(*part, lambda *_: 1 / 0)
    with collecting() as collected:
        brain = train(make_batches(12), max_grad_norm=None, epochs=2, precison="bf16")
    assert [*collected.findings] == ["misspelt_key"] and len(collected.failures) == 1
    assert len(warnings_in(caplog)) == 2
    assert_same(brain.modules.model, plain_loop(make_batches(12), epochs=2)[0])


# Names


def test_a_key_is_not_doubted_if_the_users_code_reads_it_or_ours_is_set():
    class Reading(Regressor):
        def on_fit_start(self):
            super().on_fit_start()
            self.log_interval = self.hparams.log_every_n_steps

    assert findings_of(Reading, log_every_n_steps=10) == {}
    assert findings_of(gradient_clip_val=1.0, max_grad_norm=1.0) == {}
    assert findings_of(logger=logging.getLogger(), monitor="loss", fp16=False) == {}
    assert "calbacks (ours is callbacks)" in findings_of(calbacks=[Callback()])["misspelt_key"]


def test_a_key_that_another_file_of_the_project_reads_is_not_doubted(tmp_path):
    key = "every_n_train_steps"
    (tmp_path / "data.py").write_text(f"def interval(hparams):\n    return hparams[{key!r}]\n")
    (tmp_path / "train.py").write_text(
        "import data\nfrom tests.tasks import make_batches, train\n"
        "train(make_batches(1), every_n_train_steps=5, torch_compile=True)\n"
    )
    assert "keys of hparams: torch_compile (ours is compile)." in run_script(tmp_path / "train.py")


def test_a_key_of_a_file_gets_one_warning_and_none_if_the_file_refers_to_it(tmp_path, caplog):
    (tmp_path / "a.yaml").write_text("precison: bf16\nsave_steps: 9\nhalf: !ref <save_steps> // 2\neval_steps: 5\n")
    findings = findings_of(**load_hparams(tmp_path / "a.yaml"))
    assert "hparams: eval_steps (ours is valid_interval_steps)." in findings["misspelt_key"]
    assert sum("precison" in each for each in warnings_in(caplog)) == 1


def test_a_callbacks_hooks_are_checked_and_a_method_that_is_called_is_no_slip():
    class Foreign(Callback):
        def on_train_batch_end(self, *_): ...

    class Ported(Regressor):
        def training_step(self, batch):
            return self.modules.model(batch[0])

        def compute_forward(self, batch, stage):
            return self.training_step(batch)

    message = findings_of(Ported, callbacks=[Foreign()])["misspelt_hook"]
    assert re.search(r"methods: Foreign\Won_train_batch_end \(ours is on_step_end\)\.", message)


# The debug run


def test_a_debug_run_validates_however_seldom_the_real_one_would(caplog):
    class Slipping(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            assert stage is Stage.TRAIN, "a slip"

    schedule = partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=TotalSteps())
    settings = {"valid_interval_steps": 1000, "grad_accumulation_factor": 8, "scheduler_factory": schedule}
    with pytest.raises(AssertionError, match="a slip"):
        make_brain(cls=Slipping, debug=True, **settings).fit(
            range(9), loader(make_batches(50)), loader(make_batches(2, 2))
        )
    assert warnings_in(caplog) == []


def test_a_debug_run_says_which_probes_it_could_not_make(caplog):
    class Tight(Regressor):
        def compute_forward(self, batch, stage):
            if len(batch[0]) > 4:
                raise torch.OutOfMemoryError("no room")
            return super().compute_forward(batch, stage)

    caplog.set_level(logging.INFO)
    data = torch.utils.data.TensorDataset(*make_batches([8])[0])
    make_brain(cls=Tight, debug=True).fit(range(1), data, train_loader_kwargs={"batch_size": 4})
    assert "could not be made: mixed_examples. The first met OutOfMemoryError: no room" in caplog.text
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("fixed", [False, True])
def test_a_double_shift_is_named_with_a_frozen_embedding_too(fixed):
    class Freezing(Callback):
        def on_fit_start(self, brain):
            brain.modules.model.get_input_embeddings().requires_grad_(False)
            brain.modules.model.transformer.wpe.requires_grad_(False)

    findings = run(partial(MISTAKES["hf_labels_shifted_twice"].program, fixed=fixed), callbacks=[Freezing()]).findings
    assert [*findings] == ([] if fixed else ["label_shift"])


def test_a_layer_that_is_built_in_forward_is_named():
    class Rebuilding(Regressor):
        def compute_forward(self, batch, stage):
            return self.modules.model(nn.Linear(4, 4)(batch[0]))

    assert "built anew" in findings_of(Rebuilding)["untrained_weight"]


def test_a_head_that_is_replaced_between_two_fits_is_named():
    class Keeping(Brain):
        compute_forward = Regressor.compute_forward
        compute_objectives = Regressor.compute_objectives

        def init_optimizers(self):
            if not self.optimizers_dict:
                self.optimizers_dict = {"all": self.opt_class(self.modules.parameters())}

    brain = train(make_batches(3), mlp(), cls=Keeping)
    brain.modules.model[4] = nn.Linear(8, 1)
    with collecting() as collected:
        brain.fit(range(1, 2), loader(make_batches(3)))
    assert "modules.model.4.weight" in collected.findings["untrained_weight"]
