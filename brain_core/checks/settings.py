"""The list of checks, and the object that leaves some out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from brain_core.callback import Callback
from brain_core.checks import data, losses, means, mixing, modes, names, own_steps, terms, tokens, updates, weights
from brain_core.checks.check import Check
from brain_core.checks.replicas import ReplicaDrift
from brain_core.checks.watcher import Watcher
from brain_core.context import RunContext

CHECKS: tuple[type[Check], ...] = (
    names.MisspeltKey,
    names.MisspeltHook,
    weights.UntrainedWeight,
    weights.CutGradient,
    terms.ConstantLossTerm,
    updates.RoundedUpdates,
    updates.ZeroFactors,
    updates.VanishedRate,
    own_steps.StaleGradients,
    own_steps.ClearedGradients,
    own_steps.ScaledClipping,
    losses.BroadcastLoss,
    losses.DoubleActivation,
    losses.MissingLogSoftmax,
    losses.BlankInTargets,
    tokens.LabelShift,
    tokens.FutureLeak,
    mixing.MixedExamples,
    means.PaddingCounts,
    means.SummedLoss,
    means.WrongBatchWeight,
    modes.ValidationDropout,
    modes.BatchNormMomentum,
    modes.LeftInEvalMode,
    modes.SeedInLoop,
    data.ValidationOverlap,
    data.ValidationScale,
    data.UnshuffledClasses,
    data.DuplicateWorkers,
)
NAMES = (*(check.name for check in CHECKS), ReplicaDrift.name)


class Checks:
    """The checks for silent mistakes, which are on by default. Put one under ``checks`` in hparams to leave some out.

    Args:
        ignore: The names of the findings that are intended in this program.
    """

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        for name in self.ignore:
            if name not in NAMES:
                nearest = difflib.get_close_matches(str(name), NAMES, n=1)
                fix = f"Did you mean {nearest[0]}?" if nearest else f"The findings are {', '.join(NAMES)}."
                raise ValueError(f"Checks cannot ignore {name!r}, which is not the name of a finding. {fix}")

    def build_watchers(self, context: RunContext) -> list[Callback]:
        """The callbacks that make the checks in one Brain's fits."""
        watchers: list[Callback] = [Watcher(context, [each for each in CHECKS if each.name not in self.ignore])]
        if context.mesh.ranks > 1 and ReplicaDrift.name not in self.ignore:
            watchers.append(ReplicaDrift(context))
        return watchers
