"""The backward pass of a scalar loss, without the checks that the updater has made already."""

from __future__ import annotations

import torch
from torch import Tensor

# The engine's entry point is private, so it is used only with the releases that the tests have run on.
_KNOWN_ENGINE = torch.__version__.split(".")[:2] in (["2", "13"], ["2", "14"])


def run_backward(loss: Tensor) -> None:
    """``loss.backward()``, whose handling of its arguments costs 4% of a tiny model's step."""
    if not _KNOWN_ENGINE or torch.overrides.has_torch_function_unary(loss):
        loss.backward()
        return
    keep_graph = create_graph = False
    torch.autograd.graph._engine_run_backward(
        (loss,), (torch.ones_like(loss),), keep_graph, create_graph, (), allow_unreachable=True, accumulate_grad=True
    )
