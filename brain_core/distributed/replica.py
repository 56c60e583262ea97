"""A DistributedDataParallel that stays out of the way of the module inside it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Replica(DistributedDataParallel):
    """DDP that passes on the module's own methods and attributes, and says whether it has averaged.

    Attributes:
        synced: Whether the last forward pass has set up the averaging of its gradients.
    """

    synced = False

    def fix_bucket_order(self) -> None:
        """Give DDP its first backward pass, after which it settles how gradients are laid out in buckets.

        The layout decides the order of the sums over ranks. If the first real step ran on the provisional
        layout, a resumed run would round differently from an uninterrupted one.
        """
        embeddings = (m for m in self.module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        sparse = {embedding.weight for embedding in embeddings if embedding.sparse}
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]

        def touch(parameter: Tensor) -> Tensor:
            if parameter in sparse:
                first_row = torch.zeros(1, dtype=torch.long, device=parameter.device)
                parameter = nn.functional.embedding(first_row, parameter, sparse=True)
            return parameter.sum().real.float()

        vars(self)["_run_ddp_forward"] = lambda: torch.stack([touch(parameter) for parameter in parameters]).sum()
        with torch.enable_grad():
            self.forward().backward()
        del vars(self)["_run_ddp_forward"]
        self.synced = False
        self.module.zero_grad()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            # DDP would broadcast buffers here, which hangs when ranks evaluate unequal numbers of batches.
            return self.module(*inputs, **kwargs)
        self.synced = self.require_backward_grad_sync
        return super().forward(*inputs, **kwargs)  # type: ignore[no-untyped-call]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "reducer" not in vars(self):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name in vars(self) or name == "module" or hasattr(type(self), name) or "reducer" not in vars(self)
        if not own and hasattr(self.module, name):
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]
