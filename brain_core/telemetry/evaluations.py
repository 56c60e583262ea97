"""Keeping the results of several evaluations at one step, which share one row of metrics."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

#: A test metric's name: its stage, the number of its evaluation if it has one, and the rest.
TEST_NAME = re.compile(r"(test/(?:in_fit/)?)(?:eval_(\d+)/)?(.+)", re.DOTALL)


class Evaluations:
    """The results at one step. Once two differ, each is also given a number: ``test/eval_2/loss``.

    The plain names, as ``test/loss``, hold the latest values. A result that repeats an earlier one gets no number,
    so the same command again adds nothing.

    Args:
        row: What is recorded for this step already.
    """

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.step: int = row["step"]
        by_number: dict[str, dict[int, dict[str, float]]] = {}
        for name, value in row.items():
            if parts := TEST_NAME.fullmatch(name):
                by_number.setdefault(parts[1], {}).setdefault(int(parts[2] or 0), {})[parts[3]] = float(value)
        # For each stage, its distinct results in order, and the values of the evaluation that is under way.
        self._results = {
            stage: [results[number] for number in sorted(results) if number] or [results[0]]
            for stage, results in by_number.items()
            if any("loss" in each for each in results.values())
        }
        self._current: dict[str, dict[str, float]] = {}

    def numbered(self, values: Mapping[str, float]) -> dict[str, float]:
        """Take in values that are being written, and return those to write with them."""
        by_stage: dict[str, dict[str, float]] = {}
        for name, value in values.items():
            if parts := TEST_NAME.fullmatch(name):
                by_stage.setdefault(parts[1], {})[name.removeprefix(parts[1])] = value
        extra: dict[str, float] = {}
        for stage, new in by_stage.items():
            if "loss" in new:  # An evaluation writes its loss first, and then what on_stage_end has logged.
                self._current[stage] = {}
            elif next(iter(new)).endswith("/loss"):  # A test set that has a name needs no number.
                self._current.pop(stage, None)
            if (current := self._current.get(stage)) is None:
                continue
            current.update(new)
            results = self._results.setdefault(stage, [])
            if not any(_is_part(current, result) for result in results):
                results.append(current)
            if len(results) > 1 and results[-1] is current:
                for number in (1, 2) if len(results) == 2 else (len(results),):
                    extra |= {f"{stage}eval_{number}/{name}": value for name, value in results[number - 1].items()}
        return extra


def _is_part(values: Mapping[str, float], result: Mapping[str, float]) -> bool:
    """Compared as text, so that NaN equals NaN."""
    return all(name in result and repr(float(value)) == repr(float(result[name])) for name, value in values.items())
