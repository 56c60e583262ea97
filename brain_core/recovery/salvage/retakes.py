"""The window in progress, kept so that it can be undone, tried in parts, and run again."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from brain_core.data.gaps import Gap, without_gradients
from brain_core.data.loader import recent_indices
from brain_core.recovery.lockstep import Abandoned
from brain_core.recovery.rehearsal import Scene
from brain_core.recovery.runner import Passes
from brain_core.recovery.salvage.batches import Cutter, Kept, Uncuttable
from brain_core.recovery.salvage.notes import Notes, Saved, put_back, sparing
from brain_core.recovery.salvage.search import Fault, Rows, Trial
from brain_core.recovery.salvage.trials import try_batch
from brain_core.rng import capture_rng, restore_rng
from brain_core.update.window import Window


class Retakes:
    """Leaves no trace of a window's failed passes in the gradients, buffers, random state, logs or tallies.

    Attributes:
        batches: Those of the window.
        running: The one whose pass was begun last.
        refuses_singles: Whether the model cannot train on one example, as with BatchNorm. One is then run twice over.
        spare: The latest that was part of an applied update.
    """

    def __init__(self, scene: Scene, passes: Passes) -> None:
        self._scene, self._passes, self._notes = scene, passes, Notes(scene.run, passes.logged)
        self._device, self._counters = scene.mesh.device, scene.state.counters
        self.cutter = Cutter(scene.run, passes.weigh)
        self.batches: list[Kept] = []
        self.running: Kept
        self.refuses_singles = False
        self.spare: Kept | None = None
        self._saved: Saved = []
        self._loader: Any = None
        # The states of Python's and NumPy's generators are slow to copy. The first pass shows if the step uses them.
        self._draws_outside_torch = self._is_first_pass = False
        # What the last pass has left, and whether the loader has drawn random numbers inside this window.
        self._after_pass: tuple[dict[str, Any], Saved] | None = None
        self._loader_draws = self._takes_any_size = False

    def start_stage(self) -> None:
        """Called before the epoch's first batch."""
        state = self._scene.state
        self._notes.survey([*state.optimizers.named.values(), *state.optimizers.schedulers.values()])
        self.cutter.start_stage(state.bookmark.progress.current.batch_size)
        self._loader, self._is_first_pass = state.bookmark.feed and state.bookmark.feed.loader, True

    def end_fit(self) -> None:
        """Let go of the loader and the batches."""
        self._loader, self.batches, self.spare, self._saved = None, [], None, []

    def open(self) -> None:
        """Begin a window."""
        self.batches, self._saved, self._after_pass, self._loader_draws = [], self._notes.take(), None, False

    def keep(self, batch: Any) -> Kept:
        """Called with each batch that has been loaded."""
        number = self._counters.step + 1
        kept = self.running = self.cutter.keep(batch, number, recent_indices(self._loader, number))
        kept.rng = self._random_state()
        if self._after_pass is not None:
            rng, notes = self._after_pass
            self._loader_draws |= not all(_is_same(rng[name], kept.rng[name]) for name in rng.keys() & kept.rng.keys())
            self._saved = sparing(self._saved, notes)
        self.batches.append(kept)
        return kept

    def after_pass(self, window: Window) -> None:
        """Called when the latest batch has gone through."""
        if self._is_first_pass:
            self._notes.narrow(self._saved)
        if len(self.batches) < window.size and not getattr(self._loader, "num_workers", 0):
            self._after_pass = self._random_state(), self._notes.take()
        self._is_first_pass = False

    def after_attempt(self) -> None:
        """Called after each attempt at it, whatever has become of that."""
        if self._is_first_pass:
            before, now = self.batches[-1].rng, capture_rng()
            self._draws_outside_torch |= any(before[name] != now[name] for name in ("python", "numpy"))

    def rewind(self) -> None:
        """Go back to the window's start."""
        self._scene.driver.restart()
        put_back(self._saved)

    def trial(self, kept: Kept, *, to_update: bool) -> Trial:
        """A function that tries some of the batch's rows."""
        return functools.partial(self._try, kept, to_update)

    def growth(self, kept: Kept, rows: Rows) -> float:
        """What these rows do to the statistics of the normalisation layers."""
        with self._rehearsing(kept):
            try_batch(self._scene, self._part(kept, rows), 1.0, to_update=True)
            growth = self._scene.state.updater.growth()
            return 1.0 if growth is None else growth.item()

    def check_sizes(self, kept: Kept) -> None:
        """Make sure that one pass can follow another of fewer examples. With a carried hidden state, none can."""
        if self._takes_any_size:
            return
        with self._rehearsing(kept):
            try:
                for size in (2, 3):
                    try_batch(self._scene, self.cutter.part(kept, [0] * size), 1.0, to_update=True)
            except Abandoned:
                raise
            except Exception as error:
                raise Uncuttable(
                    f"passes over two and then three examples from select_examples have raised {error!r:.200}, as "
                    "when a model takes only one batch size, or carries a state from one batch to the next"
                ) from error
        self._takes_any_size = True

    def stand_in(self) -> tuple[Kept, Rows] | None:
        """A few sound examples. Where a rank has lost a whole batch it runs these, to keep in step with the others."""
        kept = next((each for each in self.batches if not each.is_empty), self.spare)
        if kept is None:
            return None
        self.cutter.count(kept)
        return kept, (kept.parts or [kept.rows])[0][:2]

    def replay(self, window: Window, *, should_step: bool) -> None:
        """Run what is left of the batches. ``should_step`` says whether the last of them ends the window."""
        run, number, batches = self._scene.run, self._counters.step, sorted(self.batches, key=_has_examples)
        whole, are_draws_the_same = list(window.batches), True
        window.clear()
        window.dropped = sum(len(kept.dropped) for kept in batches)
        try:
            for kept in batches:
                self.running = kept
                # From the first batch that has changed, the draws follow on, unless the loader's lie between them.
                if self._loader_draws or are_draws_the_same:
                    restore_rng((kept if self._loader_draws else self.batches[len(window.batches)]).rng, self._device)
                are_draws_the_same = are_draws_the_same and not (kept.dropped or kept.parts)
                run.step, run.should_step = kept.number, should_step and kept is batches[-1]
                window.returned.append(self._run(window, kept))
            if self._loader_draws and self.batches[-1].is_empty:
                restore_rng(self.batches[-1].rng, self._device)
        finally:
            run.step, run.should_step = number, should_step
            window.batches += whole[len(window.batches) :]  # A save after an error goes back by their number.

    def _run(self, window: Window, kept: Kept) -> Tensor | float:
        run, train, part = self._scene.run, self._passes.train, self._part
        if kept.is_empty:
            window.add(kept.batch, 0.0, 0.0)
            stand_in = self.stand_in() if self._scene.mesh.ranks > 1 else None
            if stand_in is None:
                return 0.0
            if type(kept.batch) is Gap:
                window.batches[-1] = part(*stand_in)
            with without_gradients():
                return train(Gap(part(*stand_in)))
        batch = self.cutter.part(kept)
        window.add(batch, *self._passes.weigh(batch))
        if kept.parts is None:
            return train(part(kept, kept.rows) if kept.dropped and len(kept.rows) == 1 else batch)

        parts = [part(kept, rows) for rows in kept.parts]
        shares = self.cutter.shares(batch, parts, [len(rows) for rows in kept.parts])
        weighted = [(each, share) for each, share in zip(parts, shares, strict=True) if share]
        loss: Tensor | float = 0.0
        should_step = run.should_step
        for index, (each, share) in enumerate(weighted, 1):
            window.share, window.turns, run.should_step = share, 0, should_step and index == len(weighted)
            loss = loss + share * train(each)
        return loss

    def _part(self, kept: Kept, rows: Rows) -> Any:
        return self.cutter.part(kept, rows * 2 if self.refuses_singles and len(rows) == 1 else rows)

    def _try(self, kept: Kept, to_update: bool, rows: Rows) -> Fault | None:
        with self._rehearsing(kept):
            return try_batch(self._scene, self._part(kept, rows), len(rows) / kept.count, to_update=to_update)

    @contextlib.contextmanager
    def _rehearsing(self, kept: Kept) -> Iterator[None]:
        run, number = self._scene.run, self._counters.step
        restore_rng(kept.rng, self._device)
        run.step = kept.number
        try:
            yield
        finally:
            run.step = number
            self.rewind()

    def _random_state(self) -> dict[str, Any]:
        return capture_rng(self._device, torch_only=not (self._is_first_pass or self._draws_outside_torch))


def _is_same(state: Any, other: Any) -> bool:
    return bool(state.equal(other) if isinstance(state, Tensor) else state == other)


def _has_examples(kept: Kept) -> bool:
    """Empty batches go first, so that the hooks see the window end on a real one."""
    return not kept.is_empty
