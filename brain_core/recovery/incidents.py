"""The bundle that an alarm leaves in the output folder. Its format is private."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import json
import multiprocessing
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from brain_core.checkpoints.finiteness import numbers_of
from brain_core.checkpoints.folders import move
from brain_core.checkpoints.hooks import find_save_hook
from brain_core.checkpoints.wrappers import plain_key, plain_state
from brain_core.context import RunContext
from brain_core.data.view import BatchView
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.group import rank, working_alone
from brain_core.distributed.shards import is_sharded, joined
from brain_core.diversion import own_folder
from brain_core.records import StepRecord
from brain_core.recovery.diagnosis import Diagnosis, FailedStep, attempt, first_failure, nonfinite_optimizer_state
from brain_core.recovery.lockstep import in_lockstep
from brain_core.recovery.rerun import SavedWindow
from brain_core.redaction import WITHHELD, redact, redact_arguments
from brain_core.state.discovery import Kind
from brain_core.state.snapshot import Snapshot

FORMAT = 2
INDEX = "incident.json"
WEIGHTS = "weights.pt"
STEP = "step.pt"
#: The environment variable that holds the path of the bundle to replay.
BUNDLE = "BRAIN_CORE_REPLAY"
_DIAGNOSIS = "diagnosis.txt"
_KEPT = 5
_NAME = re.compile(r"(\d+)-step-\d+")

_fits: collections.Counter[str] = collections.Counter()
try:  # A script may change its directory later on, and its arguments are relative to this one.
    _first_directory = os.getcwd()
except OSError:
    _first_directory = os.curdir


class Incidents:
    """Writes one Brain's bundles in its output folder, if it has one."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._fit = ("", 0)

    def count_fit(self) -> tuple[str, int]:
        """Identify this call of ``fit`` within the process: by the Brain's class and modules, and then by number."""
        run = self._context.brain
        kind = f"{type(run).__name__}({', '.join(run.modules)})"
        _fits[kind] += 1
        self._fit = kind, _fits[kind]
        return self._fit

    def write(self, step: FailedStep | None, diagnosis: Diagnosis, message: str) -> str:
        """Write the bundle, and return lines that tell the user of it. Every rank must call this.

        The rank that is blamed writes it, since the fault may be in that rank's copy of the weights alone.

        Sharded weights are joined in that rank's main memory.
        """
        if (folder := own_folder(self._context.folder)) is None:
            return ""
        context = self._context
        mesh = context.mesh
        modules = context.modules
        writes = mesh.rank == diagnosis.rank

        def write() -> str:
            with in_lockstep(mesh):
                whole = _whole_state(modules, keep=writes)
            if not writes:
                return ""
            index = {
                "format": FORMAT,
                "arguments": _arguments(),
                "directory": _first_directory,
                "fit": self._fit,
                "place": diagnosis.place,
                "recent": [dataclasses.asdict(record) for record in context.guards.recent],
            }
            texts = {INDEX: json.dumps(index, indent=1), _DIAGNOSIS: f"{redact(message)}\n"}
            with working_alone():
                weights = {"state": whole, "hooked": Snapshot.take(self_saving_modules(modules)).states}
                weights["attributes"] = context.state.attributes.changes(Kind.LEARNT)
                objects = {STEP: _circumstances(context, step), WEIGHTS: weights}
            return _instructions(_store(folder / "incidents", context.counters.global_step, texts, objects))

        notes = gather_from_ranks(attempt(write))
        failure = first_failure(notes)
        return f"\nThe incident could not be saved ({failure})." if failure else f"\n{notes[diagnosis.rank]}"


def read_index(bundle: Path) -> dict[str, Any]:
    """What a bundle says of itself. Reading it runs no code."""
    try:
        index = json.loads((bundle / INDEX).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{bundle} is not an incident ({error}). Give one of the folders in OUTPUT_FOLDER/incidents."
        ) from None
    if not isinstance(index, dict) or index.get("format") not in range(1, FORMAT + 1):
        raise ValueError(f"{bundle} was written by a later version of brain_core. Replay it with that version.")
    return index


def failed_step(saved: dict[str, Any]) -> FailedStep | None:
    """The step in what a bundle's ``step.pt`` holds, if its alarm came from one."""
    if (step := saved["step"]) is None:
        return None
    fields = {name: step[name] for name in ("batches", "weights", "rng", "size", "divisor", "updates")}
    window = SavedWindow(last_batch=saved["counters"]["step"], **fields)
    return FailedStep(StepRecord(**step["record"]), window, step["pristine"], step["losses"])


def withheld_flags(arguments: list[str]) -> dict[int, str]:
    """The index of each secret in a recorded command line, with its flag, or an empty string if it follows none."""
    flags = {}
    for place, word in enumerate(arguments):
        if word.endswith(WITHHELD):
            flag = arguments[place - 1] if word == WITHHELD else word.partition("=")[0]
            flags[place] = flag if re.fullmatch(r"--[^=]+", flag) else ""
    return flags


def self_saving_modules(modules: Any) -> dict[str, Any]:
    """The modules that keep state outside their state dict, as SpeechBrain's normalisers do."""
    return {plain_key(modules, name): module for name, module in modules.named_modules() if find_save_hook(module)}


def how_to_replay_by_hand(bundle: Path) -> str:
    """For a run without a script."""
    return f"set os.environ[{BUNDLE!r}] = {str(bundle)!r}, build the Brain again and call its fit"


def _whole_state(modules: Any, *, keep: bool) -> Any:
    """The modules' state, with shards joined one tensor at a time, so that one process can load it."""
    state = plain_state(modules)
    for key, value in state.items():
        if is_sharded(value):
            whole = joined(value)
            state[key] = whole.to("cpu", copy=True) if keep else None
    return state


def _circumstances(context: RunContext, step: FailedStep | None) -> dict[str, Any]:
    modules = context.modules
    suspect = {} if step else nonfinite_optimizer_state(modules, context.optimizers.named)
    return {
        "step": step and _as_plain(step),
        "optimizer_state": {name: numbers_of(tensor) for name, tensor in suspect.items()},
        "counters": {**context.counters.state_dict(), "step": context.loop.frame.step},
        "epoch": context.loop.position.epoch,
        "training": {plain_key(modules, name): module.training for name, module in modules.named_modules()},
        "trainable": {plain_key(modules, name): each.requires_grad for name, each in modules.named_parameters()},
    }


def _as_plain(step: FailedStep) -> dict[str, Any]:
    """Stored data names none of our classes."""
    window = {**vars(step.window), "batches": [BatchView(batch).copy() for batch in step.window.batches]}
    return {**window, "record": dataclasses.asdict(step.record), "pristine": step.pristine, "losses": step.losses}


def _store(folder: Path, step: int, texts: dict[str, str], objects: dict[str, Any]) -> Path:
    """Add a whole bundle or none, and then keep the first and the latest: the first is often the cause of the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = sorted((int(match[1]), path) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name)))
    for _, path in earlier:  # A run that was killed after the alarm has met it again.
        if path.name.endswith(f"-step-{step}") and _has_texts(path, texts):
            return path.absolute()
    bundle = folder.absolute() / f"{earlier[-1][0] + 1 if earlier else 1:03}-step-{step}"
    draft = folder / ".draft"
    remove = functools.partial(shutil.rmtree, ignore_errors=True)
    try:
        remove(draft)
        draft.mkdir(0o700)  # A bundle holds raw examples, so it is for its owner alone, wherever it is copied to.
        for name in (*texts, *objects):
            (draft / name).touch(0o600)
        for name, text in texts.items():
            (draft / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, value in objects.items():
            with (draft / name).open("wb") as file:  # Through a Python file, a failed write says why.
                torch.save(value, file)
        move(draft, bundle)
    finally:
        remove(draft)
    for _, path in earlier[1 : 2 - _KEPT]:
        remove(path)
    return bundle


def _has_texts(bundle: Path, texts: dict[str, str]) -> bool:
    """Whether the bundle tells of the same command and diagnosis, with the same loss and norm in its last step."""

    def gist(index: dict[str, Any]) -> str:
        return repr([index["arguments"], index["directory"], index["place"], index["recent"][-1:]])

    with contextlib.suppress(OSError, ValueError, KeyError):
        is_same = (bundle / _DIAGNOSIS).read_text("utf-8") == texts[_DIAGNOSIS]
        return is_same and gist(read_index(bundle)) == gist(json.loads(texts[INDEX]))
    return False


def _arguments() -> list[str] | None:
    """What followed the interpreter on the command line, if that would lead a new process here."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_script = script and os.path.isfile(script) and multiprocessing.parent_process() is None
    return redact_arguments(sys.orig_argv[1:]) if is_script and "ipykernel" not in sys.modules else None


def _instructions(bundle: Path) -> str:
    saved = f"Rank {rank()} has saved the incident." if rank() else "The incident is saved."
    if (arguments := _arguments()) is None:
        return f"{saved} This run has no script to start, so to replay it, {how_to_replay_by_hand(bundle)}."
    # This interpreter has brain_core, whereas `brain-core` may not be on the path.
    command = [sys.executable, "-m", "brain_core", "replay", str(bundle)]
    command += [word for flag in withheld_flags(arguments).values() if flag for word in (flag, "VALUE")]
    quoted = subprocess.list2cmdline(command) if sys.platform == "win32" else shlex.join(command)
    return f"{saved} Replay it with:\n    {quoted}"
