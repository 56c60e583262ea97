"""Following each non-finite value from the place where it arises.

Blame goes by data flow: only what reaches the loss or a gradient counts, so a mask or a log-probability of -inf
that does no harm is never named.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from brain_core import torch_private
from brain_core.checkpoints.finiteness import is_mask, kinds_in, numbers_of, widened
from brain_core.data.view import BatchView, as_tensor
from brain_core.logs import some_of
from brain_core.recovery.lockstep import has_subclasses, is_collective
from brain_core.tensors import is_dense
from brain_core.trees import leaves, tensors

LOSS = "the loss"
_OUTSIDE = "fit_batch, outside any module"
_FOREIGN = ", given non-finite values that no operator of this step has made"
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_NO_NEW_VALUES = {"resize_", "set_", "record_stream", "wait_tensor"}


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where non-finite values came into being.

    Attributes:
        source: ``input``, ``weight``, ``forward``, ``backward``, or ``remote`` for another rank.
        place: The place in words, which is what a replay must match.
        detail: What happened there.
        tick: How many operators had run by then.
        batch: The index of the micro-batch.
        intended: Whether they are infinities that the code asked for, as in a mask.
    """

    source: str
    place: str
    detail: str = ""
    tick: int = 0
    batch: int | None = None
    intended: bool = False


REMOTE = Origin("remote", "another rank")


class Tracer(torch_private.DispatchMode):
    """Checks the result of every operator, forward and backward, and remembers the origin of each bad one.

    ``flex_attention`` counts as one operator.

    Attributes:
        batch: The index of the micro-batch in progress.
        sent: The origin of the first values that this rank passed to the others.
        saw_fp16: Whether any operator gave an fp16 result.
    """

    supports_higher_order_operators = True  # Such as flex_attention. Each counts as one operator.

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch = 0
        self.sent: Origin | None = None
        self.saw_fp16 = False
        # By storage, so that views and in-place operators need no care of their own.
        self._origins: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()
        # The modules in progress, each with the backward node that it runs for if it is being recomputed.
        self._places: list[tuple[str, object]] = [(_OUTSIDE, None)]
        # A reentrant checkpoint builds its graph during the backward pass, where no module may see it.
        self._recomputing: str | None = None
        self._tick = 0
        # These stand in for a storage where values come from NumPy, or leave through .item().
        self._bad_array: Origin | None = None
        self._read_out: Origin | None = None

    def origin_of(self, tensor: Tensor) -> Origin | None:
        """Where the tensor's non-finite values arose, if it has any."""
        if not kinds_in(tensor):
            return None
        return self._known(tensor) or self._read_out or Origin("forward", LOSS, tick=self._tick)

    def note_state(self, kind: str, name: str, tensor: Tensor) -> None:
        """Mark a ``weight``, ``buffer`` or ``attribute`` if it is not finite to begin with. Its first name stays."""
        if not self._known(tensor) and (kinds := kinds_in(tensor)):
            detail = f"it holds {_listed(kinds)}"
            tick = 0
            if kind == "attribute":  # No skip restores it, so it may be an effect, and any other cause comes first.
                detail = f"{detail}, which this step or an earlier one may have left there"
                tick = sys.maxsize
            intended = kinds == ["-inf"] and (kind != "weight" or is_mask(tensor))
            self._mark(tensor, Origin("weight", f"the {kind} {name}", detail, tick, intended=intended))

    def note_batch(self, batch: Any) -> None:
        """Mark the batch's non-finite fields."""
        self._bad_array = None
        for name, field in BatchView(batch).fields():
            tensor = as_tensor(field)
            if kinds := kinds_in(tensor):
                detail = f"it holds {_listed(kinds)}{_bad_examples(tensor, BatchView(batch))}"
                origin = Origin("input", f"the input {name}", detail, self._tick, self.batch, is_mask(tensor))
                if tensor is field:
                    self._mark(tensor, origin)
                elif not origin.intended:
                    self._bad_array = self._bad_array or origin

    @contextlib.contextmanager
    def watching(self, modules: Mapping[nn.Module, str]) -> Iterator[None]:
        """Trace the block, and know at each operator which of the named modules it belongs to."""
        with contextlib.ExitStack() as stack:
            for module, name in modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    enter = functools.partial(self._enter, f"{name} ({_class_name(module)})")
                    stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                yield

    def call(self, place: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the function, and put whatever it does outside any module down to ``place``."""
        self._enter(place, None, args, kwargs)
        result = function(*args, **kwargs)
        self._leave(None, args, result)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclasses(types):
            return NotImplemented
        kwargs = kwargs or {}
        name = _name_of(func)
        if getattr(func, "is_view", False) or name in _NO_NEW_VALUES:
            return func(*args, **kwargs)
        self._tick += 1
        node = torch_private.current_backward_node()
        if node is None or torch.is_grad_enabled():
            self._recomputing = node and node.metadata.get(self)
        inputs = _tensors((args, kwargs))
        # An in-place operator is about to overwrite the evidence.
        causes = self._causes(inputs)
        result = func(*args, **kwargs)
        outputs = _tensors((result, _written(func, args, kwargs)))

        if name in _UNINITIALISED:
            for output in outputs:
                output.zero_()
        elif name == torch_private.ITEM_OPERATOR and causes:
            self._read_out = _worst(causes)
        elif is_collective(func):  # Its results may not have arrived yet.
            origin = _worst(causes) if causes else REMOTE
            if self.sent is None and origin is not REMOTE and not origin.intended:
                self.sent = origin
            for tensor in (*inputs, *outputs):
                self._mark(tensor, origin)
        elif name == "copy_" and not causes and self._known(args[0]) and kinds_in(args[1]):
            pass  # Gloo delivers the result of a collective from a buffer that no operator has shown.
        else:
            for output in outputs:
                self.saw_fp16 |= output.dtype is torch.float16
                if kinds := kinds_in(output):
                    self._mark(output, self._blame(func, (args, kwargs), output, kinds, causes))
        return result

    def _blame(
        self, func: Any, arguments: Any, output: Tensor, kinds: list[str], causes: list[tuple[Origin, list[str]]]
    ) -> Origin:
        node = torch_private.current_backward_node()
        place, recomputed_for = self._places[-1]
        backward = node is not None and node is not recomputed_for
        schema = torch_private.schema_of(func)
        inputs = [] if schema and schema.is_mutable else _tensors(arguments)
        if causes and schema and torch.Tag.pointwise in func.tags and inputs and _has_new_faults(output, inputs):
            causes = []

        if causes:
            cause = _worst(causes)
            # Non-finite values that the forward pass survived are not blamed for a failure in the backward pass.
            harmless = cause.intended or (backward and cause.source == "forward")
            if not harmless or (not backward and "NaN" not in kinds):
                return cause
            detail = f", given non-finite values from {cause.place}"
            intended = False
        else:
            literal = any(isinstance(each, float) and math.isinf(each) for _, each in leaves(arguments))
            intended = "NaN" not in kinds and (literal or any(map(is_mask, inputs)))
            foreign = any(map(kinds_in, inputs))
            unknown = foreign or not inputs
            if self._bad_array and unknown and not intended and not backward:
                return self._bad_array
            detail = _FOREIGN if foreign else _range_of(inputs)

        operator = _name_of(func)
        if backward:
            operator = node.name()
            place = f"the backward pass of {node.metadata.get(self, self._recomputing or place)}"
        else:
            place = _forward(place)
        dtype = " in fp16" if output.dtype is torch.float16 else ""
        detail = f"{operator} gave {_listed(kinds)}{dtype}{detail}"
        return Origin("backward" if backward else "forward", place, detail, self._tick, self.batch, intended)

    def _enter(self, place: str, module: object, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._places.append((place, torch_private.current_backward_node()))

    def _leave(self, module: object, args: Any, result: Any) -> None:
        self._claim(result)
        if not torch_private.is_transforming():
            with torch_private.without_dispatch_modes():
                self._note_foreign(result, args)
        self._places.pop()

    def _note_foreign(self, result: Any, args: Any) -> None:
        """Blame the present place for what it has made without an operator, as in NumPy or a kernel of its own."""
        for output in _tensors(result):
            if not self._known(output) and (kinds := kinds_in(output)) and not is_mask(output):
                causes = self._causes(_tensors(args))
                detail = f"it returned {_listed(kinds)} that no PyTorch operator had made"
                own = Origin("forward", _forward(self._places[-1][0]), detail, self._tick, self.batch)
                self._mark(output, _worst(causes) if causes else self._bad_array or own)

    def _claim(self, values: Any) -> None:
        """Attribute the graph's new nodes to the current place. Backward hooks would forbid in-place operators."""
        nodes: list[Any] = [field.grad_fn for _, field in BatchView(values).fields() if isinstance(field, Tensor)]
        while nodes:
            node = nodes.pop()
            if node is not None and self not in node.metadata:
                node.metadata[self] = self._places[-1][0]
                nodes += [parent for parent, _ in node.next_functions]

    def _causes(self, inputs: list[Tensor]) -> list[tuple[Origin, list[str]]]:
        return [(origin, kinds) for each in inputs if (origin := self._known(each)) and (kinds := kinds_in(each))]

    def _known(self, tensor: Tensor) -> Origin | None:
        values = numbers_of(tensor) if self._origins else None
        return None if values is None else self._origins.get(values.untyped_storage())

    def _mark(self, tensor: Tensor, origin: Origin) -> None:
        if (values := numbers_of(tensor)) is not None:
            self._origins[values.untyped_storage()] = origin


def _tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in tensors(tree) if not has_subclasses([type(tensor)])]


def _name_of(func: Any) -> str:
    return str(getattr(func, "overloadpacket", func).__name__)


def _written(func: Any, args: Any, kwargs: Any) -> list[Any]:
    """The arguments that an operator without results writes to, as the foreach ones do."""
    if (schema := torch_private.schema_of(func)) is None or schema.returns:
        return []
    values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return [values.get(each.name) for each in schema.arguments if each.alias_info and each.alias_info.is_write]


def _worst(causes: Iterable[tuple[Origin, list[str]]]) -> Origin:
    """Among an operator's non-finite inputs, the least likely to be harmless, and then the oldest."""

    def innocence(cause: tuple[Origin, list[str]]) -> tuple[Any, ...]:
        origin, kinds = cause
        return origin.intended, origin.source != "backward", kinds == ["-inf"], origin is REMOTE, origin.tick

    return min(causes, key=innocence)[0]


def _has_new_faults(output: Tensor, inputs: list[Tensor]) -> bool:
    """Whether a pointwise operator is non-finite at some place where all its inputs are finite."""
    if not all(map(is_dense, (output, *inputs))):
        return False
    new = ~output.isfinite()
    for each in inputs:
        new = new & each.isfinite().to(new.device)
    return bool(new.any()) and not any(each.isnan().any() for each in inputs)


def _range_of(inputs: list[Tensor]) -> str:
    arrays = [widened(values) for values in map(numbers_of, inputs) if values is not None and not values.is_complex()]
    if not arrays:
        return ""
    low = min(each.min().item() for each in arrays)
    high = max(each.max().item() for each in arrays)
    return f", given finite values from {low:.3g} to {high:.3g}"


def _forward(place: str) -> str:
    return f"the forward pass of {place}" if place.endswith(")") else place


def _listed(kinds: list[str]) -> str:
    return " and ".join(kinds)


def _class_name(module: nn.Module) -> str:
    """FSDP swaps in a subclass of its own."""
    kind = type(module)
    return (kind.__bases__[-1] if kind.__module__.startswith("torch.distributed.fsdp") else kind).__name__


def _bad_examples(field: Tensor, batch: BatchView) -> str:
    """Which examples of the field are not finite, by id or else by position, if it has a row for each."""
    if not is_dense(field) or field.shape[:1] != (batch.size,):
        return ""
    ids = batch.ids
    rows = (~field.isfinite()).reshape(len(field), -1).any(1).nonzero().flatten().tolist()
    names = some_of([ids[row] for row in rows] if ids else rows, 16)
    return f" in {'example' if ids else 'row'}{'s' * (len(rows) > 1)} {names}"
