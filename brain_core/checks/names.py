"""Keys of hparams and hooks that the Brain would use, if they were spelt its way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from brain_core.checks.check import Check, Seen
from brain_core.checks.source import may_be_used
from brain_core.interception import is_users, methods_naming, users_methods
from brain_core.near_misses import near_miss, settled_keys
from brain_core.options import BRAIN_KEYS, OPTION_FIELDS

# Lightning's names and the Trainer's, under ours. Those that any program may have, such as max_steps, are left out.
_FOREIGN_KEYS = {
    "grad_accumulation_factor": ("accumulate_grad_batches", "gradient_accumulation_steps", "grad_accumulation_steps"),
    "max_grad_norm": ("gradient_clip_val", "clip_grad_norm", "max_gradient_norm"),
    "valid_interval_steps": ("val_check_interval", "eval_steps"),
    "valid_interval_epochs": ("check_val_every_n_epoch",),
    "ckpt_interval_steps": ("save_steps", "every_n_train_steps"),
    "log_interval": ("log_every_n_steps", "logging_steps"),
    "precision": ("fp16", "bf16", "mixed_precision"),
    "compile": ("torch_compile",),
    "debug": ("fast_dev_run",),
    "find_unused_parameters": ("ddp_find_unused_parameters",),
    "scheduler_factory": ("lr_scheduler_type",),
}
_STARTS = ("on_train_epoch_start", "on_validation_epoch_start", "on_test_epoch_start", "on_validation_start")
_ENDS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end", "on_validation_end", "on_evaluate")
_FOREIGN_HOOKS = {
    "on_fit_start": ("on_train_start", "on_train_begin"),
    "on_stage_start": (*_STARTS, "on_epoch_start", "on_epoch_begin"),
    "on_stage_end": (*_ENDS, "on_epoch_end", "training_epoch_end", "validation_epoch_end"),
}
_FOREIGN_BRAIN_HOOKS = _FOREIGN_HOOKS | {
    "fit_batch": ("training_step",),
    "evaluate_batch": ("validation_step", "test_step", "prediction_step"),
    "predict_batch": ("predict_step",),
    "compute_objectives": ("compute_loss",),
    "init_optimizers": ("configure_optimizers", "create_optimizer"),
    "clip_gradients": ("configure_gradient_clipping", "on_before_optimizer_step"),
    "on_fit_batch_start": ("on_train_batch_start", "on_step_begin"),
    "on_fit_batch_end": ("on_train_batch_end", "on_step_end"),
    "a Callback's on_fit_end": ("on_train_end", "on_fit_end"),
}
_FOREIGN_CALLBACK_HOOKS = _FOREIGN_HOOKS | {
    "on_step_end": ("on_train_batch_end", "on_fit_batch_end", "on_batch_end", "on_optimizer_step"),
    "on_fit_end": ("on_train_end",),
}


def _by_foreign_name(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    return {name: ours for ours, names in table.items() for name in names}


_KEYS, _BRAIN_HOOKS, _CALLBACK_HOOKS = map(
    _by_foreign_name, (_FOREIGN_KEYS, _FOREIGN_BRAIN_HOOKS, _FOREIGN_CALLBACK_HOOKS)
)


class MisspeltKey(Check):
    """Any key is allowed, so one counts only if the user's code does not read it either."""

    name = "misspelt_key"
    cost = "Such a setting has no effect."
    fix = "Use our key, with a value of the kind that it takes."

    def on_start(self) -> Seen:
        slips = list(self._slips())
        return f"Nothing reads these keys of hparams: {', '.join(slips)}." if slips else None

    def _slips(self) -> Iterator[str]:
        context = self.context
        hparams = vars(context.brain.hparams)
        unset = BRAIN_KEYS - hparams.keys()
        for key, value in hparams.items():
            if key in BRAIN_KEYS or key in settled_keys or _is_off(value):
                continue
            meant = _KEYS.get(key) or near_miss(str(key), unset)
            if meant in OPTION_FIELDS:  # It may have been set in run_opts.
                is_lost = getattr(context.options, meant) == OPTION_FIELDS[meant].default != value
            else:  # Words such as `logger` and `monitor` have other uses.
                is_lost = meant is not None and (meant.endswith("_factory") or _holds_ours(value))
            is_lost &= not (key == "val_check_interval" and value == 1.0)  # That is once in each epoch.
            if (
                is_lost
                and meant in unset
                and not may_be_used(key, [context.brain, *context.state.callbacks], by_neighbours=True)
            ):
                yield f"{key} (ours is {meant})"


class MisspeltHook(Check):
    name = "misspelt_hook"
    cost = "Their code never runs."
    fix = "Rename them, and give them the arguments of ours."

    def on_start(self) -> Seen:
        context = self.context
        slips = list(_uncalled(context.brain, _BRAIN_HOOKS))
        for callback in context.callbacks.members:
            slips += _uncalled(callback, _CALLBACK_HOOKS)
        return f"Nothing calls these methods: {', '.join(slips)}." if slips else None


def _is_off(value: object) -> bool:
    """Whether the value is another trainer's way to ask for nothing."""
    return value is None or (isinstance(value, int | float | str) and value in (0, -1, "no"))


def _holds_ours(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(kind.__module__.startswith("brain_core.") for item in items[:8] for kind in type(item).__mro__)


def _uncalled(owner: object, foreign: Mapping[str, str]) -> Iterator[str]:
    methods = [each.__name__ for each in users_methods(owner) if not each.__name__.startswith("_")]
    if not methods:
        return
    ours = [kind for kind in type(owner).__mro__ if kind.__module__.startswith("brain_core.")]
    hooks = {name for kind in ours for name, each in vars(kind).items() if callable(each) and name[0] != "_"}
    for name in methods:
        if ours and name not in hooks and hasattr(owner, name):
            meant = foreign.get(name) or near_miss(name, [each for each in hooks if not is_users(owner, each)], slack=3)
            if meant and not methods_naming(owner, ["getattr"]) and not may_be_used(name, [owner]):
                yield f"{type(owner).__name__}.{name} (ours is {meant})"
