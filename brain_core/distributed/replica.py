"""DistributedDataParallel, kept out of the way of the module inside it."""

from __future__ import annotations

import contextlib
import gc
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from brain_core.torch_private import run_through

# Code that freezes and thaws at every other step is not followed for ever.
_WRAPS = 16
_TRAINS = operator.attrgetter("requires_grad")


class Replica(nn.Module):
    """Calls a module through DDP, passes on its methods and attributes, and says whether DDP has averaged.

    It holds DDP instead of being one, since DDP's own attributes, such as ``dim``, would hide the module's.

    Attributes:
        _synced: Whether the last forward pass has set up the averaging of its gradients.
    """

    def __init__(self, module: nn.Module, *, find_unused_parameters: bool) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._synced = self._bypassed = False
        self._find_unused, self._wraps_left = find_unused_parameters, _WRAPS
        self._weights: list[Tensor] = []
        self._trained: list[bool] = []
        self._wrap()

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._bypassed or not torch.is_grad_enabled():
            # DDP would broadcast buffers, which hangs when ranks evaluate unequal numbers of batches.
            return self.module(*inputs, **kwargs)
        if self._misses_weights():  # DDP would wait for their gradients. The update averages the others.
            return self.module(*inputs, **kwargs)
        vars(self)["_synced"] = self._ddp.require_backward_grad_sync
        return self._ddp(*inputs, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Take the module's own keys, as checkpoints hold them, as well as the wrapper's."""
        if state_dict and state_dict.keys() <= self.state_dict().keys():
            return super().load_state_dict(state_dict, *args, **kwargs)
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_ddp" not in vars(self):
                raise
            return getattr(self._owner_of(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = "_ddp" not in vars(self) or name in vars(self) or name == "module" or hasattr(type(self), name)
        if own:
            super().__setattr__(name, value)
        else:
            setattr(self._owner_of(name), name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    @contextlib.contextmanager
    def _bypassing_ddp(self) -> Iterator[None]:
        before, self._bypassed = self._bypassed, True
        try:
            yield
        finally:
            self._bypassed = before

    def _follow_freezing(self) -> bool:
        """Wrap the module anew if other weights train now than DDP knows of, and return whether it did."""
        trained = [*map(_TRAINS, self._weights)]
        if trained == self._trained or not (any(trained) and self._wraps_left):
            return False
        if self._has_communication_hook() or any(weight.grad is not None for weight in self._weights):
            return False
        self._wraps_left -= 1
        del vars(self)["_ddp"]
        gc.collect()  # With it go its hooks on the weights.
        self._wrap()
        return True

    def _has_communication_hook(self) -> bool:
        return bool(vars(self._ddp).get("_comm_hooks"))

    def _misses_weights(self) -> bool:
        return not all(map(_TRAINS, itertools.compress(self._weights, self._trained)))

    def _wrap(self) -> None:
        self._weights = list(self.module.parameters())
        self._trained = [weight.requires_grad for weight in self._weights]
        # As a submodule, it would list every parameter a second time.
        vars(self)["_ddp"] = DistributedDataParallel(self.module, find_unused_parameters=self._find_unused)
        self._fix_bucket_order()

    def _owner_of(self, name: str) -> Any:
        return self._ddp if not hasattr(self.module, name) and hasattr(self._ddp, name) else self.module

    def _fix_bucket_order(self) -> None:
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

        with torch.enable_grad():
            run_through(self._ddp, lambda: torch.stack([touch(each) for each in parameters]).sum()).backward()
        self.module.zero_grad()
