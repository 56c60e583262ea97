"""Weights that the loss depends on, and that training never moves."""

from __future__ import annotations

import contextlib
import math
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from brain_core.checkpoints.wrappers import plain_key
from brain_core.checks.check import Check, Seen
from brain_core.checks.graph import VIEWS, LossGraph, Node, below, inputs, is_layer, kind
from brain_core.checks.sandbox import Inconclusive, Sandbox
from brain_core.checks.source import names_a_fixed_network
from brain_core.context import RunContext
from brain_core.distributed.shards import is_sharded, local_part
from brain_core.host import to_host
from brain_core.interception import methods_naming
from brain_core.logs import some_of
from brain_core.optim import model_parameters_of, model_weight
from brain_core.records import Update
from brain_core.trees import children, expression, is_container
from brain_core.update.gradients import tensor_norms
from brain_core.update.hand_written import is_hand_written

_COMPARISONS = frozenset({"Sub", "Mul", "MseLoss", "SmoothL1Loss", "HuberLoss"})
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class _Held(NamedTuple):
    """Where a weight is kept: the expression that reaches it, and the module that it belongs to."""

    name: str
    owner: nn.Module | None


class UntrainedWeight(Check):
    """A teacher or a perceptual loss takes gradients too. It is in eval mode, or makes the targets."""

    name = "untrained_weight"
    cost = "They keep their initial values."
    fix = (
        "Put each layer in modules, in a ModuleList if it is one of a list, before the optimizer is built. "
        "If they are to stay as they are, call requires_grad_(False) on them."
    )

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._norms: dict[Tensor, Tensor] = {}
        self._unheld: list[tuple[weakref.ref[Tensor], list[int]]] = []

    def on_graph(self, graph: LossGraph) -> Seen:
        optimized = _optimized(self.context)
        strays = [weight for weight in graph.weights() if weight not in optimized]
        if not strays or not optimized or methods_naming(self.context.brain, ["add_param_group"]):
            return None
        held = _held_weights(self.context)
        if any(map(is_sharded, optimized)):  # FSDP computes with gathered copies of the optimizer's weights.
            inside = set(self.context.modules.parameters())
            strays = [weight for weight in strays if weight in held and weight not in inside]
        in_layers = _weights_of_layers(graph)
        for_targets = _behind_targets(graph, set(strays))
        for weight in strays:
            if weight not in held:
                if isinstance(weight, nn.Parameter) and weight in in_layers:
                    self._unheld.append((weakref.ref(weight), list(weight.shape)))
            elif weight not in for_targets and not _is_meant_to_stay(held[weight], weight):
                self._norms.setdefault(weight, *_norms([weight]))
        return None

    def after_first_steps(self) -> Seen:
        if (gone := [size for each, size in self._unheld if each() is None]) and not is_hand_written(
            self.context.brain
        ):
            return f"A layer with a weight of shape {gone[0]} is built anew in each pass, so it is in no optimizer."
        if not self._norms:
            return None
        optimized = _optimized(self.context)
        held = _held_weights(self.context)
        strays = [weight for weight in held if weight in self._norms and weight not in optimized]
        pairs = zip(strays, to_host([self._norms[each] for each in strays]), to_host(_norms(strays)), strict=True)
        names = [held[weight].name for weight, before, now in pairs if before == now and weight.requires_grad]
        return f"These weights take gradients, but are in no optimizer: {some_of(names, 4)}." if names else None


class CutGradient(Check):
    """An unused weight does not move the loss. One under ``no_grad``, or in a target network, is meant to stay."""

    name = "cut_gradient"
    cost = "That part of the model does not train while this lasts."
    fix = (
        "Look for .detach(), .data, .numpy() or torch.tensor(...) on its output, and pass use_reentrant=False to "
        "checkpoint. If it is to stay as it is, call requires_grad_(False) on it."
    )

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._reached: set[Tensor] = set()
        self._norms: dict[Tensor, Tensor] = {}

    def on_update(self, update: Update) -> Seen:
        if self.context.options.is_throwaway:
            parameters = [each for group in update.parameters.values() for each in group if each.requires_grad]
            self._reached.update(model_weight(each) for each in parameters if each.grad is not None)
            waiting = [weight for weight in map(model_weight, parameters) if weight not in self._reached]
            for weight in waiting:
                if not nn.parameter.is_lazy(weight):
                    self._norms.setdefault(weight, *_norms([weight]))
        return None

    def probe(self, sandbox: Sandbox) -> Seen:
        names = self._unmoved()
        if not names:
            return None
        without_grad: set[Tensor] = set()
        with sandbox.running(sandbox.batch, training=True, around=_noting(without_grad)) as result:
            loss = float(result.loss.detach())
            spared = {*without_grad, *LossGraph(result.loss).weights()}
        suspects = [weight for weight in names if weight not in spared]
        if sandbox.loss(sandbox.batch, training=True) != loss:
            raise Inconclusive

        def matter(weights: list[Tensor]) -> bool:
            with sandbox.nudging(weights):
                return not math.isclose(sandbox.loss(sandbox.batch, training=True), loss, rel_tol=1e-6)

        if not (suspects and matter(suspects)):
            return None
        while len(suspects) > 1:
            half = suspects[: len(suspects) // 2]
            suspects = half if matter(half) else suspects[len(half) :]
        return f"The weight {names[suspects[0]]} has had no gradient so far, and yet the loss changes when it does."

    def _unmoved(self) -> dict[Tensor, str]:
        """The optimizers' weights that have had no gradient, and that nothing else has moved either."""
        modules = self.context.modules
        copies = _copies_of_trained_entries(modules, self._reached)
        names: dict[Tensor, str] = {}
        for key, weight in modules.named_parameters():
            name = plain_key(modules, key)
            is_excused = weight in self._reached or weight in copies or names_a_fixed_network(name)
            if weight in self._norms and not is_excused and torch.equal(self._norms[weight], *_norms([weight])):
                names[weight] = name
        return names


def _norms(weights: list[Tensor]) -> list[Tensor]:
    return tensor_norms([local_part(weight) for weight in weights])


def _optimized(context: RunContext) -> set[Tensor]:
    return {weight for each in context.optimizers.named.values() for weight in model_parameters_of(each)}


def _weights_of_layers(graph: LossGraph) -> set[Tensor]:
    """Those that a layer computes with. An adversarial perturbation is added to an input instead."""
    operands = [each for node in graph.nodes if is_layer(node) for each in inputs(node)]
    return {
        node.variable for node in below(operands, lambda each: kind(each) in VIEWS) if kind(node) == "AccumulateGrad"
    }


def _is_meant_to_stay(held: _Held, weight: Tensor) -> bool:
    is_in_eval_mode = held.owner is not None and not held.owner.training
    return is_in_eval_mode or names_a_fixed_network(held.name) or not isinstance(weight, nn.Parameter)


def _held_weights(context: RunContext) -> dict[Tensor, _Held]:
    """The weights in ``modules``, in hparams and on the Brain, registered or not."""
    held: dict[Tensor, _Held] = {}
    seen: set[int] = set()

    def visit(value: Any, name: str, owner: nn.Module | None, depth: int) -> None:
        if isinstance(value, Tensor):
            if value.requires_grad:
                held.setdefault(value, _Held(name, owner))
        elif id(value) in seen or not depth:
            return
        elif isinstance(value, nn.Module):
            seen.add(id(value))
            plain = [(key, each) for key, each in vars(value).items() if key not in _MODULE_INTERNALS]
            for key, each in [*value.named_parameters(recurse=False), *value.named_children(), *plain]:
                visit(each, f"{name}.{key}", value, 3)
        elif isinstance(value, types.SimpleNamespace) or (is_container(value) and len(value) <= 1000):
            for key, each in children(value):
                visit(each, expression(name, (key,)), owner, depth - 1)

    visit(context.modules, "modules", None, 3)
    for key, value in vars(context.brain).items():
        visit(value, key if key == "hparams" else f"self.{key}", None, 3)
    return held


def _behind_targets(graph: LossGraph, strays: set[Tensor]) -> set[Tensor]:
    """The weights of any network whose output no trained weight affects, and which the loss compares with one."""
    pending = [node for node in graph.of_kind("AccumulateGrad") if node.variable not in strays]
    trained: set[Node] = set(pending)
    while pending:
        new = [each for each in graph.consumers[pending.pop()] if each not in trained]
        trained.update(new)
        pending += new
    comparisons = (node for node in graph.tail if node in trained and kind(node) in _COMPARISONS)
    sides = (below([each]) for node in comparisons for each in inputs(node) if each not in trained)
    networks = (side for side in sides if any(map(is_layer, side)))
    return {node.variable for side in networks for node in side if kind(node) == "AccumulateGrad"}


def _copies_of_trained_entries(modules: nn.ModuleDict, reached: set[Tensor]) -> set[Tensor]:
    """The weights of each entry of ``modules`` that is built like one that trains, as a target network is."""
    entries = [list(entry.parameters()) for entry in modules.values()]
    shapes = [[None if nn.parameter.is_lazy(each) else each.shape for each in entry] for entry in entries]
    trained = [own for own, entry in zip(shapes, entries, strict=True) if reached.intersection(entry)]
    pairs = zip(shapes, entries, strict=True)
    return {each for own, entry in pairs if own in trained and reached.isdisjoint(entry) for each in entry}


@contextlib.contextmanager
def _noting(without_grad: set[Tensor]) -> Iterator[None]:
    """Collect the weights of the modules that run under ``no_grad``, unless a reentrant checkpoint may be the cause."""
    called: set[nn.Module] = set()

    def note(module: nn.Module, _: Any) -> None:
        if not torch.is_grad_enabled():
            called.add(module)

    with nn.modules.module.register_module_forward_pre_hook(note), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    if not any("None of the inputs have requires_grad" in str(each.message) for each in caught):
        without_grad.update(weight for module in called for weight in module.parameters())
