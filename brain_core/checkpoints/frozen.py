"""The weights that a checkpoint leaves out, and how a load comes by them.

A module's entry in the manifest lists them under ``frozen``. Under ``thawed`` are those that an earlier checkpoint
or snapshot left out and that have changed since, whose first values a load must therefore not lose.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, distributed

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.origins import Origins, digest_of, weights_in, without_idle_masters
from brain_core.checkpoints.recoverable import Recoverable
from brain_core.checkpoints.wrappers import plain_state
from brain_core.distributed.collectives import gather_from_ranks, in_step
from brain_core.distributed.group import world_size
from brain_core.distributed.shards import is_sharded, joined
from brain_core.logs import some_of
from brain_core.optim import masters_of


def weights_of(item: Recoverable) -> dict[str, Tensor]:
    """The weights that could be left out. What a hook saves or loads is its own affair."""
    is_ours = item.is_module and item.save_hook is None and item.load_hook is None
    return weights_in(item.obj, plain_state(item.obj)) if is_ours else {}


class Omissions:
    """What one save leaves out. Every rank must make it, and make the same calls."""

    def __init__(self, items: Sequence[Recoverable], origins: Origins, *, skip_frozen: bool) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._weights: set[Tensor] = set()
        if not any(gather_from_ranks(bool(origins))):
            return
        for item in items:
            weights = in_step(weights_of, item)
            known = {key: weight for key, weight in weights.items() if weight in origins}
            untouched = {key for key, weight in known.items() if origins.is_untouched(weight) and _is_at_hand(weight)}
            built = {key for key in untouched if skip_frozen and origins[known[key]].is_built}
            relied_on = {key for key, weight in known.items() if origins[weight].is_relied_on}
            for theirs in gather_from_ranks((untouched, built, relied_on)):
                untouched = untouched & theirs[0]
                built = built & theirs[1]
                relied_on = relied_on | theirs[2]
            frozen: dict[str, str | None] = dict.fromkeys(sorted(built | (relied_on & untouched)))
            for key in sorted(built):
                frozen[key] = _whole_digest(origins, known[key], known[key])
                origins[known[key]].rely_on(known[key])
                self._weights.add(known[key])
            entry = {"frozen": frozen, "thawed": sorted(relied_on - untouched)}
            self._entries[item.name] = {key: value for key, value in entry.items() if value}

    def entry(self, item: Recoverable) -> dict[str, Any]:
        """What the manifest says of them."""
        return self._entries.get(item.name, {})

    def reduced(self, item: Recoverable, state: Any) -> Any:
        """The recoverable's state without them."""
        if self._weights and item.is_optimizer and item.save_hook is None and masters_of(item.obj):
            slim = without_idle_masters(item.obj, state, self._weights.__contains__)
            # A shard may have moved on one rank alone.
            votes = gather_from_ranks([each is None for each in slim.get("master_weights", ())])
            return slim if all(vote == votes[0] for vote in votes) else state
        if keys := left_out(self.entry(item)):
            state = copy.copy(state)
            for key in keys:
                del state[key]
        return state


class Base:
    """The values that a checkpoint has left out of one module, taken from that module.

    Attributes:
        values: By key. They may be shared with the module.

    Raises:
        CheckpointError: If the module does not have them.
    """

    def __init__(self, item: Recoverable, entry: Mapping[str, Any], origins: Origins) -> None:
        self._entry = entry
        self._origins = origins
        self._digests = left_out(entry)
        self._weights = weights_of(item) if entry.keys() & {"frozen", "thawed"} else {}
        self.values: dict[str, Tensor] = {}
        if absent := [key for key in self._digests if key not in self._weights]:
            raise CheckpointError(
                f"it was saved with skip_frozen and leaves out {_some(absent)}, which the module lacks or loads "
                "through a hook. Build the base model that the run began with, or use another folder"
            )
        for key in self._digests:
            if (values := origins.of(self._weights[key]).values(self._weights[key])) is None:
                raise CheckpointError(
                    f"it was saved with skip_frozen and leaves out {key!r}, which this process has overwritten since. "
                    "Load it into a model that is newly built. To have such a weight always saved, let it require "
                    "gradients or make it a buffer"
                )
            self.values[key] = values

    def check(self) -> None:
        """Raise unless they are the values that were left out. If they are sharded, every rank must call this."""
        found = {key: _whole_digest(self._origins, self._weights[key], each) for key, each in self.values.items()}
        if other := [key for key, digest in self._digests.items() if found[key] != digest]:
            raise CheckpointError(
                f"it was saved with skip_frozen on a different base model. It leaves out {_some(other)} with other "
                f"values than the module's: {self._digests[other[0]]} then, {found[other[0]]} now. Before the load, "
                "build the frozen weights as the run did, from the same pretrained model or seed and in the same "
                "dtype. Or use another folder"
            )

    def completed(self, state: Any, *, whole: bool = False) -> Any:
        """The saved state with these values, which for a ``whole`` one are in main memory and not sharded."""
        if self.values:
            state = copy.copy(state)
            state.update({key: joined(each).cpu() if whole else each for key, each in self.values.items()})
        return state

    def before_load(self) -> None:
        """Keep the first values that the load overwrites, for an earlier checkpoint or snapshot."""
        for key in self._weights.keys() & self._entry.get("thawed", ()):
            self._origins.of(self._weights[key]).keep(self._weights[key])

    def after_load(self) -> None:
        """Rely on what the run that saved it relied on."""
        for key in [*self._entry.get("frozen", ()), *self._entry.get("thawed", ())]:
            if (weight := self._weights.get(key)) is not None:
                self._origins.of(weight).rely_on(weight)
                if key in self.values:
                    self._origins[weight].settle(weight)


def left_out(entry: Mapping[str, Any]) -> dict[str, str]:
    """The digest of each weight that a recoverable's file lacks."""
    return {key: digest for key, digest in entry.get("frozen", {}).items() if digest is not None}


def _whole_digest(origins: Origins, weight: Tensor, values: Tensor) -> str:
    """It is the same in any layout. Shards are gathered for it only once."""
    origin = origins[weight]
    origin.whole = origin.whole or digest_of(joined(values).cpu())
    return origin.whole


def _is_at_hand(weight: Tensor) -> bool:
    """Inside ``run_on_main`` the other ranks' shards are not."""
    return not is_sharded(weight) or world_size() == distributed.get_world_size()


def _some(keys: Sequence[str]) -> str:
    return some_of([*map(repr, keys)], 1)
