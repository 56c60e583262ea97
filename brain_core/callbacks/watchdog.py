"""Ending a run that hangs, and saying where."""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from brain_core.callback import Batches, BuiltIn
from brain_core.distributed.collectives import meetings_begun
from brain_core.distributed.group import rank, side_store, world_size
from brain_core.exits import exit_after, say
from brain_core.guards import settings
from brain_core.logs import some_of
from brain_core.protocols import Run
from brain_core.signals import exit_now, is_uninterrupted
from brain_core.spans import NOTHING, Context
from brain_core.stage import Stage
from brain_core.torch_private import is_compiler_busy

#: The seconds that slow work may take, beyond the timeout.
ALLOWANCE = 3600.0

_SLOW = {"checkpoint": "a save", "alarm": "an alarm", "recovery": "recovery", "data": "the loader's start"}
_PHASES = _SLOW | {
    "fetch": "the wait for a batch",
    "transfer": "a batch's transfer",
    "batch": "fit_batch",
    "backward": "the backward pass",
    "grad_norm": "the update",
    "all_reduce": "the update",
    "clip": "the update",
    "optimizer": "the optimizer's step",
    "logging": "logging",
    "evaluation": "evaluation",
}
_END = object()


class Watchdog(BuiltIn):
    """Ends a ``fit`` or an ``evaluate`` in which no rank has made progress for ``timeout`` seconds.

    Each rank then writes where it stands and its threads' stacks, and exits with status 1, so that a launcher can
    restart the job. Each batch of any stage is progress. A save, a compilation, a recovery or a loader's start may
    take an hour longer, on the rank that is furthest behind: waiting in a save for a stuck rank is no excuse.
    """

    def __init__(self, *, timeout: float = 900.0) -> None:
        self.timeout = settings.positive(self, "timeout", timeout, most=1e7)
        self._trail: _Trail | None = None
        self._fits: list[contextlib.ExitStack] = []

    def on_fit_start(self, run: Run) -> None:
        self._fits.append(stack := contextlib.ExitStack())
        stack.enter_context(self._watching(run))

    def on_fit_end(self, run: Run, error: BaseException | None) -> None:
        self._fits.pop().close()

    def around_span(self, run: Run, name: str) -> Context:
        if self._trail is not None:
            return _Phase(self._trail, name)
        # A prediction is no such span. It goes at the pace of whoever reads it.
        return self._watching(run, name) if name == "evaluation" else NOTHING

    def around_batches(self, run: Run, stage: Stage, batches: Batches) -> contextlib.AbstractContextManager[Batches]:
        return contextlib.nullcontext(batches if self._trail is None else self._trail.fetching(batches))

    @contextlib.contextmanager
    def _watching(self, run: Run, *phases: str) -> Iterator[None]:
        if self._trail is not None:  # A hook runs another Brain with the same hparams.
            yield
            return
        trail = _Trail(run, list(phases))
        watch = _Watch(trail, self.timeout)
        watch.start()
        self._trail = trail
        try:
            yield
        finally:
            self._trail = None
            watch.stop()


class _Place(NamedTuple):
    """Where a rank stands. The one that has begun the fewest collectives is the one that the others wait for."""

    collectives: int
    is_slow: bool
    words: str


class _Trail:
    """All that the run itself does for the watchdog: it lists the phases that it is in, and counts those it leaves."""

    def __init__(self, run: Run, phases: list[str]) -> None:
        self._run = run
        self.phases = phases
        self.moves = 0
        self.on_next_move: Callable[[], None] | None = None

    def fetching(self, batches: Batches) -> Batches:
        fetch = _Phase(self, "fetch")
        while True:
            with fetch:
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch

    def place(self) -> _Place:
        phases = list(self.phases)
        is_compiling = is_compiler_busy()
        phase = "compilation" if is_compiling else _PHASES.get(phases[-1], phases[-1]) if phases else "a hook"
        is_slow = is_compiling or is_uninterrupted() or not _SLOW.keys().isdisjoint(phases)
        words = f"in {phase}, at step {self._run.global_step} and batch {self._run.step} of the stage"
        return _Place(meetings_begun(), is_slow, words)


class _Phase:
    __slots__ = ("_name", "_trail")

    def __init__(self, trail: _Trail, name: str) -> None:
        self._trail = trail
        self._name = name

    def __enter__(self) -> None:
        self._trail.phases.append(self._name)

    def __exit__(self, *error: object) -> None:
        trail = self._trail
        trail.moves += 1
        trail.phases.remove(self._name)
        if (call := trail.on_next_move) is not None:
            call()


class _Watch(threading.Thread):
    """Looks at the trail now and then, and compares notes with the other ranks' threads through the store."""

    def __init__(self, trail: _Trail, timeout: float) -> None:
        super().__init__(name="watchdog", daemon=True)
        self._trail = trail
        self._timeout = timeout
        self._tick = min(timeout / 20, 5.0)
        self._lag = 3 * self._tick + 1  # By which one rank may notice a hang later than another.
        self._store = side_store("watchdog")
        self._rank = rank()
        self._ranks = world_size()
        self._seen: object = None
        self._beats = 0
        self._is_over = threading.Event()

    def start(self) -> None:
        self._arm()
        super().start()

    def stop(self) -> None:
        self._is_over.set()
        self.join()
        self._trail.on_next_move = None
        exit_after(None)

    def run(self) -> None:
        since = time.monotonic()
        while True:
            place = self._trail.place()
            idle = time.monotonic() - since
            self._arm(is_slow=place.is_slow)
            # Places are read before the beats and written after them, so none shows a move that the beats lack.
            places = self._places(place) if idle > self._timeout else {}
            if self._has_any_moved(place):
                since = time.monotonic()
            elif places and idle > self._limit(any(places[each].is_slow for each in _hindmost(places))):
                self._go_off(idle, places)
            if self._is_over.wait(self._tick):
                return

    def _limit(self, is_slow: bool) -> float:
        return self._timeout + ALLOWANCE * is_slow

    def _arm(self, *, is_slow: bool = False) -> None:
        """For when this thread gets the GIL no more, and so cannot take back an allowance either."""
        self._trail.on_next_move = self._arm if is_slow else None
        exit_after(self._limit(is_slow) + self._lag)

    def _has_any_moved(self, place: _Place) -> bool:
        """Publish this rank's place, and return whether any rank has moved since the last call."""
        before = self._seen
        self._seen = (place, self._trail.moves)
        has_moved = self._seen != before
        if self._store is not None:
            try:
                beats = self._beats
                self._beats = self._store.add("beats", int(has_moved))
                self._store.set(str(self._rank), json.dumps(place))
                return bool(self._beats != beats)
            except dist.DistError:  # Its host has gone.
                self._store = None
        return has_moved

    def _places(self, own: _Place) -> dict[int, _Place]:
        """Each rank's last word, if it has said any."""
        places = {}
        keys = [str(each) for each in range(self._ranks)]
        if (store := self._store) is not None:
            with contextlib.suppress(dist.DistError):
                keys = keys if store.check(keys) else [key for key in keys if store.check([key])]
                notes = zip(keys, store.multi_get(keys), strict=True)
                places = {int(key): _Place(*json.loads(note)) for key, note in notes}
        return places | {self._rank: own}

    def _go_off(self, idle: float, places: dict[int, _Place]) -> NoReturn:
        exit_after(4 * self._lag + 10)
        say(
            f"The run has made no progress for {idle:.0f} s, so the Watchdog ends it. {self._blame(places)} Run the "
            f"same command again to resume. If this was no hang, raise its timeout of {self._timeout:g} s.\n{_stacks()}"
        )
        if self._ranks > 1:  # The launcher ends the others as soon as one exits, and they have stacks to write too.
            time.sleep(2 * self._lag)
        exit_now(1)

    def _blame(self, places: dict[int, _Place]) -> str:
        own = places[self._rank].words
        if self._ranks == 1:
            return f"It is {own}."
        if silent := [each for each in range(self._ranks) if each not in places]:
            return f"Rank {self._rank} is {own}. Nothing was heard from rank {some_of(silent, 8)}."
        behind = _hindmost(places)
        if len(behind) == self._ranks:
            return f"Rank {self._rank} is {own}. No rank is behind the others."
        if self._rank in behind:
            return f"Rank {self._rank} is behind, {own}."
        seen = places[behind[0]].words
        return f"Rank {self._rank} is {own}. It waits for rank {some_of(behind, 8)}, last seen {seen}."


def _hindmost(places: dict[int, _Place]) -> list[int]:
    fewest = min(place.collectives for place in places.values())
    return sorted(each for each, place in places.items() if place.collectives == fewest)


def _stacks() -> str:
    """Those of the other threads, the main one last. No source is read, since its disk may be what hangs."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    main = threading.main_thread().ident
    lines = []
    for ident in sorted(frames.keys() - {threading.get_ident()}, key=lambda each: each == main):
        lines.append(f"Thread {names.get(ident, ident)} of rank {rank()} (most recent call last):")
        for frame, line in reversed(list(traceback.walk_stack(frames[ident]))):
            lines.append(f'  File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}')
    return "\n".join(lines)
