"""Agreement between ranks on Python values. With one process, nothing here communicates."""

from __future__ import annotations

import io
import itertools
import pickle
import traceback
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from brain_core.distributed.group import is_main, rank, working_alone, world_size
from brain_core.torch_private import collectives_begun

T = TypeVar("T")

_votes_cast = _gathers_asked = 0


def gather_from_ranks(value: T) -> list[T]:
    """Return every rank's ``value``, in rank order, on every rank. All ranks must call it.

    The value is pickled, and a tensor on an accelerator arrives on the receiver's. One process gets ``[value]``.
    """
    global _gathers_asked
    _gathers_asked += 1
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, _packed(value))
    return [pickle.loads(each) for each in values]


def needs_other_ranks(func: Callable[[], object]) -> bool:
    """Whether ``func`` calls :func:`gather_from_ranks`. It is tried on this rank alone."""
    before = _gathers_asked
    with working_alone():
        func()
    return _gathers_asked != before


def broadcast(value: T) -> T:
    """Return rank 0's ``value`` on every rank."""
    if world_size() == 1:
        return value
    carrier = [_packed(value if is_main() else None)]
    dist.broadcast_object_list(carrier, 0)
    return value if is_main() else cast(T, pickle.loads(carrier[0]))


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


def run_on_all(func: Callable[[], T], gather: Callable[[Any], list[Any]] = gather_from_ranks) -> list[T]:
    """Call ``func`` on every rank and gather the results. If it raises on one rank, it raises on all."""
    if gather is gather_from_ranks and world_size() == 1:
        return [func()]
    try:
        result = func()
    except BaseException as error:
        gather((None, (rank(), _pickled(error), traceback.format_exc())))
        raise
    outcomes: list[tuple[T, Any]] = gather((result, None))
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
    ranks = world_size()
    turns = itertools.count(broadcast(uuid.uuid4().int))

    def poll(vote: bool) -> bool:
        global _votes_cast
        turn = next(turns)
        _votes_cast = _votes_cast + 1
        ayes, voters = divmod(store.add(f"{turn} votes", 1 + vote * (ranks + 1)), ranks + 1)
        if voters < ranks:
            return bool(int(store.get(f"{turn} result")))
        store.set(f"{turn} result", str(ayes))
        store.delete_key(f"{turn} votes")
        store.delete_key(f"{turn - 1} result")
        return bool(ayes)

    return poll


def meetings_begun() -> int:
    """How many collectives and polls this rank has begun. Ranks that are in step have the same count."""
    return collectives_begun() + _votes_cast


class _Packer(pickle.Pickler):
    """A tensor would be unpickled on its sender's device, so that every rank took memory on every other's."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_cpu or value.is_meta:
            return NotImplemented
        return _moved, (value.detach().cpu(), value.device.type)


def _moved(values: torch.Tensor, kind: str) -> torch.Tensor:
    return values.to(kind)


def _packed(value: object) -> bytes:
    _Packer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _pickled(value: object) -> bytes | None:
    """The value as bytes, if it survives the round trip."""
    try:
        payload = _packed(value)
        if isinstance(value, BaseException):
            pickle.loads(payload)
    except Exception:
        return None
    return payload
