"""The table of programs, and the decorator that fills it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from brain_core import Brain, seed_everything

Program = Callable[[dict[str, Any], bool], Brain]


class Mistake(NamedTuple):
    """A program, and the finding that it deserves unless it is run with ``fixed=True``."""

    program: Program
    finding: str


MISTAKES: dict[str, Mistake] = {}


def mistake(finding: str) -> Callable[[Program], Program]:
    """Register a program under its function's name, and have each of its runs start from the same seed."""

    def register(program: Program) -> Program:
        @functools.wraps(program)
        def seeded(settings: dict[str, Any], fixed: bool) -> Brain:
            seed_everything(0)
            return program(settings, fixed)

        if program.__name__ in MISTAKES:
            raise ValueError(f"Two programs are named {program.__name__}. Rename one.")
        MISTAKES[program.__name__] = Mistake(seeded, finding)
        return seeded

    return register
