"""The position in the training data, and going back to it."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset

from brain_core.data.gaps import Gap
from brain_core.data.loader import ResumableLoader, datasets_of, innermost, repeated_batch, samplers_of
from brain_core.extras import imported
from brain_core.logs import logger
from brain_core.rng import capture_own_rng, capture_rng, preserved_rng, restore_own_rng, restore_rng
from brain_core.signals import shielded_iterator
from brain_core.torch_private import has_reached_end, has_started_workers, stop_persistent_workers
from brain_core.trees import leaves


def length_of(loader: Any) -> int | None:
    """The loader's number of batches, if it knows."""
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def batches_of(loader: Any, *, used_before: bool) -> Iterator[Any]:
    """Iterate over a loader. It makes no random draw until the first batch is asked for.

    Persistent workers draw a seed when they start, which a loader that was ``used_before`` a resume has done.
    """
    if used_before and getattr(loader, "persistent_workers", False) and not has_started_workers(loader):
        with preserved_rng():
            shielded_iterator(loader)
    yield from shielded_iterator(loader)


class Feed:
    """Iterates over any loader, and can begin again at the batch that it had reached.

    A loader with ``state_dict`` restores itself, unless that is known to lose examples. Any other is started with
    the random state that it had at the epoch's start, so that it shuffles as it did then, and is moved past the
    batches already taken.

    Args:
        restored_elsewhere: Whether the checkpointer puts this loader back in its place.

    Attributes:
        taken: The number of batches that this epoch has yielded.
    """

    def __init__(self, loader: Any, *, restored_elsewhere: bool = False) -> None:
        self.loader = loader
        self.taken = 0
        self._restored_elsewhere = restored_elsewhere
        self._epoch_start: dict[str, Any] | None = None
        self._has_started = self._is_exhausted = self._may_be_spent = False
        self._finished: tuple[int, dict[str, Any] | None] = (0, None)
        self._iterator: Iterator[Any] | None = None  # The loader's own, while it is being read.
        self._ended_at = math.inf  # How many batches the epoch had, once it has run out.
        self._loses_examples = not restored_elsewhere and any(map(_has_shuffle_buffer, datasets_of(loader) or [loader]))
        has_state = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._stateful = has_state and not self._loses_examples

    @property
    def resumes_exactly(self) -> bool:
        """Whether a resume in mid-epoch is sure to yield the same batches, or no other loader would do better."""
        is_ours = isinstance(self.loader, ResumableLoader)
        return self._stateful or is_ours or self._loses_examples or self._has_stateful_stream()

    def start(self, epoch: int, saved: Mapping[str, Any] | None = None) -> Iterator[Any]:
        """Begin an epoch, or go on with the one that ``saved`` was taken in."""
        for part in (*samplers_of(self.loader), *datasets_of(self.loader)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if any(map(_keeps_epoch_to_itself, datasets_of(self.loader))):
            stop_persistent_workers(self.loader)  # New ones get copies that know the epoch.
        self._has_started = True
        self._is_exhausted = False
        self._ended_at = math.inf
        if saved is None or saved["epoch_start"] is None:
            self.taken = 0
            self._seek(0)
            self._epoch_start = {"rng": capture_rng(), "sources": self._random_sources()}
            return self._count(self._from_the_start())
        self.taken = saved["taken"]
        self._epoch_start = saved["epoch_start"]
        if saved.get("exhausted"):
            self.restore_between_epochs(saved)
            self._ended_at = self.taken
            return iter(())
        with preserved_rng():
            return self._count(self._catch_up(saved))

    def finish(self) -> None:
        """End the epoch."""
        self._finished = (self.taken, self._epoch_start)
        self.taken = 0
        self._epoch_start = self._iterator = None

    def reopen(self, *, is_exhausted: bool) -> None:
        """Undo :meth:`finish`, for a checkpoint that is to resume just before it."""
        self.taken, self._epoch_start = self._finished
        self._is_exhausted = is_exhausted

    def check_workers(self, saved: Mapping[str, Any]) -> None:
        """Warn if the loader's random draws, or a stream's order, will not be what they were."""
        then = saved.get("workers")
        now = self._workers()
        if (
            then is not None
            and then != now
            and not (then and now and isinstance(innermost(self.loader), ResumableLoader))
        ):
            logger.warning(
                f"The training loader had {then} worker(s), and now has {now}. Random augmentation, and the order "
                "of a stream, depend on that, so the resume may not be exact."
            )

    def state_dict(self) -> dict[str, Any]:
        resumable = isinstance(self.loader, ResumableLoader)
        return {
            "taken": self.taken,
            "length": length_of(self.loader),
            "epoch_start": self._epoch_start,
            "sources": self._random_sources(),
            "fingerprint": self.loader.fingerprint(self.taken) if resumable else None,
            "loader": self.loader.state_dict() if self._stateful and self._has_started else None,
            "datasets": self._dataset_states(),
            "workers": self._workers(),
            "exhausted": self._is_exhausted or self.taken >= self._ended_at,
        }

    def restore_between_epochs(self, saved: Mapping[str, Any]) -> None:
        """Prepare for the epoch after the one that had ended when ``saved`` was taken."""
        self._restore_random_sources(saved["sources"])
        self._may_be_spent = self._restore_datasets(saved) and self._has_stateful_stream()
        if self._stateful and saved["loader"] is not None:
            self.loader.load_state_dict(saved["loader"])
            self._has_started = True
            # torchdata loads lazily, with a random draw that the uninterrupted run never made.
            with preserved_rng():
                self.loader.state_dict()

    def _seek(self, taken: int) -> bool:
        """Have the loader begin its next epoch after ``taken`` batches by a way of its own. Return whether it will."""
        return False

    def _count(self, batches: Iterator[Any]) -> Iterator[Any]:
        repeat = repeated_batch(self.loader)
        is_stream = any(isinstance(each, IterableDataset) for each in datasets_of(self.loader))
        for batch in batches:
            self.taken += 1
            if is_stream and has_reached_end(self._iterator):  # Its state may already be that of a new pass.
                self._ended_at = self.taken
            is_repeat = self.taken == repeat or getattr(self.loader, "is_at_repeat", False)
            yield Gap(batch, is_filler=True) if is_repeat else batch
        self._ended_at = self.taken
        self._iterator = None

    def _iterate(self) -> Iterator[Any]:
        self._iterator = shielded_iterator(self.loader)
        return self._iterator

    def _catch_up(self, saved: Mapping[str, Any]) -> Iterator[Any]:
        restore_rng(saved["epoch_start"]["rng"])
        self._restore_random_sources(saved["epoch_start"]["sources"])
        if self._stateful and saved["loader"] is not None:
            self.loader.load_state_dict(saved["loader"])
            batches = self._iterate()
        elif self._has_stateful_stream() and self._restore_datasets(saved):
            batches = self._iterate()
        elif isinstance(self.loader, ResumableLoader):
            self.loader.skip = self.taken
            batches = self._iterate()
            self._check_exactness(saved)
        elif self._seek(self.taken):
            batches = self._iterate()
        else:
            skip = 0 if self._restored_elsewhere else self.taken
            replay = f"{skip} batches of this epoch are loaded again and thrown away"
            if self._loses_examples:
                logger.info(f"The stream's own state lacks the examples in its shuffle buffer, so {replay}.")
            else:
                logger.warning(
                    "The training loader has no state_dict and was not built from a map-style data set by "
                    f"make_dataloader, so the resume may not be exact. {replay}, with the random state that the "
                    "epoch began with."
                )
            batches = self._iterate()
            collections.deque(itertools.islice(batches, skip), maxlen=0)
        self._restore_random_sources(_of_datasets(saved["sources"]))
        if not self._has_stateful_stream():
            self._restore_datasets(saved)
        return batches

    def _from_the_start(self) -> Iterator[Any]:
        batches = self._iterate()
        may_be_spent = self._may_be_spent
        self._may_be_spent = False
        return self._again_if_empty(batches) if may_be_spent else batches

    def _again_if_empty(self, batches: Iterator[Any]) -> Iterator[Any]:
        """Given the state of a finished pass, some streams first finish that pass again."""
        yield from batches
        if not self.taken:
            with preserved_rng():
                batches = self._iterate()
            yield from batches

    def _workers(self) -> int:
        return int(getattr(innermost(self.loader), "num_workers", 0))

    def _stateful_datasets(self) -> dict[int, Any]:
        """Those that keep their own place. Workers move only their copies, and a stateful loader asks by itself."""
        datasets = [] if self._stateful or self._loses_examples or self._workers() else datasets_of(self.loader)
        methods = ("state_dict", "load_state_dict")
        return {at: each for at, each in enumerate(datasets) if all(hasattr(each, name) for name in methods)}

    def _has_stateful_stream(self) -> bool:
        return isinstance(getattr(self.loader, "dataset", None), IterableDataset) and any(
            isinstance(each, IterableDataset) or not hasattr(each, "__getitem__")
            for each in self._stateful_datasets().values()
        )

    def _dataset_states(self) -> dict[int, Any]:
        return {at: each.state_dict() for at, each in self._stateful_datasets().items()} if self._has_started else {}

    def _restore_datasets(self, saved: Mapping[str, Any]) -> bool:
        states = saved.get("datasets") or {}
        datasets = self._stateful_datasets()
        for at in states.keys() & datasets.keys():
            datasets[at].load_state_dict(states[at])
            self._has_started = True
        return bool(states.keys() & datasets.keys())

    def _check_exactness(self, saved: Mapping[str, Any]) -> None:
        if saved["fingerprint"] not in (None, self.loader.fingerprint(self.taken)):
            logger.warning(
                "The sampler does not repeat the order that it had before the checkpoint, so the rest of this "
                "epoch may repeat some examples and miss others. Has the data or the batch size changed?"
            )
        names = {name for states in _of_datasets(saved["sources"]).values() for name in states}
        if self.loader.num_workers and names - {"epoch", "_epoch"}:
            logger.warning(
                "The data set keeps a random generator of its own, whose copies in the workers cannot be "
                "restored. For an exact resume, draw from the global generators of torch, NumPy or Python."
            )

    def _holders(self) -> dict[str, Any]:
        samplers = {f"sampler {index}": sampler for index, sampler in enumerate(samplers_of(self.loader))}
        datasets = {f"dataset {index or ''}".strip(): each for index, each in enumerate(datasets_of(self.loader))}
        return {"loader": self.loader, **datasets, **samplers}

    def _random_sources(self) -> dict[str, dict[str, Any]]:
        """The generators and epoch counts that the loader, its samplers and its data set keep for themselves.

        Their copies inside workers are not restored.
        """
        return {role: capture_own_rng(holder) for role, holder in self._holders().items()}

    def _restore_random_sources(self, sources: Mapping[str, Mapping[str, Any]]) -> None:
        holders = self._holders()
        for role, states in sources.items():
            restore_own_rng(holders.get(role), states)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Whether the stream is or wraps a shuffled one of Hugging Face's ``datasets``, whose state omits its buffer."""
    shuffling = imported("datasets.iterable_dataset", "BufferShuffledExamplesIterable")

    def is_stage(value: Any) -> bool:
        is_theirs = type(value).__module__ == "datasets.iterable_dataset" and not isinstance(value, shuffling)
        is_short_list = type(value) in (list, tuple) and len(value) <= 1000
        return value is stream or is_theirs or is_short_list or isinstance(value, IterableDataset)

    if shuffling is None or not hasattr(stream, "state_dict"):
        return False
    return any(isinstance(leaf, shuffling) for _, leaf in leaves(stream, is_stage, depth=1000))


def _keeps_epoch_to_itself(dataset: Any) -> bool:
    """Whether it has ``set_epoch``, and no epoch in shared memory, through which running workers would learn of it."""
    held = getattr(dataset, "__dict__", {}).items()
    shares = any("epoch" in name and (hasattr(each, "value") or _is_shared(each)) for name, each in held)
    return hasattr(dataset, "set_epoch") and not shares


def _is_shared(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_shared()


def _of_datasets(sources: Mapping[str, Any]) -> dict[str, Any]:
    return {role: states for role, states in sources.items() if role.startswith("dataset")}
