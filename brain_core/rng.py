"""The random number generators of Python, NumPy and torch, handled as one: the global ones, and an object's own."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

GENERATORS = (torch.Generator, np.random.RandomState, np.random.Generator, random.Random)


def seed_everything(seed: int) -> int:
    """Seed Python, NumPy and torch on every device, and return the seed.

    Give every rank the same seed: ``Brain.fit`` makes the ranks' random draws differ by itself.
    """
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"The seed must be a whole number from 0 to {2**32 - 1}, but is {seed!r}.")
    seed = int(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def derive_seed(*numbers: int) -> int:
    """Mix non-negative numbers into one seed, so that neighbouring inputs give unrelated streams."""
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def capture_rng(device: torch.device | None = None, *, torch_only: bool = False) -> dict[str, Any]:
    """The state of every generator, in a form that ``torch.load(weights_only=True)`` accepts."""
    state: dict[str, Any] = {}
    if not torch_only:
        numpy_state: Any = np.random.get_state()
        state["python"] = _interned(random.getstate())
        state["numpy"] = _interned((numpy_state[0], tuple(numpy_state[1].tolist()), *numpy_state[2:]))
    state["cpu"] = torch.get_rng_state()
    if device is not None and device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


@functools.lru_cache(maxsize=2)
def _interned(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """A checkpoint holds three moments' states of 625 numbers each. If they are one object, it stores them once."""
    return state


def restore_rng(state: Mapping[str, Any], device: torch.device | None = None) -> None:
    """Put back what :func:`capture_rng` returned."""
    if "python" in state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"].cpu())
    if device is not None and device.type != "cpu" and device.type in state:
        backend = torch.get_device_module(device)
        wanted = state[device.type].cpu()
        # Setting the state, even to what it is, reseeds the dropout in cuDNN's RNNs, and so changes the run.
        if torch.are_deterministic_algorithms_enabled() or not torch.equal(backend.get_rng_state(device), wanted):
            backend.set_rng_state(wanted, device)


def settle_rng(device: torch.device) -> None:
    """With deterministic algorithms, make the next draws follow from what :func:`capture_rng` can see.

    The dropout in cuDNN's RNNs has a state that cannot be read. It is seeded from the device's generator after that
    has been set, so a resumed run has the same masks only if each batch begins that way.
    """
    if torch.are_deterministic_algorithms_enabled() and device.type != "cpu":
        restore_rng(capture_rng(device, torch_only=True), device)


@contextlib.contextmanager
def preserved_rng(device: torch.device | None = None) -> Iterator[dict[str, Any]]:
    """Keep the random draws inside the block from being felt outside it. Yield the state that comes back."""
    state = capture_rng(device)
    try:
        yield state
    finally:
        restore_rng(state, device)


def capture_own_rng(holder: object) -> dict[str, Any]:
    """By attribute, the state of each generator that a data set or a sampler keeps for itself, and its epoch."""
    states = {}
    for name, value in getattr(holder, "__dict__", {}).items():
        if isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            states[name] = generator_state(value)
        elif isinstance(value, int) and name in ("epoch", "_epoch"):
            states[name] = value
    return states


def restore_own_rng(holder: object, states: Mapping[str, Any]) -> None:
    """Put back what :func:`capture_own_rng` returned."""
    for name, state in states.items():
        if isinstance(value := getattr(holder, name, None), GENERATORS):
            set_generator_state(value, state)
        elif isinstance(value, int):
            setattr(holder, name, state)


def generator_state(generator: Any) -> Any:
    """The state of one of :data:`GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    """Put back what :func:`generator_state` returned."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
