"""All the guards of a run, asked together."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from brain_core.guards.divergence import DivergenceGuard
from brain_core.guards.evidence import GROSS
from brain_core.guards.finite import FiniteGuard
from brain_core.guards.giant import GiantGradients
from brain_core.guards.guard import Guard
from brain_core.guards.scale import ScaleGuard
from brain_core.guards.spike import SpikeGuard
from brain_core.guards.statistics import StatisticsGuard
from brain_core.records import APPLY, Action, StepRecord, Verdict
from brain_core.storage_keys import by_storage_key

G = TypeVar("G", bound=Guard)


class GuardPanel:
    """The built-in guards followed by the user's. The worst verdict wins, and the earliest among equals."""

    def __init__(self, guards: Sequence[Guard], patience: Callable[[], int], clip_level: Callable[[], float]) -> None:
        self.finite = FiniteGuard(patience)
        retuned = [guard for guard in guards if isinstance(guard, ScaleGuard)]
        self._built_in: list[Guard] = [self.finite, *(retuned or [ScaleGuard()])]
        self.guards = self._built_in + [guard for guard in guards if not isinstance(guard, ScaleGuard)]
        spikes = next((guard for guard in guards if isinstance(guard, SpikeGuard)), None)
        self.divergence = self._listed_or(DivergenceGuard(tolerance=GROSS))
        self.statistics = self._listed_or(StatisticsGuard() if spikes is None else StatisticsGuard.beside(spikes))
        self.giants = GiantGradients(clip_level)
        self.recall(())

    def recall(self, records: Iterable[StepRecord]) -> None:
        """Take these for the ``recent`` records, which no rollback rewinds."""
        self.recent = collections.deque(records, maxlen=100)

    def judge(self, record: StepRecord, warn: Callable[[str], None]) -> tuple[Verdict, str]:
        """Return the worst verdict, and the class of its guard. Losses alone are for the finite checks to judge."""
        self.recent.append(record)
        worst = APPLY
        author = ""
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
        if worst.action is Action.APPLY and (giant := self.giants.note(record)):
            warn(giant)
        return worst, author

    def _listed_or(self, built_in: G) -> G:
        """The user's guard of this kind, or else the built-in one, which is added."""
        listed = next((guard for guard in self.guards if isinstance(guard, type(built_in))), None)
        if listed is None:
            self.guards.insert(len(self._built_in), built_in)
        return listed or built_in

    def _stateful(self) -> dict[str, Any]:
        return by_storage_key([*self.guards, self.giants])

    def state_dict(self) -> dict[str, Any]:
        return {name: guard.state_dict() for name, guard in self._stateful().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A guard that was added since the state was saved starts afresh."""
        for name, guard in self._stateful().items():
            if name in state:
                guard.load_state_dict(state[name])
