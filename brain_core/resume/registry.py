"""The modules and optimizers that a Brain holds in attributes, which its hooks may assign at any time."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from brain_core.context import RunContext
from brain_core.distributed.group import world_size
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.optim import sparing_vectors
from brain_core.resume.loads import Loads
from brain_core.resume.optimizer_config import SOLE, rebuilt
from brain_core.resume.saves import Saves
from brain_core.update.optimizers import NO_OPTIMIZER, choose_optimizers

# The storage key of ``Brain.optimizer`` where ``optimizers_dict`` leaves it out.
_UNLISTED_SOLE = "_sole_optimizer"


class OptimizerRegistry:
    """Keeps the guards and the checkpoints with whatever optimizers and modules the Brain holds now.

    Attributes:
        sole: The value of ``Brain.optimizer``.
    """

    def __init__(self, context: RunContext, saves: Saves, loads: Loads) -> None:
        self._context = context
        self._loop = context.loop
        self._modules = context.modules
        self._named = context.optimizers.named
        self._saves = saves
        self._loads = loads
        self.sole: Any = None
        self._built_from: object = None  # The ``opt_class`` and the parameters that the sole optimizer was built from.

    def assign_modules(self, modules: object) -> None:
        """Replace the modules in place, in the ``ModuleDict`` that all parts share."""
        if modules is self._modules or (given := named_modules(modules)) == dict(self._modules):
            return
        if world_size() > 1 and self._named:
            raise RuntimeError("The modules are spread over the ranks already. Assign others before on_fit_start.")
        self._modules.clear()
        self._modules.update(given)
        if world_size() == 1:  # Else the plan places them.
            self._modules.to(self._context.mesh.device)
        self._context.state.transaction.expect_changes()

    def assign_optimizer(self, optimizer: Optimizer | None) -> None:
        """Replace the sole optimizer."""
        listed = self._context.brain.optimizers_dict
        if optimizer is not None and listed and SOLE in listed:
            listed[SOLE] = optimizer
        self.sole = optimizer
        self.adopt_replacements()

    def listed(self) -> dict[str, Optimizer]:
        """The optimizers that ``optimizers_step`` steps."""
        brain = self._context.brain_ref()
        if brain.optimizers_dict:
            return brain.optimizers_dict
        return {} if (sole := getattr(brain, "optimizer", None)) is None else {SOLE: sole}

    def build_optimizer(self) -> None:
        """Build the optimizer from ``opt_class``. A later fit keeps that of the first."""
        brain = self._context.brain
        if brain.opt_class is None:
            return
        if not callable(brain.opt_class):
            raise TypeError(
                f"opt_class must build an optimizer from parameters, but is a {type(brain.opt_class).__name__}. Use "
                "functools.partial(torch.optim.Adam, lr=1e-3), which is !name:torch.optim.Adam in YAML, or override "
                "init_optimizers."
            )
        source = brain.opt_class, [*map(id, self._modules.parameters())]
        parameters = self._modules.parameters()
        groups = sparing_vectors(parameters) if self._context.options.remove_vector_weight_decay else parameters
        if source != self._built_from or getattr(brain, "optimizer", None) is None:
            self._built_from = source
            brain.optimizer = brain.opt_class(groups)
            brain.optimizers_dict = {SOLE: brain.optimizer}
        elif self._loop.is_fitting and self._loop.frame.fit.feed is not None:  # Else an inner fit is starting.
            # A hook wants a fresh optimizer. Resetting in place lets a resume or a rollback undo it.
            brain.optimizer.load_state_dict(brain.opt_class(groups).state_dict())

    def step(self, names: str | Iterable[str] | None) -> bool:
        """Make one guarded update with the named optimizers, or all, and return whether it was applied."""
        if (listed := self.listed()) != self._named:
            self._adopt(listed, {})
        if not listed and names is None:
            return self._step_without_optimizer()
        # The hook gets a copy, since it may well delete from it.
        unfrozen = self._context.brain_ref().freeze_optimizers(dict(listed))
        return self._context.driver.step(choose_optimizers(listed, unfrozen, names), partial=names is not None)

    def adopt_optimizers(self) -> None:
        """Take on the listed optimizers, and those that the Brain keeps in attributes."""
        self._adopt(self.listed(), self._unlisted())

    def adopt_replacements(self) -> None:
        """In a fit, take on the optimizers that a hook has put in the place of others."""
        if self._loop.is_fitting:
            held = {name: each for name, each in (self._unlisted() | self.listed()).items() if name in self._named}
            if held.items() - self._named.items():
                self._adopt(held, {})

    def resume(self) -> None:
        """Load the latest checkpoint, into an optimizer like the one that a hook had given the run by then."""
        self.adopt_optimizers()
        if not self._loop.is_nested:
            self._rebuild(self._loads.record().get("replacement"))
            self._loads.resume()

    def choose_for_test(self, max_key: str | None, min_key: str | None) -> None:
        """Load a checkpoint, which may be from before or after a hook has changed the optimizer."""
        if not self._loop.is_fitting and SOLE in self._named:
            record = self._loads.record(max_key, min_key)
            self._rebuild(record.get("replacement") or (record.get("built") or {}).get(f"optimizer {SOLE}"))
        self._loads.choose_for_test(vars(self._context.brain.hparams), max_key, min_key)

    def warn_if_forgotten(self) -> None:
        """Warn at a fit's start if there is no optimizer: a hook that uses one may fail before the first update."""
        if self._named or is_users(self._context.brain, "fit_batch"):
            return
        if any(each.requires_grad for each in self._modules.parameters()):
            logger.warning("There is no optimizer, so only your own code can change the weights.")

    def _step_without_optimizer(self) -> bool:
        """Judge a step in which the hooks do the learning, as of k-means, and return whether it stands."""
        context = self._context
        if any(parameter.grad is not None for parameter in context.state.transaction.parameters()):
            raise ValueError(f"{NO_OPTIMIZER} If your hooks do the learning, detach the loss from the weights.")
        window = context.driver.window
        skipped = context.counters.skipped_steps
        context.driver.step({}, partial=False)
        stands = context.counters.skipped_steps == skipped
        if window is not None:
            window.applied = stands  # Such hooks count optimizer_step by themselves, if at all.
        return stands

    def _rebuild(self, record: Mapping[str, Any] | None) -> None:
        first = self._named.get(SOLE)
        if first is not None and (second := rebuilt(record, first, self._modules)) is not None:
            self._context.brain.optimizer = second
            self._saves.replace(first, second)
            self.adopt_optimizers()

    def _unlisted(self) -> dict[str, Optimizer]:
        listed = self.listed().values()
        held = {_UNLISTED_SOLE: getattr(self, "sole", None), **vars(self._context.brain)}
        return {name: each for name, each in held.items() if isinstance(each, Optimizer) and each not in listed}

    def _adopt(self, listed: Mapping[str, Optimizer], others: Mapping[str, Optimizer]) -> None:
        before = dict(self._named)
        if (listed or others) and self._context.driver.adopt(listed, others) and self._loop.is_fitting:
            for name, optimizer in before.items():
                self._saves.replace(optimizer, self._named[name])
            self._saves.register()


def named_modules(modules: object) -> dict[str, nn.Module]:
    """What was given as a Brain's modules, as a plain dict."""
    if not isinstance(modules, Mapping | nn.ModuleDict | None):
        raise TypeError('modules must map names to modules, as in {"model": model}.')
    return dict((modules or {}).items())
