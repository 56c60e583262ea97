import contextlib
import json
import math
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from brain_core import Brain, TrainingDiverged
from brain_core.telemetry.report import write_report
from brain_core.telemetry.report.charts import color
from brain_core.telemetry.report.drawing import MARKS, thin
from brain_core.telemetry.report.runs import Run, Series, read_runs
from brain_core.telemetry.report.summary import summarize
from tests.recovery.salvage.text import examples, fit, speller
from tests.tasks import loader, make_batches, train

SVG = "{http://www.w3.org/2000/svg}"


def event(kind, message="", **fields):
    return {"kind": kind, "message": message, **fields}


def training(steps=100, events=None, **metrics):
    """Rows whose loss falls from 4 to 1, with `events` by step, and metrics as functions of the step."""
    metrics = {"train/loss": lambda step: 4 - 3 * (step - 1) / (steps - 1), **metrics}
    rows = [{"step": s, **{name: f(s) for name, f in metrics.items()}} for s in range(1, steps + 1)]
    for step, happened in (events or {}).items():
        rows[step - 1]["events"] = happened
    return rows


def write_run(folder, rows, tail=""):
    folder.mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"time": 1.7e9 + row["step"], **row}, allow_nan=False) + "\n" for row in rows)
    (folder / "metrics.jsonl").write_text("".join(lines) + tail)
    return folder


class Page:
    """A report, parsed strictly: a stray tag from the user's text would not get past this."""

    def __init__(self, *runs):
        self.path = write_report(list(runs))
        self.html = self.path.read_text(encoding="utf-8")
        self.body = ElementTree.fromstring(re.search("<body>.*</body>", self.html, re.DOTALL)[0])
        self.text = "".join(self.body.itertext())
        self.sentences = [p.text for p in self.body.iterfind(".//p[@class='sentence']")]
        self.charts = {figure.find(".//h3").text: figure for figure in self.body.iter("figure")}

    def table(self, style):
        table = self.body.find(f".//table[@class='{style}']")
        return [["".join(cell.itertext()) for cell in row] for row in table][1:]

    def curves(self, title, ink):
        """The points, in pixels, of each line in that colour."""
        return [
            np.array(re.findall(r"-?[\d.]+", path.get("d")), float).reshape(-1, 2)
            for path in self.charts[title].iter(f"{SVG}path")
            if f"stroke: {ink}" in path.get("style", "") and path.get("clip-path")
        ]

    def marks(self, title, kind):
        uses = self.charts[title].iter(f"{SVG}use")
        return [float(use.get("x")) for use in uses if f"fill: {MARKS[kind].color}" in use.get("style")]


@pytest.fixture
def report(tmp_path):
    return lambda rows, tail="": Page(write_run(tmp_path / "run", rows, tail))


ALARM, ROLLBACK = event("alarm", "Diverged."), event("rollback", to_step=20)


@pytest.mark.parametrize(
    ("events", "opening", "rest"),
    [
        ({100: [event("end")]}, "finished after 100 steps", ""),
        ({100: [ALARM]}, "was stopped by an alarm at step 100", ""),
        ({100: [event("crash")]}, "crashed at step 100", ""),
        ({100: [event("preempted")]}, "was preempted at step 100", ""),
        ({}, "is still going or was killed: it has reached step 100", ""),
        ({50: [event("end")]}, "is still going or was killed: it has reached step 100", ""),
        (
            {100: [event("preempted"), event("resume")]},
            "is still going or was killed: it has reached step 100",
            " It was resumed once.",
        ),
        (
            {100: [ALARM, ROLLBACK]},
            "is still going or was killed: it has reached step 100",
            " It rolled back once.",
        ),
        (
            {7: [event("skip")], 8: [event("overflow")], 50: [ALARM, ROLLBACK], 100: [event("end")]},
            "finished after 100 steps",
            " It skipped 2 steps (1 of them for routine fp16 back-off) and rolled back once.",
        ),
    ],
)
def test_the_page_opens_with_how_the_run_went(report, events, opening, rest):
    page = report(training(events=events))
    assert page.sentences == [f"This run {opening}, and its training loss fell from 4 to 1.{rest}"]


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda step: step, "rose from 1 to 100"),
        (lambda step: 5 if step < 20 else 1 if step < 70 else 3, "fell from 5 to about 1, then rose to 3"),
        (lambda step: 1 if step < 100 else "NaN", "last training loss was NaN"),
    ],
)
def test_a_loss_that_went_wrong_is_not_said_to_have_just_fallen(report, loss, words):
    assert words in report(training(**{"train/loss": loss})).sentences[0]


@pytest.mark.parametrize("rows", [40, 400])
@pytest.mark.parametrize("rise", [0, 1])
def test_a_rise_of_the_loss_is_told_from_noise(rows, rise):
    steps = np.arange(1.0, rows + 1)
    for seed in range(50):
        loss = 0.4 + np.random.default_rng(seed).normal(0, 0.06, rows) + rise * (steps > 0.8 * rows)
        loss[0] = 0.6
        run = Run("run", Path(), {"train/loss": Series(steps, loss)})
        assert ("then rose" in summarize(run).sentence) == bool(rise)


class Regressor(Brain):
    def compute_forward(self, batch, stage):
        return self.modules.model(batch)

    def compute_objectives(self, predictions, batch, stage):
        return predictions.square().mean()


@pytest.mark.parametrize(
    ("from_step_11", "error", "words"),
    [
        ([[math.nan], [1.0]], None, "finished after 12 steps, .* It dropped 1 bad example and skipped 1 step.$"),
        ([[math.nan]] * 9, TrainingDiverged, "was stopped by an alarm at step 14, "),
        ([[1.0, 2.0]], RuntimeError, "crashed at step 11, .* No step was skipped.$"),
    ],
)
def test_a_real_runs_ending_is_recognised(tmp_path, from_step_11, error, words):
    brain = Regressor(
        {"model": torch.nn.Linear(1, 1)},
        lambda parameters: torch.optim.SGD(parameters, lr=0.01),
        run_opts={"output_folder": str(tmp_path), "device": "cpu", "log_interval": 2},
    )
    batches = torch.utils.data.DataLoader([torch.tensor(row) for row in [[1.0]] * 10 + from_step_11])
    with pytest.raises(error) if error else contextlib.nullcontext():
        brain.fit(range(1), batches)
    page = Page(tmp_path)
    assert re.search(words, page.sentences[0])
    assert {"Loss", "Gradient norm, before clipping", "Learning rate", "Examples a second"} <= set(page.charts)
    assert "could not be read" not in page.text


def test_skips_after_the_last_total_are_counted(report):
    rows = [{"step": 10, "train/skipped_steps": 3, "events": [event("skip")]}]
    assert "skipped 4 steps" in report([*rows, {"step": 12, "events": [event("skip")]}]).sentences[0]


def test_the_cause_of_a_stop_stands_at_the_top_in_full(report):
    message = "Traceback:\n  line 3\nRuntimeError: out of memory"
    page = report(training(events={100: [event("crash", message)]}))
    assert page.body.find("div/pre").text == message


def test_the_reader_agrees_with_plain_json(tmp_path):
    generator = np.random.default_rng(0)
    choices = [1.5, -2, 1e-300, "NaN", "Infinity", "-Infinity"]
    rows = [
        {"step": step, **{name: choices[generator.integers(6)] for name in generator.choice(list("abcd"), 2)}}
        for step in range(12_000)  # Several chunks.
    ]
    (run,) = read_runs([write_run(tmp_path, rows)])
    for name in "abcd":
        expected = [(row["step"], float(row[name])) for row in rows if name in row]
        np.testing.assert_array_equal(np.transpose(run.series[name]), expected)


def test_every_standard_metric_is_drawn_to_scale(report):
    names = {
        "train/grad_norm": "Gradient norm, before clipping",
        "train/lr/adam/0": "Learning rate",
        "train/examples_per_second": "Examples a second",
        "train/step_time": "Seconds a step",
        "wer": "wer",
    }
    shape = np.array([2 + math.sin(step) for step in range(1, 101)])
    metrics = dict.fromkeys(names, lambda step: shape[step - 1])
    page = report(training(**metrics, **{"train/clip_level": lambda step: shape[9]}))
    for title in names.values():
        (points,) = page.curves(title, color(0))
        assert np.corrcoef(points[:, 1], shape)[0, 1] < -0.9999  # SVG counts downwards.
    (norm,), (level,) = (page.curves(names["train/grad_norm"], color(shade)) for shade in (0, 2))
    assert level[:, 1] == pytest.approx(norm[9, 1], abs=0.02)


def test_events_are_marked_at_their_steps(report):
    events = {10: [event("skip")], 30: [event("overflow")], 60: [ALARM, ROLLBACK]}
    page = report(training(events=events, **{"train/loss_scale": lambda step: 2 ** (step // 20)}))
    for title, kind, step in [
        ("Loss", "skip", 10),
        ("Loss", "alarm", 60),
        ("Loss", "rollback", 20),
        ("Loss scale", "overflow", 30),
    ]:
        (points,) = page.curves(title, color(0))
        assert page.marks(title, kind) == pytest.approx([points[step - 1, 0]], abs=0.02)
    assert [row[:2] for row in page.table("events")] == [
        ["10", "skip"],
        ["30", "overflow"],
        ["60", "alarm"],
        ["60", "rollback"],
    ]


def test_the_time_table_is_the_last_one_logged(report):
    def timers(seconds):
        table = {"forward": {"calls": 100, "seconds": seconds}, "<hook>": {"calls": 2, "seconds": 5}}
        return [event("timers", seconds=10, table=table)]

    assert report(training(events={50: timers(1), 100: timers(2)})).table("figures timers") == [
        ["<hook>", "2", "5 s", "2.5 s", "50.0%", ""],
        ["forward", "100", "2 s", "20 ms", "20.0%", ""],
    ]


def test_runs_are_overlaid_under_names_that_differ(tmp_path):
    short = write_run(tmp_path / "adam" / "1234", training(50, {50: [ALARM]}))
    long = write_run(tmp_path / "sgd" / "1234", training(100, {100: [event("end")]}))
    page = Page(short, long / "metrics.jsonl", short)
    assert page.path == short / "report.html"
    assert [row[:2] for row in page.table("figures")] == [
        [str(Path("adam/1234")), "50"],
        [str(Path("sgd/1234")), "100"],
    ]
    assert [len(page.curves("Loss", color(index))[0]) for index in (0, 1)] == [50, 100]
    assert "alarm" in page.sentences[0]
    assert "finished" in page.sentences[1]


def test_the_users_text_stays_text(tmp_path):
    name = '<img src="x">$\\frac{$ &amp; $body 损失 </svg>'
    rows = training(events={5: [event(name, name)], 100: [event("crash", f"{name}\n\ud800")]})
    rows[0].update({name: 1, f"train/lr/{name}/0": 1})
    run = write_run(tmp_path / "a&b $title", rows)
    for page in (Page(run), Page(run, write_run(tmp_path / "other", training()))):
        assert name in page.charts
        assert page.table("events")[0] == ["5", name, name]
        assert "a&b $title" in page.text
        assert "<img" not in page.html


def test_the_page_needs_nothing_else(report):
    html = report(training(events={5: [event("skip")]})).html
    assert "<script" not in html
    targets = re.findall(r'(?:href="|src="|url\()(.)', html)
    assert set(targets) == {"#"}


def test_a_torn_last_line_does_no_harm(report):
    assert report(training(), tail='{"step": 101, "train/lo').html == report(training()).html


def test_damaged_lines_are_counted_and_the_rest_is_shown(report):
    damage = ["\0\0\0", "[1]", '{"step": "x"}', '{"step": 101, "a": "text"}', '{"step": 102, "events": [3]}']
    page = report(training(), tail="\n".join([*damage, '{"step": 200, "train/loss": 0.5}']))
    assert "5 lines of metrics.jsonl that could not be read" in page.text
    assert "reached step 200, and its training loss fell from 4 to 0.5" in page.sentences[0]


def bad_example(**fields):
    place = {"step": 1412, "stage": "train", "epoch": 1, "batch": 412, "row": 7, "rank": 0}
    return json.dumps({"id": "utt", "index": 5, "cause": "its loss is not finite", **place, **fields}) + "\n"


def with_list(folder, text):
    write_run(folder, training(events={100: [event("end")]}))
    (folder / "bad_examples.jsonl").write_text(text, "utf-8")
    return folder


def test_a_real_runs_bad_examples_are_in_its_sentence_and_a_table(tmp_path):
    data, _ = examples(64, [3, 40], kinds=("nan", "loss"))
    fit(speller(output_folder=tmp_path), data, 16, epochs=2)
    page = Page(tmp_path)
    assert page.sentences[0].endswith(" It dropped 2 bad examples and skipped no step.")
    assert page.table("examples") == [
        ["index 3", "3", "batch[0] holds NaN", "train", "1"],
        ["index 40", "40", "its loss is not finite", "train", "3"],
    ]
    assert [row[1] for row in page.table("events")] == ["end"]

    (tmp_path / "bad_examples.jsonl").unlink()
    page = Page(tmp_path)
    assert "It dropped bad examples" in page.sentences[0] and "No bad_examples.jsonl" in page.text
    assert [row[:2] for row in page.table("events")][:2] == [["1", "salvage"], ["3", "salvage"]]


def test_a_run_without_bad_examples_has_no_word_of_them(tmp_path):
    assert "bad example" not in Page(with_list(tmp_path, "")).text.lower()


def test_every_field_of_a_bad_example_is_shown_as_text(tmp_path):
    text = "<b>é & $title</td>"
    page = Page(with_list(tmp_path, bad_example(**dict.fromkeys(["id", "index", "cause", "stage", "step"], text))))
    assert page.table("examples") == [[text] * 5]


def test_a_long_list_is_cut_and_counted_by_cause(tmp_path):
    lines = [bad_example(id=f"{'x' * 1000}{n}", cause="NaN" if n % 4 else "long") for n in range(4000)]
    page = Page(with_list(tmp_path, "".join(lines)))
    assert [row[0].rpartition("x")[2] for row in page.table("examples")] == [str(n) for n in range(100)]
    assert "first 100 of 4,000" in page.text and "NaN (3,000); long (1,000)." in page.text
    assert "dropped 4,000 bad examples" in page.sentences[0] and len(page.html) < 100_000


def test_an_edited_or_torn_list_shows_what_can_be_read(tmp_path):
    odd = bad_example(id=["a", 1], index=None, cause={"was": "NaN"}, step=None)
    lines = ["\ufeff", bad_example(), "\n# mended\n[]\n", odd, bad_example(id=None, index=None), bad_example()[:30]]
    page = Page(with_list(tmp_path, "".join(lines)))
    assert page.table("examples") == [
        ["utt", "5", "its loss is not finite", "train", "1,412"],
        ["['a', 1]", "", "{'was': 'NaN'}", "train", ""],
        ["row 7 of batch 412 in epoch 1", "", "its loss is not finite", "train", "1,412"],
    ]
    assert "3 lines of bad_examples.jsonl that could not be read" in page.text


def test_compared_runs_each_have_their_own_list(tmp_path):
    page = Page(with_list(tmp_path / "clean", ""), with_list(tmp_path / "dirty", bad_example()))
    (section,) = (each for each in page.body.iter("section") if each.find("h2").text == "Bad examples")
    assert "".join(section.find("p").itertext()) == "dirty"
    assert ["dropped 1 bad example." in sentence for sentence in page.sentences] == [False, True]


def test_a_run_without_training_has_a_page(report):
    assert report([]).sentences == ["This run has logged nothing yet."]
    assert report([{"step": 0, "test/loss": 2}]).sentences == ["This run was only evaluated, at step 0."]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values",
    [[0], [0, 0], [3, 3], ["NaN", "Infinity"], [1, 1.7e308, "-Infinity"], [-1e308, 1, 1e308], [5e-324, 1]],
    ids=str,
)
def test_any_numbers_can_be_drawn(report, values):
    names = ("train/loss", "train/lr", "train/loss_scale")
    page = report([{"step": step, **dict.fromkeys(names, value)} for step, value in enumerate(values)])
    assert list(page.charts) == ["Loss", "Learning rate", "Loss scale"]
    assert len(page.marks("Loss", "nonfinite")) == sum(isinstance(value, str) for value in values)


def test_thinning_keeps_each_columns_mean_and_extremes():
    generator = np.random.default_rng(0)
    steps = np.cumsum(generator.choice([1, 2, 300], 2000, p=[0.6, 0.39, 0.01])).astype(float)
    values = generator.standard_cauchy(2000)
    mean, extremes = thin(Series(steps, values), 64)
    column = (steps - steps[0]) // 64
    groups = [values[column == index] for index in np.unique(column)]
    assert mean.values == pytest.approx([group.mean() for group in groups])
    assert extremes.values.tolist() == [bound for group in groups for bound in (group.min(), group.max())]


def test_a_long_run_makes_a_small_page_that_keeps_its_one_spike_and_its_one_alarm(report):
    steps, spike = 50_000, 31_337
    events = {step: [event("skip", "Not finite. " * 5)] for step in range(1, steps + 1)}
    events[spike] = [ALARM]
    page = report(training(steps, events, **{"train/loss": lambda step: 9 if step == spike else 1}))
    assert len(page.html) < 100_000
    points = np.concatenate(page.curves("Loss", color(0)))
    assert np.ptp(points[:, 1]) > 150  # Nearly all of the chart's height.
    assert page.marks("Loss", "alarm") == pytest.approx([points[points[:, 1].argmin(), 0]], abs=2)
    assert ["31,337", "alarm", "Diverged."] in page.table("events")
    assert "20 of 49,999 skip events" in page.text


def test_a_metrics_stages_share_a_chart(report):
    rows = training(**{"train/wer": lambda step: 1 / step})
    for step in (50, 100):
        rows[step - 1]["valid/wer"] = 0.5
    page = report(rows)
    assert list(page.charts) == ["Loss", "wer"]
    assert [len(page.curves("wer", color(shade))[0]) for shade in (0, 2)] == [100, 2]


def test_metrics_beyond_the_pages_room_are_counted(report):
    page = report([{"step": 1, **{f"train/part{index}": 1 for index in range(20)}}])
    assert len(page.charts) == 18
    assert "Not charted: 2 more metrics" in page.text


def test_a_monitors_names_share_a_chart_that_shows_the_highest(tmp_path):
    rows = [{"step": step, "train/wer": 0.3, "time/data": 1, "time/forward": 2} for step in (1, 2)]
    rows[0] |= {f"params/grad_norm/layer.{index}": index for index in range(500)}
    rows[1] |= {"params/grad_norm/layer.3": 1000, "params/grad_norm/layer.4": "NaN"}
    run = write_run(tmp_path / "a", rows)

    def legends(page):
        return {title: [entry.tail for entry in chart.iter("i")] for title, chart in page.charts.items()}

    assert legends(Page(run)) == {
        "wer": ["training"],
        "params/grad_norm, the highest 8 of 500": [f"layer.{index}" for index in (3, 4, *range(494, 500))],
        "time": ["data", "forward"],
    }
    assert legends(Page(run, write_run(tmp_path / "b", rows)))["time, the highest 1 of 2"] == ["forward"]


def test_a_run_is_not_named_by_its_seed_alone(tmp_path):
    (run,) = read_runs([write_run(tmp_path / "conformer" / "1234", [])])
    assert run.name == str(Path("conformer/1234"))


def test_the_output_may_be_a_file_or_a_folder(tmp_path):
    run = write_run(tmp_path / "run", [])
    for output, expected in [("new/page.html", "new/page.html"), ("new", "new/report.html")]:
        assert write_report([run], tmp_path / output) == tmp_path / expected
        assert (tmp_path / expected).is_file()


def test_bad_input_is_explained(tmp_path, monkeypatch):
    run = write_run(tmp_path / "results" / "1234", training())
    (tmp_path / "log.txt").write_text("Epoch 1\nEpoch 2\n")
    for error, words, arguments in [
        (ValueError, "at least one run", ([],)),
        (FileNotFoundError, "does not exist", ([tmp_path / "typo"],)),
        (FileNotFoundError, "Did you mean .*1234", ([run.parent],)),
        (ValueError, "is not a metrics.jsonl", ([tmp_path / "log.txt"],)),
        (ValueError, "would overwrite", ([run], run / "metrics.jsonl")),
    ]:
        with pytest.raises(error, match=words):
            write_report(*arguments)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=re.escape('pip install ".[report]"')):
        write_report([run])


def test_each_test_set_has_its_figure_and_its_mark(tmp_path):
    brain = train(make_batches(2), output_folder=tmp_path)
    losses = [brain.evaluate(loader(make_batches(2, seed))) for seed in (2, 3)]
    page = Page(tmp_path)
    assert all(f"Test loss {number}{loss:.4g}" in page.text for number, loss in enumerate(losses, 1))
    assert "test 1test 2" in "".join(page.charts["Loss"].itertext()) and "eval_" not in page.text


def test_a_password_in_an_earlier_runs_message_is_left_out(tmp_path):
    crash = event("crash", "OSError: cannot reach ftp://me:made-up-93@db/x")
    assert "ftp://me:**withheld**@db/x" in Page(write_run(tmp_path, training(5, {5: [crash]}))).text
