"""Replaying an incident: the run's script starts again, and its ``fit`` reruns the failed step instead of training."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import math
import os
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from brain_core.checkpoints.manifest import PREFIX
from brain_core.checkpoints.modes import set_modes
from brain_core.checkpoints.wrappers import load_plain_state, plain_key
from brain_core.context import RunContext
from brain_core.migrations import read_incident_step
from brain_core.recovery.diagnosis import FailedStep, diagnose_state, diagnose_step, trace_step
from brain_core.recovery.incidents import (
    BUNDLE,
    STEP,
    WEIGHTS,
    failed_step,
    how_to_replay_by_hand,
    read_index,
    self_saving_modules,
    withheld_flags,
)
from brain_core.redaction import WITHHELD
from brain_core.stage import Stage
from brain_core.state.discovery import Kind
from brain_core.state.snapshot import Snapshot

# Holds the file in which the command expects the outcome. It is unset if the user has set the bundle by hand.
_OUTCOME = "BRAIN_CORE_REPLAY_OUTCOME"
_REPRODUCED = 0
_NOT_REPRODUCED = 1
_FAILED = 2
_LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def replaying() -> bool:
    """Whether this process is to replay an incident, and so writes nothing into the run's folder."""
    return BUNDLE in os.environ


def replay(bundle: Path, secrets: Sequence[str] = ()) -> int:
    """Replay an incident in a new process. Return 0 if it happened again, 1 if not, and 2 if it could not be run.

    Args:
        secrets: The flags whose values the incident has withheld, each with its value.
    """
    bundle = bundle.absolute()
    index = read_index(bundle)
    if index["arguments"] is None:
        raise ValueError(f"This incident's run had no script to start. In Python, {how_to_replay_by_hand(bundle)}.")
    if not os.path.isdir(index["directory"]):
        raise ValueError(
            f"The run was started in {index['directory']}, which is not there. Start its script yourself, with the "
            f"environment variable {BUNDLE} set to the incident's folder."
        )
    arguments = _with_secrets(index["arguments"], secrets)
    with tempfile.TemporaryDirectory() as scratch:
        outcome = Path(scratch, "outcome")
        environment = {name: value for name, value in os.environ.items() if name not in _LAUNCHER}
        environment |= {BUNDLE: str(bundle), _OUTCOME: str(outcome), "WORLD_SIZE": "1"}  # Alone, under srun too.
        done = subprocess.run([sys.executable, *arguments], cwd=index["directory"], env=environment)
        if not outcome.exists():
            kind, number = index["fit"]
            raise ValueError(
                f"The script ended with status {done.returncode} before call {number} of fit on a {kind}, where the "
                f"incident happened. To replay in the first such call, start the script yourself with the "
                f"environment variable {BUNDLE} set to the incident's folder."
            )
        return int(outcome.read_text())


def _with_secrets(arguments: list[str], secrets: Sequence[str]) -> list[str]:
    """The recorded arguments, with the given values in place of those that were withheld."""
    flags = withheld_flags(arguments)
    if not all(flags.values()):
        raise ValueError(
            "The run's command line held a secret, which an incident does not keep. Start its script yourself, with "
            f"the environment variable {BUNDLE} set to the incident's folder."
        )
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in set(flags.values()):
        parser.add_argument(flag, dest=flag, nargs="?")
    given, others = parser.parse_known_args(secrets)
    values = vars(given)
    if missing := [f"{flag} VALUE" for flag in sorted(values) if values[flag] is None]:
        raise ValueError(f"An incident holds no secrets. Add {' '.join(missing)} to this command.")
    if others:
        raise ValueError("A replay takes the run's own arguments. After the incident, give only withheld secrets.")
    return [word.replace(WITHHELD, values[flags[at]]) if at in flags else word for at, word in enumerate(arguments)]


def take_over(context: RunContext, fit: tuple[str, int], start_fit: Callable[[], None]) -> None:
    """In a replay's process, exit from the incident's ``fit``. An earlier one runs, but leaves no checkpoint."""
    bundle = Path(os.environ[BUNDLE])
    index = read_index(bundle)
    kind, number = index["fit"]
    is_failed_fit = fit[0] == kind and (fit[1] == number or _OUTCOME not in os.environ)
    if context.brain.checkpointer is not None:
        _divert(context.brain.checkpointer, with_checkpoints=not is_failed_fit)
    if not is_failed_fit:
        print(f"The incident is from call {number} of fit on a {kind}, so this fit runs first.", flush=True)
        return
    try:
        start_fit()
        status = _REPRODUCED if _run_again(context, bundle, index["place"]) else _NOT_REPRODUCED
    except Exception:
        if _OUTCOME not in os.environ:
            raise
        traceback.print_exc()
        status = _FAILED
    _exit(status)


def _divert(checkpointer: Any, *, with_checkpoints: bool) -> None:
    """Give the checkpointer a scratch folder. Links to the run's checkpoints spare a finished fit its training."""
    parent = os.path.dirname(os.environ.get(_OUTCOME, "")) or None
    scratch = Path(tempfile.mkdtemp(prefix="brain_core_replay_", dir=parent))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    link: Any = shutil.copy2 if sys.platform == "win32" else os.symlink
    for path in Path(checkpointer.checkpoints_dir).absolute().glob(f"{PREFIX}*") if with_checkpoints else ():
        shutil.copytree(path, scratch / path.name, copy_function=link)
    checkpointer.checkpoints_dir = scratch


def _run_again(context: RunContext, bundle: Path, place: str | None) -> bool:
    saved = read_incident_step(bundle / STEP)
    _prepare(context, saved, torch.load(bundle / WEIGHTS, map_location="cpu", weights_only=False))
    step = failed_step(saved)
    print(f"Replaying step {context.counters.global_step}.")
    if step is not None and step.record.is_finite:
        return _compare_losses(context, step)
    if step is None:
        diagnosis = diagnose_state(context.modules, lambda: saved["optimizer_state"])
    else:
        diagnosis = diagnose_step(context, step)
    if diagnosis.failed:
        raise RuntimeError(diagnosis.text)
    reproduced = diagnosis.place is not None and place in (None, diagnosis.place)
    in_run = f" In the run, non-finite values first appeared in {place}." if place else ""
    print(diagnosis.text, "Reproduced." if reproduced else f"Not reproduced.{in_run}", sep="\n")
    return reproduced


def _prepare(context: RunContext, saved: dict[str, Any], weights: dict[str, Any]) -> None:
    """Take the Brain through the hooks that come before a step, and give it the incident's state."""
    run = context.brain
    context.loop.load_state_dict({"counters": saved["counters"], "position": {}})
    for value in vars(run.hparams).values():
        if saved["epoch"] is not None and isinstance(getattr(value, "current", None), int):  # An epoch counter.
            value.current = saved["epoch"]
    run.on_stage_start(Stage.TRAIN, saved["epoch"])

    modules = run.modules
    set_modes((each, saved["training"].get(plain_key(modules, name), True)) for name, each in modules.named_modules())
    load_plain_state(modules, weights["state"])
    Snapshot(weights["hooked"]).restore(self_saving_modules(modules))
    context.state.attributes.load(weights.get("attributes", []), Kind.LEARNT)
    for name, parameter in modules.named_parameters():
        parameter.requires_grad_(saved["trainable"].get(plain_key(modules, name), parameter.requires_grad))
    context.state.transaction.expect_changes()


def _compare_losses(context: RunContext, step: FailedStep) -> bool:
    """An alarm on finite values builds up over many steps, so one step can only show that its loss is unchanged."""
    losses = trace_step(context, step).losses
    reproduced = len(losses) == len(step.losses) and all(
        math.isclose(now, then, rel_tol=1e-3) for now, then in zip(losses, step.losses, strict=True)
    )
    now, then = (", ".join(f"{loss:.6g}" for loss in each) for each in (losses, step.losses))
    print(f"The loss is {now}, and was {then} in the run.")
    if not reproduced and step.window.rng is None:
        print("The step's random state was not kept, so dropout and the like drew other numbers.")
    print("Reproduced." if reproduced else "Not reproduced.")
    return reproduced


def _exit(status: int) -> NoReturn:
    if _OUTCOME not in os.environ:
        raise SystemExit(status)
    Path(os.environ[_OUTCOME]).write_text(str(status))
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    # An exception would run the script's handlers, which may well save the incident's weights over good ones.
    os._exit(status)
