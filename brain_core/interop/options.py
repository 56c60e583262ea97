"""SpeechBrain's run options, as ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from brain_core.extras import imported
from brain_core.logs import logger
from brain_core.options import OPTION_FIELDS, without_defaults

# What these ask for happens anyway.
_IMPLIED = frozenset({"skip_nonfinite_grads", "distributed_launch", "param_file", "overridden_args"})
_INSTEAD = {
    "auto_mix_prec": "set precision to fp16",
    "bfloat16_mix_prec": "set precision to bf16",
    "data_parallel_backend": "launch with torchrun",
    "jit": "set compile",
    "profile_training": "add a TimerMonitor to monitors",
}


def explicit_run_opts(run_opts: Any, hparams: Mapping[str, Any] | None = None) -> Any:
    """Keep the run options that were set and that we have, and warn of those that only SpeechBrain has."""
    options_class = imported("speechbrain.utils.run_opts", "RunOptions")
    if options_class is None:
        return run_opts
    explicit = dict(without_defaults(run_opts) or {})
    given = {**(hparams or {}), **explicit}

    for name, default in options_class().as_dict().items():
        if name not in OPTION_FIELDS:
            explicit.pop(name, None)
            if name not in _IMPLIED and given.get(name, default) != default:
                advice = f": {_INSTEAD[name]} instead" if name in _INSTEAD else ""
                logger.warning(f"The SpeechBrain run option {name} has no effect here{advice}.")
    limit = explicit.get("optimizer_step_limit")
    if isinstance(limit, str) and limit.isdecimal():  # Its parser gives no type to an option without a default.
        explicit["optimizer_step_limit"] = int(limit)
    for name in ("ckpt_interval_minutes", "ckpt_interval_steps"):
        if isinstance(given.get(name), int | float) and given[name] < 0:  # Its other way to say "off".
            explicit[name] = 0
    return explicit
