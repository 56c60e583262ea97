"""The command for a real GPU, as far as it goes without one."""

import importlib.metadata
import os
import re
import subprocess
import sysconfig
import venv
from pathlib import Path

import filelock
import pytest
from packaging.requirements import Requirement

from brain_core import Checkpointer
from tests.tasks import make_batches, train
from tooling import gpu_check
from tooling.gpu_check import Check


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Runs a Python that has only the packages which the command needs, and those that they bring."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    names = list(gpu_check.NEEDED)
    for name in names:
        package = importlib.metadata.distribution(name)
        for entry in {file.parts[0] for file in package.files} - {"..", "__pycache__", *os.listdir(site)}:
            (site / entry).symlink_to(package.locate_file(entry))
        required = (each for each in map(Requirement, package.requires or ()) if each.name not in names)
        names += [each.name for each in required if not each.marker or each.marker.evaluate({"extra": ""})]

    def run(*arguments):
        command = [folder / "bin" / "python", *arguments]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(gpu_check.ROOT)}
        environment.pop("PYTEST_ADDOPTS", None)  # It may name a plugin that this Python lacks.
        return subprocess.run(command, cwd=gpu_check.ROOT, env=environment, capture_output=True, text=True, timeout=250)

    return run


def test_without_a_gpu_it_says_so_and_fails(bare_python):
    done = bare_python("-m", "tooling.gpu_check")
    assert (done.returncode, done.stdout) == (1, "")
    assert "Nothing was checked: there is no GPU" in done.stderr


def summary_of(capfd):
    return re.sub(r" \(\d+ s\)", "", capfd.readouterr().out).rpartition("== On a CPU\n")[2].splitlines()


def test_a_check_that_fails_or_hangs_fails_the_command_and_the_rest_still_run(capfd):
    hung = Check("hung", 0.1, ["-c", "import time; time.sleep(600)"])
    bad = Check("bad", 60, ["-c", "exit(3)"])
    good = Check("good", 0, ["-c", "import tooling.gpu_check"])  # It lives on the time that the one before has spared.
    assert gpu_check.run_all([hung, bad, good], "a CPU") == 1
    assert summary_of(capfd) == ["hung: FAILED, not done in 0 s", "bad: FAILED, exit code 3", "good: passed"]


def test_it_ends_within_ten_minutes():
    assert sum(check.seconds for check in gpu_check.checks()) < 590


def test_it_says_what_it_leaves_out_for_lack_of_a_package_and_passes(bare_python):
    done = bare_python("-c", "from tooling.gpu_check import *; exit(run_all([c for c in checks() if c.packages], ''))")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == "a recipe in half precision: left out, for lack of hyperpyyaml"


def test_its_tests_are_found_with_no_further_package_and_can_save_and_time(bare_python, tmp_path):
    """The tests for CUDA are skipped. Two of their twins on the stand-in run."""
    arguments = gpu_check.checks()[0].arguments[:-2]
    chosen = "cuda or test_a_run_with_callbacks_resumes or (test_how_often_each_contender and plain)"
    done = bare_python(
        *arguments, "-m", "", "-k", chosen, "-vv", "-p", "no:cacheprovider", "--basetemp", tmp_path / "a"
    )
    assert done.returncode == 0 and "2 passed" in done.stdout, done.stdout
    for subject in ("runs_out_of_memory", "compile", "waits_once", "process_group"):
        assert re.search(rf"::\w*{subject}.*cuda", done.stdout), subject


def test_the_old_filelock_that_torch_may_have_brought_serves(monkeypatch, tmp_path):
    def old_lock(lock_file, timeout=-1, mode=0o644, thread_local=True, *, is_singleton=False):
        return filelock.UnixFileLock(lock_file, timeout, mode, thread_local, is_singleton=is_singleton)

    monkeypatch.setattr(filelock, "__version__", "3.13.1")
    monkeypatch.setattr(filelock, "FileLock", old_lock)
    train(make_batches(2), checkpointer=Checkpointer(tmp_path / "checkpoints"), output_folder=tmp_path)
    assert Checkpointer(tmp_path / "checkpoints").list_checkpoints()
