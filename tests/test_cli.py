import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from brain_core import load_hparams
from brain_core.bad_examples import read_bad_examples
from brain_core.cli import main
from tests.scripts import run_script

ROOT = Path(__file__).parents[1]


def test_new_writes_a_project_and_prints_the_command_that_runs_it(tmp_path, capsys):
    folder = tmp_path / "my $project"
    assert main(["new", str(folder)]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == [sys.executable, str(folder / "train.py"), str(folder / "hparams.yaml")]
    hparams = load_hparams(folder / "hparams.yaml", {"hidden": 5, "output_folder": tmp_path / "run"})
    assert hparams["model"][0].out_features == 5


def test_a_new_project_drops_a_bad_example_resumes_and_tests_its_trained_weights(tmp_path):
    def run(*flags):
        output = run_script("train.py", "hparams.yaml", "--device", "cpu", *flags, cwd=tmp_path)
        return float(re.search(r"Test loss: (\S+)", output)[1]), output

    main(["new", str(tmp_path)])
    script, line = tmp_path / "train.py", "    return TensorDataset("
    script.write_text(script.read_text().replace(line, f"    inputs[2000:2001] = torch.nan\n{line}"))
    run("--epochs", "2")
    trained, log = run()
    assert trained < 0.05 and "Resuming after step 128" in log
    tested, log = run("--test_only")
    assert tested == trained and "train: loss" not in log
    assert [each.index for each in read_bad_examples(tmp_path / "results/1/bad_examples.jsonl")] == [2000]


def test_only_a_start_that_may_train_replaces_the_runs_record(tmp_path):
    def start(*flags):
        arguments = ["train.py", "hparams.yaml", "--device", "cpu", "--epochs", "1", *flags]
        return run_script(*arguments, cwd=tmp_path)

    def record(folder):
        return [(tmp_path / folder / name).read_text() for name in ("hyperparams.yaml", "command.txt")]

    main(["new", str(tmp_path)])
    start()
    trained = record("results/1")
    with pytest.raises(AssertionError, match="would have no effect"):
        start("--lr", "0.003")
    start("--test_only")
    start("--debug")
    assert record("results/1") == trained
    for number, flag in enumerate(["--lr 0.003", "--test_only", "--debug"], 1):
        assert flag in record(f"results/1/history/{number}")[1]
    start("--lr", "0.003", "--epochs", "2", "--debug", "--debug_persistently", "--debug_batches", "0")
    assert "lr: 0.003" in record("results/1")[0] and record("results/1/history/4") == trained


def test_a_sweeps_runs_are_inspected_together_and_compared_by_the_hparams_that_differ(tmp_path, capsys):
    main(["new", str(tmp_path)])
    runs = {"a": ["--lr", "0.02"], "b": ["--opt_class.weight_decay", "0.5"]}
    for name, flags in runs.items():
        run_script("train.py", "hparams.yaml", "--epochs", "1", "--output_folder", name, *flags, cwd=tmp_path)
    with (tmp_path / "a" / "hyperparams.yaml").open("a") as record:
        record.write("db_password: swordfish99\nnote: <b>\n")
    folders = [str(tmp_path / name) for name in runs]
    assert main(["inspect", *folders]) == main(["report", *folders]) == 0
    assert [f"{folder}: " in out for out in [capsys.readouterr().out] for folder in folders] == [True, True]
    page = (tmp_path / "a" / "report.html").read_text("utf-8")
    table = re.search(r'<table class="figures">(.*?)</table>', page, re.DOTALL)[1]
    rows = [re.findall(r"<t[hd]>(.*?)</t[hd]>", row)[1:5] for row in table.split("</tr>")[:3]]
    assert [row[:3] for row in rows[1:]] == [["0.02", "&lt;b&gt;", ""], ["0.01", "", "0.5"]]
    assert rows[0] == ["lr", "note", "opt_class.weight_decay", "Steps"] and "swordfish" not in page


@pytest.mark.parametrize("file", [*sorted(ROOT.glob("hparams/*")), ROOT / "brain_core/config/template/hparams.yaml"])
def test_every_recipe_and_a_new_project_come_protected(file):
    keys = {key.value: node for key, node in yaml.compose(file.read_text("utf-8")).value}
    nodes = [keys["checkpointer"], *keys["guards"].value, keys["recovery"]]
    names = ["Checkpointer", "DivergenceGuard", "Rollback"]
    assert "salvage" not in keys  # It is on by default.
    assert [node.tag for node in nodes] == [f"!new:brain_core.{name}" for name in names]


@pytest.mark.parametrize("name", ["train.py", "hparams.yaml"])
def test_new_never_overwrites(tmp_path, capsys, name):
    (tmp_path / name).write_text("mine")
    assert main(["new", str(tmp_path)]) == 2
    assert f"{name} exists already" in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "mine"}


def test_report_writes_the_page_and_prints_its_path(tmp_path, capsys):
    rows = [json.dumps({"step": step, "train/loss": 1 / step}) + "\n" for step in (1, 2)]
    (tmp_path / "metrics.jsonl").write_text("".join(rows))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'page.html'}\n"
    assert "<html" in (tmp_path / "page.html").read_text("utf-8")


@pytest.mark.parametrize("command", ["report", "replay", "inspect"])
def test_a_missing_input_is_one_line_and_status_2(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "absent")]) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ") and message.count("\n") == 1 and "absent" in message


def test_the_module_runs_as_the_command():
    done = subprocess.run([sys.executable, "-m", "brain_core"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and done.stderr.startswith("usage: brain-core")


@pytest.mark.parametrize("command", ["new s3://bucket/x", "report run -o gs://bucket/x.html", "report s3://bucket/x"])
def test_a_url_is_refused_as_a_place_on_disk(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    Path("run/metrics.jsonl").write_text('{"step": 1}\n')
    assert main(command.split()) == 2
    assert "not a URL" in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["run"]
