"""A state dict that holds a scheduler or an optimizer, as that of a warm-up may hold the scheduler which follows it."""

from __future__ import annotations

from typing import Any

from brain_core.checkpoints.errors import CheckpointError
from brain_core.optim import is_optimizer, is_schedule
from brain_core.trees import Address, is_container, is_row, leaves, objects, replaced, spell

_HELD = "__brain_core_held__"
_FUNCTIONS = "lr_lambdas"


def flat_state(obj: Any, above: tuple[int, ...] = ()) -> Any:
    """The object's state dict, with each object's state in its place. An optimizer is saved by itself."""
    state = obj.state_dict()
    above = (*above, id(obj))
    held = {
        address: {_HELD: None if is_optimizer(leaf) or id(leaf) in above else flat_state(leaf, above)}
        for address, leaf in objects(state)
        if _has_state(leaf)
    }
    return replaced(state, held)


def load_flat_state(obj: Any, state: Any) -> None:
    """Undo :func:`flat_state`. The object keeps those that it holds, and they are loaded in place."""
    held = {address: leaf[_HELD] for address, leaf in leaves(state, _is_plain_container) if _is_held(leaf)}
    current = dict(leaves(obj.state_dict())) if held else {}
    for address, inner in held.items():
        if not _has_state(current.get(address)):
            raise CheckpointError(f"its state holds an object under {spell(address)!r}, where it now has none")
        if inner is not None:
            load_flat_state(current[address], inner)
    obj.load_state_dict(_without_spare_functions(obj, replaced(state, {at: current[at] for at in held})))


def _without_spare_functions(obj: Any, state: Any) -> Any:
    """A ``LambdaLR`` has a function for each group, and fails on the state of more than it has now."""

    def lists(tree: Any) -> dict[Address, Any]:
        found = leaves(tree, lambda value: is_container(value) and not (type(value) is dict and _FUNCTIONS in value))
        return {(*at, _FUNCTIONS): leaf[_FUNCTIONS] for at, leaf in found if type(leaf) is dict}

    saved = lists(state) if is_schedule(obj) else {}
    current = lists(obj.state_dict()) if saved else {}
    return replaced(state, {at: saved[at][: len(current[at])] for at in saved.keys() & current.keys()})


def _has_state(value: object) -> bool:
    return hasattr(type(value), "load_state_dict") and (is_schedule(value) or is_optimizer(value))


def _is_plain_container(value: Any) -> bool:
    return is_container(value) and not (is_row(value) or _is_held(value))


def _is_held(value: object) -> bool:
    return isinstance(value, dict) and _HELD in value
