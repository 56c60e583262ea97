"""Telling ordinary tensors from those that need care: sparse, nested or quantized ones, and subclasses."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def is_dense(tensor: Tensor) -> bool:
    """Whether it is one array with a shape and strides, on which torch's usual operators work."""
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def is_plain(tensor: Tensor) -> bool:
    """Whether it is dense, has values, and is of no subclass but ``Parameter``, so that its memory can be copied."""
    return type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and not tensor.is_meta
