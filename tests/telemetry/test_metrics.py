"""What is logged equals what a plain loop computes."""

import contextlib
import io
import json
import logging
import math
import random
import statistics
import types

import pytest
import torch

from brain_core import Checkpointer, DivergenceGuard, Salvage, Stage, TrainingDiverged
from tests.tasks import (
    DECAY,
    SGD,
    HostReads,
    Regressor,
    assert_same,
    loader,
    make_batches,
    make_brain,
    mlp,
    plain_loop,
    train,
    warnings_in,
    with_fault,
)


def rows_in(folder):
    def refuse(word):
        raise AssertionError(f"{word} is not strict JSON")

    rows = [json.loads(line, parse_constant=refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == sorted({row["step"] for row in rows})
    return {row["step"]: row for row in rows}


def test_a_row_covers_its_whole_interval_without_the_skipped_steps(tmp_path):
    batches = make_batches([6, 3, 9, 4, 5, 8])
    _, _, losses, norms = plain_loop(batches, opt_class=SGD, clip=1.5, schedule=DECAY)
    dirty = [batches[0], with_fault(batches[0], "nan input"), *batches[1:]]
    train(dirty, opt_class=SGD, output_folder=tmp_path, log_interval=4, max_grad_norm=1.5, scheduler_factory=DECAY)

    rows = rows_in(tmp_path)
    assert list(rows) == [2, 4, 7]
    assert [event["kind"] for step in rows for event in rows[step].get("events", [])] == ["skip", "end"]
    assert 0 < sum(norm > 1.5 for norm in norms) < 6
    for step, part, loaded in ((4, slice(0, 3), dirty[:4]), (7, slice(3, 6), dirty[4:])):
        row, sizes = rows[step], [len(batch[0]) for batch in batches[part]]
        expected = {
            "train/loss": sum(loss * size for loss, size in zip(losses[part], sizes, strict=True)) / sum(sizes),
            "train/grad_norm": statistics.mean(norms[part]),
            "train/grad_norm_max": max(norms[part]),
            "train/clipped_share": statistics.mean(norm > 1.5 for norm in norms[part]),
            "train/lr": 0.05 * 0.95 ** (part.stop - 1),
            "train/skipped_steps": 1,
            "train/nonfinite_steps": 1,
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-5)
        examples = row["train/examples_per_second"] * row["train/step_time"] * len(loaded)
        assert examples == pytest.approx(sum(len(batch[0]) for batch in loaded))
        assert row["train/peak_memory_mb"] > 10


def test_fp16_logs_the_scale_and_an_unscaled_norm_and_each_group_its_rate(tmp_path):
    class Tokens(Regressor):
        def batch_weight(self, batch):
            return batch[0].numel()

    def two_groups(parameters):
        first, *rest = parameters
        return SGD([{"params": [first]}, {"params": rest, "lr": 0.2}])

    batches = make_batches(1)
    overflows = [with_fault(batches[0], "inf gradient")] * 4
    train(overflows + batches, None, two_groups, Tokens, precision="fp16", output_folder=tmp_path, log_interval=1)
    row = rows_in(tmp_path)[5]
    assert row["train/grad_norm"] == pytest.approx(plain_loop(batches)[3][0], rel=1e-2)
    assert (row["train/loss_scale"], row["train/skipped_steps"], row["train/nonfinite_steps"]) == (4096, 4, 0)
    assert (row["train/lr/opt_class/0"], row["train/lr/opt_class/1"]) == (0.05, 0.2)
    assert row["train/units_per_second"] == pytest.approx(4 * row["train/examples_per_second"])


HOOKS = [
    "on_fit_start",
    "on_evaluate_start",
    "on_stage_start",
    "on_stage_end",
    "on_fit_batch_start",
    "on_fit_batch_end",
    "init_optimizers",
    "freeze_optimizers",
    "zero_grad",
    "make_dataloader",
    "fit_batch",
    "evaluate_batch",
    "optimizers_step",
    "transfer_batch_to_device",
    "clip_gradients",
    "batch_weight",
    "compute_forward",
    "compute_objectives",
]


def test_log_works_in_every_hook(tmp_path):
    def logging_hook(name):
        def hook(self, *args, **kwargs):
            self.log(name, torch.tensor(7.0))
            return getattr(Regressor, name)(self, *args, **kwargs)

        return hook

    brain = make_brain(
        cls=type("Logging", (Regressor,), {name: logging_hook(name) for name in HOOKS}), output_folder=tmp_path
    )
    brain.fit(range(1), make_batches(2), loader(make_batches(1)), train_loader_kwargs={"batch_size": None})
    brain.evaluate(loader(make_batches(1)))
    logged = {name for row in rows_in(tmp_path).values() for name, value in row.items() if value == 7}
    assert {name.partition("/")[2] for name in logged} == set(HOOKS)
    assert {"train/compute_forward", "valid/compute_forward", "test/on_evaluate_start", "train/on_fit_start"} <= logged


def test_logged_tensors_are_averaged_without_skipped_steps_and_need_no_read_of_their_own(tmp_path, monkeypatch, caplog):
    class Parts(Regressor):
        def compute_forward(self, batch, stage):
            self.log("part", batch[0].sum())
            self.log("loss", self.step)
            return super().compute_forward(batch, stage)

        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.log("wer", 12.5)

    batches = make_batches(7)
    no_reruns = {"salvage": False, "guards": [DivergenceGuard(tolerance=math.inf)]}
    brain = make_brain(opt_class=SGD, cls=Parts, output_folder=tmp_path, log_interval=8, checks=False, **no_reruns)
    data = loader([*batches, with_fault(batches[0], "nan input")])
    with HostReads(monkeypatch) as reads, caplog.at_level(logging.INFO):
        brain.fit(range(1), data)
    assert reads.count == 8 + 4  # The DataLoader's seed, and the weights at the fit's ends and the epoch's.
    row = rows_in(tmp_path)[8]
    assert row["train/part"] == pytest.approx(statistics.mean(batch[0].sum().item() for batch in batches))
    assert (row["train/user/loss"], row["train/wer"]) == (4, 12.5)
    assert any(line.startswith("epoch 0 train: loss") and "wer 12.5" in line for line in caplog.messages)


def test_a_nan_stage_loss_and_an_alarm_are_recorded(tmp_path):
    bad = loader([with_fault(make_batches(1)[0], "nan input")] * 3)
    with pytest.raises(TrainingDiverged):
        make_brain(output_folder=tmp_path).fit(range(2), bad, bad)
    rows = rows_in(tmp_path)
    assert rows[3]["valid/loss"] == "NaN"
    assert [event["kind"] for event in rows[4]["events"]] == ["alarm"]


def test_a_torn_line_and_rows_beyond_the_checkpoint_do_no_harm(tmp_path):
    def run(epochs):
        train(
            make_batches(3),
            epochs=epochs,
            output_folder=tmp_path,
            log_interval=1,
            checkpointer=Checkpointer(tmp_path / "s"),
        )

    run(1)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "stale": 1}\n' * 5000 + '{"step": 5, "tr')
    run(2)
    rows = rows_in(tmp_path)
    assert list(rows) == [1, 2, 3, 4, 5, 6]
    assert "stale" not in rows[4]


def test_a_fresh_run_sets_the_earlier_metrics_aside(tmp_path):
    train(make_batches(5), output_folder=tmp_path)
    earlier = (tmp_path / "metrics.jsonl").read_text()
    train(make_batches(2), output_folder=tmp_path)
    assert list(rows_in(tmp_path)) == [2]
    assert (tmp_path / "metrics.1.jsonl").read_text() == earlier


def test_folds_that_share_an_output_folder_resume_each_in_its_own_file(tmp_path):
    def folds(folder, *epochs):
        for fold, count in enumerate(epochs):
            checkpointer, data = Checkpointer(folder / f"fold{fold}"), loader(make_batches(2 + fold))
            brain = make_brain(checkpointer=checkpointer, output_folder=folder, log_interval=1)
            brain.fit(range(count), data)
            brain.evaluate(data)
        files = {path.name: map(json.loads, path.read_text().splitlines()) for path in folder.glob("*.jsonl")}
        return {name: [(row["step"], row["train/loss"]) for row in rows] for name, rows in files.items()}

    folds(tmp_path / "first", 1, 1, 2)
    resumed = folds((tmp_path / "first").rename(tmp_path / "moved"), 1, 2, 3)
    assert resumed == folds(tmp_path / "unbroken", 1, 2, 3)
    assert sorted(map(len, resumed.values())) == [2, 6, 12]


def test_an_evaluation_before_training_belongs_to_the_new_run_and_leaves_the_earlier_one_alone(tmp_path):
    data = loader(make_batches(3))
    for seed in (0, 1):
        earlier = [path.read_text() for path in tmp_path.glob("*.jsonl")]
        brain = make_brain(mlp(seed), output_folder=tmp_path)
        before = brain.evaluate(data)
        brain.fit(range(1), data)
        after = brain.evaluate(data)
        assert {step: row["test/loss"] for step, row in rows_in(tmp_path).items()} == {0: before, 3: after}
        assert [path.read_text() for path in tmp_path.glob("metrics.*.jsonl")] == earlier


def test_loggers_get_the_plain_hparams_without_the_secret_ones():
    class Listener(dict):
        def open(self, step, output_folder, hparams):
            self.update(hparams)

        def log_metrics(self, metrics, step):
            pass

    plain = {"lr": 0.1, "note": "text", "unset": None, "pad_token": 0, "tokenizer": "bpe"}
    sent = Listener()
    train(make_batches(1), loggers=[sent], sizes=[1], hf_token="x", API_KEY="x", db_password="x", **plain)
    assert sent == {**plain, "device": "cpu", "noprogressbar": True}


def test_a_logger_cannot_end_the_run_or_disturb_its_random_numbers(caplog):
    class Unruly:
        def open(self, step, folder, settings):
            self.settings = settings

        def log_metrics(self, metrics, step):
            torch.rand(3), random.random()
            raise ConnectionError("down")

        def close(self):
            self.closed = True

    outlet, batches = Unruly(), make_batches(8)
    brain = train(batches, mlp(dropout=0.5), loggers=[outlet], log_interval=1, hf_token="x", lr=0.1)
    assert_same(brain.modules, train(batches, mlp(dropout=0.5)).modules)
    assert outlet.closed and "lr" in outlet.settings and "hf_token" not in outlet.settings
    assert len(warnings_in(caplog)) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_bars_show_loss_and_norm_and_redraw_only_on_a_terminal(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    batches = make_batches(3)
    _, _, losses, norms = plain_loop(batches)
    train(batches, noprogressbar=False)
    assert "3/3" in stream.getvalue()
    assert f"loss={statistics.mean(losses):.4g}, grad_norm={norms[-1]:.3g}" in stream.getvalue()
    assert ("\r" in stream.getvalue()) == terminal


class Scored(Regressor):
    def on_stage_end(self, stage, stage_loss, epoch=None):
        if stage == Stage.TEST:
            self.log("doubled", 2 * stage_loss)


def results_in(row):
    return {name: value for name, value in row.items() if name.startswith("test/")}


def test_every_test_set_keeps_its_result_and_the_same_command_again_adds_none(tmp_path):
    def command(*seeds):
        brain = train(make_batches(2), cls=Scored, output_folder=tmp_path, checkpointer=Checkpointer(tmp_path / "s"))
        return [brain.evaluate(loader(make_batches(2, seed))) for seed in seeds]

    def expected(losses):
        named = {f"test/eval_{number}/": loss for number, loss in enumerate(losses, 1)} | {"test/": losses[-1]}
        return {prefix + name: k * loss for prefix, loss in named.items() for name, k in (("loss", 1), ("doubled", 2))}

    command(2, 2)
    assert results_in(rows_in(tmp_path)[2]).keys() == {"test/loss", "test/doubled"}
    losses = command(2, 3)
    command(2, 3)
    assert results_in(rows_in(tmp_path)[2]) == expected(losses)
    losses += command(4)
    assert results_in(rows_in(tmp_path)[2]) == expected(losses)


def test_two_test_sets_with_one_loss_keep_their_own_scores_and_a_logger_gets_both():
    class Decoding(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            self.log("wer", scores.pop(0))

    scores, sent = [5.0, 9.0], {}
    brain = make_brain(cls=Decoding, loggers=[types.SimpleNamespace(log_metrics=lambda row, step: sent.update(row))])
    for _ in range(2):
        brain.evaluate(loader(make_batches(1)))
    assert (sent["test/eval_1/wer"], sent["test/eval_2/wer"]) == (5, 9)


def test_two_test_sets_in_a_hook_keep_their_results(tmp_path):
    class Probing(Regressor):
        def on_stage_end(self, stage, stage_loss, epoch=None):
            if stage == Stage.TRAIN:
                losses[self.global_step] = [self.evaluate(loader(make_batches(1, seed))) for seed in (2, 3)]

    losses = {}
    train(make_batches(2), cls=Probing, epochs=2, output_folder=tmp_path)
    rows = rows_in(tmp_path)
    assert {step: [rows[step][f"test/in_fit/eval_{n}/loss"] for n in (1, 2)] for step in (2, 4)} == losses


@contextlib.contextmanager
def room_for(path, more):
    """The system cuts short any write that would make a file longer than this one by more than so many bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("room", [0, 9])
@pytest.mark.parametrize("failing", ["a new row", "an addition to the last row"])
def test_a_full_disk_costs_one_write_and_leaves_every_line_valid(tmp_path, caplog, room, failing):
    class Cramped(Regressor):
        def on_fit_batch_start(self, batch, should_step):
            if (self.global_step, failing) == (2, "a new row"):
                full.enter_context(room_for(tmp_path / "metrics.jsonl", room))

        def on_stage_start(self, stage, epoch=None):
            if self.global_step == 3 and stage == Stage.VALID and failing != "a new row":
                full.enter_context(room_for(tmp_path / "metrics.jsonl", room))

        def compute_forward(self, batch, stage):
            if stage == Stage.TRAIN and self.global_step > 2:
                full.close()
                rows_in(tmp_path)
            return super().compute_forward(batch, stage)

    data = loader(make_batches(3))
    with contextlib.ExitStack() as full:
        make_brain(cls=Cramped, output_folder=tmp_path, log_interval=1).fit(range(2), data, data)
    steps = [step for step, row in rows_in(tmp_path).items() if "train/loss" in row]
    assert steps == ([1, 3, 4, 5, 6] if failing == "a new row" else [1, 2, 3, 4, 5, 6])
    assert "MetricsFile.write failed" in caplog.text


def test_a_bad_example_that_a_full_disk_kept_out_of_the_list_is_added_later(tmp_path, caplog):
    class Cramped(Regressor):
        def on_fit_batch_end(self, *arguments):
            if self.global_step == 2:
                full.enter_context(room_for(path, 9))
            elif self.global_step == 3:
                full.close()

    path = tmp_path / "bad_examples.jsonl"
    batches = [with_fault(batch, "nan example")[:2] for batch in make_batches(2)] + make_batches(1)
    with contextlib.ExitStack() as full:
        train(batches, mlp(norm=False), cls=Cramped, output_folder=tmp_path, salvage=Salvage())
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [1, 2]
    assert "could not be added" in caplog.text
