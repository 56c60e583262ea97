"""Keeping some modules as they are, for a while or for good."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from brain_core.callback import Callback
from brain_core.callbacks.backward_in_eval import needing_training_flag, without_dropout
from brain_core.checkpoints.wrappers import plain_key
from brain_core.guards import settings
from brain_core.interception import intercepting
from brain_core.logs import logger
from brain_core.parts import listed
from brain_core.protocols import Run
from brain_core.records import Step
from brain_core.stage import Stage
from brain_core.state.eval_mode import note_pause, resume_training

# For each frozen weight and module, how many hold it, since the names of two callbacks may overlap, and its undo.
_HOLDS: dict[Any, tuple[int, Callable[[], object]]] = {}


class Freeze(Callback):
    """Keeps modules from training, and in eval mode, so that their BatchNorm statistics stay and their dropout is off.

    With both ``until_step`` and ``until_epoch``, the earlier one counts.

    Args:
        modules: One or more names, each beginning with a key of the Brain's modules, as in ``model.layers.[0-3]``.
        until_step: They thaw once so many updates have been applied.
        until_epoch: They thaw when the epoch of this number begins.
    """

    storage_key = "Freeze"

    def __init__(
        self, modules: str | Sequence[str], *, until_step: int | None = None, until_epoch: int | None = None
    ) -> None:
        self.modules: list[str] = listed(modules)
        if not self.modules or not all(isinstance(name, str) for name in self.modules):
            raise ValueError(f"Freeze takes the names of modules, such as model.encoder, but got {modules!r:.80}.")
        self.until_step = None if until_step is None else settings.count(self, "until_step", until_step, least=0)
        self.until_epoch = None if until_epoch is None else settings.count(self, "until_epoch", until_epoch, least=0)
        self._root = nn.ModuleDict()
        self._found: list[nn.Module] = []
        self._held: list[Any] = []
        self._epoch: Any = None
        self._is_frozen = True

    def on_fit_start(self, run: Run) -> None:
        named = {plain_key(run.modules, name): module for name, module in run.modules.named_modules() if name}
        self._root = run.modules
        self._found = [module for pattern in self.modules for module in _matching(pattern, named)]
        self._epoch = self._epoch if run.global_step else None
        self._set(frozen=not self._is_over(run))

    def on_stage_start(self, run: Run, stage: Stage, epoch: Any) -> None:
        if stage == Stage.TRAIN:
            self._epoch = None if self.until_epoch is None else int(epoch)
            self._follow(run)

    def on_step_end(self, run: Run, step: Step) -> None:
        self._follow(run)

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._release()
        self._root = nn.ModuleDict()
        self._found = []

    def _is_over(self, run: Run) -> bool:
        by_epoch = self.until_epoch is not None and self._epoch is not None and self._epoch >= self.until_epoch
        return by_epoch or (self.until_step is not None and run.optimizer_step >= self.until_step)

    def _follow(self, run: Run) -> None:
        if self._is_frozen == self._is_over(run):
            self._set(frozen=not self._is_frozen)
            state = "is frozen" if self._is_frozen else "trains"
            logger.info(f"From step {run.global_step + 1} on, {', '.join(self.modules)} {state}.")

    def _set(self, *, frozen: bool) -> None:
        self._release()
        self._is_frozen = frozen
        for module in self._found if frozen else ():
            resume_training(module, self._root)  # It may have arrived in eval mode.
            note_pause(module)
            self._held += [*module.modules(), *module.parameters()]
        for each in self._held:
            _HOLDS[each] = (_HOLDS[each][0] + 1, _HOLDS[each][1]) if each in _HOLDS else (1, _hold(each))
        for module in self._found:
            resume_training(module, self._root)  # What is held stays in eval mode.

    def _release(self) -> None:
        while self._held:
            count, undo = _HOLDS.pop(each := self._held.pop())
            if count > 1:
                _HOLDS[each] = count - 1, undo
            else:
                undo()

    def state_dict(self) -> dict[str, Any]:
        return {"frozen": self._is_frozen, "epoch": self._epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A rollback to before the step of the thaw freezes them again. It does not take the epoch back."""
        if not self._found:
            self._epoch = state["epoch"]
        elif state["frozen"] and not self._is_frozen and (self._epoch is None or self._epoch < (self.until_epoch or 0)):
            self._set(frozen=True)


def _matching(pattern: str, named: Mapping[str, nn.Module]) -> list[nn.Module]:
    depth = pattern.count(".")
    peers = [name for name in named if name.count(".") == depth]
    if not (names := [name for name in peers if name == pattern or fnmatch.fnmatchcase(name, pattern)]):
        known = ", ".join((peers or list(named))[:20])
        raise ValueError(f"Freeze finds no module {pattern!r}. A name begins with its key in modules, as in {known}.")
    return [named[name] for name in names]


def _hold(part: Tensor | nn.Module) -> Callable[[], object]:
    if isinstance(part, nn.Module):
        stack = contextlib.ExitStack()
        layers = needing_training_flag(part)
        if layers and layers[-1] is part:
            stack.enter_context(without_dropout(part))
            stack.callback(setattr, part, "training", False)
        stack.enter_context(intercepting(part, "train", functools.partial(_stay_in_eval, layers)))
        return stack.close
    undo = functools.partial(setattr, part, "requires_grad", part.requires_grad)
    part.requires_grad = False
    return undo


def _stay_in_eval(flagged: list[nn.Module], train: Callable[[bool], nn.Module], mode: bool = True) -> nn.Module:
    module = train(False)
    for layer in flagged:
        layer.training = mode
    return module
