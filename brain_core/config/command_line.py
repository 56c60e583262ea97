"""A training script's command line: a hparams file, overrides, ``--help`` and ``--print_hparams``."""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brain_core.config.errors import HparamsError
from brain_core.config.nodes import Node
from brain_core.config.overrides import NO_VALUE
from brain_core.config.withholding import blank_secrets
from brain_core.config.writing import inline
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS
from brain_core.parts import OBJECT_KEYS
from brain_core.redaction import WITHHELD, redact, remember_flag


@dataclasses.dataclass
class CommandLine:
    file: Path | None = None
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    help: bool = False
    print_hparams: bool = False


def parse_command_line(argv: Sequence[str]) -> CommandLine:
    """Split the arguments. Values stay text, since only the file knows their types."""
    command = CommandLine()
    arguments = [argument for argument in argv if argument != "--"]
    if (index := _place_of_file(arguments)) is not None:
        command.file = Path(arguments.pop(index))
    flags: list[tuple[str, list[str]]] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument == "--help" or (argument == "-h" and not _awaits_value(before)):
            command.help = True
        elif argument == "--print_hparams":
            command.print_hparams = True
        elif argument.startswith("--"):
            key, *words = argument[2:].split("=", 1)
            flags.append((key, words))
        elif _awaits_value(before) or (flags and not re.fullmatch(r"[\w.]+=[^\])}]*", argument)):
            flags[-1][1].append(argument)
        else:
            raise HparamsError(f"{argument}: this is neither a flag nor its value. Write overrides as --key value.")
    if command.file is None and not command.help:
        raise HparamsError(f"no hparams file was given. {_usage()}")
    for key, words in flags:
        command.overrides.pop(key, None)
        command.overrides[key] = value = " ".join(filter(None, words)) if words else NO_VALUE
        if value == WITHHELD:
            raise HparamsError(f"--{key}: a run's record holds no secrets. Put the value in place of {WITHHELD}.")
        remember_flag(key, value if isinstance(value, str) else "")
        if len(words) > 1 and not str(value).endswith(("]", ")", "}")):
            logger.warning("--%s takes the words %r as one value. If you mean that, put it in quotes.", key, value)
    return command


def _awaits_value(argument: str) -> bool:
    return argument.startswith("--") and "=" not in argument and argument not in ("--help", "--print_hparams")


def _place_of_file(arguments: list[str]) -> int | None:
    """The file may stand anywhere, even where a value could, as in ``--debug task.yaml``."""
    likelihoods = {}
    for index, (before, word) in enumerate(zip(["", *arguments], arguments, strict=False)):
        is_yaml = word.lower().endswith((".yaml", ".yml"))
        is_free = not _awaits_value(before)
        is_file = is_yaml or (os.path.exists(word) and not os.path.isdir(word))
        if not word.startswith("--") and word != "-h" and (is_file or is_free):
            after_switch = before[2:] in OPTION_FIELDS and OPTION_FIELDS[before[2:]].metadata["kind"] is bool
            likelihoods[index] = is_file or not index, is_free, after_switch, is_yaml
    return max(likelihoods, key=likelihoods.__getitem__, default=None)


def _usage() -> str:
    return f"usage: {Path(sys.argv[0]).name} HPARAMS.yaml [--key value ...] [--print_hparams] [--help]"


def format_help(written: Node | None) -> str:
    """The run options and the file's own keys, each with the value that it has now. Secrets are blanked."""
    if written:
        blank_secrets(written)
    nodes = written.children if written else {}
    lines = [
        _usage(),
        "",
        "Any key can be set with --key value or --key=value, and a nested one with --key.inner value.",
        "--print_hparams shows the resolved file and builds nothing.",
        "",
        "run options:",
    ]
    for name, field in OPTION_FIELDS.items():
        value = inline(nodes.get(name) or Node(field.default, ""), 60)
        lines.append(f"  {f'--{name} {value}':<34}  {field.metadata['help']}")
    lines += ["", "objects that need no key in the file:", "  " + " ".join(f"--{key}" for key in OBJECT_KEYS), ""]
    if written is None:
        return "\n".join([*lines, "Name a hparams file to see its keys too.", ""])
    own = [name for name in nodes if name not in OPTION_FIELDS and not name.startswith("__")]
    lines += ["keys of the file:", *(f"  --{name} {inline(nodes[name], 100)}" for name in own), ""]
    return redact("\n".join(lines))
