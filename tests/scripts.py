"""Run a script in a process of its own that has torch imported already, which saves seconds.

A test of how Python itself starts or ends (imports, ``atexit``, ``sys.orig_argv``) needs ``subprocess`` instead.
"""

import os
import runpy
import sys
import tempfile
from pathlib import Path

from tests.ranks import CONTEXT

ROOT = Path(__file__).resolve().parents[1]


def run_script(script, *arguments, cwd=".", status=0, timeout=200):
    """Return what ``python script arguments...`` prints on both streams, having checked its exit status.

    A recipe must get no finding from the checks.
    """
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as console:
        place = Path(cwd).resolve(), dict(os.environ), console.name
        process = CONTEXT.Process(target=_in_place, args=(*place, script, *arguments))
        process.start()
        process.join(timeout)
        process.kill()
        output = console.read()
    assert process.exitcode == status, f"exit status {process.exitcode}\n{output}"
    assert "Possible mistake" not in output or not Path(script).resolve().is_relative_to(ROOT / "recipes"), output
    return output


def execute(script, *arguments):
    """Become the script. As under ``python``, it can import from its own folder, and from none that a test added."""
    added = [entry for entry in sys.path if Path(entry).is_relative_to(ROOT / "recipes")]
    sys.path[:] = [str(Path(script).resolve().parent), *(entry for entry in sys.path if entry not in added)]
    sys.argv = [str(script), *map(str, arguments)]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _in_place(cwd, environment, console, *command):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    file = os.open(console, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    execute(*command)
