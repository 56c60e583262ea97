"""The command for a real GPU, as far as it goes without one."""

import os
import re
import subprocess
import sys

from tooling import gpu_check
from tooling.gpu_check import Check


def test_without_a_gpu_it_says_so_and_fails():
    command, hidden = [sys.executable, "-m", "tooling.gpu_check"], {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=gpu_check.ROOT, env=hidden, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (1, "")
    assert "Nothing was checked: there is no GPU" in done.stderr


def test_a_check_that_fails_or_hangs_fails_the_command_and_the_rest_still_run(capfd):
    good = Check("good", 60, ["-c", "import tooling.gpu_check"])
    bad, hung = Check("bad", 60, ["-c", "exit(3)"]), Check("hung", 0.1, ["-c", "import time; time.sleep(600)"])
    assert gpu_check.run_all([good], "a CPU") == 0
    assert gpu_check.run_all([bad, hung, good], "a CPU") == 1
    summary = re.sub(r" \(\d+ s\)", "", capfd.readouterr().out).splitlines()[-4:]
    assert summary == ["== On a CPU", "bad: FAILED, exit code 3", "hung: FAILED, not done in 0.1 s", "good: passed"]


def test_it_ends_within_ten_minutes():
    assert sum(check.seconds for check in gpu_check.checks()) < 590


def test_its_tests_are_found_without_any_optional_package():
    optional = ["speechbrain", "transformers", "torchmetrics", "torchdata", "wandb", "comet_ml", "tensorboard"]
    optional += ["matplotlib", "soundfile", "peft", "schedulefree"]
    arguments = [*gpu_check.checks()[0].arguments[2:-2], "--collect-only", "-p", "no:xdist", "-p", "no:timeout"]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({optional})); sys.exit(pytest.main({arguments}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    for subject in ("half_precision", "runs_out_of_memory", "compile", "waits_once", "process_group"):
        assert re.search(rf"::\w*{subject}.*cuda", done.stdout), subject
