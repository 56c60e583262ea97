"""SpeechBrain's run options, as ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.extras import imported
from brain_core.options import OPTION_FIELDS, PRECISION_FLAGS, SPEECHBRAIN_OPTIONS, from_speechbrain, without_defaults


def explicit_run_opts(run_opts: Any, hparams: Mapping[str, Any] | None = None) -> Any:
    """Keep the run options that were set, and put ours in the place of those that only SpeechBrain has."""
    options_class = imported("speechbrain.utils.run_opts", "RunOptions")
    if options_class is None:
        return run_opts
    explicit = dict(without_defaults(run_opts) or {})
    given = {**(hparams or {}), **explicit}
    theirs = {name: default for name, default in options_class().as_dict().items() if name not in OPTION_FIELDS}
    changed = [name for name in SPEECHBRAIN_OPTIONS & given.keys() if given[name] != theirs.get(name)]
    ours = from_speechbrain({name: given[name] for name in changed})
    if given.get("precision", "fp32") != "fp32":  # A chosen precision wins over the older flags for one.
        ours.pop("precision", None)
    ours |= {name: value for name, value in explicit.items() if name not in theirs}
    limit = ours.get("optimizer_step_limit")
    if isinstance(limit, str) and limit.isdecimal():  # Its parser gives no type to an option without a default.
        ours["optimizer_step_limit"] = int(limit)
    return ours


def precision_flags(run_opts: Any, hparams: Mapping[str, Any]) -> dict[str, bool]:
    """The older flags that are set. A recipe's own step reads them as attributes, to choose its autocast."""
    explicit = without_defaults(run_opts)
    given = {**hparams, **explicit} if isinstance(explicit, Mapping) else hparams
    return {name: True for name in PRECISION_FLAGS if given.get(name) is True}
