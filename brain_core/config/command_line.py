"""A training script's command line: a hparams file, overrides, ``--help`` and ``--print_hparams``."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from brain_core.config.errors import HparamsError
from brain_core.config.nodes import Node
from brain_core.config.overrides import NO_VALUE
from brain_core.config.writing import inline
from brain_core.options import OPTION_FIELDS
from brain_core.parts import OBJECT_KEYS


@dataclasses.dataclass
class CommandLine:
    file: Path | None = None
    overrides: dict[str, Any] = dataclasses.field(default_factory=dict)
    help: bool = False
    print_hparams: bool = False


def parse_command_line(argv: Sequence[str]) -> CommandLine:
    """Split the arguments. Values stay text, since only the file knows their types."""
    command = CommandLine()
    flags: list[tuple[str, Any]] = []
    separate: list[int] = []  # the flags whose value is a word of its own
    words: list[str] = []
    for argument in argv:
        waiting = bool(flags) and flags[-1][1] is None
        if waiting and not argument.startswith("--"):
            flags[-1] = (flags[-1][0], argument)
            separate.append(len(flags) - 1)
            continue
        if waiting:
            flags[-1] = (flags[-1][0], NO_VALUE)
        if argument in ("--help", "-h"):
            command.help = True
        elif argument == "--print_hparams":
            command.print_hparams = True
        elif not argument.startswith("--"):
            words.append(argument)
        elif argument != "--":
            key, equals, value = argument[2:].partition("=")
            flags.append((key, value if equals else None))
    if not words and (index := _flag_before_file(flags, separate)) is not None:
        words.append(flags[index][1])
        flags[index] = (flags[index][0], NO_VALUE)
    if words:
        file = next((word for word in words if _is_yaml(word)), words[0])
        words.remove(file)
        command.file = Path(file)
    if words:
        raise HparamsError(
            f"{words[0]}: this is neither a flag nor its value. Give one hparams file, write overrides as "
            "--key value, and put a value with spaces in quotes."
        )
    if command.file is None and not command.help:
        raise HparamsError(f"no hparams file was given. {_usage()}")
    for key, value in flags:
        command.overrides.pop(key, None)
        command.overrides[key] = NO_VALUE if value is None else value
    return command


def _is_yaml(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml"))


def _flag_before_file(flags: list[tuple[str, Any]], separate: list[int]) -> int | None:
    """Find the flag that took the hparams file for its value, as in ``--debug task.yaml``."""
    found = [index for index in separate if _is_yaml(flags[index][1]) or os.path.isfile(flags[index][1])]

    def likelihood(index: int) -> tuple[bool, bool]:
        key, value = flags[index]
        return key in OPTION_FIELDS and OPTION_FIELDS[key].metadata["kind"] is bool, _is_yaml(value)

    return max(found, key=likelihood, default=None)


def _usage() -> str:
    return f"usage: {Path(sys.argv[0]).name} HPARAMS.yaml [--key value ...] [--print_hparams] [--help]"


def format_help(written: Node | None) -> str:
    """The run options and the file's own keys, each with the value that it has now."""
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
    lines += [
        "",
        "objects that need no key in the file:",
        "  " + " ".join(f"--{key}" for key in OBJECT_KEYS),
        "",
    ]
    if written is None:
        return "\n".join([*lines, "Name a hparams file to see its keys too.", ""])
    own = [name for name in nodes if name not in OPTION_FIELDS and not name.startswith("__")]
    lines += ["keys of the file:", *(f"  --{name} {inline(nodes[name], 100)}" for name in own), ""]
    return "\n".join(lines)
