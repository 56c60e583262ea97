"""Run options: the few settings that most runs touch, typed and validated in one place."""

from __future__ import annotations

import dataclasses
import difflib
import math
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

from brain_core.logs import logger
from brain_core.parts import OBJECT_KEYS
from brain_core.paths import URL_ADVICE, is_url
from brain_core.redaction import redact

_SCALER_SETTINGS = frozenset(
    {"init_scale", "growth_factor", "backoff_factor", "growth_interval", "loss_scale", "min_scale"}
)
# The parts are built for these.
_FIXED = frozenset(
    {"device", "precision", "eval_precision", "output_folder", "distributed_backend"}
    | {"debug", "debug_persistently", "remove_vector_weight_decay"}
)

SAVE_MINUTES = 30.0

#: SpeechBrain's older ways to choose a precision.
PRECISION_FLAGS = {"auto_mix_prec": "fp16", "bfloat16_mix_prec": "bf16"}
_IMPLIED = frozenset({"skip_nonfinite_grads", "distributed_launch"})  # What these ask for happens anyway.
_INSTEAD = {
    "data_parallel_backend": "launch with torchrun",
    "jit": "set compile",
    "profile_training": "add a TimerMonitor to monitors",
}
#: The run options that SpeechBrain has, and we have not.
SPEECHBRAIN_OPTIONS = _IMPLIED.union(
    PRECISION_FLAGS,
    _INSTEAD,
    ("compile_mode", "compile_module_keys", "compile_using_dynamic_shape_tracing", "compile_using_fullgraph"),
    ("data_parallel_count", "jit_module_keys", "log_config", "profile_steps", "profile_warmup"),
    ("tqdm_barcolor", "tqdm_colored_bar"),
)


class OptionError(ValueError):
    """A run option is unknown, or its value cannot be used."""


class _Expected(Exception):
    """Raised by a reader with a description of the values that it takes."""


def _flag(value: object) -> bool:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    raise _Expected("true or false")


def _count(minimum: int) -> Callable[[object], int]:
    def read(value: object) -> int:
        if isinstance(value, numbers.Real) and not isinstance(value, bool):
            number = float(value)
            if number.is_integer() and number >= minimum:
                return int(number)
        raise _Expected(f"a whole number of at least {minimum}")

    return read


def _amount(value: object) -> float:
    """A negative number is another way to write 0, which is off."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and not math.isnan(value):
        return max(float(value), 0.0)
    raise _Expected("a number")


def _whole_amount(value: object) -> int:
    return _count(0)(_amount(value))


def _clip_level(value: object) -> float | None:
    level = _amount(value)
    return level if 0 < level < math.inf else None


def _precision(value: object) -> str:
    if isinstance(value, str) and value in ("fp32", "fp16", "bf16"):
        return value
    raise _Expected("fp32, fp16 or bf16")


def _text(value: object) -> str:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return str(os.fspath(value))
    raise _Expected("non-empty text")


def _folder(value: object) -> str:
    if is_url(folder := _text(value)):
        raise _Expected(URL_ADVICE)
    return folder


def _device(value: object) -> str:
    try:
        device = torch.device(value) if isinstance(value, str | torch.device) else None
    except RuntimeError:
        device = None
    if device is None:
        raise _Expected("a device such as cpu, cuda, cuda:1 or mps")
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        count = torch.accelerator.device_count() if accelerator else 0
        if accelerator is None or accelerator.type != device.type or (device.index or 0) >= count:
            present = ["cpu", *(f"{accelerator}:{index}" for index in range(count))]
            raise _Expected(f"a device that this machine has ({', '.join(present)})")
    return str(device)


def _option(default: Any, read: Callable[[object], Any], kind: type, help: str, *, nullable: bool = False) -> Any:
    metadata = {"read": read, "kind": kind, "help": help, "nullable": nullable or default is None}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass
class RunOptions:
    """Every run option. A field's metadata gives the command line its ``kind``, ``help`` and ``nullable``."""

    device: str | None = _option(None, _device, str, "where to train; unset, the accelerator or else cpu")
    precision: str = _option("fp32", _precision, str, "training precision: fp32, fp16 or bf16")
    eval_precision: str = _option("fp32", _precision, str, "validation and test precision")
    max_grad_norm: float | None = _option(
        5.0, _clip_level, float, "clip each optimizer's gradients to this norm; None, inf or 0 for off",
        nullable=True,
    )  # fmt: skip
    remove_vector_weight_decay: bool = _option(False, _flag, bool, "spare biases and norms from weight decay")
    grad_accumulation_factor: int = _option(1, _count(1), int, "batches in one update")
    nonfinite_patience: int = _option(3, _count(0), int, "non-finite updates in a row that are skipped")
    output_folder: str | None = _option(None, _folder, str, "folder for the run's record, metrics and log")
    log_interval: int = _option(10, _count(1), int, "steps in one row of metrics")
    optimizer_step_limit: int | None = _option(None, _count(0), int, "stop after this many applied updates")
    valid_interval_steps: int | None = _option(None, _count(0), int, "steps between validations; 0 for off")
    valid_interval_epochs: int = _option(1, _count(0), int, "epochs between validations; 0 for only at the end")
    ckpt_interval_steps: int | None = _option(None, _whole_amount, int, "steps between checkpoints; 0 for off")
    ckpt_interval_minutes: float | None = _option(
        SAVE_MINUTES, _amount, float, "minutes between checkpoints; 0 for off", nullable=True
    )
    test_only: bool = _option(False, _flag, bool, "skip training")
    debug: bool = _option(False, _flag, bool, "run a few batches, probe for mistakes, and keep no checkpoint")
    debug_batches: int = _option(2, _whole_amount, int, "batches in each stage of a debug run; 0 for all")
    debug_epochs: int = _option(2, _whole_amount, int, "epochs in a debug run; 0 for all")
    debug_persistently: bool = _option(False, _flag, bool, "let a debug run use the real checkpoints")
    noprogressbar: bool = _option(False, _flag, bool, "show no progress bars")
    compile: bool = _option(False, _flag, bool, "compile each module with torch.compile")
    distributed_backend: str | None = _option(
        None, _text, str, "torch.distributed backend; unset, it follows the device"
    )
    find_unused_parameters: bool = _option(False, _flag, bool, "let DDP cope with parameters that get no gradient")

    def __setattr__(self, name: str, value: object) -> None:
        value = read_option(name, value)
        if name in _FIXED and vars(self).get(name, value) != value:
            raise OptionError(f"{name} is fixed once the Brain is built. Set it in run_opts or hparams instead.")
        super().__setattr__(name, value)

    @property
    def most_batches(self) -> int | None:
        """How many of a stage's batches are run, if not all."""
        return (self.debug and self.debug_batches) or None

    @property
    def most_epochs(self) -> int | None:
        """How many of a fit's epochs are run, if not all."""
        return (self.debug and self.debug_epochs) or None

    @property
    def is_throwaway(self) -> bool:
        """Whether the run keeps away from the checkpoints and metrics of a real one."""
        return self.debug and not self.debug_persistently

    @classmethod
    def resolve(cls, run_opts: Mapping[str, Any] | None, hparams: Mapping[str, Any] | None) -> RunOptions:
        """Take each option from ``run_opts``, else from ``hparams``, else its default."""
        if not isinstance(run_opts, Mapping | None):
            raise TypeError(f"run_opts must be a dict, but is a {type(run_opts).__name__}. Try vars(run_opts).")
        values = {name: hparams[name] for name in OPTION_FIELDS if hparams and name in hparams}
        values.update(run_opts or {})
        return cls(**{name: read_option(name, value) for name, value in values.items()})


OPTION_FIELDS = {field.name: field for field in dataclasses.fields(RunOptions)}
MUTABLE_OPTIONS = [name for name in OPTION_FIELDS if name not in _FIXED]  #: Those that a hook may set.
BRAIN_KEYS = OPTION_FIELDS.keys() | OBJECT_KEYS.keys()  #: All that the Brain reads from hparams.


def read_option(name: str, value: object) -> Any:
    """Return the value in its normal form, or raise :class:`OptionError` with the fix."""
    if name not in OPTION_FIELDS:
        raise OptionError(_explain_unknown(name))
    metadata = OPTION_FIELDS[name].metadata
    if value is None and metadata["nullable"]:
        return None
    try:
        return metadata["read"](value)
    except _Expected as expected:
        raise OptionError(f"The run option {name} must be {expected}, but is {redact(repr(value))}.") from None


def without_defaults(run_opts: Any) -> Any:
    """SpeechBrain's parser gives an object that lists every default too: keep what was set. A dict passes through."""
    if not hasattr(run_opts, "overridden_args"):
        return run_opts
    return {name: getattr(run_opts, name) for name in run_opts.overridden_args}


def from_speechbrain(options: Mapping[str, Any], spared: Collection[str] = ()) -> dict[str, Any]:
    """Put our run options in the place of SpeechBrain's, or warn that there are none. ``spared`` names stay."""
    foreign = (options.keys() & SPEECHBRAIN_OPTIONS).difference(spared)
    ours = {name: value for name, value in options.items() if name not in foreign}
    for name in sorted(foreign - _IMPLIED):
        if name in PRECISION_FLAGS and options[name] and not isinstance(options[name], str):
            ours.setdefault("precision", PRECISION_FLAGS[name])
        else:
            advice = f": {_INSTEAD[name]} instead" if name in _INSTEAD else ""
            logger.warning(f"The SpeechBrain run option {name} has no effect here{advice}.")
    return ours


def scaler_advice(name: str) -> str | None:
    """If ``name`` looks like a GradScaler setting, say where such settings go."""
    setting = next((known for known in sorted(_SCALER_SETTINGS) if name.endswith(known)), None)
    if name == "scaler_factory" or (setting is None and "scaler" not in name):
        return None
    if setting not in ("growth_factor", "backoff_factor", "growth_interval"):
        setting = "init_scale"
    return (
        f"{name} is not a run option: the GradScaler is tuned through scaler_factory in hparams, as in "
        f"`scaler_factory: !name:torch.amp.GradScaler {{{setting}: ...}}`."
    )


def _explain_unknown(name: str) -> str:
    if name in OBJECT_KEYS:
        return f"{name} is not a run option: put it in hparams."
    if advice := scaler_advice(str(name)):
        return advice
    nearest = difflib.get_close_matches(str(name), OPTION_FIELDS, n=1)
    fix = f"Did you mean {nearest[0]}?" if nearest else f"The run options are {', '.join(OPTION_FIELDS)}."
    return f"Unknown run option {name!r}. {fix}"
