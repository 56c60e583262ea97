"""Saving from one rank of a DDP run that has failed, while the others wait in a collective or have failed too.

Under DDP each rank has all the weights and all of the optimizer's state. The ranks settle through their store which
of them saves, and none exits before it has: a launcher would kill the rest.
"""

from __future__ import annotations

import contextlib
import datetime
import uuid
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from brain_core.checkpoints.checkpointer import Checkpointer
from brain_core.checkpoints.hooks import find_save_hook
from brain_core.checkpoints.manifest import BRAIN
from brain_core.checkpoints.optimizers import is_partitioned
from brain_core.context import RunContext
from brain_core.distributed.collectives import broadcast, needs_other_ranks
from brain_core.distributed.group import rank, working_alone
from brain_core.distributed.shards import is_sharded

_LONGEST_SAVE = datetime.timedelta(hours=1)


class LoneSave:
    """Lets one rank save alone during a fit. Every rank must construct it."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._checkpointer = context.state.discovery.checkpointer
        self._key = f"lone save {broadcast(uuid.uuid4().hex)}"

    def obstacle(self) -> str | None:
        """Why one rank cannot write a whole checkpoint, if it cannot."""
        context = self._context
        checkpointer = self._checkpointer
        if not isinstance(checkpointer, Checkpointer):
            return "This checkpointer needs every rank"
        is_split = any(map(is_sharded, context.modules.parameters()))
        if is_split or any(map(is_partitioned, context.optimizers.named.values())):
            return "No rank has all of the run's state"
        for name, part in checkpointer.recoverables.items():
            has_hook = name in checkpointer.custom_save_hooks or find_save_hook(part)
            if has_hook or (name != BRAIN and needs_other_ranks(part.state_dict)):
                return f"Saving {name!r} may need every rank"
        return None

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Yield true on the first rank to arrive, which saves in the block. Other ranks wait for it, and get false."""
        world: Any = dist.group.WORLD
        store = world.get_group_store()
        try:
            is_first = store.add(self._key, 1) == 1
        except dist.DistError:  # Rank 0 has gone and the store with it, perhaps after a save of its own.
            steps = [each.meta.get("step", 0) for each in self._checkpointer.list_checkpoints()[-1:]]
            is_first = rank() == 1 and max(steps, default=0) < self._context.counters.global_step - 1
        if not is_first:
            with contextlib.suppress(dist.DistError):
                store.wait([f"{self._key} done"], _LONGEST_SAVE)
            yield False
            return
        try:
            with working_alone(), self._checkpointer.under_anothers_lock():
                yield True
        finally:
            with contextlib.suppress(dist.DistError):
                store.set(f"{self._key} done", "")
