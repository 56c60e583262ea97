"""Agreement between ranks on Python values. With one process, nothing here communicates."""

from __future__ import annotations

import itertools
import pickle
import traceback
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch.distributed as dist

from brain_core.distributed.group import is_main, rank, working_alone, world_size

T = TypeVar("T")


def gather_from_ranks(value: T) -> list[T]:
    """Return every rank's ``value``, in rank order, on every rank. All ranks must call it.

    The value is pickled, so move tensors to the CPU first. With one process the result is ``[value]``.
    """
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def broadcast(value: T) -> T:
    """Return rank 0's ``value`` on every rank."""
    carrier = [value]
    if world_size() > 1:
        dist.broadcast_object_list(carrier, 0)
    return carrier[0]


def run_on_main(
    func: Callable[..., T], args: Iterable[Any] | None = None, kwargs: Mapping[str, Any] | None = None
) -> T:
    """Call ``func(*args, **kwargs)`` on rank 0 while the others wait. All ranks must call it.

    Every rank gets the result (the others get ``None`` if it cannot be pickled). If ``func`` raises, every
    rank raises.
    """
    if world_size() == 1:
        return func(*(args or ()), **(kwargs or {}))
    result = None

    def call() -> bytes | None:
        nonlocal result
        if not is_main():
            return None
        with working_alone():
            result = func(*(args or ()), **(kwargs or {}))
        return _pickled(result)

    payload = run_on_all(call)[0]
    return cast(T, result if is_main() or payload is None else pickle.loads(payload))


def run_on_all(func: Callable[[], T]) -> list[T]:
    """Call ``func`` on every rank and gather the results. If it raises on one rank, it raises on all."""
    if world_size() == 1:
        return [func()]
    try:
        result = func()
    except BaseException as error:
        gather_from_ranks((None, (rank(), _pickled(error), traceback.format_exc())))
        raise
    outcomes: list[tuple[T, Any]] = gather_from_ranks((result, None))
    for _, failure in outcomes:
        if failure is not None:
            origin, payload, trace = failure
            cause = RuntimeError(f"Rank {origin} failed:\n{trace}")
            if payload is None:
                raise cause
            raise pickle.loads(payload) from cause
    return [value for value, _ in outcomes]


def in_step(func: Callable[..., T], *args: Any) -> T:
    """Return this rank's ``func(*args)``. If it raises on one rank, it raises on all."""
    result: list[T] = []
    run_on_all(lambda: result.append(func(*args)))
    return result[0]


def polls() -> Callable[[bool], bool]:
    """A function that says whether any rank has passed it true. All ranks must make it, and call it equally often.

    It goes through the store at which the ranks met. An all-reduce would have the host wait for the device.
    """
    if dist.get_backend() == "mpi":  # It has no store.
        return lambda vote: any(gather_from_ranks(vote))
    store = cast(Any, dist.group.WORLD).get_group_store()
    # The keys must differ from those of earlier polls, even from before the job was restarted.
    ranks, turns = world_size(), itertools.count(broadcast(uuid.uuid4().int))

    def poll(vote: bool) -> bool:
        turn = next(turns)
        ayes, voters = divmod(store.add(f"{turn} votes", 1 + vote * (ranks + 1)), ranks + 1)
        if voters < ranks:
            return bool(int(store.get(f"{turn} result")))
        store.set(f"{turn} result", str(ayes))
        store.delete_key(f"{turn} votes")
        store.delete_key(f"{turn - 1} result")
        return bool(ayes)

    return poll


def _pickled(value: object) -> bytes | None:
    """The value as bytes, if it survives the round trip."""
    try:
        payload = pickle.dumps(value)
        if isinstance(value, BaseException):
            pickle.loads(payload)
    except Exception:
        return None
    return payload
