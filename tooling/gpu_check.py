"""Run all that needs a real GPU, with the torch that is installed and no network: python -m tooling.gpu_check"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "numpy", "tqdm", "pytest")


class Check(NamedTuple):
    """Arguments for Python, which must succeed within so many seconds, and those that earlier checks have spared.

    Attributes:
        packages: What it imports beyond ``NEEDED``. Without them it is left out.
    """

    name: str
    seconds: float
    arguments: list[str]
    packages: tuple[str, ...] = ()


def checks() -> list[Check]:
    """Their limits add up to less than ten minutes."""
    # Only these files are collected, since others import packages that need not be installed.
    tests = [path.relative_to(ROOT) for path in sorted(ROOT.glob("tests/**/test_*.py"))]
    marked = [str(path) for path in tests if "accelerator" in path.parts or "mark.cuda" in (ROOT / path).read_text()]
    recipes = [path for path in marked if "recipes" in Path(path).parts]
    pytest = ["-m", "pytest", "--quiet", "-m", "cuda"]
    library = [*pytest, *(path for path in marked if path not in recipes)]
    speed = ["-m", "benchmarks.speed", "--device", "cuda", "--contenders", "control", "one_read", "brain_core"]
    return [
        Check("CUDA tests", 200, [*library, "-k", "not compile and not process_group"]),
        Check("NCCL with one rank", 50, [*library, "-k", "process_group"]),
        Check("torch.compile", 120, [*library, "-k", "compile and not process_group"]),
        Check("a recipe in half precision", 40, [*pytest, *recipes], packages=("hyperpyyaml",)),
        Check("speed table", 170, [*speed, "--repeats", "1", "--targets"]),
    ]


def missing(packages: tuple[str, ...]) -> str:
    """The names of those that are not installed."""
    return ", ".join(name for name in packages if importlib.util.find_spec(name) is None)


def find_gpu() -> str:
    """Describe the GPU, or exit with what is missing."""
    if lacking := missing(NEEDED):
        sys.exit(f"Nothing was checked: {sys.executable} lacks {lacking}. Install that, or set PYTHON.")
    import torch

    if not torch.cuda.is_available():
        why = "sees none: look at nvidia-smi and CUDA_VISIBLE_DEVICES"
        why = why if torch.backends.cuda.is_built() else "was built without CUDA"
        sys.exit(f"Nothing was checked: there is no GPU. torch {torch.__version__} in {sys.executable} {why}.")
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, CUDA {torch.version.cuda}"


def failure_of(check: Check, seconds: float) -> str | None:
    """Run the check on this clone's code, and say how it has failed, if it has."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # cuBLAS reads its setting once, and deterministic algorithms need it.
    environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ, "PYTHONPATH": path}
    with subprocess.Popen([sys.executable, *check.arguments], cwd=ROOT, env=environment, start_new_session=True) as run:
        try:
            return f"exit code {code}" if (code := run.wait(seconds)) else None
        except subprocess.TimeoutExpired:
            return f"not done in {seconds:.0f} s"
        finally:
            if run.returncode is None:  # Its own children would hold on to the GPU.
                os.killpg(run.pid, signal.SIGKILL)


def run_all(chosen: list[Check], hardware: str) -> int:
    """Run every check, whatever became of those before it. Print a summary, and return the exit code."""
    lines = []
    has_failed = False
    seconds = 0.0
    for check in chosen:
        seconds += check.seconds
        if lacking := missing(check.packages):
            lines.append(f"{check.name}: left out, for lack of {lacking}")
            continue
        print(f"\n== {check.name}", flush=True)
        start = time.monotonic()
        failure = failure_of(check, seconds)
        taken = time.monotonic() - start
        seconds = max(seconds - taken, 0.0)
        has_failed |= failure is not None
        lines.append(f"{check.name}: {f'FAILED, {failure}' if failure else 'passed'} ({taken:.0f} s)")
    print(f"\n== On {hardware}", *lines, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m tooling.gpu_check", description=__doc__).parse_args()
    sys.exit(run_all(checks(), find_gpu()))
