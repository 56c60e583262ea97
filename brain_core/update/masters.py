"""fp32 master weights for a model that is kept in half precision."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from brain_core.distributed.shards import local_part
from brain_core.optim import parameters_of
from brain_core.torch_private import flattened, foreach_copy_
from brain_core.update.gradients import HALVES, clear_gradients

# The elements that one call handles. More would save launches, but take memory, or on the CPU overflow its cache.
_BUCKET = 2**24
_CPU_BUCKET = 2**16


class MasterWeights:
    """An ``opt_class`` that optimizes fp32 copies of the model's bf16 and fp16 parameters.

    Updates too small for half precision add up in the copies, which are rounded into the model after each
    step. The norm and the clipping use fp32 gradients, and the copies are part of the optimizer's state dict.
    A frozen parameter gets its copy when it first has a gradient.

    Args:
        opt_class: Builds the real optimizer from parameters or parameter groups.
    """

    def __init__(self, opt_class: Callable[..., Optimizer]) -> None:
        self.opt_class = opt_class

    def __call__(self, parameters: Iterable[Any], **settings: Any) -> Optimizer:
        masters = Masters()
        optimizer = self.opt_class([masters.substitute(entry) for entry in parameters], **settings)
        masters.attach(optimizer)
        return optimizer


class Masters:
    """Keeps one optimizer's fp32 copies in step with the model."""

    def __init__(self) -> None:
        self.models: dict[Tensor, Tensor] = {}
        self._loading: list[Tensor | None] = []

    def substitute(self, entry: Any) -> Any:
        """Swap masters into a parameter, a named parameter or a parameter group."""
        if isinstance(entry, dict):
            group = [entry["params"]] if isinstance(entry["params"], Tensor) else entry["params"]
            return {**entry, "params": [self.substitute(parameter) for parameter in group]}
        if isinstance(entry, tuple):
            return entry[0], self.substitute(entry[1])
        return self._master_for(entry) if entry.dtype in HALVES and entry.requires_grad else entry

    def attach(self, optimizer: Optimizer) -> None:
        """Hook into the optimizer, so that code that steps or saves it by itself is right too."""
        vars(optimizer)["_masters"] = self
        self._optimizer = weakref.proxy(optimizer)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._before_load)
        optimizer.register_load_state_dict_post_hook(self._after_load)
        vars(optimizer)["zero_grad"] = self._zero_both  # Never undone: the optimizer is built for these masters.

    def take_gradients(self) -> None:
        """Move the model's gradients to the masters, in fp32."""
        self._promote(lambda _, parameter: parameter.grad is not None)
        fresh = []
        for master, model in self.models.items():
            if model.grad is not None and master.grad is None and _is_laid_out_like(model.grad, model):
                fresh.append(master)
            elif model.grad is not None:
                grad = model.grad.float()
                model.grad = None
                master.grad = grad if master.grad is None else master.grad + grad
        for masters, models in self._buckets(fresh):
            for master in masters:
                master.grad = torch.empty_like(master)
            foreach_copy_([local_part(each.grad) for each in masters], [local_part(each.grad) for each in models])
            clear_gradients([models])

    @contextlib.contextmanager
    def moving(self) -> Iterator[None]:
        """For a block in which the optimizer moves the masters without a step."""
        self._follow_model(self.models)
        yield
        self._lead_model(self.models)

    def _zero_both(self, set_to_none: bool = True) -> None:
        self._optimizer.__class__.zero_grad(self._optimizer, set_to_none)
        clear_gradients([self.models.values()])

    def _master_for(self, parameter: Tensor) -> Tensor:
        master = torch.nn.Parameter(parameter.detach().float())
        self.models[master] = vars(master)["_model_weight"] = parameter
        return master

    def _promote(self, wanted: Callable[[int, Tensor], bool]) -> None:
        """Give masters to the parameters that were frozen at first, or were added later."""
        index = 0
        for group in self._optimizer.param_groups:
            for place, parameter in enumerate(group["params"]):
                if parameter.dtype in HALVES and wanted(index, parameter):
                    self._optimizer.state.pop(parameter, None)
                    group["params"][place] = self._master_for(parameter)
                index += 1

    def _before_step(self, *_: Any) -> None:
        self.take_gradients()
        self._follow_model(master for master in self.models if master.grad is not None)

    def _after_step(self, *_: Any) -> None:
        self._lead_model(master for master in self.models if master.grad is not None)

    @torch.no_grad()
    def _follow_model(self, masters: Iterable[Tensor]) -> None:
        """Copy into the masters any model values written since the last step (pretrained weights, a clamp)."""
        for bucket in self._buckets(masters):
            wide, narrow = ([*map(local_part, each)] for each in bucket)
            ours = flattened(wide)
            theirs = flattened(narrow)
            merged = torch.where(ours.to(theirs.dtype) == theirs, ours, theirs).split([each.numel() for each in wide])
            foreach_copy_(wide, [part.view_as(each) for part, each in zip(merged, wide, strict=True)])

    @torch.no_grad()
    def _lead_model(self, masters: Iterable[Tensor]) -> None:
        for wide, narrow in self._buckets(masters):
            foreach_copy_([*map(local_part, narrow)], [*map(local_part, wide)])
            torch.autograd.graph.increment_version(narrow)  # A DTensor's version is separate from its shard's.

    def _buckets(self, masters: Iterable[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Masters and their parameters, in groups that one foreach kernel can take."""
        kinds: dict[object, list[list[Tensor]]] = {}
        room: dict[object, int] = {}
        for master in masters:
            kind = master.device, self.models[master].dtype, master.is_contiguous()
            if master.numel() > room.get(kind, -1):
                kinds.setdefault(kind, []).append([])
                room[kind] = _CPU_BUCKET if master.is_cpu else _BUCKET
            kinds[kind][-1].append(master)
            room[kind] -= master.numel()
        for bucket in itertools.chain.from_iterable(kinds.values()):
            yield bucket, [self.models[master] for master in bucket]

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        state["master_weights"] = [
            parameter.detach() if parameter in self.models else None for parameter in parameters_of(optimizer)
        ]

    def _before_load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        saved = self._loading = state.get("master_weights") or []
        self._promote(lambda index, _: index < len(saved) and saved[index] is not None)

    @torch.no_grad()
    def _after_load(self, optimizer: Optimizer) -> None:
        saved = self._loading
        self._loading = []
        for parameter, value in zip(parameters_of(optimizer), saved, strict=False):
            if value is not None and parameter in self.models:
                parameter.copy_(value)


def _is_laid_out_like(grad: Tensor, parameter: Tensor) -> bool:
    """A gradient may be sparse, or under tensor parallelism an unreduced partial sum."""
    return not grad.is_sparse and getattr(grad, "placements", None) == getattr(parameter, "placements", None)
