"""The last weights that are known to be good, for trials to compare with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from brain_core.checkpoints.wrappers import plain_names
from brain_core.distributed.collectives import gather_from_ranks
from brain_core.distributed.shards import is_sharded, local_part, own_part
from brain_core.host import HostCopier, to_host
from brain_core.optim import model_parameters_of
from brain_core.tensors import is_dense
from brain_core.update.gradients import tensor_norms

# Healthy training between two copies seldom multiplies a weight's size by the first, or divides it by the second.
_JUMP = 2.0
_DROP = 10.0


class Reference:
    """One copy of this rank's trainable weights, in main memory.

    Attributes:
        copies: By each weight's name. It is empty until the first update.
        frozen: The weights that have no copy.
        sizes: The :meth:`present_sizes` when the copy was taken.
    """

    def __init__(self, modules: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
        self._modules = modules
        self._optimizers = optimizers
        self.copies: dict[str, Tensor] = {}
        self.frozen: list[Tensor] = []
        self.sizes: dict[str, float] = {}

    def take(self) -> None:
        """Copy the weights that train. Every rank must call this."""
        weights = self._named()
        earlier = self.copies
        self.copies = {}
        with HostCopier() as copier:
            for name, weight in weights.items():
                if weight.requires_grad or name in earlier:
                    self.copies[name] = copier.copy(weight, reused=earlier.pop(name, None))
        self._note_frozen(weights)
        self.sizes = self._sizes_of(weights)

    def follow_thawing(self) -> None:
        """Before an update, copy the weights that have been unfrozen. They still have their old values."""
        if any(weight.requires_grad for weight in self.frozen):
            weights = self._named()
            with HostCopier() as copier:
                for name, weight in weights.items():
                    if weight.requires_grad and name not in self.copies:
                        self.copies[name] = copier.copy(weight)
            self._note_frozen(weights)

    def clear(self) -> None:
        self.copies = {}
        self.frozen = []
        self.sizes = {}

    def values(self) -> dict[Tensor, Tensor]:
        """For each weight that has a copy of its shape, this rank's part of that copy."""
        return self.matched({name: local_part(copy) for name, copy in self.copies.items()})

    def matched(self, values: Mapping[str, Any]) -> dict[Tensor, Tensor]:
        """This rank's ``values`` by the weight that each belongs to, in place of its name."""
        pairs = ((weight, values.get(name)) for name, weight in self._named().items())
        return {weight: it for weight, it in pairs if isinstance(it, Tensor) and it.shape == local_part(weight).shape}

    def have_jumped(self) -> bool:
        """Whether any weight is far larger than in the copy, or a matrix far smaller. Every rank must call this."""
        now = self.present_sizes()
        have_grown = any(not now.get(name, 0.0) <= _JUMP * max(size, 1.0) for name, size in self.sizes.items())
        return have_grown or any(
            _DROP * size < self.sizes.get(name, 0.0) for name, size in self.of_matrices(now).items()
        )

    def of_matrices(self, sizes: Mapping[str, float]) -> dict[str, float]:
        """The sizes of the matrices and kernels among these."""
        return {name: sizes[name] for name, copy in self.copies.items() if name in sizes and copy.ndim > 1}

    def present_sizes(self) -> dict[str, float]:
        """Each copied weight's root mean square, where 1 is that of a matrix with torch's default initialisation.

        Every rank must call this, and all get the same answer.
        """
        return self._sizes_of(self._named())

    def _sizes_of(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        copied = {name: each for name, each in weights.items() if name in self.copies}
        parts = [local_part(each) for each in copied.values()]
        norms = to_host(tensor_norms(parts))
        own = {name: (norm * norm, part.numel()) for name, norm, part in zip(copied, norms, parts, strict=True)}
        ranks = gather_from_ranks(own)
        sizes = {}
        for name in (name for name in own if all(name in each for each in ranks)):
            if count := sum(each[name][1] for each in ranks):
                fan_in = math.prod(copied[name].shape[1:])
                sizes[name] = math.sqrt(3 * fan_in * sum(each[name][0] for each in ranks) / count)
        return sizes

    def _named(self) -> dict[str, Tensor]:
        """The weights of the modules, and any others that an optimizer has."""
        names = plain_names(self._modules)
        for name, optimizer in self._optimizers.items():
            for index, weight in enumerate(model_parameters_of(optimizer)):
                if weight not in names:
                    names[weight] = f"optimizer {name}.{index}"
        return {names[weight]: weight for weight in _with_values(names)}

    def _note_frozen(self, weights: Mapping[str, Tensor]) -> None:
        self.frozen = [weight for name, weight in weights.items() if name not in self.copies]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.copies, "sizes": self.sizes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The weights are matched to the modules when they are used: a resume may not have built them all yet."""
        weights = self._named()
        self.copies = {}
        for name, saved in state["weights"].items():
            self.copies[name] = _laid_out(saved, weights.get(name))
        self._note_frozen(weights)
        self.sizes = dict(state["sizes"])


def _with_values(weights: Iterable[Tensor]) -> list[Tensor]:
    built = (each for each in weights if not (nn.parameter.is_lazy(each) or each.is_meta))
    return [each for each in built if is_dense(each) and (each.is_floating_point() or each.is_complex())]


def _laid_out(saved: Tensor, weight: Any) -> Tensor:
    """A checkpoint gives a sharded tensor back whole."""
    if is_sharded(weight) and not is_sharded(saved) and saved.shape == weight.shape:
        copy: Tensor = weight.detach().to("cpu", copy=True)
        local_part(copy).copy_(own_part(saved, weight))
        return copy
    return saved.to("cpu", copy=True)
