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
    """Calls a module through DDP, and passes on its methods and attributes.

    It holds DDP instead of being one, since DDP's own attributes, such as ``dim``, would hide the module's. For the
    same reason it has no public names of its own: :func:`averager_of` gives what the package needs.
    """

    def __init__(self, module: nn.Module, *, find_unused_parameters: bool) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._averager = Averager(module, find_unused_parameters)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self._averager.choose_forward()(*inputs, **kwargs)

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        """Take the module's own keys, as checkpoints hold them, as well as the wrapper's."""
        if state_dict and state_dict.keys() <= self.state_dict().keys():
            return super().load_state_dict(state_dict, *args, **kwargs)
        return self.module.load_state_dict(state_dict, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "_averager" not in vars(self):
                raise
            return getattr(self._owner_of(name), name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = "_averager" not in vars(self) or name in vars(self) or name == "module" or hasattr(type(self), name)
        if own:
            super().__setattr__(name, value)
        else:
            setattr(self._owner_of(name), name, value)

    def __getitem__(self, key: Any) -> Any:
        return self.module[key]  # type: ignore[index]

    def _owner_of(self, name: str) -> Any:
        ddp = self._averager.ddp
        return ddp if not hasattr(self.module, name) and hasattr(ddp, name) else self.module


def averager_of(replica: Replica) -> Averager:
    """The replica's DDP, with what is known of it."""
    averager: Averager = vars(replica)["_averager"]
    return averager


def sparse_weights(module: nn.Module) -> set[Tensor]:
    """The weights whose gradients are sparse."""
    embeddings = (each for each in module.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    return {embedding.weight for embedding in embeddings if embedding.sparse}


class Averager:
    """One module's DDP, which is built anew when other weights come to train.

    Attributes:
        is_synced: Whether the last forward pass has set up the averaging of its gradients.
    """

    def __init__(self, module: nn.Module, find_unused_parameters: bool) -> None:
        self._module = module
        self._find_unused = find_unused_parameters
        self._wraps_left = _WRAPS
        self.is_synced = self._is_bypassed = False
        self._wrap()

    @property
    def weights(self) -> Iterator[Tensor]:
        """Those whose gradients DDP averages."""
        return itertools.compress(self._weights, self._trained)

    @property
    def has_communication_hook(self) -> bool:
        """Whether the user has changed how DDP averages."""
        return bool(vars(self.ddp).get("_comm_hooks"))

    def choose_forward(self) -> nn.Module:
        """DDP, or the module itself where DDP would hang."""
        if self._is_bypassed or not torch.is_grad_enabled():
            return self._module  # DDP would broadcast buffers, though ranks may evaluate unequal numbers of batches.
        if not all(map(_TRAINS, self.weights)):
            return self._module  # DDP would wait for the frozen weights' gradients. The update averages the others.
        self.is_synced = self.ddp.require_backward_grad_sync
        return self.ddp

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Leave DDP out of the block's passes."""
        before = self._is_bypassed
        self._is_bypassed = True
        try:
            yield
        finally:
            self._is_bypassed = before

    def follow_freezing(self) -> bool:
        """Wrap the module anew if other weights train now than DDP knows of, and return whether it did."""
        trained = [*map(_TRAINS, self._weights)]
        if trained == self._trained or not (any(trained) and self._wraps_left):
            return False
        if self.has_communication_hook or any(weight.grad is not None for weight in self._weights):
            return False
        self._wraps_left -= 1
        del self.ddp
        gc.collect()  # With it go its hooks on the weights.
        self._wrap()
        return True

    def _wrap(self) -> None:
        self._weights: list[Tensor] = list(self._module.parameters())
        self._trained: list[bool] = [weight.requires_grad for weight in self._weights]
        self.ddp = DistributedDataParallel(self._module, find_unused_parameters=self._find_unused)
        self._fix_bucket_order()

    def _fix_bucket_order(self) -> None:
        """Give DDP its first backward pass, after which it settles how gradients are laid out in buckets.

        The layout decides the order of the sums over ranks. If the first real step ran on the provisional
        layout, a resumed run would round differently from an uninterrupted one.
        """
        sparse = sparse_weights(self._module)
        parameters = [parameter for parameter in self._module.parameters() if parameter.requires_grad]

        def touch(parameter: Tensor) -> Tensor:
            if parameter in sparse:
                first_row = torch.zeros(1, dtype=torch.long, device=parameter.device)
                parameter = nn.functional.embedding(first_row, parameter, sparse=True)
            return parameter.sum().real.float()

        with torch.enable_grad():
            run_through(self.ddp, lambda: torch.stack([touch(each) for each in parameters]).sum()).backward()
        self._module.zero_grad()
