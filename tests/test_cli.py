import json
import shlex
import subprocess
import sys

import pytest

from brain_core import load_hparams
from brain_core.cli import main


def test_new_writes_a_project_and_prints_the_command_that_runs_it(tmp_path, capsys):
    folder = tmp_path / "my $project"
    assert main(["new", str(folder)]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == [sys.executable, str(folder / "train.py"), str(folder / "hparams.yaml")]
    assert load_hparams(folder / "hparams.yaml", {"hidden": 5})["model"][0].out_features == 5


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


@pytest.mark.parametrize("command", ["report", "replay"])
def test_a_missing_input_is_one_line_and_status_2(tmp_path, capsys, command):
    assert main([command, str(tmp_path / "absent")]) == 2
    message = capsys.readouterr().err
    assert message.startswith("error: ") and message.count("\n") == 1 and "absent" in message


def test_the_module_runs_as_the_command():
    done = subprocess.run([sys.executable, "-m", "brain_core"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and done.stderr.startswith("usage: brain-core")
