"""All the guards of a run, asked together."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from brain_core.guards.finite import FiniteGuard
from brain_core.guards.guard import APPLY, Action, Guard, StepRecord, TrainingDiverged, Verdict
from brain_core.guards.scale import ScaleGuard


class Alarm(TrainingDiverged):
    """Carries an alarm out of ``fit_batch`` to the loop, which recovers from it or explains it.

    Attributes:
        record: The update that was refused, or ``None`` if the alarm came from a save.
        guard: The guard that raised it, likewise.
    """

    def __init__(self, message: str, verdict: Verdict, record: StepRecord | None, guard: Guard | None):
        super().__init__(message)
        self.verdict, self.record, self.guard = verdict, record, guard


class GuardPanel:
    """The built-in guards followed by the user's. The worst verdict wins, and the earliest among equals."""

    def __init__(self, guards: Sequence[Guard], patience: Callable[[], int]) -> None:
        self.finite = FiniteGuard(patience)
        retuned = [guard for guard in guards if isinstance(guard, ScaleGuard)]
        self._built_in: list[Guard] = [self.finite, *(retuned or [ScaleGuard()])]
        self.guards = self._built_in + [guard for guard in guards if not isinstance(guard, ScaleGuard)]
        self.recent: collections.deque[StepRecord] = collections.deque(maxlen=100)

    def judge(
        self, record: StepRecord, warn: Callable[[str], None], *, built_in_only: bool = False
    ) -> tuple[Verdict, Guard | None]:
        """Return the worst verdict and the guard that gave it. Warnings go to ``warn``."""
        self.recent.append(record)
        worst, author = APPLY, None
        for guard in self._built_in if built_in_only else self.guards:
            verdict = guard.check(record)
            if verdict is APPLY:
                continue
            if not isinstance(verdict, Verdict):
                raise TypeError(
                    f"{type(guard).__name__}.check returned {verdict!r}. Return Verdict.apply(), "
                    "Verdict.skip(reason) or Verdict.alarm(reason)."
                )
            if verdict.action > worst.action:
                worst, author = verdict, guard
            elif verdict.action is Action.APPLY and verdict.reason:
                warn(f"Step {record.step}: {verdict.reason}")
        return worst, author

    def state_dict(self) -> dict[str, Any]:
        return {name: guard.state_dict() for name, guard in self._named().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A guard that was added since the state was saved starts afresh."""
        for name, guard in self._named().items():
            if name in state:
                guard.load_state_dict(state[name])

    def _named(self) -> dict[str, Guard]:
        named: dict[str, Guard] = {}
        for guard in self.guards:
            name = type(guard).__name__
            while name in named:
                name += "+"
            named[name] = guard
        return named
