"""All the guards of a run, asked together."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from brain_core.guards.finite import FiniteGuard
from brain_core.guards.guard import Guard
from brain_core.guards.scale import ScaleGuard
from brain_core.guards.spike import SpikeGuard
from brain_core.guards.statistics import StatisticsGuard
from brain_core.records import APPLY, Action, StepRecord, Verdict
from brain_core.storage_keys import by_storage_key


class GuardPanel:
    """The built-in guards followed by the user's. The worst verdict wins, and the earliest among equals."""

    def __init__(self, guards: Sequence[Guard], patience: Callable[[], int]) -> None:
        self.finite = FiniteGuard(patience)
        retuned = [guard for guard in guards if isinstance(guard, ScaleGuard)]
        self._built_in: list[Guard] = [self.finite, *(retuned or [ScaleGuard()])]
        self.guards = self._built_in + [guard for guard in guards if not isinstance(guard, ScaleGuard)]
        spikes = [guard.patience for guard in guards if isinstance(guard, SpikeGuard)]
        self.statistics = StatisticsGuard(max(spikes, default=None))
        self.recall(())

    def recall(self, records: Iterable[StepRecord]) -> None:
        """Take these for the ``recent`` records, which no rollback rewinds."""
        self.recent = collections.deque(records, maxlen=100)

    def judge(
        self, record: StepRecord, warn: Callable[[str], None], growth: float | None = None
    ) -> tuple[Verdict, str]:
        """Return the worst verdict, and the class of its guard. Losses alone are for the built-in guards to judge.

        ``growth`` is that of the normalisation statistics, if the model has any.
        """
        self.recent.append(record)
        worst = APPLY
        author = ""
        if growth is not None and record.is_finite and record.optimizers:
            worst = self.statistics.check(growth)
            author = SpikeGuard.__name__
        note = worst.reason if worst.action is Action.APPLY else ""
        for guard in self.guards if record.optimizers else self._built_in:
            verdict = guard.check(record)
            if verdict is APPLY:
                continue
            if not isinstance(verdict, Verdict):
                raise TypeError(
                    f"{type(guard).__name__}.check returned {verdict!r}. Return Verdict.apply(), "
                    "Verdict.skip(reason) or Verdict.alarm(reason)."
                )
            if verdict.action > worst.action:
                worst = verdict
                author = type(guard).__name__
            elif verdict.action is Action.APPLY and verdict.reason:
                warn(f"Step {record.step}: {verdict.reason}")
        if note and worst.action is Action.APPLY:  # Any other verdict puts the statistics back.
            warn(f"Step {record.step}: {note}")
        return worst, author

    def state_dict(self) -> dict[str, Any]:
        return {name: guard.state_dict() for name, guard in by_storage_key([*self.guards, self.statistics]).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A guard that was added since the state was saved starts afresh."""
        for name, guard in by_storage_key([*self.guards, self.statistics]).items():
            if name in state:
                guard.load_state_dict(state[name])
