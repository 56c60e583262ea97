import collections
import json
import os
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

from brain_core import Checkpointer, TrainingDiverged
from brain_core.cli import main
from tests.recovery import faults
from tests.recovery.faults import PLACES, AlarmAt, Task, build, data_for
from tests.tasks import NAN, assert_same, loader

ROOT = Path(__file__).parents[2]


@pytest.fixture
def as_script(monkeypatch):
    """Make this process look like ``python -m tests.recovery.faults ...``, which saves starting one to fail."""

    def pretend(*arguments):
        monkeypatch.setitem(sys.modules, "__main__", types.SimpleNamespace(__file__=faults.__file__))
        monkeypatch.setattr(sys, "orig_argv", [sys.executable, "-m", faults.__name__, *map(str, arguments)])
        monkeypatch.setattr("brain_core.recovery.incidents._first_directory", str(ROOT))
        monkeypatch.setattr("brain_core.recovery.incidents._fits", collections.Counter())
        monkeypatch.setattr("multiprocessing.parent_process", lambda: None)

    return pretend


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def incident(brain, data):
    with pytest.raises(TrainingDiverged):
        brain.fit(range(1), data)
    return max(Path(brain.output_folder, "incidents").iterdir())


def replay_here(brain, bundle, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setenv("BRAIN_CORE_REPLAY", str(bundle))
        brain.fit(range(1), [])
    return caught.value.code


def test_the_printed_command_replays_a_real_run_and_leaves_its_folder_alone(tmp_path):
    folder = tmp_path / """it's a "run" $HOME"""
    command = [sys.executable, "-m", faults.__name__, "backward", str(folder)]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    diagnosis, _, printed = run.stderr.splitlines()[-3:]
    before = contents(folder)

    # These would have the new process wait for a second rank.
    environment = os.environ | {"PATH": "", "RANK": "0", "WORLD_SIZE": "2"}
    done = subprocess.run(
        printed, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert PLACES["backward"] in diagnosis
    assert done.stdout.splitlines()[-2:] == [diagnosis, "Reproduced."]
    assert contents(folder) == before


@pytest.mark.parametrize("cause", [cause for cause in PLACES if cause != "backward"])
@pytest.mark.sampled
def test_the_printed_command_reproduces_each_cause(cause, tmp_path, as_script, capfd):
    as_script(cause, tmp_path)
    with pytest.raises(TrainingDiverged) as caught:
        faults.main(cause, tmp_path)
    # A weight is found by the save that follows its step.
    diagnosis, _, printed = str(caught.value).splitlines()[-3:]
    assert PLACES[cause] in diagnosis
    assert main(shlex.split(printed)[3:]) == 0
    assert capfd.readouterr().out.splitlines()[-2:] == [diagnosis, "Reproduced."]


def test_a_script_that_never_reaches_the_fit_is_an_error(tmp_path, as_script, capfd):
    as_script()
    sys.orig_argv[1:] = ["-c", "pass"]
    assert main(["replay", str(incident(build("loss", output_folder=tmp_path), data_for("loss")))]) == 2
    assert "ended with status 0 before call 1 of fit on a Task(model)" in capfd.readouterr().err


def test_a_folder_that_is_no_incident_is_refused(tmp_path, capsys):
    assert main(["replay", str(tmp_path)]) == 2
    assert "is not an incident" in capsys.readouterr().err


def test_a_notebook_is_told_what_to_do_and_that_works(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    failed = build("weight", output_folder=tmp_path)
    with pytest.raises(TrainingDiverged, match=r"no script to start.*os.environ\['BRAIN_CORE_REPLAY'\]"):
        failed.fit(range(1), data_for("weight"))
    (bundle,) = (tmp_path / "incidents").iterdir()
    assert main(["replay", str(bundle)]) == 2
    assert "no script" in capsys.readouterr().err

    brain = build("weight")
    assert replay_here(brain, bundle, monkeypatch) == 0
    assert PLACES["weight"] in capsys.readouterr().out
    torch.testing.assert_close(brain.modules.state_dict(), failed.modules.state_dict(), equal_nan=True, rtol=0, atol=0)


def test_a_mended_fault_is_not_reproduced(tmp_path, monkeypatch, capsys):
    bundle = incident(build("loss", output_folder=tmp_path), data_for("loss"))
    assert replay_here(build(None), bundle, monkeypatch) == 1
    assert "Not reproduced. In the run, non-finite values first appeared in the loss." in capsys.readouterr().out


@pytest.mark.parametrize(("patience", "status"), [(0, 0), (3, 1)])
def test_a_finite_alarm_replays_its_loss_if_the_random_state_is_known(patience, status, tmp_path, monkeypatch, capsys):
    failed = build(None, guards=[AlarmAt(3)], nonfinite_patience=patience, output_folder=tmp_path)
    bundle, brain = incident(failed, data_for(None)), build(None)
    assert replay_here(brain, bundle, monkeypatch) == status
    assert ("random state was not kept" in capsys.readouterr().out) == bool(status)
    assert_same(brain.modules, failed.modules)


def test_bad_optimizer_state_is_in_the_bundle(tmp_path, monkeypatch, capsys):
    class Spoiling(Task):
        def on_fit_batch_end(self, batch, outputs, loss, should_step):
            self.optimizer.state[self.modules.model[0].bias]["momentum_buffer"][0] = NAN

    failed = build(None, Spoiling, checkpointer=Checkpointer(tmp_path), ckpt_interval_steps=1, output_folder=tmp_path)
    assert replay_here(build(None, Spoiling), incident(failed, data_for(None)), monkeypatch) == 0
    assert "momentum_buffer for model.0.bias (NaN)" in capsys.readouterr().out


def test_the_first_and_the_latest_bundles_are_kept(tmp_path):
    for patience in (9, 8, 7, 6, 5, 4, 3, 3):  # The last is the same incident again, as after a kill.
        brain = build("loss", output_folder=tmp_path, nonfinite_patience=patience)
        bundle = incident(brain, loader(faults.examples(12)))
    assert sorted(path.name for path in bundle.parent.iterdir()) == [f"00{n}-step-{13 - n}" for n in (1, 4, 5, 6, 7)]
    assert "first appear in the loss" in (bundle / "diagnosis.txt").read_text()
    assert [record["step"] for record in json.loads((bundle / "incident.json").read_text())["recent"]] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


def test_a_bundle_holds_its_batch_and_not_the_data_set_behind_it(tmp_path):
    everything = torch.full((100_000, 5), NAN)
    data = torch.utils.data.DataLoader([{"x": everything[:6, :4], "y": everything[:6, 4:]}], batch_size=None)
    bundle = incident(build(None, output_folder=tmp_path, nonfinite_patience=0), data)
    assert sum(path.stat().st_size for path in bundle.iterdir()) < everything.nbytes / 20


def test_a_bundle_that_cannot_be_written_does_not_hide_the_alarm(tmp_path, monkeypatch):
    # The folder goes bad just after the start's trial of it.
    monkeypatch.setattr("brain_core.telemetry.writer.try_output_folder", lambda folder: (folder / "incidents").touch())
    with pytest.raises(TrainingDiverged, match=r"the loss is inf.*\n.*in the loss.*\nThe incident could not be saved"):
        build("loss", output_folder=tmp_path).fit(range(1), data_for("loss"))


def test_an_incident_is_for_its_owner_alone(tmp_path):
    umask = os.umask(0o022)
    try:
        bundle = incident(build("loss", output_folder=tmp_path), data_for("loss"))
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o077 for path in (bundle, *bundle.iterdir())} == {0}


NEEDS_SECRETS = """
from brain_core import start_experiment
from tests.recovery.faults import build, data_for

hparams = start_experiment()
assert hparams["hf_token"] == "made-up-" + "17" and hparams["hub"]["api_key"] == "made-up-" + "29"
build("loss", output_folder="run").fit(range(1), data_for("loss"))
"""


def test_an_incident_holds_no_secret_and_replays_once_they_are_given(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(NEEDS_SECRETS)
    Path("task.yaml").write_text("output_folder: run\nhf_token: null\nhub: {api_key: null}")
    secrets = ["--hf_token", "made-up-17", "--hub.api_key=made-up-29"]
    command = [sys.executable, "train.py", *secrets[:2], "task.yaml", secrets[2]]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120).stderr.splitlines()[-1]
    (bundle,) = Path("run/incidents").absolute().iterdir()
    assert printed.endswith(f"{bundle} --hf_token VALUE --hub.api_key VALUE")
    assert not [path for path, (_, data) in contents(Path("run")).items() if data and re.search(rb"made-up-\d", data)]

    assert main(["replay", str(bundle), *secrets[:2]]) == 2
    assert "Add --hub.api_key VALUE" in capfd.readouterr().err
    assert main(["replay", str(bundle), *secrets]) == 0
