"""Counting the target tokens of a batch in Hugging Face's form."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from brain_core.data.padded import PaddedData
from brain_core.extras import imported
from brain_core.logs import logger
from brain_core.tensors import is_dense

_IGNORED = -100
# The heads whose loss is no mean over the labels other than -100. CTC's mean, for one, is over the examples.
_BY_EXAMPLE = re.compile("For(CTC|RNNT|TDT)|Segmentation")
# A decoder of transformers shifts its labels, but for these older ones, which expect the caller to have done so.
_UNSHIFTED_DECODERS = frozenset(
    [
        "bart",
        "bigbird_pegasus",
        "blenderbot",
        "blenderbot-small",
        "cpmant",
        "flaubert",
        "marian",
        "mbart",
        "musicgen_decoder",
        "musicgen_melody_decoder",
        "mvp",
        "pegasus",
        "plbart",
        "prophetnet",
        "trocr",
        "whisper",
        "xlm",
        "xlnet",
    ]
)

#: What a model's loss is a mean over. It is "unknown" if the user's own code computes the loss.
_Loss = Literal["labels", "shifted labels", "examples", "unknown"]


class TargetTokens:
    """Counts the labels that a model's loss is a mean over.

    The unit follows from the model and the batch's form, and never from the labels' values. So it is the same for a
    batch without any -100, on every rank, and after a resume.

    Attributes:
        has_counted: Whether any batch has had such labels.
    """

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules
        self._surveyed: list[nn.Module] | None = None
        self._loss: _Loss = "unknown"
        self._has_warned = False
        self.has_counted = False

    def count(self, batch: Any) -> int | None:
        """The batch's target tokens, or ``None`` if it has no labels for tokens."""
        if type(batch) in (list, tuple):
            return None
        shifted = _integers(batch, "shift_labels")
        labels = _integers(batch, "labels") if shifted is None else shifted
        if labels is None or (labels.ndim == 1 and not labels.is_cpu):  # Class labels are not worth a device sync.
            return None
        if (entries := list(self._modules.children())) != self._surveyed:
            self._surveyed = entries
            self._loss = _loss_of(self._modules)
        loss = self._loss_by_form(batch, labels) if self._loss == "unknown" else self._loss
        if loss == "examples":
            return None
        if loss == "shifted labels" and shifted is None and _are_yet_to_be_shifted(labels, batch):
            labels = labels[..., 1:]
        self.has_counted = True
        return int(torch.count_nonzero(labels != _IGNORED))

    def _loss_by_form(self, batch: Any, labels: Tensor) -> _Loss:
        """For a model of the user's own. Only a tokenizer's batch is taken to have a loss over tokens."""
        if labels.ndim != 2 or not isinstance(batch, Mapping):
            return "examples"
        inputs = _integers(batch, "input_ids")
        if inputs is None:
            if not self._has_warned and labels.is_cpu and (labels == _IGNORED).any():
                self._warn("hold -100, but it has no input_ids, so it counts by its examples")
            return "examples"
        if inputs.shape != labels.shape or inputs.device != labels.device:
            return "labels"
        is_ignored = labels == _IGNORED
        mask = _integers(batch, "attention_mask")
        if not (self._has_warned or mask is None or is_ignored.any() or mask.all()):
            self._warn("are not padded with -100, so it counts by all of them, padding included")
        # Labels that copy the inputs leave something to predict only if the loss shifts them.
        return "shifted labels" if (is_ignored | (labels == inputs)).all() else "labels"

    def _warn(self, finding: str) -> None:
        self._has_warned = True
        logger.warning(
            f"A batch's labels {finding}, in means and in accumulation. If the loss is a mean over something else, "
            "override batch_weight."
        )


def _are_yet_to_be_shifted(labels: Tensor, batch: Any) -> bool:
    """A causal model may also be given the labels of a head of the user's, or ones that the collator has shifted."""
    inputs = _integers(batch, "input_ids")
    if labels.ndim < 2 or labels.shape[-1] < 2:
        return False
    if inputs is None or inputs.device != labels.device:
        return True
    if inputs.shape != labels.shape:
        return labels.shape[-1] > inputs.shape[-1]  # An image or a prompt may stand in front of the inputs.
    is_ignored = labels == _IGNORED
    are_next_inputs = (is_ignored[..., :-1] | (labels[..., :-1] == inputs[..., 1:])).all()
    return not are_next_inputs or bool((is_ignored | (labels == inputs)).all())


def _integers(batch: Any, name: str) -> Tensor | None:
    """The batch's field of that name, if it is a tensor of whole numbers."""
    field = batch.get(name) if isinstance(batch, (dict, Mapping)) else getattr(batch, name, None)
    if type(field) is PaddedData:
        field = field.data
    if isinstance(field, Tensor) and field.dtype in (torch.int64, torch.int32, torch.int16) and field.ndim:
        return field if is_dense(field) else None
    return None


def _loss_of(modules: nn.Module) -> _Loss:
    """That of the outermost model of transformers that takes labels, inside any wrappers. A teacher comes last."""
    base = imported("transformers.modeling_utils", "PreTrainedModel") or ()
    models: list[Any] = [each for each in modules.modules() if isinstance(each, base)]
    heads = [each for each in models if "labels" in inspect.signature(type(each).forward).parameters]
    if not heads:
        return "unknown"
    head = max(heads, key=lambda each: any(weight.requires_grad for weight in each.parameters()))
    if any(_BY_EXAMPLE.search(kind.__name__) for kind in type(head).__mro__):
        return "examples"
    is_decoder = hasattr(head, "generate") and not getattr(head.config, "is_encoder_decoder", False)
    shifts = is_decoder and head.config.model_type not in _UNSHIFTED_DECODERS
    return "shifted labels" if shifts and not _has_soft_prompt(modules) else "labels"


def _has_soft_prompt(modules: nn.Module) -> bool:
    """Prompt tuning puts tokens of its own in front, the last of which predicts the first label."""
    wrapper = imported("peft", "PeftModel") or ()
    tuned: list[Any] = [each for each in modules.modules() if isinstance(each, wrapper)]
    configs = [each.active_peft_config for each in tuned]
    return any(each.is_prompt_learning and each.peft_type not in ("PREFIX_TUNING", "CARTRIDGE") for each in configs)
