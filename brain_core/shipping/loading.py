"""``load_weights``: saved weights into a module of the user's."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brain_core.checkpoints.errors import CheckpointError
from brain_core.checkpoints.mismatch import module_mismatches
from brain_core.checkpoints.modes import in_modes, modes_of
from brain_core.checkpoints.origins import digest_of
from brain_core.checkpoints.sharded import shard_like
from brain_core.checkpoints.wrappers import load_plain_state, plain_key, plain_state, vacant_buffers, with_plain_keys
from brain_core.distributed.shards import is_sharded, joined
from brain_core.logs import logger, some_of
from brain_core.paths import is_url
from brain_core.shipping.files import SUFFIXES, read_file
from brain_core.shipping.weights import Weights, read_weights


def load_weights(
    module: nn.Module,
    run: str | os.PathLike[str],
    name: str | None = None,
    *,
    min_key: str | None = None,
    max_key: str | None = None,
    skip: str | Iterable[str] = (),
) -> None:
    """Give a module the weights that ``evaluate`` would test, averaged if the run validated so.

    Args:
        module: It may be compiled, wrapped by DDP or sharded. If it is sharded, every rank must call this.
        run: A run's output folder, its folder of checkpoints, one checkpoint, or an exported file.
        name: The module's name in the checkpoint, if that holds several.
        min_key, max_key: Chooses the checkpoint. By default the run's own key does, and without one the latest is used.
        skip: Patterns of keys not to load, such as ``head`` or ``layers.*.bias``. A pattern covers all keys below it.

    Raises:
        CheckpointError: If the weights cannot be had, or another key or shape differs. The module is then unchanged.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"load_weights takes the module first and then the run, but got a {type(module).__name__}.")
    weights = _read(Path(run), name, min_key, max_key)
    with in_modes(module, weights.modes):
        current = plain_state(module)
        state = copy.copy(with_plain_keys(weights.state, current))
        skipped = _matching([skip] if isinstance(skip, str) else list(skip), [*current, *state, *weights.left_out])
        for key in skipped:
            state.pop(key, None)
        frozen = {key: digest for key, digest in weights.left_out.items() if key not in skipped}
        ties = _ties(module)
        # Files of other libraries have a tied weight under only one of its keys.
        state |= {key: state[other] for key, other in ties if key not in state and other in state}
        kept = {key: value for key, value in current.items() if key not in state and (key in skipped or key in frozen)}
        problems = module_mismatches({**frozen, **kept, **state}, current, vacant_buffers(module))
        if problems := problems or _value_mismatches(state, current, frozen, ties):
            raise CheckpointError(
                f"Cannot load {weights.origin}: {some_of(problems, separator='; ')}. Build the module as it was when "
                "saved, or leave those keys out with skip."
            )
        _load(module, state)
    if averages := {key: value for key, value in weights.averages.items() if key not in skipped}:
        with in_modes(module, dict.fromkeys(modes_of(module), True)):  # As EMA does, since eval() may merge weights.
            _load(module, averages)
    logger.info(f"Loaded {weights.origin}.")


def _read(run: Path, name: str | None, min_key: str | None, max_key: str | None) -> Weights:
    if is_url(run) or run.is_dir() or not (run.is_file() or run.suffix in SUFFIXES):
        return read_weights(run, name, min_key, max_key)
    if (name, min_key, max_key) != (None, None, None):
        raise ValueError(f"{run} holds one module's weights, so a name or a key has nothing to choose from.")
    return read_file(run)


def _matching(patterns: Sequence[str], keys: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := {key for key in keys if fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")}):
            raise CheckpointError(f"skip has {pattern!r}, which matches no key. The keys are {some_of(keys)}.")
        matched |= found
    return matched


def _ties(module: nn.Module) -> list[tuple[str, str]]:
    """Each ordered pair of keys under which the module has one tensor."""
    keys: dict[int, list[str]] = {}
    for key, value in module.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            keys.setdefault(id(value), []).append(plain_key(module, key))
    return [(key, other) for group in keys.values() for key in group for other in group if key != other]


def _value_mismatches(
    state: Mapping[str, Any], current: Mapping[str, Any], frozen: Mapping[str, str], ties: Sequence[tuple[str, str]]
) -> list[str]:
    """What ``load_state_dict`` would accept, though the module would not become the one that was saved."""
    if on_meta := [key for key, value in current.items() if isinstance(value, Tensor) and value.is_meta]:
        return [f"{key!r} is on the meta device, and needs to_empty() first" for key in on_meta]
    untied = [
        f"{key!r} and {other!r} are tied in the module, and differ in the checkpoint"
        for key, other in ties
        if key < other and key in state and not torch.equal(state[key], state[other])
    ]
    return untied + [
        f"{key!r} was left out by skip_frozen, and has other values in the module than in the run's base model"
        for key, digest in frozen.items()
        if key not in current or digest_of(joined(current[key]).cpu()) != digest
    ]


def _load(module: nn.Module, state: dict[str, Any]) -> None:
    """Load these keys, and leave the others as they are."""
    current = plain_state(module)
    state = copy.copy(state)  # With its version numbers.
    for key, value in current.items():
        if key not in state:
            state[key] = value
        elif is_sharded(value):
            state[key] = shard_like(state[key], value)
    load_plain_state(module, state)
