"""Telling the modules that a user has chosen to keep in eval mode from those that merely are in it.

A module is in eval mode by chance after a validation, and when it is a pretrained model that has just been loaded.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator

from torch import nn

from brain_core.checkpoints.modes import is_setting_modes
from brain_core.checkpoints.wrappers import plain_key, unwrap
from brain_core.interception import intercepting, patching
from brain_core.spans import all_of
from brain_core.torch_private import NormLayer

# By id: the modules that are out of training mode only for a while, the paused modules that had trainable weights,
# and the modules that a fit has had in training mode.
# Several Brains may take turns with one model, so the process has one record.
_paused: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_was_trainable: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_has_trained: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# The ids of the layers that count as in eval mode, although with_training_flag has set their flag.
_flagged: set[int] = set()


def chosen_for_eval(modules: nn.ModuleDict) -> dict[str, nn.Module]:
    """The frozen entries and the normalisation layers that the user has put in eval mode, by plain key."""
    return {key: module for key, (module, is_chosen) in eval_choices(modules).items() if is_chosen}


def eval_choices(modules: nn.ModuleDict) -> dict[str, tuple[nn.Module, bool]]:
    """Each entry and each normalisation layer by plain key, with whether it is to stay in eval mode."""
    entries = {key: unwrap(entry) for key, entry in modules.items()}
    for key, entry in list(entries.items()):
        if isinstance(entry, nn.ModuleList | nn.ModuleDict):
            entries |= {f"{key}.{name}": unwrap(member) for name, member in entry.named_children()}
    choices = {key: (entry, not _is_training(entry) and _is_frozen(entry)) for key, entry in entries.items()}
    for key, layer in modules.named_modules():
        if isinstance(layer, NormLayer):
            is_chosen = not _is_training(layer) and (_is_frozen(layer) or _is_singled_out(modules, key))
            choices[plain_key(modules, key)] = layer, is_chosen
    return choices


def note_pause(root: nn.Module) -> None:
    """Call this before the module leaves training mode for a while, so that its eval mode is not taken for a choice."""
    for module in root.modules():
        if _is_training(module):
            _paused[id(module)] = module
            if not _is_frozen(module):
                _was_trainable[id(module)] = module


def set_choice(module: nn.Module, *, stays_in_eval: bool) -> None:
    """Make or withdraw the user's choice, as a resume must."""
    if stays_in_eval:
        module.eval()
        _forget(module)
    else:
        _paused.update({id(each): each for each in module.modules()})


def note_choices_between_calls(modules: nn.ModuleDict) -> None:
    """Infer the user's ``eval()`` calls between fits, which leave no trace on a module that a test left in eval mode.

    A module counts as chosen if it has been frozen since, or if its parent is back in training mode without it.
    """
    for key, module in modules.named_modules():
        parent = modules.get_submodule(key.rpartition(".")[0])
        is_left_behind = parent.training and id(parent) in _paused
        if is_left_behind or (id(module) in _was_trainable and _is_frozen(module)):
            _forget(module)


def note_arrival(modules: nn.ModuleDict) -> None:
    """A frozen module that an earlier Brain has only tested, such as a teacher, keeps its eval mode in a new one."""
    for module, _ in eval_choices(modules).values():
        if id(module) not in _has_trained and _is_frozen(module):
            _forget(module)


@contextlib.contextmanager
def hearing_eval_calls() -> Iterator[None]:
    """Record ``eval()`` calls in the block. After a validation they change no flag, so could not be detected later."""
    depth = 0

    def hear(train: Callable[..., nn.Module], module: nn.Module, mode: bool = True) -> nn.Module:
        nonlocal depth
        if not (mode or depth or is_setting_modes.get()):
            if _is_frozen(module) or _is_leaf(module):
                _forget(module)
            else:  # The hook evaluates a model that trains, and counts on the loop to switch it back.
                note_pause(module)
        depth += 1
        try:
            return train(module, mode)
        finally:
            depth -= 1

    with patching(nn.Module, "train", hear):
        yield


@contextlib.contextmanager
def with_training_flag(layer: nn.Module) -> Iterator[None]:
    """Set only ``layer.training`` inside the block. The layer still counts as chosen for eval mode."""
    _flagged.add(id(layer))
    layer.training = True
    try:
        yield
    finally:
        layer.training = False
        _flagged.discard(id(layer))


def resume_training(module: nn.Module, modules: nn.ModuleDict) -> None:
    """Put the module, which is ``modules`` or a part of them, in training mode, except where the user has chosen."""
    with all_of(intercepting(each, "train", _unchanged) for each in chosen_for_eval(modules).values()):
        module.train()
    end_pause(module)


def end_pause(module: nn.Module) -> None:
    """Call this once the module is back in training mode, so that a later ``eval()`` counts as a choice again."""
    for each in module.modules():
        if each.training:
            _has_trained[id(each)] = each
            _paused.pop(id(each), None)
            _was_trainable.pop(id(each), None)


def _unchanged(train: Callable[[bool], nn.Module], mode: bool = True) -> None:
    """Stands in for ``train``, since a switch there and back could round the module's weights."""


def _forget(root: nn.Module) -> None:
    for module in root.modules():
        _paused.pop(id(module), None)
        _was_trainable.pop(id(module), None)


def _is_training(module: nn.Module) -> bool:
    return (module.training and id(module) not in _flagged) or id(module) in _paused


def _is_frozen(module: nn.Module) -> bool:
    has_weights = next(module.parameters(), None) is not None
    return has_weights and not any(weight.requires_grad for weight in module.parameters())


def _is_singled_out(modules: nn.ModuleDict, key: str) -> bool:
    """Whether the layer's parent and siblings are in training mode, unlike in a newly loaded pretrained model."""
    parent = modules.get_submodule(key.rpartition(".")[0])
    return all(_is_training(each) for each in (parent, *parent.children()) if not isinstance(each, NormLayer))


def _is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None
