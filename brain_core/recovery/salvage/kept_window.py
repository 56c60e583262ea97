"""The window in progress, kept so that it can be undone, tried in parts, and run again."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from brain_core.context import RunContext
from brain_core.data.gaps import Gap, without_gradients
from brain_core.data.loader import recent_indices
from brain_core.distributed.batch_norm import unsynchronised
from brain_core.recovery.lockstep import Abandoned, without_collectives
from brain_core.recovery.rerun import PassResult, SavedWindow, rerun
from brain_core.recovery.salvage.allocation import is_out_of_memory, release
from brain_core.recovery.salvage.batches import Cutter, KeptBatch, Uncuttable
from brain_core.recovery.salvage.search import Fault, Rows, Trial
from brain_core.rng import capture_rng, restore_rng
from brain_core.runner import Runner
from brain_core.state.discovery import Kind
from brain_core.update.window import Window

# The lowest loss scale that a run may reach. What overflows fp16 at this scale would overflow at any.
_LOW_SCALE = 1e-4
_OUTSIDE_TORCH = {"python", "numpy"}


class KeptWindow:
    """Leaves no trace of a window's failed passes in the gradients, modules, random state, logs or tallies.

    Keeping a window takes time, which a sound one should not pay. So a stage's first window is kept, and shows what
    the step touches. If it ``touches_little``, later windows are only noted, and one that fails is adopted afterwards.

    If a step begins to write to its batch or to a tally only after the stage's first window, the run's first bad window
    may count twice in that tally.

    Args:
        runner: Makes each pass once.

    Attributes:
        batches: The window's batches.
        running: The batch whose pass was begun last.
        refuses_singles: Whether the model cannot train on one example, as with BatchNorm. A lone one is then doubled.
        spare: A batch that was part of an applied update.
        touches_little: Whether the stage's passes have left their batch, the program's progress and all random
            generators but torch's as they were.
        draws: Whether they have drawn from torch's generators.
    """

    def __init__(self, context: RunContext, runner: Runner) -> None:
        self._context = context
        self._loop = context.loop
        self._device = context.mesh.device
        self._runner = runner
        # The driver's own transaction covers what was learnt.
        self._progress = context.state.new_transaction(Kind.PROGRESS)
        self._logged = 0  # How many values were waiting to be logged when the window opened.
        self.cutter = Cutter(context.brain_ref, runner.weigh)
        self.batches: list[KeptBatch] = []
        self.running: KeptBatch
        self.refuses_singles = False
        self.spare: KeptBatch | None = None
        self._loader: Any = None
        # The states of Python's and NumPy's generators are slow to copy. The first pass shows if the step uses them.
        self._draws_outside_torch = self._is_first_pass = False
        # The random state after the last pass, and what accepts the loader's changes since then.
        self._after_pass: tuple[dict[str, Any], Callable[[], None]] | None = None
        self._loader_draws = False  # Whether the loader has drawn random numbers inside this window.
        self._takes_any_size = False
        self.touches_little = self.draws = False
        self._notes: list[tuple[list[int] | None, dict[str, Any]]] = []  # Each noted batch's indices and random state.

    def start_stage(self) -> None:
        """Called before the epoch's first batch."""
        feed = self._loop.run.feed
        self._progress.expect_changes()
        self.cutter.start_stage(self._loop.frame.counter.batch_size)
        self._loader = feed and feed.loader
        self._is_first_pass = True

    def end_fit(self) -> None:
        """Let go of the loader, the batches and the Brain."""
        self._loader = self.spare = self._after_pass = None
        self.batches = []
        self._progress.release()

    def open(self) -> None:
        """Begin a window."""
        self.batches = []
        self._after_pass = None
        self._loader_draws = False
        self._logged = len(self._loop.frame.logged)
        self._progress.begin()

    def keep(self, batch: Any) -> KeptBatch:
        """Called with each batch that has been loaded."""
        number = self._loop.frame.step + 1
        kept = self.running = self.cutter.keep(batch, number, recent_indices(self._loader, number))
        kept.rng = self._random_state()
        if self._after_pass is not None:
            rng, excuse = self._after_pass
            self._loader_draws |= not all(_is_same(rng[name], kept.rng[name]) for name in rng.keys() & kept.rng.keys())
            excuse()
        self.batches.append(kept)
        return kept

    def note(self, window: Window) -> None:
        """In place of ``open`` and ``keep``: note what cannot be known afterwards of the window's latest batch."""
        if len(window.batches) == 1:
            self._notes = []
        indices = recent_indices(self._loader, self._loop.frame.step) if window.size > 1 else None
        self._notes.append((indices, capture_rng(self._device, torch_only=True) if self.draws else {}))

    def adopt(self, window: Window) -> None:
        """Keep a window that has been run already."""
        self.open()
        self._logged = 0
        notes = self._notes if self.draws or window.size > 1 else [(None, {})]
        self._notes = []
        first = self._loop.frame.step - len(window.batches) + 1
        for number, (batch, (indices, rng)) in enumerate(zip(window.batches, notes, strict=True), first):
            kept = self.running = self.cutter.keep(batch, number, indices or recent_indices(self._loader, number))
            kept.rng = rng or self._random_state()
            self.batches.append(kept)

    def after_pass(self, window: Window) -> None:
        """Called when the latest batch has gone through."""
        if self._is_first_pass:
            is_sound = not (window.is_rerun or window.skipped)
            self.touches_little = is_sound and self.cutter.has_spared_batch() and not self._draws_outside_torch
        self.touches_little = self.touches_little and not (self._loader_draws or self._progress.has_changed())
        if len(self.batches) < window.size and not getattr(self._loader, "num_workers", 0):
            self._after_pass = self._random_state(), self._progress.excusing()
        self._is_first_pass = False

    def after_attempt(self) -> None:
        """Called after each attempt at the latest batch, whether or not it failed."""
        if self._is_first_pass:
            before = self.batches[-1].rng
            now = capture_rng(self._device)
            self.draws |= not all(_is_same(before[name], now[name]) for name in before.keys() - _OUTSIDE_TORCH)
            others = before.keys() & _OUTSIDE_TORCH
            self._draws_outside_torch |= any(before[name] != now[name] for name in others)
            for name in () if self._draws_outside_torch else others:
                del before[name]  # They are the loader's alone, and a replay must not rewind its later draws.

    def rewind(self) -> None:
        """Go back to the window's start."""
        self._progress.undo()
        self._context.driver.restart()  # Both cover the learning rates, and only this one began before the pass.
        del self._loop.frame.logged[self._logged :]

    def trial(self, kept: KeptBatch, *, for_memory: bool) -> Trial:
        """A function that tries some of the batch's rows.

        A trial ``for_memory`` runs compiled code as training does, since an eager pass may take far more memory.
        """
        return functools.partial(self._try, kept, for_memory)

    def growth(self, kept: KeptBatch, rows: Rows) -> float:
        """What these rows do to the statistics of the normalisation layers."""
        result = self._rerun(kept, self._part(kept, rows), share=1.0, to_update=True)
        return 1.0 if result is None else result.growth

    def check_sizes(self, kept: KeptBatch) -> None:
        """Make sure that one pass can follow another of fewer examples. With a carried hidden state, none can."""
        if self._takes_any_size:
            return
        try:
            self._rerun(kept, *(self.cutter.part(kept, [0] * size) for size in (2, 3)), share=1.0, to_update=False)
        except Abandoned:
            raise
        except Exception as error:
            raise Uncuttable(
                f"passes over two and then three examples from select_examples have raised {error!r:.200}, as when a "
                "model takes only one batch size, or carries a state from one batch to the next"
            ) from error
        self._takes_any_size = True

    def stand_in(self) -> tuple[KeptBatch, Rows] | None:
        """A few sound examples. Where a rank has lost a whole batch it runs these, to keep in step with the others."""
        kept = next((each for each in self.batches if not each.is_empty), self.spare)
        if kept is None:
            return None
        self.cutter.count(kept)
        return kept, (kept.parts or [kept.rows])[0][:2]

    def replay(self, window: Window, *, should_step: bool) -> None:
        """Run what is left of the batches. ``should_step`` says whether the last of them ends the window."""
        run = self._context.brain
        frame = self._loop.frame
        shift = frame.step_shift
        batches = sorted(self.batches, key=_has_examples)
        whole = list(window.batches)
        are_draws_the_same = True
        window.clear()
        window.dropped = sum(len(kept.dropped) for kept in batches)
        try:
            for kept in batches:
                self.running = kept
                # From the first batch that has changed, the draws follow on, unless the loader's lie between them.
                if self._loader_draws or are_draws_the_same:
                    restore_rng((kept if self._loader_draws else self.batches[len(window.batches)]).rng, self._device)
                are_draws_the_same = are_draws_the_same and not (kept.dropped or kept.parts)
                frame.step_shift = shift + kept.number - frame.step
                run.should_step = should_step and kept is batches[-1]
                window.returned.append(self._run(window, kept))
            if self._loader_draws and self.batches[-1].is_empty:
                restore_rng(self.batches[-1].rng, self._device)
        finally:
            frame.step_shift = shift
            run.should_step = should_step
            window.batches += whole[len(window.batches) :]  # A save after an error goes back by their number.

    def _run(self, window: Window, kept: KeptBatch) -> Tensor | float:
        run = self._context.brain
        train = self._runner.train_pass
        part = self._part
        if kept.is_empty:
            window.add(kept.batch, 0.0, 0.0)
            stand_in = self.stand_in() if self._context.mesh.ranks > 1 else None
            if stand_in is None:
                return 0.0
            if type(kept.batch) is Gap:
                window.batches[-1] = part(*stand_in)
            with without_gradients():
                return train(Gap(part(*stand_in)))
        batch = self.cutter.part(kept)
        window.add(batch, *self._runner.weigh(batch))
        if kept.parts is None:
            return train(part(kept, kept.rows) if kept.dropped and len(kept.rows) == 1 else batch)

        parts = [part(kept, rows) for rows in kept.parts]
        shares = self.cutter.shares(batch, parts, [len(rows) for rows in kept.parts])
        weighted = [(each, share) for each, share in zip(parts, shares, strict=True) if share]
        loss: Tensor | float = 0.0
        should_step = run.should_step
        for index, (each, share) in enumerate(weighted, 1):
            window.share = share
            window.turns = 0
            run.should_step = should_step and index == len(weighted)
            loss = loss + share * train(each)
        return loss

    def _part(self, kept: KeptBatch, rows: Rows) -> Any:
        return self.cutter.part(kept, rows * 2 if self.refuses_singles and len(rows) == 1 else rows)

    def _try(self, kept: KeptBatch, for_memory: bool, rows: Rows) -> Fault | None:
        # By its share of the whole batch, each example's gradient is as large as it was there.
        share = len(rows) / kept.count
        result = self._rerun(kept, self._part(kept, rows), share=share, to_update=not for_memory, eager=not for_memory)
        if result is None:
            return Fault.MEMORY
        if not result.is_loss_finite:
            return Fault.LOSS
        return None if math.isfinite(result.grad_norm) else Fault.GRADIENT

    def _rerun(
        self, kept: KeptBatch, *parts: Any, share: float, to_update: bool, eager: bool = True
    ) -> PassResult | None:
        """Run the parts on this rank alone. Return ``None`` if that runs out of memory.

        Raises:
            Abandoned: The pass needs the other ranks.
        """
        context = self._context
        loss_scale = _LOW_SCALE if context.driver.scaler.is_enabled() else None
        saved = SavedWindow(list(parts), [share] * len(parts), kept.number, [kept.rng] * len(parts))
        try:
            with contextlib.ExitStack() as stack:
                if context.mesh.ranks > 1:
                    stack.enter_context(without_collectives())
                    stack.enter_context(unsynchronised(context.modules))
                return rerun(context, saved, loss_scale=loss_scale, to_update=to_update, eager=eager)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            release(error)
            return None

    def _random_state(self) -> dict[str, Any]:
        return capture_rng(self._device, torch_only=not (self._is_first_pass or self._draws_outside_torch))


def _is_same(state: Any, other: Any) -> bool:
    return bool(state.equal(other) if isinstance(state, Tensor) else state == other)


def _has_examples(kept: KeptBatch) -> bool:
    """Empty batches go first, so that the hooks see the window end on a real one."""
    return not kept.is_empty
