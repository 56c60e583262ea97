"""What a subclass written for SpeechBrain's Brain expects of its base class."""

from __future__ import annotations

import collections
import dis
import functools
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from brain_core.distributed.group import launched, rank
from brain_core.extras import imported
from brain_core.interop.options import precision_flags
from brain_core.logs import logger
from brain_core.protocols import Run

_UNCALLED = (
    "_fit_train",
    "_fit_valid",
    "_save_intra_epoch_ckpt",
    "_should_save_intra_epoch_ckpt",
    "_train_loader_specifics",
)


class SpeechBrainNames:
    """Attributes that SpeechBrain's recipes use, and that our own loop does not. A subclass may assign any."""

    auto_mix_prec = bfloat16_mix_prec = data_parallel_backend = False
    skip_nonfinite_grads = False

    @functools.cached_property
    def rank(self) -> int:
        """This process's rank."""
        return rank()

    @functools.cached_property
    def distributed_launch(self) -> bool:
        """Whether a launcher has started this process."""
        return launched()

    @functools.cached_property
    def device_type(self: Any) -> str:
        """The device without its index."""
        return torch.device(self.device).type

    @functools.cached_property
    def raw_modules(self: Any) -> Any:
        """The same as ``modules``."""
        return self.modules

    @functools.cached_property
    def tqdm_barcolor(self) -> dict[str, str]:
        """No colour for any stage."""
        return collections.defaultdict(str)

    def update_average(self: Any, loss: Tensor, avg_loss: float) -> float:
        """Fold this step's loss, if it is finite, into the unweighted mean of the steps before it."""
        value = float(torch.as_tensor(loss).detach())
        return avg_loss + (value - avg_loss) / self.step if math.isfinite(value) else avg_loss

    def check_gradients(self: Any) -> None:
        """If any gradient is not finite, drop them all, and have the update skipped."""
        trained = [parameter for parameter in self.modules.parameters() if parameter.grad is not None]
        # In fp16 the loss scale has to see an overflow in order to back off.
        if not self.scaler.is_enabled() and not all(parameter.grad.isfinite().all() for parameter in trained):
            for parameter in trained:
                parameter.grad = None
            self.check_loss_isfinite(torch.tensor(math.nan, device=self.device))


def adapt_subclass(brain: Run, run_opts: Any) -> None:
    """Give a new Brain the attributes that follow from its run, and warn of what it cannot count on."""
    _warn_of_uncalled_overrides(type(brain))
    vars(brain).update(precision_flags(run_opts, vars(brain.hparams)))


def _warn_of_uncalled_overrides(brain_class: type) -> None:
    """Say which of the subclass's methods only SpeechBrain's loop would call, or count steps beside ours."""
    if uncalled := [name for name in _UNCALLED if hasattr(brain_class, name)]:
        logger.warning(f"{brain_class.__name__} defines {', '.join(uncalled)}, which this Brain never calls.")
    if imported("speechbrain.core", "Brain") and _assigns(brain_class, "global_step"):
        logger.warning(
            f"{brain_class.__name__} sets global_step, which this Brain counts by itself. If that is a counter of "
            "your own, rename it, or each step counts twice."
        )


def _assigns(brain_class: type, attribute: str) -> bool:
    methods = [each for cls in brain_class.__mro__ for each in vars(cls).values() if inspect.isfunction(each)]
    naming = [method for method in methods if attribute in method.__code__.co_names]  # Disassembling is slow.
    code = (instruction for method in naming for instruction in dis.get_instructions(method))
    return any(each.opname == "STORE_ATTR" and each.argval == attribute for each in code)
