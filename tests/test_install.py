"""Install the project into new environments, and use it from outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-build-isolation"]


def run(command, folder, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's package, less what the project's .gitignore leaves out."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "brain_core", folder / "brain_core", ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start", "--no-gpg-sign"]):
        run([*git, *command], folder)
    return folder


def install(requirement, folder):
    """Make an environment that borrows this one's libraries, and return its folder of commands."""
    venv.create(folder / "env", symlinks=True)
    commands = folder / "env" / "bin"
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder / "env"}))
    # Python reads no .pth files in a folder that a .pth file names, so an editable install stays hidden.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    run(
        [commands / "python", *PIP, "install", *OFFLINE, "--no-deps", "--ignore-installed", requirement],
        folder,
    )
    locate = "import importlib.util; print(importlib.util.find_spec('brain_core').origin)"
    assert Path(run([commands / "python", "-c", locate], folder).strip()).is_relative_to(packages)
    return commands


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("from_wheel")
    run([sys.executable, *PIP, "wheel", *OFFLINE, "--no-deps", repository], folder)
    return install(next(folder.glob("*.whl")), folder)


@pytest.fixture(scope="module")
def from_git(repository, tmp_path_factory):
    return install(f"git+{repository.as_uri()}", tmp_path_factory.mktemp("from_git"))


@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_a_new_project_trains_with_the_command_that_is_printed(source, request, tmp_path):
    commands = request.getfixturevalue(source)
    printed = run([commands / "brain-core", "new", "demo"], tmp_path).splitlines()[-1]
    assert str(commands) in printed
    output = run(printed, tmp_path, shell=True)
    # Predicting the mean gives 0.53, and the noise alone 0.01.
    assert float(re.search(r"Test loss: (\S+)", output)[1]) < 0.05
    assert "Test loss" in (tmp_path / "results" / "1" / "log.txt").read_text()


def test_the_readmes_example_runs_from_the_wheel(from_wheel, tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    assert example, "The README has no Python example."
    (tmp_path / "example.py").write_text(example[1], "utf-8")
    run([from_wheel / "python", "example.py"], tmp_path)
