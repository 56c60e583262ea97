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
