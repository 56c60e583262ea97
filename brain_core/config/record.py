"""The record of a start in the output folder: all that it takes to run it again."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from brain_core import withdrawal
from brain_core.checkpoints.lock import METRICS_LOCK, exclusively, is_held
from brain_core.config.errors import HparamsError
from brain_core.config.nodes import Node
from brain_core.config.parsing import parse_file
from brain_core.config.withholding import Withholding, blank_secrets
from brain_core.config.writing import dump, inline
from brain_core.diversion import new_numbered_folder
from brain_core.logs import logger
from brain_core.redaction import redact_arguments, redact_remembered

HPARAMS = "hyperparams.yaml"
_COMMAND = "command.txt"
_LOG = "log.txt"
_LOCK = ".record.lock"
_ENCODING = ("utf-8", "surrogateescape")  # Any bytes come back as they were.


def folder_remover(folder: Path) -> Callable[[], None]:
    """A function that takes the folder away again, with its empty parents, if it does not exist yet."""
    folder = folder.resolve()
    new = [path for path in (folder, *folder.parents) if not os.path.exists(path)]

    def remove() -> None:
        if new and not os.path.exists(folder / HPARAMS):  # A record there would be another run's.
            shutil.rmtree(folder, ignore_errors=True)
            for parent in new[1:]:
                with contextlib.suppress(OSError):
                    parent.rmdir()

    return remove


def write_record(
    folder: Path,
    withholding: Withholding,
    argv: Sequence[str],
    open_log: Callable[[Path], None],
    held: contextlib.ExitStack,
    *,
    trains: bool,
) -> None:
    """Write the record, and keep the one that it replaces under ``history``.

    Args:
        held: Gets the lock on the record, which the caller holds for as long as the run lives.
        trains: False for a start that only tests or debugs. Its record replaces none, and goes to ``history`` itself.
    """
    script = Path(sys.argv[0])
    root = withholding.record()
    texts = {HPARAMS: dump(root), _COMMAND: _command(argv), "environment.txt": _environment(script)}
    if script.is_file():
        texts[script.name] = redact_remembered(script.read_bytes().decode(*_ENCODING))
    files = {name: text.encode(*_ENCODING) for name, text in texts.items()}
    # A script that does not call start_experiment holds only the lock on the metrics.
    is_live = not held.enter_context(exclusively(folder / _LOCK)) or is_held(folder / METRICS_LOCK)
    folder = new_numbered_folder(folder / "history") if is_live else folder
    open_log(folder / _LOG)
    if is_live:
        logger.warning("Another run is live in this output folder. This start's record and log go to %s.", folder)
    elif not trains and (folder / HPARAMS).exists():
        folder = new_numbered_folder(folder / "history")
    elif earlier := [folder / name for name in files if (folder / name).exists()]:
        entry = new_numbered_folder(folder / "history")
        keys = {place.parent.child_key(place.key) for place in withholding.withheld}
        for path in earlier:  # The hparams come first, and show which other texts are secrets.
            _archive(path, entry / path.name, keys)
        logger.info("The record of the earlier start is now in %s. %s", entry, _changes(entry / HPARAMS, root))
        withdrawal.offer(functools.partial(_swap, folder, entry, [path.name for path in earlier]))
        held.callback(withdrawal.offer, None)
    for name, content in files.items():
        path = folder / name
        draft = folder / f".{name}.{os.getpid()}"
        if not (path.exists() and path.read_bytes() == content):
            draft.write_bytes(content)
            draft.replace(path)


def _swap(folder: Path, entry: Path, names: Sequence[str]) -> None:
    """Exchange the folder's record with the one in that entry of ``history``."""
    for name in names:
        own = (folder / name).read_bytes()
        if own != (entry / name).read_bytes():
            (entry / name).replace(folder / name)
            (entry / name).write_bytes(own)
    logger.info("The record of this start has changed places with the one in %s.", entry)


def _archive(path: Path, target: Path, secret_keys: set[str]) -> None:
    """Copy a file of an earlier record. One that a user has edited, or an older release wrote, may hold secrets."""
    text = path.read_bytes().decode(*_ENCODING)
    try:
        if path.name == HPARAMS:
            text = _hparams_without_secrets(path, secret_keys) or text
        elif path.name == _COMMAND:
            words = shlex.split(text)
            if (shown := redact_arguments(words)) != words:
                text = f"{shlex.join(shown[:2])}\n{shlex.join(shown[2:])}\n"  # The first line is a cd.
        else:
            text = redact_remembered(text)
    except ValueError:  # Its secrets cannot be found in a file that cannot be parsed.
        target.touch(0o600)
    target.write_bytes(text.encode(*_ENCODING))


def _hparams_without_secrets(path: Path, secret_keys: set[str]) -> str | None:
    root = parse_file(path)
    if not blank_secrets(root, secret_keys):
        return None
    for parent in root.walk():  # An alias becomes the node that it stands for, which `dump` writes as an alias.
        for key, node in parent.children.items():
            if isinstance(node.value, Node):
                parent.value[key] = node.value
    return dump(root)


def _changes(earlier: Path, root: Node) -> str:
    try:
        changes = list(_differences(parse_file(earlier), root, ""))
    except HparamsError:
        return "Its values could not be read."
    return "\n  ".join(["Values that changed:", *changes]) if changes else "No value changed."


def _differences(old: Node | None, new: Node | None, key: str) -> Iterator[str]:
    if old and isinstance(old.value, Node):
        # An alias repeats an earlier value, whose changes have been listed under its first key.
        if new and not new.is_scalar and new.key == old.value.key != key:
            return
        old = old.value
    if old and new and old.tag == new.tag and _have_same_shape(old, new):
        for name in old.children | new.children:
            inner = f"{key}.{name}" if key else str(name)
            yield from _differences(old.children.get(name), new.children.get(name), inner)
    elif not old or not new or inline(old) != inline(new):
        before, after = (inline(node, 200) if node else "(not set)" for node in (old, new))
        yield f"{key}: {before} -> {after}"


def _have_same_shape(old: Node, new: Node) -> bool:
    if isinstance(old.value, list) and isinstance(new.value, list):
        return len(old.value) == len(new.value)
    return isinstance(old.value, dict) and isinstance(new.value, dict)


def _command(argv: Sequence[str]) -> str:
    # The original keeps the interpreter's own flags, such as the -m of `python -m package.train`.
    original = len(sys.orig_argv) > len(argv) and sys.orig_argv[-len(argv) :] == list(argv)
    words = sys.orig_argv[1:] if original else [sys.argv[0], *argv]
    return f"cd {shlex.quote(os.getcwd())}\n{shlex.join([sys.executable, *redact_arguments(words)])}\n"


def _environment(script: Path) -> str:
    found = (distribution.metadata for distribution in importlib.metadata.distributions())
    packages = {f"{package['Name']}=={package['Version']}" for package in found if "Name" in package}
    lines = [
        f"# Python {platform.python_version()} on {platform.platform()}",
        f"# git commit: {_git_commit(script.parent if script.is_file() else Path())}",
        f"# processes: {os.environ.get('WORLD_SIZE', '1')}",
        *sorted(packages, key=str.lower),
    ]
    return "\n".join(lines) + "\n"


def _git_commit(folder: Path) -> str:
    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()

    try:
        commit = git("rev-parse", "HEAD")
        return commit + (" with uncommitted changes" if git("status", "--porcelain", "-uno") else "")
    except (OSError, subprocess.SubprocessError):
        return "none"
