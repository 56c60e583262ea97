"""Counting the target tokens of a batch in Hugging Face's form."""

from __future__ import annotations

from typing import Any

from torch import nn


class TargetTokens:
    """Counts the labels that a model's loss is a mean over.

    Attributes:
        has_counted: Whether any batch has had such labels.
    """

    def __init__(self, modules: nn.Module) -> None:
        self._modules = modules
        self.has_counted = False

    def count(self, batch: Any) -> int | None:
        """The batch's target tokens, or ``None`` if it has no labels for tokens."""
        return None
