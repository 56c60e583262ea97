"""Finding things in the user's own code: the line that a call came from, and whether a name is ever used."""

from __future__ import annotations

import inspect
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FunctionType

import torch

from brain_core.interception import users_methods

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_OURS = Path(__file__).parents[1]
_FRAMEWORKS = (f"{_OURS}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}")
_STANDARD_LIBRARY = f"{Path(os.__file__).parent}{os.sep}"
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")
# Attributes that hold a network which is meant to stay as it is.
_NOT_TRAINED = re.compile(
    r"(?<![a-z])(teacher|target|ema|momentum|ref|reference|frozen|perceptual|lpips|vgg)"
    r"(?![a-z]|_(proj|emb|head|linear|fc|out))"
)


def is_framework(file: str) -> bool:
    """Whether the file is torch's or ours."""
    return file.startswith(_FRAMEWORKS)


def place_in(stack: Iterable[str]) -> str:
    """The innermost line of the user's in a formatted stack, as `` at file:line (`code`)``, or else nothing.

    A library's line is taken only if the user has none inside the Brain's step.
    """
    frames: list[tuple[str, ...]] = []
    for match in filter(None, map(_FRAME.search, stack)):
        if match[1] == str(_OURS / "brain.py"):
            frames.clear()
        elif not is_framework(match[1]) and not _is_standard(match[1]):
            frames.append(match.groups())
    if not frames:
        return ""
    file, line, code = next((each for each in reversed(frames) if not _PACKAGES.search(each[0])), frames[-1])
    return f" at {file}:{line} (`{code}`)" if code else f" at {file}:{line}"


def present_place() -> str:
    """:func:`place_in` for the calls that are under way."""
    return place_in(traceback.format_stack())


def source_of(function: FunctionType) -> str:
    """Its text, or nothing if that was never in a file."""
    try:
        return inspect.getsource(function)
    except OSError:
        return ""


def may_be_used(name: str, owners: Iterable[object], *, by_neighbours: bool = False) -> bool:
    """Whether the user's code reads the name as an attribute or a key, or cannot be read itself.

    That code is the files of the objects' methods and of the callers. Their neighbours are the modules that have been
    imported from their folders.
    """
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    files = {file for file in callers if os.path.isfile(file) and not (_PACKAGES.search(file) or _is_standard(file))}
    files |= {method.__code__.co_filename for owner in owners for method in users_methods(owner)}
    files = {file for file in files if not is_framework(file)}
    if by_neighbours:
        files |= _neighbours_of(files)
    word = re.escape(name)
    use = re.compile(rf"""(\.{word}\b|\[["']{word}["']\])(?!\s*=[^=])|(get|pop|attr)\(([\w.]+, *)?["']{word}["']""")
    texts = {file: "".join(linecache.getlines(file)) for file in files}
    return any(use.search(text) if text else not os.path.isfile(file) for file, text in texts.items())


def _neighbours_of(files: set[str]) -> set[str]:
    folders = tuple(f"{Path(file).absolute().parent}{os.sep}" for file in files if not _PACKAGES.search(file))
    imported = (str(getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    beside = (file for file in imported if file.startswith(folders) and file.endswith(".py"))
    return {file for file in beside if not (_PACKAGES.search(file) or _is_standard(file) or is_framework(file))}


def _is_standard(file: str) -> bool:
    return file.startswith(_STANDARD_LIBRARY) and not _PACKAGES.search(file)


def names_a_fixed_network(name: str) -> bool:
    """Whether a weight's path has a word such as ``teacher`` in it."""
    return bool(_NOT_TRAINED.search(name.lower()))
