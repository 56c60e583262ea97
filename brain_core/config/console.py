"""Logging to the console, around progress bars, and the copy of the console in ``log.txt``."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from brain_core.distributed.group import is_main, rank
from brain_core.redaction import redact

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


class _ConsoleHandler(logging.Handler):
    """Writes above the progress bars, to whatever ``sys.stderr`` is at the time."""

    def __init__(self) -> None:
        super().__init__()
        self._process = os.getpid()
        self.setFormatter(logging.Formatter("%(asctime)s %(label)s%(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            level = "" if record.levelno == logging.INFO else f"{record.levelname}: "
            record.label = level if is_main() else f"[rank {rank()}] {level}"
            line = self.format(record) + "\n"
            if os.getpid() == self._process:
                tqdm.write(line, file=sys.stderr, end="")
            else:  # A forked worker must not redraw its parent's bars, nor wait for their lock.
                sys.stderr.write(line)
        except Exception:
            self.handleError(record)


def _console_handlers() -> list[Any]:
    """The root logger's handlers that the user has pointed at the console."""
    streams = (sys.stdout, sys.stderr)
    return [handler for handler in logging.root.handlers if getattr(handler, "stream", None) in streams]


def set_up_logging() -> None:
    """Show INFO messages, other than those of other libraries. A console handler or a lower level that is set stays."""
    root = logging.root
    if not _console_handlers() and not any(isinstance(handler, _ConsoleHandler) for handler in root.handlers):
        root.addHandler(_ConsoleHandler())
    if root.level > logging.INFO:
        root.setLevel(logging.INFO)
        for handler in root.handlers:
            handler.addFilter(_is_wanted)


def _is_wanted(record: logging.LogRecord) -> bool:
    """SpeechBrain's recipes print their results through its logger, and a level that is set on one is meant."""
    package = record.name.partition(".")[0]
    if record.levelno != logging.INFO or package in ("brain_core", "speechbrain") or logging.getLogger(package).level:
        return True
    return {"site-packages", "dist-packages"}.isdisjoint(Path(record.pathname).parts)


class ConsoleCopy:
    """Copies the lines of ``sys.stdout`` and ``sys.stderr``. It holds them in memory until it has a file.

    The copy leaves out secrets, whoever prints them.
    """

    def __init__(self) -> None:
        self._held: list[str] = []
        self._descriptor: int | None = None
        self._tees = (_Tee(sys.stdout, self), _Tee(sys.stderr, self))
        for tee in self._tees:
            for handler in _console_handlers():
                if handler.stream is tee.stream:
                    with contextlib.suppress(AttributeError):  # Some handlers look their stream up each time.
                        handler.stream = tee
        sys.stdout, sys.stderr = self._tees
        atexit.register(self._finish_lines)

    def open(self, path: Path, heading: str) -> None:
        """Append to the file from now on."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.write("".join([heading, *self._held]))
        self._held.clear()

    def write(self, lines: str) -> None:
        if self._descriptor is None:
            self._held.append(lines)
            return
        # One unbuffered append needs no lock, so forked workers and signal handlers can print too.
        with contextlib.suppress(OSError):  # A full disk must not turn every print into a crash.
            os.write(self._descriptor, redact(lines).encode("utf-8", "backslashreplace"))

    def _finish_lines(self) -> None:
        for tee in self._tees:
            tee.finish_line()

    def close(self) -> None:
        self._finish_lines()
        atexit.unregister(self._finish_lines)
        for name, tee in zip(("stdout", "stderr"), self._tees, strict=True):
            tee.copy = None
            if getattr(sys, name) is tee:
                setattr(sys, name, tee.stream)
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is tee:
                    handler.stream = tee.stream
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


class _Tee:
    """Stands in for a console stream, ``isatty`` and ``fileno`` included, and copies its finished lines."""

    def __init__(self, stream: TextIO, copy: ConsoleCopy) -> None:
        self.stream = stream
        self.copy: ConsoleCopy | None = copy
        self._line = ""
        self._redrawing = False
        self._process = os.getpid()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stream"), name)

    def write(self, text: str) -> int:
        if isinstance(text, str):  # Libraries probe a stream with bytes.
            self._take(_TERMINAL_CODE.sub("", text).replace("\r\n", "\n"))
        return self.stream.write(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def finish_line(self) -> None:
        self._take("\n" if self._line else "")

    def _take(self, text: str) -> None:
        if self._process != os.getpid():  # The unfinished line is the parent's to write.
            self._process = os.getpid()
            self._line = ""
        *finished, rest = (self._line + text).split("\n")
        self._line = ""
        for line in finished:
            line = line.rpartition("\r")[2]
            # Bars move between their rows with empty lines.
            if self.copy and (line or not self._redrawing):
                self.copy.write(line + "\n")
                self._redrawing = False
        if "\r" in rest:
            self._redrawing = True
        else:
            self._line = rest
