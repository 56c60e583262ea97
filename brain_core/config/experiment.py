"""Start a run from its command line."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from brain_core.config.command_line import format_help, parse_command_line
from brain_core.config.console import ConsoleCopy, set_up_logging
from brain_core.config.document import Document
from brain_core.config.errors import HparamsError
from brain_core.config.mistakes import exit_on_mistake
from brain_core.config.overrides import apply_overrides
from brain_core.config.parsing import parse_file
from brain_core.config.record import folder_remover, write_record
from brain_core.config.writing import dump
from brain_core.distributed.group import ddp_init_group, is_main, launched
from brain_core.options import RunOptions
from brain_core.parts import OBJECT_KEYS, read_parts
from brain_core.redaction import redact_arguments

# The console's copy and the record's lock, which last until the process ends or starts another experiment.
_experiment = contextlib.ExitStack()


def start_experiment(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Read the command line, join the process group, build the hparams and write the run's record.

    The command line is a YAML file with ``--key value`` overrides. Run options are keys like any other.
    A mistake in either prints one message and exits with status 2, leaving no output folder. If the file
    has a whole number under ``seed``, every random number generator is seeded before objects are built.

    Args:
        argv: The arguments, without the script's name. By default, those of this process.
    """
    if isinstance(argv, str):
        raise TypeError("argv must be a list of arguments, as in ['task.yaml', '--lr', '0.1'].")
    arguments = [str(argument) for argument in (sys.argv[1:] if argv is None else argv)]
    _experiment.close()
    set_up_logging()

    with contextlib.ExitStack() as on_failure:
        console = ConsoleCopy()  # Begun at once, so that the log also gets the warnings about the file.
        _experiment.callback(console.close)
        on_failure.callback(_experiment.close)
        with exit_on_mistake():
            document = _read(arguments)
            options = document.run_options()
            _join_ranks(document, options)
        writes = options.get("output_folder") and is_main() and "BRAIN_CORE_REPLAY" not in os.environ
        folder = Path(options["output_folder"]) if writes else None
        with exit_on_mistake(), _writing(document):
            if folder:
                on_failure.callback(folder_remover(folder))
                on_failure.callback(_experiment.close)  # First: on Windows an open log cannot be removed.
                folder.mkdir(parents=True, exist_ok=True)
            else:
                console.close()
        with exit_on_mistake():
            hparams = document.build()
            _check_objects(document, hparams)
        # The record comes last, so that a start that fails leaves an earlier run's folder as it was.
        with exit_on_mistake(), _writing(document):
            if folder:
                open_log = functools.partial(console.open, heading=_heading(arguments))
                given = RunOptions(**options)
                trains = not (given.test_only or given.is_throwaway)
                write_record(folder, document.withholding, arguments, open_log, _experiment, trains=trains)
        on_failure.pop_all()
    return hparams


def _join_ranks(document: Document, options: dict[str, Any]) -> None:
    backend = options.get("distributed_backend")
    if backend and launched() and not torch.distributed.is_backend_available(backend):
        node = document.root.children["distributed_backend"]
        raise node.error(f"this build of torch has no backend {backend}. Leave it unset, or use gloo.")
    ddp_init_group(options)


def _check_objects(document: Document, hparams: dict[str, Any]) -> None:
    """Refuse now, with its line, what the Brain would refuse later with a traceback."""
    for key in OBJECT_KEYS:
        try:
            read_parts({key: hparams.get(key)})
        except TypeError as error:
            raise HparamsError(f"{document.root.children[key].origin}: {error}") from None


def _read(arguments: list[str]) -> Document:
    command = parse_command_line(arguments)
    if command.file is None:
        _show(format_help(None))
    written = parse_file(command.file)
    apply_overrides(written, command.overrides, flags=True)
    if command.help:
        _show(format_help(written))
    document = Document(written)
    document.run_options(build=False)
    if command.print_hparams:
        _show(dump(document.withholding.record()))
    return document


def _show(text: str) -> NoReturn:
    if is_main():
        # What the console cannot show is in double quotes, where YAML reads these escapes.
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
    raise SystemExit(0)


@contextlib.contextmanager
def _writing(document: Document) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # The latter is for a name that the file system cannot hold.
        node = document.root.children["output_folder"]
        raise node.error(f"cannot write there ({error}). Choose another folder.") from None


def _heading(arguments: list[str]) -> str:
    command = shlex.join(redact_arguments([sys.argv[0], *arguments]))
    return f"=== {datetime.datetime.now():%Y-%m-%d %H:%M:%S} {command}\n"
