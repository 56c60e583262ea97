"""The modules and optimizers that a Brain holds in attributes, which its hooks may assign at any time."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import nn
from torch.optim import Optimizer

from brain_core.distributed.group import world_size
from brain_core.interception import is_users
from brain_core.logs import logger
from brain_core.optim import sparing_vectors
from brain_core.options import RunOptions
from brain_core.state.loads import Loads
from brain_core.state.replacement import SOLE, rebuilt
from brain_core.state.run import RunState
from brain_core.state.saves import Saves
from brain_core.trees import modules_in
from brain_core.update.driver import Driver
from brain_core.update.optimizers import NO_OPTIMIZER


class Holder(Protocol):
    """The Brain, as far as it holds them."""

    hparams: Any
    opt_class: Any
    optimizer: Any
    optimizers_dict: dict[str, Optimizer] | None


class Holdings:
    """Keeps the guards and the checkpoints with whatever the Brain holds now.

    Args:
        normalizers_in: Finds the modules that keep statistics outside their buffers.
    """

    def __init__(
        self,
        holder: Holder,
        state: RunState,
        driver: Driver,
        saves: Saves,
        loads: Loads,
        options: RunOptions,
        normalizers_in: Callable[[nn.Module], Sequence[nn.Module]],
    ) -> None:
        self._holder, self._state, self._driver, self._saves, self._options = holder, state, driver, saves, options
        self._loads = loads
        self._modules, self._normalizers_in = state.layout.modules, normalizers_in
        self._watched: nn.Module = self._modules
        self._origin: object = None
        self._late: set[str] = set()

    # Modules

    def watch_modules(self) -> None:
        """Have a skip put back every module that the Brain knows of, such as a teacher in hparams."""
        holders = vars(self._holder), vars(self._holder.hparams), getattr(self._saves.checkpointer, "recoverables", {})
        self._watched = nn.ModuleList([self._modules, *(module for each in holders for _, module in modules_in(each))])
        self._state.updater.buffers.watch(self._watched, self._normalizers_in(self._watched))

    def assign_modules(self, modules: object) -> None:
        """Put these in the place of the present ones, in the ``ModuleDict`` that all parts share."""
        if modules is self._modules or (given := named_modules(modules)) == dict(self._modules):
            return
        if world_size() > 1 and self._state.optimizers.named:
            raise RuntimeError("The modules are spread over the ranks already. Assign others before on_fit_start.")
        self._modules.clear()
        self._modules.update(given)
        if world_size() == 1:  # Else the plan places them.
            self._modules.to(self._state.layout.mesh.device)
        self.watch_modules()
        self._state.updater.buffers.expect_changes()

    # Optimizers

    def listed(self) -> dict[str, Optimizer]:
        """The optimizers that ``optimizers_step`` steps."""
        if self._holder.optimizers_dict:
            return self._holder.optimizers_dict
        return {} if (sole := getattr(self._holder, "optimizer", None)) is None else {SOLE: sole}

    def build_optimizer(self) -> None:
        """Build the optimizer from ``opt_class``. A later fit keeps that of the first."""
        holder, bookmark = self._holder, self._state.bookmark
        if holder.opt_class is None:
            return
        if not callable(holder.opt_class):
            raise TypeError(
                f"opt_class must build an optimizer from parameters, but is a {type(holder.opt_class).__name__}. Use "
                "functools.partial(torch.optim.Adam, lr=1e-3), which is !name:torch.optim.Adam in YAML, or override "
                "init_optimizers."
            )
        origin, parameters = (holder.opt_class, [*map(id, self._modules.parameters())]), self._modules.parameters()
        groups = sparing_vectors(parameters) if self._options.remove_vector_weight_decay else parameters
        if origin != self._origin or getattr(holder, "optimizer", None) is None:
            self._origin, holder.optimizer = origin, holder.opt_class(groups)
            holder.optimizers_dict = {SOLE: holder.optimizer}
        elif bookmark.feed is not None and not bookmark.progress.is_starting_inner_fit:
            # A hook wants a fresh one. Resetting in place lets a resume or a rollback undo it.
            holder.optimizer.load_state_dict(holder.opt_class(groups).state_dict())

    def adopt_optimizers(self) -> None:
        """Take on the listed optimizers, and those that a hand-written ``fit_batch`` keeps in attributes."""
        self._adopt(self.listed(), self._unlisted())

    def adopt_listed(self) -> dict[str, Optimizer]:
        """Take on the listed ones alone, and return them."""
        if (listed := self.listed()) != self._state.optimizers.named:
            self._adopt(listed, {})
        return listed

    def adopt_replacements(self) -> None:
        """In a fit, take on those that a hook has put in the place of others."""
        if self._state.bookmark.feed is None:
            return
        named, unlisted = self._state.optimizers.named, self._unlisted()
        held = {name: each for name, each in (unlisted | self.listed()).items() if name in named}
        if held.items() - named.items():
            self._adopt(held, {})
        for name in sorted(unlisted.keys() - named.keys() - self._late):
            self._late.add(name)
            if self._saves.checkpointer is not None and not self._saves.names_of(unlisted[name]):
                logger.warning(
                    f"The optimizer self.{name} was built after on_fit_start, so no checkpoint has it, and a resume "
                    "starts it afresh. Build it in init_optimizers."
                )

    def resume(self) -> None:
        """Load the latest checkpoint, into an optimizer like the one that a hook had given the run by then."""
        self.adopt_optimizers()
        if self._state.bookmark.progress.is_nested:
            return
        self._rebuild(self._loads.record().get("replacement"))
        self._loads.resume()

    def choose_for_test(self, max_key: str | None, min_key: str | None) -> None:
        """Load a checkpoint, which may be from before or after a hook has changed the optimizer."""
        if self._state.bookmark.feed is None and SOLE in self._state.optimizers.named:
            record = self._loads.record(max_key, min_key)
            self._rebuild(record.get("replacement") or (record.get("built") or {}).get(f"optimizer {SOLE}"))
        self._loads.choose_for_test(vars(self._holder.hparams), max_key, min_key)

    # Without an optimizer

    def warn_if_forgotten(self) -> None:
        """At a fit's start, since a hook that uses the optimizer may fail before any gradient shows the cause."""
        if self._state.optimizers.named or is_users(self._holder, "fit_batch"):
            return
        if any(each.requires_grad for each in self._modules.parameters()):
            logger.warning("There is no optimizer, so only your own code can change the weights.")

    def step_without_optimizer(self, driver: Driver) -> bool:
        """Judge a step in which the hooks do the learning, as of k-means, and return whether it stands."""
        if any(parameter.grad is not None for parameter in self._watched.parameters()):
            raise ValueError(f"{NO_OPTIMIZER} If your hooks do the learning, detach the loss from the weights.")
        window, skipped = driver.window, self._state.counters.skipped_steps
        with self._state.sparing_health():  # The loss may be made up, to suit a loop that expects one.
            driver.step({}, partial=False)
        stands = self._state.counters.skipped_steps == skipped
        if window is not None:
            window.applied = stands  # Such hooks count optimizer_step by themselves, if at all.
        return stands

    # Details

    def _rebuild(self, record: Mapping[str, Any] | None) -> None:
        first = self._state.optimizers.named.get(SOLE)
        if first is not None and (second := rebuilt(record, first, self._modules)) is not None:
            self._holder.optimizer = second
            self._saves.replace(first, second)
            self.adopt_optimizers()

    def _unlisted(self) -> dict[str, Optimizer]:
        listed = self.listed().values()
        return {name: it for name, it in vars(self._holder).items() if isinstance(it, Optimizer) and it not in listed}

    def _adopt(self, listed: Mapping[str, Optimizer], others: Mapping[str, Optimizer]) -> None:
        before = dict(self._state.optimizers.named)
        if (listed or others) and self._driver.adopt(listed, others) and self._state.bookmark.feed is not None:
            for name, optimizer in before.items():
                self._saves.replace(optimizer, self._state.optimizers.named[name])
            self._saves.register()


def named_modules(modules: object) -> dict[str, nn.Module]:
    """What was given as a Brain's modules, as a plain dict."""
    if not isinstance(modules, Mapping | nn.ModuleDict | None):
        raise TypeError('modules must map names to modules, as in {"model": model}.')
    return dict((modules or {}).items())
